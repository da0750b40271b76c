//! The bytes with which each end of a socket begins, before its frames.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::Error;
use crate::versions::Versions;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct TcpGreeting {
    versions: Versions,
    /// A bit for each optional addition to the link that the sender knows. None is defined, and any is ignored.
    features: U64,
}

pub(super) const OURS: TcpGreeting = TcpGreeting { versions: Versions::OURS, features: U64::ZERO };

/// How a request to connect by libfabric's tcp provider begins: its version and its type.
const LIBFABRIC_REQUEST: [u8; 2] = [3, 0];

/// Why a peer's first bytes are no greeting that we can answer with frames.
#[derive(Debug, PartialEq)]
pub(crate) enum Mismatch {
    Version(Error),
    /// They are libfabric's, which carries `sock`, and carried `tcp` in release 0.1.
    Libfabric,
    Stranger,
}

/// Gives what follows the greeting, or `None` if more of it must come. Each part is judged as soon as it is there, since
/// another version's greeting may be shorter, and a stranger may say no more.
pub(super) fn read(bytes: &[u8]) -> Result<Option<&[u8]>, Mismatch> {
    if bytes.len() >= LIBFABRIC_REQUEST.len() && !Versions::could_begin_with(bytes) {
        return Err(if bytes.starts_with(&LIBFABRIC_REQUEST) { Mismatch::Libfabric } else { Mismatch::Stranger });
    }
    let Ok((versions, _)) = Versions::read_from_prefix(bytes) else { return Ok(None) };
    versions.check().map_err(Mismatch::Version)?;
    Ok(bytes.get(size_of::<TcpGreeting>()..))
}
