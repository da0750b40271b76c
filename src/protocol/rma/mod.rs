//! Remote memory access: handles, the table of regions, and a connection's two roles.

pub(super) mod active;
mod grants;
pub(super) mod handle;
mod inflow;
mod initiator;
pub(super) mod landings;
mod outflow;
pub(super) mod regions;
mod staging;
mod target;
mod unseen;

use std::fmt;

use super::names::Id;
use crate::error::DisconnectReason;

/// How the bytes of an RMA move. It displays as its name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RmaMethod {
    /// In the connection's own stream, as messages do.
    Frames,
    /// By one copy between two processes on a host.
    Copy,
    /// By the provider's own reads and writes, from one region straight to the other.
    Native,
}

impl fmt::Display for RmaMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Frames => "frames",
            Self::Copy => "copy",
            Self::Native => "native",
        })
    }
}

pub(super) struct Rma {
    pub(super) ours: initiator::Initiator,
    pub(super) theirs: target::Target,
    /// The last thing that the connection sent was a reply, so our own operations come next.
    pub(super) replied_last: bool,
    /// It is in the hub's list of those that are copying.
    pub(super) is_listed: bool,
    /// The connection has ended, which is told once nothing of its is on the way into a GPU.
    pub(super) untold_end: Option<DisconnectReason>,
}

impl Rma {
    pub(super) fn new(connection: Id) -> Self {
        Self {
            ours: Default::default(),
            theirs: target::Target::new(connection),
            replied_last: false,
            is_listed: false,
            untold_end: None,
        }
    }

    /// Whether it has ever staged bytes, or kept to a GPU's pace.
    #[inline]
    pub(super) fn uses_gpu(&self) -> bool {
        self.ours.uses_gpu() || self.theirs.uses_gpu()
    }

    /// Whether bytes that have arrived, or messages, still wait for a copy to a GPU.
    pub(super) fn is_landing(&self) -> bool {
        self.ours.is_landing() || self.theirs.is_landing()
    }

    pub(super) fn awaits_copies(&self) -> bool {
        self.is_landing() || self.ours.awaits_fetch() || self.theirs.awaits_fetch()
    }
}
