//! The links on libfabric: `verbs`, `sock` and `ofi`.

mod connected;
mod devices;
mod packets;
mod quirks;
mod raw;
mod rdm;
mod rma;

use std::net::SocketAddr;

use connected::ConnectedLink;
use quirks::sockets;
use raw::Code;
use rdm::RdmLink;
use rustix::io::Errno;

use super::network::{Interface, Opened, Usage, address_error};
use crate::error::{Error, Result};
use crate::os::process::without_signals;
use crate::uri::Address;

/// The loaded libfabric.
#[derive(Clone, Debug)]
pub(crate) struct Library {
    pub(crate) version: (u16, u16),
    pub(crate) providers: Vec<String>,
}

/// The descriptors that opening a link may need at once.
const DESCRIPTORS: usize = 16;

/// Loads libfabric and describes it.
pub(crate) fn library() -> Result<Library> {
    sockets::check_room(DESCRIPTORS, "load libfabric")?;
    Ok(Library { version: raw::version()?, providers: raw::providers()? })
}

/// The installed providers that we could use and that offer us nothing, each with the reason.
pub(crate) fn unusable() -> Result<Vec<(String, String)>> {
    devices::unusable()
}

/// Lists what can be opened, the best default first.
pub(crate) fn interfaces() -> Result<Vec<Interface>> {
    sockets::check_room(DESCRIPTORS, "list the network devices")?;
    devices::list()
}

/// Opens a `verbs` or `sock` link on `socket`, which is one of those of `address`. The threads that a provider starts
/// meanwhile inherit a mask that blocks every signal.
pub(super) fn open_connected(socket: SocketAddr, address: &Address, usage: Usage) -> Result<Opened> {
    sockets::check_room(DESCRIPTORS, &format!("listen on {address}"))?;
    let (link, bound) = without_signals(|| ConnectedLink::open(address.transport(), socket, usage))?;
    Ok(Opened { link: Box::new(link), bound: address.at(bound), lacks_ipv4: false })
}

/// Opens an `ofi` link.
pub(super) fn open_connectionless(address: &Address, usage: Usage) -> Result<Opened> {
    let Address::Ofi { provider, address: place } = address else {
        return Err(Error::InvalidUri { uri: address.to_string(), reason: "libfabric has no link for it".into() });
    };
    sockets::check_room(DESCRIPTORS, &format!("listen on {address}"))?;
    let (link, bound) = without_signals(|| RdmLink::open(provider, place, address, usage))?;
    Ok(Opened { link: Box::new(link), bound, lacks_ipv4: false })
}

fn listen_error(address: &Address, code: Code) -> Error {
    let of_address = (1..256).contains(&code.0).then(|| address_error(address, Errno::from_raw_os_error(code.0)));
    of_address.flatten().unwrap_or_else(|| code.during(format!("listen on {address}")))
}
