//! The memory that an endpoint's messages arrive in, and the queue of connections that wait for more of it.
//!
//! Each connection may always hold [`MIN_CREDIT`]. What it holds or has promised beyond that is *charged* to the budget.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::protocol::ids::ConnId;
use crate::protocol::wire::MIN_CREDIT;

/// Time alone can end an overdraft or a reader's wait, so the admission queue is also reviewed by the clock. The period
/// grows from the first of these to the second while nothing changes. Shorter ones wake an idle endpoint more often, and
/// longer ones leave memory unused for longer.
const MIN_REVIEW_PERIOD: Duration = Duration::from_millis(25);
const MAX_REVIEW_PERIOD: Duration = Duration::from_millis(800);

/// The bytes beyond the minimum credit, of one connection or of all.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Charge {
    /// All that is held or promised. The other three are parts of it.
    pub(crate) total: usize,
    /// What waits as events.
    pub(super) events: usize,
    /// What waits for a slow sender.
    pub(super) stalled: usize,
    /// What the overdraft lets past the budget.
    pub(super) overdraft: usize,
}

#[derive(Default)]
pub(crate) struct ReceiveBudget {
    pub(super) size: usize,
    /// What is set aside for every connection's minimum credit.
    minimums: usize,
    pub(super) charged: Charge,
    /// The connections that wait for memory, in the order in which they were refused. An entry may be out of date.
    pub(super) admission_queue: VecDeque<ConnId>,
    /// A reader is waiting for the message of one of them.
    pub(super) queue_has_reader: bool,
    pub(super) needs_review: bool,
    next_review: Option<Instant>,
    review_period: Duration,
    /// The connection that last had the overdraft.
    pub(super) overdrawn: Option<ConnId>,
    /// The overdraft has ended. This is true only during a review of the queue, so the oldest entry gets the next.
    pub(super) overdraft_is_free: bool,
    /// The current connection has events. This is known, and so can be true, only during a review of the queue.
    pub(super) current_has_events: bool,
    /// Grows whenever the queue draws nearer to its next admission.
    pub(super) movement: u64,
}

impl ReceiveBudget {
    pub(crate) fn new(size: usize) -> Self {
        Self { size, ..Self::default() }
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn charged(&self) -> Charge {
        self.charged
    }

    #[cfg(test)]
    pub(crate) fn overdrawn(&self) -> Option<ConnId> {
        self.overdrawn
    }

    /// Most of a great many connections are idle, so their minimums get half of the budget at most.
    pub(crate) fn set_connections(&mut self, count: usize) {
        self.minimums = count.saturating_mul(MIN_CREDIT).min(self.size / 2);
    }

    /// What would be free without a connection's own charge, and without `ignored` bytes of the others' charges.
    pub(super) fn free_for(&self, own: Charge, ignored: usize) -> usize {
        let others = (self.charged.total - self.charged.overdraft) - (own.total - own.overdraft);
        (self.size - self.minimums).saturating_sub(others.saturating_sub(ignored))
    }

    /// This much is only for the credit of connections whose readers keep up.
    pub(super) fn reserve(&self) -> usize {
        self.size / 8
    }

    /// The most that a connection may hold for a message that a reader is waiting for. One of up to an eighth of the budget
    /// does not wait for slow senders, unless those hold twice the budget.
    pub(super) fn room_for_awaited(&self, own: Charge) -> usize {
        let stalled = if self.charged.stalled / 2 > self.size { 0 } else { self.charged.stalled - own.stalled };
        let spare = |ignored| self.free_for(own, ignored).saturating_sub(self.reserve());
        MIN_CREDIT + spare(0).max(spare(stalled).min(self.size / 8))
    }

    /// Whether slow senders hold so much that the overdraft must stay where it is, until that message is whole.
    pub(crate) fn is_far_overdrawn(&self) -> bool {
        self.charged.stalled > self.size
    }

    /// Replaces a connection's charge.
    pub(super) fn charge(&mut self, own: &mut Charge, new: Charge) {
        let (old, sum) = (std::mem::replace(own, new), &mut self.charged);
        sum.total = sum.total + new.total - old.total;
        sum.events = sum.events + new.events - old.events;
        sum.stalled = sum.stalled + new.stalled - old.stalled;
        sum.overdraft = sum.overdraft + new.overdraft - old.overdraft;
        self.needs_review |= self.queue_has_reader && (new.total < old.total || new.overdraft < old.overdraft);
        if new != old && self.review_period > MIN_REVIEW_PERIOD {
            self.review_period = Duration::ZERO;
            self.next_review = None;
        }
    }

    pub(crate) fn needs_review(&self) -> bool {
        self.needs_review
    }

    pub(super) fn end_review(&mut self) {
        (self.overdraft_is_free, self.current_has_events, self.needs_review) = (false, false, false);
        self.next_review = None;
        self.review_period = if self.queue_has_reader { Duration::ZERO } else { 2 * self.review_period };
    }

    /// When the admission queue is next to be reviewed, unless it is empty.
    pub(crate) fn next_review(&mut self, now: Instant) -> Option<Instant> {
        self.review_period = self.review_period.clamp(MIN_REVIEW_PERIOD, MAX_REVIEW_PERIOD);
        (!self.admission_queue.is_empty()).then(|| *self.next_review.get_or_insert(now + self.review_period))
    }
}
