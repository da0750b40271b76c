//! Starting an operation in its turn, and holding the ticket for its outcome. Threads, tokio and bindings all use these.

use std::ops::Deref;
use std::sync::OnceLock;

use super::shared::{Engine, Shared};
use crate::error::{Error, Result};
use crate::memory::{Memory, Span};
use crate::protocol::{ConnId, Outcome, PlaceInLine, Protocol, Ticket, Want, WhenFull};

/// An operation's place among those that wait for room on a connection, once it has one. It is given up on drop.
pub(crate) struct InLine<S: Deref<Target = Shared>> {
    pub(crate) shared: S,
    pub(crate) id: ConnId,
    place: Option<PlaceInLine>,
}

impl<S: Deref<Target = Shared>> InLine<S> {
    pub(crate) fn new(shared: S, id: ConnId) -> Self {
        Self { shared, id, place: None }
    }

    /// What to wait for before the next attempt.
    pub(crate) fn want(&self) -> Want {
        Want::Room(self.id, self.place.unwrap_or_default())
    }

    /// Takes a place for an operation that queues `len` bytes, unless it has one.
    pub(crate) fn join(&mut self, engine: &mut Engine, len: usize) {
        self.place.get_or_insert_with(|| engine.protocol.join_line(self.id, len));
    }

    /// Calls `start`. It holds a place afterwards if that found the connection full, and none otherwise.
    pub(crate) fn attempt<T>(
        &mut self,
        engine: &mut Engine,
        len: usize,
        start: impl FnOnce(&mut Protocol, WhenFull) -> Result<T>,
    ) -> Result<T> {
        engine.note_start();
        let started = start(&mut engine.protocol, WhenFull::Wait(self.place));
        if matches!(started, Err(Error::Full)) {
            self.join(engine, len);
        } else if let Some(place) = self.place.take() {
            engine.protocol.leave_line(self.id, place);
        }
        started
    }
}

impl<S: Deref<Target = Shared>> Drop for InLine<S> {
    fn drop(&mut self) {
        if let Some(place) = self.place {
            self.shared.if_open(|protocol| protocol.leave_line(self.id, place));
        }
    }
}

/// The ticket of an operation that has started, given up on drop.
pub(crate) struct TicketGuard<S: Deref<Target = Shared>> {
    pub(crate) shared: S,
    pub(crate) id: ConnId,
    pub(crate) ticket: Ticket,
    outcome: OnceLock<Outcome>,
}

impl<S: Deref<Target = Shared>> TicketGuard<S> {
    pub(crate) fn new(shared: S, id: ConnId, ticket: Ticket) -> Self {
        Self { shared, id, ticket, outcome: OnceLock::new() }
    }

    pub(super) fn redeem(&self, engine: &mut Engine) -> Option<Outcome> {
        if let Some(outcome) = engine.protocol.redeem(self.id, self.ticket) {
            let _ = self.outcome.set(outcome);
        }
        self.outcome.get().cloned()
    }

    /// `None` while the operation runs. It makes no progress.
    pub(crate) fn outcome(&self) -> Option<Outcome> {
        self.outcome.get().cloned().or_else(|| match self.shared.enter_even_if_closed() {
            Some(mut engine) => self.redeem(&mut engine),
            None => Some(Err(Error::Forked)),
        })
    }

    pub(crate) fn wait(&self) -> Outcome {
        self.shared.wait(Want::Outcome(self.ticket), None, |engine| self.redeem(engine)).unwrap_or(Err(Error::Closed))
    }

    /// Once this returns, the operation begins no more copies to or from the program's buffer.
    pub(crate) fn recall(&self) {
        let queued = self.shared.try_enter().and_then(|mut engine| engine.protocol.recall(self.id, self.ticket));
        let Some(message) = queued else { return };
        // The copy is too slow to make under the lock.
        let copy = message.span(0, message.len()).and_then(|bytes| Span::concat(&[bytes]));
        let copy = copy.map(|bytes| Memory::keeping(bytes.into()));
        self.shared.if_open(|protocol| protocol.replace_message(self.id, self.ticket, copy));
    }
}

impl<S: Deref<Target = Shared>> Drop for TicketGuard<S> {
    fn drop(&mut self) {
        if self.outcome.get().is_none() {
            self.shared.if_open(|protocol| protocol.abandon(self.id, self.ticket));
        }
    }
}
