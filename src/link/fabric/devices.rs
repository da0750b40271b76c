//! Lists the devices that libfabric offers, and picks the one for an address.

use std::net::{IpAddr, SocketAddr};

use super::packets::{datagram_limit, packet_capacity};
use super::quirks::Provider;
use super::raw::{self, EndpointKind, Info};
use crate::error::{Error, Result};
use crate::host;
use crate::link::Interface;
use crate::uri::{self, Address, Parsed, Transport};

/// The transports that have one provider each.
const CONNECTED: [(Transport, &str, EndpointKind); 2] =
    [(Transport::Verbs, "verbs", EndpointKind::ConnectedRma), (Transport::Sock, "udp", EndpointKind::Datagram)];
/// The providers that are listed as `ofi` devices. Any other can still be named in a URI.
const CONNECTIONLESS: [&str; 7] = ["efa", "cxi", "opx", "psm3", "tcp", "tcp;ofi_rxm", "shm"];

/// What one provider offers by itself.
fn offers(provider: &str, kind: EndpointKind, source: Option<SocketAddr>) -> Result<Vec<Info>> {
    let mut found = raw::find(provider, kind, source)?;
    found.retain(|info| kind != EndpointKind::ReliableDatagram || info.max_size >= packet_capacity(0));
    Ok(found)
}

/// A provider's devices that have an IP address, those that other hosts are likeliest to reach first.
fn offers_with_ip(provider: &str, kind: EndpointKind) -> Result<Vec<(IpAddr, Info)>> {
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
    host::rank(&mut found, &sources, |info| info.domain_name.clone());
    found.sort_by_key(|(_, info)| !info.is_up);
    Ok(found)
}

/// How to listen on `socket`. `address` is for errors.
pub(super) fn choose(provider: &str, kind: EndpointKind, mut socket: SocketAddr, address: &Address) -> Result<Info> {
    // An adapter's regions serve no other adapter, and an endpoint without connections has just one name.
    if socket.ip().is_unspecified() && matches!(kind, EndpointKind::ConnectedRma | EndpointKind::ReliableDatagram) {
        let first = offers_with_ip(provider, kind)?.into_iter().find(|(ip, _)| ip.is_ipv4() == socket.is_ipv4());
        socket.set_ip(first.map_or(socket.ip(), |(ip, _)| ip));
    }
    let found = offers(provider, kind, Some(host::with_port(socket, 0)))?;
    let Some(mut info) = found.into_iter().next() else { return Err(no_device(provider, kind, address)) };
    info.set_source(socket).map_err(|code| code.listen_error(address))?;
    Ok(info)
}

/// How to open an `ofi` endpoint at `place`: `HOST:PORT`, a device's name, or nothing for the first device.
pub(super) fn choose_rdm(provider: &str, place: &str, address: &Address) -> Result<Info> {
    let kind = EndpointKind::ReliableDatagram;
    let is_wanted = |info: &Info| place.is_empty() || info.domain_name == place;
    let named = offers_with_ip(provider, kind)?.into_iter().find(|(_, info)| is_wanted(info));
    let given = match uri::host_and_port(place) {
        Some(Parsed::Named(_, name, port)) => {
            let found = host::look_up(&name, port);
            Some(host::own(&found.map_err(|reason| Error::Unreachable { uri: address.to_string(), reason })?))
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

/// Says why a provider cannot listen on `address`.
fn no_device(provider: &str, kind: EndpointKind, address: &Address) -> Error {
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
fn shortfall(provider: &str, kind: EndpointKind) -> Result<String> {
    let too_short = || format!("it lacks messages of {} bytes (max_msg_size)", packet_capacity(0));
    Ok(raw::shortfall(provider, kind)?.unwrap_or_else(too_short))
}

/// The installed providers that we could use and that offer us nothing, each with the reason.
pub(crate) fn unusable() -> Result<Vec<(String, String)>> {
    let (present, mut found) = (raw::providers()?, Vec::new());
    // Before 1.18, tcp has no endpoints without connections but through rxm.
    let connectionless = CONNECTIONLESS.into_iter().filter(|&provider| provider != "tcp");
    let connected =
        [("verbs", EndpointKind::ConnectedRma), ("tcp", EndpointKind::Connected), ("udp", EndpointKind::Datagram)];
    for (provider, kind) in
        connected.into_iter().chain(connectionless.map(|name| (name, EndpointKind::ReliableDatagram)))
    {
        if is_among(provider, &present) && offers(provider, kind, None)?.is_empty() {
            found.push((provider.into(), shortfall(provider, kind)?));
        }
    }
    Ok(found)
}

fn describe(info: &Info, unrestricted: &[Info], address: Address) -> Interface {
    let name = info.domain_name.clone();
    let native = raw::version().ok().and_then(|version| Provider::named(&info.provider).native(version));
    Interface {
        provider: Some(info.provider.clone()),
        capabilities: Info::capabilities(unrestricted.iter().filter(|other| other.domain_name == name)),
        up: info.is_up,
        rate: info.rate.or_else(|| host::rate(&name)),
        pci: info.pci().or_else(|| host::pci(&name)),
        max_datagram: match address {
            Address::Socket(Transport::Sock, socket) => Some(datagram_limit(socket, host::mtu(&name))),
            _ => None,
        },
        gpu_direct: info.gpu_direct(native).map_err(Into::into),
        name,
        address,
    }
}

/// See [`interfaces`](crate::link::fabric::interfaces).
pub(super) fn list() -> Result<Vec<Interface>> {
    let mut all = Vec::new();
    for (transport, provider, kind) in CONNECTED {
        let unrestricted = offers(provider, EndpointKind::Any, None)?;
        for (ip, info) in offers_with_ip(provider, kind)? {
            all.push(describe(&info, &unrestricted, Address::Socket(transport, SocketAddr::new(ip, 0))));
        }
    }
    for provider in CONNECTIONLESS {
        let ofi = |address| Address::Ofi { provider: provider.into(), address };
        let (kind, unrestricted) = (EndpointKind::ReliableDatagram, offers(provider, EndpointKind::Any, None)?);
        for (ip, info) in offers_with_ip(provider, kind)? {
            all.push(describe(&info, &unrestricted, ofi(SocketAddr::new(ip, 0).to_string())));
        }
        for info in offers(provider, kind, None)?.iter().filter(|info| !info.has_socket_names()) {
            let address = ofi(info.domain_name.clone());
            if all.iter().all(|listed| listed.address != address) {
                all.push(describe(info, &unrestricted, address));
            }
        }
    }
    Ok(all)
}
