//! What a thread or a task can wait for, whether that has come, and who is to be woken when it does.

use super::tickets::{Holder, Outcome};
use crate::error::{Error, Result};
use crate::protocol::endpoint::Protocol;
use crate::protocol::ids::{ConnId, PlaceInLine, Ticket, WaiterId, Waiters};
use crate::protocol::report::Report;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Want {
    /// The runtime chooses whom to wake for an event.
    Event,
    /// A request to connect.
    Request,
    /// A message or the end, for a connection's inbox.
    Message(ConnId),
    /// Room for the operation at this place in a connection's line.
    Room(ConnId, PlaceInLine),
    /// The end of an operation's use of the program's buffer.
    BufferFreed(Ticket),
    Outcome(Ticket),
    /// The end of one connection.
    End(ConnId),
    /// The end of every connection.
    AllEnded,
}

impl Protocol {
    /// Whether an attempt at what is wanted is worth making. This takes nothing.
    pub(crate) fn is_ready(&mut self, want: Want) -> bool {
        let state = &mut self.conns.state;
        match want {
            Want::Event => self.has_events(),
            Want::Request => !state.events.requests().is_empty() || state.end_of_requests().is_some(),
            Want::Message(id) => {
                let Ok((conn, state)) = self.conns.find_wanted(id) else { return true };
                if conn.events.held.messages.len() != 0 {
                    return !conn.events.is_paused();
                }
                conn.note_reader_waits(state);
                conn.events.end_reason.is_some()
            }
            Want::Room(id, place) => self.conns.find(id).is_none_or(|(conn, state)| !conn.must_wait(state, place)),
            Want::BufferFreed(ticket) => state.tickets.has_freed_buffer(ticket),
            Want::Outcome(ticket) => state.tickets.has_ended(ticket),
            Want::End(id) => !self.is_wanted(id) || self.end_reason(id).is_some(),
            Want::AllEnded => self.disconnect_all(),
        }
    }

    /// Has `waiter` [woken](Self::woken) when it may have what it wants, which it has just been refused.
    pub(crate) fn subscribe(&mut self, want: Want, waiter: WaiterId) {
        let state = &mut self.conns.state;
        match want {
            Want::Event => state.events.are_taken = true,
            Want::Request => state.acceptors.push_back(waiter),
            Want::AllEnded => state.closer = Some(waiter),
            Want::Room(id, _) => {
                if let Some((conn, state)) = self.conns.find(id) {
                    conn.list_as_backpressured(state);
                }
            }
            _ => {}
        }
        if let Some(waiters) = self.waiters(want) {
            waiters.push(waiter);
        }
    }

    /// A waiter has gone, with or without what it wanted. The next in line gets its chance.
    pub(crate) fn unsubscribe(&mut self, want: Want, waiter: WaiterId) {
        let state = &mut self.conns.state;
        state.closer.take_if(|other| *other == waiter);
        if want == Want::Request {
            state.acceptors.retain(|&other| other != waiter);
            state.wake_acceptor();
        }
        if let Some(waiters) = self.waiters(want) {
            waiters.retain(|other| *other != waiter);
        }
    }

    /// The list of those who want something that wakes them all.
    fn waiters(&mut self, want: Want) -> Option<&mut Waiters> {
        match want {
            Want::Message(id) => Some(&mut self.conns.find(id)?.0.events.held.readers),
            Want::End(id) => Some(&mut self.conns.find(id)?.0.events.end_waiters),
            Want::Room(id, place) => self.conns.find(id)?.0.sender.waiters_at(place),
            Want::BufferFreed(ticket) | Want::Outcome(ticket) => self.conns.state.tickets.waiters(ticket),
            Want::Event | Want::Request | Want::AllEnded => None,
        }
    }

    /// Starts an operation whose outcome goes to a ticket.
    pub(crate) fn with_ticket<T>(
        &mut self,
        holder: Holder,
        start: impl FnOnce(&mut Self, Report) -> Result<T>,
    ) -> Result<(Ticket, T)> {
        let ticket = self.conns.state.tickets.issue(holder);
        let started = start(self, Report::ticket(ticket)).inspect_err(|_| self.conns.state.tickets.cancel(ticket))?;
        Ok((ticket, started))
    }

    /// Takes the outcome of an operation of the connection `id`, if there is one. The program then knows of any failure.
    pub(crate) fn redeem(&mut self, id: ConnId, ticket: Ticket) -> Option<Outcome> {
        let (outcome, holder) = self.conns.state.tickets.redeem(ticket)?;
        match (&outcome, self.conns.find(id)) {
            (Err(Error::Rma(_)), Some((conn, _))) => conn.rma.initiator.failures().note_seen(ticket),
            (Err(_), Some((conn, _))) if holder == Holder::Program(None) && conn.events.is_wanted => {
                conn.sender.note_loss_reported();
            }
            _ => {}
        }
        Some(outcome)
    }

    /// Gives a ticket up. Its operation goes on.
    pub(crate) fn abandon(&mut self, id: ConnId, ticket: Ticket) {
        let state = &mut self.conns.state;
        if let Some(Err(Error::Rma(fault))) = state.tickets.abandon(ticket, &mut state.woken)
            && let Some((conn, _)) = self.conns.find(id)
        {
            conn.rma.initiator.failures().note_abandoned(ticket, fault);
        }
    }
}
