//! The `--transport` flag, and the place that it stands for.

use std::str::FromStr;

use anyhow::{Result, ensure};
use fabricci::{Device, Transport};

use crate::common::place::{DEPLOYMENT_KEYS, Place, first_device};
use crate::common::uri;

/// The value of `--transport`.
#[derive(Clone, Debug)]
pub enum TransportChoice {
    Default,
    Named(Transport),
    /// `ofi://PROVIDER`, with or without an address.
    Provider(String),
}

impl FromStr for TransportChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_ascii_lowercase();
        match name.parse() {
            Ok(transport) => Ok(Self::Named(transport)),
            Err(_) if name == "default" => Ok(Self::Default),
            Err(_) if name.starts_with("ofi://") => Ok(Self::Provider(text.trim().into())),
            Err(error) => Err(format!("{error}, ofi://PROVIDER or default")),
        }
    }
}

impl TransportChoice {
    /// Where to listen so that other hosts can connect.
    pub fn place(&self) -> Result<Place> {
        let transport = match self {
            Self::Default => return Ok(Place::Default),
            Self::Provider(uri) => return Ok(Place::At(uri.clone())),
            Self::Named(Transport::Sm) => return Ok(Place::At("sm://".into())),
            Self::Named(transport) => *transport,
        };
        let device = first_device(transport)?;
        let is_deployed = device.settings().any(|(key, _)| DEPLOYMENT_KEYS.contains(&key));
        Ok(if is_deployed { Place::Configured(transport) } else { Place::At(device.uri()) })
    }

    /// Where the server of `--local` listens, or `None` for the default endpoint. A transport that runs over the
    /// kernel's sockets stays on loopback.
    pub fn local_uri(&self) -> Result<Option<String>> {
        let chosen = match self {
            Self::Default => return Ok(None),
            Self::Provider(uri) => uri.clone(),
            Self::Named(Transport::Sm) => "sm://".into(),
            Self::Named(transport @ (Transport::Tcp | Transport::Sock)) => format!("{transport}://127.0.0.1:0"),
            Self::Named(transport) => first_device(*transport)?.uri(),
        };
        let (prefix, address) = uri::split(&chosen);
        let provider = uri::provider(&chosen).unwrap_or_default().to_ascii_lowercase();
        let uses_sockets = matches!(provider.split(';').next(), Some("tcp" | "udp" | "net" | "sockets"));
        let user_gave_address = matches!(self, Self::Provider(_)) && !address.is_empty();
        Ok(Some(if uses_sockets && !user_gave_address { format!("{prefix}127.0.0.1:0") } else { chosen }))
    }
}

/// The URI of a free address on the same device.
pub fn free_beside(uri: &str) -> String {
    let (prefix, address) = uri::split(uri);
    // On `ofi`, an address may be the name of a device.
    let is_named = |device: &Device| device.uri().eq_ignore_ascii_case(&format!("{prefix}{address}"));
    let is_device = || prefix.starts_with("ofi://") && fabricci::devices().is_ok_and(|all| all.iter().any(is_named));
    uri::with_free_port(uri).unwrap_or_else(|| format!("{prefix}{}", if is_device() { address } else { "" }))
}

/// Refuses a URI whose scheme is not that of `--transport`.
pub fn check_agreement(uri: &str, choice: Option<&TransportChoice>) -> Result<()> {
    let transport = match choice {
        Some(TransportChoice::Named(transport)) => *transport,
        Some(TransportChoice::Provider(_)) => Transport::Ofi,
        Some(TransportChoice::Default) | None => return Ok(()),
    };
    let agrees = uri::transport_name(uri).is_none_or(|name| name.parse() == Ok(transport));
    ensure!(agrees, "--transport is {transport}, but the URI is {uri:?}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_place_beside_an_address_keeps_its_device() {
        for (uri, beside) in [
            (" TCP://[::1]:5555/\n", "tcp://[::1]:0"),
            ("sm://job:1", "sm://"),
            ("ofi://tcp;ofi_rxm/host:1", "ofi://tcp;ofi_rxm/host:0"),
            ("ofi://shm/name", "ofi://shm/"),
            ("ofi://shm/shm", "ofi://shm/shm"),
        ] {
            assert_eq!(free_beside(uri), beside);
        }
    }

    #[test]
    fn a_local_run_on_kernel_sockets_stays_on_loopback() {
        for (name, uri) in [
            ("tcp", "tcp://127.0.0.1:0"),
            ("Sock", "sock://127.0.0.1:0"),
            ("ofi://tcp;ofi_rxm", "ofi://tcp;ofi_rxm/127.0.0.1:0"),
            ("ofi://tcp/[::1]:0", "ofi://tcp/[::1]:0"),
            ("ofi://efa", "ofi://efa"),
        ] {
            assert_eq!(name.parse::<TransportChoice>().unwrap().local_uri().unwrap().as_deref(), Some(uri));
        }
    }
}
