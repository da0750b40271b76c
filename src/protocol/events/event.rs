//! What the protocol hands the runtime.

use crate::error::{DisconnectReason, Error};
use crate::memory::Slot;
use crate::protocol::ids::ConnId;
use crate::protocol::open::PeerRequest;
use crate::protocol::report::Fault;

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
    /// Stands in for `Disconnected` if an inbox has given out the end. The program does not see it.
    Finished,
}

/// An event of no open connection. The numbers are contexts.
pub(crate) enum EndpointEvent {
    Request(Box<PeerRequest>),
    ConnectFailed(u64, Box<Error>),
    AcceptFailed(u64),
    Wake(u64),
    DeviceFailed(Box<Error>),
    /// An event that the runtime took and could not deliver, in the form that the runtime gave it.
    Returned(Box<dyn std::any::Any + Send>),
}

/// Any event. Its connection is named by a `C`.
pub(crate) enum NextEvent<C = ConnId> {
    Recv(C, Slot),
    /// With the context of its operation, if it has one.
    Connection(C, ConnectionEvent, u64),
    Endpoint(EndpointEvent),
}

/// What the fast path to an event finds.
pub(crate) enum FastEvent {
    Recv(Slot),
    /// An operation has succeeded. This is its context.
    Sent(u64),
    /// No event waits.
    Nothing,
    /// Only the slow path can tell.
    Other,
}

/// What an inbox gives.
pub(crate) enum InboxItem {
    Message(Slot),
    /// There is no reason after our own `disconnect`.
    End(Option<DisconnectReason>),
}
