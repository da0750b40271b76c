//! Regions in a GPU's memory. The tests use a stand-in for NVIDIA's driver, or with `scripts/test-gpu` the real one.

#[path = "../support/mod.rs"]
mod support;

mod crowds;
mod direct;
mod driver;
mod failures;
mod forms;
mod lateness;
mod registration;

use driver::{Home, Subject};
use support::*;

const PAGE: usize = 32 * KIB;

/// The numbers below `count`, no two neighbours side by side. `count` must be a power of two.
fn scattered(count: u32, step: u32) -> Vec<u32> {
    (0..count).map(|number| number * step % count).collect()
}

fn on_gpu(endpoint: &Endpoint, bytes: &[u8]) -> Subject {
    Subject::new(endpoint, Home::Gpu, bytes)
}

fn on_host(endpoint: &Endpoint, bytes: &[u8]) -> Subject {
    Subject::new(endpoint, Home::Adopted, bytes)
}

/// Waits until the stand-in has work that it has not finished.
fn await_queued_copy() {
    eventually("a copy is queued", || driver::count(c"queued") != 0);
}
