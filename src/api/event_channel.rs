//! The thread that moves an endpoint's events into a channel.

use std::sync::Arc;

use crossbeam_channel::{Receiver, Select, bounded};

use super::OwnedEvent;
use crate::error::{Error, Result};
use crate::runtime::Shared;

/// The channel's slots are allocated at once.
const MAX_CAPACITY: usize = 1 << 20;

pub(super) fn start(shared: &Arc<Shared>, capacity: usize) -> Result<Receiver<OwnedEvent>> {
    if capacity > MAX_CAPACITY {
        return Err(Error::invalid(format!("a channel holds at most {MAX_CAPACITY} events, not {capacity}")));
    }
    // The thread holds no event while it waits for room, so there must be room for one.
    let ((sender, receiver), ours) = (bounded(capacity.max(1)), Arc::clone(shared));
    shared.spawn("fabricci-events", move |stopped| {
        let (mut select, mut is_wanted) = (Select::new(), true);
        let (has_room, _) = (select.send(&sender), select.recv(&stopped));
        while is_wanted && (!sender.is_full() || select.ready() == has_room) {
            let is_open = ours.offer_event(|delivery| {
                let refusal = sender.try_send(OwnedEvent::new(delivery, &ours)).err()?;
                is_wanted = refusal.is_full();
                Some(Box::new(refusal.into_inner()))
            });
            is_wanted &= is_open;
        }
    })?;
    Ok(receiver)
}
