//! Traffic counters.

use super::send::Usage;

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
    /// The bytes of the RMA writes that succeeded.
    pub bytes_written: u64,
    /// The bytes of the RMA reads that succeeded.
    pub bytes_read: u64,
    /// Calls that returned [`Error::Full`](crate::Error::Full).
    pub times_full: u64,
    /// Connect, send and keepalive timeouts.
    pub timeouts: u64,
    /// Connections that opened, by a connect or an accept.
    pub connections_opened: u64,
    /// Those of them that have since ended, or been disconnected.
    pub connections_closed: u64,
    /// Those of them that we closed before the peer had taken all that was sent.
    pub connections_cut_short: u64,
    /// Peers' requests that we turned down, whether the program or the library did.
    pub requests_rejected: u64,
    /// Peers' RMAs on our regions that were carried out. Where a peer moves the bytes by itself, as on `sm`, this is its
    /// own count, which comes within a tenth of a second.
    pub rma_served: u64,
    /// Those that failed a check of their handle, right or range. They are counted in the same way.
    pub rma_refused: u64,
    /// Operations unfinished right now, counting `Send` events not yet taken.
    pub queued_operations: u64,
    /// Bytes of messages that wait right now for the peer to make room.
    pub queued_bytes: u64,
}

impl Counters {
    /// Every count with the name of its field, for an exporter of metrics. Those whose names start with `queued_` go up and
    /// down, and the others only grow.
    ///
    /// ```
    /// for (name, count) in fabricci::Endpoint::bind("sm://")?.counters()?.iter() {
    ///     println!("fabricci_{name} {count}");
    /// }
    /// # Ok::<_, fabricci::Error>(())
    /// ```
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        // The pattern has no `..`, so a new field cannot be left out.
        macro_rules! named {
            ($($field:ident),*) => {{
                let Self { $($field),* } = *self;
                [$((stringify!($field), $field)),*].into_iter()
            }};
        }
        named! {
            messages_sent, bytes_sent, messages_received, bytes_received, bytes_written, bytes_read, times_full, timeouts,
            connections_opened, connections_closed, connections_cut_short, requests_rejected, rma_served, rma_refused,
            queued_operations, queued_bytes
        }
    }

    pub(super) fn with_queues(self, usage: Usage) -> Self {
        Self { queued_operations: usage.operations as u64, queued_bytes: usage.bytes as u64, ..self }
    }

    /// Adds the totals, but not the two queue depths.
    pub(super) fn plus(mut self, other: &Self) -> Self {
        self.messages_sent += other.messages_sent;
        self.bytes_sent += other.bytes_sent;
        self.messages_received += other.messages_received;
        self.bytes_received += other.bytes_received;
        self.bytes_written += other.bytes_written;
        self.bytes_read += other.bytes_read;
        self.times_full += other.times_full;
        self.timeouts += other.timeouts;
        self.connections_opened += other.connections_opened;
        self.connections_closed += other.connections_closed;
        self.connections_cut_short += other.connections_cut_short;
        self.requests_rejected += other.requests_rejected;
        // Peers give us these two.
        self.rma_served = self.rma_served.wrapping_add(other.rma_served);
        self.rma_refused = self.rma_refused.wrapping_add(other.rma_refused);
        self
    }
}
