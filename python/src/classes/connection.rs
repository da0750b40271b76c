//! The `Connection` class's state, and receiving on it.
//!
//! The methods that Python calls are in `connection_methods`, since they need regions, whose windows need this type.

use std::sync::Arc;

use fabricci::Error;
use pyo3::prelude::*;

use crate::errors::exception;
use crate::memory::Memory;
use crate::state::{Peer, Shared};
use crate::waiting::Step;

#[pyclass(frozen, module = "fabricci._native")]
pub struct Connection {
    pub(super) peer: Arc<Peer>,
    pub(super) shared: Arc<Shared>,
}

impl Connection {
    pub fn new(shared: &Arc<Shared>, peer: Arc<Peer>) -> Self {
        peer.add_reference();
        Self { peer, shared: Arc::clone(shared) }
    }

    pub fn inner(&self) -> &fabricci::Connection {
        &self.peer.connection
    }

    pub fn check<T>(&self, result: Result<T, Error>) -> PyResult<T> {
        result.map_err(|error| self.shared.explain(&self.peer, error))
    }

    pub fn try_recv(&self, py: Python<'_>) -> PyResult<Step> {
        self.shared.check_open()?;
        if let Some(inbox) = self.peer.inbox(py) {
            // A task's spin or its loop polls the links next, so a poll here would only add a system call.
            if let Some(readiness) = self.shared.serves_tasks().then(|| inbox.readiness()).filter(|it| !it.is_ready()) {
                return Ok(Step::Wait(readiness, "a message"));
            }
            match inbox.try_recv_shared() {
                Ok(Some(message)) => return Step::done(py, Memory::of_message(message)),
                Err(Error::Empty) => return Ok(Step::Wait(inbox.readiness(), "a message")),
                Ok(None) | Err(Error::Disconnected) => {}
                Err(error) => return Err(exception(error)),
            }
            self.peer.note_end(self.inner());
            self.shared.peers.remove(self.peer.key());
        }
        Err(self.shared.explain(&self.peer, Error::Disconnected))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.shared.is_open() {
            self.shared.peers.drop_reference(&self.peer);
        }
    }
}
