//! The receiving half of a connection: its position, and the acks and other replies that we owe the peer.

use std::collections::VecDeque;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use crate::error::RmaFault;
use crate::link::{Header, Token};
use crate::memory::Extents;
use crate::protocol::rma::handle::RawHandle;
use crate::protocol::state::{EndpointState, enlist};
use crate::protocol::wire::{BadFrame, Fetch, cost, flag};
use crate::versions::Versions;

/// While messages keep coming, an ack with no frame to ride on waits until it covers this much.
pub(crate) const ACK_BATCH: u32 = 64 * cost(0);

/// Something owed to the peer. Until it is sent, our acks stop at `position`.
pub(crate) struct OwedReply {
    pub(crate) position: u32,
    pub(crate) reply: Reply,
}

pub(crate) enum Reply {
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
pub(crate) struct Reading {
    pub(crate) handle: RawHandle,
    pub(crate) op: U64,
    pub(crate) ranges: Extents,
    /// See [`RangeList`](crate::protocol::wire::RangeList).
    pub(crate) least_len: u64,
    pub(crate) is_last: bool,
    /// The ranges have been checked, and the answer announced.
    pub(crate) has_begun: bool,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct Receiver {
    /// A message shorter than this needs no other check. Zero unless the connection is open, and the peer knows it.
    pub(crate) accept_below: usize,
    pub(crate) received: u32,
    pub(crate) ack_sent: u32,
    /// The position up to which the peer may send.
    pub(crate) limit: u32,
    /// A message becomes an event at once: it neither goes aside, nor waits for a copy to a GPU.
    pub(crate) is_plain: bool,
    /// It is in the hub's lists of these names.
    pub(crate) owing: bool,
    pub(crate) overdue: bool,
    /// Bytes have come that no ack will show yet, and the peer has not been told.
    pub(crate) is_receiving: bool,
    /// The position at the last tick.
    pub(crate) received_at_tick: u32,
    /// An `ACK` frame should go out now, with these flags.
    pub(crate) signal: Option<u8>,
    pub(crate) replies: VecDeque<OwedReply>,
    pub(crate) replies_sent: u64,
}

impl Receiver {
    /// The position that we can ack.
    pub(crate) fn ackable(&self) -> u32 {
        self.replies.front().map_or(self.received, |owed| owed.position)
    }

    /// The cost of what has arrived since the oldest request that we have yet to answer.
    pub(crate) fn unanswered(&self) -> usize {
        self.received.wrapping_sub(self.ackable()) as usize
    }

    /// Counts a sequenced frame as received. Its ack is owed as soon as we run out of work.
    pub(crate) fn advance(&mut self, state: &mut EndpointState, token: Token, cost: u32) -> Result<(), BadFrame> {
        self.spend_credit(cost).map(|()| self.owe_ack(state, token, 0))
    }

    #[inline(always)]
    pub(crate) fn spend_credit(&mut self, cost: u32) -> Result<(), BadFrame> {
        if cost > self.limit.wrapping_sub(self.received) {
            return Err(BadFrame("more than its credit allows"));
        }
        self.received = self.received.wrapping_add(cost);
        Ok(())
    }

    /// A message with these flags has arrived. A [timer](crate::protocol::timers::deadlines::ACK_DELAY) sees to an unhurried one's ack.
    #[inline(always)]
    pub(crate) fn owe_ack(&mut self, state: &mut EndpointState, token: Token, flags: u8) {
        if self.received.wrapping_sub(self.ack_sent) >= ACK_BATCH {
            enlist(&mut state.overdue, &mut self.overdue, token);
        }
        if !self.owing && (flags & flag::UNHURRIED == 0 || !state.settings.has_background) {
            enlist(&mut state.owing, &mut self.owing, token);
        }
    }

    pub(crate) fn owe(&mut self, reply: Reply) {
        self.replies.push_back(OwedReply { position: self.received, reply });
    }

    pub(crate) fn owe_frame(&mut self, kind: u8, flags: u8, body: Vec<u8>) {
        self.owe(Reply::Frame { kind, flags, body });
    }

    pub(crate) fn owe_handshake(&mut self, kind: u8, flags: u8, after_versions: &[u8]) {
        let body = [Versions::OURS.as_bytes(), after_versions].concat();
        self.owe(Reply::Handshake(Header::new(kind, flags, body.len(), 0), body));
    }

    pub(crate) fn owes_handshake(&self) -> bool {
        matches!(self.replies.front(), Some(OwedReply { reply: Reply::Handshake(..), .. }))
    }

    pub(crate) fn owe_signal(&mut self, flags: u8) {
        self.signal = Some(self.signal.unwrap_or(0) | flags);
    }
}
