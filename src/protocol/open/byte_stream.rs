//! How a connection that carries a byte stream differs from one that carries messages.

use crate::protocol::conn::Conn;

/// How much of a byte stream may wait unread, like a socket's receive buffer. More lets a writer get further ahead of a
/// busy reader, and costs memory and delay.
const STREAM_READ_AHEAD: usize = 2 << 20;

impl Conn {
    /// The most bytes that may wait unread before the peer is held back, if this is a byte stream.
    pub(crate) fn stream_read_ahead(&self) -> Option<usize> {
        self.lifecycle.is_byte_stream.then_some(STREAM_READ_AHEAD)
    }
}
