//! A client thread: it sets up, drives the passes of a test, and times them.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::Result;
use fabricci::{Attribute, Connection, MAX_MESSAGE, RemoteHandle, Transport};
use hdrhistogram::Histogram;

use super::events::{Events, receive};
use super::flow::{Flow, Timed};
use super::memory::Slots;
use super::operations::{Checked, Connecting, Operation, RoundTrip, Sending, SendingBytes, Transfer};
use super::pages::Pages;
use super::payload::Payload;
use super::plan::{Endpoints, Test};
use super::role::{Role, index_in};
use super::route::{Rotation, Route};
use super::team::{Member, Work};

/// How many connections are set up at once.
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
        let (plan, uri) = (member.plan, &self.uris[member.thread]);
        let connections = connect(member, uri, events)?;
        let passes = Passes { member, uri, first: &connections[0], events, progress: &self.progress };
        match &connections[..] {
            [only] => passes.run_test(only),
            all => passes.run_test(Rotation::new(all, plan.in_flight())),
        }
    }
}

fn connecting<'a>(member: &Member<'a>, uri: &'a str, role: Role) -> Connecting<'a> {
    let Member { plan, endpoint, thread, .. } = *member;
    let unreliable = plan.unreliable && role == Role::Measured;
    let attribute = if unreliable { Attribute::Unreliable } else { Attribute::ReliableOrdered };
    Connecting { endpoint, uri, attribute, role, thread, payload: vec![0; size_of::<u64>()], measured: Vec::new() }
}

/// Opens all of a thread's connections, and gives the measured ones in the order of their indices.
fn connect(member: &Member<'_>, uri: &str, events: impl Events) -> Result<Vec<Connection>> {
    let (plan, unseen) = (member.plan, AtomicU64::new(0));
    if plan.endpoints == Endpoints::Each || member.thread == 0 {
        events.run(Flow::new(&mut connecting(member, uri, Role::Idle), 0..plan.connections, SET_UP_WINDOW, &unseen))?;
    }
    let mut opening = connecting(member, uri, Role::Measured);
    // Index 0 goes last, and so tells the server that no more will come.
    for indices in [1..plan.active, 0..1] {
        events.run(Flow::new(&mut opening, indices, SET_UP_WINDOW, &unseen))?;
    }
    opening.measured.sort_by_key(|connection| index_in(connection.context()));
    Ok(opening.measured)
}

struct Passes<'a, E> {
    member: &'a Member<'a>,
    uri: &'a str,
    /// The measured connection with index 0.
    first: &'a Connection,
    events: E,
    progress: &'a AtomicU64,
}

impl<E: Events> Passes<'_, E> {
    fn run_test(&self, route: impl Route) -> Result<Sample> {
        let Member { plan, endpoint, thread, .. } = *self.member;
        let payload = |size| Payload::new(size, plan.verify, thread);
        match plan.test {
            Test::SendLat => self.run(RoundTrip { route, payload: payload(plan.size) }),
            Test::SendRate | Test::SendBw if plan.size > MAX_MESSAGE => {
                self.run(SendingBytes(Sending { route, payload: payload(plan.size) }))
            }
            Test::SendRate | Test::SendBw => self.run(Sending { route, payload: payload(plan.size) }),
            Test::ConnectRate => {
                let mut passing = connecting(self.member, self.uri, Role::Passing);
                passing.payload.extend(payload(plan.size - size_of::<u64>()).bytes(0));
                self.run(passing)
            }
            Test::WriteLat | Test::WriteBw | Test::ReadLat | Test::ReadBw => {
                let slots = Slots::new(endpoint, plan, plan.slots(), thread)?;
                let remote = RemoteHandle::from_bytes(&receive(self.events)?)?;
                let pages = Pages::new(plan);
                if plan.verify {
                    self.run(Checked(Transfer { route: self.first, plan, slots, pages, remote }))
                } else {
                    self.run(Transfer { route, plan, slots, pages, remote })
                }
            }
        }
    }

    fn run(&self, mut operation: impl Operation) -> Result<Sample> {
        let plan = self.member.plan;
        let measured = plan.warmup..plan.warmup + plan.iters;
        self.meet()?;
        self.pass(&mut operation, 0..plan.warmup)?;
        self.meet()?;
        let start = Instant::now();
        self.pass(&mut operation, measured.clone())?;
        let end = Instant::now();
        self.meet()?;
        let laps = plan.test.is_latency().then(|| self.time_each(&mut operation, measured.end)).transpose()?;
        Ok(Sample { transport: self.first.transport(), start, end, laps })
    }

    fn time_each(&self, operation: &mut impl Operation, first: u64) -> Result<Histogram<u64>> {
        const HOUR_IN_NANOSECONDS: u64 = 3600 * 1_000_000_000;
        let mut laps = Histogram::new_with_max(HOUR_IN_NANOSECONDS, 3)?;
        self.pass(&mut Timed::new(operation, &mut laps), first..first + self.member.plan.iters)?;
        self.meet()?;
        Ok(laps)
    }

    fn pass(&self, operation: &mut impl Operation, numbers: Range<u64>) -> Result<()> {
        self.events.run(Flow::new(operation, numbers, self.member.plan.total_in_flight(), self.progress))
    }

    /// Returns once every thread of both sides has finished the last phase.
    fn meet(&self) -> Result<()> {
        self.first.send_silent(&[], 0)?;
        receive(self.events)?;
        self.member.barrier()
    }
}
