//! The settings that say whom an endpoint talks to, and whether it encrypts.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::config::{self, Deployment};
use crate::device::Device;
use crate::encryption::{CertificateFiles, Encryption};
use crate::error::{Error, Result};
use crate::key::Key;
use crate::link::tcp::Tls;
use crate::protocol::Settings;
use crate::uri::{Address, Transport};

/// What the program has set. The device's section gives the rest.
#[derive(Clone, Debug, Default)]
pub(super) struct Security {
    pub(super) key: Option<Result<Key>>,
    pub(super) second_key: Option<Result<Key>>,
    pub(super) certificates: Option<CertificateFiles>,
    pub(super) encryption: Option<Encryption>,
}

impl Security {
    /// Reads the files, and gives the keys to `settings`. Returns the TLS for those of the `addresses` that are `tcp`.
    pub(super) fn apply(
        &self,
        device: Option<&Device>,
        addresses: &[Address],
        settings: &mut Settings,
    ) -> Result<Option<Arc<Tls>>> {
        let no_section = Deployment::default();
        let section = device.map_or(&no_section, |device| &device.deployment);
        let in_section =
            |error| blame("CCI_CONFIG", &format!("section [{}]: ", device.map_or("", Device::name)), error);
        let read = |own: &Option<Result<Key>>, file: &Option<PathBuf>| {
            own.clone().or_else(|| Some(Key::from_file(file.as_ref()?).map_err(in_section))).transpose()
        };
        let certificates = self.certificates.clone().or_else(|| section.certificates());
        settings.has_certificates = certificates.is_some();
        settings.second_key = read(&self.second_key, &section.second_key_file)?;
        settings.key = match read(&self.key, &section.key_file)? {
            None if certificates.is_none() => config::default_key_file().as_deref().map(default_key).transpose()?,
            key => key,
        };
        let encryption = self.encryption.or(section.encryption).unwrap_or_default();
        check(encryption, addresses, settings)?;

        let has_tcp = addresses.iter().any(|address| address.transport() == Transport::Tcp);
        match certificates {
            Some(files) if self.certificates.is_none() => Tls::new(Some(&files)).map(Some).map_err(in_section),
            Some(files) => Tls::new(Some(&files)).map(Some),
            None => {
                (has_tcp && settings.key.is_some() && encryption != Encryption::Off).then(|| Tls::new(None)).transpose()
            }
        }
    }
}

fn default_key(path: &Path) -> Result<Key> {
    Key::from_file(path).map_err(|error| blame(config::KEY_FILE, "", error))
}

/// Says which variable named a file that cannot be used. A shortage of descriptors is not the variable's fault.
fn blame(variable: &str, place: &str, error: Error) -> Error {
    match error {
        Error::InvalidArgument { reason } => {
            Error::Config { origin: variable.into(), reason: format!("{place}{reason}") }
        }
        other => other,
    }
}

/// Refuses settings that would protect less than they seem to.
fn check(encryption: Encryption, addresses: &[Address], settings: &Settings) -> Result<()> {
    let (has_key, has_certificates) = (settings.key.is_some(), settings.has_certificates);
    if settings.second_key.is_some() && !has_key {
        return Err(Error::invalid("the endpoint has a second key and no first: give it a key too"));
    }
    if has_certificates && encryption == Encryption::Off {
        return Err(Error::invalid("certificates need encryption, which is off: drop one of the two settings"));
    }
    for address in addresses {
        let transport = address.transport();
        let reason = match (transport, encryption) {
            (Transport::Sm, _) | (_, Encryption::Off) => continue,
            (Transport::Tcp, Encryption::Required) if !has_key && !has_certificates => {
                return Err(Error::invalid("encryption is required, and needs a key or certificates: give one"));
            }
            (Transport::Tcp, _) => continue,
            (_, Encryption::Required) => format!("encryption is required, and {transport} cannot encrypt: use tcp"),
            _ if has_key => {
                tracing::warn!(%address, "{transport} cannot encrypt, so the key only keeps strangers from connecting");
                continue;
            }
            _ if has_certificates => {
                format!("{transport} cannot check certificates, and would admit anybody: use tcp, or add a key")
            }
            _ => continue,
        };
        return Err(Error::InvalidUri { uri: address.to_string(), reason });
    }
    Ok(())
}
