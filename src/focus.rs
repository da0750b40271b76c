//! A table with one entry in focus, which the hot path reaches with a single comparison.
//!
//! Any other use of the table ends the focus. So what was checked about the entry when it came into focus stays true
//! for as long as it is found there, except for what the hot path itself changes.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use slab::Slab;

/// No entry may be focused under this key.
const NOTHING: u64 = u64::MAX;

pub(crate) struct Table<T> {
    slab: Slab<T>,
    key: Cell<u64>,
    /// Unless `key` is `NOTHING`, an entry of `slab`, which has not been touched since.
    entry: NonNull<T>,
}

// SAFETY: the pointer is into the slab's heap memory, which moves with it.
unsafe impl<T: Send> Send for Table<T> {}

impl<T> Table<T> {
    pub(crate) fn new() -> Self {
        Self { slab: Slab::new(), key: Cell::new(NOTHING), entry: NonNull::dangling() }
    }

    /// Brings the entry at `index` into focus under `key`, if there is one and `prepare` agrees.
    #[inline(always)]
    pub(crate) fn focus(&mut self, key: u64, index: usize, prepare: impl FnOnce(&mut T) -> bool) -> bool {
        self.blur();
        let Some(entry) = self.slab.get_mut(index) else { return false };
        let agreed = prepare(entry);
        if agreed {
            self.entry = entry.into();
            self.key.set(key);
        }
        agreed
    }

    #[inline(always)]
    pub(crate) fn blur(&self) {
        self.key.set(NOTHING);
    }

    #[inline(always)]
    pub(crate) fn in_focus(&mut self, key: u64) -> Option<&mut T> {
        if self.key.get() != key || key == NOTHING {
            return None;
        }
        // SAFETY: see `entry`. The result borrows the table, so nothing else reaches the slab while it lives.
        Some(unsafe { self.entry.as_mut() })
    }
}

impl<T> Deref for Table<T> {
    type Target = Slab<T>;

    #[inline(always)]
    fn deref(&self) -> &Slab<T> {
        self.blur();
        &self.slab
    }
}

impl<T> DerefMut for Table<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Slab<T> {
        self.blur();
        &mut self.slab
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_in_focus_under_its_key_until_the_table_is_used() {
        let mut table = Table::new();
        let index = table.insert(1);
        assert!(table.in_focus(NOTHING).is_none() && !table.focus(7, index + 1, |_| true));
        assert!(!table.focus(7, index, |_| false) && table.in_focus(7).is_none());
        assert!(table.focus(7, index, |_| true) && table.in_focus(8).is_none());
        *table.in_focus(7).unwrap() = 2;
        assert_eq!(table[index], 2);
        assert!(table.in_focus(7).is_none());
        assert!(table.focus(7, index, |_| true));
        table.remove(index);
        assert!(table.in_focus(7).is_none());
    }
}
