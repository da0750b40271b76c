//! What runs the protocol: the shared state and its lock, those who wait on it, the background thread, and exit.

mod attempt;
mod background;
mod copiers;
mod delivery;
mod desk;
mod exit;
mod handle;
mod lock;
mod operations;
mod pace;
mod polling;
#[cfg(feature = "tokio")]
mod reactor;
mod reading;
#[cfg(feature = "tokio")]
mod registration;
#[cfg(feature = "tokio")]
mod reply_spin;
mod shared;
mod sleepers;
#[cfg(feature = "tokio")]
mod tasks;
mod threads;
mod watch;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use delivery::{Delivery, SlowEvent};
pub(crate) use desk::Vacate;
pub(crate) use exit::report_loss;
pub(crate) use handle::{Handle, OwnedMessage};
pub(crate) use operations::{InLine, TicketGuard};
pub(crate) use pace::Caller;
pub(crate) use polling::Interest;
pub(crate) use reading::Received;
pub(crate) use shared::Shared;

use crate::error::Result;
use crate::protocol::Protocol;

/// Starts to run a protocol, until [`Shared::close`].
pub(crate) fn start(protocol: Protocol, spin: Duration, has_background: bool) -> Result<Arc<Shared>> {
    let shared = Shared::new(protocol, spin, has_background)?;
    exit::enrol(&shared);
    if has_background {
        background::start(&shared).inspect_err(|_| drop(shared.close()))?;
    }
    Ok(shared)
}
