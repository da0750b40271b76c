//! One measured run: the threads of each side, and the loops that they execute.

pub mod client;
mod dispatcher;
mod events;
mod memory;
mod operations;
mod pages;
mod payload;
mod pipeline;
mod purpose;
mod route;
pub mod server;
pub mod team;
