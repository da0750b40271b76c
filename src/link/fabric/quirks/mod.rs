//! Workarounds for the bugs and limits of particular providers. `docs/transports.md` gives the reasons at length.

pub(super) mod provider;
pub(super) mod psm3_guard;
pub(super) mod psm3_stack;
pub(super) mod shm_endpoints;
pub(super) mod sockets;
