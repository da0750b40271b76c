//! A table of boxed entries, whose keys are reused.
//!
//! It is a `Slab<Box<T>>` with a look-up of half the instructions, which the hot path makes several times a message.

use std::ops::{Index, IndexMut};

pub(crate) struct Table<T> {
    entries: Vec<Option<Box<T>>>,
    vacant: Vec<usize>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> Table<T> {
    #[inline(always)]
    pub(crate) fn get(&self, key: usize) -> Option<&T> {
        self.entries.get(key)?.as_deref()
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, key: usize) -> Option<&mut T> {
        self.entries.get_mut(key)?.as_deref_mut()
    }

    /// The key that the next entry will have.
    pub(crate) fn vacant_key(&self) -> usize {
        self.vacant.last().copied().unwrap_or(self.entries.len())
    }

    pub(crate) fn insert(&mut self, entry: T) -> usize {
        let key = self.vacant_key();
        if self.vacant.pop().is_none() {
            self.entries.push(None);
        }
        self.entries[key] = Some(Box::new(entry));
        key
    }

    pub(crate) fn remove(&mut self, key: usize) {
        self.entries[key].take().expect("the key is in use");
        self.vacant.push(key);
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.len() == self.vacant.len()
    }

    /// Every key is below this.
    pub(crate) fn key_limit(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.entries.iter().enumerate().filter_map(|(key, entry)| Some((key, entry.as_deref()?)))
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (usize, &mut T)> {
        self.entries.iter_mut().enumerate().filter_map(|(key, entry)| Some((key, entry.as_deref_mut()?)))
    }
}

impl<T> Index<usize> for Table<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, key: usize) -> &T {
        self.get(key).expect("the key is in use")
    }
}

impl<T> IndexMut<usize> for Table<T> {
    #[inline(always)]
    fn index_mut(&mut self, key: usize) -> &mut T {
        self.get_mut(key).expect("the key is in use")
    }
}
