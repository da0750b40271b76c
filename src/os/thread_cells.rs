//! Thread-local storage that belongs to an object, and so is dropped with it.
#![allow(unsafe_code)]

use std::cell::{RefCell, RefMut};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::sync::thread_id;

const CELLS: usize = 16;

/// A few values, each of which belongs for good to the first thread that asks for it.
#[derive(Default)]
pub(crate) struct ThreadCells<T>(Box<[Cell<T>; CELLS]>);

#[derive(Default)]
#[repr(align(64))]
struct Cell<T> {
    owner: AtomicUsize,
    value: RefCell<T>,
}

// SAFETY: a value is reached only by the thread whose id is its owner, and `RefMut` cannot leave that thread. A later
// thread gets the same id only by reusing the first one's memory, which orders it after the first.
unsafe impl<T: Send> Sync for ThreadCells<T> {}

impl<T> std::panic::RefUnwindSafe for ThreadCells<T> {}

impl<T> ThreadCells<T> {
    /// This thread's value, unless it is using that already or another thread has the same cell.
    #[inline(always)]
    pub(crate) fn claim(&self) -> Option<RefMut<'_, T>> {
        let me = thread_id();
        let cell = &self.0[((me as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - CELLS.ilog2())) as usize];
        let owner = cell.owner.load(Ordering::Relaxed);
        let ours = owner == me
            || owner == 0 && cell.owner.compare_exchange(0, me, Ordering::Relaxed, Ordering::Relaxed).is_ok();
        if ours { cell.value.try_borrow_mut().ok() } else { None }
    }
}
