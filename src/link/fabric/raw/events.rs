//! The queue that reports changes to connections, and a provider's own troubles.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::Arc;

use libfabric_sys as sys;

use super::object::Object;
use super::{Code, Domain, FiResult, Info};

/// An event of connection management. A number is an endpoint's [`id`](super::FiEndpoint::id), and bytes are the peer's data.
pub(crate) enum CmEvent {
    /// It must be accepted or rejected.
    Request(Info, Vec<u8>),
    Connected(usize, Vec<u8>),
    Ended(usize, Option<Code>),
}

/// An event queue.
pub(crate) struct ProviderEvents {
    pub(super) object: Arc<Object<sys::fid_eq>>,
    fabric: Arc<Object<sys::fid_fabric>>,
    library: &'static sys::Library,
    pub(crate) descriptor: Option<RawFd>,
}

impl ProviderEvents {
    pub(crate) fn open(domain: &Domain, waitable: bool) -> FiResult<Self> {
        let (fabric, wait_obj) = (domain.fabric.clone(), if waitable { sys::FI_WAIT_FD } else { sys::FI_WAIT_NONE });
        let mut attr = sys::fi_eq_attr { wait_obj, ..Default::default() };
        // SAFETY: the fabric is open.
        let object = Object::open(fabric.clone(), |out| unsafe { sys::fi_eq_open(fabric.raw(), &mut attr, out) })?;
        let descriptor = waitable.then(|| object.wait_descriptor()).transpose()?;
        Ok(Self { object: Arc::new(object), fabric, library: domain.info.library, descriptor })
    }

    /// Makes progress, and takes an event. Afterwards `errno` holds the provider's last failed system call, if any.
    pub(crate) fn read(&self) -> FiResult<Option<CmEvent>> {
        #[repr(C)]
        struct CmEntry {
            head: MaybeUninit<sys::fi_eq_cm_entry>,
            data: [u8; 256],
        }
        let (mut kind, mut entry) = (0, CmEntry { head: MaybeUninit::zeroed(), data: [0; 256] });
        clear_errno();
        // SAFETY: the queue is open, and the entry is as long as we say.
        let len =
            unsafe { sys::fi_eq_read(self.object.raw(), &mut kind, (&raw mut entry).cast(), size_of::<CmEntry>()) };
        match Code::check(len) {
            Err(Code(libc::EAGAIN | libc::EINTR)) => return Ok(None),
            Err(Code(code)) if code == sys::FI_EAVAIL as c_int => return self.read_error(),
            outcome => outcome?,
        }
        // SAFETY: it holds only pointers, and began as zeros.
        let head = unsafe { entry.head.assume_init() };
        let data = entry.data[..(len as usize).saturating_sub(size_of_val(&head))].to_vec();
        Ok(match kind {
            sys::FI_CONNREQ => {
                // SAFETY: a request's `fi_info` is the reader's to free.
                unsafe { Info::adopt(self.library, head.info) }.ok().map(|info| CmEvent::Request(info, data))
            }
            sys::FI_CONNECTED => Some(CmEvent::Connected(head.fid as usize, data)),
            sys::FI_SHUTDOWN => Some(CmEvent::Ended(head.fid as usize, None)),
            _ => None,
        })
    }

    fn read_error(&self) -> FiResult<Option<CmEvent>> {
        let mut entry = sys::fi_eq_err_entry::default();
        // SAFETY: the queue is open.
        match Code::check(unsafe { sys::fi_eq_readerr(self.object.raw(), &mut entry) }) {
            Err(Code::AGAIN) => Ok(None),
            outcome => {
                outcome.map(|()| Some(CmEvent::Ended(entry.fid as usize, Some(Code(entry.err.saturating_abs())))))
            }
        }
    }

    /// Empties the queue's errors into the log. Most are about one dead peer, so none ends the link.
    pub(crate) fn log_errors(&self) {
        let mut entry = sys::fi_eq_err_entry::default();
        // SAFETY: the queue is open, and the entry points to no buffer.
        while unsafe { sys::fi_eq_readerr(self.object.raw(), &mut entry) } > 0 {
            tracing::warn!(code = %Code(entry.err.saturating_abs()), entry.prov_errno, "the provider reports an error");
            entry = Default::default();
        }
    }

    /// Succeeds if the queue is empty, and its descriptor will tell when it is not.
    pub(crate) fn arm(&self) -> FiResult {
        clear_errno();
        self.object.try_wait(&self.fabric)
    }
}

/// Before 2.2, tcp judges a short read of a handshake by `errno`. A stale `EAGAIN` would keep a dead socket for ever.
fn clear_errno() {
    // SAFETY: the location is this thread's.
    unsafe { *libc::__errno_location() = 0 }
}
