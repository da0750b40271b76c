//! Descriptors that wake a sleeper, and the sleep itself.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use smallvec::SmallVec;

/// Longer waits are cut to this, so that no time overflows. Callers check their deadline again.
const LONGEST: Duration = Duration::from_secs(1 << 30);

/// Readable from `notify` until `clear`.
pub(crate) struct EventFd(OwnedFd);

impl EventFd {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub(crate) fn notify(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub(crate) fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// Sleeps until this is notified, one of `others` is readable, `timeout` passes or a signal comes. Clears this, and
    /// returns whether one of the others was readable.
    pub(crate) fn sleep(&self, others: &[RawFd], timeout: Option<Duration>) -> bool {
        let entry = |&fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        // Only an endpoint with many listeners allocates.
        let mut fds: SmallVec<[_; 16]> = [self.fd()].iter().chain(others).map(entry).collect();
        let timeout = timeout.map(|time| time.min(LONGEST));
        let timeout =
            timeout.map(|time| libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos() as _ });
        let timeout = timeout.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: the pointers are valid for the call. A descriptor that was closed meanwhile only ends the sleep.
        unsafe { libc::ppoll(fds.as_mut_ptr(), fds.len() as _, timeout, std::ptr::null()) };
        if fds[0].revents != 0 {
            self.clear();
        }
        fds[1..].iter().any(|entry| entry.revents != 0)
    }
}

impl Wake for EventFd {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}

/// Readable from the time that was set until it is cleared or set again.
pub(crate) struct TimerFd(OwnedFd);

impl TimerFd {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?))
    }

    pub(crate) fn set(&self, after: Option<Duration>) {
        // Zero turns the timer off.
        let after = after.map_or(Duration::ZERO, |time| time.clamp(Duration::from_nanos(1), LONGEST));
        let it_value = Timespec { tv_sec: after.as_secs() as _, tv_nsec: after.subsec_nanos() as _ };
        let setting = Itimerspec { it_interval: Timespec::default(), it_value };
        let _ = time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &setting);
    }

    /// Returns whether its time had come.
    pub(crate) fn clear(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

pub(crate) fn is_readable(fd: impl AsFd) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}
