//! The library's endpoint, as all its Python objects share it. It closes when the last of them is dropped.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, SendError};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use fabricci::{Error, Place};
use pyo3::exceptions::{PyKeyboardInterrupt, PyResourceWarning};
use pyo3::prelude::*;

use super::contexts::Contexts;
use super::peers::{Key, Peer, Peers};
use crate::errors::exception;
use crate::fork::Process;
use crate::threads::{self, Job, lock};
use crate::waiting::{Attempt, Deadline, Wakeups, calls};

/// In a forked child a thread of the parent may hold any of the locks, so [`check_open`](Self::check_open) comes first.
pub struct EndpointState {
    process: Process,
    /// `None` once closed. Other references to it last only for a call.
    endpoint: Mutex<Option<Arc<fabricci::Endpoint>>>,
    is_closed: AtomicBool,
    next_key: AtomicU64,
    pub peers: Arc<Peers>,
    pub contexts: Contexts,
    /// Set only on an asyncio endpoint.
    pub wakeups: OnceLock<Weak<Wakeups>>,
}

impl EndpointState {
    pub fn new(endpoint: fabricci::Endpoint) -> Self {
        let (is_closed, next_key, peers, contexts, wakeups) = Default::default();
        let endpoint = Mutex::new(Some(Arc::new(endpoint)));
        Self { process: Process::current(), endpoint, is_closed, next_key, peers, contexts, wakeups }
    }

    pub fn is_open(&self) -> bool {
        self.process.check().is_ok() && !self.is_closed.load(Ordering::Relaxed)
    }

    pub fn check_open(&self) -> PyResult<()> {
        if self.is_open() { Ok(()) } else { Err(exception(self.process.check().err().unwrap_or(Error::Closed))) }
    }

    /// The library's endpoint. Closing waits until the caller has dropped this reference.
    pub fn endpoint(&self) -> PyResult<Arc<fabricci::Endpoint>> {
        self.check_open()?;
        let endpoint = lock(&self.endpoint).clone();
        endpoint.ok_or_else(|| exception(Error::Closed))
    }

    /// Makes a call that may be slow, without the GIL.
    pub fn with_endpoint<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&fabricci::Endpoint) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let endpoint = self.endpoint()?;
        py.detach(move || call(&endpoint)).map_err(exception)
    }

    pub fn new_key(&self) -> Key {
        self.next_key.fetch_add(1, Ordering::Relaxed)
    }

    /// Gives the result of a call that may have to wait. A task that must wait gets a `Call` instead.
    pub fn call(
        &self,
        py: Python<'_>,
        deadline: Deadline,
        attempt: impl Attempt + Send + 'static,
    ) -> PyResult<Py<PyAny>> {
        if self.serves_tasks() {
            calls::begin_for_task(py, deadline, attempt)
        } else {
            calls::block(py, deadline, Place::default(), attempt)
        }
    }

    pub fn serves_tasks(&self) -> bool {
        self.wakeups.get().is_some()
    }

    /// The exception for an error on a connection, with the reason if the connection has ended.
    pub fn explain(&self, peer: &Peer, error: Error) -> PyErr {
        let cause = || self.check_open().err().or_else(|| peer.end_error());
        (error == Error::Disconnected).then(cause).flatten().unwrap_or_else(|| exception(error))
    }

    /// Refuses every later call. Another thread lingers for unfinished sends, so that a signal can interrupt the wait.
    /// If `raises`, waiting for the `Job` raises an error for undelivered sends. Otherwise the library prints them.
    pub fn close(&self, py: Python<'_>, raises: bool) -> Job {
        let (outcome, end) = mpsc::channel();
        let Some(endpoint) = self.is_open().then(|| lock(&self.endpoint).take()).flatten() else {
            return Job::new(end);
        };
        self.is_closed.store(true, Ordering::Relaxed);
        if let Some(wakeups) = self.wakeups.get().and_then(Weak::upgrade) {
            wakeups.announce_close();
        }
        let (peers, contexts) = (Arc::clone(&self.peers), self.contexts.take_all());
        let linger = move || {
            while Arc::strong_count(&endpoint) > 1 {
                std::thread::sleep(Duration::from_micros(100));
            }
            let result = Arc::into_inner(endpoint).filter(|_| raises).map_or(Ok(()), fabricci::Endpoint::close);
            peers.clear();
            // If a signal has ended the wait, nobody is left to raise the error.
            if let Err(SendError(Err(error))) = outcome.send(result) {
                let _ = writeln!(io::stderr(), "fabricci: an endpoint {error}");
            }
        };
        // If no thread can start, the closure is dropped here, and the endpoint with it.
        drop(py.detach(|| threads::spawn("fabricci-close", linger)));
        drop(contexts);
        Job::new(end)
    }

    /// Closes an endpoint that the program has dropped. An asyncio loop must not block while it lingers.
    fn close_unreferenced(&self, py: Python<'_>) -> PyResult<()> {
        let linger = self.close(py, false);
        if !self.serves_tasks() {
            return linger.wait(py, None);
        }
        PyErr::warn(py, &py.get_type::<PyResourceWarning>(), c"unclosed fabricci.aio.Endpoint", 1)
    }
}

impl Drop for EndpointState {
    fn drop(&mut self) {
        if self.process.check().is_err() {
            // A thread of the parent may have been halfway through changing the table.
            std::mem::forget(Arc::clone(&self.peers));
        }
        if !self.is_open() {
            return;
        }
        Python::try_attach(|py| {
            let pending = PyErr::take(py);
            match self.close_unreferenced(py) {
                // A destructor cannot raise it, so the interrupt is signalled again.
                Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(py) => {
                    let _ = py.import("_thread").and_then(|module| module.call_method0("interrupt_main"));
                }
                Err(error) => error.write_unraisable(py, None),
                Ok(()) => {}
            }
            if let Some(error) = pending {
                error.restore(py);
            }
        });
    }
}
