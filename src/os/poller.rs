//! A set of descriptors that is itself a descriptor, readable whenever one of them is.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventFlags};
use rustix::io::Result;

pub(crate) struct Poller(OwnedFd);

/// When a member makes the set readable.
#[derive(Clone, Copy)]
pub(crate) enum Trigger {
    WhileReadable = libc::EPOLLIN as isize,
    /// Until [`Poller::take_ready`] has reported it, and then again after [`Poller::change`].
    #[cfg(feature = "tokio")]
    Once = (libc::EPOLLIN | libc::EPOLLONESHOT) as isize,
    /// Each time that there is more to read, until [`Poller::take_ready`] has reported that.
    EachSignal = (libc::EPOLLIN | libc::EPOLLRDHUP | libc::EPOLLET) as isize,
    /// The same, and each time that there is room to write again.
    EachSignalOrRoom = (libc::EPOLLIN | libc::EPOLLRDHUP | libc::EPOLLOUT | libc::EPOLLET) as isize,
}

/// A member that is ready.
#[derive(Clone, Copy)]
pub(crate) struct Ready {
    pub(crate) key: u64,
    /// Its stream has ended or failed, behind whatever is still to be read.
    pub(crate) is_ending: bool,
}

impl Poller {
    pub(crate) fn new() -> Result<Self> {
        epoll::create(epoll::CreateFlags::CLOEXEC).map(Self)
    }

    pub(crate) fn add(&self, fd: RawFd, key: u64, trigger: Trigger) -> Result<()> {
        self.control(libc::EPOLL_CTL_ADD, fd, key, trigger)
    }

    pub(crate) fn change(&self, fd: RawFd, key: u64, trigger: Trigger) -> Result<()> {
        self.control(libc::EPOLL_CTL_MOD, fd, key, trigger)
    }

    pub(crate) fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    pub(crate) fn remove_raw(&self, fd: RawFd) {
        let _ = self.control(libc::EPOLL_CTL_DEL, fd, 0, Trigger::WhileReadable);
    }

    fn control(&self, operation: i32, fd: RawFd, key: u64, trigger: Trigger) -> Result<()> {
        let mut event = libc::epoll_event { events: trigger as u32, u64: key };
        // SAFETY: the event is valid for the call, and the kernel checks the descriptors.
        super::check(unsafe { libc::epoll_ctl(self.0.as_raw_fd(), operation, fd, &mut event) }).map(drop)
    }

    /// Gives `take` up to 256 of the members that are ready now. Returns whether there may be more.
    #[inline]
    pub(crate) fn take_ready(&self, mut take: impl FnMut(Ready)) -> bool {
        const ENDING: EventFlags = EventFlags::RDHUP.union(EventFlags::HUP).union(EventFlags::ERR);
        let mut space = [MaybeUninit::uninit(); 256];
        let Ok((events, unused)) = epoll::wait(&self.0, &mut space, Some(&Timespec::default())) else { return true };
        for &mut epoll::Event { flags, data, .. } in events {
            take(Ready { key: data.u64(), is_ending: flags.intersects(ENDING) });
        }
        unused.is_empty()
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Another descriptor for the same set, which the caller keeps open during the call.
#[cfg(feature = "tokio")]
pub(crate) fn duplicate(fd: RawFd) -> std::io::Result<OwnedFd> {
    // SAFETY: the number is not negative, and the kernel checks it.
    unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()
}

/// Has the current tokio runtime watch a descriptor.
#[cfg(feature = "tokio")]
pub(crate) fn register_with_tokio(fd: OwnedFd) -> std::io::Result<tokio::io::unix::AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives.
    Ok(unsafe { tokio::io::unix::AsyncFd::register_with_interest(fd, tokio::io::Interest::READABLE) }?)
}
