//! The endpoint: connects, requests, events and regions.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::{self, NamedCounts, duration, optional_duration};
use crate::connection::{Connection, Request};
use crate::errors::{exception, reason_name};
use crate::memory::Memory;
use crate::region::Region;
use crate::settings;
use crate::sorter::{Event, Key, Mail, NOBODY, Operation, Outcome, Peer, connection_of, room_key};
use crate::transfer::{Transfer, explain};
use crate::waiting::{Linger, Shared};

#[pyclass(frozen, weakref, module = "fabricci._native")]
pub struct Endpoint {
    shared: Arc<Shared>,
    #[pyo3(get)]
    uri: String,
    #[pyo3(get)]
    uris: Vec<String>,
}

/// An event's name, its connection, what it carries, and its error.
type EventParts = (&'static str, Option<Connection>, Py<PyAny>, Option<PyErr>);

#[pymethods]
impl Endpoint {
    #[new]
    fn new(
        uri: Option<&str>,
        facing: Option<&str>,
        settings: &Bound<'_, PyDict>,
        serves_tasks: bool,
    ) -> PyResult<Self> {
        let endpoint = settings::open(settings.py(), uri, facing, settings)?;
        let (uri, uris) = (endpoint.uri().into(), endpoint.uris().into());
        Ok(Self { shared: Arc::new(Shared::new(endpoint, serves_tasks)), uri, uris })
    }

    /// Starts a connect. If `context` is a tuple of one, a `Connect` event with its item follows.
    fn connect(
        &self,
        uri: &str,
        payload: &Bound<'_, PyAny>,
        attribute: &str,
        timeout: Option<f64>,
        context: Option<(Py<PyAny>,)>,
    ) -> PyResult<Transfer> {
        let (py, payload) = (payload.py(), Memory::borrow(payload)?);
        let (attribute, timeout) = (arguments::attribute(attribute)?, optional_duration("timeout", timeout)?);
        let (outcome, context) = (Outcome::default(), context.map(|(context,)| context));
        let operation = Operation { connection: NOBODY, outcome: Arc::clone(&outcome), context, _region: None };
        let key = self.shared.peek(|sorter| sorter.add_operation(operation)).map_err(exception)?;
        let started =
            self.shared.with_endpoint(py, |endpoint| endpoint.connect(uri, payload.bytes(), attribute, key, timeout));
        started.inspect_err(|_| self.abandon(py, room_key(key))).map_err(exception)?;
        Ok(Transfer::new(&self.shared, room_key(key), outcome, None, None))
    }

    /// Gives up the connect whose transfer has this key, whether or not it has ended.
    fn abandon(&self, py: Python<'_>, key: Key) {
        let _ = self.shared.change(py, |sorter| sorter.disconnect(connection_of(key)));
    }

    fn take_request(&self) -> PyResult<Option<Request>> {
        let request = self.shared.peek(|sorter| sorter.take_request()).and_then(|taken| taken).map_err(exception)?;
        Ok(request.map(|request| Request::new(&self.shared, request)))
    }

    fn take_event(&self, py: Python<'_>) -> PyResult<Option<EventParts>> {
        let taken = self.shared.peek(|sorter| {
            let event = sorter.take_event()?;
            Some((matches!(&event, Event::Mail(peer, _) if sorter.has_drained(peer.key())), event))
        });
        let Some((has_drained, event)) = taken.map_err(exception)? else { return Ok(None) };
        if let (true, Event::Mail(peer, _)) = (has_drained, &event) {
            let _ = self.shared.change(py, |sorter| sorter.resume_if_drained(peer.key()));
        }
        let handle = |peer: Arc<Peer>| Some(Connection::new(&self.shared, peer));
        Ok(Some(match event {
            Event::Request(request) => {
                ("ConnectRequest", None, Request::new(&self.shared, request).into_py_any(py)?, None)
            }
            Event::Connect(context, Ok(peer)) => ("Connect", handle(peer), context, None),
            Event::Connect(context, Err(error)) => ("Connect", None, context, Some(exception(error))),
            Event::Mail(peer, Mail::Message(message)) => {
                ("Recv", handle(peer), Memory::of_message(message).into_py_any(py)?, None)
            }
            Event::Mail(peer, Mail::KeepaliveTimedOut) => ("KeepaliveTimedOut", handle(peer), py.None(), None),
            Event::Mail(peer, Mail::End) => {
                let reason = reason_name(peer.end.get().and_then(|end| end.reason));
                ("Disconnected", handle(peer), reason.into_py_any(py)?, None)
            }
            Event::Send(peer, context, result) => {
                let error = result.err().map(|error| explain(py, &self.shared, &peer, error));
                ("Send", handle(peer), context, error)
            }
            Event::Writable(peer) => ("Writable", handle(peer), py.None(), None),
            Event::Wake(context) => ("Wake", None, context, None),
            Event::DeviceFailed(error) => ("DeviceFailed", None, py.None(), Some(exception(error))),
        }))
    }

    fn wake(&self, py: Python<'_>, context: Py<PyAny>) -> PyResult<()> {
        self.shared.change(py, |sorter| sorter.add_event(Event::Wake(context))).map_err(exception)
    }

    fn wait(&self, py: Python<'_>, key: Key, timeout: Option<f64>) -> PyResult<bool> {
        self.shared.wait(py, key, arguments::deadline(timeout)?)
    }

    fn pump(&self, py: Python<'_>, spin: f64) -> PyResult<Vec<Key>> {
        let spin = duration("spin", spin)?;
        py.detach(|| self.shared.pump(spin)).map_err(exception)
    }

    /// A descriptor that is readable while `pump` has something to do.
    fn descriptor(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.shared.with_endpoint(py, |endpoint| Ok(endpoint.as_raw_fd())).map_err(exception)
    }

    fn register(&self, buffer: &Bound<'_, PyAny>, readable: bool, writable: Option<bool>) -> PyResult<Region> {
        Region::register(&self.shared, buffer, readable, writable)
    }

    fn allocate(&self, length: &Bound<'_, PyAny>, readable: bool, writable: bool) -> PyResult<Region> {
        Region::allocate(length.py(), &self.shared, arguments::size("length", length)?, readable, writable)
    }

    fn counters(&self, py: Python<'_>) -> PyResult<NamedCounts> {
        self.shared.with_endpoint(py, fabricci::Endpoint::counters).map(arguments::counters).map_err(exception)
    }

    fn check_open(&self) -> PyResult<()> {
        self.shared.check_open().map_err(exception)
    }

    fn close(&self, py: Python<'_>, raises: bool) -> Linger {
        py.detach(|| self.shared.close(raises))
    }
}
