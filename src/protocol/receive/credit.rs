//! Flow control: how far the peer may send.
//!
//! A connection's *window* is the credit that we keep the peer supplied with. A long message that needs more must be
//! [admitted](crate::protocol::receive::admission), and then gets its credit a window at a time.

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use crate::link::{Header, Links};
use crate::memory::Slot;
use crate::protocol::conn::Conn;
use crate::protocol::open::peer::Phase;
use crate::protocol::settings::MAX_MESSAGE;
use crate::protocol::state::{EndpointState, enlist};
use crate::protocol::wire::{MIN_CREDIT, cost, flag, kind, reached};

/// Enough for 5 Gbit/s over a round trip of 100 ms.
const MAX_WINDOW: usize = 64 << 20;
/// A window that is too small grows by this factor. More saves round trips, and less is tied up by a sender that stalls.
const GROWTH: usize = 4;
/// New credit is worth a frame once it is a quarter of the window, or this much. Twice that is worth a packet.
const CREDIT_STEP: usize = 1 << 20;
/// The credit is reviewed each time that the program has taken this much.
const REVIEW_STEP: usize = 32 << 10;
/// Messages of this length on average are bulk, which may wait in any amount up to `MAX_WINDOW`.
const BULK: usize = 32 << 10;

#[derive(Default)]
#[repr(C)]
pub(crate) struct Credit {
    /// The cost of all the messages that have arrived, in whole or in part, and of those that the program has taken.
    pub(crate) arrived: u64,
    pub(crate) taken: u64,
    review_at: u64,
    /// What has been granted, and the peer has yet to be told of.
    untold: usize,
    pub(crate) window: usize,
    /// The limit at which the window last grew. Only a peer that has used up later credit makes it grow again.
    grown_at: u32,
    /// The peer has run out of credit, so the window is too small if the program now runs out of messages.
    may_grow: bool,
    pub(crate) peer_is_blocked: bool,
    /// The blocked peer has asked whether anything moves here, and what it last heard of [that](Conn::progress).
    peer_asks: bool,
    progress_told: u64,
}

impl Credit {
    pub(crate) fn new() -> Self {
        Self { window: MIN_CREDIT, review_at: REVIEW_STEP as u64, ..Self::default() }
    }

    pub(crate) fn unread(&self) -> usize {
        (self.arrived - self.taken) as usize
    }

    #[inline(always)]
    pub(crate) fn needs_review(&self) -> bool {
        self.taken >= self.review_at
    }

    pub(crate) fn shrink(&mut self) {
        (self.window, self.may_grow) = (MIN_CREDIT, false);
    }

    /// Whether the program can take this many more bytes before a review is due.
    #[inline(always)]
    pub(crate) fn is_far_from_review(&self, len: usize) -> bool {
        self.taken + u64::from(cost(len)) < self.review_at
    }

    /// Credit has needed a packet of its own. A wider window lets it wait for an ack.
    pub(crate) fn note_own_packet(&mut self) {
        self.may_grow |= self.window == MIN_CREDIT;
    }

    pub(crate) fn note_ping(&mut self) {
        self.peer_asks = self.peer_is_blocked;
    }
}

impl Conn {
    #[inline(always)]
    pub(crate) fn note_taken(&mut self, state: &mut EndpointState, message: &Slot) {
        self.credit.taken += u64::from(cost(message.len()));
        // The review is left to the next round, so that a reply can go first.
        if self.credit.needs_review() {
            enlist(&mut state.overdue, &mut self.receiver.overdue, self.id.token());
        }
    }

    /// The peer has run out of credit at `limit`.
    pub(crate) fn take_blocked(&mut self, limit: u32) {
        // The second test holds if the position has come round since.
        self.credit.may_grow |=
            !reached(self.credit.grown_at, limit) || !reached(self.receiver.limit, self.credit.grown_at);
        (self.credit.peer_is_blocked, self.credit.progress_told) = (limit == self.receiver.limit, self.progress());
    }

    /// Grows while the program takes the peer's messages, or the next one's turn draws nearer.
    fn progress(&self) -> u64 {
        self.credit.taken + self.account.movement_seen
    }

    /// The cost of the whole messages that wait for the program.
    pub(crate) fn waiting(&self) -> usize {
        self.credit.unread() - self.long.as_ref().map_or(0, |message| cost(message.filled) as usize)
    }

    /// What the peer has sent that still takes memory here: its messages, and its requests that we have yet to answer.
    pub(crate) fn occupied(&self) -> usize {
        self.credit.unread() + self.receiver.unanswered()
    }

    pub(crate) fn unspent(&self) -> usize {
        if self.phase == Phase::Open { self.receiver.limit.wrapping_sub(self.receiver.received) as usize } else { 0 }
    }

    /// Whether the peer may go on although messages wait. A long queue of short ones only adds delay, unless the program
    /// is waiting to send, and will read afterwards.
    pub(crate) fn may_read_ahead(&self, state: &EndpointState) -> bool {
        let (waiting, count) = (self.waiting(), self.inbox.messages.len() + self.aside.messages.len());
        let is_bulk = waiting + self.missing() >= count * BULK && waiting < MAX_WINDOW;
        let is_modest =
            if self.aside.has_reader { waiting < 2 * MIN_CREDIT } else { state.has_room_for_short_messages() };
        is_bulk || is_modest || state.send_budget.held.bytes != 0
    }

    /// The most that the connection may hold or promise: half of what is free.
    pub(crate) fn share(&self, state: &EndpointState, leaves_reserve: bool) -> usize {
        let free = state.receive_budget.free_for(self.account.charge, 0);
        MIN_CREDIT
            + (free / 2).min(free.saturating_sub(if leaves_reserve { state.receive_budget.reserve() } else { 0 }))
    }

    /// Decides how far the peer may send, and charges the budget for that. The caller must then
    /// [send the credit](Self::send_credit).
    #[inline(never)]
    pub(crate) fn review_credit(&mut self, state: &mut EndpointState) {
        if self.phase == Phase::Open && !self.aside.paused {
            let lacks_memory = self.missing() > self.unspent() && !self.is_admitted() && !self.seek_admission(state);
            if !lacks_memory && self.waiting() == 0 && std::mem::take(&mut self.credit.may_grow) {
                (self.credit.window, self.credit.grown_at) =
                    (MAX_WINDOW.min(GROWTH * self.credit.window), self.receiver.limit);
            }
            self.extend_limit(
                state,
                if lacks_memory { MIN_CREDIT } else { self.share(state, self.waiting() > MIN_CREDIT) },
            );
            if self.credit.peer_is_blocked && !lacks_memory {
                self.wait_for_memory(state, false);
            }
        }
        self.update_charge(state);
        // A blocked peer's send timeout must not run while anything moves for it.
        if self.credit.peer_asks && self.progress() != self.credit.progress_told {
            (self.credit.progress_told, self.credit.peer_asks) = (self.progress(), false);
            self.receiver.owe_signal(flag::PROGRESS);
        }
        // The next review comes early if the peer waits for news, the program runs out of messages, or the charge can end.
        let runs_out = if self.credit.may_grow { self.waiting() } else { 0 };
        let early = [usize::from(self.credit.peer_asks), runs_out, self.account.charge.total];
        let step = early.into_iter().filter(|&step| step != 0).fold(REVIEW_STEP, usize::min);
        self.credit.review_at = self.credit.taken + step as u64;
    }

    fn extend_limit(&mut self, state: &EndpointState, share: usize) {
        let (window, unspent, missing) = (self.credit.window, self.unspent(), self.missing());
        let ahead = window.saturating_sub(self.receiver.unanswered());
        let behind = if self.may_read_ahead(state) { 0 } else { self.waiting() };
        let mut credit = ahead.saturating_sub(behind).min(share.saturating_sub(self.occupied()));
        let mut step = (window.min(share) / 4).min(CREDIT_STEP);
        if self.is_admitted() && missing > unspent {
            (credit, step) = (credit.max(missing.min(ahead)), step.min(missing - unspent));
        }
        if credit >= unspent + step {
            self.receiver.limit = self.receiver.received.wrapping_add(credit as u32);
            self.credit.untold += credit - unspent;
            (self.credit.peer_is_blocked, self.credit.peer_asks) = (false, false);
        }
    }

    /// A datagram's sender cannot be held back, so what is over the limits is dropped.
    pub(crate) fn has_room_for_datagram(&self, state: &EndpointState) -> bool {
        self.credit.unread() < MIN_CREDIT || !self.aside.is_used() && state.has_room_for_short_messages()
    }

    #[inline]
    pub(crate) fn owes_credit(&self) -> bool {
        self.credit.untold != 0 && self.phase == Phase::Open
    }

    /// Reviews the credit outside a pump, if that is due.
    #[inline]
    pub(crate) fn review_credit_if_due(&mut self, state: &mut EndpointState) {
        if self.credit.needs_review() {
            self.review_credit(state);
            if state.receive_budget.needs_look || self.receiver.signal.is_some() {
                self.mark_dirty(state);
            }
        }
    }

    /// Whether new credit cannot wait for an ack or a reply to share a packet with.
    pub(crate) fn credit_is_urgent(&self) -> bool {
        let owed = self.credit.untold;
        let left = self.unspent().saturating_sub(owed);
        owed != 0 && (owed >= left.min(2 * CREDIT_STEP) || self.long.is_some() || left < cost(MAX_MESSAGE) as usize)
    }

    /// Hands the link any credit that is owed. If it is full, its news of room brings us here again.
    #[inline(never)]
    pub(crate) fn send_credit(&mut self, links: &mut Links) {
        let (limit, ack) = (self.receiver.limit, self.receiver.ackable());
        let header = Header::new(kind::CREDIT, 0, size_of::<U32>(), ack);
        let is_sent = self.owes_credit()
            && !self.receiver.owes_handshake()
            && links.of(self.route).send(self.route.channel, header, &[U32::new(limit).as_bytes().into()]);
        if is_sent {
            (self.credit.untold, self.receiver.ack_sent) = (0, ack);
        }
    }
}
