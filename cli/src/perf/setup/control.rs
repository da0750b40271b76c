//! The control connection, on which the two sides agree on runs and tell each other of failure.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use fabricci::{Attribute, Builder, Connection, Endpoint, OwnedEvent, Transport};
use serde::{Deserialize, Serialize};

use crate::perf::plan::Plan;

/// The connect payload. It changes whenever the notes or the course of a run do, so that a server refuses what it
/// would misread.
const GREETING: &str = "fabricci perf 2";
const BUSY: &[u8] = b"the server is busy with another client";
const KEEPALIVE: Duration = Duration::from_secs(30);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlMessage {
    /// The client asks for a run.
    Run(Plan),
    /// The server gives a URI for each thread.
    Ready(Vec<String>),
    /// In place of `Ready`: the endpoints are at the addresses that follow the one that the client dialled.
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
        endpoint.connect(uri, GREETING.as_bytes(), Attribute::ReliableOrdered, 0, None)?;
        loop {
            match endpoint.wait_event() {
                OwnedEvent::Connect { result, .. } => {
                    return Ok(Self { connection: result?, endpoint, over: Cell::new(false) });
                }
                OwnedEvent::DeviceFailed { error, .. } => bail!(error),
                _ => {}
            }
        }
    }

    /// Waits for a client, and turns anyone else away.
    pub fn accept(endpoint: Endpoint) -> Result<Self> {
        let mut taken = false;
        loop {
            match endpoint.wait_event() {
                OwnedEvent::ConnectRequest(request) if request.payload() != GREETING.as_bytes() => {
                    request.reject_with(format!("this server speaks only {GREETING}").as_bytes())?;
                }
                OwnedEvent::ConnectRequest(request) if taken => request.reject_with(BUSY)?,
                OwnedEvent::ConnectRequest(request) => {
                    taken = true;
                    request.accept(0);
                }
                OwnedEvent::Accept { result: Ok(connection), .. } => {
                    return Ok(Self { endpoint, connection, over: Cell::new(false) });
                }
                OwnedEvent::Accept { .. } => taken = false,
                OwnedEvent::DeviceFailed { error, .. } => bail!(error),
                _ => {}
            }
        }
    }

    /// What another thread wakes to end a [`listen`](Self::listen).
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
        self.connection
            .send_blocking(&serde_json::to_vec(&ControlMessage::Goodbye)?)
            .context("cannot write to the peer")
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
                    anyhow!("the peer failed: {}", cause.replace(char::is_control, " "))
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
