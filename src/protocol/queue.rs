//! The queue that events and operations wait in.
//!
//! Unlike a `VecDeque` it lets an item be written and read where it lies. Moving a freshly written item through the
//! stack stalls the CPU's store forwarding, which costs more than all the rest of a small message.

use std::ops::{Index, IndexMut};

/// A ring of places. A vacant one holds an item that owns nothing.
#[derive(Default)]
pub(super) struct Queue<T> {
    items: Vec<T>,
    head: usize,
    len: usize,
}

impl<T> Queue<T> {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    fn place(&self, at: usize) -> usize {
        let place = self.head + at;
        if place >= self.items.len() { place - self.items.len() } else { place }
    }

    pub(super) fn get_mut(&mut self, at: usize) -> Option<&mut T> {
        (at < self.len).then(|| &mut self[at])
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let (wrapped, first) = self.items.split_at_mut(self.head);
        first.iter_mut().chain(wrapped).take(self.len)
    }

    #[inline(always)]
    pub(super) fn front_mut(&mut self) -> Option<&mut T> {
        if self.len == 0 { None } else { self.items.get_mut(self.head) }
    }

    /// Passes over the first item, which must by now own nothing.
    #[inline(always)]
    pub(super) fn advance(&mut self) {
        self.len -= 1;
        // Starting again at the front keeps a short queue in the same few cache lines.
        self.head = if self.len == 0 || self.head + 1 == self.items.len() { 0 } else { self.head + 1 };
    }

    /// Frees all but `places` places of an empty queue.
    pub(super) fn shrink_to(&mut self, places: usize) {
        if self.is_empty() {
            self.items.truncate(places);
            self.items.shrink_to_fit();
        }
    }
}

impl<T: Default> Queue<T> {
    /// Makes the item only once its place is known, so that it is written straight there.
    #[inline(always)]
    pub(super) fn push_with(&mut self, make: impl FnOnce() -> T) {
        if self.len == self.items.len() {
            self.grow();
        }
        let place = self.place(self.len);
        let vacant = &mut self.items[place];
        std::mem::forget(std::mem::replace(vacant, make()));
        self.len += 1;
    }

    pub(super) fn push_back(&mut self, item: T) {
        self.push_with(|| item);
    }

    #[cold]
    fn grow(&mut self) {
        let more = (self.len / 2).max(32);
        self.items.rotate_left(std::mem::take(&mut self.head));
        self.items.reserve_exact(more);
        self.items.resize_with(self.len + more, T::default);
    }

    pub(super) fn pop_front(&mut self) -> Option<T> {
        let item = std::mem::take(self.front_mut()?);
        self.advance();
        Some(item)
    }
}

impl<T> Index<usize> for Queue<T> {
    type Output = T;

    fn index(&self, at: usize) -> &T {
        assert!(at < self.len);
        &self.items[self.place(at)]
    }
}

impl<T> IndexMut<usize> for Queue<T> {
    fn index_mut(&mut self, at: usize) -> &mut T {
        assert!(at < self.len);
        let place = self.place(at);
        &mut self.items[place]
    }
}
