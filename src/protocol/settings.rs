//! The protocol's limits and times.

use std::time::Duration;

use crate::error::{Error, Result};
use crate::key::Key;

pub(crate) use crate::link::MAX_SHORT_MESSAGE;

/// The most bytes in a connect payload or a reject reason.
pub const MAX_PAYLOAD: usize = 1024;
/// The most bytes in a message, unless the endpoint is given another limit.
pub const DEFAULT_MAX_MESSAGE: usize = 16 << 10;
/// The longest message that travels in one frame, and the limit on an RMA's completion message. Other messages may be as
/// long as [`MAX_SEND_SIZE`].
pub const MAX_MESSAGE: usize = 64 << 10;
const _: () = assert!(MAX_MESSAGE == MAX_SHORT_MESSAGE);
/// The highest that an endpoint's limit on a message can be: 2 GiB.
pub const MAX_SEND_SIZE: usize = 2 << 30;
const DEFAULT_RECEIVE_BUDGET: usize = 256 << 20;
/// How long a closing connection waits for a peer that is silent, unless the linger is set. A longer time
/// outlasts longer stalls, and holds up an exit beside a dead peer.
pub(crate) const SILENT_LINGER: Duration = Duration::from_secs(2);

/// What a connection promises about its messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Attribute {
    /// Each arrives once, in order, or the connection fails.
    ReliableOrdered,
    /// Each arrives once, or the connection fails.
    ReliableUnordered,
    /// Any may be lost, and there is no RMA. Only `sock` really loses or reorders them.
    Unreliable,
}

/// The times that each connection has its own copy of.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timeouts {
    send_timeout: Option<Duration>,
    peer_timeout: Option<Duration>,
    /// Until the program sets the peer timeout, it follows the send timeout.
    has_own_peer_timeout: bool,
    keepalive: Option<Duration>,
}

fn unless_zero(time: Option<Duration>) -> Option<Duration> {
    time.filter(|time| !time.is_zero())
}

impl Timeouts {
    pub(crate) const NONE: Self =
        Self { send_timeout: None, peer_timeout: None, has_own_peer_timeout: false, keepalive: None };
    /// Those of a connection that is closing, unless the linger is set.
    pub(crate) const CLOSING: Self =
        Self { send_timeout: Some(Duration::from_secs(30)), peer_timeout: Some(SILENT_LINGER), ..Self::NONE };

    pub(crate) fn send_timeout(self) -> Option<Duration> {
        self.send_timeout
    }

    pub(crate) fn peer_timeout(self) -> Option<Duration> {
        self.peer_timeout
    }

    pub(crate) fn keepalive(self) -> Option<Duration> {
        self.keepalive
    }

    pub(crate) fn set_send_timeout(&mut self, timeout: Option<Duration>) {
        self.send_timeout = unless_zero(timeout);
        if !self.has_own_peer_timeout {
            self.peer_timeout = self.send_timeout;
        }
    }

    pub(crate) fn set_peer_timeout(&mut self, timeout: Option<Duration>) {
        (self.peer_timeout, self.has_own_peer_timeout) = (unless_zero(timeout), true);
    }

    pub(crate) fn set_keepalive(&mut self, keepalive: Option<Duration>) {
        self.keepalive = unless_zero(keepalive);
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) timeouts: Timeouts,
    pub(crate) connect_timeout: Duration,
    /// A hard limit on closing. Without one, closing has [limits of its own](Timeouts::CLOSING).
    pub(crate) linger: Option<Duration>,
    pub(crate) max_send_size: usize,
    pub(crate) max_operations: usize,
    pub(crate) max_queued_bytes: usize,
    pub(crate) max_receive_bytes: Option<usize>,
    pub(crate) max_requests: usize,
    pub(crate) key: Option<Key>,
    /// A client may prove this key instead.
    pub(crate) second_key: Option<Key>,
    pub(crate) has_certificates: bool,
    /// Every peer is told the endpoint's own URI, and not that of the listener that faces it.
    pub(crate) advertises: bool,
    /// How much may wait as events, beyond the connections' minimum credit, before short messages hold their senders
    /// back. More absorbs longer bursts, and adds delay.
    pub(crate) short_read_ahead: usize,
    /// A thread makes progress soon whatever the program does, so acks and frames can be left for later.
    pub(crate) has_background: bool,
    /// The program's RMA may name a region by only the first half of its handle.
    pub(crate) sends_half_handles: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            timeouts: Timeouts { peer_timeout: Some(Duration::from_secs(30)), ..Timeouts::NONE },
            connect_timeout: Duration::from_secs(30),
            linger: None,
            max_send_size: DEFAULT_MAX_MESSAGE,
            max_operations: 32 << 10,
            max_queued_bytes: 32 << 20,
            max_receive_bytes: None,
            max_requests: 16 << 10,
            key: None,
            second_key: None,
            has_certificates: false,
            advertises: false,
            short_read_ahead: 8 << 20,
            has_background: true,
            sends_half_handles: false,
        }
    }
}

impl Settings {
    /// The memory for messages that are arriving or wait for the program.
    pub(crate) fn receive_budget(&self) -> usize {
        self.max_receive_bytes.unwrap_or(DEFAULT_RECEIVE_BUDGET.max(self.max_send_size.saturating_mul(2)))
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.max_send_size == 0 {
            return Err(Error::invalid("max_send_size must be at least 1"));
        }
        if !(2..=1 << 30).contains(&self.max_operations) {
            return Err(Error::invalid(format!("max_operations is {}: use 2 to 2^30", self.max_operations)));
        }
        if self.receive_budget() < self.max_send_size {
            let least = self.max_send_size;
            return Err(Error::invalid(format!(
                "max_receive_bytes must be at least max_send_size, which is {least}: raise the one or lower the other"
            )));
        }
        let least = 2 * self.max_send_size.min(MAX_SHORT_MESSAGE);
        if self.max_queued_bytes < least {
            return Err(Error::invalid(format!(
                "max_queued_bytes must be at least {least}, which is two frames at this max_send_size"
            )));
        }
        Ok(())
    }
}
