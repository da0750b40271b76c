//! Registering memory, and `cci_rma`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use fabricci::{Access, Attribute, RemoteHandle, Rma};
use parking_lot::RwLock;

use crate::abi::{self, FLAG_FENCE, FLAG_READ, FLAG_WRITE};
use crate::connection::Connection;
use crate::endpoint::{Endpoint, Registration};
use crate::ffi::{self, Out, Result, guard};
use crate::status::Status;

fn access(endpoint: &Endpoint, flags: c_int) -> Access {
    match (endpoint.ignore_rights || flags & FLAG_READ != 0, endpoint.ignore_rights || flags & FLAG_WRITE != 0) {
        (false, false) => Access::Local,
        (true, false) => Access::Read,
        (false, true) => Access::Write,
        (true, true) => Access::ReadWrite,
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
        let region = unsafe { endpoint.inner.register(start, size(length)?, access(endpoint, flags)) };
        let region = region.map_err(|error| match Status::from(error) {
            Status::EMSGSIZE => Status::EINVAL,
            other => other,
        })?;
        let handle = region.handle().to_bytes();
        let registration = Arc::new(Registration { handle, region: RwLock::new(Some(region)) });
        out.set(&registration.handle);
        endpoint.registrations.lock().insert(handle, registration);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_rma_deregister(endpoint: *const c_void, handle: *const abi::Handle) -> Status {
    guard(|| {
        // SAFETY: the header's conditions.
        let (endpoint, handle) = unsafe { (ffi::object::<Endpoint>(endpoint)?, ffi::read(handle)?) };
        let registration = endpoint.registrations.lock().remove(&handle).ok_or(Status::RMA_HANDLE)?;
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
        let registration = Endpoint::of(connection).registrations.lock().get(&local).cloned();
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
