//! A mutex that a thread which keeps taking it alone can enter with plain loads and stores.
//!
//! That thread holds the *bias*. It marks its seat busy and checks that the bias is still its own. Any other
//! thread takes the mutex, clears the bias, runs a heavy fence, and waits for the seat to be free. The fences
//! ensure that at least one of the two sees the other's store.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};

use crate::os::sync::{self, AtomicBool, AtomicUsize, Mutex, MutexGuard, Ordering};

/// A thread keeps its seat for good, because it may still store to it long after losing the bias.
const SEATS: usize = 16;
const MOST_PATIENCE: u32 = 1 << 16;

pub(crate) struct Lock<T> {
    /// The id of the thread with the bias plus its seat, or 0. Changed only under the mutex.
    bias: AtomicUsize,
    busy: [AtomicBool; SEATS],
    /// The bias that was last taken away, whose thread may still be inside.
    revoking: AtomicUsize,
    /// The thread that holds the mutex, or 0.
    holder: AtomicUsize,
    waiters: AtomicUsize,
    history: Mutex<History>,
    value: UnsafeCell<T>,
}

struct History {
    seated: Vec<usize>,
    last: usize,
    streak: u32,
    /// The streak that earns the bias. It doubles when one is taken away, so that real sharing settles on the mutex.
    patience: u32,
}

// SAFETY: one thread at a time reaches the value, as with any mutex.
unsafe impl<T: Send> Sync for Lock<T> {}

pub(crate) struct Guard<'a, T> {
    lock: &'a Lock<T>,
    hold: Hold<'a>,
}

/// The guard of the thread with the bias, small enough to live in registers.
pub(crate) struct Seated<'a, T> {
    value: &'a UnsafeCell<T>,
    seat: &'a AtomicBool,
}

impl<T> Seated<'_, T> {
    #[inline(always)]
    pub(crate) fn get(&mut self) -> &mut T {
        // SAFETY: a guard exists for one thread at a time, and only one on that thread.
        unsafe { &mut *self.value.get() }
    }
}

impl<T> Drop for Seated<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.seat.store(false, Ordering::Release);
    }
}

enum Hold<'a> {
    Seat(&'a AtomicBool),
    Mutex(#[expect(dead_code, reason = "held for its drop")] MutexGuard<'a, History>),
}

impl<T> Lock<T> {
    pub(crate) fn new(value: T, patience: u32) -> Self {
        Self {
            bias: AtomicUsize::new(0),
            busy: std::array::from_fn(|_| AtomicBool::new(false)),
            revoking: AtomicUsize::new(0),
            holder: AtomicUsize::new(0),
            waiters: AtomicUsize::new(0),
            history: Mutex::new(History { seated: Vec::with_capacity(SEATS), last: 0, streak: 0, patience }),
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        match self.take_seat() {
            Some(seat) => Guard { lock: self, hold: Hold::Seat(seat) },
            None => Guard { lock: self, hold: Hold::Mutex(self.lock_mutex(true)) },
        }
    }

    /// For a thread that steps in now and then: it never earns the bias, nor makes it harder to earn.
    pub(crate) fn lock_as_guest(&self) -> Guard<'_, T> {
        Guard { lock: self, hold: Hold::Mutex(self.lock_mutex(false)) }
    }

    #[inline(always)]
    pub(crate) fn lock_if_biased(&self) -> Option<Seated<'_, T>> {
        self.take_seat().map(|seat| Seated { value: &self.value, seat })
    }

    #[inline(always)]
    fn take_seat(&self) -> Option<&AtomicBool> {
        let bias = self.bias.load(Ordering::Relaxed);
        // Any other thread's id leaves high bits, and so names no seat.
        let seat = self.busy.get(bias ^ sync::thread_id())?;
        // A busy seat means that we are inside already, which the slow path reports.
        if seat.load(Ordering::Relaxed) {
            return None;
        }
        // Release: a thread that waits for the seat may see this store and not the one that last freed it.
        seat.store(true, Ordering::Release);
        sync::light();
        if self.bias.load(Ordering::Relaxed) == bias {
            return Some(seat);
        }
        seat.store(false, Ordering::Release);
        None
    }

    #[inline(never)]
    fn lock_mutex(&self, resident: bool) -> MutexGuard<'_, History> {
        let me = sync::thread_id();
        assert!(!self.is_held_by_this_thread(), "fabricci was called from inside one of its own calls");
        let mut history = self.history.try_lock().unwrap_or_else(|| {
            self.waiters.fetch_add(1, Ordering::Relaxed);
            let history = self.history.lock();
            self.waiters.fetch_sub(1, Ordering::Relaxed);
            history
        });
        self.holder.store(me, Ordering::Relaxed);
        let bias = self.bias.load(Ordering::Relaxed);
        if bias != 0 {
            self.revoking.store(bias, Ordering::Relaxed);
            // Release: pairs with the acquire in `is_held_by_this_thread`.
            self.bias.store(0, Ordering::Release);
            sync::heavy();
            // Acquire: pairs with the release that frees the seat in `Guard::drop`.
            while self.busy[bias % SEATS].load(Ordering::Acquire) {
                sync::yield_now();
            }
            if resident {
                history.patience = MOST_PATIENCE.min(history.patience * 2);
            }
        }
        history.streak = if history.last == me { history.streak.saturating_add(1) } else { 1 };
        history.last = me;
        if resident && history.streak >= history.patience && sync::has_heavy() {
            if !history.seated.contains(&me) && history.seated.len() < SEATS {
                history.seated.push(me);
            }
            if let Some(seat) = history.seated.iter().position(|&thread| thread == me) {
                // The seat is busy until we leave, so that we cannot enter a second time through it.
                history.streak = 0;
                self.busy[seat].store(true, Ordering::Relaxed);
                self.bias.store(me + seat, Ordering::Relaxed);
            }
        }
        history
    }

    /// True only inside a call, as when a signal handler or a log subscriber has interrupted it.
    pub(crate) fn is_held_by_this_thread(&self) -> bool {
        let me = sync::thread_id();
        let inside = |bias: usize| bias & !(SEATS - 1) == me && self.busy[bias % SEATS].load(Ordering::Relaxed);
        self.holder.load(Ordering::Relaxed) == me
            || inside(self.bias.load(Ordering::Acquire))
            || inside(self.revoking.load(Ordering::Relaxed))
    }

    /// Whether a thread waits for the mutex, so that a spinning one should stand back.
    #[inline(always)]
    pub(crate) fn is_contended(&self) -> bool {
        self.waiters.load(Ordering::Relaxed) != 0
    }

    #[inline(never)]
    fn leave_mutex(&self) {
        self.holder.store(0, Ordering::Relaxed);
        let bias = self.bias.load(Ordering::Relaxed);
        if bias != 0 {
            self.busy[bias % SEATS].store(false, Ordering::Release);
        }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.hold {
            Hold::Seat(seat) => seat.store(false, Ordering::Release),
            Hold::Mutex(_) => self.lock.leave_mutex(),
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: a guard exists for one thread at a time, and only one on that thread.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut *self.lock.value.get() }
    }
}
