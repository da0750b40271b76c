//! Operations and connects that are started now, and looked at one by one later.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fmt, slice};

use bytes::Bytes;

use super::connection::{Parts, io_slices, long_message};
use super::{Connection, Endpoint, Readiness, Rma};
use crate::error::{Error, Result};
use crate::memory::Direction;
use crate::protocol::{Attribute, ConnId, Holder, NewOperation, Outcome, Protocol, Report, Want, WhenFull};
use crate::runtime::{Engine, Handle, LinePlace, Shared, TicketGuard};
use crate::uri::Address;

/// What [`Connection::start`] is to do.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Work<'a> {
    /// See [`Connection::send`].
    Send(&'a [u8]),
    /// See [`Connection::send_bytes`].
    SendBytes(&'a Bytes),
    /// See [`Connection::send_parts`].
    SendParts(&'a [Bytes]),
    /// See [`Connection::write`].
    Write(Rma<'a>),
    /// See [`Connection::read`].
    Read(Rma<'a>),
    /// Sends nothing, and ends once every earlier send and RMA has. Success means that the messages have arrived.
    Flush,
}

/// Keeps the order of operations that have to wait for room.
///
/// A call that is given one and finds its connection full takes a place in line. No later operation starts until the call
/// has been made again with another result, or this is dropped.
#[derive(Default)]
pub struct Place(Option<LinePlace<Arc<Shared>>>);

impl Place {
    /// A wait until the call is worth making again. It is `None` if the call did not find its connection full.
    pub fn readiness(&self) -> Option<Readiness> {
        self.0.as_ref().map(|in_line| Readiness::new(&in_line.shared, in_line.want()))
    }

    fn attempt<T>(
        &mut self,
        connection: &Connection,
        len: usize,
        start: impl FnOnce(&mut Engine, WhenFull) -> Result<T>,
    ) -> Result<T> {
        let (shared, id) = (connection.shared(), connection.id());
        let held = self.0.take().filter(|in_line| in_line.id == id && Arc::ptr_eq(&in_line.shared, shared));
        let mut in_line = held.unwrap_or_else(|| LinePlace::new(Arc::clone(shared), id));
        let started = in_line.attempt(&mut *shared.enter()?, len, start);
        self.0 = matches!(started, Err(Error::Full)).then_some(in_line);
        started
    }
}

impl fmt::Debug for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Place").field("is_in_line", &self.0.is_some()).finish()
    }
}

/// For bindings and other event loops: see [`Readiness`].
impl Connection {
    /// Starts a send or an RMA, and gives the way to its outcome. With an `event` context, a `Send` event also follows.
    ///
    /// # Errors
    /// As for the call that the [`Work`] names. After [`Error::Full`], wait for the `place`, or with none for `Writable`.
    pub fn start(&self, work: Work<'_>, event: Option<u64>, place: Option<&mut Place>) -> Result<Operation> {
        let (shared, id, holder) = (self.shared(), self.id(), Holder::Program(event));
        let slices: Parts<IoSlice<'_>>;
        let operation = match work {
            Work::Write(rma) => rma.operation(Direction::Write, shared)?,
            Work::Flush if event.is_some() => return Err(Error::invalid("a flush has no event")),
            Work::Flush => NewOperation::Flush,
            Work::Read(rma) => rma.operation(Direction::Read, shared)?,
            Work::SendBytes(data) => return self.start(Work::SendParts(slice::from_ref(data)), event, place),
            Work::SendParts(parts) => {
                slices = io_slices(parts);
                long_message(parts)?.unwrap_or(NewOperation::Message(&slices))
            }
            Work::Send(data) => {
                slices = [IoSlice::new(data)].into_iter().collect();
                self.message(&slices)?
            }
        };
        let start = |engine: &mut Engine, when_full| engine.start_with_ticket(id, &operation, holder, when_full);
        let ticket = match place {
            Some(place) => place.attempt(self, operation.queued_bytes(), start)?,
            None => shared.start_with_ticket(id, &operation, holder)?,
        };
        Ok(Operation(TicketGuard::new(Arc::clone(shared), id, ticket)))
    }

    /// Checks that there is room for the latest operation that was refused with [`Error::Full`] and had no place. It starts
    /// nothing, and reserves nothing.
    ///
    /// # Errors
    /// The connection has ended or is full. After [`Error::Full`], wait for the `place` and call again, or drop it.
    pub fn check_room(&self, place: &mut Place) -> Result<()> {
        let bytes = self.shared().enter()?.protocol.last_refused_len(self.id());
        place.attempt(self, bytes, |engine, when_full| engine.protocol.check_room_for(self.id(), bytes, when_full))
    }

    /// Sends a message of which nothing more is heard. It can fail only with its connection, which a later call shows.
    ///
    /// # Errors
    /// As for [`send`](Self::send). After [`Error::Full`], wait for the `place`.
    #[inline]
    pub fn try_feed(&self, data: &[u8], place: &mut Place) -> Result<()> {
        if place.0.is_none() && self.shared().send_fast(self.id(), &[data.into()], Report::NONE) {
            return Ok(());
        }
        let parts = [IoSlice::new(data)];
        let message = self.message(&parts)?;
        place.attempt(self, data.len(), |engine, when_full| engine.start(self.id(), &message, Report::NONE, when_full))
    }
}

/// A send or an RMA from [`Connection::start`]. It runs to its end if this is dropped, and after a `disconnect` too.
///
/// Until its [outcome](Self::outcome) has been taken, or its event if it has one, a failed RMA fails the next fenced one, and a send that
/// was lost counts as [undelivered](Error::Undelivered).
pub struct Operation(TicketGuard<Arc<Shared>>);

impl Operation {
    /// A wait for its end. From then on nothing touches its buffer.
    pub fn readiness(&self) -> Readiness {
        Readiness::new(&self.0.shared, Want::Outcome(self.0.ticket))
    }

    /// The same, but for a message over 64 KiB it is ready as soon as the link has taken the last byte.
    pub fn buffer_readiness(&self) -> Readiness {
        Readiness::new(&self.0.shared, Want::BufferFreed(self.0.ticket))
    }

    /// `None` while it runs. This makes no progress.
    pub fn outcome(&self) -> Option<Result<()>> {
        self.0.outcome().map(|outcome| outcome.map(drop))
    }

    /// Takes the buffer back without waiting for the peer, for a caller that has been cancelled.
    ///
    /// A message still arrives whole, since what is left of it goes from a copy. An RMA whose bytes have not all moved fails
    /// with [`RmaFault::Recalled`](crate::RmaFault::Recalled), and its completion message is never sent. Its destination may then
    /// hold any bytes. Only a copy that an adapter or a GPU has already been given may still land in our region.
    pub fn recall(&self) {
        self.0.recall();
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").finish_non_exhaustive()
    }
}

/// For bindings and other event loops: see [`Readiness`].
impl Endpoint {
    /// Like [`connect`](Self::connect), but gives the way to its outcome, with no `Connect` event.
    pub fn start_connect(
        &self,
        uri: &str,
        payload: &[u8],
        attribute: Attribute,
        context: u64,
        timeout: Option<Duration>,
    ) -> Result<Connecting> {
        let address = Address::resolve(uri)?;
        self.connect_by(|protocol, report| protocol.connect(&address, payload, attribute, context, timeout, report))
    }

    /// Starts a reliable, ordered connection that has an inbox from the first.
    pub(super) fn start_dial(&self, address: &Address, payload: &[u8]) -> Result<Connecting> {
        self.connect_by(|protocol, report| {
            let connected = protocol.connect(address, payload, Attribute::ReliableOrdered, 0, None, report);
            connected.inspect(|&id| protocol.add_inbox_before_opening(id))
        })
    }

    pub(super) fn connect_by(
        &self,
        connect: impl FnOnce(&mut Protocol, Report) -> Result<ConnId>,
    ) -> Result<Connecting> {
        let (ticket, id) = self.shared().enter()?.protocol.with_ticket(Holder::Caller, connect)?;
        Ok(Connecting {
            ticket: TicketGuard::new(Arc::clone(self.shared()), id, ticket),
            is_taken: AtomicBool::new(false),
        })
    }
}

/// A connect from [`Endpoint::start_connect`]. Dropping it before its outcome is taken ends the attempt, or disconnects.
pub struct Connecting {
    pub(super) ticket: TicketGuard<Arc<Shared>>,
    is_taken: AtomicBool,
}

impl Connecting {
    /// A wait for the peer's answer.
    pub fn readiness(&self) -> Readiness {
        Readiness::new(&self.ticket.shared, Want::Outcome(self.ticket.ticket))
    }

    /// Takes the connection, or why there is none. It is `None` until that is known. This makes no progress.
    pub fn outcome(&self) -> Option<Result<Connection>> {
        self.ticket.outcome().map(|outcome| self.take(outcome))
    }

    pub(super) fn take(&self, outcome: Outcome) -> Result<Connection> {
        let peer = *outcome?.expect("a connect gives its peer");
        if self.is_taken.swap(true, Ordering::Relaxed) {
            return Err(Error::invalid("the connection has been taken already"));
        }
        Ok(Connection(Handle::new(Arc::clone(&self.ticket.shared), self.ticket.id, peer)))
    }
}

impl Drop for Connecting {
    fn drop(&mut self) {
        if !*self.is_taken.get_mut() {
            self.ticket.shared.disconnect(self.ticket.id);
        }
    }
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connecting").finish_non_exhaustive()
    }
}
