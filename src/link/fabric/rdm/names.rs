//! The ADDRESS in `ofi://PROVIDER/ADDRESS`: `HOST:PORT`, a provider's own text, or else its bytes in hexadecimal.

use crate::error::{Error, Result};
use crate::link::fabric::raw::{self, Info, trimmed_name};
use crate::uri::{self, Address, HostPort, Parsed};

/// How a provider names its endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NameFormat {
    Socket,
    Text,
    Bytes,
}

impl NameFormat {
    pub(super) fn of(info: &Info) -> Self {
        match info.get().addr_format {
            _ if info.has_socket_names() => Self::Socket,
            libfabric_sys::FI_ADDR_STR => Self::Text,
            _ => Self::Bytes,
        }
    }

    pub(super) fn print(self, name: &[u8]) -> String {
        match (self, raw::socket_from_name(name)) {
            (Self::Socket, Some(socket)) => HostPort(socket).to_string(),
            (Self::Text, _) => String::from_utf8_lossy(trimmed_name(name)).into_owned(),
            _ => name[..trimmed_name(name).len().max(1)].iter().map(|byte| format!("{byte:02x}")).collect(),
        }
    }

    /// Reads `text`, which is the address in `uri`. A host's name is no address.
    pub(super) fn parse(self, text: &str, uri: &Address) -> Result<Vec<u8>> {
        let name = match self {
            _ if text.is_empty() => None,
            Self::Socket => match uri::host_and_port(text) {
                Some(Parsed::Address(Address::Socket(_, socket))) => Some(raw::socket_to_name(socket)),
                _ => None,
            },
            Self::Text => Some(text.into()),
            Self::Bytes => {
                let byte = |at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok();
                (0..text.len()).step_by(2).map(byte).collect()
            }
        };
        let reason = "it has no address of this provider: give the URI that the peer's endpoint prints";
        name.ok_or_else(|| Error::InvalidUri { uri: uri.to_string(), reason: reason.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_printed_name_reads_back_and_a_damaged_one_is_refused() {
        let uri = Address::Ofi { provider: "any".into(), address: String::new() };
        for (form, name, text) in [
            (NameFormat::Socket, raw::socket_to_name("[::1]:256".parse().unwrap()), "[::1]:256"),
            (NameFormat::Text, b"fi_shm://1:0:2\0".to_vec(), "fi_shm://1:0:2"),
            (NameFormat::Bytes, vec![0, 0xfe, 0x80, 0, 0], "00fe80"),
        ] {
            assert_eq!(form.print(&name), text);
            assert_eq!(trimmed_name(&form.parse(text, &uri).unwrap()), trimmed_name(&name));
        }
        for (form, text) in [
            (NameFormat::Socket, "127.0.0.1"),
            (NameFormat::Text, ""),
            (NameFormat::Bytes, "abc"),
            (NameFormat::Bytes, "zz"),
        ] {
            assert!(matches!(form.parse(text, &uri), Err(Error::InvalidUri { .. })), "{text}");
        }
    }
}
