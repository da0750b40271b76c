//! The queue that operations and events wait in.
//!
//! Unlike a `VecDeque` it numbers its items, and has a push that calls no function. A stream of small messages is about
//! 7% slower on a `VecDeque`.

use std::ops::{ControlFlow, Range};

const SMALLEST: usize = 4;

pub(crate) struct Queue<T> {
    /// Its length is a power of two. An item is at its number modulo that length.
    items: Box<[T]>,
    first: u64,
    end: u64,
}

impl<T: Copy + Default> Default for Queue<T> {
    fn default() -> Self {
        Self { items: [T::default(); SMALLEST].into(), first: 0, end: 0 }
    }
}

impl<T: Copy + Default> Queue<T> {
    pub(super) fn len(&self) -> usize {
        (self.end - self.first) as usize
    }

    pub(super) fn is_empty(&self) -> bool {
        self.first == self.end
    }

    /// The numbers of the items that it holds.
    pub(super) fn numbers(&self) -> Range<u64> {
        self.first..self.end
    }

    fn index(&self, number: u64) -> usize {
        number as usize & self.items.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub(super) fn front(&self) -> Option<&T> {
        if self.is_empty() { None } else { self.items.get(self.index(self.first)) }
    }

    pub(super) fn back(&self) -> Option<&T> {
        self.numbers().next_back().map(|number| &self.items[self.index(number)])
    }

    pub(super) fn get_mut(&mut self, number: u64) -> Option<&mut T> {
        if self.numbers().contains(&number) { self.items.get_mut(self.index(number)) } else { None }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.numbers().map(|number| &self.items[self.index(number)])
    }

    pub(super) fn remove_first(&mut self) {
        debug_assert!(!self.is_empty());
        self.first += 1;
    }

    pub(super) fn remove_last(&mut self) {
        debug_assert!(!self.is_empty());
        self.end -= 1;
    }

    pub(super) fn has_capacity(&self) -> bool {
        self.len() < self.items.len()
    }

    /// Makes room for one more item.
    #[inline(always)]
    pub(super) fn reserve(&mut self) {
        if !self.has_capacity() {
            self.resize(2 * self.items.len());
        }
    }

    /// The caller must first have checked [`has_capacity`](Self::has_capacity), or called [`reserve`](Self::reserve).
    #[inline(always)]
    pub(super) fn push(&mut self, item: T) {
        debug_assert!(self.has_capacity());
        if let Some(place) = self.items.get_mut(self.index(self.end)) {
            *place = item;
        }
        self.end += 1;
    }

    /// Takes items off the front of `source` until `convert` breaks, and pushes what that makes of each.
    #[inline(always)]
    pub(super) fn move_from<S: Copy + Default>(
        &mut self,
        source: &mut Queue<S>,
        mut convert: impl FnMut(&S) -> ControlFlow<(), Option<T>>,
    ) {
        if self.len() + source.len() > self.items.len() {
            self.resize((self.len() + source.len()).next_power_of_two());
        }
        let (from, to, mut first, mut end) = (&source.items[..], &mut self.items[..], source.first, self.end);
        assert!(!from.is_empty() && !to.is_empty());
        while first != source.end
            && let ControlFlow::Continue(item) = convert(&from[first as usize & (from.len() - 1)])
        {
            if let Some(item) = item {
                to[end as usize & (to.len() - 1)] = item;
                end += 1;
            }
            first += 1;
        }
        (source.first, self.end) = (first, end);
    }

    /// Whether it has grown for a burst.
    pub(super) fn has_grown(&self) -> bool {
        self.items.len() > 8 * SMALLEST
    }

    pub(super) fn shrink(&mut self) {
        if self.has_grown() {
            self.resize(self.len().max(SMALLEST).next_power_of_two());
        }
    }

    #[cold]
    #[inline(never)]
    fn resize(&mut self, len: usize) {
        let mut items: Box<[T]> = vec![T::default(); len].into();
        self.numbers().zip(self.iter()).for_each(|(number, item)| items[number as usize % len] = *item);
        self.items = items;
    }
}
