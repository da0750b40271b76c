//! Owning wrappers for libfabric's objects.
//!
//! Each object keeps alive those that it was opened from or bound to. So they close in the order that libfabric
//! demands, however far an open got.
#![allow(unsafe_code)]

mod domain;
mod endpoint;
mod events;
mod hints;
mod info;
mod queue;

use std::ffi::{CStr, c_int};
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

pub(super) use domain::{AddressVector, Domain, FiMr, Rights};
pub(super) use endpoint::{FiEndpoint, Local, PassiveEndpoint, Remote};
pub(super) use events::{CmEvent, ErrorQueue, EventQueue};
pub(super) use hints::{EndpointKind, find, shortfall};
pub(super) use info::{Info, has_cuda, providers, socket_from_name, socket_to_name, version};
use libfabric_sys as sys;
pub(super) use libfabric_sys::with_own_settings;
pub(super) use queue::{Completion, CompletionQueue, OpContext};

use crate::error::{Error, Result};
use crate::link::fabric::quirks::provider::Provider;

/// The name of a peer in an address vector.
pub(super) type FiAddr = sys::fi_addr_t;
/// What a connected endpoint passes for its peer.
pub(super) const NO_PEER: FiAddr = sys::FI_ADDR_UNSPEC;

/// A libfabric error number. Those under 256 are the system's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Code(pub(super) c_int);

pub(super) type FiResult<T = ()> = std::result::Result<T, Code>;

impl Code {
    pub(super) const AGAIN: Self = Self(libc::EAGAIN);

    #[inline(always)]
    fn check(status: isize) -> FiResult {
        if status < 0 { Err(Self(-status as c_int)) } else { Ok(()) }
    }

    /// Whether something ran out at our end.
    pub(super) fn is_shortage(self) -> bool {
        matches!(self.0, libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS)
    }

    /// Whether an operation failed for want of its peer.
    pub(super) fn is_lost_peer(self) -> bool {
        use libc::{ECANCELED, ECONNABORTED, ECONNREFUSED, ECONNRESET, EHOSTUNREACH, ENOTCONN, EPIPE, ETIMEDOUT};
        [ENOTCONN, ECONNABORTED, ECONNREFUSED, ECONNRESET, EHOSTUNREACH, ETIMEDOUT, ECANCELED, EPIPE].contains(&self.0)
    }

    pub(super) fn during(self, action: impl Into<String>) -> Error {
        match self.0 {
            ..256 => Error::os(action, io::Error::from_raw_os_error(self.0)),
            _ => Error::System { action: action.into(), reason: self.to_string() },
        }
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

fn library() -> Result<&'static sys::Library> {
    sys::load().map_err(|cause| Error::Unavailable {
        what: "libfabric".into(),
        reason: format!(
            "{cause}: install the package libfabric1 (1.17 or later), or name its folder in LD_LIBRARY_PATH"
        ),
    })
}

/// psm3 has one list of devices, one fabric and one count of endpoints for the whole process, and no lock for any of
/// them. So a call that may change them holds this.
fn take_turn(provider: Provider) -> Option<MutexGuard<'static, ()>> {
    static PSM3: Mutex<()> = Mutex::new(());
    (provider == Provider::Psm3).then(|| PSM3.lock().unwrap_or_else(PoisonError::into_inner))
}

/// An open object. Every `T` starts with a `fid`.
struct Object<T> {
    raw: NonNull<T>,
    /// Dropped after the object is closed.
    needs: Vec<Arc<dyn Send + Sync>>,
    /// For a fabric, the provider whose [turn](take_turn) its closing takes.
    closes_in_turn: Option<Provider>,
}

// SAFETY: libfabric ties no object to a thread.
unsafe impl<T> Send for Object<T> {}
// SAFETY: all of a domain's objects belong to one link, which is only ever used through `&mut`.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    fn open(needs: Arc<dyn Send + Sync>, open: impl FnOnce(*mut *mut T) -> c_int) -> FiResult<Self> {
        let mut raw = null_mut();
        Code::check(open(&mut raw) as isize)?;
        Ok(Self { raw: NonNull::new(raw).ok_or(Code(libc::EIO))?, needs: vec![needs], closes_in_turn: None })
    }

    #[inline(always)]
    fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }

    fn fid(&self) -> *mut sys::fid {
        self.raw().cast()
    }

    fn bind<U: 'static>(&mut self, other: &Arc<Object<U>>, flags: u32) -> FiResult {
        self.needs.push(other.clone());
        // SAFETY: both are open, and `other` now stays so for as long as `self`.
        Code::check(unsafe { sys::fi_bind(self.fid(), other.fid(), flags.into()) } as isize)
    }

    fn enable(&self) -> FiResult {
        // SAFETY: the object is open, and this command has no argument.
        Code::check(unsafe { sys::fi_control(self.fid(), sys::FI_ENABLE as c_int, null_mut()) } as isize)
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        let _turn = self.closes_in_turn.and_then(take_turn);
        // SAFETY: the object is open, and whatever depends on it would be holding it alive.
        let status = unsafe { sys::fi_close(self.fid()) };
        if status != 0 {
            tracing::warn!(object = std::any::type_name::<T>(), status, "libfabric refused to close an object");
            // It is still open, so what it depends on must stay open too.
            std::mem::forget(std::mem::take(&mut self.needs));
        }
    }
}
