//! Flow control: how far the peer may send.
//!
//! We try to keep the peer supplied with a *target* amount of credit, which grows while the program keeps up. A long
//! message that needs more must be [admitted](super::admission), and then gets its credit a target at a time.

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::receiver::REVIEW_STEP;
use crate::link::{Header, Links};
use crate::memory::Slot;
use crate::protocol::conn::Conn;
use crate::protocol::settings::MAX_SHORT_MESSAGE;
use crate::protocol::state::{EndpointState, enlist};
use crate::protocol::wire::{MIN_CREDIT, cost, flag, kind, reached};

/// Enough for 5 Gbit/s over a round trip of 100 ms. More suits longer trips, and lets one connection take more memory.
const MAX_TARGET: usize = 64 << 20;
/// A target that is too small grows by this factor. More saves round trips, and ties more up if the sender stalls.
const GROWTH: usize = 4;
/// New credit is worth a frame once it is a quarter of the target, or this much. Twice this much is worth a packet. Less
/// costs more frames, and more leaves the sender shorter of credit.
const CREDIT_STEP: usize = 1 << 20;
/// Messages of this length on average count as bulk data, of which up to `MAX_TARGET` may wait. A long queue of shorter
/// ones would add delay and no speed.
const BULK_LEN: usize = 32 << 10;

impl Conn {
    #[inline(always)]
    pub(crate) fn note_taken(&mut self, state: &mut EndpointState, message: &Slot) {
        let receiver = &mut self.receiver;
        receiver.credit.taken += u64::from(cost(message.len()));
        // The review is left to the next round, so that a reply can go first.
        if receiver.credit.taken >= receiver.credit.review_at {
            enlist(&mut state.ack_next_round, &mut receiver.acks_next_round, self.id.token());
        }
    }

    /// The peer has run out of credit at `limit`.
    pub(super) fn on_blocked(&mut self, limit: u32) {
        let (our_limit, progress) = (self.receiver.limit, self.receiver.progress());
        let credit = &mut self.receiver.credit;
        // The second test holds if the position has wrapped since the target grew.
        credit.may_grow |= !reached(credit.grown_at, limit) || !reached(our_limit, credit.grown_at);
        credit.peer_is_blocked = limit == our_limit;
        credit.progress_told = progress;
    }

    /// The credit that the peer has yet to use.
    pub(super) fn unspent(&self) -> usize {
        if self.is_open() { self.receiver.limit.wrapping_sub(self.receiver.received) as usize } else { 0 }
    }

    /// Whether the peer may go on although messages wait. Short ones may only in a modest amount, unless the program is
    /// waiting to send and will read afterwards.
    pub(super) fn may_read_ahead(&self, state: &EndpointState) -> bool {
        let waiting = self.receiver.waiting();
        if let Some(limit) = self.stream_read_ahead() {
            return waiting < limit;
        }
        let is_bulk = waiting + self.receiver.missing() >= self.events.message_count() * BULK_LEN;
        let is_modest = if self.events.has_inbox() { waiting < 2 * MIN_CREDIT } else { has_room_for_events(state) };
        is_bulk && waiting < MAX_TARGET || is_modest || state.send_budget.used().bytes != 0
    }

    /// The most that the connection may hold or promise: half of what is free.
    pub(super) fn share(&self, state: &EndpointState, leaves_reserve: bool) -> usize {
        let free = state.receive_budget.free_for(self.receiver.account.charge, 0);
        let reserve = if leaves_reserve { state.receive_budget.reserve() } else { 0 };
        MIN_CREDIT + (free / 2).min(free.saturating_sub(reserve))
    }

    /// Decides how far the peer may send, and charges the budget for that. The caller must then
    /// [send the credit](Self::send_credit).
    #[inline(never)]
    pub(crate) fn review_credit(&mut self, state: &mut EndpointState) {
        if self.is_open() && !self.events.is_paused() {
            self.extend_credit(state);
        }
        self.update_charge(state);
        // A blocked peer's send timeout must not run while anything moves for it.
        let (progress, receiver) = (self.receiver.progress(), &mut self.receiver);
        if receiver.credit.peer_asks && progress != receiver.credit.progress_told {
            receiver.credit.progress_told = progress;
            receiver.credit.peer_asks = false;
            receiver.owe_ack_frame(flag::PROGRESS);
        }
        // The next review comes early if the peer waits for news, the program runs out of messages, or the charge can end.
        let until_run_out = if receiver.credit.may_grow { receiver.waiting() } else { 0 };
        let early = [usize::from(receiver.credit.peer_asks), until_run_out, receiver.account.charge.total];
        let step = early.into_iter().filter(|&step| step != 0).fold(REVIEW_STEP, usize::min);
        receiver.credit.review_at = receiver.credit.taken + step as u64;
    }

    fn extend_credit(&mut self, state: &mut EndpointState) {
        let needs_admission = self.receiver.missing() > self.unspent() && !self.receiver.is_admitted();
        if needs_admission && !self.seek_admission(state) {
            return self.extend_limit(state, MIN_CREDIT);
        }
        let (waiting, credit) = (self.receiver.waiting(), &mut self.receiver.credit);
        if waiting == 0 && std::mem::take(&mut credit.may_grow) {
            credit.target = MAX_TARGET.min(GROWTH * credit.target);
            credit.grown_at = self.receiver.limit;
        }
        self.extend_limit(state, self.share(state, waiting > MIN_CREDIT));
        if self.receiver.credit.peer_is_blocked {
            self.wait_for_memory(state, false);
        }
    }

    /// Tops the peer's credit up to the target, as far as the connection's `share` of the budget allows.
    fn extend_limit(&mut self, state: &EndpointState, share: usize) {
        let (unspent, may_read_ahead) = (self.unspent(), self.may_read_ahead(state));
        let receiver = &mut self.receiver;
        let (target, missing) = (receiver.credit.target, receiver.missing());
        let ahead = target.saturating_sub(receiver.unserved());
        let behind = if may_read_ahead { 0 } else { receiver.waiting() };
        let mut credit = ahead.saturating_sub(behind).min(share.saturating_sub(receiver.occupied()));
        let mut step = (target.min(share) / 4).min(CREDIT_STEP);
        if receiver.is_admitted() && missing > unspent {
            credit = credit.max(missing.min(ahead));
            step = step.min(missing - unspent);
        }
        if credit >= unspent + step {
            receiver.limit = receiver.received.wrapping_add(credit as u32);
            receiver.credit.unsent += credit - unspent;
            (receiver.credit.peer_is_blocked, receiver.credit.peer_asks) = (false, false);
        }
    }

    /// A datagram's sender cannot be held back, so what is over the limits is dropped.
    pub(super) fn has_room_for_datagram(&self, state: &EndpointState) -> bool {
        self.receiver.unread() < MIN_CREDIT || !self.events.holds_messages() && has_room_for_events(state)
    }

    #[inline]
    pub(crate) fn owes_credit(&self) -> bool {
        self.receiver.credit.unsent != 0 && self.is_open()
    }

    /// Reviews the credit outside a transmission, if that is due.
    #[inline]
    pub(crate) fn review_credit_if_due(&mut self, state: &mut EndpointState) {
        if self.receiver.credit.taken >= self.receiver.credit.review_at {
            self.review_credit(state);
            if state.receive_budget.needs_review || self.receiver.owed_ack_frame().is_some() {
                self.mark_dirty(state);
            }
        }
    }

    /// Whether new credit cannot wait for an ack or a reply to share a packet with.
    pub(super) fn credit_is_urgent(&self) -> bool {
        let unsent = self.receiver.credit.unsent;
        let left = self.unspent().saturating_sub(unsent);
        let is_short = unsent >= left.min(2 * CREDIT_STEP) || left < cost(MAX_SHORT_MESSAGE) as usize;
        unsent != 0 && (is_short || self.receiver.long_message.is_some())
    }

    /// Hands the link any credit that is owed. If the link is full, its news of room leads here again.
    #[inline(never)]
    pub(crate) fn send_credit(&mut self, links: &mut Links) {
        let (limit, ack) = (U32::new(self.receiver.limit), self.receiver.ackable());
        let header = Header::new(kind::CREDIT, 0, size_of_val(&limit), ack);
        if self.owes_credit()
            && !self.receiver.owes_handshake()
            && links.of(self.route).send(self.route.channel, header, &[limit.as_bytes().into()])
        {
            self.receiver.credit.unsent = 0;
            self.receiver.ack_sent = ack;
        }
    }
}

fn has_room_for_events(state: &EndpointState) -> bool {
    state.receive_budget.charged.events < state.settings.short_read_ahead
}
