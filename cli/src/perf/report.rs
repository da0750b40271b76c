//! Turns a run's samples into rows, and prints them as a table, CSV or JSON.

use std::io::{self, Write};

use anyhow::{Context, Result};
use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use serde_json::Value;

use super::plan::{Endpoints, EventForm, MemoryKind, Plan, Test, Through, Wait};
use super::run::client::Sample;
use super::run::team::Outcome;
use crate::common::output::write_json_line;

/// The CSV columns, as paths into a row's JSON.
const COLUMNS: &str = "test transport size iters thread threads endpoints window wait connections memory verify \
    unreliable seconds messages_per_s bytes_per_s latency_us/mean latency_us/p50 latency_us/p99 latency_us/p999 \
    latency_us/max private_bytes peer_private_bytes active events pages through";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Table,
    Csv,
    Json,
}

pub struct Printer {
    format: Format,
    has_header: bool,
}

#[derive(Serialize)]
struct Row {
    test: Test,
    transport: &'static str,
    size: usize,
    iters: u64,
    /// A thread's index, or `"total"`.
    thread: Value,
    threads: usize,
    endpoints: Endpoints,
    window: u64,
    wait: Wait,
    connections: u64,
    memory: Option<MemoryKind>,
    verify: bool,
    unreliable: bool,
    seconds: f64,
    messages_per_s: f64,
    bytes_per_s: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    latency_us: Option<Latency>,
    private_bytes: Option<u64>,
    peer_private_bytes: Option<u64>,
    active: u64,
    events: EventForm,
    pages: Option<u32>,
    through: Option<Through>,
}

#[derive(Serialize)]
struct Latency {
    mean: f64,
    p50: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

impl Printer {
    pub fn new(format: Format) -> Self {
        Self { format, has_header: false }
    }

    /// A bar that draws itself only beside a table, and only if standard error is a terminal.
    pub fn progress_bar(&self, plan: &Plan) -> ProgressBar {
        if self.format != Format::Table {
            return ProgressBar::hidden();
        }
        let style = ProgressStyle::with_template("{msg} [{bar:40}] {percent}%, {eta} left");
        ProgressBar::new(plan.passes().sum::<u64>() * plan.threads as u64)
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> "))
            .with_message(format!("{}, {} B", plan.test, plan.size))
    }

    pub fn print(&mut self, plan: &Plan, outcome: &Outcome<Sample>) -> Result<()> {
        let mut output = io::stdout().lock();
        let each = outcome.threads.chunks(1).enumerate().filter(|_| plan.threads > 1);
        let each = each.map(|(thread, samples)| (Value::from(thread), samples));
        for (thread, samples) in each.chain([("total".into(), &outcome.threads[..])]) {
            let row = Row::new(plan, outcome, thread, samples)?;
            let first = !std::mem::replace(&mut self.has_header, true);
            match self.format {
                Format::Json => write_json_line(&mut output, &row)?,
                Format::Csv => row.print_csv(&mut output, first)?,
                Format::Table => row.print_table(&mut output, first)?,
            }
        }
        Ok(())
    }
}

impl Row {
    fn new(plan: &Plan, outcome: &Outcome<Sample>, thread: Value, samples: &[Sample]) -> Result<Self> {
        let first = samples.first().context("no thread gave a sample")?;
        let start = samples.iter().fold(first.start, |start, sample| start.min(sample.start));
        let seconds = samples.iter().map(|sample| (sample.end - start).as_secs_f64()).fold(1e-9, f64::max);
        let iters = plan.iters * samples.len() as u64;
        let trips = if plan.test == Test::SendLat { 2.0 } else { 1.0 };
        let messages_per_s = iters as f64 * trips / seconds;
        let latency = |mut all: Histogram<u64>| {
            samples[1..].iter().flat_map(|sample| &sample.latencies).try_for_each(|latencies| all.add(latencies))?;
            let busy: f64 = samples.iter().map(|sample| (sample.end - sample.start).as_secs_f64()).sum();
            let at = |quantile| all.value_at_quantile(quantile) as f64 / 1e3 / trips;
            let mean = busy * 1e6 / iters as f64 / trips;
            anyhow::Ok(Latency { mean, p50: at(0.5), p99: at(0.99), p999: at(0.999), max: at(1.0) })
        };
        Ok(Self {
            test: plan.test,
            transport: first.transport.name(),
            size: plan.size,
            iters,
            thread,
            threads: plan.threads,
            endpoints: plan.endpoints,
            window: plan.in_flight(),
            wait: plan.wait,
            connections: plan.connections,
            memory: plan.test.is_rma().then_some(plan.memory),
            verify: plan.verify,
            unreliable: plan.unreliable,
            seconds,
            messages_per_s,
            bytes_per_s: messages_per_s * plan.bytes() as f64,
            latency_us: first.latencies.clone().map(latency).transpose()?,
            private_bytes: outcome.private_bytes,
            peer_private_bytes: outcome.peer_private_bytes,
            active: plan.active,
            events: plan.events,
            pages: Some(plan.pages).filter(|&pages| pages != 0),
            through: plan.test.is_rma().then_some(plan.through),
        })
    }

    /// No field needs quoting: each is a number or one of our own words.
    fn print_csv(&self, output: &mut impl Write, with_header: bool) -> Result<()> {
        if with_header {
            writeln!(output, "{}", COLUMNS.replace(' ', ",").replace('/', "_"))?;
        }
        let object = serde_json::to_value(self)?;
        let field = |path| object.pointer(&format!("/{path}")).map(unquoted).unwrap_or_default();
        Ok(writeln!(output, "{}", COLUMNS.split(' ').map(field).collect::<Vec<_>>().join(","))?)
    }

    fn print_table(&self, output: &mut impl Write, with_header: bool) -> Result<()> {
        let mut cells = vec![("bytes", self.size.to_string()), ("iters", self.iters.to_string())];
        if self.threads > 1 {
            cells.insert(1, ("thread", unquoted(&self.thread)));
        }
        if let Some(Latency { mean, p50, p99, p999, max }) = self.latency_us {
            let named = [("mean us", mean), ("p50 us", p50), ("p99 us", p99), ("p99.9 us", p999), ("max us", max)];
            cells.extend(named.map(|(name, micros)| (name, format!("{micros:.3}"))));
        }
        let rate = if self.test == Test::ConnectRate { "connects/s" } else { "messages/s" };
        cells.extend([
            (rate, format!("{:.0}", self.messages_per_s)),
            ("MB/s", format!("{:.2}", self.bytes_per_s / 1e6)),
        ]);
        if with_header {
            write!(output, "{} on {}, window {}", self.test, self.transport, self.window)?;
            if self.active > 1 {
                write!(output, ", {} active connections", self.active)?;
            }
            if self.events != EventForm::Lent {
                write!(output, ", {} events", unquoted(&serde_json::to_value(self.events)?))?;
            }
            writeln!(output)?;
            writeln!(output, "{}", cells.iter().map(|(name, _)| format!(" {name:>10}")).collect::<String>())?;
        }
        Ok(writeln!(output, "{}", cells.iter().map(|(_, value)| format!(" {value:>10}")).collect::<String>())?)
    }
}

fn unquoted(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
