//! Spinning for a reply on behalf of tasks that are asleep.
//!
//! A protocol stack such as hyper sends from a task whose reader is already waiting, so no wait begins that could spin.
//! We do it instead, in short slices, whenever the runtime has nothing else to run. That only saves time: the
//! [reactor](super::reactor) wakes the readers in any case.

use std::time::{Duration, Instant};

use crate::runtime::backoff::{Caller, Round};
use crate::runtime::shared::{Engine, Shared};

/// How long we spin before the runtime looks at its tasks and descriptors again, which takes three system calls. A longer
/// slice notices a reply sooner, and delays the runtime's other work.
const SLICE: Duration = Duration::from_micros(10);

impl Engine {
    /// Whether the reactor should call [`Shared::spin_for_reply`], and not sleep. The clock is read only if `now` is given.
    pub(in crate::runtime) fn spins_for_reply(&mut self, now: Option<Instant>) -> bool {
        let reply = &mut self.watch.reactor.reply;
        reply.is_wanted && self.sleepers.urgent_tasks() != 0 && reply.spin.goes_on(&mut self.backoff, reply.limit, now)
    }

    /// Something has arrived for the sleeping tasks.
    pub(in crate::runtime) fn end_reply_spin(&mut self) {
        self.watch.reactor.reply.is_wanted = false;
        self.watch.reactor.reply.spin.end(&mut self.backoff);
    }
}

impl Shared {
    /// Polls the links for a slice that began at `start`. Returns whether a task has something to do.
    pub(in crate::runtime) fn spin_for_reply(&self, engine: &mut Engine, start: Instant) -> bool {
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
