//! The checks. Each returns what it saw, or its first fault.

pub mod deregistration;
pub mod killed_peer;
pub mod messages;
pub mod rma;
mod transfers;
