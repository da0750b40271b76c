//! What the supervisor and a worker tell each other: lines of JSON, both ways, on a socket that is the worker's stdin.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::common::output::write_json_line;
use crate::common::place::Place;
use crate::common::security::SecurityFlags;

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

/// What was seen, or the cause of the failure.
pub type Verdict = Result<String, String>;

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub place: Place,
    pub security: SecurityFlags,
    pub role: WorkerRole,
}

#[derive(Serialize, Deserialize)]
pub enum WorkerRole {
    /// Only describes its device.
    LocalOpener,
    /// Waits for a client, and sends it the [`ResponderUris`] that the supervisor then sends.
    ServerOpener,
    /// Gets the [`ResponderUris`] from this server.
    ClientOpener(String),
    Responder,
    /// Runs a check against the responders at these URIs.
    Driver(Check, Vec<String>),
}

/// What a worker tells the supervisor.
#[derive(Serialize, Deserialize)]
pub enum Update {
    /// What the worker is about to do, so that the report can say where it hung or crashed.
    Step(String),
    Listening(String),
    ClientCame,
    ResponderUris(ResponderUris),
    Device(DeviceDetails),
    Methods(Vec<Method>),
    /// The worker is about to send itself `SIGKILL`.
    Dying,
    /// A pass counts only if the worker then exits cleanly.
    Verdict(Verdict),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DeviceDetails {
    pub transport: Option<String>,
    pub provider: Option<String>,
    pub device: Option<String>,
    pub libfabric: Option<String>,
    pub capabilities: Option<Vec<String>>,
}

/// The RMA methods that were used for one shape of transfer, between two kinds of memory.
#[derive(Clone, Serialize, Deserialize)]
pub struct Method {
    pub ours: String,
    pub theirs: String,
    pub shape: String,
    pub write: Option<String>,
    pub read: Option<String>,
}

pub fn read_from_supervisor<T: serde::de::DeserializeOwned>() -> anyhow::Result<T> {
    Ok(serde_json::from_str(&io::stdin().lines().next().context("the supervisor has ended")??)?)
}

pub fn tell_supervisor(update: &Update) {
    // This fails only if the supervisor has ended, which kills this process.
    let _ = io::stdin().as_fd().try_clone_to_owned().and_then(|socket| write_json_line(File::from(socket), update));
}

pub fn step(what: impl Into<String>) {
    tell_supervisor(&Update::Step(what.into()));
}
