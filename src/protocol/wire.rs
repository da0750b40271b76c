//! The frames of the protocol, which `docs/protocol.md` describes as a whole. Numbers are little-endian.
//!
//! Each direction of a connection is a sequence of positions. A *sequenced* frame advances the position by its
//! [`cost`], and every header acks the position up to which the other direction is dealt with.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::RmaFault;
use crate::link::Header;
use crate::memory::{Access, Span};
use crate::protocol::rma::RawHandle;
use crate::protocol::settings::Attribute;

/// The credit that a connection starts with, and what it may hold however short of memory its endpoint is. More lets a
/// new connection send further before its first credit arrives, and costs that much memory for each connection.
pub(crate) const MIN_CREDIT: usize = 256 << 10;
/// No sender accepts credit that reaches further than this past its last ack, so positions can be compared.
pub(crate) const MAX_CREDIT: u32 = 1 << 30;

/// What a sequenced frame costs beside its message. It covers the memory that the receiver spends.
pub(crate) const FRAME_COST: u32 = 128;

/// The cost of a sequenced frame with a message of `len` bytes.
#[inline(always)]
pub(crate) const fn cost(len: usize) -> u32 {
    FRAME_COST + len as u32
}

/// Whether position `a` is at or past `b`. Positions wrap.
#[inline(always)]
pub(crate) fn reached(a: u32, b: u32) -> bool {
    a.wrapping_sub(b) as i32 >= 0
}

/// A frame's kind, with its body.
pub(crate) mod kind {
    use super::Header;

    /// Sequenced: the message.
    pub const MESSAGE: u8 = 1;
    /// Empty: it carries its header's ack, and the flags `PING`, `PROGRESS` and `PAUSED`.
    pub const ACK: u8 = 2;
    /// `Versions`, `Terms`, `Hello`, the sender's URI, the connect payload. It has this number in every version.
    pub const HELLO: u8 = 3;
    /// `Versions` and `Terms`.
    pub const WELCOME: u8 = 4;
    /// `Versions` and the program's reason, unless the flags give a `Refusal`.
    pub const REJECT: u8 = 5;
    /// Empty, and the last frame.
    pub const CLOSE: u8 = 6;
    /// The last position that the sender will ever ack. It is closing, but has more to send first.
    pub const LEAVING: u8 = 7;
    /// `RangeList`, and then a `WireRange` for each range. `WRITE_DATA` frames bring the ranges' bytes. It is sequenced, and
    /// its cost counts at the last of those bytes. A `WRITE` with no ranges aborts an unfinished one.
    pub const WRITE: u8 = 8;
    /// Sequenced, at the cost of its body, which is as for `WRITE`. It is answered by `ANSWER`, and then `READ_DATA` frames.
    pub const READ: u8 = 9;
    /// The number of an RMA. The flags hold its fault, or else the next `READ_DATA` frames are that read's.
    pub const ANSWER: u8 = 11;
    /// Sequenced: a handle, asking for a grant.
    pub const RESOLVE: u8 = 12;
    /// `Granted`.
    pub const GRANT: u8 = 13;
    /// A handle whose grant is void.
    pub const REVOKE: u8 = 14;
    /// The position up to which the receiver of this frame may send.
    pub const CREDIT: u8 = 16;
    /// `RmaCounts`: tells the owner of regions about RMA that it took no part in.
    pub const TALLY: u8 = 17;
    /// Sequenced: the length of a long message. `MESSAGE_DATA` frames bring its bytes, each at the cost of its length.
    pub const ANNOUNCE: u8 = 18;
    /// The limit of its credit, which keeps the sender from going on.
    pub const BLOCKED: u8 = 19;
    /// Sequenced, at the cost that it names: credit that the sender gives back.
    pub const RETURN: u8 = 20;
    /// `Versions`: the answer to a `HELLO` of another version. It has this number in every version.
    pub const INCOMPATIBLE: u8 = 21;
    /// The [data frames](Header::is_data).
    pub const WRITE_DATA: u8 = Header::FIRST_DATA_KIND;
    pub const READ_DATA: u8 = WRITE_DATA + 1;
    pub const MESSAGE_DATA: u8 = WRITE_DATA + 2;
}

pub(crate) mod flag {
    /// `MESSAGE`: drop it if the `WRITE` before it was refused.
    pub const IF_WRITTEN: u8 = 1;
    /// `MESSAGE` and `ANNOUNCE`: nobody waits for the ack, so it may wait for a reply to ride on.
    pub const DELAY_ACK: u8 = 2;
    /// `HELLO` and `WELCOME`: the frame is a step of the key exchange.
    pub const NONCE: u8 = 1;
    pub const PROOF: u8 = 2;
    /// `ACK`: answer with any frame.
    pub const PING: u8 = 1;
    /// `ACK`: bytes are arriving, the program is taking messages, or a long message's admission is drawing nearer.
    pub const PROGRESS: u8 = 2;
    /// `ACK`: the program has paused the connection.
    pub const PAUSED: u8 = 4;
    /// `LEAVING` and `CLOSE`: the program never accepted this byte stream, or left some of its bytes unread.
    pub const UNREAD: u8 = 1;
    /// `LEAVING` and `CLOSE`: the program had shut the stream's writing down.
    pub const SHUT_DOWN: u8 = 2;
    /// `WRITE` and `READ`: the first list of its operation, and the last.
    pub const FIRST: u8 = 1;
    pub const LAST: u8 = 2;
    /// `GRANT`: the handle is good.
    pub const KNOWN: u8 = 1;
    /// `GRANT`: the words are valid. Without this, use frames.
    pub const HAS_WORDS: u8 = 2;
}

/// The bits of [`Terms::features`].
pub(crate) mod feature {
    /// The sender's RMA may name a region by only the first half of its handle.
    pub const HALF_HANDLES: u32 = 1;
}

/// What each end offers in the handshake.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Terms {
    /// A bit for each optional addition to this version that the sender uses. Unknown bits are ignored.
    pub(crate) features: U32,
    pub(crate) max_send_size: U32,
    /// The position up to which the peer may send at first.
    pub(crate) credit: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Hello {
    pub(crate) attribute: u8,
    pub(crate) uri_len: u8,
}

/// The RMAs since the last tally that succeeded, and that failed their checks, without a frame to show it.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RmaCounts {
    pub(crate) served: U32,
    pub(crate) refused: U32,
}

/// The next ranges of an operation in the receiver's region.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RangeList {
    pub(crate) handle: RawHandle,
    /// The sender's number for the operation.
    pub(crate) op: U64,
    /// The region must be at least this long. With it, a range that takes several lists fails before any byte moves.
    pub(crate) least_len: U64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct WireRange {
    pub(crate) offset: U64,
    pub(crate) len: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Granted {
    pub(crate) handle: RawHandle,
    pub(crate) words: [U64; 4],
    pub(crate) access: u8,
}

/// On the wire, each of these is its index here.
pub(crate) const ATTRIBUTES: [Attribute; 3] =
    [Attribute::ReliableOrdered, Attribute::ReliableUnordered, Attribute::Unreliable];
pub(crate) const ACCESSES: [Access; 4] = [Access::Local, Access::Read, Access::Write, Access::ReadWrite];
pub(crate) const FAULTS: [Option<RmaFault>; 5] =
    [None, Some(RmaFault::Handle), Some(RmaFault::Access), Some(RmaFault::Range), Some(RmaFault::Transfer)];

pub(crate) fn encode<T: PartialEq>(table: &[T], value: T) -> u8 {
    table.iter().position(|entry| *entry == value).expect("the table lists every value that is sent") as u8
}

pub(crate) fn decode<T: Copy>(table: &[T], code: u8) -> Result<T, BadFrame> {
    table.get(usize::from(code)).copied().ok_or(BadFrame("an unknown code"))
}

/// What was wrong with a peer's frame.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BadFrame(pub(crate) &'static str);

/// Copies a struct off the front of a body, and returns the rest.
pub(crate) fn parse<T: FromBytes + IntoBytes>(body: Span<'_>) -> Result<(T, Span<'_>), BadFrame> {
    let (front, rest) = body.split(size_of::<T>()).ok_or(BadFrame("a frame that is too short"))?;
    let mut value = T::new_zeroed();
    front.copy_to(value.as_mut_bytes());
    Ok((value, rest))
}
