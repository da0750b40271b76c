//! Where an endpoint is opened.

use anyhow::{Result, anyhow};
use fabricci::{Builder, Device, Endpoint, Transport};
use serde::{Deserialize, Serialize};

/// The keys of a configuration file that say where a device's endpoints are found, and who may connect.
pub const DEPLOYMENT_KEYS: [&str; 9] = [
    "advertise",
    "ipc",
    "key_file",
    "second_key_file",
    "certificate_chain",
    "private_key",
    "authorities",
    "encryption",
    "same_host",
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Place {
    /// Where `Endpoint::new` opens.
    Default,
    At(String),
    /// The address from which the peer with this URI can be reached.
    Facing(String),
    /// The first device of this transport, with its deployment settings. It is never sent to another process.
    #[serde(skip)]
    Configured(Transport),
}

impl Place {
    pub fn open(&self, builder: Builder) -> Result<Endpoint> {
        Ok(match self {
            Self::Default => builder.open()?,
            Self::At(uri) => builder.bind(uri)?,
            Self::Facing(peer) => builder.facing(peer)?,
            Self::Configured(transport) => builder.device(&first_device(*transport)?).open()?,
        })
    }
}

pub fn first_device(transport: Transport) -> Result<Device> {
    let providers = fabricci::libfabric()?.providers.join(", ");
    let device = fabricci::devices()?.into_iter().find(|device| device.transport() == transport && device.is_up());
    device.ok_or_else(|| anyhow!("no {transport} device is up, and the providers are {providers}: see `fabricci info`"))
}
