//! Native RMA: the provider's own reads and writes, from one region straight to another.

mod aliases;
mod memory;
pub(super) mod regions;
pub(super) mod transfers;
