"""Plain values that calls take and give."""

from collections.abc import ItemsView
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple, TypeAlias

Attribute: TypeAlias = Literal["reliable_ordered", "reliable_unordered", "unreliable"]
RmaMethod: TypeAlias = Literal["frames", "copy", "native"]
Reason: TypeAlias = Literal["closed", "lost", "timed_out", "protocol", "cut_short", "unknown"]


class Address(NamedTuple):
    """The origin of a peer on the network."""

    host: str
    port: int


class Process(NamedTuple):
    """The origin of a peer on shared memory. It has no `pid` if ours cannot see its pid namespace."""

    pid: int | None
    uid: int
    gid: int


class Identity(NamedTuple):
    """A peer's verified certificate: its DNS names and URIs, and the whole of it in DER."""

    names: tuple[str, ...]
    certificate: bytes


def identity_from(fields: tuple[list[str], bytes] | None) -> Identity | None:
    return None if fields is None else Identity(tuple(fields[0]), fields[1])


def origin_from(fields: tuple[str, int] | tuple[int | None, int, int] | None) -> Address | Process | None:
    if fields is None:
        return None
    return Address(*fields) if len(fields) == 2 else Process(*fields)


@dataclass(frozen=True, kw_only=True)
class Device:
    """Something that an endpoint can be opened on."""

    name: str
    transport: str
    uri: str
    is_up: bool


@dataclass(frozen=True, kw_only=True)
class Counters:
    """The traffic of a connection, or of all that an endpoint has had. The last two are the queue right now."""

    messages_sent: int
    bytes_sent: int
    messages_received: int
    bytes_received: int
    bytes_written: int
    bytes_read: int
    times_full: int
    timeouts: int
    connections_opened: int
    connections_closed: int
    connections_cut_short: int
    requests_rejected: int
    rma_served: int
    rma_refused: int
    queued_operations: int
    queued_bytes: int

    def items(self) -> ItemsView[str, int]:
        """Every count with its name, for an exporter. The `queued_` ones go up and down, and the others only grow."""
        return asdict(self).items()
