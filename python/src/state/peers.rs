//! An endpoint's connections, which live whether or not the program has an object for them.
//!
//! Nothing is dropped under the table's lock, since that may call the library or a finalizer.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use fabricci::{Counters, DisconnectReason, Inbox};
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::errors::{ended, peer_name};
use crate::threads::lock;
use crate::waiting::when_ready;

/// The number that we give the library as a context: of a connection, or of a call that an event will report.
pub type Key = u64;

/// Limits on the ended connections that have no Python object and were never read. The latest are kept, in case the
/// program starts to take events. Larger limits hold more memory, and smaller ones drop unread messages sooner.
const MAX_KEPT_CONNECTIONS: usize = 1024;
const MAX_KEPT_BYTES: u64 = 16 << 20;

/// The connection to one peer, as all its Python objects share it.
pub struct Peer {
    pub connection: fabricci::Connection,
    /// Made by the first `recv`.
    inbox: OnceLock<Inbox>,
    /// Why it ended, unless this program closed it, and its last counters.
    end: OnceLock<(Option<DisconnectReason>, Counters)>,
    /// Counts the connection's Python objects, and the pending `Send` events, which will each make one.
    references: AtomicUsize,
    /// A callback is waiting for the connection to end.
    is_watched: AtomicBool,
}

impl Peer {
    pub fn key(&self) -> Key {
        self.connection.context()
    }

    /// `None` if the connection is closed, or its end was taken as an event.
    pub fn inbox(&self, _: Python<'_>) -> Option<&Inbox> {
        self.inbox.get().or_else(|| self.connection.inbox().ok().map(|inbox| self.inbox.get_or_init(|| inbox)))
    }

    /// Remembers what `handle` knows of the end, which the library is about to forget.
    pub fn note_end(&self, handle: &fabricci::Connection) {
        let _ = self.end.set((handle.end_reason(), handle.counters().unwrap_or_default()));
    }

    pub fn counters(&self) -> fabricci::Result<Counters> {
        self.end.get().map_or_else(|| self.connection.counters(), |end| Ok(end.1))
    }

    /// `None` while it is open. An end has no reason if this program closed the connection.
    pub fn end_reason(&self) -> Option<Option<DisconnectReason>> {
        self.end.get().map(|end| end.0).or_else(|| self.connection.end_reason().map(Some))
    }

    /// The error that says why the connection ended, or `None` while it is open.
    pub fn end_error(&self) -> Option<PyErr> {
        self.end_reason().map(|reason| ended(&self.connection, reason))
    }

    pub fn add_reference(&self) {
        self.references.fetch_add(1, SeqCst);
    }
}

/// A connect has its entry from the start, since another thread may take the connection's first event before it returns.
pub type Entry = Arc<OnceLock<Arc<Peer>>>;

#[derive(Default)]
pub struct Peers {
    table: Mutex<Table>,
    takes_events: AtomicBool,
}

#[derive(Default)]
struct Table {
    entries: FxHashMap<Key, Entry>,
    /// The ended connections that are kept for events, oldest first, with the bytes that each received.
    kept: VecDeque<(Key, u64)>,
    kept_bytes: u64,
}

/// Gives the peer of an entry, first making it from `connection` if the entry is empty.
pub fn fill(entry: &Entry, connection: &fabricci::Connection) -> Arc<Peer> {
    Arc::clone(entry.get_or_init(|| {
        let (inbox, end, references, is_watched) = Default::default();
        Arc::new(Peer { connection: connection.clone(), inbox, end, references, is_watched })
    }))
}

impl Peers {
    pub fn reserve(&self, key: Key) -> Entry {
        Arc::clone(lock(&self.table).entries.entry(key).or_default())
    }

    pub fn add(&self, connection: &fabricci::Connection) -> Arc<Peer> {
        fill(&self.reserve(connection.context()), connection)
    }

    /// The peer of an event, unless that has been removed.
    pub fn find(&self, connection: &fabricci::Connection) -> Option<Arc<Peer>> {
        lock(&self.table).entries.get(&connection.context()).map(|entry| fill(entry, connection))
    }

    pub fn remove(&self, key: Key) -> Option<Entry> {
        lock(&self.table).entries.remove(&key)
    }

    pub fn disconnect(&self, peer: &Peer) {
        peer.note_end(&peer.connection);
        peer.connection.disconnect();
        self.remove(peer.key());
    }

    pub fn clear(&self) {
        let table = std::mem::take(&mut *lock(&self.table));
        drop(table);
    }

    pub fn note_event_taker(&self) {
        if !self.takes_events.load(SeqCst) {
            self.takes_events.store(true, SeqCst);
        }
    }

    /// Undoes [`Peer::add_reference`]. With the last one gone, the peer's unread messages are freed at its end.
    pub fn drop_reference(self: &Arc<Self>, peer: &Arc<Peer>) {
        peer.references.fetch_sub(1, SeqCst);
        if self.is_unreachable(peer) && peer.end.get().is_none() && !peer.is_watched.swap(true, SeqCst) {
            let (peers, peer) = (Arc::clone(self), Arc::clone(peer));
            when_ready(peer.connection.end_readiness(), move || peers.forget_if_unreachable(&peer));
        }
    }

    /// Whether the program has no object for the peer, and so far no way to get one from an event.
    fn is_unreachable(&self, peer: &Peer) -> bool {
        peer.references.load(SeqCst) == 0 && (peer.inbox.get().is_some() || !self.takes_events.load(SeqCst))
    }

    fn forget_if_unreachable(&self, peer: &Peer) {
        peer.is_watched.store(false, SeqCst);
        if !self.is_unreachable(peer) {
            return;
        }
        if peer.inbox.get().is_some() {
            return self.disconnect(peer);
        }
        let Ok(counters) = peer.counters() else { return };
        let evicted = lock(&self.table).keep(peer.key(), counters.bytes_received);
        for peer in evicted.iter().filter_map(|entry| entry.get()) {
            let messages = peer.counters().unwrap_or_default().messages_received;
            if messages != 0 {
                tracing::warn!(
                    peer = peer_name(&peer.connection),
                    messages,
                    "dropped the messages of an ended connection that nothing refers to"
                );
            }
            self.disconnect(peer);
        }
    }
}

impl Table {
    /// Keeps an ended connection for events, and gives the older entries that no longer fit.
    fn keep(&mut self, key: Key, bytes: u64) -> Vec<Entry> {
        self.kept.push_back((key, bytes));
        self.kept_bytes += bytes;
        let mut evicted = Vec::new();
        while (self.kept.len() > MAX_KEPT_CONNECTIONS || self.kept_bytes > MAX_KEPT_BYTES)
            && let Some((key, bytes)) = self.kept.pop_front()
        {
            self.kept_bytes -= bytes;
            evicted.extend(self.entries.remove(&key));
        }
        evicted
    }
}
