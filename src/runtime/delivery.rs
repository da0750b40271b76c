//! An event on its way out of the lock.
#![allow(unsafe_code)]

use super::event_refs::LentEvent;
use super::handle::Handle;
use super::shared::ConnInfo;
use crate::error::Error;
use crate::memory::Slot;
use crate::protocol::{ConnectionEvent, EndpointEvent};

/// Messages and successes, which are nearly all events, have a lent and an owned form. The numbers are contexts.
pub(crate) enum Delivery {
    LentRecv(LentEvent<ConnInfo>),
    LentSent(LentEvent<ConnInfo>, u64),
    /// The two handles are to one connection. The second is for the [`OwnedMessage`](super::OwnedMessage).
    Recv(Handle, Slot, Handle),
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

/// An `Option<Delivery>` in two words, which a function returns in registers. Returned through memory, it stalls the
/// processor as it is read back, and a stream of small messages is 15 to 50% slower. It leaks unless it is unpacked.
#[must_use]
pub(super) struct PackedDelivery {
    /// Its low three bits tell the variant. A null pointer is `None`.
    tagged: *const (),
    word: u64,
}

const LENT_RECV: usize = 1;
const LENT_SENT: usize = 2;
const RECV: usize = 3;
const SENT: usize = 4;
const SLOW: usize = 5;

impl From<Option<Delivery>> for PackedDelivery {
    #[inline(always)]
    fn from(delivery: Option<Delivery>) -> Self {
        let (pointer, tag, word) = match delivery {
            Some(Delivery::LentRecv(event)) => (event.into_raw(), LENT_RECV, 0),
            Some(Delivery::LentSent(event, context)) => (event.into_raw(), LENT_SENT, context),
            Some(Delivery::Recv(first, slot, second)) => {
                let (first, second) = (first.into_raw(), second.into_raw());
                assert!(first == second);
                (first, RECV, slot.into_address() as u64)
            }
            Some(Delivery::Sent(handle, context)) => (handle.into_raw(), SENT, context),
            Some(Delivery::Slow(event)) => (Box::into_raw(event).cast_const().cast(), SLOW, 0),
            None => (std::ptr::null(), 0, 0),
        };
        Self { tagged: pointer.wrapping_byte_add(tag), word }
    }
}

impl PackedDelivery {
    /// Unless the attempt was to `lend` its event, the two lent forms are passed over, which spares the caller their code.
    #[inline(always)]
    pub(super) fn unpack(self, lend: bool) -> Option<Delivery> {
        let tag = self.tagged.addr() % 8;
        let pointer = self.tagged.wrapping_byte_sub(tag);
        // SAFETY: each part is what `from` made of a delivery with this tag, and is taken back once.
        Some(unsafe {
            match tag {
                LENT_RECV if lend => Delivery::LentRecv(LentEvent::from_raw(pointer)),
                LENT_SENT if lend => Delivery::LentSent(LentEvent::from_raw(pointer), self.word),
                RECV => Delivery::Recv(
                    Handle::from_raw(pointer),
                    Slot::from_address(self.word as usize),
                    Handle::from_raw(pointer),
                ),
                SENT => Delivery::Sent(Handle::from_raw(pointer), self.word),
                SLOW => Delivery::Slow(Box::from_raw(pointer.cast_mut().cast())),
                _ => return None,
            }
        })
    }
}
