//! Runs real programs under a deadline, and in network namespaces. The command's tests use this too.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const DEADLINE: Duration = Duration::from_secs(180);

/// A program with pipes on all three streams. Dropping it kills it.
pub struct Running {
    pub child: Child,
    lines: Receiver<String>,
    errors: Option<JoinHandle<String>>,
}

#[derive(Debug)]
pub struct Ended {
    pub status: ExitStatus,
    /// The output that was not taken by `line`.
    pub lines: Vec<String>,
    pub errors: String,
}

pub fn start(command: &mut Command) -> Running {
    let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = spawned.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    let (output, mut errors) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
    let (sender, lines) = channel();
    thread::spawn(move || BufReader::new(output).lines().try_for_each(|line| sender.send(line.unwrap())));
    let errors = thread::spawn(move || {
        let mut bytes = Vec::new();
        errors.read_to_end(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    });
    Running { child, lines, errors: Some(errors) }
}

impl Running {
    #[track_caller]
    pub fn line(&mut self) -> String {
        self.lines.recv_timeout(DEADLINE).unwrap_or_else(|error| {
            self.child.kill().unwrap();
            panic!("no line came ({error}): {}", self.errors.take().unwrap().join().unwrap())
        })
    }

    #[allow(dead_code, reason = "the command's tests have no use for it")]
    pub fn lines_so_far(&mut self) -> Vec<String> {
        self.lines.try_iter().collect()
    }

    /// Closes its input, and waits for it and for any child that shares its output.
    #[track_caller]
    pub fn end(mut self) -> Ended {
        drop(self.child.stdin.take());
        let mut lines = Vec::new();
        loop {
            match self.lines.recv_timeout(DEADLINE) {
                Ok(line) => lines.push(line),
                Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => panic!("the program did not end, after {lines:?}"),
            }
        }
        let errors = self.errors.take().unwrap();
        wait_until("the program's error stream is closed", || errors.is_finished());
        Ended { status: self.child.wait().unwrap(), lines, errors: errors.join().unwrap() }
    }

    #[track_caller]
    pub fn succeeds(self) -> Vec<String> {
        let ended = self.end();
        assert!(ended.status.success(), "{ended:?}");
        ended.lines
    }

    /// Checks that it exits with an error, and no panic, whose text has `cause`.
    #[track_caller]
    pub fn fails_with(self, cause: &str) -> String {
        let ended = self.end();
        assert!(matches!(ended.status.code(), Some(1 | 2)) && ended.errors.contains(cause), "{cause:?}: {ended:?}");
        ended.errors
    }

    /// Kills it, and checks that the children that it had end too.
    #[track_caller]
    pub fn kill_and_expect_no_orphan(mut self) {
        let pid = self.child.id().to_string();
        let processes = std::fs::read_dir("/proc").unwrap().flatten();
        let names = processes.map(|entry| entry.file_name().to_string_lossy().into_owned());
        let children: Vec<_> = names.filter(|name| status(name).get(1) == Some(&pid)).collect();
        assert!(!children.is_empty(), "it has no child");
        self.child.kill().unwrap();
        wait_until("the children end", || children.iter().all(|pid| status(pid).first().is_none_or(|s| s == "Z")));
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// A process's state, its parent and so on, or nothing if it is gone.
fn status(pid: &str) -> Vec<String> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").map_or(Vec::new(), |(_, fields)| fields.split(' ').map(Into::into).collect())
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Says that a test cannot run here. In CI that is a failure.
pub fn skip(why: &str) {
    assert!(std::env::var_os("CI").is_none_or(|value| value != "true"), "{why}");
    // Unlike `eprintln!`, this is not captured by the test harness.
    let line = format!("SKIPPED {}: {why}\n", thread::current().name().unwrap_or("a test"));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Whether libfabric can be loaded. If not, it reports a skip.
pub fn has_libfabric() -> bool {
    fabricci::libfabric().map_err(|error| skip(&format!("what needs libfabric: {error}"))).is_ok()
}

/// The addresses to listen on: shared memory and loopback.
pub fn local_uris() -> Vec<&'static str> {
    vec!["sm://", "tcp://127.0.0.1:0"]
}

/// A network namespace with only loopback, kept alive by a process that waits on its input.
pub struct Namespace(pub Running);

impl Namespace {
    /// Skips the test if the machine does not allow one.
    pub fn new() -> Option<Self> {
        let mut unshare = Command::new("unshare");
        if !rustix::process::geteuid().is_root() {
            unshare.arg("--map-root-user");
        }
        Self::start(unshare)
    }

    pub fn start(mut unshare: Command) -> Option<Self> {
        let holder = start(unshare.args(["--net", "sh", "-c", "ip link set lo up && echo up && exec cat"]));
        if holder.lines.recv_timeout(DEADLINE).is_err() {
            skip(&format!("cannot make a network namespace: {}", holder.end().errors));
            return None;
        }
        Some(Self(holder))
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.args(["--net", "--target", &self.0.child.id().to_string()]);
        if !rustix::process::geteuid().is_root() {
            nsenter.args(["--user", "--preserve-credentials"]);
        }
        nsenter.arg(program);
        nsenter
    }
}
