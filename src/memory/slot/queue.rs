//! Lists of slots, which are linked through the slots themselves and so never allocate.

use std::ptr::NonNull;

use super::{Head, Slot};

/// Slots that are linked through their heads, and that come out from the first on.
#[derive(Default)]
pub(super) struct Chain(Option<NonNull<Head>>);

// SAFETY: it owns its slots.
unsafe impl Send for Chain {}

impl Chain {
    #[inline(always)]
    pub(super) fn push_front(&mut self, mut slot: Slot) {
        slot.head_mut().next = self.0;
        self.0 = Some(slot.into_raw());
    }

    #[inline(always)]
    pub(super) fn pop_front(&mut self) -> Option<Slot> {
        let slot = Slot(self.0?);
        self.0 = slot.head().next;
        Some(slot)
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        while self.pop_front().is_some() {}
    }
}

/// Slots in the order of their arrival, each with a number that the caller stamps on it.
pub(crate) struct SlotQueue {
    chain: Chain,
    /// The last slot of the chain, unless that is empty.
    last: NonNull<Head>,
    len: usize,
}

// SAFETY: it owns its slots.
unsafe impl Send for SlotQueue {}

impl Default for SlotQueue {
    fn default() -> Self {
        Self { chain: Chain::default(), last: NonNull::dangling(), len: 0 }
    }
}

impl SlotQueue {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, mut slot: Slot, stamp: u64) {
        (slot.head_mut().next, slot.head_mut().stamp) = (None, stamp);
        let slot = slot.into_raw();
        match self.chain.0 {
            // SAFETY: the chain is not empty, so it owns `last`.
            Some(_) => unsafe { self.last.as_mut().next = Some(slot) },
            None => self.chain.0 = Some(slot),
        }
        self.last = slot;
        self.len += 1;
    }

    #[inline(always)]
    pub(crate) fn first_stamp(&self) -> Option<u64> {
        // SAFETY: the chain owns its first slot.
        Some(unsafe { self.chain.0?.as_ref() }.stamp)
    }

    #[inline(always)]
    pub(crate) fn first_len(&self) -> Option<usize> {
        // SAFETY: the chain owns its first slot.
        Some(unsafe { self.chain.0?.as_ref() }.len as usize)
    }

    pub(crate) fn first_bytes(&mut self) -> Option<&mut [u8]> {
        // SAFETY: the chain owns its first slot, whose bytes follow its head.
        Some(unsafe { std::slice::from_raw_parts_mut(self.chain.0?.add(1).cast().as_ptr(), self.first_len()?) })
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self) -> Option<Slot> {
        let slot = self.chain.pop_front()?;
        self.len -= 1;
        Some(slot)
    }
}
