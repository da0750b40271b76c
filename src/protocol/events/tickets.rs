//! The outcomes of operations that the program waits for one by one, and not as events.

use slab::Slab;

use crate::error::Result;
use crate::protocol::ids::{Ticket, WaiterId, Waiters};
use crate::protocol::open::PeerInfo;

/// A connect gives its peer.
pub(crate) type Outcome = Result<Option<Box<PeerInfo>>>;

/// Who is to learn the outcome.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    /// The call that started the operation, which waits for it.
    Caller,
    /// The program, which may never look. With a context, a `Send` event also follows.
    Program(Option<u64>),
}

struct TicketEntry {
    ticket: Ticket,
    holder: Holder,
    outcome: Option<Outcome>,
    waiters: Waiters,
    is_abandoned: bool,
    /// The operation no longer uses the program's buffer.
    has_freed_buffer: bool,
    /// It carries no data, so its failure loses nothing.
    is_flush: bool,
}

#[derive(Default)]
pub(crate) struct Tickets {
    entries: Slab<TicketEntry>,
    serial: u32,
}

/// What is left to do about an outcome once its ticket has it.
#[derive(Clone, Copy)]
pub(crate) struct FollowUp {
    pub(crate) event: Option<u64>,
    pub(crate) is_abandoned: bool,
    /// If the operation was lost, the program may never find out.
    pub(crate) may_go_unreported: bool,
}

fn index(ticket: Ticket) -> usize {
    ticket.0 as u32 as usize
}

impl Tickets {
    pub(super) fn issue(&mut self, holder: Holder) -> Ticket {
        self.serial = self.serial.wrapping_add(1);
        let ticket = Ticket(u64::from(self.serial) << 32 | self.entries.vacant_key() as u64);
        let (outcome, waiters, is_abandoned, has_freed_buffer, is_flush) = Default::default();
        self.entries.insert(TicketEntry { ticket, holder, outcome, waiters, is_abandoned, has_freed_buffer, is_flush });
        ticket
    }

    /// Takes back a ticket whose operation did not start.
    pub(super) fn cancel(&mut self, ticket: Ticket) {
        self.entries.remove(index(ticket));
    }

    fn get(&mut self, ticket: Ticket) -> Option<&mut TicketEntry> {
        self.entries.get_mut(index(ticket)).filter(|entry| entry.ticket == ticket)
    }

    /// A ticket that has been redeemed or abandoned counts as ended.
    pub(crate) fn has_ended(&mut self, ticket: Ticket) -> bool {
        self.get(ticket).is_none_or(|entry| entry.outcome.is_some() || entry.is_abandoned)
    }

    pub(super) fn has_freed_buffer(&mut self, ticket: Ticket) -> bool {
        self.has_ended(ticket) || self.get(ticket).is_some_and(|entry| entry.has_freed_buffer)
    }

    /// Whether its holder may wait for the operation's buffer, and not for its outcome.
    pub(crate) fn may_await_buffer(&mut self, ticket: Ticket) -> bool {
        self.get(ticket).is_some_and(|entry| entry.holder != Holder::Caller)
    }

    pub(super) fn waiters(&mut self, ticket: Ticket) -> Option<&mut Waiters> {
        self.get(ticket).map(|entry| &mut entry.waiters)
    }

    pub(crate) fn note_buffer_freed(&mut self, ticket: Ticket, woken: &mut Vec<WaiterId>) {
        let entry = &mut self.entries[index(ticket)];
        entry.has_freed_buffer = true;
        woken.extend(entry.waiters.drain(..));
    }

    pub(crate) fn note_flush(&mut self, ticket: Ticket) {
        self.entries[index(ticket)].is_flush = true;
    }

    pub(crate) fn resolve(&mut self, ticket: Ticket, outcome: Outcome, woken: &mut Vec<WaiterId>) -> FollowUp {
        let entry = &mut self.entries[index(ticket)];
        let TicketEntry { holder, is_abandoned, is_flush, .. } = *entry;
        entry.outcome = Some(outcome);
        woken.extend(entry.waiters.drain(..));
        if is_abandoned {
            self.cancel(ticket);
        }
        let event = if let Holder::Program(event) = holder { event } else { None };
        FollowUp { event, is_abandoned, may_go_unreported: !is_flush && (is_abandoned || holder != Holder::Caller) }
    }

    /// Frees a ticket if its outcome has come.
    pub(super) fn redeem(&mut self, ticket: Ticket) -> Option<(Outcome, Holder)> {
        let outcome = self.get(ticket)?.outcome.take()?;
        Some((outcome, self.entries.remove(index(ticket)).holder))
    }

    /// Nobody will ask for the outcome. This gives it if it has come.
    pub(super) fn abandon(&mut self, ticket: Ticket, woken: &mut Vec<WaiterId>) -> Option<Outcome> {
        let entry = self.get(ticket)?;
        entry.is_abandoned = true;
        woken.extend(entry.waiters.drain(..));
        Some(self.redeem(ticket)?.0)
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }
}
