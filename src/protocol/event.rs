//! What the protocol tells the layer above, and the names that it uses for that.

use super::settings::Attribute;
use crate::error::{DisconnectReason, Error, RmaFault};
use crate::link::Token;
use crate::memory::Slot;
use crate::uri::Transport;

/// Names a connection, and no later one that takes its token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Id(u64);

impl Id {
    pub(super) const fn new(token: Token, generation: u32) -> Self {
        Self((generation as u64) << 32 | token as u64)
    }

    #[inline(always)]
    pub(crate) fn token(self) -> Token {
        self.0 as Token
    }
}

/// The layer above's name for a thread or a task that waits.
pub(crate) type Waiter = usize;

/// What is fixed about an open connection.
#[derive(Clone, Debug)]
pub(crate) struct Peer {
    pub(crate) context: u64,
    pub(crate) max_message: usize,
    pub(crate) attribute: Attribute,
    pub(crate) transport: Transport,
    pub(crate) uri: String,
}

pub(crate) struct Request {
    pub(crate) id: Id,
    pub(crate) attribute: Attribute,
    pub(crate) uri: String,
    pub(crate) payload: Slot,
}

/// Where an operation's outcome goes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Report {
    pub(super) to: Recipient,
    /// The context, or the ticket.
    pub(super) value: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Recipient {
    Event,
    /// An event, if it fails.
    Silent,
    Ticket,
}

impl Report {
    #[inline(always)]
    pub(crate) fn event(context: u64) -> Self {
        Self { to: Recipient::Event, value: context }
    }

    #[inline(always)]
    pub(crate) fn silent(context: u64) -> Self {
        Self { to: Recipient::Silent, value: context }
    }
}

/// Why a send or an RMA failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Disconnected,
    TimedOut,
    Rma(RmaFault),
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Disconnected => Self::Disconnected,
            Fault::TimedOut => Self::TimedOut,
            Fault::Rma(fault) => Self::Rma(fault),
        }
    }
}

/// An event of a connection, other than a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    Sent,
    SendFailed(Fault),
    Connected,
    Accepted,
    Writable,
    KeepaliveTimedOut,
    Disconnected(DisconnectReason),
}

/// An event of no open connection.
pub(crate) enum General {
    Request(Box<Request>),
    ConnectFailed(u64, Box<Error>),
    AcceptFailed(u64),
    Wake(u64),
    DeviceFailed(Box<Error>),
}

/// An event, whose connection is named by a `C`.
pub(crate) enum Event<C = Id> {
    Recv(C, Slot),
    /// With the context of its operation, if it has one.
    Notice(C, Notice, u64),
    General(General),
}
