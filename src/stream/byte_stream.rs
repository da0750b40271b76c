//! A connection as a stream of bytes. Each write is one message, and an empty message ends the writer's direction.

use std::fmt;
use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::endpoint::{self, SharedEndpoint};
use crate::api::{Connection, Endpoint, Inbox, Message};
use crate::error::{DisconnectReason, Error, Result};
use crate::protocol::MAX_MESSAGE;
use crate::runtime::PolledFeed;

/// The payload of a request to connect a stream.
pub(super) const STREAM_PAYLOAD: &[u8] = b"fabricci byte stream";
/// The most bytes that wait for the peer to make room, like a socket's send buffer. More lets a writer get further ahead
/// of a slow reader, at the price of memory and one more copy of those bytes.
const SEND_BUFFER: usize = 128 << 10;
/// The most slices that one vectored write takes. More take fewer writes, and a larger array on the stack.
const MAX_SLICES: usize = 64;

/// A reliable stream of bytes in each direction, to use in place of a `TcpStream`.
///
/// | The peer | A read gives what had arrived, and then |
/// |---|---|
/// | shuts its writing down, drops its stream or exits | the end of the stream |
/// | drops its stream or exits with bytes of ours unread, or never accepts it | [`ConnectionReset`](ErrorKind::ConnectionReset) |
/// | dies, or its link breaks | [`ConnectionReset`](ErrorKind::ConnectionReset) |
/// | is silent for the [peer timeout](crate::Builder::peer_timeout) | [`TimedOut`](ErrorKind::TimedOut) |
///
/// Writes, flushes and shutdowns give those errors too. As with a `TcpStream`, a peer that shuts down before it closes
/// causes no reset: the first write after its close is discarded, and later ones give [`BrokenPipe`](ErrorKind::BrokenPipe).
///
/// Written bytes leave with no flush, and a cancelled write has written nothing. Shutting down ends only our writing. Dropping the stream closes it without
/// blocking, and what was written still goes out, as at a [disconnect](Connection::disconnect).
pub struct Stream {
    inbox: Inbox,
    /// A message that did not fit the reader's buffer, and how many of its bytes have been read.
    partly_read: Option<(Message, usize)>,
    is_read_to_end: bool,
    feed: PolledFeed,
    is_shut_down: bool,
    /// No write and no error has followed the last flush. Such a flush succeeds, since hyper flushes between its reads,
    /// and would give up a reply that came before a reset.
    is_flushed: bool,
    has_discarded_write: bool,
    // Last, so that the endpoint closes after the rest has gone.
    endpoint: SharedEndpoint,
}

impl Stream {
    /// Connects to a [`Listener`](super::Listener), from an endpoint of its own that only dials.
    ///
    /// An endpoint has a thread. So for many streams, or for a key or other settings, use [`connect_from`](Self::connect_from).
    pub async fn connect(uri: &str) -> Result<Self> {
        let peer = uri.to_owned();
        // Opening may look up a name or load libfabric.
        let opening = tokio::task::spawn_blocking(move || endpoint::builder().dial_only(true).facing(&peer));
        Self::connect_from(opening.await.map_err(|_| Error::Closed)??, uri).await
    }

    /// Connects from `endpoint`, which any number of streams and other connections may share.
    pub fn connect_from(endpoint: impl Into<Arc<Endpoint>>, uri: &str) -> impl Future<Output = Result<Self>> + Send {
        let endpoint = SharedEndpoint::from(endpoint.into());
        async move { Ok(Self::new(endpoint.dial_with_payload(uri, STREAM_PAYLOAD).await?, endpoint)) }
    }

    pub(super) fn new(inbox: Inbox, endpoint: SharedEndpoint) -> Self {
        // It fails only if the connection has ended, which the first read or write shows.
        let _ = inbox.connection().set_queue_limit(Some(SEND_BUFFER));
        inbox.connection().mark_as_byte_stream();
        Self {
            inbox,
            partly_read: None,
            is_read_to_end: false,
            feed: PolledFeed::default(),
            is_shut_down: false,
            is_flushed: true,
            has_discarded_write: false,
            endpoint,
        }
    }

    /// The connection, for its origin, its counters, its timeouts and RMA. A message that is sent on it joins the stream.
    pub fn connection(&self) -> &Connection {
        self.inbox.connection()
    }

    /// Its endpoint, on which to register regions.
    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.endpoint
    }

    /// The next message, unless the peer has finished writing.
    fn poll_message(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Message>>> {
        if self.is_read_to_end {
            return Poll::Ready(Ok(None));
        }
        let message = match ready!(self.inbox.poll_recv(cx)) {
            // With no reason it was our own `disconnect`, which is no proof that the peer had finished.
            Ok(None) if self.inbox.reason().is_none() => Err(Error::Disconnected),
            received => received,
        };
        let message = message.map_err(|error| self.explain(error))?.filter(|message| !message.is_empty());
        self.is_read_to_end = message.is_none();
        Poll::Ready(Ok(message))
    }

    /// Reads as much as fits of one message.
    fn poll_read_message(&mut self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let was_partly_read = self.partly_read.is_some();
        let unread = match self.partly_read.take() {
            None if buffer.remaining() != 0 => ready!(self.poll_message(cx))?.map(|message| (message, 0)),
            rest => rest,
        };
        if let Some((message, start)) = unread {
            let end = message.len().min(start + buffer.remaining());
            buffer.put_slice(&message[start..end]);
            self.partly_read = (end < message.len()).then_some((message, end));
        }
        // The drop would be too late to say so, since the process may exit without one.
        if was_partly_read != self.partly_read.is_some() {
            self.connection().set_partly_read(!was_partly_read);
        }
        Poll::Ready(Ok(()))
    }

    /// The most bytes that the next write takes.
    fn write_limit(&self) -> usize {
        self.feed.awaited_len().unwrap_or_else(|| self.connection().max_send_size().min(MAX_MESSAGE))
    }

    fn poll_feed(&mut self, cx: &mut Context<'_>, parts: &[IoSlice<'_>]) -> Poll<io::Result<()>> {
        self.is_flushed = false;
        self.inbox.connection().poll_feed(cx, &mut self.feed, parts).map_err(|error| self.explain(error))
    }

    /// Writes the slices, which hold `len` bytes.
    fn poll_write_parts(&mut self, cx: &mut Context<'_>, parts: &[IoSlice<'_>], len: usize) -> Poll<io::Result<usize>> {
        if self.is_shut_down || self.feed.awaited_len() == Some(0) {
            return Poll::Ready(Err(io::Error::new(ErrorKind::BrokenPipe, "the stream's writing has been shut down")));
        }
        if len != 0
            && let Err(error) = ready!(self.poll_feed(cx, parts))
        {
            // HTTP/2 answers a peer's goodbye with its own, and counts on a socket's taking that one write.
            if self.has_discarded_write || !self.connection().peer_left_after_shutdown() {
                return Poll::Ready(Err(error));
            }
            self.has_discarded_write = true;
        }
        Poll::Ready(Ok(len))
    }

    /// Fails if written bytes may never be read.
    fn check_written(&mut self) -> io::Result<()> {
        match self.connection().stream_end_reason() {
            None | Some(DisconnectReason::Closed) => Ok(()),
            Some(_) => Err(self.explain(Error::Disconnected)),
        }
    }

    /// Gives an error the kind that a socket's would have, and the peer's name.
    #[cold]
    fn explain(&mut self, error: Error) -> io::Error {
        self.is_flushed = false;
        let Error::Disconnected = error else { return error.into() };
        let reason = self.connection().stream_end_reason();
        let kind = match reason {
            None | Some(DisconnectReason::Closed) => ErrorKind::BrokenPipe,
            Some(DisconnectReason::TimedOut) => ErrorKind::TimedOut,
            Some(_) => ErrorKind::ConnectionReset,
        };
        let cause = reason.map_or(String::new(), |reason| format!(": {reason}"));
        io::Error::new(kind, format!("the stream with {} has ended{cause}", self.connection().peer_name()))
    }
}

impl AsyncRead for Stream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_read_message(cx, buffer))?;
        // A reader does more work for each read than we do for each message. An error here comes again at the next read.
        while buffer.remaining() != 0 && self.inbox.has_more() && !self.is_read_to_end {
            let Poll::Ready(Ok(())) = self.poll_read_message(cx, buffer) else { break };
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let len = data.len().min(self.write_limit());
        self.poll_write_parts(cx, &[IoSlice::new(&data[..len])], len)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let (mut parts, mut count, mut len, limit) = ([IoSlice::new(&[]); MAX_SLICES], 0, 0, self.write_limit());
        for slice in slices.iter().filter(|slice| !slice.is_empty()) {
            if len == limit || count == MAX_SLICES {
                break;
            }
            parts[count] = IoSlice::new(&slice[..slice.len().min(limit - len)]);
            len += parts[count].len();
            count += 1;
        }
        self.poll_write_parts(cx, &parts[..count], len)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.is_flushed {
            self.check_written()?;
            self.is_flushed = true;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.is_shut_down {
            match ready!(self.poll_feed(cx, &[])) {
                // A peer that has closed in order needs no word of our end.
                Err(error) if error.kind() != ErrorKind::BrokenPipe => return Poll::Ready(Err(error)),
                _ => self.is_shut_down = true,
            }
            self.connection().note_shutdown();
        }
        Poll::Ready(self.check_written())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.connection().disconnect();
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("connection", self.connection()).finish_non_exhaustive()
    }
}
