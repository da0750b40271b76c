//! The library's one error type, and the reasons that a connection ends or an RMA fails.

use std::io;
use std::ops::RangeInclusive;

/// The result of a call into this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused or an operation failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The connection holds as much as it may, and nothing was sent. One
    /// [`Writable`](crate::Event::Writable) event follows when there is room.
    #[error("the connection is full: take events, and try again after Writable")]
    Full,
    /// A message, connect payload or reject reason is over its limit.
    #[error("the {what} is {size} bytes, over the limit of {limit}{}", setting_for(what))]
    #[non_exhaustive]
    TooLarge {
        /// What was too large.
        what: &'static str,
        /// Its size in bytes.
        size: usize,
        /// The most that is allowed.
        limit: usize,
    },
    /// The text is no URI that this endpoint can use.
    #[error("cannot use the URI {uri:?}: {reason}")]
    #[non_exhaustive]
    InvalidUri {
        /// The text as given.
        uri: String,
        /// What is wrong with it.
        reason: String,
    },
    /// An argument or a setting makes no sense.
    #[error("{reason}")]
    #[non_exhaustive]
    InvalidArgument {
        /// What is wrong with it.
        reason: String,
    },
    /// The configuration is wrong.
    #[error("{origin}: {reason}")]
    #[non_exhaustive]
    Config {
        /// The file or the environment variable.
        origin: String,
        /// The section or line, and the cause.
        reason: String,
    },
    /// This machine lacks libfabric, a provider, a device or a GPU's driver.
    #[error("{what} is not available: {reason}")]
    #[non_exhaustive]
    Unavailable {
        /// What is missing.
        what: String,
        /// Why, and what to do.
        reason: String,
    },
    /// Something else listens on the address.
    #[error("cannot listen on {uri}: address in use")]
    #[non_exhaustive]
    AddressInUse {
        /// The address.
        uri: String,
    },
    /// No endpoint could be reached: the host is unknown, nobody listens, or it does not admit us.
    #[error("cannot reach {uri}: {reason}")]
    #[non_exhaustive]
    Unreachable {
        /// The address.
        uri: String,
        /// The cause.
        reason: String,
    },
    /// The peer's program rejected the connect request.
    #[error("the peer rejected the connection{}", quote(reason))]
    #[non_exhaustive]
    Rejected {
        /// The bytes that it gave as its reason, if any.
        reason: Vec<u8>,
    },
    /// The two ends differ in their [key](crate::Builder::key) or in whether they encrypt, or one refused the other's
    /// [certificate](crate::Builder::certificates).
    #[error("cannot authenticate with {uri}: {reason}")]
    #[non_exhaustive]
    Authentication {
        /// The address.
        uri: String,
        /// Which it is.
        reason: String,
    },
    /// The two ends share no protocol version.
    #[error("we speak protocol versions {ours:?} and the peer speaks {theirs:?}: upgrade the older end")]
    #[non_exhaustive]
    Incompatible {
        /// The versions that this end speaks.
        ours: RangeInclusive<u16>,
        /// The versions that the peer speaks.
        theirs: RangeInclusive<u16>,
    },
    /// The connect timeout, the send timeout or the peer timeout ran out.
    #[error("timed out waiting for the peer")]
    TimedOut,
    /// The connection has ended.
    #[error("the connection has ended")]
    Disconnected,
    /// An RMA failed its checks.
    #[error("RMA failed: {0}")]
    Rma(RmaFault),
    /// Descriptors, memory or a table ran out. The endpoint works again once some are free.
    #[error("cannot {action}: {reason}")]
    #[non_exhaustive]
    Exhausted {
        /// What was being done.
        action: String,
        /// What ran out, and the limit to raise.
        reason: String,
    },
    /// The endpoint was dropped, or the process is exiting.
    #[error("the endpoint is closed")]
    Closed,
    /// The object belongs to the process that this one was forked from.
    #[error("the endpoint belongs to the parent process: open a new one after fork")]
    Forked,
    /// The kernel, libfabric or a GPU's driver refused a call.
    #[error("cannot {action}: {reason}")]
    #[non_exhaustive]
    System {
        /// What was being done.
        action: String,
        /// The cause.
        reason: String,
    },
    /// An attempt to take a message from an [`Inbox`](crate::Inbox) found none.
    #[error("no message has come yet")]
    Empty,
    /// One of many pages or ranges is wrong, so nothing was done with any of them.
    #[error("piece {index} {reason}")]
    #[non_exhaustive]
    Piece {
        /// Its place in its list.
        index: usize,
        /// What is wrong with it.
        reason: String,
    },
    /// [Closing](crate::Endpoint::close) gave up on peers that had stopped answering, or taking what was sent.
    #[error(
        "closed with {operations} of its sends undelivered: a peer left, died, stopped answering or stopped reading"
    )]
    #[non_exhaustive]
    Undelivered {
        /// How many sends and RMAs are not known to have arrived.
        operations: u64,
    },
    /// No further request to connect can come, after [`stop_listening`](crate::Endpoint::stop_listening).
    #[error("the endpoint has stopped listening")]
    NotListening,
    /// The next message does not fit the buffer that was given for it, and is still the next.
    #[error("the message is {needed} bytes, and the buffer holds {size}: the message waits for a larger one")]
    #[non_exhaustive]
    BufferTooSmall {
        /// The message's length.
        needed: usize,
        /// The buffer's length.
        size: usize,
    },
}

/// The check that an RMA failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum RmaFault {
    /// The peer has no region with this handle.
    #[error("the peer has no such region: the handle is stale, damaged or another endpoint's")]
    Handle,
    /// The peer's region does not allow this direction.
    #[error("the peer's region does not allow this access")]
    Access,
    /// The range reaches past the end of the peer's region.
    #[error("the range is out of the bounds of the peer's region")]
    Range,
    /// The local region was deregistered while the operation used it.
    #[error("the local region was deregistered")]
    Deregistered,
    /// The operation was fenced behind one that failed.
    #[error("it was fenced behind an RMA that failed")]
    Fenced,
    /// The link could not move the bytes, or memory that maps a file could not take or give them.
    #[error("the bytes could not be moved: the link failed, or the memory maps a file that is short or on a full disk")]
    Transfer,
    /// A copy to or from the local region's GPU failed.
    #[error("a copy to or from our GPU failed: the log has the driver's error")]
    GpuCopy,
    /// The same for the peer's region.
    #[error("a copy to or from the peer's GPU failed: the peer's log has the driver's error")]
    PeerGpuCopy,
    /// The program [took its buffer back](crate::Operation::recall) before all the bytes had moved.
    #[error("it was cancelled before all its bytes had moved")]
    Recalled,
}

/// Why a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum DisconnectReason {
    /// The peer disconnected, dropped its endpoint or exited normally.
    #[error("the peer closed the connection")]
    Closed,
    /// The peer died, or the link to it broke.
    #[error("the peer died or the link to it broke")]
    Lost,
    /// The peer was silent for the peer timeout or an inbox's keepalive, or took nothing for the whole send timeout.
    #[error("the peer was silent for too long, or took nothing for the whole send timeout")]
    TimedOut,
    /// The peer sent a bad frame.
    #[error("the peer broke the protocol")]
    Protocol,
    /// The peer began to close, but gave up or died before all that it had sent could arrive.
    #[error("the peer closed the connection before all that it had sent could arrive")]
    CutShort,
    /// Only for a byte stream: the peer closed it without reading all that was written, or without accepting it.
    #[error("the peer closed the stream without accepting it, or with bytes unread")]
    Reset,
}

fn setting_for(what: &str) -> &'static str {
    if what == "message" { ": raise max_send_size at both ends" } else { "" }
}

fn quote(reason: &[u8]) -> String {
    match reason {
        [] => String::new(),
        _ => format!(": {:?}", String::from_utf8_lossy(reason)),
    }
}

impl Error {
    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::InvalidArgument { reason: reason.into() }
    }

    /// Wraps a failed system call, naming the limit to raise if a resource ran out.
    pub(crate) fn os(action: impl Into<String>, error: impl Into<io::Error>) -> Self {
        let (action, error) = (action.into(), error.into());
        let limit = match error.raw_os_error() {
            Some(libc::EMFILE | libc::ETOOMANYREFS) => "out of file descriptors: raise RLIMIT_NOFILE (ulimit -n)",
            Some(libc::ENFILE) => "the system is out of file descriptors: raise fs.file-max",
            Some(libc::ENOMEM) => "out of memory: raise RLIMIT_AS (ulimit -v), vm.max_map_count or the memory limit",
            Some(libc::EFBIG) => "shared memory counts as a file: raise RLIMIT_FSIZE (ulimit -f)",
            _ => return Self::System { action, reason: error.to_string() },
        };
        Self::Exhausted { action, reason: limit.into() }
    }

    #[inline]
    pub(crate) fn check_size(what: &'static str, size: usize, limit: usize) -> Result<()> {
        if size > limit {
            return Err(Self::TooLarge { what, size, limit });
        }
        Ok(())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Kind;
        let kind = match error {
            Error::Full | Error::Empty => Kind::WouldBlock,
            Error::TooLarge { .. } | Error::InvalidUri { .. } | Error::InvalidArgument { .. } | Error::Piece { .. } => {
                Kind::InvalidInput
            }
            Error::BufferTooSmall { .. } => Kind::InvalidInput,
            Error::AddressInUse { .. } => Kind::AddrInUse,
            Error::Unreachable { .. } | Error::Rejected { .. } => Kind::ConnectionRefused,
            Error::Authentication { .. } => Kind::PermissionDenied,
            Error::TimedOut => Kind::TimedOut,
            Error::Disconnected | Error::Closed => Kind::NotConnected,
            _ => Kind::Other,
        };
        Self::new(kind, error)
    }
}
