//! Registrations, and `cci_rma`.
//!
//! Programs copy handles, so a registration is found by its 32 bytes and never by their address.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use fabricci::{Access, Attribute, Region, RemoteHandle, Rma};
use parking_lot::{Mutex, RwLock};

use crate::abi::{self, FLAG_FENCE, FLAG_READ, FLAG_WRITE};
use crate::connection::Connection;
use crate::endpoint::Endpoint;
use crate::ffi::{self, Out, Result, guard};
use crate::status::Status;

#[repr(C, align(8))]
struct Registration {
    handle: abi::Handle,
    /// Read-locked during `cci_rma`, so deregistration waits for a blocking call that uses it.
    region: RwLock<Option<Region>>,
}

pub struct Registrations {
    by_handle: Mutex<HashMap<abi::Handle, Arc<Registration>>>,
    ignore_rights: bool,
}

impl Registrations {
    pub fn new(ignore_rights: bool) -> Self {
        Self { by_handle: Mutex::default(), ignore_rights }
    }

    fn access(&self, flags: c_int) -> Access {
        match (self.ignore_rights || flags & FLAG_READ != 0, self.ignore_rights || flags & FLAG_WRITE != 0) {
            (false, false) => Access::Local,
            (true, false) => Access::Read,
            (false, true) => Access::Write,
            (true, true) => Access::ReadWrite,
        }
    }
}

fn size(value: u64) -> Result<usize> {
    isize::try_from(value).map(|value| value as usize).map_err(|_| Status::EINVAL)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_rma_register(
    endpoint: *const c_void,
    start: *mut u8,
    length: u64,
    flags: c_int,
    handle: *mut *const abi::Handle,
) -> Status {
    guard(|| {
        // SAFETY: the header's conditions.
        let (endpoint, out) = unsafe { (ffi::object::<Endpoint>(endpoint)?, Out::new(handle)?) };
        if length == 0 {
            return Err(Status::EINVAL);
        }
        // SAFETY: the program keeps the memory valid until it deregisters it or destroys the endpoint.
        let region = unsafe { endpoint.inner.register(start, size(length)?, endpoint.registrations.access(flags)) };
        let region = region.map_err(|error| match Status::from(error) {
            Status::EMSGSIZE => Status::EINVAL,
            other => other,
        })?;
        let handle = region.handle().to_bytes();
        let registration = Arc::new(Registration { handle, region: RwLock::new(Some(region)) });
        out.set(&registration.handle);
        endpoint.registrations.by_handle.lock().insert(handle, registration);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_rma_deregister(endpoint: *const c_void, handle: *const abi::Handle) -> Status {
    guard(|| {
        // SAFETY: the header's conditions.
        let (endpoint, handle) = unsafe { (ffi::object::<Endpoint>(endpoint)?, ffi::read(handle)?) };
        let registration = endpoint.registrations.by_handle.lock().remove(&handle).ok_or(Status::RMA_HANDLE)?;
        *registration.region.write() = None;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_rma(
    connection: *const c_void,
    message: *const u8,
    message_len: u32,
    local: *const abi::Handle,
    local_offset: u64,
    remote: *const abi::Handle,
    remote_offset: u64,
    length: u64,
    context: *const c_void,
    flags: c_int,
) -> Status {
    guard(|| {
        // SAFETY: the header's conditions.
        let (connection, message, local, remote) = unsafe {
            let message = ffi::array(message, message_len as usize)?;
            (ffi::object::<Connection>(connection)?, message, ffi::read(local)?, ffi::read(remote)?)
        };
        // Another thread may disconnect during a blocking call, and the struct may then be freed.
        let inner = connection.inner()?.clone();
        let (read, write) = (flags & FLAG_READ != 0, flags & FLAG_WRITE != 0);
        if read == write || length == 0 || inner.attribute() == Attribute::Unreliable {
            return Err(Status::EINVAL);
        }
        let registration = connection.endpoint().registrations.by_handle.lock().get(&local).cloned();
        let registration = registration.ok_or(Status::RMA_HANDLE)?;
        let region = registration.region.read();
        let remote = RemoteHandle::from_bytes(&remote).map_err(|_| Status::RMA_HANDLE)?;

        let mut rma = Rma::new(region.as_ref().ok_or(Status::RMA_HANDLE)?, remote, size(length)?)
            .local_offset(size(local_offset)?)
            .remote_offset(remote_offset);
        if !message.is_empty() {
            rma = rma.message(message);
        }
        if flags & FLAG_FENCE != 0 {
            rma = rma.fence();
        }
        let completion = abi::completion(context, flags);
        Ok(if write { inner.write(rma, completion) } else { inner.read(rma, completion) }?)
    })
}
