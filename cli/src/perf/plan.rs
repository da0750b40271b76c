//! The parameters of one run, which the client sends to the server.

use std::fmt;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use fabricci::{MAX_MESSAGE, MAX_PAYLOAD, MAX_SEND_SIZE, Rma};
use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};

/// The URIs of all threads must fit one message.
const MAX_THREADS: usize = 256;
/// Keeps the sums over all passes and threads far from overflow.
const MAX_COUNT: u64 = 1 << 48;
/// The default `--window` is cut so that a thread has at most this many operations in flight: half of what an endpoint
/// takes. With more, sends would be refused, and with fewer, rates drop. It is also the limit of `--active`.
const MAX_DEFAULT_IN_FLIGHT: u64 = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Test {
    /// Half the round trip of a message
    SendLat,
    /// A stream of small messages
    SendRate,
    /// A stream of large messages
    SendBw,
    /// One RMA write, until its Send event
    WriteLat,
    /// A stream of RMA writes
    WriteBw,
    /// One RMA read, until its Send event
    ReadLat,
    /// A stream of RMA reads
    ReadBw,
    /// Connect, accept and disconnect
    ConnectRate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Wait {
    Spin,
    Sleep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MemoryKind {
    Allocated,
    Registered,
    Cuda,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Endpoints {
    Each,
    Shared,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EventForm {
    /// poll, or with_event
    Lent,
    /// get_event, or wait_event
    Owned,
    /// next_event, on a current-thread runtime
    Tokio,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Through {
    /// The handle of the whole region
    Region,
    /// A window, which is opened once
    Window,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Server,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub test: Test,
    pub size: usize,
    pub iters: u64,
    pub warmup: u64,
    /// The flag `--window`: operations in flight on each connection.
    pub window: u64,
    pub cpus: Vec<usize>,
    pub wait: Wait,
    pub connections: u64,
    pub memory: MemoryKind,
    pub verify: bool,
    pub unreliable: bool,
    pub threads: usize,
    pub endpoints: Endpoints,
    pub active: u64,
    pub events: EventForm,
    /// Zero for one range.
    pub pages: u32,
    pub through: Through,
}

impl Test {
    pub fn is_latency(self) -> bool {
        matches!(self, Self::SendLat | Self::WriteLat | Self::ReadLat)
    }

    pub fn is_send(self) -> bool {
        matches!(self, Self::SendLat | Self::SendRate | Self::SendBw)
    }

    pub fn is_write(self) -> bool {
        matches!(self, Self::WriteLat | Self::WriteBw)
    }

    pub fn is_rma(self) -> bool {
        !self.is_send() && self != Self::ConnectRate
    }

    pub fn default_size(self) -> usize {
        match self {
            Self::SendBw => 16_384,
            Self::WriteBw | Self::ReadBw => 1 << 20,
            _ => 8,
        }
    }

    pub fn default_window(self, active: u64, size: usize) -> u64 {
        (MAX_DEFAULT_IN_FLIGHT / active.max(1)).clamp(1, if self.is_send() && size <= MAX_MESSAGE { 1024 } else { 16 })
    }

    pub fn default_iters(self, size: usize) -> u64 {
        let (most, bytes) = match self {
            Self::SendLat | Self::WriteLat | Self::ReadLat => (100_000, 1 << 29),
            Self::SendRate | Self::SendBw => (10_000_000, 1 << 31),
            Self::WriteBw | Self::ReadBw => (500_000, 1 << 31),
            Self::ConnectRate => return 1000,
        };
        (bytes / size.max(1) as u64).clamp(16, most)
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Plan {
    /// How many endpoints each side has. Thread `n` uses endpoint `n % count`.
    pub fn endpoint_count(&self) -> usize {
        if self.endpoints == Endpoints::Shared { 1 } else { self.threads }
    }

    /// The bytes in each operation.
    pub fn bytes(&self) -> usize {
        self.size * self.pages.max(1) as usize
    }

    pub fn check(&self) -> Result<()> {
        let Self { test, size, threads, active, .. } = *self;
        let (least, most) = match test {
            Test::ConnectRate => (size_of::<u64>(), MAX_PAYLOAD),
            _ if test.is_send() => (0, MAX_SEND_SIZE),
            _ => (1, isize::MAX as usize / 8 / self.pages.max(1) as usize),
        };
        ensure!(size >= least, "--size is {size}, and {test} needs at least {least}");
        ensure!(size <= most, "--size is {size}, over the limit of {most} for {test}");
        for (flag, count, least) in [("iters", self.iters, 1), ("warmup", self.warmup, 0), ("window", self.window, 1)] {
            ensure!((least..=MAX_COUNT).contains(&count), "--{flag} is {count}, and must be from {least} to 2^48");
        }
        ensure!((1..=MAX_THREADS).contains(&threads), "--threads is {threads}, and must be from 1 to {MAX_THREADS}");
        ensure!(!self.unreliable || test == Test::SendLat, "--unreliable goes only with send-lat");
        ensure!(
            (1..=MAX_DEFAULT_IN_FLIGHT).contains(&active),
            "--active is {active}, and must be from 1 to {MAX_DEFAULT_IN_FLIGHT}"
        );
        ensure!(active == 1 || test != Test::ConnectRate, "--active does not go with connect-rate");
        ensure!(active == 1 || !(self.verify && test.is_rma()), "--active does not go with --verify in an RMA test");
        ensure!(
            self.events != EventForm::Tokio || self.endpoints == Endpoints::Each,
            "--events tokio does not go with --endpoints shared"
        );
        let (pages, most) = (self.pages as usize, Rma::MAX_PIECES);
        ensure!(pages <= most, "--pages is {pages}, over the limit of {most}");
        ensure!(
            pages == 0 && self.through == Through::Region || test.is_rma(),
            "--pages and --through go only with RMA tests"
        );
        ensure!(active == 1 || self.through == Through::Region, "--active does not go with --through window");
        let last_cpu = CpuSet::MAX_CPU - 1;
        ensure!(self.cpus.iter().all(|&cpu| cpu <= last_cpu), "--cpus takes numbers from 0 to {last_cpu}");
        Ok(())
    }

    /// The operations in each pass: the warm-up, the one that gives the mean, and one for percentiles.
    pub fn passes(&self) -> impl Iterator<Item = u64> {
        [self.warmup, self.iters].into_iter().chain(self.test.is_latency().then_some(self.iters))
    }

    /// The CPU of one side's thread.
    pub fn cpu(&self, side: Side, thread: usize) -> Option<usize> {
        self.cpus.iter().cycle().nth(2 * thread + usize::from(side == Side::Server)).copied()
    }

    /// How many buffers, of one operation's bytes each, the client's region has in an RMA test. With `--verify` each
    /// operation in flight needs its own, within 1,024 buffers and 256 MiB.
    pub fn buffers(&self) -> u64 {
        let most =
            ((1 << 28) / self.bytes().max(1) as u64).min(Rma::MAX_PIECES as u64 / 2 / u64::from(self.pages.max(1)));
        if self.verify { self.window.min(most).clamp(1, 1024) } else { 1 }
    }

    /// The most operations in flight on one connection.
    pub fn in_flight(&self) -> u64 {
        if self.verify && self.test.is_rma() { self.buffers() } else { self.window }
    }

    /// The most operations in flight on all of a thread's connections.
    pub fn total_in_flight(&self) -> u64 {
        if self.test.is_latency() { 1 } else { self.in_flight() * self.active }
    }

    /// For verified reads the server has one more buffer than the client, so that each read brings new bytes.
    pub fn server_buffers(&self) -> u64 {
        self.buffers() + u64::from(self.verify && !self.test.is_write())
    }
}
