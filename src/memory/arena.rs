//! The sparse file that holds an endpoint's allocated regions, so that any number cost one descriptor.
//!
//! Offsets are never reused. A peer that was frozen in mid-copy can therefore only touch pages that nobody owns. A file
//! that has reached the limit on a file's size is followed by a new one, and lasts as long as its regions do.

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

#[derive(Default)]
pub(crate) struct Arena {
    file: Option<Arc<OwnedFd>>,
    /// How many files there have been, and how far the latest is used.
    files: u64,
    end: u64,
}

/// A page that says whether the region is open, and then the region's pages.
pub(crate) struct Plot {
    file: Arc<OwnedFd>,
    file_number: u64,
    offset: u64,
    mapping: Mapping,
    origin: Origin,
}

/// The size of the plot for a region of `len` bytes.
pub(crate) fn plot_size(len: usize) -> Option<usize> {
    len.checked_next_multiple_of(page_size())?.checked_add(page_size())
}

impl Arena {
    pub(crate) fn allocate(&mut self, len: usize) -> Result<Plot> {
        let size = plot_size(len).ok_or(Errno::NOMEM)?;
        // The kernel refuses private memory that it could never supply, but not shared memory.
        drop(Mapping::private(size)?);
        let grown = self.file.clone().map(|file| mapping::grow(file.as_fd(), self.end + size as u64).map(|()| file));
        let file = match grown {
            None | Some(Err(Errno::FBIG)) => {
                let file = mapping::memory_file("fabricci-regions")?;
                mapping::grow(file.as_fd(), size as u64)?;
                (self.files, self.end) = (self.files + 1, 0);
                Arc::clone(self.file.insert(Arc::new(file)))
            }
            Some(grown) => grown?,
        };
        let offset = self.end;
        self.end += size as u64;
        let mapping = Mapping::shared(file.as_fd(), offset, size)?;
        Ok(Plot { file, file_number: self.files, offset, mapping, origin: Origin::current() })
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

    /// Its file, with that file's number among the arena's.
    pub(crate) fn file(&self) -> (u64, BorrowedFd<'_>) {
        (self.file_number, self.file.as_fd())
    }

    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }
}

impl Drop for Plot {
    fn drop(&mut self) {
        if self.origin.is_current() {
            self.mapping.free_pages(0..self.mapping.len());
        }
    }
}
