//! URIs: the transports that they name, and the addresses that they parse to.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::str::FromStr;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use url::{Host, Url};

use crate::error::{Error, Result};
use crate::host;

/// The longest URI, in bytes.
pub(crate) const MAX_URI: usize = 255;
/// The longest `sm` name: with our prefix it must fit a Unix socket's address.
const MAX_NAME: usize = 90;
/// The longest path that a Unix socket's address holds.
const MAX_PATH: usize = 107;
/// What an `ipc` URI spells as `%XX`, besides all that is not ASCII.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

/// The host that stands for every interface, in both families. An empty one does too.
const EVERY_INTERFACE: &str = "*";
pub(crate) const EVERY_INTERFACE_IS_FOR_BINDING: &str =
    "a host of * or none is only for binding: give an address or a name that peers can reach";

/// A kind of link, named by a URI's scheme.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// `sm://NAME` and `ipc:///PATH`: built-in shared memory.
    Sm,
    /// `tcp://HOST:PORT`: plain TCP sockets.
    Tcp,
    /// `verbs://HOST:PORT`: InfiniBand and RoCE.
    Verbs,
    /// `sock://HOST:PORT`: unreliable connections as UDP datagrams, and the rest by libfabric's `tcp` provider.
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
    /// The absolute path of a socket file, through which shared memory is found.
    Ipc(String),
    Socket(Transport, SocketAddr),
    /// A host's name that has more than one address. They all have the URI's port. On `tcp` it may have just one, since a
    /// certificate is checked against the name.
    Several(Transport, String, Vec<SocketAddr>),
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

impl Parsed {
    pub(crate) fn transport(&self) -> Transport {
        match self {
            Self::Address(address) => address.transport(),
            Self::Named(transport, ..) => *transport,
        }
    }

    /// Refuses what only `bind` can take.
    pub(crate) fn dialable(self) -> Result<Self, String> {
        match &self {
            Self::Address(Address::Sm(name)) if name.is_empty() => Err("it has no name".into()),
            Self::Address(Address::Ofi { address, .. }) if address.is_empty() => Err("it has no address".into()),
            Self::Address(Address::Socket(_, socket)) if socket.ip().is_unspecified() => {
                Err(format!("{} is only for binding: give an address or a name that peers can reach", socket.ip()))
            }
            Self::Address(address) if address.is_every_interface() => Err(EVERY_INTERFACE_IS_FOR_BINDING.into()),
            _ => Ok(self),
        }
    }
}

impl fmt::Display for Parsed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Named(transport, name, port) => write!(f, "{transport}://{name}:{port}"),
        }
    }
}

impl Address {
    /// Parses a URI and looks its host up, which may wait for a name server.
    pub(crate) fn resolve(uri: &str) -> Result<Self> {
        match parse(uri)? {
            Parsed::Address(address) => Ok(address),
            Parsed::Named(transport, name, port) => match host::look_up(&name, port) {
                Ok(sockets) if sockets.len() == 1 && transport != Transport::Tcp => {
                    Ok(Self::Socket(transport, sockets[0]))
                }
                Ok(sockets) => Ok(Self::Several(transport, name, sockets)),
                Err(reason) => Err(Error::Unreachable { uri: uri.trim().into(), reason }),
            },
        }
    }

    /// Its IP addresses, in the order in which to try them. An `ofi` address is the link's to read, and gives none.
    pub(crate) fn sockets(&self) -> &[SocketAddr] {
        match self {
            Self::Socket(_, socket) => std::slice::from_ref(socket),
            Self::Several(_, _, sockets) => sockets,
            Self::Sm(_) | Self::Ipc(_) | Self::Ofi { .. } => &[],
        }
    }

    pub(crate) fn is_every_interface(&self) -> bool {
        matches!(self, Self::Several(_, name, _) if name == EVERY_INTERFACE)
    }

    /// Like `sockets`, with those of an `ofi` address that need no name server.
    pub(crate) fn known_sockets(&self) -> Vec<SocketAddr> {
        let Self::Ofi { address, .. } = self else { return self.sockets().into() };
        match host_and_port(address) {
            Some(Parsed::Address(address)) => address.sockets().into(),
            Some(Parsed::Named(_, name, port)) if name == "localhost" => {
                vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]
            }
            _ => Vec::new(),
        }
    }

    /// The address of the same kind at `socket`.
    pub(crate) fn at(&self, socket: SocketAddr) -> Self {
        match self {
            Self::Ofi { provider, .. } => {
                Self::Ofi { provider: provider.clone(), address: HostPort(socket).to_string() }
            }
            _ => Self::Socket(self.transport(), socket),
        }
    }

    /// Whether the two have one transport and, on `ofi`, one provider.
    pub(crate) fn is_same_kind(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Ofi { provider, .. }, Self::Ofi { provider: theirs, .. }) => provider == theirs,
            _ => self.transport() == other.transport(),
        }
    }

    /// A free address of this host from which this one can be reached.
    pub(crate) fn facing(&self) -> Result<Self> {
        let unreachable = |reason| Error::Unreachable { uri: self.to_string(), reason };
        let source = |peers: &[SocketAddr]| {
            let sources = peers.iter().map(|&peer| host::source_towards(peer));
            sources.reduce(Result::or).expect("a host has an address").map_err(|error| {
                match Error::os(format!("find the route to {self}"), error) {
                    Error::System { reason, .. } => unreachable(reason),
                    exhausted => exhausted,
                }
            })
        };
        Ok(match self {
            Self::Sm(_) | Self::Ipc(_) => Self::Sm(String::new()),
            Self::Socket(transport, _) | Self::Several(transport, ..) => {
                Self::Socket(*transport, source(self.sockets())?)
            }
            Self::Ofi { provider, address } => {
                let address = match Self::resolve(&format!("tcp://{address}")) {
                    Ok(peer) => HostPort(source(peer.sockets())?).to_string(),
                    Err(Error::Unreachable { reason, .. }) => return Err(unreachable(reason)),
                    // Not HOST:PORT, so the provider has addresses of its own.
                    Err(_) => String::new(),
                };
                Self::Ofi { provider: provider.clone(), address }
            }
        })
    }

    pub(crate) fn transport(&self) -> Transport {
        match self {
            Self::Sm(_) | Self::Ipc(_) => Transport::Sm,
            Self::Socket(transport, _) | Self::Several(transport, ..) => *transport,
            Self::Ofi { .. } => Transport::Ofi,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sm(name) => write!(f, "sm://{name}"),
            Self::Ipc(path) => write!(f, "ipc://{}", utf8_percent_encode(path, ESCAPED)),
            Self::Socket(transport, socket) => write!(f, "{transport}://{}", HostPort(*socket)),
            Self::Several(transport, _, sockets) if sockets.len() == 1 && !self.is_every_interface() => {
                Self::Socket(*transport, sockets[0]).fmt(f)
            }
            Self::Several(transport, name, sockets) => write!(f, "{transport}://{name}:{}", sockets[0].port()),
            Self::Ofi { provider, address } => write!(f, "ofi://{provider}/{address}"),
        }
    }
}

/// Displays as `HOST:PORT`. A zone goes by its interface's name, which is likelier than its number to suit another host.
pub(crate) struct HostPort(pub(crate) SocketAddr);

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let SocketAddr::V6(socket) = self.0
            && socket.scope_id() != 0
            && let Some(zone) =
                host::interface_name(socket.scope_id()).filter(|name| check_characters(name, "._-").is_ok())
        {
            return write!(f, "[{}%{zone}]:{}", socket.ip(), socket.port());
        }
        self.0.fmt(f)
    }
}

pub(crate) fn parse(uri: &str) -> Result<Parsed> {
    // A URI read from a file may come with the file's byte-order mark.
    let text = uri.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    parse_trimmed(text).map_err(|reason| Error::InvalidUri { uri: uri.chars().take(MAX_URI).collect(), reason })
}

/// Reads the address of an `ofi` URI, if it has the form `HOST:PORT`.
pub(crate) fn host_and_port(text: &str) -> Option<Parsed> {
    parse(&format!("tcp://{text}")).ok()
}

pub(crate) fn parse_trimmed(text: &str) -> Result<Parsed, String> {
    if text.len() > MAX_URI {
        return Err(format!("it is {} bytes long, over the limit of {MAX_URI}", text.len()));
    }
    let (scheme, rest) = text.split_once("://").ok_or("it has no scheme: write tcp://HOST:PORT or sm://NAME")?;
    if text.contains(|c: char| c.is_whitespace() || c.is_control()) {
        return Err("it has white space or a control character inside".into());
    }
    if scheme.eq_ignore_ascii_case("ipc") {
        let path = percent_decode_str(rest).decode_utf8().map_err(|_| "the path is not UTF-8")?;
        return socket_file(&path).map(Parsed::Address);
    }
    match scheme.parse().map_err(|error| format!("{error}, or ipc for a socket file"))? {
        Transport::Sm if rest.len() > MAX_NAME => {
            Err(format!("the name is {} bytes long, over the limit of {MAX_NAME}", rest.len()))
        }
        Transport::Sm => Ok(Parsed::Address(Address::Sm(check_characters(rest, "/._-:@=,")?))),
        Transport::Ofi => {
            let (provider, address) = rest.split_once('/').unwrap_or((rest, ""));
            if provider.is_empty() {
                return Err("it names no provider: write ofi://PROVIDER/ADDRESS".into());
            }
            let (provider, address) =
                (check_characters(provider, ";_")?.to_ascii_lowercase(), check_characters(address, "/._-:[]%")?);
            Ok(Parsed::Address(Address::Ofi { provider, address }))
        }
        transport => parse_socket(transport, text),
    }
}

/// The address of the socket file at `path`.
pub(crate) fn socket_file(path: &str) -> Result<Address, String> {
    let address = Address::Ipc(path.into());
    if !path.starts_with('/') {
        Err("the path must be absolute, as in ipc:///run/name/socket".into())
    } else if path.ends_with('/') {
        Err("the path names a directory: add the socket file's name".into())
    } else if path.contains(char::is_control) {
        Err("the path has a control character".into())
    } else if path.len() > MAX_PATH {
        Err(format!("the path is {} bytes long, over the kernel's limit of {MAX_PATH} for a socket", path.len()))
    } else if address.to_string().len() > MAX_URI {
        Err(format!("with its escapes the URI is over the limit of {MAX_URI} bytes"))
    } else {
        Ok(address)
    }
}

/// Joins an address, the zone that followed it after a `%`, and a port. Only a link-local address needs a zone.
pub(crate) fn zoned(ip: IpAddr, zone: Option<&str>, port: u16) -> Result<SocketAddr, String> {
    let index = |zone: &str| {
        host::interface_index(zone).or_else(|| zone.parse().ok().filter(|&index| host::interface_name(index).is_some()))
    };
    let needs_zone = |ip: Ipv6Addr| ip.is_unicast_link_local();
    match (ip, zone) {
        (IpAddr::V4(_), Some(_)) => Err("an IPv4 address has no zone".into()),
        (IpAddr::V6(ip), Some(zone)) => {
            // In a strict URI the `%` is itself escaped, as `%25`.
            let index = index(zone).or_else(|| index(zone.strip_prefix("25")?));
            let index = index.ok_or_else(|| format!("the zone {zone:?} is no interface of this host"))?;
            Ok(SocketAddrV6::new(ip, port, 0, if needs_zone(ip) { index } else { 0 }).into())
        }
        (IpAddr::V6(ip), None) if needs_zone(ip) => {
            Err(format!("a link-local address needs the interface that it is on, as in {ip}%eth0"))
        }
        (ip, None) => Ok(SocketAddr::new(ip, port)),
    }
}

/// Refuses any character but ASCII letters, digits and the `allowed` ones.
fn check_characters(text: &str, allowed: &str) -> Result<String, String> {
    match text.chars().find(|&c| !c.is_ascii_alphanumeric() && !allowed.contains(c)) {
        Some(c) => Err(format!("{c:?} is not allowed there: use ASCII letters, digits and any of {allowed}")),
        None => Ok(text.into()),
    }
}

fn parse_socket(transport: Transport, text: &str) -> Result<Parsed, String> {
    let form = format!("write {transport}://HOST:PORT, with an IPv6 address in brackets");
    // As ZeroMQ's users write them, `*` is any port, and `*` or nothing is every interface.
    let text = text.strip_suffix(":*").map_or_else(|| text.into(), |start| format!("{start}:0"));
    let text = text.replacen("://:", "://*:", usize::from(!text.contains("://::")));
    // The parser of URLs knows no zones.
    let zoned_parts = text.split_once('%').filter(|(start, _)| start.contains('['));
    let (text, zone) = match zoned_parts.and_then(|(start, rest)| Some((start, rest.split_once(']')?))) {
        Some((start, (zone, end))) => (format!("{start}]{end}"), Some(zone)),
        None => (text.clone(), None),
    };
    let url = Url::parse(&text).map_err(|error| format!("{error}: {form}"))?;
    let extras = !url.username().is_empty() || url.password().is_some() || url.query().or(url.fragment()).is_some();
    if extras || !matches!(url.path(), "" | "/") {
        return Err(format!("it has more than a host and a port: {form}"));
    }
    let port = url.port().ok_or_else(|| format!("it has no port: {form}"))?;
    let ip = match url.host().ok_or_else(|| format!("it has no host: {form}"))? {
        Host::Ipv4(ip) => ip.into(),
        Host::Ipv6(ip) => ip.into(),
        Host::Domain(EVERY_INTERFACE) => {
            let wildcards = vec![(Ipv4Addr::UNSPECIFIED, port).into(), (Ipv6Addr::UNSPECIFIED, port).into()];
            return Ok(Parsed::Address(Address::Several(transport, EVERY_INTERFACE.into(), wildcards)));
        }
        Host::Domain(name) => match name.parse() {
            Ok(ip) => ip,
            // The resolver would read 010.0.0.1 as octal and 10.1 as 10.0.0.1.
            Err(_) if name.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') => {
                return Err(format!("{name} is not an IPv4 address: write four numbers to 255, with no leading zeros"));
            }
            Err(_) => return Ok(Parsed::Named(transport, name.to_ascii_lowercase(), port)),
        },
    };
    Ok(Parsed::Address(Address::Socket(transport, zoned(ip, zone, port)?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uri_as_people_type_it_reads_as_the_clean_one() {
        for (typed, clean) in [
            (" TCP://127.0.0.1:5555\r\n", "tcp://127.0.0.1:5555"),
            ("\u{feff}tcp://127.0.0.1:5555/", "tcp://127.0.0.1:5555"),
            ("tcp://[FE80::2%lo]:1", "tcp://[fe80::2%lo]:1"),
            ("tcp://[fe80::2%25lo]:1", "tcp://[fe80::2%lo]:1"),
            ("tcp://[fe80::2%1]:1", "tcp://[fe80::2%lo]:1"),
            ("IPC:///run/Caf\u{e9}%20%41/s\n", "ipc:///run/Caf%C3%A9%20A/s"),
            ("Verbs://[0:0::1]:80", "verbs://[::1]:80"),
            ("\tSM://Name/1\u{a0}", "sm://Name/1"),
            ("ofi://TCP;ofi_rxm/127.0.0.1:1", "ofi://tcp;ofi_rxm/127.0.0.1:1"),
            ("ofi://shm", "ofi://shm/"),
            ("tcp://:5555", "tcp://*:5555"),
            ("TCP://*:*", "tcp://*:0"),
            ("tcp://127.0.0.1:*", "tcp://127.0.0.1:0"),
        ] {
            assert_eq!(Address::resolve(typed).unwrap().to_string(), clean);
        }
        assert_eq!(Address::resolve("tcp://LocalHost:1").unwrap().sockets()[0].to_string(), "127.0.0.1:1");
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
            ("tcp://[fe80::2]:1", "as in fe80::2%eth0"),
            ("tcp://[fe80::2%none7]:1", "\"none7\" is no interface"),
            ("tcp://[fe80::2%]:1", "is no interface"),
            ("ipc://run/socket", "must be absolute"),
            ("ipc://", "must be absolute"),
            ("ipc:///run/", "names a directory"),
            ("ipc:///run/a%00b", "control character"),
            ("ipc:///run/%ff", "not UTF-8"),
            (&format!("ipc:///{}", "a".repeat(107)), "limit of 107"),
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
