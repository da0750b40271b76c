//! From an endpoint's keywords to an open endpoint, and what this machine has to open one on.

use std::path::PathBuf;

use fabricci::{Builder, MAX_MESSAGE, MAX_SEND_SIZE, Progress};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::{duration, optional_duration, size};
use crate::errors::{blame, exception, invalid};
use crate::memory::HeldBytes;

pub fn open(
    py: Python<'_>,
    uri: Option<&str>,
    facing: Option<&str>,
    settings: &Bound<'_, PyDict>,
) -> PyResult<fabricci::Endpoint> {
    let budget = settings.get_item("max_receive_bytes")?.and_then(|bytes| bytes.extract().ok());
    let longest = budget.map_or(MAX_SEND_SIZE, |budget: usize| budget.clamp(MAX_MESSAGE, MAX_SEND_SIZE));
    let mut builder = fabricci::Endpoint::builder().max_send_size(longest);
    for (name, value) in settings.copy()? {
        let name = name.extract()?;
        // The errors about values have the name already.
        let named = |error: PyErr| if error.is_instance_of::<PyTypeError>(py) { blame(py, name, error) } else { error };
        builder = apply(builder, name, &value).map_err(named)?;
    }
    let opened = match (uri, facing) {
        (None, None) => py.detach(|| builder.open()),
        (Some(uri), None) => py.detach(|| builder.bind(uri)),
        (None, Some(peer)) => py.detach(|| builder.facing(peer)),
        (Some(_), Some(_)) => return Err(invalid("give a URI to listen at, or facing, but not both")),
    };
    opened.map_err(exception)
}

fn apply(builder: Builder, name: &str, value: &Bound<'_, PyAny>) -> PyResult<Builder> {
    Ok(match name {
        "send_timeout" => builder.send_timeout(optional_duration(name, value.extract()?)?),
        "keepalive" => builder.keepalive(optional_duration(name, value.extract()?)?),
        "linger" if value.is_none() => builder.linger(std::time::Duration::MAX),
        _ if value.is_none() => builder,
        "device" => builder.device(&device(value.py(), value.extract()?)?),
        "also_listen" => value.extract::<Vec<String>>()?.iter().fold(builder, |builder, uri| builder.also_listen(uri)),
        "advertise" => builder.advertise(value.extract()?),
        "same_host" => builder.same_host(value.extract()?),
        "dial_only" => builder.dial_only(value.extract()?),
        "any_user" => builder.any_user(value.extract()?),
        "flows" => builder.flows(size(name, value)?),
        "key" => builder.key(HeldBytes::borrow(value)?.bytes()),
        "key_file" => builder.key_file(value.extract::<PathBuf>()?),
        "second_key" => builder.second_key(HeldBytes::borrow(value)?.bytes()),
        "second_key_file" => builder.second_key_file(value.extract::<PathBuf>()?),
        "certificates" => {
            let wrong = |_| invalid("certificates is three paths: the chain, the private key and the authorities");
            let [chain, private_key, authorities] = value.extract::<[PathBuf; 3]>().map_err(wrong)?;
            builder.certificates(chain, private_key, authorities)
        }
        "encryption" => builder.encryption(value.extract::<&str>()?.parse().map_err(exception)?),
        "peer_timeout" => builder.peer_timeout(Some(duration(name, value.extract()?)?)),
        "connect_timeout" => builder.connect_timeout(duration(name, value.extract()?)?),
        "linger" => builder.linger(duration(name, value.extract()?)?),
        "spin" => builder.spin(duration(name, value.extract()?)?),
        "max_send_size" => builder.max_send_size(size(name, value)?),
        "max_operations" => builder.max_operations(size(name, value)?),
        "max_queued_bytes" => builder.max_queued_bytes(size(name, value)?),
        "max_receive_bytes" => builder.max_receive_bytes(size(name, value)?),
        "max_requests" => builder.max_requests(size(name, value)?),
        "progress" => builder.progress(match value.extract()? {
            "background" => Progress::Background,
            "manual" => Progress::Manual,
            other => return Err(invalid(format!("progress is \"background\" or \"manual\", not {other:?}"))),
        }),
        _ => return Err(invalid(format!("there is no setting {name:?}"))),
    })
}

fn device(py: Python<'_>, name: &str) -> PyResult<fabricci::Device> {
    let all = py.detach(fabricci::devices).map_err(exception)?;
    let names: Vec<_> = all.iter().map(fabricci::Device::name).collect();
    let found = all.iter().find(|device| device.name() == name).cloned();
    found.ok_or_else(|| invalid(format!("there is no device {name:?}: this machine has {names:?}")))
}

/// Each device's name, transport and URI, and whether it is up.
#[pyfunction]
pub fn devices(py: Python<'_>) -> PyResult<Vec<(String, &'static str, String, bool)>> {
    let all = py.detach(fabricci::devices).map_err(exception)?;
    Ok(all
        .iter()
        .map(|device| (device.name().into(), device.transport().name(), device.uri(), device.is_up()))
        .collect())
}

/// Names the libfabric for a host that has no usable one. It is loaded only when a fabric needs it.
#[pyfunction]
pub fn set_fallback_libfabric(path: &[u8]) -> PyResult<()> {
    libfabric_sys::set_fallback(std::ffi::CString::new(path)?);
    Ok(())
}
