//! Views of the program's objects through Python's buffer protocol.
//!
//! The protocol joined the stable ABI in Python 3.11, so PyO3 leaves it out of a build that must also run on 3.10.
//! That version has the same functions and the same struct, which are declared here.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit, ffi};

use super::layout::Layout;
use crate::python_code::with_exit_guard;

/// `PyBUF_STRIDES` and `PyBUF_FORMAT`.
const WITH_STRIDES: c_int = 0x18;
const WITH_FORMAT: c_int = 0x4;

/// `Py_buffer`.
#[repr(C)]
pub struct RawBuffer {
    start: *mut c_void,
    pub exporter: *mut ffi::PyObject,
    len: isize,
    item_size: isize,
    is_read_only: c_int,
    dimensions: c_int,
    format: *const c_char,
    shape: *const isize,
    strides: *const isize,
    suboffsets: *const isize,
    internal: *mut c_void,
}

unsafe extern "C-unwind" {
    fn PyObject_GetBuffer(object: *mut ffi::PyObject, view: *mut RawBuffer, flags: c_int) -> c_int;
    fn PyBuffer_Release(view: *mut RawBuffer);
}

unsafe extern "C" {
    fn PyObject_CheckBuffer(object: *mut ffi::PyObject) -> c_int;
    fn PyBuffer_IsContiguous(view: *const RawBuffer, order: c_char) -> c_int;
}

pub fn is_buffer(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object is alive, and we hold the GIL.
    unsafe { PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

/// An object's buffer, which keeps it alive and unresizable. It is boxed because exporters point into the struct.
///
/// It must be dropped with the GIL, as it is on the stack of a call or inside a Python object.
pub struct View(Box<RawBuffer>);

// SAFETY: the struct is not changed between its filling and its release, and any thread with the GIL may release it.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    /// A view whose [`format`](Self::format) is known.
    pub fn of_items(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::new(object, WITH_STRIDES | WITH_FORMAT)
    }

    /// A view of items that may have no format, such as NumPy's times.
    pub fn of_bytes(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::new(object, WITH_STRIDES)
    }

    fn new(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Self> {
        let mut raw = Box::new(MaybeUninit::<RawBuffer>::zeroed());
        // SAFETY: the object is alive, we hold the GIL, and the struct has Python's layout.
        if with_exit_guard(|| unsafe { PyObject_GetBuffer(object.as_ptr(), raw.as_mut_ptr(), flags) }) != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        // SAFETY: it was zeroed, which is valid for each field.
        Ok(Self(unsafe { raw.assume_init() }))
    }

    pub fn start(&self) -> *mut u8 {
        self.0.start.cast()
    }

    pub fn len(&self) -> usize {
        // CuPy gives the number of items here, and not of bytes.
        let counts_items =
            self.0.item_size > 1 && !self.shape().is_empty() && self.0.len == self.shape().iter().product::<isize>();
        if counts_items { self.0.len as usize * self.item_size() } else { self.0.len as usize }
    }

    pub fn item_size(&self) -> usize {
        self.0.item_size as usize
    }

    pub fn is_writable(&self) -> bool {
        self.0.is_read_only == 0
    }

    pub fn layout(&self) -> Layout {
        // SAFETY: the call only reads the struct, which is filled.
        if unsafe { PyBuffer_IsContiguous(&*self.0, b'C' as c_char) } != 0 {
            return Layout::RowMajor;
        } else if self.0.strides.is_null() || self.0.shape.is_null() || !self.0.suboffsets.is_null() {
            return Layout::Strided;
        }
        // SAFETY: it has a number for each dimension, and lives as long as the view.
        let strides = unsafe { slice::from_raw_parts(self.0.strides, self.0.dimensions as usize) };
        let axes = self.shape().iter().zip(strides).map(|(&extent, &stride)| (extent as i64, stride as i64));
        Layout::of(axes, self.0.item_size as i64)
    }

    /// The type of the items, as the `struct` module writes it.
    pub fn format(&self) -> &[u8] {
        // SAFETY: it is null, or a C string that lives as long as the view.
        if self.0.format.is_null() { b"B" } else { unsafe { CStr::from_ptr(self.0.format) }.to_bytes() }
    }

    pub fn shape(&self) -> &[isize] {
        if self.0.shape.is_null() {
            &[]
        } else {
            // SAFETY: it has a number for each dimension, and lives as long as the view.
            unsafe { slice::from_raw_parts(self.0.shape, self.0.dimensions as usize) }
        }
    }

    /// The object that exports the bytes, which need not be the one that was asked.
    pub fn exporter<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        // SAFETY: it is null, or an object to which the view holds a reference.
        unsafe { Bound::from_borrowed_ptr_or_opt(py, self.0.exporter) }
    }

    /// Shows the garbage collector the view's reference to its exporter.
    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        // SAFETY: `Py` is a transparent pointer that is never null, and the view owns a reference if it has an exporter.
        visit.call(unsafe { &*(&raw const self.0.exporter).cast::<Option<Py<PyAny>>>() })
    }

    /// The items, if they are contiguous. No Python code may run while the slice lives.
    pub fn contiguous_bytes(&self) -> Option<&[u8]> {
        // SAFETY: a contiguous buffer has `len` bytes at `start` for as long as the view lives.
        (self.len() != 0 && self.layout() == Layout::RowMajor)
            .then(|| unsafe { slice::from_raw_parts(self.start(), self.len()) })
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the struct was filled, is released only here, and the GIL is held, as the type requires.
        with_exit_guard(|| unsafe { PyBuffer_Release(&mut *self.0) })
    }
}
