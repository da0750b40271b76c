//! The devices that an endpoint can be opened on.

use crate::error::{Error, Result};
use crate::link::{fabric, shm};
use crate::protocol::DEFAULT_MAX_MESSAGE;
use crate::uri::{Address, Transport};

/// One transport on one interface or adapter, or shared memory.
#[derive(Clone, Debug)]
pub struct Device {
    name: String,
    /// Where an endpoint listens unless told otherwise.
    pub(crate) address: Address,
    pub(crate) max_message: usize,
    pub(crate) mtu: Option<usize>,
    interface: Option<fabric::Interface>,
}

impl Device {
    pub(crate) fn shared_memory() -> Self {
        let address = Address::Sm(String::new());
        Self { name: "sm".into(), address, max_message: DEFAULT_MAX_MESSAGE, mtu: None, interface: None }
    }

    fn network(interface: fabric::Interface) -> Self {
        let (name, address) = (interface.name.clone(), interface.address.clone());
        Self { name, address, max_message: DEFAULT_MAX_MESSAGE, mtu: None, interface: Some(interface) }
    }

    /// The network interface's name, or `sm`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its transport.
    pub fn transport(&self) -> Transport {
        self.address.transport()
    }

    /// The URI that an endpoint on it binds. Port 0 or an empty name stands for a free one.
    pub fn uri(&self) -> String {
        self.address.to_string()
    }

    /// The libfabric provider behind it. Shared memory has none.
    pub fn provider(&self) -> Option<&str> {
        Some(&self.interface.as_ref()?.provider)
    }

    /// What it can do, as libfabric's capability names in lower case, such as `msg`, `rma` and `hmem`.
    pub fn capabilities(&self) -> &[&'static str] {
        self.interface.as_ref().map_or(&["msg", "rma"], |interface| &interface.capabilities)
    }

    /// Whether it can carry traffic.
    pub fn is_up(&self) -> bool {
        self.interface.as_ref().is_none_or(|interface| interface.up)
    }

    /// The largest message that every kind of connection on it carries, in bytes.
    pub fn max_send_size(&self) -> usize {
        let datagram = self.interface.as_ref().and_then(|interface| interface.max_datagram);
        datagram.map_or(self.max_message, |limit| limit.min(self.max_message))
    }

    /// Its speed in bits a second, if known.
    pub fn rate(&self) -> Option<u64> {
        self.interface.as_ref()?.rate
    }

    /// Its PCI domain, bus, device and function, if known.
    pub fn pci(&self) -> Option<[u32; 4]> {
        self.interface.as_ref()?.pci
    }
}

/// Lists the devices, the default first. Without libfabric there is only `sm`: [`libfabric`] says why.
///
/// ```
/// for device in fabricci::devices()? {
///     println!("{} {}", device.name(), device.uri());
/// }
/// # Ok::<_, fabricci::Error>(())
/// ```
pub fn devices() -> Result<Vec<Device>> {
    let interfaces = match fabric::interfaces() {
        Err(error @ Error::Unavailable { .. }) => {
            tracing::info!(%error, "only shared memory is available");
            Vec::new()
        }
        other => other?,
    };
    Ok(interfaces.into_iter().map(Device::network).chain([Device::shared_memory()]).collect())
}

/// The libfabric that this process uses.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Libfabric {
    /// Its major and minor version.
    pub version: (u16, u16),
    /// The providers that work on this machine.
    pub providers: Vec<String>,
}

/// Loads libfabric and describes it.
///
/// # Errors
/// [`Error::Unavailable`], naming the package to install.
pub fn libfabric() -> Result<Libfabric> {
    fabric::library().map(|library| Libfabric { version: library.version, providers: library.providers })
}

/// Checks that the kernel lets this process copy between processes. If not, same-host RMA on registered memory
/// still works, with one more copy.
pub fn cross_process_copy() -> Result<()> {
    shm::probe_process_copy()
}
