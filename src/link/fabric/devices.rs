//! Lists the devices that libfabric offers, and picks the one for an address.

use std::collections::HashSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::provider::{Native, Provider};
use super::raw::{self, Info, Kind};
use super::{Interface, datagrams, packet};
use crate::error::{Error, Result};
use crate::host::{self, Backing};
use crate::uri::{self, Address, Parsed, Transport};

/// The transports that have one provider each.
const CONNECTED: [(Transport, &str, Kind); 3] = [
    (Transport::Verbs, "verbs", Kind::ConnectedRma),
    (Transport::Tcp, "tcp", Kind::Connected),
    (Transport::Sock, "udp", Kind::Datagram),
];
/// The providers that are listed as `ofi` devices. Any other can still be named in a URI.
const CONNECTIONLESS: [&str; 7] = ["efa", "cxi", "opx", "psm3", "tcp", "tcp;ofi_rxm", "shm"];

/// What one provider offers by itself.
fn offers(provider: &str, kind: Kind, source: Option<SocketAddr>) -> Result<Vec<Info>> {
    let mut found = raw::find(provider, kind, source)?;
    found.retain(|info| kind != Kind::ReliableDatagram || info.max_size() >= packet::capacity(0));
    Ok(found)
}

/// A provider's devices that have an IP address, those that other hosts are likeliest to reach first.
fn addressed(provider: &str, kind: Kind) -> Result<Vec<(IpAddr, Info)>> {
    let found = offers(provider, kind, None)?.into_iter();
    let mut found: Vec<_> = found.filter_map(|info| Some((info.source()?.ip(), info))).collect();
    let sources = host::default_sources();
    // libfabric does not list the further addresses of the loopback interface, where a routed host keeps its own.
    for &source in &sources {
        if found.iter().any(|(ip, _)| ip.is_loopback()) && found.iter().all(|(ip, _)| *ip != source) {
            let unlisted = offers(provider, kind, Some((source, 0).into())).unwrap_or_default();
            found.extend(unlisted.into_iter().next().map(|info| (source, info)));
        }
    }
    // A link-local address needs a scope, which means nothing to another host.
    found.retain(|(ip, _)| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    let routed = |source| found.iter().find(|(ip, _)| ip == source).map(|(_, info)| info.domain_name());
    let routed: Vec<_> = sources.iter().filter_map(routed).collect();
    // First the interfaces of the default routes, and of their addresses those that the routes use.
    found.sort_by_cached_key(|(ip, info)| {
        let name = info.domain_name();
        let unrouted = (!routed.contains(&name)).then(|| Backing::of(&name));
        (!info.is_up(), ip.is_loopback(), unrouted, ip.is_ipv6(), !sources.contains(ip))
    });
    let mut seen = HashSet::new();
    found.retain(|(ip, _)| seen.insert(*ip));
    Ok(found)
}

/// How to listen on `socket`. `address` is for errors.
pub(super) fn choose(provider: &str, kind: Kind, mut socket: SocketAddr, address: &Address) -> Result<Info> {
    // An adapter's regions serve no other adapter, and an endpoint without connections has just one name.
    if socket.ip().is_unspecified() && matches!(kind, Kind::ConnectedRma | Kind::ReliableDatagram) {
        let first = addressed(provider, kind)?.into_iter().find(|(ip, _)| ip.is_ipv4() == socket.is_ipv4());
        socket.set_ip(first.map_or(socket.ip(), |(ip, _)| ip));
    }
    let found = offers(provider, kind, Some(host::with_port(socket, 0)))?;
    let Some(mut info) = found.into_iter().next() else { return Err(no_device(provider, kind, address)) };
    info.set_source(socket).map_err(|code| super::listen_error(address, code))?;
    Ok(info)
}

/// How to open an `ofi` endpoint at `place`: `HOST:PORT`, a device's name, or nothing for the first device.
pub(super) fn choose_connectionless(provider: &str, place: &str, address: &Address) -> Result<Info> {
    let kind = Kind::ReliableDatagram;
    let is_wanted = |info: &Info| place.is_empty() || info.domain_name() == place;
    let named = addressed(provider, kind)?.into_iter().find(|(_, info)| is_wanted(info));
    let given = match uri::host_and_port(place) {
        Some(Parsed::Named(_, name, port)) => {
            let found = host::look_up(&name, port);
            Some(own(&found.map_err(|reason| Error::Unreachable { uri: address.to_string(), reason })?))
        }
        Some(Parsed::Address(given)) => given.sockets().first().copied(),
        None => None,
    };
    match given.or(named.map(|(ip, _)| SocketAddr::new(ip, 0))) {
        Some(socket) => choose(provider, kind, socket, address),
        None => {
            offers(provider, kind, None)?.into_iter().find(is_wanted).ok_or_else(|| no_device(provider, kind, address))
        }
    }
}

/// Which of a name's addresses to listen on: the first that is this host's.
pub(super) fn own(sockets: &[SocketAddr]) -> SocketAddr {
    sockets.iter().copied().find(|&socket| host::is_own(socket)).unwrap_or(sockets[0])
}

/// Says why a provider cannot listen on `address`.
fn no_device(provider: &str, kind: Kind, address: &Address) -> Error {
    if offers(provider, kind, None).is_ok_and(|found| !found.is_empty()) {
        let reason = format!("no {provider} device of this host has that address");
        return Error::InvalidUri { uri: address.to_string(), reason };
    }
    let present = raw::providers().unwrap_or_default();
    let lack = match is_among(provider, &present) {
        true => shortfall(provider, kind).unwrap_or_else(|error| error.to_string()),
        false => "this libfabric lacks it, it found no hardware, or FI_PROVIDER hides it".into(),
    };
    Error::Unavailable {
        what: format!("the libfabric provider {provider}"),
        reason: format!("{lack}; the providers present are {}", present.join(", ")),
    }
}

fn is_among(provider: &str, present: &[String]) -> bool {
    provider.split(';').all(|part| present.iter().any(|name| name == part))
}

/// Why a provider [offers] nothing.
fn shortfall(provider: &str, kind: Kind) -> Result<String> {
    let too_short = || format!("it lacks messages of {} bytes (max_msg_size)", packet::capacity(0));
    Ok(raw::shortfall(provider, kind)?.unwrap_or_else(too_short))
}

/// See [`unusable`](super::unusable).
pub(super) fn unusable() -> Result<Vec<(String, String)>> {
    let (present, mut found) = (raw::providers()?, Vec::new());
    // Before 1.18, tcp has no endpoints without connections but through rxm.
    let connectionless = CONNECTIONLESS.into_iter().filter(|&provider| provider != "tcp");
    let connected = CONNECTED.map(|(_, provider, kind)| (provider, kind));
    for (provider, kind) in connected.into_iter().chain(connectionless.map(|name| (name, Kind::ReliableDatagram))) {
        if is_among(provider, &present) && offers(provider, kind, None)?.is_empty() {
            found.push((provider.into(), shortfall(provider, kind)?));
        }
    }
    Ok(found)
}

/// The address that peers should be given for a socket bound to `bound`.
pub(super) fn reachable(bound: SocketAddr) -> SocketAddr {
    if !bound.ip().is_unspecified() {
        return bound;
    }
    let loopback = if bound.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    let ours = addressed("tcp", Kind::Connected).unwrap_or_default();
    let sources = host::default_sources();
    let leads_out = |(ip, info): &&(IpAddr, Info)| {
        !ip.is_loopback() && (sources.contains(ip) || Backing::of(&info.domain_name()) != Backing::Guests)
    };
    let of_family = ours.iter().find(|(ip, _)| ip.is_ipv4() == bound.is_ipv4());
    // `[::]` takes IPv4 clients too, and many hosts have no IPv6 address that another could reach.
    let of_either = ours.iter().find(leads_out).filter(|_| bound.is_ipv6() && host::is_dual_stack());
    let best = of_family.filter(leads_out).or(of_either).or(of_family);
    SocketAddr::new(best.map_or(loopback, |(ip, _)| *ip), bound.port())
}

/// The MTU of the interface that has this address.
pub(super) fn mtu(ip: IpAddr) -> Option<usize> {
    let (_, info) = addressed("tcp", Kind::Connected).ok()?.into_iter().find(|(found, _)| *found == ip)?;
    attribute(&info.domain_name(), "mtu")
}

fn attribute<T: std::str::FromStr>(interface: &str, name: &str) -> Option<T> {
    fs::read_to_string(format!("/sys/class/net/{interface}/{name}")).ok()?.trim().parse().ok()
}

/// The PCI address of a network interface, or of the device that it is part of.
fn pci(interface: &str) -> Option<[u32; 4]> {
    let path = fs::canonicalize(format!("/sys/class/net/{interface}/device")).ok()?;
    path.iter().rev().find_map(|part| {
        let numbers = part.to_str()?.split([':', '.']).map(|number| u32::from_str_radix(number, 16).ok());
        numbers.collect::<Option<Vec<_>>>()?.try_into().ok()
    })
}

fn gpu_direct(info: &Info) -> Result<(), &'static str> {
    match raw::version().ok().and_then(|version| Provider::named(&info.provider()).native(version)) {
        Some(Native::Adapter) if info.has_gpu_memory() => Ok(()),
        Some(Native::Adapter) if !raw::has_cuda().unwrap_or(false) => Err("this libfabric was built without CUDA"),
        Some(Native::Adapter) => Err("the provider does not offer FI_HMEM on this adapter"),
        _ => Err("the provider moves bytes in software"),
    }
}

fn describe(info: &Info, unrestricted: &[Info], address: Address) -> Interface {
    let name = info.domain_name();
    Interface {
        provider: info.provider(),
        capabilities: Info::capabilities(unrestricted.iter().filter(|other| other.domain_name() == name)),
        up: info.is_up(),
        rate: info.rate().or_else(|| attribute::<u64>(&name, "speed")?.checked_mul(1_000_000)),
        pci: info.pci().or_else(|| pci(&name)),
        max_datagram: match address {
            Address::Socket(Transport::Sock, socket) => Some(datagrams::limit(socket, attribute(&name, "mtu"))),
            _ => None,
        },
        gpu_direct: gpu_direct(info).map_err(Into::into),
        name,
        address,
    }
}

/// See [`interfaces`](super::interfaces).
pub(super) fn list() -> Result<Vec<Interface>> {
    let mut all = Vec::new();
    for (transport, provider, kind) in CONNECTED {
        let unrestricted = offers(provider, Kind::Any, None)?;
        for (ip, info) in addressed(provider, kind)? {
            all.push(describe(&info, &unrestricted, Address::Socket(transport, SocketAddr::new(ip, 0))));
        }
    }
    for provider in CONNECTIONLESS {
        let ofi = |address| Address::Ofi { provider: provider.into(), address };
        let (kind, unrestricted) = (Kind::ReliableDatagram, offers(provider, Kind::Any, None)?);
        for (ip, info) in addressed(provider, kind)? {
            all.push(describe(&info, &unrestricted, ofi(SocketAddr::new(ip, 0).to_string())));
        }
        for info in offers(provider, kind, None)?.iter().filter(|info| !info.has_socket_names()) {
            let address = ofi(info.domain_name());
            if all.iter().all(|listed| listed.address != address) {
                all.push(describe(info, &unrestricted, address));
            }
        }
    }
    Ok(all)
}
