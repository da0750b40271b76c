//! A peer's request to connect.

use std::sync::{Arc, Mutex};

use fabricci::{ConnectRequest, Error, MAX_PAYLOAD};
use pyo3::prelude::*;

use super::connection::Connection;
use crate::arguments::{self, attribute_name};
use crate::errors::{closed, exception, invalid};
use crate::memory::HeldBytes;
use crate::state::EndpointState;
use crate::threads::lock;

#[pyclass(frozen, module = "fabricci._native")]
pub struct Request {
    #[pyo3(get)]
    payload: Vec<u8>,
    #[pyo3(get)]
    peer_uri: String,
    #[pyo3(get)]
    attribute: &'static str,
    origin: fabricci::Origin,
    #[pyo3(get)]
    peer_identity: Option<arguments::IdentityFields>,
    /// `None` once answered. It is locked only with the GIL.
    unanswered: Mutex<Option<ConnectRequest>>,
    state: Arc<EndpointState>,
}

pub fn accept(state: &Arc<EndpointState>, request: ConnectRequest) -> Result<Connection, Error> {
    // Only an inbox gives the connection at once. When it is dropped, the messages are events until the first `recv`.
    let inbox = request.accept_inbox(state.new_key())?;
    Ok(Connection::new(state, state.peers.add(inbox.connection())))
}

impl Request {
    pub fn new(state: &Arc<EndpointState>, request: ConnectRequest) -> Self {
        Self {
            payload: request.payload().into(),
            peer_uri: request.peer_uri().into(),
            attribute: attribute_name(request.attribute()),
            origin: request.origin(),
            peer_identity: request.peer_identity().map(arguments::identity),
            unanswered: Mutex::new(Some(request)),
            state: Arc::clone(state),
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
        arguments::origin(py, self.origin)
    }

    fn accept(&self) -> PyResult<Connection> {
        self.state.check_open()?;
        accept(&self.state, self.take()?).map_err(exception)
    }

    fn reject(&self, reason: &Bound<'_, PyAny>) -> PyResult<()> {
        let reason = HeldBytes::borrow(reason)?;
        let len = reason.len();
        if len > MAX_PAYLOAD {
            return Err(invalid(format!("the reject reason is {len} bytes, over the limit of {MAX_PAYLOAD}")));
        }
        self.take()?.reject_with(reason.bytes()).map_err(exception)
    }
}
