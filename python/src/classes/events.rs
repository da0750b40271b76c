//! From the library's events to Python's.

use std::sync::Arc;

use fabricci::OwnedEvent;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use super::connection::Connection;
use super::request::Request;
use crate::errors::{exception, reason_name};
use crate::memory::HeldBytes;
use crate::state::{EndpointState, EventContext};

/// An event's name, its connection, what it carries, and its error.
pub type EventParts = (&'static str, Option<Connection>, Py<PyAny>, Option<PyErr>);

/// Takes the next event that concerns the program.
pub fn take(py: Python<'_>, state: &Arc<EndpointState>) -> PyResult<Option<EventParts>> {
    state.check_open()?;
    state.peers.note_event_taker();
    loop {
        let Some(event) = state.endpoint()?.get_event() else { return Ok(None) };
        if let Some(parts) = convert(py, state, event) {
            return parts.map(Some);
        }
    }
}

fn convert(py: Python<'_>, state: &Arc<EndpointState>, event: OwnedEvent) -> Option<PyResult<EventParts>> {
    let object_of = |peer| Some(Connection::new(state, peer));
    let find = |connection| state.peers.find(&connection).and_then(object_of);
    let context_of = |key| state.contexts.remove(None, key).map(|context| context.object);
    let (name, connection, content, error) = match event {
        OwnedEvent::Recv { connection, data, .. } => {
            ("Recv", Some(find(connection)?), HeldBytes::of_message(data).into_py_any(py), None)
        }
        OwnedEvent::Send { connection, context, result, .. } => {
            let EventContext { object, operation } = state.contexts.remove(Some(connection.context()), context)?;
            let (peer, keep_alive) = operation?;
            if let Some(keep_alive) = keep_alive {
                keep_alive.release(py);
            }
            let connection = object_of(Arc::clone(&peer));
            state.peers.drop_reference(&peer);
            ("Send", connection, Ok(object), result.err().map(|error| state.explain(&peer, error)))
        }
        OwnedEvent::ConnectRequest(request) => {
            ("ConnectRequest", None, Request::new(state, request).into_py_any(py), None)
        }
        OwnedEvent::Connect { context, result, .. } => match result {
            Ok(connection) => ("Connect", object_of(state.peers.add(&connection)), Ok(context_of(context)?), None),
            Err(error) => ("Connect", None, Ok(context_of(context)?), Some(exception(error))),
        },
        OwnedEvent::Disconnected { connection, reason, .. } => {
            let peer = state.peers.find(&connection)?;
            peer.note_end(&connection);
            state.peers.remove(peer.key());
            ("Disconnected", object_of(peer), reason_name(Some(reason)).into_py_any(py), None)
        }
        OwnedEvent::Writable { connection, .. } => ("Writable", Some(find(connection)?), Ok(py.None()), None),
        OwnedEvent::KeepaliveTimedOut { connection, .. } => {
            ("KeepaliveTimedOut", Some(find(connection)?), Ok(py.None()), None)
        }
        OwnedEvent::Wake { context, .. } => ("Wake", None, Ok(context_of(context)?), None),
        OwnedEvent::DeviceFailed { error, .. } => ("DeviceFailed", None, Ok(py.None()), Some(exception(error))),
        _ => return None,
    };
    Some(content.map(|content| (name, connection, content, error)))
}
