"""Agents with memory, here and in other processes, on whichever package `nixl` is. It is also the pytest plug-in."""

import ctypes
import functools
import gc
import mmap
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pytest
from numpy.typing import NDArray

from nixl._api import nixl_agent, nixl_agent_config

ROOT = Path(__file__).parents[2]
# How long a test waits for something that must happen.
LONG = 30.0
PAGE = 1024

T = TypeVar("T")


def eventually(get: Callable[[], T]) -> T:
    deadline = time.monotonic() + LONG
    while not (value := get()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.0005)
    return value


def run_program(source: str, **variables: str) -> str:
    path = os.pathsep.join([str(ROOT / "python/tests"), *sys.path])
    environment = os.environ | {"PYTHONPATH": path} | variables
    done = subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True, timeout=LONG)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def map_pages(rights: str) -> NDArray[np.uint8]:
    """A page of sevens for each letter: "w" is writable, "r" is read-only, and "-" cannot be read."""
    pages = np.frombuffer(mmap.mmap(-1, len(rights) * mmap.PAGESIZE), np.uint8).reshape(len(rights), -1)
    pages[:] = 7
    protections = {"w": mmap.PROT_READ | mmap.PROT_WRITE, "r": mmap.PROT_READ, "-": 0}
    for page, letter in zip(pages, rights, strict=True):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), page.nbytes, protections[letter])
    return pages


class Side:
    """An agent and its layers of pages. Each layer is registered by its address, as vLLM does."""

    def __init__(self, name: str, layers: int = 4, pages: int = 64, page_len: int = PAGE) -> None:
        self.agent = nixl_agent(name, nixl_agent_config(capture_telemetry=True))
        self.pages, self.page_len = pages, page_len
        self.layers = [np.zeros((pages, page_len), np.uint8) for _ in range(layers)]
        self.agent.register_memory([(*self.layer(index), "") for index in range(layers)], "DRAM")
        self.arrived: list[tuple[str, bytes]] = []

    def layer(self, index: int) -> tuple[int, int, int]:
        return self.layers[index].ctypes.data, self.layers[index].nbytes, 0

    def page_rows(self) -> NDArray[np.uint64]:
        starts = np.add.outer([layer.ctypes.data for layer in self.layers], np.arange(self.pages) * self.page_len)
        return np.stack(np.broadcast_arrays(starts.ravel(), self.page_len, 0), axis=1).astype(np.uint64)

    def fill(self, seed: int | None) -> None:
        """With random bytes, or with zeros."""
        random = np.random.default_rng(seed)
        for layer in self.layers:
            layer[:] = 0 if seed is None else random.integers(1, 256, layer.shape, np.uint8)

    def contents(self) -> NDArray[np.uint8]:
        return np.concatenate(self.layers)

    def metadata(self) -> bytes:
        return self.agent.get_agent_metadata()

    def register(self, index: int) -> None:
        self.agent.register_memory([(*self.layer(index), "")], "DRAM")

    def deregister(self, index: int) -> None:
        self.agent.deregister_memory(self.agent.get_reg_descs([(*self.layer(index), "")], "DRAM"))

    def notifications(self, count: int) -> list[tuple[str, bytes]]:
        """Waits until there are at least so many, and takes all."""

        def are_enough() -> bool:
            new = self.agent.get_new_notifs()
            self.arrived += [(sender, message) for sender in new for message in new[sender]]
            return len(self.arrived) >= count

        eventually(are_enough)
        taken, self.arrived = self.arrived, []
        return taken

    def contents_when_notified(self) -> NDArray[np.uint8]:
        self.notifications(1)
        return self.contents()

    def make(self, operation: str, ours: Any, theirs: Any, peer: Any = "remote", notification: Any = b"") -> Any:
        lists = (self.agent.get_xfer_descs(descs, "DRAM") for descs in (ours, theirs))
        return self.agent.initialize_xfer(operation, next(lists), next(lists), peer, notification)

    def start(self, *arguments: Any, **keywords: Any) -> Any:
        handle = self.make(*arguments, **keywords)
        assert self.agent.transfer(handle) in ("DONE", "PROC")
        return handle

    def finish(self, handle: Any) -> None:
        eventually(lambda: self.agent.check_xfer_state(handle) != "PROC")
        assert self.agent.check_xfer_state(handle) == "DONE"

    def run(self, handle: Any) -> None:
        assert self.agent.transfer(handle) in ("DONE", "PROC")
        self.finish(handle)

    def move(self, *arguments: Any, **keywords: Any) -> None:
        self.finish(self.start(*arguments, **keywords))

    def call_agent(self, method: str, *arguments: object) -> Any:
        return getattr(self.agent, method)(*arguments)


def _serve(pipe: Connection, arguments: tuple[Any, ...]) -> None:
    side = Side(*arguments)
    try:
        while True:
            method, arguments, keywords = pipe.recv()
            result = getattr(side, method)(*arguments, **keywords)
            # A transfer's handle stays here.
            pipe.send(None if method == "start" else result)
    except EOFError:
        os._exit(0)


class Remote:
    """A `Side` in a process of its own. Between calls that process sleeps, and does not poll its agent."""

    def __init__(self, *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, arguments), daemon=True)
        self._process.start()
        theirs.close()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)

    def _call(self, method: str, *arguments: object, **keywords: object) -> Any:
        self.begin(method, *arguments, **keywords)
        return self.result()

    def begin(self, method: str, *arguments: object, **keywords: object) -> None:
        self._pipe.send((method, arguments, keywords))

    def result(self) -> Any:
        assert self._pipe.poll(LONG), "the other process does not answer"
        return self._pipe.recv()

    def freeze(self) -> None:
        assert self._process.pid
        os.kill(self._process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED)

    def thaw(self) -> None:
        assert self._process.pid
        os.kill(self._process.pid, signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def pytest_configure() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise pytest.UsageError("agents listen on the network, so run these tests with scripts/test-nixl")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main() -> Generator[None, int, int]:
    status = yield
    if "nixl_cu12" in sys.modules:
        # NIXL crashes as the interpreter exits.
        sys.stdout.flush()
        os._exit(status)
    return status


@pytest.fixture(scope="session", params=["host", "tcp"])
def link(request: pytest.FixtureRequest) -> Iterator[str]:
    """The variables that choose the link, for either package."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UCX_NET_DEVICES", "lo")
        if request.param == "tcp":
            patch.setenv("UCX_TLS", "tcp")
            patch.setenv("CCI_CTP", "tcp")
        yield request.param


@pytest.fixture
def start_remote(link: str) -> Iterator[Callable[..., Remote]]:
    started: list[Remote] = []

    def start(*arguments: object) -> Remote:
        started.append(Remote(*arguments))
        return started[-1]

    yield start
    for remote in started:
        remote.kill()


@pytest.fixture(scope="session")
def _lasting_remote(link: str) -> Iterator[Remote]:
    remote = Remote("remote")
    yield remote
    remote.kill()


@pytest.fixture
def remote(_lasting_remote: Remote) -> Remote:
    """One process serves many tests, so they must leave it registered and running. Its pages are zeros."""
    _lasting_remote.fill(None)
    _lasting_remote.notifications(0)
    return _lasting_remote


@pytest.fixture
def local(remote: Remote) -> Iterator[Side]:
    """It has the metadata of `remote`, and its pages are random."""
    side = Side("local")
    side.fill(1)
    side.agent.add_remote_agent(remote.metadata())
    yield side
    del side.agent
    gc.collect(1)
