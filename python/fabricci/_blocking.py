"""The classes whose calls block. They release the GIL meanwhile, and any thread may make any call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from . import _native
from ._connection import BaseConnection, BaseTransfer, describe_read, describe_write
from ._deadline import END, EVENT, MESSAGE, NEVER, REQUEST, ROOM, Deadline
from ._endpoint import BaseEndpoint, BaseRequest
from ._memory import Message, Region
from ._native import Shape
from ._values import Attribute
from .errors import Closed, Disconnected
from .events import Event

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from ._hints import Data, Pages, Ranges, RmaOptions

T = TypeVar("T")


def until(endpoint: _native.Endpoint, key: int, attempt: Callable[[], T | None], deadline: Deadline, what: str) -> T:
    """Makes the attempt whenever the key is ready, until it gives something."""
    while (found := attempt()) is None:
        if not endpoint.wait(key, deadline.left()):
            raise deadline.missed(what)
    return found


class Transfer(BaseTransfer):
    """A send or an RMA that has started. It runs to its end whether or not anyone waits for it."""

    def wait(self, timeout: float | None = None) -> None:
        """Waits until the bytes have arrived, or raises why they have not. It may be called again."""
        until(self._endpoint, self._native.key, self._native.result, Deadline.after(timeout), END)


class Connection(BaseConnection[Transfer]):
    """A connection with a peer. It lives until either end closes it, whether or not this object does."""

    def _started(self, native: _native.Transfer) -> Transfer:
        return Transfer(self._endpoint, native)

    def send(self, data: Data, *, timeout: float | None = None) -> None:
        """Sends any contiguous buffer, waiting if the connection is full. You may change the buffer on return.

        A changeable buffer of over 64 KiB is not copied, so the call waits until it has arrived. If that wait is cut
        short, the message is still on its way.
        """
        deadline = NEVER if timeout is None else Deadline.after(timeout)
        if (sent := self._native.send(data)) is True:
            return
        if sent is None:
            sent = until(self._endpoint, self._native.room_key, partial(self._native.send, data), deadline, ROOM)
        if not isinstance(sent, bool):
            until(self._endpoint, sent.key, sent.result, deadline, END)

    def recv(self, timeout: float | None = None) -> Message:
        """Waits for the next message. After the last, it raises `Disconnected`.

        From the first call on, this connection's messages and its end are not events.
        """
        if (memory := self._native.recv(timeout)) is None:
            raise Deadline(timeout).missed(MESSAGE)
        return Message(memory)

    def __iter__(self) -> Iterator[Message]:
        """Gives messages until either end closes the connection in order. Any other end raises `Disconnected`."""
        try:
            while True:
                yield self.recv()
        except Disconnected as end:
            if end.reason != "closed":
                raise

    def write(
        self,
        region: Region,
        handle: Data,
        length: int | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[RmaOptions],
    ) -> None:
        """Copies `length` bytes, or the rest of `region`, to the peer's, and waits until they are in place.

        Every RMA takes `local_offset` and `remote_offset`; a `message`, which the peer receives only once the bytes are
        in place; and `fence`, to start after all earlier RMA. After a timeout the transfer may still be running.
        """
        self._transfer(describe_write(region, handle, Shape.one(length), options), timeout)

    def read(
        self,
        region: Region,
        handle: Data,
        length: int | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[RmaOptions],
    ) -> None:
        """Like `write`, from the peer's region to ours."""
        self._transfer(describe_read(region, handle, Shape.one(length), options), timeout)

    def write_pages(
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
        """Like `write`, but our page `ours[i]` goes to the peer's page `theirs[i]`. Page n starts at n * page_len."""
        self._transfer(describe_write(region, handle, Shape.pages(page_len, ours, theirs), options), timeout)

    def read_pages(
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
        """Like `write_pages`, from the peer's pages to ours."""
        self._transfer(describe_read(region, handle, Shape.pages(page_len, ours, theirs), options), timeout)

    def write_ranges(
        self,
        region: Region,
        handle: Data,
        ours: Ranges,
        theirs: Ranges,
        *,
        timeout: float | None = None,
        **options: Unpack[RmaOptions],
    ) -> None:
        """Like `write`, for `(start, stop)` ranges of bytes. The two lists need only the same total length."""
        self._transfer(describe_write(region, handle, Shape.ranges(ours, theirs), options), timeout)

    def read_ranges(
        self,
        region: Region,
        handle: Data,
        ours: Ranges,
        theirs: Ranges,
        *,
        timeout: float | None = None,
        **options: Unpack[RmaOptions],
    ) -> None:
        """Like `write_ranges`, from the peer's ranges to ours."""
        self._transfer(describe_read(region, handle, Shape.ranges(ours, theirs), options), timeout)

    def _transfer(self, rma: _native.Rma, timeout: float | None) -> None:
        deadline, native = Deadline.after(timeout), self._native
        started = until(self._endpoint, native.room_key, lambda: native.start_rma(rma, None), deadline, ROOM)
        until(self._endpoint, started.key, started.result, deadline, END)


class ConnectRequest(BaseRequest[Connection]):
    """A peer's request to connect. It may be kept and answered later, and dropping it rejects it."""


class Endpoint(BaseEndpoint[ConnectRequest, Connection]):
    """One or more listening addresses, their connections, and one stream of events."""

    def _open(self, uri: str | None, facing: str | None, settings: dict[str, object], spin: float) -> _native.Endpoint:
        return _native.Endpoint(uri, facing, settings, serves_tasks=False)

    def _connection(self, native: _native.Connection) -> Connection:
        return Connection(self._native, native)

    def _request(self, native: _native.Request) -> ConnectRequest:
        return ConnectRequest(self, native)

    def connect(
        self, uri: str, payload: Data = b"", *, attribute: Attribute = "reliable_ordered", timeout: float | None = None
    ) -> Connection:
        """Connects to the endpoint at `uri`, whose program sees the payload, of up to 1,024 bytes, in its request.

        With no `timeout`, the endpoint's `connect_timeout` applies.
        """
        attempt = self._native.connect(uri, payload, attribute, timeout, None)
        try:
            return self._connection(until(self._native, attempt.key, attempt.result, NEVER, END))
        except BaseException:
            self._native.abandon(attempt.key)
            raise

    def accept(self, timeout: float | None = None) -> Connection:
        """Waits for a peer and accepts it. From the first call on, requests are not events."""
        return until(self._native, _native.REQUESTS, self._accept_next, Deadline.after(timeout), REQUEST)

    def next_request(self, timeout: float | None = None) -> ConnectRequest:
        """Like `accept`, but gives the request, to be looked at and answered."""
        deadline = Deadline.after(timeout)
        return self._request(until(self._native, _native.REQUESTS, self._native.take_request, deadline, REQUEST))

    def next_event(self, timeout: float | None = None) -> Event[ConnectRequest, Connection]:
        """Waits for the next event."""
        return until(self._native, _native.EVENTS, self._take_event, Deadline.after(timeout), EVENT)

    def events(self) -> Iterator[Event[ConnectRequest, Connection]]:
        """Gives events until the endpoint is closed."""
        self._native.check_open()
        with contextlib.suppress(Closed):
            while True:
                yield self.next_event()

    def close(self) -> None:
        """Ends every connection, wait and region, and waits for earlier sends to arrive.

        Raises `Undelivered` if it gives up on any. The end of a `with` block prints a line instead.
        """
        self._native.close(raises=True).wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._native.close(raises=False).wait()
