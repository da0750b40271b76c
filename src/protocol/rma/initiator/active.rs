//! One unfinished RMA of ours, and the ways in which its bytes move.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::grants::Grants;
use crate::error::RmaFault;
use crate::link::{Transfer, TransferStatus, ZeroCopyBody};
use crate::memory::{Caching, Direction, Extent, Extents, Memory, up_to};
use crate::protocol::rma::handle::RawHandle;
use crate::protocol::rma::regions::View;
use crate::protocol::rma::request::RmaRequest;
use crate::protocol::rma::staging::{MAX_REQUEST_LEN, Staging};
use crate::protocol::send::FrameWriter;
use crate::protocol::wire::{FRAME_COST, RangeList, WireRange, cost, flag, kind};

/// The most bytes in one list. Each is acked, which shows the peer's progress through a long write. Less costs
/// more frames, and more needs a faster network to beat the send timeout.
const MAX_LIST_BYTES: u64 = 16 << 20;
/// The most ranges in one list, so that a `READ` frame costs less than the minimum credit.
const MAX_LIST_RANGES: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    Frames,
    /// Our link reaches the memory that these words name.
    Direct([u64; 4]),
}

/// What one step of an RMA did.
pub(super) enum Issued {
    Nothing,
    /// It sent a frame that the peer will ack.
    AwaitsAck,
    /// A step that does not advance the position, such as a write's frames before its last byte.
    NoAckYet,
    /// The link has begun a transfer, and will tell when that has ended.
    Transfer,
}

pub(super) struct ActiveRma {
    pub(super) op: u64,
    pub(super) direction: Direction,
    pub(super) local: Arc<Memory>,
    pub(super) remote: RawHandle,
    pub(super) len: u64,
    /// The local ranges whose bytes have yet to go, or to come.
    pub(super) ours: Extents,
    /// The peer's ranges that have yet to be named to it, or to the link.
    pub(super) theirs: Extents,
    /// If it is fenced: how many failures the program knew of at the call. Any other failure fails this RMA.
    pub(super) fence: Option<u64>,
    pub(super) method: Option<Method>,
    /// A frame of it has gone.
    pub(super) has_begun: bool,
    /// It has failed, so what still comes of its answer is passed over.
    pub(super) has_failed: bool,
    /// Of a read into a GPU's memory: the numbers of its bytes in the staging.
    pub(super) staged: std::ops::Range<u64>,
    /// A frame of this write went as a reference, for the peer to pull.
    pub(super) has_sent_reference: bool,
    /// The link has been asked to transfer some of it.
    was_offered: bool,
}

impl ActiveRma {
    pub(super) fn new(op: u64, request: &RmaRequest<'_>, fence: Option<u64>) -> Self {
        Self {
            op,
            direction: request.direction,
            local: Arc::clone(request.local),
            remote: request.remote.0,
            len: request.ours.left(),
            ours: request.ours.clone(),
            theirs: request.theirs.clone(),
            fence,
            method: None,
            has_begun: false,
            has_failed: false,
            staged: 0..0,
            has_sent_reference: false,
            was_offered: false,
        }
    }

    /// The bytes that the peer has been told of, and that have yet to go or to come.
    pub(super) fn announced_not_moved(&self) -> u64 {
        self.ours.left() - self.theirs.left()
    }

    pub(super) fn awaits_answer(&self) -> bool {
        self.direction == Direction::Read && self.announced_not_moved() != 0
    }

    pub(super) fn has_unsent_write_data(&self) -> bool {
        self.direction == Direction::Write && self.announced_not_moved() != 0
    }

    /// Whether nothing is left to hand to the link. Even an empty RMA sends a frame, for the peer to check.
    pub(super) fn is_issued(&self) -> bool {
        self.theirs.left() == 0 && !self.has_unsent_write_data() && (self.has_begun || self.len != 0)
    }

    pub(super) fn writes_frames(&self) -> bool {
        matches!((self.method, self.direction), (Some(Method::Frames), Direction::Write))
    }

    /// Whether its bytes, if they go as frames, are copied to a GPU after they arrive.
    pub(super) fn ends_on_gpu(&self) -> bool {
        if self.direction == Direction::Write { self.remote.is_on_gpu() } else { self.local.gpu().is_some() }
    }

    /// Whether the link would move its bytes with no frames, if the peer allowed that.
    pub(super) fn wants_grant(&self, out: &FrameWriter<'_>) -> bool {
        let suits_link = out.capabilities.direct.is_some_and(|direct| {
            let sizes = match self.direction {
                _ if self.remote.is_allocated() => direct.allocated,
                Direction::Read => direct.registered_reads,
                Direction::Write => direct.registered_writes,
            };
            sizes.include(self.len, 1 + self.ours.count().max(self.theirs.count()))
                && out.link.can_transfer(&self.local)
        });
        suits_link && self.len != 0 && !self.remote.is_half() && !self.remote.needs_frames()
    }

    /// `None` while the peer has yet to say how its region can be reached.
    pub(super) fn choose_method(
        &self,
        grants: &mut Grants,
        out: &mut FrameWriter<'_>,
    ) -> Result<Option<Method>, RmaFault> {
        if !self.wants_grant(out) {
            return Ok(Some(Method::Frames));
        }
        let Some((access, grant)) = grants.look_up(out, self.remote)? else { return Ok(None) };
        if !access.allows(self.direction) {
            return Err(RmaFault::Access);
        }
        Ok(Some(grant.map_or(Method::Frames, |grant| Method::Direct(grant.words))))
    }

    /// Hands the link the next frame or transfer.
    pub(super) fn issue(
        &mut self,
        method: Method,
        grants: &mut Grants,
        staging: &mut Staging,
        out: &mut FrameWriter<'_>,
    ) -> Result<Issued, RmaFault> {
        let is_sent = match method {
            _ if !out.has_quota() => false,
            Method::Direct(words) => return self.transfer(words, grants, out),
            _ if !out.sender.has_credit_or_note_blocked(FRAME_COST) => false,
            Method::Frames if self.has_unsent_write_data() => self.send_data(staging, out)?,
            Method::Frames if self.ends_on_gpu() => self.send_list_at_gpu_pace(staging, out),
            Method::Frames => self.send_list(MAX_LIST_BYTES, out),
        };
        self.has_begun |= is_sent;
        Ok(match is_sent {
            false => Issued::Nothing,
            true if self.has_unsent_write_data() => Issued::NoAckYet,
            true => Issued::AwaitsAck,
        })
    }

    fn advance(&mut self, len: u64) {
        self.ours.advance(len);
        self.theirs.advance(len);
    }

    /// Sends the next bytes of a write's list, and returns whether the link took them.
    fn send_data(&mut self, staging: &mut Staging, out: &mut FrameWriter<'_>) -> Result<bool, RmaFault> {
        let left = self.announced_not_moved();
        let limit = out.frame_limit(&self.local, self.ours.iter(), self.ours.left()).min(left);
        self.has_sent_reference |= limit > out.capabilities.chunk as u64;
        // Memory that we own stays valid until the ack, so the link need never be told to stop reading it.
        let until_arrival = !self.local.is_program_memory();
        let sent = staging.send((self.op, View::of(&self.local), &self.ours), limit, |body, len| {
            let cost = if len == left { FRAME_COST } else { 0 };
            out.write_data(kind::WRITE_DATA, ZeroCopyBody { until_arrival, ..body }, cost)
        })?;
        Ok(sent.map(|len| self.ours.advance(len)).is_some())
    }

    fn send_list_at_gpu_pace(&mut self, staging: &mut Staging, out: &mut FrameWriter<'_>) -> bool {
        let (left, ranges) = (self.theirs.left(), self.theirs.count());
        let is_sent = staging.may_request(out.sender.acked()) && self.send_list(MAX_REQUEST_LEN, out);
        if is_sent {
            // A write's list costs its credit only with its last byte.
            let end = out.sender.sent().wrapping_add(if self.has_unsent_write_data() { FRAME_COST } else { 0 });
            staging.note_request(end, left - self.theirs.left(), ranges - self.theirs.count());
        }
        is_sent
    }

    /// Names the peer's next ranges, up to `limit` bytes of them, and returns whether the link took the frame.
    fn send_list(&mut self, limit: u64, out: &mut FrameWriter<'_>) -> bool {
        let ranges =
            up_to(self.theirs.iter(), limit).take(MAX_LIST_RANGES.min(out.capabilities.chunk / size_of::<WireRange>()));
        let ranges: smallvec::SmallVec<[WireRange; 4]> =
            ranges.map(|Extent { offset, len }| WireRange { offset: offset.into(), len: len.into() }).collect();
        let len: u64 = ranges.iter().map(|range| range.len.get()).sum();
        let flags =
            if self.has_begun { 0 } else { flag::FIRST } | if len == self.theirs.left() { flag::LAST } else { 0 };
        let first = self.theirs.first();
        let list = RangeList {
            handle: self.remote,
            op: self.op.into(),
            least_len: first.offset.saturating_add(first.len).into(),
        };
        let (kind, cost) = match self.direction {
            Direction::Write => (kind::WRITE, if len == 0 { FRAME_COST } else { 0 }),
            Direction::Read => (kind::READ, cost(size_of::<RangeList>() + size_of_val(&ranges[..]))),
        };
        let body = [list.as_bytes().into(), ranges.as_bytes().into()];
        out.write(kind, flags, &body, cost).then(|| self.theirs.advance(len)).is_some()
    }

    fn transfer(
        &mut self,
        words: [u64; 4],
        grants: &mut Grants,
        out: &mut FrameWriter<'_>,
    ) -> Result<Issued, RmaFault> {
        // One that takes several steps, or must wait for its first, may outlive its grant.
        if std::mem::replace(&mut self.was_offered, true) && !grants.holds(&self.remote) {
            return Err(RmaFault::Handle);
        }
        let (local, remote) = (self.ours.first(), self.theirs.first());
        let len = local.len.min(remote.len);
        let transfer = Transfer {
            direction: self.direction,
            local: &self.local,
            local_offset: local.offset as usize,
            words,
            remote_offset: remote.offset,
            len: len as usize,
            scattered: (len != self.ours.left()).then_some((&self.ours, &self.theirs)),
            caching: Caching::of_transfer(self.len),
            tag: self.op as u32,
        };
        match out.link.transfer(out.channel, transfer) {
            TransferStatus::Done(moved) => {
                let ranges = self.ours.count();
                self.advance(moved as u64);
                out.spend_quota(moved, ranges - self.ours.count());
                Ok(Issued::NoAckYet)
            }
            TransferStatus::Started(moved) => {
                self.advance(moved as u64);
                Ok(Issued::Transfer)
            }
            TransferStatus::Later => Ok(Issued::Nothing),
            TransferStatus::Stale => Err(RmaFault::Handle),
            TransferStatus::Unsupported => {
                tracing::debug!("the link cannot reach a region, so its RMA goes as frames");
                grants.keep_to_frames(self.remote);
                self.method = None;
                // It has passed its fence, and must not wait there again.
                self.fence = None;
                Ok(Issued::NoAckYet)
            }
        }
    }
}
