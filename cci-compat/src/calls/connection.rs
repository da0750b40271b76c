//! Connecting, disconnecting and sending.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io::IoSlice;
use std::time::Duration;

use fabricci::{Completion, Error, MAX_PAYLOAD};

use crate::abi;
use crate::connection::Connection;
use crate::endpoint::Endpoint;
use crate::ffi::{self, Result, guard};
use crate::status::Status;

/// `cci_sendv` gathers up to this many parts without allocating. More would cost every call time to set up.
const INLINE_PARTS: usize = 16;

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
        let key = endpoint.begin_connection(context)?;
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
        let endpoint = Endpoint::of(connection);
        endpoint.connections.table.lock().retire(&endpoint.inner, connection.key())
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
