//! Awaiting events and operations under tokio.

use std::time::Duration;

use super::{Connection, Endpoint, OwnedEvent, Rma};
use crate::error::{Error, Result};
use crate::memory::Direction;
use crate::protocol::{Attribute, Id};
use crate::runtime::Shared;
use crate::uri::{self, Address, Parsed};

/// With the `tokio` feature. These must be awaited inside a tokio runtime whose I/O driver is enabled. Any
/// runtime will do, and several at once. An await makes the progress itself, so it ends whether or not anyone reads events.
///
/// Dropping the endpoint may block for the linger, so drop it in `spawn_blocking` if that matters.
impl Endpoint {
    /// Waits for the next event. Dropping the future loses none.
    ///
    /// ```
    /// # tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
    /// let endpoint = fabricci::Endpoint::bind("sm://")?;
    /// endpoint.wake(7)?;
    /// assert!(matches!(endpoint.next_event().await, fabricci::OwnedEvent::Wake { context: 7, .. }));
    /// # Ok::<_, std::io::Error>(()) })?;
    /// # Ok::<_, std::io::Error>(())
    /// ```
    #[inline]
    pub async fn next_event(&self) -> OwnedEvent {
        OwnedEvent::new(self.shared().next_event().await, self.shared())
    }

    /// Like [`connect`](Self::connect), but gives the outcome itself, with no `Connect` event. Dropping the future
    /// ends the attempt, or disconnects if it has just succeeded.
    pub async fn connect_async(
        &self,
        uri: &str,
        payload: &[u8],
        attribute: Attribute,
        context: u64,
        timeout: Option<Duration>,
    ) -> Result<Connection> {
        let address = match uri::parse(uri)? {
            Parsed::Address(address) => address,
            Parsed::Named(..) => {
                let uri = uri.to_owned();
                tokio::task::spawn_blocking(move || Address::resolve(&uri)).await.map_err(|_| Error::Closed)??
            }
        };
        let shared = self.shared();
        shared.begin_await().await?;
        let (ticket, id) = shared
            .enter()?
            .protocol
            .with_ticket(|protocol, report| protocol.connect(&address, payload, attribute, context, timeout, report))?;
        let unwanted = DisconnectOnDrop(shared, id);
        let outcome = shared.outcome(ticket).await;
        std::mem::forget(unwanted);
        self.connected(id, outcome)
    }
}

/// Ends a connection that the program will never hear of.
struct DisconnectOnDrop<'a>(&'a Shared, Id);

impl Drop for DisconnectOnDrop<'_> {
    fn drop(&mut self) {
        self.0.disconnect(self.1);
    }
}

/// With the `tokio` feature. Each of these waits while the connection is full, and gives the operation's outcome
/// itself, with no `Send` or `Writable` event.
///
/// An operation starts when its future is first polled. Dropping the future leaves it either not started or
/// running to its end unobserved.
impl Connection {
    /// Sends a message, and waits until it has arrived.
    pub async fn send_async(&self, data: &[u8]) -> Result<()> {
        let id = self.id();
        self.shared()
            .complete(id, data.len(), |protocol, report, full| protocol.send(id, &[data.into()], report, full))
            .await
    }

    /// Copies from a local region to the peer's, and waits until the bytes are in place.
    pub async fn write_async(&self, rma: Rma<'_>) -> Result<()> {
        self.rma_async(Direction::Write, rma).await
    }

    /// Copies from the peer's region to a local one, and waits until the bytes are in place.
    pub async fn read_async(&self, rma: Rma<'_>) -> Result<()> {
        self.rma_async(Direction::Read, rma).await
    }

    async fn rma_async(&self, direction: Direction, rma: Rma<'_>) -> Result<()> {
        let (request, id) = (rma.request(direction, self.shared())?, self.id());
        let len = request.message.map_or(0, <[u8]>::len);
        self.shared().complete(id, len, |protocol, report, full| protocol.rma(id, &request, report, full)).await
    }
}
