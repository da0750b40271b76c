//! Where an endpoint is opened, worked out from a transport's name or the peer's URI.

use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use fabricci::{Builder, Device, Endpoint, Transport};

use crate::info::DEPLOYMENT;

/// The value of `--transport`.
#[derive(Clone, Debug)]
pub enum TransportChoice {
    Default,
    Named(Transport),
    /// `ofi://PROVIDER`, with or without an address.
    Provider(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    Default,
    At(String),
    /// The first device of this transport, with its section's key and other deployment settings.
    Configured(Transport),
    /// Wherever this peer can be reached from.
    Facing(String),
}

impl Default for TransportChoice {
    fn default() -> Self {
        Self::Named(Transport::Sm)
    }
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
    /// Where other hosts can reach it.
    pub fn place(&self) -> Result<Place> {
        let transport = match self {
            Self::Default => return Ok(Place::Default),
            Self::Provider(uri) => return Ok(Place::At(uri.clone())),
            Self::Named(Transport::Sm) => return Ok(Place::At("sm://".into())),
            Self::Named(transport) => *transport,
        };
        let device = first_device(transport)?;
        let is_deployed = device.settings().any(|(key, _)| DEPLOYMENT.contains(&key));
        Ok(if is_deployed { Place::Configured(transport) } else { Place::At(device.uri()) })
    }

    /// Where this host can reach it: on loopback, if it runs over the kernel's sockets.
    pub fn local_place(&self) -> Result<Place> {
        if let Self::Named(transport @ (Transport::Tcp | Transport::Sock)) = self {
            return Ok(Place::At(format!("{transport}://127.0.0.1:0")));
        }
        let place = match self.place()? {
            Place::Configured(transport) => Place::At(first_device(transport)?.uri()),
            place => place,
        };
        let Place::At(uri) = &place else { return Ok(place) };
        let (prefix, address) = split(uri);
        let provider = prefix.to_ascii_lowercase();
        let core = provider.strip_prefix("ofi://").and_then(|name| name.split([';', '/']).next());
        let addressed = matches!(self, Self::Provider(_)) && !address.is_empty();
        if matches!(core, Some("tcp" | "udp" | "net" | "sockets")) && !addressed {
            return Ok(Place::At(format!("{prefix}127.0.0.1:0")));
        }
        Ok(place)
    }
}

impl Place {
    pub fn open(&self, builder: Builder) -> Result<Endpoint> {
        Ok(match self {
            Self::Default => builder.open()?,
            Self::At(uri) => builder.bind(uri)?,
            Self::Configured(transport) => builder.device(&first_device(*transport)?).open()?,
            Self::Facing(peer) => builder.facing(peer)?,
        })
    }

    /// A free address on the same device.
    pub fn beside(&self) -> Self {
        match self {
            Self::At(uri) => Self::At(free_beside(uri)),
            other => other.clone(),
        }
    }
}

pub fn first_device(transport: Transport) -> Result<Device> {
    let providers = fabricci::libfabric()?.providers.join(", ");
    let device = fabricci::devices()?.into_iter().find(|device| device.transport() == transport && device.is_up());
    device.ok_or_else(|| anyhow!("no {transport} device is up, and the providers are {providers}: see `fabricci info`"))
}

/// The URI of a free address on the same device.
pub fn free_beside(uri: &str) -> String {
    let (prefix, address) = split(uri);
    if let Some((host, _)) = host_and_port(&prefix, address) {
        return format!("{prefix}{host}:0");
    }
    // On `ofi`, an address may be the name of a device.
    let named = format!("{prefix}{address}");
    let is_device = || fabricci::devices().is_ok_and(|all| all.iter().any(|it| it.uri().eq_ignore_ascii_case(&named)));
    if prefix.starts_with("ofi://") && is_device() { named } else { prefix }
}

pub fn is_file(uri: &str) -> bool {
    split(uri).0 == "ipc://"
}

/// The address that both sides can work out for a run's endpoint number `index`: a later port, or a numbered name.
pub fn following(uri: &str, index: usize) -> Result<String> {
    let (prefix, address) = split(uri);
    let Some((host, port)) = host_and_port(&prefix, address) else {
        return Ok(format!("{prefix}{address}.{}", index + 1));
    };
    let port = u16::try_from(usize::from(port) + index + 1).ok();
    Ok(format!("{prefix}{host}:{}", port.with_context(|| format!("too few ports follow {uri} for the run"))?))
}

/// Refuses a URI whose scheme is not that of `--transport`.
pub fn check_agreement(uri: &str, choice: Option<&TransportChoice>) -> Result<()> {
    let transport = match choice {
        Some(TransportChoice::Named(transport)) => *transport,
        Some(TransportChoice::Provider(_)) => Transport::Ofi,
        Some(TransportChoice::Default) | None => return Ok(()),
    };
    let named = uri.split_once("://").map(|(scheme, _)| if is_file(uri) { "sm" } else { scheme });
    let agrees = named.is_none_or(|name| name.parse() == Ok(transport));
    ensure!(agrees, "--transport is {transport}, but the URI is {uri:?}");
    Ok(())
}

/// Gives `uri` the host of `server`: a server on all interfaces may print one that the client cannot reach.
pub fn by_way_of(server: &str, uri: &str) -> String {
    let ((known_prefix, known), (prefix, address)) = (split(server), split(uri));
    match (host_and_port(&known_prefix, known), host_and_port(&prefix, address)) {
        (Some((host, _)), Some((_, port))) => format!("{prefix}{host}:{port}"),
        _ => uri.into(),
    }
}

/// Splits a URI into `SCHEME://` or `ofi://PROVIDER/`, and the address.
fn split(uri: &str) -> (String, &str) {
    let uri = uri.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    match uri.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("ofi") => {
            let (provider, address) = rest.split_once('/').unwrap_or((rest, ""));
            (format!("ofi://{provider}/"), address)
        }
        Some((scheme, rest)) => (format!("{}://", scheme.to_ascii_lowercase()), rest),
        None => (uri.into(), ""),
    }
}

fn host_and_port<'a>(prefix: &str, address: &'a str) -> Option<(&'a str, u16)> {
    let (host, port) =
        address.trim_end_matches('/').rsplit_once(':').filter(|_| !["sm://", "ipc://"].contains(&prefix))?;
    Some((host, port.parse().ok()?))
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
            assert_eq!(Place::At(uri.into()).beside(), Place::At(beside.into()));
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
            assert_eq!(name.parse::<TransportChoice>().unwrap().local_place().unwrap(), Place::At(uri.into()));
        }
    }

    #[test]
    fn a_run_is_reached_through_the_host_that_the_user_named() {
        assert_eq!(by_way_of("tcp://fast:5555", "tcp://192.0.2.1:7"), "tcp://fast:7");
        assert_eq!(by_way_of("sm://a:1", "sm://b:2"), "sm://b:2");
    }
}
