//! The contract, point by point, through the public API on every link.

#[path = "../support/mod.rs"]
mod support;

mod api;
mod bad_input;
mod default_endpoint;
mod endings;
mod libfabric;
mod p01_completion;
mod p02_order;
mod p03_arrival;
mod p04_back_pressure;
mod p05_progress;
mod p06_closing;
mod p07_failure;
mod p08_checked_rma;
mod p09_descriptor;
mod p10_any_thread;
mod p11_good_guest;
mod p12_peer_bytes;
mod polling;
