//! `cci_connection_t`: the struct that C holds, and an endpoint's table of those.
//!
//! The Rust connection's context is the address of the C one, so that an event needs no look-up. That address is
//! also the *key* in the table.

use std::cell::UnsafeCell;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ffi::c_void;
use std::mem::{self, offset_of};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use fabricci::DisconnectReason;
use parking_lot::Mutex;

use crate::abi;
use crate::ffi::{Object, ObjectHeader, Result, Tag};
use crate::status::Status;

/// Programs disconnect while they hold events that point to the struct, so this many structs outlive their
/// disconnect. More cost memory, and with fewer a held event dangles sooner.
const MAX_RETIRED: usize = 1024;

#[repr(C)]
pub struct Connection {
    /// Written only before the program first sees it, under the table's lock.
    public: UnsafeCell<abi::PublicConnection>,
    tag: Tag,
    pub endpoint: *const c_void,
    inner: OnceLock<fabricci::Connection>,
}

const _: () = assert!(offset_of!(Connection, tag) + size_of::<Tag>() == size_of::<ObjectHeader>());

impl Object for Connection {
    const TAG: Tag = Tag::from_be_bytes(*b"connects");
}

// SAFETY: nothing in it changes once the program has it.
unsafe impl Send for Connection {}
// SAFETY: as above.
unsafe impl Sync for Connection {}

impl Connection {
    #[inline(always)]
    pub fn inner(&self) -> Result<&fabricci::Connection> {
        self.inner.get().ok_or(Status::EINVAL)
    }

    pub fn key(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }
}

/// What the endpoint knows of one connection. The two times can be read after the peer has gone, unlike those
/// of the Rust connection.
pub struct Entry {
    object: Arc<Connection>,
    context: u64,
    pub send_timeout: Option<Duration>,
    pub keepalive: Option<Duration>,
    /// Why the connection has ended, and when its keepalive then expires.
    end: Option<DisconnectReason>,
    expires_at: Option<Instant>,
}

#[derive(Default)]
pub struct Table {
    live: HashMap<u64, Entry>,
    retired: VecDeque<Arc<Connection>>,
    /// The ended connections whose keepalives are running. The endpoint's timer is set for the earliest.
    expiries: BTreeSet<(Instant, u64)>,
}

impl Table {
    pub fn entry(&mut self, key: u64) -> Result<&mut Entry> {
        self.live.get_mut(&key).ok_or(Status::DISCONNECTED)
    }

    pub fn set_all_keepalives(&mut self, endpoint: &fabricci::Endpoint, time: Option<Duration>) -> Result {
        let keys: Vec<u64> = self.live.keys().copied().collect();
        keys.into_iter().try_for_each(|key| self.set_keepalive(endpoint, key, time))
    }

    /// A keepalive event is how a CCI program learns that a peer has gone. If the peer failed, the keepalive expires at
    /// once. A peer that closed in order only counts as silent, so the keepalive expires after its `time`.
    pub fn set_keepalive(&mut self, endpoint: &fabricci::Endpoint, key: u64, time: Option<Duration>) -> Result {
        let entry = self.entry(key)?;
        entry.keepalive = time;
        let Some(end) = entry.end else { return Ok(()) };
        let left_in_order = matches!(end, DisconnectReason::Closed | DisconnectReason::CutShort);
        let expires_at = time.map(|time| Instant::now() + if left_in_order { time } else { Duration::ZERO });
        if let Some(earlier) = mem::replace(&mut entry.expires_at, expires_at) {
            self.expiries.remove(&(earlier, key));
        }
        self.expiries.extend(expires_at.map(|time| (time, key)));
        Ok(endpoint.wake_at(self.expiries.first().map(|&(time, _)| time), 0)?)
    }

    pub fn note_end(&mut self, endpoint: &fabricci::Endpoint, key: u64, reason: DisconnectReason) {
        let Some(entry) = self.live.get_mut(&key) else { return };
        entry.end = Some(reason);
        let keepalive = entry.keepalive;
        let _ = self.set_keepalive(endpoint, key, keepalive);
    }

    /// Expires the earliest keepalive of an ended connection, if it is due, and returns that connection's key.
    pub fn expire_due(&mut self, endpoint: &fabricci::Endpoint) -> Option<u64> {
        let &(_, key) = self.expiries.first().filter(|(time, _)| *time <= Instant::now())?;
        self.expire(endpoint, key)
    }

    /// Turns a connection's keepalive off, and returns `key` if it was on.
    pub fn expire(&mut self, endpoint: &fabricci::Endpoint, key: u64) -> Option<u64> {
        self.live.get(&key)?.keepalive?;
        self.set_keepalive(endpoint, key, None).ok().map(|()| key)
    }

    /// Forgets a connection that the program has disconnected, but keeps its struct for a while.
    pub fn retire(&mut self, endpoint: &fabricci::Endpoint, key: u64) -> Result {
        self.expire(endpoint, key);
        self.retired.push_back(self.live.remove(&key).ok_or(Status::DISCONNECTED)?.object);
        if self.retired.len() > MAX_RETIRED {
            self.retired.pop_front();
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Connections {
    pub table: Mutex<Table>,
    /// How many structs are not yet filled in.
    opening: AtomicUsize,
}

impl Connections {
    /// Adds a struct that is not yet filled in, and returns its key. Only `Endpoint::begin_connection` may call this.
    pub fn begin(&self, endpoint: *const c_void, inner: &fabricci::Endpoint, context: *const c_void) -> Result<u64> {
        // SAFETY: all zeros is a valid value.
        let public = UnsafeCell::new(unsafe { mem::zeroed() });
        let object = Arc::new(Connection { public, tag: Connection::TAG, endpoint, inner: OnceLock::new() });
        // SAFETY: nobody else has it yet. Programs read the padding, which a move need not keep.
        unsafe { object.public.get().write_bytes(0, 1) };
        let key = object.key();
        let mut table = self.table.lock();
        let (send_timeout, keepalive) = (inner.send_timeout()?, inner.keepalive()?);
        let context = context as u64;
        table.live.insert(key, Entry { object, context, send_timeout, keepalive, end: None, expires_at: None });
        self.opening.fetch_add(1, Ordering::Relaxed);
        Ok(key)
    }

    /// Undoes `begin`, and returns the program's context.
    pub fn abandon(&self, key: u64) -> u64 {
        self.opening.fetch_sub(1, Ordering::Release);
        self.table.lock().live.remove(&key).map_or(0, |entry| entry.context)
    }

    /// Fills the struct in, once. Returns the program's context, unless the program has disconnected.
    #[cold]
    pub fn establish(&self, inner: &fabricci::Connection) -> Option<u64> {
        let table = self.table.lock();
        let Entry { object, context, .. } = table.live.get(&inner.context())?;
        if object.inner.get().is_none() {
            // SAFETY: no event has shown the struct yet, and the lock keeps other pollers out.
            let public = unsafe { &mut *object.public.get() };
            public.max_send_size = inner.max_send_size() as u32;
            public.endpoint = object.endpoint;
            public.attribute = abi::attribute_to_c(inner.attribute());
            public.context = *context as *const c_void;
            object.inner.get_or_init(|| inner.clone());
            // Pairs with the acquire load in `to_c`.
            self.opening.fetch_sub(1, Ordering::Release);
        }
        Some(*context)
    }

    /// The struct to name in an event. Another thread may have taken the connection's first event and not yet
    /// have filled the struct in, in which case this one does.
    #[inline(always)]
    pub fn to_c(&self, inner: &fabricci::Connection) -> *const c_void {
        if self.opening.load(Ordering::Acquire) != 0 {
            self.establish(inner);
        }
        inner.context() as *const c_void
    }
}
