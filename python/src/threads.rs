//! Threads of our own, and how Python's threads wait for them.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use fabricci::Error;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::optional_duration;
use crate::errors::exception;
use crate::python_code;

/// How long a wait goes without checking for signals. Longer delays Ctrl-C, and shorter wakes an idle thread more.
pub const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(40);

/// Ignores poisoning, since nothing under our locks can panic halfway through a change.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether this is the thread that runs Python's signal handlers.
pub fn is_main() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

/// Starts a thread that blocks every signal, so that it takes none that the program waits for.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let spawned = thread::Builder::new().name(name.into()).spawn(body);
    // SAFETY: the set was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    spawned.map(drop)
}

/// Calls a function on a daemon thread that stays a real one when gevent has patched `threading`.
#[pyfunction]
pub fn start_daemon(py: Python<'_>, name: &str, function: Py<PyAny>) -> PyResult<Job> {
    let ((outcome, end), (has_begun, beginning)) = (mpsc::channel(), mpsc::channel::<()>());
    spawn(name, move || {
        Python::try_attach(|py| {
            drop(has_begun);
            if let Err(error) = python_code::call_function(function.bind(py), &PyTuple::empty(py)) {
                error.write_unraisable(py, None);
            }
            drop(function);
        });
        drop(outcome);
    })?;
    // Before Python 3.12, a fork while a thread joins the interpreter can leave the child locked.
    let _ = py.detach(move || beginning.recv());
    Ok(Job::new(end))
}

/// The work of one of our threads. It ends with a result, or with the closing of the channel.
#[pyclass(frozen, module = "fabricci._native")]
pub struct Job(Mutex<Receiver<Result<(), Error>>>);

impl Job {
    pub fn new(end: Receiver<Result<(), Error>>) -> Self {
        Self(Mutex::new(end))
    }
}

#[pymethods]
impl Job {
    /// Waits until the job ends or the timeout passes, and raises the job's error.
    #[pyo3(signature = (timeout=None))]
    pub fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let (start, timeout) = (Instant::now(), optional_duration("timeout", timeout)?);
        while timeout.is_none_or(|timeout| start.elapsed() < timeout) {
            match py.detach(|| lock(&self.0).recv_timeout(SIGNAL_CHECK_INTERVAL)) {
                Err(RecvTimeoutError::Timeout) => py.check_signals()?,
                outcome => return outcome.unwrap_or(Ok(())).map_err(exception),
            }
        }
        Ok(())
    }
}
