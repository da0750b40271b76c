//! What an endpoint's handles and threads share, and the one way into it.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::backoff::{Backoff, CLOCK_EVERY, EmptyRun};
use super::event_refs::EventRefs;
use super::lock::{Lock, LockGuard};
use super::signals::Signals;
use super::sleepers::{AfterUnlock, SleeperRole, Sleepers};
use super::watch::Watch;
use crate::error::{DisconnectReason, Error, Result};
use crate::gpu::Copier;
use crate::memory::Returns;
use crate::os::process::OwnerProcess;
use crate::protocol::{ConnId, Counters, PeerInfo, Protocol, WaiterId, Want};

/// This many entries in a row by one thread earn it the lock's bias. Taking a bias away costs a few microseconds, so with
/// fewer, threads that take turns would pay that more often. With more, a lone thread waits longer for the fast path.
const BIAS_THRESHOLD: u32 = 256;

// The lock's flags. While any is raised, calls go through `Shared::enter` and not by a fast path. The exception
// is `WATCHED` alone, while only tokio's tasks sleep.

/// A tick is due.
pub(super) const TICK: u64 = 1 << 60;
/// A link's descriptor is readable.
pub(super) const SIGNALLED: u64 = 2 << 60;
/// The background thread has taken over, and must be woken to go back to asking for ticks.
pub(super) const BACKGROUND: u64 = 4 << 60;
/// Somebody may be asleep on the endpoint.
pub(super) const WATCHED: u64 = 8 << 60;

#[repr(C)]
pub(crate) struct Shared {
    pub(super) engine: Lock<Engine>,
    pub(super) is_stopping: AtomicBool,
    owner: OwnerProcess,
    pub(super) spin: Duration,
    pub(super) returns: Returns,
    pub(super) signals: Signals,
    pub(super) threads: Mutex<Threads>,
    pub(super) copiers: Mutex<Vec<Arc<Copier>>>,
}

// The program's closures run with the lock released, so a panic in one leaves nothing half done.
impl std::panic::RefUnwindSafe for Shared {}
impl std::panic::UnwindSafe for Shared {}

#[derive(Default)]
pub(super) struct Threads {
    pub(super) handles: Vec<JoinHandle<()>>,
    /// Dropping these stops the threads that feed channels.
    pub(super) stoppers: Vec<crossbeam_channel::Sender<()>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Open,
    /// The endpoint is lingering, and gives out no more events.
    Closing,
    Closed,
}

/// Everything that is behind the lock.
pub(crate) struct Engine {
    pub(crate) protocol: Protocol,
    pub(super) refs: EventRefs<ConnInfo>,
    pub(super) empty_run: EmptyRun,
    /// With no background thread: when a call last ticked, and the work done since the clock was read.
    pub(super) manual_ticks: Option<(Instant, u32)>,
    pub(super) backoff: Backoff,
    pub(super) sleepers: Sleepers,
    pub(super) watch: Watch,
    pub(super) stage: Stage,
    pub(super) shared: Weak<Shared>,
}

/// What a connection's handles point to.
#[repr(C)]
pub(crate) struct ConnInfo {
    pub(super) shared: Arc<Shared>,
    pub(super) id: ConnId,
    pub(super) peer: PeerInfo,
    /// Why the connection ended and its last counters, once its end has been taken through this.
    pub(super) end: OnceLock<Box<(Option<DisconnectReason>, Counters)>>,
    /// It is what a connect or an accept returned, and no event refers to it.
    is_call_result: bool,
}

impl ConnInfo {
    pub(super) fn new(shared: Arc<Shared>, id: ConnId, peer: PeerInfo, is_call_result: bool) -> Self {
        Self { shared, id, peer, end: OnceLock::new(), is_call_result }
    }
}

/// A connection that the program can no longer reach would keep its peer waiting, and its messages, for ever.
impl Drop for ConnInfo {
    fn drop(&mut self) {
        if self.is_call_result
            && let Some(mut engine) = self.shared.try_enter()
            && engine.protocol.is_reached_only_by_handle(self.id)
        {
            engine.disconnect(self.id);
        }
    }
}

impl Shared {
    pub(super) fn new(mut protocol: Protocol, spin: Duration, has_background: bool) -> Result<Arc<Self>> {
        let signals = Signals::new(protocol.links(), has_background);
        let signals = signals.map_err(|error| Error::os("open an endpoint", error))?;
        let (returns, now) = (protocol.pool().returns(), Instant::now());
        Ok(Arc::new_cyclic(|shared| {
            let engine = Engine {
                protocol,
                refs: EventRefs::default(),
                empty_run: EmptyRun { polls: 0, next_clock: CLOCK_EVERY, since: now },
                manual_ticks: (!has_background).then_some((now, 0)),
                backoff: Backoff::default(),
                sleepers: Sleepers::default(),
                watch: Watch::default(),
                stage: Stage::Open,
                shared: shared.clone(),
            };
            let (engine, owner) = (Lock::new(engine, BIAS_THRESHOLD), OwnerProcess::current());
            let (is_stopping, threads, copiers) = Default::default();
            Self { engine, is_stopping, owner, spin, returns, signals, threads, copiers }
        }))
    }

    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.owner.is_current() { Ok(()) } else { Err(Error::Forked) }
    }

    #[inline(always)]
    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        self.try_enter().ok_or_else(|| self.check_process().err().unwrap_or(Error::Closed))
    }

    /// `None` once the endpoint is closed, and in a forked child.
    #[inline(always)]
    pub(super) fn try_enter(&self) -> Option<Entered<'_>> {
        self.enter_even_if_closed().filter(|engine| engine.stage != Stage::Closed)
    }

    #[inline(always)]
    pub(super) fn enter_even_if_closed(&self) -> Option<Entered<'_>> {
        if self.owner.is_current() { Some(self.enter_in_own_process()) } else { None }
    }

    /// For a caller that has [checked](Self::check_process). It saves a busy one from moving the guard out of a `Result`.
    #[inline(always)]
    pub(super) fn enter_in_own_process(&self) -> Entered<'_> {
        self.begin_call(self.lock())
    }

    #[inline(always)]
    pub(super) fn begin_call<'a>(&'a self, guard: LockGuard<'a, Engine>) -> Entered<'a> {
        let mut entered = self.wrap(guard);
        if self.engine.flags() & !WATCHED != 0 {
            entered.run_requested_tick();
        }
        entered
    }

    #[inline(always)]
    fn lock(&self) -> LockGuard<'_, Engine> {
        let guard = self.engine.lock();
        if guard.has_earned_bias() {
            Self::give_up_bias_slots_at_thread_end();
        }
        guard
    }

    #[inline(always)]
    pub(super) fn wrap<'a>(&'a self, guard: LockGuard<'a, Engine>) -> Entered<'a> {
        Entered { guard, after_unlock: AfterUnlock::default(), shared: self }
    }

    /// For calls that have nothing to do once the endpoint is closed, or in a forked child.
    pub(crate) fn if_open(&self, f: impl FnOnce(&mut Protocol)) {
        if let Some(mut engine) = self.try_enter() {
            f(&mut engine.protocol);
        }
    }

    /// Runs `f` while no other thread of ours touches the regions.
    pub(crate) fn locked<T>(&self, f: impl FnOnce() -> Option<T>) -> Result<T> {
        self.check_process()?;
        let engine = self.lock();
        if engine.stage == Stage::Closed { None } else { f() }.ok_or(Error::Closed)
    }

    pub(crate) fn disconnect(&self, id: ConnId) {
        if let Some(mut engine) = self.try_enter() {
            engine.disconnect(id);
        }
    }
}

impl Engine {
    fn disconnect(&mut self, id: ConnId) {
        if self.protocol.disconnect(id) {
            self.refs.remove(id.token());
        }
    }
}

/// The locked engine. On drop it [sees to those who sleep on it](super::unlock).
pub(crate) struct Entered<'a> {
    guard: LockGuard<'a, Engine>,
    /// Dropped, and so run, after the guard.
    pub(super) after_unlock: AfterUnlock,
    shared: &'a Shared,
}

impl Entered<'_> {
    pub(super) fn split(&mut self) -> (&mut Engine, &mut AfterUnlock) {
        (&mut self.guard, &mut self.after_unlock)
    }

    /// Does what the background thread has asked of the next call.
    #[cold]
    fn run_requested_tick(&mut self) {
        let asked = self.shared.engine.lower(TICK | SIGNALLED | BACKGROUND);
        if asked & BACKGROUND != 0 {
            // After the call, since the thread may take our core.
            self.after_unlock.wake_thread(Arc::clone(&self.shared.signals.background).into());
        }
        self.shared.engine.relax();
        self.protocol.tick(Instant::now(), asked & (SIGNALLED | BACKGROUND) != 0);
    }

    /// Notes that a thread or a task is going to sleep. It keeps `id` until it [stops waiting](Self::stop_waiting).
    pub(super) fn suspend(&mut self, id: &mut Option<WaiterId>, want: Want, role: SleeperRole, waker: Waker) {
        let (Engine { protocol, sleepers, watch, .. }, after_unlock) = self.split();
        if let Some(waiter) = *id {
            sleepers.resume(waiter, after_unlock);
        }
        sleepers.wake_finished(protocol, after_unlock);
        sleepers.suspend(protocol, id, want, role, waker);
        watch.is_watched = true;
    }

    /// Forgets a waiter, and returns the number that it had.
    pub(super) fn stop_waiting(&mut self, id: &mut Option<WaiterId>) -> Option<WaiterId> {
        let (engine, after_unlock) = self.split();
        id.take().inspect(|&waiter| engine.sleepers.remove(&mut engine.protocol, waiter, after_unlock))
    }

    /// Finds out by doing the unlock's work now. If the answer is yes, the unlock must come next.
    pub(super) fn can_unlock_without_running_program_code(&mut self) -> bool {
        self.guard.before_unlock(&self.shared.signals, &mut self.after_unlock);
        self.guard.watch.is_ready_to_unlock = !self.after_unlock.runs_program_code();
        self.guard.watch.is_ready_to_unlock
    }
}

impl Deref for Entered<'_> {
    type Target = Engine;

    #[inline]
    fn deref(&self) -> &Engine {
        &self.guard
    }
}

impl DerefMut for Entered<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.guard
    }
}

impl Drop for Entered<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.guard.watch.is_watched || self.guard.protocol.holds_long_messages() {
            let is_watched = self.guard.before_unlock(&self.shared.signals, &mut self.after_unlock);
            match (is_watched, self.shared.engine.flags() & WATCHED != 0) {
                (true, false) => _ = self.shared.engine.raise(WATCHED),
                (false, true) => _ = self.shared.engine.lower(WATCHED),
                _ => {}
            }
        }
    }
}
