//! Reads what libfabric says that it offers.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::offset_of;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::ptr::{NonNull, null, null_mut};

use libfabric_sys as sys;

use super::error::library;
use super::{Code, FiResult};
use crate::error::Result;
use crate::link::fabric::quirks::{NativeMode, Provider, is_cache_off};

/// One `fi_info`: a way to open an endpoint. The fields are copies of what it said when we got it.
pub(crate) struct Info {
    raw: NonNull<sys::fi_info>,
    pub(super) library: &'static sys::Library,
    pub(crate) provider: String,
    pub(super) fabric_name: String,
    pub(crate) domain_name: String,
    pub(crate) inject_size: usize,
    pub(crate) max_size: usize,
    pub(crate) max_receives: usize,
    pub(super) is_iwarp: bool,
    pub(crate) is_up: bool,
    /// Bits a second.
    pub(crate) rate: Option<u64>,
}

/// The parts of an `fi_info` that requirements set.
pub(super) struct Hints<'a> {
    pub(super) info: &'a mut sys::fi_info,
    pub(super) tx: &'a mut sys::fi_tx_attr,
    pub(super) rx: &'a mut sys::fi_rx_attr,
    pub(super) endpoint: &'a mut sys::fi_ep_attr,
    pub(super) domain: &'a mut sys::fi_domain_attr,
    pub(super) fabric: &'a mut sys::fi_fabric_attr,
}

// SAFETY: it is plain data that we own.
unsafe impl Send for Info {}
// SAFETY: `&self` only reads it.
unsafe impl Sync for Info {}

/// libfabric's major and minor version.
pub(crate) fn version() -> Result<(u16, u16)> {
    // SAFETY: it takes no arguments.
    let version = unsafe { (library()?.fi_version)() };
    Ok(((version >> 16) as u16, version as u16))
}

/// The providers that were built in, whether or not they have a device here.
pub(crate) fn providers() -> Result<Vec<String>> {
    let found = Info::ask(library()?, sys::API_VERSION, null(), sys::FI_PROV_ATTR_ONLY);
    let found = found.map_err(|code| code.during("list providers"))?;
    let mut names: Vec<_> = found.iter().map(|info| info.provider.clone()).collect();
    names.retain(|name| !name.starts_with("ofi_hook_") && !name.starts_with("off_"));
    names.sort();
    names.dedup();
    Ok(names)
}

/// Whether libfabric was built with CUDA, which shows only in the settings that it has.
pub(crate) fn has_cuda() -> Result<bool> {
    let (library, mut list, mut count) = (library()?, null_mut(), 0);
    // SAFETY: on success the list has that many entries, each with a name, and is ours to free.
    unsafe {
        if (library.fi_getparams)(&mut list, &mut count) != 0 || list.is_null() {
            return Ok(false);
        }
        let settings = std::slice::from_raw_parts(list, count as usize);
        let found = settings.iter().any(|setting| CStr::from_ptr(setting.name) == c"FI_HMEM_CUDA_USE_GDRCOPY");
        (library.fi_freeparams)(list);
        Ok(found)
    }
}

impl Info {
    /// # Safety
    /// `raw` must be null, or an `fi_info` from libfabric that nothing else frees.
    pub(super) unsafe fn adopt(library: &'static sys::Library, raw: *mut sys::fi_info) -> FiResult<Self> {
        let raw = NonNull::new(raw).ok_or(Code(libc::ENOMEM))?;
        // SAFETY: libfabric allocates every attribute struct with the `fi_info`. Other pointers are null or valid.
        unsafe {
            let info = raw.as_ref();
            let link = info.nic.as_ref().and_then(|nic| nic.link_attr.as_ref());
            Ok(Self {
                raw,
                library,
                provider: text((*info.fabric_attr).prov_name),
                fabric_name: text((*info.fabric_attr).name),
                domain_name: text((*info.domain_attr).name),
                inject_size: (*info.tx_attr).inject_size,
                max_size: (*info.ep_attr).max_msg_size,
                max_receives: (*info.rx_attr).size,
                is_iwarp: (*info.ep_attr).protocol == sys::FI_PROTO_IWARP,
                is_up: link.is_none_or(|link| link.state != sys::FI_LINK_DOWN),
                rate: link.map(|link| link.speed as u64).filter(|&rate| rate > 0),
            })
        }
    }

    pub(super) fn blank(library: &'static sys::Library) -> FiResult<Self> {
        // SAFETY: a copy of null is a blank `fi_info`, which is ours.
        unsafe { Self::adopt(library, (library.fi_dupinfo)(null())) }
    }

    pub(crate) fn copy(&self) -> FiResult<Self> {
        // SAFETY: the original is valid, and the copy is ours.
        unsafe { Self::adopt(self.library, (self.library.fi_dupinfo)(self.raw())) }
    }

    /// Calls `fi_getinfo`.
    pub(super) fn ask(
        library: &'static sys::Library,
        api: u32,
        hints: *const sys::fi_info,
        flags: u64,
    ) -> FiResult<Vec<Self>> {
        let (mut next, mut all) = (null_mut(), Vec::new());
        // SAFETY: the hints are null or valid, and the list is ours.
        match -unsafe { (library.fi_getinfo)(api, null(), null(), flags, hints, &mut next) } {
            0 => {}
            libc::ENODATA => return Ok(all),
            code => return Err(Code(code)),
        }
        while !next.is_null() {
            // SAFETY: each entry is its own allocation, so once unlinked it can be freed alone.
            let rest = std::mem::replace(unsafe { &mut (*next).next }, null_mut());
            // SAFETY: the entry is ours.
            all.push(unsafe { Self::adopt(library, next) }?);
            next = rest;
        }
        Ok(all)
    }

    pub(super) fn hints(&mut self) -> Hints<'_> {
        // SAFETY: we own it, and libfabric allocates every attribute struct with it.
        unsafe {
            let info = self.raw.as_mut();
            let (tx, rx, endpoint) = (&mut *info.tx_attr, &mut *info.rx_attr, &mut *info.ep_attr);
            Hints { tx, rx, endpoint, domain: &mut *info.domain_attr, fabric: &mut *info.fabric_attr, info }
        }
    }

    pub(super) fn raw(&self) -> *mut sys::fi_info {
        self.raw.as_ptr()
    }

    pub(crate) fn get(&self) -> &sys::fi_info {
        // SAFETY: we own it.
        unsafe { self.raw.as_ref() }
    }

    pub(super) fn domain(&self) -> &sys::fi_domain_attr {
        // SAFETY: libfabric allocates every attribute struct with the `fi_info`.
        unsafe { &*self.get().domain_attr }
    }

    pub(crate) fn has_gpu_memory(&self) -> bool {
        self.get().caps & sys::FI_HMEM != 0
    }

    /// Checks that RMA in this mode can be trusted with a GPU's memory.
    pub(crate) fn gpu_direct(&self, native: Option<NativeMode>) -> Result<(), &'static str> {
        match native {
            Some(NativeMode::Adapter) if !self.has_gpu_memory() => Err(match has_cuda() {
                Ok(true) => "the provider does not offer FI_HMEM on this adapter",
                _ => "this libfabric was built without CUDA",
            }),
            // A cached registration outlives its closing. One that bypasses the cache is taken for the host's, and the
            // processor then copies short writes from it.
            Some(NativeMode::Adapter) if Provider::named(&self.provider) == Provider::Verbs && !is_cache_off() => {
                Err("verbs mishandles a GPU's memory while libfabric has a cache: set FI_MR_CACHE_MAX_COUNT=0")
            }
            Some(NativeMode::Adapter) => Ok(()),
            _ => Err("the provider moves bytes in software"),
        }
    }

    /// Whether endpoints' names are IP addresses with ports.
    pub(crate) fn has_socket_names(&self) -> bool {
        matches!(self.get().addr_format, sys::FI_SOCKADDR | sys::FI_SOCKADDR_IN | sys::FI_SOCKADDR_IN6)
    }

    pub(crate) fn source(&self) -> Option<SocketAddr> {
        // SAFETY: the name is ours, and has that length.
        let name = unsafe { bytes(self.get().src_addr, self.get().src_addrlen) };
        socket_from_name(name).filter(|_| self.has_socket_names())
    }

    /// Whom a request is from. verbs in 1.17 leaves a request's address format unset, so that is not checked.
    pub(crate) fn destination(&self) -> Option<SocketAddr> {
        // SAFETY: as in `source`.
        socket_from_name(unsafe { bytes(self.get().dest_addr, self.get().dest_addrlen) })
    }

    /// Also sets the address family.
    pub(crate) fn set_source(&mut self, source: SocketAddr) -> FiResult {
        // SAFETY: we own the `fi_info`, whose names come from `malloc`.
        unsafe {
            let info = self.raw.as_mut();
            info.addr_format = if source.is_ipv4() { sys::FI_SOCKADDR_IN } else { sys::FI_SOCKADDR_IN6 };
            replace(&mut info.src_addr, &mut info.src_addrlen, &socket_to_name(source))
        }
    }

    pub(crate) fn set_destination(&mut self, name: &[u8]) -> FiResult {
        // SAFETY: as in `set_source`.
        unsafe {
            let info = self.raw.as_mut();
            replace(&mut info.dest_addr, &mut info.dest_addrlen, name)
        }
    }

    /// The capabilities that any of `offers` has. Messages and RMA are always among them, since frames supply RMA.
    pub(crate) fn capabilities<'a>(offers: impl Iterator<Item = &'a Self>) -> Vec<&'static str> {
        let bits = offers.fold(u64::from(sys::FI_MSG | sys::FI_RMA), |bits, info| bits | info.get().caps);
        let known = [
            (sys::FI_MSG.into(), "msg"),
            (sys::FI_RMA.into(), "rma"),
            (sys::FI_TAGGED.into(), "tagged"),
            (sys::FI_ATOMIC.into(), "atomic"),
            (sys::FI_HMEM, "hmem"),
            (sys::FI_LOCAL_COMM, "local_comm"),
            (sys::FI_REMOTE_COMM, "remote_comm"),
        ];
        known.into_iter().filter(|(bit, _)| bits & bit != 0).map(|(_, name)| name).collect()
    }

    pub(crate) fn pci(&self) -> Option<[u32; 4]> {
        // SAFETY: each pointer is null or to something that the `fi_info` owns, and the union has this one member.
        let pci = unsafe {
            self.get().nic.as_ref()?.bus_attr.as_ref().filter(|bus| bus.bus_type == sys::FI_BUS_PCI)?.attr.pci
        };
        Some([pci.domain_id.into(), pci.bus_id.into(), pci.device_id.into(), pci.function_id.into()])
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: we own it.
        unsafe { (self.library.fi_freeinfo)(self.raw()) }
    }
}

/// # Safety
/// `start` must be null or a C string.
unsafe fn text(start: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if start.is_null() { String::new() } else { unsafe { CStr::from_ptr(start) }.to_string_lossy().into_owned() }
}

/// # Safety
/// `start` must be null, or readable for `len` bytes while the result lives.
unsafe fn bytes<'a>(start: *const c_void, len: usize) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if start.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(start.cast(), len) } }
}

/// # Safety
/// `start` must be null or from `malloc`.
unsafe fn replace(start: &mut *mut c_void, len: &mut usize, name: &[u8]) -> FiResult {
    // SAFETY: the old name is freed once, and the new one is allocated before it is filled.
    unsafe {
        libc::free(*start);
        (*start, *len) = (null_mut(), 0);
        if !name.is_empty() {
            let copy = NonNull::new(libc::malloc(name.len())).ok_or(Code(libc::ENOMEM))?.as_ptr();
            copy.copy_from_nonoverlapping(name.as_ptr().cast(), name.len());
            (*start, *len) = (copy, name.len());
        }
    }
    Ok(())
}

const IPV4_AT: usize = offset_of!(libc::sockaddr_in, sin_addr);
const IPV6_AT: usize = offset_of!(libc::sockaddr_in6, sin6_addr);
const ZONE_AT: usize = offset_of!(libc::sockaddr_in6, sin6_scope_id);

/// The bytes of a `sockaddr_in` or `sockaddr_in6`.
pub(crate) fn socket_to_name(socket: SocketAddr) -> Vec<u8> {
    let name = rustix::net::SocketAddrAny::from(socket);
    // SAFETY: that many bytes are initialized, since neither struct has padding.
    unsafe { bytes(name.as_ptr().cast(), name.addr_len() as usize) }.to_vec()
}

pub(crate) fn socket_from_name(name: &[u8]) -> Option<SocketAddr> {
    let ip = match c_int::from(u16::from_ne_bytes(*name.first_chunk()?)) {
        libc::AF_INET => IpAddr::from(*name.get(IPV4_AT..)?.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*name.get(IPV6_AT..)?.first_chunk::<16>()?),
        _ => return None,
    };
    let port = u16::from_be_bytes([name[2], name[3]]);
    Some(match (ip, name.get(ZONE_AT..).and_then(<[u8]>::first_chunk)) {
        (IpAddr::V6(ip), Some(&zone)) => SocketAddrV6::new(ip, port, 0, u32::from_ne_bytes(zone)).into(),
        _ => SocketAddr::new(ip, port),
    })
}

/// An endpoint's name without the zeros at its end, which an address vector puts back.
pub(crate) fn trimmed_name(name: &[u8]) -> &[u8] {
    &name[..name.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}
