//! The network links, on libfabric.

use super::Link;
use crate::error::{Error, Result};
use crate::uri::Address;

/// The settings of a network link.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    /// Our limit on a message. No frame that either end sends is larger than the greatest of this, the chunk
    /// and `MIN_FRAME`, plus `FRAME_OVERHEAD`.
    pub(crate) max_message: usize,
    /// The path MTU that datagrams must fit, if not the interface's.
    pub(crate) mtu: Option<usize>,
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
}

fn missing() -> Error {
    Error::Unavailable { what: "libfabric".into(), reason: "this build has no network links".into() }
}

/// Loads libfabric and describes it.
pub(crate) fn library() -> Result<Library> {
    Err(missing())
}

/// Lists what can be opened, the best default first.
pub(crate) fn interfaces() -> Result<Vec<Interface>> {
    Err(missing())
}

/// Listens on `address`, and returns the link with the address at which peers reach it.
pub(crate) fn open(_address: &Address, _settings: &Settings) -> Result<(Box<dyn Link>, Address)> {
    Err(missing())
}
