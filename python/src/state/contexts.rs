//! The objects that the program gave as contexts, each kept until the event that gives it back.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::peers::{Key, Peer};
use crate::memory::KeepAlive;
use crate::threads::lock;

/// A context, with what its event will need.
pub struct EventContext {
    pub object: Py<PyAny>,
    /// For a `Send` event: its connection, which counts this as a reference, and the operation's buffer or region.
    pub operation: Option<(Arc<Peer>, Option<KeepAlive>)>,
}

/// Contexts by the connection of their `Send` event (`None` for other events), and then by their own key. It is locked
/// only with the GIL. Nothing is dropped under the lock, so the methods give what they remove to the caller.
#[derive(Default)]
pub struct Contexts(Mutex<FxHashMap<Option<Key>, FxHashMap<Key, EventContext>>>);

impl Contexts {
    pub fn insert(&self, key: Key, context: EventContext) {
        let connection = context.operation.as_ref().map(|(peer, _)| peer.key());
        lock(&self.0).entry(connection).or_default().insert(key, context);
    }

    pub fn remove(&self, connection: Option<Key>, key: Key) -> Option<EventContext> {
        let mut all = lock(&self.0);
        let contexts = all.get_mut(&connection)?;
        let context = contexts.remove(&key);
        if contexts.is_empty() {
            all.remove(&connection);
        }
        context
    }

    pub fn take_for_connection(&self, connection: Key) -> impl Sized + use<> {
        lock(&self.0).remove(&Some(connection))
    }

    pub fn take_all(&self) -> impl Sized + use<> {
        std::mem::take(&mut *lock(&self.0))
    }
}
