//! The messages of a connection that are not events for now: it is paused, or the program reads it by itself.

use crate::error::DisconnectReason;
use crate::memory::SlotQueue;
use crate::protocol::ids::Waiters;

#[derive(Default)]
pub(crate) struct HeldMessages {
    pub(crate) paused: bool,
    /// The program has an `EventQueue` for the connection.
    pub(crate) has_reader: bool,
    pub(crate) had_reader: bool,
    pub(crate) messages: SlotQueue,
    /// The connection has ended, which is told after the messages.
    pub(crate) end: Option<DisconnectReason>,
    /// The readers that sleep.
    pub(crate) waiters: Waiters,
}

impl HeldMessages {
    pub(crate) fn is_used(&self) -> bool {
        self.paused || self.has_reader
    }

    /// Whether the end of the connection must wait here.
    pub(crate) fn keeps_end(&self) -> bool {
        self.has_reader || self.messages.len() != 0
    }
}
