//! This process and others: forks, exit, our own threads, and other processes' memory.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Once, OnceLock};
use std::thread::{self, JoinHandle};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use smallvec::SmallVec;

use super::check;
use crate::error::{Error, Result};

/// The number of forks that led to this process, in bits 48 to 59.
static FORK_MARK: AtomicU64 = AtomicU64::new(0);

/// The process that made an object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct OwnerProcess(u64);

/// Differs between a process and its parents, in the bits above an address, once an [`OwnerProcess`] has been asked for.
#[inline(always)]
pub(super) fn fork_mark() -> u64 {
    FORK_MARK.load(Ordering::Relaxed)
}

impl OwnerProcess {
    pub(crate) fn current() -> Self {
        extern "C" fn in_child() {
            FORK_MARK.store((fork_mark() + (1 << 48)) % (1 << 60), Ordering::Relaxed);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler only touches an atomic, which is allowed right after a fork.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(fork_mark())
    }

    #[inline(always)]
    pub(crate) fn is_current(self) -> bool {
        self.0 == fork_mark()
    }

    pub(crate) fn forks(self) -> usize {
        (self.0 >> 48) as usize
    }
}

/// Runs `handler` at a normal exit, before the destructors of shared libraries.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function.
    unsafe { libc::atexit(handler) };
}

/// Runs `work` with signals put off, so that no handler finds this thread in the middle of it.
pub(crate) fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` fills `all`, and `pthread_sigmask` fills `before`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
    }
    let outcome = work();
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    outcome
}

/// Starts a thread that takes none of the program's signals.
pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let thread = without_signals(|| thread::Builder::new().name(name.into()).spawn(body));
    thread.map_err(|error| Error::Exhausted {
        action: "start a thread".into(),
        reason: format!("{error}: raise RLIMIT_NPROC (ulimit -u) or RLIMIT_AS (ulimit -v)"),
    })
}

/// Asks that this thread, which works only in short spells, may take a busy core at once when it wakes. From Linux 6.12 a
/// short time slice does that, and gives no larger share of the processor. Older kernels ignore it.
pub(crate) fn ask_for_short_slices() {
    // The shortest that Linux allows.
    const SLICE_NANOSECONDS: u64 = 100_000;
    // SAFETY: the record holds only numbers, and the kernel is told its size.
    unsafe {
        let mut settings: libc::sched_attr = std::mem::zeroed();
        let is_known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut settings, size_of_val(&settings), 0) == 0;
        if is_known && settings.sched_policy == libc::SCHED_OTHER as u32 {
            settings.sched_runtime = SLICE_NANOSECONDS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const settings, 0);
        }
    }
}

/// Unlike `thread::current`, this works while the thread or the process is ending.
pub(crate) fn is_this_thread(thread: &JoinHandle<()>) -> bool {
    // SAFETY: the call has no conditions.
    thread.as_pthread_t() == unsafe { libc::pthread_self() }
}

/// Who is at the other end of a Unix socket, if the kernel can tell. The pid is 0 if it is outside our pid namespace.
pub(crate) fn peer_credentials(socket: BorrowedFd<'_>) -> Result<Option<libc::ucred>, Errno> {
    let peer = reported_credentials(socket)?;
    if peer.pid != std::process::id() as i32 {
        return Ok(Some(peer));
    }
    // Before November 2025 gVisor always reported the caller, even for a socket that has no peer.
    static REPORTS_CALLER: OnceLock<bool> = OnceLock::new();
    if REPORTS_CALLER.get().is_none() {
        let unconnected = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let _ =
            REPORTS_CALLER.set(reported_credentials(unconnected.as_fd()).is_ok_and(|nobody| nobody.pid == peer.pid));
    }
    Ok((REPORTS_CALLER.get() == Some(&false)).then_some(peer))
}

fn reported_credentials(socket: BorrowedFd<'_>) -> Result<libc::ucred, Errno> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (fd, mut len) = (socket.as_raw_fd(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: `peer` is writable for `len` bytes.
    let returned =
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len) };
    check(returned).map(|_| peer)
}

/// Copies all of some ranges out of another process, laid end to end. Each range is a start and a length.
///
/// # Safety
/// The targets must be writable.
pub(crate) unsafe fn copy_from(
    pid: i32,
    sources: impl IntoIterator<Item = (u64, usize)>,
    targets: impl IntoIterator<Item = (*mut u8, usize)>,
) -> Result<(), Errno> {
    type Ranges = SmallVec<[libc::iovec; 4]>;
    let range = |(start, iov_len): (*mut u8, usize)| libc::iovec { iov_base: start.cast(), iov_len };
    let remote: Ranges = sources.into_iter().map(|(address, len)| range((address as usize as *mut u8, len))).collect();
    let local: Ranges = targets.into_iter().map(range).collect();
    // SAFETY: the caller vouches for our ranges, and the kernel checks the others.
    let copied = check(unsafe {
        libc::process_vm_readv(pid, local.as_ptr(), local.len() as _, remote.as_ptr(), remote.len() as _, 0)
    })?;
    if copied == local.iter().map(|range| range.iov_len).sum() { Ok(()) } else { Err(Errno::FAULT) }
}

/// Reads one word of another process.
pub(crate) fn word_of(pid: i32, address: u64) -> Result<u64, Errno> {
    let mut word = 0u64;
    // SAFETY: the word is writable for 8 bytes.
    unsafe { copy_from(pid, [(address, 8)], [((&raw mut word).cast(), 8)]) }.map(|()| word)
}

/// Whether the kernel lets us read a process. It checks that before it finds that nothing is at address 0.
pub(crate) fn can_read(pid: i32) -> bool {
    word_of(pid, 0).err() == Some(Errno::FAULT)
}
