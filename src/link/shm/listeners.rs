//! Where the link listens: at names, at socket files, and for peers of this host beside a network address.

use std::net::SocketAddr;

use rustix::io::Errno;

use super::Shm;
use super::control::LISTENER;
use super::socket::{UnixSocket, name_of};
use super::socket_file::SocketFile;
use crate::error::{Error, Result};
use crate::link::{Capabilities, Channel, Token};
use crate::os::local_socket::SocketName;
use crate::uri::Address;
use crate::{host, os};

pub(super) struct Listener {
    // First, so that the file goes before the socket closes.
    pub(super) file: Option<SocketFile>,
    pub(super) socket: UnixSocket,
}

impl Shm {
    /// Listens for those who dial `address`, which for a network address means those on this host.
    pub(in crate::link) fn listen(&mut self, address: &Address) -> Result<Address> {
        while *address == Address::Sm(String::new()) {
            // Containers have the same process ids, so the second number is random. It fits a C `int`.
            match self.listen(&Address::Sm(format!("{}/{}", std::process::id(), os::random()? >> 33))) {
                Err(Error::AddressInUse { .. }) => {}
                outcome => return outcome,
            }
        }
        let failed = |error| match error {
            Errno::ADDRINUSE => Error::AddressInUse { uri: address.to_string() },
            _ => Error::os(format!("listen on {address}"), error),
        };
        let socket = UnixSocket::new().map_err(failed)?;
        let file = match name_of(address) {
            SocketName::File(path) => Some(SocketFile::bind(&socket, &path)?),
            name => socket.bind(&name).map(|()| None).map_err(failed)?,
        };
        let listener = Listener { file, socket };
        listener.socket.listen().map_err(failed)?;
        self.watch(&listener.socket, LISTENER + self.listeners.len() as u64).map_err(failed)?;
        self.listeners.push(listener);
        Ok(address.clone())
    }

    /// Watches again the listeners that a lack of descriptors had us ignore.
    pub(super) fn watch_listeners(&self) -> rustix::io::Result<()> {
        self.listeners.iter().zip(LISTENER..).try_for_each(|(listener, key)| match self.watch(&listener.socket, key) {
            Err(Errno::EXIST) => Ok(()),
            outcome => outcome,
        })
    }

    /// Connects to the endpoint at a network address, if that is on this host, of our user, and listens here too.
    /// Otherwise says why not.
    pub(in crate::link) fn shortcut(
        &mut self,
        peer: &Address,
        token: Token,
    ) -> Result<(Channel, Capabilities), String> {
        let known = peer.known_sockets();
        let own: Vec<_> = known.iter().copied().filter(|&socket| host::is_own(socket)).collect();
        let mut names: Vec<_> = own.iter().flat_map(|&socket| bindings_of(socket)).map(|at| peer.at(at)).collect();
        if known.is_empty() {
            names.push(peer.clone());
        }
        for name in names {
            if let Some(index) = self.dial_if_ours(&name_of(&name), token)? {
                return Ok(self.channel(index));
            }
        }
        Err(match (known.is_empty(), own.is_empty()) {
            (true, _) => "no endpoint of this host that asked for same_host has that URI",
            (_, true) => "it is not on this host",
            _ => "it did not ask for same_host, or nobody is listening",
        }
        .into())
    }
}

/// The names under which a listener that answers on `socket`, which is this host's, can be found.
fn bindings_of(socket: SocketAddr) -> [SocketAddr; 2] {
    let socket = host::canonical(socket);
    [socket, SocketAddr::new(host::wildcard(socket.ip()), socket.port())]
}
