//! CCI's rules, written once for every link: handshake, credit, acks, order, fences and deadlines.
//!
//! There is no I/O here but through the links, and no clock: the time is passed in.
//!
//! A connection (`conn`) is made of parts that each own their fields and know nothing of the whole: `sender`, `receiver`, `rma`,
//! `inbox`, `aside` and `timers`. The modules from `admission` to `wants` are the things that happen to connections.

mod conn;
mod counters;
mod endpoint;
mod events;
mod ids;
mod open;
mod options;
mod progress;
mod queue;
mod receive;
mod rma;
mod send;
mod settings;
mod state;
mod timers;
mod wire;

#[cfg(test)]
mod tests;

pub use counters::Counters;
pub(crate) use endpoint::Protocol;
pub(crate) use events::event::{ConnectionEvent, EndpointEvent, NextEvent};
pub(crate) use events::inbox::Read;
pub(crate) use events::take::FastEvent;
pub(crate) use events::tickets::{Holder, Outcome, Ticket};
pub(crate) use events::waits::Want;
pub(crate) use ids::{ConnId, PlaceInLine, Report, WaiterId};
pub(crate) use open::peer::{PeerInfo, PeerRequest};
pub use rma::RmaMethod;
pub(crate) use rma::active::RmaRequest;
pub use rma::handle::RemoteHandle;
pub(crate) use send::start::WhenFull;
pub(crate) use settings::Settings;
pub use settings::{Attribute, DEFAULT_MAX_MESSAGE, MAX_MESSAGE, MAX_PAYLOAD, MAX_SEND_SIZE};
