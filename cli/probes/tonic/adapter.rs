//! A connection as a byte stream, written with the public API as a user would write it.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use fabricci::{Inbox, Message};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::server::Connected;

pub struct Adapter {
    inbox: Inbox,
    /// A message that did not fit the reader's buffer, and how many of its bytes have been read.
    partly_read: Option<(Message, usize)>,
    /// A write that waits for room. HTTP/2 retries a pending write with the same bytes first.
    write: Option<BoxFuture<'static, fabricci::Result<usize>>>,
}

impl Adapter {
    pub fn new(inbox: Inbox) -> Self {
        Self { inbox, partly_read: None, write: None }
    }
}

impl AsyncRead for Adapter {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (message, start) = match self.partly_read.take() {
            Some(rest) => rest,
            None => match ready!(self.inbox.poll_next_unpin(cx)) {
                Some(message) => (message.map_err(io::Error::other)?, 0),
                None => return Poll::Ready(Ok(())),
            },
        };
        let end = message.len().min(start + buffer.remaining());
        buffer.put_slice(&message[start..end]);
        self.partly_read = (end < message.len()).then_some((message, end));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Adapter {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let Self { inbox, write, .. } = &mut *self;
        let feed = || {
            let (connection, data) = (inbox.connection().clone(), data.to_vec());
            async move { connection.feed(&data).await.map(|()| data.len()) }.boxed()
        };
        let written = ready!(write.get_or_insert_with(feed).poll_unpin(cx));
        *write = None;
        Poll::Ready(written.map_err(io::Error::other))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.inbox.connection().disconnect();
        Poll::Ready(Ok(()))
    }
}

impl Connected for Adapter {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}
