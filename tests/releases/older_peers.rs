//! A peer of release 0.1 speaks an older protocol. A connect fails promptly in either role, and today's end says why.
//!
//! `FABRICCI_OLDER_PEER` may give the path of the built peer, for a machine that cannot build it.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, mpsc};
use std::{env, io, thread};

use crate::assert_is;
use crate::history::{CHECKOUT, is_in_history};
use crate::programs::{Running, start};
use crate::support::*;

/// The empty one stands for no key.
const KEYS: [&str; 2] = ["", "secret"];
const TODAYS_PAYLOAD: &[u8] = b"today";
const REFUSAL_LIMIT: Duration = Duration::from_secs(5);

static OLDER_PEER: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| env::var_os("FABRICCI_OLDER_PEER").map(PathBuf::from).or_else(build_older_peer));

fn build_older_peer() -> Option<PathBuf> {
    let commit = include_str!("peer/commit.txt").trim_end();
    if !is_in_history(commit) {
        return None;
    }
    let mut script = Command::new(Path::new(CHECKOUT).join("scripts/build-against"));
    let built = script.args([commit, "peer"]).stderr(Stdio::inherit()).output().unwrap();
    assert!(built.status.success(), "cannot build the peer against release {commit}");
    Some(String::from_utf8(built.stdout).unwrap().trim_end().into())
}

fn start_older_peer(arguments: &[&str]) -> Running {
    start(Command::new(OLDER_PEER.as_ref().unwrap()).args(arguments))
}

fn bind(link: &str, key: &str) -> Endpoint {
    let builder = Endpoint::builder();
    if key.is_empty() { builder } else { builder.key(key) }.bind(link).unwrap()
}

#[track_caller]
fn assert_prompt(began: Instant) {
    let took = began.elapsed();
    assert!(took < REFUSAL_LIMIT * slowdown(), "the connect failed only after {took:?}");
}

#[test]
fn a_connect_to_an_older_server_fails_and_says_to_upgrade() {
    if OLDER_PEER.is_none() {
        return;
    }
    each_link(|link| {
        for key in KEYS {
            println!("with the key {key:?}");
            let mut server = start_older_peer(&[link, key]);
            let (uri, client) = (server.line(), bind(link, key));
            let began = Instant::now();
            client.ask(&uri);
            let error = client.connected().expect_err("an older server accepted the connection");
            assert_prompt(began);
            // On tcp the two releases do not even share a framing, so they cannot exchange their versions.
            if transport(link) == Transport::Tcp {
                assert_is!(&error, Error::Unreachable { .. });
                assert_names(&error, "release 0.1");
                assert_names(&error, "upgrade");
            } else {
                assert_is!(&error, Error::Incompatible { ours, theirs, .. } if *ours == (3..=3) && *theirs.end() == 2);
                assert_names(&error, "upgrade the older end");
            }
        }
    });
}

/// Tells the parent its URI, and takes one message. It fails unless its first event is the request of today's client.
fn todays_server(link_and_key: &str) {
    let (link, key) = link_and_key.split_once(' ').unwrap();
    let endpoint = bind(link, key);
    Parent::tell(endpoint.uri());
    match endpoint.wait_event() {
        OwnedEvent::ConnectRequest(request) if request.payload() == TODAYS_PAYLOAD => request.accept(0),
        event => panic!("the older client raised an event: {event:?}"),
    }
    endpoint.accepted().unwrap();
    assert_eq!(endpoint.received(), b"hello");
}

#[test]
fn an_older_client_is_refused_with_a_warning_and_the_server_goes_on() {
    if OLDER_PEER.is_none() {
        return;
    }
    each_link(|link| {
        for key in KEYS {
            println!("with the key {key:?}");
            let (log, log_writer) = io::pipe().unwrap();
            let mut server = Process::spawn_with(&format!("{link} {key}"), todays_server, |command| {
                command.env("CCI_DEBUG", "1").stderr(log_writer)
            });
            let (sender, log_lines) = mpsc::channel();
            thread::spawn(move || {
                for line in BufReader::new(log).lines().map_while(Result::ok) {
                    println!("the server logs: {line}");
                    sender.send(line).ok();
                }
            });
            let uri = server.hear();

            let mut older_client = start_older_peer(&[link, key, &uri]);
            assert_eq!(older_client.line(), "connecting");
            let began = Instant::now();
            let outcome = older_client.line();
            assert!(outcome.starts_with("failed: "), "the older client says {outcome:?}");
            assert_prompt(began);
            older_client.succeeds();
            eventually("the server warns that the client needs an upgrade", || {
                log_lines.try_iter().any(|line| line.contains("WARN") && line.contains("upgrade"))
            });

            let client = bind(link, key);
            client.connect(&uri, TODAYS_PAYLOAD, Attribute::ReliableOrdered, 0, None).unwrap();
            client.connected().unwrap().send_silent(b"hello", 0).unwrap();
            server.finish();
        }
    });
}
