//! The description of one transfer.

use std::sync::Arc;

use super::Region;
use crate::error::{Error, Result};
use crate::memory::Direction;
use crate::protocol::{RemoteHandle, RmaRequest};
use crate::runtime::Shared;

/// One transfer between a local region and a peer's, for [`write`](crate::Connection::write) or
/// [`read`](crate::Connection::read).
///
/// ```
/// use fabricci::{Access, Attribute, Completion, Endpoint, OwnedEvent, Rma};
///
/// let endpoint = Endpoint::bind("sm://")?;
/// endpoint.connect(endpoint.uri(), b"", Attribute::ReliableOrdered, 0, None)?;
/// let connection = loop {
///     match endpoint.wait_event() {
///         OwnedEvent::ConnectRequest(request) => request.accept(0),
///         OwnedEvent::Connect { result, .. } => break result?,
///         _ => {}
///     }
/// };
/// // The peer would allocate this, and send us `theirs.handle().to_bytes()`.
/// let theirs = endpoint.allocate(4096, Access::Write)?;
/// let ours = endpoint.allocate(5, Access::Local)?;
/// ours.copy_in(0, b"hello")?;
///
/// connection.write(Rma::new(&ours, theirs.handle(), 5).remote_offset(100), Completion::Blocking)?;
///
/// let mut arrived = [0; 5];
/// theirs.copy_out(100, &mut arrived)?;
/// assert_eq!(&arrived, b"hello");
/// # Ok::<_, fabricci::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "this only describes a transfer: give it to Connection::write or Connection::read"]
pub struct Rma<'a> {
    local: &'a Region,
    local_offset: usize,
    remote: RemoteHandle,
    remote_offset: u64,
    len: usize,
    message: Option<&'a [u8]>,
    fence: bool,
}

impl<'a> Rma<'a> {
    /// Describes a transfer of `len` bytes at the start of both regions.
    pub fn new(local: &'a Region, remote: RemoteHandle, len: usize) -> Self {
        Self { local, local_offset: 0, remote, remote_offset: 0, len, message: None, fence: false }
    }

    /// Where the range starts in the local region.
    pub fn local_offset(self, local_offset: usize) -> Self {
        Self { local_offset, ..self }
    }

    /// Where the range starts in the peer's region.
    pub fn remote_offset(self, remote_offset: u64) -> Self {
        Self { remote_offset, ..self }
    }

    /// A completion message, which the peer gets as a `Recv` once the bytes are in place, and never if the
    /// transfer fails. It is copied during the call.
    pub fn message(self, message: &'a [u8]) -> Self {
        Self { message: Some(message), ..self }
    }

    /// Starts this transfer, and later ones, only once all earlier RMA on the connection has completed. If one
    /// of those fails, and the program had not learnt so by this call, this one fails too.
    pub fn fence(self) -> Self {
        Self { fence: true, ..self }
    }

    pub(crate) fn request(self, direction: Direction, endpoint: &Arc<Shared>) -> Result<RmaRequest<'a>> {
        let Self { local, local_offset, remote, remote_offset, len, message, fence } = self;
        if !local.belongs_to(endpoint) {
            return Err(Error::invalid("the local region belongs to another endpoint"));
        }
        if len == 0 {
            return Err(Error::invalid("an RMA must move at least one byte"));
        }
        local.check_range(local_offset, len)?;
        Ok(RmaRequest { direction, local: local.memory(), local_offset, remote, remote_offset, len, message, fence })
    }
}
