//! An event on its way out of the lock.
#![allow(unsafe_code)]

use super::handle::Handle;
use crate::error::Error;
use crate::memory::Slot;
use crate::protocol::{ConnectionEvent, EndpointEvent};

/// A connection's handle, and a message or a context, which the engine still owns. See [`Desk`](super::desk::Desk).
pub(crate) type Borrowed<T> = std::mem::ManuallyDrop<T>;

pub(crate) enum Delivery {
    BorrowedRecv(Borrowed<Handle>, Borrowed<Slot>),
    BorrowedSent(Borrowed<Handle>, u64),
    /// If the event is to be owned, the message gets a second handle, through which its slot goes back.
    Recv(Handle, Slot, Option<Handle>),
    /// A success, with its context.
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

/// An `Option<Delivery>` in two words, which a function returns in registers. It leaks unless it is unpacked.
#[must_use]
pub(super) struct Packed<const OWNED: bool>(*const (), u64);

/// The low bits of the pointer. With none of them, it is a message in the form that is wanted: borrowed, or `OWNED`.
const SENT: usize = 1;
/// It is to be lent, but is not borrowed.
const COUNTED: usize = 2;
const RARE: usize = 4;

impl<const OWNED: bool> Packed<OWNED> {
    /// If it is `OWNED` it must not be borrowed, and only then must a message have a second handle, to its connection.
    #[inline(always)]
    pub(super) fn new(delivery: Option<Delivery>) -> Self {
        let counted = if OWNED { 0 } else { COUNTED };
        let (pointer, tag, word) = match delivery {
            Some(Delivery::BorrowedRecv(handle, slot)) if !OWNED => {
                (Borrowed::into_inner(handle).into_raw(), 0, Borrowed::into_inner(slot).into_address() as u64)
            }
            Some(Delivery::BorrowedSent(handle, context)) if !OWNED => {
                (Borrowed::into_inner(handle).into_raw(), SENT, context)
            }
            Some(Delivery::BorrowedRecv(..) | Delivery::BorrowedSent(..)) => unreachable!("only lent events borrow"),
            Some(Delivery::Recv(handle, slot, second)) => {
                let (first, second) = (handle.into_raw(), second.map(Handle::into_raw));
                assert!(second == OWNED.then_some(first));
                (first, counted, slot.into_address() as u64)
            }
            Some(Delivery::Sent(handle, context)) => (handle.into_raw(), SENT | counted, context),
            Some(Delivery::Slow(rare)) => (Box::into_raw(rare).cast_const().cast(), RARE, 0),
            None => (std::ptr::null(), RARE, 0),
        };
        Self(pointer.wrapping_byte_add(tag), word)
    }

    #[inline(always)]
    pub(super) fn unpack(self) -> Option<Delivery> {
        let (Self(tagged, word), tag) = (&self, self.0.addr() % 8);
        let (pointer, word) = (|tag| tagged.wrapping_byte_sub(tag), *word);
        // SAFETY: each part is what `new` made of a delivery of that kind, and is taken back once.
        unsafe {
            Some(if tag == 0 {
                let (handle, slot) = (Handle::from_raw(pointer(0)), Slot::from_address(word as usize));
                match OWNED {
                    true => Delivery::Recv(handle, slot, Some(Handle::from_raw(pointer(0)))),
                    false => Delivery::BorrowedRecv(Borrowed::new(handle), Borrowed::new(slot)),
                }
            } else if tag == SENT {
                let handle = Handle::from_raw(pointer(SENT));
                if OWNED { Delivery::Sent(handle, word) } else { Delivery::BorrowedSent(Borrowed::new(handle), word) }
            } else if tagged.addr() == RARE {
                return None;
            } else if OWNED || tag == RARE {
                Delivery::Slow(Box::from_raw(pointer(RARE).cast_mut().cast()))
            } else if tag == COUNTED {
                Delivery::Recv(Handle::from_raw(pointer(tag)), Slot::from_address(word as usize), None)
            } else {
                Delivery::Sent(Handle::from_raw(pointer(tag)), word)
            })
        }
    }
}
