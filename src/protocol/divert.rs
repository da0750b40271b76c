//! Taking one connection's messages, or the requests to connect, out of the stream of events.

use super::aside::Aside;
use super::conn::Conn;
use super::event::Notice;
use super::hub::Hub;
use super::inbox::Stamped;
use super::names::Id;
use super::peer::{Peer, Phase};
use super::state::{Protocol, find_wanted};
use super::turns::TURN;
use super::wire::FLOOR;
use crate::error::{DisconnectReason, Error, Result};
use crate::memory::Slot;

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

    /// The reader must not call this again once it has had the end.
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
}

#[cfg(feature = "tokio")]
impl Protocol {
    /// Takes the oldest request to connect. From the first call on, requests are no longer events.
    pub(crate) fn take_request(&mut self) -> Option<Result<Box<super::Request>>> {
        use super::event::General;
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
        turns.requests.as_mut()?.pop_front().map(Ok).or_else(|| self.core.hub.failure.clone().map(Err))
    }

    /// The connections whose readers left something behind, in a program that has never asked for an event. Unless `all`
    /// that have ended are wanted, it is only those that are in somebody's way.
    pub(crate) fn forsaken(&self, all: bool) -> Vec<Id> {
        let turns = &self.core.hub.turns;
        if turns.are_taken {
            return Vec::new();
        }
        let conns = turns.ready.iter().chain([&turns.current]).filter_map(|&token| self.core.conns.get(token as usize));
        let is_forsaken = |conn: &&Conn| conn.is_left_in_the_way() || all && conn.is_left_and_ended();
        conns.filter(is_forsaken).map(|conn| conn.id).collect()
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
    pub(super) fn tell_end(&mut self, hub: &mut Hub) {
        hub.woken.extend(self.aside.waiter.take());
        if !self.aside.keeps_end()
            && let Some(reason) = self.aside.end.take()
        {
            self.notify(hub, Notice::Disconnected(reason), 0);
        }
        self.report_if_in_the_way(hub);
    }

    fn is_left_and_ended(&self) -> bool {
        let end_is_told = self.aside.end.is_none() && self.rma.untold_end.is_none();
        self.phase == Phase::Ended && self.aside.had_reader && end_is_told
    }

    /// Whether its reader has gone, and what that left holds much memory or keeps the peer from closing.
    fn is_left_in_the_way(&self) -> bool {
        let holds_up_close = self.aside.had_reader && !self.aside.is_used() && self.life.peer_leaving;
        holds_up_close && self.credit.peer_is_blocked || self.is_left_and_ended() && self.credit.unread() > FLOOR
    }

    /// Wakes the task that takes requests, which clears such a connection away if nobody will take its events.
    pub(super) fn report_if_in_the_way(&self, hub: &mut Hub) {
        if self.is_left_in_the_way() {
            hub.woken.extend(hub.await_requests.pop_front());
        }
    }
}
