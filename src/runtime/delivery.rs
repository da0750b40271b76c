//! An event on its way out of the lock.

use super::event_refs::LentEvent;
use super::handle::{Handle, OwnedMessage};
use super::shared::ConnInfo;
use crate::error::Error;
use crate::protocol::{ConnectionEvent, EndpointEvent};

/// Messages and successes, which are nearly all events, have a lent and an owned form. The numbers are contexts.
pub(crate) enum Delivery {
    LentRecv(LentEvent<ConnInfo>),
    LentSent(LentEvent<ConnInfo>, u64),
    Recv(Handle, OwnedMessage),
    Sent(Handle, u64),
    Slow(Box<SlowEvent>),
}

pub(crate) enum SlowEvent {
    Connection(Handle, ConnectionEvent, u64),
    Endpoint(EndpointEvent),
}

impl Delivery {
    pub(super) fn failure(error: Error) -> Self {
        Self::Slow(Box::new(SlowEvent::Endpoint(EndpointEvent::DeviceFailed(error.into()))))
    }
}
