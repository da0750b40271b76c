//! Remote memory access: handles, the table of regions, and a connection's two roles.

pub(super) mod active;
mod grants;
pub(super) mod handle;
mod initiator;
pub(super) mod regions;
mod target;

use super::names::Id;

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
