//! The C programs of each release, compiled with its own `cci.h`, run on today's libcci.

use std::path::PathBuf;
use std::process::Command;

use crate::LOCAL_URIS;
use crate::history::{Release, each_release_with};
use crate::programs::{Running, start};
use crate::support::*;
use crate::todays_build::{c_library_path, compile_c};

struct Program<'a> {
    release: &'a Release,
    path: PathBuf,
    /// The address that the program's peers bind.
    bind: &'a str,
    transport: &'a str,
}

impl Program<'_> {
    /// Starts it with one device, which is on loopback.
    fn run(&self, arguments: &[&str]) -> Running {
        self.run_with_settings("", arguments)
    }

    fn run_with_settings(&self, settings: &str, arguments: &[&str]) -> Running {
        let device = format!("[under test]\ntransport = {}\ncolour = Blue\nip = 127.0.0.1\n{settings}", self.transport);
        let mut command = Command::new(&self.path);
        command.args(arguments).env("LD_LIBRARY_PATH", c_library_path());
        command.env("CCI_CONFIG", self.release.write("cci.ini", device)).env_remove("CCI_CTP");
        start(command.env_remove("CCI_RMA_RIGHTS"))
    }
}

/// Compiles a file of `cci-compat`, and checks it on each transport.
fn check(file: &str, test: fn(&Program)) {
    let source = format!("cci-compat/{file}");
    each_release_with(&[&source, "cci-compat/include", "cci-compat/tests/c/support.h"], |release| {
        let path = compile_c(release, &source);
        for bind in LOCAL_URIS {
            println!("on {bind}");
            test(&Program { release, path: path.clone(), bind, transport: transport(bind).name() });
        }
    });
}

/// For a program that makes its own checks, and names each case on standard error.
fn passes_its_cases(program: &Program) {
    let ended = program.run(&[program.transport]).end();
    assert!(ended.status.success() && ended.errors.contains("passed in"), "{}: {}", ended.status, ended.errors);
}

#[test]
fn each_status_keeps_its_value_and_its_name() {
    check("tests/c/abi.c", |program| assert_eq!(program.run(&[]).succeeds(), [""; 0]));
}

#[test]
fn every_call_works() {
    check("tests/c/api.c", passes_its_cases);
}

#[test]
fn the_habits_of_real_programs_work() {
    check("tests/c/habits.c", passes_its_cases);
}

#[test]
fn peers_that_leave_die_freeze_or_never_poll_are_survived() {
    check("tests/c/faults.c", passes_its_cases);
}

#[test]
fn the_example_prints_its_reply() {
    check("examples/client.c", |program| {
        let server = Endpoint::bind(program.bind).unwrap();
        let client = program.run(&[server.uri(), "hello"]);
        let connection = server.admit();
        assert_eq!(server.received(), b"hello");
        connection.send_silent(b"welcome", 0).unwrap();
        assert_eq!(client.succeeds(), ["welcome"]);
    });
}

#[test]
fn the_benchmark_runs_each_test_to_its_end() {
    check("bench/perf.c", |program| {
        for test in ["send-lat", "send-rate", "write-bw", "read-bw"] {
            let mut server = program.run(&["server", program.transport]);
            let lines = program.run(&["client", program.transport, &server.line(), test, "64", "20"]).succeeds();
            assert!(lines[0].starts_with(&format!(r#"{{"test":"{test}","size":64,"latency_us":"#)), "{lines:?}");
            server.succeeds();
        }
    });
}

#[test]
fn the_configured_device_is_listed_and_is_the_default() {
    check("tests/c/devices.c", |program| {
        let (lines, name) = (program.run(&["open"]).succeeds(), program.transport);
        assert_eq!(lines[0], format!("under test {name} transport={name} colour=Blue ip=127.0.0.1"));
        assert!(lines[1].starts_with(program.bind.trim_end_matches('0')), "{lines:?}");
    });
}

#[test]
fn a_c_program_reads_and_writes_the_memory_of_a_rust_one() {
    check("tests/c/peer.c", |program| {
        let server = Endpoint::bind(program.bind).unwrap();
        let client = program.run(&[program.transport, server.uri()]);
        let connection = server.admit();
        let mut bytes = pattern(3, 4096);
        let region = server.adopt(bytes.clone(), Access::ReadWrite).unwrap();
        connection.send_silent(&region.handle().to_bytes(), 0).unwrap();

        let theirs = RemoteHandle::from_bytes(&server.received()).unwrap();
        let fetched = server.allocate(4096, Access::Local).unwrap();
        connection.read(Rma::new(&fetched, theirs, 4096).message(b"read yours"), Completion::Blocking).unwrap();
        bytes.reverse();
        assert_eq!(region.to_vec().unwrap(), bytes);
        assert_eq!(fetched.to_vec().unwrap(), bytes);
        client.succeeds();
    });
}

#[test]
fn a_configuration_gives_an_unchanged_program_its_key() {
    check("tests/c/visitor.c", |program| {
        let server = Endpoint::builder().key("secret").bind(program.bind).unwrap();
        assert_eq!(program.run(&[server.uri()]).succeeds(), ["CCI_ECONNREFUSED"]);

        program.release.write("key", "secret\n");
        let visitor = program.run_with_settings("key_file = key", &[server.uri()]);
        let from_visitor = server.admit();
        server.reach(from_visitor.peer_uri()).send_silent(b"bye", 0).unwrap();
        assert_eq!(visitor.succeeds(), ["CCI_SUCCESS"]);
    });
}
