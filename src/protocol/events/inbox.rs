//! Taking one connection's messages, or the requests to connect, out of the stream of events.

use std::collections::VecDeque;

use crate::error::{DisconnectReason, Error, Result};
use crate::memory::Slot;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::{Protocol, find_wanted};
use crate::protocol::events::event::{General, Notice};
use crate::protocol::events::held::Aside;
use crate::protocol::events::queue::Stamped;
use crate::protocol::events::scheduler::TURN;
use crate::protocol::ids::Id;
use crate::protocol::open::peer::{Peer, Request};
use crate::protocol::state::Hub;

/// What the reader of one connection gets.
pub(crate) enum Read {
    Message(Slot),
    /// With no reason if it was our own `disconnect`.
    End(Option<DisconnectReason>),
}

impl Protocol {
    pub(crate) fn set_paused(&mut self, id: Id, paused: bool) {
        if let Ok(conn) = find_wanted(&mut self.core.conns, id) {
            conn.divert(&mut self.core.hub, |aside| aside.paused = paused);
            self.pump_dirty();
        }
    }

    pub(crate) fn add_reader(&mut self, id: Id) -> Result<()> {
        let conn = find_wanted(&mut self.core.conns, id)?;
        if conn.aside.has_reader {
            return Err(Error::invalid("the connection has an inbox already"));
        }
        conn.divert(&mut self.core.hub, |aside| (aside.has_reader, aside.had_reader) = (true, true));
        // The reader would never see the event that turned the keepalive off, and would wait for ever.
        if let Some(keepalive) = conn.life.lapsed_keepalive.take().filter(|_| conn.limits.keepalive().is_none()) {
            return self.set_limits(id, |limits| limits.set_keepalive(Some(keepalive)));
        }
        Ok(())
    }

    /// What the reader has left becomes events.
    pub(crate) fn remove_reader(&mut self, id: Id) {
        if let Ok(conn) = find_wanted(&mut self.core.conns, id) {
            conn.divert(&mut self.core.hub, |aside| aside.has_reader = false);
        }
    }

    /// Accepts a request with a reader in place, and with no event.
    pub(crate) fn accept_with_reader(&mut self, id: Id, context: u64) -> Result<Peer> {
        let peer = self.welcome(id, context).ok_or(Error::Disconnected)?.0.peer.clone();
        self.add_reader(id)?;
        self.pump_dirty();
        Ok(peer)
    }

    /// Counts one read. Returns whether there have been so many that a round must come before the next.
    #[inline]
    pub(crate) fn reading_turn_is_over(&mut self) -> bool {
        let reads = &mut self.core.hub.turns.reads;
        *reads = reads.wrapping_add(1);
        reads.is_multiple_of(TURN)
    }

    /// The end comes with its reason only once.
    #[inline]
    pub(crate) fn read(&mut self, id: Id) -> Option<Read> {
        let Ok(conn) = find_wanted(&mut self.core.conns, id) else { return Some(Read::End(None)) };
        let hub = &mut self.core.hub;
        if conn.aside.paused && conn.aside.messages.len() != 0 {
            return None;
        }
        if let Some(message) = conn.aside.messages.pop() {
            conn.note_taken(hub, &message);
            conn.account.polled_at = None;
            return Some(Read::Message(message));
        }
        if conn.long.is_some() {
            conn.note_reader_waits(hub);
        }
        let reason = conn.aside.end.take()?;
        if conn.inbox.is_empty() {
            conn.drop_events(hub);
        } else {
            conn.notify(hub, Notice::Finished, 0);
        }
        Some(Read::End(Some(reason)))
    }

    /// Whether the connection has, or may yet have, events.
    pub(crate) fn wants_events(&mut self, id: Id) -> bool {
        find_wanted(&mut self.core.conns, id).is_ok()
    }

    /// Why the connection ended, if it has and the program has yet to take its end.
    pub(crate) fn end_reason(&mut self, id: Id) -> Option<DisconnectReason> {
        find_wanted(&mut self.core.conns, id).ok()?.life.end_reason
    }

    /// The requests to connect. From the first call on, they are no longer events.
    pub(crate) fn requests(&mut self) -> &mut VecDeque<Box<Request>> {
        let turns = &mut self.core.hub.turns;
        if turns.requests.is_none() {
            turns.requests = Some(Default::default());
            for queued in std::mem::take(&mut turns.general) {
                match queued.event {
                    General::Request(_) => turns.add_general(queued.event),
                    _ => turns.general.push_back(queued),
                }
            }
        }
        turns.requests.get_or_insert_default()
    }

    pub(crate) fn take_request(&mut self) -> Option<Result<Box<Request>>> {
        self.requests().pop_front().map(Ok).or_else(|| self.core.hub.failure.clone().map(Err))
    }

    /// Whether the program has read a connection by inbox, and has never asked for an event. Without a handle, it then has
    /// no way back to that connection.
    pub(crate) fn is_reached_only_by_handle(&mut self, id: Id) -> bool {
        !self.core.hub.turns.are_taken && find_wanted(&mut self.core.conns, id).is_ok_and(|conn| conn.aside.had_reader)
    }
}

impl Conn {
    /// Changes where the messages go, and moves those that wait.
    fn divert(&mut self, hub: &mut Hub, change: impl FnOnce(&mut Aside)) {
        let was_used = self.aside.is_used();
        change(&mut self.aside);
        if was_used != self.aside.is_used() {
            std::mem::swap(&mut self.aside.messages, &mut self.inbox.messages);
            self.rx.is_plain = false;
        }
        if let Some(&Stamped { notice: Notice::Disconnected(reason), .. }) = self.inbox.notices.back() {
            self.inbox.notices.retract();
            self.aside.end = Some(reason);
        }
        self.tell_end(hub);
        if self.aside.end.is_some() {
            self.offer_room(hub);
        }
        if self.inbox.is_empty() {
            hub.turns.unlist(self.id.token(), &mut self.inbox);
        } else {
            hub.turns.list(self.id.token(), &mut self.inbox);
        }
        if let Some(message) = self.long.as_mut().filter(|_| self.aside.paused) {
            message.lapse();
        }
        self.mark_dirty(hub);
    }

    /// Has the reader look again, or makes an event of the connection's end if nothing holds that back.
    pub(crate) fn tell_end(&mut self, hub: &mut Hub) {
        hub.woken.extend(self.aside.waiters.drain(..));
        if !self.aside.keeps_end()
            && let Some(reason) = self.aside.end.take()
        {
            self.notify(hub, Notice::Disconnected(reason), 0);
        }
    }
}
