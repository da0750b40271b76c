"""Pages moved by NIXL's API, with lists that are prepared once. NIXL and fabricci-nixl both run this."""

import importlib
import os
import sys
from typing import Any

import numpy as np

from .common import Pool, hear, tell


def open_agent(package: str, name: str, link: str, pool: Pool, layers: int) -> Any:
    os.environ |= {"NIXL_LOG_LEVEL": "ERROR", "UCX_NET_DEVICES": "lo"}
    if link == "tcp":
        os.environ |= {"UCX_TLS": "tcp", "CCI_CTP": "tcp"}
    nixl = importlib.import_module(f"{package}._api")
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[]))
    # NIXL's default error handling leaves shared memory out.
    agent.create_backend("UCX", {"ucx_error_handling_mode": "none"} if link == "host" else {})
    parts = np.array_split(pool.array, layers)
    agent.register_memory([(part.ctypes.data, part.nbytes, 0, "") for part in parts], "DRAM")
    return agent


def server(package: str, operation: str, link: str, count: int, page_len: int, layers: int = 1) -> None:
    pool = Pool(count, page_len, int(operation == "READ"), layers)
    agent = open_agent(package, "server", link, pool, layers)
    tell([agent.get_agent_metadata().hex(), pool.address])
    sys.stdin.read()
    if operation == "WRITE":
        pool.check()


def client(package: str, operation: str, link: str, count: int, page_len: int, layers: int = 1) -> None:
    pool = Pool(count, page_len, int(operation == "WRITE"), layers)
    agent = open_agent(package, "client", link, pool, layers)
    metadata, address = hear()
    agent.add_remote_agent(bytes.fromhex(metadata))

    def prepare(owner: str, start: int) -> Any:
        pages = np.array([(start + page * page_len, page_len, 0) for page in range(2 * count)], np.uint64)
        return agent.prep_xfer_dlist(owner, pages, "DRAM")

    ours, theirs = prepare("NIXL_INIT_AGENT", pool.address), prepare("server", address)
    our_pages, their_pages = (pool.sources, pool.targets) if operation == "WRITE" else (pool.targets, pool.sources)

    def move() -> None:
        transfer = agent.make_prepped_xfer(operation, ours, our_pages, theirs, their_pages)
        state = agent.transfer(transfer)
        while state == "PROC":
            state = agent.check_xfer_state(transfer)
        assert state == "DONE"
        agent.release_xfer_handle(transfer)

    pool.tell_bandwidth(move)
    if operation == "READ":
        pool.check()
