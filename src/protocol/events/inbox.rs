//! Holding one connection's messages out of the stream of events, for its inbox or because it is paused.

use std::ops::Range;

use super::event::{ConnectionEvent, InboxItem};
use super::queue::{HeldMessages, StampedEvent};
use super::scheduler::TURN;
use crate::error::{DisconnectReason, Error, Result};
use crate::memory::{PostedBuffer, Slot};
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::Protocol;
use crate::protocol::ids::ConnId;
use crate::protocol::settings::MAX_SHORT_MESSAGE;
use crate::protocol::state::EndpointState;

impl Protocol {
    pub(crate) fn set_paused(&mut self, id: ConnId, is_paused: bool) {
        if let Ok((conn, state)) = self.conns.find_wanted(id) {
            conn.change_holding(state, |held| held.is_paused = is_paused);
            self.transmit_dirty();
        }
    }

    pub(crate) fn add_inbox(&mut self, id: ConnId) -> Result<()> {
        let (conn, state) = self.conns.find_wanted(id)?;
        if conn.events.has_inbox() {
            return Err(Error::invalid("the connection has an inbox already"));
        }
        conn.events.held.had_inbox = true;
        conn.change_holding(state, |held| held.has_inbox = true);
        // The inbox's reader would never see the event that turned the keepalive off, and would wait for ever.
        match conn.deadlines.take_lapsed_keepalive() {
            Some(keepalive) => self.set_timeouts(id, |timeouts| timeouts.set_keepalive(Some(keepalive))),
            None => Ok(()),
        }
    }

    /// Gives an inbox to a connection that has yet to open, so that no message slips past.
    pub(crate) fn add_inbox_before_opening(&mut self, id: ConnId) {
        if let Some((conn, _)) = self.conns.find(id) {
            conn.events.add_inbox_before_opening();
        }
    }

    /// What the inbox has not given out becomes events.
    pub(crate) fn remove_inbox(&mut self, id: ConnId) {
        if let Ok((conn, state)) = self.conns.find_wanted(id) {
            conn.change_holding(state, |held| held.has_inbox = false);
        }
    }

    /// Counts one read of an inbox. Returns whether there have been so many that a round must come before the next.
    #[inline]
    pub(crate) fn inbox_turn_is_over(&mut self) -> bool {
        let reads = &mut self.conns.state.events.inbox_reads;
        *reads = reads.wrapping_add(1);
        reads.is_multiple_of(TURN)
    }

    /// Comes right before a read into `buffer`. If a message waits, gives the part of it that has landed there. Otherwise
    /// the buffer is posted, until it is [withdrawn](Self::withdraw_buffer) or a later call finds a message that fits.
    pub(crate) fn offer_buffer(&mut self, id: ConnId, buffer: PostedBuffer) -> Result<Range<usize>> {
        let Ok((conn, _)) = self.conns.find_wanted(id) else { return Ok(0..0) };
        match conn.events.held.messages.first_len().filter(|_| !conn.events.is_paused()) {
            Some(needed) if needed > buffer.len() => return Err(Error::BufferTooSmall { needed, size: buffer.len() }),
            Some(_) => return Ok(conn.claim_landed(buffer)),
            None if buffer.len() > MAX_SHORT_MESSAGE => conn.post_buffer(buffer),
            None => {}
        }
        Ok(0..0)
    }

    /// The end comes with its reason only once.
    #[inline]
    pub(crate) fn read_inbox(&mut self, id: ConnId) -> Option<InboxItem> {
        let Ok((conn, state)) = self.conns.find_wanted(id) else { return Some(InboxItem::End(None)) };
        if conn.events.is_paused() && conn.events.held.messages.len() != 0 {
            return None;
        }
        if conn.events.held.messages.len() != 0 {
            conn.make_messages_whole();
        }
        if let Some(message) = conn.events.held.messages.pop() {
            conn.note_taken(state, &message);
            conn.receiver.note_reader_served();
            return Some(InboxItem::Message(message));
        }
        conn.note_reader_waits(state);
        let reason = conn.events.held.end.take()?;
        if conn.events.is_empty() {
            conn.drop_events(state);
        } else {
            conn.add_event(state, ConnectionEvent::Finished, 0);
        }
        Some(InboxItem::End(Some(reason)))
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn inbox_has_message(&mut self, id: ConnId) -> bool {
        self.conns.find(id).is_some_and(|(conn, _)| conn.events.held.messages.len() != 0)
    }

    /// Whether the connection has, or may yet have, events.
    pub(crate) fn is_wanted(&mut self, id: ConnId) -> bool {
        self.conns.find_wanted(id).is_ok()
    }

    /// Why the connection ended, if it has and the program has yet to take its end.
    pub(crate) fn end_reason(&mut self, id: ConnId) -> Option<DisconnectReason> {
        self.conns.find_wanted(id).ok()?.0.events.end_reason
    }

    /// Whether the program has read a connection by inbox, and has never asked for an event. Without a handle, it then has
    /// no way back to that connection.
    pub(crate) fn is_reached_only_by_handle(&mut self, id: ConnId) -> bool {
        self.conns.find_wanted(id).is_ok_and(|(conn, state)| conn.events.held.had_inbox && !state.events.are_taken)
    }
}

impl Conn {
    /// Makes an event of a message, or holds it.
    pub(crate) fn queue_message(&mut self, state: &mut EndpointState, message: Slot) {
        if !self.events.holds_messages() {
            return self.events.add_message(&mut state.events, self.id.token(), message);
        }
        self.events.held.messages.push(message, state.events.stamp_message());
        if !self.events.is_paused() {
            state.woken.extend(self.events.held.readers.drain(..));
        }
    }

    /// Lets the program learn of the connection's end, after its messages.
    pub(crate) fn queue_end(&mut self, state: &mut EndpointState, reason: DisconnectReason) {
        if self.events.is_wanted {
            tracing::info!(peer = self.peer.name(), %reason, "connection ended");
            self.events.held.end = Some(reason);
            self.events.end_reason = Some(reason);
            state.woken.extend(self.events.end_waiters.drain(..));
            self.release_end(state);
        }
    }

    /// Wakes the inbox's readers, and makes an event of the connection's end if nothing holds that back.
    fn release_end(&mut self, state: &mut EndpointState) {
        let held = &mut self.events.held;
        state.woken.extend(held.readers.drain(..));
        if let Some(reason) = held.end.take_if(|_| !held.has_inbox && held.messages.len() == 0) {
            self.add_event(state, ConnectionEvent::Disconnected(reason), 0);
        }
    }

    /// Changes whether messages are held, and moves those that wait.
    fn change_holding(&mut self, state: &mut EndpointState, change: impl FnOnce(&mut HeldMessages)) {
        self.make_messages_whole();
        let was_holding = self.events.holds_messages();
        change(&mut self.events.held);
        if was_holding != self.events.holds_messages() {
            std::mem::swap(&mut self.events.held.messages, &mut self.events.messages);
        }
        if let Some(&StampedEvent { event: ConnectionEvent::Disconnected(reason), .. }) = self.events.others.back() {
            self.events.others.remove_last();
            self.events.held.end = Some(reason);
        }
        self.release_end(state);
        if self.events.holds_end() {
            self.offer_room(state);
        }
        if self.events.is_empty() {
            state.events.unschedule(self.id.token(), &mut self.events.is_scheduled);
        } else {
            state.events.schedule(self.id.token(), &mut self.events.is_scheduled);
        }
        if self.events.is_paused() {
            self.receiver.withdraw_admission();
        }
        self.update_receive_gates();
        self.mark_dirty(state);
    }
}
