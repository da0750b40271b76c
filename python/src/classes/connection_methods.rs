//! The methods of the `Connection` class that Python calls.

use std::time::Duration;

use fabricci::{Error, MAX_MESSAGE, Operation, Place};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::connection::Connection;
use super::rma::Rma;
use super::transfer::{PreparedWork, Transfer};
use crate::arguments::{self, NamedCounts, attribute_name, optional_duration, seconds};
use crate::errors::reason_name;
use crate::memory::parts::{self, Part};
use crate::memory::{HeldBytes, KeepAlive, ReceiveBuffer};
use crate::state::Key;
use crate::waiting::{Attempted, Deadline};

// Each text completes "timed out waiting for".
const ROOM: &str = "room on the connection: nothing was sent";
const DEPARTURE: &str = "the peer to take the message: it is still on its way, from a copy";
const RMA_END: &str = "the RMA to end: it has been stopped, unless all its bytes had already left";
const ARRIVAL: &str = "earlier sends to arrive: they are still on their way";

/// A message that the library copies. A buffer is copied first if the send has to wait, since it may change meanwhile.
enum ShortMessage {
    Bytes(Py<PyBytes>),
    Borrowed(HeldBytes),
    Copied(Vec<u8>),
}

/// The operation of a call that waits for it. However the call ends, the program then has its buffer back.
struct AwaitedOperation {
    operation: Operation,
    keep_alive: Option<KeepAlive>,
    is_buffer_free: bool,
}

impl Drop for AwaitedOperation {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            if !self.is_buffer_free {
                py.detach(|| self.operation.recall());
            }
            if let Some(keep_alive) = &self.keep_alive {
                keep_alive.release(py);
            }
        });
    }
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

    fn send_parts(this: &Bound<'_, Self>, mut parts: Vec<Part>, deadline: Deadline) -> PyResult<Py<PyAny>> {
        if let [Part::Copied(bytes)] = &mut parts[..]
            && bytes.len() <= MAX_MESSAGE
        {
            return Self::send_short(this, ShortMessage::Copied(std::mem::take(bytes)), deadline);
        }
        let needs_buffer = parts.iter().any(Part::can_change);
        Self::submit(this, PreparedWork::parts(this.py(), parts)?, needs_buffer, deadline)
    }

    /// Starts an operation in its turn. With `needs_buffer`, it then waits until the library has let go of the buffer.
    fn submit(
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
                None => match work.start(this, None, Some(place))? {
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
                PreparedWork::Flush => (awaited.operation.readiness(), ARRIVAL),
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
}

#[pymethods]
impl Connection {
    fn send(
        this: &Bound<'_, Self>,
        data: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = seconds)] timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let (py, deadline) = (this.py(), Deadline::after(timeout)?);
        if let Ok(bytes) = data.cast_exact::<PyBytes>()
            && bytes.as_bytes().len() <= MAX_MESSAGE
        {
            return Self::send_short(this, ShortMessage::Bytes(bytes.clone().unbind()), deadline);
        }
        if let Some(buffers) = parts::items(data) {
            return Self::send_parts(this, parts::gather(&buffers, this.get().max_send_size())?, deadline);
        }
        let memory = HeldBytes::borrow_unless_copied(data, MAX_MESSAGE)?;
        let needs_buffer = !memory.is_constant();
        match PreparedWork::send(py, memory)? {
            PreparedWork::Short(memory) => Self::send_short(this, ShortMessage::Borrowed(memory), deadline),
            work => Self::submit(this, work, needs_buffer, deadline),
        }
    }

    fn rma(
        this: &Bound<'_, Self>,
        rma: Py<Rma>,
        #[pyo3(from_py_with = seconds)] timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        Self::submit(this, PreparedWork::rma(this.py(), rma), true, Deadline::after(timeout)?)
    }

    fn start_send(&self, data: &Bound<'_, PyAny>, context: Option<Py<PyAny>>) -> PyResult<Option<Transfer>> {
        let work = match parts::items(data) {
            Some(buffers) => PreparedWork::parts(data.py(), parts::gather(&buffers, self.max_send_size())?)?,
            None => PreparedWork::send(data.py(), HeldBytes::borrow_unless_copied(data, MAX_MESSAGE)?)?,
        };
        Transfer::start(self, &work, context)
    }

    fn start_rma(&self, py: Python<'_>, rma: Py<Rma>, context: Option<Py<PyAny>>) -> PyResult<Option<Transfer>> {
        Transfer::start(self, &PreparedWork::rma(py, rma), context)
    }

    fn recv(this: &Bound<'_, Self>, #[pyo3(from_py_with = seconds)] timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let connection = this.clone().unbind();
        this.get().state.call(this.py(), Deadline::after(timeout)?, move |py, _| connection.get().try_recv(py))
    }

    fn recv_into(
        this: &Bound<'_, Self>,
        buffer: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = seconds)] timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let (connection, mut buffer) = (this.clone().unbind(), ReceiveBuffer::borrow(buffer)?);
        let attempt = move |py: Python<'_>, _: &mut Place| connection.get().try_recv_into(py, &mut buffer);
        this.get().state.call(this.py(), Deadline::after(timeout)?, attempt)
    }

    fn flush(this: &Bound<'_, Self>, #[pyo3(from_py_with = seconds)] timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        Self::submit(this, PreparedWork::Flush, true, Deadline::after(timeout)?)
    }

    fn wait_writable(
        this: &Bound<'_, Self>,
        #[pyo3(from_py_with = seconds)] timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let connection = this.clone().unbind();
        this.get().state.call(this.py(), Deadline::after(timeout)?, move |py, place| {
            let this = connection.get();
            this.state.check_open()?;
            match this.inner().check_room(place) {
                Err(Error::Full) => Ok(wait_for_room(place)),
                checked => this.check(checked).and_then(|()| Attempted::done(py, true)),
            }
        })
    }

    /// Gives the name of the reason.
    fn wait_closed(
        this: &Bound<'_, Self>,
        #[pyo3(from_py_with = seconds)] timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let connection = this.clone().unbind();
        this.get().state.call(this.py(), Deadline::after(timeout)?, move |py, _| {
            let this = connection.get();
            let end = this.inner().end_readiness();
            if this.state.is_open() && !end.is_ready() {
                return Ok(Attempted::Wait(end, "the connection to end"));
            }
            Attempted::done(py, reason_name(this.peer.end_reason().flatten()))
        })
    }

    #[getter]
    fn closed(&self) -> bool {
        !self.state.is_open() || self.inner().end_readiness().wait(Some(Duration::ZERO))
    }

    #[getter]
    fn rma_method(&self) -> Option<String> {
        self.inner().rma_method().map(|method| method.to_string())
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
    fn peer_identity(&self) -> Option<arguments::IdentityFields> {
        self.inner().peer_identity().map(arguments::identity)
    }

    #[getter]
    fn is_encrypted(&self) -> bool {
        self.inner().is_encrypted()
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
