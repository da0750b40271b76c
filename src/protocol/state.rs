//! What an endpoint's connections share: the turns of their events, the budgets and the lists of work to do.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use crate::error::Error;
use crate::link::Token;
use crate::memory::{Memory, Pool};
use crate::protocol::counters::Counters;
use crate::protocol::events::scheduler::EventScheduler;
use crate::protocol::events::tickets::Tickets;
use crate::protocol::ids::WaiterId;
use crate::protocol::open::peer::PeerRequest;
use crate::protocol::receive::budget::ReceiveBudget;
use crate::protocol::rma::regions::Regions;
use crate::protocol::send::budget::SendBudget;
use crate::protocol::settings::Settings;
use crate::protocol::timers::deadlines::Timers;

pub(crate) struct EndpointState {
    pub(crate) settings: Settings,
    pub(crate) uri: String,
    /// The time of the last tick.
    pub(crate) now: Instant,
    pub(crate) turns: EventScheduler,
    pub(crate) tickets: Tickets,
    /// Those whose wait has ended, for the layer above to wake.
    pub(crate) woken: Vec<WaiterId>,
    /// Who waits for the last connection to end.
    pub(crate) awaits_quiet: Option<WaiterId>,
    /// Those who wait for a request to connect.
    pub(crate) await_requests: VecDeque<WaiterId>,
    /// Why the device is beyond use.
    pub(crate) failure: Option<Error>,
    pub(crate) pool: Pool,
    pub(crate) regions: Regions,

    pub(crate) send_budget: SendBudget,
    pub(crate) receive_budget: ReceiveBudget,
    /// The connections that have opened and are not yet gone.
    connections: usize,
    /// How many long messages of the program's we hold, and those of them that are done with. Their drop runs the
    /// program's code, so the layer above does it.
    pub(crate) long_sends: usize,
    pub(crate) spent: Vec<Arc<Memory>>,
    /// The requests that become events once the messages that had arrived before them have been read.
    pub(crate) new_requests: Vec<PeerRequest>,
    pub(crate) requests: usize,
    pub(crate) connects: usize,
    pub(crate) wakes: usize,
    /// When to queue a `Wake` event, and its context.
    pub(crate) timed_wake: Option<(Instant, u64)>,
    /// The totals of connections that are gone.
    pub(crate) past: Counters,
    /// The sends and RMAs that closing connections have given up on.
    pub(crate) undelivered: u64,
    pub(crate) is_closing: bool,

    /// Connections with something to send or to tidy up.
    pub(crate) dirty: VecDeque<Token>,
    /// Connections that may owe an ack, and those of them that may owe a whole batch or credit.
    pub(crate) owing: Vec<Token>,
    pub(crate) overdue: Vec<Token>,
    /// Connections whose timers need a look at the next tick.
    pub(crate) touched: Vec<Token>,
    /// Connections on which somebody may be waiting for room.
    pub(crate) crowded: Vec<Token>,
    /// Connections that wait for a GPU's copy.
    pub(crate) copying: Vec<Token>,
    pub(crate) timers: Timers,
}

impl EndpointState {
    pub(crate) fn new(uri: String, settings: Settings, now: Instant) -> Self {
        Self {
            send_budget: SendBudget::new(settings.max_held()),
            receive_budget: ReceiveBudget::new(settings.receive_budget()),
            connections: 0,
            long_sends: 0,
            spent: Vec::new(),
            settings,
            uri,
            now,
            turns: EventScheduler::default(),
            tickets: Tickets::default(),
            woken: Vec::new(),
            awaits_quiet: None,
            await_requests: VecDeque::new(),
            failure: None,
            pool: Pool::default(),
            regions: Regions::default(),
            new_requests: Vec::new(),
            requests: 0,
            connects: 0,
            wakes: 0,
            timed_wake: None,
            past: Counters::default(),
            undelivered: 0,
            is_closing: false,
            dirty: VecDeque::with_capacity(8),
            owing: Vec::with_capacity(8),
            overdue: Vec::with_capacity(8),
            touched: Vec::with_capacity(8),
            crowded: Vec::new(),
            copying: Vec::new(),
            timers: Timers::new(),
        }
    }

    pub(crate) fn add_connections(&mut self, change: isize) {
        self.connections = self.connections.wrapping_add_signed(change);
        self.send_budget.set_connections(self.connections);
        self.receive_budget.set_connections(self.connections);
    }

    pub(crate) fn has_room_for_short_messages(&self) -> bool {
        self.receive_budget.charged.events < self.settings.short_read_ahead
    }

    /// Wakes the first of those who wait for a request, if there is one. It passes the chance on.
    pub(crate) fn offer_request(&mut self) {
        if self.turns.requests.as_ref().is_some_and(|requests| !requests.is_empty()) {
            self.woken.extend(self.await_requests.pop_front());
        }
    }
}

/// Adds a connection to one of the hub's lists, unless its flag says that it is there.
#[inline(always)]
pub(crate) fn enlist(list: &mut Vec<Token>, listed: &mut bool, token: Token) {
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
