//! Regions in a GPU's memory.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use bytes::Bytes;

use super::region::{Owner, check_len};
use super::{Endpoint, Region};
use crate::error::{Error, Result};
use crate::gpu::{self, Allocation, BUFFER_LEN, Batch, Context, Copier, CopyTo, Gpu, GpuKind};
use crate::memory::{Access, Backing, Extent};

/// A range of a GPU's memory that the program owns, for [`Endpoint::register_gpu`].
#[derive(Clone, Copy, Debug)]
#[must_use = "this only describes memory: give it to Endpoint::register_gpu"]
pub struct GpuMemory {
    kind: GpuKind,
    address: u64,
    len: usize,
    stream: Option<usize>,
}

impl GpuMemory {
    /// `len` bytes at a `CUdeviceptr`, such as `cudaMalloc` gives. They may be any part of one allocation.
    pub fn cuda(address: u64, len: usize) -> Self {
        Self { kind: GpuKind::Cuda, address, len, stream: None }
    }

    /// Has registration wait for the work that is queued on a stream, such as the kernel that fills the memory. For
    /// CUDA it is a `CUstream` or `cudaStream_t`: 1 is the legacy default stream, and 2 the calling thread's.
    pub fn after_stream(self, stream: usize) -> Self {
        Self { stream: Some(stream), ..self }
    }
}

impl Endpoint {
    /// Makes a region of the program's memory on a GPU. It serves at either end of any RMA, and peers need no GPU.
    ///
    /// A kernel that is launched after an RMA's completion, or after its completion message, sees the bytes. RMA waits
    /// for no stream, so kernels that use its ranges must have finished before it starts, or before the peer is told to
    /// start it. The calling thread's current context stays as it is.
    ///
    /// ```no_run
    /// use fabricci::{Access, Endpoint, GpuMemory};
    ///
    /// # let (address, len) = (0, 0);
    /// let endpoint = Endpoint::bind("tcp://0.0.0.0:0")?;
    /// // SAFETY: the allocation is freed only after the region is dropped.
    /// let cache = unsafe { endpoint.register_gpu(GpuMemory::cuda(address, len), Access::Write) }?;
    /// # Ok::<_, fabricci::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Unavailable`] without a driver. [`Error::InvalidArgument`] if the address is not a GPU's, or the range
    /// reaches past its allocation or has a hole.
    ///
    /// # Safety
    /// The memory must stay allocated until the region is deregistered or dropped, or the endpoint is dropped. A stream
    /// must be live during this call.
    pub unsafe fn register_gpu(&self, memory: GpuMemory, access: Access) -> Result<Region> {
        let GpuMemory { kind, address, len, stream } = memory;
        self.shared().check_process()?;
        check_len(len)?;
        let start = NonNull::new(std::ptr::without_provenance_mut(address as usize));
        let start = start.ok_or_else(|| Error::invalid("cannot register a null pointer"))?;
        let gpu = gpu::locate(kind, address, len)?;
        let context = Context::retain(gpu)?;
        context.check_mapped(address, len)?;
        context.synchronise_copies_into(address)?;
        if let Some(stream) = stream {
            // SAFETY: the caller vouches for the stream.
            unsafe { context.wait_for_stream(stream) }?;
        }
        let backing = Backing::Gpu(start, self.shared().copier(gpu)?);
        // SAFETY: the caller keeps the range valid until the region, or its endpoint, has retired it and drained the
        // copier.
        unsafe { Region::new(self.shared(), backing, len, access) }
    }

    /// Allocates a zeroed region on a GPU. It is like a [registered](Self::register_gpu) one, and frees its memory when
    /// it is dropped. [`Region::as_ptr`] gives the address for kernels.
    ///
    /// ```no_run
    /// use fabricci::{Access, Endpoint, GpuKind};
    ///
    /// let gpu = fabricci::gpus(GpuKind::Cuda)?[0];
    /// let region = Endpoint::bind("sm://")?.allocate_gpu(gpu, 1 << 30, Access::ReadWrite)?;
    /// # Ok::<_, fabricci::Error>(())
    /// ```
    pub fn allocate_gpu(&self, gpu: Gpu, len: usize, access: Access) -> Result<Region> {
        self.shared().check_process()?;
        check_len(len)?;
        let allocation = Allocation::zeroed(gpu, len)?;
        let memory = GpuMemory { kind: gpu.kind, address: allocation.address(), len, stream: None };
        // SAFETY: the region keeps the allocation until it is deregistered.
        Ok(unsafe { self.register_gpu(memory, access) }?.owning(Owner::Gpu(allocation)))
    }
}

impl Region {
    /// The GPU whose memory it is, if any.
    pub fn gpu(&self) -> Option<Gpu> {
        self.memory().gpu()
    }

    pub(super) fn copy_to_gpu(&self, copier: &Arc<Copier>, offset: usize, bytes: &[u8]) -> Result<()> {
        (offset..).step_by(BUFFER_LEN).zip(bytes.chunks(BUFFER_LEN)).try_for_each(|(at, piece)| {
            let mut batch = self.batch(copier)?;
            batch.room()[..piece.len()].copy_from_slice(piece);
            self.copy(copier, batch, (at, piece.len()), CopyTo::Gpu).map(drop)
        })
    }

    pub(super) fn copy_from_gpu(&self, copier: &Arc<Copier>, offset: usize, bytes: &mut [u8]) -> Result<()> {
        (offset..).step_by(BUFFER_LEN).zip(bytes.chunks_mut(BUFFER_LEN)).try_for_each(|(at, piece)| {
            let copied = self.copy(copier, self.batch(copier)?, (at, piece.len()), CopyTo::Host)?;
            piece.copy_from_slice(&copied[..piece.len()]);
            Ok(())
        })
    }

    fn batch(&self, copier: &Arc<Copier>) -> Result<Batch> {
        self.shared().check_process().and_then(|()| copier.batch(true))
    }

    /// The batch is sent under the lock, so that a deregistration either stops it or waits for it.
    fn copy(&self, copier: &Copier, mut batch: Batch, (at, len): (usize, usize), towards: CopyTo) -> Result<Bytes> {
        let extent = Extent { offset: at as u64, len: len as u64 };
        let receipt = self.shared().locked(|| self.memory().add_to(&mut batch, extent).then(|| batch.send(towards)))?;
        copier.drain();
        receipt.outcome().cloned().unwrap_or(Err(Error::Closed))
    }
}
