//! The queues that report changes to connections, and a provider's own troubles.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::Arc;

use libfabric_sys as sys;

use super::queue::descriptor;
use super::{Code, Domain, FiResult, Info, Object};

/// News of a connection. An endpoint is named by its [`id`](super::FiEndpoint::id).
pub(crate) enum CmEvent {
    /// It must be accepted or rejected.
    Request(Info, Vec<u8>),
    Connected(usize, Vec<u8>),
    Ended(usize, Option<Code>),
}

/// An event queue.
pub(crate) struct EventQueue {
    pub(super) object: Arc<Object<sys::fid_eq>>,
    fabric: Arc<Object<sys::fid_fabric>>,
    descriptor: RawFd,
}

impl EventQueue {
    pub(crate) fn open(domain: &Domain) -> FiResult<Self> {
        let fabric = domain.fabric.clone();
        let mut attr = sys::fi_eq_attr { wait_obj: sys::FI_WAIT_FD, ..Default::default() };
        // SAFETY: the fabric is open.
        let object = Object::open(fabric.clone(), |out| unsafe { sys::fi_eq_open(fabric.raw(), &mut attr, out) })?;
        Ok(Self { descriptor: descriptor(&object)?, object: Arc::new(object), fabric })
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.descriptor
    }

    /// Makes progress, and takes an event. Afterwards `errno` holds the provider's last failed system call, if any.
    pub(crate) fn read(&self) -> FiResult<Option<CmEvent>> {
        #[repr(C)]
        struct Entry {
            head: MaybeUninit<sys::fi_eq_cm_entry>,
            data: [u8; 256],
        }
        let (mut kind, mut entry) = (0, Entry { head: MaybeUninit::zeroed(), data: [0; 256] });
        clear_errno();
        // SAFETY: the queue is open, and the entry is as long as we say.
        let len = unsafe { sys::fi_eq_read(self.object.raw(), &mut kind, (&raw mut entry).cast(), size_of::<Entry>()) };
        match Code::check(len) {
            Err(Code(libc::EAGAIN | libc::EINTR)) => return Ok(None),
            Err(Code(code)) if code == sys::FI_EAVAIL as c_int => return self.read_error(),
            outcome => outcome?,
        }
        // SAFETY: it holds only pointers, and began as zeros.
        let head = unsafe { entry.head.assume_init() };
        let data = entry.data[..(len as usize).saturating_sub(size_of_val(&head))].to_vec();
        Ok(match kind {
            // SAFETY: a request's `fi_info` is the reader's to free.
            sys::FI_CONNREQ => unsafe { Info::adopt(head.info) }.map(|info| CmEvent::Request(info, data)),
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

    /// Like [`CompletionQueue::arm`].
    pub(crate) fn arm(&self) -> FiResult {
        clear_errno();
        // SAFETY: both are open.
        Code::check(unsafe { sys::fi_trywait(self.fabric.raw(), &mut self.object.fid(), 1) } as isize)
    }
}

/// Before 2.2, tcp judges a short read of a handshake by `errno`. A stale `EAGAIN` would keep a dead socket for ever.
fn clear_errno() {
    // SAFETY: the location is this thread's.
    unsafe { *libc::__errno_location() = 0 }
}

/// Where an endpoint without connections reports errors that belong to no operation. With no such queue, efa aborts.
pub(crate) struct ErrorQueue(pub(super) Arc<Object<sys::fid_eq>>);

impl ErrorQueue {
    pub(crate) fn open(domain: &Domain) -> FiResult<Self> {
        let mut attr = sys::fi_eq_attr { wait_obj: sys::FI_WAIT_NONE, ..Default::default() };
        // SAFETY: the fabric is open.
        let open = |out| unsafe { sys::fi_eq_open(domain.fabric.raw(), &mut attr, out) };
        Ok(Self(Arc::new(Object::open(domain.fabric.clone(), open)?)))
    }

    /// Empties the queue into the log. Most are about one dead peer, so none ends the link.
    pub(crate) fn log(&self) {
        let mut entry = sys::fi_eq_err_entry::default();
        // SAFETY: the queue is open, and the entry lends no buffer.
        while unsafe { sys::fi_eq_readerr(self.0.raw(), &mut entry) } > 0 {
            tracing::warn!(code = %Code(entry.err.saturating_abs()), entry.prov_errno, "the provider reports an error");
            entry = Default::default();
        }
    }
}
