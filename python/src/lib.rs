//! `fabricci._native`, on which the Python package is built.
//!
//! It is built on the library's calls for bindings. The blocking classes and the asyncio ones share every call, and differ
//! only in how they wait: see `calls`.

mod arguments;
mod buffer;
mod callbacks;
mod calls;
mod connection;
mod dlpack;
mod driver;
mod endpoint;
mod errors;
mod events;
mod fork;
mod loan;
mod logs;
mod memory;
mod numbers;
mod peers;
mod region;
mod request;
mod rma;
mod settings;
mod shared;
mod threads;
mod transfer;
mod watcher;

use pyo3::prelude::*;

// The GIL keeps a fork out of the locks of regions and requests.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        calls::Call,
        connection::Connection,
        driver::Driver,
        endpoint::Endpoint,
        logs::log_to,
        memory::Memory,
        region::{Region, Window},
        request::Request,
        rma::{Rma, Shape},
        settings::{devices, has_libfabric},
        threads::{Job, start_daemon},
        transfer::Transfer,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::callbacks::inputs(module.py())?;
        module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
        module.add("Exporter", crate::buffer::exporter_type(module.py())?)
    }
}
