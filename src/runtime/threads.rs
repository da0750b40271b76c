//! How a thread waits: it makes the progress itself, spins for a while, and then sleeps.

use std::any::Any;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::backoff::{CLOCK_EVERY, Caller, LONG_RUN, Round, Spin};
use super::delivery::Delivery;
use super::shared::{Engine, Entered, Shared, Stage};
use super::sleepers::SleeperRole;
use crate::protocol::Want;

impl Shared {
    /// The caller that a waiting thread or task is at its first attempt.
    #[inline(always)]
    pub(super) fn waiter(&self) -> Caller {
        if self.spin.is_zero() { Caller::Sleeping } else { Caller::Spinning }
    }

    #[inline(always)]
    pub(crate) fn wait_for_event<const LEND: bool>(&self) -> Delivery {
        match self.attempt::<LEND>(self.waiter()) {
            Some(delivery) => delivery,
            None => self.wait_for_ever(LEND),
        }
    }

    #[inline(never)]
    fn wait_for_ever(&self, lend: bool) -> Delivery {
        loop {
            if let Some(delivery) = self.wait_until(None, lend) {
                return delivery;
            }
            // The process is exiting.
            thread::park();
        }
    }

    #[inline(always)]
    pub(crate) fn wait_for_event_timeout<const LEND: bool>(&self, timeout: Duration) -> Option<Delivery> {
        let caller = if timeout.is_zero() { Caller::Sleeping } else { self.waiter() };
        self.attempt::<LEND>(caller).or_else(|| self.wait_until(Some(timeout), LEND))
    }

    /// `None` after the timeout, and at once if the endpoint is closing.
    #[inline(never)]
    fn wait_until(&self, timeout: Option<Duration>, lend: bool) -> Option<Delivery> {
        let check =
            |engine: &mut Engine| if engine.stage == Stage::Open { engine.take(lend).map(Some) } else { Some(None) };
        self.wait(Want::Event, timeout, check).flatten().or_else(|| self.closed_event())
    }

    /// Waits for an event and offers it to `pass`, under the lock. If that gives something back, it is the next event
    /// again, with no other taken meanwhile. Returns false if the endpoint is closing.
    pub(crate) fn offer_event(&self, mut pass: impl FnMut(Delivery) -> Option<Box<dyn Any + Send>>) -> bool {
        let check = |engine: &mut Engine| {
            if engine.stage != Stage::Open {
                return Some(false);
            }
            if let Some(event) = pass(engine.take(false)?) {
                engine.protocol.give_back(event);
            }
            Some(true)
        };
        self.wait(Want::Event, None, check) == Some(true)
    }

    /// Makes progress until `check` gives something, the timeout passes or the endpoint is closed.
    pub(super) fn wait<T>(
        &self,
        want: Want,
        timeout: Option<Duration>,
        mut check: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Option<T> {
        // The clock is first read once the wait has proved to be a long one, and then after every few rounds.
        let (mut spin, mut started, mut polls) = (Spin::NotBegun, None, 0);
        let is_brief = timeout.is_some_and(|timeout| timeout < LONG_RUN);
        let mut engine = self.enter_even_if_closed()?;
        loop {
            let mut found = check(&mut engine);
            if found.is_none() && engine.stage != Stage::Closed {
                let round = engine.poll_links(if spin == Spin::Skipped { Caller::Sleeping } else { self.waiter() });
                found = check(&mut engine);
                if round == Round::Busy {
                    spin.end(&mut engine.backoff);
                }
                polls += if round == Round::Busy { CLOCK_EVERY / 4 } else { CLOCK_EVERY / 8 };
            }
            engine.watch.note_attempt(found.is_some());
            if found.is_some() || engine.stage == Stage::Closed {
                spin.end(&mut engine.backoff);
                return found;
            }
            // A leader makes the progress for all, so nobody spins beside one.
            let spins = spin.goes_on(&mut engine.backoff, self.spin, None) && !engine.sleepers.has_leader();
            if !spins || is_brief || polls >= CLOCK_EVERY {
                polls = 0;
                let now = Instant::now();
                let left = timeout.map(|timeout| timeout.saturating_sub(now - *started.get_or_insert(now)));
                let is_late = left == Some(Duration::ZERO);
                if is_late || !(spins && spin.goes_on(&mut engine.backoff, self.spin, Some(now))) {
                    // A tick finds what a round does not, such as a new peer.
                    let happened = engine.protocol.tick(now, true);
                    let found = check(&mut engine);
                    if found.is_none() && is_late && want == Want::Event {
                        engine.clear_readiness(&self.signals);
                    }
                    if found.is_some() || is_late {
                        return found;
                    }
                    if !happened {
                        engine = self.sleep(engine, want, left)?;
                        continue;
                    }
                }
            }
            drop(engine);
            self.yield_if_contended(Caller::Spinning, Round::Empty);
            engine = self.enter_even_if_closed()?;
        }
    }

    /// Sleeps until something may have changed, as the leader or behind it.
    #[inline(never)]
    fn sleep<'a>(&'a self, mut engine: Entered<'a>, want: Want, timeout: Option<Duration>) -> Option<Entered<'a>> {
        let (leads, mut id) = (!engine.sleepers.has_leader(), None);
        if leads {
            engine.suspend(&mut id, want, SleeperRole::Leader, Arc::clone(&self.signals.leader).into());
        } else {
            engine.suspend(&mut id, want, SleeperRole::Follower, thread_waker());
        }
        let is_ready = !leads || engine.arm(&self.signals);
        // The program's code may wait on the endpoint or panic, so it must not run while this thread counts as asleep.
        if is_ready && engine.can_unlock_without_running_program_code() {
            drop(engine);
            if leads {
                self.signals.leader.sleep(&self.signals.sources, timeout);
            } else {
                timeout.map_or_else(thread::park, thread::park_timeout);
            }
            engine = self.enter_even_if_closed()?;
        }
        engine.stop_waiting(&mut id);
        if engine.after_unlock.runs_program_code() {
            drop(engine);
            return self.enter_even_if_closed();
        }
        Some(engine)
    }
}

fn thread_waker() -> Waker {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let new = || Waker::from(Arc::new(Unpark(thread::current())));
    thread_local!(static WAKER: std::cell::OnceCell<Waker> = const { std::cell::OnceCell::new() });
    WAKER.try_with(|waker| waker.get_or_init(new).clone()).unwrap_or_else(|_| new())
}
