//! `fabricci._native`, on which the Python package is built.
//!
//! Nothing here waits for a peer except `Endpoint.wait`, `pump` and `Linger.wait`. Every other call is one attempt, so that
//! the blocking classes and the asyncio ones share it, and differ only in how they wait for the next.

mod arguments;
mod buffer;
mod callbacks;
mod connection;
mod dlpack;
mod endpoint;
mod errors;
mod fork;
mod logs;
mod memory;
mod numbers;
mod region;
mod rma;
mod settings;
mod sorter;
mod transfer;
mod waiting;

use pyo3::prelude::*;

// The GIL keeps a fork out of the locks of regions and requests.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        connection::{Connection, Request},
        endpoint::Endpoint,
        logs::log_to,
        memory::Memory,
        region::{Region, Window},
        rma::{Rma, Shape},
        settings::{devices, has_libfabric},
        transfer::Transfer,
        waiting::Linger,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::callbacks::inputs(module.py())?;
        module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
        module.add("EVENTS", crate::sorter::EVENTS)?;
        module.add("REQUESTS", crate::sorter::REQUESTS)?;
        module.add("Exporter", crate::buffer::exporter_type(module.py())?)
    }
}
