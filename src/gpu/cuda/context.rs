//! A GPU's primary context, which the CUDA runtime and the frameworks use too.
#![allow(unsafe_code)]

use std::ffi::c_uint;
use std::ptr::null_mut;

use super::bindings::*;
use crate::error::{Error, Result};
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

    /// Runs `work` with this as the thread's current context, and in the capture mode that keeps its calls from spoiling a
    /// graph that another thread is capturing. Then it brings back the caller's context and mode.
    pub(super) fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: our count keeps the context alive.
        self.driver.check(unsafe { (self.driver.cuCtxPushCurrent_v2)(self.raw) }, "use a GPU's context")?;
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is valid for the call.
        let mut swap_modes = || unsafe { (self.driver.cuThreadExchangeStreamCaptureMode)(&mut mode) };
        let outcome = self.driver.check(swap_modes(), "set a capture mode").and_then(|()| {
            let outcome = work();
            swap_modes();
            outcome
        });
        // SAFETY: this thread pushed a context, and the pointer is valid for the call.
        unsafe { (self.driver.cuCtxPopCurrent_v2)(&mut null_mut()) };
        outcome
    }

    /// Refuses a range that has a hole. An allocator that grows in place reserves addresses, and maps chunks of memory at
    /// only some of them.
    pub(crate) fn check_mapped(&self, address: u64, len: usize) -> Result<()> {
        self.enter(|| {
            let mut next = address;
            while next - address < len as u64 {
                match self.driver.look_up(next)? {
                    Some(found) if found.is_managed => break,
                    Some(found) if found.is_mapped => next = self.end_of_chunk(next)?,
                    _ => {
                        let flaw = "reach past the mapped part of their GPU allocation: nothing is mapped at";
                        return Err(Error::invalid(format!("{len} bytes at {address:#x} {flaw} {next:#x}")));
                    }
                }
            }
            Ok(())
        })
    }

    /// Runs `work` in this context, unless the range spans several chunks.
    pub(crate) fn enter_if_in_one_chunk<T>(
        &self,
        address: u64,
        len: usize,
        work: impl FnOnce() -> T,
    ) -> Result<Option<T>> {
        self.enter(|| Ok((address + len as u64 <= self.end_of_chunk(address)?).then(work)))
    }

    fn end_of_chunk(&self, address: u64) -> Result<u64> {
        let (mut start, mut len) = (0, 0);
        // SAFETY: the pointers are valid for the call.
        let code = unsafe { (self.driver.cuMemGetAddressRange_v2)(&mut start, &mut len, address) };
        self.driver.check(code, "find the extent of a GPU's memory").map(|()| (start + len as u64).max(address + 1))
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
