//! A send or an RMA: what it is to do, and the operation once that has started.

use std::sync::Arc;
use std::time::Duration;

use fabricci::{Bytes, Error, MAX_MESSAGE, Operation, Place, Work};
use pyo3::prelude::*;

use super::rma::Rma;
use crate::memory::{HeldBytes, KeepAlive};
use crate::state::{EndpointState, Key, Peer};
use crate::waiting::{Attempted, Deadline, when_ready};

const END: &str = "the transfer to end: it is still running";

pub enum PreparedWork {
    /// The library copies it.
    Short(HeldBytes),
    Long(KeepAlive, Bytes),
    Rma(KeepAlive, Py<Rma>),
}

impl PreparedWork {
    pub fn send(py: Python<'_>, memory: HeldBytes) -> PyResult<Self> {
        if memory.len() <= MAX_MESSAGE {
            return Ok(Self::Short(memory));
        }
        KeepAlive::of_message(py, memory).map(|(keep_alive, bytes)| Self::Long(keep_alive, bytes))
    }

    pub fn rma(py: Python<'_>, rma: Py<Rma>) -> Self {
        Self::Rma(KeepAlive::of(rma.get().region_object(py)), rma)
    }

    pub fn keep_alive(&self) -> Option<&KeepAlive> {
        match self {
            Self::Short(_) => None,
            Self::Long(keep_alive, _) | Self::Rma(keep_alive, _) => Some(keep_alive),
        }
    }

    /// Gives `None` if the connection is full. See [`fabricci::Connection::start`].
    pub fn start(
        &self,
        (state, peer): (&EndpointState, &Peer),
        event: Option<Key>,
        place: Option<&mut Place>,
    ) -> PyResult<Option<Operation>> {
        state.check_open()?;
        let started = match self {
            Self::Short(memory) => peer.connection.start(Work::Send(memory.bytes()), event, place),
            Self::Long(_, bytes) => peer.connection.start(Work::SendBytes(bytes), event, place),
            Self::Rma(_, rma) => peer.connection.start(rma.get().work(&*rma.get().local_region()?), event, place),
        };
        match started {
            Err(Error::Full) => Ok(None),
            started => started.map(Some).map_err(|error| state.explain(peer, error)),
        }
    }
}

/// The operation of a call that waits for it. However the call ends, the program then has its buffer back.
pub struct AwaitedOperation {
    pub operation: Operation,
    pub keep_alive: Option<KeepAlive>,
    pub is_buffer_free: bool,
}

impl Drop for AwaitedOperation {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            if !self.is_buffer_free {
                py.detach(|| self.operation.recall());
            }
            if let Some(keep_alive) = &self.keep_alive {
                keep_alive.release(py);
            }
        });
    }
}

/// The operation of a `start_` call.
#[pyclass(frozen, module = "fabricci._native")]
pub struct Transfer {
    operation: Arc<Operation>,
    keep_alive: Option<KeepAlive>,
    is_rma: bool,
    peer: Arc<Peer>,
    state: Arc<EndpointState>,
}

impl Transfer {
    pub fn new(state: &Arc<EndpointState>, peer: &Arc<Peer>, work: &PreparedWork, operation: Operation) -> Self {
        let (keep_alive, is_rma) = (work.keep_alive().cloned(), matches!(work, PreparedWork::Rma(..)));
        Self { operation: Arc::new(operation), keep_alive, is_rma, peer: Arc::clone(peer), state: Arc::clone(state) }
    }

    fn release_kept_object(&self, py: Python<'_>) {
        if let Some(keep_alive) = &self.keep_alive {
            keep_alive.release(py);
        }
    }
}

#[pymethods]
impl Transfer {
    /// It leaves the outcome unseen, so that a failure still stops the next fenced RMA.
    fn done(&self, py: Python<'_>) -> bool {
        let has_ended = self.operation.readiness().wait(Some(Duration::ZERO));
        if has_ended {
            self.release_kept_object(py);
        }
        has_ended
    }

    /// Waits until it is `done`.
    fn wait(this: &Bound<'_, Self>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let transfer = this.clone().unbind();
        this.get().state.call(this.py(), Deadline::after(timeout)?, move |py, _| {
            let readiness = transfer.get().operation.readiness();
            if !readiness.is_ready() {
                return Ok(Attempted::Wait(readiness, END));
            }
            transfer.get().release_kept_object(py);
            Attempted::done(py, true)
        })
    }

    /// Takes the buffer back.
    fn recall(&self, py: Python<'_>) {
        py.detach(|| self.operation.recall());
        self.release_kept_object(py);
    }

    /// Raises why it failed, if it has.
    fn check(&self) -> PyResult<()> {
        self.operation.outcome().unwrap_or(Ok(())).map_err(|error| self.state.explain(&self.peer, error))
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        // The RMA would fail if the last reference to its region went.
        if self.is_rma && !self.operation.readiness().is_ready() {
            let kept = (Arc::clone(&self.operation), self.keep_alive.take());
            when_ready(self.operation.readiness(), move || drop(kept));
        }
    }
}
