//! The `Connection` class's state, and receiving on it.
//!
//! The methods that Python calls are in `connection_methods`, since they need regions, whose windows need this type.

use std::sync::Arc;

use fabricci::{Error, Inbox};
use pyo3::prelude::*;

use crate::errors::exception;
use crate::memory::{HeldBytes, ReceiveBuffer};
use crate::state::{EndpointState, Peer};
use crate::waiting::Attempted;

#[pyclass(frozen, module = "fabricci._native")]
pub struct Connection {
    pub(super) peer: Arc<Peer>,
    pub(super) state: Arc<EndpointState>,
}

impl Connection {
    pub fn new(state: &Arc<EndpointState>, peer: Arc<Peer>) -> Self {
        peer.add_reference();
        Self { peer, state: Arc::clone(state) }
    }

    pub fn inner(&self) -> &fabricci::Connection {
        &self.peer.connection
    }

    /// Turns an error into an exception, with the reason if the connection has ended.
    pub fn check<T>(&self, result: Result<T, Error>) -> PyResult<T> {
        result.map_err(|error| self.state.explain(&self.peer, error))
    }

    pub fn try_recv(&self, py: Python<'_>) -> PyResult<Attempted> {
        self.state.check_open()?;
        if let Some(inbox) = self.peer.inbox(py) {
            // A task's spin or its loop polls the links next, so a poll here would only add a system call.
            if let Some(readiness) = self.state.serves_tasks().then(|| inbox.readiness()).filter(|it| !it.is_ready()) {
                return Ok(Attempted::Wait(readiness, "a message"));
            }
            return self.finish_read(py, inbox, inbox.try_recv_shared().map(|it| it.map(HeldBytes::of_message)));
        }
        Err(self.state.explain(&self.peer, Error::Disconnected))
    }

    pub fn try_recv_into(&self, py: Python<'_>, target: &mut ReceiveBuffer) -> PyResult<Attempted> {
        self.state.check_open()?;
        let inbox = self.peer.inbox(py).ok_or_else(|| self.state.explain(&self.peer, Error::Disconnected))?;
        self.finish_read(py, inbox, target.try_recv(inbox))
    }

    fn finish_read<'py>(
        &self,
        py: Python<'py>,
        inbox: &Inbox,
        read: Result<Option<impl IntoPyObject<'py>>, Error>,
    ) -> PyResult<Attempted> {
        match read {
            Ok(Some(message)) => Attempted::done(py, message),
            Err(Error::Empty) => Ok(Attempted::Wait(inbox.readiness(), "a message")),
            Ok(None) | Err(Error::Disconnected) => {
                self.peer.note_end(self.inner());
                self.state.peers.remove(self.peer.key());
                Err(self.state.explain(&self.peer, Error::Disconnected))
            }
            Err(error) => Err(exception(error)),
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.state.is_open() {
            self.state.peers.drop_reference(&self.peer);
        }
    }
}
