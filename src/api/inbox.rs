//! One connection's messages, apart from the stream of events.

use std::fmt;
#[cfg(feature = "tokio")]
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::{ConnectRequest, Connection, Message};
use crate::error::{DisconnectReason, Error, Result};
#[cfg(feature = "tokio")]
use crate::runtime::PolledRead;
use crate::runtime::{Handle, InboxRead};

/// One connection's messages and its end, which come here and not as events.
///
/// Each way of receiving gives a message, or `None` once the connection has closed in order, whichever side closed it.
/// Any other end gives [`Error::Disconnected`], and [`reason`](Self::reason) says which it was. Messages that arrived
/// come first in either case.
///
/// Unread messages hold back only this peer, and any send timeout of its runs meanwhile: [pause](Connection::pause) the
/// connection to stop that. The connection's other events, such as `Send` and `Writable`, are still events, and the
/// endpoint's descriptor is about events alone.
///
/// Dropping an inbox loses nothing: what it has not given out becomes events again. But in a program that has never asked
/// for an event, the connection is disconnected once its inbox, its windows and every handle to it are gone.
///
/// ```
/// use fabricci::{Attribute, Endpoint, OwnedEvent};
///
/// let (server, client) = (Endpoint::bind("sm://")?, Endpoint::bind("sm://")?);
/// client.connect(server.uri(), b"", Attribute::ReliableOrdered, 0, None)?;
/// let OwnedEvent::ConnectRequest(request) = server.wait_event() else { unreachable!() };
/// let mut inbox = request.accept_inbox(0)?;
///
/// let OwnedEvent::Connect { result: Ok(connection), .. } = client.wait_event() else { unreachable!() };
/// connection.send(b"hello", 0)?;
/// connection.disconnect();
/// assert_eq!(inbox.recv()?.as_deref(), Some(&b"hello"[..]));
/// assert!(inbox.recv()?.is_none());
/// # Ok::<_, fabricci::Error>(())
/// ```
pub struct Inbox {
    connection: Connection,
    /// Once the end has been given out: its reason, unless it was our own `disconnect`.
    end: Option<Option<DisconnectReason>>,
    /// The waits of `poll_recv`.
    #[cfg(feature = "tokio")]
    pending: Option<PolledRead>,
}

impl Connection {
    /// Takes this connection's messages and its end out of the events, those that wait included.
    ///
    /// # Errors
    /// It has an inbox already, or its end has been taken.
    pub fn inbox(&self) -> Result<Inbox> {
        self.shared().enter()?.protocol.add_inbox(self.id())?;
        Ok(Inbox::new(self.clone()))
    }
}

impl ConnectRequest {
    /// Accepts, and gives the connection's [`Inbox`] at once, so that no message slips past. There is no `Accept` event.
    ///
    /// # Errors
    /// [`Error::Disconnected`] if the peer had given up.
    pub fn accept_inbox(mut self, context: u64) -> Result<Inbox> {
        let (shared, id) = (self.shared.take().ok_or(Error::Closed)?, self.request.id);
        let mut engine = shared.enter()?;
        let peer = engine.protocol.accept_with_inbox(id, context)?;
        drop(engine);
        Ok(Inbox::new(Connection(Handle::new(shared, id, peer))))
    }
}

impl Inbox {
    pub(super) fn new(connection: Connection) -> Self {
        Self {
            connection,
            end: None,
            #[cfg(feature = "tokio")]
            pending: None,
        }
    }

    /// The connection, on which to reply.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Why the connection ended, once that has been received. There is no reason after our own `disconnect`.
    pub fn reason(&self) -> Option<DisconnectReason> {
        self.connection.0.kept_end_reason()
    }

    /// Waits for the next message, asleep after a short [spin](crate::Builder::spin).
    pub fn recv(&mut self) -> Result<Option<Message>> {
        self.receive(|handle| handle.shared().read(handle, None))
    }

    /// Like [`recv`](Self::recv), but gives [`Error::TimedOut`] after `timeout`.
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Option<Message>> {
        self.receive(|handle| handle.shared().read(handle, Some(timeout)))
    }

    /// Makes one attempt, and gives [`Error::Empty`] if nothing has come.
    pub fn try_recv(&mut self) -> Result<Option<Message>> {
        self.receive(|handle| handle.shared().try_read(handle)?.ok_or(Error::Empty))
    }

    /// Like [`try_recv`](Self::try_recv), for an inbox that threads share.
    #[inline]
    pub fn try_recv_shared(&self) -> Result<Option<Message>> {
        let handle = &self.connection.0;
        handle.shared().try_read(handle)?.ok_or(Error::Empty)?.map(Message).outcome()
    }

    #[inline]
    fn receive(&mut self, read: impl FnOnce(&Handle) -> Result<InboxRead>) -> Result<Option<Message>> {
        let received = match self.begin() {
            Some(end) => end,
            None => read(&self.connection.0)?,
        };
        self.finish(received)
    }

    /// Gives the end again, if that has come.
    #[inline]
    pub(super) fn begin<M>(&mut self) -> Option<InboxRead<M>> {
        #[cfg(feature = "tokio")]
        {
            self.pending = None;
        }
        self.end.map(InboxRead::End)
    }

    #[inline]
    fn finish(&mut self, received: InboxRead) -> Result<Option<Message>> {
        self.note_end(received.map(Message))
    }

    #[inline]
    pub(super) fn note_end<M>(&mut self, received: InboxRead<M>) -> Result<Option<M>> {
        if let InboxRead::End(reason) = received {
            self.end = Some(reason);
        }
        received.outcome()
    }
}

#[cfg(feature = "tokio")]
impl Inbox {
    /// With the `tokio` feature: awaits the next message. Dropping the future loses none.
    pub async fn recv_async(&mut self) -> Result<Option<Message>> {
        let received = match self.begin() {
            Some(end) => end,
            None => self.connection.shared().read_async(&self.connection.0).await?,
        };
        self.finish(received)
    }

    /// With the `tokio` feature: polls for the next message, for a type that implements a `poll` method of its own.
    pub fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Message>>> {
        let handle = &self.connection.0;
        let received = match self.end {
            Some(end) => InboxRead::End(end),
            None => ready!(self.pending.get_or_insert_with(|| PolledRead::new(handle)).poll(cx, handle))?,
        };
        Poll::Ready(self.finish(received))
    }

    /// Whether another message had arrived behind the one that `poll_recv` last gave.
    pub(crate) fn has_more(&self) -> bool {
        self.pending.as_ref().is_some_and(|read| read.has_more)
    }
}

/// With the `tokio` feature. The stream ends with the connection, after one error unless that closed in order.
#[cfg(feature = "tokio")]
impl futures_core::Stream for Inbox {
    type Item = Result<Message>;

    fn poll_next(mut self: std::pin::Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.end.is_some() {
            return Poll::Ready(None);
        }
        let item = ready!(self.poll_recv(cx));
        if item.is_err() && self.end.is_none() {
            self.leave();
            self.end = Some(None);
        }
        item.transpose().into()
    }
}

impl Inbox {
    fn leave(&mut self) {
        if self.begin::<()>().is_none() {
            self.connection.shared().if_open(|protocol| protocol.remove_inbox(self.connection.id()));
        }
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.leave();
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").field("connection", &self.connection).finish_non_exhaustive()
    }
}
