//! Whether a connection has room for another operation, and telling the calls that wait for that.
//!
//! A call that finds no room either is owed a `Writable` event, or takes a place in the connection's line and waits there.
//!
//! A stream or a sink cannot tell that its caller has stopped polling it, so the line does not wait for one to use its turn.
//! It keeps that turn for whenever it comes back, with or without room, or faster senders could starve it. So the send
//! budget may be exceeded by one message for each.

use super::budget::{Demand, Usage};
use super::sender::{BlockedSender, QueuedSend, Sender};
use crate::error::Result;
use crate::memory::{Slot, Span};
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::{Connections, Protocol};
use crate::protocol::events::ConnectionEvent;
use crate::protocol::ids::{ConnId, PlaceInLine, Waiters};
use crate::protocol::report::Report;
use crate::protocol::state::{EndpointState, enlist};

impl Protocol {
    pub(crate) fn queue_limit(&mut self, id: ConnId) -> Result<Option<usize>> {
        Ok(self.conns.find_wanted(id)?.0.sender.blocked.queue_limit)
    }

    pub(crate) fn set_queue_limit(&mut self, id: ConnId, bytes: Option<usize>) -> Result<()> {
        let (conn, state) = self.conns.find_wanted(id)?;
        conn.sender.blocked.queue_limit = bytes;
        conn.offer_room(state);
        self.transmit_dirty();
        Ok(())
    }

    pub(crate) fn last_refused_len(&mut self, id: ConnId) -> usize {
        self.conns.find(id).map_or(0, |(conn, _)| conn.sender.blocked.last_refused_len)
    }

    /// Takes a place for an operation that queues `len` bytes. No later operation starts until it is given up.
    pub(crate) fn join_line(&mut self, id: ConnId, len: usize, may_be_absent: bool) -> PlaceInLine {
        let Some((conn, _)) = self.conns.find(id) else { return 0 };
        conn.sender.fast_send_below = 0;
        let blocked = &mut conn.sender.blocked;
        blocked.last_place += 1;
        let place = blocked.last_place;
        blocked.line.push_back(BlockedSender {
            place,
            len,
            may_be_absent,
            waiters: Waiters::new(),
            followers: Vec::new(),
        });
        place
    }

    pub(crate) fn leave_line(&mut self, id: ConnId, place: PlaceInLine) {
        let Some((conn, state)) = self.conns.find(id) else { return };
        let Some(at) = conn.sender.index_in_line(place) else { return };
        let Some(BlockedSender { followers, waiters, .. }) = conn.sender.blocked.line.remove(at) else { return };
        state.woken.extend(waiters);
        match at.checked_sub(1) {
            Some(before) => conn.sender.blocked.line[before].followers.extend(followers),
            None => conn.queue_followers(state, followers),
        }
        conn.offer_room(state);
        self.transmit_dirty();
    }
}

impl Connections {
    /// Taking a connection's events makes room on it. Returns whether that led to a `Writable` event.
    #[inline(never)]
    pub(crate) fn offer_room_to_current(&mut self) -> bool {
        self.at(self.state.events.current()).is_some_and(|(conn, state)| conn.offer_room(state))
    }

    /// Room also comes from what other connections give up, which is checked less often.
    pub(crate) fn offer_room_to_all(&mut self) {
        let mut backpressured = std::mem::take(&mut self.state.backpressured);
        backpressured.retain(|&token| {
            let Some((conn, state)) = self.at(token).filter(|(conn, _)| conn.sender.is_backpressured()) else {
                return false;
            };
            conn.offer_room(state);
            let (is_open, sender) = (conn.is_open(), &mut conn.sender);
            let blocked = &mut sender.blocked;
            let is_awaited = blocked.refused_len.is_some() && is_open || !blocked.line.is_empty();
            // It competes for a share until it has next to nothing in flight.
            blocked.is_listed = blocked.has_writable_event || is_awaited || sender.usage.operations > 1;
            if !blocked.is_listed {
                state.send_budget.set_demand(&mut sender.demand, Demand::Idle);
            }
            blocked.is_listed
        });
        self.state.backpressured = backpressured;
    }
}

impl Sender {
    #[inline]
    pub(crate) fn is_backpressured(&self) -> bool {
        self.blocked.is_listed
    }

    pub(crate) fn note_writable_taken(&mut self) {
        self.blocked.has_writable_event = false;
    }

    pub(crate) fn waiters_at(&mut self, place: PlaceInLine) -> Option<&mut Waiters> {
        self.index_in_line(place).map(|at| &mut self.blocked.line[at].waiters)
    }

    fn index_in_line(&self, place: PlaceInLine) -> Option<usize> {
        self.blocked.line.binary_search_by_key(&place, |other| other.place).ok()
    }

    /// Whether the line has moved on past this place, whose operation has yet to start.
    pub(super) fn has_kept_turn(&self, place: PlaceInLine) -> bool {
        self.index_in_line(place).is_none()
    }

    pub(super) fn has_room(&self, state: &EndpointState, len: usize) -> bool {
        self.has_room_beside(&self.usage, state, len)
    }

    fn has_room_beside(&self, usage: &Usage, state: &EndpointState, len: usize) -> bool {
        state.send_budget.allows_operation(usage, self.demand)
            && state.send_budget.allows_bytes(usage, self.demand, len)
            && self.blocked.queue_limit.is_none_or(|limit| usage.bytes == 0 || usage.bytes + len <= limit)
    }

    /// The first place in line, if an attempt from there is worth making. An idle connection's always is, since a failed
    /// attempt is what makes the connection compete for a share.
    fn place_with_room(&self, state: &EndpointState) -> Option<PlaceInLine> {
        let first = self.blocked.line.front()?;
        (self.demand == Demand::Idle || self.has_room(state, first.len)).then_some(first.place)
    }
}

impl Conn {
    /// Whether the operation at this place would be refused for now.
    pub(crate) fn must_wait(&self, state: &EndpointState, place: PlaceInLine) -> bool {
        self.lifecycle.takes_operations()
            && self.sender.index_in_line(place).is_some()
            && self.sender.place_with_room(state) != Some(place)
    }

    pub(crate) fn list_as_backpressured(&mut self, state: &mut EndpointState) {
        enlist(&mut state.backpressured, &mut self.sender.blocked.is_listed, self.id.token());
    }

    /// A call has found no room. If it is owed a `Writable` event, `len` is the bytes that it would queue.
    pub(super) fn note_full(&mut self, state: &mut EndpointState, len: Option<usize>) {
        self.counters.times_full += 1;
        if self.hurry_acks() {
            self.mark_dirty(state);
        }
        let blocked = &mut self.sender.blocked;
        blocked.last_refused_len = len.unwrap_or(blocked.last_refused_len);
        if !blocked.has_writable_event {
            blocked.refused_len = blocked.refused_len.max(len);
        }
        if self.sender.demand == Demand::Idle {
            state.send_budget.set_demand(&mut self.sender.demand, Demand::Contending);
        }
        self.list_as_backpressured(state);
    }

    /// Tells the calls that found the connection full that it no longer is, or has ended. Of those in line it wakes only
    /// the first, which wakes the next as it leaves. Returns whether it queued a `Writable` event.
    pub(crate) fn offer_room(&mut self, state: &mut EndpointState) -> bool {
        let is_writable = if self.lifecycle.takes_operations() {
            let sender = &mut self.sender;
            if sender.demand == Demand::Contending && sender.backlog.is_empty() && sender.has_room(state, 0) {
                state.send_budget.set_demand(&mut sender.demand, Demand::Flowing);
            }
            self.pass_absent_senders(state);
            let sender = &mut self.sender;
            if sender.place_with_room(state).is_some() {
                state.woken.extend(sender.blocked.line[0].waiters.drain(..));
            }
            let has_room = sender.blocked.refused_len.is_some_and(|len| sender.has_room(state, len));
            sender.blocked.has_writable_event |= has_room && sender.blocked.line.is_empty();
            has_room && sender.blocked.line.is_empty()
        } else {
            state.woken.extend(self.sender.blocked.line.drain(..).flat_map(|blocked| blocked.waiters));
            // A program that pauses the connection until `Writable` would otherwise never get to its end. It may pause
            // after the end, so the event stays owed until then.
            self.events.holds_end() && self.events.is_wanted() && self.sender.blocked.refused_len.is_some()
        };
        if is_writable {
            self.sender.blocked.refused_len = None;
            self.add_event(state, ConnectionEvent::Writable, 0);
        }
        is_writable
    }

    /// Wakes the streams and sinks whose turn has come, and takes them out of the line.
    fn pass_absent_senders(&mut self, state: &mut EndpointState) {
        while self.sender.blocked.line.front().is_some_and(|it| it.may_be_absent && self.sender.has_room(state, it.len))
            && let Some(BlockedSender { waiters, followers, .. }) = self.sender.blocked.line.pop_front()
        {
            state.woken.extend(waiters);
            self.queue_followers(state, followers);
        }
    }

    /// Takes a fed message as a follower of the last call in line, if the connection has room and those calls have only
    /// yet to run. Were each feed to wait for them, a line that has once formed would cost a wake-up for every message.
    pub(super) fn follow_line(&mut self, state: &mut EndpointState, parts: &[Span<'_>]) -> bool {
        let (sender, len) = (&mut self.sender, Span::total(parts));
        let Usage { operations, bytes } = sender.blocked.followers;
        let may_follow = !sender.blocked.line.is_empty()
            && self.lifecycle.takes_operations()
            && len <= self.peer.max_send_size
            && sender.has_room(state, bytes + len)
            && sender.has_room_beside(&Usage { operations: sender.usage.operations + operations, bytes }, state, len)
            && sender.blocked.queue_limit.is_none_or(|limit| bytes + len <= limit);
        let Some(last) = sender.blocked.line.back_mut().filter(|_| may_follow) else { return false };
        last.followers.push(state.pool.fill(parts));
        sender.blocked.followers = Usage { operations: operations + 1, bytes: bytes + len };
        self.count_sent(state, len);
        true
    }

    fn queue_followers(&mut self, state: &mut EndpointState, followers: Vec<Slot>) {
        for message in followers {
            self.sender.blocked.followers.operations -= 1;
            self.sender.blocked.followers.bytes -= message.len();
            let entry = self.backlog_entry(message.len());
            self.sender.push_backlog(state, Report::NONE, QueuedSend { message: Some(message), ..entry }, false);
            self.mark_dirty(state);
        }
    }

    /// The connection takes no more operations, so the followers need not wait for the calls in line.
    pub(crate) fn queue_all_followers(&mut self, state: &mut EndpointState) {
        let line = self.sender.blocked.line.iter_mut();
        let followers = line.flat_map(|blocked| std::mem::take(&mut blocked.followers)).collect();
        self.queue_followers(state, followers);
    }
}
