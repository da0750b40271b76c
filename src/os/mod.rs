//! Thin wrappers over what the kernel offers.

pub(crate) mod children;
pub(crate) mod forks;
pub(crate) mod interfaces;
pub(crate) mod local_socket;
pub(crate) mod mapping;
pub(crate) mod poller;
pub(crate) mod process;
pub(crate) mod signal;
pub(crate) mod sync;
pub(crate) mod tcp;

use crate::error::{Error, Result};

pub(crate) fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty()))
        .map_err(|error| Error::os("get random bytes", error))?;
    Ok(u64::from_ne_bytes(bytes))
}
