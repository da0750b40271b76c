//! What an endpoint's connections share: the event queue, the budgets and the lists of work to do.

use std::collections::BTreeSet;
use std::task::Waker;
use std::time::Instant;

use slab::Slab;

use super::payload::{Payload, Pool};
use super::queue::Queue;
use super::regions::Regions;
use super::{Attribute, Counters, Settings};
use crate::error::{DisconnectReason, Error, Result, RmaFault};
use crate::link::Token;
use crate::uri::Transport;

/// Names a connection, and no later one that takes its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Id(u64);

impl Id {
    /// For events that belong to no connection.
    pub(crate) const NONE: Self = Self::new(Token::MAX, 0);

    pub(super) const fn new(token: Token, generation: u32) -> Self {
        Self((generation as u64) << 32 | token as u64)
    }

    #[inline(always)]
    pub(super) fn key(self) -> u64 {
        self.0
    }

    #[inline(always)]
    pub(crate) fn token(self) -> Token {
        self.0 as Token
    }
}

/// What is fixed about an open connection.
#[derive(Clone, Debug)]
pub(crate) struct Peer {
    pub(crate) context: u64,
    pub(crate) max_message: usize,
    pub(crate) attribute: Attribute,
    pub(crate) transport: Transport,
    pub(crate) uri: String,
}

pub(crate) struct Request {
    pub(crate) attribute: Attribute,
    pub(crate) uri: String,
    pub(crate) payload: Payload,
}

/// Where an operation's outcome goes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Report {
    Event(u64),
    Silent(u64),
    Ticket(usize),
}

/// Why a send or an RMA failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Disconnected,
    TimedOut,
    Rma(RmaFault),
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Disconnected => Self::Disconnected,
            Fault::TimedOut => Self::TimedOut,
            Fault::Rma(fault) => Self::Rma(fault),
        }
    }
}

/// A queued event.
pub(crate) struct Item {
    pub(crate) id: Id,
    pub(crate) notice: Notice,
}

impl Default for Item {
    fn default() -> Self {
        Self { id: Id::NONE, notice: Notice::Writable }
    }
}

impl Item {
    pub(crate) fn failure(error: Error) -> Self {
        Self { id: Id::NONE, notice: Notice::Other(Box::new(Rare::Failed(error))) }
    }
}

/// A tag of its own is quicker to match than one in a field's spare values. The order of fields keeps it small.
#[repr(u8)]
pub(crate) enum Notice {
    /// `end` is the position after a `sequenced` message, which a datagram is not.
    Recv {
        sequenced: bool,
        end: u32,
        payload: Payload,
    },
    Send {
        fault: Option<Fault>,
        context: u64,
    },
    Other(Box<Rare>),
    Writable,
    Wake(u64),
}

pub(crate) enum Rare {
    Request(Box<Request>),
    Connect(u64, Result<Peer>),
    Accept(u64, Result<Peer>),
    Disconnected(DisconnectReason, Peer),
    KeepaliveTimedOut,
    Failed(Error),
}

/// The outcome of an operation that a thread or a task waits for by itself.
#[derive(Default)]
pub(super) struct Ticket {
    /// A connect gives its peer.
    pub(super) outcome: Option<Result<Option<Box<Peer>>>>,
    pub(super) waker: Option<Waker>,
    /// Nobody waits any longer.
    pub(super) abandoned: bool,
    /// Being full earns no `Writable` event, because the holder waits for room by itself.
    pub(super) patient: bool,
}

pub(super) struct Hub {
    pub(super) settings: Settings,
    pub(super) uri: String,
    /// The time of the last tick.
    pub(super) now: Instant,
    pub(super) events: Queue<Item>,
    pub(super) tickets: Slab<Ticket>,
    pub(super) pool: Pool,
    pub(super) regions: Regions,

    /// Sends and RMAs that are unfinished, or whose event is not yet taken.
    pub(super) operations: usize,
    pub(super) queued_bytes: usize,
    /// The cost of the messages that wait for the program.
    pub(super) received_cost: usize,
    pub(super) requests: usize,
    pub(super) connects: usize,
    pub(super) wakes: usize,
    /// The totals of connections that are gone.
    pub(super) past: Counters,

    /// Connections with something to send or to tidy up.
    pub(super) dirty: Vec<Token>,
    /// Connections that may owe an ack.
    pub(super) owing: Vec<Token>,
    /// Connections whose timers need a look at the next tick.
    pub(super) touched: Vec<Token>,
    /// Connections that were full.
    pub(super) wanting: Vec<Id>,
    pub(super) room_wakers: Vec<(Id, Waker)>,
    pub(super) timers: BTreeSet<(Instant, Token)>,
}

impl Hub {
    pub(super) fn new(uri: String, settings: Settings, now: Instant) -> Self {
        Self {
            settings,
            uri,
            now,
            events: Queue::default(),
            tickets: Slab::new(),
            pool: Pool::default(),
            regions: Regions::default(),
            operations: 0,
            queued_bytes: 0,
            received_cost: 0,
            requests: 0,
            connects: 0,
            wakes: 0,
            past: Counters::default(),
            dirty: Vec::with_capacity(8),
            owing: Vec::with_capacity(8),
            touched: Vec::with_capacity(8),
            wanting: Vec::new(),
            room_wakers: Vec::new(),
            timers: BTreeSet::new(),
        }
    }

    pub(super) fn announce(&mut self, id: Id, rare: Rare) {
        self.events.push_back(Item { id, notice: Notice::Other(Box::new(rare)) });
    }

    pub(super) fn resolve(&mut self, key: usize, outcome: Result<Option<Box<Peer>>>) {
        let ticket = &mut self.tickets[key];
        if ticket.abandoned {
            self.tickets.remove(key);
            return;
        }
        ticket.outcome = Some(outcome);
        if let Some(waker) = ticket.waker.take() {
            waker.wake();
        }
    }
}
