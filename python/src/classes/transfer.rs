//! A send or an RMA: what it is to do, and the operation once that has started.

use std::sync::Arc;
use std::time::Duration;

use fabricci::{Bytes, Error, MAX_MESSAGE, Operation, Place, Work};
use pyo3::prelude::*;

use super::rma::Rma;
use crate::memory::{Loan, Memory};
use crate::state::{Key, Peer, Shared};
use crate::waiting::{Deadline, Step, when_ready};

const END: &str = "the transfer to end: it is still running";

pub enum Order {
    /// The library copies it.
    Short(Memory),
    Long(Loan, Bytes),
    Rma(Loan, Py<Rma>),
}

impl Order {
    pub fn send(py: Python<'_>, memory: Memory) -> PyResult<Self> {
        if memory.len() <= MAX_MESSAGE {
            return Ok(Self::Short(memory));
        }
        Loan::of_message(py, memory).map(|(loan, bytes)| Self::Long(loan, bytes))
    }

    pub fn rma(py: Python<'_>, rma: Py<Rma>) -> Self {
        Self::Rma(Loan::of(rma.get().region_object(py)), rma)
    }

    pub fn loan(&self) -> Option<&Loan> {
        match self {
            Self::Short(_) => None,
            Self::Long(loan, _) | Self::Rma(loan, _) => Some(loan),
        }
    }

    /// Gives `None` if the connection is full. See [`fabricci::Connection::start`].
    pub fn start(
        &self,
        (shared, peer): (&Shared, &Peer),
        event: Option<Key>,
        place: Option<&mut Place>,
    ) -> PyResult<Option<Operation>> {
        shared.check_open()?;
        let started = match self {
            Self::Short(memory) => peer.connection.start(Work::Send(memory.bytes()), event, place),
            Self::Long(_, bytes) => peer.connection.start(Work::SendBytes(bytes), event, place),
            Self::Rma(_, rma) => peer.connection.start(rma.get().work(&*rma.get().local_region()?), event, place),
        };
        match started {
            Err(Error::Full) => Ok(None),
            started => started.map(Some).map_err(|error| shared.explain(peer, error)),
        }
    }
}

/// The operation of a call that waits for it. However the call ends, the program then has its buffer back.
pub struct Awaited {
    pub operation: Operation,
    pub loan: Option<Loan>,
    pub has_left_buffer: bool,
}

impl Drop for Awaited {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            if !self.has_left_buffer {
                py.detach(|| self.operation.recall());
            }
            if let Some(loan) = &self.loan {
                loan.end(py);
            }
        });
    }
}

/// The operation of a `start_` call.
#[pyclass(frozen, module = "fabricci._native")]
pub struct Transfer {
    operation: Arc<Operation>,
    loan: Option<Loan>,
    is_rma: bool,
    peer: Arc<Peer>,
    shared: Arc<Shared>,
}

impl Transfer {
    pub fn new(shared: &Arc<Shared>, peer: &Arc<Peer>, order: &Order, operation: Operation) -> Self {
        let (loan, is_rma) = (order.loan().cloned(), matches!(order, Order::Rma(..)));
        Self { operation: Arc::new(operation), loan, is_rma, peer: Arc::clone(peer), shared: Arc::clone(shared) }
    }

    fn end_loan(&self, py: Python<'_>) {
        if let Some(loan) = &self.loan {
            loan.end(py);
        }
    }
}

#[pymethods]
impl Transfer {
    /// It leaves the outcome unseen, so that a failure still stops the next fenced RMA.
    fn done(&self, py: Python<'_>) -> bool {
        let has_ended = self.operation.readiness().wait(Some(Duration::ZERO));
        if has_ended {
            self.end_loan(py);
        }
        has_ended
    }

    /// Waits until it is `done`.
    fn wait(this: &Bound<'_, Self>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let transfer = this.clone().unbind();
        this.get().shared.call(this.py(), Deadline::after(timeout)?, move |py, _| {
            let readiness = transfer.get().operation.readiness();
            if !readiness.is_ready() {
                return Ok(Step::Wait(readiness, END));
            }
            transfer.get().end_loan(py);
            Step::done(py, true)
        })
    }

    /// Takes the buffer back.
    fn recall(&self, py: Python<'_>) {
        py.detach(|| self.operation.recall());
        self.end_loan(py);
    }

    /// Raises why it failed, if it has.
    fn check(&self) -> PyResult<()> {
        self.operation.outcome().unwrap_or(Ok(())).map_err(|error| self.shared.explain(&self.peer, error))
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        // The RMA would fail if the last reference to its region went.
        if self.is_rma && !self.operation.readiness().is_ready() {
            let kept = (Arc::clone(&self.operation), self.loan.take());
            when_ready(self.operation.readiness(), move || drop(kept));
        }
    }
}
