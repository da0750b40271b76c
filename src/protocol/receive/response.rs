//! What we can owe the peer, other than acks and credit.

use zerocopy::little_endian::U64;

use crate::error::RmaFault;
use crate::link::Header;
use crate::memory::Extents;
use crate::protocol::rma::RawHandle;

/// Until it is sent, our acks stop at `position`.
pub(crate) struct OwedResponse {
    pub(crate) position: u32,
    pub(crate) response: Response,
}

/// `op` is the peer's number for its RMA.
pub(crate) enum Response {
    /// A frame of the handshake, which carries no ack.
    Handshake(Header, Vec<u8>),
    /// Any other frame that is complete already: its kind and its body.
    Frame(u8, Vec<u8>),
    Refusal {
        op: U64,
        fault: RmaFault,
    },
    Read(ReadRequest),
    Grant(RawHandle),
    /// The ack or the refusal of a list of a write, once its bytes have been copied to a GPU.
    GpuWrite {
        op: U64,
        is_last: bool,
    },
}

/// What is left of one `READ` frame.
pub(crate) struct ReadRequest {
    pub(crate) handle: RawHandle,
    pub(crate) op: U64,
    pub(crate) ranges: Extents,
    /// The region must be at least this long.
    pub(crate) least_len: u64,
    pub(crate) is_last: bool,
    /// The ranges have been checked, and the `ANSWER` frame has gone.
    pub(crate) has_begun: bool,
}
