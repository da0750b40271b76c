//! How a thread waits: it makes the progress itself, spins for a while, and then sleeps.

use std::any::Any;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::delivery::Delivery;
use super::pace::{CLOCK_EVERY, Caller, LONG_RUN, Round};
use super::shared::{Engine, Entered, Shared, Stage};
use super::sleepers::Role;
use crate::protocol::Want;

/// The spin of one wait, by a thread or a task.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Spin {
    #[default]
    Unbegun,
    /// Since this time, once the clock has been read.
    Going(Option<Instant>),
    /// It ran out at this time.
    Spent(Instant),
    Skipped,
}

impl Spin {
    /// Whether to go on spinning. The clock is read only if `now` is given.
    pub(super) fn goes_on(&mut self, engine: &mut Engine, limit: Duration, now: Option<Instant>) -> bool {
        *self = match (*self, now) {
            (Self::Unbegun, _) if limit.is_zero() || !engine.pace.begin_spin() => Self::Skipped,
            (Self::Unbegun | Self::Going(None), _) => Self::Going(now),
            (Self::Going(Some(since)), Some(now)) if now - since >= limit => Self::Spent(now),
            (same, _) => same,
        };
        matches!(self, Self::Going(_))
    }

    /// Something has happened, so more may follow. Tells the pace whether the spin was worth it.
    pub(super) fn end(&mut self, engine: &mut Engine) {
        match std::mem::replace(self, Self::Unbegun) {
            Self::Going(_) => engine.pace.note_fruitful_spin(),
            Self::Spent(at) if at.elapsed() < 4 * LONG_RUN => engine.pace.note_wasted_spin(),
            _ => {}
        }
    }
}

impl Shared {
    /// The caller that a waiting thread or task is at its first attempt.
    #[inline(always)]
    pub(super) fn waiter(&self) -> Caller {
        if self.spin.is_zero() { Caller::Sleeping } else { Caller::Spinning }
    }

    #[inline(always)]
    pub(crate) fn wait_for_event<const OWNED: bool>(&self) -> Delivery {
        match self.attempt::<OWNED>(self.waiter()) {
            Some(delivery) => delivery,
            None => self.wait_for_ever(OWNED),
        }
    }

    #[inline(never)]
    fn wait_for_ever(&self, owned: bool) -> Delivery {
        loop {
            if let Some(delivery) = self.wait_until(None, owned) {
                return delivery;
            }
            // The process is exiting.
            thread::park();
        }
    }

    #[inline(always)]
    pub(crate) fn wait_for_event_timeout<const OWNED: bool>(&self, timeout: Duration) -> Option<Delivery> {
        let caller = if timeout.is_zero() { Caller::Sleeping } else { self.waiter() };
        self.attempt::<OWNED>(caller).or_else(|| self.wait_until(Some(timeout), OWNED))
    }

    /// `None` after the timeout, and at once if the endpoint is closing.
    #[inline(never)]
    fn wait_until(&self, timeout: Option<Duration>, owned: bool) -> Option<Delivery> {
        let check =
            |engine: &mut Engine| if engine.stage == Stage::Open { engine.take(owned).map(Some) } else { Some(None) };
        self.wait(Want::Event, timeout, check).flatten().or_else(|| self.shut_event())
    }

    /// Waits for an event and offers it to `pass`, under the lock. If that gives something back, it is the next event
    /// again, with no other taken meanwhile. Returns false if the endpoint is closing.
    pub(crate) fn offer_event(&self, mut pass: impl FnMut(Delivery) -> Option<Box<dyn Any + Send>>) -> bool {
        let check = |engine: &mut Engine| {
            if engine.stage != Stage::Open {
                return Some(false);
            }
            pass(engine.take(true)?).into_iter().for_each(|event| engine.protocol.give_back(event));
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
        // The clock is first read once the wait has proved to be a long one.
        let (mut spin, mut started, mut polls) = (Spin::Unbegun, None, 0);
        let is_brief = timeout.is_some_and(|timeout| timeout < LONG_RUN);
        let mut engine = self.enter_even_if_closed()?;
        loop {
            let mut found = check(&mut engine);
            if found.is_none() && engine.stage != Stage::Closed {
                let round = engine.look_for_news_out_of_line(if spin == Spin::Skipped {
                    Caller::Sleeping
                } else {
                    self.waiter()
                });
                found = check(&mut engine);
                if round == Round::Busy {
                    spin.end(&mut engine);
                }
                polls += if round == Round::Busy { CLOCK_EVERY / 4 } else { CLOCK_EVERY / 8 };
            }
            engine.watch.note_attempt(found.is_some());
            if found.is_some() || engine.stage == Stage::Closed {
                spin.end(&mut engine);
                return found;
            }
            let spins = spin.goes_on(&mut engine, self.spin, None) && !engine.sleepers.has_leader();
            if !spins || is_brief || polls >= CLOCK_EVERY {
                polls = 0;
                let now = Instant::now();
                let left = timeout.map(|timeout| timeout.saturating_sub(now - *started.get_or_insert(now)));
                if !(spins && spin.goes_on(&mut engine, self.spin, Some(now))) || left == Some(Duration::ZERO) {
                    let happened = engine.protocol.tick(now, true);
                    let found = check(&mut engine);
                    if found.is_some() || left == Some(Duration::ZERO) {
                        if found.is_none() && want == Want::Event {
                            engine.quieten(&self.signals);
                        }
                        return found;
                    }
                    if !happened {
                        engine = self.sleep(engine, want, left)?;
                        continue;
                    }
                }
            }
            drop(engine);
            self.stand_back(Caller::Spinning, Round::Empty);
            engine = self.enter_even_if_closed()?;
        }
    }

    /// Sleeps until something may have changed, as the leader or behind it.
    #[inline(never)]
    fn sleep<'a>(&'a self, mut engine: Entered<'a>, want: Want, timeout: Option<Duration>) -> Option<Entered<'a>> {
        let (leads, mut place) = (!engine.sleepers.has_leader(), None);
        if leads {
            engine.suspend(&mut place, want, Role::Leader, Arc::clone(&self.signals.leader).into());
        } else {
            engine.suspend(&mut place, want, Role::Follower, thread_waker());
        }
        let is_ready = !leads || engine.arm(&self.signals);
        // A task's waker may wait on the endpoint or panic, so it must not run while this thread counts as asleep.
        if is_ready && engine.can_unlock_without_waking_a_task() {
            drop(engine);
            if leads {
                self.signals.leader.sleep(&self.signals.sources, timeout);
            } else {
                timeout.map_or_else(thread::park, thread::park_timeout);
            }
            engine = self.enter_even_if_closed()?;
        }
        engine.stop_waiting(&mut place);
        if engine.errands.wake_a_task() {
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
