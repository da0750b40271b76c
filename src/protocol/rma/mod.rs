//! Remote memory access: handles, the table of regions, and a connection's two roles.

pub(super) mod handle;
pub(super) mod initiator;
pub(super) mod regions;
mod target;

#[derive(Default)]
pub(super) struct Rma {
    pub(super) ours: initiator::Initiator,
    pub(super) theirs: target::Target,
    /// The last thing that the connection sent was a reply, so our own operations come next.
    pub(super) replied_last: bool,
}
