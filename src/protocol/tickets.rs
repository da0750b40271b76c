//! The outcomes of operations that a thread or a task waits for by itself.

use slab::Slab;

use super::names::{Recipient, Report, Waiter};
use super::peer::Peer;
use crate::error::Result;

/// A connect gives its peer.
pub(crate) type Outcome = Result<Option<Box<Peer>>>;
pub(crate) type Ticket = usize;

enum State {
    Pending(Option<Waiter>),
    Done(Outcome),
    /// Nobody waits any longer.
    Abandoned,
}

#[derive(Default)]
pub(crate) struct Tickets(Slab<State>);

impl Tickets {
    pub(super) fn issue(&mut self) -> (Ticket, Report) {
        let ticket = self.0.insert(State::Pending(None));
        (ticket, Report { to: Recipient::Ticket, value: ticket as u64 })
    }

    /// Takes back a ticket whose operation did not start.
    pub(super) fn cancel(&mut self, ticket: Ticket) {
        self.0.remove(ticket);
    }

    /// Returns who waits for it.
    pub(super) fn resolve(&mut self, ticket: Ticket, outcome: Outcome) -> Option<Waiter> {
        match std::mem::replace(&mut self.0[ticket], State::Done(outcome)) {
            State::Pending(waiter) => return waiter,
            State::Done(_) | State::Abandoned => self.cancel(ticket),
        }
        None
    }

    /// Takes the outcome if there is one, which frees the ticket.
    pub(crate) fn redeem(&mut self, ticket: Ticket) -> Option<Outcome> {
        let State::Done(outcome) = &mut self.0[ticket] else { return None };
        let outcome = std::mem::replace(outcome, Ok(None));
        self.cancel(ticket);
        Some(outcome)
    }

    pub(super) fn set_waiter(&mut self, ticket: Ticket, waiter: Waiter) {
        if let State::Pending(place) = &mut self.0[ticket] {
            *place = Some(waiter);
        }
    }

    /// Gives a ticket up. Its operation goes on.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code))]
    pub(crate) fn abandon(&mut self, ticket: Ticket) {
        if self.redeem(ticket).is_none() {
            self.0[ticket] = State::Abandoned;
        }
    }

    #[cfg(any(test, fuzzing))]
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }
}
