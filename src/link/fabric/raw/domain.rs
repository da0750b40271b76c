//! A fabric with its one domain, and the regions and address vectors in it.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use libfabric_sys as sys;

use super::object::Object;
use super::{Code, FiResult, Info};
use crate::link::fabric::quirks::{NativeMode, Provider};
use crate::memory::{Access, Direction, Gpu, GpuKind};

/// A peer's number in an address vector.
pub(crate) type FiAddr = sys::fi_addr_t;
/// What a connected endpoint passes for its peer.
pub(crate) const NO_PEER: FiAddr = sys::FI_ADDR_UNSPEC;

/// cxi's own commands to a domain, each of which takes a C `bool`.
const CXI_SET_OPTIMIZED_MRS: c_int = -(0xccc << 16) + 5;
const CXI_SET_PROV_KEY_CACHE: c_int = -(0xccc << 16) + 7;

/// What memory is registered for.
#[derive(Clone, Copy)]
pub(crate) enum Rights {
    Packets,
    /// For what peers may do, as the source of our writes, and if `writable` as the target of our reads.
    Region {
        access: Access,
        writable: bool,
    },
}

/// An open device.
pub(crate) struct Domain {
    pub(super) fabric: Arc<Object<sys::fid_fabric>>,
    pub(super) object: Arc<Object<sys::fid_domain>>,
    pub(crate) info: Arc<Info>,
    pub(crate) provider: Provider,
    /// How RMA can go natively, unless the endpoint [emulates it](super::FiEndpoint::emulates_rma).
    pub(crate) native: Option<NativeMode>,
}

impl Domain {
    pub(crate) fn open(info: Info) -> FiResult<Self> {
        let (provider, info) = (Provider::named(&info.provider), Arc::new(info));
        let mut fabric = Object::open(info.clone(), |out| {
            let _lock = provider.lock_globals();
            // SAFETY: the attributes are libfabric's own, and outlive the fabric.
            unsafe { (info.library.fi_fabric)(info.get().fabric_attr, out, null_mut()) }
        })?;
        fabric.locks_to_close = Some(provider);
        let fabric = Arc::new(fabric);
        // SAFETY: the fabric is open, and outlives the domain.
        let object = Object::open(fabric.clone(), |out| unsafe { sys::fi_domain(fabric.raw(), info.raw(), out) })?;
        // By default cxi's keys are mere addresses or indices, which outlive their regions.
        let turn_off = |command| {
            // SAFETY: the domain is open, and these commands read one `bool`.
            unsafe { sys::fi_control(object.fid(), command, std::ptr::from_mut(&mut false).cast()) == 0 }
        };
        let has_sound_keys =
            provider != Provider::Cxi || turn_off(CXI_SET_PROV_KEY_CACHE) && turn_off(CXI_SET_OPTIMIZED_MRS);
        let native = super::version().ok().and_then(|version| provider.native(version));
        let native = native.filter(|_| info.get().caps & u64::from(sys::FI_RMA) != 0 && has_sound_keys);
        Ok(Self { fabric, object: Arc::new(object), info, provider, native })
    }

    fn has_mode(&self, mode: u32) -> bool {
        self.info.domain().mr_mode & mode as c_int != 0
    }

    /// Whether message buffers must be registered.
    pub(crate) fn registers_buffers(&self) -> bool {
        self.has_mode(sys::FI_MR_LOCAL)
    }

    /// Whether a registration belongs to one endpoint. It must then be [bound](super::FiEndpoint::bind) to it and close before it.
    pub(crate) fn binds_registrations(&self) -> bool {
        self.has_mode(sys::FI_MR_ENDPOINT)
    }

    /// # Safety
    /// The range must stay mapped until the registration is dropped.
    pub(crate) unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        rights: Rights,
        gpu: Option<Gpu>,
    ) -> FiResult<FiMr> {
        let access = self.access(rights);
        // Where the key is ours to pick, no stranger can guess it, and no stale one names a later region.
        let key_bits = (self.info.domain().mr_key_size as u32).clamp(1, 8) * 8;
        let key = crate::os::random().map_err(|_| Code(libc::EIO))?;
        let range = sys::iovec { iov_base: start.cast(), iov_len: len };
        // Later versions' attributes are longer, and not every provider heeds the version that we asked for.
        let mut attr = [sys::fi_mr_attr::default(); 2];
        attr[0] = sys::fi_mr_attr {
            mr_iov: &range,
            iov_count: 1,
            access: access.into(),
            requested_key: (key >> (65 - key_bits)).max(1),
            ..Default::default()
        };
        if let Some(Gpu { kind: GpuKind::Cuda, ordinal }) = gpu {
            (attr[0].iface, attr[0].device.cuda) = (sys::FI_HMEM_CUDA, ordinal as c_int);
        }
        // A cached registration would stay open to peers, with every right, after we closed it.
        let flags = if self.provider == Provider::Verbs { sys::OFI_MR_NOCACHE } else { 0 };
        // SAFETY: the domain is open, and the caller vouches for the range.
        let open = |out| unsafe { sys::fi_mr_regattr(self.object.raw(), attr.as_ptr(), flags, out) };
        let object = Object::open(self.object.clone(), open)?;
        let base = if self.has_mode(sys::FI_MR_VIRT_ADDR) { start as u64 } else { 0 };
        Ok(FiMr { object, base, takes_reads: access & sys::FI_READ != 0 })
    }

    /// No more than is needed, as providers widen these: efa lets peers read what can be sent, and iWARP lets them
    /// write what we can read into.
    fn access(&self, rights: Rights) -> u32 {
        let Rights::Region { access, writable } = rights else { return sys::FI_SEND | sys::FI_RECV };
        let peers_write = access.allows(Direction::Write);
        let wanted = [
            (sys::FI_WRITE, true),
            (sys::FI_READ, writable && (peers_write || !self.info.is_iwarp)),
            (sys::FI_REMOTE_READ, access.allows(Direction::Read)),
            (sys::FI_REMOTE_WRITE, peers_write),
        ];
        wanted.into_iter().filter(|&(_, is_wanted)| is_wanted).fold(0, |all, (right, _)| all | right)
    }
}

/// A registration of memory, which lets the device use it.
pub(crate) struct FiMr {
    pub(super) object: Object<sys::fid_mr>,
    /// The address by which peers name its first byte.
    pub(crate) base: u64,
    /// Whether our own reads may land in it.
    pub(crate) takes_reads: bool,
}

impl FiMr {
    pub(super) fn descriptor(&self) -> *mut c_void {
        // SAFETY: the region is open.
        unsafe { (*self.object.raw()).mem_desc }
    }

    pub(crate) fn key(&self) -> u64 {
        // SAFETY: the region is open.
        unsafe { (*self.object.raw()).key }
    }
}

/// The peers of an endpoint that has no connections.
pub(crate) struct AddressVector(pub(super) Arc<Object<sys::fid_av>>);

impl AddressVector {
    /// The longest name that a provider may have.
    pub(crate) const MAX_NAME: usize = 256;

    pub(crate) fn open(domain: &Domain) -> FiResult<Self> {
        // With a map, which it allows under PSM3_MULTI_EP=0, psm3 reports a failure to connect and does not abort.
        let type_ = if domain.provider == Provider::Psm3 { sys::FI_AV_MAP } else { domain.info.domain().av_type };
        let mut attr = sys::fi_av_attr { type_, ..Default::default() };
        // SAFETY: the domain is open.
        let open = |out| unsafe { sys::fi_av_open(domain.object.raw(), &mut attr, out) };
        Ok(Self(Arc::new(Object::open(domain.object.clone(), open)?)))
    }

    pub(crate) fn insert(&self, name: &[u8]) -> FiResult<FiAddr> {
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
    pub(crate) fn remove(&self, mut peer: FiAddr) {
        // SAFETY: the vector is open. A failure only leaves the entry in place.
        unsafe { sys::fi_av_remove(self.0.raw(), &mut peer, 1) };
    }
}
