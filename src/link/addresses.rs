//! The addresses that an endpoint's links are opened on, and which of them dials a peer.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use super::network::{Opened, Usage};
use super::set::{LOCAL, Links, Route};
use super::shm::Shm;
use super::{Capabilities, Link, Token, fabric, tcp};
use crate::error::{Error, Result};
use crate::host;
use crate::os::sync;
use crate::uri::{self, Address, Transport};

/// Where an endpoint's links are to be.
pub(crate) struct Layout {
    /// At least one.
    pub(crate) addresses: Vec<Address>,
    /// Nobody named the first address, so connections need not leave from it.
    pub(crate) any_source: bool,
    pub(crate) same_host: bool,
    pub(crate) dial_only: bool,
    pub(crate) any_user: bool,
    pub(crate) max_message: usize,
    /// The path MTU that datagrams must fit, if not the interface's.
    pub(crate) mtu: Option<usize>,
}

impl Layout {
    /// Whether one listener on `[::]` is to serve `address`, because both families' wildcards are wanted at its port.
    fn needs_both_families(&self, address: &Address) -> bool {
        let Some(port) = wildcard_port(address) else { return false };
        let is_twin = |other: &Address| {
            port != 0
                && other.transport() == address.transport()
                && wildcard_port(other) == Some(port)
                && other.sockets()[0].ip() != address.sockets()[0].ip()
        };
        (address.is_every_interface() || self.addresses.iter().any(is_twin)) && host::is_dual_stack()
    }
}

/// The port of a `tcp` or `sock` address that stands for every interface.
fn wildcard_port(address: &Address) -> Option<u16> {
    let socket = address.sockets().first().filter(|socket| socket.ip().is_unspecified())?;
    (address.transport() != Transport::Verbs).then(|| socket.port())
}

/// One address, and the link on it.
struct ListenAddress {
    link: u32,
    /// Where peers reach it.
    address: Address,
    any_source: bool,
    /// Its link listens on both families' wildcards, of which this is one, and the layout has the other still to come.
    awaits_twin: Option<Address>,
}

#[derive(Default)]
pub(super) struct ListenAddresses {
    all: Vec<ListenAddress>,
    same_host: bool,
    dial_only: bool,
}

/// A channel that is opening.
pub(crate) struct Dialled<'a> {
    pub(crate) route: Route,
    pub(crate) capabilities: Capabilities,
    /// Our listener that is of the peer's kind, if we have one.
    pub(crate) from: Option<&'a Address>,
}

impl Links {
    pub(crate) fn open(layout: &Layout) -> Result<Self> {
        sync::register();
        let Layout { same_host, dial_only, .. } = *layout;
        let mut links = Self::default();
        links.addresses = ListenAddresses { all: Vec::new(), same_host, dial_only };
        if same_host || layout.addresses.iter().any(|address| address.transport() == Transport::Sm) {
            links.local = Some(Shm::new(layout.max_message, layout.any_user)?);
        }
        for (address, index) in layout.addresses.iter().zip(0..) {
            let place = match links.local.as_mut().filter(|_| address.transport() == Transport::Sm) {
                Some(_) if dial_only => continue,
                Some(shm) => {
                    ListenAddress { link: LOCAL, address: shm.listen(address)?, any_source: false, awaits_twin: None }
                }
                None => links.open_network(address, layout, layout.any_source && index == 0)?,
            };
            links.addresses.all.push(place);
        }
        Ok(links)
    }

    fn open_network(&mut self, address: &Address, layout: &Layout, any_source: bool) -> Result<ListenAddress> {
        let reachable = |socket, both_families| address.at(host::reachable(socket, both_families));
        if let Some(twin) = self.addresses.all.iter_mut().find(|place| place.awaits_twin.as_ref() == Some(address)) {
            twin.awaits_twin = None;
            let address = reachable(address.sockets()[0], false);
            return Ok(ListenAddress { link: twin.link, address, any_source: true, awaits_twin: None });
        }
        let needs_ipv4 = layout.needs_both_families(address);
        let usage = Usage { any_source, dial_only: layout.dial_only, needs_ipv4, mtu: layout.mtu };
        let Opened { link, bound, lacks_ipv4 } = open_link(address, usage)?;
        let mut place =
            ListenAddress { link: self.networks.len() as u32, address: bound.clone(), any_source, awaits_twin: None };
        self.networks.push(link);
        let mut names = vec![bound.clone()];
        if let Some(port) = wildcard_port(&bound) {
            let [ipv4, ipv6] = [SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)), (Ipv6Addr::UNSPECIFIED, port).into()];
            let both_families = bound.sockets()[0].is_ipv6() && !lacks_ipv4 && host::is_dual_stack();
            let (asked, other) = if address.sockets()[0].is_ipv4() { (ipv4, ipv6) } else { (ipv6, ipv4) };
            names.extend(both_families.then(|| address.at(ipv4)));
            (place.address, place.any_source) = (reachable(asked, both_families && !needs_ipv4), true);
            place.awaits_twin = needs_ipv4.then(|| address.at(other));
        }
        if let Some(shm) = self.local.as_mut().filter(|_| layout.same_host && !layout.dial_only)
            && let Err(error) = names.iter().try_for_each(|name| shm.listen(name).map(drop))
        {
            tracing::warn!(%error, "peers on this host will use the network");
        }
        Ok(place)
    }

    /// Where peers reach the links, in the order of the layout.
    pub(crate) fn listeners(&self) -> impl Iterator<Item = &Address> {
        self.addresses.all.iter().filter(|_| !self.addresses.dial_only).map(|place| &place.address)
    }

    /// See [`Link::connect`].
    pub(crate) fn connect(&mut self, peer: &Address, token: Token, timeout: Duration) -> Result<Dialled<'_>> {
        let refuse = |reason: &str| Err(Error::InvalidUri { uri: peer.to_string(), reason: reason.into() });
        let place = self.addresses.facing(peer);
        let (link, (channel, capabilities)) = match (peer.transport(), &mut self.local) {
            _ if *peer == Address::Sm(String::new()) => return refuse("it has no name"),
            _ if peer.sockets().iter().any(|socket| socket.port() == 0) => return refuse("port 0 is only for binding"),
            _ if peer.is_every_interface() => return refuse(uri::EVERY_INTERFACE_IS_FOR_BINDING),
            (Transport::Sm, Some(shm)) => (LOCAL, shm.connect(peer, token, timeout)?),
            (Transport::Sm, None) => {
                return refuse("this endpoint has no shared memory: set same_host, or open it on sm or on no device");
            }
            _ if self.networks.is_empty() => {
                if peer.transport() != Transport::Tcp {
                    fabric::library()?;
                }
                return refuse("this endpoint has only shared memory: open it on a network device");
            }
            (_, local) => {
                match local.as_mut().filter(|_| self.addresses.same_host).map(|shm| shm.connect_same_host(peer, token))
                {
                    Some(Ok(opened)) => (LOCAL, opened),
                    shortcut => {
                        if let Some(Err(cause)) = shortcut {
                            tracing::info!(%peer, "using the network and not shared memory: {cause}");
                        }
                        // If no link fits, the first says why.
                        let link = place.map_or(0, |place| place.link);
                        (link, self.networks[link as usize].connect(peer, token, timeout)?)
                    }
                }
            }
        };
        let from = place.filter(|_| !self.addresses.dial_only).map(|place| &place.address);
        Ok(Dialled { route: Route { link, channel }, capabilities, from })
    }
}

pub(super) fn open_link(address: &Address, usage: Usage) -> Result<Opened> {
    let socket = match address.sockets() {
        [] => return fabric::open_connectionless(address, usage),
        [first, ..] if usage.needs_ipv4 => (Ipv6Addr::UNSPECIFIED, first.port()).into(),
        sockets => host::own(sockets),
    };
    match address.transport() {
        Transport::Tcp => tcp::open(socket, address, usage),
        _ => fabric::open_connected(socket, address, usage),
    }
}

impl ListenAddresses {
    /// The place to dial `peer` from. Of several of its kind, the best is where the kernel's route starts.
    fn facing(&self, peer: &Address) -> Option<&ListenAddress> {
        let fitting: Vec<_> = self.all.iter().filter(|place| place.address.is_same_kind(peer)).collect();
        if fitting.len() < 2 {
            return fitting.first().copied();
        }
        let peers = peer.known_sockets();
        let source = peers.iter().find_map(|&peer| host::source_towards(peer).ok()).map(|source| source.ip());
        fitting.into_iter().min_by_key(|place| {
            let ip = place.address.known_sockets().first().map(|socket| socket.ip());
            let has_family = peers.iter().any(|peer| ip.is_some_and(|ip| ip.is_ipv4() == peer.is_ipv4()));
            // A name's addresses may be of both families, and only a link that can leave from anywhere tries them all.
            let tries_all = peers.len() > 1 && place.any_source;
            (!tries_all, ip != source, !place.any_source, !has_family, ip.is_some_and(|ip| ip.is_loopback()))
        })
    }
}
