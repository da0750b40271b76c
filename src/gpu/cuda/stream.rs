//! The work that we give a GPU, on streams of our own: copies, and zeroing new memory.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use super::bindings::*;
use super::context::Context;
use crate::error::Result;
use crate::gpu::Gpu;
use crate::os::mapping::Mapping;

const COPY: &str = "copy between a GPU and the host";

/// Calls `work` with a stream on `gpu`. Meanwhile the `staging` pages are pinned, so that copies need no help from the
/// processor. If the driver refuses that, they are only slower.
pub(in crate::gpu) fn with_stream(gpu: Gpu, staging: &Mapping, work: impl FnOnce(&CudaStream<'_>)) -> Result<()> {
    let context = Context::retain(gpu)?;
    let driver = context.driver;
    context.enter(|| {
        // This mode keeps our calls from spoiling a graph that another thread is capturing.
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is valid for the call.
        driver.check(unsafe { (driver.cuThreadExchangeStreamCaptureMode)(&mut mode) }, "set a capture mode")?;
        let (stream, start) = (CudaStream::new(driver)?, staging.start().as_ptr().cast());
        // SAFETY: the pages stay mapped until they are unpinned below.
        let pinned =
            driver.check(unsafe { (driver.cuMemHostRegister_v2)(start, staging.len(), 0) }, "pin the staging buffers");
        let pinned = pinned.inspect_err(|error| tracing::warn!(%error, "copies to and from the GPU will be slow"));
        work(&stream);
        if pinned.is_ok() {
            // SAFETY: they were pinned above.
            unsafe { (driver.cuMemHostUnregister)(start) };
        }
        Ok(())
    })
}

/// It waits for no other stream, not even the default one.
pub(in crate::gpu) struct CudaStream<'a> {
    driver: &'a DriverApi,
    raw: CUstream,
}

impl<'a> CudaStream<'a> {
    /// Makes a stream in the thread's [current context](Context::enter).
    fn new(driver: &'a DriverApi) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the pointer is valid for the call.
        driver.check(unsafe { (driver.cuStreamCreate)(&mut raw, CU_STREAM_NON_BLOCKING) }, "create a CUDA stream")?;
        Ok(Self { driver, raw })
    }

    /// Queues copies, each a target, a source and a length, which take effect as if in order. After an error some of them
    /// may be under way.
    ///
    /// # Safety
    /// Their ranges must stay valid until [`wait`](Self::wait) returns.
    pub(in crate::gpu) unsafe fn copy(&self, copies: &[(u64, u64, usize)]) -> Result<()> {
        // The copies of one call run in any order.
        // SAFETY: passed on to our caller.
        if copies.len() > 1 && !have_overlapping_targets(copies) && unsafe { self.copy_at_once(copies) } {
            return Ok(());
        }
        copies.iter().try_for_each(|&(target, source, len)| {
            // SAFETY: passed on to our caller.
            self.driver.check(unsafe { (self.driver.cuMemcpyAsync)(target, source, len, self.raw) }, COPY)
        })
    }

    /// Returns false if the driver is older than CUDA 12.8, or refuses.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn copy_at_once(&self, copies: &[(u64, u64, usize)]) -> bool {
        let (mut targets, mut sources, mut lens): (Vec<_>, Vec<_>, Vec<_>) = copies.iter().copied().collect();
        let (to, from, lens, count) = (targets.as_mut_ptr(), sources.as_mut_ptr(), lens.as_mut_ptr(), copies.len());
        let mut order = CUmemcpyAttributes { srcAccessOrder: CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, ..Default::default() };
        // SAFETY: the three lists have this length, and the one set of attributes applies from their first entry on.
        let code = unsafe {
            match (self.driver.cuMemcpyBatchAsync_v2, self.driver.cuMemcpyBatchAsync) {
                (Some(batch), _) => batch(to, from, lens, count, &mut order, &mut 0, 1, self.raw),
                (_, Some(batch)) => batch(to, from, lens, count, &mut order, &mut 0, 1, &mut 0, self.raw),
                (None, None) => return false,
            }
        };
        code == CUDA_SUCCESS
    }

    /// Returns when nothing that was queued is still running.
    pub(in crate::gpu) fn wait(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        self.driver.check(unsafe { (self.driver.cuStreamSynchronize)(self.raw) }, COPY)
    }
}

impl Drop for CudaStream<'_> {
    fn drop(&mut self) {
        // SAFETY: the stream is ours.
        unsafe { (self.driver.cuStreamDestroy_v2)(self.raw) };
    }
}

fn have_overlapping_targets(copies: &[(u64, u64, usize)]) -> bool {
    let mut targets: Vec<_> = copies.iter().map(|&(start, _, len)| (start, start + len as u64)).collect();
    targets.sort_unstable();
    targets.windows(2).any(|pair| pair[0].1 > pair[1].0)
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
        // SAFETY: the pointer is valid for the call.
        context.enter(|| driver.check(unsafe { (driver.cuMemAlloc_v2)(&mut address, len) }, &action))?;
        let allocation = Self { context, address };
        allocation.context.enter(|| {
            let stream = CudaStream::new(driver)?;
            // SAFETY: the range was just allocated.
            driver.check(unsafe { (driver.cuMemsetD8Async)(address, 0, len, stream.raw) }, "zero a GPU's memory")?;
            stream.wait()
        })?;
        Ok(allocation)
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.context.origin.is_current() {
            // SAFETY: the allocation is ours.
            let _ = self.context.enter(|| Ok(unsafe { (self.context.driver.cuMemFree_v2)(self.address) }));
        }
    }
}
