//! Progress for tasks that are asleep, which depends on no task of our own.
//!
//! Each tokio runtime on which a task has slept watches the links for us. When they signal, its I/O driver calls a
//! waker of ours, which makes the progress and wakes the tasks that have what they want. So no task depends on another
//! being polled, or on another runtime.
//!
//! The links stay armed across the calls of a conversation, so a send, or a poll that finds nothing, adds no system call.
//! When there is work for later, an eventfd has the runtime call us once its tasks have nothing to do.

use std::io;
use std::sync::{Arc, Weak};
use std::task::Wake;
use std::time::{Duration, Instant};

use tokio::runtime::{Handle, Id};

use super::registration::{Registration, Signalled};
use super::state::NextCall;
use crate::error::{Error, Result};
use crate::link::PollHint;
use crate::protocol::Protocol;
use crate::runtime::shared::{Engine, Shared, Stage};
use crate::runtime::signals::Signals;

/// While somebody polls the endpoint, this is how often we check that they still do. Less wakes the runtime more often, and
/// more leaves sleeping tasks waiting longer if the poller stops.
const CHECK_ON_POLLER: Duration = Duration::from_millis(1);
/// A program is busy once it has sent or taken this many messages with no sleep on the links, and until it pauses. With
/// fewer, a conversation would count as busy, and its replies would wait for the timer.
const BUSY_CALLS: u32 = 64;
/// Arming the links between the calls of a busy program would cost each several system calls. So we look this often
/// instead, which is the longest that a sleeping task's news waits if the program stops.
const CHECK_WHILE_BUSY: Duration = Duration::from_micros(200);
/// The links stay armed for this many sends and messages taken in a row. More are a burst, which is quicker without.
const CONVERSATION_CALLS: u32 = 8;

struct ReactorWaker {
    shared: Weak<Shared>,
    runtime: Id,
}

impl Wake for ReactorWaker {
    fn wake(self: Arc<Self>) {
        let Some(shared) = self.shared.upgrade().filter(|shared| shared.check_process().is_ok()) else { return };
        let Some(reactor) = shared.signals.reactor.get() else { return };
        let signalled = reactor.listen(self.runtime, &self.into());
        if signalled != Signalled::default() {
            shared.serve_tasks(reactor, signalled);
        }
    }
}

impl Shared {
    /// Has the current runtime watch the links, unless it does. With no runtime, the background thread must do.
    pub(in crate::runtime) fn join_runtime(self: &Arc<Self>) -> Result<()> {
        self.check_process()?;
        let runtime = match Handle::try_current() {
            Err(_) if self.signals.has_background || self.signals.reactor.get().is_some() => return Ok(()),
            current => current.unwrap_or_else(|_| Handle::current()).id(),
        };
        let has_joined = self.signals.reactor.get().is_some_and(|reactor| reactor.has_joined(runtime));
        if has_joined { Ok(()) } else { self.join_new_runtime(runtime) }
    }

    #[cold]
    fn join_new_runtime(self: &Arc<Self>, runtime: Id) -> Result<()> {
        let failed = |error: io::Error| Error::os("watch the endpoint from tokio", error);
        let reactor = {
            // The lock keeps the links' descriptors open.
            let mut engine = self.enter()?;
            let reactor = match self.signals.reactor.get() {
                Some(reactor) => reactor,
                None => Registration::new(&self.signals.sources, &engine.protocol.links().edge_descriptors())
                    .map(|new| self.signals.reactor.get_or_init(|| new))
                    .map_err(failed)?,
            };
            engine.watch.reactor.permanent = !self.signals.has_background;
            engine.watch.reactor.reply.limit = self.spin;
            engine.watch.is_watched = true;
            reactor
        };
        reactor.join(runtime).map_err(failed)?;
        Arc::new(ReactorWaker { shared: Arc::downgrade(self), runtime }).wake();
        Ok(())
    }

    fn serve_tasks(&self, reactor: &Registration, signalled: Signalled) {
        // An idle worker runs this, and must not make the bias harder to earn for the one that is at work.
        let mut engine = self.begin_call(self.engine.lock_without_earning_bias());
        if engine.stage == Stage::Closed {
            return;
        }
        if signalled.edge {
            engine.protocol.links().note_signal();
        }
        let state = &mut engine.watch.reactor;
        if !signalled.poller && state.call_is_due() {
            return;
        }
        (state.next_call, state.timer_is_set) = (NextCall::Never, false);
        let somebody_polls = std::mem::take(&mut state.polling);
        let is_busy = std::mem::replace(&mut state.calls_seen, state.calls) != state.calls && state.calls >= BUSY_CALLS;
        state.is_busy = is_busy;
        if !engine.needs_reactor() {
            return;
        }
        if somebody_polls {
            engine.check_on_poller(reactor);
        } else if is_busy {
            engine.protocol.tick(Instant::now(), true);
            engine.check_on_poller(reactor);
        } else {
            self.serve_sleeping_tasks(&mut engine, signalled);
        }
    }

    /// Nobody else is at work on the endpoint. If this leaves no call due, the unlock asks for the next at once.
    fn serve_sleeping_tasks(&self, engine: &mut Engine, signalled: Signalled) {
        let now = Instant::now();
        let spins = engine.spins_for_reply(Some(now));
        let has_news = match (spins, signalled.poller) {
            (true, _) => self.spin_for_reply(engine, now),
            (false, true) => engine.protocol.tick(now, true),
            // An edge stands for arrivals alone.
            (false, false) => engine.protocol.progress(PollHint::Anything),
        };
        if has_news {
            engine.end_reply_spin();
            engine.hand_over_to_reactor();
        } else if !spins {
            engine.arm_for_tasks(&self.signals);
        }
    }
}

impl Engine {
    fn needs_reactor(&self) -> bool {
        self.sleepers.tasks_sleep() || self.watch.reactor.permanent
    }

    /// A task is about to wait. If that follows a send, or a stream is arriving, it is what the program waits for.
    pub(in crate::runtime) fn note_new_wait(&mut self) {
        if self.expects_message_soon() {
            let state = &mut self.watch.reactor;
            (state.sends_beside_readers, state.reply.is_wanted) = (false, false);
        }
    }

    /// Whether a task that has not found what it wants should sleep without polling the links. It `has_slept` if it is
    /// polled again without being the spinner.
    pub(in crate::runtime) fn leaves_polling_to_reactor(&self, signals: &Signals, has_slept: bool) -> bool {
        let state = &self.watch.reactor;
        signals.reactor.get().is_some()
            && (state.sends_beside_readers || has_slept && state.next_call != NextCall::Never)
    }

    /// No task polls the links any more, so the unlock arms them, or has a runtime call us.
    pub(in crate::runtime) fn hand_over_to_reactor(&mut self) {
        let state = &mut self.watch.reactor;
        (state.polling, state.is_busy, state.calls, state.calls_seen) = (false, false, 0, 0);
        if state.next_call != NextCall::AtOnce {
            state.next_call = NextCall::WhenLinksSignal;
        }
    }

    /// Leaves the progress to one who is polling or busy, who may stop without a word.
    pub(in crate::runtime) fn check_on_poller(&mut self, reactor: &Registration) {
        let state = &mut self.watch.reactor;
        if state.next_call != NextCall::AtOnce {
            state.next_call = NextCall::AtAlarm;
            if !std::mem::replace(&mut state.timer_is_set, true) {
                let is_urgent = state.is_busy && self.sleepers.urgent_tasks() > usize::from(state.spinner.is_some());
                reactor.call_later.set(Some(if is_urgent { CHECK_WHILE_BUSY } else { CHECK_ON_POLLER }));
            }
        }
    }

    /// Arms the links, and has the runtimes call us when they signal. If there is work first, the unlock sees to it.
    pub(in crate::runtime) fn arm_for_tasks(&mut self, signals: &Signals) {
        let Some(reactor) = signals.reactor.get() else { return };
        let armed = self.arm(signals) && reactor.renew();
        let state = &mut self.watch.reactor;
        state.next_call = if armed { NextCall::WhenLinksSignal } else { NextCall::Never };
        state.polling = false;
        if armed {
            (state.calls, state.calls_seen, state.is_busy) = (0, 0, false);
        }
    }

    /// Arms the links again after a call, unless they are `armed`. Returns false if a runtime should call us instead.
    fn stay_armed(&mut self, signals: &Signals, armed: bool) -> bool {
        // The task that was woken for an event may never be polled, so the others in line must get their turn.
        let has_work = self.sleepers.await_events() && self.protocol.has_events()
            || !armed && (self.watch.reactor.calls >= CONVERSATION_CALLS || self.spins_for_reply(None));
        !has_work
            && (armed || self.arm_by(Protocol::arm_if_idle, signals))
            && signals.reactor.get().is_some_and(Registration::renew)
    }

    /// The reactor's part of an unlock. Returns whether it is needed.
    pub(in crate::runtime) fn reactor_before_unlock(&mut self, signals: &Signals, armed: bool) -> bool {
        let needed = self.needs_reactor();
        if self.watch.reactor.awaits_links() && !(needed && self.stay_armed(signals, armed)) {
            self.watch.reactor.next_call = NextCall::Never;
        }
        let state = &mut self.watch.reactor;
        if let (true, NextCall::Never, Some(reactor)) = (needed, state.next_call, signals.reactor.get()) {
            state.next_call = NextCall::AtOnce;
            reactor.call_now.notify();
        }
        needed
    }
}
