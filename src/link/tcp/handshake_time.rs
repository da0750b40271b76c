//! Decides how long a poll may spend on TLS handshakes.
//!
//! A step of one takes as long as a hundred small reads. So a program that polls often takes one step in each poll, and a
//! flood barely delays its open channels. A program that polls seldom takes more, or the peers' deadlines would pass while
//! they waited for us.

use std::time::{Duration, Instant};

/// Handshakes get the time since the last poll, divided by this. A smaller number takes more from a busy program, and a
/// larger one slows a burst of clients.
const DIVISOR: u32 = 2;
/// The most that they get. More delays the open channels, and less serves too few at a program that polls once a second.
const LONGEST: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct HandshakeTime {
    /// The latest poll that we know of. Most polls do not read the clock, so the ticks stand in for them.
    polled_at: Option<Instant>,
    ticked_at: Option<Instant>,
}

impl HandshakeTime {
    /// The time after which a poll that begins its steps `now` begins no further one.
    pub(super) fn end_of_steps(&self, now: Instant) -> Instant {
        now + self.polled_at.map_or(Duration::ZERO, |at| (now.saturating_duration_since(at) / DIVISOR).min(LONGEST))
    }

    pub(super) fn note_steps(&mut self, ended_at: Instant) {
        self.polled_at = Some(ended_at);
    }

    /// The poll of this tick has yet to come, so only the tick before counts.
    pub(super) fn note_tick(&mut self, now: Instant) {
        self.polled_at = self.polled_at.max(self.ticked_at.replace(now));
    }

    /// A sleep ends as soon as a peer sends, so it keeps nobody waiting.
    pub(super) fn note_sleep(&mut self) {
        *self = Self::default();
    }
}
