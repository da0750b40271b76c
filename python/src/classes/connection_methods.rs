//! The methods of the `Connection` class that Python calls.

use std::sync::Arc;
use std::time::Duration;

use fabricci::{Error, MAX_MESSAGE, Place};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::connection::Connection;
use super::rma::Rma;
use super::transfer::{AwaitedOperation, PreparedWork, Transfer};
use crate::arguments::{self, NamedCounts, attribute_name, optional_duration};
use crate::memory::{HeldBytes, defer_finalizers};
use crate::state::{EventContext, Key};
use crate::waiting::{Attempted, Deadline};

const ROOM: &str = "room on the connection: nothing was sent";
const DEPARTURE: &str = "the peer to take the message: it is still on its way, from a copy";
const RMA_END: &str = "the RMA to end: it has been stopped, unless all its bytes had already left";

/// A message that the library copies. A buffer is copied first if the send has to wait, since it may change meanwhile.
enum ShortMessage {
    Bytes(Py<PyBytes>),
    Borrowed(HeldBytes),
    Copied(Vec<u8>),
}

fn wait_for_room(place: &Place) -> Attempted {
    Attempted::Wait(place.readiness().expect("a call that finds its connection full takes a place"), ROOM)
}

impl Connection {
    fn send_short(this: &Bound<'_, Self>, mut data: ShortMessage, deadline: Deadline) -> PyResult<Py<PyAny>> {
        let connection = this.clone().unbind();
        this.get().state.call(this.py(), deadline, move |py, place| {
            let this = connection.get();
            this.state.check_open()?;
            let bytes = match &data {
                ShortMessage::Bytes(bytes) => bytes.as_bytes(py),
                ShortMessage::Borrowed(memory) => memory.bytes(),
                ShortMessage::Copied(bytes) => bytes,
            };
            match this.inner().try_feed(bytes, place) {
                Err(Error::Full) => {
                    if let ShortMessage::Borrowed(memory) = &data {
                        data = ShortMessage::Copied(memory.bytes().into());
                    }
                    Ok(wait_for_room(place))
                }
                sent => this.check(sent).and_then(|()| Attempted::done(py, true)),
            }
        })
    }

    /// Starts an operation in its turn. If it `needs_buffer` back, it then waits until the library has done with that.
    fn perform(
        this: &Bound<'_, Self>,
        work: PreparedWork,
        needs_buffer: bool,
        deadline: Deadline,
    ) -> PyResult<Py<PyAny>> {
        let (connection, mut started) = (this.clone().unbind(), None);
        this.get().state.call(this.py(), deadline, move |py, place| {
            let this = connection.get();
            let awaited = match &mut started {
                Some(awaited) => awaited,
                None => match work.start((&this.state, &this.peer), None, Some(place))? {
                    None => return Ok(wait_for_room(place)),
                    Some(_) if !needs_buffer => return Attempted::done(py, true),
                    Some(operation) => started.insert(AwaitedOperation {
                        operation,
                        keep_alive: work.keep_alive().cloned(),
                        is_buffer_free: false,
                    }),
                },
            };
            let (readiness, what) = match work {
                PreparedWork::Rma(..) => (awaited.operation.readiness(), RMA_END),
                _ => (awaited.operation.buffer_readiness(), DEPARTURE),
            };
            if !readiness.is_ready() {
                return Ok(Attempted::Wait(readiness, what));
            }
            awaited.is_buffer_free = true;
            this.check(awaited.operation.outcome().unwrap_or(Ok(())))?;
            Attempted::done(py, true)
        })
    }

    /// Gives `None` if the connection is full even after a round of progress. A `Writable` event then follows.
    fn start(&self, work: &PreparedWork, context: Option<Py<PyAny>>) -> PyResult<Option<Transfer>> {
        let event = context.as_ref().map(|_| self.state.new_key());
        let start = |place: Option<&mut Place>| work.start((&self.state, &self.peer), event, place);
        // Until the context is in place, no finalizer may let another thread take its event.
        let (started, _deferred) = defer_finalizers(|| {
            let mut place = Place::default();
            if let Some(operation) = start(Some(&mut place))? {
                return Ok(Some(operation));
            }
            place.readiness().map(|room| room.wait(Some(Duration::ZERO)));
            drop(place);
            start(None)
        });
        let Some(operation) = started? else { return Ok(None) };
        if let Some((key, object)) = event.zip(context) {
            self.peer.add_reference();
            let operation = Some((Arc::clone(&self.peer), work.keep_alive().cloned()));
            self.state.contexts.insert(key, EventContext { object, operation });
        }
        Ok(Some(Transfer::new(&self.state, &self.peer, work, operation)))
    }
}

#[pymethods]
impl Connection {
    fn send(this: &Bound<'_, Self>, data: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let (py, deadline) = (this.py(), Deadline::after(timeout)?);
        if let Ok(bytes) = data.cast_exact::<PyBytes>()
            && bytes.as_bytes().len() <= MAX_MESSAGE
        {
            return Self::send_short(this, ShortMessage::Bytes(bytes.clone().unbind()), deadline);
        }
        let memory = HeldBytes::borrow_unless_copied(data, MAX_MESSAGE)?;
        let needs_buffer = !memory.is_constant();
        match PreparedWork::send(py, memory)? {
            PreparedWork::Short(memory) => Self::send_short(this, ShortMessage::Borrowed(memory), deadline),
            work => Self::perform(this, work, needs_buffer, deadline),
        }
    }

    fn rma(this: &Bound<'_, Self>, rma: Py<Rma>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        Self::perform(this, PreparedWork::rma(this.py(), rma), true, Deadline::after(timeout)?)
    }

    fn start_send(&self, data: &Bound<'_, PyAny>, context: Option<Py<PyAny>>) -> PyResult<Option<Transfer>> {
        self.start(&PreparedWork::send(data.py(), HeldBytes::borrow_unless_copied(data, MAX_MESSAGE)?)?, context)
    }

    fn start_rma(&self, py: Python<'_>, rma: Py<Rma>, context: Option<Py<PyAny>>) -> PyResult<Option<Transfer>> {
        self.start(&PreparedWork::rma(py, rma), context)
    }

    fn recv(this: &Bound<'_, Self>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let connection = this.clone().unbind();
        this.get().state.call(this.py(), Deadline::after(timeout)?, move |py, _| connection.get().try_recv(py))
    }

    fn set_paused(&self, is_paused: bool) -> PyResult<()> {
        self.state.check_open()?;
        if is_paused {
            self.inner().pause()
        } else {
            self.inner().resume()
        }
        Ok(())
    }

    fn close(&self) {
        if self.state.is_open() {
            self.state.peers.disconnect(&self.peer);
            drop(self.state.contexts.take_for_connection(self.key()));
        }
    }

    fn counters(&self) -> PyResult<NamedCounts> {
        self.check(self.peer.counters()).map(arguments::counters)
    }

    #[getter]
    fn key(&self) -> Key {
        self.peer.key()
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
    fn send_timeout(&self) -> PyResult<Option<f64>> {
        Ok(self.check(self.inner().send_timeout())?.map(|time| time.as_secs_f64()))
    }

    #[setter]
    fn set_send_timeout(&self, seconds: Option<f64>) -> PyResult<()> {
        self.check(self.inner().set_send_timeout(optional_duration("send_timeout", seconds)?))
    }

    #[getter]
    fn keepalive(&self) -> PyResult<Option<f64>> {
        Ok(self.check(self.inner().keepalive())?.map(|time| time.as_secs_f64()))
    }

    #[setter]
    fn set_keepalive(&self, seconds: Option<f64>) -> PyResult<()> {
        self.check(self.inner().set_keepalive(optional_duration("keepalive", seconds)?))
    }

    #[getter]
    fn queue_limit(&self) -> PyResult<Option<usize>> {
        self.check(self.inner().queue_limit())
    }

    #[setter]
    fn set_queue_limit(&self, bytes: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let bytes = bytes.map(|bytes| arguments::size("queue_limit", bytes)).transpose()?;
        self.check(self.inner().set_queue_limit(bytes))
    }
}
