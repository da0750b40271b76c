//! A client thread: it sets up, drives the passes of a test, and times them.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::Result;
use fabricci::{Attribute, Connection, MAX_MESSAGE, RemoteHandle, Transport};
use hdrhistogram::Histogram;

use super::events::{EventSource, receive};
use super::memory::{Buffers, Pages};
use super::operations::{Connecting, Operation, RoundTrip, Sending, SendingBytes, Transfer, VerifiedTransfer};
use super::payload::Payload;
use super::pipeline::{Pipeline, Timed};
use super::purpose::{Purpose, index_in};
use super::route::{Rotation, Route};
use super::team::{Member, Work};
use crate::perf::plan::{Endpoints, Test};

/// How many connections are set up at once. More would crowd the server's backlog, and fewer slow the set-up.
const CONNECTS_IN_FLIGHT: u64 = 32;

pub struct Client {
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
    pub latencies: Option<Histogram<u64>>,
}

impl Client {
    pub fn new(uris: Vec<String>) -> Self {
        Self { uris, progress: AtomicU64::new(0) }
    }

    /// The operations done, over all threads and passes.
    pub fn progress(&self) -> u64 {
        self.progress.load(Ordering::Relaxed)
    }
}

impl Work for Client {
    type Output = Sample;

    fn run(&self, member: &Member<'_>, events: impl EventSource) -> Result<Sample> {
        let (plan, uri) = (member.plan, &self.uris[member.thread]);
        let connections = connect(member, uri, events)?;
        let passes = ClientPasses { member, uri, first: &connections[0], events, progress: &self.progress };
        match &connections[..] {
            [only] => passes.run_test(only),
            all => passes.run_test(Rotation::new(all, plan.in_flight())),
        }
    }
}

fn connecting<'a>(member: &Member<'a>, uri: &'a str, purpose: Purpose) -> Connecting<'a> {
    let Member { plan, endpoint, thread, .. } = *member;
    let unreliable = plan.unreliable && purpose == Purpose::Measured;
    let attribute = if unreliable { Attribute::Unreliable } else { Attribute::ReliableOrdered };
    Connecting { endpoint, uri, attribute, purpose, thread, payload: vec![0; size_of::<u64>()], measured: Vec::new() }
}

/// Opens all of a thread's connections, and gives the measured ones in the order of their indices.
fn connect(member: &Member<'_>, uri: &str, events: impl EventSource) -> Result<Vec<Connection>> {
    let (plan, unused_progress) = (member.plan, AtomicU64::new(0));
    let open = |connecting: &mut Connecting<'_>, indices| {
        events.run(Pipeline::new(connecting, indices, CONNECTS_IN_FLIGHT, &unused_progress))
    };
    if plan.endpoints == Endpoints::Each || member.thread == 0 {
        open(&mut connecting(member, uri, Purpose::Idle), 0..plan.connections)?;
    }
    let mut opening = connecting(member, uri, Purpose::Measured);
    open(&mut opening, 1..plan.active)?;
    // Index 0 goes last, and so tells the server that no more will come.
    open(&mut opening, 0..1)?;
    opening.measured.sort_by_key(|connection| index_in(connection.context()));
    Ok(opening.measured)
}

struct ClientPasses<'a, E> {
    member: &'a Member<'a>,
    uri: &'a str,
    /// The measured connection with index 0.
    first: &'a Connection,
    events: E,
    progress: &'a AtomicU64,
}

impl<E: EventSource> ClientPasses<'_, E> {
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
                let mut short_lived = connecting(self.member, self.uri, Purpose::ShortLived);
                short_lived.payload.extend(payload(plan.size - size_of::<u64>()).bytes(0));
                self.run(short_lived)
            }
            Test::WriteLat | Test::WriteBw | Test::ReadLat | Test::ReadBw => {
                let buffers = Buffers::new(endpoint, plan, plan.buffers(), thread)?;
                let remote = RemoteHandle::from_bytes(&receive(self.events)?)?;
                let pages = Pages::new(plan);
                if plan.verify {
                    self.run(VerifiedTransfer(Transfer { route: self.first, plan, buffers, pages, remote }))
                } else {
                    self.run(Transfer { route, plan, buffers, pages, remote })
                }
            }
        }
    }

    fn run(&self, mut operation: impl Operation) -> Result<Sample> {
        let plan = self.member.plan;
        let measured = plan.warmup..plan.warmup + plan.iters;
        self.synchronize()?;
        self.pass(&mut operation, 0..plan.warmup)?;
        self.synchronize()?;
        let start = Instant::now();
        self.pass(&mut operation, measured.clone())?;
        let end = Instant::now();
        self.synchronize()?;
        let latencies = plan.test.is_latency().then(|| self.time_each(&mut operation, measured.end)).transpose()?;
        Ok(Sample { transport: self.first.transport(), start, end, latencies })
    }

    fn time_each(&self, operation: &mut impl Operation, first: u64) -> Result<Histogram<u64>> {
        const HOUR_IN_NANOSECONDS: u64 = 3600 * 1_000_000_000;
        let mut latencies = Histogram::new_with_max(HOUR_IN_NANOSECONDS, 3)?;
        self.pass(&mut Timed::new(operation, &mut latencies), first..first + self.member.plan.iters)?;
        self.synchronize()?;
        Ok(latencies)
    }

    fn pass(&self, operation: &mut impl Operation, numbers: Range<u64>) -> Result<()> {
        self.events.run(Pipeline::new(operation, numbers, self.member.plan.total_in_flight(), self.progress))
    }

    /// Returns once every thread of both sides has finished the previous pass.
    fn synchronize(&self) -> Result<()> {
        self.first.send_silent(&[], 0)?;
        receive(self.events)?;
        self.member.barrier()
    }
}
