//! A client thread: it sets up, drives the passes of a test, and times them.
//!
//! The pass that gives the mean and the rate reads the clock twice. Between operations it uses no atomic and
//! allocates nothing: progress is published a hundred times in all.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::{Context, Result};
use fabricci::{Attribute, Connection, Endpoint, Error, Event, RemoteHandle, Rma, Transport};
use hdrhistogram::Histogram;

use super::events::{Events, Role, aside, receive};
use super::memory::Slots;
use super::payload::Payload;
use super::plan::{Endpoints, Plan, Test};
use super::team::{Member, Work};

/// How many idle connections are set up at once.
const SET_UP_WINDOW: u64 = 32;

pub struct Driver {
    /// The server's URI for each thread.
    uris: Vec<String>,
    progress: AtomicU64,
}

/// What one thread measured.
pub struct Sample {
    pub transport: Transport,
    pub start: Instant,
    pub end: Instant,
    /// In a latency test, the nanoseconds of each operation of the last pass.
    pub laps: Option<Histogram<u64>>,
}

/// One kind of operation. Both sides number operations from 0, across the passes.
trait Operation {
    /// Starts one, or says `false` if the connection is full.
    fn start(&mut self, number: u64) -> Result<bool>;

    /// Takes an event, and says whether it completes an operation. The oldest unfinished one is `number`.
    fn take(&mut self, number: u64, event: Event<'_>) -> Result<bool>;
}

impl Driver {
    pub fn new(uris: Vec<String>) -> Self {
        Self { uris, progress: AtomicU64::new(0) }
    }

    /// The operations done, over all threads and passes.
    pub fn progress(&self) -> u64 {
        self.progress.load(Ordering::Relaxed)
    }
}

impl Work for Driver {
    type Output = Sample;

    fn run(&self, member: &Member<'_>, events: impl Events) -> Result<Sample> {
        let Member { plan, endpoint, thread, .. } = *member;
        let uri = &self.uris[thread];
        if plan.endpoints == Endpoints::Each || thread == 0 {
            let mut idle = Connecting::new(endpoint, uri, Role::Idle, thread, Vec::new());
            Flow::new(events, SET_UP_WINDOW).advance(&mut idle, plan.connections, plan.connections)?;
        }
        let connection = &connect(member, uri, events)?;
        let passes = Passes { member, connection, events, progress: &self.progress };
        let payload = || Payload::new(plan.size, plan.verify, thread);
        match plan.test {
            Test::SendLat => passes.run(RoundTrip { connection, payload: payload() }),
            Test::SendRate | Test::SendBw => passes.run(Sending { connection, payload: payload() }),
            Test::ConnectRate => {
                let tail = Payload::new(plan.size - size_of::<u64>(), plan.verify, thread).bytes(0).to_vec();
                passes.run(Connecting::new(endpoint, uri, Role::Passing, thread, tail))
            }
            Test::WriteLat | Test::WriteBw | Test::ReadLat | Test::ReadBw => {
                let slots = Slots::new(endpoint, plan, plan.slots(), thread)?;
                let mut remote = None;
                receive(events, |data| Ok(RemoteHandle::from_bytes(data).map(|handle| remote = Some(handle))?))?;
                let transfer = Transfer { connection, plan, slots, remote: remote.context("no handle arrived")? };
                if plan.verify { passes.run(Checked(transfer)) } else { passes.run(transfer) }
            }
        }
    }
}

fn connect(member: &Member<'_>, uri: &str, events: impl Events) -> Result<Connection> {
    let context = Role::Measured.context(member.thread);
    let attribute = if member.plan.unreliable { Attribute::Unreliable } else { Attribute::ReliableOrdered };
    member.endpoint.connect(uri, &context.to_le_bytes(), attribute, context, None)?;
    loop {
        let connection = events.next(|event| match event {
            Event::Connect { result: Ok(connection), .. } => Ok(Some(connection)),
            other => aside(other).map(|()| None),
        })?;
        if let Some(connection) = connection {
            return Ok(connection);
        }
    }
}

struct Passes<'a, E> {
    member: &'a Member<'a>,
    connection: &'a Connection,
    events: E,
    progress: &'a AtomicU64,
}

impl<E: Events> Passes<'_, E> {
    fn run(&self, mut operation: impl Operation) -> Result<Sample> {
        let plan = self.member.plan;
        let mut flow = Flow::new(self.events, plan.in_flight());
        self.meet()?;
        self.in_steps(0, plan.warmup, |stop, end| flow.advance(&mut operation, stop, end))?;
        self.meet()?;
        let start = Instant::now();
        self.in_steps(plan.warmup, plan.iters, |stop, end| flow.advance(&mut operation, stop, end))?;
        let end = Instant::now();
        self.meet()?;
        let laps = plan.test.is_latency().then(|| self.time_each(&mut flow, &mut operation)).transpose()?;
        Ok(Sample { transport: self.connection.transport(), start, end, laps })
    }

    fn time_each(&self, flow: &mut Flow<E>, operation: &mut impl Operation) -> Result<Histogram<u64>> {
        const HOUR_IN_NANOSECONDS: u64 = 3600 * 1_000_000_000;
        let mut laps = Histogram::new_with_max(HOUR_IN_NANOSECONDS, 3)?;
        let first = flow.done;
        let step = |stop, _| {
            for next in flow.done + 1..=stop {
                let start = Instant::now();
                flow.advance(operation, next, next)?;
                laps.saturating_record(start.elapsed().as_nanos() as u64);
            }
            Ok(())
        };
        self.in_steps(first, self.member.plan.iters, step)?;
        self.meet()?;
        Ok(laps)
    }

    /// Cuts a pass of `count` operations from number `first` into steps, each given its own end and the pass's.
    fn in_steps(&self, first: u64, count: u64, mut step: impl FnMut(u64, u64) -> Result<()>) -> Result<()> {
        let (mut reached, end) = (first, first + count);
        while reached < end {
            let stop = end.min(reached + count.div_ceil(100));
            step(stop, end)?;
            self.progress.fetch_add(stop - reached, Ordering::Relaxed);
            reached = stop;
        }
        Ok(())
    }

    /// Returns once every thread of both sides has finished the last phase.
    fn meet(&self) -> Result<()> {
        self.connection.send_silent(&[], 0)?;
        receive(self.events, |_| Ok(()))?;
        self.member.barrier()
    }
}

/// Keeps a window of operations in flight.
struct Flow<E> {
    events: E,
    window: u64,
    started: u64,
    done: u64,
}

impl<E: Events> Flow<E> {
    fn new(events: E, window: u64) -> Self {
        Self { events, window, started: 0, done: 0 }
    }

    /// Runs until `stop` operations are done, starting none from number `end` on.
    #[inline(never)]
    fn advance(&mut self, operation: &mut impl Operation, stop: u64, end: u64) -> Result<()> {
        let Self { events, window, mut started, mut done } = *self;
        while done < stop {
            let limit = end.min(done + window);
            while started < limit && operation.start(started)? {
                started += 1;
            }
            // The window is refilled in bursts. After a refusal, any event may mean room.
            let refill = if started < limit { 0 } else { stop.min(done + window.div_ceil(8)) };
            loop {
                done += u64::from(events.next(
                    #[inline(always)]
                    |event| operation.take(done, event),
                )?);
                if done >= refill {
                    break;
                }
            }
        }
        (self.started, self.done) = (started, done);
        Ok(())
    }
}

#[inline(always)]
fn taken(outcome: fabricci::Result<()>) -> Result<bool> {
    match outcome {
        Ok(()) => Ok(true),
        Err(error) => refused(error),
    }
}

#[cold]
fn refused(error: Error) -> Result<bool> {
    if error == Error::Full { Ok(false) } else { Err(error.into()) }
}

#[inline(always)]
fn is_sent(event: Event<'_>) -> Result<bool> {
    match event {
        Event::Send { result, .. } => result.context("an operation failed").map(|()| true),
        other => aside(other).map(|()| false),
    }
}

/// A message, until its `Send` event.
struct Sending<'a> {
    connection: &'a Connection,
    payload: Payload,
}

impl Operation for Sending<'_> {
    #[inline(always)]
    fn start(&mut self, number: u64) -> Result<bool> {
        taken(self.connection.send(self.payload.bytes(number), number))
    }

    #[inline(always)]
    fn take(&mut self, _: u64, event: Event<'_>) -> Result<bool> {
        is_sent(event)
    }
}

/// A message, until its echo.
struct RoundTrip<'a> {
    connection: &'a Connection,
    payload: Payload,
}

impl Operation for RoundTrip<'_> {
    #[inline(always)]
    fn start(&mut self, number: u64) -> Result<bool> {
        taken(self.connection.send(self.payload.bytes(number), number))
    }

    #[inline(always)]
    fn take(&mut self, number: u64, event: Event<'_>) -> Result<bool> {
        match event {
            Event::Recv { data, .. } => self.payload.read(number, data).map(|()| true),
            other => is_sent(other).map(|_| false),
        }
    }
}

/// An RMA, until its `Send` event.
struct Transfer<'a> {
    connection: &'a Connection,
    plan: &'a Plan,
    slots: Slots,
    remote: RemoteHandle,
}

impl Operation for Transfer<'_> {
    #[inline(always)]
    fn start(&mut self, number: u64) -> Result<bool> {
        let Self { connection, plan, .. } = *self;
        let rma = Rma::new(self.slots.region(), self.remote, plan.size);
        taken(if plan.test.is_write() { connection.write(rma, number) } else { connection.read(rma, number) })
    }

    #[inline(always)]
    fn take(&mut self, _: u64, event: Event<'_>) -> Result<bool> {
        is_sent(event)
    }
}

/// An RMA, until its bytes are checked. The server checks a write on its completion message, and answers.
struct Checked<'a>(Transfer<'a>);

impl Operation for Checked<'_> {
    fn start(&mut self, number: u64) -> Result<bool> {
        let Transfer { connection, plan, ref mut slots, remote } = self.0;
        if plan.test.is_write() {
            slots.fill(number)?;
        }
        let rma = Rma::new(slots.region(), remote, plan.size)
            .local_offset(slots.offset(number))
            .remote_offset(number % plan.server_slots() * plan.size as u64);
        taken(if plan.test.is_write() {
            connection.write(rma.message(b"?"), number)
        } else {
            connection.read(rma, number)
        })
    }

    fn take(&mut self, number: u64, event: Event<'_>) -> Result<bool> {
        let Transfer { plan, ref mut slots, .. } = self.0;
        match event {
            Event::Recv { .. } if plan.test.is_write() => Ok(true),
            Event::Send { result: Ok(()), .. } if !plan.test.is_write() => {
                slots.check(number, number % plan.server_slots()).map(|()| true)
            }
            other => aside(other).map(|()| false),
        }
    }
}

/// A connect, until its `Connect` event.
struct Connecting<'a> {
    endpoint: &'a Endpoint,
    uri: &'a str,
    role: Role,
    context: u64,
    payload: Vec<u8>,
}

impl<'a> Connecting<'a> {
    fn new(endpoint: &'a Endpoint, uri: &'a str, role: Role, thread: usize, tail: Vec<u8>) -> Self {
        let context = role.context(thread);
        Self { endpoint, uri, role, context, payload: [&context.to_le_bytes()[..], &tail].concat() }
    }
}

impl Operation for Connecting<'_> {
    fn start(&mut self, _: u64) -> Result<bool> {
        self.endpoint.connect(self.uri, &self.payload, Attribute::ReliableOrdered, self.context, None)?;
        Ok(true)
    }

    fn take(&mut self, _: u64, event: Event<'_>) -> Result<bool> {
        match event {
            Event::Connect { result: Ok(connection), .. } => {
                if self.role == Role::Passing {
                    connection.disconnect();
                }
                Ok(true)
            }
            other => aside(other).map(|()| false),
        }
    }
}
