//! The sending half of a connection: its position, its credit, and its operations from call to completion.

use std::collections::VecDeque;
use std::sync::Arc;

use super::budget::Holding;
use super::hub::Hub;
use super::names::{Fault, Recipient, Report};
use super::queue::Queue;
use super::settings::MAX_MESSAGE;
use super::wire::{BadFrame, CreditState, cost, reached};
use crate::memory::{Memory, Slot};

/// A send or an RMA. They complete in order.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Op {
    /// The context, or the ticket.
    pub(super) value: u64,
    /// The position after its last frame.
    pub(super) end: u32,
    pub(super) awaits: Awaits,
    pub(super) to: Recipient,
    pub(super) fault: Option<Fault>,
    pub(super) is_rma: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Awaits {
    /// A message that the link has taken, and that nothing has gone wrong with. Only its ack is left.
    MessageAck,
    /// The ack of some or all of an RMA.
    Ack,
    Transfer,
    #[default]
    Nothing,
}

/// The part of an operation that the link has yet to take.
pub(super) struct QueuedSend {
    /// It goes after this many replies, so that a message carries the ack of what it answers.
    pub(super) after_replies: u64,
    pub(super) message: Option<Slot>,
    /// In place of that, a message that is too long for a frame.
    pub(super) long: Option<Arc<Memory>>,
    /// The memory that it takes.
    pub(super) bytes: usize,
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
    /// Our position when we last asked for the acks of unhurried messages.
    pinged: u32,
    /// The [burst](crate::link::Links::burst_number) of the latest send, if there is no background thread.
    pub(super) burst: u32,
    pub(super) credit: CreditState,
    /// Since the last tick, the peer has taken something.
    pub(super) progressed: bool,
    /// An operation has failed because the connection ended.
    pub(super) lost_any: bool,
    pub(super) held: Holding,
    pub(super) ops: Queue<Op>,
    /// One for each of the last `ops`.
    pub(super) backlog: VecDeque<QueuedSend>,
    /// The long messages that have left the backlog and may have to be sent again, each with the position after it.
    pub(super) unconfirmed: VecDeque<(Arc<Memory>, u32)>,
    pub(super) streaming: Streaming,
}

/// How far the long message at the head of the backlog has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Streaming {
    /// It is not announced. If `asks`, the peer has lately been short of memory.
    Ready {
        asks: bool,
    },
    AwaitsInvitation,
    Invited {
        then_asks: bool,
    },
    Going {
        sent: usize,
        then_asks: bool,
    },
}

impl Default for Streaming {
    fn default() -> Self {
        Self::Ready { asks: false }
    }
}

impl Tx {
    /// Lets us send this far past each ack.
    pub(super) fn open(&mut self, window: u32) -> Result<(), BadFrame> {
        if !(cost(MAX_MESSAGE)..=1 << 30).contains(&window) {
            return Err(BadFrame("a window that no connection can work with"));
        }
        (self.window, self.limit) = (window, self.acked.wrapping_add(window));
        Ok(())
    }

    /// Whether the peer has room for a frame of this cost.
    #[inline(always)]
    pub(super) fn fits(&self, cost: u32) -> bool {
        cost <= self.limit.wrapping_sub(self.sent)
    }

    /// There must be room in `ops`.
    #[inline(always)]
    pub(super) fn push_op(&mut self, hub: &mut Hub, report: Report, awaits: Awaits, is_rma: bool) {
        self.ops.push_within_room(Op {
            value: report.value,
            end: self.sent,
            to: report.to,
            awaits,
            fault: None,
            is_rma,
        });
        hub.budget.add_operation(&mut self.held);
    }

    pub(super) fn push_queued(&mut self, hub: &mut Hub, queued: QueuedSend) {
        hub.budget.add_bytes(&mut self.held, queued.bytes);
        self.backlog.push_back(queued);
    }

    /// The head of the backlog needs the link no more.
    pub(super) fn pop_queued(&mut self, hub: &mut Hub) {
        let Some(QueuedSend { message, long, bytes, .. }) = self.backlog.pop_front() else { return };
        hub.budget.remove_bytes(&mut self.held, bytes);
        message.into_iter().for_each(|message| hub.pool.put(message));
        hub.spent.extend(long);
    }

    /// Whether the latest operation is a message whose ack may be late unless we ask for it. It says so only once.
    pub(super) fn needs_ping(&mut self) -> bool {
        let is_unhurried = |op: &Op| op.awaits == Awaits::MessageAck && op.to.is_unhurried();
        self.ops.back().is_some_and(is_unhurried) && std::mem::replace(&mut self.pinged, self.sent) != self.sent
    }

    /// Whether nothing is left to send, and nothing may have to be sent again.
    pub(super) fn is_drained(&self) -> bool {
        self.backlog.is_empty() && self.unconfirmed.is_empty()
    }

    /// The number of the operation at the head of the backlog, or of the next one if that is empty.
    pub(super) fn next_number(&self) -> u64 {
        self.ops.numbers().end - self.backlog.len() as u64
    }

    /// The operation at the head of the backlog.
    pub(super) fn next_op(&mut self) -> &mut Op {
        self.ops.get_mut(self.next_number()).expect("the backlog is not empty")
    }

    /// Makes the operation at the head of the backlog wait for the ack of all that is sent.
    pub(super) fn await_ack(&mut self) {
        let (end, op) = (self.sent, self.next_op());
        (op.awaits, op.end) = (if op.is_rma { Awaits::Ack } else { Awaits::MessageAck }, end);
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
    pub(super) fn take_credit(&mut self, state: CreditState, limit: u32) -> Result<(), BadFrame> {
        if !reached(limit, self.sent) {
            return Err(BadFrame("credit that leaves out what we have sent"));
        }
        self.progressed |= limit != self.limit || state != self.credit;
        (self.credit, self.limit) = (state, limit);
        if state == CreditState::Open { self.open(limit.wrapping_sub(self.acked)) } else { Ok(()) }
    }

    /// Whether the oldest operation has nothing left to wait for.
    pub(super) fn first_is_finished(&self) -> bool {
        self.ops.front().filter(|_| self.ops.len() > self.backlog.len()).is_some_and(|op| match op.awaits {
            Awaits::MessageAck | Awaits::Ack => reached(self.acked, op.end),
            Awaits::Transfer => false,
            Awaits::Nothing => true,
        })
    }

    /// Fails every operation that is still queued, or has a frame past `last`. Transfers end only with the link.
    pub(super) fn fail_from(&mut self, hub: &mut Hub, last: u32, fault: Fault, link_has_ended: bool) {
        let issued = self.next_number();
        for at in self.ops.numbers() {
            let Some(op) = self.ops.get_mut(at) else { break };
            let lost = match op.awaits {
                Awaits::Transfer => link_has_ended,
                Awaits::MessageAck | Awaits::Ack => !reached(last, op.end),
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
        hub.spent.extend(self.unconfirmed.drain(..).map(|(message, _)| message));
    }
}
