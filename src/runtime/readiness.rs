//! Waiting for something with no particular runtime: by a `Waker`, and by an event loop that watches a descriptor.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::shared::{Engine, Shared, Stage};
use super::sleepers::SleeperRole;
use crate::protocol::{WaiterId, Want};

impl Engine {
    /// Whether an attempt at what is wanted would give something, if only an error.
    pub(super) fn is_ready(&mut self, want: Want) -> bool {
        let is_input = matches!(want, Want::Event | Want::Request | Want::Message(_));
        self.stage == Stage::Closed || self.stage == Stage::Closing && is_input || self.protocol.is_ready(want)
    }
}

/// A wait for one thing, which takes nothing. Dropping it gives up its place among the sleepers.
pub(crate) struct PendingWait {
    shared: Arc<Shared>,
    want: Want,
    id: Option<WaiterId>,
}

impl PendingWait {
    pub(crate) fn new(shared: &Arc<Shared>, want: Want) -> Self {
        Self { shared: Arc::clone(shared), want, id: None }
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.shared.enter_even_if_closed().is_none_or(|mut engine| engine.is_ready(self.want))
    }

    pub(crate) fn poll(&mut self, waker: &Waker) -> Poll<()> {
        // A clone may run the program's code, and so may not be made under the lock.
        let waker = waker.clone();
        let Some(mut entered) = self.shared.enter_even_if_closed() else { return Poll::Ready(()) };
        if entered.is_ready(self.want) {
            entered.stop_waiting(&mut self.id);
            return Poll::Ready(());
        }
        // Otherwise a loop's requests would all leave together, and it and its peer would only work in turns.
        if let Want::Message(id) = self.want {
            entered.protocol.push(id);
        }
        entered.suspend(&mut self.id, self.want, SleeperRole::Task, waker);
        Poll::Pending
    }

    /// Makes progress until it is ready or the timeout has passed. If it `yields_to_others`, it also stops once another wait ends.
    pub(crate) fn wait(&self, timeout: Option<Duration>, yields_to_others: bool) -> bool {
        let check = |engine: &mut Engine| {
            if yields_to_others {
                engine.watch.set_readiness(&self.shared.signals);
            }
            let is_ready = engine.is_ready(self.want);
            (is_ready || yields_to_others && engine.ends_a_wait()).then_some(is_ready)
        };
        self.shared.wait(self.want, timeout, check).unwrap_or_else(|| self.shared.check_process().is_err())
    }
}

impl Drop for PendingWait {
    fn drop(&mut self) {
        // If it was woken for something that it will not take, this unlock wakes another.
        if let Some(mut engine) = self.id.and_then(|_| self.shared.enter_even_if_closed()) {
            engine.stop_waiting(&mut self.id);
        }
    }
}

impl Engine {
    /// Whether the next unlock will wake somebody.
    fn ends_a_wait(&mut self) -> bool {
        !self.protocol.woken().is_empty() || self.sleepers.await_events() && self.protocol.has_events()
    }
}

impl Shared {
    /// What an event loop does when the descriptor is readable.
    pub(crate) fn drive(&self) {
        let Some(mut engine) = self.try_enter() else { return };
        engine.protocol.tick(Instant::now(), true);
        // The tasks that are about to run would otherwise arm the links again at each of their calls.
        if engine.ends_a_wait() {
            engine.watch.set_readiness(&self.signals);
        } else {
            engine.clear_readiness(&self.signals);
        }
    }
}
