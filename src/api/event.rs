//! Events, lent and owned.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use bytes::Bytes;

use super::{ConnectRequest, Connection};
use crate::error::{DisconnectReason, Error, Result};
use crate::protocol::{ConnectionEvent, EndpointEvent};
use crate::runtime::{Delivery, Handle, OwnedMessage, Shared, SlowEvent};

/// Something that happened on an endpoint, lent to the closure of [`poll`](crate::Endpoint::poll) or
/// [`with_event`](crate::Endpoint::with_event).
///
/// `Connect` or `Accept` comes before a connection's other events, and `Disconnected` comes last.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A peer wants to connect. Dropping the request rejects it.
    ConnectRequest(ConnectRequest),
    /// A [`connect`](crate::Endpoint::connect) has ended.
    #[non_exhaustive]
    Connect {
        /// The context given to `connect`.
        context: u64,
        /// The connection, or most often [`Error::Rejected`], [`Error::Unreachable`] or [`Error::TimedOut`].
        result: Result<Connection>,
    },
    /// An [`accept`](ConnectRequest::accept) has ended.
    #[non_exhaustive]
    Accept {
        /// The context given to `accept`.
        context: u64,
        /// The connection, or [`Error::Disconnected`] if the peer had given up.
        result: Result<Connection>,
    },
    /// A message, or an RMA's completion message, has arrived.
    #[non_exhaustive]
    Recv {
        /// Where it came from.
        connection: &'a Connection,
        /// Its bytes, 8-byte aligned.
        data: &'a [u8],
    },
    /// A send or an RMA has ended.
    #[non_exhaustive]
    Send {
        /// Where it went.
        connection: &'a Connection,
        /// The context given to the call.
        context: u64,
        /// On a reliable connection, success means that the bytes arrived. After a failure they may have.
        result: Result<()>,
    },
    /// The connection has ended, other than by our own `disconnect`, and needs no further call.
    #[non_exhaustive]
    Disconnected {
        /// The connection.
        connection: &'a Connection,
        /// Why it ended.
        reason: DisconnectReason,
    },
    /// A connection that returned [`Error::Full`] has room again.
    #[non_exhaustive]
    Writable {
        /// The connection.
        connection: &'a Connection,
    },
    /// The peer was silent for the whole keepalive time. The connection stays open, with its keepalive off.
    #[non_exhaustive]
    KeepaliveTimedOut {
        /// The connection.
        connection: &'a Connection,
    },
    /// Someone called [`wake`](crate::Endpoint::wake).
    #[non_exhaustive]
    Wake {
        /// The context given to `wake`.
        context: u64,
    },
    /// The endpoint's device is beyond use. In a forked child, every wait on the parent's endpoint gives this.
    #[non_exhaustive]
    DeviceFailed {
        /// The cause.
        error: Error,
    },
}

impl Event<'_> {
    #[inline(always)]
    pub(super) fn lend<R>(delivery: Delivery, shared: &Arc<Shared>, f: impl FnOnce(Event<'_>) -> R) -> R {
        // Several calls, so that each copy of an inlined closure knows its event. Every variant is taken apart, so
        // that the delivery can stay in registers.
        match delivery {
            Delivery::LentRecv(event) => {
                let connection = Connection::from_ref(Handle::from_ref(event.connection()));
                f(Event::Recv { connection, data: event.message() })
            }
            Delivery::LentSent(event, context) => {
                let connection = Connection::from_ref(Handle::from_ref(event.connection()));
                f(Event::Send { connection, context, result: Ok(()) })
            }
            Delivery::Recv(first, slot, second) => Self::lend_owned(Delivery::Recv(first, slot, second), shared, f),
            Delivery::Sent(handle, context) => Self::lend_owned(Delivery::Sent(handle, context), shared, f),
            Delivery::Slow(event) => Self::lend_owned(Delivery::Slow(event), shared, f),
        }
    }

    #[inline(never)]
    fn lend_owned<R>(delivery: Delivery, shared: &Arc<Shared>, f: impl FnOnce(Event<'_>) -> R) -> R {
        OwnedEvent::new(delivery, shared).lend(f)
    }
}

/// An [`Event`] that borrows nothing. Keep it, send it to another thread, and drop it in any order.
#[derive(Debug)]
#[non_exhaustive]
pub enum OwnedEvent {
    /// See [`Event::ConnectRequest`].
    ConnectRequest(ConnectRequest),
    /// See [`Event::Connect`].
    #[non_exhaustive]
    Connect {
        /// The context given to `connect`.
        context: u64,
        /// The connection, or why there is none.
        result: Result<Connection>,
    },
    /// See [`Event::Accept`].
    #[non_exhaustive]
    Accept {
        /// The context given to `accept`.
        context: u64,
        /// The connection, or why there is none.
        result: Result<Connection>,
    },
    /// See [`Event::Recv`].
    #[non_exhaustive]
    Recv {
        /// Where it came from.
        connection: Connection,
        /// Its bytes.
        data: Message,
    },
    /// See [`Event::Send`].
    #[non_exhaustive]
    Send {
        /// Where it went.
        connection: Connection,
        /// The context given to the call.
        context: u64,
        /// Whether the bytes arrived.
        result: Result<()>,
    },
    /// See [`Event::Disconnected`].
    #[non_exhaustive]
    Disconnected {
        /// The connection.
        connection: Connection,
        /// Why it ended.
        reason: DisconnectReason,
    },
    /// See [`Event::Writable`].
    #[non_exhaustive]
    Writable {
        /// The connection.
        connection: Connection,
    },
    /// See [`Event::KeepaliveTimedOut`].
    #[non_exhaustive]
    KeepaliveTimedOut {
        /// The connection.
        connection: Connection,
    },
    /// See [`Event::Wake`].
    #[non_exhaustive]
    Wake {
        /// The context given to `wake`.
        context: u64,
    },
    /// See [`Event::DeviceFailed`].
    #[non_exhaustive]
    DeviceFailed {
        /// The cause.
        error: Error,
    },
}

impl OwnedEvent {
    #[inline(always)]
    pub(super) fn new(delivery: Delivery, shared: &Arc<Shared>) -> Self {
        match delivery {
            Delivery::Recv(handle, slot, second) => {
                Self::Recv { connection: Connection(handle), data: Message(OwnedMessage::new(second, slot)) }
            }
            Delivery::Sent(handle, context) => Self::Send { connection: Connection(handle), context, result: Ok(()) },
            Delivery::Slow(slow) => *Self::boxed(slow, shared),
            Delivery::LentRecv(..) | Delivery::LentSent(..) => unreachable!("the caller asked for an owned event"),
        }
    }

    /// Were this written straight to the caller's result, messages and successes could not be kept in registers.
    #[inline(never)]
    #[expect(clippy::boxed_local, reason = "unpacking it here keeps the callers small")]
    fn boxed(slow: Box<SlowEvent>, shared: &Arc<Shared>) -> Box<Self> {
        Box::new(Self::slow(*slow, shared))
    }

    fn slow(slow: SlowEvent, shared: &Arc<Shared>) -> Self {
        let (connection, event, context) = match slow {
            SlowEvent::Connection(handle, event, context) => (Connection(handle), event, context),
            SlowEvent::Endpoint(event) => {
                return match event {
                    EndpointEvent::Request(request) => {
                        Self::ConnectRequest(ConnectRequest::new(Arc::clone(shared), request))
                    }
                    EndpointEvent::ConnectFailed(context, error) => Self::Connect { context, result: Err(*error) },
                    EndpointEvent::AcceptFailed(context) => Self::Accept { context, result: Err(Error::Disconnected) },
                    EndpointEvent::Wake(context) => Self::Wake { context },
                    EndpointEvent::DeviceFailed(error) => Self::DeviceFailed { error: *error },
                    EndpointEvent::Returned(event) => *event.downcast().expect("only owned events are given back"),
                };
            }
        };
        match event {
            ConnectionEvent::Sent => Self::Send { connection, context, result: Ok(()) },
            ConnectionEvent::SendFailed(fault) => Self::Send { connection, context, result: Err(fault.into()) },
            ConnectionEvent::Connected => Self::Connect { context, result: Ok(connection) },
            ConnectionEvent::Accepted => Self::Accept { context, result: Ok(connection) },
            ConnectionEvent::Writable => Self::Writable { connection },
            ConnectionEvent::KeepaliveTimedOut => Self::KeepaliveTimedOut { connection },
            ConnectionEvent::Disconnected(reason) => Self::Disconnected { connection, reason },
            ConnectionEvent::Finished => unreachable!("the runtime passes over it"),
        }
    }

    /// The connection that the event is about, if there is one: what to pick a worker thread by.
    pub fn connection(&self) -> Option<&Connection> {
        match self {
            Self::Connect { result, .. } | Self::Accept { result, .. } => result.as_ref().ok(),
            Self::Recv { connection, .. }
            | Self::Send { connection, .. }
            | Self::Disconnected { connection, .. }
            | Self::Writable { connection }
            | Self::KeepaliveTimedOut { connection } => Some(connection),
            Self::ConnectRequest(_) | Self::Wake { .. } | Self::DeviceFailed { .. } => None,
        }
    }

    /// Lends the event to `f`, so that one function can handle both forms.
    #[inline]
    pub fn lend<R>(self, f: impl FnOnce(Event<'_>) -> R) -> R {
        match self {
            Self::ConnectRequest(request) => f(Event::ConnectRequest(request)),
            Self::Connect { context, result } => f(Event::Connect { context, result }),
            Self::Accept { context, result } => f(Event::Accept { context, result }),
            Self::Recv { ref connection, ref data } => f(Event::Recv { connection, data }),
            Self::Send { ref connection, context, result } => f(Event::Send { connection, context, result }),
            Self::Disconnected { ref connection, reason } => f(Event::Disconnected { connection, reason }),
            Self::Writable { ref connection } => f(Event::Writable { connection }),
            Self::KeepaliveTimedOut { ref connection } => f(Event::KeepaliveTimedOut { connection }),
            Self::Wake { context } => f(Event::Wake { context }),
            Self::DeviceFailed { error } => f(Event::DeviceFailed { error }),
        }
    }
}

/// The bytes of a received message, 8-byte aligned. Holding one never holds the connection up.
///
/// In memory a zero byte follows them, so that C code can read a text where it lies.
pub struct Message(pub(super) OwnedMessage);

impl Message {
    /// The same bytes, with no copy: to keep, to slice, or to [send on](Connection::send_bytes).
    pub fn into_bytes(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

// The memory goes back without this. This stays because `Message: Drop` is part of the released API.
impl Drop for Message {
    #[inline]
    fn drop(&mut self) {}
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}
