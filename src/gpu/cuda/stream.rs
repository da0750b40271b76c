//! A stream of our own, and the copies that it makes.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use super::bindings::*;
use super::context::CurrentContext;
use crate::error::Result;

const COPY: &str = "copy between a GPU and the host";

/// Copies between addresses of any kind, in the form that the driver takes.
#[derive(Default)]
pub(in crate::gpu) struct Copies {
    targets: Vec<u64>,
    sources: Vec<u64>,
    lens: Vec<usize>,
}

impl Copies {
    pub(in crate::gpu) fn push(&mut self, target: u64, source: u64, len: usize) {
        self.targets.push(target);
        self.sources.push(source);
        self.lens.push(len);
    }

    fn have_overlapping_targets(&self) -> bool {
        let mut targets: Vec<_> = self.targets.iter().zip(&self.lens).collect();
        targets.sort_unstable();
        targets.windows(2).any(|pair| pair[0].0 + *pair[0].1 as u64 > *pair[1].0)
    }
}

/// It waits for no other stream, not even the default one.
pub(in crate::gpu) struct CudaStream<'a> {
    driver: &'a Driver,
    raw: CUstream,
}

impl<'a> CudaStream<'a> {
    pub(in crate::gpu) fn new(context: &'a CurrentContext<'_>) -> Result<Self> {
        let (driver, mut raw) = (context.driver, null_mut());
        // SAFETY: the pointer is valid for the call.
        driver.check(unsafe { (driver.cuStreamCreate)(&mut raw, CU_STREAM_NON_BLOCKING) }, "create a CUDA stream")?;
        Ok(Self { driver, raw })
    }

    /// Queues copies, which take effect as if in order. After an error some of them may be under way.
    ///
    /// # Safety
    /// Their ranges must stay valid until [`wait`](Self::wait) returns.
    pub(in crate::gpu) unsafe fn copy(&self, copies: &mut Copies) -> Result<()> {
        // The copies of one call run in any order.
        // SAFETY: passed on to our caller.
        if copies.lens.len() > 1 && !copies.have_overlapping_targets() && unsafe { self.copy_at_once(copies) } {
            return Ok(());
        }
        (0..copies.lens.len()).try_for_each(|at| {
            let (target, source, len) = (copies.targets[at], copies.sources[at], copies.lens[at]);
            // SAFETY: passed on to our caller.
            self.driver.check(unsafe { (self.driver.cuMemcpyAsync)(target, source, len, self.raw) }, COPY)
        })
    }

    /// Returns false if the driver is older than CUDA 12.8, or refuses.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn copy_at_once(&self, copies: &mut Copies) -> bool {
        let (to, from, lens) = (copies.targets.as_mut_ptr(), copies.sources.as_mut_ptr(), copies.lens.as_mut_ptr());
        let mut order = CUmemcpyAttributes { srcAccessOrder: CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, ..Default::default() };
        let count = copies.lens.len();
        // SAFETY: the three lists have this length, and the one set of attributes applies from their first entry on.
        unsafe {
            match (self.driver.cuMemcpyBatchAsync_v2, self.driver.cuMemcpyBatchAsync) {
                (Some(batch), _) => batch(to, from, lens, count, &mut order, &mut 0, 1, self.raw) == CUDA_SUCCESS,
                (_, Some(batch)) => {
                    batch(to, from, lens, count, &mut order, &mut 0, 1, &mut 0, self.raw) == CUDA_SUCCESS
                }
                (None, None) => false,
            }
        }
    }

    /// # Safety
    /// The range must be the GPU's, and free to be written.
    pub(super) unsafe fn zero(&self, address: u64, len: usize) -> Result<()> {
        // SAFETY: passed on to our caller.
        let code = unsafe { (self.driver.cuMemsetD8Async)(address, 0, len, self.raw) };
        self.driver.check(code, "zero a GPU's memory")?;
        self.wait()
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
