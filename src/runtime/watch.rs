//! The descriptors that an endpoint is slept on, and the rule that no sleeper misses anything.
//!
//! One waiting thread, the *leader*, sleeps on the links' descriptors, and other threads follow it. The program may
//! sleep on the endpoint's descriptor, and a runtime may watch for its tasks. Whoever unlocks the engine while any of
//! these sleeps leaves the links armed, or wakes the sleeper.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Instant;

#[cfg(feature = "tokio")]
use super::reactor::ReactorState;
#[cfg(feature = "tokio")]
use super::registration::Registration;
use super::shared::{Engine, Shared, Stage};
use super::sleepers::AfterUnlock;
use crate::gpu::Wakeup;
use crate::link::Links;
use crate::link::batching::HoldAlarm;
use crate::os::poller::{Poller, Trigger};
use crate::os::signal::{EventFd, TimerFd};
use crate::protocol::Protocol;

/// After this many sends or reads with no attempt at an event between, the descriptor is left readable, so that the rest of a burst
/// need not arm the links each time.
const BURST: u32 = 4;

pub(super) struct Signals {
    /// Readable when the armed links have work, a GPU's copy has finished or a deadline has passed.
    pub(super) sources: Vec<RawFd>,
    pub(super) copies: Arc<Wakeup>,
    alarm: TimerFd,
    pub(super) leader: Arc<EventFd>,
    pub(super) background: Arc<EventFd>,
    pub(super) hold_alarm: Option<Arc<HoldAlarm>>,
    #[cfg_attr(not(feature = "tokio"), expect(dead_code))]
    pub(super) has_background: bool,
    /// The endpoint's descriptor: `ready` and the sources.
    descriptor: Poller,
    ready: EventFd,
    #[cfg(feature = "tokio")]
    pub(super) reactor: std::sync::OnceLock<Registration>,
}

impl Signals {
    pub(super) fn new(links: &mut Links, has_background: bool) -> io::Result<Self> {
        let (alarm, ready, descriptor) = (TimerFd::new()?, EventFd::new()?, Poller::new()?);
        descriptor.add(ready.fd(), 0, Trigger::WhileReadable)?;
        let copies = Arc::new(Wakeup::new()?);
        Ok(Self {
            sources: [links.descriptors(), vec![copies.fd(), alarm.fd()]].concat(),
            copies,
            alarm,
            leader: Arc::new(EventFd::new()?),
            background: Arc::new(EventFd::new()?),
            hold_alarm: if has_background { links.hold_alarm()? } else { None },
            has_background,
            descriptor,
            ready,
            #[cfg(feature = "tokio")]
            reactor: std::sync::OnceLock::new(),
        })
    }

    /// The sources without the copies and the alarm.
    pub(super) fn links(&self) -> &[RawFd] {
        &self.sources[..self.sources.len() - 2]
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Descriptor {
    #[default]
    Unused,
    Quiet,
    Ringing,
    /// It could not be joined to the links, so it is readable for good: the program spins, but misses nothing.
    Stuck,
}

#[derive(Default)]
pub(super) struct Watch {
    /// Somebody may be asleep, or a long message may be ready to drop.
    watched: bool,
    descriptor: Descriptor,
    /// The program watches the descriptor for events, and not only to make progress for its tasks.
    shows_events: bool,
    /// The links were armed as the last thing before this unlock.
    armed: bool,
    /// Somebody sleeps on the links themselves, so even a send must arm them again.
    #[cfg(feature = "tokio")]
    pub(super) needs_armed_links: bool,
    /// The next unlock has nothing left to do.
    pub(super) is_settled: bool,
    alarm: Option<Instant>,
    calls: u32,
    #[cfg(feature = "tokio")]
    pub(super) reactor: ReactorState,
}

impl Watch {
    #[inline(always)]
    pub(super) fn is_watched(&self) -> bool {
        self.watched
    }

    /// Must follow the addition of any sleeper.
    pub(super) fn begin(&mut self) {
        self.watched = true;
    }

    #[inline(always)]
    pub(super) fn note_send(&mut self) {
        self.note_call();
        #[cfg(feature = "tokio")]
        self.reactor.note_send();
    }

    /// Notes whether an attempt by a caller who is awake found what it wanted.
    #[inline(always)]
    pub(super) fn note_attempt(&mut self, _found: bool) {
        #[cfg(feature = "tokio")]
        self.reactor.note_attempt(_found);
    }

    #[inline(always)]
    pub(super) fn shows_events(&self) -> bool {
        self.shows_events
    }

    /// Counts a call towards a burst.
    #[inline(always)]
    pub(super) fn note_call(&mut self) {
        if self.descriptor == Descriptor::Quiet {
            self.calls += 1;
        }
    }

    /// Makes the descriptor readable. Until it is quiet again, no call has to arm the links for it.
    pub(super) fn ring(&mut self, signals: &Signals) {
        if self.descriptor == Descriptor::Quiet {
            self.descriptor = Descriptor::Ringing;
            signals.ready.notify();
        }
    }
}

impl Engine {
    /// Prepares the sources for a sleep, unless there is work to do first.
    fn try_arm(&mut self, signals: &Signals) -> bool {
        self.arm_by(Protocol::arm, signals)
    }

    pub(super) fn arm_by(
        &mut self,
        arm: impl FnOnce(&mut Protocol, Instant) -> Option<Option<Instant>>,
        signals: &Signals,
    ) -> bool {
        signals.copies.clear();
        let now = Instant::now();
        let Some(deadline) = arm(&mut self.protocol, now) else { return false };
        // An alarm that is early costs one wake-up, which is less than a system call for every change.
        let is_early_enough = |set: Instant| now < set && deadline.is_none_or(|deadline| set <= deadline);
        if self.watch.alarm != deadline && !self.watch.alarm.is_some_and(is_early_enough) {
            self.watch.alarm = deadline;
            signals.alarm.set(deadline.map(|deadline| deadline.saturating_duration_since(now)));
        }
        true
    }

    /// Like `try_arm`, for a caller that will not touch the links again before it unlocks.
    pub(super) fn arm(&mut self, signals: &Signals) -> bool {
        let armed = self.try_arm(signals);
        self.watch.armed = armed && self.watch.watched;
        armed
    }

    /// An attempt found nothing, even after a tick, so the descriptor may go quiet.
    pub(super) fn quieten(&mut self, signals: &Signals) {
        self.watch.calls = 0;
        if self.watch.descriptor == Descriptor::Ringing {
            self.watch.begin();
            if self.arm(signals) && !(self.watch.shows_events && self.protocol.has_events()) {
                self.watch.descriptor = Descriptor::Quiet;
                signals.ready.clear();
            }
        }
    }

    /// Runs at each unlock while anybody may be asleep. Returns whether anybody still may.
    #[inline(never)]
    pub(super) fn settle(&mut self, signals: &Signals, errands: &mut AfterUnlock) -> bool {
        if std::mem::take(&mut self.watch.is_settled) || self.stage == Stage::Closed {
            return true;
        }
        let had_events = self.protocol.has_events();
        if had_events && self.watch.shows_events || self.watch.calls >= BURST {
            self.watch.ring(signals);
        }
        self.call_sleepers(errands);
        if had_events {
            self.sleepers.wake_one_for_events(errands);
        }
        let mut armed = std::mem::take(&mut self.watch.armed);
        if !armed && (self.watch.descriptor == Descriptor::Quiet || self.sleepers.leader_sleeps()) {
            armed = self.try_arm(signals);
            // Arming finishes a round, which may have brought something more.
            self.call_sleepers(errands);
            let new_events = !had_events && self.protocol.has_events();
            if new_events {
                self.sleepers.wake_one_for_events(errands);
            }
            if new_events && self.watch.shows_events || !armed {
                self.watch.ring(signals);
            }
            if !armed {
                self.sleepers.wake_leader(errands);
            }
        }
        self.sleepers.fill_vacant_lead(errands);
        self.watch.watched = self.watch.descriptor == Descriptor::Quiet || !self.sleepers.is_empty();
        #[cfg(feature = "tokio")]
        {
            self.watch.watched |= self.settle_reactor(signals, armed, errands);
            self.watch.needs_armed_links = self.watch.descriptor == Descriptor::Quiet
                || self.sleepers.has_leader()
                || self.watch.reactor.awaits_links();
        }
        if self.protocol.has_long_sends() {
            errands.discard_messages(self.protocol.take_spent());
            self.watch.watched = true;
        }
        self.watch.watched
    }
}

impl Shared {
    /// It is readable when there is progress to make. From the first call `for_events` on, also while events wait.
    pub(crate) fn descriptor(&self, for_events: bool) -> BorrowedFd<'_> {
        let mut engine = self.try_enter();
        if let Some(engine) = &mut engine {
            engine.watch.shows_events |= for_events;
        }
        if let Some(mut engine) = engine.filter(|engine| engine.watch.descriptor == Descriptor::Unused) {
            // Joined only now, because each descriptor that watches a socket slows its packets down.
            let join = |&fd| self.signals.descriptor.add(fd, 0, Trigger::WhileReadable);
            engine.watch.descriptor = Descriptor::Quiet;
            if let Err(error) = self.signals.sources.iter().try_for_each(join) {
                tracing::error!(%error, "the endpoint's descriptor will always be readable");
                engine.watch.descriptor = Descriptor::Stuck;
                self.signals.ready.notify();
            }
            engine.protocol.tick(Instant::now(), true);
            engine.watch.begin();
        }
        self.signals.descriptor.as_fd()
    }
}
