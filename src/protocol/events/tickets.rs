//! The outcomes of operations that the program waits for one by one, and not as events.

use slab::Slab;

use crate::error::{Error, Result};
use crate::protocol::endpoint::{Protocol, find};
use crate::protocol::ids::{ConnId, Recipient, Report, WaiterId, Waiters};
use crate::protocol::open::peer::PeerInfo;
use crate::protocol::state::EndpointState;

/// A connect gives its peer.
pub(crate) type Outcome = Result<Option<Box<PeerInfo>>>;

/// A slot, under a serial number that tells it from the slot's later tickets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ticket(pub(crate) u64);

impl Ticket {
    fn slot(self) -> usize {
        self.0 as u32 as usize
    }
}

/// Who is to learn the outcome.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    /// The call that started the operation, which waits for it.
    Caller,
    /// The program, which may never look. With a context, a `Send` event also follows.
    Program(Option<u64>),
}

struct Entry {
    ticket: Ticket,
    holder: Holder,
    outcome: Option<Outcome>,
    waiters: Waiters,
    is_abandoned: bool,
    /// The operation uses the program's buffer no more.
    has_departed: bool,
    /// It is a flush, so its failure is no loss of its own.
    is_empty: bool,
}

#[derive(Default)]
pub(crate) struct Tickets {
    entries: Slab<Entry>,
    serial: u32,
}

/// What is left to do about an outcome once its ticket has it.
#[derive(Clone, Copy)]
pub(crate) struct FollowUp {
    pub(crate) event: Option<u64>,
    pub(crate) is_abandoned: bool,
    /// A loss would be news that nobody is sure to get.
    pub(crate) may_go_untold: bool,
}

impl Tickets {
    fn get(&self, ticket: Ticket) -> Option<&Entry> {
        self.entries.get(ticket.slot()).filter(|entry| entry.ticket == ticket)
    }

    fn get_mut(&mut self, ticket: Ticket) -> Option<&mut Entry> {
        self.entries.get_mut(ticket.slot()).filter(|entry| entry.ticket == ticket)
    }

    /// A ticket that has been redeemed or abandoned counts as ended.
    pub(crate) fn has_ended(&self, ticket: Ticket) -> bool {
        self.get(ticket).is_none_or(|entry| entry.outcome.is_some() || entry.is_abandoned)
    }

    pub(crate) fn has_departed(&self, ticket: Ticket) -> bool {
        self.has_ended(ticket) || self.get(ticket).is_some_and(|entry| entry.has_departed)
    }

    pub(crate) fn waiters(&mut self, ticket: Ticket) -> Option<&mut Waiters> {
        self.get_mut(ticket).map(|entry| &mut entry.waiters)
    }

    pub(crate) fn note_departure(&mut self, ticket: Ticket, woken: &mut Vec<WaiterId>) {
        let entry = &mut self.entries[ticket.slot()];
        entry.has_departed = true;
        woken.extend(entry.waiters.drain(..));
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn note_empty(&mut self, ticket: Ticket) {
        self.entries[ticket.slot()].is_empty = true;
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }
}

impl EndpointState {
    pub(crate) fn resolve(&mut self, ticket: Ticket, outcome: Outcome) -> FollowUp {
        let entry = &mut self.tickets.entries[ticket.slot()];
        let Entry { holder, is_abandoned, is_empty, .. } = *entry;
        entry.outcome = Some(outcome);
        self.woken.extend(entry.waiters.drain(..));
        if is_abandoned {
            self.tickets.entries.remove(ticket.slot());
        }
        let event = if let Holder::Program(event) = holder { event } else { None };
        FollowUp { event, is_abandoned, may_go_untold: !is_empty && (is_abandoned || holder != Holder::Caller) }
    }
}

impl Protocol {
    /// Starts an operation whose outcome goes to a ticket.
    pub(crate) fn with_ticket<T>(
        &mut self,
        holder: Holder,
        start: impl FnOnce(&mut Self, Report) -> Result<T>,
    ) -> Result<(Ticket, T)> {
        let Tickets { entries, serial } = &mut self.core.state.tickets;
        *serial = serial.wrapping_add(1);
        let ticket = Ticket(u64::from(*serial) << 32 | entries.vacant_key() as u64);
        let (waiters, is_abandoned, has_departed, is_empty) = Default::default();
        entries.insert(Entry { ticket, holder, outcome: None, waiters, is_abandoned, has_departed, is_empty });
        let started = start(self, Report { to: Recipient::Ticket, value: ticket.0 });
        started
            .map(|started| (ticket, started))
            .inspect_err(|_| _ = self.core.state.tickets.entries.remove(ticket.slot()))
    }

    /// Frees a ticket if its outcome has come.
    fn take_outcome(&mut self, ticket: Ticket) -> Option<(Outcome, Holder)> {
        let tickets = &mut self.core.state.tickets;
        let outcome = tickets.get_mut(ticket)?.outcome.take()?;
        Some((outcome, tickets.entries.remove(ticket.slot()).holder))
    }

    /// Takes the outcome of an operation of the connection `id`, if there is one. The program then knows of any failure.
    pub(crate) fn redeem(&mut self, id: ConnId, ticket: Ticket) -> Option<Outcome> {
        let (outcome, holder) = self.take_outcome(ticket)?;
        match (&outcome, find(&mut self.core.conns, id)) {
            (Err(Error::Rma(_)), Some(conn)) => conn.rma.ours.unseen.note_seen(ticket),
            (Err(_), Some(conn)) if holder == Holder::Program(None) && conn.wants_events => {
                conn.sender.untold_losses -= 1
            }
            _ => {}
        }
        Some(outcome)
    }

    /// Gives a ticket up. Its operation goes on.
    pub(crate) fn abandon(&mut self, id: ConnId, ticket: Ticket) {
        let state = &mut self.core.state;
        if let Some(entry) = state.tickets.get_mut(ticket) {
            entry.is_abandoned = true;
            state.woken.extend(entry.waiters.drain(..));
        }
        if let (Some((Err(Error::Rma(fault)), _)), Some(conn)) =
            (self.take_outcome(ticket), find(&mut self.core.conns, id))
        {
            conn.rma.ours.unseen.note_abandoned(ticket, fault);
        }
    }
}
