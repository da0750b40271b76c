//! The handle to one connection: sends, RMA and its settings.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::io::IoSlice;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;

use super::Rma;
use crate::encryption::Identity;
use crate::error::{Error, Result};
use crate::memory::{Direction, Memory, Span};
use crate::origin::Origin;
use crate::protocol::{Attribute, ConnId, Counters, Holder, MAX_MESSAGE, NewOperation, Report, RmaMethod};
use crate::runtime::{Handle, Shared, TicketGuard};
use crate::uri::Transport;

/// How the caller learns that an operation has ended. A bare `u64` converts to `Event`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Completion {
    /// By a [`Send`](crate::Event::Send) event with this context.
    Event(u64),
    /// By such an event only if it fails.
    Silent(u64),
    /// By the call's result: the call waits. There is no event.
    Blocking,
}

impl Completion {
    /// Where the outcome goes, unless the call waits for it.
    #[inline]
    fn report(self) -> Option<Report> {
        match self {
            Self::Event(context) => Some(Report::event(context)),
            Self::Silent(context) => Some(Report::silent(context)),
            Self::Blocking => None,
        }
    }
}

impl From<u64> for Completion {
    #[inline]
    fn from(context: u64) -> Self {
        Self::Event(context)
    }
}

/// A cheap handle to a connection. Clones are equal, and dropping one closes nothing, unless the program could
/// never reach the connection again: see [`Inbox`](crate::Inbox).
///
/// Its hash never changes, so it is a sound map key, although clippy's `mutable_key_type` suspects otherwise. Keying by
/// [`context`](Self::context) avoids that lint.
#[derive(Clone)]
#[repr(transparent)]
pub struct Connection(pub(super) Handle);

impl Connection {
    #[inline(always)]
    #[allow(unsafe_code)]
    pub(super) fn from_ref(handle: &Handle) -> &Self {
        // SAFETY: the wrapper is transparent.
        unsafe { &*std::ptr::from_ref(handle).cast() }
    }

    #[inline(always)]
    pub(super) fn id(&self) -> ConnId {
        self.0.id()
    }

    #[inline(always)]
    pub(super) fn shared(&self) -> &Arc<Shared> {
        self.0.shared()
    }

    /// Sends a message. `data` is free again on return, and a [`Send`](crate::Event::Send) event with
    /// `context` follows.
    ///
    /// # Errors
    /// After an error nothing was sent and no event follows. The usual ones are [`Full`](crate::Error::Full),
    /// [`TooLarge`](crate::Error::TooLarge) and [`Disconnected`](crate::Error::Disconnected).
    #[inline]
    pub fn send(&self, data: &[u8], context: u64) -> Result<()> {
        self.send_slice(data, Completion::Event(context))
    }

    /// Like [`send`](Self::send), with an event only if it fails.
    #[inline]
    pub fn send_silent(&self, data: &[u8], context: u64) -> Result<()> {
        self.send_slice(data, Completion::Silent(context))
    }

    /// Like [`send`](Self::send), but waits for the outcome and returns it. Other events stay queued.
    pub fn send_blocking(&self, data: &[u8]) -> Result<()> {
        self.send_vectored(&[IoSlice::new(data)], Completion::Blocking)
    }

    /// Sends the parts joined as one message.
    pub fn send_vectored(&self, parts: &[IoSlice<'_>], completion: impl Into<Completion>) -> Result<()> {
        self.send_slices(parts, completion.into())
    }

    #[inline(always)]
    fn send_slice(&self, data: &[u8], completion: Completion) -> Result<()> {
        let is_sent = completion.report().is_some_and(|report| self.shared().send_tiny(self.id(), data, report));
        if is_sent { Ok(()) } else { self.send_slices(&[IoSlice::new(data)], completion) }
    }

    #[inline(never)]
    fn send_slices(&self, parts: &[IoSlice<'_>], completion: Completion) -> Result<()> {
        let spans = Span::from_io_slices(parts);
        if completion.report().is_some_and(|report| self.shared().send_fast(self.id(), spans, report)) {
            return Ok(());
        }
        // A long message is not worth copying if its send would be refused.
        if Span::total(spans) > MAX_MESSAGE {
            self.shared().enter()?.protocol.check_send(self.id(), Span::total(spans))?;
        }
        self.submit(&self.message(parts)?, completion)
    }

    /// The operation that sends the parts joined. It copies a long message now, which is too slow to do under the lock.
    pub(super) fn message<'a>(&self, parts: &'a [IoSlice<'a>]) -> Result<NewOperation<'a>> {
        let len = Span::total(Span::from_io_slices(parts));
        if len <= MAX_MESSAGE {
            return Ok(NewOperation::Message(parts));
        }
        Error::check_size("message", len, self.max_send_size())?;
        let failed = || Error::os(format!("copy a message of {len} bytes"), rustix::io::Errno::NOMEM);
        let copy = Span::concat(Span::from_io_slices(parts)).ok_or_else(failed)?;
        Ok(NewOperation::LongMessage(Memory::keeping(copy.into())))
    }

    fn submit(&self, operation: &NewOperation<'_>, completion: Completion) -> Result<()> {
        let (shared, id) = (&**self.shared(), self.id());
        match completion.report() {
            Some(report) => shared.start(id, operation, report),
            None => {
                TicketGuard::new(shared, id, shared.start_with_ticket(id, operation, Holder::Caller)?).wait().map(drop)
            }
        }
    }

    /// Sends a message, which is not copied first if it is over 64 KiB. It is then kept until it has left or failed,
    /// and dropped on any thread that uses the endpoint. Keep a clone if you may have to try again.
    ///
    /// ```
    /// # fn echo(inbox: &mut fabricci::Inbox) -> fabricci::Result<()> {
    /// while let Some(message) = inbox.recv()? {
    ///     inbox.connection().send_bytes(message.into_bytes(), fabricci::Completion::Blocking)?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn send_bytes(&self, data: Bytes, completion: impl Into<Completion>) -> Result<()> {
        self.send_parts([data], completion)
    }

    /// Like [`send_bytes`](Self::send_bytes), with the parts joined as one message. If that is over 64 KiB, no part is
    /// copied first.
    pub fn send_parts(&self, parts: impl IntoIterator<Item = Bytes>, completion: impl Into<Completion>) -> Result<()> {
        let parts: Parts<Bytes> = parts.into_iter().collect();
        match long_message(&parts)? {
            Some(message) => self.submit(&message, completion.into()),
            None => self.send_vectored(&io_slices(&parts), completion),
        }
    }

    /// Copies from a local region to the peer's. See [`Rma`] for an example.
    ///
    /// # Errors
    /// As for `send`. The call also refuses an unreliable connection, a bad [piece](crate::Error::Piece), and a local
    /// region that is too short or another endpoint's. A fault at the peer's end fails the operation, not the call.
    pub fn write(&self, rma: Rma<'_>, completion: impl Into<Completion>) -> Result<()> {
        self.submit(&rma.operation(Direction::Write, self.shared())?, completion.into())
    }

    /// Copies from the peer's region to a local one. Otherwise like [`write`](Self::write).
    pub fn read(&self, rma: Rma<'_>, completion: impl Into<Completion>) -> Result<()> {
        self.submit(&rma.operation(Direction::Read, self.shared())?, completion.into())
    }

    /// Ends the connection without waiting. Earlier sends still go out, as at a
    /// [close](crate::Endpoint::close). No event of this connection follows, not even one already queued. A second call does nothing.
    pub fn disconnect(&self) {
        self.shared().disconnect(self.id());
    }

    /// The context given to `connect` or `accept`.
    #[inline]
    pub fn context(&self) -> u64 {
        self.0.peer().context
    }

    /// The largest message, in bytes: the smaller of the two ends' limits.
    #[inline]
    pub fn max_send_size(&self) -> usize {
        self.0.peer().max_send_size
    }

    /// What the connection promises.
    pub fn attribute(&self) -> Attribute {
        self.0.peer().attribute
    }

    /// The URI of the peer's endpoint.
    pub fn peer_uri(&self) -> &str {
        &self.0.peer().uri
    }

    /// Where the peer is: the address or process that connected, or that answered our connect.
    pub fn origin(&self) -> Origin {
        self.0.peer().origin
    }

    /// Who the peer's [certificate](crate::Builder::certificates) says that it is. With no certificates, or on a link other
    /// than `tcp`, there is none.
    pub fn peer_identity(&self) -> Option<&Identity> {
        self.0.peer().identity.as_deref()
    }

    /// Whether TLS carries the connection. On shared memory, which needs no encryption, this is false.
    pub fn is_encrypted(&self) -> bool {
        self.0.peer().is_encrypted
    }

    /// The link that really carries the connection.
    pub fn transport(&self) -> Transport {
        self.0.peer().transport
    }

    /// How the latest RMA that we began on it moved, unless there was none or the connection has ended. The method is
    /// chosen for each RMA, by the link, the two regions and the lengths.
    pub fn rma_method(&self) -> Option<RmaMethod> {
        self.shared().enter().ok()?.protocol.rma_method(self.id())
    }

    /// How long the peer may take nothing before the connection closes, if there is a limit.
    pub fn send_timeout(&self) -> Result<Option<Duration>> {
        Ok(self.shared().enter()?.protocol.timeouts(self.id())?.send_timeout())
    }

    /// Sets that limit, and the peer timeout unless that has been set itself. `None` or zero turns it off.
    pub fn set_send_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        self.shared().enter()?.protocol.set_timeouts(self.id(), |timeouts| timeouts.set_send_timeout(timeout))
    }

    /// How long the peer may be silent before a [`KeepaliveTimedOut`](crate::Event::KeepaliveTimedOut) event.
    pub fn keepalive(&self) -> Result<Option<Duration>> {
        Ok(self.shared().enter()?.protocol.timeouts(self.id())?.keepalive())
    }

    /// Sets that time. `None` or zero turns it off.
    pub fn set_keepalive(&self, keepalive: Option<Duration>) -> Result<()> {
        self.shared().enter()?.protocol.set_timeouts(self.id(), |timeouts| timeouts.set_keepalive(keepalive))
    }

    /// Stops giving out this connection's messages, as events or to its inbox. They wait, and so does the sender once it
    /// has used its credit. Its send timeout does not run for as long as we are alive.
    ///
    /// The connection's other events still come, except that its end comes after any messages that wait.
    pub fn pause(&self) {
        self.shared().if_open(|protocol| protocol.set_paused(self.id(), true));
    }

    /// Undoes any number of [`pause`](Self::pause) calls.
    pub fn resume(&self) {
        self.shared().if_open(|protocol| protocol.set_paused(self.id(), false));
    }

    /// The most bytes of messages that may wait here for the peer to make room, if this connection has its own limit.
    pub fn queue_limit(&self) -> Result<Option<usize>> {
        self.shared().enter()?.protocol.queue_limit(self.id())
    }

    /// Sets that limit, past which a send finds the connection [full](crate::Error::Full). One message may always wait,
    /// and the endpoint's limits still hold. [`Counters::queued_bytes`] shows how many wait now.
    pub fn set_queue_limit(&self, bytes: Option<usize>) -> Result<()> {
        self.shared().enter()?.protocol.set_queue_limit(self.id(), bytes)
    }

    /// This connection's traffic so far, and its queue. They can be read until `disconnect`. Once the connection has
    /// ended otherwise, the handle in its `Disconnected` event, or of its inbox, keeps the final counts.
    pub fn counters(&self) -> Result<Counters> {
        self.0.counters()
    }
}

/// The parts of one message, which are usually few.
pub(super) type Parts<T> = SmallVec<[T; 4]>;

pub(super) fn io_slices(parts: &[Bytes]) -> Parts<IoSlice<'_>> {
    parts.iter().map(|part| IoSlice::new(part)).collect()
}

/// The operation that sends the parts from where they lie, unless they are short enough for one frame.
pub(super) fn long_message(parts: &[Bytes]) -> Result<Option<NewOperation<'static>>> {
    let len = parts.iter().map(Bytes::len).fold(0, usize::saturating_add);
    let memory = match parts {
        _ if len <= MAX_MESSAGE => return Ok(None),
        [whole] => Some(Memory::keeping(whole.clone())),
        _ => Memory::keeping_parts(parts.iter().cloned()),
    };
    let memory = memory.ok_or_else(|| Error::invalid("the parts are longer than any memory"))?;
    Ok(Some(NewOperation::LongMessage(memory)))
}

impl PartialEq for Connection {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id() && Arc::ptr_eq(self.shared(), other.shared())
    }
}

impl Eq for Connection {}

impl Hash for Connection {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("peer_uri", &self.peer_uri())
            .field("context", &self.context())
            .finish_non_exhaustive()
    }
}
