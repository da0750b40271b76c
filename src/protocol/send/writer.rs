//! Writing a connection's frames to its link, each with the latest ack and within the peer's credit.

use super::sender::Sender;
use crate::link::{Capabilities, Channel, Header, Link, NextData, ZeroCopyBody};
use crate::memory::{Extent, Memory, Span};
use crate::protocol::receive::Receiver;
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{cost, kind};

/// The shortest range of a region counts as this many bytes of the quota, since each range has a cost of its own.
const MIN_RANGE_COST: usize = 256;

/// What one attempt at the head of a queue came to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    /// There may be more to do.
    Advanced,
    /// It waits for a new quota, or for the peer or the link, whose news marks the connection dirty again.
    Stalled,
}

pub(crate) struct FrameWriter<'a> {
    pub(crate) link: &'a mut dyn Link,
    pub(crate) channel: Channel,
    pub(crate) capabilities: &'a Capabilities,
    pub(crate) sender: &'a mut Sender,
    pub(crate) receiver: &'a mut Receiver,
    /// How many bytes of bulk data may still be copied before the rest of the endpoint gets a turn.
    pub(super) quota: &'a mut usize,
}

impl FrameWriter<'_> {
    /// Returns whether the link took the frame. `cost` is zero unless the frame is sequenced.
    pub(crate) fn write(&mut self, kind: u8, flags: u8, body: &[Span<'_>], cost: u32) -> bool {
        let header = Header::new(kind, flags, Span::total(body), self.receiver.ackable());
        let is_taken = self.sender.has_credit_or_note_blocked(cost) && self.link.send(self.channel, header, body);
        if is_taken {
            self.note_written(header, cost);
        }
        is_taken
    }

    pub(crate) fn write_unsequenced(&mut self, kind: u8, flags: u8, bytes: &[u8]) -> bool {
        self.write(kind, flags, &[bytes.into()], 0)
    }

    /// The most bytes that the next data frame may hold, of an RMA or a long message that has these ranges of `memory`, and `left` bytes, to go.
    pub(crate) fn frame_limit(&mut self, memory: &Memory, mut ranges: impl Iterator<Item = Extent>, left: u64) -> u64 {
        let chunk = self.capabilities.chunk;
        let first = (left > chunk as u64 && memory.gpu().is_none()).then(|| ranges.next()).flatten();
        let last_bytes = (self.sender.backlog.len() <= 1 && !self.receiver.owes_responses()).then_some(left);
        let longer = first.map(|range| memory.first_buffer(range)).and_then(|(buffer, piece)| {
            self.link.longer_chunk(self.channel, NextData { buffer, piece_len: piece.len as usize, last_bytes })
        });
        left.min(longer.unwrap_or(chunk) as u64)
    }

    /// Like `write`, for a data frame, whose bytes count against the quota.
    pub(crate) fn write_data(&mut self, kind: u8, body: ZeroCopyBody<'_>, cost: u32) -> bool {
        let len = Span::total(body.parts);
        let header = Header::new(kind, 0, len, self.receiver.ackable());
        let is_taken = self.has_quota()
            && self.sender.has_credit_or_note_blocked(cost)
            && self.link.send_zero_copy(self.channel, header, body);
        if is_taken {
            self.note_written(header, cost);
            self.spend_quota(len, body.parts.len());
        }
        is_taken
    }

    fn note_written(&mut self, header: Header, cost: u32) {
        self.receiver.note_ack_sent(header.ack());
        self.sender.sent = self.sender.sent.wrapping_add(cost);
    }

    pub(crate) fn has_quota(&self) -> bool {
        *self.quota != 0
    }

    /// Notes bulk data that has moved. The peer is taking it, whoever asked, so the send timeout starts again.
    pub(crate) fn spend_quota(&mut self, bytes: usize, ranges: usize) {
        *self.quota = self.quota.saturating_sub(bytes.max(ranges * MIN_RANGE_COST));
        self.sender.note_progress();
    }

    /// Finishes the head of the backlog, by sending its message if it has one.
    pub(crate) fn finish_head(&mut self, state: &mut EndpointState, flags: u8) -> Step {
        if let Some(message) = self.sender.backlog[0].message.take() {
            let is_sent = self.write(kind::MESSAGE, flags, &[message.bytes().into()], cost(message.len()));
            self.sender.backlog[0].message = Some(message);
            if !is_sent {
                return Step::Stalled;
            }
            self.sender.head_awaits_ack();
        } else if !self.sender.head().is_rma {
            // It is a flush.
            self.sender.head_awaits_ack();
        }
        self.sender.pop_backlog(state);
        Step::Advanced
    }
}
