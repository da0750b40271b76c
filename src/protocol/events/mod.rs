//! Events.

pub(crate) mod event;
pub(crate) mod held;
pub(crate) mod inbox;
pub(crate) mod queue;
pub(crate) mod scheduler;
pub(crate) mod take;
pub(crate) mod tickets;
pub(crate) mod waits;
