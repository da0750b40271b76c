//! Finds the tcp and udp providers' sockets, which they do not give out, to set what they leave unset.
//!
//! To *claim* a socket is to find it and set close-on-exec, which keeps it from the programs that this process starts.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::fs::FileType;
use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{SocketFlags, accept_with, getpeername, getsockname};

use crate::error::{Error, Result};
use crate::os::forks::PrivateSocket;
use crate::os::tcp;

/// How far from the likely numbers a connection's socket is looked for, before all are. It only moves the cost
/// between the two searches.
const SEARCH_RADIUS: RawFd = 1024;
/// More descriptors than a provider opens at once. They all lie below this many free numbers.
const FREE_NUMBERS: usize = 64;

/// The listening socket, and where connections' sockets are likely to be.
#[derive(Default)]
pub(crate) struct TcpSockets {
    listener: Option<PrivateSocket>,
    /// Closed to accept and refuse a client when descriptors have run out.
    spare: Option<OwnedFd>,
    last_found: RawFd,
    last_closed: RawFd,
}

/// Fails unless `count` more descriptors can be opened. Providers report a lack of them as a lack of devices.
pub(crate) fn check_free_descriptors(count: usize, action: &str) -> Result<()> {
    let opened: rustix::io::Result<Vec<_>> = (0..count).map(|_| placeholder()).collect();
    opened.map(drop).map_err(|error| Error::os(action, error))
}

fn placeholder() -> rustix::io::Result<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC)
}

/// The number that the next descriptor will have, unless another thread is quicker.
pub(crate) fn next_descriptor() -> RawFd {
    placeholder().map_or(0, |descriptor| descriptor.as_raw_fd())
}

fn borrow<'a>(descriptor: RawFd) -> BorrowedFd<'a> {
    // SAFETY: the number is not negative. Until it is known for the provider's, it is only looked up, which is
    // harmless whatever it is and whether or not it is open.
    unsafe { BorrowedFd::borrow_raw(descriptor) }
}

fn is_named(socket: BorrowedFd<'_>, name: SocketAddr) -> bool {
    getsockname(socket).is_ok_and(|found| SocketAddr::try_from(found) == Ok(name))
}

fn peer_of(socket: BorrowedFd<'_>) -> Option<SocketAddr> {
    getpeername(socket).ok()??.try_into().ok()
}

/// The numbers outwards from each of `near`.
fn around(near: &[RawFd]) -> impl Iterator<Item = RawFd> {
    let numbers =
        (0..SEARCH_RADIUS).flat_map(|step| near.iter().flat_map(move |start| [start + step, start - step - 1]));
    numbers.filter(|&number| number >= 0)
}

/// Claims the wanted socket, looking first around the numbers in `near`.
fn claim(near: &[RawFd], is_wanted: impl Fn(BorrowedFd<'_>) -> bool) -> Option<RawFd> {
    let is_claimed = |socket| is_wanted(socket) && fcntl_setfd(socket, FdFlags::CLOEXEC).is_ok();
    // Among thousands of descriptors, it may have filled a gap that is far from any of those.
    around(near).chain(inheritable()).find(|&number| is_claimed(borrow(number)))
}

/// Finds the udp provider's socket.
pub(crate) fn claim_datagram(near: RawFd, name: SocketAddr) -> Option<BorrowedFd<'static>> {
    let is_datagram = |socket: BorrowedFd<'_>| sockopt::socket_type(socket) == Ok(rustix::net::SocketType::DGRAM);
    claim(&[near], |socket| is_named(socket, name) && is_datagram(socket)).map(borrow)
}

/// The descriptors that a program started now would inherit, as far up as a provider's can be.
fn inheritable() -> impl Iterator<Item = RawFd> {
    let mut free = 0;
    let flags = (0..).map(|number| (number, fcntl_getfd(borrow(number))));
    flags
        .take_while(move |(_, flags)| {
            free += usize::from(flags.is_err());
            free <= FREE_NUMBERS
        })
        .filter_map(|(number, flags)| (!flags.ok()?.contains(FdFlags::CLOEXEC)).then_some(number))
}

/// Runs `open`, and claims the sockets and epoll sets that appear meanwhile.
pub(crate) fn claim_new<T>(open: impl FnOnce() -> T) -> T {
    let before: HashSet<_> = inheritable().collect();
    let opened = open();
    for descriptor in inheritable().filter(|number| !before.contains(number)).map(borrow) {
        // A file or a pipe is another thread's. An epoll set has no type.
        let kind = rustix::fs::fstat(descriptor).map(|status| FileType::from_raw_mode(status.st_mode));
        if matches!(kind, Ok(FileType::Socket | FileType::Unknown)) {
            let _ = fcntl_setfd(descriptor, FdFlags::CLOEXEC);
        }
    }
    opened
}

/// Claims the connections that a provider has made by itself: those to `ours`, and those to one of `peers`.
pub(crate) fn claim_joined(ours: SocketAddr, peers: &HashSet<SocketAddr>) {
    for socket in inheritable().map(borrow) {
        if is_named(socket, ours) || peer_of(socket).is_some_and(|peer| peers.contains(&peer)) {
            let _ = fcntl_setfd(socket, FdFlags::CLOEXEC);
        }
    }
}

/// Takes the signal out of the epoll set of a new completion queue of libfabric 1.17, and returns whether it did.
///
/// That provider writes to the signal for each completion, to wake other threads, and reads it back when it next finds
/// it in the set. We look at the queue before every sleep and need no signal. Left raised, it costs no system calls.
pub(crate) fn remove_signal(queue: RawFd) -> bool {
    // The signal is all that the set holds, so no other number is found in it.
    around(&[queue]).any(|number| epoll::delete(borrow(queue), borrow(number)).is_ok())
}

impl TcpSockets {
    /// Finds the socket that listens on `name`, which must outlive the result.
    pub(crate) fn of_listener(near: RawFd, name: SocketAddr) -> Option<Self> {
        let listener =
            claim(&[near], |socket| is_named(socket, name) && sockopt::socket_acceptconn(socket) == Ok(true))?;
        // The provider reads a handshake from a blocking socket. Accepted sockets inherit this limit on that wait.
        sockopt::set_socket_timeout(borrow(listener), Timeout::Recv, Some(Duration::from_micros(1))).ok()?;
        tcp::ignore_silent_clients(borrow(listener));
        // SAFETY: the listener outlives us, and a forked child never calls the provider.
        let socket = unsafe { PrivateSocket::of_library(listener) };
        Some(Self { listener: Some(socket), spare: placeholder().ok(), last_found: listener, last_closed: listener })
    }

    /// Closes the listening socket, if there is one, and leaves a descriptor that is never readable under its number.
    ///
    /// The provider's listener must stay open, because a client that is half-way through the handshake still points to it.
    pub(crate) fn stop_listening(&mut self) -> bool {
        let Some(listener) = &self.listener else { return false };
        let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
        if let Some(idle) = self.spare.take().or_else(|| placeholder().ok()) {
            // SAFETY: the number stays open and the provider's, which only waits on it and closes it.
            unsafe { libc::dup3(idle.as_raw_fd(), listener.as_fd().as_raw_fd(), libc::O_CLOEXEC) };
        }
        true
    }

    /// Claims a socket that is still connecting.
    pub(crate) fn claim_connecting(&mut self, near: RawFd, name: SocketAddr) {
        self.find(near, |socket| is_named(socket, name));
    }

    /// Finds a connection's socket by both its ends. The provider's endpoint must outlive the result.
    pub(crate) fn claim(&mut self, near: RawFd, name: SocketAddr, peer: SocketAddr) -> Option<PrivateSocket> {
        let socket = self.find(near, |socket| is_named(socket, name) && peer_of(socket) == Some(peer))?;
        // SAFETY: the provider keeps the socket open for as long as its endpoint, and a forked child never calls it.
        Some(unsafe { PrivateSocket::of_library(socket) })
    }

    fn find(&mut self, near: RawFd, is_wanted: impl Fn(BorrowedFd<'_>) -> bool) -> Option<RawFd> {
        self.last_found = claim(&[near, self.last_found, self.last_closed], is_wanted)?;
        Some(self.last_found)
    }

    /// Notes the number of a socket that is about to close, since a later one may reuse it.
    pub(crate) fn closing(&mut self, socket: PrivateSocket) {
        self.last_closed = socket.as_fd().as_raw_fd();
    }

    /// Hangs up on a client that the provider has no descriptor for, which would keep the listener readable.
    pub(crate) fn refuse_client(&mut self) {
        let Some(listener) = &self.listener else { return };
        self.spare = None;
        drop(accept_with(listener, SocketFlags::CLOEXEC));
        self.spare = placeholder().ok();
    }
}

impl Drop for TcpSockets {
    fn drop(&mut self) {
        // A child that has only just been started may have a copy, which would keep the port taken and clients waiting.
        if let Some(listener) = &self.listener {
            let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
        }
    }
}
