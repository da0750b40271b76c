//! The round of progress of a caller that has nothing else to do: when it polls, acks, ticks and gives up its core.

use std::time::{Duration, Instant};

use super::backoff::{CLOCK_EVERY, Caller, LONG_RUN, Round};
use super::shared::{Engine, Shared};
use crate::link::PollHint;
use crate::os::sync;

/// A program that spends this long between attempts has work of its own, and so keeps its core.
const OWN_WORK: Duration = Duration::from_micros(1);
/// This many messages in a row with no reply are a stream.
const STREAM_LEN: u64 = 4;
/// A reader right behind its writer makes each cache line cross several times. So a reader that has caught up with a stream
/// waits for this many pauses, about a microsecond. More streams faster, and delays the stream's last message.
const HEAD_START: u32 = 48;
/// With no background thread, calls tick this often. Less costs more system calls, and more notices new peers later.
const MANUAL_TICK_PERIOD: Duration = Duration::from_micros(200);
/// They read the clock once their work adds up to this. An operation or a busy round counts as 1.
const MANUAL_WORK: u32 = 64;

impl Engine {
    /// A round of progress. A caller that spins first waits a moment for it to be worth while.
    #[inline(never)]
    pub(super) fn poll_links(&mut self, caller: Caller) -> Round {
        self.poll_links_inline(caller)
    }

    #[inline(always)]
    pub(super) fn poll_links_inline(&mut self, caller: Caller) -> Round {
        let hint = match (self.protocol.messages_since_outgoing(), caller) {
            (0, Caller::Polling | Caller::Spinning) => PollHint::ReplyShortly,
            (0, _) => PollHint::Reply,
            (STREAM_LEN.., Caller::Polling | Caller::Spinning) => self.give_writer_head_start(),
            _ => PollHint::Anything,
        };
        if !self.protocol.progress(hint) {
            return self.after_empty_round(caller, hint);
        }
        self.tick_manually(1);
        self.after_busy_round()
    }

    /// Whether we have just sent, or are in the middle of a stream.
    #[cfg(feature = "tokio")]
    pub(super) fn expects_message_soon(&self) -> bool {
        matches!(self.protocol.messages_since_outgoing(), 0 | STREAM_LEN..)
    }

    #[inline(never)]
    fn give_writer_head_start(&mut self) -> PollHint {
        if self.empty_run.polls == 0 && self.protocol.links().has_caught_up_with_writer() {
            sync::pause(HEAD_START);
        }
        PollHint::Anything
    }

    #[inline]
    fn after_busy_round(&mut self) -> Round {
        self.empty_run.polls = 0;
        self.empty_run.next_clock = CLOCK_EVERY;
        Round::Busy
    }

    #[inline(never)]
    fn after_empty_round(&mut self, caller: Caller, hint: PollHint) -> Round {
        if self.tick_manually(MANUAL_WORK) {
            return self.after_busy_round();
        }
        self.empty_run.polls = self.empty_run.polls.wrapping_add(self.protocol.links().weight(hint));
        self.protocol.send_acks();
        if self.empty_run.polls < self.empty_run.next_clock { Round::Empty } else { self.time_empty_run(caller) }
    }

    #[cold]
    fn time_empty_run(&mut self, caller: Caller) -> Round {
        let (run, now) = (&mut self.empty_run, Instant::now());
        if run.next_clock == CLOCK_EVERY {
            run.since = now;
            run.polls = CLOCK_EVERY;
        }
        run.next_clock = run.polls + CLOCK_EVERY;
        if now < run.since + LONG_RUN {
            return Round::Empty;
        }
        let attempts = ((run.polls - CLOCK_EVERY) / self.protocol.links().weight(PollHint::Anything)).max(1);
        let time_per_attempt = (now - run.since) / attempts;
        run.polls = CLOCK_EVERY / 2;
        run.next_clock = CLOCK_EVERY;
        // What one poll takes shows how much of an attempt's time is the program's own.
        let (happened, poll_time) = (self.protocol.progress(PollHint::Anything), now.elapsed());
        match caller {
            _ if happened || self.protocol.tick(now, true) => Round::Busy,
            Caller::Polling => Round::ShouldYield,
            Caller::Attempting if time_per_attempt < poll_time + OWN_WORK => Round::ShouldYield,
            // A wait that may sleep never yields: beside a busy process, that costs a whole time slice.
            _ => Round::Empty,
        }
    }

    #[inline(never)]
    pub(super) fn round_between_events(&mut self) {
        self.protocol.progress_between_events();
        self.tick_manually(MANUAL_WORK / 2);
    }

    /// With no background thread, counts some work and ticks if that is due. Returns whether the tick found anything.
    #[inline(always)]
    pub(super) fn tick_manually(&mut self, work: u32) -> bool {
        let Some((_, done)) = &mut self.manual_ticks else { return false };
        *done += work;
        *done >= MANUAL_WORK && self.tick_if_due()
    }

    #[inline(never)]
    fn tick_if_due(&mut self) -> bool {
        let (Some((ticked_at, done)), now) = (&mut self.manual_ticks, Instant::now()) else { return false };
        *done = 0;
        if now < *ticked_at + MANUAL_TICK_PERIOD {
            // Nobody else will send the acks if this is the program's last call for a while.
            self.protocol.send_acks();
            return false;
        }
        *ticked_at = now;
        self.protocol.tick(now, true)
    }
}

impl Shared {
    /// Follows an empty attempt, once the lock is released.
    #[inline]
    pub(super) fn yield_if_contended(&self, caller: Caller, round: Round) {
        if round == Round::ShouldYield || self.engine.is_contended() {
            match caller {
                Caller::Attempting | Caller::Polling => std::thread::yield_now(),
                Caller::Spinning | Caller::Sleeping => sync::pause(HEAD_START),
            }
        }
    }
}
