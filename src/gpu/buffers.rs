//! The host's buffers that bytes pass through on their way to or from a GPU.
#![allow(unsafe_code)]

use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::os::mapping::Mapping;

/// Long enough that a copy's fixed cost is small, and short enough that it overlaps with the network.
pub(crate) const BUFFER_LEN: usize = 512 << 10;
const PINNED_BUFFERS: usize = 128;

/// The buffers that a copier pins.
pub(super) struct PinnedPool {
    pub(super) pages: Mapping,
    /// Their numbers. The one used last is next, since it may still be in the cache.
    free: Mutex<Vec<usize>>,
}

impl PinnedPool {
    pub(super) fn new() -> Result<Arc<Self>> {
        let pages = Mapping::private(PINNED_BUFFERS * BUFFER_LEN).map_err(|error| Error::os(ALLOCATE, error))?;
        // After a fork, a write of ours must not move us off the pages that the GPU knows.
        pages.keep_from_children();
        Ok(Arc::new(Self { pages, free: Mutex::new((0..PINNED_BUFFERS).rev().collect()) }))
    }

    /// Nobody ever waits for the pool. Whoever finds it empty, or has had its share, gets ordinary pages, which the
    /// driver copies more slowly.
    pub(super) fn take(self: &Arc<Self>, may_pin: bool) -> Result<StagingBuffer> {
        match may_pin.then(|| self.free.lock().pop()).flatten() {
            Some(number) => Ok(StagingBuffer::Pinned(Arc::clone(self), number)),
            None => {
                Mapping::private(BUFFER_LEN).map(StagingBuffer::Ordinary).map_err(|error| Error::os(ALLOCATE, error))
            }
        }
    }
}

const ALLOCATE: &str = "allocate buffers for copies to and from a GPU";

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
