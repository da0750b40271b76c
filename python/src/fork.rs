//! Telling a forked child from its parent with no system call.
#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// The process that made an object. In a child, a lock of the parent's may be held by a thread that is gone.
#[derive(Clone, Copy)]
pub struct Process(u64);

impl Process {
    pub fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler only touches an atomic, which is allowed right after a fork.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(FORKS.load(Ordering::Relaxed))
    }

    pub fn check(self) -> fabricci::Result<()> {
        if self.0 == FORKS.load(Ordering::Relaxed) { Ok(()) } else { Err(fabricci::Error::Forked) }
    }
}
