//! How long a caller that finds nothing goes on spinning.

use std::time::{Duration, Instant};

/// A run of empty polls reads the clock after this many polls of a ring, or their equal in time. Fewer costs more clock
/// reads, and more overshoots a spin's limit by more.
pub(super) const CLOCK_EVERY: u32 = 256;
/// A run this long is not the gap in a round trip, so it ticks and may yield the core. A shorter one would slow a
/// conversation over a network, and a longer one keeps the core from a peer that shares it.
pub(super) const LONG_RUN: Duration = Duration::from_micros(30);
/// After spins that only kept the peer from running, up to this many waits in a row do without. More suits a shared core,
/// and is slower to notice that the core is no longer shared.
const MAX_SKIPPED_SPINS: u32 = 64;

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
    ShouldYield,
}

/// The current run of empty polls.
pub(super) struct EmptyRun {
    /// Its length in polls of a ring, the length at which to read the clock next, and what the clock first said.
    pub(super) polls: u32,
    pub(super) next_clock: u32,
    pub(super) since: Instant,
}

/// Learns whether spins pay.
#[derive(Default)]
pub(super) struct Backoff {
    /// The waits that are still to do without a spin, and how many will after the next wasted one.
    spins_to_skip: u32,
    next_skip: u32,
}

/// The spin of one wait, by a thread or a task.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Spin {
    #[default]
    NotBegun,
    /// Since this time, once the clock has been read.
    Going(Option<Instant>),
    /// It ran out at this time.
    Spent(Instant),
    Skipped,
}

impl Spin {
    /// Whether to go on spinning. The limit is checked only if `now` is given.
    pub(super) fn goes_on(&mut self, backoff: &mut Backoff, limit: Duration, now: Option<Instant>) -> bool {
        *self = match (*self, now) {
            (Self::NotBegun, _) if limit.is_zero() => Self::Skipped,
            (Self::NotBegun, _) if backoff.spins_to_skip != 0 => {
                backoff.spins_to_skip -= 1;
                Self::Skipped
            }
            (Self::NotBegun | Self::Going(None), _) => Self::Going(now),
            (Self::Going(Some(since)), Some(now)) if now - since >= limit => Self::Spent(now),
            (same, _) => same,
        };
        matches!(self, Self::Going(_))
    }

    /// Something has happened, so more may follow, and the spin may begin again.
    pub(super) fn end(&mut self, backoff: &mut Backoff) {
        match std::mem::take(self) {
            Self::Going(_) => backoff.next_skip = 0,
            // The spin found nothing, and the sleep after it was soon over: the peer was probably waiting for our core.
            Self::Spent(at) if at.elapsed() < 4 * LONG_RUN => {
                backoff.spins_to_skip = backoff.next_skip;
                backoff.next_skip = (2 * backoff.next_skip).clamp(1, MAX_SKIPPED_SPINS);
            }
            _ => {}
        }
    }
}
