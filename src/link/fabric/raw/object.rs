//! What all of libfabric's objects share: opening, binding, and closing in the right order.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use libfabric_sys as sys;

use super::{Code, FiResult};
use crate::link::fabric::quirks::Provider;

/// An open object. Every `T` starts with a `fid`.
pub(super) struct Object<T> {
    raw: NonNull<T>,
    /// Dropped after the object is closed.
    needs: Vec<Arc<dyn Send + Sync>>,
    /// For a fabric, the provider whose [lock](Provider::lock_globals) its closing takes.
    pub(super) locks_to_close: Option<Provider>,
}

// SAFETY: libfabric ties no object to a thread.
unsafe impl<T> Send for Object<T> {}
// SAFETY: all of a domain's objects belong to one link, which is only ever used through `&mut`.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    pub(super) fn open(needs: Arc<dyn Send + Sync>, open: impl FnOnce(*mut *mut T) -> c_int) -> FiResult<Self> {
        let mut raw = null_mut();
        Code::check(open(&mut raw) as isize)?;
        Ok(Self { raw: NonNull::new(raw).ok_or(Code(libc::EIO))?, needs: vec![needs], locks_to_close: None })
    }

    pub(super) fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }

    pub(super) fn fid(&self) -> *mut sys::fid {
        self.raw().cast()
    }

    pub(super) fn bind<U: 'static>(&mut self, other: &Arc<Object<U>>, flags: u32) -> FiResult {
        self.needs.push(other.clone());
        // SAFETY: both are open, and `other` now stays so for as long as `self`.
        Code::check(unsafe { sys::fi_bind(self.fid(), other.fid(), flags.into()) } as isize)
    }

    pub(super) fn enable(&self) -> FiResult {
        // SAFETY: the object is open, and this command has no argument.
        Code::check(unsafe { sys::fi_control(self.fid(), sys::FI_ENABLE as c_int, null_mut()) } as isize)
    }

    /// The descriptor of a queue that was opened with `FI_WAIT_FD`.
    pub(super) fn wait_descriptor(&self) -> FiResult<RawFd> {
        let mut descriptor: RawFd = -1;
        // SAFETY: for such a queue the command writes an int.
        let status = unsafe { sys::fi_control(self.fid(), sys::FI_GETWAIT as c_int, (&raw mut descriptor).cast()) };
        Code::check(status as isize)?;
        // SAFETY: this only sets a flag, and fails harmlessly on a bad descriptor.
        Code::check(unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) } as isize)?;
        Ok(descriptor)
    }

    /// Succeeds if a queue is empty, and its descriptor will tell when it is not.
    pub(super) fn try_wait(&self, fabric: &Object<sys::fid_fabric>) -> FiResult {
        // SAFETY: both are open.
        Code::check(unsafe { sys::fi_trywait(fabric.raw(), &mut self.fid(), 1) } as isize)
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        let _lock = self.locks_to_close.and_then(Provider::lock_globals);
        // SAFETY: the object is open, and whatever depends on it would be holding it alive.
        let status = unsafe { sys::fi_close(self.fid()) };
        if status != 0 {
            tracing::warn!(object = std::any::type_name::<T>(), status, "libfabric refused to close an object");
            // It is still open, so what it depends on must stay open too.
            std::mem::forget(std::mem::take(&mut self.needs));
        }
    }
}
