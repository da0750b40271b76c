//! Deadlines. The hot path never reads a clock: it sets flags, which the next tick turns into times.

use std::time::{Duration, Instant};

use super::Protocol;
use super::conn::{Conn, Phase};
use super::hub::{Hub, Rare};
use super::wire::flag;
use crate::error::{DisconnectReason, Error};
use crate::link::Link;

#[derive(Default)]
pub(super) struct Clock {
    /// A frame arrived since the last tick.
    pub(super) heard: bool,
    /// Since the last tick the peer took something, or got something to take after having nothing.
    pub(super) advanced: bool,
    /// The phase or a limit changed since the last tick.
    pub(super) changed: bool,
    /// How long this phase may last, until the next tick makes a deadline of it.
    patience: Option<Duration>,
    phase_ends: Option<Instant>,
    stalled_since: Option<Instant>,
    silent_since: Option<Instant>,
    pinged_at: Option<Instant>,
    /// Our entry in the hub's timers. It may be earlier than needed, but never later.
    scheduled: Option<Instant>,
}

impl<L: Link> Protocol<L> {
    /// Stamps what happened since the last call, and acts on the deadlines that have passed.
    pub(super) fn run_timers(&mut self) {
        self.stamp_touched();
        let (conns, hub) = (&mut self.core.conns, &mut self.core.hub);
        while let Some(&(_, token)) = hub.timers.first().filter(|(due, _)| *due <= hub.now) {
            let conn = &mut conns[token as usize];
            conn.unschedule(hub);
            conn.expire(hub);
        }
        self.stamp_touched();
    }

    pub(super) fn stamp_touched(&mut self) {
        let hub = &mut self.core.hub;
        while let Some(token) = hub.touched.pop() {
            if let Some(conn) = self.core.conns.get_mut(token as usize) {
                conn.touched = false;
                conn.stamp(hub);
            }
        }
    }
}

fn after(start: Option<Instant>, time: Option<Duration>) -> Option<Instant> {
    start?.checked_add(time?)
}

impl Conn {
    /// Starts a phase that may last for `patience`.
    pub(super) fn enter(&mut self, hub: &mut Hub, phase: Phase, patience: Option<Duration>) {
        self.phase = phase;
        (self.clock.patience, self.clock.phase_ends) = (patience, None);
        self.restart_clock(hub);
        self.mark_dirty(hub);
    }

    pub(super) fn restart_clock(&mut self, hub: &mut Hub) {
        (self.clock.changed, self.clock.heard) = (true, true);
        self.touch(hub);
    }

    fn stamp(&mut self, hub: &mut Hub) {
        let (clock, now) = (&mut self.clock, Some(hub.now));
        if clock.patience.is_some() {
            clock.phase_ends = after(now, clock.patience.take());
        }
        if std::mem::take(&mut clock.heard) {
            (clock.silent_since, clock.pinged_at) = (now, None);
        }
        if std::mem::take(&mut clock.advanced) {
            clock.stalled_since = now;
        }
        if std::mem::take(&mut clock.changed) {
            self.unschedule(hub);
        }
        let due = [self.clock.phase_ends, self.send_deadline(), self.keepalive_deadline()].into_iter().flatten().min();
        if let Some(due) = due.filter(|&due| self.clock.scheduled.is_none_or(|scheduled| due < scheduled)) {
            self.unschedule(hub);
            self.clock.scheduled = Some(due);
            hub.timers.insert((due, self.id.token()));
        }
    }

    pub(super) fn unschedule(&mut self, hub: &mut Hub) {
        if let Some(due) = self.clock.scheduled.take() {
            hub.timers.remove(&(due, self.id.token()));
        }
    }

    fn send_deadline(&self) -> Option<Instant> {
        let running = self.phase == Phase::Open && !self.ops.is_empty();
        after(self.clock.stalled_since, self.limits.send_timeout.filter(|_| running))
    }

    /// The ping goes after a third of the time. The rest runs from the ping, so that time during which we
    /// ourselves were stopped is not held against the peer.
    fn keepalive_deadline(&self) -> Option<Instant> {
        let keepalive = self.limits.keepalive.filter(|_| self.phase == Phase::Open)?;
        match self.clock.pinged_at {
            None => after(self.clock.silent_since, Some(keepalive / 3)),
            pinged_at => after(pinged_at, Some(keepalive - keepalive / 3)),
        }
    }

    fn expire(&mut self, hub: &mut Hub) {
        let now = hub.now;
        let passed = |deadline: Option<Instant>| deadline.is_some_and(|deadline| deadline <= now);
        if passed(self.clock.phase_ends) || passed(self.send_deadline()) {
            self.counters.timeouts += u64::from(matches!(self.phase, Phase::Connecting | Phase::Open));
            self.end(hub, DisconnectReason::TimedOut, Error::TimedOut);
        } else if passed(self.keepalive_deadline()) {
            if self.clock.pinged_at.replace(now).is_none() {
                self.signal(hub, flag::PING);
            } else {
                tracing::warn!(peer = self.peer.uri, "keepalive timed out");
                self.counters.timeouts += 1;
                self.limits.keepalive = None;
                hub.announce(self.id, Rare::KeepaliveTimedOut);
            }
        } else if self.ops.is_empty() {
            // A burst long ago should not keep its memory.
            self.ops.shrink_to(256);
            self.backlog.shrink_to(256);
        }
        self.touch(hub);
    }
}
