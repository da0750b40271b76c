//! The link's own frames, by which two ends open, use and close a channel's further flows.

use smallvec::SmallVec;
use zerocopy::little_endian::{U32, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::link::Header;

/// The kind of these frames. Their flags say which one it is, and the place of the ack holds their number.
pub(super) const KIND: u8 = 0;

/// What a server tells the dialler, inside the channel, so that it can add flows.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct FlowOffer {
    /// What each new socket shows the server.
    pub(super) ticket: JoinTicket,
    /// What the server answers with, so that no other server can take its place.
    pub(super) answer: U128,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct JoinTicket {
    /// The server's number for the channel.
    pub(super) channel: U32,
    pub(super) secret: U128,
}

/// Flows are numbered from 0, which is the channel's first socket.
#[derive(Clone, Copy)]
pub(crate) enum Control {
    /// The channel's next frames are on this flow.
    Switch(u32),
    /// The dialler would like an offer.
    Ask,
    /// The dialler may have this many flows, with the first.
    Offer(u32, FlowOffer),
    /// The first frame on a new socket, which is to be this flow.
    Join(u32, JoinTicket),
    /// The server's first frame on it, with the offer's answer.
    Joined(U128),
    /// The sender is back on the first socket, and has finished with the others.
    Retire,
    /// The sender has read the other end's `Retire`, and so all that came on the further flows.
    Retired,
}

impl Control {
    pub(super) fn parse(header: Header, body: &[u8]) -> Option<Self> {
        Some(match header.flags() {
            1 => Self::Switch(header.ack()),
            2 => Self::Ask,
            3 => Self::Offer(header.ack(), FlowOffer::read_from_bytes(body).ok()?),
            4 => Self::Join(header.ack(), JoinTicket::read_from_bytes(body).ok()?),
            5 => Self::Joined(U128::read_from_bytes(body).ok()?),
            6 => Self::Retire,
            7 => Self::Retired,
            _ => return None,
        })
    }

    /// The whole frame.
    pub(super) fn to_bytes(self) -> SmallVec<[u8; 64]> {
        let (flags, number, body) = match &self {
            Self::Switch(flow) => (1, *flow, &[][..]),
            Self::Ask => (2, 0, &[][..]),
            Self::Offer(limit, offer) => (3, *limit, offer.as_bytes()),
            Self::Join(flow, ticket) => (4, *flow, ticket.as_bytes()),
            Self::Joined(answer) => (5, 0, answer.as_bytes()),
            Self::Retire => (6, 0, &[][..]),
            Self::Retired => (7, 0, &[][..]),
        };
        let header = Header::new(KIND, flags, body.len(), number);
        header.0.to_le_bytes().iter().chain(body).copied().collect()
    }
}
