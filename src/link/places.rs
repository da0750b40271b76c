//! The addresses that an endpoint's links are opened on, and which of them dials a peer.

use std::time::Duration;

use super::fabric::{self, Usage};
use super::set::{LOCAL, Links, Route};
use super::shm::Shm;
use super::{Link, Token, Traits};
use crate::error::{Error, Result};
use crate::host;
use crate::os::sync;
use crate::uri::{Address, Transport};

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
    pub(crate) settings: fabric::Settings,
}

/// One address, and the link on it.
struct Place {
    link: u32,
    /// Where peers reach it.
    address: Address,
    any_source: bool,
}

#[derive(Default)]
pub(super) struct Places {
    all: Vec<Place>,
    same_host: bool,
    dial_only: bool,
}

/// A channel that is opening.
pub(crate) struct Dialled<'a> {
    pub(crate) route: Route,
    pub(crate) traits: Traits,
    /// Our listener that is of the peer's kind, if we have one.
    pub(crate) from: Option<&'a Address>,
}

impl Links {
    pub(crate) fn open(layout: &Layout) -> Result<Self> {
        sync::register();
        let Layout { same_host, dial_only, .. } = *layout;
        let mut links = Self::default();
        links.places = Places { all: Vec::new(), same_host, dial_only };
        if same_host || layout.addresses.iter().any(|address| address.transport() == Transport::Sm) {
            links.local = Some(Shm::new(layout.max_message, layout.any_user)?);
        }
        for (address, index) in layout.addresses.iter().zip(0..) {
            let place = match links.local.as_mut().filter(|_| address.transport() == Transport::Sm) {
                Some(_) if dial_only => continue,
                Some(shm) => Place { link: LOCAL, address: shm.listen(address)?, any_source: false },
                None => links.open_network(address, layout, layout.any_source && index == 0)?,
            };
            links.places.all.push(place);
        }
        Ok(links)
    }

    fn open_network(&mut self, address: &Address, layout: &Layout, any_source: bool) -> Result<Place> {
        let usage = Usage { any_source, dial_only: layout.dial_only };
        let fabric::Opened { link, bound, reachable } = fabric::open(address, &layout.settings, usage)?;
        let is_wildcard = bound != reachable;
        if let Some(shm) = self.local.as_mut().filter(|_| layout.same_host && !layout.dial_only) {
            // Older peers look only under the address that they dial.
            let mut names = [&bound].into_iter().chain(is_wildcard.then_some(&reachable));
            if let Err(error) = names.try_for_each(|name| shm.listen(name).map(drop)) {
                tracing::warn!(%error, "peers on this host will use the network");
            }
        }
        self.networks.push(link);
        Ok(Place { link: self.networks.len() as u32 - 1, address: reachable, any_source: any_source || is_wildcard })
    }

    /// Where peers reach the links, in the order of the layout.
    pub(crate) fn listeners(&self) -> impl Iterator<Item = &Address> {
        self.places.all.iter().filter(|_| !self.places.dial_only).map(|place| &place.address)
    }

    /// See [`Link::connect`].
    pub(crate) fn connect(&mut self, peer: &Address, token: Token, timeout: Duration) -> Result<Dialled<'_>> {
        let refuse = |reason: &str| Err(Error::InvalidUri { uri: peer.to_string(), reason: reason.into() });
        let place = self.places.facing(peer);
        let (link, (channel, traits)) = match (peer.transport(), &mut self.local) {
            _ if *peer == Address::Sm(String::new()) => return refuse("it has no name"),
            _ if peer.sockets().iter().any(|socket| socket.port() == 0) => return refuse("port 0 is only for binding"),
            (Transport::Sm, Some(shm)) => (LOCAL, shm.connect(peer, token, timeout)?),
            (Transport::Sm, None) => {
                return refuse("this endpoint has no shared memory: set same_host, or open it on sm or on no device");
            }
            _ if self.networks.is_empty() => {
                fabric::library()?;
                return refuse("this endpoint has only shared memory: open it on a network device");
            }
            (_, local) => match local.as_mut().filter(|_| self.places.same_host).map(|shm| shm.shortcut(peer, token)) {
                Some(Ok(opened)) => (LOCAL, opened),
                shortcut => {
                    if let Some(Err(cause)) = shortcut {
                        tracing::info!(%peer, "using the network and not shared memory: {cause}");
                    }
                    // If no link fits, the first says why.
                    let link = place.map_or(0, |place| place.link);
                    (link, self.networks[link as usize].connect(peer, token, timeout)?)
                }
            },
        };
        let from = place.filter(|_| !self.places.dial_only).map(|place| &place.address);
        Ok(Dialled { route: Route { link, channel }, traits, from })
    }
}

impl Places {
    /// The place to dial `peer` from. Of several of its kind, the best is where the kernel's route starts.
    fn facing(&self, peer: &Address) -> Option<&Place> {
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
