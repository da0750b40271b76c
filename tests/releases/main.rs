//! Each release talks to today's code, as two processes and in both roles.
//!
//! The program in `peer` is built into this test, and also against the library of each commit in `commits.txt`.
//! `FABRICCI_RELEASE_PEERS` may list the paths of those builds, for a machine that cannot make them.

#[allow(dead_code, reason = "these tests use a part of it")]
#[path = "../gpu/driver.rs"]
mod driver;
mod gpu;
mod keys;
mod peer;
#[path = "../support/mod.rs"]
mod support;
mod version_1;

use std::env;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use support::*;

const PREBUILT: &str = "FABRICCI_RELEASE_PEERS";
static RELEASED_PEERS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| match env::var_os(PREBUILT) {
    Some(paths) => env::split_paths(&paths).collect(),
    None => include_str!("commits.txt").lines().filter(|line| !line.starts_with('#')).filter_map(build).collect(),
});

fn build(commit: &str) -> Option<PathBuf> {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR"));
    let script = checkout.join("scripts/build-against");
    let found = Command::new("git").args(["cat-file", "-e", commit]).current_dir(checkout).output();
    if !script.exists() || !found.is_ok_and(|found| found.status.success()) {
        skip(&format!("talking to release {commit} needs a git checkout that has that commit"));
        return None;
    }
    let built = Command::new(script).args([commit, "peer"]).stderr(Stdio::inherit()).output().unwrap();
    assert!(built.status.success(), "cannot build the peer against release {commit}");
    Some(String::from_utf8(built.stdout).unwrap().trim_end().into())
}

/// Starts the peer at `release`, or else today's.
fn start(release: Option<&Path>, arguments: &str) -> Process {
    let Some(program) = release else { return Process::spawn(arguments, peer::run) };
    Process::spawn(&format!("{arguments}\n{}", program.display()), |text| {
        let (arguments, program) = text.split_once('\n').unwrap();
        panic!("cannot run {program}: {}", Command::new(program).arg(arguments).exec());
    })
}

/// Says how far a test had come, if it fails.
struct Situation {
    setting: String,
    step: String,
}

impl Drop for Situation {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("failed in {:?}, with {}", self.step, self.setting);
        }
    }
}

fn talk_in_both_roles(releases: &[PathBuf], link: &str, wait: &str) {
    for release in releases {
        for (serving, connecting) in [(Some(release.as_path()), None), (None, Some(release.as_path()))] {
            let role = if serving.is_some() { "server" } else { "client" };
            let mut situation =
                Situation { setting: format!("{link}, {wait}, {release:?} as {role}"), step: "start".into() };
            let mut server = start(serving, &format!("{link} {wait}"));
            let mut client = start(connecting, &format!("{link} {wait} {}", server.hear()));
            loop {
                match client.hear().as_str() {
                    peer::RESUME => server.tell(peer::RESUME),
                    peer::FINISHED => break,
                    step => situation.step = step.into(),
                }
            }
            situation.step = "the last close".into();
            client.finish();
            server.finish();
        }
    }
}

#[test]
fn a_release_and_todays_code_talk_while_both_spin() {
    LazyLock::force(&RELEASED_PEERS);
    each_link(|link| talk_in_both_roles(&RELEASED_PEERS, link, "spin"));
}

#[test]
fn a_release_and_todays_code_talk_while_both_sleep() {
    LazyLock::force(&RELEASED_PEERS);
    each_link(|link| talk_in_both_roles(&RELEASED_PEERS, link, "sleep"));
}

#[test]
fn default_endpoints_of_a_release_and_todays_code_talk_through_shared_memory() {
    if RELEASED_PEERS.is_empty() {
        return;
    }
    let test = |_: &str| {
        if system::private_network() {
            ["spin", "sleep"].into_iter().for_each(|wait| talk_in_both_roles(&RELEASED_PEERS, "default", wait));
        }
    };
    // The child takes the builds from here, since a build may need the network.
    let paths = env::join_paths(&*RELEASED_PEERS).unwrap();
    let mut child = Process::spawn_with("", test, |command| command.env(PREBUILT, paths));
    child.outcome(9 * PATIENCE).unwrap();
}
