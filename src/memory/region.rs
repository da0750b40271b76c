//! The memory behind a region, as the protocol and the links see it.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Plot, Span};
use crate::error::{Error, Result};
use crate::os::mapping::Mapping;

/// What peers may do with a region. Its owner may always use it as the local side of an RMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// Nothing.
    Local,
    /// Read it.
    Read,
    /// Write it.
    Write,
    /// Read and write it.
    ReadWrite,
}

/// Which way an RMA moves bytes, seen from the side that starts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

impl Access {
    pub(crate) fn allows(self, direction: Direction) -> bool {
        matches!(
            (self, direction),
            (Self::ReadWrite, _) | (Self::Read, Direction::Read) | (Self::Write, Direction::Write)
        )
    }
}

/// Who owns a region's pages.
pub(crate) enum Backing {
    /// The caller, until deregistration.
    Borrowed(NonNull<u8>),
    Private(Mapping),
    /// Pages that same-host peers can map.
    Shared(Plot),
}

impl Backing {
    pub(crate) fn private(len: usize) -> Result<Self> {
        Mapping::private(len).map(Self::Private).map_err(|error| Error::os(format!("allocate {len} bytes"), error))
    }
}

/// A region's bytes. Borrowed ones are touched only under the endpoint's lock, or through their `Region`,
/// so that none is touched after [`retire`](Self::retire).
pub(crate) struct Memory {
    start: NonNull<u8>,
    len: usize,
    access: Access,
    key: u64,
    /// Equal to `key` while operations may use the bytes. A same-host peer reads it after copying from us.
    usable: AtomicU64,
    backing: Backing,
}

// SAFETY: the pointer is to plain bytes that are only ever copied, which any thread may do.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// `key` is random and not zero.
    ///
    /// # Safety
    /// The backing must hold `len` bytes, and a borrowed one must stay valid until `retire`.
    pub(crate) unsafe fn new(backing: Backing, len: usize, access: Access, key: u64) -> Self {
        let start = match &backing {
            Backing::Borrowed(start) => *start,
            Backing::Private(mapping) => mapping.start(),
            Backing::Shared(plot) => plot.open(key),
        };
        Self { start, len, access, key, usable: AtomicU64::new(key), backing }
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn access(&self) -> Access {
        self.access
    }

    /// Tells this region from every other.
    pub(crate) fn key(&self) -> u64 {
        self.key
    }

    pub(crate) fn backing(&self) -> &Backing {
        &self.backing
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        matches!(self.backing, Backing::Borrowed(_))
    }

    pub(crate) fn is_usable(&self) -> bool {
        self.usable.load(Ordering::Relaxed) != 0
    }

    pub(crate) fn usable_word(&self) -> &AtomicU64 {
        &self.usable
    }

    /// Shuts same-host peers out. Borrowed bytes also become unusable to our own operations.
    pub(crate) fn retire(&self) {
        match &self.backing {
            Backing::Borrowed(_) => _ = self.usable.swap(0, Ordering::SeqCst),
            Backing::Private(_) => {}
            Backing::Shared(plot) => plot.close(),
        }
    }

    pub(crate) fn contains(&self, offset: u64, len: u64) -> bool {
        offset.checked_add(len).is_some_and(|end| end <= self.len as u64)
    }

    /// The address of a range, unless it is out of bounds or the memory is no longer usable.
    pub(crate) fn at(&self, offset: usize, len: usize) -> Option<*mut u8> {
        (self.is_usable() && self.contains(offset as u64, len as u64)).then(|| self.start().wrapping_add(offset))
    }

    pub(crate) fn span(&self, offset: usize, len: usize) -> Option<Span<'_>> {
        // SAFETY: `at` checked that the range is ours and still valid.
        self.at(offset, len).map(|start| unsafe { Span::from_raw(start, len) })
    }

    pub(crate) fn piece(self: &Arc<Self>, offset: usize, len: usize) -> Option<Piece<'_>> {
        self.at(offset, len).map(|start| Piece { memory: self, start, len })
    }

    /// Copies bytes in. They must not come from this memory.
    #[must_use]
    pub(crate) fn store(&self, offset: usize, bytes: Span<'_>) -> bool {
        // SAFETY: `at` checked that the range is ours and still valid.
        self.at(offset, bytes.len()).map(|start| unsafe { bytes.copy_to_raw(start) }).is_some()
    }
}

/// A checked range of a region.
#[derive(Clone, Copy)]
pub(crate) struct Piece<'a> {
    memory: &'a Arc<Memory>,
    start: *mut u8,
    len: usize,
}

impl<'a> Piece<'a> {
    pub(crate) fn memory(self) -> &'a Arc<Memory> {
        self.memory
    }

    pub(crate) fn start(self) -> *mut u8 {
        self.start
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    pub(crate) fn span(self) -> Span<'a> {
        // SAFETY: `at` checked that the range is the region's and still valid.
        unsafe { Span::from_raw(self.start, self.len) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the word is ours. The write is volatile because only another process can see it.
        unsafe { self.usable.as_ptr().write_volatile(0) }
    }
}
