//! Bytes that have arrived for a GPU's memory, on their way there.

use std::collections::VecDeque;
use std::ops::Range;

use crate::gpu::{Batch, CopyTo, PendingCopy};
use crate::memory::{Caching, Destination, Extent, MAX_PARTS, Memory, Span};

/// How many of its batches may have pinned buffers. More lets one connection copy faster, and leaves fewer for the others.
const PINNED_SHARE: usize = 16;
/// A link cannot be told to stop reading, so bytes are refused once this much waits for the GPU. A peer that keeps to
/// the pace of [`Staging`](super::Staging) needs far less.
const MAX_FOOTPRINT: u64 = 128 << 20;

struct SentBatch {
    copy: PendingCopy,
    len: u64,
    footprint: u64,
}

/// The bytes are numbered in the order of their arrival, and reach the GPU in that order.
#[derive(Default)]
pub(super) struct ToGpu {
    open: Option<Batch>,
    sent: VecDeque<SentBatch>,
    footprint: u64,
    /// How many bytes have arrived, and how many of those the GPU is done with.
    arrived: u64,
    settled: u64,
}

impl ToGpu {
    pub(super) fn is_busy(&self) -> bool {
        self.arrived != self.settled
    }

    pub(super) fn unsettled(&self) -> Range<u64> {
        self.settled..self.arrived
    }

    /// The memory that the batches with the copier take.
    pub(super) fn footprint(&self) -> u64 {
        self.footprint
    }

    /// Whether [`settle`](Self::settle) has anything to do.
    pub(super) fn has_news(&self) -> bool {
        self.sent.front().map_or(self.open.is_some(), |first| first.copy.outcome().is_some())
    }

    /// The open batch, which has room. `None` if too much waits, or there is no memory.
    fn batch_for(&mut self, memory: &Memory) -> Option<&mut Batch> {
        let copier = memory.copier()?;
        if !self.open.as_mut().is_some_and(|batch| batch.is_for(copier) && !batch.room().is_empty()) {
            self.flush();
            if self.footprint >= MAX_FOOTPRINT {
                tracing::error!(gpu = %copier.gpu(), "refusing an RMA's bytes, since too many wait for the GPU");
                return None;
            }
            self.open = copier.batch(self.sent.len() < PINNED_SHARE).inspect_err(|error| tracing::error!(%error)).ok();
        }
        self.open.as_mut()
    }

    /// Where a link may put the first bytes for these ranges.
    pub(super) fn destination(
        &mut self,
        memory: &Memory,
        extents: impl Iterator<Item = Extent>,
    ) -> Option<Destination<'_>> {
        let len: u64 = extents.take(MAX_PARTS).map(|extent| extent.len).sum();
        let room = self.batch_for(memory)?.room();
        let len = room.len().min(len as usize);
        Some(Destination::from(&mut room[..len]))
    }

    /// Takes the bytes for some ranges. If `data` is `None`, they are in the last [destination](Self::destination).
    /// Returns whether it could.
    #[must_use]
    pub(super) fn take(
        &mut self,
        memory: &Memory,
        mut extents: impl Iterator<Item = Extent>,
        mut data: Option<Span<'_>>,
    ) -> bool {
        extents.all(|mut extent| {
            while extent.len != 0 {
                let batch = if data.is_some() { self.batch_for(memory) } else { self.open.as_mut() };
                let Some(batch) = batch else { return false };
                let mut len = extent.len as usize;
                if let Some(bytes) = &mut data {
                    len = len.min(batch.room().len());
                    *bytes = Destination::fill([Destination::from(&mut batch.room()[..len])], *bytes, Caching::Usual);
                }
                if !memory.add_to(batch, Extent { len: len as u64, ..extent }) {
                    return false;
                }
                self.arrived += len as u64;
                extent = Extent { offset: extent.offset + len as u64, len: extent.len - len as u64 };
            }
            true
        })
    }

    /// Hands the copier all that has arrived.
    pub(super) fn flush(&mut self) {
        if let Some(batch) = self.open.take().filter(|batch| batch.len() != 0) {
            let (len, footprint) = (batch.len() as u64, batch.footprint() as u64);
            self.footprint += footprint;
            self.sent.push_back(SentBatch { copy: batch.send(CopyTo::Gpu), len, footprint });
        }
    }

    /// Counts the copies that have finished, and gives the numbers of the bytes that did not reach the GPU.
    ///
    /// A batch that is not full goes only when the last has finished, so the slower the GPU, the fewer the batches.
    pub(super) fn settle(&mut self) -> Vec<Range<u64>> {
        let mut failed = Vec::new();
        while let Some(SentBatch { copy, len, footprint }) = self.sent.front()
            && let Some(outcome) = copy.outcome()
        {
            failed.extend(outcome.is_err().then_some(self.settled..self.settled + len));
            self.settled += len;
            self.footprint -= footprint;
            self.sent.pop_front();
        }
        if self.sent.is_empty() {
            self.flush();
        }
        failed
    }
}

pub(crate) fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}
