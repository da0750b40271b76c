//! Builds libcci and C programs, and runs them on loopback devices.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, process};

pub const TRANSPORTS: [&str; 2] = ["sm", "tcp"];

/// The directory of libcci. `cargo test` builds no C library, so this does, in the tests' own profile.
pub static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let executable = env::current_exe().unwrap();
    let directory = executable.ancestors().nth(2).unwrap();
    let profile = directory.file_name().unwrap().to_str().unwrap().replace("debug", "dev");
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--profile", &profile, "--manifest-path"]).arg(source("Cargo.toml"));
    succeed(cargo.arg("--target-dir").arg(directory.parent().unwrap()));
    directory.into()
});

pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Runs a command that must exit with 0.
pub fn output(command: &mut Command) -> Output {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
    output
}

/// Like `output`, giving what it printed.
pub fn succeed(command: &mut Command) -> String {
    String::from_utf8(output(command).stdout).unwrap()
}

/// Whether a command works here. If not, the test is skipped loudly, or under `CI=true` fails.
pub fn available(words: &[&str]) -> bool {
    let works = Command::new(words[0]).args(&words[1..]).output().is_ok_and(|output| output.status.success());
    if !works {
        assert!(env::var("CI").as_deref() != Ok("true"), "CI needs `{}` to work", words.join(" "));
        // The test harness would swallow an `eprintln!`.
        io::stderr().write_all(format!("SKIPPED: `{}` does not work here\n", words.join(" ")).as_bytes()).unwrap();
    }
    works
}

/// A directory that goes when the test ends.
pub struct Scratch(pub PathBuf);

impl Scratch {
    pub fn new() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("cci-{}-{}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        fs::create_dir_all(&path).unwrap();
        Self(path)
    }

    /// Compiles and links with `compiler`, which may include flags.
    pub fn compile(&self, compiler: &str, file: &str, statically: bool) -> PathBuf {
        let program = self.0.join(Path::new(file).file_stem().unwrap());
        let mut words = compiler.split(' ');
        let mut command = Command::new(words.next().unwrap());
        command.args(words).args(["-Wall", "-Wextra", "-Werror", "-gdwarf-4", "-O1", "-I"]).arg(source("include"));
        command.arg(source(file)).arg("-o").arg(&program).arg("-L").arg(&*BUILT);
        succeed(command.args([if statically { "-l:libcci.a" } else { "-lcci" }, "-lpthread", "-ldl", "-lm"]));
        program
    }

    /// A command that finds libcci, and that the caller's CCI settings do not reach.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let others = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let path = env::join_paths([BUILT.clone()].into_iter().chain(env::split_paths(&others))).unwrap();
        let mut command = Command::new(program.as_ref());
        command.env("LD_LIBRARY_PATH", path).current_dir(&self.0);
        for name in ["CCI_CONFIG", "CCI_CTP", "CCI_DEBUG", "CCI_RMA_RIGHTS"] {
            command.env_remove(name);
        }
        command
    }

    pub fn configured(&self, program: impl AsRef<Path>, configuration: &str) -> Command {
        fs::write(self.0.join("cci.ini"), configuration).unwrap();
        let mut command = self.command(program);
        command.env("CCI_CONFIG", "cci.ini");
        command
    }

    /// A command whose one device is `transport` on the loopback interface.
    pub fn on(&self, transport: &str, program: impl AsRef<Path>) -> Command {
        self.configured(program, &format!("[under test]\ntransport = {transport}\ncolour = Blue\nip = 127.0.0.1\n"))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
