//! The rule by which no sleeper misses anything.
//!
//! One waiting thread, the *leader*, sleeps on the links' descriptors, and other threads follow it. The program may
//! sleep on the endpoint's descriptor, and a runtime may watch for its tasks. Whoever unlocks the engine while any of
//! these sleeps either leaves the links *armed*, so that an arrival makes their descriptors readable, or wakes the sleeper.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use super::shared::{Engine, Shared, Stage};
use super::signals::Signals;
use super::sleepers::AfterUnlock;
use super::watch::DescriptorState;
use crate::os::poller::Trigger;
use crate::protocol::Protocol;

/// After this many calls with no attempt at an event between, the descriptor is left readable, so that the rest of a burst
/// need not arm the links each time. Fewer wakes the program's loop needlessly more often.
const BURST_CALLS: u32 = 4;

impl Engine {
    /// Prepares the sources for a sleep. Returns false if `arm` finds work to do first.
    pub(super) fn arm_by(
        &mut self,
        arm: impl FnOnce(&mut Protocol, Instant) -> Option<Option<Instant>>,
        signals: &Signals,
    ) -> bool {
        signals.gpu_copies.clear();
        let now = Instant::now();
        let Some(deadline) = arm(&mut self.protocol, now) else { return false };
        // A timer that is early costs one wake-up, which is less than a system call for every change.
        let is_early_enough = |set: Instant| now < set && deadline.is_none_or(|deadline| set <= deadline);
        if self.watch.deadline != deadline && !self.watch.deadline.is_some_and(is_early_enough) {
            self.watch.deadline = deadline;
            signals.deadline.set(deadline.map(|deadline| deadline.saturating_duration_since(now)));
        }
        true
    }

    /// The same, for a caller that will not touch the links again before it unlocks.
    pub(super) fn arm(&mut self, signals: &Signals) -> bool {
        let is_armed = self.arm_by(Protocol::arm, signals);
        self.watch.is_armed = is_armed && self.watch.is_watched;
        is_armed
    }

    /// An attempt found nothing, even after a tick, so the descriptor may go quiet.
    pub(super) fn clear_readiness(&mut self, signals: &Signals) {
        self.watch.calls = 0;
        if self.watch.descriptor == DescriptorState::Readable {
            self.watch.is_watched = true;
            if self.arm(signals) && !(self.watch.shows_events && self.protocol.has_events()) {
                self.watch.descriptor = DescriptorState::Quiet;
                signals.readiness.clear();
            }
        }
    }

    /// Runs at each unlock while anybody may be asleep. Returns whether anybody still may.
    #[inline(never)]
    pub(super) fn before_unlock(&mut self, signals: &Signals, after_unlock: &mut AfterUnlock) -> bool {
        if std::mem::take(&mut self.watch.is_ready_to_unlock) || self.stage == Stage::Closed {
            return true;
        }
        if self.watch.calls >= BURST_CALLS {
            self.watch.set_readiness(signals);
        }
        let had_events = self.announce(signals, after_unlock, false);
        let mut is_armed = std::mem::take(&mut self.watch.is_armed);
        if !is_armed && (self.watch.descriptor == DescriptorState::Quiet || self.sleepers.leader_sleeps()) {
            is_armed = self.arm_by(Protocol::arm, signals);
            // Arming finishes a round, which may have brought something more.
            self.announce(signals, after_unlock, had_events);
            if !is_armed {
                self.watch.set_readiness(signals);
                self.sleepers.wake_leader(after_unlock);
            }
        }
        self.sleepers.replace_missing_leader(after_unlock);
        let is_quiet = self.watch.descriptor == DescriptorState::Quiet;
        self.watch.is_watched = is_quiet || !self.sleepers.is_empty();
        #[cfg(feature = "tokio")]
        {
            self.watch.is_watched |= self.reactor_before_unlock(signals, is_armed);
            self.watch.needs_armed_links = is_quiet || self.sleepers.has_leader() || self.watch.reactor.awaits_links();
        }
        if self.protocol.holds_long_messages() {
            after_unlock.drop_messages(self.protocol.take_finished_messages());
            self.watch.is_watched = true;
        }
        self.watch.is_watched
    }

    /// Wakes those whose wait has ended, and unless that has been done already, one that waits for events if there are any.
    /// Returns whether there are.
    fn announce(&mut self, signals: &Signals, after_unlock: &mut AfterUnlock, events_are_announced: bool) -> bool {
        let has_events = self.protocol.has_events();
        self.sleepers.wake_finished(&mut self.protocol, after_unlock);
        if has_events && !events_are_announced {
            self.sleepers.wake_one_for_events(after_unlock);
            if self.watch.shows_events {
                self.watch.set_readiness(signals);
            }
        }
        has_events
    }
}

impl Shared {
    /// It is readable when there is progress to make. From the first call `for_events` on, also while events wait.
    pub(crate) fn descriptor(&self, for_events: bool) -> BorrowedFd<'_> {
        if let Some(mut engine) = self.try_enter() {
            engine.watch.shows_events |= for_events;
            if engine.watch.descriptor == DescriptorState::Unused {
                engine.start_descriptor(&self.signals);
            }
        }
        self.signals.descriptor.as_fd()
    }
}

impl Engine {
    /// The sources join it only now, because each descriptor that watches a socket slows its packets down.
    fn start_descriptor(&mut self, signals: &Signals) {
        self.watch.descriptor = DescriptorState::Quiet;
        if let Err(error) =
            signals.sources.iter().try_for_each(|&fd| signals.descriptor.add(fd, 0, Trigger::WhileReadable))
        {
            tracing::error!(%error, "the endpoint's descriptor will always be readable");
            self.watch.descriptor = DescriptorState::Stuck;
            signals.readiness.notify();
        }
        self.protocol.tick(Instant::now(), true);
        self.watch.is_watched = true;
    }
}
