//! Bounds the clients of an encrypting listener that have yet to prove themselves, since each holds a TLS session.
//!
//! At the bound, further clients wait in the kernel's queue, where they cost us nothing. So a burst of real clients is
//! only slowed. Once the queue has stopped moving, the oldest strangers lose their places.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::link::Sleep;

/// Each holds about 10 KiB, and under 200 KiB at worst. More let a larger flood pass without delaying real clients.
const MAX_STRANGERS: usize = 1024;
/// A stranger keeps its place for this long, and for as long as others leave theirs this often. A shorter time clears a
/// flood sooner, and may drop a real client that is distant or busy.
const GRACE: Duration = Duration::from_secs(2);
/// How often a full listener looks for room. A longer period delays a burst of clients, and a shorter one costs wake-ups.
const RETRY_PERIOD: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
pub(super) struct Stranger {
    pub(super) channel: u32,
    /// It also tells this channel from a later one with the same number.
    pub(super) accepted_at: Instant,
}

#[derive(Default)]
pub(super) struct Strangers {
    /// The oldest first. Some may since have proved themselves or gone.
    queue: VecDeque<Stranger>,
    /// When any was last found to have done so.
    moved_at: Option<Instant>,
    /// The listener was left with no room, and the poller will not tell again of the clients that wait.
    is_full: bool,
}

impl Strangers {
    /// Whether another client may be accepted. `remains` says whether an earlier one is still a stranger.
    pub(super) fn has_room(&mut self, now: Instant, remains: impl FnMut(&Stranger) -> bool) -> bool {
        if self.queue.len() == MAX_STRANGERS {
            self.queue.retain(remains);
            if self.queue.len() < MAX_STRANGERS {
                self.moved_at = Some(now);
            }
        }
        let is_recent = |time: Instant| now < time + GRACE;
        self.is_full = self.queue.len() == MAX_STRANGERS
            && (is_recent(self.queue[0].accepted_at) || self.moved_at.is_some_and(is_recent));
        !self.is_full
    }

    /// Returns the channel that has to make room, if any.
    pub(super) fn add(&mut self, stranger: Stranger) -> Option<u32> {
        let oldest = if self.queue.len() == MAX_STRANGERS { self.queue.pop_front() } else { None };
        self.queue.push_back(stranger);
        oldest.map(|oldest| oldest.channel)
    }

    /// Whether the listener must be tried again.
    pub(super) fn take_retry(&mut self) -> bool {
        std::mem::take(&mut self.is_full)
    }

    pub(super) fn sleep(&self) -> Sleep {
        if self.is_full { Sleep::For(RETRY_PERIOD) } else { Sleep::UntilSignalled }
    }
}
