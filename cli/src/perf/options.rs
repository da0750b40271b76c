//! The flags of `fabricci perf`, and the runs that they stand for.

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args};

use super::plan::{Endpoints, EventForm, MemoryKind, Plan, Test, Through, Wait};
use super::report::Format;
use super::setup::endpoints::Deployment;
use super::setup::transport::TransportChoice;

const DEFAULT_PAGE: usize = 32 << 10;

pub const EXAMPLES: &str = "\
Examples:
  fabricci perf send-lat --local --cpus 0,1
  fabricci perf write-bw --local --transport tcp --size 4K:1M --json
  fabricci perf send-lat --local --active 64 --events tokio
  fabricci perf write-bw --local --pages 2000 --size 32K --through window
  fabricci perf --listen tcp://node1:5555
  fabricci perf send-rate --connect tcp://node1:5555 --threads 4";

#[derive(Args)]
#[command(group(ArgGroup::new("role").required(true).args(["listen", "connect", "local"])))]
pub struct PerfOptions {
    /// What to measure. A server needs none
    #[arg(required_unless_present = "listen")]
    test: Option<Test>,
    /// Print this process's URI, serve one client with that client's parameters, and exit
    #[arg(long, value_name = "URI", conflicts_with = "Parameters")]
    pub(super) listen: Option<Option<String>>,
    /// Measure against the server at URI
    #[arg(long, value_name = "URI")]
    pub(super) connect: Option<String>,
    /// Measure against a server process that this command starts
    #[arg(long)]
    local: bool,
    /// sm, tcp, verbs, sock, ofi, ofi://PROVIDER, or default for the default endpoint [default: sm with --local]
    #[arg(long, value_name = "NAME")]
    pub(super) transport: Option<TransportChoice>,
    /// The client's own address [default: the one that faces the server]
    #[arg(long, value_name = "URI", conflicts_with_all = ["listen", "local", "transport"])]
    pub(super) bind: Option<String>,
    /// The process that started this server, and that it must not outlive
    #[arg(long, hide = true, requires = "listen")]
    pub(super) parent: Option<i32>,
    #[command(flatten)]
    pub(super) deployment: Deployment,
    #[command(flatten)]
    parameters: Parameters,
}

#[derive(Args)]
#[command(next_help_heading = "Parameters, given to the client")]
struct Parameters {
    /// Bytes in each operation or page, such as 8 or 64K; MIN:MAX sweeps by doubling [default: by test]
    #[arg(long, value_name = "N", value_parser = sizes)]
    size: Option<Sizes>,
    /// Measured operations for each thread [default: by test and size]
    #[arg(long, value_name = "N")]
    iters: Option<u64>,
    /// Operations before the measured ones [default: a tenth of --iters]
    #[arg(long, value_name = "N")]
    warmup: Option<u64>,
    /// Operations in flight on each connection; 1 in a latency test [default: up to 1024 short messages, or 16 others]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    window: Option<u64>,
    /// Pin the client to CPU A and the server to B; further pairs are for further threads
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    cpus: Vec<usize>,
    /// How both sides wait for an event
    #[arg(long, value_name = "HOW", default_value = "spin")]
    wait: Wait,
    /// The form in which both sides take events
    #[arg(long, value_name = "FORM", default_value = "lent")]
    events: EventForm,
    /// Connections that each thread's operations rotate over
    #[arg(long, value_name = "N", default_value_t = 1)]
    active: u64,
    /// Idle connections beside the active ones, on each endpoint
    #[arg(long, value_name = "N", default_value_t = 0)]
    connections: u64,
    /// The memory that RMA tests use; cuda is that of each side's first GPU
    #[arg(long, value_name = "KIND", default_value = "allocated")]
    memory: MemoryKind,
    /// Each RMA moves N scattered pages of --size bytes
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pages: Option<u32>,
    /// How RMA reaches the server's memory
    #[arg(long, value_name = "WHAT", default_value = "region")]
    through: Through,
    /// Check every byte, inside the measured time
    #[arg(long)]
    verify: bool,
    /// Run send-lat on an unreliable connection, which on sock is UDP
    #[arg(long)]
    unreliable: bool,
    /// Threads on each side, each with its own connections
    #[arg(long, value_name = "N", default_value_t = 1)]
    threads: usize,
    /// Whether the threads have an endpoint each
    #[arg(long, value_name = "HOW", default_value = "each")]
    endpoints: Endpoints,
    /// Print comma-separated values
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print one JSON object on each line
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Debug, PartialEq)]
struct Sizes(Vec<usize>);

impl PerfOptions {
    pub fn is_server(&self) -> bool {
        self.listen.is_some()
    }

    pub(super) fn format(&self) -> Format {
        match self.parameters {
            Parameters { json: true, .. } => Format::Json,
            Parameters { csv: true, .. } => Format::Csv,
            _ => Format::Table,
        }
    }

    /// One checked plan for each size.
    pub(super) fn plans(&self) -> Result<Vec<Plan>> {
        let (test, given) = (self.test.context("name a test")?, &self.parameters);
        let plan = |size: usize| {
            let iters = given
                .iters
                .unwrap_or_else(|| test.default_iters(size.saturating_mul(given.pages.unwrap_or(1) as usize)));
            let plan = Plan {
                test,
                size,
                iters,
                warmup: given.warmup.unwrap_or(iters / 10),
                window: if test.is_latency() {
                    1
                } else {
                    given.window.unwrap_or(test.default_window(given.active, size))
                },
                cpus: given.cpus.clone(),
                wait: given.wait,
                connections: given.connections,
                memory: given.memory,
                verify: given.verify,
                unreliable: given.unreliable,
                threads: given.threads,
                endpoints: given.endpoints,
                active: given.active,
                events: given.events,
                pages: given.pages.unwrap_or(0),
                through: given.through,
            };
            plan.check().map(|()| plan)
        };
        let usual = if given.pages.is_some() { DEFAULT_PAGE } else { test.default_size() };
        given.size.clone().map_or(vec![usual], |sizes| sizes.0).into_iter().map(plan).collect()
    }
}

fn sizes(text: &str) -> Result<Sizes> {
    let (first, last) = [":", "..=", "..", "-"].iter().find_map(|mark| text.split_once(mark)).unwrap_or((text, text));
    let (first, last) = (bytes(first)?, bytes(last)?);
    ensure!(first <= last, "the range runs backwards: write MIN:MAX");
    let next = |&size: &usize| (size < last).then(|| size.saturating_mul(2).clamp(1, last));
    Ok(Sizes(std::iter::successors(Some(first), next).collect()))
}

fn bytes(text: &str) -> Result<usize> {
    let text = text.trim().to_ascii_lowercase();
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = match unit.trim_start() {
        "" | "b" => Some(1),
        "k" | "kib" => Some(1 << 10),
        "m" | "mib" => Some(1 << 20),
        "g" | "gib" => Some(1 << 30),
        _ => None,
    };
    let size = digits.parse::<usize>().ok().zip(unit).and_then(|(count, unit)| count.checked_mul(unit));
    size.context("write a whole number of bytes, with K, M or G for 2^10, 2^20 or 2^30, or a range MIN:MAX")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_doubles_and_includes_both_ends() {
        assert_eq!(sizes("64K").unwrap().0, [65_536]);
        assert_eq!(sizes("0:4").unwrap().0, [0, 1, 2, 4]);
        assert_eq!(sizes("3..20").unwrap().0, [3, 6, 12, 20]);
        assert_eq!(sizes("512 KiB - 1m").unwrap().0, [1 << 19, 1 << 20]);
    }

    #[test]
    fn a_size_that_is_no_whole_number_is_refused() {
        for text in ["", "-1", "1.5M", "8:", "9:8", "1T", "99999999999999G", "１"] {
            assert!(sizes(text).is_err(), "{text}");
        }
    }
}
