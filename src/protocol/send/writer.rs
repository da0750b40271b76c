//! A connection's way to its link, for those of its parts that have frames to send.

use crate::link::{Capabilities, Channel, Header, Link, ZeroCopyBody};
use crate::memory::Span;
use crate::protocol::receive::receiver::Receiver;
use crate::protocol::send::sender::Sender;
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{cost, kind};

/// What the shortest part of a region counts for in the allowance.
const PART_COST: usize = 256;

/// What one attempt at the head of a queue came to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    /// There may be more to do.
    Advanced,
    /// It waits for the peer or the link, whose news marks the connection dirty again, or for a new allowance.
    Stalled,
}

pub(crate) struct FrameWriter<'a> {
    pub(crate) link: &'a mut dyn Link,
    pub(crate) channel: Channel,
    pub(crate) capabilities: &'a Capabilities,
    pub(crate) sender: &'a mut Sender,
    pub(crate) receiver: &'a mut Receiver,
    /// The bulk data that may still be copied before the rest of the endpoint gets a turn.
    pub(crate) allowance: &'a mut usize,
}

impl FrameWriter<'_> {
    /// Hands the link a frame that carries our latest ack. `cost` is zero unless it is sequenced.
    pub(crate) fn emit(&mut self, kind: u8, flags: u8, body: &[Span<'_>], cost: u32) -> bool {
        let header = Header::new(kind, flags, Span::total(body), self.receiver.ackable());
        let taken = self.sender.has_credit(cost) && self.link.send(self.channel, header, body);
        if taken {
            self.emitted(header, cost);
        }
        taken
    }

    /// The same for a data frame, whose bytes count against the allowance.
    pub(crate) fn emit_data(&mut self, kind: u8, lent: ZeroCopyBody<'_>, cost: u32) -> bool {
        let len = Span::total(lent.parts);
        let header = Header::new(kind, 0, len, self.receiver.ackable());
        let taken = *self.allowance != 0
            && self.sender.has_credit(cost)
            && self.link.send_zero_copy(self.channel, header, lent);
        if taken {
            self.emitted(header, cost);
            self.spend(len, lent.parts.len());
        }
        taken
    }

    fn emitted(&mut self, header: Header, cost: u32) {
        self.receiver.ack_sent = header.ack();
        self.sender.sent = self.sender.sent.wrapping_add(cost);
    }

    pub(crate) fn emit_unsequenced(&mut self, kind: u8, flags: u8, bytes: &[u8]) -> bool {
        self.emit(kind, flags, &[bytes.into()], 0)
    }

    /// Notes bulk data that has moved. The peer is taking it, whoever asked, so the send timeout starts again.
    pub(crate) fn spend(&mut self, bytes: usize, parts: usize) {
        *self.allowance = self.allowance.saturating_sub(bytes.max(parts * PART_COST));
        self.sender.progressed = true;
    }

    /// Sends the message at the head of the backlog, which is the last frame of its operation.
    pub(crate) fn send_queued_message(&mut self, state: &mut EndpointState, flags: u8) -> Step {
        if let Some(message) = self.sender.backlog[0].message.take() {
            let sent = self.emit(kind::MESSAGE, flags, &[message.bytes().into()], cost(message.len()));
            self.sender.backlog[0].message = Some(message);
            if !sent {
                return Step::Stalled;
            }
            self.sender.await_ack();
        } else if !self.sender.next_op().is_rma {
            // A flush.
            self.sender.await_ack();
        }
        self.sender.pop_queued(state);
        Step::Advanced
    }
}
