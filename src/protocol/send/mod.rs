//! Our operations, from the call that starts each to its completion.
//!
//! A short message goes straight to the link if nothing is ahead of it (`start`). Every other operation joins the
//! connection's backlog, which `transmit` feeds to the link as credit and room allow. The peer's acks then complete the
//! operations in order (`complete`).

mod backpressure;
mod budget;
mod complete;
mod long_message;
mod sender;
mod start;
mod transmit;
mod writer;

pub(super) use budget::{SendBudget, Usage};
pub(super) use sender::{Awaits, Sender};
pub(crate) use start::{NewOperation, WhenFull};
pub(super) use writer::{FrameWriter, Step};
