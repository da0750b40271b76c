//! The program's objects that an operation keeps alive: the buffers of a long message, or the local region of an RMA.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};

use fabricci::Bytes;
use pyo3::prelude::*;
use pyo3::types::PyList;

use super::parts::Part;
use crate::threads::lock;

/// A shared reference to such an object. It is released with the last clone, or as soon as the program can see that the
/// operation has ended: the library may drop its own clone a moment later, on another thread.
#[derive(Clone)]
pub struct KeepAlive(Arc<KeptObject>);

/// It is locked only with the GIL.
struct KeptObject(Mutex<Option<Py<PyAny>>>);

impl KeepAlive {
    pub fn of(object: Py<PyAny>) -> Self {
        Self(Arc::new(KeptObject(Mutex::new(Some(object)))))
    }

    /// Keeps a message's long parts alive, and gives the bytes to send, which are valid until [`release`](Self::release).
    #[allow(unsafe_code)]
    pub fn of_message(py: Python<'_>, parts: Vec<Part>) -> PyResult<(Self, Vec<Bytes>)> {
        struct KeptBytes(&'static [u8], #[expect(dead_code, reason = "it is only kept")] KeepAlive);
        impl AsRef<[u8]> for KeptBytes {
            fn as_ref(&self) -> &[u8] {
                self.0
            }
        }
        let kept = PyList::empty(py);
        let keep_alive = Self::of(kept.clone().into_any().unbind());
        let keep = |part| match part {
            Part::Copied(bytes) => Ok(bytes.into()),
            Part::Long(memory) => {
                // SAFETY: the `KeepAlive` keeps the range in place for as long as the library uses it.
                let bytes = unsafe { std::slice::from_raw_parts(memory.start(), memory.len()) };
                kept.append(memory).map(|()| Bytes::from_owner(KeptBytes(bytes, keep_alive.clone())))
            }
        };
        let parts = parts.into_iter().map(keep).collect::<PyResult<_>>()?;
        Ok((keep_alive, parts))
    }

    /// Lets go of the object. The library must have reported that it no longer uses the object.
    pub fn release(&self, _: Python<'_>) {
        let object = lock(&self.0.0).take();
        drop_or_defer(object);
    }
}

impl Drop for KeptObject {
    fn drop(&mut self) {
        drop_or_defer(self.0.get_mut().ok().and_then(Option::take));
    }
}

// The objects that this thread has released inside `defer_finalizers`, or `None` outside it.
thread_local!(static DEFERRED: RefCell<Option<Vec<Py<PyAny>>>> = const { RefCell::new(None) });

fn drop_or_defer(mut object: Option<Py<PyAny>>) {
    let _ = DEFERRED.try_with(|deferred| deferred.borrow_mut().as_mut().map(|deferred| deferred.extend(object.take())));
}

/// Runs `call`, and gives the objects that it released, for the caller to drop once their finalizers may safely run.
pub fn defer_finalizers<T>(call: impl FnOnce() -> T) -> (T, Option<Vec<Py<PyAny>>>) {
    DEFERRED.with(|deferred| {
        let outer = deferred.replace(Some(Vec::new()));
        (call(), deferred.replace(outer))
    })
}
