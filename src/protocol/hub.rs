//! What an endpoint's connections share: the turns of their events, the budgets and the lists of work to do.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::budget::Budget;
use super::counters::Counters;
use super::intake::Intake;
use super::names::Waiter;
use super::rma::regions::Regions;
use super::settings::Settings;
use super::tickets::{Outcome, Ticket, Tickets};
use super::timers::Timers;
use super::turns::Turns;
use crate::error::Error;
use crate::link::Token;
use crate::memory::{Memory, Pool};

pub(super) struct Hub {
    pub(super) settings: Settings,
    pub(super) uri: String,
    /// The time of the last tick.
    pub(super) now: Instant,
    pub(super) turns: Turns,
    pub(super) tickets: Tickets,
    /// Those whose wait has ended, for the layer above to wake.
    pub(super) woken: Vec<Waiter>,
    /// Who waits for the last connection to end.
    pub(super) awaits_quiet: Option<Waiter>,
    /// Those who wait for a request to connect.
    pub(super) await_requests: VecDeque<Waiter>,
    /// Why the device is beyond use.
    pub(super) failure: Option<Error>,
    pub(super) pool: Pool,
    pub(super) regions: Regions,

    pub(super) budget: Budget,
    pub(super) intake: Intake,
    /// How many long messages of the program's we hold, and those of them that are done with. Their drop runs the
    /// program's code, so the layer above does it.
    pub(super) long_sends: usize,
    pub(super) spent: Vec<Arc<Memory>>,
    /// The cost of the messages that wait for the program.
    pub(super) received_cost: usize,
    pub(super) requests: usize,
    pub(super) connects: usize,
    pub(super) wakes: usize,
    /// The totals of connections that are gone.
    pub(super) past: Counters,

    /// Connections with something to send or to tidy up.
    pub(super) dirty: VecDeque<Token>,
    /// Connections that may owe an ack, and those of them that may owe a whole batch.
    pub(super) owing: Vec<Token>,
    pub(super) overdue: Vec<Token>,
    /// Connections whose timers need a look at the next tick.
    pub(super) touched: Vec<Token>,
    /// Connections on which somebody may be waiting for room.
    pub(super) crowded: Vec<Token>,
    /// Connections that wait for a GPU's copy.
    pub(super) copying: Vec<Token>,
    pub(super) timers: Timers,
}

impl Hub {
    pub(super) fn new(uri: String, settings: Settings, now: Instant) -> Self {
        Self {
            budget: Budget::new(settings.max_held()),
            intake: Intake::new(settings.long_budget()),
            long_sends: 0,
            spent: Vec::new(),
            settings,
            uri,
            now,
            turns: Turns::default(),
            tickets: Tickets::default(),
            woken: Vec::new(),
            awaits_quiet: None,
            await_requests: VecDeque::new(),
            failure: None,
            pool: Pool::default(),
            regions: Regions::default(),
            received_cost: 0,
            requests: 0,
            connects: 0,
            wakes: 0,
            past: Counters::default(),
            dirty: VecDeque::with_capacity(8),
            owing: Vec::with_capacity(8),
            overdue: Vec::with_capacity(8),
            touched: Vec::with_capacity(8),
            crowded: Vec::new(),
            copying: Vec::new(),
            timers: Timers::new(),
        }
    }

    /// Wakes the first of those who wait for a request, if there is one. It passes the chance on.
    pub(super) fn offer_request(&mut self) {
        if self.turns.requests.as_ref().is_some_and(|requests| !requests.is_empty()) {
            self.woken.extend(self.await_requests.pop_front());
        }
    }

    pub(super) fn resolve(&mut self, ticket: Ticket, outcome: Outcome) {
        self.woken.extend(self.tickets.resolve(ticket, outcome));
    }
}

/// Adds a connection to one of the hub's lists, unless its flag says that it is there.
#[inline(always)]
pub(super) fn enlist(list: &mut Vec<Token>, listed: &mut bool, token: Token) {
    #[cold]
    #[inline(never)]
    fn push(list: &mut Vec<Token>, token: Token) {
        list.push(token);
    }
    if !*listed {
        *listed = true;
        push(list, token);
    }
}
