//! The host's buffers that bytes pass through on their way to or from a GPU.
#![allow(unsafe_code)]

use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::os::mapping::Mapping;

/// A longer buffer overlaps less with the network, and a shorter one pays a copy's fixed cost more often.
pub(crate) const BUFFER_LEN: usize = 512 << 10;
/// More lock more of the host's memory, and with fewer, more copies go through ordinary pages.
const PINNED_BUFFERS: usize = 128;

/// The buffers that a copier pins.
pub(super) struct PinnedPool {
    pub(super) pages: Mapping,
    /// The numbers of the free buffers. The one used last is taken next, since it may still be in the cache.
    free: Mutex<Vec<usize>>,
}

impl PinnedPool {
    pub(super) fn new() -> Result<Arc<Self>> {
        let pages = allocate(PINNED_BUFFERS * BUFFER_LEN)?;
        // After a fork, a write of ours must not move us off the pages that the GPU knows.
        pages.keep_from_children();
        Ok(Arc::new(Self { pages, free: Mutex::new((0..PINNED_BUFFERS).rev().collect()) }))
    }

    /// Nobody ever waits for the pool. Whoever finds it empty, or has had its share, gets ordinary pages, which the
    /// driver copies more slowly.
    pub(super) fn take(self: &Arc<Self>, may_pin: bool) -> Result<StagingBuffer> {
        match may_pin.then(|| self.free.lock().pop()).flatten() {
            Some(number) => Ok(StagingBuffer::Pinned(Arc::clone(self), number)),
            None => allocate(BUFFER_LEN).map(StagingBuffer::Ordinary),
        }
    }
}

fn allocate(len: usize) -> Result<Mapping> {
    Mapping::private(len).map_err(|error| Error::os("allocate buffers for copies to and from a GPU", error))
}

pub(super) enum StagingBuffer {
    Pinned(Arc<PinnedPool>, usize),
    Ordinary(Mapping),
}

impl StagingBuffer {
    pub(super) fn start(&self) -> *mut u8 {
        match self {
            Self::Pinned(pool, number) => pool.pages.start().as_ptr().wrapping_add(number * BUFFER_LEN),
            Self::Ordinary(pages) => pages.start().as_ptr(),
        }
    }
}

impl AsRef<[u8]> for StagingBuffer {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the pages are mapped and ours alone. The copier owns a buffer while the GPU uses it.
        unsafe { std::slice::from_raw_parts(self.start(), BUFFER_LEN) }
    }
}

impl AsMut<[u8]> for StagingBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.start(), BUFFER_LEN) }
    }
}

impl Drop for StagingBuffer {
    fn drop(&mut self) {
        if let Self::Pinned(pool, number) = self {
            pool.free.lock().push(*number);
        }
    }
}
