//! Waiting as a tokio task. A task spins briefly (`wait`), and then the `reactor` makes the progress while it sleeps.

mod polled;
mod reactor;
mod registration;
mod reply_spin;
mod state;
mod wait;

pub(crate) use polled::{PolledFeed, PolledRead};
pub(super) use registration::Registration;
pub(super) use state::ReactorState;
