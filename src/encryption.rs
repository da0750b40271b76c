//! When an endpoint encrypts, and what a certificate says of a peer.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::error::{Error, Result};

/// Whether an endpoint with a [key](crate::Builder::key) or [certificates](crate::Builder::certificates) encrypts.
/// Shared memory needs no encryption, and is allowed with each of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Encryption {
    /// `tcp` is encrypted. `verbs`, `sock` and `ofi` cannot be, so there the key only keeps strangers from connecting.
    #[default]
    WherePossible,
    /// `tcp` is encrypted, and an endpoint that could send clear text on a network does not open.
    Required,
    /// The key only keeps strangers from connecting. On `tcp`, both ends must say so.
    Off,
}

impl FromStr for Encryption {
    type Err = Error;

    /// Reads `where_possible`, `required` or `off`, in any letter case, and with `-` for `_` too.
    fn from_str(name: &str) -> Result<Self> {
        match &*name.trim().to_ascii_lowercase().replace('-', "_") {
            "where_possible" => Ok(Self::WherePossible),
            "required" => Ok(Self::Required),
            "off" => Ok(Self::Off),
            _ => Err(Error::invalid(format!("unknown encryption {name:?}: use where_possible, required or off"))),
        }
    }
}

/// The PEM files of an endpoint that is known by a certificate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CertificateFiles {
    pub(crate) chain: PathBuf,
    pub(crate) private_key: PathBuf,
    pub(crate) authorities: PathBuf,
}

/// A peer's certificate, which one of our [authorities](crate::Builder::certificates) vouches for. The peer has proved that
/// it holds the private key.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Identity {
    pub(crate) names: Vec<String>,
    pub(crate) certificate: Vec<u8>,
}

impl Identity {
    /// The certificate's alternative names: its DNS names, and then its URIs. Its IP addresses and its subject's common
    /// name are not among them.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The whole certificate, in DER.
    pub fn certificate(&self) -> &[u8] {
        &self.certificate
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").field("names", &self.names).finish_non_exhaustive()
    }
}
