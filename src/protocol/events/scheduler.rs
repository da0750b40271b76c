//! Whose events come next: connections take turns, and the endpoint's own events wait for what came before them.

use std::collections::VecDeque;
use std::time::Instant;

use super::event::EndpointEvent;
use crate::link::Token;
use crate::protocol::open::PeerRequest;

/// After this many events the links are polled, and the next connection that has events gets its turn. A longer turn
/// streams faster, and delays other connections more.
pub(crate) const TURN: u32 = 32;
pub(super) const NOBODY: Token = Token::MAX;
/// The most events of connections that go ahead of an endpoint's event. More keeps the order of arrival more exactly,
/// and delays a new client behind a flood for longer.
const MAX_OVERTAKINGS: u64 = 1024;

pub(super) struct QueuedEvent {
    pub(super) stamp: u64,
    /// It goes at the latest once [`EventScheduler::overtakings`] has reached this.
    pub(super) waits_until: u64,
    pub(super) event: EndpointEvent,
}

pub(crate) struct EventScheduler {
    /// Whose turn it is. A connection keeps the turn until an attempt finds it with no events.
    pub(super) current: Token,
    /// How many more events this turn may give.
    pub(super) left_in_turn: u32,
    /// The fast path is open while more events than this are left in the turn. It is 0, or else `u32::MAX` when the
    /// order needs checking: while an endpoint's event waits, and once another connection has been scheduled.
    pub(super) fast_path_above: u32,
    /// The other connections that have events.
    pub(super) scheduled: VecDeque<Token>,
    /// Grows with each message, endpoint's event and newly scheduled connection.
    stamp: u64,
    /// The stamp when we last sent a message, or all the acks that we owed.
    outgoing_at: u64,
    pub(super) endpoint_events: VecDeque<QueuedEvent>,
    /// The connection that the first endpoint's event was last found to wait for.
    pub(super) awaited: Token,
    /// Counts the events of connections that the slow path has given.
    pub(super) overtakings: u64,
    /// The requests to connect, once the program takes those separately from events.
    pub(super) separate_requests: Option<VecDeque<Box<PeerRequest>>>,
    /// Counts the reads of all inboxes, which also take turns with polling.
    pub(super) inbox_reads: u32,
    /// The program has taken an event, or waited for one.
    pub(super) are_taken: bool,
    /// When the program last took one, to within a turn.
    pub(super) taken_at: Option<Instant>,
}

impl Default for EventScheduler {
    fn default() -> Self {
        Self {
            current: NOBODY,
            left_in_turn: TURN,
            fast_path_above: 0,
            scheduled: VecDeque::with_capacity(8),
            stamp: 0,
            outgoing_at: 0,
            endpoint_events: VecDeque::new(),
            awaited: NOBODY,
            overtakings: 0,
            separate_requests: None,
            inbox_reads: 0,
            are_taken: false,
            taken_at: None,
        }
    }
}

impl EventScheduler {
    #[inline]
    pub(crate) fn current(&self) -> Token {
        self.current
    }

    /// Whether any event waits, other than the current connection's.
    #[inline]
    pub(crate) fn has_later_events(&self) -> bool {
        !self.scheduled.is_empty() || !self.endpoint_events.is_empty()
    }

    pub(crate) fn taken_at(&self) -> Option<Instant> {
        self.taken_at
    }

    pub(crate) fn has_separate_request(&self) -> bool {
        self.separate_requests.as_ref().is_some_and(|requests| !requests.is_empty())
    }

    #[inline]
    pub(super) fn stamp(&self) -> u64 {
        self.stamp
    }

    #[inline]
    pub(super) fn stamp_message(&mut self) -> u64 {
        self.stamp += 1;
        self.stamp - 1
    }

    /// We have sent a message, or all the acks that we owed.
    #[inline]
    pub(crate) fn note_outgoing(&mut self) {
        self.outgoing_at = self.stamp;
    }

    /// How many messages have come since then. A caller that polls tells a conversation from a stream by this.
    #[inline]
    pub(super) fn messages_since_outgoing(&self) -> u64 {
        self.stamp - self.outgoing_at
    }

    /// A connection has an event.
    #[inline(always)]
    pub(super) fn schedule(&mut self, token: Token, is_scheduled: &mut bool) {
        if self.current == token {
            return;
        }
        if self.current == NOBODY && self.scheduled.is_empty() {
            self.current = token;
        } else if !*is_scheduled {
            self.schedule_last(token, is_scheduled);
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn schedule_last(&mut self, token: Token, is_scheduled: &mut bool) {
        *is_scheduled = true;
        self.scheduled.push_back(token);
        // This is no message, so the count of unanswered ones stays as it is.
        self.stamp += 1;
        self.outgoing_at += 1;
        self.fast_path_above = u32::MAX;
    }

    pub(super) fn unschedule(&mut self, token: Token, is_scheduled: &mut bool) {
        if self.current == token {
            self.current = NOBODY;
        } else if std::mem::take(is_scheduled) {
            self.scheduled.retain(|&other| other != token);
        }
    }

    /// Every connection is about to drop its events, and would otherwise search the queue for itself.
    pub(crate) fn unschedule_all(&mut self) {
        self.scheduled.clear();
    }

    pub(crate) fn add_endpoint_event(&mut self, event: EndpointEvent) {
        match (&mut self.separate_requests, event) {
            (Some(requests), EndpointEvent::Request(request)) => requests.push_back(request),
            (_, event) => {
                self.stamp += 1;
                let waits_until = self.overtakings + MAX_OVERTAKINGS;
                self.endpoint_events.push_back(QueuedEvent { stamp: self.stamp, waits_until, event });
                self.fast_path_above = u32::MAX;
            }
        }
    }

    /// The requests to connect. From the first call on, they are no longer events.
    pub(super) fn requests(&mut self) -> &mut VecDeque<Box<PeerRequest>> {
        if self.separate_requests.is_none() {
            self.separate_requests = Some(VecDeque::new());
            for queued in std::mem::take(&mut self.endpoint_events) {
                match queued.event {
                    EndpointEvent::Request(_) => self.add_endpoint_event(queued.event),
                    _ => self.endpoint_events.push_back(queued),
                }
            }
        }
        self.separate_requests.get_or_insert_default()
    }

    /// The endpoint has closed. Gives the events that are left, whose drop may call the endpoint.
    pub(crate) fn close(&mut self) -> impl Sized + use<> {
        self.separate_requests = None;
        std::mem::take(&mut self.endpoint_events)
    }
}
