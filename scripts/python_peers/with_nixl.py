"""NIXL on UCX, with its descriptor lists prepared once."""

import importlib
import os
from typing import Any

import numpy as np

from .common import Pool, hear, tell


def open_agent(name: str, link: str, pool: Pool) -> Any:
    os.environ |= {"NIXL_LOG_LEVEL": "ERROR", "UCX_NET_DEVICES": "lo"} | ({"UCX_TLS": "tcp"} if link == "tcp" else {})
    nixl = importlib.import_module("nixl_cu12._api")
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[]))
    # Its default error handling leaves shared memory out.
    agent.create_backend("UCX", {"ucx_error_handling_mode": "none"} if link == "host" else {})
    agent.register_memory([(pool.address, pool.array.nbytes, 0, "")], "DRAM")
    return agent


def pages_server(link: str, count: int, page_len: int) -> None:
    pool = Pool(count, page_len, 0)
    agent = open_agent("server", link, pool)
    tell([agent.get_agent_metadata().hex(), pool.address])
    pool.sleep_then_check()


def pages_client(link: str, count: int, page_len: int) -> None:
    pool = Pool(count, page_len, 1)
    agent = open_agent("client", link, pool)
    metadata, address = hear()
    agent.add_remote_agent(bytes.fromhex(metadata))

    def prepare(owner: str, start: int) -> Any:
        pages = np.array([(start + page * page_len, page_len, 0) for page in range(2 * count)], np.uint64)
        return agent.prep_xfer_dlist(owner, pages, "DRAM")

    ours, theirs = prepare("NIXL_INIT_AGENT", pool.address), prepare("server", address)

    def move() -> None:
        transfer = agent.make_prepped_xfer("WRITE", ours, pool.sources, theirs, pool.targets)
        state = agent.transfer(transfer)
        while state == "PROC":
            state = agent.check_xfer_state(transfer)
        assert state == "DONE"
        agent.release_xfer_handle(transfer)

    pool.tell_bandwidth(move)
