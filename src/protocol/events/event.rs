//! What the protocol tells the layer above.

use crate::error::{DisconnectReason, Error};
use crate::memory::Slot;
use crate::protocol::ids::{ConnId, Fault};
use crate::protocol::open::peer::PeerRequest;

/// An event of a connection, other than a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum ConnectionEvent {
    #[default]
    Sent,
    SendFailed(Fault),
    Connected,
    Accepted,
    Writable,
    KeepaliveTimedOut,
    Disconnected(DisconnectReason),
    /// In the place of that, if the reader has had the end. The program does not see it.
    Finished,
}

/// An event of no open connection.
pub(crate) enum EndpointEvent {
    Request(Box<PeerRequest>),
    ConnectFailed(u64, Box<Error>),
    AcceptFailed(u64),
    Wake(u64),
    DeviceFailed(Box<Error>),
    /// An event that the layer above took and could not deliver, in the form that it gave it.
    Returned(Box<dyn std::any::Any + Send>),
}

/// An event, whose connection is named by a `C`.
pub(crate) enum NextEvent<C = ConnId> {
    Recv(C, Slot),
    /// With the context of its operation, if it has one.
    Connection(C, ConnectionEvent, u64),
    Endpoint(EndpointEvent),
}
