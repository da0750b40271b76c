//! One attempt at an event.

use std::time::Instant;

use super::handle::{Handle, Stock};
use super::pace::{Caller, Round};
use super::shared::{Engine, Shared};
use crate::error::Error;
use crate::link::Token;
use crate::memory::Slot;
use crate::protocol::{Event, General, Notice, Plain};

/// An event on its way out of the lock.
pub(crate) enum Delivery {
    /// If the event is to be owned, the message gets a second handle, through which its slot goes back.
    Recv(Handle, Slot, Option<Handle>),
    /// A success, with its context.
    Sent(Handle, u64),
    Notice(Handle, Notice, u64),
    General(General),
}

impl Delivery {
    pub(super) fn failure(error: Error) -> Self {
        Self::General(General::DeviceFailed(error.into()))
    }
}

impl Engine {
    /// Takes the next event if it is a plain one, and needs no round of progress first.
    #[inline(always)]
    fn take_plain(&mut self, owned: bool) -> Option<Delivery> {
        let stock = self.handles.get(self.protocol.whose_turn())?;
        Some(match self.protocol.take_plain()? {
            Plain::Recv(slot) => Delivery::Recv(stock.hand_out(), slot, owned.then(|| stock.hand_out())),
            Plain::Sent(context) => Delivery::Sent(stock.hand_out(), context),
        })
    }

    /// Takes the next event that has arrived. After each turn, a round of progress lets other connections in.
    #[inline(always)]
    pub(super) fn take(&mut self, owned: bool) -> Option<Delivery> {
        self.take_plain(owned).or_else(|| if self.protocol.has_events() { self.take_any(owned) } else { None })
    }

    #[inline(never)]
    fn take_any(&mut self, owned: bool) -> Option<Delivery> {
        if self.protocol.turn_is_over() {
            self.round_between_events();
        }
        Some(match self.protocol.take()? {
            Event::Recv(token, slot) => {
                let stock = self.stock(token);
                Delivery::Recv(stock.hand_out(), slot, owned.then(|| stock.hand_out()))
            }
            Event::Notice(token, Notice::Sent, context) => Delivery::Sent(self.stock(token).hand_out(), context),
            Event::Notice(token, notice, context) => {
                let handle = self.stock(token).hand_out();
                if let Notice::Disconnected(_) = notice {
                    self.handles.remove(token);
                }
                Delivery::Notice(handle, notice, context)
            }
            Event::General(event) => Delivery::General(event),
        })
    }

    #[inline(always)]
    fn stock(&mut self, token: Token) -> &mut Stock {
        if self.handles.get(token).is_none() {
            let (id, peer) = self.protocol.describe(token);
            return self.handles.insert(self.shared.upgrade().expect("the caller has it"), id, peer.clone());
        }
        self.handles.get(token).expect("just checked")
    }

    /// Makes progress if no event waits, and takes one. Without one, it says what the last round came to.
    #[inline(always)]
    fn look(&mut self, caller: Caller, owned: bool) -> Result<Delivery, Round> {
        let mut round = Round::Busy;
        if !self.protocol.has_events() {
            self.protocol.renew_turn();
            round = self.look_for_news(caller);
        }
        self.take(owned).ok_or(round)
    }
}

impl Shared {
    /// One attempt at an event, which is to be `OWNED` or lent.
    #[inline(never)]
    pub(crate) fn attempt<const OWNED: bool>(&self, caller: Caller) -> Option<Delivery> {
        if let Some(mut engine) = self.engine.lock_if_unflagged()
            && let delivery @ Some(_) = engine.get().take_plain(OWNED)
        {
            return delivery;
        }
        self.attempt_with_progress::<OWNED>(caller)
    }

    /// A function of its own, so that a run of events need not save the registers that this uses.
    #[inline(never)]
    fn attempt_with_progress<const OWNED: bool>(&self, caller: Caller) -> Option<Delivery> {
        let Some(mut engine) = self.engine.lock_if_unflagged() else { return self.attempt_entered(caller, OWNED) };
        let round = match engine.get().look(caller, OWNED) {
            Ok(delivery) => return Some(delivery),
            Err(round) => round,
        };
        let has_descriptor = engine.get().watch.has_descriptor();
        drop(engine);
        if has_descriptor {
            return self.attempt_entered(caller, OWNED);
        }
        self.stand_back(caller, round);
        None
    }

    #[inline(never)]
    fn attempt_entered(&self, caller: Caller, owned: bool) -> Option<Delivery> {
        let Some(mut engine) = self.try_enter() else { return self.shut_event() };
        let mut outcome = engine.look(caller, owned);
        // The descriptor may be readable for any reason, and only a tick deals with them all.
        if outcome.is_err() && caller == Caller::Attempting && engine.watch.has_descriptor() {
            engine.protocol.tick(Instant::now(), true);
            outcome = engine.take(owned).ok_or(Round::Empty).inspect_err(|_| engine.quieten(&self.signals));
        }
        engine.watch.note_attempt(outcome.is_ok());
        drop(engine);
        outcome.inspect_err(|&round| self.stand_back(caller, round)).ok()
    }

    /// In a forked child the endpoint has failed. During exit there are simply no more events.
    #[cold]
    pub(super) fn shut_event(&self) -> Option<Delivery> {
        self.check_process().err().map(Delivery::failure)
    }
}
