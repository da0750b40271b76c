"""The handles of prepared lists and of transfers. Each keeps its agent alive until it is released."""

import threading
import time
from dataclasses import dataclass
from typing import Literal, TypeVar

import fabricci

from ._errors import nixlInvalidParamError, nixlNotPostedError, nixlRepostActiveError
from ._job import Job
from ._node import let_threads_run
from ._peers import Peer
from ._plan import Plan, Prepared


@dataclass(frozen=True)
class nixlXferTelemetry:
    """Times are in microseconds, and the start is on the monotonic clock. A running transfer has no duration yet."""

    startTime: int
    postDuration: int
    xferDuration: int
    totalBytes: int
    descCount: int


@dataclass(frozen=True)
class LocalSide:
    descriptors: Prepared
    regions: list[fabricci.Region]


@dataclass(frozen=True)
class RemoteSide:
    descriptors: Prepared
    peer: Peer


class nixl_prepped_dlist_handle:
    made_by = "prep_xfer_dlist"

    def __init__(self, agent: object, side: LocalSide | RemoteSide) -> None:
        self.agent = agent
        self.side: LocalSide | RemoteSide | None = side

    def release(self) -> None:
        """Transfers that were made from it carry on."""
        self.agent = self.side = None


class nixl_xfer_handle:
    """A transfer, which can be posted any number of times. If the handle is dropped, a running transfer carries on."""

    made_by = "make_prepped_xfer or initialize_xfer"

    def __init__(self, agent: object, peer: Peer, is_write: bool, plan: Plan, notification: bytes) -> None:
        self.agent = agent
        self._peer = peer
        self._is_write = is_write
        self._plan: Plan | None = plan
        self._notification = notification
        self._job: Job | None = None
        self._post_seconds = 0.0
        # Of threads that post and release at once, it decides which is first. No call is made while it is held.
        self._lock = threading.RLock()

    def post(self, notification: bytes) -> Literal["DONE", "PROC"]:
        plan = self._unreleased_plan()
        self._peer.check_is_current()
        if (previous := self._job) is not None:
            if previous.ended_at is None:
                self._peer.link.advance()
            if previous.ended_at is None:
                raise _still_running()
            previous.wait_for_strays()
        notification = notification or self._notification
        job = Job(self._peer.name, self._is_write, plan.rmas, notification or None)
        try:
            with self._lock:
                if is_first := self._job is previous and self._plan is not None:
                    self._job, self._notification = job, notification
            if not is_first:
                self._unreleased_plan()
                raise _still_running()
            self._peer.link.submit(job)
        except BaseException:
            # A signal handler has raised, perhaps before the link had the job, which would then never end.
            if self._job is job and job.ended_at is None and job not in self._peer.link.jobs():
                self._peer.link.submit(job)
            raise
        self._post_seconds = time.monotonic() - job.started_at
        return _state_of(job)

    def state(self) -> Literal["DONE", "PROC"]:
        job = self._posted_job()
        if job.ended_at is None:
            self._peer.link.advance()
            if self._peer.link.waits_for_a_thread():
                let_threads_run()
        return _state_of(job)

    def telemetry(self) -> nixlXferTelemetry:
        self.state()
        job, plan = self._posted_job(), self._unreleased_plan()
        seconds = 0.0 if job.ended_at is None else max(job.ended_at - job.started_at, self._post_seconds)
        start, post, duration = (round(each * 1e6) for each in (job.started_at, self._post_seconds, seconds))
        return nixlXferTelemetry(start, post, duration, *plan.totals())

    def release(self) -> None:
        """Stops the transfer if it is running. Bytes of a write that have already left may still land at the peer."""
        with self._lock:
            job, self._plan = self._job, None
        if job is not None:
            if job.ended_at is None:
                job.cancel()
                self._peer.link.advance()
            job.wait_for_strays()
        self._job = self.agent = None

    def _unreleased_plan(self) -> Plan:
        if (plan := self._plan) is None:
            raise nixlInvalidParamError("the transfer's handle has been released")
        return plan

    def _posted_job(self) -> Job:
        if (job := self._job) is None:
            self._unreleased_plan()
            raise nixlNotPostedError("the transfer has not been posted: call transfer first")
        return job


H = TypeVar("H", nixl_prepped_dlist_handle, nixl_xfer_handle)


def checked(handle: object, kind: type[H], agent: object) -> H:
    """Gives a handle that is of this kind, and is the agent's or has been released."""
    if not isinstance(handle, kind):
        raise nixlInvalidParamError(f"expected a {kind.__name__} from {kind.made_by}, not a {type(handle).__name__}")
    if handle.agent is not agent and handle.agent is not None:
        raise nixlInvalidParamError(f"the {kind.__name__} is another agent's")
    return handle


def _still_running() -> nixlRepostActiveError:
    return nixlRepostActiveError("the transfer is still running, so it cannot be posted again")


def _state_of(job: Job) -> Literal["DONE", "PROC"]:
    if job.ended_at is None:
        return "PROC"
    job.wait_for_strays()
    if job.failure:
        kind, cause = job.failure
        raise kind(cause)
    return "DONE"
