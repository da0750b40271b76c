//! The host's buffers that bytes pass through on their way to or from a GPU.
#![allow(unsafe_code)]

use std::sync::Arc;

use parking_lot::Mutex;

use super::Gpu;
use super::cuda::PinnedMemory;
use crate::error::{Error, Result};
use crate::os::mapping::Mapping;

/// A longer buffer overlaps less with the network, and a shorter one pays a copy's fixed cost more often.
pub(crate) const BUFFER_LEN: usize = 512 << 10;
/// More lock more of the host's memory, and with fewer, more copies go through ordinary pages.
const PINNED_BUFFERS: usize = 128;

/// The buffers that a copier pins.
pub(super) struct PinnedPool {
    pages: PinnedMemory,
    /// The numbers of the free buffers. The one used last is taken next, since it may still be in the cache.
    free: Mutex<Vec<usize>>,
}

impl PinnedPool {
    pub(super) fn new(gpu: Gpu) -> Result<Arc<Self>> {
        let pages = PinnedMemory::allocate(gpu, PINNED_BUFFERS * BUFFER_LEN)?;
        Ok(Arc::new(Self { pages, free: Mutex::new((0..PINNED_BUFFERS).rev().collect()) }))
    }
}

pub(super) enum StagingBuffer {
    Pinned(Arc<PinnedPool>, usize),
    Ordinary(Mapping),
}

impl StagingBuffer {
    /// Nobody ever waits for the pool. Whoever has none, finds it empty or has had its share gets ordinary pages, which the
    /// driver copies more slowly.
    pub(super) fn take(pool: Option<Arc<PinnedPool>>) -> Result<Self> {
        let number = pool.as_ref().and_then(|pool| pool.free.lock().pop());
        match pool.zip(number) {
            Some((pool, number)) => Ok(Self::Pinned(pool, number)),
            None => Mapping::private(BUFFER_LEN)
                .map(Self::Ordinary)
                .map_err(|error| Error::os("allocate a buffer for copies to and from a GPU", error)),
        }
    }

    pub(super) fn start(&self) -> *mut u8 {
        match self {
            Self::Pinned(pool, number) => pool.pages.start().wrapping_add(number * BUFFER_LEN),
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
