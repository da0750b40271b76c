//! What the supervisor and its workers tell each other, as lines of JSON on the worker's standard input.

use std::ffi::OsString;
use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use super::place::Place;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Check {
    Messages,
    Rma,
    KilledPeer,
    Deregistration,
}

impl Check {
    pub const ALL: [Self; 4] = [Self::Messages, Self::Rma, Self::KilledPeer, Self::Deregistration];

    pub fn name(self) -> &'static str {
        match self {
            Self::Messages => "messages",
            Self::Rma => "rma",
            Self::KilledPeer => "killed-peer",
            Self::Deregistration => "deregistration",
        }
    }

    pub fn responders(self) -> usize {
        if self == Self::KilledPeer { 2 } else { 1 }
    }
}

/// The URI of each responder, or why it has none, in the order of the checks.
pub type ResponderUris = Vec<Result<String, String>>;

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub place: Place,
    pub key_file: Option<OsString>,
    pub role: WorkerRole,
}

#[derive(Serialize, Deserialize)]
pub enum WorkerRole {
    /// Only describes its device.
    LocalOpener,
    /// Waits for a client, and passes it the roster that the supervisor then sends.
    ServerOpener,
    /// Gets the roster from this server.
    ClientOpener(String),
    Responder,
    /// Runs a check against the responders at these URIs.
    Driver(Check, Vec<String>),
}

/// What a worker says.
#[derive(Serialize, Deserialize)]
pub enum Update {
    /// What it is about to do, so that a hang or a crash can be placed.
    Step(String),
    Listening(String),
    ClientCame,
    ResponderUris(ResponderUris),
    Device(Device),
    Methods(Methods),
    /// It is about to send itself `SIGKILL`.
    Dying,
    /// What it saw. It has passed if it also exits cleanly.
    Finished(String),
    Failed(String),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Device {
    pub transport: Option<String>,
    pub provider: Option<String>,
    pub device: Option<String>,
    pub libfabric: Option<String>,
    pub capabilities: Option<Vec<String>>,
}

/// How one kind of transfer moved.
#[derive(Clone, Serialize, Deserialize)]
pub struct Method {
    pub ours: String,
    pub theirs: String,
    pub shape: String,
    pub write: Option<String>,
    pub read: Option<String>,
}

pub type Methods = Vec<Method>;

pub fn write_line(mut output: impl Write, value: &impl Serialize) -> io::Result<()> {
    output.write_all((serde_json::to_string(value)? + "\n").as_bytes())
}
