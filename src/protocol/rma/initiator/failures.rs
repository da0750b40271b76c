//! Which of our RMAs have failed without the program knowing. Each such failure fails the next fenced RMA.

use std::collections::HashSet;

use crate::error::RmaFault;
use crate::protocol::ids::Ticket;
use crate::protocol::report::Recipient;

#[derive(Default)]
pub(crate) struct Failures {
    total: u64,
    /// The failures that have yet to reach a ticket, or whose event has yet to be taken.
    unreported: u64,
    /// The tickets that hold a failure, and that the program has not looked at.
    unseen: HashSet<Ticket>,
    /// The program has given up such a ticket.
    any_abandoned: bool,
    /// A silent RMA has failed since the last fenced one. The thread that started it may never see its event.
    any_silent: bool,
}

impl Failures {
    pub(super) fn add(&mut self, fault: RmaFault, to: Recipient) {
        // Were a failed fence to count, no silent fenced RMA could ever succeed again.
        self.any_silent |= to == Recipient::Silent && fault != RmaFault::Fenced;
        self.total += 1;
        self.unreported += 1;
    }

    /// How many failures the program knows of.
    pub(super) fn known(&self) -> u64 {
        self.total - self.unreported - self.unseen.len() as u64 - u64::from(self.any_abandoned)
    }

    /// Whether a fenced RMA must fail, if the program knew of this many failures when it started that one.
    pub(super) fn breaks_fence(&mut self, known: u64) -> bool {
        std::mem::take(&mut self.any_silent) || self.total != known
    }

    /// A fenced RMA has failed, and that failure now stands for the earlier ones.
    pub(super) fn forget_unseen(&mut self) {
        self.unseen = HashSet::new();
        self.any_abandoned = false;
    }

    pub(crate) fn note_reported(&mut self) {
        self.unreported -= 1;
    }

    pub(crate) fn note_unseen(&mut self, ticket: Ticket) {
        self.unseen.insert(ticket);
    }

    pub(crate) fn note_seen(&mut self, ticket: Ticket) {
        self.unseen.remove(&ticket);
    }

    pub(crate) fn note_abandoned(&mut self, ticket: Ticket, fault: RmaFault) {
        // Were a failed fence to count, a program that never looks could never succeed again.
        self.any_abandoned |= self.unseen.remove(&ticket) && fault != RmaFault::Fenced;
    }
}
