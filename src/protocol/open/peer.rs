//! What the handshake establishes about a peer.

use std::sync::Arc;

use crate::encryption::Identity;
use crate::error::Error;
use crate::link::Capabilities;
use crate::memory::Slot;
use crate::origin::Origin;
use crate::protocol::ids::ConnId;
use crate::protocol::settings::{Attribute, Settings};
use crate::uri::{Address, Transport};

/// What is fixed about an open connection.
#[derive(Clone, Debug)]
pub(crate) struct PeerInfo {
    pub(crate) context: u64,
    pub(crate) max_send_size: usize,
    pub(crate) attribute: Attribute,
    pub(crate) transport: Transport,
    pub(crate) uri: String,
    pub(crate) origin: Origin,
    pub(crate) is_encrypted: bool,
    pub(crate) identity: Option<Arc<Identity>>,
}

/// A peer's request to connect.
pub(crate) struct PeerRequest {
    pub(crate) id: ConnId,
    pub(crate) attribute: Attribute,
    pub(crate) uri: String,
    pub(crate) origin: Origin,
    pub(crate) identity: Option<Arc<Identity>>,
    pub(crate) payload: Slot,
}

impl PeerInfo {
    /// What is known before the handshake.
    pub(in crate::protocol) fn new(
        &Capabilities { transport, origin, .. }: &Capabilities,
        settings: &Settings,
    ) -> Self {
        let (max_send_size, attribute) = (settings.max_send_size, Attribute::ReliableOrdered);
        Self {
            context: 0,
            max_send_size,
            attribute,
            transport,
            uri: String::new(),
            origin,
            is_encrypted: false,
            identity: None,
        }
    }

    /// Notes who answered our connect. If a name has several addresses, the URI becomes the one that answered.
    pub(in crate::protocol) fn locate(&mut self, origin: Origin) {
        self.origin = origin;
        if let Origin::Address(socket) = origin {
            self.uri = Address::Socket(self.transport, socket).to_string();
        }
    }

    /// What to call the peer in an error or a log. One that only dials has no URI.
    pub(crate) fn name(&self) -> String {
        if self.uri.is_empty() { self.origin.to_string() } else { self.uri.clone() }
    }

    pub(in crate::protocol) fn unreachable(&self, reason: String) -> Error {
        Error::Unreachable { uri: self.uri.clone(), reason }
    }

    pub(super) fn unauthenticated(&self, reason: &str) -> Error {
        Error::Authentication { uri: self.uri.clone(), reason: reason.into() }
    }
}
