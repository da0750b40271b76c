//! The failed RMAs whose tickets the program has not looked at. Each fails the next fenced RMA.

use std::collections::HashSet;

use crate::error::RmaFault;
use crate::protocol::events::tickets::Ticket;

#[derive(Default)]
pub(crate) struct UnseenFailures {
    held: HashSet<Ticket>,
    /// The program has given up the ticket of one.
    any_abandoned: bool,
}

impl UnseenFailures {
    pub(crate) fn count(&self) -> u64 {
        self.held.len() as u64 + u64::from(self.any_abandoned)
    }

    pub(crate) fn add(&mut self, ticket: Ticket) {
        self.held.insert(ticket);
    }

    pub(crate) fn note_seen(&mut self, ticket: Ticket) {
        self.held.remove(&ticket);
    }

    pub(crate) fn note_abandoned(&mut self, ticket: Ticket, fault: RmaFault) {
        // Were a failed fence to count, a program that never looks could never succeed again.
        self.any_abandoned |= self.held.remove(&ticket) && fault != RmaFault::Fenced;
    }
}
