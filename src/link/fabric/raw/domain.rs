//! A fabric with its one domain, and the regions and address vectors in it.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use libfabric_sys as sys;

use super::{Code, Endpoint, Info, NO_PEER, Object, Outcome, Peer};
use crate::memory::{Access, Direction};

/// An open device.
#[derive(Clone)]
pub(crate) struct Domain {
    pub(super) fabric: Arc<Object<sys::fid_fabric>>,
    pub(super) object: Arc<Object<sys::fid_domain>>,
    info: Arc<Info>,
}

impl Domain {
    pub(crate) fn open(info: Info) -> Outcome<Self> {
        let info = Arc::new(info);
        // SAFETY: the attributes are libfabric's own, and outlive the fabric.
        let open = |out| unsafe { (info.library().fi_fabric)(info.get().fabric_attr, out, null_mut()) };
        let fabric = Arc::new(Object::open(info.clone(), open)?);
        // SAFETY: the fabric is open, and outlives the domain.
        let object = Object::open(fabric.clone(), |out| unsafe { sys::fi_domain(fabric.raw(), info.raw(), out) })?;
        Ok(Self { fabric, object: Arc::new(object), info })
    }

    pub(crate) fn info(&self) -> &Info {
        &self.info
    }

    fn has_mode(&self, mode: u32) -> bool {
        self.info.domain().mr_mode & mode as c_int != 0
    }

    /// Whether message buffers must be registered.
    pub(crate) fn registers_buffers(&self) -> bool {
        self.has_mode(sys::FI_MR_LOCAL)
    }

    /// Whether a registration belongs to one endpoint, and must close before it.
    pub(crate) fn binds_registrations(&self) -> bool {
        self.has_mode(sys::FI_MR_ENDPOINT)
    }

    /// Registers memory for our own operations, and for what `access` lets peers do.
    ///
    /// # Safety
    /// The range must stay mapped until the registration is dropped.
    pub(crate) unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        access: Access,
        endpoint: &Endpoint,
    ) -> Outcome<Registration> {
        static KEYS: AtomicU64 = AtomicU64::new(1);
        let mut rights = sys::FI_SEND | sys::FI_RECV | sys::FI_READ | sys::FI_WRITE;
        for (direction, right) in [(Direction::Read, sys::FI_REMOTE_READ), (Direction::Write, sys::FI_REMOTE_WRITE)] {
            rights |= if access.allows(direction) { right } else { 0 };
        }
        let key_bits = (self.info.domain().mr_key_size as u32).clamp(1, 8) * 8;
        let range = sys::iovec { iov_base: start.cast(), iov_len: len };
        let attr = sys::fi_mr_attr {
            mr_iov: &range,
            iov_count: 1,
            access: rights.into(),
            requested_key: KEYS.fetch_add(1, Ordering::Relaxed) & u64::MAX >> (64 - key_bits),
            ..Default::default()
        };
        // A cached registration would stay open to peers, with every right, after we closed it.
        let flags = if self.info.provider() == "verbs" { sys::OFI_MR_NOCACHE } else { 0 };
        // SAFETY: the domain is open, and the caller vouches for the range.
        let open = |out| unsafe { sys::fi_mr_regattr(self.object.raw(), &attr, flags, out) };
        let mut object = Object::open(self.object.clone(), open)?;
        if self.binds_registrations() {
            object.bind(&endpoint.0, 0)?;
            object.enable()?;
        }
        Ok(Registration { object, base: if self.has_mode(sys::FI_MR_VIRT_ADDR) { start as u64 } else { 0 } })
    }
}

/// Memory that the device may use.
pub(crate) struct Registration {
    object: Object<sys::fid_mr>,
    base: u64,
}

impl Registration {
    #[inline]
    pub(super) fn descriptor(&self) -> *mut c_void {
        // SAFETY: the region is open.
        unsafe { (*self.object.raw()).mem_desc }
    }

    pub(crate) fn key(&self) -> u64 {
        // SAFETY: the region is open.
        unsafe { (*self.object.raw()).key }
    }

    /// The address by which peers name its first byte.
    pub(crate) fn base(&self) -> u64 {
        self.base
    }
}

/// The peers of an endpoint that has no connections.
pub(crate) struct AddressVector(pub(super) Arc<Object<sys::fid_av>>);

impl AddressVector {
    /// The longest name that a provider may have.
    pub(crate) const MAX_NAME: usize = 256;

    pub(crate) fn open(domain: &Domain) -> Outcome<Self> {
        let mut attr = sys::fi_av_attr { type_: domain.info.domain().av_type, ..Default::default() };
        // SAFETY: the domain is open.
        let open = |out| unsafe { sys::fi_av_open(domain.object.raw(), &mut attr, out) };
        Ok(Self(Arc::new(Object::open(domain.object.clone(), open)?)))
    }

    pub(crate) fn insert(&self, name: &[u8]) -> Outcome<Peer> {
        // A name that is text goes as it is: shm reads it so, though the manual asks for a pointer to it.
        // The provider decides how much it reads, so give it the most that it could, ending in zeros.
        let (mut padded, mut peer) = ([0u64; Self::MAX_NAME / 8 + 1], NO_PEER);
        let room = &mut zerocopy::IntoBytes::as_mut_bytes(&mut padded)[..Self::MAX_NAME];
        room.get_mut(..name.len()).ok_or(Code(libc::EINVAL))?.copy_from_slice(name);
        // SAFETY: the vector is open, and there is room for one result.
        let inserted = unsafe { sys::fi_av_insert(self.0.raw(), padded.as_ptr().cast(), 1, &mut peer) };
        Code::check(inserted as isize)?;
        if inserted == 1 { Ok(peer) } else { Err(Code(libc::EADDRNOTAVAIL)) }
    }

    /// No operation may still be under way to the peer.
    pub(crate) fn remove(&self, mut peer: Peer) {
        // SAFETY: the vector is open. A failure only leaves the entry in place.
        unsafe { sys::fi_av_remove(self.0.raw(), &mut peer, 1) };
    }
}
