//! What an endpoint's handles and threads share, and the one way into it.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::desk::{Desk, DeskSign};
use super::handle::Handles;
use super::lock::{Guard, Lock};
use super::pace::Backoff;
use super::sleepers::{AfterUnlock, Sleepers};
use super::watch::{Signals, Watch};
use crate::error::{Error, Result};
use crate::gpu::Copier;
use crate::link::Token;
use crate::memory::{Returns, Span};
use crate::os::process::Origin;
use crate::protocol::{ConnId, Protocol, Report};

/// This many entries in a row by one thread earn it the lock's bias.
const BIAS_THRESHOLD: u32 = 256;

/// The lock's flags. While any is raised, every call takes the way of [`Shared::enter`]. A tick is due.
pub(super) const TICK: u64 = 1 << 60;
/// A link's descriptor is readable.
pub(super) const CONTROL: u64 = 2 << 60;
/// The background thread has taken over, and must be woken to tick again.
pub(super) const BACKGROUND: u64 = 4 << 60;
/// Somebody may be asleep on the endpoint.
pub(super) const WATCHED: u64 = 8 << 60;

#[repr(C)]
pub(crate) struct Shared {
    pub(super) engine: Lock<Engine>,
    pub(crate) desk_sign: DeskSign,
    pub(super) stopping: AtomicBool,
    pub(super) origin: Origin,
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

pub(crate) struct Engine {
    pub(crate) protocol: Protocol,
    pub(super) handles: Handles,
    pub(super) desk: Desk,
    pub(super) pace: Backoff,
    pub(super) sleepers: Sleepers,
    pub(super) watch: Watch,
    pub(super) stage: Stage,
    pub(super) shared: Weak<Shared>,
}

/// The locked engine. On drop it sees to those who sleep on it.
pub(crate) struct Entered<'a> {
    guard: Guard<'a, Engine>,
    /// Dropped, and so run, after the guard.
    pub(super) errands: AfterUnlock,
    shared: &'a Shared,
}

impl Shared {
    pub(super) fn new(mut protocol: Protocol, spin: Duration, has_background: bool) -> Result<Arc<Self>> {
        let signals = Signals::new(protocol.links(), has_background);
        let (signals, returns) =
            (signals.map_err(|error| Error::os("open an endpoint", error))?, protocol.pool().returns());
        Ok(Arc::new_cyclic(|shared| {
            let (handles, desk, sleepers, watch) = Default::default();
            let (pace, stage, shared) = (Backoff::new(has_background), Stage::Open, shared.clone());
            Self {
                engine: Lock::new(
                    Engine { protocol, handles, desk, pace, sleepers, watch, stage, shared },
                    BIAS_THRESHOLD,
                ),
                desk_sign: DeskSign::default(),
                stopping: AtomicBool::new(false),
                origin: Origin::current(),
                spin,
                returns,
                signals,
                threads: Mutex::default(),
                copiers: Mutex::default(),
            }
        }))
    }

    #[inline(always)]
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.origin.is_current() { Ok(()) } else { Err(Error::Forked) }
    }

    #[inline(always)]
    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        self.try_enter().ok_or_else(|| self.why_shut())
    }

    /// `None` once the endpoint is closed, and in a forked child.
    #[inline(always)]
    pub(super) fn try_enter(&self) -> Option<Entered<'_>> {
        self.enter_even_if_closed().filter(|engine| engine.stage != Stage::Closed)
    }

    #[inline(always)]
    pub(super) fn enter_even_if_closed(&self) -> Option<Entered<'_>> {
        if !self.origin.is_current() {
            return None;
        }
        Some(self.enter_in_own_process())
    }

    /// For a caller that has [checked](Self::check_process). Moving the guard out of a `Result` would stall a busy one.
    #[inline(always)]
    pub(super) fn enter_in_own_process(&self) -> Entered<'_> {
        self.begin_call(self.lock())
    }

    #[inline(always)]
    pub(super) fn begin_call<'a>(&'a self, guard: Guard<'a, Engine>) -> Entered<'a> {
        let mut entered = self.wrap(guard);
        if self.engine.flags() & !WATCHED != 0 {
            self.attend(&mut entered);
        }
        entered
    }

    #[inline(always)]
    fn lock(&self) -> Guard<'_, Engine> {
        let guard = self.engine.lock();
        if guard.has_earned_bias() {
            super::exit::vacate_at_thread_end();
        }
        guard
    }

    #[cold]
    pub(super) fn why_shut(&self) -> Error {
        self.check_process().err().unwrap_or(Error::Closed)
    }

    #[inline(always)]
    pub(super) fn wrap<'a>(&'a self, guard: Guard<'a, Engine>) -> Entered<'a> {
        Entered { guard, errands: AfterUnlock::default(), shared: self }
    }

    /// Does what the background thread has asked of the next call.
    #[cold]
    fn attend(&self, entered: &mut Entered<'_>) {
        let (engine, errands) = entered.split();
        let asked = self.engine.lower(TICK | CONTROL | BACKGROUND);
        if asked & BACKGROUND != 0 {
            // After the call, since the thread may take our core.
            errands.wake_thread(Arc::clone(&self.signals.background).into());
        }
        self.engine.relax();
        engine.protocol.tick(Instant::now(), asked & (CONTROL | BACKGROUND) != 0);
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

    /// Sends a message in a steady polling loop. Returns false, having done nothing, if there is more to it than that.
    #[inline(always)]
    pub(crate) fn send_at_once<const SHORT: bool>(&self, id: ConnId, parts: &[Span<'_>], report: Report) -> bool {
        let Some(mut engine) = self.engine.lock_if_unflagged() else { return false };
        engine.get().protocol.send_at_once::<SHORT>(id, parts, report)
    }

    /// The same, even if tasks sleep on the endpoint, provided that a runtime is due to look at it for them.
    #[cfg(feature = "tokio")]
    #[inline(never)]
    pub(super) fn send_beside_tasks(&self, id: ConnId, parts: &[Span<'_>], report: Report) -> bool {
        let Some(mut engine) = self.engine.lock_if_unflagged_except(WATCHED) else { return false };
        let Engine { protocol, watch, .. } = engine.get();
        watch.reactor.note_send();
        if watch.needs_armed_links {
            return false;
        }
        let is_sent = match *parts {
            [part] if part.len() <= super::handle::SHORT => protocol.send_at_once::<true>(id, &[part], report),
            _ => false,
        };
        is_sent || protocol.send_at_once::<false>(id, parts, report)
    }

    /// Enters in order to start an operation.
    #[inline(always)]
    pub(crate) fn enter_to_start(&self) -> Result<Entered<'_>> {
        let mut engine = self.enter()?;
        engine.note_start();
        Ok(engine)
    }

    pub(crate) fn disconnect(&self, id: ConnId) {
        if let Some(mut engine) = self.try_enter() {
            engine.disconnect(&self.desk_sign, id);
        }
    }
}

impl Engine {
    pub(super) fn disconnect(&mut self, sign: &DeskSign, id: ConnId) {
        if self.protocol.disconnect(id) {
            self.forget_handle(sign, id.token());
        }
    }

    /// A connection will have no more events.
    pub(super) fn forget_handle(&mut self, sign: &DeskSign, token: Token) {
        self.handles.remove(token).into_iter().for_each(|stock| self.desk.retire(sign, stock));
    }

    pub(super) fn note_start(&mut self) {
        self.watch.note_send();
        // An RMA may complete within the call, so a loop of them would otherwise never make progress.
        self.tick_by_hand(1);
    }
}

impl Deref for Entered<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.guard
    }
}

impl DerefMut for Entered<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.guard
    }
}

impl Entered<'_> {
    pub(super) fn split(&mut self) -> (&mut Engine, &mut AfterUnlock) {
        (&mut self.guard, &mut self.errands)
    }

    /// Finds out by doing the unlock's work now. If the answer is yes, the unlock must come next.
    pub(super) fn can_unlock_without_waking_a_task(&mut self) -> bool {
        self.guard.settle(&self.shared.signals, &mut self.errands);
        self.guard.watch.is_settled = !self.errands.wake_a_task();
        self.guard.watch.is_settled
    }
}

impl Drop for Entered<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.guard.watch.is_watched() || self.guard.protocol.has_long_sends() {
            let (lock, watched) = (&self.shared.engine, self.guard.settle(&self.shared.signals, &mut self.errands));
            if watched != (lock.flags() & WATCHED != 0) {
                if watched {
                    lock.raise(WATCHED)
                } else {
                    lock.lower(WATCHED)
                };
            }
        }
    }
}
