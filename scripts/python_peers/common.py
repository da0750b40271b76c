"""The timing, the pools and the way to meet, which every library shares."""

import json
import os
import sys
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

WARM_UP, SECONDS = 0.05, 0.2

# Some libraries log to standard output.
_results = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def tell(value: object) -> None:
    """A server tells the client how to reach it, and a client tells its figure."""
    print(json.dumps(value), file=_results, flush=True)


def hear() -> Any:
    return json.loads(sys.stdin.readline())


def seconds_per_call(call: Callable[[], object]) -> float:
    for seconds in (WARM_UP, SECONDS):
        start, calls = perf_counter(), 0
        while (spent := perf_counter() - start) < seconds or calls < 2:
            call()
            calls += 1
    return spent / calls


async def seconds_per_await(call: Callable[[], Awaitable[object]]) -> float:
    for seconds in (WARM_UP, SECONDS):
        start, calls = perf_counter(), 0
        while (spent := perf_counter() - start) < seconds:
            await call()
            calls += 1
    return spent / calls


def tell_latency(round_trip: float) -> None:
    tell(round_trip / 2 * 1e6)


def payload(size: int) -> NDArray[np.uint8]:
    return np.ones(size, np.uint8)


def reader(size: int) -> Callable[[Any], int]:
    """A function that reads every byte of a message, in the quickest way for its size, and gives its length."""

    def read_short(message: Any) -> int:
        return len(bytes(message))

    def read_long(message: Any) -> int:
        np.frombuffer(message, np.uint8).max(initial=0)
        return len(message)

    return read_short if size <= 4096 else read_long


class Pool:
    """Twice as many pages as are moved. The two sides choose theirs at random, and each knows the other's choice.

    The pool is cut into layers. As in a model's cache, a page goes to the same layer, and the lists run layer by layer.
    """

    def __init__(self, count: int, page_len: int, fill: int, layers: int = 1) -> None:
        self.array = np.full((2 * count, page_len), fill, np.uint8)
        self.address = self.array.ctypes.data
        self.moved_bytes = count * page_len
        random = np.random.default_rng(1)
        parts = np.array_split(np.arange(2 * count, dtype=np.int32), layers)
        shares = list(zip(parts, map(len, np.array_split(np.arange(count), layers)), strict=True))
        self.sources, self.targets = (
            np.concatenate([random.permutation(part)[:share] for part, share in shares]) for _ in range(2)
        )

    def tell_bandwidth(self, move: Callable[[], object]) -> None:
        tell(self.moved_bytes / seconds_per_call(move) / 1e9)

    def sleep_then_check(self) -> None:
        """The owner is asleep in other Python code until the client has ended."""
        sys.stdin.read()
        self.check()

    def check(self) -> None:
        if not self.array[self.targets].all() or np.count_nonzero(self.array) != self.moved_bytes:
            sys.exit("the pages did not land where they should")
