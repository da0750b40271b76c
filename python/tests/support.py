"""Peers in other processes, and what the tests expect of every wait."""

import asyncio
import contextlib
import inspect
import os
import signal
import subprocess
import sys
import textwrap
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from pathlib import Path
from typing import ClassVar, TypeVar

import fabricci
from fabricci import aio

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[2]
# No wait that should end takes this many seconds.
LONG = 60.0
MIB = 1 << 20

PRELUDE = """
import contextlib, signal, sys, time, fabricci
from support import LONG, MIB, pattern

# A shell starts a background job with Ctrl-C ignored, and its children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
"""


def pattern(length: int, seed: int = 0) -> bytes:
    """Bytes whose period divides no page or frame."""
    period = bytes((seed + at) % 256 for at in range(251))
    return (period * (length // 251 + 1))[:length]


def memory(name: str) -> int:
    """This process's resident bytes: "VmRSS" now, or "VmHWM" at their peak."""
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) * 1024


class Program:
    """A process that is killed when the test ends."""

    running: ClassVar[list["Program"]] = []

    def __init__(self, *command: object, env: dict[str, str] | None = None) -> None:
        paths = [str(Path(__file__).parent), str(Path(fabricci.__file__).parents[1])]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | (env or {})
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            list(map(str, command)), stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=env
        )
        self.running.append(self)

    def line(self) -> str:
        assert self.process.stdout
        line: str = self.process.stdout.readline()
        assert line, self.process.communicate()[1]
        return line.strip()

    def finish(self, given: str = "", *, may_lose_sends: bool = False) -> str:
        """Waits for it to succeed without a word on standard error, and gives the rest of its output."""
        output, errors = self.process.communicate(given, timeout=LONG)
        if may_lose_sends:
            errors = "\n".join(line for line in errors.splitlines() if "sends undelivered" not in line)
        assert (self.process.returncode, errors) == (0, ""), errors
        return output.strip()

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def kill(self) -> None:
        with self.process:
            self.process.kill()


def source_of(function: Callable[..., object], *arguments: object) -> str:
    """A program that calls the function, which may use only its arguments, its imports and the prelude's."""
    source = textwrap.dedent(inspect.getsource(function))
    return f"from __future__ import annotations\n{PRELUDE}\n{source}\n{function.__name__}(*{arguments!r})"


def python(function: Callable[..., object], *arguments: object) -> Program:
    return Program(sys.executable, "-X", "faulthandler", "-c", source_of(function, *arguments))


class Pair:
    """Two endpoints of this process, and the two ends of a connection between them."""

    def __init__(self, link: str) -> None:
        self.server, self.client = fabricci.Endpoint(link), fabricci.Endpoint(link)
        accepting = in_thread(lambda: self.server.accept(LONG))
        self.to_server = self.client.connect(self.server.uri)
        self.to_client = accepting.result()


@contextlib.asynccontextmanager
async def connected(link: str) -> AsyncIterator[tuple[aio.Connection, aio.Connection]]:
    async with aio.Endpoint(link) as server, aio.Endpoint(link) as client:
        yield await asyncio.gather(client.connect(server.uri), server.accept(LONG))


def in_thread(function: Callable[[], T]) -> "Future[T]":
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def echo(link: str) -> None:
    """A peer that prints its URI, and sends back every message of one connection."""
    with fabricci.Endpoint(link) as endpoint:
        print(endpoint.uri, flush=True)
        connection = endpoint.accept(LONG)
        for message in connection:
            connection.send(message)


def own_pool(link: str, length: int) -> None:
    """A peer that prints its URI, sends the handle of a patterned pool, and is in other code until its input ends."""
    with fabricci.Endpoint(link) as endpoint, endpoint.register(bytearray(pattern(length))) as region:
        print(endpoint.uri, flush=True)
        endpoint.accept(LONG).send(region.handle)
        sys.stdin.read()
