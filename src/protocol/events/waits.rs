//! What a thread or a task can wait for, whether that has come, and who is to be woken when it does.

use crate::protocol::endpoint::{Protocol, find, find_wanted};
use crate::protocol::events::tickets::Ticket;
use crate::protocol::ids::{ConnId, PlaceInLine, WaiterId, Waiters};
use crate::protocol::state::enlist;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Want {
    /// The layer above chooses whom to wake for an event.
    Event,
    Request,
    /// Something for the reader of one connection.
    Message(ConnId),
    /// Room for the operation at this place in a connection's line.
    Room(ConnId, PlaceInLine),
    /// The end of an operation's use of the program's buffer.
    Departure(Ticket),
    Outcome(Ticket),
    /// The end of one connection.
    End(ConnId),
    /// The end of every connection.
    Quiet,
}

impl Protocol {
    /// Whether an attempt at what is wanted is worth making. This takes nothing.
    pub(crate) fn is_ready(&mut self, want: Want) -> bool {
        let (conns, state) = (&mut self.core.conns, &mut self.core.state);
        match want {
            Want::Event => self.has_events(),
            Want::Request => !self.requests().is_empty() || self.core.state.failure.is_some(),
            Want::Message(id) => {
                let Ok(conn) = find_wanted(conns, id) else { return true };
                if conn.aside.messages.len() != 0 {
                    return !conn.aside.paused;
                }
                if conn.long.is_some() {
                    conn.note_reader_waits(state);
                }
                // With no reason left here, the end has been taken, or is an event.
                conn.lifecycle.end_reason.is_some()
            }
            Want::Room(id, place) => !self.must_wait(id, place),
            Want::Departure(ticket) => state.tickets.has_departed(ticket),
            Want::Outcome(ticket) => state.tickets.has_ended(ticket),
            Want::End(id) => find_wanted(conns, id).ok().is_none_or(|conn| conn.lifecycle.end_reason.is_some()),
            Want::Quiet => self.wind_down(),
        }
    }

    /// Has `waiter` [woken](Self::woken) when it may have what it wants, which it has just been refused.
    pub(crate) fn subscribe(&mut self, want: Want, waiter: WaiterId) {
        let (conns, state) = (&mut self.core.conns, &mut self.core.state);
        match want {
            Want::Event => state.turns.are_taken = true,
            Want::Request => state.await_requests.push_back(waiter),
            Want::Quiet => state.awaits_quiet = Some(waiter),
            Want::Room(id, place) => {
                let Some(conn) = find(conns, id) else { return };
                conn.crowd.waiters_at(place).into_iter().for_each(|waiters| waiters.push(waiter));
                enlist(&mut state.crowded, &mut conn.crowd.listed, id.token());
            }
            _ => self.waiters(want).into_iter().for_each(|waiters| waiters.push(waiter)),
        }
    }

    /// A waiter has gone, with or without what it wanted. The next in line gets its chance.
    pub(crate) fn unsubscribe(&mut self, want: Want, waiter: WaiterId) {
        let state = &mut self.core.state;
        match want {
            Want::Quiet => _ = state.awaits_quiet.take_if(|other| *other == waiter),
            Want::Request => {
                state.await_requests.retain(|&other| other != waiter);
                state.offer_request();
            }
            _ => self.waiters(want).into_iter().for_each(|waiters| waiters.retain(|other| *other != waiter)),
        }
    }

    /// The list of those who want something that wakes them all.
    fn waiters(&mut self, want: Want) -> Option<&mut Waiters> {
        match want {
            Want::Message(id) => Some(&mut find(&mut self.core.conns, id)?.aside.waiters),
            Want::End(id) => Some(&mut find(&mut self.core.conns, id)?.lifecycle.await_end),
            Want::Departure(ticket) | Want::Outcome(ticket) => self.core.state.tickets.waiters(ticket),
            Want::Room(id, place) => find(&mut self.core.conns, id)?.crowd.waiters_at(place),
            Want::Event | Want::Request | Want::Quiet => None,
        }
    }
}
