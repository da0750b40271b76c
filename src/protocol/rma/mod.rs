//! Remote memory access: handles, the table of regions, and a connection's two roles.

pub(super) mod active;
mod grants;
pub(super) mod handle;
mod initiator;
pub(super) mod regions;
mod target;

use std::fmt;

use super::names::Id;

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
}

impl Rma {
    pub(super) fn new(connection: Id) -> Self {
        Self { ours: Default::default(), theirs: target::Target::new(connection), replied_last: false }
    }
}
