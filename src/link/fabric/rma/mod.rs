//! Native RMA: the provider's own reads and writes, from one region straight to another.

pub(super) mod aliases;
pub(super) mod regions;
pub(super) mod transfers;
