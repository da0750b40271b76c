//! The control messages with which a link that has no connections opens, checks and closes its channels.
//!
//! On the wire, one is five little-endian words: [`MAGIC`] and the fields of [`ControlMessage`]. The sender's name follows.

use zerocopy::FromBytes;
use zerocopy::little_endian::U64;

use super::format::ChannelId;
use crate::link::fabric::raw::AddressVector;

/// Stands where another packet has its channel's id. The last byte is the version of the packet format.
const MAGIC: u64 = u64::from_le_bytes(*b"fcci:rd\x01");

/// What a control message says. Each may safely be repeated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ControlKind {
    /// Open a channel to mine.
    Open = 1,
    /// My end of our channel is open.
    Alive = 2,
    /// My end is closed, or I know of no such channel.
    Closed = 3,
    /// I have finished with the key in `value`, or if that is zero with all that I was given on our channel.
    Released = 4,
    /// Send `value` back in an `Echo`. These two serve psm3's guard, and name no channel.
    Ping = 5,
    Echo = 6,
    /// Poll often: I have begun an RMA. It names no channel either.
    RmaStarted = 7,
}

/// Ids are random, so they also tell a restarted peer from the one that had its address before.
#[derive(Clone, Copy)]
pub(crate) struct ControlMessage {
    pub(crate) kind: ControlKind,
    pub(crate) from: ChannelId,
    pub(crate) to: ChannelId,
    /// Unless the kind says otherwise, how many packets the sender has sent on the channel.
    pub(crate) value: u64,
}

/// An endpoint's name, padded with zeros. It is held in place so that a heartbeat allocates nothing.
pub(crate) type SenderName = [u8; AddressVector::MAX_NAME];

impl ControlMessage {
    pub(crate) fn without_channel(kind: ControlKind, value: u64) -> Self {
        Self { kind, from: ChannelId::NONE, to: ChannelId::NONE, value }
    }

    /// The one key that a `Released` is about, unless it is about all.
    pub(crate) fn key(self) -> Option<u64> {
        (self.value != 0).then_some(self.value)
    }

    pub(crate) fn encode(self) -> [U64; 5] {
        [MAGIC, self.kind as u64, self.from.0, self.to.0, self.value].map(U64::new)
    }

    pub(super) fn decode(packet: &[u8]) -> Option<(Self, SenderName)> {
        use ControlKind::{Alive, Closed, Echo, Open, Ping, Released, RmaStarted};
        let (words, sender) = <[U64; 5]>::read_from_prefix(packet).ok()?;
        let [MAGIC, number, from, to, value] = words.map(U64::get) else { return None };
        let kind =
            [Open, Alive, Closed, Released, Ping, Echo, RmaStarted].into_iter().find(|&it| it as u64 == number)?;
        let mut name = [0; AddressVector::MAX_NAME];
        name.get_mut(..sender.len())?.copy_from_slice(sender);
        Some((Self { kind, from: ChannelId(from), to: ChannelId(to), value }, name))
    }
}
