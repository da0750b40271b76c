//! The `fabricci` command: `info` lists devices, `check` tries them, and `perf` measures them.

mod check;
mod common;
mod info;
mod perf;

use std::io;
use std::process::ExitCode;

use clap::Parser;

/// Lists, checks and measures the links of the fabricci messaging library.
#[derive(Parser)]
#[command(name = "fabricci", version)]
enum Command {
    /// List the devices, libfabric's providers, and what is unavailable
    Info(info::InfoOptions),
    /// Try messages, RMA, a killed peer and deregistration, on this host or between two
    #[command(after_help = check::EXAMPLES)]
    Check(check::CheckOptions),
    /// Measure latency, rate or bandwidth between two processes
    #[command(after_help = perf::EXAMPLES)]
    Perf(Box<perf::PerfOptions>),
}

fn main() -> ExitCode {
    let (who, outcome) = match Command::parse() {
        Command::Info(options) => ("fabricci info", info::run(&options)),
        Command::Check(options) => ("fabricci check", check::run(&options)),
        Command::Perf(options) if options.is_server() => ("fabricci perf (server)", perf::serve(&options)),
        Command::Perf(options) => ("fabricci perf", perf::measure(&options)),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen enough.
    if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        eprintln!("{who}: {error:#}");
    }
    ExitCode::FAILURE
}
