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
use crate::protocol::send::writer::{Outlet, Step};
use crate::protocol::state::Hub;
use crate::protocol::wire::{cost, kind};

impl Protocol {
    /// Whether [`take_spent`](Self::take_spent) has, or will have, anything to give.
    pub(crate) fn has_long_sends(&self) -> bool {
        self.core.hub.long_sends != 0
    }

    /// The long messages that have been sent or have failed.
    pub(crate) fn take_spent(&mut self) -> impl Iterator<Item = Arc<Memory>> {
        let hub = &mut self.core.hub;
        hub.long_sends -= hub.spent.len();
        hub.spent.iter().for_each(|message| self.links.stop_sending_from(message));
        hub.spent.drain(..)
    }
}

impl Outlet<'_> {
    /// Sends the next frame of `message`, which is at the head of the backlog.
    pub(crate) fn advance_long_message(&mut self, hub: &mut Hub, message: &Arc<Memory>) -> Step {
        let Some(sent) = self.tx.streamed else {
            let (flags, len) = (self.tx.next_op().to.message_flags(), U32::new(message.len() as u32));
            if !self.emit(kind::ANNOUNCE, flags, &[len.as_bytes().into()], cost(0)) {
                return Step::Stalled;
            }
            self.tx.streamed = Some(0);
            return Step::Advanced;
        };
        let len = (message.len() - sent).min(self.capabilities.chunk).min(self.tx.unspent().max(1));
        let parts = [message.span(sent, len).expect("it is kept")];
        let lent = ZeroCopyBody { memory: message, parts: &parts, until_arrival: false };
        if !self.emit_data(kind::MESSAGE_DATA, lent, len as u32) {
            return Step::Stalled;
        }
        self.tx.streamed = Some(sent + len);
        if sent + len == message.len() {
            if let &mut Op { to: Recipient::Ticket, value, .. } = self.tx.next_op() {
                hub.tickets.note_departure(Ticket(value), &mut hub.woken);
            }
            self.tx.await_ack();
            self.tx.pop_queued(hub);
        }
        Step::Advanced
    }
}
