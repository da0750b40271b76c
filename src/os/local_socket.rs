//! Unix sockets that carry 8-byte notes, each perhaps with a file.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::forks::PrivateSocket;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(crate) struct UnixSocket(PrivateSocket);

pub(crate) enum Incoming {
    Note([u8; 8], Option<OwnedFd>),
    Nothing,
    Closed,
}

/// Where a socket listens.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum SocketName {
    /// It is known in one network namespace, and leaves nothing behind after a kill.
    Abstract(String),
    File(String),
}

impl SocketName {
    fn address(&self) -> Result<SocketAddrUnix> {
        match self {
            Self::Abstract(name) => SocketAddrUnix::new_abstract_name(name.as_bytes()),
            Self::File(path) => SocketAddrUnix::new(path),
        }
    }
}

impl UnixSocket {
    pub(crate) fn new() -> Result<Self> {
        PrivateSocket::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)).map(Self)
    }

    pub(crate) fn bind(&self, name: &SocketName) -> Result<()> {
        net::bind(self, &name.address()?)
    }

    pub(crate) fn listen(&self) -> Result<()> {
        net::listen(self, i32::MAX)
    }

    /// Succeeds or fails at once. `AGAIN` means that the listener's queue is full.
    pub(crate) fn connect(&self, name: &SocketName) -> Result<()> {
        net::connect(self, &name.address()?)
    }

    pub(crate) fn accept(&self) -> Result<Self> {
        PrivateSocket::open(|| net::accept_with(self, FLAGS)).map(Self)
    }

    pub(crate) fn send(&self, note: [u8; 8], file: Option<BorrowedFd<'_>>) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        net::sendmsg(self, &[IoSlice::new(&note)], &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    pub(crate) fn receive(&self) -> Incoming {
        let (mut note, mut space) = ([0; 8], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        match net::recvmsg(self, &mut [IoSliceMut::new(&mut note)], &mut control, RecvFlags::CMSG_CLOEXEC) {
            Ok(message) if message.bytes != 0 => {}
            // A reset is reported once, ahead of the packets that still wait.
            Err(Errno::CONNRESET) => return self.receive(),
            Err(Errno::AGAIN | Errno::INTR) => return Incoming::Nothing,
            _ => return Incoming::Closed,
        }
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        Incoming::Note(note, file)
    }
}

impl AsFd for UnixSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
