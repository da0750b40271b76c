//! Traffic counters.

use super::budget::Holding;

/// The traffic of a connection, or of all that an endpoint has had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Messages that a send call took.
    pub messages_sent: u64,
    /// The bytes in them.
    pub bytes_sent: u64,
    /// Messages that arrived, completion messages included.
    pub messages_received: u64,
    /// The bytes in them.
    pub bytes_received: u64,
    /// The bytes of the RMA writes that a call took.
    pub bytes_written: u64,
    /// The bytes of the RMA reads that a call took.
    pub bytes_read: u64,
    /// Calls that returned [`Error::Full`](crate::Error::Full).
    pub times_full: u64,
    /// Connect, send and keepalive timeouts.
    pub timeouts: u64,
    /// Operations unfinished right now, counting `Send` events not yet taken.
    pub queued_operations: u64,
    /// Bytes of messages that wait right now for the peer to make room.
    pub queued_bytes: u64,
}

impl Counters {
    pub(super) fn with_queues(self, held: Holding) -> Self {
        Self { queued_operations: held.operations as u64, queued_bytes: held.bytes as u64, ..self }
    }

    /// Adds the totals, but not the two queue depths.
    pub(super) fn add(&mut self, other: &Self) {
        self.messages_sent += other.messages_sent;
        self.bytes_sent += other.bytes_sent;
        self.messages_received += other.messages_received;
        self.bytes_received += other.bytes_received;
        self.bytes_written += other.bytes_written;
        self.bytes_read += other.bytes_read;
        self.times_full += other.times_full;
        self.timeouts += other.timeouts;
    }
}
