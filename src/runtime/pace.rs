//! How a caller with nothing to do spends its time: when it polls, acks, ticks, spins and gives up its core.

use std::time::{Duration, Instant};

use super::shared::{Engine, Shared};
use crate::link::PollHint;
use crate::os::sync;

/// An empty run reads the clock after this many polls of a ring, or their equal in time.
pub(super) const CLOCK_EVERY: u32 = 256;
/// An empty run this long is not the gap in a round trip, so it looks for new peers.
pub(super) const LONG_RUN: Duration = Duration::from_micros(30);
/// A program that spends this long between attempts has work of its own, and so needs its core.
const WORK: Duration = Duration::from_micros(1);
/// Acks wait for this many empty polls of a ring, so that a sender who is only a little slower gets them in batches.
const ACK_DELAY: u32 = 4;
/// Or this many if we have sent a message since we received one: its answer may lead to one that they can ride on.
const ACK_DELAY_AFTER_SEND: u32 = 96;
/// This many messages in a row with no reply are a stream. A reader on the heels of its writer makes each cache line
/// cross several times, so one that has caught up waits for `HEAD_START` pauses, about a microsecond.
const STREAM: u64 = 4;
const HEAD_START: u32 = 48;
/// With no background thread, this is how often calls tick.
const MANUAL_TICK: Duration = Duration::from_micros(200);
const MANUAL_WORK: u32 = 64;
/// After spins that only kept the peer from running, up to this many waits in a row do without.
const MOST_SKIPPED_SPINS: u32 = 64;

/// What the caller does if an attempt finds nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    /// Whatever it likes.
    Attempting,
    /// It tries again, for ever.
    Polling,
    /// It spins for a while, and then sleeps.
    Spinning,
    /// It sleeps.
    Sleeping,
}

/// What a round of progress came to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Round {
    Busy,
    Empty,
    /// The caller has done nothing but poll for so long that others should get its core.
    Stale,
}

pub(super) struct Backoff {
    /// The current run of empty polls, in polls of a ring; when in it to read the clock; and what that first said.
    polls: u32,
    next_clock: u32,
    since: Instant,
    /// With no background thread: when we last ticked, and the work done since the clock was read.
    manual: Option<(Instant, u32)>,
    /// The waits that are still to do without a spin, and how many will after the next wasted one.
    spins_to_skip: u32,
    next_skip: u32,
}

impl Backoff {
    pub(super) fn new(has_background: bool) -> Self {
        let (since, manual) = (Instant::now(), (!has_background).then(|| (Instant::now(), 0)));
        Self { polls: 0, next_clock: CLOCK_EVERY, since, manual, spins_to_skip: 0, next_skip: 0 }
    }

    /// Whether the wait that now begins should spin before it sleeps.
    pub(super) fn begin_spin(&mut self) -> bool {
        let skipped = self.spins_to_skip != 0;
        self.spins_to_skip -= u32::from(skipped);
        !skipped
    }

    pub(super) fn note_fruitful_spin(&mut self) {
        self.next_skip = 0;
    }

    /// A spin found nothing, and the sleep after it was soon over: the peer was probably waiting for our core.
    pub(super) fn note_wasted_spin(&mut self) {
        self.spins_to_skip = self.next_skip;
        self.next_skip = (2 * self.next_skip).clamp(1, MOST_SKIPPED_SPINS);
    }
}

impl Engine {
    /// A round of progress for a caller that has nothing else to do. One that spins first waits a moment for it to be
    /// worth while.
    #[inline(always)]
    pub(super) fn look_for_news(&mut self, caller: Caller) -> Round {
        let expect = match (self.protocol.unanswered_messages(), caller) {
            (0, Caller::Polling | Caller::Spinning) => PollHint::ReplyShortly,
            (0, _) => PollHint::Reply,
            (STREAM.., Caller::Polling | Caller::Spinning) => self.give_head_start(),
            _ => PollHint::Anything,
        };
        if !self.protocol.progress(expect) {
            return self.after_empty_round(caller, expect);
        }
        self.tick_by_hand(1);
        self.after_busy_round()
    }

    /// Whether we have just sent, or are in the middle of a stream.
    #[cfg(feature = "tokio")]
    pub(super) fn expects_message_soon(&self) -> bool {
        matches!(self.protocol.unanswered_messages(), 0 | STREAM..)
    }

    #[inline(always)]
    fn after_busy_round(&mut self) -> Round {
        (self.pace.polls, self.pace.next_clock) = (0, CLOCK_EVERY);
        Round::Busy
    }

    #[inline(never)]
    fn give_head_start(&mut self) -> PollHint {
        if self.pace.polls == 0 && self.protocol.links().has_caught_up_with_writer() {
            sync::pause(HEAD_START);
        }
        PollHint::Anything
    }

    #[inline(never)]
    fn after_empty_round(&mut self, caller: Caller, expect: PollHint) -> Round {
        if self.tick_by_hand(MANUAL_WORK) {
            return self.after_busy_round();
        }
        self.pace.polls = self.pace.polls.wrapping_add(self.protocol.links().weight(expect));
        let awaits_answer = expect == PollHint::ReplyShortly;
        if self.pace.polls >= if awaits_answer { ACK_DELAY_AFTER_SEND } else { ACK_DELAY } {
            self.protocol.send_acks();
        }
        if self.pace.polls < self.pace.next_clock { Round::Empty } else { self.time_empty_run(caller) }
    }

    #[inline(never)]
    pub(super) fn round_between_events(&mut self) {
        self.protocol.progress_between_events();
        self.tick_by_hand(MANUAL_WORK / 2);
    }

    /// With no background thread, ticks if one is due. The clock is read once `work` has added up to [`MANUAL_WORK`].
    /// Returns whether the tick found anything.
    #[inline(always)]
    pub(super) fn tick_by_hand(&mut self, work: u32) -> bool {
        let Some((_, done)) = &mut self.pace.manual else { return false };
        *done += work;
        *done >= MANUAL_WORK && self.tick_if_due()
    }

    #[inline(never)]
    fn tick_if_due(&mut self) -> bool {
        let (Some((ticked_at, done)), now) = (&mut self.pace.manual, Instant::now()) else { return false };
        *done = 0;
        if now < *ticked_at + MANUAL_TICK {
            // Nobody else will send them if this is the program's last call for a while.
            self.protocol.send_acks();
            return false;
        }
        *ticked_at = now;
        self.protocol.tick(now, true)
    }

    #[cold]
    fn time_empty_run(&mut self, caller: Caller) -> Round {
        let (pace, now) = (&mut self.pace, Instant::now());
        if pace.next_clock == CLOCK_EVERY {
            (pace.since, pace.polls) = (now, CLOCK_EVERY);
        }
        pace.next_clock = pace.polls + CLOCK_EVERY;
        if now < pace.since + LONG_RUN {
            return Round::Empty;
        }
        let attempts = ((pace.polls - CLOCK_EVERY) / self.protocol.links().weight(PollHint::Anything)).max(1);
        let period = (now - pace.since) / attempts;
        (pace.polls, pace.next_clock) = (CLOCK_EVERY / 2, CLOCK_EVERY);
        // What one poll takes shows how much of the period is the program's.
        let (happened, poll_time) = (self.protocol.progress(PollHint::Anything), now.elapsed());
        match caller {
            _ if happened || self.protocol.tick(now, true) => Round::Busy,
            Caller::Polling => Round::Stale,
            Caller::Attempting if period < poll_time + WORK => Round::Stale,
            // Beside a busy process, a yield costs a whole time slice.
            _ => Round::Empty,
        }
    }
}

impl Shared {
    /// Follows an empty attempt, once the lock is released.
    #[inline(always)]
    pub(super) fn stand_back(&self, caller: Caller, round: Round) {
        if round == Round::Stale || self.engine.is_contended() {
            match caller {
                Caller::Attempting | Caller::Polling => std::thread::yield_now(),
                Caller::Spinning | Caller::Sleeping => sync::pause(HEAD_START),
            }
        }
    }
}
