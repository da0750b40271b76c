//! Tells whether a forked child still has the shared memory that this process had at some moment.
//!
//! Each fork gets a number, and locks that byte of an empty file through a new open file description. Only the child keeps
//! that description, in a mapping. So the kernel drops the lock exactly when the child, and every child of its own, has
//! ended or called exec. It costs no descriptor for each child, and survives a child that closes all of its own.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI64, AtomicPtr};

use rustix::fs::{self, Mode, OFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::mapping;
use super::process::OwnerProcess;

/// How many forks have begun and how many have ended, and the count after the latest one that could not lock its byte.
static BEGUN: AtomicI64 = AtomicI64::new(0);
static ENDED: AtomicI64 = AtomicI64::new(0);
static UNTRACKED: AtomicI64 = AtomicI64::new(0);
static LOCK_FILE: AtomicPtr<LockFile> = AtomicPtr::new(std::ptr::null_mut());

thread_local! {
    /// The description for the child of the fork that this thread is making.
    static FOR_CHILD: Cell<Option<RawFd>> = const { Cell::new(None) };
}

struct LockFile {
    owner: OwnerProcess,
    file: OwnedFd,
    /// Opening this gives a new description.
    path: CString,
}

impl LockFile {
    /// That of this process, and not one that it has inherited.
    fn ours() -> Option<&'static Self> {
        // SAFETY: the pointer is null, or from a box that is never freed.
        unsafe { LOCK_FILE.load(SeqCst).as_ref() }.filter(|file| file.owner.is_current())
    }

    fn create() -> Option<()> {
        let (before, file) = (LOCK_FILE.load(SeqCst), mapping::memory_file("fabricci-forks").ok()?);
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
        let new = Box::into_raw(Box::new(Self { owner: OwnerProcess::current(), file, path }));
        if Self::ours().is_some() || LOCK_FILE.compare_exchange(before, new, SeqCst, SeqCst).is_err() {
            // SAFETY: another thread was first, so nothing else has seen this box.
            drop(unsafe { Box::from_raw(new) });
        }
        Some(())
    }
}

/// A point in this process's history of forks.
#[derive(Clone, Copy)]
pub(crate) struct Moment(i64);

impl Moment {
    pub(crate) fn now() -> Self {
        static WATCH: Once = Once::new();
        // SAFETY: the handlers only use atomics and make system calls.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) });
        if LockFile::ours().is_none() {
            LockFile::create();
        }
        // A fork that is under way may yet copy what the caller is about to map.
        let ended = ENDED.load(SeqCst);
        Self(if BEGUN.load(SeqCst) == ended { ended } else { 0 })
    }

    /// Whether a child that was forked after this moment may still have our mappings. In doubt, the answer is yes.
    pub(crate) fn has_later_child(self) -> bool {
        let (ended, begun) = (ENDED.load(SeqCst), BEGUN.load(SeqCst));
        let is_locked = |ours: &LockFile| lock(ours.file.as_fd(), libc::F_OFD_GETLK, self.0, 0) != Some(libc::F_UNLCK);
        begun != self.0 && (begun != ended || UNTRACKED.load(SeqCst) > self.0 || LockFile::ours().is_none_or(is_locked))
    }
}

/// Makes a call about a write lock on `len` bytes, or for 0 on all from `start`. Gives the kind of lock in the answer.
fn lock(file: BorrowedFd<'_>, command: libc::c_int, start: i64, len: i64) -> Option<libc::c_int> {
    let mut lock = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: start, l_len: len, l_pid: 0 };
    // SAFETY: these commands read and write only the record.
    (unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } == 0).then_some(lock.l_type.into())
}

extern "C" fn before_fork() {
    let number = BEGUN.fetch_add(1, SeqCst);
    let reopen = |ours: &LockFile| fs::open(&*ours.path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).ok();
    match LockFile::ours().and_then(reopen).filter(|file| lock(file.as_fd(), libc::F_OFD_SETLK, number, 1).is_some()) {
        Some(file) => FOR_CHILD.set(Some(file.into_raw_fd())),
        None => _ = UNTRACKED.fetch_max(number + 1, SeqCst),
    }
}

fn take_description() -> Option<OwnedFd> {
    // SAFETY: `before_fork` gave it up, and it is taken once.
    FOR_CHILD.take().map(|file| unsafe { OwnedFd::from_raw_fd(file) })
}

extern "C" fn in_parent() {
    drop(take_description());
    ENDED.fetch_add(1, SeqCst);
}

extern "C" fn in_child() {
    if let Some(file) = take_description() {
        // SAFETY: the kernel picks the address, and nothing ever touches or unmaps the page.
        let _ = unsafe { mm::mmap(std::ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::SHARED, file, 0) };
    }
    // The other threads are gone.
    ENDED.store(BEGUN.load(SeqCst), SeqCst);
}
