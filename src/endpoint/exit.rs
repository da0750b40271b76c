//! Closing an endpoint, when it is dropped or the process exits.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::{Duration, Instant};

use super::Shared;
use super::shared::Threads;
use super::waiting::Want;
use crate::os::process::{self, Origin};

const PAUSE: Duration = Duration::from_micros(100);

/// The open endpoints. A forked child uses the next list, as another thread may have held this one at the fork.
/// Its parent's endpoints stay listed, so that nothing of theirs is ever dropped in the child.
fn open_endpoints() -> MutexGuard<'static, Vec<Arc<Shared>>> {
    static LISTS: [Mutex<Vec<Arc<Shared>>>; 16] = [const { Mutex::new(Vec::new()) }; 16];
    LISTS[Origin::current().0 % LISTS.len()].lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn enrol(shared: &Arc<Shared>) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| process::at_exit(close_all));
    open_endpoints().push(Arc::clone(shared));
}

extern "C" fn close_all() {
    let mut endpoints = open_endpoints().clone();
    // If a signal handler calls exit in the middle of one of our calls, that endpoint is in no state to be closed.
    endpoints.retain(|shared| shared.check_process().is_ok() && !shared.engine.is_held_by_this_thread());
    // They all linger at once.
    let start = Instant::now();
    endpoints.iter().for_each(|shared| shared.begin_close());
    while endpoints.iter().filter(|shared| shared.lingers(start)).count() > 1 {
        std::thread::sleep(PAUSE);
    }
    endpoints.iter().for_each(|shared| shared.finish_close(start));
}

impl Shared {
    pub(super) fn close(&self) {
        if self.check_process().is_ok() {
            self.begin_close();
            self.finish_close(Instant::now());
        }
    }

    fn begin_close(&self) {
        if let Some(mut engine) = self.try_enter() {
            engine.closing = true;
            engine.protocol.wind_down();
            engine.watch.wake_all(&self.signals);
        }
    }

    /// Makes one round of progress, and returns whether there is both need and time for more.
    fn lingers(&self, start: Instant) -> bool {
        self.try_enter().is_some_and(|mut engine| {
            engine.protocol.tick(Instant::now(), true);
            !engine.protocol.wind_down() && start.elapsed() < engine.protocol.linger()
        })
    }

    fn finish_close(&self, start: Instant) {
        self.stopping.store(true, Ordering::Release);
        self.signals.background.ring();
        // Held to the end, so that an exit waits for a drop that another thread is in the middle of.
        let mut threads = self.threads.lock();
        let Threads { handles, stoppers } = std::mem::take(&mut *threads);
        drop(stoppers);
        handles.into_iter().for_each(|thread| _ = thread.join());

        let linger = self.try_enter().map(|engine| engine.protocol.linger().saturating_sub(start.elapsed()));
        if self.wait(Want::Change, linger, |engine| engine.protocol.wind_down().then_some(())).is_none()
            && linger.is_some()
        {
            tracing::warn!("the linger ended before every peer had taken what was sent to it");
        }
        // A thread whose blocking call has just completed should get that outcome, and not "closed".
        for _ in 0..1000 {
            if !self.try_enter().is_some_and(|engine| engine.protocol.has_unredeemed()) {
                break;
            }
            std::thread::sleep(PAUSE);
        }
        // Shut down under the lock: a deregistration that finds the endpoint closed must find it finished.
        let mut guard = self.engine.lock();
        if let Some(mut engine) = guard.take() {
            engine.watch.wake_all(&self.signals);
            drop(engine.protocol.shut_down());
        }
        drop(guard);
        open_endpoints().retain(|other| !std::ptr::eq(&**other, self));
    }
}
