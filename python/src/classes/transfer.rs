//! A send or an RMA: what it is to do, and the operation once that has started.

use std::sync::Arc;
use std::time::Duration;

use fabricci::{Bytes, Error, MAX_MESSAGE, Operation, Place, Work};
use pyo3::prelude::*;

use super::connection::Connection;
use super::rma::Rma;
use crate::arguments::seconds;
use crate::memory::parts::Part;
use crate::memory::{HeldBytes, KeepAlive, defer_finalizers};
use crate::state::{EndpointState, EventContext, Key, Peer};
use crate::waiting::{Attempted, Deadline, when_ready};

/// A send, an RMA or a flush that has not started. It owns what the library's `Work` borrows, so it can be offered repeatedly.
pub enum PreparedWork {
    /// The library copies it.
    Short(HeldBytes),
    Parts(KeepAlive, Vec<Bytes>),
    Rma(KeepAlive, Py<Rma>),
    Flush,
}

impl PreparedWork {
    pub fn send(py: Python<'_>, memory: HeldBytes) -> PyResult<Self> {
        if memory.len() <= MAX_MESSAGE {
            return Ok(Self::Short(memory));
        }
        Self::parts(py, vec![Part::Long(memory)])
    }

    pub fn parts(py: Python<'_>, parts: Vec<Part>) -> PyResult<Self> {
        KeepAlive::of_message(py, parts).map(|(keep_alive, parts)| Self::Parts(keep_alive, parts))
    }

    pub fn rma(py: Python<'_>, rma: Py<Rma>) -> Self {
        Self::Rma(KeepAlive::of(rma.get().region_object(py)), rma)
    }

    pub fn keep_alive(&self) -> Option<&KeepAlive> {
        match self {
            Self::Short(_) | Self::Flush => None,
            Self::Parts(keep_alive, _) | Self::Rma(keep_alive, _) => Some(keep_alive),
        }
    }

    /// Gives `None` if the connection is full. See [`fabricci::Connection::start`].
    pub fn start(&self, on: &Connection, event: Option<Key>, place: Option<&mut Place>) -> PyResult<Option<Operation>> {
        on.state.check_open()?;
        let started = match self {
            Self::Short(memory) => on.inner().start(Work::Send(memory.bytes()), event, place),
            Self::Parts(_, parts) => on.inner().start(Work::SendParts(parts), event, place),
            Self::Flush => on.inner().start(Work::Flush, event, place),
            Self::Rma(_, rma) => on.inner().start(rma.get().work(&*rma.get().local_region()?), event, place),
        };
        match started {
            Err(Error::Full) => Ok(None),
            started => on.check(started).map(Some),
        }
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
    /// Gives `None` if the connection is full even after a round of progress. A `Writable` event then follows.
    pub fn start(connection: &Connection, work: &PreparedWork, context: Option<Py<PyAny>>) -> PyResult<Option<Self>> {
        let Connection { peer, state } = connection;
        let event = context.as_ref().map(|_| state.new_key());
        let start = |place: Option<&mut Place>| work.start(connection, event, place);
        // Until the context is in place, no finalizer may let another thread take its event.
        let (started, _deferred) = defer_finalizers(|| {
            let mut place = Place::default();
            if let Some(operation) = start(Some(&mut place))? {
                return Ok(Some(operation));
            }
            if let Some(room) = place.readiness() {
                room.wait(Some(Duration::ZERO));
            }
            drop(place);
            start(None)
        });
        let Some(operation) = started? else { return Ok(None) };
        if let Some((key, object)) = event.zip(context) {
            peer.add_reference();
            let operation = Some((Arc::clone(peer), work.keep_alive().cloned()));
            state.contexts.insert(key, EventContext { object, operation });
        }
        let (keep_alive, is_rma) = (work.keep_alive().cloned(), matches!(work, PreparedWork::Rma(..)));
        let operation = Arc::new(operation);
        Ok(Some(Self { operation, keep_alive, is_rma, peer: Arc::clone(peer), state: Arc::clone(state) }))
    }

    fn release_kept_object(&self, py: Python<'_>) {
        if let Some(keep_alive) = &self.keep_alive {
            keep_alive.release(py);
        }
    }
}

#[pymethods]
impl Transfer {
    /// Whether it has ended. This does not read the outcome, so that a failure still stops the next fenced RMA.
    fn done(&self, py: Python<'_>) -> bool {
        let has_ended = self.operation.readiness().wait(Some(Duration::ZERO));
        if has_ended {
            self.release_kept_object(py);
        }
        has_ended
    }

    /// Waits until it is `done`.
    fn wait(this: &Bound<'_, Self>, #[pyo3(from_py_with = seconds)] timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let transfer = this.clone().unbind();
        this.get().state.call(this.py(), Deadline::after(timeout)?, move |py, _| {
            let readiness = transfer.get().operation.readiness();
            if !readiness.is_ready() {
                return Ok(Attempted::Wait(readiness, "the transfer to end: it is still running"));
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
