//! What the responder keeps for one connection, and the checks that all the peer's requests share.

use smallvec::SmallVec;
use zerocopy::little_endian::U64;

use crate::error::RmaFault;
use crate::memory::{Extent, Extents, Span};
use crate::protocol::counters::Counters;
use crate::protocol::ids::ConnId;
use crate::protocol::receive::Response;
use crate::protocol::rma::regions::Accessor;
use crate::protocol::rma::staging::Staging;
use crate::protocol::wire::{self, BadFrame, RangeList, RmaCounts, WireRange};

/// A list of a write, whose bytes are arriving.
pub(super) struct ArrivingList {
    pub(super) list: RangeList,
    pub(super) is_last: bool,
    /// The ranges whose bytes have yet to come.
    pub(super) ranges: Extents,
    pub(super) len: u64,
}

pub(crate) struct Responder {
    pub(super) peer: Accessor,
    pub(in crate::protocol::rma) staging: Staging,
    pub(super) arriving: Option<ArrivingList>,
    /// The peer's latest write was refused.
    pub(super) write_is_refused: bool,
    /// Since the last tick the link has taken more of the answer to a read, which it goes on doing only for a live peer.
    pub(super) peer_took_data: bool,
    served: u64,
    refused: u64,
    /// The peer's number for the last RMA that was counted as refused. Several of its frames may be refused.
    last_refused: Option<U64>,
}

impl Responder {
    pub(crate) fn new(connection: ConnId) -> Self {
        Self {
            peer: Accessor { connection, may_use_half_handles: false },
            staging: Staging::default(),
            arriving: None,
            write_is_refused: false,
            peer_took_data: false,
            served: 0,
            refused: 0,
            last_refused: None,
        }
    }

    pub(crate) fn allow_half_handles(&mut self, is_allowed: bool) {
        self.peer.may_use_half_handles = is_allowed;
    }

    pub(crate) fn take_sign_of_life(&mut self) -> bool {
        std::mem::take(&mut self.peer_took_data)
    }

    pub(crate) fn counters(&self) -> Counters {
        Counters { rma_served: self.served, rma_refused: self.refused, ..Counters::default() }
    }

    pub(crate) fn add_counts(&mut self, counts: RmaCounts) {
        self.served = self.served.wrapping_add(counts.served.get().into());
        self.refused = self.refused.wrapping_add(counts.refused.get().into());
    }

    pub(super) fn count_served_if(&mut self, is_finished: bool) {
        self.served = self.served.wrapping_add(is_finished.into());
    }

    /// Counts a refusal, and gives the response that tells of it in the peer's terms.
    pub(super) fn refuse(&mut self, op: U64, fault: RmaFault) -> Response {
        let fault = match fault {
            RmaFault::Deregistered => RmaFault::Handle,
            RmaFault::GpuCopy => RmaFault::Transfer,
            other => other,
        };
        let is_new = self.last_refused.replace(op) != Some(op);
        self.refused = self.refused.wrapping_add(u64::from(is_new && fault != RmaFault::Transfer));
        Response::Refusal { op, fault }
    }
}

/// Parses the body of a `WRITE` or a `READ` frame.
pub(super) fn parse_list(body: Span<'_>) -> Result<(RangeList, Extents), BadFrame> {
    let (list, mut rest) = wire::parse::<RangeList>(body)?;
    let (mut ranges, mut total) = (SmallVec::<[Extent; 1]>::with_capacity(rest.len() / size_of::<WireRange>()), 0u64);
    while rest.len() != 0 {
        let range: WireRange;
        (range, rest) = wire::parse(rest)?;
        total = total.checked_add(range.len.get()).ok_or(BadFrame("ranges that are longer than any memory"))?;
        ranges.push(Extent { offset: range.offset.get(), len: range.len.get() });
    }
    // The usual single range needs no allocation.
    Ok(match ranges[..] {
        [Extent { offset, len }] => (list, Extents::one(offset, len)),
        _ => (list, Extents::merged(ranges.into_vec())),
    })
}

/// What a list needs of a region: its ranges, and the length that it names.
pub(super) fn needed_ranges(ranges: &Extents, least_len: u64) -> impl Iterator<Item = Extent> {
    ranges.iter().chain([Extent { offset: 0, len: least_len }])
}
