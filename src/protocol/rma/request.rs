//! What a caller asks of an RMA, and how its bytes can move.

use std::fmt;
use std::sync::Arc;

use super::handle::RemoteHandle;
use crate::memory::{Direction, Extents, Memory};

/// An RMA as the caller gave it. The two sides have one length, and ours is within its region.
pub(crate) struct RmaRequest<'a> {
    pub(crate) direction: Direction,
    pub(crate) local: &'a Arc<Memory>,
    pub(crate) ours: Extents,
    pub(crate) remote: RemoteHandle,
    /// If there are several, they are within the length that the handle states.
    pub(crate) theirs: Extents,
    pub(crate) message: Option<&'a [u8]>,
    pub(crate) fence: bool,
}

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
