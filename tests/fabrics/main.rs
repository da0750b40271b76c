//! What real fabrics need beyond the conformance suite: native RMA, bursts, pinned memory and dead peers.
//!
//! Every test holds on every link, except that [`leaks`] fails on rxm and psm3. `FABRICCI_TEST_FRAMES=1` says that the device
//! has no RMA that we could use.

#[path = "../support/mod.rs"]
mod support;

#[path = "../gpu/driver.rs"]
#[allow(dead_code)]
mod driver;
mod gpus;
mod leaks;
mod native;
mod peers;
mod pinning;
