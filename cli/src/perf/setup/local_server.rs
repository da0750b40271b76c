//! The server process that `--local` starts.

use std::ffi::OsString;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::common::child::{ChildProcess, wait_until};

/// Shorter fails a server that is still freeing its memory, and longer delays the report of one that hangs.
const EXIT_TIMEOUT: Duration = Duration::from_secs(15);

/// Starts a server at `uri`, or at the default endpoint, and returns it with the URI that it printed.
pub fn start(uri: Option<&str>, flags: &[OsString]) -> Result<(ChildProcess, String)> {
    let started = ChildProcess::start("perf", |command| {
        command.args(flags).arg("--listen").args(uri).stdin(Stdio::null()).stdout(Stdio::piped())
    });
    let mut server = started.context("cannot start the server")?;
    let printed = server.first_line().context("the server did not start")??;
    Ok((server, printed))
}

/// Waits for the exit that follows the end of the control connection.
pub fn await_exit(mut server: ChildProcess) -> Result<()> {
    wait_until(Instant::now() + EXIT_TIMEOUT, || server.exit_status().is_some());
    let status = server.exit_status().with_context(|| format!("the server did not exit within {EXIT_TIMEOUT:?}"))?;
    ensure!(status.success(), "the server ended with {status}");
    Ok(())
}
