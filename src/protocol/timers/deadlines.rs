//! Deadlines. The hot path never reads a clock: it sets flags, which the next tick turns into times.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::link::Token;
use crate::protocol::settings::Timeouts;

/// When each connection that has a deadline needs a look. An entry may be earlier than needed, but never later.
pub(crate) type Timers = BTreeSet<(Instant, Token)>;

/// A timeout runs in this many parts, each from when we saw the last one end. So however long we ourselves were
/// stopped, at most one part of it is held against the peer.
const STAGES: u32 = 4;

/// How long the ack of an unhurried message waits for a reply to ride on. In a conversation, an ack of its own would
/// double the packets and the wake-ups.
pub(crate) const ACK_DELAY: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Expiry {
    /// The phase has lasted too long, the peer has taken nothing for the send timeout, or it has been silent for the
    /// peer timeout.
    TimedOut,
    /// A part of one of those timeouts has passed.
    Stalled,
    PingDue,
    AckDue,
    /// It is time to ask the link whether our last frames have reached the peer's host.
    DeliveryCheck,
    KeepaliveTimedOut,
    Chores,
    /// It is time to give back the memory and the credit that a burst left.
    Shrink,
}

/// One connection's times.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Deadlines {
    /// It is in the hub's list of that name.
    pub(crate) touched: bool,
    /// A frame arrived since the last tick.
    pub(crate) heard: bool,
    /// A frame that the peer will not ack may have gone since the last tick.
    pub(crate) has_sent: bool,
    /// The phase or a limit changed since the last tick.
    changed: bool,
    /// How long this phase may last, until the next tick makes a deadline of it.
    phase_limit: Option<Duration>,
    phase_ends: Option<Instant>,
    /// While operations wait for the peer: how long it has taken nothing, and how long it has also said nothing.
    no_progress: Countdown,
    no_answer: Countdown,
    ack_due: Option<Instant>,
    delivery_check: Option<Instant>,
    chores: Option<Instant>,
    shrink: Option<Instant>,
    silent_since: Option<Instant>,
    pinged_at: Option<Instant>,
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
        Some(if stages < STAGES { Expiry::Stalled } else { Expiry::TimedOut })
    }
}

impl Deadlines {
    pub(crate) fn start_phase(&mut self, limit: Option<Duration>) {
        (self.phase_limit, self.phase_ends) = (limit, None);
        self.restart();
    }

    pub(crate) fn restart(&mut self) {
        (self.changed, self.heard) = (true, true);
    }

    /// Gives what happened since the last tick its time. We may wait for the peer to take something, or only
    /// to hear from it.
    pub(crate) fn stamp(&mut self, now: Instant, awaits_taking: bool, awaits_bytes: bool, progressed: bool) {
        if self.phase_limit.is_some() {
            self.phase_ends = after(Some(now), self.phase_limit.take());
        }
        self.no_progress.update(now, awaits_taking, progressed);
        self.no_answer.update(now, awaits_taking || awaits_bytes, progressed || self.heard);
        if std::mem::take(&mut self.heard) {
            (self.silent_since, self.pinged_at) = (Some(now), None);
        }
    }

    pub(crate) fn stamp_ack(&mut self, now: Instant, is_owed: bool) {
        self.ack_due = is_owed.then(|| self.ack_due.unwrap_or(now + ACK_DELAY));
    }

    pub(crate) fn plan_delivery_check(&mut self, now: Instant, delay: Option<Duration>) {
        self.delivery_check = after(Some(now), delay);
    }

    pub(crate) fn plan_chores(&mut self, by: Instant) {
        self.chores = Some(self.chores.map_or(by, |planned| planned.min(by)));
    }

    /// Returns false if that is planned already.
    pub(crate) fn plan_shrink(&mut self, at: Instant) -> bool {
        let is_new = self.shrink.is_none();
        self.shrink.get_or_insert(at);
        is_new
    }

    pub(crate) fn schedule(&mut self, timers: &mut Timers, token: Token, limits: Timeouts) {
        if std::mem::take(&mut self.changed) {
            self.unschedule(timers, token);
        }
        let deadlines = [
            self.phase_ends,
            self.ack_due,
            self.delivery_check,
            self.chores,
            self.shrink,
            self.no_progress.end_of_stage(limits.send_timeout()),
            self.no_answer.end_of_stage(limits.peer_timeout()),
            self.keepalive_deadline(limits),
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

    /// The ping goes after a third of the time. The rest runs from the ping, so that time during which we
    /// ourselves were stopped is not held against the peer.
    fn keepalive_deadline(&self, limits: Timeouts) -> Option<Instant> {
        let keepalive = limits.keepalive()?;
        match self.pinged_at {
            None => after(self.silent_since, Some(keepalive / 3)),
            pinged_at => after(pinged_at, Some(keepalive - keepalive / 3)),
        }
    }

    /// What is due, if anything.
    pub(crate) fn expire(&mut self, now: Instant, limits: Timeouts) -> Option<Expiry> {
        let passed = |deadline: Option<Instant>| deadline.is_some_and(|deadline| deadline <= now);
        if passed(self.phase_ends) {
            Some(Expiry::TimedOut)
        } else if let Some(expiry) = self.no_progress.expire(now, limits.send_timeout()) {
            Some(expiry)
        } else if let Some(expiry) = self.no_answer.expire(now, limits.peer_timeout()) {
            Some(expiry)
        } else if passed(self.keepalive_deadline(limits)) {
            Some(if self.pinged_at.replace(now).is_none() { Expiry::PingDue } else { Expiry::KeepaliveTimedOut })
        } else if self.ack_due.take_if(|due| *due <= now).is_some() {
            Some(Expiry::AckDue)
        } else if self.delivery_check.take_if(|due| *due <= now).is_some() {
            Some(Expiry::DeliveryCheck)
        } else if self.shrink.take_if(|due| *due <= now).is_some() {
            Some(Expiry::Shrink)
        } else {
            self.chores.take_if(|due| *due <= now).map(|_| Expiry::Chores)
        }
    }
}
