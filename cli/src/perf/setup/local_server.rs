//! The server process that `--local` starts.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, getppid, set_parent_process_death_signal};

use super::place::Place;

/// A running server. Dropping it kills it.
pub struct LocalServer {
    child: Child,
    uri: String,
}

impl LocalServer {
    pub fn start(place: &Place, flags: &[OsString]) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("perf").args(flags).args(["--parent", &std::process::id().to_string(), "--listen"]);
        if let Place::At(uri) = place {
            command.arg(uri);
        }
        let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot start the server")?;
        let mut server = Self { child, uri: String::new() };
        let line = server.child.stdout.take().and_then(|output| BufReader::new(output).lines().next());
        server.uri = line.context("the server did not start")??;
        Ok(server)
    }

    pub fn uri(&self) -> &str {
        &self.uri
    }

    /// Waits for the exit that follows the end of the control connection.
    pub fn finish(mut self) -> Result<()> {
        const PATIENCE: Duration = Duration::from_secs(15);
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            if let Some(status) = self.child.try_wait()? {
                ensure!(status.success(), "the server ended with {status}");
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        bail!("the server did not exit within {PATIENCE:?}")
    }
}

impl Drop for LocalServer {
    fn drop(&mut self) {
        // An error means that it has already ended.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Has the kernel kill this process when `parent` ends.
pub fn die_with(parent: i32) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(getppid().is_some_and(|pid| pid.as_raw_nonzero().get() == parent), "the client has already ended");
    Ok(())
}
