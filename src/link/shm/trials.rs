//! Finding the fastest way for a channel's bulk data by trying each now and then.
//!
//! Where the two cores share a cache, the ring is nearly three times as fast as the kernel's copy. Where they do not, it is
//! half as fast, unless it is written past the cache. The scheduler or a hypervisor may move either end at any time, so
//! nothing but a measurement can tell. A *trial* is one pulled frame, and then a frame through the ring in each way.

use std::time::Duration;

use crate::memory::Caching;

/// The bytes between two trials double from the first figure to the second while they confirm our choices. Fewer send
/// more bytes the slow ways, and more keep a wrong choice for longer.
const SHORTEST_PERIOD: usize = 256 << 10;
const LONGEST_PERIOD: usize = 8 << 20;

/// What the next frame of a trial is to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TrialStep {
    Pull,
    Ring(Caching),
}

/// A choice that changes only after several trials in a row, since an interrupt can spoil any one of them.
#[derive(Default)]
struct Vote(i8);

impl Vote {
    /// More ignores more spoilt trials, and follows a real change later.
    const MOST: i8 = 2;

    fn is_yes(&self) -> bool {
        self.0 > 0
    }

    /// Returns whether the answer only confirms a settled choice.
    fn cast(&mut self, is_yes: bool) -> bool {
        let before = self.0;
        self.0 = (before + if is_yes { 1 } else { -1 }).clamp(1 - Self::MOST, Self::MOST);
        self.0 == before
    }
}

#[derive(Default)]
pub(super) struct Trials {
    step: Option<TrialStep>,
    /// The bytes until the next trial, and between the last two.
    until_next: usize,
    period: usize,
    /// How long this trial's frame took through the cache.
    cached_time: Duration,
    bypasses_cache: Vote,
    ring_beats_pull: Vote,
}

impl Trials {
    pub(super) fn step(&self) -> Option<TrialStep> {
        self.step
    }

    /// How to store the next frame in the ring.
    pub(super) fn caching(&self) -> Caching {
        match self.step {
            Some(TrialStep::Ring(caching)) => caching,
            _ if self.bypasses_cache.is_yes() => Caching::Bypass,
            _ => Caching::Usual,
        }
    }

    /// Whether the ring alone is so much faster than the kernel's copy that any pull would slow it.
    pub(super) fn ring_beats_pull(&self) -> bool {
        self.ring_beats_pull.is_yes()
    }

    /// Counts a frame that was not timed.
    pub(super) fn count(&mut self, len: usize) {
        self.until_next = self.until_next.saturating_sub(len);
        self.step = match self.step {
            Some(TrialStep::Pull) => Some(TrialStep::Ring(Caching::Usual)),
            None if self.until_next == 0 => Some(TrialStep::Pull),
            unchanged => unchanged,
        };
    }

    /// Takes the time of a trial's frame through the ring, and what the peer's latest pull took for as many bytes.
    pub(super) fn record(&mut self, time: Duration, pull_time: Duration) {
        if self.step == Some(TrialStep::Ring(Caching::Usual)) {
            self.cached_time = time;
            self.step = Some(TrialStep::Ring(Caching::Bypass));
            return;
        }
        // The ring costs both cores, so it must win clearly.
        let beats_pull = self.cached_time.min(time) * 5 < pull_time * 3;
        let is_settled = self.bypasses_cache.cast(time < self.cached_time) & self.ring_beats_pull.cast(beats_pull);
        self.period = if is_settled { 2 * self.period } else { 0 }.clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
        self.until_next = self.period;
        self.step = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends frames until `count` trials have ended, on a machine with these times in nanoseconds. Gives the bytes sent.
    fn run(trials: &mut Trials, count: usize, [cached, bypassed, pulled]: [u64; 3]) -> usize {
        let (mut sent, mut ended) = (0, 0);
        while ended < count {
            if let Some(TrialStep::Ring(caching)) = trials.step() {
                let time = if caching == Caching::Usual { cached } else { bypassed };
                trials.record(Duration::from_nanos(time), Duration::from_nanos(pulled));
                ended += usize::from(trials.step().is_none());
            } else {
                trials.count(16 << 10);
            }
            sent += 16 << 10;
        }
        sent
    }

    #[test]
    fn the_choices_follow_the_cores_and_ignore_one_spoilt_trial() {
        let (near, far, mut trials) = ([600, 1200, 1600], [2700, 1200, 1600], Trials::default());
        let choices = |trials: &Trials| (trials.caching() == Caching::Bypass, trials.ring_beats_pull());
        run(&mut trials, 10, near);
        assert_eq!(choices(&trials), (false, true));
        assert!(run(&mut trials, 1, far) >= LONGEST_PERIOD);
        assert_eq!(choices(&trials), (false, true));
        assert!(run(&mut trials, 1, far) < 2 * SHORTEST_PERIOD);
        assert_eq!(choices(&trials), (true, false));
    }
}
