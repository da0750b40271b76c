//! The thread that moves an endpoint's events into a channel.

use std::sync::Arc;

use crossbeam_channel::{Receiver, bounded, select};

use super::OwnedEvent;
use crate::error::{Error, Result};
use crate::runtime::Shared;

/// The channel's slots are allocated at once.
const MAX_CAPACITY: usize = 1 << 20;

pub(super) fn start(shared: &Arc<Shared>, capacity: usize) -> Result<Receiver<OwnedEvent>> {
    if capacity > MAX_CAPACITY {
        return Err(Error::invalid(format!("a channel holds at most {MAX_CAPACITY} events, not {capacity}")));
    }
    let ((sender, receiver), ours) = (bounded(capacity), Arc::clone(shared));
    shared.spawn("fabricci-events", move |stopped| {
        while let Some(delivery) = ours.wait_until(None, true) {
            let event = OwnedEvent::new(delivery, &ours);
            select! {
                send(sender, event) -> sent => if sent.is_err() { return },
                recv(stopped) -> _ => return,
            }
        }
    })?;
    Ok(receiver)
}
