//! What the network links have in common: how they are listed, opened and addressed.

use std::net::SocketAddr;

use rustix::io::Errno;

use super::Link;
use crate::error::Error;
use crate::uri::Address;

/// One transport on one network interface or adapter.
#[derive(Clone, Debug)]
pub(crate) struct Interface {
    /// The network interface's name, or libfabric's name for the domain where there is none.
    pub(crate) name: String,
    /// What to open to listen there on a free port.
    pub(crate) address: Address,
    /// libfabric's provider, if the transport has one.
    pub(crate) provider: Option<String>,
    /// libfabric's names for what it can do, in lower case, such as `rma` and `hmem`.
    pub(crate) capabilities: Vec<&'static str>,
    pub(crate) up: bool,
    /// Bits a second.
    pub(crate) rate: Option<u64>,
    /// Domain, bus, device and function.
    pub(crate) pci: Option<[u32; 4]>,
    /// The limit on an unreliable message, where that is a datagram.
    pub(crate) max_datagram: Option<usize>,
    /// Whether it takes CUDA memory directly, or else why not.
    pub(crate) gpu_direct: Result<(), String>,
}

/// How a link uses the address that it is opened on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LinkOptions {
    /// Nobody named the address, so connections need not leave from it.
    pub(crate) any_source: bool,
    /// Peers cannot open channels to it.
    pub(crate) dial_only: bool,
    /// The address is `[::]`, and stands for `0.0.0.0` too.
    pub(crate) needs_ipv4: bool,
    /// The path MTU that datagrams must fit, if not the interface's.
    pub(crate) mtu: Option<usize>,
    /// The most sockets that a `tcp` channel may use. It always has one.
    pub(crate) flows: usize,
}

/// A new link.
pub(crate) struct Opened {
    pub(crate) link: Box<dyn Link>,
    pub(crate) bound: Address,
    /// It is bound to `[::]`, and has left IPv4 to whoever had that port first.
    pub(crate) lacks_ipv4: bool,
}

/// The error for a bind that failed, if the cause is in the address.
pub(super) fn address_error(address: &Address, error: Errno) -> Option<Error> {
    let uri = address.to_string();
    match error {
        Errno::ADDRINUSE => Some(Error::AddressInUse { uri }),
        Errno::ADDRNOTAVAIL => {
            Some(Error::InvalidUri { uri, reason: "no interface of this host has that address".into() })
        }
        _ => None,
    }
}

/// Whether a connection to `peer` from a link on `bound` must leave from that address. A loopback address could not be
/// the source of packets to another host.
pub(super) fn keeps_source(bound: SocketAddr, peer: SocketAddr) -> bool {
    !bound.ip().is_loopback() || peer.ip().is_loopback()
}

pub(super) fn wrong_family(on_ipv4: bool) -> String {
    let (ours, theirs) = if on_ipv4 { ("IPv4", "IPv6") } else { ("IPv6", "IPv4") };
    format!("this endpoint is on {ours}: bind one to an {theirs} address")
}

/// Says why a link that listens on `ours` cannot reach `peer`.
pub(super) fn wrong_peer(ours: &Address, peer: &Address) -> Error {
    let reason = match (ours, peer) {
        (Address::Socket(transport, from), _) if *transport == peer.transport() => wrong_family(from.is_ipv4()),
        (Address::Ofi { provider, .. }, Address::Ofi { provider: wanted, .. }) => {
            format!("this endpoint is on the provider {provider}: bind one to ofi://{wanted}/")
        }
        _ => format!("this endpoint is on {}: bind one to a {}:// URI", ours.transport(), peer.transport()),
    };
    Error::InvalidUri { uri: peer.to_string(), reason }
}
