"""Mooncake's transfer engine on TCP, with its lists of addresses made once."""

import importlib
import os
from typing import Any

from .common import Pool, hear, tell

# It fails a batch of 10,000 pages.
BATCH = 2000


def open_engine(pool: Pool) -> Any:
    os.environ |= {"GLOG_minloglevel": "3", "MC_LOG_LEVEL": "ERROR"}
    engine = importlib.import_module("mooncake.engine").TransferEngine()
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    assert engine.register_memory(pool.address, pool.array.nbytes) == 0
    return engine


def pages_server(link: str, count: int, page_len: int) -> None:
    pool = Pool(count, page_len, 0)
    engine = open_engine(pool)
    tell([f"127.0.0.1:{engine.get_rpc_port()}", pool.address])
    pool.sleep_then_check()


def pages_client(link: str, count: int, page_len: int) -> None:
    pool = Pool(count, page_len, 1)
    engine = open_engine(pool)
    server, address = hear()
    ours = [pool.address + page * page_len for page in pool.sources.tolist()]
    theirs = [address + page * page_len for page in pool.targets.tolist()]
    lengths = [page_len] * count

    def move() -> None:
        for start in range(0, count, BATCH):
            part = slice(start, start + BATCH)
            assert engine.batch_transfer_sync_write(server, ours[part], theirs[part], lengths[part]) == 0

    pool.tell_bandwidth(move)
