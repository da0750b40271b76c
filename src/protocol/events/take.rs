//! Giving the program its next event.

use crate::link::Token;
use crate::memory::Slot;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::Protocol;
use crate::protocol::events::event::{Event, General, Notice};
use crate::protocol::events::queue::Stamped;
use crate::protocol::events::scheduler::{NOBODY, Queued, TURN};
use crate::protocol::ids::Fault;
use crate::protocol::state::Hub;

/// What the quick way to an event finds.
pub(crate) enum Plain {
    Recv(Slot),
    /// A success, with its context.
    Sent(u64),
    /// No event waits.
    Nothing,
    /// It takes [`Protocol::take`] to tell.
    Other,
}

impl Protocol {
    #[inline(always)]
    pub(crate) fn has_events(&self) -> bool {
        let turns = &self.core.hub.turns;
        !turns.ready.is_empty()
            || !turns.general.is_empty()
            || self.core.conns.get(turns.current as usize).is_some_and(|conn| !conn.inbox.is_empty())
    }

    #[inline(always)]
    pub(crate) fn whose_turn(&self) -> Token {
        self.core.hub.turns.current
    }

    /// Takes the next event, if it is a plain one of the connection whose turn it is. It makes no calls.
    #[inline(always)]
    pub(crate) fn take_plain(&mut self) -> Plain {
        let hub = &mut self.core.hub;
        let Some(conn) = self.core.conns.get_mut(hub.turns.current as usize) else { return Plain::Other };
        if hub.turns.left <= hub.turns.floor {
            return Plain::Other;
        }
        let plain = match conn.inbox.next_notice() {
            Some(&Stamped { notice: Notice::Sent, context, .. }) => {
                conn.inbox.notices.advance();
                conn.reported(hub, None);
                Plain::Sent(context)
            }
            None if conn.inbox.messages.first_len().is_none_or(|len| conn.credit.is_far_from_review(len)) => {
                match conn.take_message(hub) {
                    Some(message) => Plain::Recv(message),
                    None if hub.turns.ready.is_empty() => return Plain::Nothing,
                    None => return Plain::Other,
                }
            }
            _ => return Plain::Other,
        };
        hub.turns.left -= 1;
        plain
    }

    /// Takes the next event, whatever it is. Its connection can be [described](Self::describe) until the next round.
    pub(crate) fn take(&mut self) -> Option<Event<Token>> {
        let Hub { turns, now, .. } = &mut self.core.hub;
        (turns.are_taken, turns.taken_at) = (true, Some(*now));
        let turn_is_over = turns.left == 0;
        turns.left = if turn_is_over { TURN } else { turns.left } - 1;
        let next_stamp = |token: &Token| self.core.conns.get(*token as usize)?.inbox.next_stamp();
        // A connection that had run out of events has no claim to go before one that got its own first.
        let newcomer = turns.ready.front().filter(|_| turns.floor != 0).and_then(next_stamp);
        if turn_is_over || next_stamp(&turns.current).is_none_or(|ours| newcomer.is_some_and(|theirs| theirs < ours)) {
            self.pass_turn();
        }
        let general = !self.core.hub.turns.general.is_empty() && self.general_event_may_go();
        let hub = &mut self.core.hub;
        let general = general.then(|| hub.turns.general.pop_front()).flatten();
        hub.turns.overtakings += u64::from(general.is_none());
        hub.turns.floor = if hub.turns.general.is_empty() { 0 } else { u32::MAX };
        if let Some(Queued { event, .. }) = general {
            hub.wakes -= usize::from(matches!(event, General::Wake(_)));
            hub.connects -= usize::from(matches!(event, General::ConnectFailed(..)));
            return Some(Event::General(event));
        }
        let token = hub.turns.current;
        self.core.conns.get_mut(token as usize)?.take_event(hub)
    }

    /// Makes `event` the next event.
    pub(crate) fn give_back(&mut self, event: Box<dyn std::any::Any + Send>) {
        let turns = &mut self.core.hub.turns;
        turns.general.push_front(Queued { stamp: 0, waits_until: 0, event: General::Returned(event) });
        turns.floor = u32::MAX;
    }

    fn pass_turn(&mut self) {
        let hub = &mut self.core.hub;
        if let Some(conn) = self.core.conns.get_mut(hub.turns.current as usize) {
            if conn.crowd.listed {
                conn.offer_room(hub);
            }
            if hub.turns.ready.is_empty() {
                return;
            }
            if !conn.inbox.is_empty() {
                hub.turns.add_ready(conn.id.token(), &mut conn.inbox);
            }
        }
        hub.turns.current = hub.turns.ready.pop_front().unwrap_or(NOBODY);
        if let Some(conn) = self.core.conns.get_mut(hub.turns.current as usize) {
            conn.inbox.is_ready = false;
        }
    }

    /// Whether no connection has an event from before the first general one, or that has waited long enough.
    fn general_event_may_go(&mut self) -> bool {
        let (conns, turns) = (&self.core.conns, &mut self.core.hub.turns);
        let Queued { stamp, waits_until, .. } = turns.general[0];
        if turns.overtakings >= waits_until {
            return true;
        }
        let next_stamp = |token: &Token| conns.get(*token as usize)?.inbox.next_stamp();
        let is_earlier = |token: &Token| next_stamp(token).is_some_and(|theirs| theirs < stamp);
        let awaited = [turns.awaited, turns.current].into_iter().chain(turns.ready.iter().copied()).find(is_earlier);
        turns.awaited = awaited.unwrap_or(NOBODY);
        awaited.is_none()
    }
}

impl Conn {
    #[inline(always)]
    fn take_message(&mut self, hub: &mut Hub) -> Option<Slot> {
        let message = self.inbox.messages.pop()?;
        self.note_taken(hub, &message);
        Some(message)
    }

    fn take_event(&mut self, hub: &mut Hub) -> Option<Event<Token>> {
        let token = self.id.token();
        let Some(&Stamped { notice, context, .. }) = self.inbox.next_notice() else {
            return self.take_message(hub).map(|message| Event::Recv(token, message));
        };
        self.inbox.notices.advance();
        match notice {
            Notice::Sent => self.reported(hub, None),
            Notice::SendFailed(fault) => {
                self.tx.untold_losses -= u64::from(self.wants_events && !matches!(fault, Fault::Rma(_)));
                self.reported(hub, Some(fault));
            }
            Notice::Connected => hub.connects -= 1,
            Notice::Writable => self.crowd.told = false,
            Notice::Disconnected(_) | Notice::Finished => self.drop_events(hub),
            Notice::KeepaliveTimedOut => self.life.lapsed_keepalive = None,
            Notice::Accepted => {}
        }
        Some(Event::Notice(token, notice, context))
    }

    /// The program wants no more of its events, not even those that wait.
    pub(crate) fn drop_events(&mut self, hub: &mut Hub) {
        self.wants_events = false;
        hub.woken.extend(self.aside.waiters.drain(..).chain(self.life.await_end.drain(..)));
        while let Some(message) = self.aside.messages.pop() {
            self.note_taken(hub, &message);
            hub.pool.put(message);
        }
        while let Some(event) = self.take_event(hub) {
            if let Event::Recv(_, message) = event {
                hub.pool.put(message);
            }
        }
        hub.turns.unlist(self.id.token(), &mut self.inbox);
        self.mark_dirty(hub);
    }
}
