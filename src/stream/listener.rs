//! Accepting byte streams.

use std::sync::Arc;

use super::byte_stream::{STREAM_PAYLOAD, Stream};
use super::endpoint::{self, SharedEndpoint};
use crate::api::Endpoint;
use crate::error::{Error, Result};
use crate::protocol::Attribute;

/// Accepts [`Stream`]s, as a `TcpListener` does. A peer's connect succeeds before its stream is accepted, and up to
/// [`max_requests`](crate::Builder::max_requests) streams may wait.
///
/// It takes all of its endpoint's requests to connect, and rejects those that are not for a stream. Dropping it
/// [stops the listening](Endpoint::stop_listening) and resets the streams that wait. The accepted ones carry on.
#[derive(Debug)]
pub struct Listener {
    endpoint: SharedEndpoint,
}

impl Listener {
    /// Listens at `uri`, on an endpoint of its own. For a key or other settings, make a listener [from](From) an endpoint.
    pub fn bind(uri: &str) -> Result<Self> {
        endpoint::builder().bind(uri).map(Self::from)
    }

    /// The URI to give to [`Stream::connect`].
    pub fn uri(&self) -> &str {
        self.endpoint.uri()
    }

    /// Its endpoint, which has the counters.
    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.endpoint
    }

    /// Waits for the next stream. Dropping the future loses none.
    ///
    /// # Errors
    /// The endpoint has stopped listening, or its device has failed. No peer can cause an error.
    pub async fn accept(&self) -> Result<Stream> {
        loop {
            let request = self.endpoint.next_request().await?;
            if request.payload() != STREAM_PAYLOAD || request.attribute() != Attribute::ReliableOrdered {
                request.reject_with(b"this endpoint accepts only byte streams: use Stream::connect")?;
                continue;
            }
            match request.accept_inbox(0) {
                Err(Error::Disconnected) => {}
                accepted => return Ok(Stream::new(accepted?, self.endpoint.clone())),
            }
        }
    }
}

impl From<Arc<Endpoint>> for Listener {
    fn from(endpoint: Arc<Endpoint>) -> Self {
        // The first wait for a request takes requests out of the events.
        endpoint.request_readiness().is_ready();
        endpoint.shared().if_open(|protocol| protocol.welcome_streams(STREAM_PAYLOAD));
        if tokio::runtime::Handle::try_current().is_ok() {
            // If it fails, `accept` tries again and says why.
            let _ = endpoint.shared().join_runtime_if_manual();
        }
        Self { endpoint: endpoint.into() }
    }
}

impl From<Endpoint> for Listener {
    fn from(endpoint: Endpoint) -> Self {
        Arc::new(endpoint).into()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.endpoint.stop_listening();
        while let Ok(Some(request)) = self.endpoint.try_request() {
            request.reject();
        }
    }
}
