//! Dead, frozen and careless peers, bad networks, load and restricted hosts, with real processes on every link.
//!
//! With `FABRICCI_LONG=1` each test runs at full size and prints its figures.

#[path = "../support/mod.rs"]
mod support;

mod concurrency;
mod connections;
mod exhaustion;
mod flood;
mod frozen;
mod handshakes;
mod idle;
mod kills;
mod network;
mod peer_timeout;
mod regions;
mod restricted;
mod traffic;
mod vanished;
