//! The IP addresses of this host's network interfaces.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::net::IpAddr;
use std::{io, ptr};

/// One address of an interface that is up and has a carrier.
pub(crate) struct InterfaceAddress {
    pub(crate) name: String,
    pub(crate) ip: IpAddr,
    pub(crate) is_on_loopback: bool,
}

pub(crate) fn list() -> io::Result<Vec<InterfaceAddress>> {
    let mut first = ptr::null_mut();
    // SAFETY: the pointer is valid for the call.
    if unsafe { libc::getifaddrs(&mut first) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the entries are as the call left them, and are freed only after their last use.
    unsafe {
        let entries = std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref());
        let addresses = entries.filter_map(|entry| address_of(entry)).collect();
        libc::freeifaddrs(first);
        Ok(addresses)
    }
}

/// # Safety
/// The entry must be one from `getifaddrs`.
unsafe fn address_of(entry: &libc::ifaddrs) -> Option<InterfaceAddress> {
    let has = |flag: i32| entry.ifa_flags & flag as u32 != 0;
    // SAFETY: the name ends in a zero, and an address is of the type that its family says.
    let (name, ip) = unsafe {
        let address = entry.ifa_addr;
        let ip = match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => address.cast::<libc::sockaddr_in>().read().sin_addr.s_addr.to_ne_bytes().into(),
            libc::AF_INET6 => address.cast::<libc::sockaddr_in6>().read().sin6_addr.s6_addr.into(),
            _ => return None,
        };
        (CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned(), ip)
    };
    let is_on_loopback = has(libc::IFF_LOOPBACK);
    (has(libc::IFF_UP) && has(libc::IFF_RUNNING)).then_some(InterfaceAddress { name, ip, is_on_loopback })
}
