//! Keeps our sockets from forked children.
//!
//! A child that held one would keep a dead server's address taken, and its peers from hearing of the death. Closing on
//! exec does not help with a child that never calls exec, so a fork handler closes them.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use rustix::io::Result;
use rustix::net::{Shutdown, SocketFlags, shutdown};

use super::process::OwnerProcess;

/// The flags of every [`PrivateSocket`].
pub(crate) const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A bit for each descriptor to close in a child, and how many of the words have been used. It is of a fixed size, since
/// the allocator may be locked during a fork. Pages that are never touched cost nothing.
static LISTED: [AtomicU64; 1 << 18] = [const { AtomicU64::new(0) }; 1 << 18];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);
/// The forks under way, and the changes to the list. Each kind waits for the other, so that a fork never finds a socket
/// that is open and unlisted.
static FORKS: AtomicU32 = AtomicU32::new(0);
static CHANGES: AtomicU32 = AtomicU32::new(0);
/// Neither waits for longer than this, since the program's own fork handler may be waiting for a lock that our caller
/// holds. A longer wait stalls such a program, and after a shorter one a slow fork might find an unlisted socket.
const PATIENCE: Duration = Duration::from_secs(1);

fn wait_until(mut is_done: impl FnMut() -> bool) -> bool {
    let mut start = None;
    while !is_done() {
        if start.get_or_insert_with(Instant::now).elapsed() >= PATIENCE {
            return false;
        }
        std::thread::sleep(Duration::from_micros(20));
    }
    true
}

/// Runs `change` while no fork is under way.
fn between_forks<T>(change: impl FnOnce() -> T) -> T {
    static WATCH: Once = Once::new();
    // SAFETY: the handlers only use atomics, sleep and close descriptors.
    WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) });
    let try_to_begin = || {
        CHANGES.fetch_add(1, SeqCst);
        let is_clear = FORKS.load(SeqCst) == 0;
        CHANGES.fetch_sub(u32::from(!is_clear), SeqCst);
        is_clear
    };
    let has_begun = wait_until(try_to_begin);
    let outcome = change();
    CHANGES.fetch_sub(has_begun.into(), SeqCst);
    outcome
}

fn set_listed(socket: RawFd, is_listed: bool) {
    let (at, bit) = (socket as usize / 64, 1 << (socket % 64));
    if let Some(word) = LISTED.get(at) {
        WORDS_USED.fetch_max(at + 1, SeqCst);
        if is_listed {
            word.fetch_or(bit, SeqCst)
        } else {
            word.fetch_and(!bit, SeqCst)
        };
    }
}

extern "C" fn before_fork() {
    FORKS.fetch_add(1, SeqCst);
    wait_until(|| CHANGES.load(SeqCst) == 0);
}

extern "C" fn in_parent() {
    FORKS.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    for (at, word) in LISTED[..WORDS_USED.swap(0, SeqCst)].iter().enumerate() {
        let bits = word.swap(0, SeqCst);
        for socket in (0..64).filter(|bit| bits & 1 << bit != 0).map(|bit| at as RawFd * 64 + bit) {
            // SAFETY: its owner sees that it is in another process, and neither uses nor closes it.
            unsafe { libc::close(socket) };
        }
    }
    // The other threads are gone.
    FORKS.store(0, SeqCst);
    CHANGES.store(0, SeqCst);
}

/// A socket that only this process has. Nothing may use it in a forked child, where it is closed.
pub(crate) struct PrivateSocket {
    socket: RawFd,
    owner: OwnerProcess,
    /// We opened it, and not a library, so it closes when this is dropped.
    is_ours: bool,
}

impl PrivateSocket {
    /// `open` must not block, and must ask for [`SOCKET_FLAGS`].
    pub(crate) fn open(open: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        let owner = OwnerProcess::current();
        let socket = between_forks(|| open().map(OwnedFd::into_raw_fd).inspect(|&socket| set_listed(socket, true)))?;
        Ok(Self { socket, owner, is_ours: true })
    }

    /// Keeps a library's socket from forked children too.
    ///
    /// # Safety
    /// The socket must stay open for as long as the result lives, and the library must not touch it in a forked child.
    pub(crate) unsafe fn of_library(socket: RawFd) -> Self {
        let owner = OwnerProcess::current();
        between_forks(|| set_listed(socket, true));
        Self { socket, owner, is_ours: false }
    }
}

impl AsFd for PrivateSocket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it stays open until our drop, or as the caller of `of_library` has promised.
        unsafe { BorrowedFd::borrow_raw(self.socket) }
    }
}

impl Drop for PrivateSocket {
    fn drop(&mut self) {
        if !self.owner.is_current() {
            return;
        }
        if self.is_ours {
            // A child that has only just been started may have a copy, and then closing would tell the peer nothing.
            let _ = shutdown(&*self, Shutdown::Both);
        }
        between_forks(|| {
            set_listed(self.socket, false);
            if self.is_ours {
                // SAFETY: we own it, and it is not used again.
                unsafe { libc::close(self.socket) };
            }
        });
    }
}
