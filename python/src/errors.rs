//! Failures, and the exceptions of `fabricci.errors` that they become.

use fabricci::{Connection, DisconnectReason, Error};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

mod raised {
    pyo3::import_exception!(fabricci.errors, AuthenticationFailed);
    pyo3::import_exception!(fabricci.errors, BufferTooSmall);
    pyo3::import_exception!(fabricci.errors, Closed);
    pyo3::import_exception!(fabricci.errors, Disconnected);
    pyo3::import_exception!(fabricci.errors, InvalidArgument);
    pyo3::import_exception!(fabricci.errors, Rejected);
    pyo3::import_exception!(fabricci.errors, RmaFailed);
    pyo3::import_exception!(fabricci.errors, TimedOut);
    pyo3::import_exception!(fabricci.errors, Unavailable);
    pyo3::import_exception!(fabricci.errors, Undelivered);
    pyo3::import_exception!(fabricci.errors, Unreachable);
}

/// The error of a connection that has ended. There is no reason if this program closed it.
pub fn ended(connection: &Connection, reason: Option<DisconnectReason>) -> PyErr {
    let cause = reason.map_or_else(|| "this program closed it".into(), |reason| reason.to_string());
    let text = format!("the connection with {} has ended: {cause}", peer_name(connection));
    with_attribute(raised::Disconnected::new_err(text), "reason", reason_name(reason))
}

/// A peer that only dials has no URI.
pub fn peer_name(connection: &Connection) -> String {
    if connection.peer_uri().is_empty() { connection.origin().to_string() } else { connection.peer_uri().into() }
}

/// The exception classes set no attributes in an `__init__`, since that would run Python code: see `python_code`.
fn with_attribute(error: PyErr, name: &str, value: impl for<'py> IntoPyObject<'py>) -> PyErr {
    Python::attach(|py| error.value(py).setattr(name, value).err().unwrap_or(error))
}

pub fn exception(error: Error) -> PyErr {
    let text = error.to_string();
    match error {
        Error::TooLarge { .. }
        | Error::InvalidUri { .. }
        | Error::InvalidArgument { .. }
        | Error::Config { .. }
        | Error::Piece { .. } => invalid(text),
        Error::Unreachable { .. } | Error::Incompatible { .. } => raised::Unreachable::new_err(text),
        Error::Rejected { reason, .. } => with_attribute(raised::Rejected::new_err(text), "reason", reason),
        Error::Authentication { .. } => raised::AuthenticationFailed::new_err(text),
        Error::TimedOut => timed_out(text),
        Error::Disconnected => raised::Disconnected::new_err(format!("{text}: the peer closed it or died")),
        Error::Undelivered { operations, .. } => {
            with_attribute(raised::Undelivered::new_err(text), "count", operations)
        }
        Error::Rma(_) => raised::RmaFailed::new_err(text),
        Error::BufferTooSmall { needed, .. } => with_attribute(raised::BufferTooSmall::new_err(text), "needed", needed),
        Error::Closed | Error::Forked | Error::NotListening => closed(text),
        _ => unavailable(text),
    }
}

/// Says which argument, or which item of one, an error about a type or a value is about.
pub fn blame(py: Python<'_>, argument: &str, error: PyErr) -> PyErr {
    if !error.is_instance_of::<PyTypeError>(py) && !error.is_instance_of::<raised::InvalidArgument>(py) {
        return error;
    }
    let text = format!("{argument}: {}", error.value(py));
    with_attribute(error, "args", (text,))
}

pub fn invalid(text: impl Into<String>) -> PyErr {
    raised::InvalidArgument::new_err(text.into())
}

pub fn closed(text: impl Into<String>) -> PyErr {
    raised::Closed::new_err(text.into())
}

pub fn timed_out(text: String) -> PyErr {
    raised::TimedOut::new_err(text)
}

pub fn unavailable(text: String) -> PyErr {
    raised::Unavailable::new_err(text)
}

pub fn reason_name(reason: Option<DisconnectReason>) -> &'static str {
    match reason {
        None | Some(DisconnectReason::Closed) => "closed",
        Some(DisconnectReason::Lost) => "lost",
        Some(DisconnectReason::TimedOut) => "timed_out",
        Some(DisconnectReason::Protocol) => "protocol",
        Some(DisconnectReason::CutShort) => "cut_short",
        Some(_) => "unknown",
    }
}
