//! From the library's events to Python's.

use std::sync::Arc;

use fabricci::OwnedEvent;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use super::connection::Connection;
use super::request::Request;
use crate::errors::{exception, reason_name};
use crate::memory::Memory;
use crate::state::{Context, Shared};

/// An event's name, its connection, what it carries, and its error.
pub type EventParts = (&'static str, Option<Connection>, Py<PyAny>, Option<PyErr>);

/// Takes the next event that concerns the program.
pub fn take(py: Python<'_>, shared: &Arc<Shared>) -> PyResult<Option<EventParts>> {
    shared.check_open()?;
    shared.peers.note_event_taker();
    loop {
        let Some(event) = shared.endpoint()?.get_event() else { return Ok(None) };
        if let Some(parts) = convert(py, shared, event) {
            return parts.map(Some);
        }
    }
}

fn convert(py: Python<'_>, shared: &Arc<Shared>, event: OwnedEvent) -> Option<PyResult<EventParts>> {
    let object_of = |peer| Some(Connection::new(shared, peer));
    let find = |connection| shared.peers.find(&connection).and_then(object_of);
    let context_of = |key| shared.contexts.remove(None, key).map(|context| context.object);
    let (name, connection, content, error) = match event {
        OwnedEvent::Recv { connection, data, .. } => {
            ("Recv", Some(find(connection)?), Memory::of_message(data).into_py_any(py), None)
        }
        OwnedEvent::Send { connection, context, result, .. } => {
            let Context { object, operation } = shared.contexts.remove(Some(connection.context()), context)?;
            let (peer, loan) = operation?;
            if let Some(loan) = loan {
                loan.end(py);
            }
            let connection = object_of(Arc::clone(&peer));
            shared.peers.drop_reference(&peer);
            ("Send", connection, Ok(object), result.err().map(|error| shared.explain(&peer, error)))
        }
        OwnedEvent::ConnectRequest(request) => {
            ("ConnectRequest", None, Request::new(shared, request).into_py_any(py), None)
        }
        OwnedEvent::Connect { context, result, .. } => match result {
            Ok(connection) => ("Connect", object_of(shared.peers.add(&connection)), Ok(context_of(context)?), None),
            Err(error) => ("Connect", None, Ok(context_of(context)?), Some(exception(error))),
        },
        OwnedEvent::Disconnected { connection, reason, .. } => {
            let peer = shared.peers.find(&connection)?;
            peer.note_end(&connection);
            shared.peers.remove(peer.key());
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
