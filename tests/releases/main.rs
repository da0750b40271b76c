//! What was written for a release still works on today's library: its programs, and the files that it read.
//!
//! The programs come from git history, at each commit in `commits.txt`. `test_python_programs.py` runs those in Python.

mod c_programs;
mod history;
mod older_peers;
#[allow(dead_code, reason = "it is a program of its own, and is here to be linted")]
#[path = "peer/program.rs"]
mod peer;
#[allow(dead_code, reason = "these tests use a part of it")]
#[path = "../programs/mod.rs"]
mod programs;
mod rust_programs;
mod stored_formats;
#[path = "../support/mod.rs"]
mod support;
mod todays_build;

/// The addresses on which the released programs run.
const LOCAL_URIS: [&str; 2] = ["sm://", "tcp://127.0.0.1:0"];
