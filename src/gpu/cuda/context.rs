//! A GPU's primary context, which the CUDA runtime and the frameworks use too, and memory allocated in it.
#![allow(unsafe_code)]

use std::ffi::c_uint;
use std::ptr::null_mut;

use super::bindings::*;
use super::stream::CudaStream;
use crate::error::Result;
use crate::gpu::Gpu;
use crate::os::process::Origin;

/// One count of a primary context.
pub(crate) struct Context {
    pub(super) driver: &'static Driver,
    device: CUdevice,
    raw: CUcontext,
    origin: Origin,
}

// SAFETY: any thread may use a context, and several at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// While this lives, a context is this thread's current one. Its drop brings the caller's back.
pub(in crate::gpu) struct CurrentContext<'a> {
    pub(super) driver: &'a Driver,
    _thread: std::marker::PhantomData<*const ()>,
}

impl Context {
    pub(crate) fn retain(gpu: Gpu) -> Result<Self> {
        let driver = super::start()?;
        let (device, mut raw) = (driver.device(gpu.ordinal)?, null_mut());
        // SAFETY: the pointer is valid for the call.
        driver.check(unsafe { (driver.cuDevicePrimaryCtxRetain)(&mut raw, device) }, &format!("open the GPU {gpu}"))?;
        Ok(Self { driver, device, raw, origin: Origin::current() })
    }

    pub(in crate::gpu) fn enter(&self) -> Result<CurrentContext<'_>> {
        // SAFETY: our count keeps the context alive.
        self.driver.check(unsafe { (self.driver.cuCtxPushCurrent_v2)(self.raw) }, "use a GPU's context")?;
        Ok(CurrentContext { driver: self.driver, _thread: std::marker::PhantomData })
    }

    /// Waits for the work that is queued on one of the program's streams.
    ///
    /// # Safety
    /// It must be a live stream, or one of the driver's names for a default stream.
    pub(crate) unsafe fn wait_for_stream(&self, stream: usize) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: the caller vouches for the stream.
        let code = unsafe { (self.driver.cuStreamSynchronize)(std::ptr::with_exposed_provenance_mut(stream)) };
        self.driver.check(code, "wait for the memory's CUDA stream")
    }

    /// Makes the program's synchronous copies into an allocation finish before they return, so that an adapter that
    /// reads it next sees their bytes. Memory from the virtual memory functions refuses, and is used all the same.
    pub(crate) fn synchronise_copies_into(&self, address: u64) -> Result<()> {
        let (_current, on): (_, c_uint) = (self.enter()?, 1);
        // SAFETY: the value is the attribute's type.
        let code = unsafe {
            (self.driver.cuPointerSetAttribute)((&raw const on).cast(), CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address)
        };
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

impl CurrentContext<'_> {
    /// Keeps this thread's calls from spoiling a graph that another thread is capturing.
    pub(in crate::gpu) fn stay_out_of_captures(&self) -> Result<()> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is valid for the call.
        self.driver.check(unsafe { (self.driver.cuThreadExchangeStreamCaptureMode)(&mut mode) }, "set a capture mode")
    }

    /// Locks some of the host's pages in place for as long as `work` runs, so that copies need no help from the
    /// processor. If the driver refuses, they are only slower.
    ///
    /// # Safety
    /// The pages must stay mapped meanwhile.
    pub(in crate::gpu) unsafe fn with_pinned(&self, start: *mut u8, len: usize, work: impl FnOnce()) {
        // SAFETY: the caller vouches for the range.
        let code = unsafe { (self.driver.cuMemHostRegister_v2)(start.cast(), len, 0) };
        let pinned = self.driver.check(code, "pin the staging buffers");
        let pinned = pinned.inspect_err(|error| tracing::warn!(%error, "copies to and from the GPU will be slow"));
        work();
        if pinned.is_ok() {
            // SAFETY: it was registered above.
            unsafe { (self.driver.cuMemHostUnregister)(start.cast()) };
        }
    }
}

impl Drop for CurrentContext<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread pushed a context, and the pointer is valid for the call.
        unsafe { (self.driver.cuCtxPopCurrent_v2)(&mut null_mut()) };
    }
}

/// Memory on a GPU, freed on drop.
pub(crate) struct Allocation {
    context: Context,
    address: u64,
}

impl Allocation {
    pub(crate) fn zeroed(gpu: Gpu, len: usize) -> Result<Self> {
        let (context, action) = (Context::retain(gpu)?, format!("allocate {len} bytes on the GPU {gpu}"));
        let (driver, len, mut address) = (context.driver, len.max(1), 0);
        let current = context.enter()?;
        // SAFETY: the pointer is valid for the call.
        driver.check(unsafe { (driver.cuMemAlloc_v2)(&mut address, len) }, &action)?;
        drop(current);
        let allocation = Self { context, address };
        // SAFETY: the range was just allocated.
        unsafe { CudaStream::new(&allocation.context.enter()?)?.zero(address, len) }?;
        Ok(allocation)
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(Ok(_current)) = self.context.origin.is_current().then(|| self.context.enter()) {
            // SAFETY: the allocation is ours.
            unsafe { (self.context.driver.cuMemFree_v2)(self.address) };
        }
    }
}
