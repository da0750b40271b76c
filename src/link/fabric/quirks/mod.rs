//! Workarounds for the bugs and limits of particular providers. `docs/providers/` gives the reasons at length.

mod provider;
mod psm3_guard;
mod shm_endpoints;
pub(super) mod sockets;

pub(super) use provider::{DeathSign, NativeMode, Provider, crashes_between_segments, is_cache_off};
pub(super) use psm3_guard::Psm3Guard;
pub(super) use shm_endpoints::ShmEndpoint;
