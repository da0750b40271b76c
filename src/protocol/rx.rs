//! The receiving half of a connection: its position, and the acks and other replies that we owe the peer.

use std::collections::VecDeque;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::hub::{Hub, enlist};
use super::rma::handle::RawHandle;
use super::wire::{BadFrame, CreditState, Fetch, WINDOW, cost, flag, kind, reached};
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
    /// While the endpoint's waiting messages cost less than this, one more needs no look at the receive budget.
    pub(super) trusted_below: usize,
    pub(super) received: u32,
    pub(super) ack_sent: u32,
    /// The cost of the messages that came over a limit, less what the program has taken since. The peer's window stays
    /// this far behind.
    pub(super) withheld: u32,
    /// The long messages that wait for the program.
    pub(super) long_unread: u32,
    /// How far our acks stay behind. It is `withheld` until a `CREDIT` frame holds the peer back in their place.
    pub(super) ack_lag: u32,
    /// The state and the position in our last `CREDIT` frame.
    pub(super) told: (CreditState, u32),
    /// It is in the hub's lists of these names.
    pub(super) owing: bool,
    pub(super) overdue: bool,
    /// An `ACK` frame should go out now, with these flags.
    pub(super) signal: Option<u8>,
    pub(super) replies: VecDeque<OwedReply>,
    pub(super) replies_sent: u64,
}

impl Rx {
    /// Whether taking a message may let the peer send more.
    #[inline(always)]
    pub(super) fn holds_back(&self) -> bool {
        self.withheld | self.long_unread != 0
    }

    /// The position that we can ack, if we owe no reply.
    #[inline(always)]
    pub(super) fn released(&self) -> u32 {
        self.received.wrapping_sub(self.ack_lag)
    }

    /// The position that we can ack.
    pub(super) fn ackable(&self) -> u32 {
        self.short_of(self.ack_lag)
    }

    /// Whether something is unacked, and no ack is on its way out.
    pub(super) fn owes_late_ack(&self) -> bool {
        self.signal.is_none() && self.ackable() != self.ack_sent
    }

    /// The position that is `lag` behind what has arrived, or that of the first reply that we owe.
    pub(super) fn short_of(&self, lag: u32) -> u32 {
        let position = self.received.wrapping_sub(lag);
        match self.replies.front() {
            Some(owed) if reached(position, owed.position) => owed.position,
            _ => position,
        }
    }

    /// Counts a sequenced frame as received. Its ack is owed as soon as we run out of work.
    pub(super) fn advance(&mut self, hub: &mut Hub, token: Token, cost: u32) -> Result<(), BadFrame> {
        self.advance_by_message(hub, token, cost, 0)
    }

    /// The same for a message with these flags. A [timer](super::timers::ACK_DELAY) sees to an unhurried one's ack.
    #[inline(always)]
    pub(super) fn advance_by_message(
        &mut self,
        hub: &mut Hub,
        token: Token,
        cost: u32,
        flags: u8,
    ) -> Result<(), BadFrame> {
        let unacked = self.received.wrapping_sub(self.ack_sent) + cost;
        if unacked >= ACK_BATCH {
            if unacked > WINDOW {
                return Err(BadFrame("more than the window allows"));
            }
            enlist(&mut hub.overdue, &mut self.overdue, token);
        }
        self.received = self.received.wrapping_add(cost);
        if !self.owing && (flags & flag::UNHURRIED == 0 || !hub.settings.has_background) {
            enlist(&mut hub.owing, &mut self.owing, token);
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn set_withheld(&mut self, hub: &mut Hub, token: Token, withheld: u32) {
        if std::mem::replace(&mut self.withheld, withheld) != withheld {
            self.ack_lag = if self.told.0 == CreditState::Open { withheld } else { 0 };
            enlist(&mut hub.owing, &mut self.owing, token);
            enlist(&mut hub.overdue, &mut self.overdue, token);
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

    pub(super) fn owes_invitation(&self) -> bool {
        self.replies.iter().any(|owed| matches!(owed.reply, Reply::Frame { kind: kind::INVITE, .. }))
    }

    pub(super) fn owe_signal(&mut self, flags: u8) {
        self.signal = Some(self.signal.unwrap_or(0) | flags);
    }
}
