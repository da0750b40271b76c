//! Small values on their way between Python and the library, with errors that name the argument.

use std::time::Duration;

use fabricci::{Attribute, Counters, Identity, Origin};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBool;

use crate::errors::{blame, invalid};

const ATTRIBUTES: [(&str, Attribute); 3] = [
    ("reliable_ordered", Attribute::ReliableOrdered),
    ("reliable_unordered", Attribute::ReliableUnordered),
    ("unreliable", Attribute::Unreliable),
];

/// Reads a whole number that is not negative. The error completes a sentence about the value.
pub fn whole_number(value: &Bound<'_, PyAny>) -> Result<u64, &'static str> {
    match value.extract() {
        _ if value.is_instance_of::<PyBool>() => Err("is a truth value, not an integer"),
        Ok(number) => Ok(number),
        Err(_) if value.call_method0("__index__").is_err() => Err("is not an integer"),
        Err(_) if value.lt(0).unwrap_or(false) => Err("is negative"),
        Err(_) => Err("is too large"),
    }
}

/// Reads a length, an offset or a count.
pub fn size(name: &str, value: &Bound<'_, PyAny>) -> PyResult<usize> {
    whole_number(value)
        .and_then(|number| number.try_into().map_err(|_| "is too large"))
        .map_err(|flaw| invalid(format!("{name} {flaw}: {value:?}")))
}

/// Reads the length of a page. With pages of no bytes, a transfer would succeed and move nothing.
pub fn page_len(value: &Bound<'_, PyAny>) -> PyResult<usize> {
    Some(size("page_len", value)?)
        .filter(|&len| len > 0)
        .ok_or_else(|| invalid("page_len is 0: give a page's length in bytes"))
}

/// Reads a call's `timeout`. PyO3's own error would not have the name in its text.
pub fn seconds(timeout: &Bound<'_, PyAny>) -> PyResult<Option<f64>> {
    timeout.extract().map_err(|error| blame(timeout.py(), "timeout", error))
}

/// Reads a time in seconds. One too long to hold, such as infinity, is the longest that there is.
pub fn duration(name: &str, seconds: f64) -> PyResult<Duration> {
    if seconds.is_nan() || seconds < 0.0 {
        return Err(invalid(format!("{name} must be zero or more seconds, not {seconds}")));
    }
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

pub fn optional_duration(name: &str, seconds: Option<f64>) -> PyResult<Option<Duration>> {
    seconds.map(|seconds| duration(name, seconds)).transpose()
}

pub fn attribute(name: &str) -> PyResult<Attribute> {
    let found = ATTRIBUTES.iter().find(|(known, _)| *known == name).map(|&(_, attribute)| attribute);
    found.ok_or_else(|| {
        invalid(format!("unknown attribute {name:?}: use one of {:?}", ATTRIBUTES.map(|(name, _)| name)))
    })
}

pub fn attribute_name(attribute: Attribute) -> &'static str {
    ATTRIBUTES.iter().find(|(_, known)| *known == attribute).map_or("unknown", |(name, _)| name)
}

/// A host and a port, a pid with a uid and a gid, or `None`.
pub fn origin(py: Python<'_>, origin: Origin) -> PyResult<Py<PyAny>> {
    match origin {
        Origin::Address(socket) => (socket.ip().to_string(), socket.port()).into_py_any(py),
        Origin::Process { pid, uid, gid, .. } => (pid, uid, gid).into_py_any(py),
        _ => Ok(py.None()),
    }
}

/// The names, and the certificate.
pub type IdentityFields = (Vec<String>, Vec<u8>);

pub fn identity(identity: &Identity) -> IdentityFields {
    (identity.names().into(), identity.certificate().into())
}

pub type NamedCounts = Vec<(&'static str, u64)>;

pub fn counters(counters: Counters) -> NamedCounts {
    counters.iter().collect()
}
