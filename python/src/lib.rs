//! `fabricci._native`, on which the Python package is built.
//!
//! It is built on the library's calls for bindings. The blocking classes and the asyncio ones share every call, and differ
//! only in how they wait: see `waiting::calls`. Imports point down this list: `classes`, `state`, `waiting`, `memory`,
//! and the single files beside this one. "The library" is the crate `fabricci`, and "the program" is the user's Python.

mod arguments;
mod classes;
mod errors;
mod fork;
mod logs;
mod memory;
mod python_code;
mod state;
mod threads;
mod waiting;

use pyo3::prelude::*;

// The locks of regions and requests are taken only with the GIL, so that no thread holds one during a fork.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        classes::{
            connection::Connection,
            endpoint::Endpoint,
            region::{Region, Window},
            request::Request,
            rma::{Rma, Shape},
            settings::{devices, set_fallback_libfabric},
            transfer::Transfer,
        },
        logs::log_to,
        memory::HeldBytes,
        threads::{Job, start_daemon},
        waiting::{Call, Driver},
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::python_code::inputs(module.py())?;
        module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
        module.add("Exporter", crate::classes::exporter::exporter_type(module.py())?)
    }
}
