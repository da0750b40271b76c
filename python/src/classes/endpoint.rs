//! The endpoint: connects, requests, events and regions.

use std::sync::Arc;

use fabricci::{Attribute, Error};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::connection::Connection;
use super::region::Region;
use super::request::{self, Request};
use super::{events, settings};
use crate::arguments::{self, NamedCounts, optional_duration, seconds};
use crate::errors::exception;
use crate::memory::{HeldBytes, defer_finalizers};
use crate::state::{EndpointState, EventContext, Key, peers};
use crate::threads::Job;
use crate::waiting::{Attempted, Deadline, Driver};

const REQUEST: &str = "a peer to connect";

#[pyclass(frozen, weakref, module = "fabricci._native")]
pub struct Endpoint {
    state: Arc<EndpointState>,
    #[pyo3(get)]
    uri: String,
    #[pyo3(get)]
    uris: Vec<String>,
}

/// A connect that is waited for. Unless it has succeeded, dropping it leaves no connection.
struct PendingConnect {
    state: Arc<EndpointState>,
    /// `None` once it has succeeded.
    key: Option<Key>,
}

impl Drop for PendingConnect {
    fn drop(&mut self) {
        if let Some(key) = self.key.filter(|_| self.state.is_open()) {
            self.state.peers.remove(key);
        }
    }
}

impl Endpoint {
    /// Stores `object` as the context of the event that `call` causes. `call` is given the context's key.
    fn with_context(&self, object: Py<PyAny>, call: impl FnOnce(Key) -> PyResult<()>) -> PyResult<()> {
        self.state.check_open()?;
        let key = self.state.new_key();
        self.state.contexts.insert(key, EventContext { object, operation: None });
        call(key).inspect_err(|_| drop(self.state.contexts.remove(None, key)))
    }
}

fn connect_arguments(
    payload: &Bound<'_, PyAny>,
    attribute: &str,
    timeout: Option<f64>,
) -> PyResult<(HeldBytes, Attribute, Option<std::time::Duration>)> {
    Ok((HeldBytes::borrow(payload)?, arguments::attribute(attribute)?, optional_duration("timeout", timeout)?))
}

#[pymethods]
impl Endpoint {
    #[new]
    fn new(uri: Option<&str>, facing: Option<&str>, settings: &Bound<'_, PyDict>) -> PyResult<Self> {
        let endpoint = settings::open(settings.py(), uri, facing, settings)?;
        let (uri, uris) = (endpoint.uri().into(), endpoint.uris().into());
        Ok(Self { state: Arc::new(EndpointState::new(endpoint)), uri, uris })
    }

    /// From now on a call that has to wait gives a `Call`, and no longer blocks.
    fn serve_tasks(&self) -> PyResult<Driver> {
        let driver = Driver::new(&*self.state.endpoint()?)?;
        let _ = self.state.wakeups.set(driver.wakeups());
        Ok(driver)
    }

    fn connect(
        &self,
        uri: &str,
        payload: &Bound<'_, PyAny>,
        attribute: &str,
        #[pyo3(from_py_with = seconds)] timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let py = payload.py();
        let (payload, attribute, timeout) = connect_arguments(payload, attribute, timeout)?;
        self.state.check_open()?;
        let key = self.state.new_key();
        let entry = self.state.peers.reserve(key);
        let mut pending = PendingConnect { state: Arc::clone(&self.state), key: Some(key) };
        let start =
            |endpoint: &fabricci::Endpoint| endpoint.start_connect(uri, payload.bytes(), attribute, key, timeout);
        let connecting = self.state.with_endpoint(py, start)?;
        self.state.call(py, Deadline::NEVER, move |py, _| {
            // The closure must own all of `pending`, and not copies of its fields.
            let pending = &mut pending;
            pending.state.check_open()?;
            let Some(outcome) = connecting.outcome() else {
                return Ok(Attempted::Wait(connecting.readiness(), "an answer"));
            };
            let peer = peers::fill(&entry, &outcome.map_err(exception)?);
            pending.key = None;
            Attempted::done(py, Connection::new(&pending.state, peer))
        })
    }

    fn start_connect(
        &self,
        uri: &str,
        payload: &Bound<'_, PyAny>,
        attribute: &str,
        #[pyo3(from_py_with = seconds)] timeout: Option<f64>,
        context: Py<PyAny>,
    ) -> PyResult<()> {
        let py = payload.py();
        let (payload, attribute, timeout) = connect_arguments(payload, attribute, timeout)?;
        self.with_context(context, |key| {
            self.state.with_endpoint(py, |endpoint| endpoint.connect(uri, payload.bytes(), attribute, key, timeout))
        })
    }

    /// Accepts the oldest request whose peer still waits.
    fn accept(&self, py: Python<'_>, #[pyo3(from_py_with = seconds)] timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let state = Arc::clone(&self.state);
        self.state.call(py, Deadline::after(timeout)?, move |py, _| {
            let endpoint = state.endpoint()?;
            while let Some(request) = endpoint.try_request().map_err(exception)? {
                match request::accept(&state, request) {
                    Err(Error::Disconnected) => {}
                    accepted => return Attempted::done(py, accepted.map_err(exception)?),
                }
            }
            Ok(Attempted::Wait(endpoint.request_readiness(), REQUEST))
        })
    }

    fn next_request(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = seconds)] timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let state = Arc::clone(&self.state);
        self.state.call(py, Deadline::after(timeout)?, move |py, _| {
            let request = state.endpoint()?.try_request().map_err(exception)?;
            match request {
                Some(request) => Attempted::done(py, Request::new(&state, request)),
                None => Ok(Attempted::Wait(state.endpoint()?.request_readiness(), REQUEST)),
            }
        })
    }

    fn next_event(&self, py: Python<'_>, #[pyo3(from_py_with = seconds)] timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let state = Arc::clone(&self.state);
        self.state.call(py, Deadline::after(timeout)?, move |py, _| match events::take(py, &state)? {
            Some(parts) => Attempted::done(py, parts),
            None => Ok(Attempted::Wait(state.endpoint()?.event_readiness(), "an event")),
        })
    }

    fn wake(&self, context: Py<PyAny>) -> PyResult<()> {
        defer_finalizers(|| self.with_context(context, |key| self.state.endpoint()?.wake(key).map_err(exception))).0
    }

    fn register(&self, buffer: &Bound<'_, PyAny>, readable: bool, writable: Option<bool>) -> PyResult<Region> {
        Region::register(&self.state, buffer, readable, writable)
    }

    fn allocate(&self, length: &Bound<'_, PyAny>, readable: bool, writable: bool) -> PyResult<Region> {
        Region::allocate(length.py(), &self.state, arguments::size("length", length)?, readable, writable)
    }

    fn counters(&self) -> PyResult<NamedCounts> {
        // A finalizer that closed the endpoint would wait for our own reference to it.
        defer_finalizers(|| self.state.endpoint()?.counters().map(arguments::counters).map_err(exception)).0
    }

    fn stop_listening(&self, py: Python<'_>) -> PyResult<()> {
        self.state.with_endpoint(py, |endpoint| {
            endpoint.stop_listening();
            Ok(())
        })
    }

    #[getter]
    fn closed(&self) -> bool {
        !self.state.is_open()
    }

    fn check_open(&self) -> PyResult<()> {
        self.state.check_open()
    }

    fn close(&self, py: Python<'_>, raises: bool) -> Job {
        self.state.close(py, raises)
    }
}
