//! One attempt at an event.
//!
//! In a steady loop it goes through a chain of small functions, each of which ends by calling the next. So a run of
//! events does not pay for the registers that a round of progress needs.

use std::time::Instant;

use super::delivery::{Delivery, Packed, SlowEvent};
use super::desk::DeskSign;
use super::handle::SpareRefs;
use super::lock::BiasedGuard;
use super::pace::{Caller, Round};
use super::shared::{Engine, Shared};
use crate::link::Token;
use crate::protocol::{ConnectionEvent, FastEvent, NextEvent};

#[derive(Clone, Copy)]
enum Form<'a> {
    Borrowed(&'a DeskSign),
    Counted { owned: bool },
}

/// Why the quick way gave no event.
enum Miss {
    NoEvents,
    Other,
}

impl Engine {
    /// Takes the next event if it is a plain one, and needs no round of progress first.
    #[inline(always)]
    fn take_fast(&mut self, form: Form<'_>) -> Result<Delivery, Miss> {
        let Some(stock) = self.handles.get(self.protocol.current_connection()) else {
            return Err(if self.protocol.has_events() { Miss::Other } else { Miss::NoEvents });
        };
        if matches!(form, Form::Borrowed(sign) if !sign.is_free()) {
            return Err(Miss::Other);
        }
        match self.protocol.take_fast() {
            FastEvent::Recv(slot) => Ok(match form {
                Form::Borrowed(sign) => self.desk.lend_recv(sign, stock, slot, self.protocol.pool()),
                Form::Counted { owned } => stock.deliver(slot, owned),
            }),
            FastEvent::Sent(context) => Ok(match form {
                Form::Borrowed(sign) => self.desk.lend_sent(sign, stock, context),
                Form::Counted { .. } => Delivery::Sent(stock.hand_out(), context),
            }),
            FastEvent::Nothing => Err(Miss::NoEvents),
            FastEvent::Other => Err(Miss::Other),
        }
    }

    /// Takes the next event that has arrived. After each turn, a round of progress lets other connections in.
    #[inline(never)]
    pub(super) fn take(&mut self, owned: bool) -> Option<Delivery> {
        match self.take_fast(Form::Counted { owned }) {
            Ok(delivery) => Some(delivery),
            Err(Miss::Other) if self.protocol.has_events() => self.take_any(owned),
            Err(_) => None,
        }
    }

    #[inline(always)]
    fn take_any(&mut self, owned: bool) -> Option<Delivery> {
        loop {
            if self.protocol.turn_is_over() {
                self.round_between_events();
            }
            return Some(match self.protocol.take()? {
                NextEvent::Recv(token, slot) => self.stock(token).deliver(slot, owned),
                NextEvent::Connection(token, ConnectionEvent::Sent, context) => {
                    Delivery::Sent(self.stock(token).hand_out(), context)
                }
                NextEvent::Connection(token, notice, context) => {
                    let handle = self.stock(token).hand_out();
                    if let ConnectionEvent::Disconnected(_) | ConnectionEvent::Finished = notice {
                        let reason =
                            if let ConnectionEvent::Disconnected(reason) = notice { Some(reason) } else { None };
                        handle.keep_end(reason, self.protocol.last_counters(token));
                        self.forget_handle(&handle.shared().desk_sign, token);
                    }
                    if notice == ConnectionEvent::Finished {
                        continue;
                    }
                    Delivery::Slow(Box::new(SlowEvent::Connection(handle, notice, context)))
                }
                NextEvent::Endpoint(event) => Delivery::Slow(Box::new(SlowEvent::Endpoint(event))),
            });
        }
    }

    #[inline(always)]
    pub(super) fn stock(&mut self, token: Token) -> &mut SpareRefs {
        if self.handles.get(token).is_none() {
            self.add_stock(token);
        }
        self.handles.get(token).expect("just added")
    }

    #[cold]
    fn add_stock(&mut self, token: Token) {
        let (id, peer) = self.protocol.describe(token);
        self.handles.insert(self.shared.upgrade().expect("the caller has it"), id, peer.clone());
    }

    /// Goes on from a round of progress that found no plain event. One that finds only an ack may have a message right
    /// behind it.
    fn look_again(&mut self, caller: Caller, mut round: Round, owned: bool) -> Result<Delivery, Round> {
        for _ in 0..2 {
            if round != Round::Busy {
                break;
            } else if let Some(delivery) = self.take(owned) {
                return Ok(delivery);
            }
            self.protocol.renew_turn();
            round = self.look_for_news_out_of_line(caller);
        }
        if round == Round::Busy { self.take(owned).ok_or(round) } else { Err(round) }
    }

    #[inline(never)]
    pub(super) fn look_for_news_out_of_line(&mut self, caller: Caller) -> Round {
        self.look_for_news(caller)
    }
}

impl SpareRefs {
    #[inline(always)]
    fn deliver(&mut self, slot: crate::memory::Slot, owned: bool) -> Delivery {
        let (first, second) = self.hand_out_one_or_two(owned);
        Delivery::Recv(first, slot, second)
    }
}

impl Shared {
    #[inline(always)]
    fn form(&self, owned: bool) -> Form<'_> {
        if owned { Form::Counted { owned } } else { Form::Borrowed(&self.desk_sign) }
    }

    /// One attempt at an event, which is to be `OWNED` or lent.
    #[inline(always)]
    pub(crate) fn attempt<const OWNED: bool>(&self, caller: Caller) -> Option<Delivery> {
        self.attempt_packed::<OWNED>(caller).unpack()
    }

    #[inline(never)]
    fn attempt_packed<const OWNED: bool>(&self, caller: Caller) -> Packed<OWNED> {
        let Some(mut engine) = self.engine.lock_if_unflagged() else { return self.attempt_flagged(caller) };
        match engine.get().take_fast(self.form(OWNED)) {
            Ok(delivery) => Packed::new(Some(delivery)),
            Err(Miss::NoEvents) => self.attempt_with_progress(caller, engine),
            Err(Miss::Other) => self.finish_attempt(caller, engine, Round::Busy),
        }
    }

    #[inline(never)]
    fn attempt_with_progress<const OWNED: bool>(
        &self,
        caller: Caller,
        mut seated: BiasedGuard<'_, Engine>,
    ) -> Packed<OWNED> {
        let engine = seated.get();
        engine.protocol.renew_turn();
        let round = engine.look_for_news(caller);
        if round == Round::Busy
            && let Ok(delivery) = engine.take_fast(self.form(OWNED))
        {
            return Packed::new(Some(delivery));
        }
        self.finish_attempt(caller, seated, round)
    }

    #[inline(never)]
    fn finish_attempt<const OWNED: bool>(
        &self,
        caller: Caller,
        mut seated: BiasedGuard<'_, Engine>,
        round: Round,
    ) -> Packed<OWNED> {
        let round = match seated.get().look_again(caller, round, OWNED) {
            Ok(delivery) => return Packed::new(Some(delivery)),
            Err(round) => round,
        };
        let shows_events = seated.get().watch.shows_events();
        drop(seated);
        if shows_events && caller == Caller::Attempting {
            return self.attempt_entered(caller);
        }
        self.stand_back(caller, round);
        Packed::new(None)
    }

    /// Tasks that sleep on the endpoint need nothing of an attempt, unless it brings their news or no runtime is due to
    /// look at the endpoint for them.
    #[inline(never)]
    fn attempt_flagged<const OWNED: bool>(&self, caller: Caller) -> Packed<OWNED> {
        #[cfg(feature = "tokio")]
        if let Some(mut seated) = self.engine.lock_if_unflagged_except(super::shared::WATCHED)
            && let engine = seated.get()
            && !(engine.watch.needs_armed_links || engine.watch.shows_events() || engine.sleepers.await_events())
        {
            let outcome = engine.take_fast(self.form(OWNED)).or_else(|miss| {
                let mut round = Round::Busy;
                if let Miss::NoEvents = miss {
                    engine.protocol.renew_turn();
                    round = engine.look_for_news_out_of_line(caller);
                }
                engine.take_fast(self.form(OWNED)).or_else(|_| engine.look_again(caller, round, OWNED))
            });
            engine.watch.note_attempt(outcome.is_ok());
            let is_settled = engine.protocol.woken().is_empty()
                && !engine.protocol.has_long_sends()
                && engine.watch.reactor.call_is_due();
            drop(seated);
            if !is_settled {
                drop(self.try_enter());
            }
            return Packed::new(outcome.inspect_err(|&round| self.stand_back(caller, round)).ok());
        }
        self.attempt_entered(caller)
    }

    #[inline(never)]
    fn attempt_entered<const OWNED: bool>(&self, caller: Caller) -> Packed<OWNED> {
        let Some(mut engine) = self.try_enter() else { return Packed::new(self.shut_event()) };
        let mut outcome = engine.look_again(caller, Round::Busy, OWNED);
        // The descriptor may be readable for any reason, and only a tick deals with them all.
        if outcome.is_err() && caller == Caller::Attempting && engine.watch.shows_events() {
            engine.protocol.tick(Instant::now(), true);
            outcome = engine.take(OWNED).ok_or(Round::Empty).inspect_err(|_| engine.quieten(&self.signals));
        }
        engine.watch.note_attempt(outcome.is_ok());
        drop(engine);
        Packed::new(outcome.inspect_err(|&round| self.stand_back(caller, round)).ok())
    }

    /// In a forked child the endpoint has failed. During exit there are simply no more events.
    #[cold]
    pub(super) fn shut_event(&self) -> Option<Delivery> {
        self.check_process().err().map(Delivery::failure)
    }
}
