//! An endpoint's links as one: shared memory, a network link, or both.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Instant;

use super::fabric;
use super::shm::Shm;
use super::{
    Access, Backing, Channel, Grant, Header, Link, Memory, Moved, Piece, Rest, Sink, Span, Token, Traits, Transfer,
};
use crate::error::{Error, Result};
use crate::uri::{Address, Transport};

/// A poll of the network takes about as long as this many of a ring.
const NETWORK_WEIGHT: u32 = 32;
/// While rings are busy, this many polls of the network follow any traffic on it before it gets only a share.
const WARMTH: u32 = 256;

pub(crate) struct Links {
    local: Option<Shm>,
    network: Option<Box<dyn Link>>,
    warmth: u32,
    skipped: u32,
}

impl Links {
    /// Listens on `address`. With `shortcut`, a network endpoint also uses shared memory.
    pub(crate) fn open(
        address: &Address,
        settings: &fabric::Settings,
        shortcut: bool,
        any_user: bool,
    ) -> Result<(Self, Address)> {
        crate::os::sync::register();
        let is_local = address.transport() == Transport::Sm;
        let mut local = (is_local || shortcut).then(|| Shm::new(settings.max_message, any_user)).transpose()?;
        let (network, address) = match &mut local {
            Some(shm) if is_local => (None, shm.listen(address)?),
            local => {
                let (network, address) = fabric::open(address, settings)?;
                if let Some(Err(error)) = local.as_mut().map(|shm| shm.listen(&address)) {
                    tracing::warn!(%error, "peers on this host will use the network");
                }
                (Some(network), address)
            }
        };
        Ok((Self { local, network, warmth: 0, skipped: 0 }, address))
    }

    pub(crate) fn allocate(&mut self, len: usize, access: Access) -> Result<Backing> {
        match &mut self.local {
            Some(shm) if access != Access::Local => shm.allocate(len),
            _ => Backing::private(len),
        }
    }

    /// How long an empty poll takes, in polls of a ring.
    #[inline(always)]
    pub(crate) fn weight(&self) -> u32 {
        if self.network.is_some() && self.polls_network() { NETWORK_WEIGHT } else { 1 }
    }

    /// Waits a moment for a record, if one ring is all that has traffic. Returns how long that took, in polls of a
    /// ring, or `None` if a record came. The first `gap` pauses leave the ring alone: no reply can come so soon, and a
    /// look would take the cache line that the peer is about to write.
    #[inline(always)]
    pub(crate) fn watch(&mut self, gap: u32) -> Option<u32> {
        let (Some(shm), 0) = (&mut self.local, self.warmth) else { return Some(0) };
        let polls = shm.watch_ring(gap)?;
        self.skipped = self.skipped.wrapping_add(polls);
        Some(polls)
    }

    #[inline(never)]
    fn send_network(&mut self, channel: Channel, header: Header, first: Span<'_>, second: Span<'_>) -> bool {
        self.warmth = WARMTH;
        self.network.as_mut().is_some_and(|network| network.send(channel, header, [first, second]))
    }

    #[inline(always)]
    fn polls_network(&self) -> bool {
        self.warmth != 0 || !self.local.as_ref().is_some_and(Shm::has_active_rings)
    }

    fn of(&mut self, channel: Channel) -> &mut dyn Link {
        match (channel, &mut self.local, &mut self.network) {
            (Channel::Local(_), Some(shm), _) => shm,
            (Channel::Network(_), _, Some(network)) => &mut **network,
            _ => unreachable!("only a link makes a channel"),
        }
    }

    fn each(&mut self) -> impl Iterator<Item = &mut (dyn Link + 'static)> {
        self.local.iter_mut().map(|shm| shm as &mut dyn Link).chain(self.network.as_deref_mut())
    }

    #[inline(never)]
    fn poll_network(&mut self, sink: &mut dyn Sink) -> bool {
        let happened = self.network.as_mut().is_some_and(|network| network.poll(sink));
        self.warmth = if happened { WARMTH } else { self.warmth.saturating_sub(1) };
        self.skipped = 0;
        happened
    }
}

impl Link for Links {
    fn connect(&mut self, peer: &Address, token: Token) -> Result<(Channel, Traits)> {
        let refuse = |reason: &str| Err(Error::InvalidUri { uri: peer.to_string(), reason: reason.into() });
        match (peer, &mut self.local, &mut self.network) {
            (Address::Sm(name), ..) if name.is_empty() => refuse("it has no name"),
            (Address::Socket(_, socket), ..) if socket.port() == 0 => refuse("port 0 is only for binding"),
            (Address::Sm(_), Some(shm), _) => shm.connect(peer, token),
            (Address::Sm(_), None, _) => refuse("this endpoint has no shared memory: open it on sm, or on no device"),
            (_, local, Some(network)) => match local.as_mut().and_then(|shm| shm.shortcut(peer, token)) {
                Some(channel) => Ok(channel),
                None => network.connect(peer, token),
            },
            (_, _, None) => {
                fabric::library()?;
                refuse("this endpoint has only shared memory: open it on a network device")
            }
        }
    }

    #[inline(always)]
    fn send(&mut self, channel: Channel, header: Header, body: [Span<'_>; 2]) -> bool {
        match (channel, &mut self.local) {
            (Channel::Local(_), Some(shm)) => shm.send(channel, header, body),
            _ => self.send_network(channel, header, body[0], body[1]),
        }
    }

    #[inline(always)]
    fn focus(&mut self, channel: Channel) -> bool {
        matches!(channel, Channel::Local(_)) && self.local.as_mut().is_some_and(|shm| shm.focus(channel))
    }

    #[inline(always)]
    fn send_short(&mut self, channel: Channel, header: Header, body: &[u8], taken: impl FnOnce()) -> bool {
        let Some(shm) = &mut self.local else { return false };
        shm.send_short(channel, header, body, taken)
    }

    fn send_piece(&mut self, channel: Channel, header: Header, front: &[u8], piece: Piece<'_>) -> bool {
        if let Channel::Network(_) = channel {
            self.warmth = WARMTH;
        }
        self.of(channel).send_piece(channel, header, front, piece)
    }

    fn send_datagram(&mut self, channel: Channel, body: Span<'_>) -> bool {
        self.of(channel).send_datagram(channel, body)
    }

    fn close(&mut self, channel: Channel) {
        self.of(channel).close(channel);
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let happened = match &mut self.local {
            Some(shm) => shm.poll(sink),
            None => false,
        };
        if self.network.is_none() {
            return happened;
        }
        self.skipped += 1;
        if self.skipped >= 4 * NETWORK_WEIGHT || !happened && self.polls_network() {
            return self.poll_network(sink) | happened;
        }
        happened
    }

    #[inline(always)]
    fn offer(&mut self, channel: Channel, take: impl FnOnce(Header, Span<'_>) -> bool) {
        if let Some(shm) = &mut self.local {
            shm.offer(channel, take);
        }
    }

    fn tend(&mut self, sink: &mut dyn Sink, now: Instant, signalled: bool) -> bool {
        let local = self.local.as_mut().is_some_and(|shm| shm.tend(sink, now, signalled));
        let network = self.network.as_mut().is_some_and(|network| network.tend(sink, now, signalled));
        // A sleep may follow, so the network must not miss its turn in the poll that comes first.
        self.skipped = 4 * NETWORK_WEIGHT;
        local | network
    }

    fn arm(&mut self) -> Rest {
        self.each().fold(Rest::UntilSignalled, |rest, link| match (rest, link.arm()) {
            (Rest::Busy, _) | (_, Rest::Busy) => Rest::Busy,
            (Rest::For(one), Rest::For(other)) => Rest::For(one.min(other)),
            (Rest::UntilSignalled, rest) | (rest, Rest::UntilSignalled) => rest,
        })
    }

    fn descriptors(&self) -> Vec<RawFd> {
        let local = self.local.iter().flat_map(Shm::descriptors);
        local.chain(self.network.iter().flat_map(|network| network.descriptors())).collect()
    }

    fn expose(&mut self, memory: &Arc<Memory>) -> Result<()> {
        self.each().try_for_each(|link| link.expose(memory))
    }

    fn conceal(&mut self, memory: &Memory) {
        self.each().for_each(|link| link.conceal(memory));
    }

    fn grant(&mut self, channel: Channel, memory: &Memory) -> Option<Grant> {
        self.of(channel).grant(channel, memory)
    }

    fn lend(&mut self, channel: Channel, memory: &Memory) -> Option<[u64; 4]> {
        self.of(channel).lend(channel, memory)
    }

    fn transfer(&mut self, channel: Channel, transfer: Transfer<'_>) -> Moved {
        self.of(channel).transfer(channel, transfer)
    }

    fn forget(&mut self, channel: Channel, words: [u64; 4]) {
        self.of(channel).forget(channel, words);
    }
}
