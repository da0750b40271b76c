//! URIs: the transports that they name, and the addresses that they parse to.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::str::FromStr;

use url::{Host, Url};

use crate::error::{Error, Result};

/// The longest URI, in bytes.
pub(crate) const MAX_URI: usize = 255;
/// The longest `sm` name: with our prefix it must fit a Unix socket's address.
const MAX_NAME: usize = 90;

/// A kind of link, named by a URI's scheme.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// `sm://NAME`: built-in shared memory.
    Sm,
    /// `tcp://HOST:PORT`: libfabric's `tcp` provider.
    Tcp,
    /// `verbs://HOST:PORT`: InfiniBand and RoCE.
    Verbs,
    /// `sock://HOST:PORT`: unreliable connections as UDP datagrams, and the rest as `tcp`.
    Sock,
    /// `ofi://PROVIDER/ADDRESS`: any libfabric provider with reliable datagram endpoints.
    Ofi,
}

impl Transport {
    pub(crate) const ALL: [Self; 5] = [Self::Sm, Self::Tcp, Self::Verbs, Self::Sock, Self::Ofi];

    /// The scheme of its URIs, such as `"tcp"`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sm => "sm",
            Self::Tcp => "tcp",
            Self::Verbs => "verbs",
            Self::Sock => "sock",
            Self::Ofi => "ofi",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Transport {
    type Err = Error;

    /// Reads a transport's name, in any letter case.
    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|transport| transport.name().eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
            Error::invalid(format!("unknown transport {name:?}: use {}", Self::ALL.map(Self::name).join(", ")))
        })
    }
}

/// A URI with its host resolved. It displays as that URI.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Address {
    /// An empty name asks for a free one.
    Sm(String),
    Socket(Transport, SocketAddr),
    /// The link alone knows what `address` means. An empty one asks for the provider's default.
    Ofi {
        provider: String,
        address: String,
    },
}

/// A URI that is well formed, but whose host may still be a name.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Parsed {
    Address(Address),
    Named(Transport, String, u16),
}

impl Address {
    /// Parses a URI and looks its host up, which may wait for a name server.
    pub(crate) fn resolve(uri: &str) -> Result<Self> {
        match parse(uri)? {
            Parsed::Address(address) => Ok(address),
            Parsed::Named(transport, host, port) => Ok(Self::Socket(transport, look_up(uri, &host, port)?)),
        }
    }

    /// A free address of this host from which this one can be reached.
    pub(crate) fn facing(&self) -> Result<Self> {
        let source = |peer: SocketAddr| {
            // Connecting a datagram socket sends nothing: it only asks the kernel for the route.
            let socket = UdpSocket::bind(if peer.is_ipv6() { "[::]:0" } else { "0.0.0.0:0" })
                .map_err(|error| Error::os(format!("find the route to {self}"), error))?;
            let local = socket.connect(peer).and_then(|()| socket.local_addr());
            let local =
                local.map_err(|error| Error::Unreachable { uri: self.to_string(), reason: error.to_string() })?;
            Ok::<_, Error>(SocketAddr::new(local.ip(), 0))
        };
        Ok(match self {
            Self::Sm(_) => Self::Sm(String::new()),
            Self::Socket(transport, peer) => Self::Socket(*transport, source(*peer)?),
            Self::Ofi { provider, address } => {
                let address = match Self::resolve(&format!("tcp://{address}")) {
                    Ok(Self::Socket(_, peer)) => source(peer)?.to_string(),
                    Err(Error::Unreachable { reason, .. }) => {
                        return Err(Error::Unreachable { uri: self.to_string(), reason });
                    }
                    // Not HOST:PORT, so the provider has addresses of its own.
                    _ => String::new(),
                };
                Self::Ofi { provider: provider.clone(), address }
            }
        })
    }

    pub(crate) fn transport(&self) -> Transport {
        match self {
            Self::Sm(_) => Transport::Sm,
            Self::Socket(transport, _) => *transport,
            Self::Ofi { .. } => Transport::Ofi,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sm(name) => write!(f, "sm://{name}"),
            Self::Socket(transport, socket) => write!(f, "{transport}://{socket}"),
            Self::Ofi { provider, address } => write!(f, "ofi://{provider}/{address}"),
        }
    }
}

/// Resolves a name, preferring IPv4 so that both ends of a connection choose alike.
pub(crate) fn look_up(uri: &str, host: &str, port: u16) -> Result<SocketAddr> {
    let unknown = |cause: String| Error::Unreachable {
        uri: uri.trim().into(),
        reason: format!("unknown host {host:?}: {cause}"),
    };
    let found = (host, port).to_socket_addrs().map_err(|error| unknown(error.to_string()))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| unknown("it has no address".into()))
}

pub(crate) fn parse(uri: &str) -> Result<Parsed> {
    // A URI read from a file may come with the file's byte-order mark.
    let text = uri.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    parse_trimmed(text).map_err(|reason| Error::InvalidUri { uri: uri.chars().take(MAX_URI).collect(), reason })
}

fn parse_trimmed(text: &str) -> Result<Parsed, String> {
    if text.len() > MAX_URI {
        return Err(format!("it is {} bytes long, over the limit of {MAX_URI}", text.len()));
    }
    let (scheme, rest) = text.split_once("://").ok_or("it has no scheme: write tcp://HOST:PORT or sm://NAME")?;
    if text.contains(|c: char| c.is_whitespace() || c.is_control()) {
        return Err("it has white space or a control character inside".into());
    }
    match scheme.parse().map_err(|error: Error| error.to_string())? {
        Transport::Sm if rest.len() > MAX_NAME => {
            Err(format!("the name is {} bytes long, over the limit of {MAX_NAME}", rest.len()))
        }
        Transport::Sm => Ok(Parsed::Address(Address::Sm(plain(rest, "/._-:@=,")?))),
        Transport::Ofi => {
            let (provider, address) = rest.split_once('/').unwrap_or((rest, ""));
            if provider.is_empty() {
                return Err("it names no provider: write ofi://PROVIDER/ADDRESS".into());
            }
            let (provider, address) = (plain(provider, ";_")?.to_ascii_lowercase(), plain(address, "/._-:[]%")?);
            Ok(Parsed::Address(Address::Ofi { provider, address }))
        }
        transport => parse_socket(transport, text),
    }
}

fn plain(text: &str, allowed: &str) -> Result<String, String> {
    match text.chars().find(|&c| !c.is_ascii_alphanumeric() && !allowed.contains(c)) {
        Some(c) => Err(format!("{c:?} is not allowed there: use ASCII letters, digits and any of {allowed}")),
        None => Ok(text.into()),
    }
}

fn parse_socket(transport: Transport, text: &str) -> Result<Parsed, String> {
    let form = format!("write {transport}://HOST:PORT, with an IPv6 address in brackets");
    let url = Url::parse(text).map_err(|error| format!("{error}: {form}"))?;
    let extras = !url.username().is_empty() || url.password().is_some() || url.query().or(url.fragment()).is_some();
    if extras || !matches!(url.path(), "" | "/") {
        return Err(format!("it has more than a host and a port: {form}"));
    }
    let port = url.port().ok_or_else(|| format!("it has no port: {form}"))?;
    let ip = match url.host().ok_or_else(|| format!("it has no host: {form}"))? {
        Host::Ipv4(ip) => ip.into(),
        Host::Ipv6(ip) => ip.into(),
        Host::Domain(name) => match name.parse() {
            Ok(ip) => ip,
            // The resolver would read 010.0.0.1 as octal and 10.1 as 10.0.0.1.
            Err(_) if name.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') => {
                return Err(format!("{name} is not an IPv4 address: write four numbers to 255, with no leading zeros"));
            }
            Err(_) => return Ok(Parsed::Named(transport, name.to_ascii_lowercase(), port)),
        },
    };
    Ok(Parsed::Address(Address::Socket(transport, SocketAddr::new(ip, port))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uri_as_people_type_it_reads_as_the_clean_one() {
        for (typed, clean) in [
            (" TCP://127.0.0.1:5555\r\n", "tcp://127.0.0.1:5555"),
            ("\u{feff}tcp://127.0.0.1:5555/", "tcp://127.0.0.1:5555"),
            ("tcp://LocalHost:1", "tcp://127.0.0.1:1"),
            ("Verbs://[0:0::1]:80", "verbs://[::1]:80"),
            ("\tSM://Name/1\u{a0}", "sm://Name/1"),
            ("ofi://TCP;ofi_rxm/127.0.0.1:1", "ofi://tcp;ofi_rxm/127.0.0.1:1"),
            ("ofi://shm", "ofi://shm/"),
        ] {
            assert_eq!(Address::resolve(typed).unwrap().to_string(), clean);
        }
    }

    #[test]
    fn a_bad_uri_is_refused_with_its_cause() {
        for (uri, cause) in [
            ("127.0.0.1:5555", "no scheme"),
            ("http://a:1", "unknown transport"),
            ("tcp://127.0.0.1", "no port"),
            ("tcp://127.0.0.1:65536", "port"),
            ("tcp://::1:80", "brackets"),
            ("tcp://127.0.0.010:1", "leading zeros"),
            ("tcp://user@host:1", "more than a host"),
            ("tcp://127.0.\n0.1:1", "white space"),
            ("sm://a+b", "'+'"),
            ("ofi:///x", "no provider"),
            (&format!("sm://{}", "a".repeat(91)), "limit of 90"),
            (&format!("tcp://{}:1", "a".repeat(300)), "limit of 255"),
        ] {
            let message = parse(uri).unwrap_err().to_string();
            assert!(message.contains(cause), "{uri}: {message}");
        }
    }
}
