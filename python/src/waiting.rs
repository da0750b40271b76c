//! An endpoint's shared state, and how threads and an event loop wait on it.
//!
//! One caller at a time, the *leader*, takes events from the library and sorts them. Other threads sleep until their key
//! changes or the lead is free.
//!
//! No Python code may run under the lock, since a finalizer could call us again. Calls into the library can drop the
//! buffers of long messages, so those are made under it only without the GIL, when PyO3 puts such drops off.

use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SendError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use fabricci::Error;
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;

use crate::errors::exception;
use crate::fork::Process;
use crate::sorter::{Key, NOBODY, Sorter};

/// How long a wait goes without looking for Python's signals.
const SLICE: Duration = Duration::from_millis(40);
/// How many events a caller with no time left still sorts.
const BATCH: usize = 256;

pub struct Shared {
    process: Process,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` once closed. Other references to it last only for a call.
    endpoint: Option<Arc<fabricci::Endpoint>>,
    sorter: Sorter,
    has_leader: bool,
    followers: Vec<(Key, Thread)>,
    /// The waiters are an event loop's tasks, so changed keys are kept until it [pumps](Shared::pump).
    serves_tasks: bool,
}

impl State {
    fn endpoint(&self) -> Result<&Arc<fabricci::Endpoint>, Error> {
        self.endpoint.as_ref().ok_or(Error::Closed)
    }

    /// Wakes the threads whose keys have changed.
    fn wake_followers(&mut self) {
        if !self.serves_tasks {
            let changed = &mut self.sorter.changed;
            self.followers.iter().filter(|(key, _)| changed.contains(key)).for_each(|(_, thread)| thread.unpark());
            changed.clear();
        }
    }

    /// After changes that no event caused: also wakes the leader or the event loop, who sleep in the library.
    fn wake_all_concerned(&mut self) {
        if !self.sorter.changed.is_empty() && (self.has_leader || self.serves_tasks) {
            let _ = self.endpoint().map(|endpoint| endpoint.wake(NOBODY));
        }
        self.wake_followers();
    }
}

impl Shared {
    pub fn new(endpoint: fabricci::Endpoint, serves_tasks: bool) -> Self {
        let state = State { endpoint: Some(Arc::new(endpoint)), serves_tasks, ..State::default() };
        Self { process: Process::current(), state: Mutex::new(state) }
    }

    fn lock(&self) -> Result<MutexGuard<'_, State>, Error> {
        self.process.check()?;
        Ok(self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn lock_if_open(&self) -> Result<MutexGuard<'_, State>, Error> {
        self.lock().and_then(|state| if state.endpoint.is_some() { Ok(state) } else { Err(Error::Closed) })
    }

    pub fn check_open(&self) -> Result<(), Error> {
        self.lock_if_open().map(drop)
    }

    /// Uses the sorter and keeps the GIL. `look` must not call the library, drop a Python object or make a key ready.
    pub fn peek<T>(&self, look: impl FnOnce(&mut Sorter) -> T) -> Result<T, Error> {
        Ok(look(&mut self.lock_if_open()?.sorter))
    }

    /// Uses the sorter in any way, without the GIL.
    pub fn change<T: Send>(&self, py: Python<'_>, change: impl FnOnce(&mut Sorter) -> T + Send) -> Result<T, Error> {
        py.detach(|| {
            let mut state = self.lock_if_open()?;
            let result = change(&mut state.sorter);
            state.wake_all_concerned();
            Ok(result)
        })
    }

    /// Uses the library's endpoint, without the GIL or the lock.
    pub fn with_endpoint<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&fabricci::Endpoint) -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        py.detach(|| {
            let endpoint = Arc::clone(self.lock()?.endpoint()?);
            call(&endpoint)
        })
    }

    /// Makes progress until the key is ready, and returns false if the deadline passes first. It takes nothing, so nothing
    /// is lost when a signal handler raises.
    pub fn wait(&self, py: Python<'_>, key: Key, deadline: Option<Instant>) -> PyResult<bool> {
        loop {
            let now = Instant::now();
            let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(now));
            let is_ready = py.detach(|| self.wait_briefly(key, now, left.min(SLICE))).map_err(exception)?;
            py.check_signals()?;
            if is_ready || left <= SLICE {
                return Ok(is_ready);
            }
        }
    }

    fn wait_briefly(&self, key: Key, start: Instant, timeout: Duration) -> Result<bool, Error> {
        let mut state = self.lock_if_open()?;
        for round in 0.. {
            if state.sorter.is_ready(key) {
                break;
            }
            let left = if round == 0 { timeout } else { timeout.saturating_sub(start.elapsed()) };
            if left.is_zero() && (state.has_leader || round >= BATCH) {
                break;
            } else if state.has_leader {
                state = self.follow(state, key, left)?;
            } else {
                let had_event;
                (state, had_event) = self.lead(state, left)?;
                if !had_event {
                    break;
                }
            }
        }
        let is_ready = state.sorter.is_ready(key);
        if !state.has_leader {
            state.followers.first().into_iter().for_each(|(_, thread)| thread.unpark());
        }
        state.wake_all_concerned();
        Ok(is_ready)
    }

    /// Waits for one event with the lock released, and sorts it. Says whether there was one.
    fn lead<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        timeout: Duration,
    ) -> Result<(MutexGuard<'a, State>, bool), Error> {
        let endpoint = Arc::clone(state.endpoint()?);
        state.has_leader = true;
        drop(state);
        let event = endpoint.wait_event_timeout(timeout);
        drop(endpoint);
        let mut state = self.lock_if_open()?;
        state.has_leader = false;
        let had_event = event.map(|event| state.sorter.sort(event)).is_some();
        state.wake_followers();
        Ok((state, had_event))
    }

    fn follow<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        key: Key,
        timeout: Duration,
    ) -> Result<MutexGuard<'a, State>, Error> {
        let us = thread::current();
        state.followers.push((key, us.clone()));
        drop(state);
        thread::park_timeout(timeout);
        let mut state = self.lock_if_open()?;
        state.followers.retain(|(_, thread)| thread.id() != us.id());
        Ok(state)
    }

    /// For an event loop: sorts what has come, or with a `spin` waits that long for one event. Returns the keys that
    /// may have become ready.
    pub fn pump(&self, spin: Duration) -> Result<Vec<Key>, Error> {
        let (mut state, mut may_be_more) = (self.lock_if_open()?, true);
        for _ in 0..if spin.is_zero() { BATCH } else { 1 } {
            if !may_be_more || state.has_leader {
                break;
            }
            (state, may_be_more) = self.lead(state, spin.min(SLICE))?;
        }
        Ok(std::mem::take(&mut state.sorter.changed))
    }

    /// Fails every wait. The lingering is left to another thread, so that a wait for it can be interrupted. Unless
    /// that wait `raises` for undelivered sends, the library prints them.
    pub fn close(&self, raises: bool) -> Linger {
        let Some(endpoint) = self.shut() else { return Linger(Mutex::new(None)) };
        let (outcome, end) = mpsc::channel();
        let linger = move || {
            while Arc::strong_count(&endpoint) > 1 {
                thread::sleep(Duration::from_micros(100));
            }
            // If a signal has ended the wait, nobody is left to raise it.
            if let Some(endpoint) = Arc::into_inner(endpoint).filter(|_| raises)
                && let Err(SendError(Err(error))) = outcome.send(endpoint.close())
            {
                let _ = writeln!(io::stderr(), "fabricci: an endpoint {error}");
            }
        };
        // If no thread can start, the closure is dropped here, and the endpoint with it.
        drop(thread::Builder::new().name("fabricci-close".into()).spawn(linger));
        Linger(Mutex::new(Some(end)))
    }

    fn shut(&self) -> Option<Arc<fabricci::Endpoint>> {
        let State { endpoint, followers, .. } = std::mem::take(&mut *self.lock().ok()?);
        followers.iter().for_each(|(_, thread)| thread.unpark());
        endpoint.inspect(|endpoint| _ = endpoint.wake(NOBODY))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.process.check().is_err() {
            // A thread of the parent may have been halfway through changing it.
            return std::mem::forget(std::mem::take(self.state.get_mut().unwrap_or_else(PoisonError::into_inner)));
        }
        Python::try_attach(|py| {
            let pending = PyErr::take(py);
            match py.detach(|| self.close(false)).wait(py) {
                // A destructor cannot raise it, so it comes again just afterwards.
                Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(py) => {
                    let _ = py.import("_thread").and_then(|module| module.call_method0("interrupt_main"));
                }
                Err(error) => error.write_unraisable(py, None),
                Ok(()) => {}
            }
            pending.into_iter().for_each(|error| error.restore(py));
        });
    }
}

/// The time for which a closed endpoint lets earlier sends reach their peers. The channel closes at its end.
#[pyclass(frozen, module = "fabricci._native")]
pub struct Linger(Mutex<Option<Receiver<Result<(), Error>>>>);

#[pymethods]
impl Linger {
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let wait_briefly = || {
            let end = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            end.as_ref().map_or(Ok(Ok(())), |end| end.recv_timeout(SLICE))
        };
        loop {
            match py.detach(wait_briefly) {
                Err(RecvTimeoutError::Timeout) => py.check_signals()?,
                outcome => return outcome.unwrap_or(Ok(())).map_err(exception),
            }
        }
    }
}
