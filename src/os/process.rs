//! Forks, exit, our own threads, and other processes' memory.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use crate::error::{Error, Result};

static FORKS: AtomicUsize = AtomicUsize::new(0);

/// The process that made an object, as the number of forks that led to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Origin(pub(crate) usize);

impl Origin {
    pub(crate) fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler only touches an atomic, which is allowed right after a fork.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline(always)]
    pub(crate) fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// Runs `handler` at a normal exit, before the destructors of shared libraries.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function.
    unsafe { libc::atexit(handler) };
}

/// Starts a thread that takes none of the program's signals.
pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` fills `all`, and `pthread_sigmask` fills `before`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = thread::Builder::new().name(name.into()).spawn(body);
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    thread.map_err(|error| Error::Exhausted {
        action: "start a thread".into(),
        reason: format!("{error}: raise RLIMIT_NPROC (ulimit -u) or RLIMIT_AS (ulimit -v)"),
    })
}

/// Who is at the other end of a Unix socket. The pid is 0 if it is outside our pid namespace.
pub(crate) fn peer_credentials(socket: BorrowedFd<'_>) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (fd, mut len) = (socket.as_raw_fd(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: `peer` is writable for `len` bytes.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len) } {
        0 => Ok(peer),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Copies all of a range out of another process.
///
/// # Safety
/// `target` must be writable for `len` bytes.
pub(crate) unsafe fn copy_from(pid: i32, address: u64, target: *mut u8, len: usize) -> io::Result<()> {
    let local = libc::iovec { iov_base: target.cast(), iov_len: len };
    let remote = libc::iovec { iov_base: address as usize as *mut _, iov_len: len };
    // SAFETY: the caller vouches for our range, and the kernel checks the other.
    match usize::try_from(unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) }) {
        Ok(copied) if copied == len => Ok(()),
        Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

pub(crate) fn word_of(pid: i32, address: u64) -> io::Result<u64> {
    let mut word = 0u64;
    // SAFETY: the word is writable for 8 bytes.
    unsafe { copy_from(pid, address, (&raw mut word).cast(), 8) }.map(|()| word)
}
