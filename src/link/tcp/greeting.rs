//! The bytes with which each end of a socket begins, before its frames or before TLS.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::Error;
use crate::versions::Versions;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct TcpGreeting {
    versions: Versions,
    /// The sender's [`Protection`], and a bit for each optional addition that it knows. Unknown bits are ignored.
    features: U64,
}

pub(super) const OURS: TcpGreeting = TcpGreeting { versions: Versions::OURS, features: U64::ZERO };

/// What follows a greeting. Each number is its feature bits. The two ends must agree, so there is nothing to negotiate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Protection {
    /// Frames follow. This is also what the greeting inside TLS says.
    None = 0,
    Key = 1,
    Certificates = 3,
}

impl TcpGreeting {
    #[cfg(feature = "tls")]
    pub(super) fn before_tls(protection: Protection) -> Self {
        Self { features: (protection as u64).into(), ..OURS }
    }

    fn protection(&self) -> Protection {
        match self.features.get() & 3 {
            1 => Protection::Key,
            3 => Protection::Certificates,
            _ => Protection::None,
        }
    }
}

/// Why a client and a server whose protections differ cannot talk.
pub(super) fn explain_protections(client: Protection, server: Protection) -> &'static str {
    match (client, server) {
        (_, Protection::Certificates) => "the server asks for a certificate, and the client has none",
        (Protection::Certificates, _) => "the client has a certificate, and the server has none",
        (_, Protection::Key) => "the server asks for a key and encrypts, and the client has none or has encryption off",
        _ => "the client has a key and encrypts, and the server has none or has encryption off",
    }
}

/// How a request to connect by libfabric's tcp provider begins: its version and its type.
const LIBFABRIC_REQUEST: [u8; 2] = [3, 0];

/// Why a peer's first bytes are no greeting that we can answer with frames.
#[derive(Debug, PartialEq)]
pub(crate) enum Mismatch {
    Version(Error),
    Protection {
        ours: Protection,
        theirs: Protection,
    },
    /// They are libfabric's, which carries `sock`, and carried `tcp` in release 0.1.
    Libfabric,
    Stranger,
}

/// Gives what follows the greeting, or `None` if more of it must come. Each part is judged as soon as it is there, since
/// another version's greeting may be shorter, and a stranger may say no more.
pub(super) fn read(bytes: &[u8], ours: Protection) -> Result<Option<&[u8]>, Mismatch> {
    if bytes.len() >= LIBFABRIC_REQUEST.len() && !Versions::could_begin_with(bytes) {
        return Err(if bytes.starts_with(&LIBFABRIC_REQUEST) { Mismatch::Libfabric } else { Mismatch::Stranger });
    }
    let Ok((versions, _)) = Versions::read_from_prefix(bytes) else { return Ok(None) };
    versions.check().map_err(Mismatch::Version)?;
    let Ok((greeting, rest)) = TcpGreeting::read_from_prefix(bytes) else { return Ok(None) };
    match greeting.protection() {
        theirs if theirs == ours => Ok(Some(rest)),
        theirs => Err(Mismatch::Protection { ours, theirs }),
    }
}
