//! The primitives under the lock and the doorbell. The loom tests put a model in this module's place.
//!
//! A [`light`] fence on one thread and a heavy one on another order like two full fences: `membarrier` makes the
//! kernel run a full fence on every other CPU in question.

use std::sync::atomic::compiler_fence;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};
pub(crate) use std::thread::yield_now;
use std::time::Duration;

pub(crate) use parking_lot::{Mutex, MutexGuard};
use rustix::thread::{MembarrierCommand as Command, membarrier};

static REFUSED: AtomicBool = AtomicBool::new(false);

/// Tells the kernel that we will use heavy fences, and that other processes' must reach us.
pub(crate) fn register() {
    let granted = membarrier(Command::RegisterPrivateExpedited).and(membarrier(Command::RegisterGlobalExpedited));
    if let Err(error) = granted {
        tracing::info!(%error, "membarrier is refused, so senders use fences and the lock is a mutex");
    }
    REFUSED.store(granted.is_err(), Ordering::Relaxed);
}

pub(crate) fn has_heavy() -> bool {
    !REFUSED.load(Ordering::Relaxed)
}

#[inline(always)]
pub(crate) fn light() {
    compiler_fence(Ordering::SeqCst);
}

/// Pairs with the light fences of this process.
pub(crate) fn heavy() {
    run(Command::PrivateExpedited);
}

/// Pairs with the light fences of every registered process.
pub(crate) fn heavy_global() {
    run(Command::GlobalExpedited);
}

fn run(command: Command) {
    fence(Ordering::SeqCst);
    if membarrier(command).is_err() {
        // A seccomp filter came after we registered. Nobody relies on a heavy fence from now on, and for this
        // last time we outwait the other CPUs' store buffers by a wide margin.
        REFUSED.store(true, Ordering::Relaxed);
        std::thread::sleep(Duration::from_millis(20));
    }
    fence(Ordering::SeqCst);
}

/// A multiple of 16 that no other live thread has.
#[inline(always)]
pub(crate) fn thread_id() -> usize {
    #[repr(align(16))]
    struct Marker(#[expect(dead_code, reason = "gives it an address of its own")] u8);
    thread_local!(static MARKER: Marker = const { Marker(0) });
    MARKER.with(|marker| std::ptr::from_ref(marker).addr())
}
