//! What the handshake establishes about a connection, and the phases of its life.

use std::time::Duration;

use crate::error::DisconnectReason;
use crate::key::{Nonce, Nonces};
use crate::link::Capabilities;
use crate::memory::Slot;
use crate::origin::Origin;
use crate::protocol::ids::{ConnId, Report, Waiters};
use crate::protocol::settings::{Attribute, Settings};
use crate::uri::{Address, Transport};

/// What is fixed about an open connection.
#[derive(Clone, Debug)]
pub(crate) struct PeerInfo {
    pub(crate) context: u64,
    pub(crate) max_message: usize,
    pub(crate) attribute: Attribute,
    pub(crate) transport: Transport,
    pub(crate) uri: String,
    pub(crate) origin: Origin,
}

pub(crate) struct PeerRequest {
    pub(crate) id: ConnId,
    pub(crate) attribute: Attribute,
    pub(crate) uri: String,
    pub(crate) origin: Origin,
    pub(crate) payload: Slot,
}

impl PeerInfo {
    /// What is known before the handshake.
    pub(crate) fn new(capabilities: &Capabilities, settings: &Settings) -> Self {
        let (max_message, attribute) = (settings.max_message, Attribute::ReliableOrdered);
        Self {
            context: 0,
            max_message,
            attribute,
            transport: capabilities.transport,
            uri: String::new(),
            origin: capabilities.origin,
        }
    }

    /// Notes who answered our connect. Of a name's several addresses, the URI becomes that one.
    pub(crate) fn locate(&mut self, origin: Origin) {
        self.origin = origin;
        if let Origin::Address(socket) = origin {
            self.uri = Address::Socket(self.transport, socket).to_string();
        }
    }
}

/// What the [key exchange](crate::protocol::open::key_exchange) awaits next. A client holds the body of its `HELLO` meanwhile.
pub(crate) enum Exchange {
    ClientNonce,
    ServerNonce(Nonce, Vec<u8>),
    ClientProof(Nonces),
    ServerProof(Nonces, Vec<u8>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// We asked, and wait for the answer.
    Connecting,
    /// A peer opened a channel, and we wait for its `HELLO`.
    Greeting,
    /// We wait for our program to accept or reject.
    Requested,
    Open,
    /// We disconnected or rejected, and have frames left to send.
    Leaving,
    /// Our last frame is out, and we wait for the peer to close the channel.
    Parting,
    Ended,
}

/// How a connection was opened, and how far its closing has come.
#[derive(Default)]
pub(crate) struct Lifecycle {
    /// The peer has yet to prove that it holds our key.
    pub(crate) exchange: Option<Box<Exchange>>,
    /// Where the outcome of our connect goes.
    pub(crate) connect: Option<Report>,
    /// The peer knows that the connection is open, so a datagram cannot overtake that news.
    pub(crate) confirmed: bool,
    /// The peer timeout that the link has been given.
    pub(crate) link_timeout: Option<Duration>,
    /// The peer takes nothing more.
    pub(crate) peer_leaving: bool,
    /// Its `CLOSE` has come, and all that came before has been dealt with.
    pub(crate) peer_closed: bool,
    /// The program disconnected, or closed the endpoint, before it had seen the connection's end.
    pub(crate) was_left: bool,
    /// Why it ended, once the program may know, and who waits for that.
    pub(crate) end_reason: Option<DisconnectReason>,
    pub(crate) await_end: Waiters,
    /// The keepalive time that ran out, until the program has taken the event.
    pub(crate) lapsed_keepalive: Option<Duration>,
    pub(crate) owes_leaving: bool,
    pub(crate) owes_close: bool,
    pub(crate) channel_closed: bool,
}
