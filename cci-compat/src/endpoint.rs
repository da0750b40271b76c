//! `cci_endpoint_t`, and what it owns.

use std::collections::HashMap;
use std::ffi::c_void;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use parking_lot::{Mutex, RwLock};

use crate::abi;
use crate::connection::{Connection, Connections};
use crate::event_pool::EventPool;
use crate::ffi::{Object, ObjectHeader, Result, Tag};

/// The fields are dropped in order: held requests are rejected, and then the endpoint lingers while the
/// registrations that its last operations use still stand.
#[repr(C)]
pub struct Endpoint {
    device: *const abi::PublicDevice,
    _padding: [usize; 3],
    tag: Tag,
    pub pool: EventPool,
    pub inner: fabricci::Endpoint,
    pub connections: Connections,
    /// Programs copy handles, so a registration is found by its 32 bytes and never by their address.
    pub registrations: Mutex<HashMap<abi::Handle, Arc<Registration>>>,
    /// Whether `CCI_RMA_RIGHTS=ignore` was set, which opens every registration to reads and writes.
    pub ignore_rights: bool,
    /// Only kept for the program to read back: receive buffers are made as they are needed.
    pub recv_buf_count: AtomicU32,
}

#[repr(C, align(8))]
pub struct Registration {
    pub handle: abi::Handle,
    /// Read-locked during `cci_rma`, so deregistration waits for a blocking call that uses it.
    pub region: RwLock<Option<fabricci::Region>>,
}

const _: () = assert!(offset_of!(Endpoint, tag) + size_of::<Tag>() == size_of::<ObjectHeader>());

impl Object for Endpoint {
    const TAG: Tag = Tag::from_be_bytes(*b"endpoint");
}

// SAFETY: the device never changes, and the pool and the connections guard their own memory.
unsafe impl Send for Endpoint {}
// SAFETY: as above.
unsafe impl Sync for Endpoint {}

impl Endpoint {
    pub fn new(device: *const abi::PublicDevice, inner: fabricci::Endpoint, ignore_rights: bool) -> Arc<Self> {
        Arc::new(Self {
            device,
            _padding: [0; 3],
            tag: Self::TAG,
            pool: EventPool::new(),
            inner,
            connections: Connections::default(),
            registrations: Mutex::default(),
            ignore_rights,
            recv_buf_count: AtomicU32::new(4096),
        })
    }

    /// Makes the struct for a connect or an accept, and returns the context to give that call.
    pub fn begin_connection(&self, context: *const c_void) -> Result<u64> {
        self.connections.begin(self.as_c(), &self.inner, context)
    }

    pub fn of(connection: &Connection) -> &Self {
        // SAFETY: `begin_connection` gave the connection the address of the endpoint that owns it.
        unsafe { &*connection.endpoint.cast() }
    }

    pub fn as_c(&self) -> *const c_void {
        std::ptr::from_ref(self).cast()
    }
}
