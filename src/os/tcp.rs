//! TCP sockets that never block.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, Shutdown, SocketType, sockopt};

use super::check;
use super::forks::{PrivateSocket, SOCKET_FLAGS};
use crate::memory::{Destination, Span};

/// The seconds for which the kernel keeps a client that sends nothing from us, so that it costs no descriptor. More keep
/// such clients in the kernel's queue for longer, and fewer let them reach us sooner.
const SILENT_CLIENT: c_int = 600;
/// The most seconds that the kernel takes for a keepalive's idle time or interval.
const LONGEST_KEEPALIVE: u64 = 32_767;

pub(crate) struct TcpSocket(PrivateSocket);

impl TcpSocket {
    /// A socket of the family of `like`.
    fn new(like: SocketAddr) -> Result<Self> {
        let family = if like.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = PrivateSocket::open(|| net::socket_with(family, SocketType::STREAM, SOCKET_FLAGS, None))?;
        // A listener passes this on to the sockets that it accepts.
        sockopt::set_tcp_nodelay(&socket, true)?;
        Ok(Self(socket))
    }

    /// Returns also the address with its port.
    pub(crate) fn listen(address: SocketAddr, only_ipv6: bool) -> Result<(Self, SocketAddr)> {
        let socket = Self::new(address)?;
        if only_ipv6 {
            sockopt::set_ipv6_v6only(&socket, true)?;
        }
        // The connections of an earlier server may be in TIME_WAIT.
        sockopt::set_socket_reuseaddr(&socket, true)?;
        net::bind(&socket, &address)?;
        ignore_silent_clients(socket.as_fd());
        net::listen(&socket, i32::MAX)?;
        net::getsockname(&socket)?.try_into().map(|bound| (socket, bound))
    }

    pub(crate) fn accept(&self) -> Result<(Self, SocketAddr)> {
        let mut peer = None;
        let socket = PrivateSocket::open(|| {
            let socket;
            (socket, peer) = net::acceptfrom_with(self, SOCKET_FLAGS)?;
            Ok(socket)
        })?;
        Ok((Self(socket), peer.ok_or(Errno::CONNABORTED)?.try_into()?))
    }

    /// A socket whose connection will leave from the IP address of `source`. The port is chosen with the peer in view, as
    /// for a socket that is not bound: one chosen now could serve no other connection, nor follow one in TIME_WAIT.
    pub(crate) fn leaving_from(mut source: SocketAddr) -> Result<Self> {
        let socket = Self::new(source)?;
        source.set_port(0);
        set_option(socket.as_fd(), libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
        net::bind(&socket, &source).map(|()| socket)
    }

    /// Starts to connect. Until that is done, the socket takes nothing.
    pub(crate) fn connect(peer: SocketAddr, source: Option<SocketAddr>) -> Result<Self> {
        let socket = source.map_or_else(|| Self::new(peer), Self::leaving_from)?;
        match net::connect(&socket, &peer) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(error) => Err(error),
        }
    }

    /// Returns how much the kernel took. If these are the `last` bytes, it keeps them for [`Self::end_output`].
    #[inline]
    pub(crate) fn write(&self, parts: &[Span<'_>], last: bool) -> Result<usize> {
        let (fd, flags) = (self.as_fd().as_raw_fd(), libc::MSG_NOSIGNAL | if last { libc::MSG_MORE } else { 0 });
        // SAFETY: spans are readable and laid out as `iovec`s.
        check(unsafe {
            match parts {
                [part] => libc::send(fd, part.start().cast(), part.len(), flags),
                _ => libc::sendmsg(fd, &message(parts), flags),
            }
        })
    }

    /// Returns how much came, which is zero at the end of the stream.
    #[inline]
    pub(crate) fn read(&self, destinations: &[Destination<'_>]) -> Result<usize> {
        let fd = self.as_fd().as_raw_fd();
        // SAFETY: destinations are writable and laid out as `iovec`s.
        check(unsafe {
            match destinations {
                [only] => libc::recv(fd, only.start().cast(), only.len(), 0),
                _ => libc::recvmsg(fd, &mut message(destinations), 0),
            }
        })
    }

    /// The error that has broken it, which the kernel gives only once.
    pub(crate) fn take_error(&self) -> Option<Errno> {
        sockopt::socket_error(self).ok()?.err()
    }

    /// Sends the end of the stream. If that fails the socket is broken, which its next read finds.
    pub(crate) fn end_output(&self) {
        let _ = net::shutdown(self, Shutdown::Write);
    }

    /// Ends both directions. What has arrived can still be read.
    pub(crate) fn abandon(&self) {
        let _ = net::shutdown(self, Shutdown::Both);
    }
}

impl AsFd for TcpSocket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Has the kernel keep a listener's clients until they have sent something.
pub(crate) fn ignore_silent_clients(listener: BorrowedFd<'_>) {
    set_option(listener, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, SILENT_CLIENT);
}

/// Has the kernel break an idle connection once its peer's host has been silent for `timeout`, in whole seconds and at
/// least two. It probes from half that time on, which also keeps the connection's entry in a NAT or a firewall.
pub(crate) fn set_keepalive(socket: BorrowedFd<'_>, timeout: Option<Duration>) {
    let set = || {
        if let Some(seconds) = timeout.map(|timeout| timeout.as_secs().clamp(2, LONGEST_KEEPALIVE)) {
            let (interval, probes) = ((seconds / 10).max(1), (seconds / 2).min(5));
            sockopt::set_tcp_keepidle(socket, Duration::from_secs(seconds - probes * interval))?;
            sockopt::set_tcp_keepintvl(socket, Duration::from_secs(interval))?;
            sockopt::set_tcp_keepcnt(socket, probes as u32)?;
        }
        sockopt::set_socket_keepalive(socket, timeout.is_some())
    };
    if let Err(error) = set() {
        tracing::warn!(%error, "the kernel will not notice if a peer's host vanishes");
    }
}

/// For how long the peer's host has left the bytes that wait in a socket unanswered, if any wait. The kernel sends no
/// keepalive meanwhile. `TCP_USER_TIMEOUT` would cover that, but it also ends a connection whose peer is only stopped.
pub(crate) fn unanswered_for(socket: BorrowedFd<'_>) -> Option<Duration> {
    let mut waiting: c_int = 0;
    // SAFETY: the call writes one number, or nothing if it fails.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut waiting) };
    let info = info_of(socket);
    // The probes of a full TCP window grow rare, so only those that went unanswered say anything.
    let is_unanswered = info.tcpi_retransmits != 0 || info.tcpi_probes > 1;
    (waiting != 0).then(|| Duration::from_millis(if is_unanswered { info.tcpi_last_ack_recv.into() } else { 0 }))
}

/// Whether it was the keepalive that broke a socket, for one whose error a library has taken.
pub(crate) fn keepalive_ran_out(socket: BorrowedFd<'_>) -> Result<bool> {
    let (info, interval) = (info_of(socket), sockopt::tcp_keepintvl(socket)?);
    let whole = sockopt::tcp_keepidle(socket)? + interval * sockopt::tcp_keepcnt(socket)?;
    // A reset in answer to the last probe comes a whole interval sooner.
    Ok(info.tcpi_probes != 0 && Duration::from_millis(info.tcpi_last_ack_recv.into()) + interval / 2 >= whole)
}

fn info_of(socket: BorrowedFd<'_>) -> libc::tcp_info {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the record holds only numbers, and the call writes no more than it is given. One that fails leaves zeros.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len);
        info
    }
}

/// For an option that only saves resources, so that a refusal does not matter.
fn set_option(socket: BorrowedFd<'_>, level: c_int, name: c_int, value: c_int) {
    // SAFETY: the value is readable for its length.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), size_of::<c_int>() as _) };
}

/// A header for a list of things that are laid out as `iovec`s.
fn message<T>(parts: &[T]) -> libc::msghdr {
    const { assert!(size_of::<T>() == size_of::<libc::iovec>()) };
    // SAFETY: it holds only numbers and pointers.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (parts.as_ptr().cast_mut().cast(), parts.len() as _);
    message
}
