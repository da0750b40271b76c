//! Lets several channels share one object, such as a peer's mapped file, for as long as any of them holds it.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use rustix::io::Result;

pub(super) struct WeakCache<K, T>(HashMap<K, Weak<T>>);

impl<K: Hash + Eq, T> WeakCache<K, T> {
    pub(super) fn new() -> Self {
        Self(HashMap::new())
    }

    pub(super) fn get_or_make(&mut self, key: K, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        if let Some(known) = self.0.get(&key).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let made = Arc::new(make()?);
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, known| known.strong_count() != 0);
            // So that the next scan is far off, however few entries this one has removed.
            self.0.reserve(self.0.len());
        }
        self.0.insert(key, Arc::downgrade(&made));
        Ok(made)
    }
}
