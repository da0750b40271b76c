//! How far a connection's opening and closing have come.

use std::time::Duration;

use crate::key::{Binding, Challenge, Nonce};
use crate::protocol::report::Report;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    /// We asked, and wait for the answer.
    Connecting,
    /// A peer opened a channel, and we wait for its `HELLO`.
    #[default]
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

/// What the key exchange awaits next. A client keeps the body of its `HELLO` meanwhile.
pub(super) enum KeyExchange {
    ClientNonce,
    ServerNonce(Nonce, Vec<u8>),
    ClientProof(Challenge),
    ServerProof(Challenge, Vec<u8>),
}

#[derive(Default)]
pub(crate) struct Lifecycle {
    pub(super) phase: Phase,
    /// The peer has yet to prove that it holds our key.
    pub(super) key_exchange: Option<Box<KeyExchange>>,
    /// What ties the key's proofs to an encrypted channel, until the nonces are known too.
    pub(super) binding: Option<Box<Binding>>,
    /// Where the outcome of our connect goes.
    pub(super) connect: Option<Report>,
    pub(super) has_opened: bool,
    /// The peer knows that the connection is open, so a datagram cannot overtake that news.
    is_confirmed: bool,
    /// The peer timeout that the link has been given.
    pub(super) link_timeout: Option<Duration>,
    /// The peer has sent `LEAVING`, and takes nothing more.
    pub(super) peer_is_leaving: bool,
    /// The peer has sent `CLOSE`, and all that it sent before has been dealt with.
    pub(super) peer_has_closed: bool,
    /// The program disconnected, or closed the endpoint, before it had seen the connection's end.
    pub(super) was_disconnected: bool,
    /// It carries a byte stream. As on a socket, bytes that the peer never reads then reset it, and do not fail our close.
    pub(super) is_byte_stream: bool,
    /// Closing resets the stream, because the program has not accepted it or has left bytes unread.
    pub(super) owes_reset: bool,
    /// The peer is closing the stream, and has not accepted it or will never read some of our bytes.
    pub(super) is_reset: bool,
    /// Our program has shut the stream's writing down.
    pub(super) is_shut_down: bool,
    /// The peer's program did so, and then closed.
    pub(super) peer_left_after_shutdown: bool,
    pub(super) has_sent_leaving: bool,
    pub(super) channel_is_closed: bool,
}

impl Lifecycle {
    #[inline]
    pub(crate) fn phase(&self) -> Phase {
        self.phase
    }

    pub(crate) fn has_opened(&self) -> bool {
        self.has_opened
    }

    pub(crate) fn has_channel(&self) -> bool {
        !self.channel_is_closed
    }

    pub(crate) fn takes_operations(&self) -> bool {
        self.phase == Phase::Open && !self.peer_is_leaving
    }

    pub(crate) fn is_closing(&self) -> bool {
        matches!(self.phase, Phase::Leaving | Phase::Parting)
    }

    pub(crate) fn is_confirmed(&self) -> bool {
        self.is_confirmed
    }

    pub(crate) fn confirm(&mut self) {
        self.is_confirmed = true;
    }
}
