//! A connection, and a peer's request for one.

use std::sync::{Arc, Mutex, PoisonError};

use fabricci::{Bytes, ConnectRequest, Error, MAX_MESSAGE, MAX_PAYLOAD};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arguments::{self, NamedCounts, attribute_name, optional_duration};
use crate::errors::{Failure, closed, exception, invalid};
use crate::memory::{Loan, Memory};
use crate::rma::Rma;
use crate::sorter::{Key, Mail, NOBODY, Operation, Outcome, Peer, room_key};
use crate::transfer::{Transfer, explain};
use crate::waiting::Shared;

/// The calls that start something give `None` if the connection is full, and may be tried again once `room_key` is ready.
#[pyclass(frozen, module = "fabricci._native")]
pub struct Connection {
    shared: Arc<Shared>,
    peer: Arc<Peer>,
}

impl Connection {
    pub fn new(shared: &Arc<Shared>, peer: Arc<Peer>) -> Self {
        Self { shared: Arc::clone(shared), peer }
    }

    pub fn inner(&self) -> &fabricci::Connection {
        &self.peer.connection
    }

    pub fn check<T>(&self, py: Python<'_>, result: Result<T, Error>) -> PyResult<T> {
        result.map_err(|error| explain(py, &self.shared, &self.peer, error))
    }

    /// Makes a call that needs room on the connection, and returns whether there was some.
    fn offer(&self, py: Python<'_>, call: impl Fn() -> Result<(), Error>) -> PyResult<bool> {
        let mut result = call();
        if result == Err(Error::Full) {
            // Another thread may have sorted the `Writable` already, so only one that a second call earns can be waited for.
            self.shared.peek(|sorter| sorter.note_full(self.key())).map_err(exception)?;
            result = call();
            if result == Err(Error::Full) {
                return Ok(false);
            }
            let _ = self.shared.change(py, |sorter| sorter.note_room(self.key()));
        }
        self.check(py, result).map(|()| true)
    }

    /// Starts an operation whose end is reported. `call` is given its context in the library.
    fn start(
        &self,
        py: Python<'_>,
        context: Option<Py<PyAny>>,
        (region, loan): (Option<Py<PyAny>>, Option<Loan>),
        call: impl Fn(Key) -> Result<(), Error>,
    ) -> PyResult<Option<Transfer>> {
        let outcome = Outcome::default();
        let operation = Operation { connection: self.key(), outcome: Arc::clone(&outcome), context, _region: region };
        let key = self.shared.peek(|sorter| sorter.add_operation(operation)).map_err(exception)?;
        let started = self.offer(py, || call(key));
        if !matches!(started, Ok(true)) {
            drop(self.shared.peek(|sorter| sorter.remove_operation(key)));
        }
        Ok(started?.then(|| Transfer::new(&self.shared, key, outcome, Some(Arc::clone(&self.peer)), loan)))
    }

    fn send_short(&self, py: Python<'_>, bytes: &[u8]) -> PyResult<Option<Py<PyAny>>> {
        self.offer(py, || self.inner().send_silent(bytes, NOBODY))?.then(|| true.into_py_any(py)).transpose()
    }

    fn send_long(&self, py: Python<'_>, loan: &Loan, completion: fabricci::Completion) -> Result<(), Error> {
        py.detach(|| self.inner().send_bytes(Bytes::from_owner(loan.clone()), completion))
    }

    fn start_send_of(&self, py: Python<'_>, memory: Memory, context: Option<Py<PyAny>>) -> PyResult<Option<Transfer>> {
        if memory.len() <= MAX_MESSAGE {
            return self.start(py, context, (None, None), |key| self.inner().send(memory.bytes(), key));
        }
        let loan = Loan(Arc::new(Py::new(py, memory)?));
        self.start(py, context, (None, Some(loan.clone())), |key| self.send_long(py, &loan, key.into()))
    }
}

#[pymethods]
impl Connection {
    /// Gives `True` if the program may change the buffer now, or else the transfer that it must wait for.
    fn send(&self, data: &Bound<'_, PyAny>) -> PyResult<Option<Py<PyAny>>> {
        let py = data.py();
        if let Some(bytes) = data.cast_exact::<PyBytes>().ok().map(|bytes| bytes.as_bytes())
            && bytes.len() <= MAX_MESSAGE
        {
            return self.send_short(py, bytes);
        }
        let memory = Memory::borrow_unless_copied(data, MAX_MESSAGE)?;
        if memory.len() <= MAX_MESSAGE {
            self.send_short(py, memory.bytes())
        } else if memory.is_constant() {
            let loan = Loan(Arc::new(Py::new(py, memory)?));
            let is_sent = self.offer(py, || self.send_long(py, &loan, fabricci::Completion::Silent(NOBODY)))?;
            is_sent.then(|| true.into_py_any(py)).transpose()
        } else {
            self.start_send_of(py, memory, None)?.map(|transfer| transfer.into_py_any(py)).transpose()
        }
    }

    fn start_send(&self, data: &Bound<'_, PyAny>, context: Option<Py<PyAny>>) -> PyResult<Option<Transfer>> {
        self.start_send_of(data.py(), Memory::borrow_unless_copied(data, MAX_MESSAGE)?, context)
    }

    fn start_rma(&self, py: Python<'_>, rma: &Rma, context: Option<Py<PyAny>>) -> PyResult<Option<Transfer>> {
        let region = rma.local_region()?;
        let kept = (Some(rma.region_object(py)), None);
        self.start(py, context, kept, |key| py.detach(|| rma.start(self.inner(), &region, key)))
    }

    fn promise_writable(&self, py: Python<'_>) -> PyResult<()> {
        self.shared.change(py, |sorter| sorter.promise_writable(self.key())).map_err(exception)
    }

    /// The next message, if one has been sorted.
    fn take(&self, py: Python<'_>) -> PyResult<Option<Memory>> {
        let key = self.key();
        let (mail, has_drained) =
            self.shared.peek(|sorter| (sorter.take_mail(key), sorter.has_drained(key))).map_err(exception)?;
        if has_drained {
            let _ = self.shared.change(py, |sorter| sorter.resume_if_drained(key));
        }
        match mail {
            None => Ok(None),
            Some(Mail::Message(message)) => Ok(Some(Memory::of_message(message))),
            Some(Mail::KeepaliveTimedOut) => {
                let _ = self.shared.change(py, |sorter| sorter.time_out(key));
                Err(Failure::Silent(self.peer_uri().into()).into())
            }
            Some(Mail::End) => Err(self.peer.ended().into()),
        }
    }

    /// `take` and `Endpoint.wait` in turn, until the timeout. One call for both is quicker than a loop in Python.
    fn recv(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Memory>> {
        let deadline = arguments::deadline(timeout)?;
        loop {
            if let Some(message) = self.take(py)? {
                return Ok(Some(message));
            }
            if !self.shared.wait(py, self.key(), deadline)? {
                return Ok(None);
            }
        }
    }

    fn set_paused(&self, py: Python<'_>, is_paused: bool) -> PyResult<()> {
        self.shared.change(py, |sorter| sorter.set_paused(self.key(), is_paused)).map_err(exception)
    }

    fn close(&self, py: Python<'_>) {
        let _ = self.shared.change(py, |sorter| sorter.disconnect(self.key()));
    }

    fn counters(&self, py: Python<'_>) -> PyResult<NamedCounts> {
        let counters = self.peer.end.get().map_or_else(|| self.inner().counters(), |end| Ok(end.counters));
        self.check(py, counters).map(arguments::counters)
    }

    #[getter]
    fn key(&self) -> Key {
        self.peer.key()
    }

    #[getter(room_key)]
    fn key_of_room(&self) -> Key {
        room_key(self.key())
    }

    #[getter]
    fn peer_uri(&self) -> &str {
        self.inner().peer_uri()
    }

    #[getter]
    fn origin(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        arguments::origin(py, self.inner().origin())
    }

    #[getter]
    fn transport(&self) -> &'static str {
        self.inner().transport().name()
    }

    #[getter]
    fn attribute(&self) -> &'static str {
        attribute_name(self.inner().attribute())
    }

    #[getter]
    fn max_send_size(&self) -> usize {
        self.inner().max_send_size()
    }

    #[getter]
    fn send_timeout(&self, py: Python<'_>) -> PyResult<Option<f64>> {
        Ok(self.check(py, self.inner().send_timeout())?.map(|time| time.as_secs_f64()))
    }

    #[setter]
    fn set_send_timeout(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<()> {
        self.check(py, self.inner().set_send_timeout(optional_duration("send_timeout", seconds)?))
    }

    #[getter]
    fn keepalive(&self, py: Python<'_>) -> PyResult<Option<f64>> {
        Ok(self.check(py, self.inner().keepalive())?.map(|time| time.as_secs_f64()))
    }

    #[setter]
    fn set_keepalive(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<()> {
        self.check(py, self.inner().set_keepalive(optional_duration("keepalive", seconds)?))
    }

    #[getter]
    fn queue_limit(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        self.check(py, self.inner().queue_limit())
    }

    #[setter]
    fn set_queue_limit(&self, py: Python<'_>, bytes: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let bytes = bytes.map(|bytes| arguments::size("queue_limit", bytes)).transpose()?;
        self.check(py, self.inner().set_queue_limit(bytes))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.peer.end.get().is_some() {
            Python::try_attach(|py| self.shared.change(py, |sorter| sorter.forget_if_forsaken(self.key(), 1)));
        }
    }
}

#[pyclass(frozen, module = "fabricci._native")]
pub struct Request {
    #[pyo3(get)]
    payload: Vec<u8>,
    #[pyo3(get)]
    peer_uri: String,
    #[pyo3(get)]
    attribute: &'static str,
    seen_at: fabricci::Origin,
    shared: Arc<Shared>,
    /// `None` once answered. It is locked only with the GIL.
    unanswered: Mutex<Option<ConnectRequest>>,
}

impl Request {
    pub fn new(shared: &Arc<Shared>, request: ConnectRequest) -> Self {
        Self {
            payload: request.payload().into(),
            peer_uri: request.peer_uri().into(),
            attribute: attribute_name(request.attribute()),
            seen_at: request.origin(),
            shared: Arc::clone(shared),
            unanswered: Mutex::new(Some(request)),
        }
    }

    fn take(&self) -> PyResult<ConnectRequest> {
        let request = self.unanswered.lock().unwrap_or_else(PoisonError::into_inner).take();
        request.ok_or_else(|| closed("the request has been answered already"))
    }
}

#[pymethods]
impl Request {
    #[getter]
    fn origin(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        arguments::origin(py, self.seen_at)
    }

    fn accept(&self, py: Python<'_>) -> PyResult<Connection> {
        let request = self.take()?;
        // Only an inbox gives the connection at once. When it is dropped, the messages are events again.
        let accepted = self.shared.change(py, |sorter| {
            let inbox = request.accept_inbox(sorter.new_key())?;
            Ok(sorter.add_connection(inbox.connection().clone()))
        });
        Ok(Connection::new(&self.shared, accepted.and_then(|accepted| accepted).map_err(exception)?))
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
