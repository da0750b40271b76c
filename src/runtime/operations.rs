//! Starting operations, in their turn if they must wait for room, and holding the tickets for their outcomes.

use std::ops::Deref;
use std::sync::OnceLock;

use super::shared::{Engine, Shared, Stage};
use crate::error::{Error, Result};
use crate::memory::{Memory, Span};
use crate::protocol::{ConnId, Holder, NewOperation, Outcome, PlaceInLine, Report, Ticket, Want, WhenFull};

/// A message up to this long is copied into a ring with no function call.
const TINY: usize = 64;

impl Shared {
    /// The fastest way out, for a tiny message from the thread with the lock's bias. Returns false, having done nothing,
    /// if there is more to do than that.
    #[inline(never)]
    pub(crate) fn send_tiny(&self, id: ConnId, data: &[u8], report: Report) -> bool {
        let Some(mut guard) = self.engine.lock_if_unflagged() else { return false };
        data.len() <= TINY && guard.get().protocol.send_fast::<true>(id, &[data.into()], report)
    }

    /// The same for any message that fits a frame. It also works while tasks sleep on the endpoint, provided that a runtime
    /// will soon poll the links for them, so that this call need not arm the links.
    #[inline(always)]
    pub(crate) fn send_fast(&self, id: ConnId, parts: &[Span<'_>], report: Report) -> bool {
        if let Some(mut guard) = self.engine.lock_if_unflagged() {
            return guard.get().protocol.send_fast::<false>(id, parts, report);
        }
        self.send_beside_tasks(id, parts, report)
    }

    #[cfg(feature = "tokio")]
    #[inline(never)]
    pub(super) fn send_beside_tasks(&self, id: ConnId, parts: &[Span<'_>], report: Report) -> bool {
        let Some(mut guard) = self.engine.lock_if_unflagged_except(super::shared::WATCHED) else { return false };
        let Engine { protocol, watch, .. } = guard.get();
        watch.reactor.note_send();
        !watch.needs_armed_links
            && (matches!(*parts, [part] if part.len() <= TINY && protocol.send_fast::<true>(id, &[part], report))
                || protocol.send_fast::<false>(id, parts, report))
    }

    #[cfg(not(feature = "tokio"))]
    fn send_beside_tasks(&self, _: ConnId, _: &[Span<'_>], _: Report) -> bool {
        false
    }

    /// Starts any operation. If its connection is full, a `Writable` event follows.
    pub(crate) fn start(&self, id: ConnId, operation: &NewOperation<'_>, report: Report) -> Result<()> {
        self.check_process()?;
        self.enter_in_own_process().start(id, operation, report, WhenFull::WritableEvent)
    }

    /// The same, with a ticket for the outcome.
    pub(crate) fn start_with_ticket(&self, id: ConnId, operation: &NewOperation<'_>, holder: Holder) -> Result<Ticket> {
        self.enter()?.start_with_ticket(id, operation, holder, WhenFull::WritableEvent)
    }
}

impl Engine {
    fn begin_operation(&mut self) -> Result<()> {
        if self.stage == Stage::Closed {
            return Err(Error::Closed);
        }
        self.watch.note_call();
        #[cfg(feature = "tokio")]
        self.watch.reactor.note_send();
        // An RMA may complete within its call, so a loop of them would otherwise never make progress.
        self.tick_manually(1);
        Ok(())
    }

    pub(crate) fn start(
        &mut self,
        id: ConnId,
        operation: &NewOperation<'_>,
        report: Report,
        when_full: WhenFull,
    ) -> Result<()> {
        self.begin_operation()?;
        self.protocol.start(id, operation, report, when_full)
    }

    pub(crate) fn start_with_ticket(
        &mut self,
        id: ConnId,
        operation: &NewOperation<'_>,
        holder: Holder,
        when_full: WhenFull,
    ) -> Result<Ticket> {
        self.begin_operation()?;
        Ok(self.protocol.with_ticket(holder, |protocol, report| protocol.start(id, operation, report, when_full))?.0)
    }
}

/// An operation's place among those that wait for room on a connection, once it has one. It is given up on drop.
pub(crate) struct LinePlace<S: Deref<Target = Shared>> {
    pub(crate) shared: S,
    pub(crate) id: ConnId,
    place: Option<PlaceInLine>,
    /// It outlives the wait of a caller that gives up, so the line must not wait for it.
    pub(super) may_be_absent: bool,
}

impl<S: Deref<Target = Shared>> LinePlace<S> {
    pub(crate) fn new(shared: S, id: ConnId) -> Self {
        Self { shared, id, place: None, may_be_absent: false }
    }

    /// What to wait for before the next attempt.
    pub(crate) fn want(&self) -> Want {
        Want::Room(self.id, self.place.unwrap_or_default())
    }

    /// Takes a place for an operation that queues `len` bytes, unless it has one.
    pub(crate) fn join(&mut self, engine: &mut Engine, len: usize) {
        self.place.get_or_insert_with(|| engine.protocol.join_line(self.id, len, self.may_be_absent));
    }

    /// Calls `start`. It holds a place afterwards if that found the connection full, and none otherwise.
    pub(crate) fn attempt<T>(
        &mut self,
        engine: &mut Engine,
        len: usize,
        start: impl FnOnce(&mut Engine, WhenFull) -> Result<T>,
    ) -> Result<T> {
        let started = start(engine, WhenFull::Wait(self.place));
        if matches!(started, Err(Error::Full)) {
            self.join(engine, len);
        } else if let Some(place) = self.place.take() {
            engine.protocol.leave_line(self.id, place);
        }
        started
    }
}

impl<S: Deref<Target = Shared>> Drop for LinePlace<S> {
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
        let copy = message.to_vec().map(|bytes| Memory::keeping(bytes.into()));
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
