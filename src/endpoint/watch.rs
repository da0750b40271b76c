//! Those who sleep on an endpoint, and the rule that none of them misses anything.
//!
//! One waiting thread, the *leader*, sleeps on the links' descriptors, and other waiters follow it. The program may
//! sleep on the endpoint's descriptor, and a task may drive it. Whoever unlocks the engine while any of these sleeps
//! leaves the links armed, or wakes the sleeper.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use rustix::event::epoll;

use super::Shared;
use super::shared::Engine;
use crate::link::{Link, Links};
use crate::os::signal::{Alarm, Bell, gather};

/// After this many sends with no attempt between, the descriptor is left readable, so that the rest of a burst
/// need not arm the links each time.
const BURST: u32 = 4;

pub(super) struct Signals {
    /// Readable when the armed links have work or a deadline has passed.
    pub(super) sources: Vec<RawFd>,
    alarm: Alarm,
    pub(super) leader: Arc<Bell>,
    pub(super) background: Bell,
    /// The endpoint's descriptor: `ready` and the sources.
    descriptor: OwnedFd,
    ready: Bell,
}

impl Signals {
    pub(super) fn new(links: &Links) -> io::Result<Self> {
        let (alarm, ready, descriptor) = (Alarm::new()?, Bell::new()?, epoll::create(epoll::CreateFlags::CLOEXEC)?);
        gather(&descriptor, [ready.fd()])?;
        let sources = [links.descriptors(), vec![alarm.fd()]].concat();
        Ok(Self { sources, alarm, leader: Arc::new(Bell::new()?), background: Bell::new()?, descriptor, ready })
    }

    /// The sources without the alarm.
    pub(super) fn links(&self) -> &[RawFd] {
        &self.sources[..self.sources.len() - 1]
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

pub(super) struct Leader {
    pub(super) wants_events: bool,
    pub(super) woken: bool,
}

pub(super) struct Follower {
    pub(super) key: usize,
    pub(super) waker: Waker,
    pub(super) wants_events: bool,
    /// A thread can take the leader's place, and a task cannot.
    pub(super) can_lead: bool,
}

#[derive(Default)]
pub(super) struct Watch {
    /// Somebody may be asleep.
    watched: bool,
    descriptor: Descriptor,
    pub(super) leader: Option<Leader>,
    pub(super) followers: Vec<Follower>,
    /// The task that drives the endpoint, while it sleeps.
    pub(super) driver: Option<Waker>,
    /// The links were armed as the last thing before this unlock.
    armed: bool,
    alarm: Option<Instant>,
    sends: u32,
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
        if self.watched {
            self.sends = self.sends.saturating_add(1);
        }
    }

    #[inline(always)]
    pub(super) fn has_descriptor(&self) -> bool {
        self.descriptor != Descriptor::Unused
    }

    fn ring(&mut self, signals: &Signals) {
        if self.descriptor == Descriptor::Quiet {
            self.descriptor = Descriptor::Ringing;
            signals.ready.ring();
        }
    }

    fn wake_leader(&mut self, signals: &Signals) {
        if self.leader.as_mut().is_some_and(|leader| !std::mem::replace(&mut leader.woken, true)) {
            signals.leader.ring();
        }
    }

    fn wake_follower(&mut self, chosen: impl Fn(&Follower) -> bool) {
        if let Some(place) = self.followers.iter().position(chosen) {
            self.followers.remove(place).waker.wake();
        }
    }

    pub(super) fn wake_all(&mut self, signals: &Signals) {
        self.wake_leader(signals);
        self.followers.drain(..).map(|follower| follower.waker).chain(self.driver.take()).for_each(Waker::wake);
    }
}

impl Engine {
    /// Prepares the sources for a sleep, unless there is work to do first.
    fn try_arm(&mut self, signals: &Signals) -> bool {
        let now = Instant::now();
        let Some(deadline) = self.protocol.arm(now) else { return false };
        if std::mem::replace(&mut self.watch.alarm, deadline) != deadline {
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
        self.watch.sends = 0;
        if self.watch.descriptor == Descriptor::Ringing {
            self.watch.begin();
            if self.arm(signals) && !self.protocol.has_events() {
                self.watch.descriptor = Descriptor::Quiet;
                signals.ready.silence();
            }
        }
    }

    /// Runs at each unlock while anybody may be asleep.
    #[inline(never)]
    pub(super) fn settle(&mut self, signals: &Signals) {
        if self.protocol.has_events() || self.watch.sends >= BURST {
            self.watch.ring(signals);
        }
        let watch = &mut self.watch;
        let on_links = watch.descriptor == Descriptor::Quiet
            || watch.driver.is_some()
            || watch.leader.as_ref().is_some_and(|leader| !leader.woken);
        if !std::mem::take(&mut watch.armed) && on_links && !self.try_arm(signals) {
            self.watch.ring(signals);
            self.watch.wake_leader(signals);
            self.watch.driver.take().into_iter().for_each(Waker::wake);
        }
        let watch = &mut self.watch;
        if self.protocol.has_events() {
            watch.ring(signals);
            // One is enough: if it leaves events behind, its own unlock wakes the next.
            match &watch.leader {
                Some(leader) if leader.wants_events => watch.wake_leader(signals),
                _ => watch.wake_follower(|follower| follower.wants_events),
            }
        }
        if watch.leader.is_none() {
            watch.wake_follower(|follower| follower.can_lead);
        }
        watch.watched = watch.descriptor == Descriptor::Quiet
            || watch.driver.is_some()
            || watch.leader.is_some()
            || !watch.followers.is_empty();
    }
}

impl Shared {
    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        if let Some(mut engine) = self.try_enter().filter(|engine| !engine.watch.has_descriptor()) {
            // Joined only now, because each descriptor that watches a socket slows its packets down.
            let joined = gather(&self.signals.descriptor, self.signals.sources.iter().copied());
            engine.watch.descriptor = Descriptor::Quiet;
            if let Err(error) = joined {
                tracing::error!(%error, "the endpoint's descriptor will always be readable");
                engine.watch.descriptor = Descriptor::Stuck;
                self.signals.ready.ring();
            }
            engine.protocol.tick(Instant::now(), true);
            engine.watch.begin();
        }
        self.signals.descriptor.as_fd()
    }
}
