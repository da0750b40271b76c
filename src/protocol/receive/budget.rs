//! The memory that an endpoint's messages arrive in, and the line of connections that wait for more of it.
//!
//! Each connection may always hold [`MIN_CREDIT`]. What it holds or has promised beyond that is *charged* to the budget.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::protocol::ids::ConnId;
use crate::protocol::wire::MIN_CREDIT;

/// The line is also looked at by the clock, since time alone can end a turn or a reader's wait. The period grows from the
/// first of these to the second while nothing changes.
const LOOK_PERIODS: (Duration, Duration) = (Duration::from_millis(25), Duration::from_millis(800));

/// The bytes beyond the floor, of one connection or of all.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Charge {
    /// All that is held or promised.
    pub(crate) total: usize,
    /// The part of it that waits as events, that waits for a slow sender, and that is let past the budget by the turn.
    pub(crate) events: usize,
    pub(crate) stalled: usize,
    pub(crate) overdraft: usize,
}

#[derive(Default)]
pub(crate) struct ReceiveBudget {
    pub(crate) size: usize,
    /// What is set aside for the floors.
    floors: usize,
    pub(crate) charged: Charge,
    /// In the order in which they were refused. An entry may be out of date.
    pub(crate) line: VecDeque<ConnId>,
    /// A reader is waiting for the message of one of them.
    pub(crate) line_has_reader: bool,
    pub(crate) needs_look: bool,
    next_look: Option<Instant>,
    look_period: Duration,
    /// The connection that last had the turn to go past the budget.
    pub(crate) overdrawn: Option<ConnId>,
    /// That turn is over. This is true only during a look at the line, so the oldest entry gets the next.
    pub(crate) turn_is_free: bool,
    /// Grows whenever the line draws nearer to its next admission.
    pub(crate) movement: u64,
}

impl ReceiveBudget {
    pub(crate) fn new(size: usize) -> Self {
        Self { size, ..Self::default() }
    }

    /// Most of a great many connections are idle, so the floors get half of the budget at most.
    pub(crate) fn set_connections(&mut self, count: usize) {
        self.floors = count.saturating_mul(MIN_CREDIT).min(self.size / 2);
    }

    /// What would be free without a connection's own charge, and without `excused` of the others'.
    pub(crate) fn free_for(&self, own: Charge, excused: usize) -> usize {
        let others = (self.charged.total - self.charged.overdraft) - (own.total - own.overdraft);
        (self.size - self.floors).saturating_sub(others.saturating_sub(excused))
    }

    /// This much is only for the windows of programs that keep up.
    pub(crate) fn reserve(&self) -> usize {
        self.size / 8
    }

    /// The most that a connection may hold for a message that a reader is waiting for. One of up to an eighth of the budget
    /// does not wait for slow senders, unless those hold twice the budget.
    pub(crate) fn room_for_awaited(&self, own: Charge) -> usize {
        let excused = if self.charged.stalled / 2 > self.size { 0 } else { self.charged.stalled - own.stalled };
        let spare = |excused| self.free_for(own, excused).saturating_sub(self.reserve());
        MIN_CREDIT + spare(0).max(spare(excused).min(self.size / 8))
    }

    /// Whether slow senders hold so much that the turn must stay where it is, until that message is whole.
    pub(crate) fn is_far_overdrawn(&self) -> bool {
        self.charged.stalled > self.size
    }

    /// Replaces a connection's charge.
    pub(crate) fn charge(&mut self, own: &mut Charge, new: Charge) {
        let (old, sum) = (std::mem::replace(own, new), &mut self.charged);
        sum.total = sum.total + new.total - old.total;
        sum.events = sum.events + new.events - old.events;
        sum.stalled = sum.stalled + new.stalled - old.stalled;
        sum.overdraft = sum.overdraft + new.overdraft - old.overdraft;
        self.needs_look |= self.line_has_reader && (new.total < old.total || new.overdraft < old.overdraft);
        if new != old && self.look_period > LOOK_PERIODS.0 {
            (self.look_period, self.next_look) = (Duration::ZERO, None);
        }
    }

    pub(crate) fn end_look(&mut self) {
        (self.turn_is_free, self.needs_look, self.next_look) = (false, false, None);
        self.look_period = if self.line_has_reader { Duration::ZERO } else { 2 * self.look_period };
    }

    /// When the line is next to be looked at, if anybody is in it.
    pub(crate) fn next_look(&mut self, now: Instant) -> Option<Instant> {
        self.look_period = self.look_period.clamp(LOOK_PERIODS.0, LOOK_PERIODS.1);
        (!self.line.is_empty()).then(|| *self.next_look.get_or_insert(now + self.look_period))
    }
}
