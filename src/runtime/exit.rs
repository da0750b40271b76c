//! Closing an endpoint, when it is dropped or the process exits, and the end of a thread that has used it.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Once, PoisonError};
use std::time::{Duration, Instant};

use super::shared::{Shared, Stage, Threads};
use crate::error::Result;
use crate::os::process::{self, OwnerProcess, without_signals};
use crate::protocol::Want;

/// At exit, the pauses between rounds of progress grow from the first of these to the second while nothing happens. Shorter
/// ones exit sooner after the last ack, and use more processor time meanwhile.
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

/// Uses the list of open endpoints. A forked child has the next list, as another thread may have held this one at the
/// fork. Its parent's endpoints stay listed, so that nothing of theirs is ever dropped in the child.
fn with_open_endpoints<T>(f: impl FnOnce(&mut Vec<Arc<Shared>>) -> T) -> T {
    static LISTS: [Mutex<Vec<Arc<Shared>>>; 16] = [const { Mutex::new(Vec::new()) }; 16];
    let list = &LISTS[OwnerProcess::current().forks() % LISTS.len()];
    without_signals(|| f(&mut list.lock().unwrap_or_else(PoisonError::into_inner)))
}

/// The open endpoints that this thread can enter. If a signal handler calls exit in the middle of one of our calls,
/// that endpoint is in no state for it.
fn usable_endpoints() -> Vec<Arc<Shared>> {
    let mut endpoints = with_open_endpoints(|endpoints| endpoints.clone());
    endpoints.retain(|shared| shared.check_process().is_ok() && !shared.engine.is_held_by_this_thread());
    endpoints
}

pub(super) fn add_to_open_endpoints(shared: &Arc<Shared>) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| process::at_exit(at_exit));
    with_open_endpoints(|endpoints| endpoints.push(Arc::clone(shared)));
}

/// Call this once a GPU's driver has started. Exit handlers run latest first, and closing needs the driver, so ours must
/// be registered again after the driver's own.
pub(super) fn close_before_gpu_driver_exits() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| process::at_exit(at_exit));
}

extern "C" fn at_exit() {
    crate::logging::at_exit(close_all);
}

fn close_all() {
    // They all linger at once. This thread cannot use the usual wait, since a signal may have interrupted it there.
    let (endpoints, start) = (usable_endpoints(), Instant::now());
    endpoints.iter().for_each(|shared| shared.begin_close());
    let mut pause = SHORTEST_PAUSE;
    while let Some(happened) = endpoints.iter().filter_map(|shared| shared.linger(start)).reduce(|a, b| a | b) {
        pause = if happened { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(pause + pause / 4) };
        if !happened {
            std::thread::sleep(pause);
        }
    }
    endpoints.iter().for_each(|shared| report_loss(shared.finish_close()));
}

/// Tells of a close that nobody can be given the result of. This is the library's only output.
pub(crate) fn report_loss(outcome: Result<()>) {
    if let Err(error) = outcome {
        // It takes no lock, since a signal may have interrupted this thread while it was printing.
        let _ = rustix::io::write(std::io::stderr().as_fd(), format!("fabricci: an endpoint {error}\n").as_bytes());
    }
}

impl Shared {
    /// Has this thread give up its bias slots in the endpoints' locks when it ends.
    pub(super) fn give_up_bias_slots_at_thread_end() {
        struct AtThreadEnd;
        impl Drop for AtThreadEnd {
            fn drop(&mut self) {
                usable_endpoints().iter().for_each(|shared| shared.engine.give_up_bias_slot());
            }
        }
        thread_local!(static HOOK: AtThreadEnd = const { AtThreadEnd });
        let _ = HOOK.try_with(|_| ());
    }

    /// Runs `body` on a thread that the endpoint's closing waits for. Its argument is disconnected by then.
    pub(crate) fn spawn(
        &self,
        name: &str,
        body: impl FnOnce(crossbeam_channel::Receiver<()>) + Send + 'static,
    ) -> Result<()> {
        self.check_process()?;
        let (stopper, stopped) = crossbeam_channel::bounded(0);
        let thread = process::spawn(name, move || body(stopped))?;
        without_signals(|| {
            let mut threads = self.threads.lock();
            threads.handles.push(thread);
            threads.stoppers.push(stopper);
        });
        Ok(())
    }

    /// Only the first call can fail.
    pub(crate) fn close(&self) -> Result<()> {
        let (start, mut outcome) = (Instant::now(), Ok(()));
        self.begin_close();
        if let Some(linger) = self.try_enter().map(|engine| engine.protocol.settings().linger) {
            let left = linger.map(|linger| linger.saturating_sub(start.elapsed()));
            self.wait(Want::AllEnded, left, |engine| engine.protocol.is_ready(Want::AllEnded).then_some(()));
            outcome = self.finish_close();
            // Not at exit, where a signal may have interrupted this thread inside the reactor or a runtime.
            #[cfg(feature = "tokio")]
            if let Some(reactor) = self.signals.reactor.get() {
                reactor.leave_runtimes();
            }
        }
        self.stop_copiers();
        outcome
    }

    /// Disconnects everything, and ends our threads.
    fn begin_close(&self) {
        let Some(mut entered) = self.try_enter() else { return };
        let (engine, after_unlock) = entered.split();
        engine.stage = Stage::Closing;
        engine.protocol.disconnect_all();
        engine.refs.clear();
        engine.sleepers.wake_all(after_unlock);
        drop(entered);

        self.is_stopping.store(true, Ordering::Release);
        self.signals.background.notify();
        let Threads { handles, stoppers } = without_signals(|| std::mem::take(&mut *self.threads.lock()));
        drop(stoppers);
        // One of them may be dropping the endpoint, through a waker.
        let others = handles.into_iter().filter(|thread| !process::is_this_thread(thread));
        others.for_each(|thread| _ = thread.join());
    }

    /// Makes one round of progress. If there is both need and time for more, it returns whether anything happened.
    fn linger(&self, start: Instant) -> Option<bool> {
        let mut engine = self.try_enter()?;
        let happened = engine.protocol.tick(Instant::now(), true);
        let has_time = engine.protocol.settings().linger.is_none_or(|linger| start.elapsed() < linger);
        (!engine.protocol.disconnect_all() && has_time).then_some(happened)
    }

    fn finish_close(&self) -> Result<()> {
        let mut outcome = Ok(());
        // Shut down under the lock: a deregistration that finds the endpoint closed must find it finished.
        if let Some(mut entered) = self.try_enter() {
            let (engine, after_unlock) = entered.split();
            let events = engine.protocol.shut_down();
            outcome = engine.protocol.take_undelivered();
            engine.refs.clear();
            engine.stage = Stage::Closed;
            engine.sleepers.wake_all(after_unlock);
            drop((entered, events));
        }
        self.stop_copiers();
        with_open_endpoints(|endpoints| endpoints.retain(|other| !std::ptr::eq(&**other, self)));
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;
    use crate::link::Links;
    use crate::os::sync;
    use crate::protocol::{Protocol, Settings};

    #[test]
    fn each_of_many_short_lived_threads_earns_the_bias() {
        sync::register();
        let protocol = Protocol::new(Links::default(), String::new(), Settings::default(), Instant::now());
        let shared = crate::runtime::start(protocol, Duration::ZERO, false).unwrap();
        // All exist from the start, so that none has the id of an earlier one.
        let threads = [(); 40].map(|()| {
            let (shared, (go, turn)) = (Arc::clone(&shared), mpsc::channel());
            let earn = move |()| {
                (0..1000).for_each(|_| drop(shared.enter()));
                shared.engine.lock_if_biased().is_some()
            };
            (go, thread::spawn(move || turn.recv().map(earn).unwrap()))
        });
        for (go, thread) in threads {
            go.send(()).unwrap();
            assert_eq!(thread.join().unwrap(), sync::has_heavy());
        }
        shared.close().unwrap();
    }
}
