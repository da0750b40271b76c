//! An operation that has started: a send, an RMA or a connect.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use fabricci::Error;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::connection::Connection;
use crate::errors::exception;
use crate::memory::Loan;
use crate::sorter::{Key, Outcome, Peer, room_key};
use crate::waiting::Shared;

/// How long the end of a send waits for another thread to let go of its buffer, which that is about to do.
const LAST_HOLDER: Duration = Duration::from_millis(50);

#[pyclass(frozen, module = "fabricci._native")]
pub struct Transfer {
    shared: Arc<Shared>,
    #[pyo3(get)]
    key: Key,
    outcome: Outcome,
    peer: Option<Arc<Peer>>,
    /// The buffer of a long message. It is locked only with the GIL.
    loan: Mutex<Option<Loan>>,
}

impl Transfer {
    pub fn new(shared: &Arc<Shared>, key: Key, outcome: Outcome, peer: Option<Arc<Peer>>, loan: Option<Loan>) -> Self {
        Self { shared: Arc::clone(shared), key, outcome, peer, loan: Mutex::new(loan) }
    }

    fn take_loan(&self) -> Option<Loan> {
        self.loan.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    /// Is the last to drop the buffer, so that its owner can be resized as soon as the wait returns.
    fn end_loan(&self, py: Python<'_>) {
        let Some(Loan(buffer)) = self.take_loan() else { return };
        let start = Instant::now();
        while Arc::strong_count(&buffer) > 1 && start.elapsed() < LAST_HOLDER {
            py.detach(std::thread::yield_now);
        }
    }
}

#[pymethods]
impl Transfer {
    /// `None` while it runs. Then it raises, or gives the connection of a connect and `True` for anything else.
    fn result(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        match (self.outcome.get(), &self.peer) {
            (None, _) => self.shared.check_open().map(|()| None).map_err(exception),
            (Some(Ok(Some(peer))), _) => Connection::new(&self.shared, Arc::clone(peer)).into_py_any(py).map(Some),
            (Some(Ok(None)), _) => {
                self.end_loan(py);
                true.into_py_any(py).map(Some)
            }
            (Some(Err(error)), Some(peer)) => {
                // The exception's traceback keeps this object, which must not keep the buffer.
                drop(self.take_loan());
                Err(explain(py, &self.shared, peer, error.clone()))
            }
            (Some(Err(error)), None) => Err(exception(error.clone())),
        }
    }
}

/// The exception for an error on a connection. If that has ended, the reason is usually among the events that wait.
pub fn explain(py: Python<'_>, shared: &Shared, peer: &Peer, error: Error) -> PyErr {
    if error != Error::Disconnected {
        return exception(error);
    }
    // A connection with no room is ready at its end.
    let key = peer.key();
    let sorted = shared.peek(|sorter| sorter.note_full(key)).map_err(exception);
    let sorted = sorted.and_then(|()| shared.wait(py, room_key(key), Some(Instant::now())));
    let _ = shared.change(py, |sorter| sorter.note_room(key));
    sorted.map_or_else(|error| error, |_| peer.ended().into())
}
