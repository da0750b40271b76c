//! The names of connections and waiters, and where and how an operation's outcome is told.

use crate::error::{Error, RmaFault};
use crate::link::Token;
use crate::protocol::wire::flag;

/// Names a connection, and no later one that takes its token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConnId(u64);

impl ConnId {
    pub(crate) const fn new(token: Token, generation: u32) -> Self {
        Self((generation as u64) << 32 | token as u64)
    }

    #[inline(always)]
    pub(crate) fn token(self) -> Token {
        self.0 as Token
    }
}

/// The layer above's name for a thread or a task that waits.
pub(crate) type WaiterId = usize;
/// Those who wait for one thing, and are all woken by it.
pub(crate) type Waiters = smallvec::SmallVec<[WaiterId; 1]>;

/// The number of an operation's place in a connection's line of those who wait for room.
pub(crate) type PlaceInLine = u64;

/// Where an operation's outcome goes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Report {
    pub(crate) to: Recipient,
    /// The context, or the ticket.
    pub(crate) value: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Recipient {
    #[default]
    Event,
    Ticket,
    /// An event, if it fails.
    Silent,
    /// Not even if it fails, which it does only with its connection.
    Nobody,
}

impl Recipient {
    /// Whether nobody waits to hear of a success.
    #[inline(always)]
    pub(crate) fn is_unhurried(self) -> bool {
        matches!(self, Self::Silent | Self::Nobody)
    }

    /// The flags of a message whose outcome goes here.
    #[inline(always)]
    pub(crate) fn message_flags(self) -> u8 {
        if self.is_unhurried() { flag::UNHURRIED } else { 0 }
    }
}

impl Report {
    pub(crate) const NONE: Self = Self { to: Recipient::Nobody, value: 0 };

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
