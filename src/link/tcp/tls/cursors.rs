//! Copies between records, which are contiguous, and the lists of ranges that a read or a write is given.

use crate::memory::{Destination, Span};

/// What a read has filled of its destinations.
pub(super) struct Output<'a, 'b> {
    destinations: &'a mut [Destination<'b>],
    /// The first destination with room, and how much of it is filled.
    next: usize,
    offset: usize,
    pub(super) len: usize,
    pub(super) room: usize,
}

impl<'a, 'b> Output<'a, 'b> {
    pub(super) fn new(destinations: &'a mut [Destination<'b>]) -> Self {
        Self { room: destinations.iter().map(Destination::len).sum(), destinations, next: 0, offset: 0, len: 0 }
    }

    /// Copies as much as fits the next destination, and returns that length.
    pub(super) fn put(&mut self, bytes: &[u8]) -> usize {
        let destination = &mut self.destinations[self.next];
        let len = destination.write_at(self.offset, bytes);
        (self.offset, self.len, self.room) = (self.offset + len, self.len + len, self.room - len);
        if self.offset == destination.len() {
            (self.next, self.offset) = (self.next + 1, 0);
        }
        len
    }
}

/// What a write has yet to take of its parts.
pub(super) struct Input<'a> {
    parts: std::slice::Iter<'a, Span<'a>>,
    part: Span<'a>,
}

impl<'a> Input<'a> {
    pub(super) fn new(parts: &'a [Span<'a>]) -> Self {
        Self { parts: parts.iter(), part: [][..].into() }
    }

    /// Copies as much as fits `target`, and returns that length.
    pub(super) fn take(&mut self, target: &mut [u8]) -> usize {
        let mut len = 0;
        loop {
            let first;
            (first, self.part) = self.part.split(self.part.len().min(target.len() - len)).expect("within the part");
            first.copy_to(&mut target[len..]);
            len += first.len();
            let next = if len < target.len() { self.parts.next() } else { None };
            let Some(&next) = next else { return len };
            self.part = next;
        }
    }
}
