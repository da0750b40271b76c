//! Every wait ends when it should, whoever else waits, spins, leaves or exits meanwhile.

#[path = "../support/mod.rs"]
mod support;

mod exits;
mod lending;
mod many_rings;
mod readiness;
#[cfg(feature = "tokio")]
mod runtimes;
#[cfg(feature = "tokio")]
mod stress;
#[cfg(feature = "tokio")]
mod tasks;
#[cfg(feature = "tokio")]
mod wakers;
