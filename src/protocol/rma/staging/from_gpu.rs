//! Bytes of a GPU's memory, fetched ahead of the frames that will carry them.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::error::RmaFault;
use crate::gpu::{Batch, CopyTo, PendingCopy};
use crate::link::ZeroCopyBody;
use crate::memory::{Extents, MAX_PARTS, Memory, up_to};
use crate::protocol::rma::regions::View;

/// How many batches it fetches ahead. More hides more of the GPU's delay, and lets a peer that takes nothing keep more
/// buffers from the pool.
const AHEAD: usize = 8;

struct FetchedBatch {
    copy: PendingCopy,
    /// The buffer, once it has been used.
    memory: Option<Arc<Memory>>,
    /// Where its unsent bytes start, and how many of them belong to each transfer.
    offset: usize,
    parts: VecDeque<(u64, usize)>,
}

/// It serves a queue of numbered transfers, which are sent or given up in order.
#[derive(Default)]
pub(super) struct FromGpu {
    fetched: VecDeque<FetchedBatch>,
    /// The first transfer that is not all fetched, and what is left of it if that has begun.
    next: u64,
    rest: Option<Extents>,
    /// The transfer at the head waits for a copy.
    is_awaited: bool,
}

impl FromGpu {
    pub(super) fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    /// Whether the copy that was waited for has finished. It says so once.
    pub(super) fn take_news(&mut self) -> bool {
        let has_news = self.is_awaited && self.fetched.front().is_none_or(|first| first.copy.outcome().is_some());
        self.is_awaited &= !has_news;
        has_news
    }

    /// Frees what was fetched for the transfers before `head`.
    pub(super) fn skip_to(&mut self, head: u64) {
        if self.next < head {
            (self.next, self.rest) = (head, None);
        }
        while let Some(first) = self.fetched.front_mut() {
            match first.parts.front() {
                Some(&(number, _)) if number >= head => break,
                Some(&(_, len)) => {
                    first.offset += len;
                    first.parts.pop_front();
                }
                None => drop(self.fetched.pop_front()),
            }
        }
    }

    /// Starts as many copies as there is room for. `transfer` gives the unsent ranges of the one with a number, if it
    /// is from a GPU and nothing before it in the queue could still change its bytes.
    pub(super) fn fetch<'a>(&mut self, head: u64, transfer: impl Fn(u64) -> Option<(View<'a>, &'a Extents)>) {
        self.skip_to(head);
        while self.fetched.len() < AHEAD
            && let Some(copier) = transfer(self.next).and_then(|(view, _)| view.memory.copier())
            && let Ok(mut batch) = copier.batch(true).inspect_err(|error| tracing::error!(%error))
        {
            let mut parts = VecDeque::new();
            while let Some((view, ranges)) = transfer(self.next)
                && view.memory.copier().is_some_and(|copier| batch.is_for(copier))
                && let Some(len) = add_some(&mut batch, view, self.rest.get_or_insert_with(|| ranges.clone()))
            {
                parts.extend((len != 0).then_some((self.next, len)));
                self.next += u64::from(self.rest.take_if(|rest| rest.left() == 0).is_some());
            }
            if parts.is_empty() {
                break;
            }
            self.fetched.push_back(FetchedBatch { copy: batch.send(CopyTo::Host), memory: None, offset: 0, parts });
        }
    }

    /// Offers `write` up to `limit` of the next bytes of the transfer at the head, if they have been copied. Gives their
    /// number if it took them.
    pub(super) fn send(
        &mut self,
        head: u64,
        limit: u64,
        write: impl FnOnce(ZeroCopyBody<'_>, u64) -> bool,
    ) -> Result<Option<u64>, RmaFault> {
        let first = self.fetched.front_mut().filter(|first| first.parts[0].0 == head).ok_or(RmaFault::GpuCopy)?;
        let Some(outcome) = first.copy.outcome() else {
            self.is_awaited = true;
            return Ok(None);
        };
        let bytes = outcome.as_ref().map_err(|_| RmaFault::GpuCopy)?;
        // A link that goes on reading the buffer holds it, so it never has to be told to stop.
        let memory = first.memory.get_or_insert_with(|| Memory::keeping(bytes.clone()));
        let len = first.parts[0].1.min(limit as usize);
        let parts = [memory.span(first.offset, len).expect("it is kept")];
        if !write(ZeroCopyBody { memory, parts: &parts, until_arrival: false }, len as u64) {
            return Ok(None);
        }
        first.offset += len;
        first.parts[0].1 -= len;
        if first.parts[0].1 == 0 {
            first.parts.pop_front();
        }
        self.skip_to(head);
        Ok(Some(len as u64))
    }
}

/// Moves the first ranges into a batch, and returns their length. `None` if it is full, or the memory is retired.
fn add_some(batch: &mut Batch, view: View<'_>, ranges: &mut Extents) -> Option<usize> {
    let (room, before) = (batch.room().len(), batch.len());
    let pieces = view.locate(up_to(ranges.iter(), room as u64));
    let is_valid = pieces.take(MAX_PARTS).all(|piece| view.memory.add_to(batch, piece));
    ranges.advance((batch.len() - before) as u64);
    (room != 0 && is_valid).then_some(batch.len() - before)
}
