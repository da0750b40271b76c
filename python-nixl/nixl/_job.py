"""One run of a transfer: its RMAs, and then its notification. A lone notification is a job with no RMAs."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence

import fabricci

from ._errors import NixlError, nixlBackendError, nixlCancelledError, nixlRemoteDisconnectError
from ._plan import Rma

log = logging.getLogger("nixl")

# How long `cancel` waits for a thread that is starting the job. Longer allows for a thread that gets no processor.
# Shorter ends sooner the deadlock in which that thread has run into a finalizer that needs a lock of the caller's.
CANCEL_SECONDS = 5.0


class Job:
    """Only its link's `advance` moves it on, but any thread may `cancel` it.

    The notification is a plain message, sent once every RMA has succeeded. A fenced completion message would save a
    round trip, but it would stall the transfers behind it, and fail whenever an earlier transfer does.
    """

    def __init__(self, peer_name: str, is_write: bool, rmas: Sequence[Rma], notification: bytes | None) -> None:
        self.started_at = time.monotonic()
        # Once this is set, and `wait_for_strays` has returned, nothing of the job touches our memory.
        self.ended_at: float | None = None
        self.failure: tuple[type[NixlError], str] | None = None
        self._peer_name = peer_name
        self._is_write = is_write
        self._rmas = rmas
        self._notification = notification
        self._transfers: list[fabricci.Transfer] = []
        # An exception from a signal handler can come after an RMA has started, and before we have its transfer.
        # Then this count stays above that of the transfers, and the RMA is a stray, which nothing can cancel.
        self._started_count = 0
        self._connection: fabricci.Connection | None = None
        self._finished_count = 0
        self._starting_thread: int | None = None
        self._is_notifying = False

    def start(self, connection: fabricci.Connection, context: object) -> fabricci.Transfer | None:
        """Starts the RMAs, or else the notification, which it gives. After `Full`, the next call carries on from there.

        If a notification is to follow, the last RMA ends with a `Send` event, so it goes though nobody polls.
        """
        start_rma = connection.start_write_ranges if self._is_write else connection.start_read_ranges
        try:
            # This comes before any look at `failure`, and `cancel` does the reverse.
            self._starting_thread = threading.get_ident()
            if self._finished_count == len(self._rmas) and self._notification is not None and not self.failure:
                return self._notify(connection, self._notification)
            for index in range(len(self._transfers), len(self._rmas)):
                if self.failure:
                    break
                needs_event = index + 1 == len(self._rmas) and self._notification is not None
                self._connection = connection
                self._started_count += 1
                try:
                    self._transfers.append(start_rma(*self._rmas[index], context=context if needs_event else None))
                except fabricci.Error:
                    self._started_count -= 1
                    raise
        except fabricci.Full:
            self._is_notifying = False
            raise
        except fabricci.Error as error:
            self.fail(error)
        finally:
            self._starting_thread = None
            if self.failure:
                self._stop_transfers()
        return None

    def _notify(self, connection: fabricci.Connection, notification: bytes) -> fabricci.Transfer | None:
        if self._is_notifying:
            # Sending it again could make two.
            self.fail(InterruptedError("an exception interrupted the sending of its notification"))
            return None
        self._is_notifying = True
        sent = connection.start_send(notification)
        self._notification = None
        return sent

    def is_running(self) -> bool:
        """Whether an RMA that it has started is unfinished. It takes the outcomes of those that have ended."""
        while self._finished_count < len(self._transfers):
            transfer = self._transfers[self._finished_count]
            if not transfer.done():
                return True
            try:
                transfer.wait()
            except fabricci.Error as error:
                self.fail(error)
            self._finished_count += 1
        return False

    def has_more_to_start(self) -> bool:
        return self._notification is not None and not self.failure

    def end(self) -> None:
        if self.ended_at is not None:
            return
        self.ended_at = time.monotonic()
        if self.failure and not self._rmas:
            # No handle can report this.
            log.warning("a notification was not sent: %s", self.failure[1])

    def fail(self, error: Exception) -> None:
        if self.ended_at is not None:
            return
        is_peer_gone = isinstance(error, ConnectionError | TimeoutError)
        kind = nixlRemoteDisconnectError if is_peer_gone else nixlBackendError
        is_stale = isinstance(error, fabricci.RmaFailed | fabricci.Closed)
        hint = " (was its memory deregistered?)" if is_stale else ""
        self.failure = self.failure or (kind, f"the transfer with the agent {self._peer_name!r} failed: {error}{hint}")

    def cancel(self) -> None:
        self.failure = self.failure or (nixlCancelledError, "the transfer was released while it ran")
        # A thread that is inside `start` may be about to start one more RMA.
        deadline = time.monotonic() + CANCEL_SECONDS
        while (thread := self._starting_thread) is not None:
            if thread == threading.get_ident() or time.monotonic() > deadline:
                log.warning("a transfer was released while it was being started: deregister its memory before reuse")
                break
            time.sleep(0.0001)
        self._stop_transfers()

    def wait_for_strays(self) -> None:
        """Call it once the job has ended or been cancelled. A peer that is silent holds it up for the peer timeout."""
        if self._started_count > len(self._transfers) and (connection := self._connection):
            with contextlib.suppress(fabricci.Error):
                connection.flush()
            self._connection = None

    def _stop_transfers(self) -> None:
        # The last goes first, or stopping one would let the next begin.
        for transfer in self._transfers[::-1]:
            transfer.cancel()
