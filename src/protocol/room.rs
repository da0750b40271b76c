//! Back-pressure: whether a connection has room, and telling those who wait for that or for an outcome.

use super::conn::{Conn, InLine};
use super::event::Notice;
use super::hub::{Hub, enlist};
use super::names::{Id, Waiter};
use super::peer::Phase;
use super::state::{Protocol, find};
use super::tickets::Ticket;

/// Only this many at the front of a connection's line are woken. More would only find the room taken, and with one alone
/// a task that is slow to run would hold up the rest.
const MOST_AWAKE: usize = 16;

/// What a thread or a task waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Want {
    /// The layer above chooses whom to wake for an event.
    Event,
    Outcome(Ticket),
    /// The end of every connection.
    Quiet,
    /// Room for an operation with a message of this length.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code))]
    Room(Id, usize),
    /// Something for the reader of one connection.
    Message(Id),
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    Request,
}

impl Protocol {
    /// Has `waiter` [woken](Self::woken) when it may have what it wants, which it has just been refused. One that was
    /// woken before keeps its place in the queue.
    pub(crate) fn subscribe(&mut self, want: Want, waiter: Waiter, was_woken: bool) {
        let hub = &mut self.core.hub;
        match want {
            Want::Event => hub.turns.are_taken = true,
            Want::Request => hub.await_requests.push_back(waiter),
            Want::Message(id) => {
                find(&mut self.core.conns, id).into_iter().for_each(|conn| conn.aside.waiter = Some(waiter));
            }
            Want::Quiet => hub.awaits_quiet = Some(waiter),
            Want::Outcome(ticket) => hub.tickets.set_waiter(ticket, waiter),
            Want::Room(id, len) => {
                let Some(conn) = find(&mut self.core.conns, id) else { return };
                let line = &mut conn.crowd.waiters;
                match was_woken.then(|| line.iter_mut().find(|other| other.waiter == waiter)).flatten() {
                    Some(place) => place.is_woken = false,
                    None => line.push_back(InLine { waiter, len, is_woken: false }),
                }
                enlist(&mut hub.crowded, &mut conn.crowd.listed, id.token());
            }
        }
    }

    /// A waiter has gone, with or without what it wanted. The next in line gets its chance.
    pub(crate) fn unsubscribe(&mut self, want: Want, waiter: Waiter) {
        let (conns, hub) = (&mut self.core.conns, &mut self.core.hub);
        match want {
            Want::Event | Want::Outcome(_) => {}
            Want::Quiet => _ = hub.awaits_quiet.take_if(|other| *other == waiter),
            Want::Message(id) => _ = find(conns, id).map(|conn| conn.aside.waiter.take_if(|other| *other == waiter)),
            Want::Request => {
                hub.await_requests.retain(|&other| other != waiter);
                hub.offer_request();
            }
            Want::Room(id, _) => {
                let Some(conn) = find(conns, id) else { return };
                if let Some(at) = conn.crowd.waiters.iter().position(|other| other.waiter == waiter) {
                    conn.crowd.waiters.remove(at);
                }
                conn.offer_room(hub);
            }
        }
    }

    /// Whether an operation with a message of this length would be refused for lack of room.
    #[cfg(feature = "tokio")]
    pub(crate) fn is_full(&mut self, id: Id, len: usize) -> bool {
        find(&mut self.core.conns, id)
            .is_some_and(|conn| conn.takes_operations() && !conn.has_room(&self.core.hub, len))
    }

    /// Taking a connection's events makes room on it. Returns whether that led to one more.
    #[inline(never)]
    pub(super) fn offer_room_in_turn(&mut self) -> bool {
        let Some(conn) = self.core.conns.get_mut(self.core.hub.turns.current as usize) else { return false };
        let notices = conn.inbox.notices.len();
        conn.offer_room(&mut self.core.hub);
        conn.inbox.notices.len() != notices
    }

    /// So does whatever the others give up, which is looked at less often.
    pub(super) fn offer_room_to_all(&mut self) {
        let (conns, hub) = (&mut self.core.conns, &mut self.core.hub);
        let mut crowded = std::mem::take(&mut hub.crowded);
        crowded.retain(|&token| {
            let Some(conn) = conns.get_mut(token as usize).filter(|conn| conn.crowd.listed) else { return false };
            conn.offer_room(hub);
            let crowd = &mut conn.crowd;
            let awaits_room = crowd.refused_len.is_some() && conn.phase == Phase::Open;
            crowd.listed = crowd.told || awaits_room || !crowd.waiters.is_empty();
            // It contends until it has next to nothing in flight.
            crowd.listed |= conn.tx.held.operations > 1;
            hub.budget.set_contending(&mut crowd.contending, crowd.listed);
            crowd.listed
        });
        hub.crowded = crowded;
    }
}

impl Conn {
    pub(super) fn has_room(&self, hub: &Hub, len: usize) -> bool {
        let held = &self.tx.held;
        hub.budget.allows_operation(held)
            && hub.budget.allows_bytes(held, len)
            && self.crowd.queue_limit.is_none_or(|limit| held.bytes == 0 || held.bytes + len <= limit)
    }

    /// A call has found no room. If it is owed a `Writable` event, `len` is the length of its message.
    pub(super) fn note_full(&mut self, hub: &mut Hub, len: Option<usize>) {
        self.counters.times_full += 1;
        if self.hurry_acks() {
            self.mark_dirty(hub);
        }
        if !self.crowd.told {
            self.crowd.refused_len = self.crowd.refused_len.max(len);
        }
        hub.budget.set_contending(&mut self.crowd.contending, true);
        enlist(&mut hub.crowded, &mut self.crowd.listed, self.id.token());
    }

    /// Tells those who found the connection full that it no longer is, or has ended. Of those who wait by themselves it
    /// wakes only the first who sleeps, who passes the chance on.
    pub(super) fn offer_room(&mut self, hub: &mut Hub) {
        if !self.takes_operations() {
            // A program that pauses the connection until `Writable` would otherwise never get to its end. The pause may
            // come after the end, so the event stays owed.
            let end_is_paused = self.aside.paused && self.aside.end.is_some();
            if end_is_paused && self.wants_events && self.crowd.refused_len.take().is_some() {
                self.notify(hub, Notice::Writable, 0);
            }
            return hub.woken.extend(self.crowd.waiters.drain(..).filter(|it| !it.is_woken).map(|it| it.waiter));
        }
        if self.crowd.refused_len.is_some_and(|len| self.has_room(hub, len)) {
            (self.crowd.refused_len, self.crowd.told) = (None, true);
            self.notify(hub, Notice::Writable, 0);
        }
        let first = self.crowd.waiters.iter().take(MOST_AWAKE).position(|place| !place.is_woken);
        if let Some(at) = first.filter(|&at| self.has_room(hub, self.crowd.waiters[at].len)) {
            let place = &mut self.crowd.waiters[at];
            place.is_woken = true;
            hub.woken.push(place.waiter);
        }
    }
}
