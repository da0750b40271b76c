//! Spinning for a reply on behalf of tasks that are asleep.
//!
//! A protocol stack such as hyper sends from a task whose reader is already waiting, so no wait begins that could spin.
//! We do it instead, in short slices, whenever the runtime has nothing else to run. That only saves time: the
//! [reactor](super::reactor) wakes the readers in any case.

use std::sync::Weak;
use std::time::{Duration, Instant};

use tokio::runtime::{Handle, RuntimeFlavor};

use super::state::ReplySpin;
use crate::os::sync;
use crate::runtime::backoff::{Caller, Round};
use crate::runtime::shared::{Engine, Shared};
use crate::runtime::sleepers::AfterUnlock;

/// How long we spin before the runtime looks at its tasks and descriptors again. On a network that look is the only one,
/// so this trades system calls against how late a reply is noticed.
const SLICE: Duration = Duration::from_micros(8);

impl Engine {
    /// The clock is read only if `now` is given.
    fn reply_spin_goes_on(&mut self, now: Option<Instant>) -> bool {
        let reply = &mut self.watch.reactor.reply;
        reply.is_wanted && self.sleepers.urgent_tasks() != 0 && reply.spin.goes_on(&mut self.backoff, reply.limit, now)
    }

    /// Whether the reactor should call [`Shared::spin_on_rings`], and not sleep.
    pub(in crate::runtime) fn spins_on_rings(&mut self, now: Option<Instant>) -> bool {
        self.protocol.links().polls_only_rings() && self.reply_spin_goes_on(now)
    }

    /// Has the unlock start a [`KeepAwake`], if that helps. A runtime with workers hears from the network on another
    /// thread than the task's, which the task could only keep from its core.
    pub(in crate::runtime) fn keep_runtime_awake(&mut self, after_unlock: &mut AfterUnlock) {
        let ReplySpin { is_wanted, has_task, .. } = self.watch.reactor.reply;
        let has_one_thread = |runtime: Handle| runtime.runtime_flavor() == RuntimeFlavor::CurrentThread;
        if is_wanted && !has_task && Handle::try_current().is_ok_and(has_one_thread) && self.reply_spin_goes_on(None) {
            self.watch.reactor.reply.has_task = true;
            let task = KeepAwake(self.shared.clone());
            after_unlock.call(|| task.start());
        }
    }

    /// Something has arrived for the sleeping tasks.
    pub(in crate::runtime) fn end_reply_spin(&mut self) {
        self.watch.reactor.reply.is_wanted = false;
        self.watch.reactor.reply.spin.end(&mut self.backoff);
    }
}

impl Shared {
    /// Looks at the rings for a slice that began at `start`. Returns whether a task has something to do.
    pub(in crate::runtime) fn spin_on_rings(&self, engine: &mut Engine, start: Instant) -> bool {
        loop {
            let is_busy = engine.poll_links(Caller::Spinning) == Round::Busy;
            if is_busy && (!engine.protocol.woken().is_empty() || engine.protocol.has_events()) {
                return true;
            } else if self.engine.is_contended() || start.elapsed() >= SLICE {
                return false;
            }
        }
    }
}

/// A short-lived task that yields once a slice, so that its runtime looks at the armed links and does not sleep on them.
struct KeepAwake(Weak<Shared>);

impl KeepAwake {
    /// Call this on the runtime, with the endpoint unlocked.
    fn start(self) {
        tokio::spawn(async move {
            tokio::task::yield_now().await;
            while self.spin_for_a_slice().is_some() {
                tokio::task::yield_now().await;
            }
        });
    }

    /// `None` once the spin is over.
    fn spin_for_a_slice(&self) -> Option<()> {
        let start = Instant::now();
        self.0.upgrade()?.try_enter()?.reply_spin_goes_on(Some(start)).then_some(())?;
        while start.elapsed() < SLICE {
            sync::pause(4);
        }
        Some(())
    }
}

impl Drop for KeepAwake {
    fn drop(&mut self) {
        if let Some(mut engine) = self.0.upgrade().as_ref().and_then(|shared| shared.try_enter()) {
            // Its runtime may be shutting down, and would drop the next task at once.
            let reply = &mut engine.watch.reactor.reply;
            (reply.has_task, reply.is_wanted) = (false, false);
        }
    }
}
