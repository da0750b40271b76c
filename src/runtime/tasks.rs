//! How a task waits: like a thread, but it yields to its runtime as it spins, and the [reactor](super::reactor) sees to
//! it while it sleeps.

use std::future::poll_fn;
use std::io::IoSlice;
use std::ops::Deref;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::task::coop::{consume_budget, has_budget_remaining};

use super::delivery::Delivery;
use super::operations::{InLine, TicketGuard};
use super::pace::{Caller, Round};
use super::shared::{Engine, Entered, Shared, Stage};
use super::sleepers::Role;
use super::threads::Spin;
use crate::error::{Error, Result};
use crate::memory::{Memory, Span};
use crate::protocol::{ConnId, Holder, Outcome, Protocol, Report, WaiterId, Want, WhenFull};

/// How many times a spinning task looks for news before it lets the runtime's other tasks run: a microsecond or two.
const LOOKS_PER_POLL: u32 = 4;

/// One task's wait. Dropping it gives up its place.
struct Wait<'a> {
    shared: &'a Arc<Shared>,
    want: Want,
    place: Option<WaiterId>,
    spin: Spin,
}

impl Wait<'_> {
    fn poll<T>(&mut self, cx: &mut Context<'_>, check: &mut impl FnMut(&mut Engine) -> Option<T>) -> Poll<Result<T>> {
        let shared = self.shared;
        shared.check_process()?;
        if self.place.is_none()
            && let Some(found) = self.attempt(&mut shared.enter_in_own_process(), check)
        {
            return Poll::Ready(Ok(found));
        }
        // Neither may be done under the lock.
        let (joined, waker) = (shared.join_runtime(), cx.waker().clone());
        let mut engine = shared.enter_in_own_process();
        let mut found = if self.place.is_some() { self.attempt(&mut engine, check) } else { check(&mut engine) };
        let (now, is_spinner) = (Instant::now(), self.place.is_none() || engine.watch.reactor.spinner == self.place);
        // The task that began to wait last spins for all.
        let is_last_looker = is_spinner || engine.watch.reactor.spinner.is_none();
        let takes_over = is_last_looker && !self.leaves_looking_to_reactor(&engine);
        let spins = found.is_none() && takes_over && self.spin.goes_on(&mut engine, self.spin_limit(), Some(now));
        let arms = found.is_none() && takes_over && !spins && !engine.protocol.tick(now, true);
        if found.is_none() && takes_over && !spins {
            found = check(&mut engine);
        }
        if found.is_some() || engine.stage == Stage::Closed || joined.is_err() {
            self.leave(&mut engine);
            return Poll::Ready(found.ok_or_else(|| joined.err().unwrap_or(Error::Closed)));
        }
        let (inner, errands) = engine.split();
        inner.call_sleepers(errands);
        inner.suspend(&mut self.place, self.want, Role::Task, waker);
        if is_last_looker {
            inner.watch.reactor.spinner = self.place.filter(|_| spins);
        }
        match shared.signals.reactor.get() {
            Some(reactor) if spins => inner.check_on_poller(reactor),
            _ if arms => inner.arm_for_tasks(&shared.signals),
            _ if takes_over => inner.watch.note_attempt(true),
            _ if is_last_looker => inner.hand_over_to_reactor(),
            _ => {}
        }
        drop(engine);
        if spins {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    fn leaves_looking_to_reactor(&self, engine: &Engine) -> bool {
        let has_slept = self.place.is_some() && engine.watch.reactor.spinner != self.place;
        engine.leaves_looking_to_reactor(&self.shared.signals, has_slept)
    }

    /// Any traffic renews a spin, so a wait for a request would compete for as long as the endpoint is busy.
    fn spin_limit(&self) -> Duration {
        if self.want == Want::Request { Duration::ZERO } else { self.shared.spin }
    }

    /// Looks for what it wants, for a moment if no other task has anything to do.
    fn attempt<T>(&mut self, engine: &mut Entered<'_>, check: &mut impl FnMut(&mut Engine) -> Option<T>) -> Option<T> {
        let (inner, errands) = engine.split();
        if let Some(waiter) = self.place {
            inner.resume(waiter, errands);
        }
        let mut found = check(inner);
        if found.is_none() && self.place.is_none() {
            inner.note_new_wait();
        }
        // Those that were woken have had their chance by the spinner's next poll, and some may never take it.
        let has_yielded = self.place.is_some() && inner.watch.reactor.spinner == self.place;
        let others_can_run = !has_yielded && inner.sleepers.woken() > usize::from(self.place.is_some());
        let spins = !matches!(self.spin, Spin::Skipped | Spin::Spent(_)) && !self.spin_limit().is_zero();
        let looks = match (others_can_run || found.is_some() || self.leaves_looking_to_reactor(inner), spins) {
            (true, _) => 0,
            (false, true) => LOOKS_PER_POLL,
            (false, false) => 1,
        };
        for _ in 0..looks {
            if found.is_some() || inner.stage == Stage::Closed {
                break;
            }
            if inner.look_for_news_out_of_line(if spins { Caller::Spinning } else { Caller::Sleeping }) == Round::Busy {
                self.spin.end(inner);
                found = check(inner);
                break;
            }
        }
        if found.is_some() || !self.leaves_looking_to_reactor(inner) {
            inner.watch.note_attempt(found.is_some());
        }
        if found.is_some() {
            self.spin.end(inner);
            self.leave(engine);
        }
        found
    }

    fn leave(&mut self, engine: &mut Entered<'_>) {
        let Some(waiter) = engine.stop_waiting(&mut self.place) else { return };
        if engine.watch.reactor.spinner.take_if(|spinner| *spinner == waiter).is_some() {
            engine.watch.note_attempt(true);
        }
    }
}

impl Drop for Wait<'_> {
    #[inline]
    fn drop(&mut self) {
        // If it was woken for something that it will not take, this unlock wakes another.
        if let Some(mut engine) = self.place.and_then(|_| self.shared.enter_even_if_closed()) {
            self.leave(&mut engine);
        }
    }
}

impl Shared {
    /// Begins every awaited call. It lets a task that never has to wait yield now and then.
    #[inline(always)]
    pub(crate) async fn begin_await(self: &Arc<Self>) -> Result<()> {
        consume_budget().await;
        if self.signals.has_background { Ok(()) } else { self.join_runtime() }
    }

    /// Makes progress until `check` gives something.
    pub(super) async fn until<T>(
        self: &Arc<Self>,
        want: Want,
        mut check: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Result<T> {
        let mut wait = Wait { shared: self, want, place: None, spin: Spin::Unbegun };
        poll_fn(|cx| wait.poll(cx, &mut check)).await
    }

    #[inline(always)]
    pub(crate) async fn next_event(self: &Arc<Self>) -> Delivery {
        let mut outcome = self.begin_await().await.err().map(Err);
        if outcome.is_none() {
            if let Some(delivery) = self.attempt::<true>(self.waiter()) {
                return delivery;
            }
            let check = |engine: &mut Engine| if engine.stage == Stage::Open { engine.take(true) } else { None };
            outcome = Some(self.until(Want::Event, check).await);
        }
        match outcome {
            Some(Ok(delivery)) => delivery,
            // The process is exiting.
            None | Some(Err(Error::Closed)) => std::future::pending().await,
            Some(Err(error)) => Delivery::failure(error),
        }
    }

    pub(crate) async fn outcome(self: &Arc<Self>, claim: &TicketGuard<impl Deref<Target = Self>>) -> Outcome {
        self.until(Want::Outcome(claim.ticket), |engine| claim.redeem(engine)).await?
    }

    /// Starts an operation with a message of `len` bytes once its connection has room, and gives its outcome.
    pub(crate) async fn complete(
        self: &Arc<Self>,
        id: ConnId,
        len: usize,
        start: impl Fn(&mut Protocol, Report, WhenFull) -> Result<()>,
    ) -> Result<()> {
        let start = |protocol: &mut Protocol, full| {
            protocol.with_ticket(Holder::Caller, |protocol, report| start(protocol, report, full))
        };
        let (ticket, ()) = self.with_room(id, len, start).await?;
        self.outcome(&TicketGuard::new(&**self, id, ticket)).await.map(drop)
    }

    /// Sends a message, of which nobody will hear again, once its connection has room.
    #[inline]
    pub(crate) async fn feed(self: &Arc<Self>, id: ConnId, parts: &[IoSlice<'_>]) -> Result<()> {
        if self.signals.has_background
            && has_budget_remaining()
            && self.send_beside_tasks(id, Span::from_io_slices(parts), Report::NONE)
        {
            consume_budget().await;
            return Ok(());
        }
        let len = Span::total(Span::from_io_slices(parts));
        self.with_room(id, len, |protocol, full| protocol.feed(id, Span::from_io_slices(parts), full)).await
    }

    /// Like `feed`, for a message that is too long for a frame.
    pub(crate) async fn feed_long(self: &Arc<Self>, id: ConnId, message: Arc<Memory>) -> Result<()> {
        let start = |protocol: &mut Protocol, full| protocol.send_long(id, &message, Report::NONE, full);
        self.with_room(id, message.len(), start).await
    }

    /// Calls `start` once the connection has room for an operation with a message of `len` bytes, and every operation
    /// that was first polled before it has started.
    async fn with_room<T>(
        self: &Arc<Self>,
        id: ConnId,
        len: usize,
        start: impl Fn(&mut Protocol, WhenFull) -> Result<T>,
    ) -> Result<T> {
        let mut in_line = InLine::new(&**self, id);
        if has_budget_remaining() {
            self.begin_await().await?;
            match in_line.attempt(&mut *self.enter()?, len, &start) {
                Err(Error::Full) => {}
                started => return started,
            }
        } else {
            // A task that has to yield takes its place first, since those that yield may be polled again in any order.
            in_line.join(&mut *self.enter()?, len);
            self.begin_await().await?;
        }
        let want = in_line.want();
        let check = |engine: &mut Engine| {
            let may_start = engine.stage != Stage::Closed && engine.protocol.is_ready(want);
            may_start
                .then(|| in_line.attempt(engine, len, &start))
                .filter(|started| !matches!(started, Err(Error::Full)))
        };
        self.until(want, check).await?
    }
}
