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
use crate::lock::Seated;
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
        self.0.get_mut(id.token() as usize)?.as_mut().filter(|slot| slot.id == id)
    }

    pub(super) fn remove(&mut self, id: Id) {
        if self.slot(id).is_some() {
            self.0[id.token() as usize] = None;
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
        let (slots, token) = (&mut self.handles.0, id.token() as usize);
        slots.resize_with(slots.len().max(token + 1), || None);
        slots[token] = Some(Slot { id, original: original.clone(), spare: None });
        Some(original)
    }
}

/// What a plain event borrows: the hot path's stand-in for a `Delivery`, filled where it lies. A thread keeps its loan
/// from one event to the next, and returns the parts only when it holds the lock anyway.
pub(super) struct Loan {
    /// The id of `connection`.
    id: Id,
    connection: Option<Connection>,
    payload: Payload,
}

impl Default for Loan {
    fn default() -> Self {
        Self { id: Id::NONE, connection: None, payload: Payload::default() }
    }
}

impl Handles {
    /// Gives the loan's handle back, and takes the spare of `id`. Returns false if that has no handle yet.
    #[cold]
    #[inline(never)]
    fn exchange(&mut self, loan: &mut Loan, id: Id) -> bool {
        if let Some(slot) = self.slot(loan.id) {
            slot.spare = loan.connection.take();
        }
        loan.connection = self.slot(id).map(|slot| slot.spare.take().unwrap_or_else(|| slot.original.clone()));
        loan.id = if loan.connection.is_some() { id } else { Id::NONE };
        loan.connection.is_some()
    }
}

impl Engine {
    #[inline(never)]
    fn borrow_queued(&mut self, loan: &mut Loan) -> Option<Plain> {
        let id = self.protocol.next_event_of().filter(|_| !self.closing)?;
        if loan.id != id && !self.handles.exchange(loan, id) {
            return None;
        }
        self.recycle(&mut loan.payload);
        self.protocol.take_plain(&mut loan.payload)
    }

    #[inline(always)]
    fn recycle(&mut self, payload: &mut Payload) {
        if payload.is_pooled() {
            self.protocol.recycle(std::mem::take(payload));
        }
    }
}

impl Shared {
    /// Takes a plain event, if that needs no round of progress.
    #[inline(never)]
    pub(super) fn borrow(&self, loan: &mut Loan) -> Option<Plain> {
        let mut seated = self.seat()?;
        let protocol = &mut seated.get().as_mut()?.protocol;
        if !protocol.has_events()
            && let Some(context) = protocol.take_acked(loan.id)
        {
            return Some(Plain::Sent(context));
        }
        Self::borrow_next(seated, loan)
    }

    /// A function of its own, so that a run of `Send` events need not save the registers that this uses.
    #[inline(never)]
    fn borrow_next(mut seated: Seated<'_, Option<Engine>>, loan: &mut Loan) -> Option<Plain> {
        let engine = seated.get().as_mut()?;
        if engine.protocol.has_events() {
            engine.borrow_queued(loan)
        } else {
            engine.take_direct(loan.id, &mut loan.payload)
        }
    }

    /// See [`Engine::look`]. `Busy` also means that it takes a full attempt to tell.
    #[inline(never)]
    pub(super) fn look(&self, patient: bool) -> Round {
        let round = self.quickly(|engine| Some(engine.look(patient))).unwrap_or(Round::Busy);
        self.pause(round);
        round
    }

    /// Returns what an event borrowed. Either part may just as well be dropped.
    pub(crate) fn give_back(&self, connection: Option<Connection>, mut payload: Payload) {
        if !self.origin.is_current() {
            return;
        }
        let pooled = payload.is_pooled();
        let put_back = |engine: &mut Option<Engine>| {
            let Some(engine) = engine else { return };
            engine.recycle(&mut payload);
            if let Some(slot) = connection.as_ref().and_then(|connection| engine.handles.slot(connection.id())) {
                slot.spare = connection;
            }
        };
        match self.engine.lock_if_biased() {
            Some(mut seated) => put_back(seated.get()),
            None if pooled => put_back(&mut self.engine.lock()),
            // The mutex costs more than dropping a handle does.
            None => {}
        }
    }
}

impl Loan {
    #[inline(always)]
    pub(super) fn lend<R>(&self, plain: Plain, f: impl FnOnce(Event<'_>) -> R) -> R {
        let connection = self.connection.as_ref().expect("a plain event has its connection");
        // Two calls, so that each copy of an inlined closure knows its event.
        match plain {
            Plain::Recv => f(Event::Recv { connection, data: self.payload.bytes() }),
            Plain::Sent(context) => f(Event::Send { connection, context, result: Ok(()) }),
        }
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
        let loan = Loan { id: Id::NONE, connection, payload };
        let result = loan.lend(plain, f);
        shared.give_back(loan.connection, loan.payload);
        result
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
