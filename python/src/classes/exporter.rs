//! `Exporter`, the base class that makes a message or an allocated region a Python buffer.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use pyo3::prelude::*;
use pyo3::{ffi, intern};

use super::region::Region;
use crate::memory::{HeldBytes, RawBuffer};

/// `Py_bf_getbuffer`.
const GET_BUFFER_SLOT: c_int = 1;

unsafe extern "C" {
    fn PyBuffer_FillInfo(
        view: *mut RawBuffer,
        exporter: *mut ffi::PyObject,
        start: *mut c_void,
        len: isize,
        is_read_only: c_int,
        flags: c_int,
    ) -> c_int;
}

/// Makes `Exporter`, whose instances export the bytes of the [`HeldBytes`] or [`Region`] in their `_native`.
pub fn exporter_type(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    let mut slots = [
        ffi::PyType_Slot { slot: GET_BUFFER_SLOT, pfunc: get_buffer as *mut c_void },
        ffi::PyType_Slot { slot: 0, pfunc: null_mut() },
    ];
    let mut spec = ffi::PyType_Spec {
        name: c"fabricci._native.Exporter".as_ptr(),
        basicsize: size_of::<ffi::PyObject>() as c_int,
        itemsize: 0,
        flags: (ffi::Py_TPFLAGS_DEFAULT | ffi::Py_TPFLAGS_BASETYPE) as _,
        slots: slots.as_mut_ptr(),
    };
    // SAFETY: the name is static, the slots end with a zero one and are copied, and the result is a new reference.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyType_FromSpec(&mut spec)) }
}

/// The view refers to the `HeldBytes`. `object` must keep those too, for consumers that hold only `object`.
unsafe extern "C" fn get_buffer(object: *mut ffi::PyObject, view: *mut RawBuffer, flags: c_int) -> c_int {
    // SAFETY: Python calls a slot with the GIL, on a live object.
    let object = unsafe { Bound::from_borrowed_ptr(Python::assume_attached(), object) };
    let py = object.py();
    let held = object.getattr(intern!(py, "_native")).and_then(|native| match native.cast::<HeldBytes>() {
        Ok(memory) => Ok(memory.clone().unbind()),
        Err(_) => native.cast::<Region>()?.get().memory(py),
    });
    match held {
        Ok(held) => {
            let memory = held.get();
            let (start, len, is_read_only) = (memory.start().cast(), memory.len() as isize, !memory.is_writable());
            // SAFETY: `view` is the caller's to fill, and it takes a reference to the object that keeps the bytes valid.
            unsafe { PyBuffer_FillInfo(view, held.as_ptr(), start, len, is_read_only.into(), flags) }
        }
        Err(error) => {
            error.restore(py);
            // SAFETY: the struct is the caller's, and the protocol asks for this after a failure.
            unsafe { (*view).exporter = null_mut() };
            -1
        }
    }
}
