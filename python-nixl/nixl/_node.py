"""An agent's endpoint, and the thread that serves it while the program does other things."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

import fabricci
from fabricci import events

from ._encoding import INSTANCE_LEN
from ._errors import nixlBackendError, nixlNotAllowedError
from ._job import log
from ._link import Link
from ._registry import Registry

# A connect payload has 1,024 bytes, for the peer's instance and our name.
MAX_NAME_LEN = 1024 - INSTANCE_LEN

# How long closing waits for a peer that is silent or does not accept, and for one that answers but takes nothing.
# Longer gives a last notification more time to find its peer. Shorter lets a program with a stuck peer exit sooner.
CLOSING_SECONDS = 2.0
CLOSING_SEND_TIMEOUT = 30.0

_THREAD_NAME = "fabricci-nixl"

# The nodes of this process, by instance.
_nodes: weakref.WeakValueDictionary[bytes, Node] = weakref.WeakValueDictionary()


def _disown_nodes() -> None:
    for node in _nodes.values():
        node.is_inherited = True
    _nodes.clear()


os.register_at_fork(after_in_child=_disown_nodes)


def is_in_this_process(instance: bytes) -> bool:
    return instance in _nodes


def let_threads_run() -> None:
    """Releases the GIL for a moment. A program that polls in a tight loop would keep it from our thread for 5 ms."""
    select.select((), (), (), 0)


def _start_thread(target: Callable[[], None], name: str, is_daemon: bool) -> None:
    # The thread inherits the mask, and so takes no signal that the program waits for.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        threading.Thread(target=target, name=name, daemon=is_daemon).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Node:
    """Each agent dials the peers that it uses. So the connections that we accept bring only notifications."""

    def __init__(self, name: str) -> None:
        try:
            self.endpoint = fabricci.Endpoint()
        except fabricci.Error as error:
            raise nixlBackendError(f"cannot open an endpoint for the agent {name!r}: {error}") from error
        self.instance = os.urandom(INSTANCE_LEN)
        self.started_at = time.time_ns()
        _nodes[self.instance] = self
        self._name = name
        # Whether this process is a forked child, which has neither the node's thread nor its endpoint.
        self.is_inherited = False
        self._pid = os.getpid()
        # It is here so that its tensors outlive the transfers that closing waits for.
        self.registry = Registry(name, self.endpoint)
        # Ray never takes its notifications. They wait here, since unread messages would hold up the peer's transfers.
        self._notifications: deque[tuple[str, bytes]] = deque()
        # Only the thread changes these three.
        self._senders: dict[fabricci.Connection, str] = {}
        self._links: weakref.WeakValueDictionary[fabricci.Connection, Link] = weakref.WeakValueDictionary()
        self._silent: set[fabricci.Connection] = set()
        self._all_links: set[weakref.ref[Link]] = set()
        self._cancel_exit_hook: Callable[[], None] = lambda: None
        if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
            from multiprocessing.util import Finalize

            # fabricci closes a worker's endpoints at priority 0, which comes later, and `atexit` later still or never.
            self._cancel_exit_hook = Finalize(None, self._finish_jobs, exitpriority=1).cancel
        _start_thread(self._serve, _THREAD_NAME, is_daemon=True)

    def check_is_usable(self) -> None:
        if self.is_inherited:
            raise nixlNotAllowedError(f"the agent {self._name!r} is the parent process's: make a new one after fork")

    def link_to(self, uri: str, instance: bytes) -> Link:
        link = Link(self.endpoint, uri, instance + self._name.encode())
        self._all_links.add(weakref.ref(link, self._all_links.discard))
        return link

    def take_notifications(self, into: dict[str, list[bytes]]) -> dict[str, list[bytes]]:
        self.check_is_usable()
        if not self._notifications:
            let_threads_run()
        # Another thread may be taking them too.
        with contextlib.suppress(IndexError):
            for _ in range(len(self._notifications)):
                sender, message = self._notifications.popleft()
                into.setdefault(sender, []).append(message)
        return into

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        if threading.current_thread().name == _THREAD_NAME:
            # The collector can run anywhere, but closing waits for our thread, or for that of a peer in this process.
            _start_thread(self.close, "fabricci-nixl-close", is_daemon=False)
            return
        self._finish_jobs()
        self._cancel_exit_hook()
        try:
            self.endpoint.close()
        except fabricci.Undelivered as error:
            log.warning("the agent %r closed before all that it sent had arrived: %s", self._name, error)

    def _finish_jobs(self) -> None:
        """Waits for the jobs that there are now, for as long as their peers answer and take data."""
        if self.endpoint.closed:
            return
        links = [link for reference in self._all_links.copy() if (link := reference())]
        jobs = [(link, job) for link in links for job in link.jobs()]
        started_at = moved_at = time.monotonic()
        watched: set[fabricci.Connection] = set()
        while busy := {link for link, job in jobs if job.ended_at is None}:
            live = {each: link for link in busy if (each := link.connection) and each not in self._silent}
            for connection in live.keys() - watched:
                watched.add(connection)
                with contextlib.suppress(fabricci.Error):
                    connection.keepalive, connection.send_timeout = CLOSING_SECONDS, CLOSING_SEND_TIMEOUT
            # A thread inside a link may be stuck in a finalizer, which waits for a lock of our caller's.
            if not all(link.waits_for_a_thread() for link in live.values()):
                moved_at = time.monotonic()
            if time.monotonic() > (moved_at if live else started_at) + CLOSING_SECONDS:
                count = sum(job.ended_at is None for _, job in jobs)
                log.warning("the agent %r closed before %d transfers or notifications had ended", self._name, count)
                return
            time.sleep(0.001)
            for link in busy:
                link.advance()

    def _serve(self) -> None:
        with contextlib.suppress(fabricci.Closed):
            for event in self.endpoint.events():
                self._on_event(event)

    def _on_event(self, event: events.Event[fabricci.ConnectRequest, fabricci.Connection]) -> None:
        match event:
            case events.Recv(connection, message) if connection in self._senders:
                self._notifications.append((self._senders[connection], bytes(message)))
            case events.Send(context=Link() as link) | events.Wake(Link() as link):
                link.advance()
            case events.Writable(connection) if dialled := self._links.get(connection):
                dialled.advance()
            case events.ConnectRequest(request):
                self._answer(request)
            case events.Connect(connection, Link() as link, error):
                if connection and not error:
                    self._links[connection] = link
                link.report(event)
            case events.Disconnected(connection):
                self._senders.pop(connection, None)
                if dialled := self._links.pop(connection, None):
                    dialled.report(event)
            case events.KeepaliveTimedOut(connection):
                self._silent.add(connection)
            case events.DeviceFailed(error):
                log.error("the device of the agent %r has failed: %s", self._name, error)

    def _answer(self, request: fabricci.ConnectRequest) -> None:
        """Admits those who have our metadata, and not that of an earlier agent at this address."""
        instance, name = request.payload[:INSTANCE_LEN], request.payload[INSTANCE_LEN:]
        try:
            if instance == self.instance:
                self._senders[request.accept()] = name.decode(errors="replace")
            else:
                request.reject(b"another agent has this address now: add its metadata")
        except fabricci.Error as error:
            log.debug("a peer's request could not be answered: %s", error)
