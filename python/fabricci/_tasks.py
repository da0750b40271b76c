"""How asyncio's tasks wait on an endpoint: try, spin for a moment, then sleep on its descriptor."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from . import _native
from ._deadline import Deadline
from .errors import Closed, InvalidArgument

T = TypeVar("T")

# A task that never has to sleep lets the loop run this often, in seconds.
TURN = 500e-6
# A spin holds the loop up, so after each that finds nothing, twice as many waits do without, up to this many.
MOST_SKIPPED_SPINS = 64


class Waiters:
    """The tasks that sleep on one endpoint, by the keys that they wait for."""

    def __init__(self, endpoint: _native.Endpoint, spin: float) -> None:
        self.endpoint = endpoint
        self._spin = min(spin, TURN)
        self._spins_to_skip = self._next_skip = 0
        self._turn_ends = 0.0
        self._sleepers: dict[int, dict[asyncio.Future[None], None]] = {}
        # Tasks that we have woken and that have yet to run.
        self._woken = 0
        # The loop that watches the descriptor, and that descriptor.
        self._watch: tuple[asyncio.AbstractEventLoop, int] | None = None

    async def until(self, key: int, attempt: Callable[[], T | None], deadline: Deadline, what: str) -> T:
        """Makes the attempt until it gives something. Nothing is awaited after that, so cancelling loses nothing."""
        if monotonic() > self._turn_ends:
            await asyncio.sleep(0)
            self._turn_ends = monotonic() + TURN
        while (found := attempt()) is None:
            if (left := deadline.left()) == 0:
                self._pump(0)
                if (found := attempt()) is None:
                    raise deadline.missed(what)
                break
            if not self._spin_once(key):
                await self._sleep(key, left)
        return found

    def _spin_once(self, key: int) -> bool:
        """Returns whether the key has changed. It gives up as soon as another task has something to do."""
        if self._spins_to_skip:
            self._spins_to_skip -= 1
            return False
        while self._spin and not self._woken and monotonic() < self._turn_ends:
            if not (changed := self._pump(self._spin)):
                self._spins_to_skip = self._next_skip
                self._next_skip = min(2 * self._next_skip + 1, MOST_SKIPPED_SPINS)
                break
            if key in changed:
                self._next_skip = 0
                return True
        return False

    async def _sleep(self, key: int, timeout: float | None) -> None:
        loop = asyncio.get_running_loop()
        if self._watch is None or self._watch[0] is not loop:
            self._watch_from(loop)
        future = loop.create_future()
        sleepers = self._sleepers.setdefault(key, {})
        sleepers[future] = None
        timer = None if timeout is None else loop.call_later(timeout, self._wake, future)
        try:
            await future
        finally:
            if future.done() and not future.cancelled():
                self._woken -= 1
            if timer is not None:
                timer.cancel()
            del sleepers[future]
            if not sleepers and self._sleepers.get(key) is sleepers:
                del self._sleepers[key]
        self._turn_ends = monotonic() + TURN

    def _wake(self, future: asyncio.Future[None]) -> None:
        if not future.done():
            future.set_result(None)
            self._woken += 1

    def _pump(self, spin: float) -> list[int]:
        changed = self.endpoint.pump(spin)
        for key in changed:
            for future in self._sleepers.pop(key, ()):
                self._wake(future)
        return changed

    def _on_readable(self) -> None:
        try:
            self._pump(0)
        except Closed:
            self.stop()

    def _watch_from(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._watch is not None and self._watch[0].is_running():
            raise InvalidArgument("the endpoint is in use by another event loop")
        self.stop()
        descriptor = self.endpoint.descriptor()
        loop.add_reader(descriptor, self._on_readable)
        self._watch = (loop, descriptor)

    def stop(self) -> None:
        """Leaves the loop, and has every task make another attempt."""
        if self._watch is None:
            return
        (loop, descriptor), self._watch = self._watch, None
        sleepers, self._sleepers = self._sleepers, {}
        if not loop.is_closed():
            loop.remove_reader(descriptor)
            for futures in sleepers.values():
                for future in futures:
                    self._wake(future)
