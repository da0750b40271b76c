//! The primitives under the lock and the doorbell. The loom tests put a model in this module's place.
//!
//! A [`light`] fence on one thread and a heavy one on another order like two full fences: `membarrier` makes the
//! kernel run a full fence on every other CPU in question.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::compiler_fence;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, fence};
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

/// A multiple of 16 below 2^60 that no other live thread has, and that no thread of a parent process had.
#[inline(always)]
pub(crate) fn thread_id() -> u64 {
    // glibc aligns the block.
    let address = if cfg!(target_env = "gnu") { thread_address() } else { thread_address() & !15 };
    address as u64 ^ super::process::fork_mark()
}

/// The address of the thread's control block. A thread-local would cost a shared library a call.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn thread_address() -> usize {
    let block: usize;
    // SAFETY: the ABI keeps the block's address in its first word, for as long as the thread lives.
    unsafe { std::arch::asm!("mov {}, fs:0", out(reg) block, options(pure, nomem, nostack, preserves_flags)) };
    block
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn thread_address() -> usize {
    #[repr(align(16))]
    struct Marker(#[expect(dead_code, reason = "gives it an address of its own")] u8);
    thread_local!(static MARKER: Marker = const { Marker(0) });
    MARKER.with(|marker| std::ptr::from_ref(marker).addr())
}

thread_local!(static MUTEX_IN_USE: Cell<usize> = const { Cell::new(0) });

/// Notes the address of a lock whose mutex this thread is about to take or release, or 0 once it is through.
pub(crate) fn set_mutex_in_use(address: usize) {
    light();
    MUTEX_IN_USE.set(address);
    light();
}

/// For a signal handler, which may find its thread anywhere.
pub(crate) fn mutex_in_use() -> usize {
    MUTEX_IN_USE.get()
}

/// Waits a little for another thread, and sleeps after many attempts: that thread may need this core. Sleeping later
/// would keep it waiting for the core, and sleeping sooner would turn short waits into long ones.
pub(crate) fn back_off(attempts: u32) {
    if attempts < 128 { pause(1) } else { std::thread::sleep(Duration::from_micros(20)) }
}

/// Spins for `count` of the CPU's pauses, each some tens of nanoseconds.
#[inline(always)]
pub(crate) fn pause(count: u32) {
    (0..count).for_each(|_| std::hint::spin_loop());
}

/// Hints that this thread is about to read a cache line.
#[inline(always)]
pub(crate) fn prefetch(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line.cast());
    }
}

/// Hints that this thread is about to write a cache line.
#[inline(always)]
pub(crate) fn prefetch_to_write(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and cannot fault. Processors without this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(readonly, nostack, preserves_flags));
    }
}

/// Follows a sequentially consistent read-modify-write, to order it as a full fence would. On x86 it already does.
#[inline(always)]
pub(crate) fn fence_after_update() {
    if cfg!(target_arch = "x86_64") { light() } else { fence(Ordering::SeqCst) }
}
