//! A mutex that a thread which keeps taking it alone can enter with plain loads and stores.
//!
//! That thread holds the *bias*. It marks its *bias slot* busy and checks that the bias is still its own. Any other
//! thread takes the mutex, clears the bias, runs a heavy fence, and waits for the slot to be free. The fences
//! ensure that at least one of the two sees the other's store.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};

use crate::os::sync::{self, AtomicBool, AtomicU32, AtomicU64, Mutex, MutexGuard, Ordering};

/// A thread keeps its bias slot until it ends, because it may still store to it long after losing the bias.
const BIAS_SLOTS: usize = 16;
/// The threshold doubles up to this. Higher makes real sharing cheaper, and the recovery from it slower.
const HIGHEST_THRESHOLD: u32 = 1 << 16;
/// The bits of the lock's word that the lock's user may [raise](Lock::raise). No thread's id has them.
pub(crate) const FLAGS: u64 = 15 << 60;

#[repr(C)]
pub(crate) struct Lock<T> {
    /// The flags, and the bias: the id of its thread plus the index of its slot, or 0. The bias changes only under the mutex.
    word: AtomicU64,
    busy: [AtomicBool; BIAS_SLOTS],
    /// The bias that was last taken away, whose thread may still be inside.
    revoking: AtomicU64,
    /// The thread that holds the mutex, or 0.
    holder: AtomicU64,
    waiters: AtomicU32,
    /// This many entries in a row earn the bias. It doubles when one is taken away, so that real sharing settles on
    /// the mutex.
    threshold: AtomicU32,
    lowest_threshold: u32,
    history: Mutex<BiasHistory>,
    value: UnsafeCell<T>,
}

struct BiasHistory {
    /// The thread that has each bias slot, or 0.
    owners: [u64; BIAS_SLOTS],
    last: u64,
    streak: u32,
}

// SAFETY: one thread at a time reaches the value, as with any mutex.
unsafe impl<T: Send> Sync for Lock<T> {}

pub(crate) struct LockGuard<'a, T> {
    lock: &'a Lock<T>,
    hold: HeldBy<'a>,
}

enum HeldBy<'a> {
    Bias(&'a AtomicBool),
    Mutex(#[expect(dead_code, reason = "held for its drop")] MutexGuard<'a, BiasHistory>, MutexInUse),
}

/// Dropped after the mutex is released. `holder` cannot change at the same instant as the mutex, so a signal handler
/// needs this to know that it must not wait for that.
struct MutexInUse;

impl Drop for MutexInUse {
    #[inline(never)]
    fn drop(&mut self) {
        sync::set_mutex_in_use(0);
    }
}

/// The guard of the thread with the bias, small enough to live in registers.
pub(crate) struct BiasedGuard<'a, T> {
    value: &'a UnsafeCell<T>,
    bias_slot: &'a AtomicBool,
}

impl<T> BiasedGuard<'_, T> {
    #[inline(always)]
    pub(crate) fn get(&mut self) -> &mut T {
        // SAFETY: a guard exists for one thread at a time, and only one on that thread.
        unsafe { &mut *self.value.get() }
    }
}

impl<T> Drop for BiasedGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.bias_slot.store(false, Ordering::Release);
    }
}

fn bias_slot_of(bias: u64) -> usize {
    bias as usize % BIAS_SLOTS
}

impl<T> Lock<T> {
    pub(crate) fn new(value: T, threshold: u32) -> Self {
        Self {
            word: AtomicU64::new(0),
            busy: std::array::from_fn(|_| AtomicBool::new(false)),
            revoking: AtomicU64::new(0),
            holder: AtomicU64::new(0),
            waiters: AtomicU32::new(0),
            threshold: AtomicU32::new(threshold),
            lowest_threshold: threshold,
            history: Mutex::new(BiasHistory { owners: [0; BIAS_SLOTS], last: 0, streak: 0 }),
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> LockGuard<'_, T> {
        match self.enter_by_bias(FLAGS) {
            Some(bias_slot) => LockGuard { lock: self, hold: HeldBy::Bias(bias_slot) },
            None => LockGuard { lock: self, hold: HeldBy::Mutex(self.lock_mutex(true), MutexInUse) },
        }
    }

    /// For a thread that steps in now and then: it never earns the bias, nor makes it harder to earn.
    pub(crate) fn lock_without_bias(&self) -> LockGuard<'_, T> {
        LockGuard { lock: self, hold: HeldBy::Mutex(self.lock_mutex(false), MutexInUse) }
    }

    /// The same, for a thread that may have the bias already.
    #[cfg(feature = "tokio")]
    pub(crate) fn lock_without_earning_bias(&self) -> LockGuard<'_, T> {
        self.enter_by_bias(FLAGS).map_or_else(
            || self.lock_without_bias(),
            |bias_slot| LockGuard { lock: self, hold: HeldBy::Bias(bias_slot) },
        )
    }

    /// Enters only if this thread has the bias.
    #[inline(always)]
    pub(crate) fn lock_if_biased(&self) -> Option<BiasedGuard<'_, T>> {
        self.lock_if_unflagged_except(FLAGS)
    }

    /// Enters only if this thread has the bias and no flag is raised. That costs no instruction more.
    #[inline(always)]
    pub(crate) fn lock_if_unflagged(&self) -> Option<BiasedGuard<'_, T>> {
        self.lock_if_unflagged_except(0)
    }

    #[inline(always)]
    pub(crate) fn lock_if_unflagged_except(&self, flags: u64) -> Option<BiasedGuard<'_, T>> {
        Some(BiasedGuard { value: &self.value, bias_slot: self.enter_by_bias(flags)? })
    }

    #[inline(always)]
    fn enter_by_bias(&self, ignored: u64) -> Option<&AtomicBool> {
        let word = self.word.load(Ordering::Relaxed);
        // XOR gives the owner its slot. Any other thread, or a flag, indexes out of range.
        let bias_slot = self.busy.get(usize::try_from((word & !ignored) ^ sync::thread_id()).ok()?)?;
        // A busy slot means that we are inside already, which the slow path reports.
        if bias_slot.load(Ordering::Relaxed) {
            return None;
        }
        // Release: a thread that waits for the slot may see this store and not the one that last freed it.
        bias_slot.store(true, Ordering::Release);
        sync::light();
        if self.word.load(Ordering::Relaxed) == word {
            return Some(bias_slot);
        }
        bias_slot.store(false, Ordering::Release);
        None
    }

    #[inline(never)]
    fn lock_mutex(&self, counts_towards_bias: bool) -> MutexGuard<'_, BiasHistory> {
        let me = sync::thread_id();
        assert!(!self.is_held_by_this_thread(), "fabricci was called from inside one of its own calls");
        self.note_mutex_in_use();
        let mut history = self.history.try_lock().unwrap_or_else(|| {
            self.waiters.fetch_add(1, Ordering::Relaxed);
            let history = self.history.lock();
            self.waiters.fetch_sub(1, Ordering::Relaxed);
            history
        });
        self.holder.store(me, Ordering::Relaxed);
        let (bias, mut threshold) = (self.bias(Ordering::Relaxed), self.threshold.load(Ordering::Relaxed));
        if bias != 0 {
            self.revoking.store(bias, Ordering::Relaxed);
            // Release: pairs with the acquire in `is_held_by_this_thread`.
            self.word.fetch_and(FLAGS, Ordering::Release);
            sync::heavy();
            let mut attempts = 0u32;
            // Acquire: pairs with the release that frees the slot in `LockGuard::drop`.
            while self.busy[bias_slot_of(bias)].load(Ordering::Acquire) {
                attempts = attempts.saturating_add(1);
                sync::back_off(attempts);
            }
            self.revoking.store(0, Ordering::Relaxed);
            if counts_towards_bias {
                threshold = HIGHEST_THRESHOLD.min(2 * threshold);
                self.threshold.store(threshold, Ordering::Relaxed);
            }
        }
        history.streak = if history.last == me { history.streak.saturating_add(1) } else { 1 };
        history.last = me;
        if counts_towards_bias && history.streak >= threshold && sync::has_heavy() {
            history.streak = 0;
            let find = |thread| history.owners.iter().position(|&other| other == thread);
            if let Some(bias_slot) = find(me).or_else(|| find(0)) {
                history.owners[bias_slot] = me;
                // The slot is busy until we leave, so that we cannot enter a second time through it.
                self.busy[bias_slot].store(true, Ordering::Relaxed);
                self.word.fetch_or(me + bias_slot as u64, Ordering::Relaxed);
            }
        }
        history
    }

    fn note_mutex_in_use(&self) {
        sync::set_mutex_in_use(std::ptr::from_ref(self).addr());
    }

    fn bias(&self, ordering: Ordering) -> u64 {
        self.word.load(ordering) & !FLAGS
    }

    /// Whether some thread seems to hold it. The answer may be out of date at once.
    pub(crate) fn is_held(&self) -> bool {
        self.holder.load(Ordering::Relaxed) != 0 || self.busy.iter().any(|bias_slot| bias_slot.load(Ordering::Relaxed))
    }

    /// Frees this thread's bias slot for another, as it is ending.
    pub(crate) fn give_up_bias_slot(&self) {
        self.note_mutex_in_use();
        let _in_use = MutexInUse;
        let mut history = self.history.lock();
        if self.bias(Ordering::Relaxed) ^ sync::thread_id() < BIAS_SLOTS as u64 {
            self.word.fetch_and(FLAGS, Ordering::Relaxed);
        }
        history.owners.iter_mut().filter(|thread| **thread == sync::thread_id()).for_each(|thread| *thread = 0);
    }

    /// Makes the bias easier to earn again. Called now and then, it lets the lock recover from a spell of sharing.
    pub(crate) fn relax(&self) {
        let threshold = self.threshold.load(Ordering::Relaxed);
        self.threshold.store(self.lowest_threshold.max(threshold - threshold / 8), Ordering::Relaxed);
    }

    /// True only inside a call, as when a signal handler or a log subscriber has interrupted it.
    pub(crate) fn is_held_by_this_thread(&self) -> bool {
        let me = sync::thread_id();
        let inside = |bias: u64| bias ^ me < BIAS_SLOTS as u64 && self.busy[bias_slot_of(bias)].load(Ordering::Relaxed);
        self.holder.load(Ordering::Relaxed) == me
            || sync::mutex_in_use() == std::ptr::from_ref(self).addr()
            || inside(self.bias(Ordering::Acquire))
            || inside(self.revoking.load(Ordering::Relaxed))
    }

    /// Whether a thread waits for the mutex, so that a spinning one should stand back.
    #[inline(always)]
    pub(crate) fn is_contended(&self) -> bool {
        self.waiters.load(Ordering::Relaxed) != 0
    }

    #[inline(always)]
    pub(crate) fn flags(&self) -> u64 {
        self.word.load(Ordering::Relaxed) & FLAGS
    }

    /// Returns the flags that were raised before.
    pub(crate) fn raise(&self, flags: u64) -> u64 {
        self.word.fetch_or(flags & FLAGS, Ordering::Relaxed) & FLAGS
    }

    /// Returns the flags that were raised before.
    pub(crate) fn lower(&self, flags: u64) -> u64 {
        self.word.fetch_and(!(flags & FLAGS), Ordering::Relaxed) & FLAGS
    }

    #[inline(never)]
    fn leave_mutex(&self) {
        self.note_mutex_in_use();
        self.holder.store(0, Ordering::Relaxed);
        let bias = self.bias(Ordering::Relaxed);
        if bias != 0 {
            self.busy[bias_slot_of(bias)].store(false, Ordering::Release);
        }
    }
}

impl<T> LockGuard<'_, T> {
    /// Whether this entry gave the thread a bias slot, which it should [give up](Lock::give_up_bias_slot) when it ends.
    #[inline(always)]
    pub(crate) fn has_earned_bias(&self) -> bool {
        matches!(self.hold, HeldBy::Mutex(..)) && self.lock.bias(Ordering::Relaxed) != 0
    }
}

impl<T> Drop for LockGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.hold {
            HeldBy::Bias(bias_slot) => bias_slot.store(false, Ordering::Release),
            HeldBy::Mutex(..) => self.lock.leave_mutex(),
        }
    }
}

impl<T> Deref for LockGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: a guard exists for one thread at a time, and only one on that thread.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for LockGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut *self.lock.value.get() }
    }
}
