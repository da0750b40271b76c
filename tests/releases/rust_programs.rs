//! The examples of each release, and the program in its README, run on today's library.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::LOCAL_URIS;
use crate::history::{CHECKOUT, Release, each_release_with, git, released_commits};
use crate::programs::{Running, start};
use crate::support::{Endpoint, Expect, MIB, pattern, transport};
use crate::todays_build::compile_rust;

/// Checks an example that is built, on one address.
type Check = fn(&Example, &str);

/// Makes a test for each example, and lists their names.
macro_rules! examples {
    ($($name:ident: $check:expr,)*) => {
        const CHECKED_EXAMPLES: &[&str] = &[$(stringify!($name)),*];

        mod the_example_still_works {
            use super::*;
            $(#[test]
            fn $name() {
                check_example(stringify!($name), $check);
            })*
        }
    };
}

examples! {
    all_to_all: exchanges_blocks_between_ranks,
    async_server: echoes,
    cache_pages: fills_the_pools_pages,
    echo_client: prints_each_reply,
    echo_server: echoes,
    file_copy: delivers_the_same_bytes,
    gpu_pages: moves_pages_on_the_stand_in_driver,
    keyed_client: reaches_a_server_with_its_key,
    object_store: returns_values_of_every_size,
    pingpong: prints_a_row_for_each_size,
    workers: answers_in_order,
}

#[test]
fn every_released_example_has_a_check() {
    for commit in released_commits() {
        for file in git(&["ls-tree", "--name-only", &format!("{commit}:examples")]).unwrap().lines() {
            assert!(CHECKED_EXAMPLES.contains(&file.trim_end_matches(".rs")), "{file} of {commit} has no check");
        }
    }
}

#[test]
fn the_readmes_program_gets_its_pong() {
    each_release_with(&["README.md"], |release| {
        let source = release.excerpt("README.md", "```rust\n", "```");
        let bind = |uri: &str| format!("bind({uri:?})");
        assert!(source.contains(&bind("sm://")), "{source}");
        for uri in LOCAL_URIS {
            release.write("readme.rs", source.replace(&bind("sm://"), &bind(uri)));
            assert_eq!(start(&mut Command::new(compile_rust(release, "readme.rs"))).succeeds(), ["pong"], "on {uri}");
        }
    });
}

struct Example<'a> {
    release: &'a Release,
    program: PathBuf,
}

impl Example<'_> {
    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.args(arguments).current_dir(&self.release.folder);
        command
    }

    fn run(&self, arguments: &[&str]) -> Running {
        start(&mut self.command(arguments))
    }
}

fn check_example(name: &str, check: Check) {
    let source = format!("examples/{name}.rs");
    each_release_with(&[&source], |release| {
        let example = Example { release, program: compile_rust(release, &source) };
        for bind in LOCAL_URIS {
            println!("on {bind}");
            check(&example, bind);
        }
    });
}

fn exchanges_blocks_between_ranks(example: &Example, bind: &str) {
    fs::create_dir_all(example.release.folder.join("uris")).unwrap();
    let ranks = ["0", "1", "2"].map(|rank| {
        let variables = [("SLURM_PROCID", rank), ("SLURM_NTASKS", "3")];
        start(example.command(&["uris", bind]).envs(variables))
    });
    for (rank, process) in ranks.into_iter().enumerate() {
        assert_eq!(process.succeeds(), [format!("rank {rank} of 3: 2 blocks of 65536 bytes arrived intact")]);
    }
}

fn echoes(example: &Example, bind: &str) {
    let mut server = example.run(&[bind]);
    let endpoint = Endpoint::bind(bind).unwrap();
    let connection = endpoint.reach(&server.line());
    let message = pattern(1, 16_384);
    connection.send_silent(&message, 0).unwrap();
    assert_eq!(endpoint.received(), message);
}

fn fills_the_pools_pages(example: &Example, bind: &str) {
    let mut pool = example.run(&["pool", bind]);
    let uri = pool.line();
    // On a loaded machine the pool may take its pages back from a writer that is slow.
    let is_in_time = |_| example.run(&["write", &uri, "1"]).succeeds().is_empty();
    let attempts = 1 + (0..10).position(is_in_time).expect("the writer was always late");
    let outcomes: Vec<_> = (0..attempts).map(|_| pool.line()).collect();
    assert!(outcomes[attempts - 1].ends_with(": 512 of 512 pages"), "{outcomes:?}");
}

fn prints_each_reply(example: &Example, bind: &str) {
    let server = Endpoint::bind(bind).unwrap();
    let mut client = example.run(&[server.uri()]);
    let connection = server.admit();
    for (line, reply) in [("hello", "first"), ("grüße", "second")] {
        writeln!(client.child.stdin.as_mut().unwrap(), "{line}").unwrap();
        assert_eq!(server.received(), line.as_bytes());
        connection.send_silent(reply.as_bytes(), 0).unwrap();
    }
    assert_eq!(client.succeeds(), ["first", "second"]);
}

fn delivers_the_same_bytes(example: &Example, bind: &str) {
    let bytes = pattern(2, 5 * MIB + 17);
    let copy = example.release.write("source", &bytes).with_file_name("copy");
    let mut receiver = example.run(&["receive", "copy", bind]);
    let sender = example.run(&["send", "source", &receiver.line(), bind]);
    let summary = format!("{} bytes, CRC-32 {:08x}", bytes.len(), crc32fast::hash(&bytes));
    assert_eq!(sender.succeeds(), [format!("sent {summary}")]);
    assert_eq!(receiver.succeeds(), [format!("received {summary}")]);
    assert!(fs::read(&copy).unwrap() == bytes);
    fs::remove_file(copy).unwrap();
}

fn moves_pages_on_the_stand_in_driver(example: &Example, bind: &str) {
    let driver = example.release.folder.join("cuda");
    if !driver.exists() {
        start(Command::new(Path::new(CHECKOUT).join("tests/gpu/stand-in")).arg(&driver)).succeeds();
    }
    let lines = start(example.command(&[bind]).env("LD_LIBRARY_PATH", driver)).succeeds();
    assert_eq!(lines, ["4 pages went from cuda:0 to cuda:1"]);
}

fn reaches_a_server_with_its_key(example: &Example, bind: &str) {
    let server = Endpoint::builder().key("secret").bind(bind).unwrap();
    example.release.write("key", "secret\n");
    example.release.write("other-key", "guess\n");
    example.run(&[server.uri(), "other-key", "hello"]).fails_with("cannot authenticate");

    let client = example.run(&[server.uri(), "key", "hello"]);
    let connection = server.admit();
    assert_eq!(server.received(), b"hello");
    connection.send_silent(b"welcome", 0).unwrap();
    let lines = client.succeeds();
    assert!(lines[0].starts_with(&format!("welcome over {} from ", transport(bind))), "{lines:?}");
}

fn returns_values_of_every_size(example: &Example, bind: &str) {
    let mut server = example.run(&["serve", bind]);
    let lines = example.run(&["try", &server.line()]).succeeds();
    assert_eq!(lines, [100, 10_000, MIB, 64 * MIB].map(|len| format!("stored and fetched {len} bytes")));
}

fn prints_a_row_for_each_size(example: &Example, bind: &str) {
    let mut server = example.run(&["-s", "--bind", bind]);
    let uri = server.line();
    let sizes = |options: &[&str]| -> Vec<usize> {
        let lines = example.run(&[&["-h", &uri, "--bind", bind, "--rounds", "4"], options].concat()).succeeds();
        assert_eq!(lines[1], "Bytes\t\tLatency (one-way)\tThroughput");
        lines[2..].iter().map(|row| row.split_whitespace().next().unwrap().parse().unwrap()).collect()
    };
    let powers_of_two: Vec<_> = (0..=14).map(|exponent| 1 << exponent).collect();
    assert_eq!(sizes(&[]), [&[0], &powers_of_two[..]].concat());
    assert_eq!(sizes(&["-r", "16384"]), powers_of_two);
}

fn answers_in_order(example: &Example, bind: &str) {
    let mut server = example.run(&["serve", bind]);
    let lines = example.run(&["ask", &server.line(), bind]).succeeds();
    assert_eq!(lines, ["1000 replies in order, and the total is 500500"]);
}
