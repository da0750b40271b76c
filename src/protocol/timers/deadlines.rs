//! One connection's deadlines.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::link::Token;
use crate::protocol::settings::Timeouts;

/// The next deadline of each connection that has one. An entry may be earlier than needed, but never later.
pub(crate) type Timers = BTreeSet<(Instant, Token)>;

/// A timeout runs in this many stages, each from when we saw the last one end. So however long we ourselves were
/// stopped, at most one stage is held against the peer. More stages cost more wake-ups and pings.
const STAGES: u32 = 4;

/// How long a delayed ack waits for a reply to ride on. In a conversation, an ack of its own would double the packets and
/// the wake-ups. A longer wait keeps the sender's operations unfinished for longer.
pub(crate) const ACK_DELAY: Duration = Duration::from_millis(5);

/// What a deadline that has passed calls for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Expiry {
    /// The phase has lasted too long, the peer has taken nothing for the send timeout, or it has been silent for the
    /// peer timeout.
    TimedOut,
    /// A stage of a timeout or of the keepalive time has passed, so we ask the peer for a sign of life.
    Ping,
    KeepaliveTimedOut,
    Ack,
    /// Asking the link whether our last frames have reached the peer's host.
    DeliveryCheck,
    /// Giving back the memory and the credit that a burst left.
    Shrink,
    /// Reporting RMA counts, or checking a long message's pace.
    Housekeeping,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct Deadlines {
    /// The connection is in the endpoint's `deadline_updates` list.
    pub(super) is_update_scheduled: bool,
    /// Since the last tick: a frame has arrived; one that the peer will not ack may have gone; the phase or a timeout has
    /// changed.
    pub(super) has_heard: bool,
    pub(super) has_sent: bool,
    has_changed: bool,
    pub(super) timeouts: Timeouts,
    /// The keepalive time that ran out, until the program has taken its event.
    pub(super) lapsed_keepalive: Option<Duration>,
    /// How long this phase may last, until the next tick makes a deadline of it.
    phase_limit: Option<Duration>,
    phase_ends: Option<Instant>,
    /// While operations wait for the peer: how long it has taken nothing, and how long it has also said nothing.
    no_progress: Countdown,
    no_answer: Countdown,
    pub(super) ack: Option<Instant>,
    pub(super) delivery_check: Option<Instant>,
    pub(super) shrink: Option<Instant>,
    pub(super) housekeeping: Option<Instant>,
    silent_since: Option<Instant>,
    pinged_at: Option<Instant>,
    /// The time of its entry in the endpoint's `Timers`.
    scheduled: Option<Instant>,
}

fn after(start: Option<Instant>, time: Option<Duration>) -> Option<Instant> {
    start?.checked_add(time?)
}

/// A timeout that is running: when its current stage began, and how many came before it.
#[derive(Default)]
struct Countdown(Option<(Instant, u32)>);

impl Countdown {
    fn update(&mut self, now: Instant, runs: bool, restarts: bool) {
        self.0 = runs.then(|| self.0.filter(|_| !restarts).unwrap_or((now, 0)));
    }

    fn end_of_stage(&self, timeout: Option<Duration>) -> Option<Instant> {
        after(Some(self.0?.0), Some(timeout? / STAGES))
    }

    fn expire(&mut self, now: Instant, timeout: Option<Duration>) -> Option<Expiry> {
        self.end_of_stage(timeout).filter(|&end| end <= now)?;
        let stages = self.0?.1 + 1;
        self.0 = Some((now, stages));
        Some(if stages < STAGES { Expiry::Ping } else { Expiry::TimedOut })
    }
}

impl Deadlines {
    pub(crate) fn new(timeouts: Timeouts) -> Self {
        Self { timeouts, ..Self::default() }
    }

    #[inline]
    pub(crate) fn is_update_scheduled(&self) -> bool {
        self.is_update_scheduled
    }

    pub(crate) fn timeouts(&self) -> Timeouts {
        self.timeouts
    }

    /// Gives the keepalive time that ran out, unless the program has since set another.
    pub(crate) fn take_lapsed_keepalive(&mut self) -> Option<Duration> {
        self.lapsed_keepalive.take().filter(|_| self.timeouts.keepalive().is_none())
    }

    pub(crate) fn start_phase(&mut self, limit: Option<Duration>) {
        self.phase_limit = limit;
        self.phase_ends = None;
        self.restart();
    }

    pub(super) fn restart(&mut self) {
        self.has_changed = true;
        self.has_heard = true;
    }

    /// Starts, restarts or stops the timeouts. We may be waiting for the peer to take something, or only to send bytes.
    pub(super) fn update(&mut self, now: Instant, awaits_taking: bool, awaits_bytes: bool, has_progressed: bool) {
        if self.phase_limit.is_some() {
            self.phase_ends = after(Some(now), self.phase_limit.take());
        }
        self.no_progress.update(now, awaits_taking, has_progressed);
        self.no_answer.update(now, awaits_taking || awaits_bytes, has_progressed || self.has_heard);
        if std::mem::take(&mut self.has_heard) {
            self.silent_since = Some(now);
            self.pinged_at = None;
        }
    }

    pub(super) fn schedule(&mut self, timers: &mut Timers, token: Token, timeouts: Timeouts) {
        if std::mem::take(&mut self.has_changed) {
            self.unschedule(timers, token);
        }
        let deadlines = [
            self.phase_ends,
            self.ack,
            self.delivery_check,
            self.housekeeping,
            self.shrink,
            self.no_progress.end_of_stage(timeouts.send_timeout()),
            self.no_answer.end_of_stage(timeouts.peer_timeout()),
            self.keepalive_deadline(timeouts),
        ];
        let due = deadlines.into_iter().flatten().min();
        if let Some(due) = due.filter(|&due| self.scheduled.is_none_or(|scheduled| due < scheduled)) {
            self.unschedule(timers, token);
            self.scheduled = Some(due);
            timers.insert((due, token));
        }
    }

    pub(crate) fn unschedule(&mut self, timers: &mut Timers, token: Token) {
        if let Some(due) = self.scheduled.take() {
            timers.remove(&(due, token));
        }
    }

    /// The ping goes after a third of the keepalive time. The rest runs from the ping, so that time during which we
    /// ourselves were stopped is not held against the peer.
    fn keepalive_deadline(&self, timeouts: Timeouts) -> Option<Instant> {
        let keepalive = timeouts.keepalive()?;
        match self.pinged_at {
            None => after(self.silent_since, Some(keepalive / 3)),
            pinged_at => after(pinged_at, Some(keepalive - keepalive / 3)),
        }
    }

    /// Takes the most urgent deadline that has passed.
    pub(super) fn expire(&mut self, now: Instant, timeouts: Timeouts) -> Option<Expiry> {
        let has_passed = |deadline: Option<Instant>| deadline.is_some_and(|deadline| deadline <= now);
        if has_passed(self.phase_ends) {
            return Some(Expiry::TimedOut);
        }
        let expiry = self.no_progress.expire(now, timeouts.send_timeout());
        if let Some(expiry) = expiry.or_else(|| self.no_answer.expire(now, timeouts.peer_timeout())) {
            return Some(expiry);
        }
        if has_passed(self.keepalive_deadline(timeouts)) {
            return Some(if self.pinged_at.replace(now).is_none() { Expiry::Ping } else { Expiry::KeepaliveTimedOut });
        }
        let others = [
            (&mut self.ack, Expiry::Ack),
            (&mut self.delivery_check, Expiry::DeliveryCheck),
            (&mut self.shrink, Expiry::Shrink),
            (&mut self.housekeeping, Expiry::Housekeeping),
        ];
        others.into_iter().find_map(|(deadline, expiry)| deadline.take_if(|due| *due <= now).map(|_| expiry))
    }
}
