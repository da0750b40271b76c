//! The endpoint: connects, requests, events and regions.

use std::sync::Arc;

use fabricci::{Attribute, Error};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::connection::Connection;
use super::region::Region;
use super::request::{self, Request};
use super::{events, settings};
use crate::arguments::{self, NamedCounts, optional_duration};
use crate::errors::exception;
use crate::memory::{Memory, collect_spent};
use crate::state::{Context, Key, Shared, peers};
use crate::threads::Job;
use crate::waiting::{Deadline, Driver, Step};

const REQUEST: &str = "a peer to connect";

#[pyclass(frozen, weakref, module = "fabricci._native")]
pub struct Endpoint {
    shared: Arc<Shared>,
    #[pyo3(get)]
    uri: String,
    #[pyo3(get)]
    uris: Vec<String>,
}

/// A connect that is waited for. Unless it has succeeded, dropping it leaves no connection.
struct Dial(Arc<Shared>, Option<Key>);

impl Drop for Dial {
    fn drop(&mut self) {
        if let Some(key) = self.1.filter(|_| self.0.is_open()) {
            self.0.peers.remove(key);
        }
    }
}

impl Endpoint {
    /// Makes a call after which an event with this context follows. The call is given its key.
    fn with_context(&self, object: Py<PyAny>, call: impl FnOnce(Key) -> PyResult<()>) -> PyResult<()> {
        self.shared.check_open()?;
        let key = self.shared.new_key();
        self.shared.contexts.insert(key, Context { object, operation: None });
        call(key).inspect_err(|_| drop(self.shared.contexts.remove(None, key)))
    }
}

fn connect_arguments(
    payload: &Bound<'_, PyAny>,
    attribute: &str,
    timeout: Option<f64>,
) -> PyResult<(Memory, Attribute, Option<std::time::Duration>)> {
    Ok((Memory::borrow(payload)?, arguments::attribute(attribute)?, optional_duration("timeout", timeout)?))
}

#[pymethods]
impl Endpoint {
    #[new]
    fn new(uri: Option<&str>, facing: Option<&str>, settings: &Bound<'_, PyDict>) -> PyResult<Self> {
        let endpoint = settings::open(settings.py(), uri, facing, settings)?;
        let (uri, uris) = (endpoint.uri().into(), endpoint.uris().into());
        Ok(Self { shared: Arc::new(Shared::new(endpoint)), uri, uris })
    }

    /// From now on a call that has to wait gives a `Call`, and no longer blocks.
    fn serve_tasks(&self) -> PyResult<Driver> {
        let driver = Driver::new(&*self.shared.endpoint()?)?;
        let _ = self.shared.wakeups.set(driver.wakeups());
        Ok(driver)
    }

    fn connect(
        &self,
        uri: &str,
        payload: &Bound<'_, PyAny>,
        attribute: &str,
        timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let (py, (payload, attribute, timeout)) = (payload.py(), connect_arguments(payload, attribute, timeout)?);
        self.shared.check_open()?;
        let key = self.shared.new_key();
        let (entry, mut dial) = (self.shared.peers.reserve(key), Dial(Arc::clone(&self.shared), Some(key)));
        let start =
            |endpoint: &fabricci::Endpoint| endpoint.start_connect(uri, payload.bytes(), attribute, key, timeout);
        let connecting = self.shared.with_endpoint(py, start)?;
        self.shared.call(py, Deadline::NEVER, move |py, _| {
            let dial = &mut dial;
            dial.0.check_open()?;
            let Some(outcome) = connecting.outcome() else {
                return Ok(Step::Wait(connecting.readiness(), "an answer"));
            };
            let peer = peers::fill(&entry, &outcome.map_err(exception)?);
            dial.1 = None;
            Step::done(py, Connection::new(&dial.0, peer))
        })
    }

    fn start_connect(
        &self,
        uri: &str,
        payload: &Bound<'_, PyAny>,
        attribute: &str,
        timeout: Option<f64>,
        context: Py<PyAny>,
    ) -> PyResult<()> {
        let (py, (payload, attribute, timeout)) = (payload.py(), connect_arguments(payload, attribute, timeout)?);
        self.with_context(context, |key| {
            self.shared.with_endpoint(py, |endpoint| endpoint.connect(uri, payload.bytes(), attribute, key, timeout))
        })
    }

    /// Accepts the oldest request whose peer still waits.
    fn accept(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let shared = Arc::clone(&self.shared);
        self.shared.call(py, Deadline::after(timeout)?, move |py, _| {
            let endpoint = shared.endpoint()?;
            while let Some(request) = endpoint.try_request().map_err(exception)? {
                match request::accept(&shared, request) {
                    Err(Error::Disconnected) => {}
                    accepted => return Step::done(py, accepted.map_err(exception)?),
                }
            }
            Ok(Step::Wait(endpoint.request_readiness(), REQUEST))
        })
    }

    fn next_request(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let shared = Arc::clone(&self.shared);
        self.shared.call(py, Deadline::after(timeout)?, move |py, _| {
            let request = shared.endpoint()?.try_request().map_err(exception)?;
            match request {
                Some(request) => Step::done(py, Request::new(&shared, request)),
                None => Ok(Step::Wait(shared.endpoint()?.request_readiness(), REQUEST)),
            }
        })
    }

    fn next_event(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let shared = Arc::clone(&self.shared);
        self.shared.call(py, Deadline::after(timeout)?, move |py, _| match events::take(py, &shared)? {
            Some(parts) => Step::done(py, parts),
            None => Ok(Step::Wait(shared.endpoint()?.event_readiness(), "an event")),
        })
    }

    fn wake(&self, context: Py<PyAny>) -> PyResult<()> {
        collect_spent(|| self.with_context(context, |key| self.shared.endpoint()?.wake(key).map_err(exception))).0
    }

    fn register(&self, buffer: &Bound<'_, PyAny>, readable: bool, writable: Option<bool>) -> PyResult<Region> {
        Region::register(&self.shared, buffer, readable, writable)
    }

    fn allocate(&self, length: &Bound<'_, PyAny>, readable: bool, writable: bool) -> PyResult<Region> {
        Region::allocate(length.py(), &self.shared, arguments::size("length", length)?, readable, writable)
    }

    fn counters(&self) -> PyResult<NamedCounts> {
        // A finalizer that closed the endpoint would wait for our own reference to it.
        collect_spent(|| self.shared.endpoint()?.counters().map(arguments::counters).map_err(exception)).0
    }

    fn check_open(&self) -> PyResult<()> {
        self.shared.check_open()
    }

    fn close(&self, py: Python<'_>, raises: bool) -> Job {
        self.shared.close(py, raises)
    }
}
