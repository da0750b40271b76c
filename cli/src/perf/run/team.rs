//! One side's threads and endpoints for a run: starting them, their barrier, and stopping all when one fails.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fabricci::{Builder, DEFAULT_MAX_MESSAGE, Endpoint};
use parking_lot::{Condvar, Mutex};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::dispatcher::Dispatcher;
use super::events::{Awaited, Dispatched, EventSource, LentSleeping, LentSpinning, OwnedSleeping, OwnedSpinning};
use crate::perf::plan::{EventForm, Plan, Side, Wait};
use crate::perf::setup::control::{Control, ControlMessage};

/// Shorter takes more CPU from the run, and longer makes the progress bar jump.
const SUPERVISION_PERIOD: Duration = Duration::from_millis(200);
/// How long an unreliable run may stand still before its message counts as lost. Shorter fails runs on a busy host.
const LOSS_TIMEOUT: Duration = Duration::from_secs(5);

/// What each thread of a side does.
pub trait Work: Sync {
    type Output: Send;

    fn run(&self, member: &Member<'_>, events: impl EventSource) -> Result<Self::Output>;
}

/// One thread's view of its team.
pub struct Member<'a> {
    pub plan: &'a Plan,
    pub endpoint: &'a Endpoint,
    pub thread: usize,
    team: &'a Team<'a>,
}

pub struct Outcome<T> {
    pub threads: Vec<T>,
    pub private_bytes: Option<u64>,
    pub peer_private_bytes: Option<u64>,
}

pub struct Team<'a> {
    plan: &'a Plan,
    side: Side,
    endpoints: Vec<Endpoint>,
    state: Mutex<TeamState>,
    changed: Condvar,
}

#[derive(Default)]
struct TeamState {
    /// Arrivals at the barrier, over all its uses.
    arrivals: usize,
    finished: usize,
    /// The first failure: later ones follow from it.
    failure: Option<anyhow::Error>,
    stopped: bool,
}

impl Member<'_> {
    /// Waits for the side's other threads.
    pub fn barrier(&self) -> Result<()> {
        let mut state = self.team.state.lock();
        state.arrivals += 1;
        let everyone = state.arrivals.next_multiple_of(self.plan.threads);
        self.team.changed.notify_all();
        self.team.changed.wait_while(&mut state, |state| state.arrivals < everyone && !state.stopped);
        ensure!(!state.stopped, "the run was stopped");
        Ok(())
    }
}

impl<'a> Team<'a> {
    pub fn open(plan: &'a Plan, side: Side, open: impl Fn(usize, Builder) -> Result<Endpoint>) -> Result<Self> {
        let mut builder = Endpoint::builder();
        if plan.wait == Wait::Sleep {
            builder = builder.spin(Duration::ZERO);
        }
        if plan.test.is_send() && plan.size > DEFAULT_MAX_MESSAGE {
            builder = builder.max_send_size(plan.size);
        }
        let endpoints = (0..plan.endpoint_count()).map(|index| open(index, builder.clone())).collect::<Result<_>>()?;
        Ok(Self { plan, side, endpoints, state: Mutex::default(), changed: Condvar::new() })
    }

    fn endpoint(&self, thread: usize) -> &Endpoint {
        &self.endpoints[thread % self.endpoints.len()]
    }

    /// Each thread's endpoint.
    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        (0..self.plan.threads).map(|thread| self.endpoint(thread))
    }

    /// Does `work` on every thread, and closes the endpoints once both sides are done.
    pub fn run<W: Work>(self, control: &Control, work: &W, show_progress: impl Fn()) -> Result<Outcome<W::Output>> {
        let dispatcher = Dispatcher::new(self.endpoint(0), self.plan.wait, self.plan.threads);
        let (team, dispatcher, waker) = (&self, &dispatcher, control.endpoint());
        thread::scope(|scope| {
            let mut threads = Vec::new();
            // A failure is reported before the threads stop, so that the peer gets its cause before a disconnect.
            let supervised = control.reporting_failure(|| {
                for index in 0..team.plan.threads {
                    let body = move || team.finish(index, waker, || team.work(index, dispatcher, work));
                    let builder = thread::Builder::new().name(format!("perf-{index}"));
                    threads.push(builder.spawn_scoped(scope, body).context("cannot start a thread")?);
                }
                team.supervise(control, show_progress)
            });
            let (private_bytes, peer_private_bytes) = supervised.inspect_err(|_| team.stop())?;
            let threads = threads.into_iter().filter_map(|thread| thread.join().ok().flatten()).collect();
            Ok(Outcome { threads, private_bytes, peer_private_bytes })
        })
    }

    fn work<W: Work>(&self, thread: usize, dispatcher: &Dispatcher<'_>, work: &W) -> Result<W::Output> {
        if let Some(cpu) = self.plan.cpu(self.side, thread) {
            let mut set = CpuSet::new();
            set.set(cpu);
            sched_setaffinity(None, &set)
                .map_err(|_| anyhow!("cannot run on CPU {cpu}: it is absent or not allowed"))?;
        }
        let member = Member { plan: self.plan, endpoint: self.endpoint(thread), thread, team: self };
        match (self.plan.events, self.plan.wait) {
            _ if self.endpoints.len() < self.plan.threads => work.run(&member, Dispatched(dispatcher, thread)),
            (EventForm::Lent, Wait::Spin) => work.run(&member, LentSpinning(member.endpoint)),
            (EventForm::Lent, Wait::Sleep) => work.run(&member, LentSleeping(member.endpoint)),
            (EventForm::Owned, Wait::Spin) => work.run(&member, OwnedSpinning(member.endpoint)),
            (EventForm::Owned, Wait::Sleep) => work.run(&member, OwnedSleeping(member.endpoint)),
            (EventForm::Tokio, _) => {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
                work.run(&member, Awaited(member.endpoint, &runtime.context("cannot start a tokio runtime")?))
            }
        }
    }

    /// Runs a thread's body, and lets `supervise` know how it ended.
    fn finish<T>(&self, thread: usize, waker: &Endpoint, body: impl FnOnce() -> Result<T>) -> Option<T> {
        let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(anyhow!("it panicked")));
        let mut state = self.state.lock();
        state.finished += 1;
        let output = outcome.map_err(|error| state.failure.get_or_insert(error.context(format!("thread {thread}"))));
        let output = output.ok();
        drop(state);
        // If the wake fails, `supervise` still notices within its period.
        let _ = waker.wake(0);
        output
    }

    /// Waits until both sides are done, and gives the private memory of each.
    fn supervise(&self, control: &Control, show_progress: impl Fn()) -> Result<(Option<u64>, Option<u64>)> {
        let (mut ours, mut theirs) = (None, None);
        let mut last_seen = (Instant::now(), Vec::new());
        loop {
            match control.listen(SUPERVISION_PERIOD)? {
                Some(ControlMessage::Done { private_bytes }) => theirs = Some(private_bytes),
                Some(other) => bail!("the peer sent {other:?} during a run"),
                None => show_progress(),
            }
            let finished = {
                let mut state = self.state.lock();
                state.failure.take().map_or(Ok(state.finished), Err)?
            };
            if ours.is_none() && finished == self.plan.threads {
                let private_bytes = *ours.insert(private_bytes());
                control.send(&ControlMessage::Done { private_bytes })?;
            }
            if let Some(both) = ours.zip(theirs) {
                return Ok(both);
            }
            if self.plan.unreliable && last_seen.0.elapsed() > LOSS_TIMEOUT {
                let received = self.endpoints.iter().map(|endpoint| Ok(endpoint.counters()?.messages_received));
                let received = received.collect::<Result<Vec<_>>>()?;
                let stalled = received == last_seen.1;
                ensure!(!stalled, "nothing arrived for {LOSS_TIMEOUT:?}: an unreliable message was lost");
                last_seen = (Instant::now(), received);
            }
        }
    }

    fn stop(&self) {
        self.state.lock().stopped = true;
        self.changed.notify_all();
        for thread in 0..self.plan.threads {
            // An endpoint that refuses this has failed, and its threads have had an event that says so.
            let _ = self.endpoint(thread).wake(thread as u64);
        }
    }
}

/// The resident memory that this process shares with no other.
fn private_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?.trim().strip_suffix(" kB")?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}
