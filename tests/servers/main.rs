//! Servers that one client cannot hurt: fair turns, pausing, inboxes, and bounds on time and memory.
//!
//! With `FABRICCI_LONG=1` each test runs at full size and prints its figures.

#[path = "../support/mod.rs"]
mod support;

// These use only the API of the first release.
mod bulk;
mod common;
mod fairness;
mod losses;
mod memory;
mod regions;
mod reports;
mod timeouts;

#[cfg(feature = "tokio")]
mod accepting;
mod counters;
#[cfg(feature = "tokio")]
mod feeding;
mod inbox;
mod life_cycle;
mod pausing;
mod queues;
