//! Sending a message that is too long for a frame.

use std::sync::Arc;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use crate::link::ZeroCopyBody;
use crate::memory::Memory;
use crate::protocol::endpoint::Protocol;
use crate::protocol::events::tickets::Ticket;
use crate::protocol::ids::Recipient;
use crate::protocol::send::sender::Op;
use crate::protocol::send::writer::{FrameWriter, Step};
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{cost, kind};

impl Protocol {
    /// Whether [`take_spent`](Self::take_spent) has, or will have, anything to give.
    pub(crate) fn has_long_sends(&self) -> bool {
        self.core.state.long_sends != 0
    }

    /// The long messages that have been sent or have failed.
    pub(crate) fn take_spent(&mut self) -> impl Iterator<Item = Arc<Memory>> {
        let state = &mut self.core.state;
        state.long_sends -= state.spent.len();
        state.spent.iter().for_each(|message| self.links.stop_sending_from(message));
        state.spent.drain(..)
    }
}

impl FrameWriter<'_> {
    /// Sends the next frame of `message`, which is at the head of the backlog.
    pub(crate) fn advance_long_message(&mut self, state: &mut EndpointState, message: &Arc<Memory>) -> Step {
        let Some(sent) = self.sender.streamed else {
            let (flags, len) = (self.sender.next_op().to.message_flags(), U32::new(message.len() as u32));
            if !self.emit(kind::ANNOUNCE, flags, &[len.as_bytes().into()], cost(0)) {
                return Step::Stalled;
            }
            self.sender.streamed = Some(0);
            return Step::Advanced;
        };
        let len = (message.len() - sent).min(self.capabilities.chunk).min(self.sender.unspent().max(1));
        let parts = [message.span(sent, len).expect("it is kept")];
        let lent = ZeroCopyBody { memory: message, parts: &parts, until_arrival: false };
        if !self.emit_data(kind::MESSAGE_DATA, lent, len as u32) {
            return Step::Stalled;
        }
        self.sender.streamed = Some(sent + len);
        if sent + len == message.len() {
            if let &mut Op { to: Recipient::Ticket, value, .. } = self.sender.next_op() {
                state.tickets.note_departure(Ticket(value), &mut state.woken);
            }
            self.sender.await_ack();
            self.sender.pop_queued(state);
        }
        Step::Advanced
    }
}
