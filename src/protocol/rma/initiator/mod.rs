//! Our own RMAs: their order, how their bytes move, the peer's answers, and their failures.

mod active;
mod answers;
mod failures;
mod grants;
mod order;

pub(super) use order::Initiator;
