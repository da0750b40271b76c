//! The state of a channel that has further flows: their sockets, and which of them carry its frames just now.

use std::time::{Duration, Instant};

use super::control::FlowOffer;
use super::reader::LONG_DATA;

/// A flow takes this much bulk data before the next has its turn, which a longest data frame always fills. More needs
/// larger receive buffers to keep all flows busy, and less takes more system calls.
const STRIPE_LEN: usize = 192 << 10;
/// How often flows are checked. They close after a whole period without bulk data. A longer one holds descriptors for
/// longer, and a shorter one opens them again more often.
pub(super) const CHECK_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Flow {
    /// The server has offered it, and no socket has come.
    Offered,
    /// We have dialled it under this key, and the server has yet to answer.
    Joining(u32),
    /// It has this key. Once it `is_written`, its failure may have lost frames of ours.
    Open { key: u32, is_written: bool },
    /// It could not be opened.
    Failed,
}

impl Flow {
    pub(super) fn key(self) -> Option<u32> {
        match self {
            Self::Joining(key) | Self::Open { key, .. } => Some(key),
            Self::Offered | Self::Failed => None,
        }
    }
}

pub(super) struct FlowSet {
    pub(super) offer: FlowOffer,
    /// By number. The first is the channel's own socket.
    pub(super) flows: Vec<Flow>,
    /// The numbers of the flow that takes our next frame, and of the one that brings the peer's.
    sending: usize,
    pub(super) receiving: usize,
    /// The bulk data that the sending flow has taken in this turn.
    stripe_len: usize,
    /// Whether this end, and the other, has sent its `Retire`.
    pub(super) is_retired: bool,
    pub(super) peer_has_retired: bool,
    /// One of the sockets has ended, although the peer's frames are on another.
    has_ended_flow: bool,
    /// Since the last check: whether bulk data was sent, and how much was received.
    has_sent_bulk: bool,
    received: usize,
    /// The periods in a row in which nothing has come, since a flow ended.
    silent_for: Duration,
    next_check: Instant,
}

/// What a periodic check has found.
pub(super) enum Finding {
    Idle,
    /// A flow has ended, and since then nothing has come for this long.
    SilentFor(Duration),
}

impl FlowSet {
    /// Has `count` flows, of which the first is open under `first_key`.
    pub(super) fn new(offer: FlowOffer, first_key: u32, count: usize, now: Instant) -> Self {
        let mut flows = vec![Flow::Open { key: first_key, is_written: true }];
        flows.resize(count.max(1), Flow::Offered);
        Self {
            offer,
            flows,
            sending: 0,
            receiving: 0,
            stripe_len: 0,
            is_retired: false,
            peer_has_retired: false,
            has_ended_flow: false,
            has_sent_bulk: false,
            received: 0,
            silent_for: Duration::ZERO,
            next_check: now + CHECK_PERIOD,
        }
    }

    /// The keys of the sockets other than the first.
    pub(super) fn further_keys(&self) -> impl Iterator<Item = u32> {
        self.flows[1..].iter().filter_map(|flow| flow.key())
    }

    pub(super) fn number_of(&self, key: u32) -> usize {
        self.flows.iter().position(|flow| flow.key() == Some(key)).expect("a socket is in its channel's set")
    }

    pub(super) fn sending_key(&self) -> u32 {
        self.flows[self.sending].key().expect("only an open flow gets a turn")
    }

    /// The key of the socket to read frames from, unless that has yet to join.
    pub(super) fn receiving_key(&self) -> Option<u32> {
        if let Flow::Open { key, .. } = self.flows[self.receiving] { Some(key) } else { None }
    }

    /// Counts a frame that the sending flow has taken. If that ends its turn, returns the number of the next.
    ///
    /// The turns are strict. The receiver reads in order, so a flow that took several turns in a row would leave the
    /// others with full receive buffers.
    pub(super) fn count_sent(&mut self, len: usize) -> Option<usize> {
        if len < LONG_DATA || self.is_retired {
            return None;
        }
        (self.stripe_len, self.has_sent_bulk) = (self.stripe_len + len, true);
        let mut others = (self.sending + 1..self.flows.len()).chain(0..self.sending);
        others.find(|&number| matches!(self.flows[number], Flow::Open { .. })).filter(|_| self.stripe_len >= STRIPE_LEN)
    }

    /// Gives an open flow its turn, and returns whether it did not have it already.
    pub(super) fn send_on(&mut self, number: usize) -> bool {
        if let Flow::Open { is_written, .. } = &mut self.flows[number] {
            *is_written = true;
        }
        self.stripe_len = 0;
        std::mem::replace(&mut self.sending, number) != number
    }

    pub(super) fn count_received(&mut self, len: usize) {
        self.received += len;
    }

    pub(super) fn note_ended_flow(&mut self) {
        self.has_ended_flow = true;
    }

    /// When [`check`](Self::check) may next find anything.
    pub(super) fn next_check(&self) -> Option<Instant> {
        (!self.is_retired || self.has_ended_flow).then_some(self.next_check)
    }

    pub(super) fn check(&mut self, now: Instant) -> Option<Finding> {
        self.next_check().filter(|&due| due <= now)?;
        self.next_check = now + CHECK_PERIOD;
        let (has_sent_bulk, received) = (std::mem::take(&mut self.has_sent_bulk), std::mem::take(&mut self.received));
        if self.has_ended_flow {
            // Periods are counted, and not the time, since nothing is read while the program is away.
            self.silent_for = if received == 0 { self.silent_for + CHECK_PERIOD } else { Duration::ZERO };
            return Some(Finding::SilentFor(self.silent_for));
        }
        (!has_sent_bulk && received < STRIPE_LEN).then_some(Finding::Idle)
    }
}
