//! Back-pressure: whether a connection has room, and telling those who wait for that.

use crate::protocol::conn::{BlockedSenders, Conn, InLine};
use crate::protocol::endpoint::{Protocol, find};
use crate::protocol::events::event::ConnectionEvent;
use crate::protocol::ids::{ConnId, PlaceInLine, Waiters};
use crate::protocol::open::peer::Phase;
use crate::protocol::send::budget::Demand;
use crate::protocol::state::{EndpointState, enlist};

impl Protocol {
    /// Taking a connection's events makes room on it. Returns whether that led to one more.
    #[inline(never)]
    pub(crate) fn offer_room_in_turn(&mut self) -> bool {
        let Some(conn) = self.core.conns.get_mut(self.core.state.turns.current as usize) else { return false };
        let notices = conn.inbox.notices.len();
        conn.offer_room(&mut self.core.state);
        conn.inbox.notices.len() != notices
    }

    /// So does whatever the others give up, which is looked at less often.
    pub(crate) fn offer_room_to_all(&mut self) {
        let (conns, state) = (&mut self.core.conns, &mut self.core.state);
        let mut crowded = std::mem::take(&mut state.crowded);
        crowded.retain(|&token| {
            let Some(conn) = conns.get_mut(token as usize).filter(|conn| conn.crowd.listed) else { return false };
            conn.offer_room(state);
            let crowd = &mut conn.crowd;
            let awaits_room = crowd.refused_len.is_some() && conn.phase == Phase::Open;
            crowd.listed = crowd.told || awaits_room || !crowd.waiters.is_empty();
            // It contends until it has next to nothing in flight.
            crowd.listed |= conn.sender.held.operations > 1;
            if !crowd.listed {
                state.send_budget.set_demand(&mut conn.sender.demand, Demand::Resting);
            }
            crowd.listed
        });
        state.crowded = crowded;
    }

    /// Takes a place for an operation with a message of `len` bytes. No later one starts until it is given up.
    pub(crate) fn join_line(&mut self, id: ConnId, len: usize) -> PlaceInLine {
        let Some(conn) = find(&mut self.core.conns, id) else { return 0 };
        (conn.crowd.next_place, conn.sender.direct_below) = (conn.crowd.next_place + 1, 0);
        conn.crowd.waiters.push_back(InLine {
            place: conn.crowd.next_place,
            len,
            waiter: Waiters::new(),
            followers: Vec::new(),
        });
        conn.crowd.next_place
    }

    pub(crate) fn leave_line(&mut self, id: ConnId, place: PlaceInLine) {
        let Some(conn) = find(&mut self.core.conns, id) else { return };
        let Some(at) = conn.crowd.position(place) else { return };
        let Some(InLine { followers, waiter, .. }) = conn.crowd.waiters.remove(at) else { return };
        self.core.state.woken.extend(waiter);
        match at.checked_sub(1) {
            Some(before) => conn.crowd.waiters[before].followers.extend(followers),
            None => conn.queue_followers(&mut self.core.state, followers),
        }
        conn.offer_room(&mut self.core.state);
        self.pump_dirty();
    }

    /// Whether the operation at this place would be refused for now.
    pub(crate) fn must_wait(&mut self, id: ConnId, place: PlaceInLine) -> bool {
        let conn = find(&mut self.core.conns, id).filter(|conn| conn.takes_operations());
        let conn = conn.filter(|conn| conn.crowd.position(place).is_some());
        conn.is_some_and(|conn| conn.place_with_room(&self.core.state) != Some(place))
    }
}

impl BlockedSenders {
    fn position(&self, place: PlaceInLine) -> Option<usize> {
        self.waiters.binary_search_by_key(&place, |other| other.place).ok()
    }

    pub(crate) fn waiters_at(&mut self, place: PlaceInLine) -> Option<&mut Waiters> {
        self.position(place).map(|at| &mut self.waiters[at].waiter)
    }
}

impl Conn {
    /// The first place in line, if an attempt from there is worth making. One that fails makes the connection contend.
    fn place_with_room(&self, state: &EndpointState) -> Option<PlaceInLine> {
        let first = self.crowd.waiters.front()?;
        (self.sender.demand == Demand::Resting || self.has_room(state, first.len)).then_some(first.place)
    }

    pub(crate) fn has_room(&self, state: &EndpointState, len: usize) -> bool {
        let held = &self.sender.held;
        state.send_budget.allows_operation(held, self.sender.demand)
            && state.send_budget.allows_bytes(held, self.sender.demand, len)
            && self.crowd.queue_limit.is_none_or(|limit| held.bytes == 0 || held.bytes + len <= limit)
    }

    /// A call has found no room. If it is owed a `Writable` event, `len` is the length of its message.
    pub(crate) fn note_full(&mut self, state: &mut EndpointState, len: Option<usize>) {
        self.counters.times_full += 1;
        if self.hurry_acks() {
            self.mark_dirty(state);
        }
        if !self.crowd.told {
            self.crowd.refused_len = self.crowd.refused_len.max(len);
        }
        if self.sender.demand == Demand::Resting {
            state.send_budget.set_demand(&mut self.sender.demand, Demand::Full);
        }
        enlist(&mut state.crowded, &mut self.crowd.listed, self.id.token());
    }

    /// Tells those who found the connection full that it no longer is, or has ended. Of those who wait by themselves it
    /// wakes only the first, who passes the chance on.
    pub(crate) fn offer_room(&mut self, state: &mut EndpointState) {
        if !self.takes_operations() {
            // A program that leaves the connection's messages aside until `Writable` would otherwise never get to its end.
            // It may do so after the end, so the event stays owed.
            if self.aside.end.is_some() && self.wants_events && self.crowd.refused_len.take().is_some() {
                self.notify(state, ConnectionEvent::Writable, 0);
            }
            return state.woken.extend(self.crowd.waiters.drain(..).flat_map(|other| other.waiter));
        }
        if self.sender.demand == Demand::Full && self.sender.backlog.is_empty() && self.has_room(state, 0) {
            state.send_budget.set_demand(&mut self.sender.demand, Demand::Flowing);
        }
        if self.place_with_room(state).is_some() {
            state.woken.extend(self.crowd.waiters[0].waiter.drain(..));
        } else if self.crowd.waiters.is_empty() && self.crowd.refused_len.is_some_and(|len| self.has_room(state, len)) {
            (self.crowd.refused_len, self.crowd.told) = (None, true);
            self.notify(state, ConnectionEvent::Writable, 0);
        }
    }
}
