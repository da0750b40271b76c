//! This host's place on the network: its routes, its interfaces, and the addresses of a name.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::{fs, io};

use rustix::net::netdevice;

use crate::os::interfaces::{self, InterfaceAddress};

/// Reserved addresses that no network is given, so that only a default route leads to them.
const UNASSIGNED: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(192, 0, 0, 8)), IpAddr::V6(Ipv6Addr::new(0x2001, 0x20, 0, 0, 0, 0, 0, 1))];
/// How container and virtual machine managers name the interfaces that lead to their guests.
const GUEST_NETWORKS: [&str; 10] =
    ["docker", "br-", "podman", "cni", "flannel", "virbr", "lxcbr", "lxdbr", "vboxnet", "vmnet"];

/// The address of this family that stands for every interface.
pub(crate) fn wildcard(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// The same address and zone, on another port.
pub(crate) fn with_port(mut socket: SocketAddr, port: u16) -> SocketAddr {
    socket.set_port(port);
    socket
}

/// Turns an IPv4 address that an IPv6 socket reports, such as `::ffff:10.0.0.1`, back into IPv4.
pub(crate) fn canonical(socket: SocketAddr) -> SocketAddr {
    match socket.ip().to_canonical() {
        ip @ IpAddr::V4(_) => SocketAddr::new(ip, socket.port()),
        IpAddr::V6(_) => socket,
    }
}

/// The address that the kernel would send from to reach `peer`, with port 0.
pub(crate) fn source_towards(peer: SocketAddr) -> io::Result<SocketAddr> {
    // Connecting a datagram socket sends nothing: it only asks the kernel for the route.
    let socket = UdpSocket::bind((wildcard(peer.ip()), 0))?;
    socket.connect(peer)?;
    Ok(with_port(socket.local_addr()?, 0))
}

/// The addresses that the default routes use: IPv4's, then IPv6's.
pub(crate) fn default_sources() -> Vec<IpAddr> {
    UNASSIGNED.into_iter().filter_map(|ip| Some(source_towards((ip, 9).into()).ok()?.ip())).collect()
}

/// The addresses that an endpoint can be opened on, each with its interface's name, [in order](rank).
pub(crate) fn addresses() -> io::Result<Vec<(IpAddr, String)>> {
    let (mut found, sources) = (interfaces::list()?, default_sources());
    // Of the loopback interface's further addresses only one leads anywhere: a routed host keeps its own there.
    let usual = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
    found.retain(|found| !found.is_on_loopback || usual.contains(&found.ip) || sources.contains(&found.ip));
    found.sort_by_cached_key(|found| Reverse(rate(&found.name)));
    let mut found: Vec<_> = found.into_iter().map(|InterfaceAddress { ip, name, .. }| (ip, name)).collect();
    rank(&mut found, &sources, String::clone);
    Ok(found)
}

/// Puts first the addresses that other hosts are likeliest to reach, and drops repeated and link-local ones, whose zone
/// would mean nothing to another host. `sources` are the [default ones](default_sources).
pub(crate) fn rank<T>(found: &mut Vec<(IpAddr, T)>, sources: &[IpAddr], interface_of: impl Fn(&T) -> String) {
    found.retain(|(ip, _)| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    let routed = |source| found.iter().find(|(ip, _)| ip == source).map(|(_, it)| interface_of(it));
    let routed: Vec<_> = sources.iter().filter_map(routed).collect();
    // First the interfaces of the default routes, and of their addresses those that the routes use.
    found.sort_by_cached_key(|(ip, it)| {
        let name = interface_of(it);
        let unrouted = (!routed.contains(&name)).then(|| InterfaceKind::of(&name));
        (ip.is_loopback(), unrouted, ip.is_ipv6(), !sources.contains(ip))
    });
    let mut seen = HashSet::new();
    found.retain(|(ip, _)| seen.insert(*ip));
}

/// The address that peers should be given for a socket bound to `bound`, which may take `both_families`.
pub(crate) fn reachable(bound: SocketAddr, both_families: bool) -> SocketAddr {
    if !bound.ip().is_unspecified() {
        return bound;
    }
    let loopback = if bound.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    let (ours, sources) = (addresses().unwrap_or_default(), default_sources());
    let leads_out = |(ip, name): &&(IpAddr, String)| {
        !ip.is_loopback() && (sources.contains(ip) || InterfaceKind::of(name) != InterfaceKind::Guests)
    };
    let of_family = ours.iter().find(|(ip, _)| ip.is_ipv4() == bound.is_ipv4());
    // Many hosts have no IPv6 address that another could reach.
    let of_either = ours.iter().find(leads_out).filter(|_| both_families);
    let best = of_family.filter(leads_out).or(of_either).or(of_family);
    SocketAddr::new(best.map_or(loopback, |(ip, _)| *ip), bound.port())
}

/// Which of a name's addresses to listen on: the first that is this host's.
pub(crate) fn own(sockets: &[SocketAddr]) -> SocketAddr {
    sockets.iter().copied().find(|&socket| is_own(socket)).unwrap_or(sockets[0])
}

/// Whether packets for `socket` stay on this host.
pub(crate) fn is_own(socket: SocketAddr) -> bool {
    match canonical(socket) {
        socket if socket.ip().is_loopback() || socket.ip().is_unspecified() => true,
        // The route to an interface's second address in a subnet starts at its first. A bind alone proves nothing
        // either, given `ip_nonlocal_bind`. But only an address of ours can be a route's source.
        SocketAddr::V4(socket) => {
            !socket.ip().is_multicast()
                && UdpSocket::bind((*socket.ip(), 0)).and_then(|udp| udp.connect(socket)).is_ok()
        }
        SocketAddr::V6(_) => source_towards(socket).is_ok_and(|source| source.ip() == socket.ip()),
    }
}

/// Whether a socket bound to `[::]` carries IPv4 too.
pub(crate) fn is_dual_stack() -> bool {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};
    socket_with(AddressFamily::INET6, SocketType::DGRAM, SocketFlags::CLOEXEC, None).and_then(sockopt::ipv6_v6only)
        == Ok(false)
}

/// Every address of a name, IPv4 first so that both ends of a connection choose alike. It may wait for a name server.
pub(crate) fn look_up(host: &str, port: u16) -> Result<Vec<SocketAddr>, String> {
    let unknown = |cause: &dyn std::fmt::Display| format!("unknown host {host:?}: {cause}");
    let mut sockets = Vec::new();
    for socket in (host, port).to_socket_addrs().map_err(|error| unknown(&error))? {
        if !sockets.contains(&socket) {
            sockets.push(socket);
        }
    }
    sockets.sort_by_key(SocketAddr::is_ipv6);
    if sockets.is_empty() { Err(unknown(&"it has no address")) } else { Ok(sockets) }
}

pub(crate) fn interface_index(name: &str) -> Option<u32> {
    netdevice::name_to_index(UnixDatagram::unbound().ok()?, name).ok()
}

pub(crate) fn interface_name(index: u32) -> Option<String> {
    netdevice::index_to_name(UnixDatagram::unbound().ok()?, index).ok()
}

fn attribute<T: std::str::FromStr>(interface: &str, name: &str) -> Option<T> {
    fs::read_to_string(format!("/sys/class/net/{interface}/{name}")).ok()?.trim().parse().ok()
}

pub(crate) fn mtu(interface: &str) -> Option<usize> {
    attribute(interface, "mtu")
}

/// An interface's bits a second.
pub(crate) fn rate(interface: &str) -> Option<u64> {
    attribute::<u64>(interface, "speed")?.checked_mul(1_000_000)
}

/// The PCI address of an interface, or of the device that it is part of.
pub(crate) fn pci(interface: &str) -> Option<[u32; 4]> {
    let path = fs::canonicalize(format!("/sys/class/net/{interface}/device")).ok()?;
    path.iter().rev().find_map(|part| {
        let numbers = part.to_str()?.split([':', '.']).map(|number| u32::from_str_radix(number, 16).ok());
        numbers.collect::<Option<Vec<_>>>()?.try_into().ok()
    })
}

/// What is behind an interface, the likeliest to lead to other hosts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum InterfaceKind {
    /// An adapter, or a bond, VLAN or bridge on one.
    Hardware,
    /// Such as a container's end of a virtual cable.
    Virtual,
    /// A bridge or tunnel that leads to this host's own containers and virtual machines.
    Guests,
}

impl InterfaceKind {
    fn of(interface: &str) -> Self {
        Self::described_in(Path::new("/sys/class/net"), interface)
    }

    fn described_in(class: &Path, interface: &str) -> Self {
        let folder = class.join(interface);
        if has_adapter(&folder) {
            Self::Hardware
        } else if ["bridge", "tun_flags"].iter().any(|mark| folder.join(mark).exists())
            || GUEST_NETWORKS.iter().any(|start| interface.starts_with(start))
        {
            Self::Guests
        } else {
            Self::Virtual
        }
    }
}

fn has_adapter(interface: &Path) -> bool {
    let is_lower = |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b"lower_");
    let mut beneath = fs::read_dir(interface).into_iter().flatten().flatten().filter(is_lower);
    interface.join("device").exists() || beneath.any(|entry| has_adapter(&entry.path()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_counts_as_hardware_if_an_adapter_is_anywhere_beneath_it() {
        let class = std::env::temp_dir().join(format!("fabricci-interfaces-{}", std::process::id()));
        for folder in ["eth0/device", "br0/bridge", "br0/lower_bond0/lower_eth1/device", "br1/bridge", "br1/lower_v"] {
            fs::create_dir_all(class.join(folder)).unwrap();
        }
        let found = ["eth0", "br0", "veth0", "br1", "docker0"].map(|name| InterfaceKind::described_in(&class, name));
        fs::remove_dir_all(class).unwrap();
        assert_eq!(
            found,
            [
                InterfaceKind::Hardware,
                InterfaceKind::Hardware,
                InterfaceKind::Virtual,
                InterfaceKind::Guests,
                InterfaceKind::Guests
            ]
        );
    }
}
