//! `cci_set_opt` and `cci_get_opt`.

use std::ffi::{c_uint, c_void};
use std::sync::atomic::Ordering;
use std::time::Duration;

use fabricci::Error;

use crate::abi;
use crate::connection::Connection;
use crate::endpoint::Endpoint;
use crate::ffi::{self, Out, Result, guard};
use crate::status::Status;

fn time_from_c(micros: u32) -> Option<Duration> {
    (micros != 0).then(|| Duration::from_micros(micros.into()))
}

fn time_to_c(time: Option<Duration>) -> u32 {
    time.map_or(0, |time| time.as_micros().try_into().unwrap_or(u32::MAX))
}

/// Programs abort if setting a time fails, and they cannot know that the peer has just gone.
fn even_if_gone(result: fabricci::Result<()>) -> Result {
    match result {
        Err(Error::Disconnected) => Ok(()),
        other => Ok(other?),
    }
}

fn set_on_endpoint(endpoint: &Endpoint, name: c_uint, value: u32) -> Result {
    match name {
        abi::OPT_ENDPT_SEND_TIMEOUT => endpoint.inner.set_send_timeout(time_from_c(value))?,
        abi::OPT_ENDPT_RECV_BUF_COUNT if value > 0 => endpoint.recv_buf_count.store(value, Ordering::Relaxed),
        abi::OPT_ENDPT_SEND_BUF_COUNT if value > 0 => endpoint.inner.set_max_operations(value as usize)?,
        abi::OPT_ENDPT_KEEPALIVE_TIMEOUT => {
            let mut table = endpoint.connections.table.lock();
            endpoint.inner.set_keepalive(time_from_c(value))?;
            table.set_all_keepalives(&endpoint.inner, time_from_c(value))?;
        }
        _ => return Err(Status::EINVAL),
    }
    Ok(())
}

fn set_on_connection(connection: &Connection, name: c_uint, time: Option<Duration>) -> Result {
    let endpoint = Endpoint::of(connection);
    let mut table = endpoint.connections.table.lock();
    if name == abi::OPT_CONN_SEND_TIMEOUT {
        table.entry(connection.key())?.send_timeout = time;
        return even_if_gone(connection.inner()?.set_send_timeout(time));
    }
    even_if_gone(connection.inner()?.set_keepalive(time))?;
    table.set_keepalive(&endpoint.inner, connection.key(), time)
}

fn get_from_connection(connection: &Connection, name: c_uint) -> Result<u32> {
    let mut table = Endpoint::of(connection).connections.table.lock();
    let entry = table.entry(connection.key())?;
    Ok(time_to_c(if name == abi::OPT_CONN_SEND_TIMEOUT { entry.send_timeout } else { entry.keepalive }))
}

fn get_from_endpoint(endpoint: &Endpoint, name: c_uint) -> Result<u32> {
    Ok(match name {
        abi::OPT_ENDPT_SEND_TIMEOUT => time_to_c(endpoint.inner.send_timeout()?),
        abi::OPT_ENDPT_RECV_BUF_COUNT => endpoint.recv_buf_count.load(Ordering::Relaxed),
        abi::OPT_ENDPT_SEND_BUF_COUNT => endpoint.inner.max_operations()?.try_into().unwrap_or(u32::MAX),
        abi::OPT_ENDPT_KEEPALIVE_TIMEOUT => time_to_c(endpoint.inner.keepalive()?),
        _ => return Err(Status::EINVAL),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_set_opt(handle: *const c_void, name: c_uint, value: *const u32) -> Status {
    // SAFETY: the header's conditions.
    guard(|| unsafe {
        match name {
            abi::OPT_CONN_SEND_TIMEOUT | abi::OPT_CONN_KEEPALIVE_TIMEOUT => {
                set_on_connection(ffi::object(handle)?, name, time_from_c(ffi::read(value)?))
            }
            abi::OPT_ENDPT_URI | abi::OPT_ENDPT_RMA_ALIGN => Err(Status::EINVAL),
            _ => set_on_endpoint(ffi::object(handle)?, name, ffi::read(value)?),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_get_opt(handle: *const c_void, name: c_uint, value: *mut c_void) -> Status {
    // SAFETY: the header's conditions. `strndup` reads no more than the URI's length.
    guard(|| unsafe {
        match name {
            abi::OPT_CONN_SEND_TIMEOUT | abi::OPT_CONN_KEEPALIVE_TIMEOUT => {
                let time = get_from_connection(ffi::object(handle)?, name)?;
                Out::new(value.cast())?.set(time);
            }
            abi::OPT_ENDPT_URI => {
                let (uri, out) = (ffi::object::<Endpoint>(handle)?.inner.uri(), Out::new(value.cast())?);
                out.set(ffi::non_null(libc::strndup(uri.as_ptr().cast(), uri.len())).map_err(|_| Status::ENOMEM)?);
            }
            abi::OPT_ENDPT_RMA_ALIGN => {
                ffi::object::<Endpoint>(handle)?;
                Out::new(value.cast())?.set(abi::Alignment::default());
            }
            _ => Out::new(value.cast())?.set(get_from_endpoint(ffi::object(handle)?, name)?),
        }
        Ok(())
    })
}
