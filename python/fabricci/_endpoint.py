"""What the blocking and the asyncio endpoints and requests share: all that does not wait."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from . import _exit, _logs, _native, events
from ._memory import Message, Region
from ._values import Address, Attribute, Counters, Identity, Process, identity_from, origin_from
from .errors import InvalidArgument

if TYPE_CHECKING:
    from ._hints import Buffers, Data

C = TypeVar("C")
R = TypeVar("R")


class BaseEndpoint(ABC, Generic[R, C]):
    def __init__(
        self,
        uri: str | None = None,
        *,
        facing: str | None = None,
        device: str | None = None,
        also_listen: Sequence[str] = (),
        advertise: str | None = None,
        same_host: bool | None = None,
        dial_only: bool = False,
        any_user: bool = False,
        flows: int | None = None,
        key: Data | None = None,
        key_file: str | os.PathLike[str] | None = None,
        second_key: Data | None = None,
        second_key_file: str | os.PathLike[str] | None = None,
        certificates: Sequence[str | os.PathLike[str]] | None = None,
        encryption: Literal["where_possible", "required", "off"] | None = None,
        connect_timeout: float = 30.0,
        send_timeout: float | EllipsisType | None = ...,
        peer_timeout: float | None = None,
        keepalive: float | None = None,
        linger: float | EllipsisType | None = ...,
        spin: float = 50e-6,
        max_send_size: int | None = None,
        max_operations: int | None = None,
        max_queued_bytes: int | None = None,
        max_receive_bytes: int | None = None,
        max_requests: int | None = None,
        progress: Literal["background", "manual"] = "background",
    ) -> None:
        """Listens at `uri`, or at a free address that leads to the URI `facing`, or else on the default device.

        The settings are those of the Rust `Builder`, with times in seconds. There is no send timeout by default. A
        `peer_timeout` of None is 30 s, or the send timeout if that is given, and 0 is no limit. A `max_send_size` of
        None is 2 GiB, or `max_receive_bytes` if that is less. `certificates` is three paths: the chain, the private key
        and the authorities.
        """
        if isinstance(also_listen, str):
            raise InvalidArgument(f"also_listen is a list of URIs: write [{also_listen!r}]")
        if key is not None and key_file is not None:
            raise InvalidArgument("give key or key_file, but not both")
        if second_key is not None and second_key_file is not None:
            raise InvalidArgument("give second_key or second_key_file, but not both")
        settings: dict[str, object] = {
            "device": device,
            "also_listen": also_listen,
            "advertise": advertise,
            "same_host": same_host,
            "dial_only": dial_only,
            "any_user": any_user,
            "flows": flows,
            "key": key,
            "key_file": key_file,
            "second_key": second_key,
            "second_key_file": second_key_file,
            "certificates": certificates,
            "encryption": encryption,
            "connect_timeout": connect_timeout,
            "peer_timeout": peer_timeout,
            "keepalive": keepalive,
            "spin": spin,
            "max_send_size": max_send_size,
            "max_operations": max_operations,
            "max_queued_bytes": max_queued_bytes,
            "max_receive_bytes": max_receive_bytes,
            "max_requests": max_requests,
            "progress": progress,
        }
        # For these two, None is no limit, which is not the default.
        limits = {"send_timeout": send_timeout, "linger": linger}
        settings |= {name: value for name, value in limits.items() if value is not ...}
        _logs.start()
        self._native = _native.Endpoint(uri, facing, settings)
        self._prepare_waits(spin)
        _exit.close_when_worker_ends(self._native)

    def _prepare_waits(self, spin: float) -> None:
        """Threads need nothing more."""

    @abstractmethod
    def _connection(self, native: _native.Connection) -> C: ...

    @abstractmethod
    def _request(self, native: _native.Request) -> R: ...

    @property
    def uri(self) -> str:
        """Where peers reach it: the advertised URI, or else the first of `uris`. It is empty with `dial_only`."""
        return self._native.uri

    @property
    def uris(self) -> list[str]:
        """Where it listens."""
        return self._native.uris

    @property
    def closed(self) -> bool:
        """Whether it has been closed, or belongs to the parent of a fork."""
        return self._native.closed

    def stop_listening(self) -> None:
        """Frees its addresses for a successor. Its connections carry on.

        `accept` and `next_request` give the requests that had arrived, and then raise `Closed`.
        """
        self._native.stop_listening()

    def register(self, buffer: Buffers, *, readable: bool = True, writable: bool | None = None) -> Region:
        """Makes a region of a buffer or tensor, with no copy. It keeps that alive and unresizable.

        The items must lie end to end, but the axes may be in any order. The region is the bytes as they lie.

        A list of buffers makes one region, in which they lie end to end. They must all be on the host, or on one GPU.

        `readable` and `writable` are what peers may do. By default they may write unless the buffer is read-only. A
        list that has both kinds needs `writable=False`.

        For an array on a CUDA GPU this waits for the work on its current stream. RMA waits for no later work, and
        nothing stops PyTorch's `resize_`.
        """
        return Region(self._native.register(buffer, readable, writable))

    def allocate(self, length: int, *, readable: bool = True, writable: bool = True) -> Region:
        """Allocates a zeroed, page-aligned region. It is the fastest kind between processes of one host."""
        return Region(self._native.allocate(length, readable, writable))

    def start_connect(
        self,
        uri: str,
        payload: Data = b"",
        *,
        attribute: Attribute = "reliable_ordered",
        timeout: float | None = None,
        context: object = None,
    ) -> None:
        """Like `connect`, but the outcome is a `Connect` event. It waits only to look a host name up."""
        self._native.start_connect(uri, payload, attribute, timeout, context)

    def wake(self, context: object = None) -> None:
        """Queues a `Wake` event. Any thread may call it."""
        self._native.wake(context)

    def counters(self) -> Counters:
        """The traffic of all its connections, past and present."""
        return Counters(**dict(self._native.counters()))

    def _event(self, parts: tuple[str, _native.Connection | None, Any, Any]) -> events.Event[R, C]:
        kind, native, content, error = parts
        connection: Any = native and self._connection(native)
        match kind:
            case "Recv":
                return events.Recv(connection, Message(content))
            case "Send":
                return events.Send(connection, content, error)
            case "ConnectRequest":
                return events.ConnectRequest(self._request(content))
            case "Connect":
                return events.Connect(connection, content, error)
            case "Disconnected":
                return events.Disconnected(connection, content)
            case "Writable":
                return events.Writable(connection)
            case "KeepaliveTimedOut":
                return events.KeepaliveTimedOut(connection)
            case "Wake":
                return events.Wake(content)
            case _:
                return events.DeviceFailed(error)

    def __repr__(self) -> str:
        return f"<Endpoint at {self.uri!r}>"


class BaseRequest(Generic[C]):
    def __init__(self, endpoint: BaseEndpoint[Any, C], native: _native.Request) -> None:
        self._endpoint = endpoint
        self._native = native

    @property
    def payload(self) -> bytes:
        """What the peer gave to `connect`."""
        return self._native.payload

    @property
    def peer_uri(self) -> str:
        """The URI of the peer's endpoint, as the peer states it."""
        return self._native.peer_uri

    @property
    def origin(self) -> Address | Process | None:
        """Where the request came from, if the link can tell. The peer cannot choose it."""
        return origin_from(self._native.origin)

    @property
    def peer_identity(self) -> Identity | None:
        """Who the peer's certificate says that it is. With no certificates, or off tcp, there is none."""
        return identity_from(self._native.peer_identity)

    @property
    def attribute(self) -> Attribute:
        """The kind of connection that the peer asks for."""
        return self._native.attribute

    def accept(self) -> C:
        """Accepts, without waiting. It raises `Disconnected` if the peer has given up."""
        return self._endpoint._connection(self._native.accept())

    def reject(self, reason: Data = b"") -> None:
        """Makes the peer's `connect` raise `Rejected`, with a reason of up to 1,024 bytes."""
        self._native.reject(reason)

    def __repr__(self) -> str:
        return f"<ConnectRequest from {self.peer_uri or self.origin!r}>"
