//! Flow control between real processes: closing, slow lines, hogs beside healthy peers, and memory.
//!
//! With `FABRICCI_LONG=1` each test runs at full size and prints its figures.

#[path = "../support/mod.rs"]
mod support;

mod closing;
mod common;
mod hogs;
mod memory;
mod order;
mod slowness;
