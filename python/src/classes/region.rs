//! Memory that RMA can reach, and windows on it.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::{Arc, Mutex, OnceLock};

use fabricci::{Access, GpuMemory};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use super::connection::Connection;
use crate::arguments;
use crate::errors::{blame, closed, invalid};
use crate::fork::Process;
use crate::memory::{HeldBytes, Purpose, defer_finalizers, lists, parts};
use crate::state::EndpointState;
use crate::threads::lock;

const READ_ONLY: &str = "the buffer is read-only, so peers cannot be allowed to write it";

#[pyclass(frozen, module = "fabricci._native")]
pub struct Region {
    /// `None` once closed. It is locked only with the GIL, and no Python code runs meanwhile.
    open: Mutex<Option<OpenRegion>>,
    #[pyo3(get)]
    handle: [u8; 32],
    #[pyo3(get)]
    length: usize,
    can_be_written: bool,
    is_allocated: bool,
    /// Keeps viewed memory alive after `close`, since NumPy holds the object that gave it a buffer, and not the buffer.
    viewed: OnceLock<Py<HeldBytes>>,
}

struct OpenRegion {
    /// Views of allocated memory share it, and so does a call that is starting an RMA.
    region: Arc<fabricci::Region>,
    /// An allocated region has one.
    buffers: Vec<Py<HeldBytes>>,
    /// Allocated memory that nobody has viewed is freed with this, so it needs no revoking.
    is_viewed: Cell<bool>,
}

impl Drop for Region {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
        // That does nothing while the interpreter exits.
        if let Some(open) = &*lock(&self.open) {
            open.region.revoke();
        }
    }
}

fn access(readable: bool, writable: bool) -> Access {
    match (readable, writable) {
        (false, false) => Access::Local,
        (true, false) => Access::Read,
        (false, true) => Access::Write,
        (true, true) => Access::ReadWrite,
    }
}

/// Whether peers may write: by default, if the buffer allows.
fn lets_peers_write(wanted: Option<bool>, can_be_written: bool) -> PyResult<bool> {
    if wanted == Some(true) && !can_be_written {
        return Err(invalid(READ_ONLY));
    }
    Ok(wanted.unwrap_or(can_be_written))
}

/// Holds a buffer in place, and gives its location if that is a GPU.
fn borrow_anywhere(buffer: &Bound<'_, PyAny>, purpose: Purpose) -> PyResult<(Py<HeldBytes>, Option<GpuMemory>)> {
    // An array on a GPU may claim to be a buffer too.
    let (held, on_gpu) = match HeldBytes::borrow_on_gpu(buffer, purpose)? {
        Some(found) => found,
        None => (HeldBytes::borrow_for(buffer, purpose)?, None),
    };
    Ok((Py::new(buffer.py(), held)?, on_gpu))
}

impl Region {
    /// Registers a buffer, or a list of them laid end to end.
    pub fn register(
        state: &EndpointState,
        buffer: &Bound<'_, PyAny>,
        readable: bool,
        writable: Option<bool>,
    ) -> PyResult<Self> {
        let (py, listed) = (buffer.py(), parts::items(buffer));
        let buffers = listed.as_deref().unwrap_or(std::slice::from_ref(buffer));
        let at_item =
            |at: usize, error| if listed.is_some() { blame(py, &format!("buffer[{at}]"), error) } else { error };
        let purpose = Purpose::Register { is_writable: writable == Some(true) };
        let borrow = |(at, buffer)| borrow_anywhere(buffer, purpose).map_err(|error| at_item(at, error));
        let (held, on_gpu): (Vec<_>, Vec<_>) = buffers.iter().enumerate().map(borrow).collect::<PyResult<_>>()?;
        let is_writable = |memory: &Py<HeldBytes>| memory.get().is_writable();
        let lets_write = writable.unwrap_or_else(|| held.iter().any(is_writable));
        if let Some(at) = held.iter().position(|memory| lets_write && !is_writable(memory)) {
            return Err(at_item(at, invalid(format!("{READ_ONLY}: give writable=False"))));
        }
        let access = access(readable, lets_write);
        // SAFETY: `Region` keeps the memory valid until it has revoked the region. Read-only memory is never given
        // write access, here or in `window`, and `Rma` refuses to read into it. An array keeps its stream alive.
        let register = |endpoint: &fabricci::Endpoint, at: usize| unsafe {
            match on_gpu[at] {
                Some(on_gpu) => endpoint.register_gpu(on_gpu, access),
                None => endpoint.register(held[at].get().start(), held[at].get().len(), access),
            }
        };
        // An empty array is on no GPU, so it could not be joined to one that is.
        let filled: Vec<_> = (0..held.len()).filter(|&at| on_gpu[at].is_some() || held[at].get().len() != 0).collect();
        let region = state.with_endpoint(py, |endpoint| match filled[..] {
            [] if !held.is_empty() => register(endpoint, 0),
            [only] => register(endpoint, only),
            _ => endpoint.join(filled.iter().map(|&at| register(endpoint, at)).collect::<Result<Vec<_>, _>>()?),
        })?;
        Ok(Self::new(Arc::new(region), held, false))
    }

    pub fn allocate(
        py: Python<'_>,
        state: &EndpointState,
        len: usize,
        readable: bool,
        writable: bool,
    ) -> PyResult<Self> {
        let region = state.with_endpoint(py, |endpoint| endpoint.allocate(len, access(readable, writable)));
        let region = Arc::new(region?);
        // SAFETY: it has just been allocated.
        let memory = Py::new(py, unsafe { HeldBytes::of_allocated(Arc::clone(&region)) })?;
        Ok(Self::new(region, vec![memory], true))
    }

    fn new(region: Arc<fabricci::Region>, buffers: Vec<Py<HeldBytes>>, is_allocated: bool) -> Self {
        let (handle, length) = (region.handle().to_bytes(), region.len());
        let can_be_written = buffers.iter().all(|memory| memory.get().is_writable());
        Self {
            open: Mutex::new(Some(OpenRegion { region, buffers, is_viewed: Cell::new(false) })),
            handle,
            length,
            can_be_written,
            is_allocated,
            viewed: OnceLock::new(),
        }
    }

    fn if_open<T>(&self, get: impl FnOnce(&OpenRegion) -> T) -> PyResult<T> {
        let found = lock(&self.open).as_ref().map(get);
        found.ok_or_else(|| closed("the region is closed"))
    }

    pub fn inner(&self) -> PyResult<Arc<fabricci::Region>> {
        self.if_open(|open| Arc::clone(&open.region))
    }

    pub fn memory(&self, py: Python<'_>) -> PyResult<Py<HeldBytes>> {
        if !self.is_allocated {
            return Err(invalid(
                "only an allocated region is a buffer: use the object that was registered, or `region.handle` for a peer",
            ));
        }
        self.if_open(|open| {
            open.is_viewed.set(true);
            self.viewed.get_or_init(|| open.buffers[0].clone_ref(py)).clone_ref(py)
        })
    }

    pub fn can_be_written(&self) -> bool {
        self.can_be_written
    }

    fn open_window(
        &self,
        connection: &Connection,
        (readable, writable): (bool, Option<bool>),
        open: impl FnOnce(&fabricci::Region, Access) -> fabricci::Result<fabricci::Window>,
    ) -> PyResult<Window> {
        let access = access(readable, lets_peers_write(writable, self.can_be_written)?);
        // The GIL is kept from here on, so that no other thread closes the region before the window is on it.
        let region = self.inner()?;
        let window = connection.check(open(&region, access))?;
        let (handle, is_on_gpu) = (window.handle(), region.gpu().is_some());
        Ok(Window {
            handle: handle.to_bytes(),
            length: handle.region_len(),
            is_on_gpu,
            open: Mutex::new(Some(window)),
            process: Process::current(),
        })
    }
}

#[pymethods]
impl Region {
    fn window(
        &self,
        connection: &Connection,
        ranges: &Bound<'_, PyAny>,
        readable: bool,
        writable: Option<bool>,
    ) -> PyResult<Window> {
        let ranges = lists::ranges("ranges", ranges)?;
        self.open_window(connection, (readable, writable), |region, access| {
            region.window(connection.inner(), access, ranges)
        })
    }

    fn window_of_pages(
        &self,
        connection: &Connection,
        page_len: &Bound<'_, PyAny>,
        pages: &Bound<'_, PyAny>,
        readable: bool,
        writable: Option<bool>,
    ) -> PyResult<Window> {
        let (page_len, pages) = (arguments::page_len(page_len)?, lists::pages("pages", pages)?);
        self.open_window(connection, (readable, writable), |region, access| {
            region.window_of_pages(connection.inner(), access, page_len, &pages)
        })
    }

    /// Other threads run while it waits for a GPU or an adapter, or moves pages out of a stopped peer's reach.
    fn close(&self, py: Python<'_>) {
        // Whoever else holds the region, nothing may use the program's memory once we release it. The region stays open
        // meanwhile, so that a second caller waits too.
        let is_exposed = |open: &&OpenRegion| !self.is_allocated || open.is_viewed.get();
        let exposed = lock(&self.open).as_ref().filter(is_exposed).map(|open| Arc::clone(&open.region));
        if let Some(region) = exposed {
            py.detach(|| region.revoke());
        }
        let Some(OpenRegion { region, buffers, .. }) = lock(&self.open).take() else { return };
        // An allocated region's buffer holds the region too.
        drop(buffers);
        if self.is_allocated {
            py.detach(|| drop(region));
        }
    }

    /// A buffer may refer to its own region. The region's `__del__` closes it before the collector clears either.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let Ok(open) = self.open.try_lock() else { return Ok(()) };
        open.iter().flat_map(|open| &open.buffers).try_for_each(|memory| visit.call(memory))
    }
}

#[pyclass(frozen, module = "fabricci._native")]
pub struct Window {
    /// `None` once revoked. It is locked only with the GIL, unless it is on a GPU.
    open: Mutex<Option<fabricci::Window>>,
    #[pyo3(get)]
    handle: [u8; 32],
    #[pyo3(get)]
    length: u64,
    is_on_gpu: bool,
    process: Process,
}

#[pymethods]
impl Window {
    fn revoke(&self, py: Python<'_>) {
        // In a forked child, a thread of the parent may hold the lock.
        if self.process.check().is_err() {
            return;
        }
        // The lock is kept while this waits for the GPU, so that a second caller waits too.
        let revoke = || *lock(&self.open) = None;
        drop(defer_finalizers(|| if self.is_on_gpu { py.detach(revoke) } else { revoke() }));
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if self.is_on_gpu {
            Python::try_attach(|py| self.revoke(py));
        }
    }
}
