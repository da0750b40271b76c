//! The description of one RMA, read from Python's arguments once however often it has to be offered.

use std::ops::Range;
use std::sync::Arc;

use fabricci::{RemoteHandle, Work};
use pyo3::intern;
use pyo3::prelude::*;

use super::region::Region;
use crate::arguments::{self, size};
use crate::errors::{exception, invalid};
use crate::memory::{HeldBytes, lists};

/// Which bytes move.
#[pyclass(frozen, module = "fabricci._native")]
pub struct Shape(Pieces);

enum Pieces {
    /// With no length, the local region from its offset on.
    One(Option<usize>),
    Pages(usize, Vec<u32>, Vec<u32>),
    Ranges(Vec<Range<usize>>, Vec<Range<u64>>),
}

#[pymethods]
impl Shape {
    #[staticmethod]
    fn one(length: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        Ok(Self(Pieces::One(length.map(|length| size("length", length)).transpose()?)))
    }

    #[staticmethod]
    fn pages(page_len: &Bound<'_, PyAny>, ours: &Bound<'_, PyAny>, theirs: &Bound<'_, PyAny>) -> PyResult<Self> {
        let page_len = arguments::page_len(page_len)?;
        Ok(Self(Pieces::Pages(page_len, lists::pages("ours", ours)?, lists::pages("theirs", theirs)?)))
    }

    #[staticmethod]
    fn ranges(ours: &Bound<'_, PyAny>, theirs: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(Pieces::Ranges(lists::ranges("ours", ours)?, lists::ranges("theirs", theirs)?)))
    }
}

#[pyclass(frozen, module = "fabricci._native")]
pub struct Rma {
    is_write: bool,
    /// The program's `fabricci.Region`, which closes with its last reference. `region` is its native half.
    region_object: Py<PyAny>,
    region: Py<Region>,
    handle: RemoteHandle,
    shape: Py<Shape>,
    local_offset: usize,
    remote_offset: u64,
    message: Option<HeldBytes>,
    fence: bool,
}

#[pymethods]
impl Rma {
    #[new]
    #[pyo3(signature = (is_write, region, handle, shape, *, local_offset=None, remote_offset=None, message=None, fence=false))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        is_write: bool,
        region: &Bound<'_, PyAny>,
        handle: &Bound<'_, PyAny>,
        shape: Py<Shape>,
        local_offset: Option<&Bound<'_, PyAny>>,
        remote_offset: Option<&Bound<'_, PyAny>>,
        message: Option<&Bound<'_, PyAny>>,
        fence: bool,
    ) -> PyResult<Self> {
        let region_object = region.clone().unbind();
        let region: Py<Region> = region.getattr(intern!(region.py(), "_native"))?.extract()?;
        if !is_write && !region.get().can_be_written() {
            return Err(invalid("cannot read into the local region: its buffer is read-only"));
        }
        Ok(Self {
            is_write,
            region_object,
            region,
            handle: RemoteHandle::from_bytes(HeldBytes::borrow(handle)?.bytes()).map_err(exception)?,
            shape,
            local_offset: local_offset.map_or(Ok(0), |offset| size("local_offset", offset))?,
            remote_offset: remote_offset.map_or(Ok(0), |offset| size("remote_offset", offset))? as u64,
            message: message.map(HeldBytes::borrow).transpose()?,
            fence,
        })
    }
}

impl Rma {
    pub fn local_region(&self) -> PyResult<Arc<fabricci::Region>> {
        self.region.get().inner()
    }

    pub fn region_object(&self, py: Python<'_>) -> Py<PyAny> {
        self.region_object.clone_ref(py)
    }

    pub fn work<'a>(&'a self, local: &'a fabricci::Region) -> Work<'a> {
        let rma = match &self.shape.get().0 {
            Pieces::One(len) => {
                fabricci::Rma::new(local, self.handle, len.unwrap_or(local.len().saturating_sub(self.local_offset)))
            }
            Pieces::Pages(len, ours, theirs) => fabricci::Rma::pages(local, self.handle, *len, ours, theirs),
            Pieces::Ranges(ours, theirs) => fabricci::Rma::ranges(local, self.handle, ours, theirs),
        };
        let rma = rma.local_offset(self.local_offset).remote_offset(self.remote_offset);
        let rma = self.message.as_ref().map_or(rma, |message| rma.message(message.bytes()));
        let rma = if self.fence { rma.fence() } else { rma };
        if self.is_write { Work::Write(rma) } else { Work::Read(rma) }
    }
}
