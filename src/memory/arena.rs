//! The one sparse file that holds an endpoint's allocated regions, so that any number cost one descriptor.
//!
//! Offsets are never reused. A peer that was frozen in mid-copy can therefore only touch pages that nobody owns.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::io::{Errno, Result};
use rustix::param::page_size;

use crate::os::mapping::{self, Mapping};
use crate::os::process::Origin;

/// A plot's first word is its region's key, which is odd, then this, and zero once its pages are freed.
const CLOSED: u64 = 2;

pub(crate) struct Arena {
    file: Arc<OwnedFd>,
    end: u64,
}

/// A page that says whether the region is open, and then the region's pages.
pub(crate) struct Plot {
    file: Arc<OwnedFd>,
    offset: u64,
    mapping: Mapping,
    origin: Origin,
}

/// The size of the plot for a region of `len` bytes.
pub(crate) fn plot_size(len: usize) -> Option<usize> {
    len.checked_next_multiple_of(page_size())?.checked_add(page_size())
}

impl Arena {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self { file: Arc::new(mapping::memory_file("fabricci-regions")?), end: 0 })
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub(crate) fn allocate(&mut self, len: usize) -> Result<Plot> {
        let size = plot_size(len).ok_or(Errno::NOMEM)?;
        // The kernel refuses private memory that it could never supply, but not shared memory.
        drop(Mapping::private(size)?);
        let offset = self.end;
        mapping::grow(self.file(), offset + size as u64)?;
        self.end += size as u64;
        let mapping = Mapping::shared(self.file(), offset, size)?;
        Ok(Plot { file: Arc::clone(&self.file), offset, mapping, origin: Origin::current() })
    }
}

impl Plot {
    /// Lets in the peers that hold `key`, and returns the region's first byte.
    pub(super) fn open(&self, key: u64) -> NonNull<u8> {
        self.mapping.word(0).store(key, Ordering::SeqCst);
        self.mapping.start().map_addr(|start| start.saturating_add(page_size()))
    }

    pub(super) fn close(&self) {
        self.mapping.word(0).store(CLOSED, Ordering::SeqCst);
    }

    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }
}

impl Drop for Plot {
    fn drop(&mut self) {
        if self.origin.is_current() {
            mapping::free_pages(self.file.as_fd(), self.offset, self.mapping.len());
        }
    }
}
