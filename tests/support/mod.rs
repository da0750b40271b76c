//! What the test suites share: the links under test, child processes, and waiting for events.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `FABRICCI_TEST_URIS` | the URIs to bind, separated by commas; by default `sm://,tcp://127.0.0.1:0` |
//! | `FABRICCI_LONG=1` | run the fault tests at full size |
//! | `FABRICCI_SLOWDOWN` | how many times longer an emulated machine may take |
//! | `FABRICCI_SEED` | the seed of every random choice |
//! | `CI=true` | a test that cannot run on this machine fails instead of being skipped |
#![allow(dead_code, unused_imports, reason = "each test binary uses a part of this module")]

mod churn;
mod echo;
mod events;
mod memory;
mod pattern;
mod process;
mod relay;
pub mod system;

use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError};
pub use std::time::{Duration, Instant};
use std::{env, io, thread};

pub use churn::{connect_and_disconnect, repeat_during};
pub use echo::{Echo, Remote, Server, round_trip, serve, settle};
pub use events::{Expect, Pair, fill};
pub use fabricci::{
    Access, Attribute, Builder, Completion, Connection, DisconnectReason, Endpoint, Error, Event, OwnedEvent, Progress,
    Region, RemoteHandle, Rma, RmaFault, Transport,
};
pub use memory::{Kind, Memory, write_and_read_back};
pub use pattern::{Random, message, number_of, pattern};
pub use process::{Parent, Process, die_with_parent};
pub use relay::{Cap, CappedNetwork, Line, RelayedFlow};

/// How long a test waits for something that must happen. It is shorter than the default timeouts, so they
/// never rescue a test.
pub const PATIENCE: Duration = Duration::from_secs(20);
/// How long a test watches for something that must not happen.
pub const QUIET: Duration = ms(100);
pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// The URIs to bind.
pub fn links() -> Vec<String> {
    let list = env::var("FABRICCI_TEST_URIS").unwrap_or_else(|_| "sm://,tcp://127.0.0.1:0".into());
    list.split(',').map(|uri| uri.trim().to_owned()).collect()
}

pub fn transport(link: &str) -> Transport {
    link.split_once("://").expect("a link is a URI").0.parse().unwrap()
}

/// The libfabric provider of an `ofi` or `verbs` link.
pub fn provider(link: &str) -> Option<&str> {
    let named = link.strip_prefix("ofi://").and_then(|rest| rest.split('/').next());
    named.or(link.starts_with("verbs:").then_some("verbs"))
}

/// The `HOST:PORT` of a URI whose listener is a TCP socket.
pub fn tcp_address(uri: &str) -> Option<&str> {
    uri.strip_prefix("tcp://").or_else(|| uri.strip_prefix("sock://"))
}

pub fn is_long() -> bool {
    env::var("FABRICCI_LONG").is_ok_and(|value| value == "1")
}

pub fn slowdown() -> u32 {
    env::var("FABRICCI_SLOWDOWN").map_or(1, |text| text.parse().unwrap())
}

/// Picks the size of a test's short or long form.
pub fn size<T>(short: T, long: T) -> T {
    if is_long() { long } else { short }
}

/// Prints a long form's measurements, past the harness's capture.
pub fn figure(link: &str, text: impl AsRef<str>) {
    if is_long() {
        announce(&format!("FIGURE {link} {}", text.as_ref()));
    }
}

/// Says loudly that a test cannot run here.
pub fn skip(why: &str) {
    assert!(env::var("CI").as_deref() != Ok("true"), "cannot run this test: {why}");
    announce(&format!("SKIPPED: {why}"));
}

pub fn announce(line: &str) {
    io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

fn time_limit() -> Duration {
    Duration::from_secs(size(180, 24 * 3600)) * slowdown()
}

/// Runs `test` on each link, and names those on which it fails or hangs.
#[track_caller]
pub fn each_link(test: fn(&str)) {
    on_links(|link| {
        // One process can open only so many of its endpoints.
        if provider(link) == Some("psm3") {
            return Process::spawn(link, test).outcome(time_limit());
        }
        let (done, outcome) = mpsc::channel();
        let name = format!("{} on {link}", thread::current().name().unwrap_or_default());
        let link = link.to_owned();
        let run = move || {
            test(&link);
            done.send(()).ok();
        };
        thread::Builder::new().name(name).spawn(run).unwrap();
        outcome.recv_timeout(time_limit()).map_err(|error| match error {
            RecvTimeoutError::Timeout => "hung".into(),
            RecvTimeoutError::Disconnected => "panicked".into(),
        })
    });
}

/// Like [`each_link`], in a process of its own: for tests that measure or change the whole process.
#[track_caller]
pub fn each_link_alone(test: fn(&str)) {
    on_links(|link| Process::spawn(link, test).outcome(time_limit()));
}

/// Runs `test` once, in a process of its own.
#[track_caller]
pub fn alone(test: fn(&str)) {
    Process::spawn("", test).outcome(time_limit()).unwrap();
}

#[track_caller]
fn on_links(run: impl Fn(&str) -> Result<(), String>) {
    let failure = |link: &String| run(link).err().map(|how| format!("{link} ({how})"));
    let failures: Vec<_> = links().iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "failed on {}", failures.join(" and "));
}

/// Waits for a state that no event announces.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(ms(1));
    }
}

/// Checks that a timer neither fired early nor much too late. The slack is for a loaded machine.
#[track_caller]
pub fn assert_on_time(start: Instant, timeout: Duration) -> Duration {
    let took = start.elapsed();
    assert!(took >= timeout.mul_f64(0.9), "a timer of {timeout:?} fired after only {took:?}");
    assert!(took < 2 * timeout + ms(2000), "a timer of {timeout:?} fired after {took:?}");
    took
}

/// Checks that an error's text names its cause.
#[track_caller]
pub fn assert_names(error: &Error, cause: &str) {
    assert!(error.to_string().contains(cause), "{:?} does not mention {cause:?}", error.to_string());
}

/// Checks a value against a pattern, and shows the value if it does not match.
#[macro_export]
macro_rules! assert_is {
    ($value:expr, $pattern:pat $(if $guard:expr)?) => {
        match $value {
            $pattern $(if $guard)? => {}
            ref other => panic!("expected {}, got {other:?}", stringify!($pattern $(if $guard)?)),
        }
    };
}
