//! The Unix socket beside each pair of rings. It carries credentials, files, wake-ups and news of a close.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketType,
};

use crate::os::forks::{PrivateSocket, SOCKET_FLAGS};
use crate::uri::Address;

/// Each packet is one of these words. The digit is the version of the rings' layout.
pub(super) mod note {
    /// The first packet, with the file of the rings.
    pub const RINGS: [u8; 8] = *b"fbrings1";
    /// Comes with a file of the sender's allocated regions, or with none to withdraw the last.
    pub const ARENA: [u8; 8] = *b"fbarena1";
    /// Comes with the file of the sender's ready bitmap.
    pub const READY_BITMAP: [u8; 8] = *b"fbboard1";
    /// Comes with the file of the sender's spill area, and asks the receiver what it can pull from.
    pub const SPILL_AREA: [u8; 8] = *b"fbspill1";
    pub const WAKE: [u8; 8] = *b"fbwakeup";
    pub const WRONG_USER: [u8; 8] = *b"fbnouser";
    pub const EXHAUSTED: [u8; 8] = *b"fbnoroom";
}

/// Where the listener for `address` is. For a network address, that is the listener for peers on this host.
/// An abstract name is known in one network namespace, and leaves nothing behind after a kill.
fn name_of(address: &Address) -> Result<SocketAddrUnix> {
    match address {
        Address::Ipc(path) => SocketAddrUnix::new(path),
        Address::Sm(name) => SocketAddrUnix::new_abstract_name(format!("fabricci/sm/{name}").as_bytes()),
        network => SocketAddrUnix::new_abstract_name(format!("fabricci/net/{network}").as_bytes()),
    }
}

pub(super) fn open() -> Result<PrivateSocket> {
    PrivateSocket::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SOCKET_FLAGS, None))
}

pub(super) fn bind(socket: &PrivateSocket, address: &Address) -> Result<()> {
    net::bind(socket, &name_of(address)?)
}

/// Succeeds or fails at once. `AGAIN` means that the listener's queue is full.
pub(super) fn connect(socket: &PrivateSocket, address: &Address) -> Result<()> {
    net::connect(socket, &name_of(address)?)
}

pub(super) fn send(socket: impl AsFd, note: [u8; 8], file: Option<BorrowedFd<'_>>) -> Result<()> {
    if file.is_none() {
        return net::send(socket, &note, SendFlags::NOSIGNAL).map(drop);
    }
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    net::sendmsg(socket, &[IoSlice::new(&note)], &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// The next note and its file. `AGAIN` and `INTR` mean that there is none, and any other error that the socket has closed.
pub(super) fn receive(socket: &PrivateSocket) -> Result<([u8; 8], Option<OwnedFd>)> {
    let (mut note, mut space) = ([0; 8], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    match net::recvmsg(socket, &mut [IoSliceMut::new(&mut note)], &mut control, RecvFlags::CMSG_CLOEXEC) {
        Ok(message) if message.bytes != 0 => {}
        // A reset is reported once, ahead of the packets that still wait.
        Err(Errno::CONNRESET) => return receive(socket),
        outcome => return outcome.and(Err(Errno::PIPE)),
    }
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((note, file))
}
