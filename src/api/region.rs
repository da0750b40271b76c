//! Memory that RMA can reach.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fmt, slice};

use bytes::Bytes;

use crate::error::{Error, Result};
use crate::gpu::Allocation;
use crate::memory::{Access, Backing, Direction, Extent, Memory, Span};
use crate::os::random;
use crate::protocol::RemoteHandle;
use crate::runtime::Shared;

/// Copies run under the endpoint's lock, so that none races with another of our threads. This bounds how long.
const COPY_STEP: usize = 1 << 20;
/// The longest pause between looks at an adapter that still has a region. Longer delays a deregistration, and shorter
/// takes the lock from other threads more often.
const LONGEST_PAUSE: Duration = Duration::from_millis(1);
/// When that wait is logged. Sooner would report a healthy adapter's retries, and later leaves a hang unexplained.
const ADAPTER_PATIENCE: Duration = Duration::from_secs(60);

/// Memory that RMA can reach, from [`Endpoint::allocate`](crate::Endpoint::allocate), [`adopt`](crate::Endpoint::adopt), [`share`](crate::Endpoint::share) or
/// [`register`](crate::Endpoint::register), or on a GPU from [`register_gpu`](crate::Endpoint::register_gpu) or
/// [`allocate_gpu`](crate::Endpoint::allocate_gpu), or of several of those from [`join`](crate::Endpoint::join). Dropping it deregisters it.
///
/// A peer may write it at any moment, so it gives out no safe slices. Bytes that are copied while a write
/// lands may be a mix of old and new.
pub struct Region {
    shared: Arc<Shared>,
    memory: Arc<Memory>,
    handle: RemoteHandle,
    /// Dropped after the region is deregistered.
    owner: Option<Owner>,
    /// It has been revoked, and no GPU's copy uses it any more.
    is_drained: AtomicBool,
}

/// What holds the program's memory, if the region does.
pub(super) enum Owner {
    Vec(Vec<u8>),
    Bytes(#[expect(dead_code)] Bytes),
    Gpu(#[expect(dead_code)] Allocation),
    Parts(Vec<Region>),
}

pub(super) fn check_len(len: usize) -> Result<()> {
    Error::check_size("region", len, isize::MAX as usize / 2)
}

impl Region {
    /// # Safety
    /// As for [`Memory::new`].
    pub(super) unsafe fn new(shared: &Arc<Shared>, backing: Backing, len: usize, access: Access) -> Result<Self> {
        // SAFETY: passed on to our caller.
        let memory = Arc::new(unsafe { Memory::new(backing, len, access, random()? | 1) });
        let secret = random()?;
        let handle = shared.enter()?.protocol.register(&memory, secret)?;
        Ok(Self { shared: Arc::clone(shared), memory, handle, owner: None, is_drained: AtomicBool::new(false) })
    }

    pub(super) fn owning(mut self, owner: Owner) -> Self {
        self.owner = Some(owner);
        self
    }

    /// What a peer needs to reach this region.
    pub fn handle(&self) -> RemoteHandle {
        self.handle
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What peers may do with it.
    pub fn access(&self) -> Access {
        self.memory.access()
    }

    /// Checks that the endpoint's adapter reads and writes this GPU memory by itself. If not, the region still works, and
    /// its bytes are staged through the host's memory.
    ///
    /// # Errors
    /// [`Error::Unavailable`] says why it does not.
    pub fn gpu_direct(&self) -> Result<()> {
        let what = "direct access to this region";
        self.memory.gpu_direct().map_err(|reason| Error::Unavailable { what: what.into(), reason: reason.into() })
    }

    /// Copies `bytes` into the region at `offset`. On a GPU this waits for the copy, but for no stream of the program's.
    pub fn copy_in(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.check_writable()?;
        self.check_range(offset, bytes.len())?;
        if let Some(copier) = self.memory.copier() {
            return self.copy_to_gpu(copier, offset, bytes);
        }
        self.in_steps(offset, bytes.len(), Direction::Write, |start, step| {
            // SAFETY: `in_steps` gives a valid range of this length. `ptr::copy` allows for `bytes` being an `as_slice` of
            // another part of this region.
            unsafe { std::ptr::copy(bytes[step.clone()].as_ptr(), start, step.len()) }
        })
    }

    /// Fills `bytes` from the region at `offset`. On a GPU this waits for the copy, but for no stream of the program's.
    pub fn copy_out(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.check_range(offset, bytes.len())?;
        if let Some(copier) = self.memory.copier() {
            return self.copy_from_gpu(copier, offset, bytes);
        }
        self.in_steps(offset, bytes.len(), Direction::Read, |start, step| {
            // SAFETY: `in_steps` gives a valid range of this length.
            unsafe { Span::from_raw(start, step.len()) }.copy_to(&mut bytes[step]);
        })
    }

    /// Calls `copy` for each step through a range that is within bounds, with the step's address and its place in the range.
    fn in_steps(
        &self,
        offset: usize,
        len: usize,
        direction: Direction,
        mut copy: impl FnMut(*mut u8, Range<usize>),
    ) -> Result<()> {
        let failed = || Error::System {
            action: "copy a region's bytes".into(),
            reason: "the file that it maps is cut short, unreadable or on a full disk".into(),
        };
        let mut done = 0;
        while done < len {
            let step = || {
                let rest = Extent { offset: (offset + done) as u64, len: (len - done).min(COPY_STEP) as u64 };
                let (buffer, Extent { offset, len }) = self.memory.first_buffer(rest);
                copy(buffer.to_touch(offset as usize, len as usize, direction)?, done..done + len as usize);
                Some(len as usize)
            };
            done += self.shared.locked(|| self.memory.is_usable().then(step))?.ok_or_else(failed)?;
        }
        Ok(())
    }

    /// Copies the whole region out.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len()];
        self.copy_out(0, &mut bytes).map(|()| bytes)
    }

    /// [Deregisters](Self::deregister) the region and gives its bytes, which from then on nothing else touches. An
    /// [adopted](crate::Endpoint::adopt) vector comes back itself, always. Any other region is copied just before, so a
    /// write that is under way may be missing.
    pub fn into_vec(mut self) -> Result<Vec<u8>> {
        match self.owner.take_if(|owner| matches!(owner, Owner::Vec(_))) {
            Some(Owner::Vec(bytes)) => {
                drop(self);
                Ok(bytes)
            }
            _ => self.to_vec(),
        }
    }

    /// The address of its first byte, which for a [GPU's](Self::gpu) region the processor must not touch. In a
    /// [joined](crate::Endpoint::join) region, only the first part follows that address.
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.start()
    }

    /// Borrows its bytes.
    ///
    /// # Panics
    /// They are a GPU's, or the region is a [joined](crate::Endpoint::join) one.
    ///
    /// # Safety
    /// Nothing may write the region while the slice lives: no peer, no unfinished read, and no `copy_in`.
    pub unsafe fn as_slice(&self) -> &[u8] {
        // SAFETY: the memory lives as long as we do, and the caller rules out writers.
        unsafe { slice::from_raw_parts(self.host_address(), self.len()) }
    }

    /// Borrows its bytes for writing.
    ///
    /// # Panics
    /// They are a GPU's, or the region is a [joined](crate::Endpoint::join) one.
    ///
    /// # Safety
    /// The region must not be a [shared](crate::Endpoint::share) one. No peer and no unfinished RMA may use it while the slice lives. A write that failed because the peer
    /// was leaving counts as unfinished until that connection's `Disconnected` event.
    pub unsafe fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: the memory lives as long as we do, and the caller rules out other users.
        unsafe { slice::from_raw_parts_mut(self.host_address(), self.len()) }
    }

    fn host_address(&self) -> *mut u8 {
        assert!(self.gpu().is_none(), "a GPU's memory cannot be borrowed as a slice: use copy_in and copy_out");
        assert!(!self.memory.is_joined(), "a joined region cannot be borrowed as a slice: use copy_in and copy_out");
        self.as_ptr()
    }

    /// Makes the handle stale, without waiting for any peer. For the program's own memory, our own operations that still
    /// use it fail, and once this returns nothing writes it. Allocated memory lives on until they complete.
    /// For a GPU's memory it waits for the copies that are in flight, and on `efa` and `cxi` for the transfers that our
    /// adapter has begun. Other threads can use the endpoint meanwhile.
    pub fn deregister(self) {}

    /// [Deregisters](Self::deregister) it, but keeps its memory until it is dropped: for a region that others still
    /// refer to. Once this returns no peer writes it, not even one that was frozen in mid-copy. A second call does nothing.
    pub fn revoke(&self) {
        self.withdraw();
        self.evict_writers();
    }

    fn parts(&self) -> &[Self] {
        if let Some(Owner::Parts(parts)) = &self.owner { parts } else { &[] }
    }

    fn evict_writers(&self) {
        self.memory.evict_writers();
        self.parts().iter().for_each(Self::evict_writers);
    }

    fn withdraw(&self) {
        // The parts go first, so that nothing sent after our own deregistration relies on their shared pages.
        self.parts().iter().for_each(Self::withdraw);
        let mut is_releasing = false;
        self.shared.if_open(|protocol| {
            protocol.deregister(self.handle);
            is_releasing = protocol.is_releasing(&self.memory);
        });
        if is_releasing {
            self.await_adapter();
        }
        if let Some(copier) = self.memory.copier().filter(|_| !self.is_drained.load(Ordering::Acquire)) {
            copier.drain();
            self.is_drained.store(true, Ordering::Release);
        }
    }

    /// Waits, without the lock, for as long as an adapter may touch the memory. To give up would be to give it back.
    #[cold]
    fn await_adapter(&self) {
        let (start, mut is_releasing, mut has_warned) = (Instant::now(), true, false);
        while std::mem::take(&mut is_releasing) {
            let waited = start.elapsed();
            if waited > ADAPTER_PATIENCE && !std::mem::replace(&mut has_warned, true) {
                tracing::error!("a deregistration still waits for an RMA that the adapter neither finishes nor fails");
            }
            std::thread::sleep((waited / 8).min(LONGEST_PAUSE));
            self.shared.if_open(|protocol| is_releasing = protocol.is_releasing(&self.memory));
        }
    }

    /// Whether it has yet to be revoked.
    pub(super) fn is_open(&self) -> Result<bool> {
        Ok(self.shared.enter()?.protocol.has_region(self.handle))
    }

    pub(super) fn shared(&self) -> &Shared {
        &self.shared
    }

    pub(crate) fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    pub(crate) fn belongs_to(&self, endpoint: &Arc<Shared>) -> bool {
        Arc::ptr_eq(&self.shared, endpoint)
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.memory.is_read_only() {
            return Err(Error::invalid("the local region is read-only, as it comes from Endpoint::share"));
        }
        Ok(())
    }

    pub(crate) fn check_range(&self, offset: usize, len: usize) -> Result<()> {
        if self.memory.contains(offset as u64, len as u64) {
            return Ok(());
        }
        let size = self.len();
        Err(Error::invalid(format!("{len} bytes at offset {offset} are out of the bounds of a local region of {size}")))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.withdraw();
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.len()).field("access", &self.access()).finish_non_exhaustive()
    }
}
