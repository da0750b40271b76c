//! Opening a control connection. Its connect payload, the *greeting*, names the subcommand and the version of its
//! messages, so that a server refuses a client that it would misread.

use anyhow::{Result, bail};
use fabricci::{Attribute, Connection, Endpoint, OwnedEvent};

pub fn connect(endpoint: &Endpoint, uri: &str, greeting: &str) -> Result<Connection> {
    Ok(endpoint.connect_blocking(uri, greeting.as_bytes(), Attribute::ReliableOrdered, 0, None)?)
}

/// Waits for a server's next event. Requests with another greeting are rejected, and a failed device is an error.
pub fn next_server_event(endpoint: &Endpoint, greeting: &str) -> Result<OwnedEvent> {
    loop {
        match endpoint.wait_event() {
            OwnedEvent::ConnectRequest(request) if request.payload() != greeting.as_bytes() => {
                request.reject_with(format!("this server speaks only {greeting}").as_bytes())?;
            }
            OwnedEvent::DeviceFailed { error, .. } => bail!(error),
            event => return Ok(event),
        }
    }
}
