"""The classes of `fabricci`, for asyncio. Waits run on the running loop, and use no other thread.

Use an endpoint from one loop at a time. A wait that is cancelled or times out has taken nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Generator
from typing import TYPE_CHECKING, Any

from . import _native
from ._connection import BaseConnection, BaseTransfer, describe_read, describe_write
from ._devices import has_host_name
from ._endpoint import BaseEndpoint, BaseRequest
from ._gpu import PER_THREAD_STREAM, find_gpu_array
from ._memory import Message, Region, Window
from ._native import Shape
from ._tasks import Waiters
from ._values import Attribute, Reason
from .errors import Closed, Disconnected, Error
from .events import Event

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from ._hints import Buffers, Data, Pages, Parts, Ranges, RmaOptions

__all__ = ["ConnectRequest", "Connection", "Endpoint", "Message", "Region", "Transfer", "Window"]


class Transfer(BaseTransfer):
    """A send or an RMA that has started. It runs to its end whether or not it is awaited.

    It is enough of a future for `asyncio.wait`.
    """

    def __init__(self, waiters: Waiters, native: _native.Transfer) -> None:
        super().__init__(native)
        self._waiters = waiters
        self._callbacks: dict[Callable[[Self], object], asyncio.Task[None]] = {}

    async def wait(self, timeout: float | None = None) -> None:
        """Waits until the bytes have arrived, or raises why they have not. If the wait ends early, it runs on."""
        await self._waiters.take(self._native.wait, timeout)
        self._native.check()

    def __await__(self) -> Generator[Any, None, None]:
        """Like `wait`, but cancelling the task calls `cancel`, as it does for a future."""
        yield from self._waiters.give(self._native.wait(None), self.cancel).__await__()
        self._native.check()

    def result(self) -> None:
        """Once it is `done`, raises why it failed, if it did."""
        if not self.done():
            raise asyncio.InvalidStateError("the transfer is still running")
        self._native.check()

    def exception(self) -> Error | None:
        """Once it is `done`, gives why it failed, if it did."""
        try:
            self.result()
        except Error as error:
            return error
        return None

    def cancelled(self) -> bool:
        """Always false: after `cancel`, `exception` tells how it ended."""
        return False

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Has the running loop call this with the transfer, once that is `done`."""

        async def call_when_done() -> None:
            await self._waiters.take(self._native.wait, None)
            del self._callbacks[callback]
            asyncio.get_running_loop().call_soon(callback, self)

        self.remove_done_callback(callback)
        self._callbacks[callback] = asyncio.create_task(call_when_done())

    def remove_done_callback(self, callback: Callable[[Self], object]) -> int:
        """Undoes `add_done_callback`, and gives the number of callbacks removed."""
        task = self._callbacks.pop(callback, None)
        return int(task is not None and task.cancel())


class Connection(BaseConnection[Transfer]):
    """See `fabricci.Connection`."""

    def __init__(self, endpoint: _native.Endpoint, waiters: Waiters, native: _native.Connection) -> None:
        super().__init__(endpoint, native)
        self._waiters = waiters

    def _started(self, native: _native.Transfer) -> Transfer:
        return Transfer(self._waiters, native)

    async def send(self, data: Parts, *, timeout: float | None = None) -> None:
        """See `fabricci.Connection.send`."""
        await self._waiters.give(self._native.send(data, timeout))

    async def recv(self, timeout: float | None = None) -> Message:
        """See `fabricci.Connection.recv`."""
        return Message(await self._waiters.take(self._native.recv, timeout))

    async def recv_into(self, buffer: Data, timeout: float | None = None) -> int:
        """See `fabricci.Connection.recv_into`."""
        length: int = await self._waiters.take(functools.partial(self._native.recv_into, buffer), timeout)
        return length

    async def flush(self, timeout: float | None = None) -> None:
        """See `fabricci.Connection.flush`."""
        await self._waiters.give(self._native.flush(timeout))

    async def wait_writable(self, timeout: float | None = None) -> None:
        """See `fabricci.Connection.wait_writable`."""
        await self._waiters.take(self._native.wait_writable, timeout)

    async def wait_closed(self, timeout: float | None = None) -> Reason:
        """See `fabricci.Connection.wait_closed`."""
        reason: Reason = await self._waiters.take(self._native.wait_closed, timeout)
        return reason

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        """Gives messages until either end closes the connection in order. Any other end raises `Disconnected`."""
        try:
            return await self.recv()
        except Disconnected as end:
            if end.reason != "closed":
                raise
        raise StopAsyncIteration

    async def write(
        self,
        region: Region,
        handle: Data,
        length: int | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[RmaOptions],
    ) -> None:
        """See `fabricci.Connection.write`."""
        await self._transfer(describe_write(region, handle, Shape.one(length), options), timeout)

    async def read(
        self,
        region: Region,
        handle: Data,
        length: int | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[RmaOptions],
    ) -> None:
        """See `fabricci.Connection.read`."""
        await self._transfer(describe_read(region, handle, Shape.one(length), options), timeout)

    async def write_pages(
        self,
        region: Region,
        handle: Data,
        page_len: int,
        ours: Pages,
        theirs: Pages,
        *,
        timeout: float | None = None,
        **options: Unpack[RmaOptions],
    ) -> None:
        """See `fabricci.Connection.write_pages`."""
        await self._transfer(describe_write(region, handle, Shape.pages(page_len, ours, theirs), options), timeout)

    async def read_pages(
        self,
        region: Region,
        handle: Data,
        page_len: int,
        ours: Pages,
        theirs: Pages,
        *,
        timeout: float | None = None,
        **options: Unpack[RmaOptions],
    ) -> None:
        """See `fabricci.Connection.read_pages`."""
        await self._transfer(describe_read(region, handle, Shape.pages(page_len, ours, theirs), options), timeout)

    async def write_ranges(
        self,
        region: Region,
        handle: Data,
        ours: Ranges,
        theirs: Ranges,
        *,
        timeout: float | None = None,
        **options: Unpack[RmaOptions],
    ) -> None:
        """See `fabricci.Connection.write_ranges`."""
        await self._transfer(describe_write(region, handle, Shape.ranges(ours, theirs), options), timeout)

    async def read_ranges(
        self,
        region: Region,
        handle: Data,
        ours: Ranges,
        theirs: Ranges,
        *,
        timeout: float | None = None,
        **options: Unpack[RmaOptions],
    ) -> None:
        """See `fabricci.Connection.read_ranges`."""
        await self._transfer(describe_read(region, handle, Shape.ranges(ours, theirs), options), timeout)

    async def _transfer(self, rma: _native.Rma, timeout: float | None) -> None:
        await self._waiters.give(self._native.rma(rma, timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


class ConnectRequest(BaseRequest[Connection]):
    """See `fabricci.ConnectRequest`."""


class Endpoint(BaseEndpoint[ConnectRequest, Connection]):
    """See `fabricci.Endpoint`."""

    def _prepare_waits(self, spin: float) -> None:
        self._waiters = Waiters(self._native.serve_tasks(), spin)

    def _connection(self, native: _native.Connection) -> Connection:
        return Connection(self._native, self._waiters, native)

    def _request(self, native: _native.Request) -> ConnectRequest:
        return ConnectRequest(self, native)

    async def connect(
        self, uri: str, payload: Data = b"", *, attribute: Attribute = "reliable_ordered", timeout: float | None = None
    ) -> Connection:
        """See `fabricci.Endpoint.connect`. A host name is looked up in the loop's executor, as asyncio's own are."""

        def begin() -> _native.Connection | _native.Call[_native.Connection]:
            begun: _native.Connection | _native.Call[_native.Connection] = self._native.connect(
                uri, payload, attribute, timeout
            )
            return begun

        def abandon(lookup: asyncio.Future[_native.Connection | _native.Call[_native.Connection]]) -> None:
            if not lookup.cancelled() and lookup.exception() is None:
                lookup.result().close()

        if has_host_name(uri):
            lookup = asyncio.get_running_loop().run_in_executor(None, begin)
            try:
                begun = await asyncio.shield(lookup)
            except asyncio.CancelledError:
                lookup.add_done_callback(abandon)
                raise
        else:
            begun = begin()
        return self._connection(await self._waiters.finish(begun) if isinstance(begun, _native.Call) else begun)

    async def register_async(self, buffer: Buffers, *, readable: bool = True, writable: bool | None = None) -> Region:
        """Like `register`, but the wait for a GPU is made in the loop's executor."""
        buffers: list[Any] = list(buffer) if isinstance(buffer, list | tuple) else [buffer]
        # Each thread has its own current stream, so the arrays are asked for their memory on this one.
        arrays = [find_gpu_array(item) for item in buffers]
        found: list[Any] = [array or item for array, item in zip(arrays, buffers, strict=True)]
        register = functools.partial(self.register, found, readable=readable, writable=writable)
        if any(array and array.stream == PER_THREAD_STREAM for array in arrays):
            return register()
        return await asyncio.to_thread(register)

    async def accept(self, timeout: float | None = None) -> Connection:
        """See `fabricci.Endpoint.accept`."""
        return self._connection(await self._waiters.take(self._native.accept, timeout))

    async def next_request(self, timeout: float | None = None) -> ConnectRequest:
        """See `fabricci.Endpoint.next_request`."""
        return self._request(await self._waiters.take(self._native.next_request, timeout))

    async def next_event(self, timeout: float | None = None) -> Event[ConnectRequest, Connection]:
        """Waits for the next event."""
        return self._event(await self._waiters.take(self._native.next_event, timeout))

    async def events(self) -> AsyncIterator[Event[ConnectRequest, Connection]]:
        """Gives events until the endpoint is closed."""
        self._native.check_open()
        with contextlib.suppress(Closed):
            while True:
                yield await self.next_event()

    async def close(self) -> None:
        """See `fabricci.Endpoint.close`. The lingering is done in the loop's executor."""
        await self._close(raises=True)

    async def _close(self, *, raises: bool) -> None:
        self._waiters.stop()
        lingering = asyncio.get_running_loop().run_in_executor(None, self._native.close(raises).wait)
        lingering.add_done_callback(lambda _: self._waiters.wake_all())
        await asyncio.shield(lingering)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._close(raises=False)
