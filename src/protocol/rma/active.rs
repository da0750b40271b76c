//! One unfinished RMA of ours, and the ways in which its bytes move.

use std::sync::Arc;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::grants::Grants;
use super::handle::{RawHandle, RemoteHandle};
use super::staging::REQUEST_LEN;
use crate::error::RmaFault;
use crate::link::{Transfer, TransferStatus, ZeroCopyBody};
use crate::memory::{Caching, Direction, Extent, Extents, Memory, Spans, up_to};
use crate::protocol::rma::staging::from_gpu::FromGpu;
use crate::protocol::send::writer::FrameWriter;
use crate::protocol::wire::{Fetch, RangeList, WireRange, cost, flag, kind};

/// The most in one `FETCH` or list, so that acks show the peer's progress through a long write.
const ACKED_LEN: u64 = 16 << 20;
/// The most ranges in one list.
const LIST_LEN: usize = 1024;

/// An RMA as the caller gave it. The two sides have one length, and ours is within its region.
pub(crate) struct RmaRequest<'a> {
    pub(crate) direction: Direction,
    pub(crate) local: &'a Arc<Memory>,
    pub(crate) ours: Extents,
    pub(crate) remote: RemoteHandle,
    /// If there are several, they are within the length that the handle states.
    pub(crate) theirs: Extents,
    pub(crate) message: Option<&'a [u8]>,
    pub(crate) fence: bool,
}

impl RmaRequest<'_> {
    /// The memory that it takes while it is queued.
    pub(crate) fn footprint(&self) -> usize {
        self.message.map_or(0, <[u8]>::len) + self.ours.footprint() + self.theirs.footprint()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Method {
    Frames,
    /// The peer copies from the memory that these words name.
    Fetch([u64; 4]),
    /// Our link reaches the memory that these words name.
    DirectRma([u64; 4]),
}

/// What one step of an RMA did.
pub(crate) enum Issued {
    Nothing,
    /// It sent a frame that the peer will ack.
    Sequenced,
    /// Anything else that leaves it nothing to wait for.
    Something,
    /// The link has begun a transfer, and will tell when that has ended.
    Transfer,
}

pub(crate) struct ActiveRma {
    pub(crate) op: u64,
    pub(crate) direction: Direction,
    pub(crate) local: Arc<Memory>,
    pub(crate) remote: RawHandle,
    pub(crate) len: u64,
    /// The local ranges whose bytes have yet to go, or to come.
    pub(crate) ours: Extents,
    /// The peer's ranges that have yet to be named to it, or to the link.
    pub(crate) theirs: Extents,
    /// If fenced: the failures that the program had learnt of by the call. Any other fails this one.
    pub(crate) fence: Option<u64>,
    pub(crate) method: Option<Method>,
    /// A frame of it has gone.
    pub(crate) has_begun: bool,
    /// It has failed, so what still comes of its answer is passed over.
    pub(crate) has_failed: bool,
    /// Of a read into a GPU's memory: the numbers of its bytes in the inflow.
    pub(crate) staged: std::ops::Range<u64>,
    /// What the peer fetches a write's bytes through, until the operation fails or ends.
    pub(crate) fetch_source: Option<Box<Memory>>,
    /// The link has been asked to transfer some of it.
    was_offered: bool,
}

impl ActiveRma {
    pub(crate) fn new(op: u64, request: &RmaRequest<'_>, fence: Option<u64>) -> Self {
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
            fetch_source: None,
            was_offered: false,
        }
    }

    /// The bytes that the peer has been told of, and that have yet to go or to come.
    pub(crate) fn outstanding(&self) -> u64 {
        self.ours.left() - self.theirs.left()
    }

    pub(crate) fn awaits_answer(&self) -> bool {
        self.direction == Direction::Read && self.outstanding() != 0
    }

    pub(crate) fn is_in_mid_list(&self) -> bool {
        self.direction == Direction::Write && self.outstanding() != 0
    }

    /// Whether nothing is left to hand to the link. Even an empty RMA sends a frame, for the peer to check.
    pub(crate) fn is_issued(&self) -> bool {
        self.theirs.left() == 0 && !self.is_in_mid_list() && (self.has_begun || self.len != 0)
    }

    pub(crate) fn writes_frames(&self) -> bool {
        matches!((self.method, self.direction), (Some(Method::Frames), Direction::Write))
    }

    /// Whether its bytes, if they go as frames, are copied to a GPU after they arrive.
    pub(crate) fn ends_on_gpu(&self) -> bool {
        if self.direction == Direction::Write { self.remote.is_on_gpu() } else { self.local.gpu().is_some() }
    }

    /// `None` while the peer has yet to say how its region can be reached.
    pub(crate) fn choose_method(
        &mut self,
        grants: &mut Grants,
        out: &mut FrameWriter<'_>,
    ) -> Result<Option<Method>, RmaFault> {
        let is_scattered = self.ours.is_scattered() || self.theirs.is_scattered();
        let suits_link = out.capabilities.direct.is_some_and(|direct| {
            let shapes = if self.remote.is_allocated() { direct.allocated } else { direct.registered };
            shapes.include(self.len, 1 + self.ours.count().max(self.theirs.count()))
                && out.link.can_transfer(&self.local)
        });
        if !suits_link || self.len == 0 || self.remote.is_half() || self.remote.is_window() {
            return Ok(Some(Method::Frames));
        }
        let Some((access, grant)) = grants.look_up(out, self.remote)? else { return Ok(None) };
        if !access.allows(self.direction) {
            return Err(RmaFault::Access);
        }
        let method = match grant {
            Some(grant) if self.direction == Direction::Read || !grant.read_only => {
                Some(Method::DirectRma(grant.words))
            }
            Some(grant) if grant.fetches && !is_scattered => out
                .link
                .describe_source(out.channel, self.fetch_source.insert(self.local.stand_in()))
                .map(Method::Fetch),
            _ => None,
        };
        Ok(Some(method.unwrap_or(Method::Frames)))
    }

    /// Hands the link the next frame or transfer. With an `outflow`, a write's bytes come from there.
    pub(crate) fn issue(
        &mut self,
        method: Method,
        grants: &mut Grants,
        outflow: Option<&mut FromGpu>,
        out: &mut FrameWriter<'_>,
    ) -> Result<Issued, RmaFault> {
        let is_sent = match method {
            _ if *out.allowance == 0 => false,
            Method::DirectRma(words) => return self.transfer(words, grants, out),
            _ if !out.sender.has_credit(cost(0)) => false,
            Method::Fetch(words) => self.ask_to_fetch(words, out),
            _ if self.is_in_mid_list() => self.send_data(outflow, out)?,
            _ => self.send_list(out),
        };
        self.has_begun |= is_sent;
        Ok(match is_sent {
            false => Issued::Nothing,
            true if self.is_in_mid_list() => Issued::Something,
            true => Issued::Sequenced,
        })
    }

    fn advance(&mut self, len: u64) {
        self.ours.advance(len);
        self.theirs.advance(len);
    }

    fn ask_to_fetch(&mut self, words: [u64; 4], out: &mut FrameWriter<'_>) -> bool {
        let (len, source_offset) = (self.ours.left().min(ACKED_LEN), self.ours.first().offset.into());
        let Extent { offset, len: left } = self.theirs.first();
        let fetch = Fetch {
            handle: self.remote,
            offset: offset.into(),
            left: left.into(),
            op: self.op.into(),
            len: len.into(),
            source: words.map(U64::new),
            source_offset,
        };
        out.emit(kind::FETCH, 0, &[fetch.as_bytes().into()], cost(0)).then(|| self.advance(len)).is_some()
    }

    /// Sends the next bytes of a write's list, and returns whether the link took them.
    fn send_data(&mut self, outflow: Option<&mut FromGpu>, out: &mut FrameWriter<'_>) -> Result<bool, RmaFault> {
        let (left, limit) = (self.outstanding(), self.outstanding().min(out.capabilities.chunk as u64));
        let mut emit =
            |lent: ZeroCopyBody<'_>, len| out.emit_data(kind::WRITE_DATA, lent, if len == left { cost(0) } else { 0 });
        let sent = if let Some(outflow) = outflow {
            outflow.send(self.op, limit, emit)?
        } else {
            let mut parts = Spans::new();
            let len = self.local.gather(up_to(self.ours.iter(), limit), &mut parts);
            let len = len.ok_or_else(|| self.local.fault(RmaFault::Deregistered))? as u64;
            emit(ZeroCopyBody { memory: &self.local, parts: &parts, until_arrival: !self.local.is_borrowed() }, len)
                .then_some(len)
        };
        Ok(sent.map(|len| self.ours.advance(len)).is_some())
    }

    fn send_list(&mut self, out: &mut FrameWriter<'_>) -> bool {
        let limit = if self.ends_on_gpu() { REQUEST_LEN } else { ACKED_LEN };
        let ranges =
            up_to(self.theirs.iter(), limit).take(LIST_LEN.min(out.capabilities.chunk / size_of::<WireRange>()));
        let pieces: smallvec::SmallVec<[WireRange; 4]> =
            ranges.map(|Extent { offset, len }| WireRange { offset: offset.into(), len: len.into() }).collect();
        let len: u64 = pieces.iter().map(|piece| piece.len.get()).sum();
        let flags =
            if self.has_begun { 0 } else { flag::FIRST } | if len == self.theirs.left() { flag::LAST } else { 0 };
        let first = self.theirs.first();
        let list = RangeList {
            handle: self.remote,
            op: self.op.into(),
            least_len: first.offset.saturating_add(first.len).into(),
        };
        let (kind, cost) = match self.direction {
            Direction::Write => (kind::WRITE, if len == 0 { cost(0) } else { 0 }),
            Direction::Read => (kind::READ, cost(size_of::<RangeList>() + size_of_val(&pieces[..]))),
        };
        let body = [list.as_bytes().into(), pieces.as_bytes().into()];
        out.emit(kind, flags, &body, cost).then(|| self.theirs.advance(len)).is_some()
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
                let pieces = self.ours.count();
                self.advance(moved as u64);
                out.spend(moved, pieces - self.ours.count());
                Ok(Issued::Something)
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
                (self.method, self.fence) = (None, None);
                Ok(Issued::Something)
            }
        }
    }
}
