//! CCI's rules, written once for every link: handshake, credit, acks, order, fences and deadlines.
//!
//! There is no I/O here but through the links, and no clock: the time is passed in.
//!
//! A connection (`conn`) is made of parts that each own their fields and know nothing of the whole: `tx`, `rx`, `rma`,
//! `inbox`, `aside` and `timers`. The modules from `admission` to `wants` are the things that happen to connections.

// Formats and plain data.
mod counters;
mod event;
mod names;
mod peer;
mod queue;
mod settings;
mod wire;

// What connections share.
mod hub;
mod receive_budget;
mod send_budget;
mod tickets;
mod turns;

// A connection and its parts.
mod aside;
mod conn;
mod inbox;
mod outlet;
mod rma;
mod rx;
mod state;
mod timers;
mod tx;

// What happens to them.
mod admission;
mod chores;
mod close;
mod control;
mod copies;
mod credit;
mod divert;
mod handshake;
mod keys;
mod long_receive;
mod long_send;
mod pump;
mod recall;
mod receive;
mod room;
mod rounds;
mod send;
mod take;
mod wants;

#[cfg(test)]
mod tests;

pub use counters::Counters;
pub(crate) use divert::Read;
pub(crate) use event::{Event, General, Notice};
pub(crate) use names::{Id, PlaceInLine, Report, Waiter};
pub(crate) use peer::{Peer, Request};
pub use rma::RmaMethod;
pub(crate) use rma::active::RmaRequest;
pub use rma::handle::RemoteHandle;
pub(crate) use send::WhenFull;
pub(crate) use settings::Settings;
pub use settings::{Attribute, DEFAULT_MAX_MESSAGE, MAX_MESSAGE, MAX_PAYLOAD, MAX_SEND_SIZE};
pub(crate) use state::Protocol;
pub(crate) use take::Plain;
pub(crate) use tickets::{Holder, Outcome, Ticket};
pub(crate) use wants::Want;
