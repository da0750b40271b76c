//! The program's objects that an operation keeps alive: the buffer of a long message, or the local region of an RMA.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};

use fabricci::Bytes;
use pyo3::prelude::*;

use super::held_bytes::Memory;
use crate::threads::lock;

/// The object goes with the last clone, or as soon as the program can see that the operation has ended. The library may
/// drop its own clone a moment later, on another thread.
#[derive(Clone)]
pub struct Loan(Arc<Lent>);

/// It is locked only with the GIL.
struct Lent(Mutex<Option<Py<PyAny>>>);

impl Loan {
    pub fn of(object: Py<PyAny>) -> Self {
        Self(Arc::new(Lent(Mutex::new(Some(object)))))
    }

    /// Also gives the bytes to send, which are valid until the loan [ends](Self::end).
    #[allow(unsafe_code)]
    pub fn of_message(py: Python<'_>, memory: Memory) -> PyResult<(Self, Bytes)> {
        struct Owner(&'static [u8], #[expect(dead_code, reason = "it is only kept")] Loan);
        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                self.0
            }
        }
        // SAFETY: the loan keeps the range in place for as long as the library uses it.
        let bytes = unsafe { std::slice::from_raw_parts(memory.start(), memory.len()) };
        let loan = Self::of(Py::new(py, memory)?.into_any());
        Ok((loan.clone(), Bytes::from_owner(Owner(bytes, loan))))
    }

    /// Lets go of the object. The library must have said that it no longer uses it.
    pub fn end(&self, _: Python<'_>) {
        let object = lock(&self.0.0).take();
        drop_or_collect(object);
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        drop_or_collect(self.0.get_mut().ok().and_then(Option::take));
    }
}

thread_local!(static SPENT: RefCell<Option<Vec<Py<PyAny>>>> = const { RefCell::new(None) });

fn drop_or_collect(mut object: Option<Py<PyAny>>) {
    let _ = SPENT.try_with(|spent| spent.borrow_mut().as_mut().map(|spent| spent.extend(object.take())));
}

/// Also gives the objects whose loans end during `call`, for a caller that must not meet their finalizers yet.
pub fn collect_spent<T>(call: impl FnOnce() -> T) -> (T, Option<Vec<Py<PyAny>>>) {
    SPENT.with(|spent| {
        let outer = spent.replace(Some(Vec::new()));
        (call(), spent.replace(outer))
    })
}
