//! Calls that may run Python code, and so let go of the GIL.
//!
//! Before Python 3.14, a daemon thread that asks for the GIL while the interpreter exits is ended with `pthread_exit`.
//! That unwinds its stack, and the process aborts if the unwinding reaches PyO3's frames.
#![allow(unsafe_code)]

use std::hint::black_box;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

unsafe extern "C-unwind" {
    fn PyObject_CallObject(function: *mut PyObject, arguments: *mut PyObject) -> *mut PyObject;
}

/// Makes one call of a `C-unwind` function. A thread that it would end sleeps forever instead, as in Python 3.14.
// Inlined into a function that cannot unwind, the guard would be passed over.
#[inline(never)]
pub fn with_exit_guard<T>(call: impl FnOnce() -> T) -> T {
    struct SleepForever;
    impl Drop for SleepForever {
        fn drop(&mut self) {
            loop {
                std::thread::park();
            }
        }
    }
    let guard = SleepForever;
    let result = call();
    std::mem::forget(guard);
    result
}

/// The module `fabricci._inputs`.
pub fn inputs(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static INPUTS: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(INPUTS.get_or_try_init(py, || py.import("fabricci._inputs").map(Bound::unbind))?.bind(py))
}

/// Calls a function of [`inputs`].
pub fn call<'py>(
    py: Python<'py>,
    name: &str,
    arguments: impl IntoPyObject<'py, Output = Bound<'py, PyTuple>, Error = PyErr>,
) -> PyResult<Bound<'py, PyAny>> {
    call_function(&inputs(py)?.getattr(name)?, &arguments.into_pyobject(py)?)
}

pub fn call_function<'py>(
    function: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = function.py();
    // PyO3 declares the same symbol as one that never unwinds, which the optimizer must not learn.
    let call_object = black_box(PyObject_CallObject as unsafe extern "C-unwind" fn(_, _) -> _);
    // SAFETY: we hold the GIL, both objects are alive, and the result is null or a new reference.
    unsafe { Bound::from_owned_ptr_or_err(py, with_exit_guard(|| call_object(function.as_ptr(), arguments.as_ptr()))) }
}
