//! The work that we give a GPU, on streams of our own: copies, and zeroing new memory.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use super::bindings::*;
use super::context::Context;
use crate::error::{Error, Result};
use crate::gpu::Gpu;

const COPY: &str = "copy between a GPU and the host";
/// The most copies in one call of the driver. Fewer pay the call's fixed cost more often, and calls with tens of thousands
/// have crashed or hung the driver.
const COPIES_PER_CALL: usize = 1024;
/// Sets another number. With 1, the driver's batch function is never called.
const BATCH_VARIABLE: &str = "CCI_GPU_BATCH";

fn copies_per_call() -> Result<usize> {
    let Some(text) = std::env::var_os(BATCH_VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(COPIES_PER_CALL);
    };
    text.to_str().and_then(|text| text.parse().ok()).filter(|&count| count != 0).ok_or_else(|| Error::Config {
        origin: BATCH_VARIABLE.into(),
        reason: format!("{text:?} is not a number of copies: 1 turns batches off"),
    })
}

/// Calls `work` with a stream on `gpu`.
pub(in crate::gpu) fn with_stream(gpu: Gpu, work: impl FnOnce(&CudaStream<'_>)) -> Result<()> {
    let (copies_per_call, context) = (copies_per_call()?, Context::retain(gpu)?);
    context.enter(|| CudaStream::new(context.driver, copies_per_call).map(|stream| work(&stream)))
}

/// It waits for no other stream, not even the default one.
pub(in crate::gpu) struct CudaStream<'a> {
    driver: &'a DriverApi,
    raw: CUstream,
    copies_per_call: usize,
}

impl<'a> CudaStream<'a> {
    /// Makes a stream in the thread's [current context](Context::enter).
    fn new(driver: &'a DriverApi, copies_per_call: usize) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the pointer is valid for the call.
        driver.check(unsafe { (driver.cuStreamCreate)(&mut raw, CU_STREAM_NON_BLOCKING) }, "create a CUDA stream")?;
        Ok(Self { driver, raw, copies_per_call })
    }

    /// Queues copies, each a target, a source and a length, which take effect as if in order. After an error some of them
    /// may be under way.
    ///
    /// # Safety
    /// Their ranges must stay valid until [`wait`](Self::wait) returns.
    pub(in crate::gpu) unsafe fn copy(&self, copies: &[(u64, u64, usize)]) -> Result<()> {
        for batch in copies.chunks(self.copies_per_call) {
            // The copies of one call run in any order.
            // SAFETY: passed on to our caller.
            if batch.len() > 1 && !have_overlapping_targets(batch) && unsafe { self.copy_at_once(batch) } {
                continue;
            }
            for &(target, source, len) in batch {
                // SAFETY: passed on to our caller.
                self.driver.check(unsafe { (self.driver.cuMemcpyAsync)(target, source, len, self.raw) }, COPY)?;
            }
        }
        Ok(())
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
            let stream = CudaStream::new(driver, 1)?;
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

/// Memory of the host's that a GPU copies with no help from the processor, freed on drop.
///
/// The driver allocates it, since only then does every GPU know it by the processor's address. A batch that is given
/// registered memory instead faults on WSL2, and that ends the context for the whole program.
pub(in crate::gpu) struct PinnedMemory {
    context: Context,
    address: usize,
}

impl PinnedMemory {
    pub(in crate::gpu) fn allocate(gpu: Gpu, len: usize) -> Result<Self> {
        let (context, mut start) = (Context::retain(gpu)?, null_mut());
        // SAFETY: the pointer is valid for the call.
        let code = context.enter(|| Ok(unsafe { (context.driver.cuMemHostAlloc)(&mut start, len, 0) }))?;
        context.driver.check(code, "pin the staging buffers")?;
        Ok(Self { context, address: start.expose_provenance() })
    }

    pub(in crate::gpu) fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        if self.context.origin.is_current() {
            // SAFETY: the allocation is ours.
            let _ = self.context.enter(|| Ok(unsafe { (self.context.driver.cuMemFreeHost)(self.start().cast()) }));
        }
    }
}
