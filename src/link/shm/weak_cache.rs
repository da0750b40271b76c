//! What we make of the files that peers send, made once however many connections bring the same file.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use rustix::io::Result;

use crate::os::mapping;

pub(super) struct SharedFiles<T>(HashMap<(u64, u64), Weak<T>>);

impl<T> Default for SharedFiles<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> SharedFiles<T> {
    /// What `make` gives must keep the file in existence, or another could come to have its identity.
    pub(super) fn open(&mut self, file: OwnedFd, make: impl FnOnce(OwnedFd) -> Result<T>) -> Result<Arc<T>> {
        let identity = mapping::identity(file.as_fd())?;
        if let Some(known) = self.0.get(&identity).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let made = Arc::new(make(file)?);
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, known| known.strong_count() != 0);
        }
        self.0.insert(identity, Arc::downgrade(&made));
        Ok(made)
    }
}
