//! Receiving a message that is too long for a frame.

use std::time::{Duration, Instant};

use crate::memory::{Caching, Destination, Slot, Span};
use crate::protocol::conn::Conn;
use crate::protocol::settings::MAX_MESSAGE;
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{BadFrame, MIN_CREDIT, cost};

/// How often an admitted message's pace is judged. A shorter time lets others past a slow sender sooner, and a longer one
/// suits longer round trips.
const PACE_PERIOD: Duration = Duration::from_millis(250);
/// A sender is slow if it brings less than this in a period, or needs more than this many periods while others wait.
const HEADWAY: usize = 256 << 10;
const PERIODS_AHEAD_OF_OTHERS: usize = 8;

/// Whether the budget is charged for the bytes that have yet to come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Admission {
    /// Only as far as the peer has credit.
    None,
    /// Wholly. From the next tick on, this has the time of the last look at its pace, and what was filled then.
    Given(Option<(Instant, usize)>),
    /// No longer, since the sender was slow or the connection was paused.
    Lapsed,
}

pub(crate) struct LongMessage {
    len: usize,
    pub(crate) filled: usize,
    /// It has one from the end of its announcement on.
    slot: Option<Slot>,
    /// The flags of its announcement.
    flags: u8,
    pub(crate) admission: Admission,
    pub(crate) was_slow: bool,
    /// A reader has had to wait for its admission.
    pub(crate) has_waited: bool,
    /// It has had the turn to go past the budget.
    pub(crate) has_overdrawn: bool,
}

impl LongMessage {
    fn missing(&self) -> usize {
        self.len - self.filled
    }

    /// The budget is about to be charged up to `needed` more for it.
    pub(crate) fn admit(&mut self, state: &mut EndpointState, needed: usize) {
        if std::mem::replace(&mut self.admission, Admission::Given(None)) == Admission::None {
            self.make_resident(state, needed);
        }
    }

    /// Moves to a used slot if there is one, since fresh pages cost more than the copy into them. All of its pages are
    /// resident, so this is only for a message whose whole length is charged.
    fn make_resident(&mut self, state: &mut EndpointState, uncharged: usize) {
        let budget = &state.receive_budget;
        let spare = budget.free_for(Default::default(), 0).saturating_sub(uncharged + budget.charged.overdraft);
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

    /// Where up to `len` of the next bytes belong.
    pub(crate) fn place(&mut self, len: usize) -> Option<Destination<'_>> {
        let len = len.min(self.missing());
        Some(Destination::from(&mut self.slot.as_mut()?.bytes_mut()[self.filled..][..len]))
    }

    pub(crate) fn lapse(&mut self) {
        if let (Admission::Given(_), Some(slot)) = (self.admission, &mut self.slot) {
            self.admission = Admission::Lapsed;
            slot.free_pages_from(self.filled);
        }
    }

    /// Judges the pace of an admitted message. Returns when to do that again.
    pub(crate) fn check_pace(&mut self, state: &EndpointState) -> Option<Instant> {
        let Admission::Given(mark) = &mut self.admission else { return None };
        let (since, filled) = *mark.get_or_insert((state.now, self.filled));
        if state.now < since + PACE_PERIOD {
            return Some(since + PACE_PERIOD);
        }
        *mark = Some((state.now, self.filled));
        let brought = self.filled - filled;
        let holds_others_up =
            state.receive_budget.line_has_reader && self.missing() / PERIODS_AHEAD_OF_OTHERS > brought;
        if (brought < HEADWAY || holds_others_up) && !(self.has_overdrawn && state.receive_budget.is_far_overdrawn()) {
            self.was_slow = true;
            self.lapse();
            return None;
        }
        Some(state.now + PACE_PERIOD)
    }
}

impl Conn {
    /// What has yet to come of the message that is arriving.
    pub(crate) fn missing(&self) -> usize {
        self.long.as_ref().map_or(0, LongMessage::missing)
    }

    pub(crate) fn is_admitted(&self) -> bool {
        self.long.as_ref().is_some_and(|message| matches!(message.admission, Admission::Given(_)))
    }

    pub(crate) fn take_announcement(
        &mut self,
        state: &mut EndpointState,
        flags: u8,
        len: usize,
    ) -> Result<(), BadFrame> {
        if len <= MAX_MESSAGE || len > self.peer.max_message || self.long.is_some() {
            return Err(BadFrame("a long message that is short, over the agreed limit or out of turn"));
        }
        self.receiver.spend_credit(cost(0))?;
        self.credit.arrived += u64::from(cost(0));
        let admission = Admission::None;
        self.long = Some(LongMessage {
            len,
            filled: 0,
            slot: None,
            flags,
            admission,
            was_slow: false,
            has_waited: false,
            has_overdrawn: false,
        });
        self.review_credit(state);
        let is_charged = len <= MIN_CREDIT.max(self.unspent());
        let Some(message) = self.long.as_mut().filter(|message| message.slot.is_none()) else { return Ok(()) };
        if is_charged {
            message.make_resident(state, 0);
        }
        message.slot_or_fresh().map(drop).ok_or(BadFrame("a message for which this process can get no memory"))
    }

    /// This many more bytes have come. They are in their place, unless they are given.
    pub(crate) fn take_long_data(
        &mut self,
        state: &mut EndpointState,
        len: usize,
        data: Option<Span<'_>>,
    ) -> Result<(), BadFrame> {
        let message = self.long.as_mut().filter(|message| len <= message.missing());
        let message = message.ok_or(BadFrame("more than it had announced"))?;
        self.receiver.spend_credit(len as u32)?;
        if let Some(data) = data {
            let caching = Caching::of_transfer(message.len as u64);
            Destination::fill(message.place(len), data, caching);
        }
        message.filled += len;
        state.receive_budget.movement += u64::from(message.has_overdrawn);
        self.credit.arrived += len as u64;
        if let Some(LongMessage { slot: Some(slot), flags, has_waited, .. }) =
            self.long.take_if(|message| message.missing() == 0)
        {
            // The next one starts with the floor, and leaves the memory to those in line.
            if has_waited && state.receive_budget.line_has_reader {
                self.credit.shrink();
            }
            self.receiver.owe_ack(state, self.id.token(), flags);
            self.counters.messages_received += 1;
            self.counters.bytes_received += slot.len() as u64;
            if !self.aside.waiters.is_empty() {
                self.note_reader_waits(state);
            }
            self.deliver_stored(state, slot);
        }
        Ok(())
    }

    /// Gives up the message that is arriving, and its memory.
    pub(crate) fn abandon_long_message(&mut self) {
        if let Some(message) = self.long.take() {
            self.credit.arrived -= u64::from(cost(message.filled));
        }
    }
}
