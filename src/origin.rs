//! Where a peer was observed to be.

use std::fmt;
use std::net::SocketAddr;

use crate::uri::HostPort;

/// The other end of a connection, as this host observed it and not as the peer states it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Origin {
    /// A network address. Behind NAT it is the router's.
    Address(SocketAddr),
    /// A process of this host, on shared memory.
    #[non_exhaustive]
    Process {
        /// Its id, unless it is in a pid namespace that ours does not contain.
        pid: Option<u32>,
        /// Its effective user id when it connected or began to listen.
        uid: u32,
        /// Its effective group id then.
        gid: u32,
    },
    /// The link cannot tell: on `ofi`, a packet's source is only what its sender states.
    #[default]
    Unknown,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(socket) => HostPort(*socket).fmt(f),
            Self::Process { pid: Some(pid), uid, .. } => write!(f, "process {pid} of user {uid}"),
            Self::Process { pid: None, uid, .. } => write!(f, "a process of user {uid} in another pid namespace"),
            Self::Unknown => f.write_str("an unknown origin"),
        }
    }
}
