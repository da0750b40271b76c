//! CCI's rules, written once for every link: handshake, credit, acks, order, fences and deadlines.
//!
//! There is no I/O here but through the links, and no clock: the time is passed in.
//!
//! A connection is made of parts. Each folder owns one, and the others reach it only through its methods.
//!
//! | Folder | Part of a connection | Job |
//! |---|---|---|
//! | `open` | `Lifecycle` | The handshake, and closing |
//! | `send` | `Sender` | Our operations, from the call to its completion |
//! | `receive` | `Receiver` | The peer's frames, our acks, and flow control |
//! | `events` | `EventQueue` | What waits for the program to take it |
//! | `rma` | `RmaState` | Remote memory access, ours and the peer's |
//! | `timers` | `Deadlines` | Timeouts, and work that can wait |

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
mod report;
mod rma;
mod send;
mod settings;
mod state;
#[cfg(test)]
mod tests;
mod timers;
mod wire;

pub use counters::Counters;
pub(crate) use endpoint::Protocol;
pub(crate) use events::{ConnectionEvent, EndpointEvent, FastEvent, Holder, InboxItem, NextEvent, Outcome, Want};
pub(crate) use ids::{ConnId, PlaceInLine, Ticket, WaiterId};
pub(crate) use open::{PeerInfo, PeerRequest};
pub(crate) use report::Report;
pub(crate) use rma::RmaRequest;
pub use rma::{RemoteHandle, RmaMethod};
pub(crate) use send::{NewOperation, WhenFull};
pub use settings::{Attribute, DEFAULT_MAX_MESSAGE, MAX_MESSAGE, MAX_PAYLOAD, MAX_SEND_SIZE};
pub(crate) use settings::{MAX_SHORT_MESSAGE, Settings};
