"""An agent's endpoint, and the thread that serves it while the program does other things."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
import time
import weakref
from collections import deque

import fabricci
from fabricci.events import Connect, ConnectRequest, DeviceFailed, Disconnected, Event, Recv, Send, Writable

from ._encoding import INSTANCE_LEN
from ._errors import nixlBackendError
from ._job import log
from ._link import Link

# A connect payload has 1,024 bytes, for the peer's instance and our name.
MAX_NAME_LEN = 1024 - INSTANCE_LEN

# Longer gives a last notification more time to find its peer. Shorter lets a program with a frozen peer exit sooner.
CLOSING_SECONDS = 2.0


def let_threads_run() -> None:
    """Releases the GIL for a moment. A program that polls in a tight loop would keep it from our thread for 5 ms."""
    select.select((), (), (), 0)


class Node:
    """Each agent dials the peers that it uses. So the connections that we accept bring only notifications."""

    def __init__(self, name: str) -> None:
        try:
            self.endpoint = fabricci.Endpoint()
        except fabricci.Error as error:
            raise nixlBackendError(f"cannot open an endpoint for the agent {name!r}: {error}") from error
        self.instance = os.urandom(INSTANCE_LEN)
        self._name = name
        self._pid = os.getpid()
        # Ray never takes its notifications. They wait here, since unread messages would hold up the peer's transfers.
        self._notifications: deque[tuple[str, bytes]] = deque()
        # Only the thread uses these two.
        self._senders: dict[fabricci.Connection, str] = {}
        self._links: weakref.WeakValueDictionary[fabricci.Connection, Link] = weakref.WeakValueDictionary()
        # The thread inherits the mask, and so takes no signal that the program waits for.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            threading.Thread(target=self._serve, name="fabricci-nixl", daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def link_to(self, uri: str, instance: bytes) -> Link:
        return Link(self.endpoint, uri, instance + self._name.encode())

    def take_notifications(self, into: dict[str, list[bytes]]) -> dict[str, list[bytes]]:
        if not self._notifications:
            let_threads_run()
        # Another thread may be taking them too.
        with contextlib.suppress(IndexError):
            for _ in range(len(self._notifications)):
                sender, message = self._notifications.popleft()
                into.setdefault(sender, []).append(message)
        return into

    def close(self, links: list[Link]) -> None:
        if os.getpid() != self._pid:
            return
        deadline = time.monotonic() + CLOSING_SECONDS
        while not all(link.is_idle() for link in links) and time.monotonic() < deadline:
            time.sleep(0.001)
            for link in links:
                link.advance()
        with contextlib.suppress(fabricci.Undelivered):
            self.endpoint.close()

    def _serve(self) -> None:
        with contextlib.suppress(fabricci.Closed):
            for event in self.endpoint.events():
                self._on_event(event)

    def _on_event(self, event: Event[fabricci.ConnectRequest, fabricci.Connection]) -> None:
        match event:
            case Recv(connection, message) if connection in self._senders:
                self._notifications.append((self._senders[connection], bytes(message)))
            case Send(context=Link() as link):
                link.advance()
            case Writable(connection) if connection in self._links:
                self._links[connection].advance()
            case ConnectRequest(request):
                self._answer(request)
            case Connect(connection, Link() as link, error):
                if connection and not error:
                    self._links[connection] = link
                link.report(event)
            case Disconnected(connection):
                self._senders.pop(connection, None)
                if dialled := self._links.pop(connection, None):
                    dialled.report(event)
            case DeviceFailed(error):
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
