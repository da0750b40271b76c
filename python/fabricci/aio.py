"""The classes of `fabricci`, for asyncio. Waits run on the running loop, and use no other thread.

Use an endpoint from one loop at a time. A wait that is cancelled or times out has taken nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Generator
from typing import TYPE_CHECKING, Any

from . import _native
from ._connection import BaseConnection, BaseTransfer, describe_read, describe_write
from ._deadline import END, EVENT, MESSAGE, NEVER, REQUEST, ROOM, Deadline
from ._devices import has_host_name
from ._endpoint import BaseEndpoint, BaseRequest
from ._memory import Message, Region, Window
from ._native import Shape
from ._tasks import Waiters
from ._values import Attribute
from .errors import Closed, Disconnected
from .events import Event

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from ._hints import Data, Pages, Ranges, RmaOptions

__all__ = ["ConnectRequest", "Connection", "Endpoint", "Message", "Region", "Transfer", "Window"]


class Transfer(BaseTransfer):
    """A send or an RMA that has started. It runs to its end whether or not it is awaited."""

    def __init__(self, waiters: Waiters, native: _native.Transfer) -> None:
        super().__init__(waiters.endpoint, native)
        self._waiters = waiters

    async def wait(self, timeout: float | None = None) -> None:
        """Waits until the bytes have arrived, or raises why they have not. So does awaiting the transfer itself."""
        await self._waiters.until(self._native.key, self._native.result, Deadline.after(timeout), END)

    def __await__(self) -> Generator[Any, None, None]:
        return self.wait().__await__()


class Connection(BaseConnection[Transfer]):
    """See `fabricci.Connection`."""

    def __init__(self, waiters: Waiters, native: _native.Connection) -> None:
        super().__init__(waiters.endpoint, native)
        self._waiters = waiters

    def _started(self, native: _native.Transfer) -> Transfer:
        return Transfer(self._waiters, native)

    async def send(self, data: Data, *, timeout: float | None = None) -> None:
        """See `fabricci.Connection.send`."""
        deadline, native = Deadline.after(timeout), self._native
        sent = await self._waiters.until(native.room_key, lambda: native.send(data), deadline, ROOM)
        if not isinstance(sent, bool):
            await self._waiters.until(sent.key, sent.result, deadline, END)

    async def recv(self, timeout: float | None = None) -> Message:
        """See `fabricci.Connection.recv`."""
        return Message(await self._waiters.until(self._key, self._native.take, Deadline.after(timeout), MESSAGE))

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
        deadline, native = Deadline.after(timeout), self._native
        started = await self._waiters.until(native.room_key, lambda: native.start_rma(rma, None), deadline, ROOM)
        await self._waiters.until(started.key, started.result, deadline, END)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


class ConnectRequest(BaseRequest[Connection]):
    """See `fabricci.ConnectRequest`."""


class Endpoint(BaseEndpoint[ConnectRequest, Connection]):
    """See `fabricci.Endpoint`."""

    def _open(self, uri: str | None, facing: str | None, settings: dict[str, object], spin: float) -> _native.Endpoint:
        self._waiters = Waiters(_native.Endpoint(uri, facing, settings, serves_tasks=True), spin)
        return self._waiters.endpoint

    def _connection(self, native: _native.Connection) -> Connection:
        return Connection(self._waiters, native)

    def _request(self, native: _native.Request) -> ConnectRequest:
        return ConnectRequest(self, native)

    async def connect(
        self, uri: str, payload: Data = b"", *, attribute: Attribute = "reliable_ordered", timeout: float | None = None
    ) -> Connection:
        """See `fabricci.Endpoint.connect`. A host name is looked up in the loop's executor, as asyncio's own are."""

        def start() -> _native.Transfer:
            return self._native.connect(uri, payload, attribute, timeout, None)

        def abandon(lookup: asyncio.Future[_native.Transfer]) -> None:
            if not lookup.cancelled() and lookup.exception() is None:
                self._native.abandon(lookup.result().key)

        if has_host_name(uri):
            lookup = asyncio.get_running_loop().run_in_executor(None, start)
            try:
                attempt = await asyncio.shield(lookup)
            except asyncio.CancelledError:
                lookup.add_done_callback(abandon)
                raise
        else:
            attempt = start()
        try:
            return self._connection(await self._waiters.until(attempt.key, attempt.result, NEVER, END))
        except BaseException:
            self._native.abandon(attempt.key)
            raise

    async def accept(self, timeout: float | None = None) -> Connection:
        """See `fabricci.Endpoint.accept`."""
        return await self._waiters.until(_native.REQUESTS, self._accept_next, Deadline.after(timeout), REQUEST)

    async def next_request(self, timeout: float | None = None) -> ConnectRequest:
        """See `fabricci.Endpoint.next_request`."""
        deadline = Deadline.after(timeout)
        return self._request(await self._waiters.until(_native.REQUESTS, self._native.take_request, deadline, REQUEST))

    async def next_event(self, timeout: float | None = None) -> Event[ConnectRequest, Connection]:
        """Waits for the next event."""
        return await self._waiters.until(_native.EVENTS, self._take_event, Deadline.after(timeout), EVENT)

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
        await asyncio.get_running_loop().run_in_executor(None, self._native.close(raises).wait)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._close(raises=False)
