//! The links on libfabric: `verbs` and `sock` in [`connected`], and `ofi` in [`rdm`].
//!
//! The two differ in how channels open and end. Both move bytes through a [`data_path`], which joins [`packets`] and
//! [`rma`]. [`raw`] wraps libfabric's objects, and [`quirks`] works around particular providers.

mod connected;
mod data_path;
mod devices;
mod packets;
mod quirks;
mod raw;
mod rdm;
mod rma;

use std::net::SocketAddr;

use connected::ConnectedLink;
pub(crate) use devices::unusable;
use quirks::sockets::check_free_descriptors;
use rdm::RdmLink;

use super::network::{Interface, LinkOptions, Opened};
use crate::error::{Error, Result};
use crate::os::process::without_signals;
use crate::uri::Address;

/// The loaded libfabric.
#[derive(Clone, Debug)]
pub(crate) struct Library {
    pub(crate) version: (u16, u16),
    pub(crate) providers: Vec<String>,
}

/// The descriptors that opening a link may need at once. Too few let a shortage pass for a lack of devices, and too many
/// refuse a link that would have opened.
const DESCRIPTORS: usize = 16;

/// Loads libfabric and describes it.
pub(crate) fn library() -> Result<Library> {
    check_free_descriptors(DESCRIPTORS, "load libfabric")?;
    Ok(Library { version: raw::version()?, providers: raw::providers()? })
}

/// Lists what can be opened, the best default first.
pub(crate) fn interfaces() -> Result<Vec<Interface>> {
    check_free_descriptors(DESCRIPTORS, "list the network devices")?;
    devices::list()
}

/// Opens a `verbs` or `sock` link on `socket`, which is one of those of `address`. The threads that a provider starts
/// meanwhile inherit a mask that blocks every signal.
pub(super) fn open_connected(socket: SocketAddr, address: &Address, options: LinkOptions) -> Result<Opened> {
    check_free_descriptors(DESCRIPTORS, &format!("listen on {address}"))?;
    let link = without_signals(|| ConnectedLink::open(address.transport(), socket, options))?;
    Ok(Opened { bound: address.at(link.bound), link: Box::new(link), lacks_ipv4: false })
}

/// Opens an `ofi` link.
pub(super) fn open_connectionless(address: &Address, options: LinkOptions) -> Result<Opened> {
    let Address::Ofi { provider, address: place } = address else {
        return Err(Error::InvalidUri { uri: address.to_string(), reason: "libfabric has no link for it".into() });
    };
    check_free_descriptors(DESCRIPTORS, &format!("listen on {address}"))?;
    let link = without_signals(|| RdmLink::open(provider, place, address, options))?;
    Ok(Opened { bound: link.address.clone(), link: Box::new(link), lacks_ipv4: false })
}
