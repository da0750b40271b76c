//! The threads and tasks that are asleep until something happens, and what each is waiting for.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use slab::Slab;
use smallvec::SmallVec;

use crate::memory::Memory;
use crate::protocol::{Protocol, WaiterId, Want};

/// Work that can run the program's code, and so is done when this is dropped, after the lock has been released.
#[derive(Default)]
pub(super) struct AfterUnlock(SmallVec<[Deferred; 2]>);

enum Deferred {
    Wake(Waker, SleeperRole),
    DropWaker(#[expect(dead_code)] Waker),
    DropMessage(#[expect(dead_code)] Arc<Memory>),
}

impl AfterUnlock {
    pub(super) fn wake_thread(&mut self, waker: Waker) {
        self.0.push(Deferred::Wake(waker, SleeperRole::Follower));
    }

    pub(super) fn drop_messages(&mut self, messages: impl Iterator<Item = Arc<Memory>>) {
        self.0.extend(messages.map(Deferred::DropMessage));
    }

    pub(super) fn runs_program_code(&self) -> bool {
        self.0.iter().any(|work| matches!(work, Deferred::Wake(_, SleeperRole::Task) | Deferred::DropMessage(_)))
    }

    #[inline(never)]
    fn run(&mut self) {
        for work in self.0.drain(..) {
            if let Deferred::Wake(waker, _) = work {
                waker.wake();
            }
        }
    }
}

impl Drop for AfterUnlock {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.0.is_empty() {
            self.run();
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SleeperRole {
    /// The one thread that sleeps on the links' descriptors.
    Leader,
    /// A thread that sleeps behind the leader, and can take its place.
    Follower,
    Task,
}

struct Sleeper {
    /// `None` once it has been woken.
    waker: Option<Waker>,
    want: Want,
    role: SleeperRole,
    /// It is still in the queue of those who want what it wants.
    is_subscribed: bool,
}

#[derive(Default)]
pub(super) struct Sleepers {
    all: Slab<Sleeper>,
    for_events: VecDeque<WaiterId>,
    leader: Option<WaiterId>,
    followers: VecDeque<WaiterId>,
    /// How many tasks have not been woken.
    tasks: usize,
    /// How many wait for a request to connect.
    acceptors: usize,
}

impl Sleepers {
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn has_leader(&self) -> bool {
        self.leader.is_some()
    }

    pub(super) fn leader_sleeps(&self) -> bool {
        self.leader.is_some_and(|leader| self.all[leader].waker.is_some())
    }

    pub(super) fn await_events(&self) -> bool {
        !self.for_events.is_empty()
    }

    /// Notes that a waiter has been refused what it wants, and is going to sleep. It keeps `id` between its sleeps.
    pub(super) fn suspend(
        &mut self,
        protocol: &mut Protocol,
        id: &mut Option<WaiterId>,
        want: Want,
        role: SleeperRole,
        waker: Waker,
    ) {
        self.acceptors += usize::from(id.is_none() && want == Want::Request);
        let waiter =
            *id.get_or_insert_with(|| self.all.insert(Sleeper { waker: None, want, role, is_subscribed: false }));
        let sleeper = &mut self.all[waiter];
        assert!(sleeper.waker.replace(waker).is_none(), "it was resumed first");
        if !std::mem::replace(&mut sleeper.is_subscribed, true) {
            protocol.subscribe(want, waiter);
            if want == Want::Event {
                self.for_events.push_back(waiter);
            }
        }
        match role {
            SleeperRole::Leader => self.leader = Some(waiter),
            SleeperRole::Follower => self.followers.push_back(waiter),
            SleeperRole::Task => self.tasks += 1,
        }
    }

    /// Notes that a waiter is running again, so that it need not be woken.
    pub(super) fn resume(&mut self, waiter: WaiterId, after_unlock: &mut AfterUnlock) {
        after_unlock.0.extend(self.take_waker(waiter).map(Deferred::DropWaker));
    }

    /// Forgets a waiter.
    pub(super) fn remove(&mut self, protocol: &mut Protocol, waiter: WaiterId, after_unlock: &mut AfterUnlock) {
        self.resume(waiter, after_unlock);
        // The protocol's list may name this waiter, whose number is about to be reused.
        self.wake_finished(protocol, after_unlock);
        let Sleeper { want, role, is_subscribed, .. } = self.all.remove(waiter);
        self.acceptors -= usize::from(want == Want::Request);
        let leave =
            |queue: &mut VecDeque<_>| queue.iter().position(|&other| other == waiter).map(|at| queue.remove(at));
        if is_subscribed && want == Want::Event {
            leave(&mut self.for_events);
        }
        match role {
            SleeperRole::Leader => self.leader = None,
            SleeperRole::Follower => _ = leave(&mut self.followers),
            SleeperRole::Task => {}
        }
        protocol.unsubscribe(want, waiter);
    }

    fn take_waker(&mut self, waiter: WaiterId) -> Option<Waker> {
        let sleeper = self.all.get_mut(waiter)?;
        sleeper.waker.take().inspect(|_| self.tasks -= usize::from(sleeper.role == SleeperRole::Task))
    }

    fn wake(&mut self, waiter: WaiterId, after_unlock: &mut AfterUnlock) {
        after_unlock.0.extend(self.take_waker(waiter).map(|waker| Deferred::Wake(waker, self.all[waiter].role)));
    }

    /// Wakes a waiter that has just been taken off its queue.
    fn wake_unsubscribed(&mut self, waiter: WaiterId, after_unlock: &mut AfterUnlock) {
        if let Some(sleeper) = self.all.get_mut(waiter) {
            sleeper.is_subscribed = false;
            self.wake(waiter, after_unlock);
        }
    }

    /// Wakes those whose wait the protocol has ended.
    #[inline]
    pub(super) fn wake_finished(&mut self, protocol: &mut Protocol, after_unlock: &mut AfterUnlock) {
        protocol.woken().drain(..).for_each(|waiter| self.wake_unsubscribed(waiter, after_unlock));
    }

    pub(super) fn wake_leader(&mut self, after_unlock: &mut AfterUnlock) {
        if let Some(leader) = self.leader {
            self.wake(leader, after_unlock);
        }
    }

    /// One is enough: if it leaves events behind, its own unlock wakes the next.
    pub(super) fn wake_one_for_events(&mut self, after_unlock: &mut AfterUnlock) {
        if self.leader.is_some_and(|leader| self.all[leader].want == Want::Event) {
            self.wake_leader(after_unlock);
        } else if let Some(waiter) = self.for_events.pop_front() {
            self.wake_unsubscribed(waiter, after_unlock);
        }
    }

    pub(super) fn replace_missing_leader(&mut self, after_unlock: &mut AfterUnlock) {
        if let (None, Some(&follower)) = (self.leader, self.followers.front()) {
            self.wake(follower, after_unlock);
        }
    }

    pub(super) fn wake_all(&mut self, after_unlock: &mut AfterUnlock) {
        (0..self.all.capacity()).for_each(|waiter| self.wake(waiter, after_unlock));
    }
}

#[cfg(feature = "tokio")]
impl Sleepers {
    pub(super) fn tasks_sleep(&self) -> bool {
        self.tasks != 0
    }

    /// Whether a waiter has yet to be woken, and would be by this waker.
    pub(super) fn sleeps_with(&self, waiter: WaiterId, waker: &Waker) -> bool {
        self.all[waiter].waker.as_ref().is_some_and(|stored| stored.will_wake(waker))
    }

    /// How many tasks sleep on something other than a request to connect, for which a millisecond is no delay.
    pub(super) fn urgent_tasks(&self) -> usize {
        self.tasks.saturating_sub(self.acceptors)
    }

    /// How many have been woken, and have yet to run.
    pub(super) fn woken(&self) -> usize {
        self.all.len().saturating_sub(self.tasks + self.followers.len() + usize::from(self.leader.is_some()))
    }
}
