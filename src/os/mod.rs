//! Thin wrappers over what the kernel offers.

pub(crate) mod acceptor;
pub(crate) mod children;
pub(crate) mod forks;
pub(crate) mod interfaces;
pub(crate) mod mapping;
pub(crate) mod poller;
pub(crate) mod process;
pub(crate) mod signal;
pub(crate) mod sync;
pub(crate) mod tcp;

use rustix::io::Errno;

use crate::error::{Error, Result};

pub(crate) fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty()))
        .map_err(|error| Error::os("get random bytes", error))?;
    Ok(u64::from_ne_bytes(bytes))
}

/// What a call of libc has returned, or its `errno` if that is negative.
#[inline]
fn check(returned: impl TryInto<usize>) -> Result<usize, Errno> {
    returned.try_into().map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}
