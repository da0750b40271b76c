//! Counts the entries in a link's completion queue, which on `verbs` nothing else keeps from overrunning.
//!
//! Every operation takes an entry, even an injected packet, which is never reported. Such a packet has surely left the
//! queue only once a later send of its channel has been reported.

/// The most injected packets in a row. More let tcp queue packets unseen, and fewer cost completions.
const LONGEST_RUN: usize = 64;

pub(crate) struct QueueBudget {
    /// Half is for injected packets, three eighths for other operations, and the rest for receives.
    entries: usize,
    /// The entries that injected packets may still hold.
    pub(super) injected: usize,
    /// The unfinished sends and RMAs that will be reported.
    pub(crate) reported: usize,
    longest_run: usize,
}

impl QueueBudget {
    /// For a queue with this many entries, or one that the provider guards.
    pub(super) fn new(entries: Option<usize>) -> Self {
        Self { entries: entries.unwrap_or(usize::MAX), injected: 0, reported: 0, longest_run: LONGEST_RUN }
    }

    pub(super) fn share_among(&mut self, channels: usize) {
        self.longest_run = (self.entries / 4 / channels.max(1)).min(LONGEST_RUN);
    }

    /// Whether a channel whose last `run` packets were injected may inject another.
    pub(super) fn allows_inject(&self, run: u32) -> bool {
        (run as usize) < self.longest_run && self.injected < self.entries / 2
    }

    /// Whether there is no room for another operation that will be reported.
    pub(crate) fn is_full(&self) -> bool {
        self.reported >= self.entries / 8 * 3
    }
}
