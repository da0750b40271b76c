//! Flow control: how far the peer may send.
//!
//! A connection's *window* is the credit that we keep the peer supplied with. A long message that needs more is *admitted*:
//! the whole of it is charged to the [budget](super::receive_budget), and its credit goes out a window at a time.

use std::time::{Duration, Instant};

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::conn::Conn;
use super::hub::{Hub, enlist};
use super::long_receive::Admission;
use super::peer::Phase;
use super::receive_budget::{Account, ReceiveBudget};
use super::settings::MAX_MESSAGE;
use super::state::{Core, find};
use super::wire::{FLOOR, cost, flag, kind, reached};
use crate::link::{Header, Links};
use crate::memory::Slot;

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
/// A program that polls counts as waiting for this long after each attempt.
const POLLER_WAITS: Duration = Duration::from_millis(250);

#[repr(C)]
pub(super) struct Credit {
    /// The cost of all the messages that have arrived, in whole or in part, and of those that the program has taken.
    pub(super) arrived: u64,
    taken: u64,
    review_at: u64,
    /// The limit that the peer has been told.
    limit_sent: u32,
    window: usize,
    /// The limit at which the window last grew. Only a peer that has used up later credit makes it grow again.
    grown_at: u32,
    /// The peer has run out of credit, so the window is too small if the program now runs out of messages.
    may_grow: bool,
    peer_is_blocked: bool,
    /// The blocked peer has asked whether anything moves here, and how much had been taken and admitted when it last heard.
    peer_asks: bool,
    progress_told: (u64, u64),
    /// When the connection's reader was last seen to wait for a long message.
    awaited_at: Option<Instant>,
    /// If the connection has the budget's turn, that ends once this much has been taken.
    turn_ends_at: u64,
    account: Account,
}

impl Default for Credit {
    fn default() -> Self {
        Self {
            arrived: 0,
            taken: 0,
            review_at: REVIEW_STEP as u64,
            limit_sent: FLOOR as u32,
            window: FLOOR,
            grown_at: 0,
            may_grow: false,
            peer_is_blocked: false,
            peer_asks: false,
            progress_told: (0, 0),
            awaited_at: None,
            turn_ends_at: 0,
            account: Account::default(),
        }
    }
}

impl Credit {
    pub(super) fn unread(&self) -> usize {
        (self.arrived - self.taken) as usize
    }

    #[inline(always)]
    pub(super) fn needs_review(&self) -> bool {
        self.taken >= self.review_at
    }

    pub(super) fn shrink(&mut self) {
        (self.window, self.may_grow) = (FLOOR, false);
    }

    /// Whether the program can take this many more bytes before a review is due.
    #[inline(always)]
    pub(super) fn is_far_from_review(&self, len: usize) -> bool {
        self.taken + u64::from(cost(len)) < self.review_at
    }

    /// The next review comes early if the peer waits for news, the program runs out of messages, or the charge can end.
    fn plan_review(&mut self, waiting: usize, charged: usize) {
        let early = [usize::from(self.peer_asks), if self.may_grow { waiting } else { 0 }, charged];
        self.review_at = self.taken + early.into_iter().filter(|&step| step != 0).fold(REVIEW_STEP, usize::min) as u64;
    }

    pub(super) fn note_ping(&mut self) {
        self.peer_asks = self.peer_is_blocked;
    }
}

impl Core {
    /// Gives each connection that waits for memory another chance, the oldest first.
    #[inline(never)]
    pub(super) fn serve_line(&mut self) {
        let (conns, hub) = (&mut self.conns, &mut self.hub);
        let holder = hub.receive_budget.overdrawn.and_then(|id| find(conns, id));
        let turn_is_free = !holder.is_some_and(|conn| conn.keeps_turn(hub));
        for id in hub.receive_budget.begin_look(turn_is_free) {
            let Some(conn) = find(conns, id) else { continue };
            ReceiveBudget::leave(&mut conn.credit.account);
            conn.review_credit(hub);
            if conn.owes_credit() || conn.rx.signal.is_some() {
                conn.mark_dirty(hub);
            }
        }
        hub.receive_budget.end_look();
    }
}

impl Conn {
    #[inline(always)]
    pub(super) fn note_taken(&mut self, hub: &mut Hub, message: &Slot) {
        self.credit.taken += u64::from(cost(message.len()));
        // The review is left to the next round, so that a reply can go first.
        if self.credit.needs_review() {
            enlist(&mut hub.overdue, &mut self.rx.overdue, self.id.token());
        }
    }

    /// The connection's reader has found nothing, or is about to be given what it waits for.
    pub(super) fn note_reader_waits(&mut self, hub: &mut Hub) {
        self.credit.awaited_at = Some(hub.now);
        if self.credit.account.waits_unasked() {
            self.mark_dirty(hub);
        }
    }

    /// Whether the program would take the connection's next message at once.
    pub(super) fn is_awaited(&self, hub: &Hub) -> bool {
        let is_recent = |time: Option<Instant>| time.is_some_and(|time| hub.now < time + POLLER_WAITS);
        match (self.aside.paused, self.aside.has_reader) {
            (true, _) => false,
            (false, true) => self.aside.waiter.is_some() || is_recent(self.credit.awaited_at),
            (false, false) => {
                hub.turns.ready.is_empty() && hub.turns.general.is_empty() || is_recent(hub.turns.taken_at)
            }
        }
    }

    fn keeps_turn(&self, hub: &Hub) -> bool {
        let Credit { arrived, taken, turn_ends_at, .. } = self.credit;
        let is_moving_or_whole = self.is_admitted() || arrived >= turn_ends_at;
        taken < turn_ends_at && is_moving_or_whole && self.is_awaited(hub)
    }

    /// The peer has run out of credit at `limit`.
    pub(super) fn take_blocked(&mut self, hub: &Hub, limit: u32) {
        let credit = &mut self.credit;
        // The second test holds if the position has come round since.
        let is_new = !reached(credit.grown_at, limit) || !reached(self.rx.limit, credit.grown_at);
        credit.may_grow |= is_new;
        credit.peer_is_blocked = limit == self.rx.limit;
        credit.progress_told = (credit.taken, hub.receive_budget.admissions);
    }

    /// The cost of the whole messages that wait for the program.
    fn waiting(&self) -> usize {
        self.credit.unread() - self.long.as_ref().map_or(0, |message| cost(message.filled) as usize)
    }

    /// What the peer has sent that still takes memory here: its messages, and its requests that we have yet to answer.
    fn occupied(&self) -> usize {
        self.credit.unread() + self.rx.unanswered()
    }

    fn unspent(&self) -> usize {
        if self.phase == Phase::Open { self.rx.limit.wrapping_sub(self.rx.received) as usize } else { 0 }
    }

    /// Whether the peer may go on although messages wait. A long queue of short ones only adds delay, unless the program
    /// is waiting to send, and will read afterwards.
    fn may_read_ahead(&self, hub: &Hub, missing: usize) -> bool {
        let (waiting, count) = (self.waiting(), self.inbox.messages.len() + self.aside.messages.len());
        let is_bulk = waiting + missing >= count * BULK && waiting < MAX_WINDOW;
        !self.aside.paused && (is_bulk || hub.has_room_for_short_messages() || hub.send_budget.held.bytes != 0)
    }

    /// The most that the connection may hold or promise: half of what is free.
    fn share(&self, hub: &Hub) -> usize {
        let (budget, account) = (&hub.receive_budget, &self.credit.account);
        let half = budget.free_for(account) / 2;
        FLOOR + if self.waiting() > FLOOR { half.min(budget.spare_for(account)) } else { half }
    }

    /// Decides how far the peer may send, and charges the budget for that. The caller must then
    /// [send the credit](Self::send_credit).
    #[inline(never)]
    pub(super) fn review_credit(&mut self, hub: &mut Hub) {
        let missing = self.long.as_ref().map_or(0, |message| message.missing());
        if self.phase == Phase::Open && !self.aside.paused {
            let lacks_memory = missing > self.unspent() && !self.is_admitted() && !self.seek_admission(hub, missing);
            if !lacks_memory && self.waiting() == 0 && std::mem::take(&mut self.credit.may_grow) {
                (self.credit.window, self.credit.grown_at) =
                    (MAX_WINDOW.min(GROWTH * self.credit.window), self.rx.limit);
            }
            self.extend_limit(hub, missing, lacks_memory);
            if self.credit.peer_is_blocked && !lacks_memory {
                hub.receive_budget.wait(self.id, &mut self.credit.account, false);
            }
        }
        let (promised, waiting) = (self.unspent().max(if self.is_admitted() { missing } else { 0 }), self.waiting());
        let held = self.occupied() + promised;
        let stalled = self.long.as_ref().filter(|message| message.was_slow && !self.aside.paused);
        hub.receive_budget.charge(&mut self.credit.account, held, waiting, stalled.map_or(0, |message| message.filled));
        if self.credit.peer_asks {
            self.tell_of_progress(hub);
        }
        self.credit.plan_review(waiting, held.saturating_sub(FLOOR));
    }

    /// Tries to charge the budget for the rest of the arriving message, or else waits in line.
    fn seek_admission(&mut self, hub: &mut Hub, missing: usize) -> bool {
        // A sender that has been slow first has to use the credit that it has.
        if self.long.as_ref().is_some_and(|message| message.admission == Admission::Lapsed)
            && !self.credit.peer_is_blocked
        {
            return false;
        }
        let (needed, is_awaited) = (self.occupied() + missing, self.waiting() == 0 && self.is_awaited(hub));
        let most = FLOOR + hub.receive_budget.spare_for(&self.credit.account);
        let fits = needed <= most && (is_awaited || self.may_read_ahead(hub, missing) && needed <= self.share(hub));
        let overdraws = !fits && is_awaited && hub.receive_budget.take_turn(self.id);
        let Some(message) = &mut self.long else { return false };
        if !fits && !overdraws {
            message.was_refused = true;
            hub.receive_budget.wait(self.id, &mut self.credit.account, is_awaited);
            // Wide windows would fill the budget with the starts of messages that cannot be finished.
            if is_awaited {
                self.credit.window = FLOOR;
            }
            return false;
        }
        hub.receive_budget.note_admission(&mut self.credit.account, std::mem::take(&mut message.was_refused));
        if overdraws {
            (message.has_overdrawn, self.credit.turn_ends_at) = (true, self.credit.arrived + missing as u64);
        }
        message.admit(hub, needed);
        self.touch(hub);
        true
    }

    fn extend_limit(&mut self, hub: &Hub, missing: usize, lacks_memory: bool) {
        let (window, unspent, unanswered) = (self.credit.window, self.unspent(), self.rx.unanswered());
        let share = if lacks_memory { FLOOR } else { self.share(hub) };
        let behind = unanswered + if self.may_read_ahead(hub, missing) { 0 } else { self.waiting() };
        let mut credit = window.saturating_sub(behind).min(share.saturating_sub(self.occupied()));
        let mut step = (window.min(share) / 4).min(CREDIT_STEP);
        if self.is_admitted() && missing > unspent {
            credit = credit.max(missing.min(window.saturating_sub(unanswered)));
            step = step.min(missing - unspent);
        }
        if credit >= unspent + step {
            self.rx.limit = self.rx.received.wrapping_add(credit as u32);
            (self.credit.peer_is_blocked, self.credit.peer_asks) = (false, false);
        }
    }

    /// A blocked peer's send timeout must not run while the program takes its messages, or its own is next to be taken.
    fn tell_of_progress(&mut self, hub: &Hub) {
        let now = (self.credit.taken, hub.receive_budget.admissions);
        let is_in_line = self.long.as_ref().is_some_and(|message| message.was_refused) && self.waiting() == 0;
        let (taken, admissions) = self.credit.progress_told;
        if now.0 != taken || is_in_line && (now.1 != admissions || self.is_awaited(hub)) {
            (self.credit.progress_told, self.credit.peer_asks) = (now, false);
            self.rx.owe_signal(flag::PROGRESS);
        }
    }

    /// A datagram's sender cannot be held back, so what is over the limits is dropped.
    pub(super) fn has_room_for_datagram(&self, hub: &Hub) -> bool {
        self.credit.unread() < FLOOR || !self.aside.is_used() && hub.has_room_for_short_messages()
    }

    #[inline]
    pub(super) fn owes_credit(&self) -> bool {
        self.credit.limit_sent != self.rx.limit && self.phase == Phase::Open
    }

    /// Reviews the credit outside a pump, if that is due.
    #[inline]
    pub(super) fn review_credit_if_due(&mut self, hub: &mut Hub) {
        if self.credit.needs_review() {
            self.review_credit(hub);
            if hub.receive_budget.needs_look || self.rx.signal.is_some() {
                self.mark_dirty(hub);
            }
        }
    }

    /// Whether new credit cannot wait for an ack or a reply to share a packet with.
    pub(super) fn credit_is_urgent(&self) -> bool {
        let owed = self.rx.limit.wrapping_sub(self.credit.limit_sent) as usize;
        let left = self.unspent().saturating_sub(owed);
        owed != 0 && (owed >= left.min(2 * CREDIT_STEP) || self.long.is_some() || left < cost(MAX_MESSAGE) as usize)
    }

    /// Hands the link any credit that is owed. If it is full, its news of room brings us here again.
    #[inline(never)]
    pub(super) fn send_credit(&mut self, links: &mut Links) {
        let (limit, ack) = (self.rx.limit, self.rx.ackable());
        let header = Header::new(kind::CREDIT, 0, size_of::<U32>(), ack);
        let is_sent = self.owes_credit()
            && !self.rx.owes_handshake()
            && links.of(self.route).send(self.route.channel, header, &[U32::new(limit).as_bytes().into()]);
        if is_sent {
            (self.credit.limit_sent, self.rx.ack_sent) = (limit, ack);
        }
    }

    #[cfg(test)]
    pub(super) fn start_positions_at(&mut self, start: u32) {
        let limit = start.wrapping_add(FLOOR as u32);
        [self.tx.sent, self.tx.acked, self.rx.received, self.rx.ack_sent, self.credit.grown_at] = [start; 5];
        [self.rx.limit, self.credit.limit_sent] = [limit; 2];
        self.tx.open(FLOOR as u32).unwrap();
    }
}
