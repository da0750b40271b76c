//! A peer's request to connect, and the answers to it.

use std::fmt;
use std::sync::Arc;

use crate::encryption::Identity;
use crate::error::{Error, Result};
use crate::origin::Origin;
use crate::protocol::{Attribute, MAX_PAYLOAD, PeerRequest};
use crate::runtime::Shared;

/// A peer's request to connect. It may be kept, and answered from any thread. Dropping it rejects it.
pub struct ConnectRequest {
    /// `None` once answered.
    pub(super) shared: Option<Arc<Shared>>,
    pub(super) request: Box<PeerRequest>,
}

impl ConnectRequest {
    pub(crate) fn new(shared: Arc<Shared>, request: Box<PeerRequest>) -> Self {
        Self { shared: Some(shared), request }
    }

    /// The bytes that the peer gave to `connect`, 8-byte aligned.
    pub fn payload(&self) -> &[u8] {
        self.request.payload.bytes()
    }

    /// The kind of connection that the peer asks for.
    pub fn attribute(&self) -> Attribute {
        self.request.attribute
    }

    /// The URI of the peer's endpoint, as the peer states it.
    pub fn peer_uri(&self) -> &str {
        &self.request.uri
    }

    /// Where the request came from. Unlike [`peer_uri`](Self::peer_uri), the peer cannot choose it.
    pub fn origin(&self) -> Origin {
        self.request.origin
    }

    /// Who the peer's [certificate](crate::Builder::certificates) says that it is. With no certificates, or on a link other
    /// than `tcp`, there is none.
    pub fn peer_identity(&self) -> Option<&Identity> {
        self.request.identity.as_deref()
    }

    /// Accepts. An [`Accept`](crate::Event::Accept) event with `context` follows, and holds the connection.
    pub fn accept(mut self, context: u64) {
        if let Some(shared) = self.shared.take() {
            shared.if_open(|protocol| protocol.accept(self.request.id, context));
        }
    }

    /// Rejects. The peer's connect fails with [`Error::Rejected`].
    pub fn reject(self) {}

    /// Rejects, giving the peer a reason.
    ///
    /// # Errors
    /// [`Error::TooLarge`] for a reason over [`MAX_PAYLOAD`]. The request is then rejected without one.
    pub fn reject_with(mut self, reason: &[u8]) -> Result<()> {
        Error::check_size("reject reason", reason.len(), MAX_PAYLOAD)?;
        self.refuse(reason);
        Ok(())
    }

    fn refuse(&mut self, reason: &[u8]) {
        if let Some(shared) = self.shared.take() {
            shared.if_open(|protocol| protocol.reject(self.request.id, reason));
        }
    }
}

impl Drop for ConnectRequest {
    fn drop(&mut self) {
        self.refuse(&[]);
    }
}

/// It does not show the payload, which may be a secret.
impl fmt::Debug for ConnectRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectRequest")
            .field("peer_uri", &self.peer_uri())
            .field("attribute", &self.attribute())
            .field("payload_len", &self.payload().len())
            .finish()
    }
}
