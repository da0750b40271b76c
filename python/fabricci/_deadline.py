"""The timeout of a call, which may be spread over several waits."""

from __future__ import annotations

from time import monotonic

from .errors import InvalidArgument, TimedOut

# What a call was waiting for.
MESSAGE = "a message"
REQUEST = "a peer to connect"
EVENT = "an event"
ROOM = "room on the connection: nothing was sent"
END = "the transfer to end: it is still running"


class Deadline:
    __slots__ = ("end", "timeout")

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self.end = None if timeout is None else monotonic() + timeout

    @staticmethod
    def after(timeout: float | None) -> Deadline:
        if timeout is None:
            return NEVER
        if not timeout >= 0:
            raise InvalidArgument(f"timeout must be zero or more seconds, not {timeout}")
        return Deadline(timeout)

    def left(self) -> float | None:
        return None if self.end is None else max(self.end - monotonic(), 0.0)

    def missed(self, what: str) -> TimedOut:
        return TimedOut(f"timed out after {self.timeout} s waiting for {what}")


NEVER = Deadline(None)
