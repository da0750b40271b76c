//! How a task waits: like a thread, but it yields to its runtime as it spins, and the [reactor](super::reactor) sees to
//! it while it sleeps.

use std::borrow::Borrow;
use std::future::poll_fn;
use std::io::IoSlice;
use std::ops::Deref;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use tokio::task::coop::{consume_budget, has_budget_remaining};

use crate::error::{Error, Result};
use crate::memory::Span;
use crate::protocol::{ConnId, Holder, NewOperation, Outcome, Report, WaiterId, Want, WhenFull};
use crate::runtime::backoff::{Caller, Round, Spin};
use crate::runtime::delivery::Delivery;
use crate::runtime::operations::{LinePlace, TicketGuard};
use crate::runtime::shared::{Engine, Entered, Shared, Stage};
use crate::runtime::sleepers::SleeperRole;

/// How many rounds of progress a spinning task makes before it lets the runtime's other tasks run: a microsecond or two.
/// More notices a reply sooner, and delays those tasks.
const ROUNDS_PER_POLL: u32 = 4;

/// One task's wait, which borrows or holds its endpoint. Dropping it gives up its place.
pub(super) struct TaskWait<S: Borrow<Arc<Shared>>> {
    shared: S,
    state: WaitState,
}

impl<S: Borrow<Arc<Shared>>> TaskWait<S> {
    pub(super) fn new(shared: S, want: Want) -> Self {
        Self { shared, state: WaitState { want, id: None, spin: Spin::NotBegun } }
    }

    /// Makes progress until `check` gives something. A poll after that begins another wait for the same thing.
    pub(super) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut check: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Poll<Result<T>> {
        let found = ready!(self.state.poll(self.shared.borrow(), cx, &mut check));
        self.state.spin = Spin::NotBegun;
        Poll::Ready(found)
    }
}

impl<S: Borrow<Arc<Shared>>> Drop for TaskWait<S> {
    #[inline]
    fn drop(&mut self) {
        // If it was woken for something that it will not take, this unlock wakes another.
        if let Some(mut engine) = self.state.id.and_then(|_| self.shared.borrow().enter_even_if_closed()) {
            self.state.leave(&mut engine);
        }
    }
}

struct WaitState {
    want: Want,
    id: Option<WaiterId>,
    spin: Spin,
}

impl WaitState {
    fn poll<T>(
        &mut self,
        shared: &Arc<Shared>,
        cx: &mut Context<'_>,
        check: &mut impl FnMut(&mut Engine) -> Option<T>,
    ) -> Poll<Result<T>> {
        shared.check_process()?;
        if self.sleeps_on(shared, cx.waker()) {
            return Poll::Pending;
        }
        if self.id.is_none()
            && let Some(found) = self.attempt(shared, &mut shared.enter_in_own_process(), check)
        {
            return Poll::Ready(Ok(found));
        }
        // Neither may be done under the lock.
        let (joined, waker) = (shared.join_runtime(), cx.waker().clone());
        let mut engine = shared.enter_in_own_process();
        let mut found = if self.id.is_some() { self.attempt(shared, &mut engine, check) } else { check(&mut engine) };
        let (now, is_spinner) = (Instant::now(), self.id.is_none() || engine.watch.reactor.spinner == self.id);
        // The task that began to wait last spins for all.
        let polls_for_all = is_spinner || engine.watch.reactor.spinner.is_none();
        let takes_over = polls_for_all && !self.leaves_polling_to_reactor(shared, &engine);
        let spins =
            found.is_none() && takes_over && self.spin.goes_on(&mut engine.backoff, self.spin_limit(shared), Some(now));
        let arms = found.is_none() && takes_over && !spins && !engine.protocol.tick(now, true);
        if found.is_none() && takes_over && !spins {
            found = check(&mut engine);
        }
        if found.is_some() || engine.stage == Stage::Closed || joined.is_err() {
            self.leave(&mut engine);
            return Poll::Ready(found.ok_or_else(|| joined.err().unwrap_or(Error::Closed)));
        }
        engine.suspend(&mut self.id, self.want, SleeperRole::Task, waker);
        let inner = &mut *engine;
        if polls_for_all {
            inner.watch.reactor.spinner = self.id.filter(|_| spins);
        }
        match shared.signals.reactor.get() {
            Some(reactor) if spins => inner.check_on_poller(reactor),
            _ if arms => inner.arm_for_tasks(&shared.signals),
            _ if takes_over => inner.watch.note_attempt(true),
            _ if polls_for_all => inner.hand_over_to_reactor(),
            _ => {}
        }
        drop(engine);
        if spins {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// Whether this poll is of a reader that is asleep and can stay so. A stack such as hyper polls its reader at every
    /// wake-up, and to begin the sleep anew each time makes its calls about 5% slower.
    fn sleeps_on(&self, shared: &Shared, waker: &Waker) -> bool {
        let (Some(waiter), Want::Message(_)) = (self.id, self.want) else { return false };
        // Nothing changes, so the unlock has nothing to do for the sleepers.
        let engine = shared.engine.lock_without_earning_bias();
        let reactor = &engine.watch.reactor;
        reactor.is_alert() && reactor.spinner != self.id && engine.sleepers.sleeps_with(waiter, waker)
    }

    fn leaves_polling_to_reactor(&self, shared: &Shared, engine: &Engine) -> bool {
        let has_slept = self.id.is_some() && engine.watch.reactor.spinner != self.id;
        engine.leaves_polling_to_reactor(&shared.signals, has_slept)
    }

    /// Any traffic renews a spin, so a wait for a request would compete for as long as the endpoint is busy.
    fn spin_limit(&self, shared: &Shared) -> Duration {
        if self.want == Want::Request { Duration::ZERO } else { shared.spin }
    }

    /// Checks for what it wants, and polls the links for a moment if no other task has anything to do.
    fn attempt<T>(
        &mut self,
        shared: &Shared,
        engine: &mut Entered<'_>,
        check: &mut impl FnMut(&mut Engine) -> Option<T>,
    ) -> Option<T> {
        let (inner, after_unlock) = engine.split();
        if let Some(waiter) = self.id {
            inner.sleepers.resume(waiter, after_unlock);
        }
        let mut found = check(inner);
        if found.is_none() && self.id.is_none() {
            inner.note_new_wait();
        }
        // Those that were woken have had their chance by the spinner's next poll, and some may never take it.
        let has_yielded = self.id.is_some() && inner.watch.reactor.spinner == self.id;
        let others_can_run = !has_yielded && inner.sleepers.woken() > usize::from(self.id.is_some());
        let spins = !matches!(self.spin, Spin::Skipped | Spin::Spent(_)) && !self.spin_limit(shared).is_zero();
        let rounds = match (others_can_run || found.is_some() || self.leaves_polling_to_reactor(shared, inner), spins) {
            (true, _) => 0,
            (false, true) => ROUNDS_PER_POLL,
            (false, false) => 1,
        };
        for _ in 0..rounds {
            if found.is_some() || inner.stage == Stage::Closed {
                break;
            }
            if inner.poll_links(if spins { Caller::Spinning } else { Caller::Sleeping }) == Round::Busy {
                self.spin.end(&mut inner.backoff);
                found = check(inner);
                break;
            }
        }
        if found.is_some() || !self.leaves_polling_to_reactor(shared, inner) {
            inner.watch.note_attempt(found.is_some());
        }
        if found.is_some() {
            self.spin.end(&mut inner.backoff);
            self.leave(engine);
        }
        found
    }

    fn leave(&mut self, engine: &mut Entered<'_>) {
        let Some(waiter) = engine.stop_waiting(&mut self.id) else { return };
        if engine.watch.reactor.spinner.take_if(|spinner| *spinner == waiter).is_some() {
            engine.watch.note_attempt(true);
        }
    }
}

impl Shared {
    /// Begins every awaited call. It lets a task that never has to wait yield now and then.
    #[inline(always)]
    pub(crate) async fn begin_await(self: &Arc<Self>) -> Result<()> {
        consume_budget().await;
        self.join_runtime_if_manual()
    }

    /// With no background thread, the runtime makes the progress even while no task waits.
    #[inline(always)]
    pub(crate) fn join_runtime_if_manual(self: &Arc<Self>) -> Result<()> {
        if self.signals.has_background { Ok(()) } else { self.join_runtime() }
    }

    /// Makes progress until `check` gives something.
    pub(in crate::runtime) async fn until<T>(
        self: &Arc<Self>,
        want: Want,
        mut check: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Result<T> {
        let mut wait = TaskWait::new(self, want);
        poll_fn(|cx| wait.poll(cx, &mut check)).await
    }

    #[inline(always)]
    pub(crate) async fn next_event(self: &Arc<Self>) -> Delivery {
        let mut outcome = self.begin_await().await.err().map(Err);
        if outcome.is_none() {
            if let Some(delivery) = self.attempt::<false>(self.waiter()) {
                return delivery;
            }
            let check = |engine: &mut Engine| if engine.stage == Stage::Open { engine.take(false) } else { None };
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

    /// Starts an operation once its connection has room, and gives its outcome.
    pub(crate) async fn complete(self: &Arc<Self>, id: ConnId, operation: &NewOperation<'_>) -> Result<()> {
        let start = |engine: &mut Engine, when_full| engine.start_with_ticket(id, operation, Holder::Caller, when_full);
        let ticket = self.with_room(id, operation.queued_bytes(), start).await?;
        self.outcome(&TicketGuard::new(&**self, id, ticket)).await.map(drop)
    }

    /// Feeds a short message by the fast path, if it can.
    #[inline]
    pub(crate) async fn feed_fast(&self, id: ConnId, parts: &[IoSlice<'_>]) -> bool {
        let is_sent = self.signals.has_background
            && has_budget_remaining()
            && self.send_beside_tasks(id, Span::from_io_slices(parts), Report::NONE);
        if is_sent {
            consume_budget().await;
        }
        is_sent
    }

    /// Sends a message, of which nobody will hear again, once its connection has room.
    pub(crate) async fn feed(self: &Arc<Self>, id: ConnId, message: &NewOperation<'_>) -> Result<()> {
        let start = |engine: &mut Engine, when_full| engine.start(id, message, Report::NONE, when_full);
        self.with_room(id, message.queued_bytes(), start).await
    }

    /// Calls `start` once the connection has room for an operation that queues `len` bytes, and every operation
    /// that was first polled before it has started.
    async fn with_room<T>(
        self: &Arc<Self>,
        id: ConnId,
        len: usize,
        start: impl Fn(&mut Engine, WhenFull) -> Result<T>,
    ) -> Result<T> {
        let mut in_line = LinePlace::new(&**self, id);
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
        self.until(want, |engine| in_line.attempt_in_turn(engine, len, &start)).await?
    }
}

impl<S: Deref<Target = Shared>> LinePlace<S> {
    /// Calls `start` if this place's turn has come. `None` means that the wait goes on.
    pub(super) fn attempt_in_turn<T>(
        &mut self,
        engine: &mut Engine,
        len: usize,
        start: impl FnOnce(&mut Engine, WhenFull) -> Result<T>,
    ) -> Option<Result<T>> {
        let may_start = engine.stage != Stage::Closed && engine.protocol.is_ready(self.want());
        may_start.then(|| self.attempt(engine, len, start)).filter(|started| !matches!(started, Err(Error::Full)))
    }
}
