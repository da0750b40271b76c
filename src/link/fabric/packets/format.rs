//! The form of a packet: a prefix that names the channel, then frames, each padded to 8 bytes.

use std::net::SocketAddr;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::link::{Channel, FRAME_OVERHEAD, Header, MAX_SHORT_MESSAGE};
use crate::memory::Span;

/// What a packet starts with. A shared receive queue does not say whom a packet is from, so this does.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Prefix {
    /// The receiver's [`ChannelId`] for the channel.
    pub(crate) id: U64,
    /// How many packets the channel sent before this one.
    pub(crate) sequence: U64,
}

pub(crate) const PREFIX: usize = size_of::<Prefix>();

/// A channel's place in its link's table, under random bits that only its peer is told. It is never zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ChannelId(pub(crate) u64);

impl ChannelId {
    pub(crate) const NONE: Self = Self(0);
    const INDEX_BITS: u32 = 20;
    pub(crate) const MAX_CHANNELS: usize = 1 << Self::INDEX_BITS;

    pub(crate) fn new(index: usize, random: u64) -> Self {
        Self((random | 1) << Self::INDEX_BITS | index as u64)
    }

    pub(crate) fn index(self) -> usize {
        self.0 as usize % Self::MAX_CHANNELS
    }

    pub(crate) fn channel(self) -> Channel {
        Channel(self.index() as u32)
    }
}

/// The udp provider's limit on a datagram is that of IPv4 on Ethernet.
pub(crate) const MAX_MTU: usize = 1500;
/// The least that every IPv4 host must take.
pub(crate) const MIN_MTU: usize = 576;

/// The largest body of a datagram from `socket` on a path with this MTU. The IP and UDP headers and an id come before it.
pub(crate) fn datagram_limit(socket: SocketAddr, mtu: Option<usize>) -> usize {
    let headers = if socket.is_ipv4() { 20 + 8 } else { 40 + 8 };
    mtu.unwrap_or(MAX_MTU).clamp(MIN_MTU, MAX_MTU) - headers - size_of::<ChannelId>()
}

/// The size of a packet that holds the largest frame of a link with this chunk.
pub(crate) const fn packet_capacity(chunk: usize) -> usize {
    PREFIX + frame_size(FRAME_OVERHEAD + if chunk > MAX_SHORT_MESSAGE { chunk } else { MAX_SHORT_MESSAGE })
}

pub(crate) const fn frame_size(body: usize) -> usize {
    8 + body.next_multiple_of(8)
}

/// Fills `target`, which has the frame's size.
#[inline]
pub(crate) fn write_frame(target: &mut [u8], header: Header, body: &[Span<'_>]) {
    // The padding would otherwise carry what another peer was sent.
    let last = target.len() - 8;
    target[last..].fill(0);
    target[..8].copy_from_slice(&header.0.to_le_bytes());
    let mut at = 8;
    for part in body {
        part.copy_to(&mut target[at..]);
        at += part.len();
    }
}

/// Gives each whole frame to `take`, and returns the rest.
#[inline]
pub(crate) fn read_frames(mut bytes: &[u8], mut take: impl FnMut(Header, &[u8])) -> &[u8] {
    while let Some(word) = bytes.first_chunk() {
        let header = Header(u64::from_le_bytes(*word));
        let Some((frame, rest)) = bytes.split_at_checked(frame_size(header.len())) else { break };
        take(header, &frame[8..8 + header.len()]);
        bytes = rest;
    }
    bytes
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn frames_read_back_as_written_and_a_cut_frame_is_refused(bodies in vec(vec(1u8.., 0..40), 1..8)) {
            let mut packet = Vec::new();
            for body in &bodies {
                let (at, (first, second)) = (packet.len(), body.split_at(body.len() / 3));
                packet.resize(at + frame_size(body.len()), 0xee);
                write_frame(&mut packet[at..], Header::new(1, 0, body.len(), 0), &[first.into(), second.into()]);
                prop_assert!(packet[at + 8 + body.len()..].iter().all(|&byte| byte == 0));
            }
            let mut read = Vec::new();
            let whole = read_frames(&packet, |_, body| read.push(body.to_vec())).is_empty();
            prop_assert!(whole);
            prop_assert_eq!(read, bodies);
            let cut = read_frames(&packet[..packet.len() - 1], |_, _| ()).is_empty();
            prop_assert!(!cut);
        }

        #[test]
        fn any_bytes_give_bodies_of_the_stated_length(bytes in vec(prop_oneof![Just(0), any::<u8>()], 0..200)) {
            read_frames(&bytes, |header, body| assert_eq!(header.len(), body.len()));
        }
    }
}
