//! The one way between frames and a region's bytes.
//!
//! Host memory is read and written in place. A GPU's memory is *staged*: its bytes pass through host buffers, which a
//! thread copies to or from the GPU later. The initiator and the responder each have a [`Staging`], and need not know
//! which it does.

mod from_gpu;
mod pending_writes;
mod to_gpu;

use std::collections::VecDeque;
use std::ops::Range;

use from_gpu::FromGpu;
use pending_writes::PendingGpuWrites;
pub(super) use pending_writes::Released;
use to_gpu::ToGpu;
pub(super) use to_gpu::overlap;
use zerocopy::little_endian::U64;

use super::regions::View;
use crate::error::RmaFault;
use crate::link::ZeroCopyBody;
use crate::memory::{Caching, Destinations, Extent, Extents, Memory, Slot, Span, Spans, up_to};
use crate::protocol::wire::reached;

/// The most bytes of a connection that we have on their way to a GPU, ours or the peer's. A receiver cannot stop reading
/// its link, so this is what holds a transfer to the GPU's pace. More suits a longer trip, and takes more host memory.
const MAX_IN_FLIGHT: u64 = 16 << 20;
/// The most of those in one request, so that acks keep coming while more is sent.
pub(super) const MAX_REQUEST_LEN: u64 = 2 << 20;
/// The shortest range counts as this many bytes, since each takes memory of its own.
const MIN_RANGE_COST: u64 = 128;

/// It takes no memory until a GPU is involved.
#[derive(Default)]
pub(super) struct Staging(Option<Box<GpuStages>>);

#[derive(Default)]
struct GpuStages {
    to_gpu: ToGpu,
    from_gpu: FromGpu,
    /// The responder's alone.
    writes: PendingGpuWrites,
    /// The initiator's alone: the position after each unacked request with its cost, and the sum of those costs.
    requests: VecDeque<(u32, u64)>,
    requested: u64,
}

/// Moving bytes.
impl Staging {
    /// Where a link may put the first bytes for these ranges.
    pub(super) fn destinations<'a>(
        &'a mut self,
        memory: &'a Memory,
        ranges: impl Iterator<Item = Extent>,
    ) -> Destinations<'a> {
        match memory.gpu() {
            Some(_) => self.0.get_or_insert_default().to_gpu.destination(memory, ranges).into_iter().collect(),
            None => memory.destinations(ranges).unwrap_or_default(),
        }
    }

    /// Takes the bytes for some ranges. If `data` is `None`, the link has put them in their destinations.
    pub(super) fn store(
        &mut self,
        memory: &Memory,
        ranges: impl Iterator<Item = Extent>,
        data: Option<Span<'_>>,
        caching: Caching,
    ) -> Result<(), RmaFault> {
        if memory.gpu().is_some() {
            return self
                .0
                .get_or_insert_default()
                .to_gpu
                .take(memory, ranges, data)
                .then_some(())
                .ok_or(RmaFault::GpuCopy);
        }
        if data.is_none_or(|data| memory.store(ranges, data, caching)) { Ok(()) } else { Err(memory.fault()) }
    }

    /// Starts to copy the bytes of the transfer numbered `head` out of a GPU, and those of the transfers behind it. For a
    /// number, `transfer` gives the unsent ranges, provided that nothing earlier could still change their bytes.
    pub(super) fn prefetch<'a>(&mut self, head: u64, transfer: impl Fn(u64) -> Option<(View<'a>, &'a Extents)>) {
        self.0.get_or_insert_default().from_gpu.fetch(head, transfer);
    }

    /// Offers `write` up to `limit` of the first bytes of `ranges`, with their length. Gives that length if it took them.
    /// If they are a GPU's, the caller must have [prefetched](Self::prefetch) the transfer `head`.
    pub(super) fn send(
        &mut self,
        (head, view, ranges): (u64, View<'_>, &Extents),
        limit: u64,
        write: impl FnOnce(ZeroCopyBody<'_>, u64) -> bool,
    ) -> Result<Option<u64>, RmaFault> {
        let memory = view.memory;
        if memory.gpu().is_some() {
            return self.0.get_or_insert_default().from_gpu.send(head, limit, write);
        }
        let mut parts = Spans::new();
        let len = memory.gather(view.locate(up_to(ranges.iter(), limit)), &mut parts).ok_or_else(|| memory.fault())?;
        Ok(write(ZeroCopyBody { memory, parts: &parts, until_arrival: false }, len as u64).then_some(len as u64))
    }
}

/// Following the copies.
impl Staging {
    #[inline]
    pub(super) fn is_used(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub(super) fn is_copying_to_gpu(&self) -> bool {
        self.0.as_ref().is_some_and(|stages| stages.to_gpu.is_busy() || !stages.writes.is_empty())
    }

    pub(super) fn awaits_copies(&self) -> bool {
        self.is_copying_to_gpu() || self.0.as_ref().is_some_and(|stages| stages.from_gpu.is_awaited())
    }

    /// Whether a copy that something waits for has finished.
    pub(super) fn take_news(&mut self) -> bool {
        self.0.as_mut().is_some_and(|stages| stages.from_gpu.take_news() | stages.to_gpu.has_news())
    }

    /// Hands the copier all that has arrived.
    pub(super) fn flush_arrivals(&mut self) {
        if let Some(stages) = &mut self.0 {
            stages.to_gpu.flush();
        }
    }

    pub(super) fn drop_fetched_before(&mut self, transfer: u64) {
        if let Some(stages) = &mut self.0 {
            stages.from_gpu.skip_to(transfer);
        }
    }

    /// The bytes that are on their way to a GPU. They are numbered in the order of their arrival.
    pub(super) fn unsettled(&self) -> Range<u64> {
        self.0.as_ref().map_or(0..0, |stages| stages.to_gpu.unsettled())
    }
}

/// For the initiator.
impl Staging {
    /// Counts the copies that have finished, and gives the numbers of the bytes that did not reach the GPU.
    pub(super) fn settle(&mut self) -> Vec<Range<u64>> {
        self.0.as_mut().map_or_else(Vec::new, |stages| stages.to_gpu.settle())
    }

    /// Whether more bytes may start towards a GPU, ours or the peer's, now that the peer has acked this position.
    pub(super) fn may_request(&mut self, acked: u32) -> bool {
        let stages = self.0.get_or_insert_default();
        while let Some(&(_, cost)) = stages.requests.front().filter(|(end, _)| reached(acked, *end)) {
            stages.requested -= cost;
            stages.requests.pop_front();
        }
        stages.requested + stages.to_gpu.footprint() < MAX_IN_FLIGHT
    }

    /// Such bytes are in flight until the peer has acked the position `end`.
    pub(super) fn note_request(&mut self, end: u32, len: u64, ranges: usize) {
        let (stages, cost) = (self.0.get_or_insert_default(), len.max(ranges as u64 * MIN_RANGE_COST));
        stages.requested += cost;
        stages.requests.push_back((end, cost));
    }
}

/// For the responder. See [`PendingGpuWrites`].
impl Staging {
    /// Ends a list of the peer's write `op`. Returns whether its bytes are staged, so that an outcome will follow.
    pub(super) fn end_write_list(&mut self, op: U64) -> bool {
        self.0.as_mut().is_some_and(|stages| stages.writes.add_list(op, stages.to_gpu.unsettled().end))
    }

    /// Whether the oldest such list reached the GPU, once that is known.
    pub(super) fn take_write_outcome(&mut self) -> Option<bool> {
        self.0.as_mut()?.writes.take_outcome()
    }

    pub(super) fn expect_completion_message(&mut self) {
        if let Some(stages) = &mut self.0 {
            stages.writes.expect_completion_message();
        }
    }

    pub(super) fn holds_messages(&self) -> bool {
        self.0.as_ref().is_some_and(|stages| stages.writes.holds_messages())
    }

    /// Keeps a message if it, or one before it, tells of bytes that are not yet in place. Otherwise gives it back.
    pub(super) fn hold_message(&mut self, message: Slot) -> Option<Slot> {
        let Some(stages) = self.0.as_mut().filter(|stages| stages.writes.holds_messages()) else {
            return Some(message);
        };
        stages.writes.hold(message);
        None
    }

    pub(super) fn release_message(&mut self) -> Option<Released> {
        self.0.as_mut().and_then(|stages| stages.writes.release(&mut stages.to_gpu))
    }
}
