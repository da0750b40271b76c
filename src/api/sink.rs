//! A connection as a `Sink` of messages.

use std::fmt;
use std::io::IoSlice;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;

use super::Connection;
use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::protocol::{MAX_MESSAGE, NewOperation};
use crate::runtime::PolledFeed;

/// With the `tokio` feature: a `Sink` that [feeds](Connection::feed_bytes) each item as one message. The connection's
/// [`Inbox`](crate::Inbox) is the matching `Stream`.
///
/// Flushing the sink waits only for room, as flushing a socket does. Closing it waits until the messages have
/// [arrived](Connection::flush), and then disconnects. Dropping it closes nothing. After a cancelled `send` the sink may
/// still hold the message, which then goes at its next use.
///
/// ```
/// use futures_util::{StreamExt, TryStreamExt};
///
/// async fn echo(inbox: fabricci::Inbox) -> fabricci::Result<()> {
///     let sink = inbox.connection().sink();
///     inbox.map_ok(fabricci::Message::into_bytes).forward(sink).await
/// }
/// ```
pub struct MessageSink {
    connection: Connection,
    /// The item that has yet to be fed.
    message: Option<Bytes>,
    feed: PolledFeed,
    closing: Closing,
}

enum Closing {
    NotBegun,
    Flushing(Pin<Box<dyn Future<Output = Result<()>> + Send + Sync>>),
    Done(Result<()>),
}

impl Connection {
    /// With the `tokio` feature: a `Sink` for this connection's messages.
    pub fn sink(&self) -> MessageSink {
        MessageSink { connection: self.clone(), message: None, feed: PolledFeed::default(), closing: Closing::NotBegun }
    }
}

impl futures_sink::Sink<Bytes> for MessageSink {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_flush(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, message: Bytes) -> Result<()> {
        if self.message.is_some() {
            return Err(Error::invalid("the sink still holds a message: call poll_ready before start_send"));
        }
        Error::check_size("message", message.len(), self.connection.max_send_size())?;
        self.message = Some(message);
        Ok(())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { connection, message: Some(message), feed, .. } = &mut *self else { return Poll::Ready(Ok(())) };
        let fed = ready!(match message.len() {
            ..=MAX_MESSAGE => connection.poll_feed(cx, feed, &[IoSlice::new(message)]),
            _ => feed.poll(cx, &connection.0, &NewOperation::LongMessage(Memory::keeping(message.clone()))),
        });
        self.message = None;
        Poll::Ready(fed)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        loop {
            self.closing = match &mut self.closing {
                Closing::NotBegun => {
                    let connection = self.connection.clone();
                    Closing::Flushing(Box::pin(async move { connection.flush().await }))
                }
                Closing::Flushing(flush) => {
                    let flushed = ready!(flush.as_mut().poll(cx));
                    self.connection.disconnect();
                    Closing::Done(flushed)
                }
                Closing::Done(flushed) => return Poll::Ready(flushed.clone()),
            };
        }
    }
}

impl fmt::Debug for MessageSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MessageSink").field("connection", &self.connection).finish_non_exhaustive()
    }
}
