//! The sending half of a connection: its position, its credit, and its unfinished operations.

use std::collections::VecDeque;
use std::sync::Arc;

use super::budget::{Demand, Usage};
use crate::memory::{Memory, Slot};
use crate::protocol::ids::{PlaceInLine, Ticket, Waiters};
use crate::protocol::queue::Queue;
use crate::protocol::report::{Fault, Recipient, Report};
use crate::protocol::settings::MAX_SHORT_MESSAGE;
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{BadFrame, FRAME_COST, MAX_CREDIT, MIN_CREDIT, cost, reached};

/// A backlog with a larger capacity has grown for a burst.
const SMALL_BACKLOG: usize = 32;

/// A send, an RMA or a flush. Operations are numbered, and complete in order.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Op {
    /// The event's context, or the ticket.
    pub(super) value: u64,
    /// The position after its last frame.
    pub(super) end: u32,
    pub(crate) awaits: Awaits,
    pub(crate) to: Recipient,
    pub(crate) fault: Option<Fault>,
    pub(crate) is_rma: bool,
}

impl Op {
    pub(super) fn ticket(&self) -> Option<Ticket> {
        (self.to == Recipient::Ticket).then_some(Ticket(self.value))
    }
}

/// What an operation that has left the backlog must wait for before it completes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Awaits {
    /// The ack of a message that nothing has gone wrong with.
    MessageAck,
    /// The ack of some or all of an RMA.
    RmaAck,
    /// The end of a transfer that the link makes by itself.
    Transfer,
    #[default]
    Nothing,
}

/// The part of an operation that the link has yet to take.
pub(super) struct QueuedSend {
    /// It goes after this many of our responses, so that a message carries the ack of the one that it replies to.
    pub(super) after_responses: u64,
    pub(super) message: Option<Slot>,
    /// In place of `message`, one that is too long for a frame.
    pub(super) long_message: Option<Arc<Memory>>,
    /// The memory that it takes.
    pub(super) bytes: usize,
}

/// The calls that have found the connection full.
#[derive(Default)]
pub(super) struct BlockedSenders {
    /// The connection is in the endpoint's `backpressured` list.
    pub(super) is_listed: bool,
    /// A `Writable` event waits to be taken.
    pub(super) has_writable_event: bool,
    /// The most bytes to be queued by any of the calls that are owed a `Writable` event.
    pub(super) refused_len: Option<usize>,
    /// The bytes to be queued by the latest such call, whether or not its event has come.
    pub(super) last_refused_len: usize,
    /// The calls that wait for room by themselves, in the order in which they came.
    pub(super) line: VecDeque<BlockedSender>,
    pub(super) last_place: PlaceInLine,
    /// The budget that is used by the messages that were fed behind those calls.
    pub(super) followers: Usage,
    /// The program's limit on the bytes that this connection queues.
    pub(super) queue_limit: Option<usize>,
}

pub(super) struct BlockedSender {
    pub(super) place: PlaceInLine,
    /// The bytes that it would queue.
    pub(super) len: usize,
    /// Nobody may be polling it, so it leaves the line as soon as its turn comes, and may then start at any time.
    pub(super) may_be_absent: bool,
    pub(super) waiters: Waiters,
    /// The messages that were fed behind it, and go as soon as it has.
    pub(super) followers: Vec<Slot>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum CreditState {
    #[default]
    Enough,
    /// A frame lacks credit, and the peer has yet to be told.
    Blocked,
    BlockedAndTold,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct Sender {
    /// A message shorter than this may go straight to the link. It caches `Conn::fast_send_limit`, or is zero.
    pub(super) fast_send_below: usize,
    pub(super) sent: u32,
    pub(super) acked: u32,
    /// The position up to which the peer lets us send.
    pub(super) limit: u32,
    /// Our position when we last asked for delayed acks.
    pinged_at: u32,
    /// The [burst](crate::link::Links::burst_number) of the latest send, if there is no background thread.
    pub(super) burst: u32,
    pub(super) demand: Demand,
    /// The connection is in the endpoint's `dirty` list.
    pub(super) is_dirty: bool,
    /// Since the last tick, the peer has taken something.
    has_progressed: bool,
    /// An operation has failed because the connection ended, and how many such failures the program has not been told of.
    pub(super) has_losses: bool,
    pub(super) unreported_losses: u64,
    pub(super) usage: Usage,
    pub(super) ops: Queue<Op>,
    /// The unsent tail of `ops`, with one entry for each.
    pub(super) backlog: VecDeque<QueuedSend>,
    pub(super) blocked: BlockedSenders,
    /// How much has gone of the long message at the head of the backlog, once that is announced.
    pub(super) streamed: Option<usize>,
    /// The peer copies some of that message from where it lies.
    pub(super) head_is_read_in_place: bool,
    /// Such messages that have left the backlog, by their operations' numbers. Each is kept until its operation ends.
    pub(super) read_in_place: VecDeque<(u64, Arc<Memory>)>,
    pub(super) credit_state: CreditState,
    /// The last frame was a response, so one of our own operations comes next.
    pub(super) has_responded_last: bool,
    /// Our position when the credit was last found to be above the minimum.
    pub(super) sent_at_surplus: u32,
    /// Our position after we last gave credit back.
    pub(super) sent_at_return: u32,
}

/// Positions and credit.
impl Sender {
    /// Takes the peer's first credit.
    pub(crate) fn open(&mut self, credit: u32) -> Result<(), BadFrame> {
        if !(cost(MAX_SHORT_MESSAGE)..=MAX_CREDIT).contains(&credit) {
            return Err(BadFrame("credit that no connection can work with"));
        }
        self.limit = self.acked.wrapping_add(credit);
        Ok(())
    }

    #[cfg(test)]
    pub(crate) fn start_at(&mut self, position: u32) {
        [self.sent, self.acked, self.limit] = [position, position, position.wrapping_add(MIN_CREDIT as u32)];
    }

    pub(crate) fn sent(&self) -> u32 {
        self.sent
    }

    pub(crate) fn acked(&self) -> u32 {
        self.acked
    }

    /// Counts everything as having arrived, on a link that delivers it although no ack will come.
    pub(crate) fn assume_all_acked(&mut self) {
        self.acked = self.sent;
    }

    #[inline]
    pub(super) fn credit(&self) -> u32 {
        self.limit.wrapping_sub(self.sent)
    }

    pub(super) fn surplus_credit(&self) -> u32 {
        self.credit().saturating_sub(MIN_CREDIT as u32)
    }

    /// Whether the peer has room for a frame of this cost. If not, the peer will be told.
    pub(crate) fn has_credit_or_note_blocked(&mut self, cost: u32) -> bool {
        if cost > self.credit() && self.credit_state == CreditState::Enough {
            self.credit_state = CreditState::Blocked;
        }
        cost <= self.credit()
    }

    /// Takes the limit of a `CREDIT` frame, whose ack has been taken.
    pub(crate) fn on_credit(&mut self, limit: u32) -> Result<(), BadFrame> {
        if !reached(limit, self.limit) || limit.wrapping_sub(self.acked) > MAX_CREDIT {
            return Err(BadFrame("credit that is less than before, or beyond all use"));
        }
        self.limit = limit;
        self.credit_state = CreditState::Enough;
        self.note_progress();
        Ok(())
    }

    /// The peer is taking what we send, so the send timeout starts again.
    #[inline]
    pub(crate) fn note_progress(&mut self) {
        self.has_progressed = true;
    }

    pub(crate) fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.has_progressed)
    }

    /// Whether the latest operation is a message whose ack may be delayed unless we ask for it. It says so only once.
    pub(super) fn needs_ping(&mut self) -> bool {
        let may_be_delayed = |op: &Op| op.awaits == Awaits::MessageAck && op.to.allows_delayed_ack();
        self.ops.back().is_some_and(may_be_delayed) && std::mem::replace(&mut self.pinged_at, self.sent) != self.sent
    }

    /// Whether it keeps credit or memory from a burst.
    pub(crate) fn has_grown(&self) -> bool {
        self.surplus_credit() != 0 || self.ops.has_grown() || self.backlog.capacity() > SMALL_BACKLOG
    }

    /// Starts to measure how much use the connection has for its surplus credit.
    pub(crate) fn watch_surplus(&mut self) {
        self.sent_at_surplus = self.sent;
    }

    pub(crate) fn shrink(&mut self) {
        self.ops.shrink();
        self.backlog.shrink_to(0);
        self.read_in_place.shrink_to(0);
    }
}

/// Operations.
impl Sender {
    pub(crate) fn usage(&self) -> Usage {
        self.usage
    }

    /// Whether the fast path is open, which shows that nothing is queued.
    pub(crate) fn is_fast(&self) -> bool {
        self.fast_send_below != 0
    }

    pub(crate) fn has_unfinished(&self) -> bool {
        !self.ops.is_empty()
    }

    /// Whether any bytes of messages are still queued, or were sent after the position `last`.
    pub(crate) fn has_bytes_past(&self, last: u32) -> bool {
        // Only the first of those messages need be told from an empty one. Returned credit may lie between it and `last`.
        let is_empty = |op: &Op| [last, self.sent_at_return].contains(&op.end.wrapping_sub(FRAME_COST));
        self.usage.bytes + self.blocked.followers.bytes != 0
            || self.ops.iter().any(|op| op.awaits == Awaits::MessageAck && !reached(last, op.end) && !is_empty(op))
    }

    /// The number of the oldest unfinished operation.
    pub(crate) fn first_number(&self) -> u64 {
        self.ops.numbers().start
    }

    /// The number of the operation at the head of the backlog, or of the next to start if the backlog is empty.
    pub(crate) fn head_number(&self) -> u64 {
        self.ops.numbers().end - self.backlog.len() as u64
    }

    pub(crate) fn op(&mut self, number: u64) -> Option<&mut Op> {
        self.ops.get_mut(number)
    }

    /// The operation at the head of the backlog.
    pub(crate) fn head(&mut self) -> &mut Op {
        self.ops.get_mut(self.head_number()).expect("the backlog is not empty")
    }

    pub(crate) fn head_has_message(&self) -> bool {
        self.backlog[0].message.is_some()
    }

    /// Makes the operation at the head of the backlog wait for the ack of all that has been sent.
    pub(crate) fn head_awaits_ack(&mut self) {
        let (end, op) = (self.sent, self.head());
        op.awaits = if op.is_rma { Awaits::RmaAck } else { Awaits::MessageAck };
        op.end = end;
    }

    /// The head of the backlog has nothing more to give the link.
    pub(crate) fn pop_backlog(&mut self, state: &mut EndpointState) {
        let Some(QueuedSend { message, long_message, bytes, .. }) = self.backlog.pop_front() else { return };
        state.send_budget.remove(&mut self.usage, 0, bytes);
        if let Some(message) = message {
            state.pool.put(message);
        }
        state.long_messages_done.extend(long_message);
        self.streamed = None;
        self.head_is_read_in_place = false;
    }

    /// Adds a message that the link has taken. `ops` must have capacity for it.
    #[inline(always)]
    pub(super) fn push_sent(&mut self, state: &mut EndpointState, Report { to, value }: Report) {
        self.ops.push(Op { value, end: self.sent, to, awaits: Awaits::MessageAck, fault: None, is_rma: false });
        state.send_budget.add(&mut self.usage, 1, 0);
    }

    pub(super) fn push_backlog(&mut self, state: &mut EndpointState, report: Report, queued: QueuedSend, is_rma: bool) {
        self.ops.reserve();
        self.ops.push(Op { value: report.value, end: self.sent, to: report.to, is_rma, ..Op::default() });
        state.send_budget.add(&mut self.usage, 1, queued.bytes);
        self.backlog.push_back(queued);
    }

    /// The program has learnt of one lost operation.
    pub(crate) fn note_loss_reported(&mut self) {
        self.unreported_losses -= 1;
    }

    pub(crate) fn take_unreported_losses(&mut self) -> u64 {
        std::mem::take(&mut self.unreported_losses)
    }
}
