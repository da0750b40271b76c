//! A connection's two roles in RMA.

use super::initiator::Initiator;
use super::responder::Responder;
use crate::error::DisconnectReason;
use crate::link::Header;
use crate::memory::Span;
use crate::protocol::counters::Counters;
use crate::protocol::ids::ConnId;
use crate::protocol::wire::{self, BadFrame, kind};

pub(crate) struct RmaState {
    pub(crate) initiator: Initiator,
    pub(crate) responder: Responder,
    /// The connection is in the endpoint's `copying` list.
    pub(super) is_listed: bool,
    /// The connection has ended, which the program learns once nothing of it is on the way into a GPU.
    pub(super) held_end: Option<DisconnectReason>,
}

impl RmaState {
    pub(crate) fn new(id: ConnId) -> Self {
        Self { initiator: Initiator::default(), responder: Responder::new(id), is_listed: false, held_end: None }
    }

    pub(crate) fn counters(&self) -> Counters {
        self.initiator.counters().plus(&self.responder.counters())
    }

    /// Takes a `TALLY`, `GRANT` or `REVOKE` frame.
    pub(crate) fn take_notice(&mut self, header: Header, body: Span<'_>) -> Result<(), BadFrame> {
        match header.kind() {
            kind::TALLY => self.responder.add_counts(wire::parse(body)?.0),
            kind::GRANT => self.initiator.grants.on_grant(header.flags(), wire::parse(body)?.0)?,
            _ => self.initiator.grants.on_revoke(wire::parse(body)?.0),
        }
        Ok(())
    }

    /// Whether bytes that have arrived, or messages, still wait for a copy to a GPU.
    pub(crate) fn is_copying_to_gpu(&self) -> bool {
        self.initiator.staging.is_copying_to_gpu() || self.responder.staging.is_copying_to_gpu()
    }

    /// Keeps the news of the connection's end while that is so. Otherwise gives it back.
    pub(crate) fn hold_end_behind_gpu_writes(&mut self, reason: DisconnectReason) -> Option<DisconnectReason> {
        self.held_end = self.is_copying_to_gpu().then_some(reason);
        self.held_end.is_none().then_some(reason)
    }
}
