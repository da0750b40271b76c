//! A GPU's primary context, which the CUDA runtime and the frameworks use too.
#![allow(unsafe_code)]

use std::ffi::c_uint;
use std::ptr::null_mut;

use super::bindings::*;
use crate::error::Result;
use crate::gpu::Gpu;
use crate::os::process::OwnerProcess;

/// One count of a primary context.
pub(crate) struct Context {
    pub(super) driver: &'static DriverApi,
    device: CUdevice,
    raw: CUcontext,
    pub(super) origin: OwnerProcess,
}

// SAFETY: any thread may use a context, and several at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn retain(gpu: Gpu) -> Result<Self> {
        let driver = super::start()?;
        let (device, mut raw) = (driver.device(gpu.ordinal)?, null_mut());
        // SAFETY: the pointer is valid for the call.
        driver.check(unsafe { (driver.cuDevicePrimaryCtxRetain)(&mut raw, device) }, &format!("open the GPU {gpu}"))?;
        Ok(Self { driver, device, raw, origin: OwnerProcess::current() })
    }

    /// Runs `work` with this as the thread's current context, and then brings the caller's back.
    pub(super) fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: our count keeps the context alive.
        self.driver.check(unsafe { (self.driver.cuCtxPushCurrent_v2)(self.raw) }, "use a GPU's context")?;
        let outcome = work();
        // SAFETY: this thread pushed a context, and the pointer is valid for the call.
        unsafe { (self.driver.cuCtxPopCurrent_v2)(&mut null_mut()) };
        outcome
    }

    /// Waits for the work that is queued on one of the program's streams.
    ///
    /// # Safety
    /// It must be a live stream, or one of the driver's names for a default stream.
    pub(crate) unsafe fn wait_for_stream(&self, stream: usize) -> Result<()> {
        let stream = std::ptr::with_exposed_provenance_mut(stream);
        // SAFETY: the caller vouches for the stream.
        let code = self.enter(|| Ok(unsafe { (self.driver.cuStreamSynchronize)(stream) }))?;
        self.driver.check(code, "wait for the memory's CUDA stream")
    }

    /// Makes the program's synchronous copies into an allocation finish before they return, so that an adapter that
    /// reads it next sees their bytes. Memory from the virtual memory functions refuses, and is used all the same.
    pub(crate) fn synchronise_copies_into(&self, address: u64) -> Result<()> {
        let (set, on) = (self.driver.cuPointerSetAttribute, 1 as c_uint);
        // SAFETY: the value is the attribute's type.
        let code =
            self.enter(|| Ok(unsafe { set((&raw const on).cast(), CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address) }))?;
        if let Err(error) = self.driver.check(code, "set SYNC_MEMOPS") {
            tracing::debug!(%error, "the driver's synchronous copies may return early for this region");
        }
        Ok(())
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.origin.is_current() {
            // SAFETY: the count is ours.
            unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device) };
        }
    }
}
