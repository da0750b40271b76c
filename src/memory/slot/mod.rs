//! The slots that hold messages, and their classes of size.
#![allow(unsafe_code)]

mod pool;
mod queue;

use std::alloc::{self, Layout};
use std::ptr::NonNull;

pub(crate) use pool::{Pool, Returns};
pub(crate) use queue::SlotQueue;

use crate::os::mapping::{self, Mapping};

const SMALLEST: usize = 64;
/// A slot with more capacity is a mapping of its own, so its pages cost nothing until they are touched and go back when it is
/// freed. With less, a program that keeps many messages could run out of mappings.
const MOST_ON_HEAP: usize = 256 << 10;
/// Where the head is in a mapping. The bytes then start on a cache line, and half a page from where a sender's long buffer
/// tends to start. A copy is slower if its destination is a little further into its page than its source.
const HEAD_OFFSET: usize = 2048 - size_of::<Head>();
/// Enough for 2 GiB, and a power of two.
const CLASSES: usize = 128;
/// The capacity of each class that is used.
static CAPACITIES: [u32; CLASSES] = {
    let (mut capacities, mut len) = ([0; CLASSES], 1);
    while len <= 1 << 31 {
        let (class, capacity) = class(len);
        (capacities[class], len) = (capacity as u32, capacity + 1);
    }
    capacities
};

/// The start of a slot's allocation. The bytes follow, and then room for a zero.
#[repr(C, align(8))]
struct Head {
    next: Option<NonNull<Head>>,
    stamp: u64,
    len: u32,
    class: u32,
}

/// Owned, 8-byte aligned bytes, followed by a zero byte as C programs expect.
pub(crate) struct Slot(NonNull<Head>);

// SAFETY: a slot is the only way to its allocation, as a `Box` is.
unsafe impl Send for Slot {}
// SAFETY: as above.
unsafe impl Sync for Slot {}

/// The number and the capacity of the smallest class that holds `len` bytes. There are four classes to each doubling,
/// so at most a fifth of a slot is wasted.
#[inline(always)]
const fn class(len: usize) -> (usize, usize) {
    if len <= SMALLEST {
        return (0, SMALLEST);
    }
    let shift = (len - 1).ilog2() as usize - 2;
    let quarters = (len - 1) >> shift;
    (shift * 4 + quarters - 19, (quarters + 1) << shift)
}

impl Slot {
    fn layout(capacity: usize) -> Layout {
        Layout::from_size_align(size_of::<Head>() + capacity + 1, align_of::<Head>()).expect("a message fits in memory")
    }

    fn allocate(len: usize) -> Option<Self> {
        assert!(len <= 1 << 31, "no message is this long");
        let (class, capacity) = class(len);
        let layout = Self::layout(capacity);
        let head = NonNull::new(match capacity {
            // SAFETY: the layout is not empty.
            ..=MOST_ON_HEAP => unsafe { alloc::alloc_zeroed(layout) },
            _ => Mapping::private(HEAD_OFFSET + layout.size()).ok()?.into_raw().wrapping_add(HEAD_OFFSET),
        })?
        .cast();
        // SAFETY: the allocation starts with room for a head.
        unsafe { head.write(Head { next: None, stamp: 0, len: 0, class: class as u32 }) };
        Some(Self(head))
    }

    /// A slot for a long message that is yet to come, unless there is no memory.
    pub(crate) fn untouched(len: usize) -> Option<Self> {
        let mut slot = Self::allocate(len)?;
        // SAFETY: the slot's class holds this length.
        unsafe { slot.set_len(len) };
        Some(slot)
    }

    pub(crate) fn prefer_huge_pages(&self) {
        mapping::prefer_huge_pages(self.start(), self.len());
    }

    /// Gives the system back the whole pages from this offset on. Their bytes become zeros.
    pub(crate) fn free_pages_from(&mut self, offset: usize) {
        let len = self.capacity().saturating_sub(offset);
        // SAFETY: the range is within our private allocation, and nothing borrows it.
        unsafe { mapping::free_private_pages(self.start().wrapping_add(offset), len) };
    }

    #[inline(always)]
    fn head(&self) -> &Head {
        // SAFETY: we own it.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    fn head_mut(&mut self) -> &mut Head {
        // SAFETY: we own it.
        unsafe { self.0.as_mut() }
    }

    #[inline(always)]
    fn start(&self) -> *mut u8 {
        self.0.as_ptr().wrapping_add(1).cast()
    }

    #[inline(always)]
    fn capacity(&self) -> usize {
        CAPACITIES[self.class()] as usize
    }

    #[inline(always)]
    fn class(&self) -> usize {
        self.head().class as usize % CLASSES
    }

    /// # Safety
    /// The length must be within the capacity.
    #[inline(always)]
    unsafe fn set_len(&mut self, len: usize) {
        self.head_mut().len = len as u32;
        // SAFETY: there is room for a zero after the capacity.
        unsafe { self.start().add(len).write(0) };
    }

    #[inline(always)]
    fn into_raw(self) -> NonNull<Head> {
        std::mem::ManuallyDrop::new(self).0
    }

    #[inline(always)]
    pub(crate) fn into_address(self) -> usize {
        self.into_raw().as_ptr().expose_provenance()
    }

    /// # Safety
    /// The address must be from `into_address`, and be used once.
    #[inline(always)]
    pub(crate) unsafe fn from_address(address: usize) -> Self {
        // SAFETY: a slot's address is not null.
        Self(unsafe { NonNull::new_unchecked(std::ptr::with_exposed_provenance_mut(address)) })
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.head().len as usize
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the length is within the capacity, all of which is initialised.
        unsafe { std::slice::from_raw_parts(self.start(), self.len()) }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the slot is ours alone.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len()) }
    }
}

impl Drop for Slot {
    #[inline(never)]
    fn drop(&mut self) {
        let layout = Self::layout(self.capacity());
        let start = self.0.as_ptr().cast::<u8>();
        // SAFETY: `allocate` made it in this way, and with this layout.
        unsafe {
            match self.capacity() {
                ..=MOST_ON_HEAP => alloc::dealloc(start, layout),
                _ => drop(Mapping::from_raw(start.sub(HEAD_OFFSET), HEAD_OFFSET + layout.size())),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_has_a_class_that_holds_it_and_each_class_has_one_capacity() {
        let mut previous = class(0);
        for len in 1..=1 << 17 {
            let (number, capacity) = class(len);
            assert!(len <= capacity && capacity <= SMALLEST.max(len + len / 4), "{len}");
            assert!((number, capacity) == previous || number == previous.0 + 1 && len == previous.1 + 1, "{len}");
            previous = (number, capacity);
        }
    }
}
