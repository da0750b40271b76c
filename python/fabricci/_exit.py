"""Closes the endpoints of a `multiprocessing` worker, which ends with `os._exit` and so would drop its last sends."""

import os
import signal
import sys
import threading
import weakref

from . import _native

_endpoints: weakref.WeakSet[_native.Endpoint] = weakref.WeakSet()
_hooked_process: int | None = None


def close_when_worker_ends(endpoint: _native.Endpoint) -> None:
    global _hooked_process
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None:
        return
    _endpoints.add(endpoint)
    if _hooked_process != os.getpid():
        from multiprocessing.util import Finalize

        _hooked_process = os.getpid()
        Finalize(None, _finish, exitpriority=0)


def _other_threads() -> list[threading.Thread]:
    """Those that the worker waits for before it ends."""
    ours = (threading.current_thread(), threading.main_thread())
    return [
        thread for thread in threading.enumerate() if thread.is_alive() and not thread.daemon and thread not in ours
    ]


def _finish() -> None:
    # Other threads may still use the endpoints, and some end only once the main thread has moved on.
    if _other_threads():
        # The thread inherits the mask, and so takes no signal that the program waits for.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            threading.Thread(target=_close_last, name="fabricci-exit").start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    else:
        _close_last()


def _close_last() -> None:
    while threads := _other_threads():
        threads[0].join()
    for linger in [endpoint.close(raises=False) for endpoint in _endpoints]:
        linger.wait()
