//! Lists the devices that libfabric offers, and picks the one for an address.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::raw::{self, Info, Kind};
use super::{Interface, datagrams};
use crate::error::{Error, Result};
use crate::uri::{Address, Transport};

/// The address of this family that stands for every interface.
pub(super) fn wildcard(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// A provider's devices that a URI can name, those that other hosts can reach first.
fn addressed(provider: &str, kind: Kind) -> Result<Vec<(IpAddr, Info)>> {
    let found = Info::find(Some(provider), kind, None)?.into_iter().filter(|info| is_plain(info, provider));
    let mut found: Vec<_> = found.filter_map(|info| Some((info.source()?.ip(), info))).collect();
    // A link-local address needs a scope, which means nothing to another host.
    found.retain(|(ip, _)| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    found.sort_by_key(|(ip, info)| (!info.is_up(), ip.is_loopback(), ip.is_ipv6()));
    let mut seen = Vec::new();
    found.retain(|(ip, _)| !seen.contains(ip) && (seen.push(*ip), true).1);
    Ok(found)
}

/// libfabric also offers a provider with others layered on it, and verbs with a second kind of connection.
fn is_plain(info: &Info, provider: &str) -> bool {
    info.provider().eq_ignore_ascii_case(provider) && !info.domain_name().ends_with("-xrc")
}

/// How to listen on `source`, or on the provider's default device. `address` is for errors.
pub(super) fn choose(provider: &str, kind: Kind, source: Option<SocketAddr>, address: &Address) -> Result<Info> {
    let mut source = source;
    // An adapter's regions and queues serve no other adapter, so it cannot listen on all at once.
    if let Some(socket) = source.as_mut().filter(|socket| socket.ip().is_unspecified() && provider.starts_with("verbs"))
    {
        let first = addressed(provider, kind)?.into_iter().find(|(ip, _)| ip.is_ipv4() == socket.is_ipv4());
        socket.set_ip(first.map_or(socket.ip(), |(ip, _)| ip));
    }
    let find = |source| {
        Ok::<_, Error>(Info::find(Some(provider), kind, source)?.into_iter().find(|info| is_plain(info, provider)))
    };
    if let Some(mut info) = find(source.map(|socket| SocketAddr::new(socket.ip(), 0)))? {
        if let Some(socket) = source {
            info.set_source(&raw::socket_to_name(socket)).map_err(|code| super::listen_error(address, code))?;
        }
        return Ok(info);
    }
    if source.is_some() && find(None)?.is_some() {
        return Err(Error::InvalidUri {
            uri: address.to_string(),
            reason: format!("no {provider} device of this host has that address"),
        });
    }
    let present = raw::providers()?;
    let built_in = provider.split(';').all(|part| present.iter().any(|name| name == part));
    let lack =
        if built_in { "it has no suitable device here" } else { "this libfabric lacks it, or FI_PROVIDER hides it" };
    Err(Error::Unavailable {
        what: format!("the libfabric provider {provider}"),
        reason: format!("{lack}; the providers present are {}", present.join(", ")),
    })
}

/// The address that peers should be given for a socket bound to `bound`.
pub(super) fn reachable(bound: SocketAddr) -> SocketAddr {
    if !bound.ip().is_unspecified() {
        return bound;
    }
    let loopback = if bound.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    let ours = addressed("tcp", Kind::Connected).unwrap_or_default();
    let ip = ours.into_iter().map(|(ip, _)| ip).find(|ip| ip.is_ipv4() == bound.is_ipv4());
    SocketAddr::new(ip.unwrap_or(loopback), bound.port())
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

fn describe(info: &Info, address: Address) -> Interface {
    let name = info.domain_name();
    Interface {
        provider: info.provider(),
        capabilities: info.capabilities(),
        up: info.is_up(),
        rate: info.rate().or_else(|| attribute::<u64>(&name, "speed")?.checked_mul(1_000_000)),
        pci: info.pci().or_else(|| pci(&name)),
        max_datagram: match address {
            Address::Socket(Transport::Sock, socket) => Some(datagrams::limit(socket, attribute(&name, "mtu"))),
            _ => None,
        },
        name,
        address,
    }
}

/// See [`interfaces`](super::interfaces).
pub(super) fn list() -> Result<Vec<Interface>> {
    let mut all = Vec::new();
    for (transport, provider, kind) in [
        (Transport::Verbs, "verbs", Kind::ConnectedRma),
        (Transport::Tcp, "tcp", Kind::Connected),
        (Transport::Sock, "udp", Kind::Datagram),
    ] {
        for (ip, info) in addressed(provider, kind)? {
            all.push(describe(&info, Address::Socket(transport, SocketAddr::new(ip, 0))));
        }
    }
    Ok(all)
}
