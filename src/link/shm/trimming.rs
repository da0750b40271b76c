//! Giving the system back the pages of rings that have gone idle.
//!
//! Passes over the rings come a second apart. At the first that finds a ring idle, its reader frees all that it has
//! read. At the next, its writer drops the pages that are free.

use std::time::{Duration, Instant};

use super::peer::{Peer, RECORD_COST};
use crate::memory::Table;

/// With a longer period idle rings keep their pages for longer. With a shorter one, more pages are faulted in again.
const PERIOD: Duration = Duration::from_secs(1);
/// A pass is planned once records of this cost have come. More leaves pages behind, and less wakes a quiet endpoint.
const WORTH_A_PASS: usize = 16 * RECORD_COST;
/// A pass goes in steps of this many system calls. Longer steps hold the lock for longer, and shorter ones slow the pass.
const STEP: usize = 16;
const STEP_PAUSE: Duration = Duration::from_millis(1);
/// The peer's passes are not in step with ours, so an idle ring is trimmed at this many passes in a row.
const PASSES: u8 = 3;

#[derive(Default)]
pub(super) struct RingTrimmer {
    /// The cost of what was received since the last pass was planned.
    received: usize,
    due: Option<Instant>,
    /// Where the current pass has got to, and whether it has found need for another.
    cursor: usize,
    unfinished: bool,
}

impl RingTrimmer {
    pub(super) fn count_received(&mut self, cost: usize) {
        self.received = self.received.saturating_add(cost);
    }

    /// When to [run](Self::run) next, if ever.
    pub(super) fn due(&mut self, now: Instant) -> Option<Instant> {
        if self.due.is_none() && self.received >= WORTH_A_PASS {
            self.due = Some(now + PERIOD);
            self.received = 0;
        }
        self.due
    }

    pub(super) fn run(&mut self, peers: &mut Table<Peer>, now: Instant) {
        if self.due(now).is_none_or(|due| now < due) {
            return;
        }
        let mut calls = 0;
        while self.cursor < peers.key_limit() && calls < STEP {
            if let Some(Peer { rings: Some(rings), trimmed_traffic: traffic, idle_passes: passes, referrer, .. }) =
                peers.get_mut(self.cursor)
            {
                let idle = std::mem::replace(traffic, rings.traffic()) == rings.traffic();
                *passes = if idle { passes.saturating_add(1) } else { 0 };
                if (1..=PASSES).contains(passes) {
                    rings.free_all_read();
                    referrer.trim();
                    calls += usize::from(rings.drop_free_pages());
                }
                self.unfinished |= *passes < PASSES;
            }
            self.cursor += 1;
        }
        self.due = if self.cursor < peers.key_limit() {
            Some(now + STEP_PAUSE)
        } else {
            self.cursor = 0;
            std::mem::take(&mut self.unfinished).then(|| now + PERIOD)
        };
    }
}
