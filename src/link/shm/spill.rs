//! The shared pages to which one end of a channel [spills](super::reference) the bodies of its references.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Result;

use crate::memory::Span;
use crate::os::mapping::{self, Mapping};

/// It bounds the bytes that wait to be pulled. More keeps a receiver busy while its sender wakes, and makes a revocation
/// copy more.
pub(super) const SPILL_LEN: usize = 1 << 20;

/// Its pages cost nothing until a body is spilled.
pub(super) struct SpillArea(Mapping);

impl SpillArea {
    /// Gives the sender's end, with the file that the receiver needs.
    pub(super) fn create() -> Result<(Self, OwnedFd)> {
        let file = mapping::memory_file("fabricci-spill")?;
        mapping::grow(file.as_fd(), SPILL_LEN as u64)?;
        Ok((Self::attach(file.as_fd())?, file))
    }

    pub(super) fn attach(file: BorrowedFd<'_>) -> Result<Self> {
        Mapping::shared(file, 0, SPILL_LEN).map(Self)
    }

    pub(super) fn write(&mut self, offset: usize, body: &[Span<'_>]) {
        assert!(offset + Span::total(body) <= SPILL_LEN);
        // SAFETY: the range is within the mapping, which no span of a sender's points into.
        unsafe { Span::join(body, self.0.start().as_ptr().add(offset)) };
    }

    /// `None` if the range is not within it.
    pub(super) fn read(&self, offset: u64, len: usize) -> Option<Span<'_>> {
        offset.checked_add(len as u64).filter(|&end| end <= SPILL_LEN as u64)?;
        // SAFETY: the range is within the mapping.
        Some(unsafe { Span::from_raw(self.0.start().as_ptr().add(offset as usize), len) })
    }

    pub(super) fn drop_pages(&self) {
        self.0.free_pages(0..SPILL_LEN);
    }
}
