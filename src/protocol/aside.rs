//! The messages of a connection that are not events for now: it is paused, or the program reads it by itself.

use super::names::Waiters;
use crate::error::DisconnectReason;
use crate::memory::SlotQueue;

#[derive(Default)]
pub(super) struct Aside {
    pub(super) paused: bool,
    /// The program has an `Inbox` for the connection.
    pub(super) has_reader: bool,
    pub(super) had_reader: bool,
    pub(super) messages: SlotQueue,
    /// The connection has ended, which is told after the messages.
    pub(super) end: Option<DisconnectReason>,
    /// The readers that sleep.
    pub(super) waiters: Waiters,
}

impl Aside {
    pub(super) fn is_used(&self) -> bool {
        self.paused || self.has_reader
    }

    /// Whether the end of the connection must wait here.
    pub(super) fn keeps_end(&self) -> bool {
        self.has_reader || self.messages.len() != 0
    }
}
