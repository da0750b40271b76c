//! Which connections get the receive budget, when their messages need more than their windows.
//!
//! A long message is *admitted* when the whole of it is charged. Otherwise it waits in line, where the oldest one that a
//! reader is waiting for gets the *turn* to go past the budget.

use std::time::{Duration, Instant};

use crate::protocol::conn::Conn;
use crate::protocol::endpoint::{Connections, find};
use crate::protocol::receive::budget::Charge;
use crate::protocol::receive::long_message::Admission;
use crate::protocol::state::EndpointState;
use crate::protocol::wire::MIN_CREDIT;

/// A program that polls counts as waiting for this long after each attempt.
const POLLER_WAITS: Duration = Duration::from_millis(250);

/// A connection's standing with the budget.
#[derive(Default)]
pub(crate) struct Account {
    pub(crate) charge: Charge,
    is_in_line: bool,
    /// It is in line for a message that a reader is waiting for, and how far the line had moved when that was last seen.
    is_awaited: bool,
    pub(crate) movement_seen: u64,
    /// When its reader last found nothing, unless that has had a message since.
    pub(crate) polled_at: Option<Instant>,
    /// If it has had the turn: the costs taken by which that ends, and the most that it lets past the budget.
    turn: (u64, usize),
}

impl Connections {
    /// Gives each connection that waits for memory another chance, the oldest first.
    #[inline(never)]
    pub(crate) fn serve_line(&mut self) {
        let (conns, state) = (&mut self.conns, &mut self.state);
        state.turns.current_has_events =
            conns.get(state.turns.current as usize).is_some_and(|conn| !conn.inbox.is_empty());
        let holder = state.receive_budget.overdrawn;
        state.receive_budget.turn_is_free =
            !holder.and_then(|id| find(conns, id)).is_some_and(|conn| conn.keeps_turn(state));
        state.receive_budget.line_has_reader = false;
        // Those that are refused again rejoin in the same order.
        for id in std::mem::take(&mut state.receive_budget.line) {
            let Some(conn) = find(conns, id) else { continue };
            conn.account.is_in_line = false;
            conn.review_credit(state);
            if conn.owes_credit() || conn.receiver.signal.is_some() {
                conn.mark_dirty(state);
            }
        }
        if let Some(conn) = holder.filter(|_| state.receive_budget.overdrawn != holder).and_then(|id| find(conns, id)) {
            conn.update_charge(state);
        }
        state.turns.current_has_events = false;
        state.receive_budget.end_look();
    }
}

impl Conn {
    /// The connection's reader has found nothing, or is about to be given what it waits for.
    pub(crate) fn note_reader_waits(&mut self, state: &mut EndpointState) {
        self.account.polled_at = Some(state.now);
        if self.account.is_in_line && !self.account.is_awaited {
            self.mark_dirty(state);
        }
    }

    /// Whether the program would take the connection's next message at once.
    fn is_awaited(&self, state: &EndpointState) -> bool {
        let is_recent = |time: Option<Instant>| time.is_some_and(|time| state.now < time + POLLER_WAITS);
        let events_wait =
            state.turns.current_has_events || !state.turns.ready.is_empty() || !state.turns.general.is_empty();
        match (self.aside.paused, self.aside.has_reader) {
            (true, _) => false,
            (false, true) => !self.aside.waiters.is_empty() || is_recent(self.account.polled_at),
            (false, false) => !events_wait || is_recent(state.turns.taken_at),
        }
    }

    fn keeps_turn(&self, state: &EndpointState) -> bool {
        let (ends_at, _) = self.account.turn;
        self.credit.taken < ends_at && (self.is_admitted() || self.credit.arrived >= ends_at) && self.is_awaited(state)
    }

    /// Charges the budget for what the connection holds and has promised.
    pub(crate) fn update_charge(&mut self, state: &mut EndpointState) {
        let beyond_floor = |bytes: usize| bytes.saturating_sub(MIN_CREDIT);
        let (occupied, unspent, (turn_ends_at, turn_allows)) = (self.occupied(), self.unspent(), self.account.turn);
        let total = beyond_floor(occupied + unspent.max(if self.is_admitted() { self.missing() } else { 0 }));
        let is_stalled = self.long.as_ref().is_some_and(|message| message.was_slow) && !self.aside.paused;
        let has_turn = state.receive_budget.overdrawn == Some(self.id) && self.credit.taken < turn_ends_at;
        let charge = Charge {
            total,
            events: if self.aside.is_used() { 0 } else { beyond_floor(self.waiting()) },
            stalled: if is_stalled { beyond_floor(occupied + unspent) } else { 0 },
            overdraft: if has_turn { total.min(turn_allows) } else { 0 },
        };
        state.receive_budget.charge(&mut self.account.charge, charge);
    }

    /// Puts the connection in line, unless it is there.
    pub(crate) fn wait_for_memory(&mut self, state: &mut EndpointState, is_awaited: bool) {
        let (budget, account) = (&mut state.receive_budget, &mut self.account);
        if !std::mem::replace(&mut account.is_in_line, true) {
            budget.line.push_back(self.id);
        }
        if is_awaited {
            budget.needs_look |= !account.is_awaited;
            (budget.line_has_reader, account.movement_seen) = (true, budget.movement);
        }
        account.is_awaited = is_awaited;
    }

    /// Tries to admit the arriving message, or else waits in line.
    pub(crate) fn seek_admission(&mut self, state: &mut EndpointState) -> bool {
        // A sender that has been slow first has to use the credit that it has.
        if self.long.as_ref().is_some_and(|message| message.admission == Admission::Lapsed)
            && !self.credit.peer_is_blocked
        {
            return false;
        }
        let (needed, is_awaited) = (self.occupied() + self.missing(), self.waiting() == 0 && self.is_awaited(state));
        let fits = match is_awaited {
            true => needed <= state.receive_budget.room_for_awaited(self.account.charge),
            false => self.may_read_ahead(state) && needed <= self.share(state, true),
        };
        let overdraws = !fits && is_awaited && std::mem::take(&mut state.receive_budget.turn_is_free);
        if !fits && !overdraws {
            self.wait_for_memory(state, is_awaited);
            // Wide windows would fill the budget with the starts of messages that cannot be finished.
            if is_awaited {
                self.credit.window = MIN_CREDIT;
            }
            return false;
        }
        let has_waited = std::mem::take(&mut self.account.is_awaited);
        state.receive_budget.movement += u64::from(has_waited);
        if overdraws {
            state.receive_budget.overdrawn = Some(self.id);
            self.account.turn = (self.credit.arrived + self.missing() as u64, needed);
        }
        if let Some(message) = &mut self.long {
            message.has_overdrawn |= overdraws;
            message.has_waited |= has_waited;
            message.admit(state, needed);
        }
        self.touch(state);
        true
    }
}
