//! The thread that moves an endpoint's events into a channel.

use std::sync::Arc;

use crossbeam_channel::{Receiver, bounded, select};

use super::Shared;
use crate::error::{Error, Result};
use crate::event::OwnedEvent;
use crate::os::process;

/// The channel's slots are allocated at once.
const MAX_CAPACITY: usize = 1 << 20;

pub(super) fn start(shared: &Arc<Shared>, capacity: usize) -> Result<Receiver<OwnedEvent>> {
    shared.check_process()?;
    if capacity > MAX_CAPACITY {
        return Err(Error::invalid(format!("a channel holds at most {MAX_CAPACITY} events, not {capacity}")));
    }
    let ((sender, receiver), (stopper, stopped)) = (bounded(capacity), bounded::<()>(0));
    let ours = Arc::clone(shared);
    let thread = process::spawn("fabricci-events", move || {
        while let Some(delivery) = ours.next_event(None) {
            let event = delivery.into_owned(&ours);
            select! {
                send(sender, event) -> sent => if sent.is_err() { return },
                recv(stopped) -> _ => return,
            }
        }
    })?;
    let mut threads = shared.threads.lock();
    threads.handles.push(thread);
    threads.stoppers.push(stopper);
    Ok(receiver)
}
