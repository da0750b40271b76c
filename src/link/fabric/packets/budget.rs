//! The account of a link's completion queue, which on `verbs` nothing else keeps from overrunning.
//!
//! Every operation takes an entry, even an injected one that is never reported. That has surely left the queue only
//! once a later send of its channel has been reported.

use crate::link::fabric::raw::{Code, FiResult};

/// The most injected packets in a row. They have no completion, and tcp queues any number.
const LONGEST_RUN: usize = 64;

pub(crate) struct QueueBudget {
    /// Half is for injected packets, three eighths for other operations, and the rest for receives.
    entries: usize,
    injected: usize,
    reported: usize,
    run: u32,
}

impl QueueBudget {
    /// For a queue with this many entries, or one that the provider guards.
    pub(crate) fn new(entries: Option<usize>) -> Self {
        Self { entries: entries.unwrap_or(usize::MAX), injected: 0, reported: 0, run: LONGEST_RUN as u32 }
    }

    pub(crate) fn share_among(&mut self, channels: usize) {
        self.run = (self.entries / 4 / channels.max(1)).min(LONGEST_RUN) as u32;
    }

    /// Whether a channel whose last `run` packets were injected may inject another.
    #[inline(always)]
    pub(crate) fn allows_inject(&self, run: u32) -> bool {
        run < self.run && self.injected < self.entries / 2
    }

    #[inline(always)]
    pub(crate) fn add_injected(&mut self) {
        self.injected += 1;
    }

    pub(crate) fn confirm_injected(&mut self, count: u32) {
        self.injected -= count as usize;
    }

    #[inline(always)]
    pub(crate) fn is_full(&self) -> bool {
        self.reported >= self.entries / 8 * 3
    }

    /// Posts an operation that will be reported, if there is room.
    #[inline(always)]
    pub(crate) fn charge(&mut self, post: impl FnOnce() -> FiResult) -> FiResult {
        if self.is_full() { Err(Code::AGAIN) } else { post().map(|()| self.add_reported()) }
    }

    #[inline(always)]
    pub(crate) fn add_reported(&mut self) {
        self.reported += 1;
    }

    pub(crate) fn refund(&mut self, count: usize) {
        self.reported -= count;
    }
}
