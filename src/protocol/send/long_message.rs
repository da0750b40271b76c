//! Sending a message that is too long for a frame, and taking the program's buffer back from an unfinished operation.

use std::sync::Arc;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::sender::Sender;
use super::writer::{FrameWriter, Step};
use crate::error::{DisconnectReason, Error};
use crate::link::ZeroCopyBody;
use crate::memory::{Extent, Memory, Spans};
use crate::protocol::endpoint::Protocol;
use crate::protocol::ids::{ConnId, Ticket};
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{FRAME_COST, kind};

/// A message up to this long is copied into frames if a call waits for its buffer. It then fits a ring, so the call returns
/// without the peer. More would make such a call wait for the peer anyway, and less would make it wait where it need not.
const ALWAYS_COPIED: usize = 512 << 10;

impl FrameWriter<'_> {
    /// Sends the next frame of `message`, which is at the head of the backlog.
    pub(super) fn advance_long_message(&mut self, state: &mut EndpointState, message: &Arc<Memory>) -> Step {
        let Some(sent) = self.sender.streamed else {
            let (flags, len) = (self.sender.head().to.message_flags(), U32::new(message.len() as u32));
            if !self.write(kind::ANNOUNCE, flags, &[len.as_bytes().into()], FRAME_COST) {
                return Step::Stalled;
            }
            self.sender.streamed = Some(0);
            return Step::Advanced;
        };
        let left = (message.len() - sent) as u64;
        let ticket = self.sender.head().ticket();
        let limit = match message.len() <= ALWAYS_COPIED && ticket.is_some_and(|it| state.tickets.may_await_buffer(it))
        {
            true => left.min(self.capabilities.chunk as u64),
            false => self.frame_limit(message, [Extent { offset: sent as u64, len: left }].into_iter(), left),
        };
        let (range, mut parts) =
            (Extent { offset: sent as u64, len: limit.min(self.sender.credit().max(1).into()) }, Spans::new());
        let len = message.gather([range].into_iter(), &mut parts).expect("a message's memory stays valid");
        let body = ZeroCopyBody { memory: message, parts: &parts, until_arrival: false };
        if !self.write_data(kind::MESSAGE_DATA, body, len as u32) {
            return Step::Stalled;
        }
        self.sender.streamed = Some(sent + len);
        self.sender.head_is_read_in_place |= len > self.capabilities.chunk;
        if sent + len == message.len() {
            if self.sender.head_is_read_in_place {
                let (number, message) = (self.sender.head_number(), self.sender.backlog[0].long_message.take());
                self.sender.read_in_place.extend(message.map(|message| (number, message)));
            } else if let Some(ticket) = ticket {
                state.tickets.note_buffer_freed(ticket, &mut state.woken);
            }
            self.sender.head_awaits_ack();
            self.sender.pop_backlog(state);
        }
        Step::Advanced
    }
}

impl Sender {
    /// Lets go of the messages that the peer copies in place, of the operations before this number.
    pub(super) fn release_messages_before(&mut self, state: &mut EndpointState, number: u64) {
        let count = self.read_in_place.partition_point(|(its, _)| *its < number);
        state.long_messages_done.extend(self.read_in_place.drain(..count).map(|(_, message)| message));
    }

    /// The same for one message, if it is such a one, although its operation goes on.
    fn release_message_of(&mut self, state: &mut EndpointState, ticket: Ticket) {
        let number = self.number_of(ticket);
        if let Some(at) = self.read_in_place.iter().position(|(its, _)| Some(*its) == number) {
            state.long_messages_done.extend(self.read_in_place.remove(at).map(|(_, message)| message));
            state.tickets.note_buffer_freed(ticket, &mut state.woken);
        }
    }

    fn number_of(&self, ticket: Ticket) -> Option<u64> {
        Some(self.first_number() + self.ops.iter().position(|op| op.ticket() == Some(ticket))? as u64)
    }

    fn queued_long_message(&mut self, ticket: Ticket) -> Option<&mut Arc<Memory>> {
        let at = self.number_of(ticket)?.checked_sub(self.head_number())?;
        self.backlog[at as usize].long_message.as_mut()
    }
}

impl Protocol {
    /// Whether [`take_finished_messages`](Self::take_finished_messages) has, or will have, anything to give.
    #[inline]
    pub(crate) fn holds_long_messages(&self) -> bool {
        self.conns.state.long_messages_held != 0
    }

    /// The long messages that have been sent or have failed.
    pub(crate) fn take_finished_messages(&mut self) -> impl Iterator<Item = Arc<Memory>> {
        let state = &mut self.conns.state;
        state.long_messages_held -= state.long_messages_done.len();
        state.long_messages_done.iter().for_each(|message| self.links.stop_sending_from(message));
        state.long_messages_done.drain(..)
    }

    /// Stops an RMA. For a long message that has yet to leave, this gives its bytes, which the caller must copy and
    /// [replace](Self::replace_message).
    pub(crate) fn recall(&mut self, id: ConnId, ticket: Ticket) -> Option<Arc<Memory>> {
        let (conn, state) = self.conns.find(id)?;
        let number = conn.sender.number_of(ticket)?;
        conn.sender.release_message_of(state, ticket);
        let Some(region) = conn.rma.initiator.recall(&mut conn.sender, number) else {
            return conn.sender.queued_long_message(ticket).cloned();
        };
        conn.mark_dirty(state);
        self.links.stop_sending_from(&region);
        self.transmit_dirty();
        None
    }

    /// Has what is left of a long message go from a copy. If there was no memory for one, its connection ends.
    pub(crate) fn replace_message(&mut self, id: ConnId, ticket: Ticket, copy: Option<Arc<Memory>>) {
        let Some((conn, state)) = self.conns.find(id) else { return };
        // It may have left the backlog while it was being copied.
        conn.sender.release_message_of(state, ticket);
        let Some(message) = conn.sender.queued_long_message(ticket) else { return };
        let Some(copy) = copy else {
            conn.end(state, DisconnectReason::Lost, Error::Disconnected);
            return self.transmit_dirty();
        };
        state.long_messages_done.push(std::mem::replace(message, copy));
        state.long_messages_held += 1;
        state.tickets.note_buffer_freed(ticket, &mut state.woken);
    }
}
