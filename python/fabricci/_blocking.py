"""The classes whose calls block. They release the GIL meanwhile, and any thread may make any call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from . import _native
from ._connection import BaseConnection, BaseTransfer, describe_read, describe_write
from ._endpoint import BaseEndpoint, BaseRequest
from ._memory import Message, Region
from ._native import Shape
from ._values import Attribute, Reason
from .errors import Closed, Disconnected
from .events import Event

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from ._hints import Data, Pages, Parts, Ranges, RmaOptions


class Transfer(BaseTransfer):
    """A send or an RMA that has started. It runs to its end whether or not anyone waits for it."""

    def wait(self, timeout: float | None = None) -> None:
        """Waits until the bytes have arrived, or raises why they have not. It may be called again."""
        self._native.wait(timeout)
        self._native.check()


class Connection(BaseConnection[Transfer]):
    """A connection with a peer. It lives until either end closes it, whether or not this object does."""

    def _started(self, native: _native.Transfer) -> Transfer:
        return Transfer(native)

    def send(self, data: Parts, *, timeout: float | None = None) -> None:
        """Sends any contiguous buffer, waiting if the connection is full. You may change the buffer on return.

        A list of buffers goes as one message, in which they lie end to end.

        A changeable buffer of over 64 KiB is not copied, so the call waits until the link has taken all of it. If that
        wait is cut short, the rest goes from a copy.
        """
        self._native.send(data, timeout)

    def recv(self, timeout: float | None = None) -> Message:
        """Waits for the next message. After the last, it raises `Disconnected`.

        From the first call on, this connection's messages and its end are not events.
        """
        return Message(self._native.recv(timeout))

    def recv_into(self, buffer: Data, timeout: float | None = None) -> int:
        """Like `recv`, but puts the message at the start of a writable buffer, and gives its length in bytes.

        A message of over 64 KiB that arrives during the call lands straight there. One that does not fit raises
        `BufferTooSmall`, and stays the next. The rest of the buffer may change, and all of it if the call raises.
        """
        length: int = self._native.recv_into(buffer, timeout)
        return length

    def flush(self, timeout: float | None = None) -> None:
        """Waits until every earlier send and RMA has ended. It raises `Disconnected` if a message may be lost."""
        self._native.flush(timeout)

    def wait_writable(self, timeout: float | None = None) -> None:
        """Waits until there is room for the `start_` call that last raised `Full`. Another call may take it first."""
        self._native.wait_writable(timeout)

    def wait_closed(self, timeout: float | None = None) -> Reason:
        """Waits until it is `closed`, and gives the reason. It takes no message."""
        reason: Reason = self._native.wait_closed(timeout)
        return reason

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
        in place; and `fence`, to start after all earlier RMA. A timeout or Ctrl-C stops the transfer where it is.
        """
        self._native.rma(describe_write(region, handle, Shape.one(length), options), timeout)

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
        self._native.rma(describe_read(region, handle, Shape.one(length), options), timeout)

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
        self._native.rma(describe_write(region, handle, Shape.pages(page_len, ours, theirs), options), timeout)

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
        self._native.rma(describe_read(region, handle, Shape.pages(page_len, ours, theirs), options), timeout)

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
        self._native.rma(describe_write(region, handle, Shape.ranges(ours, theirs), options), timeout)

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
        self._native.rma(describe_read(region, handle, Shape.ranges(ours, theirs), options), timeout)


class ConnectRequest(BaseRequest[Connection]):
    """A peer's request to connect. It may be kept and answered later, and dropping it rejects it."""


class Endpoint(BaseEndpoint[ConnectRequest, Connection]):
    """One or more listening addresses, their connections, and one stream of events."""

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
        return self._connection(self._native.connect(uri, payload, attribute, timeout))

    def accept(self, timeout: float | None = None) -> Connection:
        """Waits for a peer and accepts it. From the first call on, requests are not events."""
        return self._connection(self._native.accept(timeout))

    def next_request(self, timeout: float | None = None) -> ConnectRequest:
        """Like `accept`, but gives the request, to be looked at and answered."""
        return self._request(self._native.next_request(timeout))

    def next_event(self, timeout: float | None = None) -> Event[ConnectRequest, Connection]:
        """Waits for the next event."""
        return self._event(self._native.next_event(timeout))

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
