//! Where an operation's outcome goes, and how it can fail.

use super::ids::Ticket;
use super::wire::flag;
use crate::error::{Error, RmaFault};

/// Where an operation's outcome goes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Report {
    pub(super) to: Recipient,
    /// The event's context, or the ticket.
    pub(super) value: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Recipient {
    #[default]
    Event,
    Ticket,
    /// An event, but only if the operation fails.
    Silent,
    /// Not even a failure is reported. Such an operation fails only with its connection.
    Nobody,
}

impl Recipient {
    /// Whether nobody waits to hear of a success, so that the peer may delay its ack.
    #[inline]
    pub(super) fn allows_delayed_ack(self) -> bool {
        matches!(self, Self::Silent | Self::Nobody)
    }

    #[inline]
    pub(super) fn message_flags(self) -> u8 {
        if self.allows_delayed_ack() { flag::DELAY_ACK } else { 0 }
    }
}

impl Report {
    pub(crate) const NONE: Self = Self { to: Recipient::Nobody, value: 0 };

    #[inline]
    pub(crate) fn event(context: u64) -> Self {
        Self { to: Recipient::Event, value: context }
    }

    #[inline]
    pub(crate) fn silent(context: u64) -> Self {
        Self { to: Recipient::Silent, value: context }
    }

    pub(super) fn ticket(ticket: Ticket) -> Self {
        Self { to: Recipient::Ticket, value: ticket.0 }
    }
}

/// Why a send or an RMA failed. It is a small form of [`Error`].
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
