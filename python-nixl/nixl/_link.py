"""Our connection to one peer, and the jobs that wait for it or run on it."""

import threading
from collections import deque
from typing import TypeAlias

import fabricci
from fabricci.events import Connect, Disconnected

from ._job import Job

LinkEvent: TypeAlias = Connect[fabricci.Connection] | Disconnected[fabricci.Connection]


class Link:
    """It dials when it has a job and no connection. If the connection fails, so do the jobs that it has then.

    No call waits for a lock. Ray calls the agent from finalizers that take its own locks, and a finalizer can run in
    the middle of any of our code, so waiting could deadlock. A thread that finds the link busy leaves its work to the
    thread that is inside.
    """

    def __init__(self, endpoint: fabricci.Endpoint, uri: str, greeting: bytes) -> None:
        self._endpoint = endpoint
        self._uri = uri
        self._greeting = greeting
        # Any thread adds to these, and then calls `advance`.
        self._events: deque[LinkEvent] = deque()
        self._waiting: deque[Job] = deque()
        self._wants_connection = False
        self._is_retired = False
        self._is_due = False
        # Only the holder of the lock changes the rest.
        self._lock = threading.Lock()
        self._running: deque[Job] = deque()
        self._connection: fabricci.Connection | None = None
        self._is_dialling = False

    def submit(self, job: Job) -> None:
        self._waiting.append(job)
        self.advance()

    def connect(self) -> None:
        self._wants_connection = True
        self.advance()

    def retire(self) -> None:
        """Closes the connection of an idle link, or the one that it is dialling."""
        self._is_retired = True
        self.advance()

    def report(self, event: LinkEvent) -> None:
        self._events.append(event)
        self.advance()

    def is_idle(self) -> bool:
        return not (self._waiting or self._running or self._lock.locked())

    def waits_for_a_thread(self) -> bool:
        """Whether only another thread can move it on: one that is inside, or the one that hears how dialling ends."""
        return self._lock.locked() or self._is_dialling

    def advance(self) -> None:
        self._is_due = True
        while self._is_due and self._lock.acquire(blocking=False):
            try:
                self._is_due = False
                self._step()
            finally:
                self._lock.release()

    def _step(self) -> None:
        while self._events:
            self._on_event(self._events.popleft())
        self._start_jobs()
        while self._running and not self._running[0].is_running():
            job = self._running.popleft()
            if job.has_more_to_start():
                self._waiting.append(job)
                self._is_due = True
            else:
                job.end()
        if self._is_retired and self._connection and not self._waiting and not self._running:
            self._connection.close()
            self._connection = None

    def _on_event(self, event: LinkEvent) -> None:
        if isinstance(event, Connect):
            self._connection, self._is_dialling = None if event.error else event.connection, False
            if event.error:
                self._fail_waiting(event.error)
        elif event.connection == self._connection:
            self._connection = None
            self._fail_waiting(ConnectionError(f"the connection with {self._uri} has ended: {event.reason}"))

    def _start_jobs(self) -> None:
        wants_connection, self._wants_connection = self._wants_connection, False
        if self._connection is None:
            if (self._waiting or wants_connection) and not self._is_dialling:
                self._dial()
            return
        while self._waiting:
            job = self._waiting[0]
            try:
                job.start(self._connection, context=self)
            except fabricci.Full:
                # A `Writable` event follows.
                return
            self._waiting.popleft()
            if job.is_running() or job.has_more_to_start():
                self._running.append(job)
            else:
                job.end()

    def _dial(self) -> None:
        try:
            self._endpoint.start_connect(self._uri, self._greeting, context=self)
            self._is_dialling = True
        except fabricci.Error as error:
            self._fail_waiting(error)

    def _fail_waiting(self, error: Exception) -> None:
        while self._waiting:
            job = self._waiting.popleft()
            job.fail(error)
            # It may have started some of its RMAs before the connection was full.
            self._running.append(job)
