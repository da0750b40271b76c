//! Tells from a channel's arrivals whether more flows would help, and then whether they do.
//!
//! If the sockets run dry in the middle of a long frame, the sender has handed its bytes over and we are ready for them,
//! so it is the network that holds them up. The gauge adds up those *waits*. A sender that is idle and a receiver that is
//! slow cause none. Only a trial can tell a cap on each flow from a cap on the whole line.

use std::time::{Duration, Instant};

/// Arrivals are judged in samples of this length. Shorter ones are noisier, and longer ones delay the flows.
const SAMPLE_LEN: usize = 1 << 20;
/// A sample is *slow* if half of its time went in waits, and at least this much for each byte. A shorter wait is about
/// what a core takes to send the byte, and further flows bring no further cores.
const SLOW_NANOS_PER_BYTE: f64 = 0.4;
/// The slow samples in a row that lead to a first trial. With fewer, a thread that loses its core leads to one.
const FIRST_RUN: u32 = 4;
/// After each trial that fails, the next needs a run this many times as long, up to a limit. Smaller numbers notice a
/// change in the network sooner, and open more sockets in vain.
const BACKOFF: u32 = 16;
const LONGEST_RUN: u32 = 16 << 10;
/// Flows that have brought nothing after both this time and this length are given up. That allows for several round
/// trips, and for the bytes that were queued on the first socket. More holds useless sockets for longer.
const OPENING_TIME: Duration = Duration::from_secs(2);
const OPENING_LEN: usize = 32 << 20;
/// Flows are judged over periods of at least this time and length. The time lets new sockets gain speed on a long
/// line. More keeps useless flows open for longer.
const PERIOD: Duration = Duration::from_millis(400);
const PERIOD_LEN: usize = 4 << 20;
/// Flows help if they cut the wait for each byte to this part or less. A higher part would mistake noise for help.
const HELPFUL_PART: f64 = 0.8;
/// Flows close after this many periods in a row without help. With one, a hiccup would close them.
const FAILED_PERIODS: u32 = 2;
/// Once the flows leave next to no wait, the cause of the waits may be gone, and one socket is then a little faster. So
/// they close after this many such periods, and after twice as many each time. Fewer interrupt needed flows more often.
const FIRST_FAST_PERIODS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Advice {
    OpenFlows,
    CloseFlows,
}

/// Some arrivals.
#[derive(Clone, Copy, Default)]
struct Arrivals {
    len: usize,
    waited: Duration,
}

impl Arrivals {
    fn nanos_per_byte(self) -> f64 {
        self.waited.as_nanos() as f64 / self.len as f64
    }

    fn add(&mut self, more: Self) {
        (self.len, self.waited) = (self.len + more.len, self.waited + more.waited);
    }
}

#[derive(Clone, Copy)]
enum Stage {
    /// The slow samples in a row so far, and their sum.
    Watching { run: u32, sum: Arrivals },
    /// Flows have been asked for. Meanwhile this has come on one socket.
    Asking { sum: Arrivals },
    /// Flows are in use. One socket made us wait `alone` nanoseconds for each byte.
    Judging { alone: f64, failed_periods: u32, fast_periods: u32 },
}

const WATCHING: Stage = Stage::Watching { run: 0, sum: Arrivals { len: 0, waited: Duration::ZERO } };

pub(super) struct Gauge {
    stage: Stage,
    /// The sample or period that is under way, and when it began.
    current: Arrivals,
    start: Instant,
    waiting_since: Option<Instant>,
    needed_run: u32,
    max_fast_periods: u32,
}

impl Gauge {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            stage: WATCHING,
            current: Arrivals::default(),
            start: now,
            waiting_since: None,
            needed_run: FIRST_RUN,
            max_fast_periods: FIRST_FAST_PERIODS,
        }
    }

    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        self.waiting_since.is_some()
    }

    pub(super) fn begin_wait(&mut self, now: Instant) {
        self.waiting_since = Some(now);
    }

    pub(super) fn end_wait(&mut self, now: Instant) {
        self.current.waited += self.waiting_since.take().map_or(Duration::ZERO, |since| now - since);
    }

    /// Counts bytes that have arrived on a channel that `has_flows` or not. It reads the clock only at the end of a sample.
    #[inline]
    pub(super) fn count(&mut self, len: usize, has_flows: bool, clock: impl FnOnce() -> Instant) -> Option<Advice> {
        let samples_before = self.current.len / SAMPLE_LEN;
        self.current.len += len;
        if self.current.len / SAMPLE_LEN == samples_before { None } else { self.end_sample(has_flows, clock()) }
    }

    fn end_sample(&mut self, has_flows: bool, now: Instant) -> Option<Advice> {
        let (current, time) = (self.current, now - self.start);
        let (stage, advice) = match self.stage {
            // The other end has asked for them, so only it knows what one socket did.
            Stage::Watching { .. } if has_flows => (WATCHING, None),
            Stage::Watching { .. } if current.waited < time / 2 => (WATCHING, None),
            Stage::Watching { .. } if current.nanos_per_byte() < SLOW_NANOS_PER_BYTE => (WATCHING, None),
            Stage::Watching { run, mut sum } => {
                sum.add(current);
                if run + 1 < self.needed_run {
                    (Stage::Watching { run: run + 1, sum }, None)
                } else {
                    // The trial counts as failed until it has shown otherwise, since the flows may never open.
                    self.needed_run = LONGEST_RUN.min(self.needed_run * BACKOFF);
                    (Stage::Asking { sum }, Some(Advice::OpenFlows))
                }
            }
            Stage::Asking { .. } if time < OPENING_TIME || current.len < OPENING_LEN => return None,
            Stage::Judging { .. } if time < PERIOD || current.len < PERIOD_LEN => return None,
            Stage::Judging { alone, fast_periods, .. } if self.have_flows_helped(alone) => {
                self.needed_run = FIRST_RUN;
                let fast_periods = fast_periods + u32::from(current.nanos_per_byte() < SLOW_NANOS_PER_BYTE);
                if fast_periods < self.max_fast_periods {
                    (Stage::Judging { alone, failed_periods: 0, fast_periods }, None)
                } else {
                    self.max_fast_periods = self.max_fast_periods.saturating_mul(2);
                    (WATCHING, Some(Advice::CloseFlows))
                }
            }
            Stage::Judging { alone, failed_periods, fast_periods } if failed_periods + 1 < FAILED_PERIODS => {
                (Stage::Judging { alone, failed_periods: failed_periods + 1, fast_periods }, None)
            }
            Stage::Asking { .. } | Stage::Judging { .. } => {
                self.needed_run = self.needed_run.max(FIRST_RUN * BACKOFF);
                (WATCHING, Some(Advice::CloseFlows))
            }
        };
        (self.stage, self.current, self.start) = (stage, Arrivals::default(), now);
        advice
    }

    fn have_flows_helped(&self, alone: f64) -> bool {
        self.current.len >= PERIOD_LEN && self.current.nanos_per_byte() <= alone * HELPFUL_PART
    }

    /// The peer's frames have moved to another flow.
    pub(super) fn note_switch(&mut self, clock: impl FnOnce() -> Instant) {
        if let Stage::Asking { mut sum } = self.stage {
            sum.add(std::mem::take(&mut self.current));
            self.stage = Stage::Judging { alone: sum.nanos_per_byte(), failed_periods: 0, fast_periods: 0 };
            self.start = clock();
        }
    }

    /// The channel is down to one socket again, perhaps before a whole period has passed.
    pub(super) fn note_flows_closed(&mut self, now: Instant) {
        if matches!(self.stage, Stage::Judging { alone, .. } if self.have_flows_helped(alone)) {
            self.needed_run = FIRST_RUN;
        }
        (self.stage, self.current, self.start) = (WATCHING, Arrivals::default(), now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Brings mebibytes that each take `busy` and then `waited` microseconds. Gives the first advice, and after how many.
    fn first_advice(gauge: &mut Gauge, now: &mut Instant, busy: u64, waited: u64) -> Option<(u32, Advice)> {
        (1..=10_000).find_map(|count| {
            *now += Duration::from_micros(busy);
            gauge.begin_wait(*now);
            *now += Duration::from_micros(waited);
            gauge.end_wait(*now);
            Some((count, gauge.count(1 << 20, false, || *now)?))
        })
    }

    #[test]
    fn a_fast_line_a_slow_receiver_and_an_idle_sender_get_no_flows() {
        for (busy, waited) in [(100, 200), (8000, 0), (100_000, 8000)] {
            let mut now = Instant::now();
            assert_eq!(first_advice(&mut Gauge::new(now), &mut now, busy, waited), None);
        }
    }

    #[test]
    fn flows_that_leave_no_wait_give_way_to_one_socket_ever_more_rarely() {
        let mut now = Instant::now();
        let gauge = &mut Gauge::new(now);
        for periods in [4, 8] {
            assert_eq!(first_advice(gauge, &mut now, 200, 2000), Some((4, Advice::OpenFlows)));
            gauge.note_switch(|| now);
            assert_eq!(first_advice(gauge, &mut now, 300, 100), Some((periods * 1000, Advice::CloseFlows)));
            gauge.note_flows_closed(now);
        }
    }

    #[test]
    fn flows_stay_while_they_help_and_are_tried_more_rarely_after_each_failure() {
        let mut now = Instant::now();
        let gauge = &mut Gauge::new(now);
        assert_eq!(first_advice(gauge, &mut now, 200, 8000), Some((4, Advice::OpenFlows)));
        // These never open.
        assert_eq!(first_advice(gauge, &mut now, 200, 8000), Some((244, Advice::CloseFlows)));
        assert_eq!(first_advice(gauge, &mut now, 200, 8000), Some((64, Advice::OpenFlows)));
        gauge.note_switch(|| now);
        assert_eq!(first_advice(gauge, &mut now, 200, 7500), Some((104, Advice::CloseFlows)));
        assert_eq!(first_advice(gauge, &mut now, 200, 8000), Some((1024, Advice::OpenFlows)));
        gauge.note_switch(|| now);
        assert_eq!(first_advice(gauge, &mut now, 200, 2000), None);
        gauge.note_flows_closed(now);
        assert_eq!(first_advice(gauge, &mut now, 200, 8000), Some((4, Advice::OpenFlows)));
    }
}
