//! Child processes: the test binary, run again with one function as its whole program.
#![allow(unsafe_code)]

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{self, Child, Command};
use std::{env, io, panic, thread};

use rustix::process::{Pid, Signal, WaitOptions};

use super::{Duration, Instant, PATIENCE, ms, slowdown};

const ROLE: &str = "FABRICCI_TEST_ROLE";

/// Runs before `main`, so a child has one thread, default signal actions and no output from the harness.
#[used]
#[unsafe(link_section = ".init_array")]
static ENTRY: extern "C" fn() = play_role;

/// Roles are named by their distance from this, which is the same in every run of one binary.
fn anchor() -> usize {
    &raw const ENTRY as usize
}

extern "C" fn play_role() {
    let Ok(role) = env::var(ROLE) else { return };
    let [parent, offset, argument] = role.splitn(3, ' ').collect::<Vec<_>>()[..] else { process::exit(2) };
    die_with_parent();
    if std::os::unix::process::parent_id().to_string() != parent {
        process::exit(2);
    }
    // SAFETY: nothing in this process owns a descriptor yet. libfabric opens sockets without close-on-exec,
    // and holding another test's would keep its connections open.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    // SAFETY: `Process::spawn_with` took the offset from a function of this type in this binary.
    let role: fn(&str) = unsafe { std::mem::transmute(anchor().wrapping_add(offset.parse().unwrap())) };
    process::exit(if panic::catch_unwind(|| role(argument)).is_ok() { 0 } else { 101 });
}

pub fn die_with_parent() {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
}

/// A child process, with a line-based channel to it. Dropping it kills it.
pub struct Process {
    child: Child,
    control: BufReader<UnixStream>,
}

impl Process {
    pub fn spawn(argument: &str, role: fn(&str)) -> Self {
        Self::spawn_with(argument, role, |command| command)
    }

    pub fn spawn_with(argument: &str, role: fn(&str), adjust: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(3 * PATIENCE * slowdown())).unwrap();
        let offset = (role as usize).wrapping_sub(anchor());
        let mut command = Command::new(env::current_exe().unwrap());
        command.env(ROLE, format!("{} {offset} {argument}", process::id())).stdin(OwnedFd::from(theirs));
        Self { child: adjust(&mut command).spawn().unwrap(), control: BufReader::new(ours) }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn tell(&self, line: &str) {
        self.control.get_ref().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn hear(&mut self) -> String {
        let mut line = String::new();
        self.control.read_line(&mut line).expect("the child said nothing in time");
        assert!(line.pop() == Some('\n'), "the child ended early: {:?}", self.outcome(PATIENCE));
        line
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Sends `SIGSTOP`, and waits until every thread has stopped.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        rustix::process::waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED).unwrap();
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    /// Sends `SIGKILL`, and waits for the end.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    #[track_caller]
    pub fn assert_alive(&mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "the child ended by itself");
    }

    /// Waits for a successful exit.
    #[track_caller]
    pub fn finish(mut self) {
        self.outcome(3 * PATIENCE * slowdown()).expect("the child failed");
    }

    pub fn outcome(&mut self, limit: Duration) -> Result<(), String> {
        let start = Instant::now();
        while start.elapsed() < limit {
            match self.child.try_wait().unwrap() {
                Some(status) if status.success() => return Ok(()),
                Some(status) => return Err(status.to_string()),
                None => thread::sleep((start.elapsed() / 16).clamp(ms(1), ms(100))),
            }
        }
        Err("hung".into())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A child's end of the channel.
pub struct Parent;

impl Parent {
    pub fn tell(line: &str) {
        assert_eq!(rustix::io::write(io::stdin(), format!("{line}\n").as_bytes()), Ok(line.len() + 1));
    }

    /// Waits for a line, with no limit: a child dies with its parent.
    pub fn hear() -> String {
        io::stdin().lines().next().unwrap_or_else(|| process::exit(2)).unwrap_or_else(|_| process::exit(2))
    }
}
