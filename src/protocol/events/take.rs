//! Giving the program its next event.

use std::time::Instant;

use super::event::{ConnectionEvent, EndpointEvent, FastEvent, NextEvent};
use super::queue::StampedEvent;
use super::scheduler::{NOBODY, QueuedEvent, TURN};
use crate::error::{Error, Result};
use crate::link::Token;
use crate::memory::Slot;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::{Connections, Protocol};
use crate::protocol::open::PeerRequest;
use crate::protocol::report::Fault;
use crate::protocol::state::EndpointState;

impl Protocol {
    #[inline(always)]
    pub(crate) fn has_events(&self) -> bool {
        self.conns.state.events.has_later_events() || self.conns.current_has_events()
    }

    #[inline]
    pub(crate) fn current_connection(&self) -> Token {
        self.conns.state.events.current
    }

    /// Whether so many events have been taken that a round of progress must come before the next.
    #[inline]
    pub(crate) fn turn_is_over(&self) -> bool {
        self.conns.state.events.left_in_turn == 0
    }

    /// There are no events, so the first connection to get one starts a whole turn.
    #[inline]
    pub(crate) fn renew_turn(&mut self) {
        let state = &mut self.conns.state;
        // A connection that was full stays the current one, so that the next round offers it room.
        if state.backpressured.is_empty() {
            state.events.current = NOBODY;
        }
        state.events.left_in_turn = TURN;
    }

    /// The messages that have come since we last sent one, or sent the acks that we owed.
    #[inline]
    pub(crate) fn messages_since_outgoing(&self) -> u64 {
        self.conns.state.events.messages_since_outgoing()
    }

    /// Takes the next event if it is a message or a success of the current connection. It calls no function.
    #[inline(always)]
    pub(crate) fn take_fast(&mut self) -> FastEvent {
        let Some((conn, state)) = self.conns.at(self.conns.state.events.current) else { return FastEvent::Other };
        if state.events.left_in_turn <= state.events.fast_path_above {
            return FastEvent::Other;
        }
        debug_assert!(state.events.endpoint_events.is_empty());
        let event = match conn.events.next_other() {
            Some(&StampedEvent { event: ConnectionEvent::Sent, context, .. }) => {
                conn.events.others.remove_first();
                conn.release_operation(state, None);
                FastEvent::Sent(context)
            }
            None if conn.events.messages.first_len().is_none_or(|len| conn.receiver.can_take_without_review(len)) => {
                match conn.take_message(state) {
                    Some(message) => FastEvent::Recv(message),
                    None if state.events.scheduled.is_empty() => return FastEvent::Nothing,
                    None => return FastEvent::Other,
                }
            }
            _ => return FastEvent::Other,
        };
        state.events.left_in_turn -= 1;
        event
    }

    /// Takes the next event, whatever it is. Its connection can be [described](Self::describe) until the next round.
    pub(crate) fn take(&mut self) -> Option<NextEvent<Token>> {
        let Connections { table, state: EndpointState { events, now, .. }, .. } = &mut self.conns;
        events.are_taken = true;
        events.taken_at = Some(*now);
        let turn_is_over = events.left_in_turn == 0;
        events.left_in_turn = if turn_is_over { TURN } else { events.left_in_turn } - 1;
        let next_stamp = |token: &Token| table.get(*token as usize)?.events.next_stamp();
        // A connection that had run out of events must not go before one that got its event first.
        let newcomer = events.scheduled.front().filter(|_| events.fast_path_above != 0).and_then(next_stamp);
        if turn_is_over || next_stamp(&events.current).is_none_or(|ours| newcomer.is_some_and(|theirs| theirs < ours)) {
            self.conns.pass_turn();
        }
        let endpoint_event = self.conns.take_endpoint_event();
        let events = &mut self.conns.state.events;
        events.fast_path_above = if events.endpoint_events.is_empty() { 0 } else { u32::MAX };
        if let Some(event) = endpoint_event {
            return Some(NextEvent::Endpoint(event));
        }
        events.overtakings += 1;
        let (conn, state) = self.conns.at(self.conns.state.events.current)?;
        conn.take_event(state)
    }

    /// Makes `event` the next event.
    pub(crate) fn give_back(&mut self, event: Box<dyn std::any::Any + Send>) {
        let (events, event) = (&mut self.conns.state.events, EndpointEvent::Returned(event));
        events.endpoint_events.push_front(QueuedEvent { stamp: 0, waits_until: 0, event });
        events.fast_path_above = u32::MAX;
    }

    /// Takes the oldest request to connect. From the first call on, requests are no longer events.
    pub(crate) fn take_request(&mut self) -> Option<Result<Box<PeerRequest>>> {
        let state = &mut self.conns.state;
        state.events.requests().pop_front().map(Ok).or_else(|| state.end_of_requests().map(Err))
    }

    pub(crate) fn wake(&mut self, context: u64) -> Result<()> {
        let state = &mut self.conns.state;
        if state.untaken_wakes >= state.settings.max_operations {
            let reason = "too many Wake events wait: take them, or raise max_operations".into();
            return Err(Error::Exhausted { action: "queue a Wake event".into(), reason });
        }
        state.untaken_wakes += 1;
        state.events.add_endpoint_event(EndpointEvent::Wake(context));
        Ok(())
    }

    pub(crate) fn wake_at(&mut self, time: Option<Instant>, context: u64) {
        self.conns.state.timed_wake = time.map(|time| (time, context));
    }
}

impl Connections {
    #[inline(always)]
    pub(crate) fn current_has_events(&self) -> bool {
        self.table.get(self.state.events.current as usize).is_some_and(|conn| !conn.events.is_empty())
    }

    fn pass_turn(&mut self) {
        if let Some((conn, state)) = self.at(self.state.events.current) {
            if conn.sender.is_backpressured() {
                conn.offer_room(state);
            }
            if state.events.scheduled.is_empty() {
                return;
            }
            if !conn.events.is_empty() {
                state.events.schedule_last(conn.id.token(), &mut conn.events.is_scheduled);
            }
        }
        self.state.events.current = self.state.events.scheduled.pop_front().unwrap_or(NOBODY);
        if let Some((conn, _)) = self.at(self.state.events.current) {
            conn.events.is_scheduled = false;
        }
    }

    /// Takes the first of the endpoint's events if no connection has an earlier one, or it has waited long enough.
    fn take_endpoint_event(&mut self) -> Option<EndpointEvent> {
        let events = &mut self.state.events;
        let &QueuedEvent { stamp, waits_until, .. } = events.endpoint_events.front()?;
        if events.overtakings < waits_until {
            let next_stamp = |token: &Token| self.table.get(*token as usize)?.events.next_stamp();
            let mut candidates = [events.awaited, events.current].into_iter().chain(events.scheduled.iter().copied());
            let earlier = candidates.find(|token| next_stamp(token).is_some_and(|theirs| theirs < stamp));
            events.awaited = earlier.unwrap_or(NOBODY);
            if earlier.is_some() {
                return None;
            }
        }
        let event = events.endpoint_events.pop_front()?.event;
        match event {
            EndpointEvent::Wake(_) => self.state.untaken_wakes -= 1,
            EndpointEvent::ConnectFailed(..) => self.state.unreported_connects -= 1,
            _ => {}
        }
        Some(event)
    }
}

impl Conn {
    #[inline(always)]
    pub(crate) fn add_event(&mut self, state: &mut EndpointState, event: ConnectionEvent, context: u64) {
        self.events.add(&mut state.events, self.id.token(), event, context);
    }

    #[inline(always)]
    fn take_message(&mut self, state: &mut EndpointState) -> Option<Slot> {
        let message = self.events.messages.pop()?;
        self.note_taken(state, &message);
        Some(message)
    }

    fn take_event(&mut self, state: &mut EndpointState) -> Option<NextEvent<Token>> {
        let token = self.id.token();
        let Some(&StampedEvent { event, context, .. }) = self.events.next_other() else {
            return self.take_message(state).map(|message| NextEvent::Recv(token, message));
        };
        self.events.others.remove_first();
        match event {
            ConnectionEvent::Sent => self.release_operation(state, None),
            ConnectionEvent::SendFailed(fault) => {
                if self.events.is_wanted && !matches!(fault, Fault::Rma(_)) {
                    self.sender.note_loss_reported();
                }
                self.release_operation(state, Some(fault));
            }
            ConnectionEvent::Connected => state.unreported_connects -= 1,
            ConnectionEvent::Writable => self.sender.note_writable_taken(),
            ConnectionEvent::Disconnected(_) | ConnectionEvent::Finished => self.drop_events(state),
            ConnectionEvent::KeepaliveTimedOut => _ = self.deadlines.take_lapsed_keepalive(),
            ConnectionEvent::Accepted => {}
        }
        Some(NextEvent::Connection(token, event, context))
    }

    /// The program wants no more of the connection's events, not even those that wait.
    pub(crate) fn drop_events(&mut self, state: &mut EndpointState) {
        self.events.is_wanted = false;
        self.forget_posted_buffer();
        state.woken.extend(self.events.held.readers.drain(..).chain(self.events.end_waiters.drain(..)));
        while let Some(message) = self.events.held.messages.pop() {
            self.note_taken(state, &message);
            state.pool.put(message);
        }
        while let Some(event) = self.take_event(state) {
            if let NextEvent::Recv(_, message) = event {
                state.pool.put(message);
            }
        }
        state.events.unschedule(self.id.token(), &mut self.events.is_scheduled);
        self.mark_dirty(state);
    }
}
