//! The queue of events.
//!
//! Unlike a `VecDeque` it lets an item be written and read where it lies. Moving a freshly written item through the
//! stack stalls the CPU's store forwarding, which costs more than all the rest of a small message.

use super::hub::{Id, Item, Notice};

const SMALLEST: usize = 256;

pub(super) struct Queue {
    items: Vec<Item>,
    head: usize,
    len: usize,
}

fn blank() -> Item {
    Item { id: Id::NONE, notice: Notice::Writable }
}

impl Queue {
    pub(super) fn new() -> Self {
        Self { items: std::iter::repeat_with(blank).take(SMALLEST).collect(), head: 0, len: 0 }
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub(super) fn push_back(&mut self, item: Item) {
        if self.len == self.items.len() {
            self.grow();
        }
        let at = self.head + self.len;
        let at = if at >= self.items.len() { at - self.items.len() } else { at };
        // A vacant place owns nothing, so there is nothing to drop.
        std::mem::forget(std::mem::replace(&mut self.items[at], item));
        self.len += 1;
    }

    #[cold]
    fn grow(&mut self) {
        self.items.rotate_left(std::mem::take(&mut self.head));
        self.items.reserve_exact(self.len / 2);
        self.items.resize_with(self.len + self.len / 2, blank);
    }

    #[inline(always)]
    pub(super) fn front_mut(&mut self) -> Option<&mut Item> {
        if self.len == 0 { None } else { self.items.get_mut(self.head) }
    }

    /// Passes over the first item, which must by now own nothing.
    #[inline(always)]
    pub(super) fn advance(&mut self) {
        self.len -= 1;
        // Starting again at the front keeps a short queue in the same few cache lines.
        self.head = if self.len == 0 || self.head + 1 == self.items.len() { 0 } else { self.head + 1 };
    }

    pub(super) fn pop_front(&mut self) -> Option<Item> {
        let item = std::mem::replace(self.front_mut()?, blank());
        self.advance();
        Some(item)
    }
}
