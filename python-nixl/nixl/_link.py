"""Our connection to one peer, and the jobs that wait for it or run on it."""

import contextlib
from collections import deque
from typing import TypeAlias

import fabricci
from fabricci.events import Connect, Disconnected

from ._job import Job, log

LinkEvent: TypeAlias = Connect[fabricci.Connection] | Disconnected[fabricci.Connection]


class Link:
    """It dials when it has a job and no connection. If the connection fails, so do the jobs that it has then.

    No call waits for a lock. Ray calls the agent from finalizers that take its own locks, and a finalizer can run in
    the middle of any of our code, so waiting could deadlock. A thread that finds the link busy leaves its work to the
    thread that is inside.

    A signal handler may raise at any point, as for Ctrl-C or `ray.cancel`. So a job or an event leaves its queue only
    after it has been handled, and handling it twice does no harm.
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
        # The calls of `advance` that are inside. Only one that has found itself alone here changes the rest.
        self._callers: set[object] = set()
        self._running: deque[Job] = deque()
        self.connection: fabricci.Connection | None = None
        self._is_dialling = False
        # Whether the latest connection has ended, or the latest attempt at one has failed.
        self.has_lost_peer = False
        # Messages arrive in order, so this one's success stands for all.
        self._last_notification: fabricci.Transfer | None = None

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
        return not (self._waiting or self._running or self._callers)

    def jobs(self) -> set[Job]:
        # Another thread may meanwhile move a job from either queue to the other.
        return {*self._waiting.copy(), *self._running.copy(), *self._waiting.copy()}

    def waits_for_a_thread(self) -> bool:
        """Whether only another thread can move it on: one that is inside, or the one that hears how dialling ends."""
        return bool(self._callers) or self._is_dialling

    def advance(self) -> None:
        # A lock would stay held for good if a signal handler raised just after `acquire`.
        caller = object()
        try:
            self._is_due = True
            while self._is_due and not self._callers:
                self._callers.add(caller)
                if len(self._callers) == 1:
                    self._is_due = False
                    self._step()
                self._callers.discard(caller)
        except BaseException:
            self._callers.discard(caller)
            # Other threads may have left their work to this one, so the agent's thread takes over.
            with contextlib.suppress(fabricci.Error):
                self._endpoint.wake(self)
            raise

    def _step(self) -> None:
        while self._events:
            self._on_event(self._events[0])
            self._events.popleft()
        self._start_jobs()
        while self._running and not (job := self._running[0]).is_running():
            if job.has_more_to_start():
                self._waiting.append(job)
                self._is_due = True
            else:
                # A program may post again as soon as it sees the failure, which can be before the event is here.
                if job.failure and self.connection and self.connection.closed:
                    self._lose_connection(self.connection.wait_closed())
                job.end()
            self._running.popleft()
        if self._is_retired and self.connection and not self._waiting and not self._running:
            connection, self.connection, self._last_notification = self.connection, None, None
            connection.close()

    def _on_event(self, event: LinkEvent) -> None:
        if isinstance(event, Disconnected):
            if event.connection == self.connection:
                self._lose_connection(event.reason)
            return
        self._is_dialling = False
        if self.connection is None:
            self.connection, self.has_lost_peer = event.connection, event.error is not None
            if event.error:
                self._fail_waiting(event.error)
        elif event.connection and event.connection != self.connection:
            # An interrupted `_dial` was repeated.
            event.connection.close()

    def _lose_connection(self, reason: str) -> None:
        cause = f"the connection with {self._uri} has ended: {reason}"
        self.has_lost_peer = True
        self._fail_waiting(ConnectionError(cause))
        self.connection, last, self._last_notification = None, self._last_notification, None
        try:
            if last:
                last.wait(0)
        except fabricci.Error:
            log.warning("the latest notifications may not have arrived: %s", cause)

    def _start_jobs(self) -> None:
        wants_connection, self._wants_connection = self._wants_connection, False
        if self.connection is None:
            if (self._waiting or wants_connection) and not self._is_dialling:
                self._dial()
            return
        while self._waiting:
            job = self._waiting[0]
            try:
                self._last_notification = job.start(self.connection, context=self) or self._last_notification
            except fabricci.Full:
                # A `Writable` event follows.
                return
            if job.is_running() or job.has_more_to_start():
                self._running.append(job)
            else:
                # A program may add a successor as soon as it sees the failure, which can be before the event is here.
                self.has_lost_peer |= job.failure is not None and self.connection.closed
                job.end()
            self._waiting.popleft()

    def _dial(self) -> None:
        try:
            self._endpoint.start_connect(self._uri, self._greeting, context=self)
            self._is_dialling = True
        except fabricci.Error as error:
            self.has_lost_peer = True
            self._fail_waiting(error)

    def _fail_waiting(self, error: Exception) -> None:
        while self._waiting:
            job = self._waiting[0]
            job.fail(error)
            # It may have started some of its RMAs before the connection was full.
            self._running.append(job)
            self._waiting.popleft()
