//! `cci_connection_t`: its life from connect to disconnect, and sending on it.
//!
//! The Rust connection's context is the address of the C one, so that an event needs no look-up.

use std::cell::UnsafeCell;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io::IoSlice;
use std::mem::{self, offset_of};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use fabricci::{Completion, DisconnectReason, Error, MAX_PAYLOAD};
use parking_lot::Mutex;

use crate::abi;
use crate::endpoint::Endpoint;
use crate::ffi::{self, Object, ObjectHeader, Result, Tag, guard};
use crate::status::Status;

/// Programs disconnect while they hold events that point to the struct, so this many outlive their end.
const MAX_RETIRED: usize = 1024;
/// `cci_sendv` gathers up to this many parts without allocating.
const INLINE_PARTS: usize = 16;

#[repr(C)]
pub struct Connection {
    /// Written only before the program first sees it, under the table's lock.
    public: UnsafeCell<abi::Connection>,
    tag: Tag,
    endpoint: *const Endpoint,
    inner: OnceLock<fabricci::Connection>,
}

const _: () = assert!(offset_of!(Connection, tag) + size_of::<Tag>() == size_of::<ObjectHeader>());

impl Object for Connection {
    const TAG: Tag = Tag(u64::from_be_bytes(*b"connects"));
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

    pub fn endpoint(&self) -> &Endpoint {
        // SAFETY: the endpoint owns us.
        unsafe { &*self.endpoint }
    }

    pub fn key(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }
}

/// What the endpoint knows of one connection. The times outlive the peer, which the Rust connection's do not.
pub struct Entry {
    object: Arc<Connection>,
    context: u64,
    pub send_timeout: Option<Duration>,
    pub keepalive: Option<Duration>,
    /// Why the connection has ended, and when that trips its keepalive.
    end: Option<DisconnectReason>,
    expires_at: Option<Instant>,
}

#[derive(Default)]
pub struct Table {
    pub live: HashMap<u64, Entry>,
    retired: VecDeque<Arc<Connection>>,
    /// The ended connections whose keepalives are running. The endpoint's timer is set for the first.
    expiries: BTreeSet<(Instant, u64)>,
}

impl Table {
    /// A keepalive is how a CCI program learns that a peer has gone. One that is known to have failed trips it at once,
    /// and one that left in order is just silent from then on.
    pub fn set_keepalive(&mut self, endpoint: &fabricci::Endpoint, key: u64, time: Option<Duration>) -> Result {
        let entry = self.live.get_mut(&key).ok_or(Status::DISCONNECTED)?;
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

    /// The first ended connection whose keepalive has run out.
    pub fn first_expired(&self) -> Option<u64> {
        self.expiries.first().filter(|(time, _)| *time <= Instant::now()).map(|&(_, key)| key)
    }

    /// Turns a connection's keepalive off, and says whether it was on.
    pub fn expire(&mut self, endpoint: &fabricci::Endpoint, key: u64) -> bool {
        self.live.get(&key).is_some_and(|entry| entry.keepalive.is_some())
            && self.set_keepalive(endpoint, key, None).is_ok()
    }
}

#[derive(Default)]
pub struct Connections {
    pub table: Mutex<Table>,
    /// How many structs are not yet filled in.
    opening: AtomicUsize,
}

impl Connections {
    /// Makes the struct for a connect or an accept, and returns the context to give that call.
    pub fn begin(&self, endpoint: &Endpoint, context: *const c_void) -> Result<u64> {
        // SAFETY: all zeros is a valid value.
        let public = UnsafeCell::new(unsafe { mem::zeroed() });
        let object = Arc::new(Connection { public, tag: Connection::TAG, endpoint, inner: OnceLock::new() });
        // SAFETY: nobody else has it yet. Programs read the padding, which a move need not keep.
        unsafe { object.public.get().write_bytes(0, 1) };
        let key = object.key();
        let mut table = self.table.lock();
        let (send_timeout, keepalive) = (endpoint.inner.send_timeout()?, endpoint.inner.keepalive()?);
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
            public.endpoint = object.endpoint.cast();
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

    fn retire(&self, endpoint: &fabricci::Endpoint, key: u64) -> Result {
        let mut table = self.table.lock();
        table.expire(endpoint, key);
        let entry = table.live.remove(&key).ok_or(Status::DISCONNECTED)?;
        table.retired.push_back(entry.object);
        if table.retired.len() > MAX_RETIRED {
            table.retired.pop_front();
        }
        Ok(())
    }
}

fn connect_timeout(timeout: Option<libc::timeval>) -> Result<Duration> {
    let Some(timeout) = timeout else { return Ok(Duration::MAX) };
    match (u64::try_from(timeout.tv_sec), u64::try_from(timeout.tv_usec)) {
        (Ok(seconds), Ok(micros)) => Ok(Duration::from_secs(seconds).saturating_add(Duration::from_micros(micros))),
        _ => Err(Status::EINVAL),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_connect(
    endpoint: *const c_void,
    uri: *const c_char,
    data: *const u8,
    len: u32,
    attribute: c_uint,
    context: *const c_void,
    _flags: c_int,
    timeout: *const libc::timeval,
) -> Status {
    guard(|| {
        if len as usize > MAX_PAYLOAD {
            return Err(Status::EINVAL);
        }
        // SAFETY: the header's conditions.
        let (endpoint, uri, data, timeout) = unsafe {
            (ffi::object::<Endpoint>(endpoint)?, ffi::text(uri)?, ffi::array(data, len as usize)?, ffi::read(timeout))
        };
        let (attribute, timeout) = (abi::attribute_from_c(attribute)?, connect_timeout(timeout.ok())?);
        let key = endpoint.connections.begin(endpoint, context)?;
        endpoint.inner.connect(&uri, data, attribute, key, Some(timeout)).map_err(|error| {
            endpoint.connections.abandon(key);
            let unknown_host = matches!(error, Error::Unreachable { .. });
            let status = Status::from(error);
            if unknown_host { Status::EADDRNOTAVAIL } else { status }
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_disconnect(connection: *const c_void) -> Status {
    guard(|| {
        // SAFETY: the header's conditions.
        let connection = unsafe { ffi::object::<Connection>(connection)? };
        connection.inner()?.disconnect();
        connection.endpoint().connections.retire(&connection.endpoint().inner, connection.key())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_send(
    connection: *const c_void,
    data: *const u8,
    len: u32,
    context: *const c_void,
    flags: c_int,
) -> Status {
    guard(|| {
        // SAFETY: the header's conditions.
        let (connection, data) = unsafe { (ffi::object::<Connection>(connection)?, ffi::array(data, len as usize)?) };
        let inner = connection.inner()?;
        match abi::completion(context, flags) {
            Completion::Event(context) => Ok(inner.send(data, context)?),
            Completion::Silent(context) => Ok(inner.send_silent(data, context)?),
            _ => send_blocking(inner, data),
        }
    })
}

#[inline(never)]
fn send_blocking(inner: &fabricci::Connection, data: &[u8]) -> Result {
    // Another thread may disconnect during the wait, and the struct may then be freed.
    Ok(inner.clone().send_blocking(data)?)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_sendv(
    connection: *const c_void,
    parts: *const libc::iovec,
    count: u32,
    context: *const c_void,
    flags: c_int,
) -> Status {
    guard(|| {
        // SAFETY: the header's conditions.
        let (connection, parts) = unsafe { (ffi::object::<Connection>(connection)?, ffi::array(parts, count as _)?) };
        let inner = connection.inner()?;
        let (mut few, mut many) = ([IoSlice::new(&[]); INLINE_PARTS], Vec::new());
        let slices = few.get_mut(..parts.len()).unwrap_or_else(|| {
            many.resize(parts.len(), IoSlice::new(&[]));
            &mut many
        });
        for (slice, part) in slices.iter_mut().zip(parts) {
            if part.iov_len > inner.max_send_size() {
                return Err(Status::EMSGSIZE);
            }
            // SAFETY: the header's conditions.
            *slice = IoSlice::new(unsafe { ffi::array(part.iov_base.cast(), part.iov_len)? });
        }
        Ok(match abi::completion(context, flags) {
            Completion::Blocking => inner.clone().send_vectored(slices, Completion::Blocking),
            completion => inner.send_vectored(slices, completion),
        }?)
    })
}
