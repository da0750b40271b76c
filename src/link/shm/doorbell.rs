//! How a ring's reader falls asleep without missing a write.
//!
//! The reader keeps its mode in a shared word. The writer publishes and then looks at the word; the reader sets the
//! word and then looks at the ring. Something must order each pair. While the reader spins, the writer has only a
//! light fence, and the reader pays with a heavy one to leave that mode. A reader that sleeps often stays in the
//! fenced mode, where each side runs an ordinary fence.

use crate::os::sync::{self, AtomicU64, Ordering};

/// Zero, so that a new ring starts in it.
const FENCED: u64 = 0;
const SPINNING: u64 = 1;
const ASLEEP: u64 = 2;

/// The writer's half, after it has published. Returns whether it must wake the reader.
#[inline(always)]
pub(super) fn must_ring(mode: &AtomicU64) -> bool {
    sync::light();
    mode.load(Ordering::Relaxed) != SPINNING && must_ring_fenced(mode)
}

#[cold]
fn must_ring_fenced(mode: &AtomicU64) -> bool {
    sync::fence(Ordering::SeqCst);
    mode.load(Ordering::Relaxed) == ASLEEP
        && mode.compare_exchange(ASLEEP, FENCED, Ordering::Relaxed, Ordering::Relaxed).is_ok()
}

/// Asks to be woken. Returns whether [`settle`] must be heavy.
pub(super) fn doze(mode: &AtomicU64) -> bool {
    mode.load(Ordering::Relaxed) != ASLEEP && mode.swap(ASLEEP, Ordering::Relaxed) == SPINNING
}

/// Follows `doze` on any number of rings. A write that the reader does not see after this will ring.
pub(super) fn settle(heavy: bool) {
    if heavy { sync::heavy_global() } else { sync::fence(Ordering::SeqCst) }
}

/// Says that the reader is looking at the ring again. It may `spin` only if both ends have heavy fences.
pub(super) fn rouse(mode: &AtomicU64, spin: bool) {
    let wanted = if spin { SPINNING } else { FENCED };
    // Only `doze` leaves the spinning mode, because that takes a heavy fence.
    if ![wanted, SPINNING].contains(&mode.load(Ordering::Relaxed)) {
        mode.store(wanted, Ordering::Relaxed);
    }
}
