//! Calls that may have to wait. Each is written once, as an attempt that says what it is waiting for.
//!
//! An attempt keeps the GIL. Between attempts a thread [blocks](block) without it, and a task of asyncio holds a [`Call`].

use std::cell::Cell;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::Context;
use std::time::{Duration, Instant};

use fabricci::{Place, Readiness};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use super::driver::Driver;
use crate::arguments::optional_duration;
use crate::errors::{closed, timed_out};
use crate::memory::defer_finalizers;
use crate::threads::{self, SIGNAL_CHECK_INTERVAL, lock};

/// The result of one attempt.
pub enum Attempted {
    Done(Py<PyAny>),
    /// The text completes "timed out waiting for".
    Wait(Readiness, &'static str),
}

impl Attempted {
    pub fn done<'py>(py: Python<'py>, value: impl IntoPyObject<'py>) -> PyResult<Self> {
        value.into_py_any(py).map(Self::Done)
    }
}

/// One try at a call. The `Place` keeps the call's turn from one attempt to the next, while its connection is full.
pub trait Attempt: FnMut(Python<'_>, &mut Place) -> PyResult<Attempted> {}
impl<F: FnMut(Python<'_>, &mut Place) -> PyResult<Attempted>> Attempt for F {}

/// A call's timeout in seconds, and when that runs out.
#[derive(Clone, Copy)]
pub struct Deadline(Option<(f64, Instant)>);

impl Deadline {
    pub const NEVER: Self = Self(None);

    pub fn after(timeout: Option<f64>) -> PyResult<Self> {
        let end = optional_duration("timeout", timeout)?.and_then(|timeout| Instant::now().checked_add(timeout));
        Ok(Self(timeout.zip(end)))
    }

    fn left(self) -> Option<Duration> {
        self.0.map(|(_, end)| end.saturating_duration_since(Instant::now()))
    }

    fn has_passed(self) -> bool {
        self.left() == Some(Duration::ZERO)
    }

    fn timeout_error(self, what: &str) -> PyErr {
        timed_out(format!("timed out after {} s waiting for {what}", self.0.map_or(0.0, |(seconds, _)| seconds)))
    }
}

thread_local! {
    /// The place of the call that this thread is blocked in. If a signal handler or a finalizer blocks meanwhile, its
    /// call drops this place, since it would otherwise wait in line behind the call that it interrupted.
    static INTERRUPTED_PLACE: Cell<Place> = Cell::default();
}

/// Makes attempts until one is done. A wait consumes no message or event, so a signal handler that raises loses none.
pub fn block(py: Python<'_>, deadline: Deadline, mut place: Place, mut attempt: impl Attempt) -> PyResult<Py<PyAny>> {
    let (mut is_long_wait, mut is_late) = (false, false);
    loop {
        let (attempted, deferred) = defer_finalizers(|| attempt(py, &mut place));
        let readiness = match attempted {
            Ok(Attempted::Wait(readiness, _)) if !is_late => readiness,
            last => {
                drop(place);
                return match last? {
                    Attempted::Done(value) => Ok(value),
                    Attempted::Wait(_, what) => Err(deadline.timeout_error(what)),
                };
            }
        };
        INTERRUPTED_PLACE.set(place);
        drop(deferred);
        // Only the main thread runs signal handlers. `is_main` is a system call, so only a long wait asks.
        let signal_check = (!is_long_wait || threads::is_main()).then_some(SIGNAL_CHECK_INTERVAL);
        let timeout = signal_check.into_iter().chain(deadline.left()).min();
        let is_ready = match timeout {
            Some(Duration::ZERO) => readiness.wait(timeout),
            _ => py.detach(|| readiness.wait(timeout)),
        };
        let signals = py.check_signals();
        place = INTERRUPTED_PLACE.take();
        signals?;
        is_long_wait |= !is_ready;
        // After a wait that succeeded, the next attempt may wait for something else. That gets a round of progress too.
        is_late = !is_ready && deadline.has_passed();
    }
}

/// Makes the first attempt for a task. It gives the result, or else a [`Call`].
pub fn begin_for_task(
    py: Python<'_>,
    deadline: Deadline,
    mut attempt: impl Attempt + Send + 'static,
) -> PyResult<Py<PyAny>> {
    let mut place = Place::default();
    match attempt(py, &mut place)? {
        Attempted::Done(value) => Ok(value),
        Attempted::Wait(readiness, _) => {
            let pending = PendingCall { place, readiness, attempt: Box::new(attempt) };
            Call { deadline, pending: Mutex::new(Some(pending)) }.into_py_any(py)
        }
    }
}

/// A call of a task that has to wait.
#[pyclass(frozen, module = "fabricci._native")]
pub struct Call {
    deadline: Deadline,
    /// `None` once the call has ended. It is taken out while it is used, since that may run Python code.
    pending: Mutex<Option<PendingCall>>,
}

struct PendingCall {
    place: Place,
    readiness: Readiness,
    attempt: Box<dyn Attempt + Send>,
}

impl Call {
    fn take(&self) -> PyResult<PendingCall> {
        lock(&self.pending).take().ok_or_else(|| closed("the call has ended"))
    }

    fn with_readiness(&self, wait: impl FnOnce(&mut Readiness) -> bool) -> PyResult<bool> {
        let mut pending = self.take()?;
        let is_ready = wait(&mut pending.readiness);
        *lock(&self.pending) = Some(pending);
        Ok(is_ready)
    }
}

#[pymethods]
impl Call {
    /// Gives the result, or `None` if there is more to wait for. It raises `TimedOut` once the time is up.
    fn attempt(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        // Dropping the old readiness before the attempt would wake the next waiter for what this call is about to take.
        let PendingCall { mut place, readiness: _old_readiness, mut attempt } = self.take()?;
        if self.deadline.has_passed() {
            return block(py, self.deadline, place, attempt).map(Some);
        }
        Ok(match attempt(py, &mut place)? {
            Attempted::Done(value) => Some(value),
            Attempted::Wait(readiness, _) => {
                *lock(&self.pending) = Some(PendingCall { place, readiness, attempt });
                None
            }
        })
    }

    /// Polls for some seconds, unless another task is woken first. Returns whether an attempt is worth making.
    fn spin(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        let limit = optional_duration("spin", Some(seconds))?.into_iter().chain(self.deadline.left()).min();
        self.with_readiness(|readiness| py.detach(|| readiness.spin(limit.unwrap_or_default())))
    }

    /// Returns whether an attempt is worth making. If not, `Driver::run` later gives `sleeper`, the task's number.
    fn poll(&self, driver: &Driver, sleeper: u64) -> PyResult<bool> {
        let waker = driver.waker(sleeper);
        self.with_readiness(|readiness| Pin::new(readiness).poll(&mut Context::from_waker(&waker)).is_ready())
    }

    /// The seconds until its timeout, if it has one.
    fn left(&self) -> Option<f64> {
        self.deadline.left().map(|left| left.as_secs_f64())
    }

    /// Gives the call up. Nothing touches its buffer afterwards.
    fn close(&self) {
        drop(self.take());
    }
}
