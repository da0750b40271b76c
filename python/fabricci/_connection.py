"""What the blocking and the asyncio connections and transfers share: all that does not wait."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from . import _native
from ._memory import Region
from ._native import Shape
from ._values import Address, Attribute, Counters, Identity, Process, RmaMethod, identity_from, origin_from
from .errors import Full

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from ._hints import Data, Pages, Parts, Ranges, RmaOptions

T = TypeVar("T")
Subject = TypeVar("Subject")

FULL = (
    "the connection is full: call wait_writable or wait for a Writable event,"
    " and take the Send events of the calls that had a context"
)


def describe_write(region: Region, handle: Data, shape: Shape, options: RmaOptions) -> _native.Rma:
    return _native.Rma(True, checked(region), handle, shape, **options)


def describe_read(region: Region, handle: Data, shape: Shape, options: RmaOptions) -> _native.Rma:
    return _native.Rma(False, checked(region), handle, shape, **options)


def checked(region: Region) -> Region:
    if not isinstance(region, Region):
        raise TypeError(f"expected a Region, not {type(region).__name__}: use endpoint.register")
    return region


class BaseTransfer:
    def __init__(self, native: _native.Transfer) -> None:
        self._native = native

    def done(self) -> bool:
        """Whether it has ended, in success or failure, so that `wait` would not wait and its buffer is free."""
        return self._native.done()

    def cancel(self) -> bool:
        """Takes the buffer back, and returns whether the transfer was still running.

        A message still arrives whole, from a copy. An RMA stops, unless all its bytes have already left.
        """
        was_running = not self.done()
        self._native.recall()
        return was_running


class BaseConnection(ABC, Generic[T]):
    def __init__(self, endpoint: _native.Endpoint, native: _native.Connection) -> None:
        self._endpoint = endpoint
        self._native = native
        self._key = native.key

    @abstractmethod
    def _started(self, native: _native.Transfer) -> T: ...

    @property
    def peer_uri(self) -> str:
        """The URI of the peer's endpoint, as the peer states it."""
        return self._native.peer_uri

    @property
    def origin(self) -> Address | Process | None:
        """Where the peer was observed to be, if the link can tell."""
        return origin_from(self._native.origin)

    @property
    def peer_identity(self) -> Identity | None:
        """Who the peer's certificate says that it is. With no certificates, or off tcp, there is none."""
        return identity_from(self._native.peer_identity)

    @property
    def is_encrypted(self) -> bool:
        """Whether TLS carries it. On shared memory, which needs no encryption, this is false."""
        return self._native.is_encrypted

    @property
    def transport(self) -> str:
        """The link that really carries it, such as "sm" or "tcp"."""
        return self._native.transport

    @property
    def attribute(self) -> Attribute:
        """What it promises."""
        return self._native.attribute

    @property
    def max_send_size(self) -> int:
        """The largest message: the smaller of the two ends' limits."""
        return self._native.max_send_size

    @property
    def closed(self) -> bool:
        """Whether it has ended, for any reason. Unless this program closed it, `recv` may still have messages."""
        return self._native.closed

    @property
    def rma_method(self) -> RmaMethod | None:
        """How our latest RMA on it moved, unless there was none or it has ended."""
        return self._native.rma_method

    @property
    def send_timeout(self) -> float | None:
        """How many seconds the peer may take nothing before the connection ends."""
        return self._native.send_timeout

    @send_timeout.setter
    def send_timeout(self, seconds: float | None) -> None:
        self._native.send_timeout = seconds

    @property
    def keepalive(self) -> float | None:
        """How many seconds the peer may be silent before `recv` raises `Disconnected`, or there is an event."""
        return self._native.keepalive

    @keepalive.setter
    def keepalive(self, seconds: float | None) -> None:
        self._native.keepalive = seconds

    @property
    def queue_limit(self) -> int | None:
        """How many bytes may wait here for the peer to make room, if it has a limit of its own."""
        return self._native.queue_limit

    @queue_limit.setter
    def queue_limit(self, limit: int | None) -> None:
        self._native.queue_limit = limit

    def counters(self) -> Counters:
        """Its traffic so far, or at its end."""
        return Counters(**dict(self._native.counters()))

    def pause(self) -> None:
        """Stops giving out its messages. They wait, and then so does the sender, whose send timeout does not run."""
        self._native.set_paused(True)

    def resume(self) -> None:
        """Undoes any number of `pause` calls."""
        self._native.set_paused(False)

    def close(self) -> None:
        """Ends it without waiting. Earlier sends still go out, within the linger; unread messages are dropped."""
        self._native.close()

    def start_send(self, data: Parts, *, context: object = None) -> T:
        """Starts a send, whose transfer ends when the message has arrived. Leave the buffer alone until then.

        With a `context`, a `Send` event also follows. It never waits: with no room, it raises `Full`. See
        `wait_writable`.
        """
        return self._start(self._native.start_send, data, context)

    def start_write(
        self,
        region: Region,
        handle: Data,
        length: int | None = None,
        *,
        context: object = None,
        **options: Unpack[RmaOptions],
    ) -> T:
        """Starts a `write`. See `start_send`."""
        return self._start(self._native.start_rma, describe_write(region, handle, Shape.one(length), options), context)

    def start_read(
        self,
        region: Region,
        handle: Data,
        length: int | None = None,
        *,
        context: object = None,
        **options: Unpack[RmaOptions],
    ) -> T:
        """Starts a `read`. See `start_send`."""
        return self._start(self._native.start_rma, describe_read(region, handle, Shape.one(length), options), context)

    def start_write_pages(
        self,
        region: Region,
        handle: Data,
        page_len: int,
        ours: Pages,
        theirs: Pages,
        *,
        context: object = None,
        **options: Unpack[RmaOptions],
    ) -> T:
        """Starts a `write_pages`. See `start_send`."""
        return self._start(
            self._native.start_rma,
            describe_write(region, handle, Shape.pages(page_len, ours, theirs), options),
            context,
        )

    def start_read_pages(
        self,
        region: Region,
        handle: Data,
        page_len: int,
        ours: Pages,
        theirs: Pages,
        *,
        context: object = None,
        **options: Unpack[RmaOptions],
    ) -> T:
        """Starts a `read_pages`. See `start_send`."""
        return self._start(
            self._native.start_rma, describe_read(region, handle, Shape.pages(page_len, ours, theirs), options), context
        )

    def start_write_ranges(
        self,
        region: Region,
        handle: Data,
        ours: Ranges,
        theirs: Ranges,
        *,
        context: object = None,
        **options: Unpack[RmaOptions],
    ) -> T:
        """Starts a `write_ranges`. See `start_send`."""
        return self._start(
            self._native.start_rma, describe_write(region, handle, Shape.ranges(ours, theirs), options), context
        )

    def start_read_ranges(
        self,
        region: Region,
        handle: Data,
        ours: Ranges,
        theirs: Ranges,
        *,
        context: object = None,
        **options: Unpack[RmaOptions],
    ) -> T:
        """Starts a `read_ranges`. See `start_send`."""
        return self._start(
            self._native.start_rma, describe_read(region, handle, Shape.ranges(ours, theirs), options), context
        )

    def _start(
        self, start: Callable[[Subject, object], _native.Transfer | None], subject: Subject, context: object
    ) -> T:
        if (started := start(subject, context)) is None:
            raise Full(FULL)
        return self._started(started)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BaseConnection) and (self._endpoint, self._key) == (other._endpoint, other._key)

    def __hash__(self) -> int:
        return self._key

    def __repr__(self) -> str:
        return f"<Connection with {self.peer_uri or self.origin!r} over {self.transport}>"
