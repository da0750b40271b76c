//! Taking the program's buffer back from an operation that is still running.

use std::sync::Arc;

use crate::error::{DisconnectReason, Error};
use crate::memory::Memory;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::{Protocol, find};
use crate::protocol::events::tickets::Ticket;
use crate::protocol::ids::{ConnId, Recipient};

impl Conn {
    fn number_of(&self, ticket: Ticket) -> Option<u64> {
        let at = self.sender.ops.iter().position(|op| op.to == Recipient::Ticket && op.value == ticket.0)?;
        Some(self.sender.ops.numbers().start + at as u64)
    }

    fn queued_long_message(&mut self, ticket: Ticket) -> Option<&mut Arc<Memory>> {
        let at = self.number_of(ticket)?.checked_sub(self.sender.next_number())?;
        self.sender.backlog[at as usize].long.as_mut()
    }
}

impl Protocol {
    /// Stops an RMA. Gives the bytes of a long message that has yet to leave, which the caller must
    /// [replace](Self::replace_message).
    pub(crate) fn recall(&mut self, id: ConnId, ticket: Ticket) -> Option<Arc<Memory>> {
        let conn = find(&mut self.core.conns, id)?;
        let Some(local) = conn.number_of(ticket).and_then(|number| conn.rma.ours.recall(&mut conn.sender, number))
        else {
            return conn.queued_long_message(ticket).cloned();
        };
        conn.mark_dirty(&mut self.core.state);
        self.links.stop_sending_from(&local);
        self.pump_dirty();
        None
    }

    /// Has what is left of a long message go from a copy. If there was no memory for one, its connection ends.
    pub(crate) fn replace_message(&mut self, id: ConnId, ticket: Ticket, copy: Option<Arc<Memory>>) {
        let (Some(conn), state) = (find(&mut self.core.conns, id), &mut self.core.state) else { return };
        let Some(message) = conn.queued_long_message(ticket) else { return };
        let Some(copy) = copy else {
            conn.end(state, DisconnectReason::Lost, Error::Disconnected);
            return self.pump_dirty();
        };
        state.spent.push(std::mem::replace(message, copy));
        state.long_sends += 1;
        state.tickets.note_departure(ticket, &mut state.woken);
    }
}
