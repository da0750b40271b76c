"""The exceptions. Each derives from `Error`, and from the built-in that fits."""

from ._values import Reason


class Error(Exception):
    """The base of all of fabricci's exceptions."""


class TimedOut(Error, TimeoutError):
    """A call's timeout, or the connect, send or peer timeout ran out."""


class InvalidArgument(Error, ValueError):
    """A URI, setting, buffer, length or page number cannot be used. Nothing was done."""


class BufferTooSmall(InvalidArgument):
    """The next message has `needed` bytes, which is more than the buffer holds. It is still the next message."""

    needed: int = 0


class Closed(Error, ValueError):
    """The object is closed, answered or a parent process's, or no request can come after `stop_listening`."""


class RmaFailed(Error, ValueError):
    """A handle was stale, a range or right was wrong, or the local region was closed meanwhile."""


class Full(Error, BlockingIOError):
    """A `start_` call found no room on its connection, and started nothing."""


class Unavailable(Error, OSError):
    """This machine refused: the address is in use, libfabric or a device is missing, or a resource ran out."""


class Unreachable(Error, ConnectionRefusedError):
    """The host is unknown, nobody listens there, or the two ends share no protocol version."""


class AuthenticationFailed(Error, ConnectionRefusedError):
    """The two ends differ in their key or in whether they encrypt, or one refused the other's certificate."""


class Rejected(Error, ConnectionRefusedError):
    """The peer's program rejected the request, and gave the bytes in `reason`."""

    reason: bytes = b""


class Disconnected(Error, ConnectionError):
    """The connection has ended. `reason` is "closed" if either end closed it in order."""

    reason: Reason = "unknown"


class Undelivered(Error, ConnectionError):
    """`close` gave up on `count` sends, since a peer died, stopped answering or stopped reading. It is closed."""

    count: int = 0
