//! A peer's request to connect.

use std::sync::{Arc, Mutex};

use fabricci::{ConnectRequest, Error, MAX_PAYLOAD};
use pyo3::prelude::*;

use super::connection::Connection;
use crate::arguments::{self, attribute_name};
use crate::errors::{closed, exception, invalid};
use crate::memory::Memory;
use crate::state::Shared;
use crate::threads::lock;

#[pyclass(frozen, module = "fabricci._native")]
pub struct Request {
    #[pyo3(get)]
    payload: Vec<u8>,
    #[pyo3(get)]
    peer_uri: String,
    #[pyo3(get)]
    attribute: &'static str,
    seen_at: fabricci::Origin,
    /// `None` once answered. It is locked only with the GIL.
    unanswered: Mutex<Option<ConnectRequest>>,
    shared: Arc<Shared>,
}

pub fn accept(shared: &Arc<Shared>, request: ConnectRequest) -> Result<Connection, Error> {
    // Only an inbox gives the connection at once. When it is dropped, the messages are events until the first `recv`.
    let inbox = request.accept_inbox(shared.new_key())?;
    Ok(Connection::new(shared, shared.peers.add(inbox.connection())))
}

impl Request {
    pub fn new(shared: &Arc<Shared>, request: ConnectRequest) -> Self {
        Self {
            payload: request.payload().into(),
            peer_uri: request.peer_uri().into(),
            attribute: attribute_name(request.attribute()),
            seen_at: request.origin(),
            unanswered: Mutex::new(Some(request)),
            shared: Arc::clone(shared),
        }
    }

    fn take(&self) -> PyResult<ConnectRequest> {
        let request = lock(&self.unanswered).take();
        request.ok_or_else(|| closed("the request has been answered already"))
    }
}

#[pymethods]
impl Request {
    #[getter]
    fn origin(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        arguments::origin(py, self.seen_at)
    }

    fn accept(&self) -> PyResult<Connection> {
        self.shared.check_open()?;
        accept(&self.shared, self.take()?).map_err(exception)
    }

    fn reject(&self, reason: &Bound<'_, PyAny>) -> PyResult<()> {
        let reason = Memory::borrow(reason)?;
        if reason.len() > MAX_PAYLOAD {
            return Err(invalid(format!(
                "the reject reason is {} bytes, over the limit of {MAX_PAYLOAD}",
                reason.len()
            )));
        }
        self.take()?.reject_with(reason.bytes()).map_err(exception)
    }
}
