//! What waits for the program: events, the messages of inboxes, and the outcomes of awaited operations.

mod event;
mod inbox;
mod queue;
mod scheduler;
mod take;
mod tickets;
mod waits;

pub(crate) use event::{ConnectionEvent, EndpointEvent, FastEvent, InboxItem, NextEvent};
pub(super) use queue::EventQueue;
pub(super) use scheduler::EventScheduler;
#[cfg(test)]
pub(super) use scheduler::TURN;
pub(super) use tickets::Tickets;
pub(crate) use tickets::{Holder, Outcome};
pub(crate) use waits::Want;
