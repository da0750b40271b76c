//! A buffer of the program's in which a message may land.
#![allow(unsafe_code)]

use std::ops::Range;

use super::{Destination, Span};

/// It is touched only under the endpoint's lock while it is posted, and otherwise only by the call that posted it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PostedBuffer {
    start: *mut u8,
    len: usize,
}

// SAFETY: the pointer is to plain bytes, which one thread at a time touches.
unsafe impl Send for PostedBuffer {}
// SAFETY: as above.
unsafe impl Sync for PostedBuffer {}

impl PostedBuffer {
    /// # Safety
    /// The range must be writable, and nothing else may use it, for as long as any copy of the result is used.
    pub(crate) unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    fn start_of(self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len);
        self.start.wrapping_add(range.start)
    }

    pub(crate) fn destination(&self, range: Range<usize>) -> Destination<'_> {
        // SAFETY: the range is within the buffer.
        unsafe { Destination::from_raw(self.start_of(&range), range.len()) }
    }

    pub(crate) fn span(&self, range: Range<usize>) -> Span<'_> {
        // SAFETY: the range is within the buffer.
        unsafe { Span::from_raw(self.start_of(&range), range.len()) }
    }
}
