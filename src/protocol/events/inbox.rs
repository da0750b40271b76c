//! Taking one connection's messages, or the requests to connect, out of the stream of events.

use std::collections::VecDeque;

use crate::error::{DisconnectReason, Error, Result};
use crate::memory::Slot;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::{Protocol, find_wanted};
use crate::protocol::events::event::{ConnectionEvent, EndpointEvent};
use crate::protocol::events::held::HeldMessages;
use crate::protocol::events::queue::Stamped;
use crate::protocol::events::scheduler::TURN;
use crate::protocol::ids::ConnId;
use crate::protocol::open::peer::{PeerInfo, PeerRequest};
use crate::protocol::state::EndpointState;

/// What the reader of one connection gets.
pub(crate) enum Read {
    Message(Slot),
    /// With no reason if it was our own `disconnect`.
    End(Option<DisconnectReason>),
}

impl Protocol {
    pub(crate) fn set_paused(&mut self, id: ConnId, paused: bool) {
        if let Ok(conn) = find_wanted(&mut self.core.conns, id) {
            conn.divert(&mut self.core.state, |aside| aside.paused = paused);
            self.pump_dirty();
        }
    }

    pub(crate) fn add_reader(&mut self, id: ConnId) -> Result<()> {
        let conn = find_wanted(&mut self.core.conns, id)?;
        if conn.aside.has_reader {
            return Err(Error::invalid("the connection has an inbox already"));
        }
        conn.divert(&mut self.core.state, |aside| (aside.has_reader, aside.had_reader) = (true, true));
        // The reader would never see the event that turned the keepalive off, and would wait for ever.
        if let Some(keepalive) = conn.lifecycle.lapsed_keepalive.take().filter(|_| conn.limits.keepalive().is_none()) {
            return self.set_limits(id, |limits| limits.set_keepalive(Some(keepalive)));
        }
        Ok(())
    }

    /// What the reader has left becomes events.
    pub(crate) fn remove_reader(&mut self, id: ConnId) {
        if let Ok(conn) = find_wanted(&mut self.core.conns, id) {
            conn.divert(&mut self.core.state, |aside| aside.has_reader = false);
        }
    }

    /// Accepts a request with a reader in place, and with no event.
    pub(crate) fn accept_with_reader(&mut self, id: ConnId, context: u64) -> Result<PeerInfo> {
        let peer = self.welcome(id, context).ok_or(Error::Disconnected)?.0.peer.clone();
        self.add_reader(id)?;
        self.pump_dirty();
        Ok(peer)
    }

    /// Counts one read. Returns whether there have been so many that a round must come before the next.
    #[inline]
    pub(crate) fn reading_turn_is_over(&mut self) -> bool {
        let reads = &mut self.core.state.turns.reads;
        *reads = reads.wrapping_add(1);
        reads.is_multiple_of(TURN)
    }

    /// The end comes with its reason only once.
    #[inline]
    pub(crate) fn read(&mut self, id: ConnId) -> Option<Read> {
        let Ok(conn) = find_wanted(&mut self.core.conns, id) else { return Some(Read::End(None)) };
        let state = &mut self.core.state;
        if conn.aside.paused && conn.aside.messages.len() != 0 {
            return None;
        }
        if let Some(message) = conn.aside.messages.pop() {
            conn.note_taken(state, &message);
            conn.account.polled_at = None;
            return Some(Read::Message(message));
        }
        if conn.long.is_some() {
            conn.note_reader_waits(state);
        }
        let reason = conn.aside.end.take()?;
        if conn.inbox.is_empty() {
            conn.drop_events(state);
        } else {
            conn.notify(state, ConnectionEvent::Finished, 0);
        }
        Some(Read::End(Some(reason)))
    }

    /// Whether the connection has, or may yet have, events.
    pub(crate) fn wants_events(&mut self, id: ConnId) -> bool {
        find_wanted(&mut self.core.conns, id).is_ok()
    }

    /// Why the connection ended, if it has and the program has yet to take its end.
    pub(crate) fn end_reason(&mut self, id: ConnId) -> Option<DisconnectReason> {
        find_wanted(&mut self.core.conns, id).ok()?.lifecycle.end_reason
    }

    /// The requests to connect. From the first call on, they are no longer events.
    pub(crate) fn requests(&mut self) -> &mut VecDeque<Box<PeerRequest>> {
        let turns = &mut self.core.state.turns;
        if turns.requests.is_none() {
            turns.requests = Some(Default::default());
            for queued in std::mem::take(&mut turns.general) {
                match queued.event {
                    EndpointEvent::Request(_) => turns.add_general(queued.event),
                    _ => turns.general.push_back(queued),
                }
            }
        }
        turns.requests.get_or_insert_default()
    }

    pub(crate) fn take_request(&mut self) -> Option<Result<Box<PeerRequest>>> {
        self.requests().pop_front().map(Ok).or_else(|| self.core.state.failure.clone().map(Err))
    }

    /// Whether the program has read a connection by inbox, and has never asked for an event. Without a handle, it then has
    /// no way back to that connection.
    pub(crate) fn is_reached_only_by_handle(&mut self, id: ConnId) -> bool {
        !self.core.state.turns.are_taken
            && find_wanted(&mut self.core.conns, id).is_ok_and(|conn| conn.aside.had_reader)
    }
}

impl Conn {
    /// Changes where the messages go, and moves those that wait.
    fn divert(&mut self, state: &mut EndpointState, change: impl FnOnce(&mut HeldMessages)) {
        let was_used = self.aside.is_used();
        change(&mut self.aside);
        if was_used != self.aside.is_used() {
            std::mem::swap(&mut self.aside.messages, &mut self.inbox.messages);
            self.receiver.is_plain = false;
        }
        if let Some(&Stamped { notice: ConnectionEvent::Disconnected(reason), .. }) = self.inbox.notices.back() {
            self.inbox.notices.retract();
            self.aside.end = Some(reason);
        }
        self.tell_end(state);
        if self.aside.end.is_some() {
            self.offer_room(state);
        }
        if self.inbox.is_empty() {
            state.turns.unlist(self.id.token(), &mut self.inbox);
        } else {
            state.turns.list(self.id.token(), &mut self.inbox);
        }
        if let Some(message) = self.long.as_mut().filter(|_| self.aside.paused) {
            message.lapse();
        }
        self.mark_dirty(state);
    }

    /// Has the reader look again, or makes an event of the connection's end if nothing holds that back.
    pub(crate) fn tell_end(&mut self, state: &mut EndpointState) {
        state.woken.extend(self.aside.waiters.drain(..));
        if !self.aside.keeps_end()
            && let Some(reason) = self.aside.end.take()
        {
            self.notify(state, ConnectionEvent::Disconnected(reason), 0);
        }
    }
}
