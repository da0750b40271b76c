//! Native RMA: the provider's own reads and writes, from one region straight to another.

mod aliases;
mod memory;
mod regions;
mod transfers;

pub(super) use regions::NativeRma;
