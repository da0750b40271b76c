//! The receiving half of a connection: its position, and the acks and other replies that we owe the peer.

use std::collections::VecDeque;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::hub::{Hub, enlist};
use super::rma::handle::RawHandle;
use super::wire::{BadFrame, Fetch, cost, flag};
use crate::error::RmaFault;
use crate::link::{Header, Token};
use crate::memory::Extents;
use crate::versions::Versions;

/// While messages keep coming, an ack with no frame to ride on waits until it covers this much.
pub(super) const ACK_BATCH: u32 = 64 * cost(0);

/// Something owed to the peer. Until it is sent, our acks stop at `position`.
pub(super) struct OwedReply {
    pub(super) position: u32,
    pub(super) reply: Reply,
}

pub(super) enum Reply {
    /// A frame of the handshake, which carries no ack.
    Handshake(Header, Vec<u8>),
    Frame {
        kind: u8,
        flags: u8,
        body: Vec<u8>,
    },
    Refuse {
        op: U64,
        fault: RmaFault,
    },
    Read(Reading),
    Fetch(Fetch),
    Grant(RawHandle),
    /// The ack or the refusal of a list of a write, once its bytes have been copied to a GPU.
    Landing {
        op: U64,
        is_last: bool,
    },
}

/// What is left of one frame's request to read.
pub(super) struct Reading {
    pub(super) handle: RawHandle,
    pub(super) op: U64,
    pub(super) ranges: Extents,
    /// See [`List`](super::wire::List).
    pub(super) least_len: u64,
    pub(super) is_last: bool,
    /// The ranges have been checked, and the answer announced.
    pub(super) has_begun: bool,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Rx {
    /// A message shorter than this needs no other check. Zero unless the connection is open, and the peer knows it.
    pub(super) accept_below: usize,
    pub(super) received: u32,
    pub(super) ack_sent: u32,
    /// The position up to which the peer may send.
    pub(super) limit: u32,
    /// A message becomes an event at once: it neither goes aside, nor waits for a copy to a GPU.
    pub(super) is_plain: bool,
    /// It is in the hub's lists of these names.
    pub(super) owing: bool,
    pub(super) overdue: bool,
    /// Bytes have come that no ack will show yet, and the peer has not been told.
    pub(super) is_receiving: bool,
    /// The position at the last tick.
    pub(super) received_at_tick: u32,
    /// An `ACK` frame should go out now, with these flags.
    pub(super) signal: Option<u8>,
    pub(super) replies: VecDeque<OwedReply>,
    pub(super) replies_sent: u64,
}

impl Rx {
    /// The position that we can ack.
    pub(super) fn ackable(&self) -> u32 {
        self.replies.front().map_or(self.received, |owed| owed.position)
    }

    /// The cost of what has arrived since the oldest request that we have yet to answer.
    pub(super) fn unanswered(&self) -> usize {
        self.received.wrapping_sub(self.ackable()) as usize
    }

    /// Counts a sequenced frame as received. Its ack is owed as soon as we run out of work.
    pub(super) fn advance(&mut self, hub: &mut Hub, token: Token, cost: u32) -> Result<(), BadFrame> {
        self.spend_credit(cost).map(|()| self.owe_ack(hub, token, 0))
    }

    #[inline(always)]
    pub(super) fn spend_credit(&mut self, cost: u32) -> Result<(), BadFrame> {
        if cost > self.limit.wrapping_sub(self.received) {
            return Err(BadFrame("more than its credit allows"));
        }
        self.received = self.received.wrapping_add(cost);
        Ok(())
    }

    /// A message with these flags has arrived. A [timer](super::timers::ACK_DELAY) sees to an unhurried one's ack.
    #[inline(always)]
    pub(super) fn owe_ack(&mut self, hub: &mut Hub, token: Token, flags: u8) {
        if self.received.wrapping_sub(self.ack_sent) >= ACK_BATCH {
            enlist(&mut hub.overdue, &mut self.overdue, token);
        }
        if !self.owing && (flags & flag::UNHURRIED == 0 || !hub.settings.has_background) {
            enlist(&mut hub.owing, &mut self.owing, token);
        }
    }

    pub(super) fn owe(&mut self, reply: Reply) {
        self.replies.push_back(OwedReply { position: self.received, reply });
    }

    pub(super) fn owe_frame(&mut self, kind: u8, flags: u8, body: Vec<u8>) {
        self.owe(Reply::Frame { kind, flags, body });
    }

    pub(super) fn owe_handshake(&mut self, kind: u8, flags: u8, after_versions: &[u8]) {
        let body = [Versions::OURS.as_bytes(), after_versions].concat();
        self.owe(Reply::Handshake(Header::new(kind, flags, body.len(), 0), body));
    }

    pub(super) fn owes_handshake(&self) -> bool {
        matches!(self.replies.front(), Some(OwedReply { reply: Reply::Handshake(..), .. }))
    }

    pub(super) fn owe_signal(&mut self, flags: u8) {
        self.signal = Some(self.signal.unwrap_or(0) | flags);
    }
}
