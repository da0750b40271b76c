//! A worker as the supervisor sees it. Nothing here waits for the worker without a limit.

use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::Signal;

use super::job::{DeviceDetails, Job, Method, ResponderUris, Update, Verdict, WorkerRole};
use crate::common::child::{ChildProcess, wait_until};
use crate::common::output::write_json_line;
use crate::common::uri::socket_file;

pub const TIMED_OUT: &str = "timed out";

/// A worker, which is killed on drop.
pub struct WorkerProcess {
    is_responder: bool,
    child: ChildProcess,
    updates: BufReader<UnixStream>,
    /// The part of the next update that has arrived.
    line: Vec<u8>,
    status: Option<ExitStatus>,
    pub latest: LatestUpdates,
}

/// The latest [`Update`] of each kind.
#[derive(Default)]
pub struct LatestUpdates {
    pub uri: Option<String>,
    pub client_came: bool,
    pub responder_uris: Option<ResponderUris>,
    pub device: Option<DeviceDetails>,
    pub methods: Option<Vec<Method>>,
    step: Option<String>,
    dying: bool,
    verdict: Option<Verdict>,
}

#[derive(PartialEq)]
pub enum WorkerState {
    Running,
    Passed(String),
    Failed(String),
    Crashed(String),
}

impl WorkerProcess {
    pub fn start(job: &Job) -> Result<Self> {
        let start = || -> io::Result<_> {
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            write_json_line(&ours, job)?;
            // What a provider prints must not get into the report.
            let child = ChildProcess::start("check", |it| it.stdin(OwnedFd::from(theirs)).stdout(io::stderr()))?;
            Ok((child, BufReader::new(ours)))
        };
        let (child, updates) = start().context("cannot start a worker process")?;
        let is_responder = matches!(job.role, WorkerRole::Responder);
        Ok(Self { is_responder, child, updates, line: Vec::new(), status: None, latest: LatestUpdates::default() })
    }

    pub fn send_uris(&self, uris: &ResponderUris) {
        // If the worker has ended, `poll` says how.
        let _ = write_json_line(self.updates.get_ref(), uris);
    }

    /// Reads the worker's updates, and returns its state.
    pub fn poll(&mut self) -> WorkerState {
        // The status is read first, so that an exit is never seen without the updates that came before it.
        self.status = self.child.exit_status();
        while self.updates.read_until(b'\n', &mut self.line).is_ok() && self.line.ends_with(b"\n") {
            if let Ok(update) = serde_json::from_slice(&std::mem::take(&mut self.line)) {
                self.latest.record(update);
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

    /// Waits until `find` finds something in the worker's updates, or returns why that did not happen.
    pub fn wait_for<T>(&mut self, limit: Duration, find: impl Fn(&LatestUpdates) -> Option<T>) -> Result<T, String> {
        wait_until(Instant::now() + limit, || self.poll() != WorkerState::Running || find(&self.latest).is_some());
        find(&self.latest).ok_or_else(|| match self.poll() {
            WorkerState::Failed(cause) | WorkerState::Crashed(cause) => self.at_step(&cause),
            WorkerState::Running | WorkerState::Passed(_) => self.at_step(TIMED_OUT),
        })
    }

    pub fn has_ended(&self) -> bool {
        self.status.is_some()
    }

    /// Prefixes the cause of a failure with the worker's last step.
    pub fn at_step(&self, cause: &str) -> String {
        format!("{}: {cause}", self.latest.step.as_deref().unwrap_or("starting"))
    }
}

impl LatestUpdates {
    fn record(&mut self, update: Update) {
        match update {
            Update::Step(step) => self.step = Some(step),
            Update::Listening(uri) => self.uri = Some(uri),
            Update::ClientCame => self.client_came = true,
            Update::ResponderUris(responder_uris) => self.responder_uris = Some(responder_uris),
            Update::Device(device) => self.device = Some(device),
            Update::Methods(methods) => self.methods = Some(methods),
            Update::Dying => self.dying = true,
            Update::Verdict(verdict) => self.verdict = Some(verdict),
        }
    }
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        // A worker that was killed, or is about to be, leaves its socket file behind.
        let has_exited = self.status.is_some_and(|status| status.code().is_some());
        if let Some(path) = self.latest.uri.as_deref().and_then(socket_file).filter(|_| !has_exited) {
            let _ = std::fs::remove_file(path);
        }
    }
}
