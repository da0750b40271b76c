//! Awaiting events and operations under tokio.

use std::io::IoSlice;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;

use super::connection::{Parts, io_slices, long_message};
use super::{ConnectRequest, Connection, Endpoint, Inbox, OwnedEvent, Rma};
use crate::error::{DisconnectReason, Error, Result};
use crate::memory::Direction;
use crate::protocol::{Attribute, NewOperation};
use crate::runtime::{PolledFeed, report_loss};
use crate::uri::{self, Address, Parsed};

/// With the `tokio` feature. These must be awaited inside a tokio runtime whose I/O driver is enabled. Any
/// runtime will do, and several at once. An await makes the progress itself, so it ends whether or not anyone reads events.
///
/// Dropping the endpoint may block while its peers take what was sent, which [`close_async`](Self::close_async) does not.
impl Endpoint {
    /// Waits for the next event. Dropping the future loses none.
    ///
    /// ```
    /// # tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
    /// let endpoint = fabricci::Endpoint::bind("sm://")?;
    /// endpoint.wake(7)?;
    /// assert!(matches!(endpoint.next_event().await, fabricci::OwnedEvent::Wake { context: 7, .. }));
    /// # Ok::<_, std::io::Error>(()) })?;
    /// # Ok::<_, std::io::Error>(())
    /// ```
    #[inline]
    pub async fn next_event(&self) -> OwnedEvent {
        OwnedEvent::new(self.shared().next_event().await, self.shared())
    }

    /// Waits for a peer's request to connect. Dropping the future loses none.
    ///
    /// From the first call on, requests come only here and to [`accept_async`](Self::accept_async), and not as events.
    ///
    /// # Errors
    /// The endpoint has [stopped listening](Self::stop_listening), or its device has failed.
    pub async fn next_request(&self) -> Result<ConnectRequest> {
        Ok(ConnectRequest::new(Arc::clone(self.shared()), self.shared().next_request().await?))
    }

    /// Accepts the [next request](Self::next_request) whose peer still waits, and gives the connection's inbox. Dropping
    /// the future accepts nobody.
    pub async fn accept_async(&self, context: u64) -> Result<Inbox> {
        loop {
            match self.next_request().await?.accept_inbox(context) {
                Err(Error::Disconnected) => {}
                outcome => return outcome,
            }
        }
    }

    /// Like [`connect`](Self::connect), but gives the outcome itself, with no `Connect` event. Dropping the future
    /// ends the attempt, or disconnects if it has just succeeded.
    pub async fn connect_async(
        &self,
        uri: &str,
        payload: &[u8],
        attribute: Attribute,
        context: u64,
        timeout: Option<Duration>,
    ) -> Result<Connection> {
        let address = resolve(uri).await?;
        self.shared().begin_await().await?;
        let connecting = self
            .connect_by(|protocol, report| protocol.connect(&address, payload, attribute, context, timeout, report))?;
        connecting.take(self.shared().outcome(&connecting.ticket).await)
    }

    /// Opens a reliable, ordered connection, and gives its [`Inbox`]. See [`dial_blocking`](Self::dial_blocking). Dropping
    /// the future ends the attempt.
    pub async fn dial(&self, uri: &str) -> Result<Inbox> {
        self.dial_with_payload(uri, b"").await
    }

    pub(crate) async fn dial_with_payload(&self, uri: &str, payload: &[u8]) -> Result<Inbox> {
        let address = resolve(uri).await?;
        self.shared().begin_await().await?;
        let connecting = self.start_dial(&address, payload)?;
        connecting.take(self.shared().outcome(&connecting.ticket).await).map(Inbox::new)
    }

    /// Like [`close`](Self::close), on the runtime's threads for blocking work. If the future is dropped after its first poll,
    /// closing goes on as for a drop of the endpoint.
    pub async fn close_async(self) -> Result<()> {
        let closing = tokio::task::spawn_blocking(|| UntoldOutcome(self.close()));
        std::mem::replace(&mut closing.await.map_err(|_| Error::Closed)?.0, Ok(()))
    }
}

/// Looks a host name up on one of the runtime's threads for blocking work.
async fn resolve(uri: &str) -> Result<Address> {
    if let Parsed::Address(address) = uri::parse(uri)? {
        return Ok(address);
    }
    let uri = uri.to_owned();
    tokio::task::spawn_blocking(move || Address::resolve(&uri)).await.map_err(|_| Error::Closed)?
}

/// The outcome of a close, which is reported on drop if nobody has taken it.
struct UntoldOutcome(Result<()>);

impl Drop for UntoldOutcome {
    fn drop(&mut self) {
        report_loss(self.0.clone());
    }
}

/// With the `tokio` feature. Each of these waits in turn while the connection is full, and leads to no `Send` or
/// `Writable` event.
///
/// Operations go in the order in which their futures are first polled, so keep polling one that waits, or drop it. Dropping the future leaves it either not started or
/// running to its end unobserved.
impl Connection {
    /// Sends a message, and waits only for room. A message that is fed can fail only with its connection, which a later
    /// call shows. If the future is dropped unfinished, nothing was sent.
    #[inline]
    pub async fn feed(&self, data: &[u8]) -> Result<()> {
        self.feed_vectored(&[IoSlice::new(data)]).await
    }

    /// Like [`feed`](Self::feed), with the parts joined as one message.
    #[inline]
    pub async fn feed_vectored(&self, parts: &[IoSlice<'_>]) -> Result<()> {
        if self.shared().feed_fast(self.id(), parts).await {
            return Ok(());
        }
        self.shared().feed(self.id(), &self.message(parts)?).await
    }

    /// Like [`feed`](Self::feed), but a message over 64 KiB is not copied first. See [`send_bytes`](Self::send_bytes).
    pub async fn feed_bytes(&self, data: Bytes) -> Result<()> {
        self.feed_parts([data]).await
    }

    /// Like [`feed_bytes`](Self::feed_bytes), with the parts joined as one message. If that is over 64 KiB, no part is
    /// copied first.
    ///
    /// ```
    /// # async fn reply(connection: &fabricci::Connection, body: fabricci::Bytes) -> fabricci::Result<()> {
    /// connection.feed_parts([fabricci::Bytes::from_static(b"found:"), body]).await
    /// # }
    /// ```
    pub async fn feed_parts(&self, parts: impl IntoIterator<Item = Bytes>) -> Result<()> {
        let parts: Parts<Bytes> = parts.into_iter().collect();
        match long_message(&parts)? {
            Some(message) => self.shared().feed(self.id(), &message).await,
            None => self.feed_vectored(&io_slices(&parts)).await,
        }
    }

    /// Waits until every earlier send and RMA on this connection has ended. Success means that the messages have
    /// arrived, if the connection is reliable. Dropping the future changes nothing.
    pub async fn flush(&self) -> Result<()> {
        self.shared().complete(self.id(), &NewOperation::Flush).await
    }

    /// Sends a message, and waits until it has arrived. That takes a round trip: to send many, [`feed`](Self::feed) them.
    pub async fn send_async(&self, data: &[u8]) -> Result<()> {
        self.shared().complete(self.id(), &self.message(&[IoSlice::new(data)])?).await
    }

    /// Copies from a local region to the peer's, and waits until the bytes are in place.
    pub async fn write_async(&self, rma: Rma<'_>) -> Result<()> {
        self.shared().complete(self.id(), &rma.operation(Direction::Write, self.shared())?).await
    }

    /// Copies from the peer's region to a local one, and waits until the bytes are in place.
    pub async fn read_async(&self, rma: Rma<'_>) -> Result<()> {
        self.shared().complete(self.id(), &rma.operation(Direction::Read, self.shared())?).await
    }
}

/// What a [`Stream`](crate::stream::Stream) and a sink need of their connection.
impl Connection {
    /// Like [`feed_vectored`](Self::feed_vectored), for a message of up to [`MAX_MESSAGE`] bytes.
    pub(crate) fn poll_feed(
        &self,
        cx: &mut Context<'_>,
        feed: &mut PolledFeed,
        parts: &[IoSlice<'_>],
    ) -> Poll<Result<()>> {
        feed.poll(cx, &self.0, &NewOperation::Message(parts))
    }

    pub(crate) fn mark_as_byte_stream(&self) {
        self.shared().if_open(|protocol| protocol.mark_as_byte_stream(self.id()));
    }

    pub(crate) fn set_partly_read(&self, is_partly_read: bool) {
        self.shared().without_waking(|protocol| protocol.set_partly_read(self.id(), is_partly_read));
    }

    pub(crate) fn note_shutdown(&self) {
        self.shared().without_waking(|protocol| protocol.note_shutdown(self.id()));
    }

    pub(crate) fn peer_left_after_shutdown(&self) -> bool {
        self.shared().without_waking(|protocol| protocol.peer_left_after_shutdown(self.id())) == Some(true)
    }

    pub(crate) fn stream_end_reason(&self) -> Option<DisconnectReason> {
        self.0.kept_end_reason().or_else(|| self.shared().without_waking(|it| it.stream_end_reason(self.id()))?)
    }

    pub(crate) fn peer_name(&self) -> String {
        self.0.peer().name()
    }
}
