//! A worker as the supervisor sees it. Nothing here waits for the worker without a limit.

use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::Signal;

use super::job::{self, Device, Job, Methods, Note, Role, Roster};
use super::place;

/// A process that is stuck in a driver may not end even when it is killed.
const REAPING: Duration = Duration::from_millis(100);

pub const TIMED_OUT: &str = "timed out";

/// Dropping it kills it.
pub struct Process {
    is_responder: bool,
    child: Child,
    notes: BufReader<UnixStream>,
    line: Vec<u8>,
    status: Option<ExitStatus>,
    pub said: Said,
}

/// The latest note of each kind.
#[derive(Default)]
pub struct Said {
    pub uri: Option<String>,
    pub client_came: bool,
    pub roster: Option<Roster>,
    pub device: Option<Device>,
    pub methods: Option<Methods>,
    step: Option<String>,
    dying: bool,
    verdict: Option<Result<String, String>>,
}

#[derive(PartialEq)]
pub enum State {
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

impl Process {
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
        let (child, notes) = start().context("cannot start a worker process")?;
        let is_responder = matches!(job.role, Role::Responder);
        Ok(Self { is_responder, child, notes, line: Vec::new(), status: None, said: Said::default() })
    }

    pub fn tell(&self, roster: &Roster) {
        // If it has ended, its state says how.
        let _ = job::write_line(self.notes.get_ref(), roster);
    }

    /// Takes its notes, and says how it stands.
    pub fn poll(&mut self) -> State {
        // In this order, an end is never seen without the notes that came before it.
        self.status = self.child.try_wait().ok().flatten();
        while self.notes.read_until(b'\n', &mut self.line).is_ok() && self.line.ends_with(b"\n") {
            if let Ok(note) = serde_json::from_slice(&std::mem::take(&mut self.line)) {
                self.said.take(note);
            }
        }
        let whose = if self.is_responder { "in a responding peer, " } else { "" };
        match (&self.said.verdict, self.status) {
            (Some(Err(cause)), _) => State::Failed(format!("{whose}{cause}")),
            (_, None) => State::Running,
            (Some(Ok(seen)), Some(status)) if status.success() => State::Passed(seen.clone()),
            (_, Some(status)) if self.said.dying && status.signal() == Some(Signal::KILL.as_raw()) => {
                State::Passed("killed".into())
            }
            (_, Some(status)) => State::Crashed(format!("{whose}the process crashed with {status}")),
        }
    }

    /// Waits for something that it is to say, or returns why that did not come.
    pub fn await_note<T>(&mut self, limit: Duration, find: impl Fn(&Said) -> Option<T>) -> Result<T, String> {
        wait_until(Instant::now() + limit, || self.poll() != State::Running || find(&self.said).is_some());
        find(&self.said).ok_or_else(|| match self.poll() {
            State::Failed(cause) | State::Crashed(cause) => self.at_step(&cause),
            State::Running | State::Passed(_) => self.at_step(TIMED_OUT),
        })
    }

    pub fn has_ended(&self) -> bool {
        self.status.is_some()
    }

    /// Puts what it was doing before the cause of a failure.
    pub fn at_step(&self, cause: &str) -> String {
        format!("{}: {cause}", self.said.step.as_deref().unwrap_or("starting"))
    }
}

impl Said {
    fn take(&mut self, note: Note) {
        match note {
            Note::Step(step) => self.step = Some(step),
            Note::Listening(uri) => self.uri = Some(uri),
            Note::ClientCame => self.client_came = true,
            Note::Roster(roster) => self.roster = Some(roster),
            Note::Device(device) => self.device = Some(device),
            Note::Methods(methods) => self.methods = Some(methods),
            Note::Dying => self.dying = true,
            Note::Finished(seen) => self.verdict = Some(Ok(seen)),
            Note::Failed(cause) => self.verdict = Some(Err(cause)),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // An error means that it has already ended.
        let _ = self.child.kill();
        wait_until(Instant::now() + REAPING, || self.child.try_wait().is_ok_and(|status| status.is_some()));
        // A killed endpoint leaves its socket file.
        if let (Some(path), None) =
            (self.said.uri.as_deref().and_then(place::socket_file), self.status.and_then(|status| status.code()))
        {
            let _ = std::fs::remove_file(path);
        }
    }
}
