//! One attempt at an event.
//!
//! The fast path is a chain of small functions, each of which ends by calling the next. So a run of events does not pay
//! for the registers that a round of progress needs. `LEND` says whether the caller only lends the event to a closure.

use std::time::Instant;

use super::backoff::{Caller, Round};
use super::delivery::{Delivery, PackedDelivery, SlowEvent};
use super::event_refs::SpareRefs;
use super::handle::Handle;
use super::lock::BiasedGuard;
use super::shared::{ConnInfo, Engine, Shared};
use crate::link::Token;
use crate::memory::Slot;
use crate::protocol::{ConnectionEvent, FastEvent, MAX_SHORT_MESSAGE, NextEvent};

/// Why the fast path gave no event.
enum Miss {
    NoEvents,
    NeedsSlowPath,
}

#[inline(always)]
fn owned_recv(refs: &mut SpareRefs<ConnInfo>, slot: Slot) -> Delivery {
    let [first, second] = refs.take();
    Delivery::Recv(Handle::of(first), slot, Handle::of(second))
}

impl Engine {
    /// Takes the next event if it is a message or a success of the current connection.
    #[inline(always)]
    fn take_fast(&mut self, lend: bool) -> Result<Delivery, Miss> {
        let (token, protocol) = (self.protocol.current_connection(), &mut self.protocol);
        let event = if lend && let Some(lender) = self.refs.lender(token) {
            match protocol.take_fast() {
                FastEvent::Recv(slot) => {
                    let (event, previous) = lender.lend_message(slot);
                    if let Some(previous) = previous {
                        protocol.pool().keep(previous);
                    }
                    return Ok(Delivery::LentRecv(event));
                }
                FastEvent::Sent(context) => return Ok(Delivery::LentSent(lender.lend(), context)),
                other => other,
            }
        } else if !lend && let Some(refs) = self.refs.get(token) {
            match protocol.take_fast() {
                FastEvent::Recv(slot) => return Ok(owned_recv(refs, slot)),
                FastEvent::Sent(context) => return Ok(Delivery::Sent(Handle::from_spares(refs), context)),
                other => other,
            }
        } else {
            return Err(if protocol.has_events() { Miss::NeedsSlowPath } else { Miss::NoEvents });
        };
        Err(if matches!(event, FastEvent::Nothing) { Miss::NoEvents } else { Miss::NeedsSlowPath })
    }

    #[inline(always)]
    fn prepare_loan(&mut self, lend: bool) {
        if lend {
            self.refs.prepare_loan(self.protocol.current_connection());
        }
    }

    /// Takes the next event that has arrived.
    #[inline(never)]
    pub(super) fn take(&mut self, lend: bool) -> Option<Delivery> {
        self.prepare_loan(lend);
        match self.take_fast(lend) {
            Ok(delivery) => Some(delivery),
            Err(Miss::NeedsSlowPath) if self.protocol.has_events() => self.take_slowly(lend),
            Err(_) => None,
        }
    }

    /// After each turn, a round of progress lets other connections in.
    fn take_slowly(&mut self, lend: bool) -> Option<Delivery> {
        loop {
            if self.protocol.turn_is_over() {
                self.round_between_events();
            }
            let (token, event, context) = match self.protocol.take()? {
                NextEvent::Recv(token, slot) => return Some(self.deliver_message(token, slot, lend)),
                NextEvent::Endpoint(event) => return Some(Delivery::Slow(Box::new(SlowEvent::Endpoint(event)))),
                NextEvent::Connection(token, event, context) => (token, event, context),
            };
            let handle = Handle::from_spares(self.refs_of(token));
            if let ConnectionEvent::Disconnected(_) | ConnectionEvent::Finished = event {
                let reason = if let ConnectionEvent::Disconnected(reason) = event { Some(reason) } else { None };
                handle.keep_end(reason, self.protocol.last_counters(token));
                self.refs.remove(token);
            }
            match event {
                ConnectionEvent::Sent => return Some(Delivery::Sent(handle, context)),
                ConnectionEvent::Finished => continue,
                _ => {}
            }
            return Some(Delivery::Slow(Box::new(SlowEvent::Connection(handle, event, context))));
        }
    }

    fn deliver_message(&mut self, token: Token, slot: Slot, lend: bool) -> Delivery {
        self.refs_of(token);
        self.prepare_loan(lend);
        // A lent message is kept until the next one, which would hold a long one's memory.
        let Some(lender) = self.refs.lender(token).filter(|_| lend && slot.len() <= MAX_SHORT_MESSAGE) else {
            return owned_recv(self.refs_of(token), slot);
        };
        let (event, previous) = lender.lend_message(slot);
        if let Some(previous) = previous {
            self.protocol.pool().put(previous);
        }
        Delivery::LentRecv(event)
    }

    #[inline]
    pub(super) fn refs_of(&mut self, token: Token) -> &mut SpareRefs<ConnInfo> {
        if self.refs.get(token).is_none() {
            self.add_refs(token);
        }
        self.refs.get(token).expect("they have just been added")
    }

    #[cold]
    fn add_refs(&mut self, token: Token) {
        let ((id, peer), shared) = (self.protocol.describe(token), self.shared.upgrade().expect("the caller has it"));
        self.refs.insert(token, ConnInfo::new(shared, id, peer.clone(), false));
    }

    /// Goes on from a round of progress after which the fast path gave no event. A round that finds only an ack may have a
    /// message right behind it, so this makes up to two more.
    fn take_or_poll(&mut self, caller: Caller, mut round: Round, lend: bool) -> Result<Delivery, Round> {
        for _ in 0..2 {
            if round != Round::Busy {
                break;
            }
            if let Some(delivery) = self.take(lend) {
                return Ok(delivery);
            }
            self.protocol.renew_turn();
            round = self.poll_links(caller);
        }
        if round == Round::Busy { self.take(lend).ok_or(round) } else { Err(round) }
    }
}

impl Shared {
    #[inline(always)]
    pub(crate) fn attempt<const LEND: bool>(&self, caller: Caller) -> Option<Delivery> {
        self.attempt_packed::<LEND>(caller).unpack(LEND)
    }

    #[inline(never)]
    fn attempt_packed<const LEND: bool>(&self, caller: Caller) -> PackedDelivery {
        let Some(mut guard) = self.engine.lock_if_unflagged() else { return self.attempt_flagged(caller, LEND) };
        match guard.get().take_fast(LEND) {
            Ok(delivery) => Some(delivery).into(),
            Err(Miss::NoEvents) => self.attempt_with_progress::<LEND>(caller, guard),
            Err(Miss::NeedsSlowPath) => self.finish_attempt(caller, guard, Round::Busy, LEND),
        }
    }

    #[inline(never)]
    fn attempt_with_progress<const LEND: bool>(
        &self,
        caller: Caller,
        mut guard: BiasedGuard<'_, Engine>,
    ) -> PackedDelivery {
        let engine = guard.get();
        engine.protocol.renew_turn();
        let round = engine.poll_links_inline(caller);
        engine.prepare_loan(LEND);
        if round == Round::Busy
            && let Ok(delivery) = engine.take_fast(LEND)
        {
            return Some(delivery).into();
        }
        self.finish_attempt(caller, guard, round, LEND)
    }

    #[inline(never)]
    fn finish_attempt(
        &self,
        caller: Caller,
        mut guard: BiasedGuard<'_, Engine>,
        round: Round,
        lend: bool,
    ) -> PackedDelivery {
        let outcome = guard.get().take_or_poll(caller, round, lend);
        let must_clear_readiness = outcome.is_err() && caller == Caller::Attempting && guard.get().watch.shows_events;
        drop(guard);
        if must_clear_readiness {
            return self.attempt_entered(caller, lend);
        }
        outcome.inspect_err(|&round| self.yield_if_contended(caller, round)).ok().into()
    }

    /// If only sleeping tasks keep a flag raised, this skips `Shared::enter`, unless a task must be woken or no runtime is
    /// due to poll the endpoint for them.
    #[inline(never)]
    fn attempt_flagged(&self, caller: Caller, lend: bool) -> PackedDelivery {
        #[cfg(feature = "tokio")]
        if let Some(mut guard) = self.engine.lock_if_unflagged_except(super::shared::WATCHED)
            && let engine = guard.get()
            && !(engine.watch.needs_armed_links || engine.watch.shows_events || engine.sleepers.await_events())
        {
            let outcome = engine.take_or_poll(caller, Round::Busy, lend);
            engine.watch.note_attempt(outcome.is_ok());
            let is_ready_to_unlock = engine.protocol.woken().is_empty()
                && !engine.protocol.holds_long_messages()
                && engine.watch.reactor.call_is_due();
            drop(guard);
            if !is_ready_to_unlock {
                drop(self.try_enter());
            }
            return outcome.inspect_err(|&round| self.yield_if_contended(caller, round)).ok().into();
        }
        self.attempt_entered(caller, lend)
    }

    #[inline(never)]
    fn attempt_entered(&self, caller: Caller, lend: bool) -> PackedDelivery {
        let Some(mut engine) = self.try_enter() else { return self.closed_event().into() };
        let mut outcome = engine.take_or_poll(caller, Round::Busy, lend);
        // The descriptor may be readable for any reason, and only a tick deals with them all.
        if outcome.is_err() && caller == Caller::Attempting && engine.watch.shows_events {
            engine.protocol.tick(Instant::now(), true);
            outcome = engine.take(lend).ok_or(Round::Empty).inspect_err(|_| engine.clear_readiness(&self.signals));
        }
        engine.watch.note_attempt(outcome.is_ok());
        drop(engine);
        outcome.inspect_err(|&round| self.yield_if_contended(caller, round)).ok().into()
    }

    /// In a forked child the endpoint has failed. During exit there are simply no more events.
    #[cold]
    pub(super) fn closed_event(&self) -> Option<Delivery> {
        self.check_process().err().map(Delivery::failure)
    }
}
