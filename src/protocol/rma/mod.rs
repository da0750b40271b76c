//! Remote memory access: handles, the table of regions, and a connection's two roles.

pub(crate) mod active;
mod gpu_copies;
mod grants;
pub(crate) mod handle;
mod initiator;
pub(crate) mod regions;
mod staging;
mod target;
mod unseen;

use std::fmt;

use crate::error::DisconnectReason;
use crate::protocol::ids::ConnId;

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

pub(crate) struct RmaState {
    pub(crate) ours: initiator::Initiator,
    pub(crate) theirs: target::Target,
    /// The last thing that the connection sent was a reply, so our own operations come next.
    pub(crate) replied_last: bool,
    /// It is in the hub's list of those that are copying.
    pub(crate) is_listed: bool,
    /// The connection has ended, which is told once nothing of its is on the way into a GPU.
    pub(crate) untold_end: Option<DisconnectReason>,
}

impl RmaState {
    pub(crate) fn new(connection: ConnId) -> Self {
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
    pub(crate) fn uses_gpu(&self) -> bool {
        self.ours.uses_gpu() || self.theirs.uses_gpu()
    }

    /// Whether bytes that have arrived, or messages, still wait for a copy to a GPU.
    pub(crate) fn is_landing(&self) -> bool {
        self.ours.is_landing() || self.theirs.is_landing()
    }

    pub(crate) fn awaits_copies(&self) -> bool {
        self.is_landing() || self.ours.awaits_fetch() || self.theirs.awaits_fetch()
    }
}
