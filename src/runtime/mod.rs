//! What runs the protocol: the shared state and its lock, the threads and tasks that wait on it, and closing.

mod attempt;
mod background;
mod backoff;
mod buffer_read;
mod copiers;
mod delivery;
mod event_refs;
mod exit;
mod handle;
mod inbox;
mod lock;
mod operations;
mod polling;
mod readiness;
mod shared;
mod signals;
mod sleepers;
#[cfg(feature = "tokio")]
mod tasks;
mod threads;
mod unlock;
mod watch;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use backoff::Caller;
pub(crate) use buffer_read::BufferRead;
pub(crate) use delivery::{Delivery, SlowEvent};
pub(crate) use exit::report_loss;
pub(crate) use handle::{Handle, OwnedMessage};
pub(crate) use inbox::InboxRead;
pub(crate) use operations::{LinePlace, TicketGuard};
pub(crate) use readiness::PendingWait;
pub(crate) use shared::{Engine, Shared};
#[cfg(feature = "tokio")]
pub(crate) use tasks::{PolledFeed, PolledRead};

use crate::error::Result;
use crate::protocol::Protocol;

/// Starts to run a protocol, until [`Shared::close`].
pub(crate) fn start(protocol: Protocol, spin: Duration, has_background: bool) -> Result<Arc<Shared>> {
    let shared = Shared::new(protocol, spin, has_background)?;
    exit::add_to_open_endpoints(&shared);
    if has_background {
        background::start(&shared).inspect_err(|_| drop(shared.close()))?;
    }
    Ok(shared)
}
