//! A socket that is encrypted or not. Either way its reads and writes behave alike, but for [`WireRead`].

use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;

use super::reader::WireRead;
use super::tls::Session;
use crate::link::Secured;
use crate::memory::{Destination, Span};
use crate::os::tcp::TcpSocket;

/// The length of the buffer that a link lends to the calls of its encrypted sockets, and so the most that one read takes
/// from the kernel. More leaves the cache before it is decrypted, and less takes more system calls.
pub(super) const TLS_BUFFER_LEN: usize = 128 << 10;

pub(super) struct Socket {
    /// Private, so that nothing writes past the session.
    tcp: TcpSocket,
    pub(super) session: Option<Box<Session>>,
}

impl Socket {
    pub(super) fn new(tcp: TcpSocket, session: Option<Session>) -> Self {
        Self { tcp, session: session.map(Box::new) }
    }

    #[inline]
    pub(super) fn is_handshaking(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.is_handshaking())
    }

    /// See [`Session::handshake`]. Until that has succeeded, nothing may be read, and a write takes nothing.
    pub(super) fn handshake(&mut self, buffer: &mut [u8]) -> Result<Secured, Errno> {
        self.session.as_mut().expect("it is handshaking").handshake(&self.tcp, buffer)
    }

    /// See [`TcpSocket::read`].
    #[inline]
    pub(super) fn read(&mut self, destinations: &mut [Destination<'_>], buffer: &mut [u8]) -> Result<usize, Errno> {
        match &mut self.session {
            None => self.tcp.read(destinations),
            Some(session) => session.read(&self.tcp, destinations, buffer),
        }
    }

    /// Ask after each step of the handshake and each read. With no session, it tells of nothing.
    #[inline]
    pub(super) fn take_wire_read(&mut self) -> WireRead {
        self.session.as_mut().map_or_else(WireRead::default, |session| session.take_wire_read())
    }

    /// See [`TcpSocket::write`]. The next write must begin with the bytes that this one did not take.
    #[inline]
    pub(super) fn write(&mut self, parts: &[Span<'_>], last: bool, buffer: &mut [u8]) -> Result<usize, Errno> {
        match &mut self.session {
            None => self.tcp.write(parts, last),
            Some(session) => session.write(&self.tcp, parts, last, buffer),
        }
    }

    pub(super) fn is_encrypted(&self) -> bool {
        self.session.is_some()
    }

    pub(super) fn take_error(&self) -> Option<Errno> {
        self.tcp.take_error()
    }

    pub(super) fn end_output(&self) {
        self.tcp.end_output();
    }

    pub(super) fn abandon(&self) {
        self.tcp.abandon();
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.tcp.as_fd()
    }
}
