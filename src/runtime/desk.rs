//! What a lent event borrows.
//!
//! One event at a time may use its connection's handle and its message where the engine keeps them. Its borrower gives
//! them back with a plain store, and so with no second entry into the lock. Any other event gets a count of its own.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};

use super::delivery::{Borrowed, Delivery};
use super::handle::SpareRefs;
use crate::memory::{Pool, Slot};

/// Says whether the desk is in use. It is outside the lock.
#[derive(Default)]
pub(crate) struct DeskSign(AtomicBool);

/// Frees the desk on drop. The holder of a borrowed [`Delivery`] must make exactly one, and then not use that again.
pub(crate) struct Vacate<'a>(pub(crate) &'a DeskSign);

impl Drop for Vacate<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: pairs with the acquire in `is_free`.
        self.0.0.store(false, Ordering::Release);
    }
}

impl DeskSign {
    #[inline(always)]
    pub(super) fn is_free(&self) -> bool {
        !self.0.load(Ordering::Acquire)
    }
}

#[derive(Default)]
pub(super) struct Desk {
    /// The message that was lent last.
    message: Option<Slot>,
    /// The connection that was lent last, if it has ended since.
    ended: Option<SpareRefs>,
    lent: usize,
}

impl Desk {
    /// The desk must be free, and the stock must be dropped only through [`retire`](Self::retire).
    #[inline(always)]
    pub(super) fn lend_sent(&mut self, sign: &DeskSign, stock: &SpareRefs, context: u64) -> Delivery {
        Delivery::BorrowedSent(self.lend(sign, stock), context)
    }

    /// Likewise.
    #[inline(always)]
    pub(super) fn lend_recv(&mut self, sign: &DeskSign, stock: &SpareRefs, message: Slot, pool: &mut Pool) -> Delivery {
        // SAFETY: the copy is never dropped, and we keep the original until the desk is free.
        let borrowed = Borrowed::new(unsafe { std::ptr::read(&message) });
        if let Some(previous) = self.message.replace(message) {
            pool.keep(previous);
        }
        Delivery::BorrowedRecv(self.lend(sign, stock), borrowed)
    }

    #[inline(always)]
    fn lend(&mut self, sign: &DeskSign, stock: &SpareRefs) -> Borrowed<super::handle::Handle> {
        self.lent = stock.identity();
        sign.0.store(true, Ordering::Relaxed);
        // SAFETY: `retire` keeps the stock for as long as this event may use it.
        unsafe { stock.borrow() }
    }

    /// Drops the stock of a connection that has ended, or keeps it if an event may be borrowing it.
    pub(super) fn retire(&mut self, sign: &DeskSign, stock: SpareRefs) {
        if sign.is_free() {
            self.ended = None;
        } else if stock.identity() == self.lent {
            self.ended = Some(stock);
        }
    }

    /// Lets go of all that it holds, unless that is in use: which at this point means that the process is exiting.
    pub(super) fn clear(&mut self, sign: &DeskSign) {
        if sign.is_free() {
            (self.message, self.ended) = (None, None);
        }
    }
}
