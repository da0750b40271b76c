//! The real lock, doorbell and ready bitmap, run by loom through every interleaving of a few calls.
//!
//! A light fence and a heavy one together order like two full fences, so that is how they are modelled. Each test
//! also leaves out the fences in turn, to show that the model can see the fault which they prevent.

#[path = "../src/link/shm/doorbell.rs"]
mod doorbell;
#[path = "../src/runtime/lock.rs"]
#[allow(dead_code, reason = "not every method bears on exclusion")]
mod lock;
#[path = "../src/link/shm/ready_bits.rs"]
#[allow(dead_code, reason = "the number of bits does not bear on ordering")]
mod ready_bits;

use std::cell::Cell;

use loom::sync::Arc;
use loom::sync::atomic::{AtomicU64, Ordering};
use loom::thread;

use lock::Lock;

#[derive(Clone, Copy, PartialEq)]
enum Fence {
    Light,
    Heavy,
    Full,
}

// Loom runs all the threads of a model on the thread of its test.
thread_local! {
    static LEFT_OUT: Cell<&'static [Fence]> = const { Cell::new(&[]) };
    static HELD: Cell<bool> = const { Cell::new(true) };
}

mod os {
    pub(crate) mod sync {
        pub(crate) use loom::sync::MutexGuard;
        pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

        use crate::{Fence, LEFT_OUT};

        pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

        impl<T> Mutex<T> {
            pub(crate) fn new(value: T) -> Self {
                Self(loom::sync::Mutex::new(value))
            }

            pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
                self.0.lock().unwrap()
            }

            pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
                self.0.try_lock().ok()
            }
        }

        fn run(kind: Fence, ordering: Ordering) {
            if !LEFT_OUT.get().contains(&kind) {
                loom::sync::atomic::fence(ordering);
            }
        }

        pub(crate) fn fence(ordering: Ordering) {
            run(Fence::Full, ordering);
        }

        pub(crate) fn fence_after_update() {
            fence(Ordering::SeqCst);
        }

        pub(crate) fn back_off(_attempts: u32) {
            loom::thread::yield_now();
        }

        pub(crate) fn light() {
            run(Fence::Light, Ordering::SeqCst);
        }

        pub(crate) fn heavy() {
            run(Fence::Heavy, Ordering::SeqCst);
        }

        pub(crate) use heavy as heavy_global;

        /// The model has no signals.
        pub(crate) fn set_mutex_in_use(_address: usize) {}

        pub(crate) fn mutex_in_use() -> usize {
            0
        }

        pub(crate) fn has_heavy() -> bool {
            true
        }

        pub(crate) fn thread_id() -> u64 {
            static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(16);
            loom::thread_local!(static ID: u64 = NEXT.fetch_add(16, Ordering::Relaxed));
            ID.with(|id| *id)
        }
    }
}

/// Whether `scenario` returns true in every execution with at most this many preemptions.
fn always(left_out: &'static [Fence], preemptions: usize, scenario: impl Fn() -> bool + Send + Sync + 'static) -> bool {
    LEFT_OUT.set(left_out);
    HELD.set(true);
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || HELD.set(scenario() && HELD.get()));
    HELD.get()
}

/// Loses a count unless the lock both excludes and orders.
fn count(counter: &AtomicU64) {
    counter.store(counter.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
}

type Visit = fn(&Lock<AtomicU64>);
const COUNTED: Visit = |lock| count(&lock.lock());
const UNCOUNTED: Visit = |lock| count(&lock.lock_without_bias());

/// The first thread earns the bias. Then all make their visits at once. Returns whether each was counted.
fn no_count_is_lost(threads: &'static [&'static [Visit]]) -> bool {
    let lock = Arc::new(Lock::new(AtomicU64::new(0), 1));
    drop(lock.lock());
    assert!(lock.lock_if_biased().is_some());
    let others = Vec::from_iter(threads[1..].iter().map(|visits| {
        let lock = Arc::clone(&lock);
        thread::spawn(move || visits.iter().for_each(|visit| visit(&lock)))
    }));
    threads[0].iter().for_each(|visit| visit(&lock));
    others.into_iter().for_each(|other| other.join().unwrap());
    lock.lock().load(Ordering::Relaxed) == threads.concat().len() as u64
}

#[test]
fn a_guest_and_the_thread_with_the_bias_exclude_each_other_only_with_both_fences() {
    let scenario = || no_count_is_lost(&[&[COUNTED, COUNTED], &[UNCOUNTED]]);
    assert!(always(&[], 3, scenario));
    assert!(!always(&[Fence::Light], 2, scenario));
    assert!(!always(&[Fence::Heavy], 2, scenario));
}

#[test]
fn the_bias_moves_between_threads_safely() {
    // The second thread needs two visits to earn the bias, and uses it for the third.
    assert!(always(&[], 3, || no_count_is_lost(&[&[COUNTED, COUNTED], &[COUNTED, COUNTED, COUNTED]])));
}

#[test]
fn three_threads_exclude_each_other() {
    assert!(always(&[], 2, || no_count_is_lost(&[&[COUNTED], &[COUNTED], &[UNCOUNTED]])));
}

/// A writer publishes twice, while the reader wakes in each of these modes and sleeps again. Returns whether the
/// reader ends up having seen everything, or with its bell rung.
fn no_write_is_slept_through(spins: &[bool]) -> bool {
    let words = Arc::new([0; 3].map(AtomicU64::new));
    let writer = thread::spawn({
        let words = Arc::clone(&words);
        move || {
            let [mode, ring, bell] = &*words;
            for written in 1..=2 {
                ring.store(written, Ordering::Release);
                if doorbell::may_have_to_tell(mode) && doorbell::must_tell(mode) && doorbell::claim_wakeup(mode) {
                    bell.swap(1, Ordering::AcqRel);
                }
            }
        }
    });
    let ([mode, ring, bell], mut seen) = (&*words, 0);
    for &spin in spins {
        bell.swap(0, Ordering::AcqRel);
        doorbell::resume_looking(mode, spin);
        doorbell::fence_writers(doorbell::request_wakeup(mode));
        seen = ring.load(Ordering::Relaxed);
    }
    writer.join().unwrap();
    seen == 2 || bell.load(Ordering::Relaxed) == 1
}

#[test]
fn a_spinning_reader_falls_asleep_safely_only_with_the_light_and_the_heavy_fence() {
    let scenario = || no_write_is_slept_through(&[true]);
    assert!(always(&[Fence::Full], 4, scenario));
    assert!(!always(&[Fence::Light], 4, scenario));
    assert!(!always(&[Fence::Heavy], 4, scenario));
}

#[test]
fn a_reader_that_never_spins_needs_full_fences_and_no_others() {
    let scenario = || no_write_is_slept_through(&[false, false]);
    assert!(always(&[Fence::Light, Fence::Heavy], 3, scenario));
    assert!(!always(&[Fence::Light, Fence::Full], 3, scenario));
}

#[test]
fn a_reader_changes_modes_safely() {
    for spins in [[true, false], [false, true], [true, true]] {
        assert!(always(&[], 3, move || no_write_is_slept_through(&spins)), "{spins:?}");
    }
}

/// A writer publishes in a cold ring and marks it, while the reader empties the bitmap, retires its leaf and falls
/// asleep. With `frozen`, another writer has stopped between its leaf and the summary. Returns whether the reader sees
/// the record, finds a mark or is woken.
fn no_mark_is_missed(frozen: bool) -> bool {
    let word = |value| AtomicU64::new(value);
    let leaves = [word(if frozen { 2 } else { 0 })];
    let bitmap = ready_bits::ReadyBits { summary: word(u64::from(!frozen)), sleep: word(0), gap: [0; 14], leaves };
    let shared = Arc::new((bitmap, word(0)));
    let writer = thread::spawn({
        let shared = Arc::clone(&shared);
        move || {
            shared.1.store(1, Ordering::Release);
            shared.0.mark(0) != 0
        }
    });
    let (bitmap, ring) = &*shared;
    let marked = bitmap.has_marks() && bitmap.take(0).any(|bit| bit == 0);
    let seen = marked && ring.load(Ordering::Relaxed) == 1;
    bitmap.retire(bitmap.leaves_in_use());
    bitmap.announce_sleep(1);
    doorbell::fence_writers(false);
    let stays_awake = bitmap.has_marks();
    writer.join().unwrap() | seen | stays_awake
}

#[test]
fn a_mark_is_never_missed_even_behind_a_frozen_writer() {
    for frozen in [false, true] {
        assert!(always(&[], 4, move || no_mark_is_missed(frozen)));
        assert!(!always(&[Fence::Full], 4, move || no_mark_is_missed(frozen)));
    }
}
