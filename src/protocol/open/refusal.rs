//! Turning a client away.

use std::fmt::Display;
use std::time::Duration;

use super::lifecycle::Phase;
use crate::error::DisconnectReason;
use crate::protocol::conn::Conn;
use crate::protocol::settings::{SILENT_LINGER, Timeouts};
use crate::protocol::state::EndpointState;
use crate::protocol::wire::kind;

/// How long a server with a key or certificates waits for each of a client's frames, and for a refused client to leave.
/// The first wait includes the TLS handshake. A longer time suits slower networks, and lets a stranger hold a descriptor
/// for longer.
pub(super) const STRANGER_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a server turns a client away without asking its program. Each number is the flags of a `REJECT`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Refusal {
    Busy = 1,
    KeylessClient = 2,
    KeylessServer = 3,
    WrongKey = 4,
}

impl Refusal {
    pub(super) fn from_flags(flags: u8) -> Option<Self> {
        [Self::Busy, Self::KeylessClient, Self::KeylessServer, Self::WrongKey].into_iter().find(|&it| it as u8 == flags)
    }

    pub(super) fn explanation(self) -> &'static str {
        match self {
            Self::Busy => "the server has too many unanswered connect requests: try later, or raise its max_requests",
            Self::KeylessClient => "the server asks for a key, and the client has none",
            Self::KeylessServer => "the client has a key, and the server has none",
            Self::WrongKey => "the two ends' keys differ",
        }
    }
}

impl Conn {
    /// Rejects for the program.
    pub(super) fn reject(&mut self, state: &mut EndpointState, reason: &[u8]) {
        self.receiver.owe_handshake(kind::REJECT, 0, reason);
        self.leave_unopened(state, Duration::MAX);
    }

    pub(super) fn refuse(&mut self, state: &mut EndpointState, refusal: Refusal) {
        self.turn_away(state, kind::REJECT, refusal as u8, &refusal.explanation());
    }

    pub(super) fn turn_away(&mut self, state: &mut EndpointState, kind: u8, flags: u8, why: &dyn Display) {
        tracing::warn!(origin = %self.peer.origin, "refused a peer: {why}");
        self.receiver.owe_handshake(kind, flags, &[]);
        self.leave_unopened(state, STRANGER_TIMEOUT);
    }

    /// The link has refused the peer or its bytes, or has been refused. Only a connect has an error that can say why.
    pub(crate) fn on_unauthenticated(&mut self, state: &mut EndpointState, reason: &str) {
        match self.phase() {
            Phase::Connecting | Phase::Ended => {}
            Phase::Greeting => {
                tracing::warn!(origin = %self.peer.origin, "cannot authenticate with a peer: {reason}");
                self.counters.requests_rejected += 1;
            }
            _ => tracing::warn!(peer = self.peer.name(), "the connection failed: {reason}"),
        }
        self.end(state, DisconnectReason::Lost, self.peer.unauthenticated(reason));
    }

    fn leave_unopened(&mut self, state: &mut EndpointState, max_linger: Duration) {
        self.counters.requests_rejected += 1;
        self.change_timeouts(state, |timeouts| *timeouts = Timeouts::NONE);
        self.enter(state, Phase::Leaving, Some(state.settings.linger.unwrap_or(SILENT_LINGER).min(max_linger)));
    }
}
