"""How asyncio's tasks wait on an endpoint: try, spin for a moment, then sleep until the library wakes them."""

from __future__ import annotations

import asyncio
import itertools
import os
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from . import _native
from .errors import Closed, InvalidArgument

T = TypeVar("T")

# A task that never has to sleep lets the loop run this often, in seconds.
TURN = 500e-6
# A spin holds the loop up, so after each that finds nothing, twice as many waits do without, up to this many.
MOST_SKIPPED_SPINS = 64


class _Sleep(asyncio.Future[None]):
    """What a task sleeps on in a call.

    A cancelled task runs only later, and the program may reuse the call's buffer before that. But `Task.cancel` calls
    our `cancel` at once, even if the task has been woken and has yet to run.
    """

    give_up: Callable[[], object]
    is_given_up = False

    def cancel(self, msg: object = None) -> bool:
        self.is_given_up = True
        self.give_up()
        return super().cancel(msg)


class Waiters:
    """The tasks that sleep on one endpoint. The loop holds this, which holds the endpoint only through those tasks."""

    def __init__(self, driver: _native.Driver, spin: float) -> None:
        # None once the endpoint is closed.
        self._driver: _native.Driver | None = driver
        self._process = os.getpid()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._spin = min(spin, TURN)
        self._spins_to_skip = self._next_skip = 0
        self._turn_ends = 0.0
        self._numbers = itertools.count()
        self._sleepers: dict[int, asyncio.Future[None]] = {}
        # Tasks that we have woken and that have yet to run.
        self._woken = 0

    async def take(self, begin: Callable[[float | None], T | _native.Call[T]], timeout: float | None) -> T:
        """Makes a call that takes something. Nothing is awaited after it has, so cancelling loses nothing."""
        if monotonic() > self._turn_ends:
            await self._pass_turn()
        begun = begin(timeout)
        return await self.finish(begun) if isinstance(begun, _native.Call) else begun

    async def give(self, begun: bool | _native.Call[bool], on_cancel: Callable[[], object] | None = None) -> None:
        """Finishes a send or an RMA. Nothing was awaited before it began, so those keep the order of their calls."""
        if isinstance(begun, _native.Call):
            await self.finish(begun, on_cancel)
        if monotonic() > self._turn_ends:
            await self._pass_turn()

    async def finish(self, call: _native.Call[T], on_cancel: Callable[[], object] | None = None) -> T:
        """Cancelling the task takes the buffer back at once, by `on_cancel` or else by closing the call."""
        try:
            while True:
                if not self._spin_once(call):
                    await self._sleep(call, on_cancel or call.close)
                if (result := call.attempt()) is not None:
                    return result
        finally:
            call.close()

    async def _pass_turn(self) -> None:
        await asyncio.sleep(0)
        self._turn_ends = monotonic() + TURN

    def _spin_once(self, call: _native.Call[T]) -> bool:
        """Returns whether an attempt is worth making. It gives up as soon as another task has something to do."""
        if self._spins_to_skip:
            self._spins_to_skip -= 1
            return False
        driver = self._driver
        if driver is None or not self._spin or self._woken or driver.has_woken() or monotonic() > self._turn_ends:
            return False
        if call.spin(self._spin):
            self._next_skip = 0
            return True
        if not driver.has_woken():
            self._spins_to_skip = self._next_skip
            self._next_skip = min(2 * self._next_skip + 1, MOST_SKIPPED_SPINS)
        return False

    async def _sleep(self, call: _native.Call[T], give_up: Callable[[], object]) -> None:
        loop, number, timeout = asyncio.get_running_loop(), next(self._numbers), call.left()
        if self._driver is not None:
            if self._loop is not loop:
                self._move_to(loop, self._driver)
            if call.poll(self._driver, number):
                return
        if timeout == 0:
            return
        future = self._sleepers[number] = _Sleep(loop=loop)
        future.give_up = give_up
        timer = None if timeout is None else loop.call_later(timeout, self._wake, number)
        try:
            await future
        finally:
            if future.done() and not future.cancelled():
                self._woken -= 1
            if timer is not None:
                timer.cancel()
            self._sleepers.pop(number, None)
        if future.is_given_up:
            # `Task.uncancel` came before the task had run, but too late for the call.
            raise asyncio.CancelledError
        self._turn_ends = monotonic() + TURN

    def _wake(self, number: int) -> None:
        future = self._sleepers.pop(number, None)
        if future is not None and not future.done() and not future.get_loop().is_closed():
            future.set_result(None)
            self._woken += 1

    def wake_all(self) -> None:
        for number in list(self._sleepers):
            self._wake(number)

    def _on_readable(self, driver: _native.Driver) -> None:
        try:
            for number in driver.run():
                self._wake(number)
        except Closed:
            self.stop()

    def _move_to(self, loop: asyncio.AbstractEventLoop, driver: _native.Driver) -> None:
        if self._loop is not None and self._loop.is_running():
            raise InvalidArgument("the endpoint is in use by another event loop")
        self._leave_loop(driver)
        self._loop = loop
        for descriptor in driver.descriptors():
            loop.add_reader(descriptor, self._on_readable, driver)

    def _leave_loop(self, driver: _native.Driver) -> None:
        loop, self._loop = self._loop, None
        # A forked child shares the loop's epoll set, and would take the descriptors out of the parent's.
        if loop is not None and not loop.is_closed() and os.getpid() == self._process:
            for descriptor in driver.descriptors():
                loop.remove_reader(descriptor)
            self.wake_all()

    def stop(self) -> None:
        """The endpoint is closed. Every task makes another attempt, and one that must wait on needs a `wake_all`."""
        driver, self._driver = self._driver, None
        if driver is not None:
            self._leave_loop(driver)
