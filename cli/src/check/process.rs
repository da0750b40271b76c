//! A worker as the supervisor sees it. Nothing here waits for the worker without a limit.

use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::Signal;

use super::job::{self, Device, Job, Methods, ResponderUris, Update, WorkerRole};
use super::place;

/// A process that is stuck in a driver may not end even when it is killed.
const REAPING: Duration = Duration::from_millis(100);

pub const TIMED_OUT: &str = "timed out";

/// Dropping it kills it.
pub struct WorkerProcess {
    is_responder: bool,
    child: Child,
    updates: BufReader<UnixStream>,
    line: Vec<u8>,
    status: Option<ExitStatus>,
    pub latest: LatestUpdates,
}

/// The latest note of each kind.
#[derive(Default)]
pub struct LatestUpdates {
    pub uri: Option<String>,
    pub client_came: bool,
    pub responder_uris: Option<ResponderUris>,
    pub device: Option<Device>,
    pub methods: Option<Methods>,
    step: Option<String>,
    dying: bool,
    verdict: Option<Result<String, String>>,
}

#[derive(PartialEq)]
pub enum WorkerState {
    Running,
    Passed(String),
    Failed(String),
    Crashed(String),
}

/// Returns whether `done` came true before the deadline.
pub fn wait_until(deadline: Instant, mut done: impl FnMut() -> bool) -> bool {
    while !done() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    true
}

impl WorkerProcess {
    pub fn start(job: &Job) -> Result<Self> {
        let start = || -> io::Result<_> {
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            job::write_line(&ours, job)?;
            let mut command = Command::new(std::env::current_exe()?);
            command.args(["check", "--parent", &std::process::id().to_string()]).stdin(OwnedFd::from(theirs));
            // What a provider prints must not get into the report.
            Ok((command.stdout(io::stderr()).spawn()?, BufReader::new(ours)))
        };
        let (child, updates) = start().context("cannot start a worker process")?;
        let is_responder = matches!(job.role, WorkerRole::Responder);
        Ok(Self { is_responder, child, updates, line: Vec::new(), status: None, latest: LatestUpdates::default() })
    }

    pub fn tell(&self, responder_uris: &ResponderUris) {
        // If it has ended, its state says how.
        let _ = job::write_line(self.updates.get_ref(), responder_uris);
    }

    /// Takes its notes, and says how it stands.
    pub fn poll(&mut self) -> WorkerState {
        // In this order, an end is never seen without the notes that came before it.
        self.status = self.child.try_wait().ok().flatten();
        while self.updates.read_until(b'\n', &mut self.line).is_ok() && self.line.ends_with(b"\n") {
            if let Ok(update) = serde_json::from_slice(&std::mem::take(&mut self.line)) {
                self.latest.take(update);
            }
        }
        let whose = if self.is_responder { "in a responding peer, " } else { "" };
        match (&self.latest.verdict, self.status) {
            (Some(Err(cause)), _) => WorkerState::Failed(format!("{whose}{cause}")),
            (_, None) => WorkerState::Running,
            (Some(Ok(seen)), Some(status)) if status.success() => WorkerState::Passed(seen.clone()),
            (_, Some(status)) if self.latest.dying && status.signal() == Some(Signal::KILL.as_raw()) => {
                WorkerState::Passed("killed".into())
            }
            (_, Some(status)) => WorkerState::Crashed(format!("{whose}the process crashed with {status}")),
        }
    }

    /// Waits for something that it is to say, or returns why that did not come.
    pub fn await_update<T>(
        &mut self,
        limit: Duration,
        find: impl Fn(&LatestUpdates) -> Option<T>,
    ) -> Result<T, String> {
        wait_until(Instant::now() + limit, || self.poll() != WorkerState::Running || find(&self.latest).is_some());
        find(&self.latest).ok_or_else(|| match self.poll() {
            WorkerState::Failed(cause) | WorkerState::Crashed(cause) => self.at_step(&cause),
            WorkerState::Running | WorkerState::Passed(_) => self.at_step(TIMED_OUT),
        })
    }

    pub fn has_ended(&self) -> bool {
        self.status.is_some()
    }

    /// Puts what it was doing before the cause of a failure.
    pub fn at_step(&self, cause: &str) -> String {
        format!("{}: {cause}", self.latest.step.as_deref().unwrap_or("starting"))
    }
}

impl LatestUpdates {
    fn take(&mut self, update: Update) {
        match update {
            Update::Step(step) => self.step = Some(step),
            Update::Listening(uri) => self.uri = Some(uri),
            Update::ClientCame => self.client_came = true,
            Update::ResponderUris(responder_uris) => self.responder_uris = Some(responder_uris),
            Update::Device(device) => self.device = Some(device),
            Update::Methods(methods) => self.methods = Some(methods),
            Update::Dying => self.dying = true,
            Update::Finished(seen) => self.verdict = Some(Ok(seen)),
            Update::Failed(cause) => self.verdict = Some(Err(cause)),
        }
    }
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        // An error means that it has already ended.
        let _ = self.child.kill();
        wait_until(Instant::now() + REAPING, || self.child.try_wait().is_ok_and(|status| status.is_some()));
        // A killed endpoint leaves its socket file.
        if let (Some(path), None) =
            (self.latest.uri.as_deref().and_then(place::socket_file), self.status.and_then(|status| status.code()))
        {
            let _ = std::fs::remove_file(path);
        }
    }
}
