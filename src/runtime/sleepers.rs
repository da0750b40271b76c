//! The threads and tasks that are asleep until something happens, and what each is waiting for.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use slab::Slab;
use smallvec::SmallVec;

#[cfg(feature = "tokio")]
use super::reply_spin::KeepAwake;
use super::shared::Engine;
use crate::memory::Memory;
use crate::protocol::{WaiterId, Want};

/// What can run the program's code, and so is done once the lock is released.
#[derive(Default)]
pub(super) struct AfterUnlock(SmallVec<[Errand; 2]>);

enum Errand {
    Wake(Waker, Role),
    DropWaker(#[expect(dead_code)] Waker),
    DropMessage(#[expect(dead_code)] Arc<Memory>),
    #[cfg(feature = "tokio")]
    Start(KeepAwake),
}

impl AfterUnlock {
    pub(super) fn discard(&mut self, waker: Option<Waker>) {
        self.0.extend(waker.map(Errand::DropWaker));
    }

    pub(super) fn wake_thread(&mut self, waker: Waker) {
        self.0.push(Errand::Wake(waker, Role::Follower));
    }

    #[cfg(feature = "tokio")]
    pub(super) fn start(&mut self, task: KeepAwake) {
        self.0.push(Errand::Start(task));
    }

    pub(super) fn discard_messages(&mut self, messages: impl Iterator<Item = Arc<Memory>>) {
        self.0.extend(messages.map(Errand::DropMessage));
    }

    pub(super) fn wake_a_task(&self) -> bool {
        self.0.iter().any(|errand| matches!(errand, Errand::Wake(_, Role::Task) | Errand::DropMessage(_)))
    }

    #[inline(never)]
    fn run(&mut self) {
        for errand in self.0.drain(..) {
            match errand {
                Errand::Wake(waker, _) => waker.wake(),
                #[cfg(feature = "tokio")]
                Errand::Start(task) => task.start(),
                _ => {}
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
pub(super) enum Role {
    /// The one thread that sleeps on the links' descriptors.
    Leader,
    /// A thread that sleeps behind it, and can take its place.
    Follower,
    Task,
}

struct Sleeper {
    /// `None` once it has been woken.
    waker: Option<Waker>,
    want: Want,
    role: Role,
    /// It is still in the queue for what it wants.
    queued: bool,
}

#[derive(Default)]
pub(super) struct Sleepers {
    all: Slab<Sleeper>,
    for_events: VecDeque<WaiterId>,
    leader: Option<WaiterId>,
    followers: VecDeque<WaiterId>,
    /// The tasks that have not been woken.
    tasks: usize,
    /// The waiters for a request to connect.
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

    #[cfg(feature = "tokio")]
    pub(super) fn tasks_sleep(&self) -> bool {
        self.tasks != 0
    }

    /// How many tasks sleep on something other than a request to connect, for which a millisecond is no delay.
    #[cfg(feature = "tokio")]
    pub(super) fn hurried_tasks(&self) -> usize {
        self.tasks.saturating_sub(self.acceptors)
    }

    pub(super) fn await_events(&self) -> bool {
        !self.for_events.is_empty()
    }

    /// How many have been woken, and have yet to run.
    #[cfg(feature = "tokio")]
    pub(super) fn woken(&self) -> usize {
        self.all.len().saturating_sub(self.tasks + self.followers.len() + usize::from(self.leader.is_some()))
    }

    fn take_waker(&mut self, waiter: WaiterId) -> Option<Waker> {
        let sleeper = self.all.get_mut(waiter)?;
        sleeper.waker.take().inspect(|_| self.tasks -= usize::from(sleeper.role == Role::Task))
    }

    fn wake(&mut self, waiter: WaiterId, errands: &mut AfterUnlock) {
        errands.0.extend(self.take_waker(waiter).map(|waker| Errand::Wake(waker, self.all[waiter].role)));
    }

    /// Wakes one whose turn in a queue has come.
    fn call(&mut self, waiter: WaiterId, errands: &mut AfterUnlock) {
        self.all.get_mut(waiter).into_iter().for_each(|sleeper| sleeper.queued = false);
        self.wake(waiter, errands);
    }

    pub(super) fn wake_leader(&mut self, errands: &mut AfterUnlock) {
        self.leader.into_iter().for_each(|leader| self.wake(leader, errands));
    }

    /// One is enough: if it leaves events behind, its own unlock wakes the next.
    pub(super) fn wake_one_for_events(&mut self, errands: &mut AfterUnlock) {
        match self.leader.filter(|&leader| self.all[leader].want == Want::Event) {
            Some(leader) => self.wake(leader, errands),
            None => self.for_events.pop_front().into_iter().for_each(|waiter| self.call(waiter, errands)),
        }
    }

    pub(super) fn fill_vacant_lead(&mut self, errands: &mut AfterUnlock) {
        if let (None, Some(&follower)) = (self.leader, self.followers.front()) {
            self.wake(follower, errands);
        }
    }

    pub(super) fn wake_all(&mut self, errands: &mut AfterUnlock) {
        (0..self.all.capacity()).for_each(|waiter| self.wake(waiter, errands));
    }
}

impl Engine {
    /// Wakes those whose wait the protocol has ended.
    #[inline(always)]
    pub(super) fn call_sleepers(&mut self, errands: &mut AfterUnlock) {
        self.protocol.woken().drain(..).for_each(|waiter| self.sleepers.call(waiter, errands));
    }

    /// Notes that a waiter has been refused what it wants, and is going to sleep. `place` is kept between its sleeps.
    pub(super) fn suspend(&mut self, place: &mut Option<WaiterId>, want: Want, role: Role, waker: Waker) {
        let (sleepers, is_new) = (&mut self.sleepers, place.is_none());
        let waiter =
            *place.get_or_insert_with(|| sleepers.all.insert(Sleeper { waker: None, want, role, queued: false }));
        sleepers.acceptors += usize::from(is_new && matches!(want, Want::Request));
        let sleeper = &mut sleepers.all[waiter];
        assert!(sleeper.waker.replace(waker).is_none(), "it was resumed first");
        if !std::mem::replace(&mut sleeper.queued, true) {
            self.protocol.subscribe(want, waiter);
            if want == Want::Event {
                sleepers.for_events.push_back(waiter);
            }
        }
        match role {
            Role::Leader => sleepers.leader = Some(waiter),
            Role::Follower => sleepers.followers.push_back(waiter),
            Role::Task => sleepers.tasks += 1,
        }
        self.watch.begin();
    }

    /// Notes that a waiter is running again, so that it need not be woken.
    pub(super) fn resume(&mut self, waiter: WaiterId, errands: &mut AfterUnlock) {
        errands.discard(self.sleepers.take_waker(waiter));
    }

    /// Forgets a waiter that has been resumed.
    pub(super) fn dismiss(&mut self, waiter: WaiterId, errands: &mut AfterUnlock) {
        self.call_sleepers(errands);
        let sleepers = &mut self.sleepers;
        let Sleeper { want, role, queued, .. } = sleepers.all.remove(waiter);
        sleepers.acceptors -= usize::from(matches!(want, Want::Request));
        let remove =
            |queue: &mut VecDeque<WaiterId>| queue.iter().position(|&other| other == waiter).map(|at| queue.remove(at));
        if queued && want == Want::Event {
            remove(&mut sleepers.for_events);
        }
        match role {
            Role::Leader => sleepers.leader = None,
            Role::Follower => _ = remove(&mut sleepers.followers),
            Role::Task => {}
        }
        self.protocol.unsubscribe(want, waiter);
    }
}
