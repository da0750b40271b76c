//! The Unix socket beside each pair of rings. It carries credentials, files, wake-ups and news of a close.

use rustix::net::{self, SendFlags};

use crate::os::local_socket::SocketName;
pub(super) use crate::os::local_socket::{Incoming, UnixSocket};
use crate::uri::Address;

/// The packets. Each is one of these words, whose digit is the version of the rings' layout.
pub(super) mod note {
    /// The first packet, with the file of the rings.
    pub const RINGS: [u8; 8] = *b"fbrings1";
    /// Comes with the file of the sender's allocated regions.
    pub const ARENA: [u8; 8] = *b"fbarena1";
    /// Comes with the file of the sender's board.
    pub const READY_BIT: [u8; 8] = *b"fbboard1";
    pub const WAKE: [u8; 8] = *b"fbwakeup";
    pub const WRONG_USER: [u8; 8] = *b"fbnouser";
    pub const EXHAUSTED: [u8; 8] = *b"fbnoroom";
}

/// Where the listener for an address is. For a network address, that is the one for peers on this host.
pub(super) fn name_of(address: &Address) -> SocketName {
    match address {
        Address::Ipc(path) => SocketName::File(path.clone()),
        Address::Sm(name) => SocketName::Abstract(format!("fabricci/sm/{name}")),
        network => SocketName::Abstract(format!("fabricci/net/{network}")),
    }
}

impl UnixSocket {
    /// If the socket is full, the peer has plenty to wake it. If it is closed, we hear of that anyway.
    #[cold]
    pub(super) fn wake_peer(&self) {
        let _ = net::send(self, &note::WAKE, SendFlags::NOSIGNAL);
    }
}
