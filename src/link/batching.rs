//! When the frames of the program's sends leave a network link: in their call, or later with others.
//!
//! A packet costs as much as a hundred small frames. So only the first few sends of a burst leave in their calls, and
//! the link holds the rest until the caller runs out of work. The busier the caller, the larger the batches.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::os::signal::TimerFd;

/// How many sends in a row leave in their calls on a quiet endpoint. More are a long burst, and suggest that the next
/// burst will be long too, so none of its sends does. A higher count costs a stream more packets, and a lower one
/// holds back the last message of a short request.
pub(crate) const PROMPT_SENDS: u32 = 4;
/// A pause between two sends lets one more send leave in its call for each period of this length, so a paced sender is
/// never held. A shorter one spends more of a fast sender's time on packets.
pub(crate) const PAUSE: Duration = Duration::from_micros(25);
/// A caller that never runs out of work holds frames for this long for each channel that has some. That is a few times
/// what their packets will cost, and short enough that the peer has work meanwhile.
const HOLD_PER_CHANNEL: Duration = Duration::from_micros(25);
/// A caller that seems to have run out of work polls once more for each this many channels that have frames. An ack that
/// is about to come may let it fill all those packets.
const CHANNELS_PER_POLL: usize = 2;
/// While frames are held, the clock is read once in this many sends. Fewer costs more reads, and more lets frames
/// wait past their time.
const SENDS_PER_CHECK: u32 = 16;
/// How long held frames wait if the caller stops calling, at most. A shorter time costs more system calls, since the timer is
/// moved whenever half of this is left.
const MAX_HOLD: Duration = Duration::from_micros(600);

/// What to do about the frames of a send.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Timing {
    /// Send them, and then call [`Batching::note_prompt_send`].
    Now,
    Hold,
    /// Hold them, but ask [whether all have waited long enough](Batching::is_overdue).
    Check,
}

pub(super) struct Batching {
    /// How many more sends leave in their calls.
    prompt: u32,
    /// The sends since the caller last ran out of work.
    burst: u32,
    pub(super) burst_number: u32,
    sent_since_poll: bool,
    /// When the latest send was made, if there is no timer to tell that the caller has been away.
    last_send: Instant,
    /// When frames last left, and since when some are held.
    last_left: Instant,
    held_since: Option<Instant>,
    /// The polls in a row that have found nothing.
    empty_polls: usize,
    /// A flush has begun, and takes several calls.
    is_flushing: bool,
    /// The timer and the time that it is set to. There is none without a background thread.
    timer: Option<(Arc<HoldTimer>, Instant)>,
}

/// Tells the background thread that the caller has left frames behind.
pub(crate) struct HoldTimer {
    timer: TimerFd,
    is_holding: AtomicBool,
}

impl HoldTimer {
    pub(crate) fn fd(&self) -> RawFd {
        self.timer.fd()
    }

    /// `None` unless the timer has expired, and then whether frames have been left behind. A caller that `is_in_a_call` has
    /// not left, and gets more time.
    pub(crate) fn answer(&self, is_in_a_call: bool) -> Option<bool> {
        let is_holding = self.timer.clear().then(|| self.is_holding.load(Ordering::Relaxed))?;
        if is_holding && is_in_a_call {
            self.timer.set(Some(MAX_HOLD));
        }
        Some(is_holding && !is_in_a_call)
    }
}

impl Default for Batching {
    fn default() -> Self {
        let last_left = Instant::now();
        Self {
            prompt: PROMPT_SENDS,
            burst: 0,
            burst_number: 1,
            last_send: last_left,
            sent_since_poll: false,
            last_left,
            held_since: None,
            empty_polls: 0,
            is_flushing: false,
            timer: None,
        }
    }
}

impl Batching {
    pub(super) fn add_timer(&mut self) -> io::Result<Arc<HoldTimer>> {
        let timer = Arc::new(HoldTimer { timer: TimerFd::new()?, is_holding: AtomicBool::new(false) });
        self.timer = Some((Arc::clone(&timer), Instant::now()));
        Ok(timer)
    }

    #[inline]
    pub(super) fn is_holding(&self) -> bool {
        self.held_since.is_some()
    }

    /// Counts a send whose frames the link has just taken.
    #[inline]
    pub(super) fn time_send(&mut self, clock: impl Fn() -> Instant) -> Timing {
        (self.burst, self.sent_since_poll) = (self.burst.wrapping_add(1), true);
        if self.timer.is_none() && self.follows_absence(clock()) && self.is_holding() {
            return Timing::Check;
        }
        match self.held_since {
            Some(_) if self.burst.is_multiple_of(SENDS_PER_CHECK) => Timing::Check,
            Some(_) => Timing::Hold,
            None => self.time_first_send(clock()),
        }
    }

    /// Whether a send that is made `now` begins a new burst.
    fn follows_absence(&mut self, now: Instant) -> bool {
        let follows_absence = now >= std::mem::replace(&mut self.last_send, now) + PAUSE * PROMPT_SENDS;
        self.burst_number = self.burst_number.wrapping_add(follows_absence.into());
        follows_absence
    }

    fn time_first_send(&mut self, now: Instant) -> Timing {
        let pause = now.saturating_duration_since(self.last_left).min(PAUSE * PROMPT_SENDS);
        self.prompt = PROMPT_SENDS.min(self.prompt + pause.subsec_nanos() / PAUSE.subsec_nanos());
        if self.prompt != 0 {
            self.prompt -= 1;
            return Timing::Now;
        }
        self.hold(now);
        Timing::Hold
    }

    /// Frames are held from now on.
    fn hold(&mut self, now: Instant) {
        self.set_held_since(Some(now));
        self.postpone_timer(now);
    }

    pub(super) fn note_prompt_send(&mut self, now: Instant) {
        self.last_left = now;
    }

    /// Whether the frames that `channels` hold must go now. Asking shows that the caller is still there.
    pub(super) fn is_overdue(&mut self, now: Instant, channels: usize) -> bool {
        self.postpone_timer(now);
        self.held_since.is_some_and(|since| now >= since + HOLD_PER_CHANNEL * channels as u32)
    }

    /// Counts a poll, which `is_empty` if neither it nor the caller had anything. Returns whether the caller has run out
    /// of work. One poll right after a send does not show that, since many programs poll once after every send.
    #[inline]
    pub(super) fn is_out_of_work(&mut self, is_empty: bool, channels: usize) -> bool {
        let counts = !std::mem::take(&mut self.sent_since_poll) && is_empty;
        self.empty_polls = if counts { self.empty_polls.saturating_add(1) } else { 0 };
        self.empty_polls > channels / CHANNELS_PER_POLL
    }

    /// The caller has run out of work. It `has_operations` that are unfinished, or whose events it has yet to take.
    #[inline]
    pub(super) fn end_burst(&mut self, has_operations: bool) {
        self.burst_number = self.burst_number.wrapping_add(u32::from(self.burst != 0));
        match std::mem::take(&mut self.burst) {
            0 if has_operations => {}
            burst if has_operations && burst > PROMPT_SENDS => self.prompt = 0,
            _ => self.prompt = PROMPT_SENDS,
        }
    }

    #[inline]
    pub(super) fn is_flushing(&self) -> bool {
        self.is_flushing
    }

    /// Follows a flush, or a part of one.
    pub(super) fn note_flush(&mut self, now: Instant, is_done: bool, holds_more: bool) {
        (self.last_left, self.is_flushing) = (now, !is_done);
        if holds_more { self.hold(now) } else { self.set_held_since(None) }
    }

    fn set_held_since(&mut self, since: Option<Instant>) {
        self.held_since = since;
        if let Some((timer, _)) = &self.timer {
            timer.is_holding.store(since.is_some(), Ordering::Relaxed);
        }
    }

    fn postpone_timer(&mut self, now: Instant) {
        if let Some((timer, due)) = self.timer.as_mut().filter(|(_, due)| *due < now + MAX_HOLD / 2) {
            *due = now + MAX_HOLD;
            timer.timer.set(Some(MAX_HOLD));
        }
    }
}
