//! `cci_endpoint_t`: opening one, and what it owns.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use crate::abi;
use crate::connection::Connections;
use crate::ffi::{self, Object, ObjectHeader, Out, Result, Tag, guard};
use crate::library::Library;
use crate::pool::EventPool;
use crate::rma::Registrations;
use crate::status::Status;

/// CCI's programs count on a send to a peer that takes nothing failing in the end.
const SEND_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);

/// The fields are dropped in order: held requests are rejected, and then the endpoint lingers while the
/// registrations that its last operations use still stand.
#[repr(C)]
pub struct Endpoint {
    device: *const abi::Device,
    _padding: [usize; 3],
    tag: Tag,
    pub pool: EventPool,
    pub inner: fabricci::Endpoint,
    pub connections: Connections,
    pub registrations: Registrations,
    /// Only kept for the program to read back: receive buffers are made as they are needed.
    pub recv_buf_count: AtomicU32,
}

const _: () = assert!(offset_of!(Endpoint, tag) + size_of::<Tag>() == size_of::<ObjectHeader>());

impl Object for Endpoint {
    const TAG: Tag = Tag(u64::from_be_bytes(*b"endpoint"));
}

// SAFETY: the device never changes, and the pool and the connections guard their own memory.
unsafe impl Send for Endpoint {}
// SAFETY: as above.
unsafe impl Sync for Endpoint {}

impl Endpoint {
    pub fn as_c(&self) -> *const c_void {
        std::ptr::from_ref(self).cast()
    }
}

fn create(named: *const abi::Device, service: Option<&str>, out: Out<*const c_void>, fd: Option<Out<c_int>>) -> Result {
    Library::with(|library| {
        let device = library.device(named)?;
        let builder = fabricci::Endpoint::builder().send_timeout(Some(SEND_TIMEOUT));
        let inner = match service {
            Some(service) => builder.device(&device.inner).bind(&device.inner.uri_at(service)?)?,
            None if named.is_null() => builder.open()?,
            None => builder.device(&device.inner).open()?,
        };
        // Asking for the descriptor makes every empty poll pay for it.
        if let Some(fd) = fd {
            fd.set(inner.as_raw_fd());
        }
        let endpoint = Endpoint {
            device: &device.public,
            _padding: [0; 3],
            tag: Endpoint::TAG,
            pool: EventPool::new(),
            inner,
            connections: Connections::default(),
            registrations: Registrations::new(library.ignore_rights),
            recv_buf_count: AtomicU32::new(4096),
        };
        out.set(library.add(Arc::new(endpoint)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_create_endpoint(
    device: *const abi::Device,
    _flags: c_int,
    endpoint: *mut *const c_void,
    fd: *mut c_int,
) -> Status {
    // SAFETY: the header's conditions.
    guard(|| unsafe { create(device, None, Out::new(endpoint)?, Out::new(fd).ok()) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_create_endpoint_at(
    device: *const abi::Device,
    service: *const c_char,
    _flags: c_int,
    endpoint: *mut *const c_void,
    fd: *mut c_int,
) -> Status {
    guard(|| {
        ffi::non_null(device)?;
        // SAFETY: the header's conditions.
        unsafe { create(device, Some(&ffi::text(service)?), Out::new(endpoint)?, Out::new(fd).ok()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cci_destroy_endpoint(endpoint: *const c_void) -> Status {
    guard(|| {
        ffi::non_null(endpoint)?;
        // The drop may wait for the linger, so it comes after the library's lock is released.
        Library::with(|library| library.remove(endpoint)).map(drop)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_arm_os_handle(endpoint: *const c_void, _flags: c_int) -> Status {
    // SAFETY: the header's conditions.
    guard(|| unsafe { ffi::object::<Endpoint>(endpoint) }.map(drop))
}
