//! Keeps our sockets from forked children.
//!
//! A child that held one would keep a dead server's address taken, and its peers from hearing of the death. Closing on
//! exec does not help with a child that never calls exec, so a fork handler closes them.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::io::Result;
use rustix::net::{Shutdown, shutdown};

use super::process::{Origin, SignalsBlocked};

/// The descriptors to close in a child. A fork takes this lock, so it never finds a socket that is open and unlisted.
static LISTED: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

/// The locked list. A signal handler that forks or exits meanwhile would wait for it for ever.
struct List {
    descriptors: MutexGuard<'static, BTreeSet<RawFd>>,
    _signals: SignalsBlocked,
}

thread_local! {
    /// The lock, from before a fork until after it. With no destructor, this works while its thread is ending too.
    static FORKING: Cell<Option<ManuallyDrop<List>>> = const { Cell::new(None) };
}

impl List {
    fn lock() -> Self {
        let _signals = SignalsBlocked::new();
        Self { descriptors: LISTED.lock().unwrap_or_else(PoisonError::into_inner), _signals }
    }
}

fn watch_forks() {
    extern "C" fn before() {
        FORKING.set(Some(ManuallyDrop::new(List::lock())));
    }
    extern "C" fn in_parent() {
        drop(FORKING.take().map(ManuallyDrop::into_inner));
    }
    extern "C" fn in_child() {
        let Some(mut list) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
        for &descriptor in &*list.descriptors {
            // SAFETY: its owner sees that it is in another process, and neither uses nor closes it.
            unsafe { libc::close(descriptor) };
        }
        // The allocator may not work yet.
        std::mem::forget(std::mem::take(&mut *list.descriptors));
    }
    static WATCH: Once = Once::new();
    // SAFETY: the child's handler only closes descriptors, releases its own lock and restores its signal mask.
    WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
}

/// A socket that only this process has. Nothing may use it in a forked child, where it is closed.
pub(crate) struct PrivateSocket {
    socket: ManuallyDrop<OwnedFd>,
    owner: Origin,
}

impl PrivateSocket {
    /// `open` must not block, and must ask for close-on-exec.
    pub(crate) fn open(open: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        watch_forks();
        let (owner, mut list) = (Origin::current(), List::lock());
        let socket = ManuallyDrop::new(open()?);
        list.descriptors.insert(socket.as_raw_fd());
        Ok(Self { socket, owner })
    }
}

impl AsFd for PrivateSocket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for PrivateSocket {
    fn drop(&mut self) {
        if self.owner.is_current() {
            // A child that has only just been started may have a copy, and then closing would tell the peer nothing.
            let _ = shutdown(&*self.socket, Shutdown::Both);
            let mut list = List::lock();
            list.descriptors.remove(&self.socket.as_raw_fd());
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.socket) };
        }
    }
}

/// A socket of a library's, which is closed in forked children too. Drop this before the library closes it.
pub(crate) struct PrivateLoan {
    socket: RawFd,
    owner: Origin,
}

impl PrivateLoan {
    /// # Safety
    /// The socket must stay open for as long as the result lives, and its owner must not touch it in a forked child.
    pub(crate) unsafe fn new(socket: RawFd) -> Self {
        watch_forks();
        let owner = Origin::current();
        List::lock().descriptors.insert(socket);
        Self { socket, owner }
    }
}

impl AsFd for PrivateLoan {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: see `new`.
        unsafe { BorrowedFd::borrow_raw(self.socket) }
    }
}

impl Drop for PrivateLoan {
    fn drop(&mut self) {
        if self.owner.is_current() {
            List::lock().descriptors.remove(&self.socket);
        }
    }
}
