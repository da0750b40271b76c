//! What an endpoint still holds after its peers were killed in mid-transfer.

use std::ops::Range;
use std::{fs, iter, process, thread};

use fabricci::Bytes;
use rustix::process::Signal;

use crate::support::system::{self, Usage};
use crate::support::*;

/// The length of each region, of each RMA and of the longest message.
const LEN: usize = MIB;
/// The operations that a busy end keeps under way.
const DEPTH: u64 = 12;
/// The link keeps its packet buffers for the next connection, which may need this many more than any before it.
const SPARE_BUFFERS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Work {
    Messages,
    Writes,
    Reads,
    /// The other end is the busy one.
    Nothing,
}

impl Work {
    const ALL: [Self; 4] = [Self::Messages, Self::Writes, Self::Reads, Self::Nothing];
}

fn bind(link: &str) -> Endpoint {
    Endpoint::builder().max_send_size(LEN).bind(link).unwrap()
}

/// One end of a connection, with a region of each kind that the other end has the handles of.
struct End<'a> {
    endpoint: &'a Endpoint,
    peer: Remote,
    regions: [Memory; 2],
    message: Bytes,
    work: Work,
    started: u64,
    succeeded: u64,
    failed: u64,
}

impl<'a> End<'a> {
    fn new(endpoint: &'a Endpoint, connection: Connection, work: Work) -> Self {
        let regions = Kind::BOTH.map(|kind| Memory::holding(endpoint, kind, &vec![1; LEN], Access::ReadWrite));
        connection.send_blocking(&regions.each_ref().map(|region| region.handle().to_bytes()).concat()).unwrap();
        let (peer, message) = (Remote::new(connection, &endpoint.received()), vec![1; LEN].into());
        Self { endpoint, peer, regions, message, work, started: 0, succeeded: 0, failed: 0 }
    }

    fn start_one(&self) -> fabricci::Result<()> {
        let (connection, number) = (&self.peer.connection, self.started as usize);
        let rma = Rma::new(&self.regions[number % 2], self.peer.handle(Kind::BOTH[number / 2 % 2]), LEN);
        match self.work {
            Work::Messages => connection.send_bytes(self.message.slice(..[8, 16 * KIB, LEN][number % 3]), 0),
            Work::Writes => connection.write(rma, 0),
            Work::Reads => connection.read(rma, 0),
            Work::Nothing => Err(Error::Full),
        }
    }

    /// Tops up the operations, and takes the events that come soon. Returns whether the connection is still open.
    fn step(&mut self) -> bool {
        while self.started < self.succeeded + DEPTH && self.start_one().is_ok() {
            self.started += 1;
        }
        for event in iter::from_fn(|| self.endpoint.wait_event_timeout(ms(1))).take(DEPTH as usize) {
            match event {
                OwnedEvent::Send { result: Ok(()), .. } => self.succeeded += 1,
                OwnedEvent::Send { result: Err(_), .. } => self.failed += 1,
                OwnedEvent::Disconnected { .. } => return false,
                OwnedEvent::Recv { .. } | OwnedEvent::Writable { .. } => {}
                other => panic!("unexpected {other:?}"),
            }
        }
        true
    }

    fn work_for(&mut self, time: Duration) {
        let start = Instant::now();
        while start.elapsed() < time {
            assert!(self.step(), "the connection ended by itself");
        }
    }

    /// Works until an operation has succeeded, if this end has any.
    fn get_going(&mut self) {
        eventually("an operation succeeds", || self.step() && (self.work == Work::Nothing || self.succeeded > 0));
    }
}

/// Hears what to do and whom to dial, if anyone, and works until it is killed.
fn victim(link: &str) {
    let endpoint = bind(link);
    Parent::tell(endpoint.uri());
    let (work, uri) = (Work::ALL[Parent::hear().parse::<usize>().unwrap()], Parent::hear());
    let mut end = End::new(&endpoint, if uri.is_empty() { endpoint.admit() } else { endpoint.reach(&uri) }, work);
    end.get_going();
    Parent::tell("working");
    while end.step() {}
}

/// Kills a peer in the middle of this work, and checks that the buffers come back. Returns how many operations failed.
fn survive(link: &str, endpoint: &Endpoint, (ours, theirs): (Work, Work), random: &mut Random) -> u64 {
    let (mut victim, we_dial) = (Echo::from(Process::spawn(link, victim)), random.below(2) == 0);
    victim.tell(&format!("{}\n{}", theirs as usize, if we_dial { "" } else { endpoint.uri() }));
    let mut end = End::new(endpoint, if we_dial { endpoint.reach(&victim.uri) } else { endpoint.admit() }, ours);
    victim.hear();
    end.get_going();
    end.work_for(Duration::from_micros(random.below(20_000) as u64) * slowdown());
    victim.assert_alive();
    // A peer that stops first leaves full queues and half-sent packets.
    if random.below(2) == 0 {
        victim.freeze();
        end.work_for(ms(10));
    }
    victim.signal(Signal::KILL);
    eventually("the death is reported", || !end.step());
    assert_eq!(end.succeeded + end.failed, end.started, "operations were left without a completion");

    let End { regions: [allocated, _registered], message, failed, .. } = end;
    eventually("the message's buffer is let go", || message.is_unique());
    let start = allocated.as_ptr().addr();
    drop(allocated);
    eventually("the region is unmapped", || !mappings().iter().any(|mapping| mapping.contains(&start)));
    failed
}

fn mappings() -> Vec<Range<usize>> {
    let range = |line: &str| {
        let mut bounds = line.split(['-', ' ']).map(|text| usize::from_str_radix(text, 16).unwrap());
        bounds.next().unwrap()..bounds.next().unwrap()
    };
    fs::read_to_string("/proc/self/maps").unwrap().lines().map(range).collect()
}

/// What this process holds.
#[derive(Debug)]
struct Holdings {
    usage: Usage,
    mappings: usize,
    /// In bytes, by an adapter or by `mlock`.
    pinned: usize,
    /// The kernel's count of each, on `verbs`.
    queue_pairs: usize,
    connection_ids: usize,
    registrations: usize,
}

impl Holdings {
    fn now(link: &str) -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let pinned = status.lines().filter_map(|line| line.strip_prefix("VmPin:").or(line.strip_prefix("VmLck:")));
        let [queue_pairs, connection_ids, registrations] = ["qp", "cm_id", "mr"].map(|kind| match transport(link) {
            Transport::Verbs => adapter_objects(kind),
            _ => 0,
        });
        Self {
            usage: Usage::ours(),
            mappings: mappings().len(),
            pinned: pinned.map(|text| text.trim_end_matches("kB").trim().parse::<usize>().unwrap() * KIB).sum(),
            queue_pairs,
            connection_ids,
            registrations,
        }
    }

    fn is_back_to(&self, before: &Self) -> bool {
        let buffer = (65 * KIB).next_multiple_of(rustix::param::page_size());
        self.usage.descriptors <= before.usage.descriptors
            && self.usage.shared_mappings <= before.usage.shared_mappings
            && self.usage.resident <= before.usage.resident + 4 * MIB
            // Neighbouring mappings merge and part by chance.
            && self.mappings <= before.mappings + 8
            && self.pinned <= before.pinned + SPARE_BUFFERS * buffer
            && self.registrations <= before.registrations + SPARE_BUFFERS
            && self.connection_ids <= before.connection_ids
            && self.queue_pairs == 0
    }
}

/// Counts this process's objects of one kind. The kernel lists each under the thread that made it, or under its process.
fn adapter_objects(kind: &str) -> usize {
    let is_ours = |line: &&str| {
        let owner = line.split(' ').skip_while(|word| *word != "pid").nth(1);
        owner.is_some_and(|id| fs::exists(format!("/proc/{}/task/{id}", process::id())).unwrap())
    };
    system::run(&format!("rdma resource show {kind}")).lines().filter(is_ours).count()
}

#[test]
fn peers_that_are_killed_in_mid_transfer_leave_nothing_behind() {
    each_link_alone(|link| {
        let (endpoint, mut random) = (bind(link), Random::new(0));
        let mut kill_in_each_work = || -> u64 {
            let cases = Work::ALL[..3].iter().flat_map(|&work| [(work, Work::Nothing), (Work::Nothing, work)]);
            cases.map(|case| survive(link, &endpoint, case, &mut random)).sum()
        };
        // The first connections size the pools.
        kill_in_each_work();
        endpoint.assert_quiet();
        let before = Holdings::now(link);
        assert!(transport(link) != Transport::Verbs || before.pinned > 0 && before.registrations > 0, "{before:?}");

        let rounds = size(3, 30);
        let failed: u64 = (0..rounds).map(|_| kill_in_each_work()).sum();
        assert!(failed > 0, "no kill cut an operation short");
        let (start, mut after) = (Instant::now(), Holdings::now(link));
        while !after.is_back_to(&before) {
            assert!(start.elapsed() < PATIENCE, "{before:?} grew to {after:?}");
            thread::sleep(QUIET);
            after = Holdings::now(link);
        }
        figure(link, format!("{} kills cut {failed} operations short: from {before:?} to {after:?}", 6 * rounds));
        assert_eq!(endpoint.counters().unwrap().queued_operations, 0);
        let echo = Echo::start(link);
        Remote::open(&endpoint, &echo.uri, LEN).exercise(&endpoint);
    });
}
