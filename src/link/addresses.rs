//! The addresses that an endpoint's links are opened on, and which of them dials a peer.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::network::{LinkOptions, Opened};
use super::shm::Shm;
use super::tcp::Tls;
use super::{Capabilities, Channel, Link, Token, fabric, tcp};
use crate::error::{Error, Result};
use crate::host;
use crate::uri::{self, Address, Transport};

/// The number of the shared-memory link. The others are numbered from 0.
pub(super) const LOCAL: u32 = u32::MAX;

/// A channel, and the link that it is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub(crate) link: u32,
    pub(crate) channel: Channel,
}

/// Where an endpoint's links are to be.
pub(crate) struct Layout {
    /// At least one.
    pub(crate) addresses: Vec<Address>,
    /// Nobody named the first address, so connections need not leave from it.
    pub(crate) any_source: bool,
    pub(crate) same_host: bool,
    pub(crate) dial_only: bool,
    pub(crate) any_user: bool,
    pub(crate) max_send_size: usize,
    /// The path MTU that datagrams must fit, if not the interface's.
    pub(crate) mtu: Option<usize>,
    pub(crate) flows: usize,
    /// What encrypts `tcp`, if anything does.
    pub(crate) tls: Option<Arc<Tls>>,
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
    /// Its link listens on both families' wildcards. This is the other one, its *twin*, if that comes later in the layout.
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

impl ListenAddresses {
    /// Opens the links of a layout. The network links are added to `networks`.
    pub(super) fn open(layout: &Layout, networks: &mut Vec<Box<dyn Link>>) -> Result<(Self, Option<Shm>)> {
        let Layout { same_host, dial_only, .. } = *layout;
        let mut addresses = Self { all: Vec::new(), same_host, dial_only };
        let needs_shm = same_host || layout.addresses.iter().any(|address| address.transport() == Transport::Sm);
        let mut local = needs_shm.then(|| Shm::new(layout.max_send_size, layout.any_user)).transpose()?;
        for (index, address) in layout.addresses.iter().enumerate() {
            let opened = match local.as_mut().filter(|_| address.transport() == Transport::Sm) {
                Some(_) if dial_only => continue,
                Some(shm) => {
                    ListenAddress { link: LOCAL, address: shm.listen(address)?, any_source: false, awaits_twin: None }
                }
                None => addresses.open_network(layout, index, local.as_mut(), networks)?,
            };
            addresses.all.push(opened);
        }
        Ok((addresses, local))
    }

    /// Opens the link for one of the layout's addresses, unless the link of its twin serves it already.
    fn open_network(
        &mut self,
        layout: &Layout,
        index: usize,
        local: Option<&mut Shm>,
        networks: &mut Vec<Box<dyn Link>>,
    ) -> Result<ListenAddress> {
        let (address, any_source) = (&layout.addresses[index], layout.any_source && index == 0);
        let reachable = |socket, both_families| address.at(host::reachable(socket, both_families));
        if let Some(twin) = self.all.iter_mut().find(|ours| ours.awaits_twin.as_ref() == Some(address)) {
            twin.awaits_twin = None;
            let address = reachable(address.sockets()[0], false);
            return Ok(ListenAddress { link: twin.link, address, any_source: true, awaits_twin: None });
        }
        let needs_ipv4 = layout.needs_both_families(address);
        let Layout { dial_only, mtu, flows, .. } = *layout;
        let options = LinkOptions { any_source, dial_only, needs_ipv4, mtu, flows };
        let Opened { link, bound, lacks_ipv4 } = open_link(address, options, layout.tls.clone())?;
        let mut ours =
            ListenAddress { link: networks.len() as u32, address: bound.clone(), any_source, awaits_twin: None };
        networks.push(link);
        let mut names = vec![bound.clone()];
        if let Some(port) = wildcard_port(&bound) {
            let [ipv4, ipv6] = [SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)), (Ipv6Addr::UNSPECIFIED, port).into()];
            let both_families = bound.sockets()[0].is_ipv6() && !lacks_ipv4 && host::is_dual_stack();
            let (asked, other) = if address.sockets()[0].is_ipv4() { (ipv4, ipv6) } else { (ipv6, ipv4) };
            names.extend(both_families.then(|| address.at(ipv4)));
            ours.address = reachable(asked, both_families && !needs_ipv4);
            ours.any_source = true;
            ours.awaits_twin = needs_ipv4.then(|| address.at(other));
        }
        if let Some(shm) = local.filter(|_| layout.same_host && !layout.dial_only)
            && let Err(error) = names.iter().try_for_each(|name| shm.listen(name).map(drop))
        {
            tracing::warn!(%error, "peers on this host will use the network");
        }
        Ok(ours)
    }

    /// Where peers reach the links, in the order of the layout.
    pub(super) fn listeners(&self) -> impl Iterator<Item = &Address> {
        self.all.iter().filter(|_| !self.dial_only).map(|ours| &ours.address)
    }

    /// See [`Link::connect`].
    pub(super) fn connect(
        &self,
        local: Option<&mut Shm>,
        networks: &mut [Box<dyn Link>],
        peer: &Address,
        token: Token,
        timeout: Duration,
    ) -> Result<Dialled<'_>> {
        let refuse = |reason: &str| Err(Error::InvalidUri { uri: peer.to_string(), reason: reason.into() });
        let ours = self.facing(peer);
        let (link, (channel, capabilities)) = match (peer.transport(), local) {
            _ if *peer == Address::Sm(String::new()) => return refuse("it has no name"),
            _ if peer.sockets().iter().any(|socket| socket.port() == 0) => return refuse("port 0 is only for binding"),
            _ if peer.is_every_interface() => return refuse(uri::EVERY_INTERFACE_IS_FOR_BINDING),
            (Transport::Sm, Some(shm)) => (LOCAL, shm.connect(peer, token, timeout)?),
            (Transport::Sm, None) => {
                return refuse("this endpoint has no shared memory: set same_host, or open it on sm or on no device");
            }
            _ if networks.is_empty() => {
                if peer.transport() != Transport::Tcp {
                    fabric::library()?;
                }
                return refuse("this endpoint has only shared memory: open it on a network device");
            }
            (_, local) => match local.filter(|_| self.same_host).and_then(|shm| try_same_host(shm, peer, token)) {
                Some(opened) => (LOCAL, opened),
                None => {
                    // If no link fits, the first says why.
                    let link = ours.map_or(0, |ours| ours.link);
                    (link, networks[link as usize].connect(peer, token, timeout)?)
                }
            },
        };
        let from = ours.filter(|_| !self.dial_only).map(|ours| &ours.address);
        Ok(Dialled { route: Route { link, channel }, capabilities, from })
    }

    /// The address to dial `peer` from. Of several of its kind, the best is where the kernel's route starts.
    fn facing(&self, peer: &Address) -> Option<&ListenAddress> {
        let fitting: Vec<_> = self.all.iter().filter(|ours| ours.address.is_same_kind(peer)).collect();
        if fitting.len() < 2 {
            return fitting.first().copied();
        }
        let peers = peer.known_sockets();
        let source = peers.iter().find_map(|&peer| host::source_towards(peer).ok()).map(|source| source.ip());
        fitting.into_iter().min_by_key(|ours| {
            let ip = ours.address.known_sockets().first().map(|socket| socket.ip());
            let has_family = peers.iter().any(|peer| ip.is_some_and(|ip| ip.is_ipv4() == peer.is_ipv4()));
            // A name's addresses may be of both families, and only a link that can leave from anywhere tries them all.
            let tries_all = peers.len() > 1 && ours.any_source;
            (!tries_all, ip != source, !ours.any_source, !has_family, ip.is_some_and(|ip| ip.is_loopback()))
        })
    }
}

pub(super) fn open_link(address: &Address, options: LinkOptions, tls: Option<Arc<Tls>>) -> Result<Opened> {
    let socket = match address.sockets() {
        [] => return fabric::open_connectionless(address, options),
        [first, ..] if options.needs_ipv4 => (Ipv6Addr::UNSPECIFIED, first.port()).into(),
        sockets => host::own(sockets),
    };
    match address.transport() {
        Transport::Tcp => tcp::open(socket, address, options, tls),
        _ => fabric::open_connected(socket, address, options),
    }
}

fn try_same_host(shm: &mut Shm, peer: &Address, token: Token) -> Option<(Channel, Capabilities)> {
    let opened = shm.connect_same_host(peer, token);
    opened.inspect_err(|cause| tracing::info!(%peer, "using the network and not shared memory: {cause}")).ok()
}
