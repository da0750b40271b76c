//! libfabric's error numbers, and the errors that we make of them.

use std::ffi::{CStr, c_int};
use std::{fmt, io};

use libfabric_sys as sys;
use rustix::io::Errno;

use crate::error::{Error, Result};
use crate::link::CloseCause;
use crate::link::fabric::quirks::is_cache_off;
use crate::link::network::address_error;
use crate::uri::Address;

/// A libfabric error number. Those under 256 are the system's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Code(pub(crate) c_int);

pub(crate) type FiResult<T = ()> = std::result::Result<T, Code>;

impl Code {
    pub(crate) const AGAIN: Self = Self(libc::EAGAIN);
    /// The peer's adapter knows no such key.
    pub(crate) const STALE_KEY: Self = Self(libc::EKEYREJECTED);

    pub(super) fn check(status: isize) -> FiResult {
        if status < 0 { Err(Self(-status as c_int)) } else { Ok(()) }
    }

    /// Whether something ran out at our end.
    pub(crate) fn is_shortage(self) -> bool {
        matches!(self.0, libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS)
    }

    /// Whether an operation failed for want of its peer.
    pub(crate) fn is_lost_peer(self) -> bool {
        use libc::{ECANCELED, ECONNABORTED, ECONNREFUSED, ECONNRESET, EHOSTUNREACH, ENOTCONN, EPIPE, ETIMEDOUT};
        [ENOTCONN, ECONNABORTED, ECONNREFUSED, ECONNRESET, EHOSTUNREACH, ETIMEDOUT, ECANCELED, EPIPE].contains(&self.0)
    }

    pub(crate) fn during(self, action: impl Into<String>) -> Error {
        match self.0 {
            ..256 => Error::os(action, io::Error::from_raw_os_error(self.0)),
            _ => Error::System { action: action.into(), reason: self.to_string() },
        }
    }

    pub(crate) fn listen_error(self, address: &Address) -> Error {
        let of_address = (1..256).contains(&self.0).then(|| address_error(address, Errno::from_raw_os_error(self.0)));
        of_address.flatten().unwrap_or_else(|| self.during(format!("listen on {address}")))
    }

    /// Tells our own shortage from the loss of the peer.
    pub(crate) fn close_cause(self, action: &str) -> CloseCause {
        if self.is_shortage() { CloseCause::Local(self.during(action)) } else { CloseCause::Gone(self.to_string()) }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let library = sys::load().map_err(|_| fmt::Error)?;
        // SAFETY: it takes any number, and returns a string that outlives this call.
        let text = unsafe { CStr::from_ptr((library.fi_strerror)(self.0)) };
        f.write_str(&text.to_string_lossy().to_lowercase())
    }
}

pub(super) fn library() -> Result<&'static sys::Library> {
    sys::load().inspect(|_| _ = is_cache_off()).map_err(|cause| Error::Unavailable {
        what: "libfabric".into(),
        reason: format!(
            "{cause}: install the package libfabric1 (1.17 or later), or name its folder in LD_LIBRARY_PATH"
        ),
    })
}
