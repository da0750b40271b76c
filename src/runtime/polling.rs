//! Waiting for something with no particular runtime: by a `Waker`, and by an event loop that watches a descriptor.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::shared::{Engine, Entered, Shared, Stage};
use super::sleepers::Role;
use crate::protocol::{WaiterId, Want};

impl Engine {
    /// Whether an attempt at what is wanted would give something, if only an error.
    pub(super) fn is_ready(&mut self, want: Want) -> bool {
        let is_input = matches!(want, Want::Event | Want::Request | Want::Message(_));
        self.stage == Stage::Closed || self.stage == Stage::Closing && is_input || self.protocol.is_ready(want)
    }
}

impl Entered<'_> {
    /// Forgets a task's place among the sleepers, and returns it.
    pub(super) fn stop_waiting(&mut self, place: &mut Option<WaiterId>) -> Option<WaiterId> {
        let (engine, errands) = self.split();
        let waiter = place.take()?;
        engine.resume(waiter, errands);
        engine.dismiss(waiter, errands);
        Some(waiter)
    }
}

/// A wait for one thing, which takes nothing. Dropping it gives up its place among the sleepers.
pub(crate) struct Interest {
    shared: Arc<Shared>,
    want: Want,
    place: Option<WaiterId>,
}

impl Interest {
    pub(crate) fn new(shared: &Arc<Shared>, want: Want) -> Self {
        Self { shared: Arc::clone(shared), want, place: None }
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.shared.enter_even_if_closed().is_none_or(|mut engine| engine.is_ready(self.want))
    }

    pub(crate) fn poll(&mut self, waker: &Waker) -> Poll<()> {
        // A clone may run the program's code, and so may not be made under the lock.
        let waker = waker.clone();
        let Some(mut entered) = self.shared.enter_even_if_closed() else { return Poll::Ready(()) };
        if entered.is_ready(self.want) {
            entered.stop_waiting(&mut self.place);
            return Poll::Ready(());
        }
        let (engine, errands) = entered.split();
        self.place.into_iter().for_each(|waiter| engine.resume(waiter, errands));
        // Otherwise a loop's requests would all leave together, and it and its peer would only work in turns.
        if let Want::Message(id) = self.want {
            engine.protocol.push(id);
        }
        engine.call_sleepers(errands);
        engine.suspend(&mut self.place, self.want, Role::Task, waker);
        Poll::Pending
    }

    /// Makes progress until it is ready or the timeout has passed. If it `gives_way`, it also stops once another wait ends.
    pub(crate) fn wait(&self, timeout: Option<Duration>, gives_way: bool) -> bool {
        let check = |engine: &mut Engine| {
            if gives_way {
                engine.watch.ring(&self.shared.signals);
            }
            let is_ready = engine.is_ready(self.want);
            (is_ready || gives_way && engine.ends_a_wait()).then_some(is_ready)
        };
        self.shared.wait(self.want, timeout, check).unwrap_or_else(|| self.shared.check_process().is_err())
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        // If it was woken for something that it will not take, this unlock wakes another.
        if let Some(mut engine) = self.place.and_then(|_| self.shared.enter_even_if_closed()) {
            engine.stop_waiting(&mut self.place);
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
            engine.watch.ring(&self.signals);
        } else {
            engine.quieten(&self.signals);
        }
    }
}
