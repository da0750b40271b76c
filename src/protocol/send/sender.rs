//! The sending half of a connection: its position, its credit, and its operations from call to completion.

use std::collections::VecDeque;
use std::sync::Arc;

use zerocopy::little_endian::U32;

use crate::memory::{Memory, Slot, Span};
use crate::protocol::ids::{Fault, Recipient, Report};
use crate::protocol::queue::Queue;
use crate::protocol::send::budget::{Demand, Holding};
use crate::protocol::settings::MAX_MESSAGE;
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{self, BadFrame, MIN_CREDIT, MOST_CREDIT, cost, reached};

/// A send or an RMA. They complete in order.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Op {
    /// The context, or the ticket.
    pub(crate) value: u64,
    /// The position after its last frame.
    pub(crate) end: u32,
    pub(crate) awaits: Awaits,
    pub(crate) to: Recipient,
    pub(crate) fault: Option<Fault>,
    pub(crate) is_rma: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Awaits {
    /// A message that the link has taken, and that nothing has gone wrong with. Only its ack is left.
    MessageAck,
    /// The ack of some or all of an RMA.
    Ack,
    Transfer,
    #[default]
    Nothing,
}

/// The part of an operation that the link has yet to take.
pub(crate) struct QueuedSend {
    /// It goes after this many replies, so that a message carries the ack of what it answers.
    pub(crate) after_replies: u64,
    pub(crate) message: Option<Slot>,
    /// In place of that, a message that is too long for a frame.
    pub(crate) long: Option<Arc<Memory>>,
    /// The memory that it takes.
    pub(crate) bytes: usize,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct Sender {
    /// A message shorter than this may go straight to the link. Zero while anything is queued or unusual.
    pub(crate) direct_below: usize,
    pub(crate) sent: u32,
    pub(crate) acked: u32,
    /// The position up to which the peer lets us send.
    limit: u32,
    /// Our position when we last asked for the acks of unhurried messages.
    pinged: u32,
    /// The [burst](crate::link::Links::burst_number) of the latest send, if there is no background thread.
    pub(crate) burst: u32,
    pub(crate) demand: Demand,
    /// Since the last tick, the peer has taken something.
    pub(crate) progressed: bool,
    /// An operation has failed because the connection ended.
    pub(crate) lost_any: bool,
    /// How many of those the program has not been told of.
    pub(crate) untold_losses: u64,
    pub(crate) held: Holding,
    pub(crate) ops: Queue<Op>,
    /// One for each of the last `ops`.
    pub(crate) backlog: VecDeque<QueuedSend>,
    /// How much has gone of the long message at the head of the backlog, once that is announced.
    pub(crate) streamed: Option<usize>,
    /// A frame lacks credit, and whether the peer has been told.
    blocked: Option<Told>,
    /// Our position when the peer's credit was last found to be above the floor.
    pub(crate) sent_at_surplus: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Told {
    No,
    Yes,
}

impl Sender {
    /// Takes the peer's first credit.
    pub(crate) fn open(&mut self, credit: u32) -> Result<(), BadFrame> {
        if !(cost(MAX_MESSAGE)..=MOST_CREDIT).contains(&credit) {
            return Err(BadFrame("credit that no connection can work with"));
        }
        self.limit = self.acked.wrapping_add(credit);
        Ok(())
    }

    pub(crate) fn unspent(&self) -> usize {
        self.limit.wrapping_sub(self.sent) as usize
    }

    /// The credit that we have beyond the floor.
    pub(crate) fn surplus(&self) -> u32 {
        self.unspent().saturating_sub(MIN_CREDIT) as u32
    }

    /// Like [`fits`](Self::fits), for a frame that will wait. The peer is then to be told.
    pub(crate) fn has_credit(&mut self, cost: u32) -> bool {
        if !self.fits(cost) {
            self.blocked.get_or_insert(Told::No);
        }
        self.fits(cost)
    }

    pub(crate) fn is_blocked(&self) -> bool {
        self.blocked.is_some()
    }

    /// The limit at which we are blocked, if the peer has yet to hear of that.
    pub(crate) fn untold_block(&self) -> Option<u32> {
        (self.blocked == Some(Told::No)).then_some(self.limit)
    }

    pub(crate) fn note_block_told(&mut self) {
        self.blocked = Some(Told::Yes);
    }

    /// Whether the peer has room for a frame of this cost.
    #[inline(always)]
    pub(crate) fn fits(&self, cost: u32) -> bool {
        cost <= self.limit.wrapping_sub(self.sent)
    }

    /// There must be room in `ops`.
    #[inline(always)]
    pub(crate) fn push_op(&mut self, state: &mut EndpointState, report: Report, awaits: Awaits, is_rma: bool) {
        self.ops.push_within_room(Op {
            value: report.value,
            end: self.sent,
            to: report.to,
            awaits,
            fault: None,
            is_rma,
        });
        state.send_budget.add_operation(&mut self.held);
    }

    pub(crate) fn push_queued(&mut self, state: &mut EndpointState, queued: QueuedSend) {
        state.send_budget.add_bytes(&mut self.held, queued.bytes);
        self.backlog.push_back(queued);
    }

    /// The head of the backlog needs the link no more.
    pub(crate) fn pop_queued(&mut self, state: &mut EndpointState) {
        let Some(QueuedSend { message, long, bytes, .. }) = self.backlog.pop_front() else { return };
        state.send_budget.remove_bytes(&mut self.held, bytes);
        message.into_iter().for_each(|message| state.pool.put(message));
        state.spent.extend(long);
        self.streamed = None;
    }

    /// Whether the latest operation is a message whose ack may be late unless we ask for it. It says so only once.
    pub(crate) fn needs_ping(&mut self) -> bool {
        let is_unhurried = |op: &Op| op.awaits == Awaits::MessageAck && op.to.is_unhurried();
        self.ops.back().is_some_and(is_unhurried) && std::mem::replace(&mut self.pinged, self.sent) != self.sent
    }

    /// The number of the operation at the head of the backlog, or of the next one if that is empty.
    pub(crate) fn next_number(&self) -> u64 {
        self.ops.numbers().end - self.backlog.len() as u64
    }

    /// The operation at the head of the backlog.
    pub(crate) fn next_op(&mut self) -> &mut Op {
        self.ops.get_mut(self.next_number()).expect("the backlog is not empty")
    }

    /// Makes the operation at the head of the backlog wait for the ack of all that is sent.
    pub(crate) fn await_ack(&mut self) {
        let (end, op) = (self.sent, self.next_op());
        (op.awaits, op.end) = (if op.is_rma { Awaits::Ack } else { Awaits::MessageAck }, end);
    }

    #[inline(always)]
    pub(crate) fn record_ack(&mut self, ack: u32) -> Result<(), BadFrame> {
        if ack.wrapping_sub(self.acked) > self.sent.wrapping_sub(self.acked) {
            return Err(BadFrame("an ack of something never sent"));
        }
        (self.acked, self.progressed) = (ack, true);
        Ok(())
    }

    /// Takes a `CREDIT` frame, whose ack has been recorded.
    pub(crate) fn take_credit(&mut self, body: Span<'_>) -> Result<(), BadFrame> {
        let limit = wire::parse::<U32>(body)?.0.get();
        if !reached(limit, self.limit) || limit.wrapping_sub(self.acked) > MOST_CREDIT {
            return Err(BadFrame("credit that is less than before, or beyond all use"));
        }
        (self.limit, self.blocked, self.progressed) = (limit, None, true);
        Ok(())
    }

    /// Whether the oldest operation has nothing left to wait for.
    pub(crate) fn first_is_finished(&self) -> bool {
        self.ops.front().filter(|_| self.ops.len() > self.backlog.len()).is_some_and(|op| match op.awaits {
            Awaits::MessageAck | Awaits::Ack => reached(self.acked, op.end),
            Awaits::Transfer => false,
            Awaits::Nothing => true,
        })
    }

    /// Fails every operation that is still queued, or has a frame past `last`. Transfers end only with the link.
    pub(crate) fn fail_from(&mut self, state: &mut EndpointState, last: u32, fault: Fault, link_has_ended: bool) {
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
            self.pop_queued(state);
        }
    }
}
