"""Messages, regions and windows, which are the same for blocking code and for asyncio."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

from . import _native

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._connection import BaseConnection
    from ._hints import Pages, Ranges


@functools.total_ordering
class Message(_native.Exporter):
    """The bytes of a received message: a read-only buffer, 8-byte aligned, that outlives its connection.

    It slices, compares, hashes and decodes as `bytes` does, so a slice is a copy. `memoryview(message)` and
    `numpy.frombuffer(message)` make no copy.
    """

    __slots__ = ("_native",)

    def __init__(self, native: _native.Memory) -> None:
        self._native = native

    def __len__(self) -> int:
        return len(self._native)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, bytes | bytearray | memoryview | Message):
            return NotImplemented
        return memoryview(self) == memoryview(other)

    def __lt__(self, other: bytes | bytearray | Message) -> bool:
        if not isinstance(other, bytes | bytearray | Message):
            return NotImplemented
        # One byte more than the shorter has is enough to decide.
        return self[: len(other) + 1] < other[: len(self) + 1]

    def __hash__(self) -> int:
        return hash(memoryview(self))

    @overload
    def __getitem__(self, key: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, key: slice) -> bytes: ...
    def __getitem__(self, key: SupportsIndex | slice) -> int | bytes:
        return memoryview(self)[key].tobytes() if isinstance(key, slice) else memoryview(self)[operator.index(key)]

    def __iter__(self) -> Iterator[int]:
        return iter(memoryview(self))

    def __contains__(self, part: SupportsIndex | bytes) -> bool:
        return part in bytes(self)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        """Gives its text, as `bytes.decode` does."""
        return str(self, encoding, errors)

    def __reduce__(self) -> tuple[Callable[[bytes], Message], tuple[bytes]]:
        return _message_of, (bytes(self),)

    def __repr__(self) -> str:
        start = bytes(memoryview(self)[:32])
        return f"<Message of {len(self)} bytes: {start!r}{'...' if len(self) > len(start) else ''}>"


def _message_of(data: bytes) -> Message:
    return Message(_native.Memory.of_bytes(data))


class Region(_native.Exporter):
    """Memory that RMA can reach, from `Endpoint.register` or `allocate`. An allocated one is a writable buffer.

    It is closed when the last reference to it goes, so keep one for as long as a peer uses its handle.
    """

    __slots__ = ("_native",)

    def __init__(self, native: _native.Region) -> None:
        self._native = native

    @property
    def handle(self) -> bytes:
        """The 32 bytes that a peer needs to reach it."""
        return self._native.handle

    def window(
        self, connection: BaseConnection[Any], ranges: Ranges, *, readable: bool = True, writable: bool | None = None
    ) -> Window:
        """Lends one peer some `(start, stop)` ranges of bytes, which it sees laid end to end.

        The rights replace the region's own. By default the peer may write if the buffer is writable.
        """
        return Window(self, self._native.window(connection._native, ranges, readable, writable))

    def window_of_pages(
        self,
        connection: BaseConnection[Any],
        page_len: int,
        pages: Pages,
        *,
        readable: bool = True,
        writable: bool | None = None,
    ) -> Window:
        """Like `window`, but our page `pages[i]` is the window's page i. Our page n starts at n * page_len."""
        return Window(self, self._native.window_of_pages(connection._native, page_len, pages, readable, writable))

    def close(self) -> None:
        """Makes the handle stale and ends the windows, without waiting for any peer. Views of it stay valid."""
        self._native.close()

    # In a cycle with its buffer, the collector may empty that before it frees the native half. This runs no Python
    # code, in which a Ctrl-C would be raised and then ignored.
    __del__ = property(operator.attrgetter("_native.close"))

    def __len__(self) -> int:
        return self._native.length

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Region of {len(self)} bytes>"


class Window:
    """Ranges of a region that are lent to one peer. It is revoked when the last reference to it goes."""

    __slots__ = ("_native", "_region")

    def __init__(self, region: Region, native: _native.Window) -> None:
        self._region = region
        self._native = native

    @property
    def handle(self) -> bytes:
        """The 32 bytes that the peer needs to reach it. They are stale on any other connection."""
        return self._native.handle

    def revoke(self) -> None:
        """Takes the ranges back, whatever state the peer is in. Once this returns, no write through it lands."""
        self._native.revoke()

    def __len__(self) -> int:
        return self._native.length

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.revoke()

    def __repr__(self) -> str:
        return f"<Window of {len(self)} bytes>"
