"""What `Endpoint.next_event` gives, as classes that `match` can take apart. There may be more kinds in future."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ._memory import Message
from ._values import Reason
from .errors import Error

# The connection and request classes of `fabricci` or of `fabricci.aio`.
_C = TypeVar("_C")
_R = TypeVar("_R")


@dataclass(slots=True)
class ConnectRequest(Generic[_R]):
    """A peer wants to connect. `request.accept()` gives the connection, and dropping the request rejects it."""

    request: _R


@dataclass(slots=True)
class Connect(Generic[_C]):
    """A `start_connect` has ended, with either a connection or an error."""

    connection: _C | None
    context: Any
    error: Error | None


@dataclass(slots=True)
class Recv(Generic[_C]):
    """A message, or an RMA's completion message, has arrived."""

    connection: _C
    message: Message


@dataclass(slots=True)
class Send(Generic[_C]):
    """A send or an RMA that was started with a context has ended."""

    connection: _C
    context: Any
    error: Error | None


@dataclass(slots=True)
class Disconnected(Generic[_C]):
    """The connection has ended, other than by our own `close`. It is that connection's last event."""

    connection: _C
    reason: Reason


@dataclass(slots=True)
class Writable(Generic[_C]):
    """A connection that raised `Full` has room again."""

    connection: _C


@dataclass(slots=True)
class KeepaliveTimedOut(Generic[_C]):
    """The peer was silent for the whole keepalive time. The connection stays open, with its keepalive off."""

    connection: _C


@dataclass(slots=True)
class Wake:
    """Someone called `Endpoint.wake`."""

    context: Any


@dataclass(slots=True)
class DeviceFailed:
    """The endpoint's device is beyond use."""

    error: Error


Event = (
    ConnectRequest[_R]
    | Connect[_C]
    | Recv[_C]
    | Send[_C]
    | Disconnected[_C]
    | Writable[_C]
    | KeepaliveTimedOut[_C]
    | Wake
    | DeviceFailed
)
"""Any event: `Event[ConnectRequest, Connection]`."""
