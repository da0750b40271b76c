//! The peer's writes that have arrived but are not yet in a GPU's memory, and the messages that wait for them.

use std::collections::VecDeque;
use std::ops::Range;

use zerocopy::little_endian::U64;

use crate::memory::Slot;
use crate::protocol::rma::staging::to_gpu::{ToGpu, overlap};

enum Waiting {
    /// A frame or a list of the peer's operation with this number, and its bytes in the inflow.
    Write(U64, Range<u64>),
    /// The next message tells of this operation.
    Condition(U64),
    Message(Slot),
}

/// What becomes of a message that has waited.
pub(crate) enum Released {
    Deliver(Slot),
    /// The write that it tells of has failed.
    Discard(Slot),
}

#[derive(Default)]
pub(crate) struct PendingGpuWrites {
    pub(crate) inflow: ToGpu,
    /// In the order of their arrival.
    waiting: VecDeque<Waiting>,
    /// How many of those are not writes. While there are any, every message joins them, to keep its place.
    held: usize,
    /// The bytes of the inflow up to here belong to a write that has been added.
    covered: u64,
    /// The bytes whose copies failed, as far as a write may still overlap them.
    failed: VecDeque<Range<u64>>,
    /// Whether each finished write got there, until its reply takes that.
    pub(crate) outcomes: VecDeque<bool>,
    /// The peer's latest write, wherever it went, and the latest of which a copy failed.
    latest_op: U64,
    failed_op: Option<U64>,
    discards_next: bool,
}

impl PendingGpuWrites {
    pub(crate) fn is_busy(&self) -> bool {
        self.inflow.is_busy() || !self.waiting.is_empty()
    }

    /// Ends a frame or a list of a write. Returns whether it has bytes in the inflow, and so will have an outcome.
    pub(crate) fn add_write(&mut self, op: U64) -> bool {
        self.latest_op = op;
        let bytes = std::mem::replace(&mut self.covered, self.inflow.arrived)..self.inflow.arrived;
        let is_staged = !bytes.is_empty();
        self.waiting.extend(is_staged.then_some(Waiting::Write(op, bytes)));
        is_staged
    }

    /// The next message is a completion message. Returns whether it must be [held](Self::hold).
    pub(crate) fn expect_completion(&mut self) -> bool {
        let is_in_doubt = !self.waiting.is_empty() || self.failed_op == Some(self.latest_op);
        if is_in_doubt {
            self.push_held(Waiting::Condition(self.latest_op));
        }
        is_in_doubt
    }

    pub(crate) fn holds_messages(&self) -> bool {
        self.held != 0
    }

    pub(crate) fn hold(&mut self, message: Slot) {
        self.push_held(Waiting::Message(message));
    }

    fn push_held(&mut self, waiting: Waiting) {
        self.held += 1;
        self.waiting.push_back(waiting);
    }

    /// Takes note of finished copies, and gives the next message that need wait no longer.
    pub(crate) fn release(&mut self) -> Option<Released> {
        self.inflow.settle(&mut self.failed);
        loop {
            if matches!(self.waiting.front()?, Waiting::Write(_, bytes) if bytes.end > self.inflow.settled) {
                return None;
            }
            match self.waiting.pop_front()? {
                Waiting::Write(op, bytes) => {
                    if self.failed.iter().any(|failed| overlap(failed, &bytes)) {
                        self.failed_op = Some(op);
                    }
                    self.failed.retain(|failed| failed.end > bytes.end);
                    self.outcomes.push_back(self.failed_op != Some(op));
                }
                Waiting::Condition(op) => (self.held, self.discards_next) = (self.held - 1, self.failed_op == Some(op)),
                Waiting::Message(message) => {
                    self.held -= 1;
                    let is_void = std::mem::take(&mut self.discards_next);
                    return Some(if is_void { Released::Discard(message) } else { Released::Deliver(message) });
                }
            }
        }
    }
}
