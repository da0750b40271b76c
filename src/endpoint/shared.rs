//! What an endpoint's handles and threads share, and the one way into it.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Progress;
use super::background::{BACKGROUND, CONTROL};
use super::delivery::Handles;
use super::waiting::{Idle, Want};
use super::watch::{Signals, Watch};
use crate::connection::Completion;
use crate::error::{Error, Result};
use crate::link::{Links, SHORT};
use crate::lock::{Guard, Lock, Seated};
use crate::os::process::Origin;
use crate::protocol::{Id, Peer, Protocol, Report};

/// This many entries in a row by one thread earn it the lock's bias.
const PATIENCE: u32 = 256;

pub(crate) struct Shared {
    /// `None` once the endpoint is closed.
    pub(super) engine: Lock<Option<Engine>>,
    /// What the background thread asks of the next call.
    pub(super) attention: AtomicU32,
    pub(super) stopping: AtomicBool,
    /// A tokio task drives the endpoint.
    #[cfg(feature = "tokio")]
    pub(super) driven: AtomicBool,
    pub(super) origin: Origin,
    pub(super) spin: Duration,
    pub(super) signals: Signals,
    pub(super) threads: Mutex<Threads>,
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

pub(crate) struct Engine {
    pub(crate) protocol: Protocol<Links>,
    pub(super) handles: Handles,
    pub(super) idle: Idle,
    pub(super) watch: Watch,
    /// The endpoint is lingering, and gives out no more events.
    pub(super) closing: bool,
}

/// The locked engine of an open endpoint. On drop it sees to those who sleep on it.
pub(crate) struct Entered<'a> {
    guard: Guard<'a, Option<Engine>>,
    pub(super) shared: &'a Shared,
}

impl Shared {
    pub(super) fn new(mut protocol: Protocol<Links>, spin: Duration, progress: Progress) -> Result<Self> {
        let signals = Signals::new(protocol.link()).map_err(|error| Error::os("open an endpoint", error))?;
        let (handles, idle, watch) = (Handles::default(), Idle::new(progress), Watch::default());
        Ok(Self {
            engine: Lock::new(Some(Engine { protocol, handles, idle, watch, closing: false }), PATIENCE),
            attention: AtomicU32::new(0),
            stopping: AtomicBool::new(false),
            #[cfg(feature = "tokio")]
            driven: AtomicBool::new(false),
            origin: Origin::current(),
            spin,
            signals,
            threads: Mutex::default(),
        })
    }

    #[inline(always)]
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.origin.is_current() { Ok(()) } else { Err(Error::Forked) }
    }

    #[inline(always)]
    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        self.try_enter().ok_or_else(|| self.why_shut())
    }

    #[inline(always)]
    pub(super) fn try_enter(&self) -> Option<Entered<'_>> {
        if !self.origin.is_current() {
            return None;
        }
        let mut entered = self.wrap(self.engine.lock())?;
        if self.attention.load(Ordering::Relaxed) != 0 {
            self.attend(&mut entered);
        }
        Some(entered)
    }

    #[cold]
    pub(super) fn why_shut(&self) -> Error {
        self.check_process().err().unwrap_or(Error::Closed)
    }

    #[inline(always)]
    pub(super) fn wrap<'a>(&'a self, guard: Guard<'a, Option<Engine>>) -> Option<Entered<'a>> {
        if guard.is_some() { Some(Entered { guard, shared: self }) } else { None }
    }

    #[cold]
    fn attend(&self, engine: &mut Engine) {
        let asked = self.attention.swap(0, Ordering::Relaxed);
        if asked & BACKGROUND != 0 {
            self.signals.background.ring();
        }
        engine.protocol.tick(Instant::now(), asked & (CONTROL | BACKGROUND) != 0);
    }

    /// For calls that have nothing to do once the endpoint is closed, or in a forked child.
    pub(crate) fn if_open(&self, f: impl FnOnce(&mut Protocol<Links>)) {
        if let Some(mut engine) = self.try_enter() {
            f(&mut engine.protocol);
        }
    }

    /// The engine, if this thread has the bias and nothing else asks for attention, as in a steady polling loop.
    #[inline(always)]
    pub(super) fn seat(&self) -> Option<Seated<'_, Option<Engine>>> {
        if !self.origin.is_current() || self.attention.load(Ordering::Relaxed) != 0 {
            return None;
        }
        let mut seated = self.engine.lock_if_biased()?;
        if seated.get().as_ref()?.watch.is_watched() { None } else { Some(seated) }
    }

    #[inline(always)]
    pub(super) fn quickly<T>(&self, f: impl FnOnce(&mut Engine) -> Option<T>) -> Option<T> {
        f(self.seat()?.get().as_mut()?)
    }

    /// Runs `f` while no other thread of ours touches the regions.
    pub(crate) fn locked<T>(&self, f: impl FnOnce() -> Option<T>) -> Result<T> {
        self.check_process()?;
        self.engine.lock().as_ref().and_then(|_open| f()).ok_or(Error::Closed)
    }

    #[inline(always)]
    pub(crate) fn send<const SILENT: bool>(&self, id: Id, data: &[u8], context: u64) -> Result<()> {
        if data.len() <= SHORT && self.send_short::<SILENT>(id, data, context) {
            return Ok(());
        }
        self.send_any(id, data, if SILENT { Report::Silent(context) } else { Report::Event(context) })
    }

    /// A function of its own, which makes no calls and so saves few registers.
    #[inline(never)]
    fn send_short<const SILENT: bool>(&self, id: Id, data: &[u8], context: u64) -> bool {
        let report = if SILENT { Report::Silent(context) } else { Report::Event(context) };
        self.quickly(|engine| engine.protocol.send_short(id, data, report).then_some(())).is_some()
    }

    #[inline(never)]
    fn send_any(&self, id: Id, data: &[u8], report: Report) -> Result<()> {
        match self.quickly(|engine| engine.protocol.send_at_once(id, data, report).then_some(())) {
            Some(()) => Ok(()),
            None => self.enter_to_start()?.protocol.send(id, data, report),
        }
    }

    fn enter_to_start(&self) -> Result<Entered<'_>> {
        let mut engine = self.enter()?;
        engine.watch.note_send();
        // An RMA may complete within the call, so a loop of them would otherwise never make progress.
        engine.tick_by_hand(true);
        Ok(engine)
    }

    /// Starts an operation, and waits for it if it is a blocking one.
    pub(crate) fn submit(
        &self,
        completion: Completion,
        start: impl FnOnce(&mut Protocol<Links>, Report) -> Result<()>,
    ) -> Result<()> {
        let mut engine = self.enter_to_start()?;
        let key = match completion {
            Completion::Event(context) => return start(&mut engine.protocol, Report::Event(context)),
            Completion::Silent(context) => return start(&mut engine.protocol, Report::Silent(context)),
            Completion::Blocking => engine.protocol.with_ticket(false, start)?.0,
        };
        drop(engine);
        self.await_ticket(key).map(drop)
    }

    pub(super) fn await_ticket(&self, key: usize) -> Result<Option<Box<Peer>>> {
        self.wait(Want::Ticket(key), None, |engine| engine.protocol.redeem(key)).unwrap_or(Err(Error::Closed))
    }

    pub(crate) fn disconnect(&self, id: Id) {
        if let Some(mut engine) = self.try_enter() {
            engine.protocol.disconnect(id);
            engine.handles.remove(id);
        }
    }
}

impl Deref for Entered<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        self.guard.as_ref().expect("checked on entry")
    }
}

impl DerefMut for Entered<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        self.guard.as_mut().expect("checked on entry")
    }
}

impl Drop for Entered<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(engine) = &mut *self.guard
            && engine.watch.is_watched()
        {
            engine.settle(&self.shared.signals);
        }
    }
}
