//! How a reader stops looking at a ring, or falls asleep, without missing a write.
//!
//! The reader keeps its mode in a shared word. The writer publishes and then looks at the word; the reader sets the
//! word and then looks at the ring. Something must order each pair. While the reader spins, the writer has only a
//! light fence, and the reader pays with a heavy one to leave that mode. A reader that sleeps often stays in the
//! fenced mode, where each side runs an ordinary fence.
//!
//! The writer of a ring that is not being looked at marks the reader's [ready bitmap](super::ready_bitmap) if it has that, and
//! otherwise wakes the reader through the socket.

use crate::os::sync::{self, AtomicU64, Ordering};

/// The reader polls the ring, and the writer fences. Zero, so that a new ring starts in this mode.
const FENCED: u64 = 0;
/// The reader polls the ring, and the writer need not fence.
const SPINNING: u64 = 1;
/// The reader does not poll the ring, and must be told of writes.
const AWAY: u64 = 2;

/// The writer calls this after it has published a record. Returns whether it must go on to [`must_tell`].
#[inline(always)]
pub(super) fn may_have_to_tell(mode: &AtomicU64) -> bool {
    sync::light();
    mode.load(Ordering::Relaxed) != SPINNING
}

pub(super) fn must_tell(mode: &AtomicU64) -> bool {
    // Telling is always safe, so only the other answer needs a fence.
    is_requested(mode) || {
        sync::fence(Ordering::SeqCst);
        is_requested(mode)
    }
}

/// Whether a writer that [must tell](must_tell) and has no ready bitmap is to write to the socket. Only its first write does,
/// which also takes the reader out of the `AWAY` mode.
pub(super) fn claim_wakeup(mode: &AtomicU64) -> bool {
    sync::fence(Ordering::SeqCst);
    mode.compare_exchange(AWAY, FENCED, Ordering::Relaxed, Ordering::Relaxed).is_ok()
}

/// Asks to be told of writes. Returns whether [`fence_writers`] must be heavy.
pub(super) fn request_wakeup(mode: &AtomicU64) -> bool {
    !is_requested(mode) && mode.swap(AWAY, Ordering::Relaxed) == SPINNING
}

pub(super) fn is_requested(mode: &AtomicU64) -> bool {
    mode.load(Ordering::Relaxed) == AWAY
}

/// Follows `request_wakeup` on any number of rings. The reader is told of any write that it does not see after this.
pub(super) fn fence_writers(heavy: bool) {
    if heavy { sync::heavy_global() } else { sync::fence(Ordering::SeqCst) }
}

/// Says that the reader is looking at the ring again. It may `spin` only if both ends have heavy fences.
pub(super) fn resume_looking(mode: &AtomicU64, spin: bool) {
    let wanted = if spin { SPINNING } else { FENCED };
    // Only `request_wakeup` leaves the spinning mode, because that takes a heavy fence.
    if ![wanted, SPINNING].contains(&mode.load(Ordering::Relaxed)) {
        mode.store(wanted, Ordering::Relaxed);
    }
}
