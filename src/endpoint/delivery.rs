//! Turning the protocol's notices into the program's events.
//!
//! An event lends a `Connection`. Cloning one for each would cost two atomic operations, so each connection has a
//! spare handle that goes out with the event and comes back after it.

use std::sync::Arc;

use super::Shared;
use super::shared::Engine;
use crate::connection::Connection;
use crate::error::{Error, Result};
use crate::event::{Event, Message, OwnedEvent};
use crate::protocol::{Id, Item, Notice, Payload, Peer, Rare};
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
        let spare = self.handles.slot(item.id).and_then(|slot| slot.spare.take());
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

impl Shared {
    /// Returns what an event borrowed. Either part may just as well be dropped.
    #[inline(always)]
    pub(crate) fn give_back(&self, connection: Option<Connection>, payload: Payload) {
        if self.check_process().is_err() {
            return;
        }
        // Without the bias, the mutex costs more than dropping a handle does.
        let guard = if payload.is_pooled() { Some(self.engine.lock()) } else { self.engine.lock_if_biased() };
        let Some(mut guard) = guard else { return };
        let Some(engine) = &mut *guard else { return };
        engine.protocol.recycle(payload);
        if let Some(slot) = connection.as_ref().and_then(|connection| engine.handles.slot(connection.id())) {
            slot.spare = connection;
        }
    }
}

impl Delivery {
    pub(super) fn failure(error: Error) -> Self {
        Self { item: Item::failure(error), connection: None }
    }

    #[inline(always)]
    pub(super) fn lend<R>(self, shared: &Arc<Shared>, f: impl FnOnce(Event<'_>) -> R) -> R {
        let event = match (&self.item.notice, &self.connection) {
            (Notice::Recv { payload, .. }, Some(connection)) => Event::Recv { connection, data: payload.bytes() },
            (&Notice::Send { context, fault: None }, Some(connection)) => {
                Event::Send { connection, context, result: Ok(()) }
            }
            _ => return self.lend_rare(shared, f),
        };
        let result = f(event);
        let payload = if let Notice::Recv { payload, .. } = self.item.notice { payload } else { Payload::default() };
        shared.give_back(self.connection, payload);
        result
    }

    #[cold]
    fn lend_rare<R>(self, shared: &Arc<Shared>, f: impl FnOnce(Event<'_>) -> R) -> R {
        self.into_owned(shared).lend(f)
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
