//! `enum cci_status`, and the status that each error becomes.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::{self, Write};

use fabricci::{Error, RmaFault};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(c_int);

macro_rules! statuses {
    ($($constant:ident = $value:expr, $name:literal;)*) => {
        impl Status {
            $(pub const $constant: Self = Self($value);)*

            fn name(self) -> &'static CStr {
                match self {
                    $(Self::$constant => $name,)*
                    _ => c"unknown status",
                }
            }
        }
    };
}

statuses! {
    SUCCESS = 0, c"CCI_SUCCESS";
    ERROR = 1, c"CCI_ERROR";
    DISCONNECTED = 2, c"CCI_ERR_DISCONNECTED";
    RNR = 3, c"CCI_ERR_RNR";
    DEVICE_DEAD = 4, c"CCI_ERR_DEVICE_DEAD";
    RMA_HANDLE = 5, c"CCI_ERR_RMA_HANDLE";
    RMA_OP = 6, c"CCI_ERR_RMA_OP";
    NOT_IMPLEMENTED = 7, c"CCI_ERR_NOT_IMPLEMENTED";
    NOT_FOUND = 8, c"CCI_ERR_NOT_FOUND";
    EINVAL = libc::EINVAL, c"CCI_EINVAL";
    ETIMEDOUT = libc::ETIMEDOUT, c"CCI_ETIMEDOUT";
    ENOMEM = libc::ENOMEM, c"CCI_ENOMEM";
    ENODEV = libc::ENODEV, c"CCI_ENODEV";
    ENETDOWN = libc::ENETDOWN, c"CCI_ENETDOWN";
    EBUSY = libc::EBUSY, c"CCI_EBUSY";
    ERANGE = libc::ERANGE, c"CCI_ERANGE";
    EAGAIN = libc::EAGAIN, c"CCI_EAGAIN";
    ENOBUFS = libc::ENOBUFS, c"CCI_ENOBUFS";
    EMSGSIZE = libc::EMSGSIZE, c"CCI_EMSGSIZE";
    ENOMSG = libc::ENOMSG, c"CCI_ENOMSG";
    EADDRNOTAVAIL = libc::EADDRNOTAVAIL, c"CCI_EADDRNOTAVAIL";
    ECONNREFUSED = libc::ECONNREFUSED, c"CCI_ECONNREFUSED";
}

impl From<Error> for Status {
    /// A status cannot carry the cause, so that goes to the log, or for a wrong configuration to standard error.
    #[cold]
    fn from(error: Error) -> Self {
        match error {
            Error::Full => {}
            Error::Config { .. } => drop(io::stderr().write_all(format!("libcci: {error}\n").as_bytes())),
            _ => tracing::warn!("{error}"),
        }
        match error {
            Error::Full => Self::ENOBUFS,
            Error::TooLarge { .. } => Self::EMSGSIZE,
            Error::InvalidUri { .. } | Error::InvalidArgument { .. } => Self::EINVAL,
            Error::Unavailable { .. } => Self::ENODEV,
            Error::AddressInUse { .. } => Self::EBUSY,
            Error::Rejected { .. } | Error::Authentication { .. } => Self::ECONNREFUSED,
            // Programs take ECONNREFUSED for a live peer's answer, and a timeout for there being no peer.
            Error::TimedOut | Error::Unreachable { .. } => Self::ETIMEDOUT,
            Error::Disconnected => Self::DISCONNECTED,
            Error::Rma(RmaFault::Fenced | RmaFault::Transfer) => Self::RMA_OP,
            Error::Rma(_) => Self::RMA_HANDLE,
            Error::Exhausted { .. } => Self::ENOMEM,
            Error::Closed | Error::Forked => Self::DEVICE_DEAD,
            _ => Self::ERROR,
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cci_strerror(_endpoint: *const c_void, status: Status) -> *const c_char {
    status.name().as_ptr()
}
