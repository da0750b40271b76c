//! A message that is too long for a frame, while it arrives.

use std::time::{Duration, Instant};

use super::budget::{Charge, ReceiveBudget};
use crate::memory::Slot;
use crate::protocol::state::EndpointState;

/// How often an admitted message's pace is judged. A shorter time lets others past a slow sender sooner, and a longer one
/// suits longer round trips.
const PACE_PERIOD: Duration = Duration::from_millis(250);
/// A sender is slow if it brings less than this in a period, or needs more than this many periods while others wait.
/// Stricter limits take memory from honest senders on slow networks, and looser ones let a slow sender hold others up.
const MIN_BYTES_PER_PERIOD: usize = 256 << 10;
const MAX_PERIODS_AHEAD_OF_OTHERS: usize = 8;

/// Whether the budget is charged for the bytes that have yet to come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Admission {
    /// Only as far as the peer has credit.
    #[default]
    NotYet,
    /// Wholly. From the next tick on, this has the time of the last check of its pace, and what was filled then.
    Given(Option<(Instant, usize)>),
    /// No longer, since the sender was slow or the connection was paused.
    Withdrawn,
}

#[derive(Default)]
pub(super) struct LongMessage {
    len: usize,
    filled: usize,
    /// There is one as soon as its `ANNOUNCE` frame has been dealt with.
    slot: Option<Slot>,
    /// The flags of that frame.
    pub(super) flags: u8,
    admission: Admission,
    pub(super) was_slow: bool,
    /// A reader has had to wait for its admission.
    pub(super) has_waited: bool,
    pub(super) has_overdrawn: bool,
}

impl LongMessage {
    pub(super) fn new(len: usize, flags: u8) -> Self {
        Self { len, flags, ..Self::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn filled(&self) -> usize {
        self.filled
    }

    pub(super) fn missing(&self) -> usize {
        self.len - self.filled
    }

    pub(super) fn is_admitted(&self) -> bool {
        matches!(self.admission, Admission::Given(_))
    }

    pub(super) fn was_withdrawn(&self) -> bool {
        self.admission == Admission::Withdrawn
    }

    /// The budget is about to be charged up to `needed` more bytes for it.
    pub(super) fn admit(&mut self, state: &mut EndpointState, needed: usize) {
        if std::mem::replace(&mut self.admission, Admission::Given(None)) == Admission::NotYet {
            self.make_resident(state, needed);
        }
    }

    pub(super) fn withdraw_admission(&mut self) {
        if let (Admission::Given(_), Some(slot)) = (self.admission, &mut self.slot) {
            self.admission = Admission::Withdrawn;
            slot.free_pages_from(self.filled);
        }
    }

    /// Gives it a slot, unless its admission has. Returns false if there is no memory.
    pub(super) fn prepare_slot(&mut self, state: &mut EndpointState, is_wholly_charged: bool) -> bool {
        if self.slot.is_none() && is_wholly_charged {
            self.make_resident(state, 0);
        }
        self.slot_or_fresh().is_some()
    }

    /// Moves to a used slot if there is one, since fresh pages cost more than the copy into them. All of a used slot's
    /// pages are resident, so this is only for a message whose whole length is charged.
    fn make_resident(&mut self, state: &mut EndpointState, uncharged: usize) {
        let budget = &state.receive_budget;
        let spare = budget.free_for(Charge::default(), 0).saturating_sub(uncharged + budget.charged.overdraft);
        if let Some(mut slot) = state.pool.reuse_long(self.len, spare, budget.size) {
            let arrived = self.slot.as_ref().map_or(&[][..], |old| &old.bytes()[..self.filled]);
            slot.bytes_mut()[..self.filled].copy_from_slice(arrived);
            self.slot = Some(slot);
        } else if let Some(slot) = self.slot_or_fresh() {
            slot.prefer_huge_pages();
        }
    }

    fn slot_or_fresh(&mut self) -> Option<&mut Slot> {
        self.slot = self.slot.take().or_else(|| Slot::untouched(self.len));
        self.slot.as_mut()
    }

    /// The whole of its slot.
    pub(super) fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        self.slot.as_mut().map(Slot::bytes_mut)
    }

    /// Counts bytes that are in place.
    pub(super) fn advance(&mut self, len: usize) {
        self.filled += len;
    }

    pub(super) fn into_slot(self) -> Option<Slot> {
        self.slot
    }

    /// Withdraws its admission if its sender is slow, and otherwise returns when to check again.
    pub(super) fn check_pace(&mut self, now: Instant, budget: &ReceiveBudget) -> Option<Instant> {
        let Admission::Given(last_check) = &mut self.admission else { return None };
        let (since, filled) = *last_check.get_or_insert((now, self.filled));
        if now < since + PACE_PERIOD {
            return Some(since + PACE_PERIOD);
        }
        *last_check = Some((now, self.filled));
        let brought = self.filled - filled;
        let holds_others_up = budget.queue_has_reader && self.missing() / MAX_PERIODS_AHEAD_OF_OTHERS > brought;
        if (brought < MIN_BYTES_PER_PERIOD || holds_others_up) && !(self.has_overdrawn && budget.is_far_overdrawn()) {
            self.was_slow = true;
            self.withdraw_admission();
            return None;
        }
        Some(now + PACE_PERIOD)
    }
}
