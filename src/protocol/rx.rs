//! The receiving half of a connection: its position, and the acks and other replies that we owe the peer.

use std::collections::VecDeque;

use zerocopy::little_endian::U64;

use super::hub::{Hub, enlist};
use super::names::Id;
use super::rma::handle::RawHandle;
use super::wire::{BadFrame, Fetch, Range, WINDOW, cost, reached};
use crate::error::RmaFault;
use crate::link::{Header, Token};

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
    Read(Range),
    Fetch(Fetch),
    /// With the connection that asks.
    Grant(RawHandle, Id),
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Rx {
    /// A message shorter than this needs no other check. Zero unless the connection is open, and the peer knows it.
    pub(super) accept_below: usize,
    /// While the endpoint's waiting messages cost less than this, one more needs no look at the receive budget.
    pub(super) trusted_below: usize,
    pub(super) received: u32,
    pub(super) ack_sent: u32,
    /// The cost of the messages that came while we were over the receive budget, less what the program has taken since.
    /// Our acks stay this far behind, which is what stops the peer.
    pub(super) withheld: u32,
    /// It is in the hub's lists of these names.
    pub(super) owing: bool,
    pub(super) overdue: bool,
    /// An `ACK` frame should go out now, with these flags.
    pub(super) signal: Option<u8>,
    pub(super) replies: VecDeque<OwedReply>,
    pub(super) replies_sent: u64,
}

impl Rx {
    /// The position that we can ack, if we owe no reply.
    #[inline(always)]
    pub(super) fn released(&self) -> u32 {
        self.received.wrapping_sub(self.withheld)
    }

    /// The position that we can ack.
    pub(super) fn ackable(&self) -> u32 {
        match self.replies.front() {
            Some(owed) if reached(self.released(), owed.position) => owed.position,
            _ => self.released(),
        }
    }

    /// Counts a sequenced frame as received.
    #[inline(always)]
    pub(super) fn advance(&mut self, hub: &mut Hub, token: Token, cost: u32) -> Result<(), BadFrame> {
        let unacked = self.received.wrapping_sub(self.ack_sent) + cost;
        if unacked >= ACK_BATCH {
            if unacked > WINDOW {
                return Err(BadFrame("more than the window allows"));
            }
            enlist(&mut hub.overdue, &mut self.overdue, token);
        }
        self.received = self.received.wrapping_add(cost);
        enlist(&mut hub.owing, &mut self.owing, token);
        Ok(())
    }

    /// A message has come that may be over the receive budget.
    #[cold]
    pub(super) fn withhold(&mut self, hub: &Hub, cost: u32) {
        let budget = hub.settings.receive_budget;
        (self.withheld, self.trusted_below) =
            if hub.received_cost >= budget { (self.withheld + cost, 0) } else { (0, budget) };
    }

    /// The program has taken a message while acks are withheld. Even if that one was acked long ago, as much is
    /// released as it cost, so that the peer sees a slow reader's progress.
    #[cold]
    pub(super) fn release(&mut self, hub: &mut Hub, token: Token, cost: u32) {
        self.withheld = self.withheld.saturating_sub(cost);
        enlist(&mut hub.owing, &mut self.owing, token);
        enlist(&mut hub.overdue, &mut self.overdue, token);
    }

    pub(super) fn owe(&mut self, reply: Reply) {
        self.replies.push_back(OwedReply { position: self.received, reply });
    }

    pub(super) fn owe_frame(&mut self, kind: u8, flags: u8, body: Vec<u8>) {
        self.owe(Reply::Frame { kind, flags, body });
    }

    /// `features` goes in the place of the ack.
    pub(super) fn owe_handshake(&mut self, kind: u8, flags: u8, features: u32, body: Vec<u8>) {
        self.owe(Reply::Handshake(Header::new(kind, flags, body.len(), features), body));
    }

    pub(super) fn owes_handshake(&self) -> bool {
        matches!(self.replies.front(), Some(OwedReply { reply: Reply::Handshake(..), .. }))
    }

    pub(super) fn owe_signal(&mut self, flags: u8) {
        self.signal = self.signal.max(Some(flags));
    }
}
