//! Which connections get the receive budget, when their long messages need more than their credit.
//!
//! A long message is *admitted* when the whole of it is charged, so that the budget does not fill with halves. Otherwise
//! it waits in the admission queue. There, the oldest message that a reader is waiting for gets the *overdraft*: it alone
//! may go past the budget, so a reader is never stuck behind messages that nobody reads.

use std::time::{Duration, Instant};

use super::budget::Charge;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::Connections;
use crate::protocol::state::EndpointState;
use crate::protocol::wire::MIN_CREDIT;

/// A program that polls counts as waiting for this long after each attempt. With less, one that works between attempts
/// would lose the overdraft. With more, one that has stopped reading would keep it.
const POLLER_WAITS: Duration = Duration::from_millis(250);

impl Connections {
    /// Gives each connection that waits for memory another chance, the oldest first.
    #[inline(never)]
    pub(crate) fn review_admission_queue(&mut self) {
        self.state.receive_budget.current_has_events = self.current_has_events();
        let holder = self.state.receive_budget.overdrawn;
        let is_kept = holder.and_then(|id| self.find(id)).is_some_and(|(conn, state)| conn.keeps_overdraft(state));
        self.state.receive_budget.overdraft_is_free = !is_kept;
        self.state.receive_budget.queue_has_reader = false;
        // Those that are refused again rejoin in the same order.
        for id in std::mem::take(&mut self.state.receive_budget.admission_queue) {
            let Some((conn, state)) = self.find(id) else { continue };
            conn.receiver.account.is_queued = false;
            conn.review_credit(state);
            if conn.owes_credit() || conn.receiver.owed_ack_frame().is_some() {
                conn.mark_dirty(state);
            }
        }
        let former_holder = holder.filter(|_| self.state.receive_budget.overdrawn != holder);
        if let Some((conn, state)) = former_holder.and_then(|id| self.find(id)) {
            conn.update_charge(state);
        }
        self.state.receive_budget.end_review();
    }
}

impl Conn {
    /// The reader of the connection's inbox has found nothing.
    pub(crate) fn note_reader_waits(&mut self, state: &mut EndpointState) {
        if self.receiver.long_message.is_some() {
            self.note_demand(state);
        }
    }

    pub(super) fn note_demand(&mut self, state: &mut EndpointState) {
        let account = &mut self.receiver.account;
        account.polled_at = Some(state.now);
        if account.is_queued && !account.is_awaited {
            self.mark_dirty(state);
        }
    }

    /// Whether the program would take the connection's next message at once.
    fn is_awaited(&self, state: &EndpointState) -> bool {
        let is_recent = |time: Option<Instant>| time.is_some_and(|time| state.now < time + POLLER_WAITS);
        let events_wait = state.receive_budget.current_has_events || state.events.has_later_events();
        match (self.events.is_paused(), self.events.has_inbox()) {
            (true, _) => false,
            (false, true) => self.events.has_sleeping_reader() || is_recent(self.receiver.account.polled_at),
            (false, false) => !events_wait || is_recent(state.events.taken_at()),
        }
    }

    fn keeps_overdraft(&self, state: &EndpointState) -> bool {
        let (credit, ends_at) = (&self.receiver.credit, self.receiver.account.overdraft_ends_at);
        credit.taken < ends_at && (self.receiver.is_admitted() || credit.arrived >= ends_at) && self.is_awaited(state)
    }

    /// Whether memory past the budget waits for bytes that the peer has credit for. A dead peer must not keep it.
    pub(crate) fn awaits_overdrawn_bytes(&self) -> bool {
        self.receiver.long_message.as_ref().is_some_and(|message| message.has_overdrawn) && self.unspent() != 0
    }

    /// Judges the pace of an admitted message. Returns when to do that again.
    pub(crate) fn check_pace(&mut self, state: &mut EndpointState) -> Option<Instant> {
        let message = self.receiver.long_message.as_mut().filter(|message| message.is_admitted())?;
        let next_check = message.check_pace(state.now, &state.receive_budget);
        if next_check.is_none() {
            self.mark_dirty(state);
        }
        next_check
    }

    /// Charges the budget for what the connection holds and has promised.
    pub(super) fn update_charge(&mut self, state: &mut EndpointState) {
        let beyond_minimum = |bytes: usize| bytes.saturating_sub(MIN_CREDIT);
        let (unspent, receiver) = (self.unspent(), &mut self.receiver);
        let promised = if receiver.is_admitted() { unspent.max(receiver.missing()) } else { unspent };
        let total = beyond_minimum(receiver.occupied() + promised);
        let was_slow = receiver.long_message.as_ref().is_some_and(|message| message.was_slow);
        let has_overdraft = state.receive_budget.overdrawn == Some(self.id)
            && receiver.credit.taken < receiver.account.overdraft_ends_at;
        let charge = Charge {
            total,
            events: if self.events.holds_messages() { 0 } else { beyond_minimum(receiver.waiting()) },
            stalled: if was_slow && !self.events.is_paused() {
                beyond_minimum(receiver.occupied() + unspent)
            } else {
                0
            },
            overdraft: if has_overdraft { total.min(receiver.account.overdraft_limit) } else { 0 },
        };
        state.receive_budget.charge(&mut receiver.account.charge, charge);
    }

    /// Puts the connection in the admission queue, unless it is there.
    pub(super) fn wait_for_memory(&mut self, state: &mut EndpointState, is_awaited: bool) {
        let (budget, account) = (&mut state.receive_budget, &mut self.receiver.account);
        if !std::mem::replace(&mut account.is_queued, true) {
            budget.admission_queue.push_back(self.id);
        }
        if is_awaited {
            budget.needs_review |= !account.is_awaited;
            budget.queue_has_reader = true;
            account.movement_seen = budget.movement;
        }
        account.is_awaited = is_awaited;
    }

    /// Tries to admit the arriving message, or else joins the admission queue.
    pub(super) fn seek_admission(&mut self, state: &mut EndpointState) -> bool {
        let receiver = &self.receiver;
        // A sender that has been slow must first use the credit that it has.
        if receiver.long_message.as_ref().is_some_and(|it| it.was_withdrawn()) && !receiver.credit.peer_is_blocked {
            return false;
        }
        let needed = receiver.occupied() + receiver.missing();
        let is_awaited = receiver.waiting() == 0 && self.is_awaited(state);
        let fits = match is_awaited {
            true => needed <= state.receive_budget.room_for_awaited(receiver.account.charge),
            false => self.may_read_ahead(state) && needed <= self.share(state, true),
        };
        let overdraws = !fits && is_awaited && std::mem::take(&mut state.receive_budget.overdraft_is_free);
        if !fits && !overdraws {
            self.wait_for_memory(state, is_awaited);
            // Large targets would fill the budget with the starts of messages that cannot be finished.
            if is_awaited {
                self.receiver.credit.target = MIN_CREDIT;
            }
            return false;
        }
        let receiver = &mut self.receiver;
        let has_waited = std::mem::take(&mut receiver.account.is_awaited);
        state.receive_budget.movement += u64::from(has_waited);
        if overdraws {
            state.receive_budget.overdrawn = Some(self.id);
            receiver.account.overdraft_ends_at = receiver.credit.arrived + receiver.missing() as u64;
            receiver.account.overdraft_limit = needed;
        }
        if let Some(message) = &mut receiver.long_message {
            message.has_overdrawn |= overdraws;
            message.has_waited |= has_waited;
            message.admit(state, needed);
        }
        self.schedule_deadline_update(state);
        true
    }
}
