//! The control connection, on which the two sides agree on runs and tell each other of failure.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use fabricci::{Builder, Connection, Endpoint, OwnedEvent, Transport};
use serde::{Deserialize, Serialize};

use crate::common::greeting;
use crate::common::output::printable;
use crate::perf::plan::Plan;

/// The connect payload. Its number changes whenever the control messages or the steps of a run do.
const GREETING: &str = "fabricci perf 2";
const BUSY: &[u8] = b"the server is busy with another client";
/// Shorter gives up on a peer that is only starved of CPU, and longer is slower to notice one that is frozen.
const KEEPALIVE: Duration = Duration::from_secs(30);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlMessage {
    /// The client asks for a run.
    Run(Plan),
    /// The server gives a URI for each thread.
    Ready(Vec<String>),
    /// In place of `Ready`: the client is to derive the URIs from the one that it dialled, with `uri::following`.
    Following,
    /// All threads of one side have finished.
    Done {
        private_bytes: Option<u64>,
    },
    Failed(String),
    Goodbye,
}

pub struct Control {
    endpoint: Endpoint,
    connection: Connection,
    /// Whether the peer has failed, left or been told of our failure, so that there is no more to say.
    over: Cell<bool>,
}

/// The settings of a control endpoint: it must take no CPU from a run.
pub fn settings() -> Builder {
    Endpoint::builder().spin(Duration::ZERO).keepalive(Some(KEEPALIVE))
}

impl Control {
    pub fn connect(endpoint: Endpoint, uri: &str) -> Result<Self> {
        Ok(Self { connection: greeting::connect(&endpoint, uri, GREETING)?, endpoint, over: Cell::new(false) })
    }

    /// Waits for a client, and turns anyone else away.
    pub fn accept(endpoint: Endpoint) -> Result<Self> {
        let mut taken = false;
        loop {
            match greeting::next_server_event(&endpoint, GREETING)? {
                OwnedEvent::ConnectRequest(request) if taken => request.reject_with(BUSY)?,
                OwnedEvent::ConnectRequest(request) => {
                    taken = true;
                    request.accept(0);
                }
                OwnedEvent::Accept { result: Ok(connection), .. } => {
                    return Ok(Self { endpoint, connection, over: Cell::new(false) });
                }
                OwnedEvent::Accept { .. } => taken = false,
                _ => {}
            }
        }
    }

    /// Another thread can wake this endpoint to end a [`listen`](Self::listen).
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub fn transport(&self) -> Transport {
        self.connection.transport()
    }

    pub fn send(&self, message: &ControlMessage) -> Result<()> {
        self.connection.send_silent(&serde_json::to_vec(message)?, 0).context("cannot write to the peer")
    }

    pub fn say_goodbye(&self) -> Result<()> {
        let goodbye = serde_json::to_vec(&ControlMessage::Goodbye)?;
        self.connection.send_blocking(&goodbye).context("cannot write to the peer")
    }

    pub fn receive(&self) -> Result<ControlMessage> {
        loop {
            if let Some(message) = self.listen(KEEPALIVE)? {
                return Ok(message);
            }
        }
    }

    /// Takes one event, within `timeout`. The peer's failure or death is an error.
    pub fn listen(&self, timeout: Duration) -> Result<Option<ControlMessage>> {
        let failure = match self.endpoint.wait_event_timeout(timeout) {
            Some(OwnedEvent::Recv { data, .. }) => match serde_json::from_slice(&data) {
                Ok(ControlMessage::Failed(cause)) => {
                    anyhow!("the peer failed: {}", printable(&cause))
                }
                message => return message.map(Some).context("cannot read the peer's message"),
            },
            Some(OwnedEvent::ConnectRequest(request)) => return Ok(request.reject_with(BUSY).map(|()| None)?),
            Some(OwnedEvent::Disconnected { reason, .. }) => anyhow!(reason),
            Some(OwnedEvent::KeepaliveTimedOut { .. }) => anyhow!("the peer has been silent for {KEEPALIVE:?}"),
            Some(OwnedEvent::DeviceFailed { error, .. }) => anyhow!(error),
            _ => return Ok(None),
        };
        self.over.set(true);
        Err(failure)
    }

    /// Runs `work`, and tells the peer if it fails.
    pub fn reporting_failure<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work().inspect_err(|error| {
            if !self.over.replace(true) {
                let message = ControlMessage::Failed(format!("{error:#}").chars().take(1000).collect());
                // A peer that does not get this learns from the end of the connection.
                let _ = self.connection.set_send_timeout(Some(Duration::from_secs(2)));
                let _ = serde_json::to_vec(&message).map(|bytes| self.connection.send_blocking(&bytes));
            }
        })
    }
}
