//! What an endpoint's connections share: the order of their events, the budgets, and the lists of work to do.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::counters::Counters;
use super::events::{EventScheduler, Tickets};
use super::ids::WaiterId;
use super::open::PeerRequest;
use super::receive::ReceiveBudget;
use super::rma::Regions;
use super::send::SendBudget;
use super::settings::Settings;
use super::timers::Timers;
use crate::error::Error;
use crate::link::Token;
use crate::memory::{Memory, Pool};

pub(crate) struct EndpointState {
    pub(super) settings: Settings,
    pub(super) uri: String,
    /// The time of the last tick.
    pub(super) now: Instant,
    pub(super) events: EventScheduler,
    pub(super) tickets: Tickets,
    pub(super) pool: Pool,
    pub(super) regions: Regions,
    pub(super) send_budget: SendBudget,
    pub(super) receive_budget: ReceiveBudget,
    pub(super) timers: Timers,

    /// The waiters whose wait has ended, for the runtime to wake.
    pub(super) woken: Vec<WaiterId>,
    /// The thread that waits for the last connection to end.
    pub(super) closer: Option<WaiterId>,
    /// The waiters for a request to connect.
    pub(super) acceptors: VecDeque<WaiterId>,

    /// Why the device is beyond use.
    pub(super) failure: Option<Error>,
    pub(super) is_closing: bool,
    pub(super) has_stopped_listening: bool,
    /// A request with this payload is for a byte stream, which opens before the program takes the request.
    pub(super) stream_payload: Option<&'static [u8]>,
    /// How many of the program's long messages we hold, and those of them that we are done with. Dropping one runs the
    /// program's code, so the runtime does that after it has unlocked.
    pub(super) long_messages_held: usize,
    pub(super) long_messages_done: Vec<Arc<Memory>>,
    /// The requests that become events once the messages that had arrived before them have been read.
    pub(super) new_requests: Vec<PeerRequest>,
    pub(super) unanswered_requests: usize,
    pub(super) unreported_connects: usize,
    pub(super) untaken_wakes: usize,
    /// When to queue a `Wake` event, and its context.
    pub(super) timed_wake: Option<(Instant, u64)>,
    /// The totals of the connections that are gone.
    pub(super) past_totals: Counters,
    /// The sends and RMAs that closing connections have given up on.
    pub(super) undelivered: u64,

    /// Connections with something to send or to tidy up.
    pub(super) dirty: VecDeque<Token>,
    /// Connections that ack when the caller runs out of work.
    pub(super) ack_when_idle: Vec<Token>,
    /// Connections that ack, or review their credit, at the start of the next round.
    pub(super) ack_next_round: Vec<Token>,
    /// Connections whose deadlines the next tick must update.
    pub(super) deadline_updates: Vec<Token>,
    /// Connections on which a call has found no room.
    pub(super) backpressured: Vec<Token>,
    /// Connections that wait for a GPU's copy.
    pub(super) copying: Vec<Token>,
}

impl EndpointState {
    pub(super) fn new(uri: String, settings: Settings, now: Instant) -> Self {
        Self {
            send_budget: SendBudget::new(settings.max_operations, settings.max_queued_bytes),
            receive_budget: ReceiveBudget::new(settings.receive_budget()),
            settings,
            uri,
            now,
            events: EventScheduler::default(),
            tickets: Tickets::default(),
            pool: Pool::default(),
            regions: Regions::default(),
            timers: Timers::new(),
            woken: Vec::new(),
            closer: None,
            acceptors: VecDeque::new(),
            failure: None,
            is_closing: false,
            has_stopped_listening: false,
            stream_payload: None,
            long_messages_held: 0,
            long_messages_done: Vec::new(),
            new_requests: Vec::new(),
            unanswered_requests: 0,
            unreported_connects: 0,
            untaken_wakes: 0,
            timed_wake: None,
            past_totals: Counters::default(),
            undelivered: 0,
            // The hot path must not allocate when it first uses one of these.
            dirty: VecDeque::with_capacity(8),
            ack_when_idle: Vec::with_capacity(8),
            ack_next_round: Vec::with_capacity(8),
            deadline_updates: Vec::with_capacity(8),
            backpressured: Vec::new(),
            copying: Vec::new(),
        }
    }

    /// Tells both budgets that connections have opened, or are gone.
    pub(super) fn add_connections(&mut self, change: isize) {
        let count = self.send_budget.connections().wrapping_add_signed(change);
        self.send_budget.set_connections(count);
        self.receive_budget.set_connections(count);
    }

    /// Why no request will follow those that are queued, if none will.
    pub(super) fn end_of_requests(&self) -> Option<Error> {
        let has_stopped = self.has_stopped_listening && self.new_requests.is_empty();
        self.failure.clone().or(has_stopped.then_some(Error::NotListening))
    }

    /// Wakes the first acceptor if a request waits, or none will come. When that one leaves, it wakes the next.
    pub(super) fn wake_acceptor(&mut self) {
        if self.events.has_separate_request() || self.has_stopped_listening && self.new_requests.is_empty() {
            self.woken.extend(self.acceptors.pop_front());
        }
    }
}

/// Adds a connection to one of the lists, unless its flag says that it is there.
#[inline(always)]
pub(super) fn enlist(list: &mut Vec<Token>, is_listed: &mut bool, token: Token) {
    #[cold]
    #[inline(never)]
    fn push(list: &mut Vec<Token>, token: Token) {
        list.push(token);
    }
    if !*is_listed {
        *is_listed = true;
        push(list, token);
    }
}
