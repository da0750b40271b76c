//! The peer's writes that have arrived but are not yet in a GPU's memory, and the messages that wait for them.

use std::collections::VecDeque;
use std::ops::Range;

use zerocopy::little_endian::U64;

use super::to_gpu::{ToGpu, overlap};
use crate::memory::Slot;

enum Pending {
    /// A list of the peer's write with this number, and the numbers of its staged bytes.
    List(U64, Range<u64>),
    /// The next message is the completion message of this write.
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
pub(super) struct PendingGpuWrites {
    /// In the order of their arrival.
    queue: VecDeque<Pending>,
    /// How many of those are not lists. While there are any, every message joins them, to keep its place.
    held: usize,
    /// The staged bytes up to this number belong to a list that has been added.
    covered: u64,
    /// The bytes whose copies failed, as far as a list may still overlap them.
    failed: Vec<Range<u64>>,
    /// Whether each finished list got there, until its response takes that.
    outcomes: VecDeque<bool>,
    /// The peer's latest write, wherever it went, and the latest of which a copy failed.
    latest_op: U64,
    failed_op: Option<U64>,
    discards_next: bool,
}

impl PendingGpuWrites {
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Ends a list, when `arrived` bytes have been staged in all. Returns whether any of them are the list's.
    pub(super) fn add_list(&mut self, op: U64, arrived: u64) -> bool {
        self.latest_op = op;
        let bytes = std::mem::replace(&mut self.covered, arrived)..arrived;
        let is_staged = !bytes.is_empty();
        self.queue.extend(is_staged.then_some(Pending::List(op, bytes)));
        is_staged
    }

    pub(super) fn take_outcome(&mut self) -> Option<bool> {
        self.outcomes.pop_front()
    }

    /// The next message is a completion message, and must be held if its write may yet fail, or has.
    pub(super) fn expect_completion_message(&mut self) {
        if !self.queue.is_empty() || self.failed_op == Some(self.latest_op) {
            self.held += 1;
            self.queue.push_back(Pending::Condition(self.latest_op));
        }
    }

    pub(super) fn holds_messages(&self) -> bool {
        self.held != 0
    }

    pub(super) fn hold(&mut self, message: Slot) {
        self.held += 1;
        self.queue.push_back(Pending::Message(message));
    }

    /// Takes note of finished copies, and gives the next message that need wait no longer.
    pub(super) fn release(&mut self, to_gpu: &mut ToGpu) -> Option<Released> {
        self.failed.extend(to_gpu.settle());
        loop {
            if matches!(self.queue.front()?, Pending::List(_, bytes) if bytes.end > to_gpu.unsettled().start) {
                return None;
            }
            match self.queue.pop_front()? {
                Pending::List(op, bytes) => {
                    if self.failed.iter().any(|failed| overlap(failed, &bytes)) {
                        self.failed_op = Some(op);
                    }
                    self.failed.retain(|failed| failed.end > bytes.end);
                    self.outcomes.push_back(self.failed_op != Some(op));
                }
                Pending::Condition(op) => {
                    self.held -= 1;
                    self.discards_next = self.failed_op == Some(op);
                }
                Pending::Message(message) => {
                    self.held -= 1;
                    let is_void = std::mem::take(&mut self.discards_next);
                    return Some(if is_void { Released::Discard(message) } else { Released::Deliver(message) });
                }
            }
        }
    }
}
