//! One measured run: the threads of each side, and the loops that they execute.
//!
//! A run has *passes*: the warm-up, the measured pass, and in a latency test one that times each operation. Around each
//! pass the two sides *synchronize*: each client thread sends an empty message, and its server thread answers.

pub mod client;
mod dispatcher;
mod events;
mod memory;
mod operations;
mod payload;
mod pipeline;
mod purpose;
mod route;
pub mod server;
pub mod team;
