//! Giving the program its next event.

use crate::link::Token;
use crate::memory::Slot;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::Protocol;
use crate::protocol::events::event::{ConnectionEvent, EndpointEvent, NextEvent};
use crate::protocol::events::queue::Stamped;
use crate::protocol::events::scheduler::{NOBODY, Queued, TURN};
use crate::protocol::ids::Fault;
use crate::protocol::state::EndpointState;

/// What the quick way to an event finds.
pub(crate) enum FastEvent {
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
        let turns = &self.core.state.turns;
        !turns.ready.is_empty()
            || !turns.general.is_empty()
            || self.core.conns.get(turns.current as usize).is_some_and(|conn| !conn.inbox.is_empty())
    }

    #[inline(always)]
    pub(crate) fn current_connection(&self) -> Token {
        self.core.state.turns.current
    }

    /// Takes the next event, if it is a plain one of the connection whose turn it is. It makes no calls.
    #[inline(always)]
    pub(crate) fn take_fast(&mut self) -> FastEvent {
        let state = &mut self.core.state;
        let Some(conn) = self.core.conns.get_mut(state.turns.current as usize) else { return FastEvent::Other };
        if state.turns.left <= state.turns.floor {
            return FastEvent::Other;
        }
        let plain = match conn.inbox.next_notice() {
            Some(&Stamped { notice: ConnectionEvent::Sent, context, .. }) => {
                conn.inbox.notices.advance();
                conn.reported(state, None);
                FastEvent::Sent(context)
            }
            None if conn.inbox.messages.first_len().is_none_or(|len| conn.credit.is_far_from_review(len)) => {
                match conn.take_message(state) {
                    Some(message) => FastEvent::Recv(message),
                    None if state.turns.ready.is_empty() => return FastEvent::Nothing,
                    None => return FastEvent::Other,
                }
            }
            _ => return FastEvent::Other,
        };
        state.turns.left -= 1;
        plain
    }

    /// Takes the next event, whatever it is. Its connection can be [described](Self::describe) until the next round.
    pub(crate) fn take(&mut self) -> Option<NextEvent<Token>> {
        let EndpointState { turns, now, .. } = &mut self.core.state;
        (turns.are_taken, turns.taken_at) = (true, Some(*now));
        let turn_is_over = turns.left == 0;
        turns.left = if turn_is_over { TURN } else { turns.left } - 1;
        let next_stamp = |token: &Token| self.core.conns.get(*token as usize)?.inbox.next_stamp();
        // A connection that had run out of events has no claim to go before one that got its own first.
        let newcomer = turns.ready.front().filter(|_| turns.floor != 0).and_then(next_stamp);
        if turn_is_over || next_stamp(&turns.current).is_none_or(|ours| newcomer.is_some_and(|theirs| theirs < ours)) {
            self.pass_turn();
        }
        let general = !self.core.state.turns.general.is_empty() && self.general_event_may_go();
        let state = &mut self.core.state;
        let general = general.then(|| state.turns.general.pop_front()).flatten();
        state.turns.overtakings += u64::from(general.is_none());
        state.turns.floor = if state.turns.general.is_empty() { 0 } else { u32::MAX };
        if let Some(Queued { event, .. }) = general {
            state.wakes -= usize::from(matches!(event, EndpointEvent::Wake(_)));
            state.connects -= usize::from(matches!(event, EndpointEvent::ConnectFailed(..)));
            return Some(NextEvent::Endpoint(event));
        }
        let token = state.turns.current;
        self.core.conns.get_mut(token as usize)?.take_event(state)
    }

    /// Makes `event` the next event.
    pub(crate) fn give_back(&mut self, event: Box<dyn std::any::Any + Send>) {
        let turns = &mut self.core.state.turns;
        turns.general.push_front(Queued { stamp: 0, waits_until: 0, event: EndpointEvent::Returned(event) });
        turns.floor = u32::MAX;
    }

    fn pass_turn(&mut self) {
        let state = &mut self.core.state;
        if let Some(conn) = self.core.conns.get_mut(state.turns.current as usize) {
            if conn.crowd.listed {
                conn.offer_room(state);
            }
            if state.turns.ready.is_empty() {
                return;
            }
            if !conn.inbox.is_empty() {
                state.turns.add_ready(conn.id.token(), &mut conn.inbox);
            }
        }
        state.turns.current = state.turns.ready.pop_front().unwrap_or(NOBODY);
        if let Some(conn) = self.core.conns.get_mut(state.turns.current as usize) {
            conn.inbox.is_ready = false;
        }
    }

    /// Whether no connection has an event from before the first general one, or that has waited long enough.
    fn general_event_may_go(&mut self) -> bool {
        let (conns, turns) = (&self.core.conns, &mut self.core.state.turns);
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
    fn take_message(&mut self, state: &mut EndpointState) -> Option<Slot> {
        let message = self.inbox.messages.pop()?;
        self.note_taken(state, &message);
        Some(message)
    }

    fn take_event(&mut self, state: &mut EndpointState) -> Option<NextEvent<Token>> {
        let token = self.id.token();
        let Some(&Stamped { notice, context, .. }) = self.inbox.next_notice() else {
            return self.take_message(state).map(|message| NextEvent::Recv(token, message));
        };
        self.inbox.notices.advance();
        match notice {
            ConnectionEvent::Sent => self.reported(state, None),
            ConnectionEvent::SendFailed(fault) => {
                self.sender.untold_losses -= u64::from(self.wants_events && !matches!(fault, Fault::Rma(_)));
                self.reported(state, Some(fault));
            }
            ConnectionEvent::Connected => state.connects -= 1,
            ConnectionEvent::Writable => self.crowd.told = false,
            ConnectionEvent::Disconnected(_) | ConnectionEvent::Finished => self.drop_events(state),
            ConnectionEvent::KeepaliveTimedOut => self.lifecycle.lapsed_keepalive = None,
            ConnectionEvent::Accepted => {}
        }
        Some(NextEvent::Connection(token, notice, context))
    }

    /// The program wants no more of its events, not even those that wait.
    pub(crate) fn drop_events(&mut self, state: &mut EndpointState) {
        self.wants_events = false;
        state.woken.extend(self.aside.waiters.drain(..).chain(self.lifecycle.await_end.drain(..)));
        while let Some(message) = self.aside.messages.pop() {
            self.note_taken(state, &message);
            state.pool.put(message);
        }
        while let Some(event) = self.take_event(state) {
            if let NextEvent::Recv(_, message) = event {
                state.pool.put(message);
            }
        }
        state.turns.unlist(self.id.token(), &mut self.inbox);
        self.mark_dirty(state);
    }
}
