//! The notices with which a link that has no connections opens, watches and closes its channels.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::names;
use crate::link::fabric::packets::channels::Channels;
use crate::link::fabric::packets::format::ChannelId;
use crate::link::fabric::raw::{AddressVector, Code, FiAddr, FiResult};

/// Stands where another packet has its channel's id. The last byte is the version of the packet format.
const MAGIC: [u8; 8] = *b"fcci:rd\x01";
/// How long a peer with no channels stays in the address vector, so that its last packets can leave.
const REMEMBERED: Duration = Duration::from_secs(60);

/// What a notice says. Each may safely be repeated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ControlKind {
    /// Open a channel to mine.
    Open = 1,
    /// My end of our channel is open.
    Alive = 2,
    /// My end is closed, or I know of no such channel.
    Closed = 3,
    /// I have finished with the key in `sent`, or if that is zero with all that I was given on our channel.
    Released = 4,
    /// Send `sent` back as an echo. These two are the [gate](crate::link::fabric::quirks::psm3_guard)'s, and name no channel.
    Ping = 5,
    Echo = 6,
    /// Poll often: I have begun an RMA.
    Rouse = 7,
}

/// Ids are random, so they also tell a restarted peer from the one that had its address before.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ControlMessage {
    pub(crate) say: ControlKind,
    pub(crate) from: ChannelId,
    pub(crate) to: ChannelId,
    /// Unless it says otherwise, how many packets the sender has sent on the channel.
    pub(crate) sent: u64,
}

/// A notice on the wire. The sender's name follows.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Wire {
    magic: [u8; 8],
    say: U64,
    from: U64,
    to: U64,
    sent: U64,
}

/// The notices that have arrived, each with its sender's name.
#[derive(Default)]
pub(crate) struct Inbox(pub(crate) Vec<(ControlMessage, Name)>);

/// An endpoint's name, held in place so that a heartbeat allocates nothing.
pub(crate) struct Name([u8; AddressVector::MAX_NAME]);

impl Name {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl Inbox {
    /// Takes a packet that names no channel, if it is a notice.
    pub(crate) fn take(&mut self, packet: &[u8]) {
        let Ok((wire, sender)) = Wire::ref_from_prefix(packet) else { return };
        let say = [
            ControlKind::Open,
            ControlKind::Alive,
            ControlKind::Closed,
            ControlKind::Released,
            ControlKind::Ping,
            ControlKind::Echo,
            ControlKind::Rouse,
        ];
        let say = say.into_iter().find(|&say| say as u64 == wire.say.get());
        let mut name = Name([0; AddressVector::MAX_NAME]);
        if let (MAGIC, Some(say), Some(room)) = (wire.magic, say, name.0.get_mut(..sender.len())) {
            room.copy_from_slice(sender);
            self.0.push((
                ControlMessage {
                    say,
                    from: ChannelId(wire.from.get()),
                    to: ChannelId(wire.to.get()),
                    sent: wire.sent.get(),
                },
                name,
            ));
        }
    }
}

impl ControlMessage {
    /// The one key that it releases, unless that is all.
    pub(crate) fn key(self) -> Option<u64> {
        (self.sent != 0).then_some(self.sent)
    }

    /// Sends the notice from the endpoint called `name`. If it is `watched`, its failure ends its channel.
    pub(crate) fn send(self, name: &[u8], peer: FiAddr, watched: bool, channels: &mut Channels) -> FiResult {
        let Self { say, from, to, sent } = self;
        let wire =
            Wire { magic: MAGIC, say: (say as u64).into(), from: from.0.into(), to: to.0.into(), sent: sent.into() };
        let is_admitted = channels.psm3.as_mut().is_none_or(|psm3| match say {
            ControlKind::Ping | ControlKind::Echo => psm3.has_met(peer),
            _ => psm3.admits(peer, size_of::<Wire>() + name.len()),
        });
        if is_admitted {
            channels.send_aside([wire.as_bytes(), name], peer, watched.then_some(from))
        } else {
            Err(Code::AGAIN)
        }
    }
}

/// The address vector, with each name entered once.
pub(crate) struct Directory {
    vector: AddressVector,
    /// With when a sweep first found each unused, unless it has been asked for since.
    peers: HashMap<Vec<u8>, (FiAddr, Option<Instant>)>,
    /// The size at which to look for peers to forget.
    crowded: usize,
}

impl Directory {
    pub(crate) fn new(vector: AddressVector, forgets: bool) -> Self {
        Self { vector, peers: HashMap::new(), crowded: if forgets { 64 } else { usize::MAX } }
    }

    pub(crate) fn enter(&mut self, name: &[u8]) -> FiResult<FiAddr> {
        self.enter_as(name, name)
    }

    /// If the name is new, the provider is told `alias` in its place.
    pub(crate) fn enter_as(&mut self, name: &[u8], alias: &[u8]) -> FiResult<FiAddr> {
        let name = names::trimmed(name);
        if let Some((peer, unused)) = self.peers.get_mut(name) {
            *unused = None;
            return Ok(*peer);
        }
        let peer = if name.is_empty() { Err(Code(libc::EINVAL)) } else { self.vector.insert(names::trimmed(alias)) }?;
        self.peers.insert(name.into(), (peer, None));
        Ok(peer)
    }

    /// Forgets the peers that have long had no channel, if there are many, and returns them.
    pub(crate) fn sweep(&mut self, in_use: impl Iterator<Item = FiAddr>, now: Instant) -> Vec<FiAddr> {
        let mut gone = Vec::new();
        if self.peers.len() < self.crowded {
            return gone;
        }
        let in_use: HashSet<_> = in_use.collect();
        self.peers.retain(|_, (peer, unused)| {
            let forgotten = !in_use.contains(peer) && now > *unused.get_or_insert(now) + REMEMBERED;
            if forgotten {
                self.vector.remove(*peer);
                gone.push(*peer);
            }
            !forgotten
        });
        self.crowded = self.peers.len() + self.peers.len() / 4 + 64;
        gone
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::fabric::raw::{self, Domain, EndpointKind, socket_to_name};

    #[test]
    fn a_peer_is_forgotten_only_long_after_its_last_use() {
        let name = |port| socket_to_name(([127, 0, 0, 1], port).into());
        let offers =
            raw::find("tcp;ofi_rxm", EndpointKind::ReliableDatagram, Some(([127, 0, 0, 1], 0).into())).unwrap();
        let domain = Domain::open(offers.into_iter().next().unwrap()).unwrap();
        let mut directory = Directory::new(AddressVector::open(&domain).unwrap(), true);
        let (busy, _) = (directory.enter(&name(1)).unwrap(), directory.enter(&name(2)).unwrap());
        for (lapses, left) in [(2, 2), (4, 1)] {
            directory.crowded = 0;
            directory.sweep([busy].into_iter(), Instant::now() + REMEMBERED * lapses);
            assert_eq!(directory.peers.len(), left);
        }
        assert_eq!(directory.enter(&name(1)), Ok(busy));
    }
}
