//! Turning the protocol's notices into the program's events.
//!
//! An event lends a `Connection`. Cloning one for each would cost two atomic operations, so each connection has a
//! spare handle that goes out with the event and comes back after it.

use std::sync::Arc;

use super::Shared;
use super::shared::Engine;
use super::waiting::Round;
use crate::connection::Connection;
use crate::error::{Error, Result};
use crate::event::{Event, Message, OwnedEvent};
use crate::protocol::{Id, Item, Notice, Payload, Peer, Plain, Rare};
use crate::request::ConnectRequest;

struct Slot {
    id: Id,
    original: Connection,
    spare: Option<Connection>,
}

/// The handles of the connections that have events to come, by token.
#[derive(Default)]
pub(super) struct Handles(Vec<Option<Slot>>);

impl Handles {
    #[inline(always)]
    fn slot(&mut self, id: Id) -> Option<&mut Slot> {
        self.0.get_mut(id.token as usize)?.as_mut().filter(|slot| slot.id == id)
    }

    pub(super) fn remove(&mut self, id: Id) {
        if self.slot(id).is_some() {
            self.0[id.token as usize] = None;
        }
    }
}

/// An event on its way out of the lock.
pub(super) struct Delivery {
    item: Item,
    connection: Option<Connection>,
}

impl Engine {
    #[inline(always)]
    pub(super) fn take(&mut self, shared: &Arc<Shared>) -> Option<Delivery> {
        let item = self.protocol.take()?;
        // Only these come back, so only they get the spare.
        let plain = matches!(item.notice, Notice::Recv { .. } | Notice::Send { fault: None, .. });
        let spare = self.handles.slot(item.id).filter(|_| plain).and_then(|slot| slot.spare.take());
        let connection = if spare.is_some() { spare } else { self.handle(shared, item.id) };
        if let Notice::Other(rare) = &item.notice
            && let Rare::Disconnected(..) = **rare
        {
            self.handles.remove(item.id);
        }
        Some(Delivery { item, connection })
    }

    #[cold]
    pub(super) fn handle(&mut self, shared: &Arc<Shared>, id: Id) -> Option<Connection> {
        if let Some(slot) = self.handles.slot(id) {
            return Some(slot.original.clone());
        }
        let original = Connection::new(Arc::clone(shared), id, self.protocol.peer(id)?.clone());
        let (slots, token) = (&mut self.handles.0, id.token as usize);
        slots.resize_with(slots.len().max(token + 1), || None);
        slots[token] = Some(Slot { id, original: original.clone(), spare: None });
        Some(original)
    }
}

/// What a plain event borrows: the hot path's stand-in for a `Delivery`, filled where it lies.
#[derive(Default)]
pub(super) struct Loan {
    connection: Option<Connection>,
    payload: Payload,
}

pub(super) enum Borrowed {
    Plain(Plain),
    Nothing,
    /// It takes a full attempt to tell.
    Unsure,
}

impl Engine {
    #[inline(always)]
    fn borrow(&mut self, loan: &mut Loan) -> Option<Plain> {
        self.protocol.take_plain(&mut loan.payload, |id| {
            self.handles.slot(id).is_some_and(|slot| {
                std::mem::swap(&mut slot.spare, &mut loan.connection);
                loan.connection.is_some()
            })
        })
    }

    #[inline(always)]
    fn restore(&mut self, loan: &mut Loan) {
        if loan.payload.is_pooled() {
            self.protocol.recycle(std::mem::take(&mut loan.payload));
        }
        if let Some(slot) = loan.connection.as_ref().and_then(|connection| self.handles.slot(connection.id())) {
            std::mem::swap(&mut slot.spare, &mut loan.connection);
        }
    }
}

impl Shared {
    /// One attempt at a plain event.
    pub(super) fn borrow(&self, loan: &mut Loan) -> Borrowed {
        let mut round = Round::Busy;
        let plain = self.quickly(|engine| {
            if !engine.protocol.has_events() && !engine.watch.has_descriptor() {
                round = engine.round();
            }
            let plain = engine.borrow(loan);
            if plain.is_none() && engine.protocol.has_events() {
                round = Round::Busy;
            }
            plain
        });
        match (plain, round) {
            (Some(plain), _) => Borrowed::Plain(plain),
            (None, Round::Busy) => Borrowed::Unsure,
            (None, round) => {
                self.pause(round);
                Borrowed::Nothing
            }
        }
    }

    /// Takes a plain event if one is queued already.
    pub(super) fn borrow_queued(&self, loan: &mut Loan) -> Option<Plain> {
        self.quickly(|engine| if engine.closing { None } else { engine.borrow(loan) })
    }

    /// Returns what an event borrowed. Whatever stays in the loan is simply dropped.
    fn restore(&self, loan: &mut Loan) {
        if !self.origin.is_current() {
            return;
        }
        match self.engine.lock_if_biased() {
            Some(mut seated) => {
                if let Some(engine) = seated.get() {
                    engine.restore(loan);
                }
            }
            None if loan.payload.is_pooled() => self.restore_slowly(loan),
            // The mutex costs more than dropping a handle does.
            None => {}
        }
    }

    #[inline(never)]
    fn restore_slowly(&self, loan: &mut Loan) {
        self.engine.lock().iter_mut().for_each(|engine| engine.restore(loan));
    }

    pub(crate) fn recycle(&self, payload: Payload) {
        self.restore(&mut Loan { connection: None, payload });
    }
}

impl Loan {
    #[inline(always)]
    pub(super) fn lend<R>(&mut self, plain: Plain, shared: &Shared, f: impl FnOnce(Event<'_>) -> R) -> R {
        let connection = self.connection.as_ref().expect("a plain event has its connection");
        // Two calls, so that each copy of an inlined closure knows its event.
        let result = match plain {
            Plain::Recv => f(Event::Recv { connection, data: self.payload.bytes() }),
            Plain::Sent(context) => f(Event::Send { connection, context, result: Ok(()) }),
        };
        shared.restore(self);
        result
    }
}

impl Delivery {
    pub(super) fn failure(error: Error) -> Self {
        Self { item: Item::failure(error), connection: None }
    }

    #[inline(never)]
    pub(super) fn lend<R>(self, shared: &Arc<Shared>, f: impl FnOnce(Event<'_>) -> R) -> R {
        let Self { item: Item { id, notice }, connection } = self;
        let (plain, payload) = match notice {
            Notice::Recv { payload, .. } => (Plain::Recv, payload),
            Notice::Send { context, fault: None } => (Plain::Sent(context), Payload::default()),
            notice => return Self { item: Item { id, notice }, connection }.into_owned(shared).lend(f),
        };
        Loan { connection, payload }.lend(plain, shared, f)
    }

    pub(super) fn into_owned(self, shared: &Arc<Shared>) -> OwnedEvent {
        let Self { item: Item { id, notice }, connection } = self;
        let known = |connection: Option<Connection>| connection.expect("a connection's event has its handle");
        let opened = |connection: Option<Connection>, peer: Result<Peer>| {
            peer.map(|peer| connection.unwrap_or_else(|| Connection::new(Arc::clone(shared), id, peer)))
        };
        match notice {
            Notice::Recv { payload, .. } => {
                OwnedEvent::Recv { connection: known(connection), data: Message::new(payload, shared) }
            }
            Notice::Send { context, fault } => {
                let result = fault.map_or(Ok(()), |fault| Err(fault.into()));
                OwnedEvent::Send { connection: known(connection), context, result }
            }
            Notice::Writable => OwnedEvent::Writable { connection: known(connection) },
            Notice::Wake(context) => OwnedEvent::Wake { context },
            Notice::Other(rare) => match *rare {
                Rare::Request(request) => {
                    OwnedEvent::ConnectRequest(ConnectRequest::new(Arc::clone(shared), id, request))
                }
                Rare::Connect(context, peer) => OwnedEvent::Connect { context, result: opened(connection, peer) },
                Rare::Accept(context, peer) => OwnedEvent::Accept { context, result: opened(connection, peer) },
                Rare::Disconnected(reason, peer) => {
                    let connection = connection.unwrap_or_else(|| Connection::new(Arc::clone(shared), id, peer));
                    OwnedEvent::Disconnected { connection, reason }
                }
                Rare::KeepaliveTimedOut => OwnedEvent::KeepaliveTimedOut { connection: known(connection) },
                Rare::Failed(error) => OwnedEvent::DeviceFailed { error },
            },
        }
    }
}
