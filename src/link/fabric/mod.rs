//! The network links, on libfabric.

mod aliases;
mod attempts;
mod buffers;
mod connected;
mod connectionless;
mod datagrams;
mod devices;
mod gate;
mod handover;
mod ledger;
mod lookups;
mod names;
mod neighbours;
mod notices;
mod packet;
mod pipes;
mod provider;
mod raw;
mod regions;
mod sockets;
mod streams;
#[cfg(test)]
mod tests;
mod transfers;
mod watch;

use connected::Connected;
use connectionless::Connectionless;
use raw::Code;

use super::Link;
use crate::error::{Error, Result};
use crate::uri::Address;

/// The settings of a network link.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    /// The path MTU that datagrams must fit, if not the interface's.
    pub(crate) mtu: Option<usize>,
}

/// How a link uses the address that it is opened on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    /// Nobody named the address, so connections need not leave from it.
    pub(crate) any_source: bool,
    /// Peers cannot open channels to it.
    pub(crate) dial_only: bool,
}

/// The loaded libfabric.
#[derive(Clone, Debug)]
pub(crate) struct Library {
    pub(crate) version: (u16, u16),
    pub(crate) providers: Vec<String>,
}

/// One transport on one network interface or adapter.
#[derive(Clone, Debug)]
pub(crate) struct Interface {
    /// The network interface's name, or the domain's where there is none.
    pub(crate) name: String,
    /// What to `open` to listen there on a free port.
    pub(crate) address: Address,
    pub(crate) provider: String,
    /// The provider's capabilities in lower case, such as `rma` and `hmem`.
    pub(crate) capabilities: Vec<&'static str>,
    pub(crate) up: bool,
    /// Bits a second.
    pub(crate) rate: Option<u64>,
    /// Domain, bus, device and function.
    pub(crate) pci: Option<[u32; 4]>,
    /// The limit on an unreliable message, where that is a datagram.
    pub(crate) max_datagram: Option<usize>,
    /// Whether the provider takes CUDA memory directly, or else why not.
    pub(crate) gpu_direct: Result<(), String>,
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

/// A new link.
pub(crate) struct Opened {
    pub(crate) link: Box<dyn Link>,
    pub(crate) bound: Address,
    /// Where peers reach it: `bound`, unless that stands for every interface.
    pub(crate) reachable: Address,
}

pub(crate) fn open(address: &Address, settings: &Settings, usage: Usage) -> Result<Opened> {
    sockets::check_room(DESCRIPTORS, &format!("listen on {address}"))?;
    match address {
        Address::Socket(transport, _) | Address::Several(transport, ..) => {
            let (link, bound) = Connected::open(*transport, devices::own(address.sockets()), settings, usage)?;
            Ok(Opened {
                link: Box::new(link),
                bound: address.at(bound),
                reachable: address.at(devices::reachable(bound)),
            })
        }
        Address::Ofi { provider, address: place } => {
            let (link, reachable) = Connectionless::open(provider, place, address, usage)?;
            Ok(Opened { link: Box::new(link), bound: reachable.clone(), reachable })
        }
        Address::Sm(_) | Address::Ipc(_) => {
            Err(Error::InvalidUri { uri: address.to_string(), reason: "libfabric has no link for it".into() })
        }
    }
}

fn listen_error(address: &Address, code: Code) -> Error {
    match code {
        Code(libc::EADDRINUSE) => Error::AddressInUse { uri: address.to_string() },
        Code(libc::EADDRNOTAVAIL) => {
            Error::InvalidUri { uri: address.to_string(), reason: "no interface of this host has that address".into() }
        }
        code => code.during(format!("listen on {address}")),
    }
}

fn wrong_family(on_ipv4: bool) -> String {
    let (ours, theirs) = if on_ipv4 { ("IPv4", "IPv6") } else { ("IPv6", "IPv4") };
    format!("this endpoint is on {ours}: bind one to an {theirs} address")
}

/// Says why a link that listens on `ours` cannot reach `peer`.
fn wrong_peer(ours: &Address, peer: &Address) -> Error {
    let reason = match (ours, peer) {
        (Address::Socket(transport, from), _) if *transport == peer.transport() => wrong_family(from.is_ipv4()),
        (Address::Ofi { provider, .. }, Address::Ofi { provider: wanted, .. }) => {
            format!("this endpoint is on the provider {provider}: bind one to ofi://{wanted}/")
        }
        _ => format!("this endpoint is on {}: bind one to a {}:// URI", ours.transport(), peer.transport()),
    };
    Error::InvalidUri { uri: peer.to_string(), reason }
}
