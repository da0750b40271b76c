//! The client's loops: they keep a number of operations in flight for the length of a pass.
//!
//! Between operations [`Pipeline`] reads no clock, uses no atomic and allocates nothing: it publishes its progress a
//! hundred times in all.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::Result;
use hdrhistogram::Histogram;

use super::events::{EventLoop, Input};
use super::operations::Operation;

pub struct Pipeline<'a, O> {
    operation: &'a mut O,
    max_in_flight: u64,
    /// The number of the next operation to start.
    started: u64,
    done: u64,
    end: u64,
    /// More operations are started when `done` reaches this.
    refill_at: u64,
    /// Progress is published when `done` reaches this.
    publish_at: u64,
    published: u64,
    publish_every: u64,
    progress: &'a AtomicU64,
}

impl<'a, O> Pipeline<'a, O> {
    /// A loop that does the operations with these numbers, and adds them to `progress`.
    pub fn new(operation: &'a mut O, numbers: Range<u64>, max_in_flight: u64, progress: &'a AtomicU64) -> Self {
        let Range { start, end } = numbers;
        Self {
            operation,
            max_in_flight,
            started: start,
            done: start,
            end,
            refill_at: start,
            publish_at: start,
            published: start,
            publish_every: (end - start).div_ceil(100),
            progress,
        }
    }
}

impl<O: Operation> EventLoop for Pipeline<'_, O> {
    #[inline(always)]
    fn proceed(&mut self) -> Result<bool> {
        if self.done >= self.publish_at {
            self.progress.fetch_add(self.done - self.published, Ordering::Relaxed);
            self.published = self.done;
            self.publish_at = self.end.min(self.done + self.publish_every);
            if self.done == self.end {
                return Ok(false);
            }
        }
        let (mut started, limit) = (self.started, self.end.min(self.done + self.max_in_flight));
        let operation = &mut *self.operation;
        while started < limit && operation.start(started)? {
            started += 1;
        }
        self.started = started;
        // Operations start in bursts, once an eighth have completed. After `Error::Full`, any event may mean room.
        self.refill_at =
            if started < limit { 0 } else { self.publish_at.min(self.done + self.max_in_flight.div_ceil(8)) };
        Ok(true)
    }

    #[inline(always)]
    fn take(&mut self, input: Input<'_>) -> Result<bool> {
        self.done += u64::from(self.operation.take(self.done, input)?);
        Ok(self.done >= self.refill_at)
    }
}

/// Records the nanoseconds that each operation takes. Only one may be in flight.
pub struct Timed<'a, O> {
    operation: &'a mut O,
    latencies: &'a mut Histogram<u64>,
    /// When the unfinished operation was first tried.
    began: Option<Instant>,
}

impl<'a, O> Timed<'a, O> {
    pub fn new(operation: &'a mut O, latencies: &'a mut Histogram<u64>) -> Self {
        Self { operation, latencies, began: None }
    }
}

impl<O: Operation> Operation for Timed<'_, O> {
    #[inline(always)]
    fn start(&mut self, number: u64) -> Result<bool> {
        self.began.get_or_insert_with(Instant::now);
        self.operation.start(number)
    }

    #[inline(always)]
    fn take(&mut self, done: u64, input: Input<'_>) -> Result<bool> {
        let completes = self.operation.take(done, input)?;
        if let Some(began) = self.began.take_if(|_| completes) {
            self.latencies.saturating_record(began.elapsed().as_nanos() as u64);
        }
        Ok(completes)
    }
}
