//! The sending half of a connection: its position, its credit, and its operations from call to completion.

use std::collections::VecDeque;

use super::budget::Holding;
use super::hub::Hub;
use super::names::{Fault, Recipient, Report};
use super::wire::{BadFrame, CreditState, reached};
use crate::memory::Slot;

/// A send or an RMA. They complete in order.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Op {
    /// The context, or the ticket.
    pub(super) value: u64,
    /// The position after its last frame.
    pub(super) end: u32,
    pub(super) to: Recipient,
    pub(super) awaits: Awaits,
    pub(super) fault: Option<Fault>,
    pub(super) is_rma: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Awaits {
    Ack,
    Transfer,
    Nothing,
}

/// The part of an operation that the link has yet to take.
pub(super) struct QueuedSend {
    /// It goes after this many replies, so that a message carries the ack of what it answers.
    pub(super) after_replies: u64,
    pub(super) message: Option<Slot>,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Tx {
    /// A message shorter than this may go straight to the link. Zero while anything is queued or unusual.
    pub(super) direct_below: usize,
    pub(super) sent: u32,
    pub(super) acked: u32,
    /// The position up to which the peer lets us send. It is `window` past its ack, unless the peer holds us back.
    limit: u32,
    window: u32,
    pub(super) credit: CreditState,
    /// Since the last tick, the peer has taken something.
    pub(super) progressed: bool,
    pub(super) held: Holding,
    pub(super) ops: VecDeque<Op>,
    /// The number of the first of `ops`.
    pub(super) first_op: u64,
    /// One for each of the last `ops`.
    pub(super) backlog: VecDeque<QueuedSend>,
}

impl Tx {
    pub(super) fn open(&mut self, window: u32) {
        (self.window, self.limit) = (window, self.acked.wrapping_add(window));
    }

    /// Whether the peer has room for a frame of this cost.
    #[inline(always)]
    pub(super) fn fits(&self, cost: u32) -> bool {
        cost <= self.limit.wrapping_sub(self.sent)
    }

    #[inline(always)]
    pub(super) fn push_op(&mut self, hub: &mut Hub, report: Report, awaits: Awaits, is_rma: bool) {
        self.ops.push_back(Op { value: report.value, end: self.sent, to: report.to, awaits, fault: None, is_rma });
        hub.budget.add_operation(&mut self.held);
    }

    pub(super) fn push_queued(&mut self, hub: &mut Hub, queued: QueuedSend) {
        let len = queued.message.as_ref().map_or(0, Slot::len);
        self.held.bytes += len;
        hub.budget.held.bytes += len;
        self.backlog.push_back(queued);
    }

    /// The head of the backlog needs the link no more.
    pub(super) fn pop_queued(&mut self, hub: &mut Hub) {
        if let Some(QueuedSend { message: Some(message), .. }) = self.backlog.pop_front() {
            self.held.bytes -= message.len();
            hub.budget.held.bytes -= message.len();
            hub.pool.put(message);
        }
    }

    /// How many operations the link has taken whole.
    #[inline(always)]
    pub(super) fn issued(&self) -> usize {
        self.ops.len() - self.backlog.len()
    }

    /// The number of the operation at the head of the backlog.
    pub(super) fn next_op(&self) -> u64 {
        self.first_op + self.issued() as u64
    }

    pub(super) fn op_mut(&mut self, number: u64) -> Option<&mut Op> {
        self.ops.get_mut(usize::try_from(number.checked_sub(self.first_op)?).ok()?)
    }

    /// Makes the operation at the head of the backlog wait for the ack of all that is sent.
    pub(super) fn await_ack(&mut self) {
        let at = self.issued();
        (self.ops[at].awaits, self.ops[at].end) = (Awaits::Ack, self.sent);
    }

    #[inline(always)]
    pub(super) fn record_ack(&mut self, ack: u32) -> Result<(), BadFrame> {
        if ack.wrapping_sub(self.acked) > self.sent.wrapping_sub(self.acked) {
            return Err(BadFrame("an ack of something never sent"));
        }
        (self.acked, self.progressed) = (ack, true);
        if self.credit == CreditState::Open {
            self.limit = ack.wrapping_add(self.window);
        }
        Ok(())
    }

    /// Takes a `CREDIT` frame, whose ack has been recorded.
    pub(super) fn take_credit(&mut self, state: CreditState, released: u32) -> Result<(), BadFrame> {
        let released = if state == CreditState::Open { self.acked } else { released };
        if self.sent.wrapping_sub(released) > self.window {
            return Err(BadFrame("credit that leaves out what we have sent"));
        }
        let limit = released.wrapping_add(self.window);
        self.progressed |= limit != self.limit || state != self.credit;
        (self.credit, self.limit) = (state, limit);
        Ok(())
    }

    /// The oldest operation, if it has nothing left to wait for.
    #[inline(always)]
    pub(super) fn finished_op(&self) -> Option<Op> {
        let op = *self.ops.front().filter(|_| self.issued() != 0)?;
        let done = if op.awaits == Awaits::Ack { reached(self.acked, op.end) } else { op.awaits == Awaits::Nothing };
        done.then_some(op)
    }

    #[inline(always)]
    pub(super) fn pop_op(&mut self) {
        self.ops.pop_front();
        self.first_op += 1;
    }

    /// Fails every operation that is still queued, or has a frame past `last`. Transfers end only with the link.
    pub(super) fn fail_from(&mut self, hub: &mut Hub, last: u32, fault: Fault, link_has_ended: bool) {
        let issued = self.issued();
        for (at, op) in self.ops.iter_mut().enumerate() {
            let lost = match op.awaits {
                Awaits::Transfer => link_has_ended,
                Awaits::Ack => !reached(last, op.end),
                Awaits::Nothing => false,
            };
            if lost || at >= issued {
                op.fault.get_or_insert(fault);
            }
            if lost {
                op.awaits = Awaits::Nothing;
            }
        }
        while !self.backlog.is_empty() {
            self.pop_queued(hub);
        }
    }
}
