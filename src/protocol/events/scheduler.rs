//! Whose events come next: connections take turns, and general events wait for what came before them.

use std::collections::VecDeque;
use std::time::Instant;

use crate::link::Token;
use crate::memory::Slot;
use crate::protocol::events::event::{ConnectionEvent, EndpointEvent};
use crate::protocol::events::queue::{EventQueue, Stamped};
use crate::protocol::open::peer::PeerRequest;

/// After this many events the links are polled, and the next connection that has any gets its turn.
pub(crate) const TURN: u32 = 32;
pub(crate) const NOBODY: Token = Token::MAX;
/// The most events of connections that go ahead of a general one.
const LONGEST_WAIT: u64 = 1024;

/// A general event that has yet to be taken.
pub(crate) struct Queued {
    pub(crate) stamp: u64,
    /// It goes at the latest once [`EventScheduler::overtakings`] has reached this.
    pub(crate) waits_until: u64,
    pub(crate) event: EndpointEvent,
}

pub(crate) struct EventScheduler {
    /// Whose turn it is. It keeps the turn until an attempt finds it with no events.
    pub(crate) current: Token,
    /// It has events. This is known, and so can be true, only during a look at the line for memory.
    pub(crate) current_has_events: bool,
    /// The events that are left of the turn.
    pub(crate) left: u32,
    /// The quick way to an event is open while more than this are left. It is shut when the order needs a look:
    /// while general events wait, and once another connection has become ready.
    pub(crate) floor: u32,
    /// The other connections that have events.
    pub(crate) ready: VecDeque<Token>,
    /// Grows with each message, general event and newly ready connection.
    pub(crate) stamp: u64,
    /// The messages since we last sent one, or every ack that we owed, are those since this stamp.
    pub(crate) answered_at: u64,
    pub(crate) general: VecDeque<Queued>,
    /// The connection that the first general event was last found to wait for.
    pub(crate) awaited: Token,
    /// Grows with each event of a connection that is taken while a general one waits.
    pub(crate) overtakings: u64,
    /// The requests to connect, once the program takes those by themselves.
    pub(crate) requests: Option<VecDeque<Box<PeerRequest>>>,
    /// Counts the attempts of those who read one connection.
    pub(crate) reads: u32,
    /// The program has taken an event, or waited for one.
    pub(crate) are_taken: bool,
    /// When it last did so, to within a turn.
    pub(crate) taken_at: Option<Instant>,
}

impl Default for EventScheduler {
    fn default() -> Self {
        Self {
            current: NOBODY,
            current_has_events: false,
            left: TURN,
            floor: 0,
            ready: VecDeque::with_capacity(8),
            stamp: 0,
            answered_at: 0,
            general: VecDeque::new(),
            awaited: NOBODY,
            overtakings: 0,
            requests: None,
            reads: 0,
            are_taken: false,
            taken_at: None,
        }
    }
}

impl EventScheduler {
    /// A connection has an event.
    #[inline(always)]
    pub(crate) fn list(&mut self, token: Token, inbox: &mut EventQueue) {
        if self.current == token {
        } else if self.current == NOBODY && self.ready.is_empty() {
            self.current = token;
        } else if !inbox.is_ready {
            self.add_ready(token, inbox);
        }
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn add_ready(&mut self, token: Token, inbox: &mut EventQueue) {
        inbox.is_ready = true;
        self.ready.push_back(token);
        (self.stamp, self.answered_at, self.floor) = (self.stamp + 1, self.answered_at + 1, u32::MAX);
    }

    pub(crate) fn unlist(&mut self, token: Token, inbox: &mut EventQueue) {
        if self.current == token {
            self.current = NOBODY;
        } else if std::mem::take(&mut inbox.is_ready) {
            self.ready.retain(|&other| other != token);
        }
    }

    #[inline(always)]
    pub(crate) fn add_message(&mut self, token: Token, inbox: &mut EventQueue, message: Slot) {
        inbox.messages.push(message, self.stamp);
        self.stamp += 1;
        self.list(token, inbox);
    }

    #[inline(always)]
    pub(crate) fn add_notice(&mut self, token: Token, inbox: &mut EventQueue, notice: ConnectionEvent, context: u64) {
        inbox.notices.make_room();
        inbox.notices.push_within_room(Stamped { stamp: self.stamp, context, notice });
        self.list(token, inbox);
    }

    pub(crate) fn add_general(&mut self, event: EndpointEvent) {
        match (&mut self.requests, event) {
            (Some(requests), EndpointEvent::Request(request)) => requests.push_back(request),
            (_, event) => {
                self.stamp += 1;
                self.general.push_back(Queued {
                    stamp: self.stamp,
                    waits_until: self.overtakings + LONGEST_WAIT,
                    event,
                });
                self.floor = u32::MAX;
            }
        }
    }
}
