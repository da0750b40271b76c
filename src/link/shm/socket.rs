//! The Unix socket beside each pair of rings. It carries credentials, files, wake-ups and news of a close.
//!
//! Names are abstract, so nothing is left behind after a kill.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType,
};

/// The packets. Each is one of these words, whose digit is the version of the rings' layout.
pub(super) mod note {
    /// The first packet, with the file of the rings.
    pub const RINGS: [u8; 8] = *b"fbrings1";
    /// Comes with the file of the sender's allocated regions.
    pub const ARENA: [u8; 8] = *b"fbarena1";
    /// Comes with the file of the sender's board.
    pub const BOARD: [u8; 8] = *b"fbboard1";
    pub const WAKE: [u8; 8] = *b"fbwakeup";
    pub const WRONG_USER: [u8; 8] = *b"fbnouser";
    pub const EXHAUSTED: [u8; 8] = *b"fbnoroom";
}

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) struct Socket(OwnedFd);

pub(super) enum Received {
    Note([u8; 8], Option<OwnedFd>),
    Nothing,
    Closed,
}

fn address(name: &str) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("fabricci/{name}").as_bytes())
}

impl Socket {
    pub(super) fn new() -> Result<Self> {
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).map(Self)
    }

    pub(super) fn listen(name: &str) -> Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket, &address(name)?)?;
        net::listen(&socket, i32::MAX)?;
        Ok(socket)
    }

    /// Succeeds or fails at once. `AGAIN` means that the listener's queue is full.
    pub(super) fn connect(&self, name: &str) -> Result<()> {
        net::connect(self, &address(name)?)
    }

    pub(super) fn accept(&self) -> Result<Self> {
        net::accept_with(self, FLAGS).map(Self)
    }

    pub(super) fn send(&self, note: [u8; 8], file: Option<BorrowedFd<'_>>) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        net::sendmsg(self, &[IoSlice::new(&note)], &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    /// If the socket is full, the peer has plenty to wake it. If it is closed, we hear of that anyway.
    #[cold]
    pub(super) fn wake_peer(&self) {
        let _ = net::send(self, &note::WAKE, SendFlags::NOSIGNAL);
    }

    pub(super) fn receive(&self) -> Received {
        let (mut note, mut space) = ([0; 8], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        match net::recvmsg(self, &mut [IoSliceMut::new(&mut note)], &mut control, RecvFlags::CMSG_CLOEXEC) {
            Ok(message) if message.bytes != 0 => {}
            // A reset is reported once, ahead of the packets that still wait.
            Err(Errno::CONNRESET) => return self.receive(),
            Err(Errno::AGAIN | Errno::INTR) => return Received::Nothing,
            _ => return Received::Closed,
        }
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        Received::Note(note, file)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // A forked child may hold the socket too, and then closing alone would tell the peer nothing.
        let _ = net::shutdown(&self.0, Shutdown::Both);
    }
}
