//! One connection, as the sum of its parts.

use super::counters::Counters;
use super::events::EventQueue;
use super::ids::ConnId;
use super::open::{Lifecycle, PeerInfo, Phase};
use super::receive::Receiver;
use super::rma::RmaState;
use super::send::Sender;
use super::settings::{Attribute, MAX_SHORT_MESSAGE};
use super::state::EndpointState;
use super::timers::Deadlines;
use crate::link::{Capabilities, Route};

/// The fields of the hot path come first, so that they share cache lines.
#[repr(C)]
pub(crate) struct Conn {
    pub(super) id: ConnId,
    pub(super) route: Route,
    pub(super) sender: Sender,
    pub(super) events: EventQueue,
    pub(super) receiver: Receiver,
    pub(super) counters: Counters,
    pub(super) deadlines: Deadlines,
    pub(super) rma: RmaState,
    pub(super) lifecycle: Lifecycle,
    pub(super) capabilities: Capabilities,
    pub(super) peer: PeerInfo,
}

impl Conn {
    pub(super) fn new(id: ConnId, route: Route, capabilities: Capabilities, state: &EndpointState) -> Self {
        Self {
            id,
            route,
            sender: Sender::default(),
            events: EventQueue::default(),
            receiver: Receiver::new(),
            counters: Counters::default(),
            deadlines: Deadlines::new(state.settings.timeouts),
            rma: RmaState::new(id),
            lifecycle: Lifecycle::default(),
            peer: PeerInfo::new(&capabilities, &state.settings),
            capabilities,
        }
    }

    pub(super) fn phase(&self) -> Phase {
        self.lifecycle.phase()
    }

    pub(super) fn is_open(&self) -> bool {
        self.phase() == Phase::Open
    }

    pub(super) fn uses_datagrams(&self) -> bool {
        self.peer.attribute == Attribute::Unreliable && self.capabilities.datagram.is_some()
    }

    /// The longest message that goes as one frame.
    pub(super) fn max_short_message(&self) -> usize {
        self.peer.max_send_size.min(MAX_SHORT_MESSAGE)
    }

    pub(super) fn totals(&self) -> Counters {
        let connections_closed = if self.is_open() { 0 } else { self.counters.connections_opened };
        Counters { connections_closed, ..self.counters }.plus(&self.rma.counters())
    }
}
