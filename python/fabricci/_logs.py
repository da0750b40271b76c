"""Passes the library's log records to the logger "fabricci".

They come through a pipe to a thread of their own, so a handler may do anything, even use the endpoint that logged.
"""

import atexit
import contextlib
import logging
import os
import threading

from . import _native

LOGGER = logging.getLogger("fabricci")
LOGGER.addHandler(logging.NullHandler())

_lock = threading.Lock()
# The thread, and the pipe's two ends. They stay open for good, as the library may be writing at any time.
_running: tuple[_native.Job, int, int] | None = None


def start() -> None:
    """Does nothing the second time in a process, or if `CCI_DEBUG` asks for the records on standard error."""
    global _running
    with _lock:
        if _running is not None or os.environ.get("CCI_DEBUG"):
            return
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        _running = (_native.start_daemon("fabricci-logs", lambda: _forward(reader)), reader, writer)
        _native.log_to(writer)


def _forward(reader: int) -> None:
    """Runs until an empty line."""
    rest = b""
    while chunk := os.read(reader, 1 << 16):
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if not line:
                return
            level, _, text = line.decode(errors="replace").partition(" ")
            LOGGER.log(int(level), "%s", text)


@atexit.register
def _finish() -> None:
    """Gives the last records a moment to be handled."""
    if _running is not None:
        thread, _, writer = _running
        with contextlib.suppress(OSError):
            os.write(writer, b"\n")
        thread.wait(1)


def _forget_parent() -> None:
    global _lock, _running
    if _running is not None:
        _native.log_to(-1)
        os.close(_running[1])
        os.close(_running[2])
    _lock, _running = threading.Lock(), None


os.register_at_fork(after_in_child=_forget_parent)
