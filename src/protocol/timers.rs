//! Deadlines. The hot path never reads a clock: it sets flags, which the next tick turns into times.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::settings::Limits;
use crate::link::Token;

/// When each connection that has a deadline needs a look. An entry may be earlier than needed, but never later.
pub(super) type Timers = BTreeSet<(Instant, Token)>;

/// The send timeout runs in this many parts, each from when we saw the last one end. So however long we ourselves were
/// stopped, at most one part of it is held against the peer.
const STAGES: u32 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Expiry {
    /// The phase has lasted too long, or the peer has taken nothing for the send timeout.
    TimedOut,
    /// It has taken nothing for a part of that time.
    Stalled,
    PingDue,
    KeepaliveTimedOut,
    Chores,
}

/// One connection's times.
#[derive(Default)]
#[repr(C)]
pub(super) struct Clock {
    /// It is in the hub's list of that name.
    pub(super) touched: bool,
    /// A frame arrived since the last tick.
    pub(super) heard: bool,
    /// The phase or a limit changed since the last tick.
    changed: bool,
    /// How long this phase may last, until the next tick makes a deadline of it.
    phase_limit: Option<Duration>,
    phase_ends: Option<Instant>,
    /// When this stage of the send timeout began, and how many came before it.
    stalled_since: Option<(Instant, u32)>,
    chores: Option<Instant>,
    silent_since: Option<Instant>,
    pinged_at: Option<Instant>,
    scheduled: Option<Instant>,
}

fn after(start: Option<Instant>, time: Option<Duration>) -> Option<Instant> {
    start?.checked_add(time?)
}

impl Clock {
    pub(super) fn start_phase(&mut self, limit: Option<Duration>) {
        (self.phase_limit, self.phase_ends) = (limit, None);
        self.restart();
    }

    pub(super) fn restart(&mut self) {
        (self.changed, self.heard) = (true, true);
    }

    /// Gives what happened since the last tick its time. `awaiting` says that operations wait for the peer.
    pub(super) fn stamp(&mut self, now: Instant, awaiting: bool, progressed: bool) {
        if self.phase_limit.is_some() {
            self.phase_ends = after(Some(now), self.phase_limit.take());
        }
        if std::mem::take(&mut self.heard) {
            (self.silent_since, self.pinged_at) = (Some(now), None);
        }
        self.stalled_since = awaiting.then(|| self.stalled_since.filter(|_| !progressed).unwrap_or((now, 0)));
    }

    pub(super) fn plan_chores(&mut self, by: Instant) {
        self.chores = Some(self.chores.map_or(by, |planned| planned.min(by)));
    }

    pub(super) fn schedule(&mut self, timers: &mut Timers, token: Token, limits: Limits) {
        if std::mem::take(&mut self.changed) {
            self.unschedule(timers, token);
        }
        let deadlines = [self.phase_ends, self.chores, self.send_deadline(limits), self.keepalive_deadline(limits)];
        let due = deadlines.into_iter().flatten().min();
        if let Some(due) = due.filter(|&due| self.scheduled.is_none_or(|scheduled| due < scheduled)) {
            self.unschedule(timers, token);
            self.scheduled = Some(due);
            timers.insert((due, token));
        }
    }

    pub(super) fn unschedule(&mut self, timers: &mut Timers, token: Token) {
        if let Some(due) = self.scheduled.take() {
            timers.remove(&(due, token));
        }
    }

    fn send_deadline(&self, limits: Limits) -> Option<Instant> {
        after(Some(self.stalled_since?.0), Some(limits.send_timeout? / STAGES))
    }

    /// The ping goes after a third of the time. The rest runs from the ping, so that time during which we
    /// ourselves were stopped is not held against the peer.
    fn keepalive_deadline(&self, limits: Limits) -> Option<Instant> {
        let keepalive = limits.keepalive?;
        match self.pinged_at {
            None => after(self.silent_since, Some(keepalive / 3)),
            pinged_at => after(pinged_at, Some(keepalive - keepalive / 3)),
        }
    }

    /// What is due, if anything.
    pub(super) fn expire(&mut self, now: Instant, limits: Limits) -> Option<Expiry> {
        let passed = |deadline: Option<Instant>| deadline.is_some_and(|deadline| deadline <= now);
        if passed(self.phase_ends) {
            Some(Expiry::TimedOut)
        } else if passed(self.send_deadline(limits)) {
            let stages = self.stalled_since?.1 + 1;
            self.stalled_since = Some((now, stages));
            Some(if stages < STAGES { Expiry::Stalled } else { Expiry::TimedOut })
        } else if passed(self.keepalive_deadline(limits)) {
            Some(if self.pinged_at.replace(now).is_none() { Expiry::PingDue } else { Expiry::KeepaliveTimedOut })
        } else {
            self.chores.take_if(|due| *due <= now).map(|_| Expiry::Chores)
        }
    }
}
