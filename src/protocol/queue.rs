//! The queue that events and operations wait in.
//!
//! Unlike a `VecDeque` it is one slice, and lets an item be written and read where it lies. Moving a freshly written
//! item through the stack stalls the CPU's store forwarding, which costs more than all the rest of a small message.

use std::ops::{Deref, DerefMut};

/// The items from `head` on. Those before it own nothing.
pub(super) struct Queue<T> {
    items: Vec<T>,
    head: usize,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { items: Vec::new(), head: 0 }
    }
}

impl<T> Queue<T> {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.items.len() - self.head
    }

    /// An empty queue always starts again at the front, which keeps a short one in the same few cache lines.
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    #[inline(always)]
    pub(super) fn front_mut(&mut self) -> Option<&mut T> {
        self.items.get_mut(self.head)
    }

    /// Passes over the first item, which must by now own nothing.
    #[inline(always)]
    pub(super) fn advance(&mut self) {
        self.head += 1;
        if self.head == self.items.len() {
            self.head = 0;
            // This spares a look at each item for something to drop.
            std::mem::forget(self.items.drain(..));
            self.items.clear();
        }
    }

    /// How many pushes need no call to the allocator or to `memmove`.
    #[inline(always)]
    pub(super) fn room(&self) -> usize {
        self.items.capacity() - self.items.len()
    }

    /// Makes the item only once its place is known, so that it is written straight there.
    #[inline(always)]
    pub(super) fn push_with(&mut self, make: impl FnOnce() -> T) {
        while self.room() == 0 {
            self.make_place();
        }
        self.items.push(make());
    }

    pub(super) fn push_back(&mut self, item: T) {
        self.push_with(|| item);
    }

    /// Leaves enough room that items are seldom moved, without doubling the memory of a long queue.
    #[cold]
    #[inline(never)]
    fn make_place(&mut self) {
        self.items.drain(..std::mem::take(&mut self.head));
        let len = self.items.len();
        let wanted = (2 * len).clamp(16, 4096).max(len / 3);
        if self.room() < wanted {
            self.items.reserve_exact(wanted + wanted / 2);
        }
    }

    /// Frees the places beyond `places` that are not in use.
    pub(super) fn shrink_to(&mut self, places: usize) {
        self.items.shrink_to(places);
    }
}

impl<T: Default> Queue<T> {
    pub(super) fn pop_front(&mut self) -> Option<T> {
        let item = std::mem::take(self.front_mut()?);
        self.advance();
        Some(item)
    }
}

impl<T> Deref for Queue<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.items[self.head..]
    }
}

impl<T> DerefMut for Queue<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.items[self.head..]
    }
}
