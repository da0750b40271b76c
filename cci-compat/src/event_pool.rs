//! The memory of an endpoint's events, which is reused and is freed with the endpoint.
//!
//! Each of the first threads to poll gets a *lane* of cells that no other thread takes from. Any thread may give
//! one back by clearing its flag, so neither step needs a lock or an atomic read-modify-write. Events held beyond
//! a lane's cells, and those of further threads, use a shared list.

use std::cell::UnsafeCell;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::{array, ptr};

use fabricci::{ConnectRequest, Message};
use parking_lot::Mutex;

use crate::abi;

/// More lanes or cells make an endpoint larger and the search longer. With fewer, more events take the overflow's lock.
const LANES: usize = 8;
const LANE_CELLS: usize = 4;

/// One event. Its address is that of the C union.
#[repr(C, align(64))]
pub struct EventCell {
    content: UnsafeCell<Content>,
    held: AtomicBool,
    in_lane: bool,
}

#[repr(C)]
pub struct Content {
    pub event: abi::Event,
    pub endpoint: *const std::ffi::c_void,
    /// What a receive event points into.
    pub message: Option<Message>,
    pub request: Option<Box<Request>>,
}

/// What the event of a connect request owns.
pub struct Request {
    /// Present until the program answers.
    pub unanswered: Option<ConnectRequest>,
    /// The payload outlives the answer. It is in words so as to be 8-byte aligned, and a zero byte follows it.
    pub payload: Vec<u64>,
}

impl Request {
    pub fn new(request: ConnectRequest) -> Self {
        let word = |bytes: &[u8]| u64::from_ne_bytes(array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)));
        Self { payload: request.payload().chunks(8).map(word).chain([0]).collect(), unanswered: Some(request) }
    }
}

impl EventCell {
    fn new(in_lane: bool) -> Self {
        let event = abi::Event { bytes: [0; 24] };
        let content = Content { event, endpoint: ptr::null(), message: None, request: None };
        Self { content: UnsafeCell::new(content), held: AtomicBool::new(false), in_lane }
    }

    /// The content of an event that the program holds, or `None` if it was returned.
    ///
    /// # Safety
    /// No other thread may be calling the library with this event.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the holder of an event has it alone")]
    pub unsafe fn content(&self) -> Option<&mut Content> {
        // SAFETY: no poller takes a held cell, and the caller rules out other users.
        self.held.load(Ordering::Relaxed).then(|| unsafe { &mut *self.content.get() })
    }
}

struct Lane {
    /// The thread that takes cells from this lane, or 0.
    owner: AtomicUsize,
    cells: [EventCell; LANE_CELLS],
}

#[derive(Default)]
struct Overflow {
    /// An `Rc` keeps its cell in place, and unlike a `Box` allows other pointers to it.
    all: Vec<Rc<EventCell>>,
    free: Vec<*const EventCell>,
}

pub struct EventPool {
    lanes: [Lane; LANES],
    overflow: Mutex<Overflow>,
}

impl EventPool {
    pub fn new() -> Self {
        let lane = |_| Lane { owner: AtomicUsize::new(0), cells: array::from_fn(|_| EventCell::new(true)) };
        Self { lanes: array::from_fn(lane), overflow: Mutex::default() }
    }

    /// Takes a cell, zeroes its event, and lets `fill` write it.
    #[inline(always)]
    pub fn take(&self, fill: impl FnOnce(&mut Content)) -> &EventCell {
        // SAFETY: it has no conditions. A new thread that reuses an id starts after the old one has ended.
        let thread = unsafe { libc::pthread_self() } as usize;
        let lane = self.lanes.iter().find(|lane| lane.owner.load(Ordering::Relaxed) == thread);
        // The acquire load pairs with the release store in `give_back`.
        let own = lane.and_then(|lane| lane.cells.iter().find(|cell| !cell.held.load(Ordering::Acquire)));
        let cell = own.unwrap_or_else(|| self.take_slowly(lane.is_none().then_some(thread)));
        cell.held.store(true, Ordering::Relaxed);
        // SAFETY: the cell was free, and only this thread could take it.
        let content = unsafe { &mut *cell.content.get() };
        content.event.bytes = [0; 24];
        fill(content);
        cell
    }

    #[inline(never)]
    fn take_slowly(&self, thread_without_lane: Option<usize>) -> &EventCell {
        let mut overflow = self.overflow.lock();
        let unowned = || self.lanes.iter().find(|lane| lane.owner.load(Ordering::Relaxed) == 0);
        if let Some((thread, lane)) = thread_without_lane.and_then(|thread| Some((thread, unowned()?))) {
            lane.owner.store(thread, Ordering::Relaxed);
            return &lane.cells[0];
        }
        let cell = overflow.free.pop().unwrap_or_else(|| {
            overflow.all.push(Rc::new(EventCell::new(false)));
            Rc::as_ptr(&overflow.all[overflow.all.len() - 1])
        });
        // SAFETY: cells live until the pool is dropped.
        unsafe { &*cell }
    }

    /// # Safety
    /// The cell is held, came from this pool, and is used no more.
    #[inline(always)]
    pub unsafe fn give_back(&self, cell: &EventCell) {
        // SAFETY: the cell is the caller's alone, here and in the call.
        unsafe {
            (*cell.content.get()).message = None;
            if cell.in_lane && (*cell.content.get()).request.is_none() {
                cell.held.store(false, Ordering::Release);
            } else {
                self.give_back_slowly(cell);
            }
        }
    }

    #[cold]
    #[inline(never)]
    unsafe fn give_back_slowly(&self, cell: &EventCell) {
        // SAFETY: the cell is still the caller's alone. Dropping a request rejects it.
        unsafe { (*cell.content.get()).request = None };
        if cell.in_lane {
            return cell.held.store(false, Ordering::Release);
        }
        let mut overflow = self.overflow.lock();
        cell.held.store(false, Ordering::Relaxed);
        overflow.free.push(cell);
    }
}
