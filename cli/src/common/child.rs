//! Child processes that run this same program, and that never outlive their parent.

use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::process::{Signal, getppid, set_parent_process_death_signal};

/// The wait for a killed child, which may be stuck in a kernel driver. Longer delays our exit, and with shorter the
/// child may end after we do.
const KILL_TIMEOUT: Duration = Duration::from_millis(100);

/// A child process, which is killed on drop.
pub struct ChildProcess(Child);

impl ChildProcess {
    /// Starts `fabricci SUBCOMMAND --parent PID`. The child is expected to call [`die_with_parent`].
    pub fn start(subcommand: &str, configure: impl FnOnce(&mut Command) -> &mut Command) -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        configure(command.args([subcommand, "--parent", &std::process::id().to_string()])).spawn().map(Self)
    }

    /// Waits for the first line of the child's piped output.
    pub fn first_line(&mut self) -> Option<io::Result<String>> {
        BufReader::new(self.0.stdout.take()?).lines().next()
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().ok().flatten()
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        // An error means that the child has already ended.
        let _ = self.0.kill();
        wait_until(Instant::now() + KILL_TIMEOUT, || self.exit_status().is_some());
    }
}

/// Has the kernel kill this process when its parent, which has this `pid`, ends.
pub fn die_with_parent(pid: i32, parent_name: &str) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(getppid().is_some_and(|it| it.as_raw_nonzero().get() == pid), "the {parent_name} has already ended");
    Ok(())
}

/// Polls until `done` is true or the deadline has passed.
pub fn wait_until(deadline: Instant, mut done: impl FnMut() -> bool) {
    while !done() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
}
