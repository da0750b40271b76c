//! The memory of an endpoint's events, which is reused and is freed with the endpoint.
//!
//! Each of the first threads to poll gets a lane of slots that no other thread takes from. Any thread may give
//! one back by clearing its flag, so neither step needs a lock or an atomic read-modify-write. Events held beyond
//! a lane's slots, and those of further threads, use a shared list.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::{array, ptr};

use fabricci::ConnectRequest;
use parking_lot::Mutex;

use crate::abi;
use crate::endpoint::Endpoint;

const LANES: usize = 8;
const LANE_SLOTS: usize = 4;
const DEFAULT_SPARE_BUFFERS: u32 = 4096;

/// One event. Its address is that of the C union.
#[repr(C, align(64))]
pub struct Slot {
    content: UnsafeCell<Content>,
    held: AtomicBool,
    in_lane: bool,
}

#[repr(C)]
pub struct Content {
    pub event: abi::Event,
    pub endpoint: *const Endpoint,
    /// Words, so that a payload is 8-byte aligned.
    buffer: Vec<u64>,
    /// Present until the program answers.
    pub request: Option<ConnectRequest>,
}

impl Content {
    /// Keeps a copy of `data`, followed by a zero byte.
    #[inline(always)]
    pub fn store(&mut self, data: &[u8]) -> *const u8 {
        if self.buffer.len() <= data.len() / 8 {
            self.grow(data.len());
        }
        let start = self.buffer.as_mut_ptr().cast::<u8>();
        // SAFETY: the buffer is longer than `data`, and is ours alone.
        unsafe {
            match data.len() {
                // Two overlapping moves save the call to memcpy.
                len @ 8..=16 => {
                    start.copy_from_nonoverlapping(data.as_ptr(), 8);
                    start.add(len - 8).copy_from_nonoverlapping(data.as_ptr().add(len - 8), 8);
                }
                len => start.copy_from_nonoverlapping(data.as_ptr(), len),
            }
            start.add(data.len()).write(0);
        }
        start
    }

    #[cold]
    fn grow(&mut self, len: usize) {
        self.buffer = vec![0; (len / 8).max(7).next_power_of_two() + 1];
    }
}

impl Slot {
    fn new(in_lane: bool) -> Self {
        let event = abi::Event { bytes: [0; 24] };
        let content = Content { event, endpoint: ptr::null(), buffer: Vec::new(), request: None };
        Self { content: UnsafeCell::new(content), held: AtomicBool::new(false), in_lane }
    }

    /// The content of an event that the program holds, or `None` if it was returned.
    ///
    /// # Safety
    /// No other thread may be calling the library with this event.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the holder of an event has it alone")]
    pub unsafe fn content(&self) -> Option<&mut Content> {
        // SAFETY: no poller takes a held slot, and the caller rules out other users.
        self.held.load(Ordering::Relaxed).then(|| unsafe { &mut *self.content.get() })
    }
}

struct Lane {
    /// The thread that takes from it, or 0.
    owner: AtomicUsize,
    slots: [Slot; LANE_SLOTS],
}

#[derive(Default)]
struct Overflow {
    all: Vec<*mut Slot>,
    free: Vec<*const Slot>,
}

pub struct Pool {
    lanes: [Lane; LANES],
    overflow: Mutex<Overflow>,
    /// How many free slots of the shared list keep their buffers.
    pub spare_buffers: AtomicU32,
}

impl Pool {
    pub fn new() -> Self {
        let lane = |_| Lane { owner: AtomicUsize::new(0), slots: array::from_fn(|_| Slot::new(true)) };
        Self { lanes: array::from_fn(lane), overflow: Mutex::default(), spare_buffers: DEFAULT_SPARE_BUFFERS.into() }
    }

    /// Takes a slot, zeroes its event, and lets `fill` write it.
    #[inline(always)]
    pub fn take(&self, fill: impl FnOnce(&mut Content)) -> &Slot {
        // SAFETY: it has no conditions. A new thread that reuses an id starts after the old one has ended.
        let thread = unsafe { libc::pthread_self() } as usize;
        let lane = self.lanes.iter().find(|lane| lane.owner.load(Ordering::Relaxed) == thread);
        // The acquire load pairs with the release store in `give_back`.
        let own = lane.and_then(|lane| lane.slots.iter().find(|slot| !slot.held.load(Ordering::Acquire)));
        let slot = own.unwrap_or_else(|| self.take_elsewhere(lane.is_none().then_some(thread)));
        slot.held.store(true, Ordering::Relaxed);
        // SAFETY: the slot was free, and only this thread could take it.
        let content = unsafe { &mut *slot.content.get() };
        content.event.bytes = [0; 24];
        fill(content);
        slot
    }

    #[inline(never)]
    fn take_elsewhere(&self, laneless: Option<usize>) -> &Slot {
        let mut overflow = self.overflow.lock();
        let unowned = || self.lanes.iter().find(|lane| lane.owner.load(Ordering::Relaxed) == 0);
        if let Some((thread, lane)) = laneless.and_then(|thread| Some((thread, unowned()?))) {
            lane.owner.store(thread, Ordering::Relaxed);
            return &lane.slots[0];
        }
        let slot = overflow.free.pop().unwrap_or_else(|| {
            let slot = Box::into_raw(Box::new(Slot::new(false)));
            overflow.all.push(slot);
            slot
        });
        // SAFETY: slots live until the pool is dropped.
        unsafe { &*slot }
    }

    /// # Safety
    /// The slot is held, came from this pool, and is used no more.
    #[inline(always)]
    pub unsafe fn give_back(&self, slot: &Slot) {
        // SAFETY: the slot is the caller's alone, here and in the call.
        unsafe {
            if slot.in_lane && (*slot.content.get()).request.is_none() {
                slot.held.store(false, Ordering::Release);
            } else {
                self.give_back_slowly(slot);
            }
        }
    }

    #[cold]
    #[inline(never)]
    unsafe fn give_back_slowly(&self, slot: &Slot) {
        // SAFETY: the slot is still the caller's alone. Dropping a request rejects it.
        unsafe { (*slot.content.get()).request = None };
        if slot.in_lane {
            return slot.held.store(false, Ordering::Release);
        }
        let mut overflow = self.overflow.lock();
        if overflow.free.len() >= self.spare_buffers.load(Ordering::Relaxed) as usize {
            // SAFETY: the slot is still the caller's alone.
            unsafe { (*slot.content.get()).buffer = Vec::new() };
        }
        slot.held.store(false, Ordering::Relaxed);
        overflow.free.push(slot);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for &slot in &self.overflow.get_mut().all {
            // SAFETY: each came from `Box::into_raw`, and is listed once.
            drop(unsafe { Box::from_raw(slot) });
        }
    }
}
