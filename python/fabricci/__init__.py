"""Connections, messages and remote memory access (RMA) over shared memory and libfabric.

The classes here block. `fabricci.aio` has the same ones for asyncio, and `fabricci.events` what `next_event` gives.
"""

from . import _native, events
from ._blocking import Connection, ConnectRequest, Endpoint, Transfer
from ._devices import devices
from ._memory import Message, Region, Window
from ._values import Address, Counters, Device, Identity, Process
from .errors import (
    AuthenticationFailed,
    BufferTooSmall,
    Closed,
    Disconnected,
    Error,
    Full,
    InvalidArgument,
    Rejected,
    RmaFailed,
    TimedOut,
    Unavailable,
    Undelivered,
    Unreachable,
)

__version__: str = _native.VERSION

__all__ = [
    "Address",
    "AuthenticationFailed",
    "BufferTooSmall",
    "Closed",
    "ConnectRequest",
    "Connection",
    "Counters",
    "Device",
    "Disconnected",
    "Endpoint",
    "Error",
    "Full",
    "Identity",
    "InvalidArgument",
    "Message",
    "Process",
    "Region",
    "Rejected",
    "RmaFailed",
    "TimedOut",
    "Transfer",
    "Unavailable",
    "Undelivered",
    "Unreachable",
    "Window",
    "devices",
    "events",
]
