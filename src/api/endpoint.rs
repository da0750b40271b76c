//! The endpoint: where connections start and events come out.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Builder, Connection, Event, Inbox, OwnedEvent, event_channel};
use crate::error::Result;
use crate::protocol::{Attribute, Counters, Protocol, Report};
use crate::runtime::{Caller, Shared, report_loss};
use crate::uri::Address;

/// The two forms in which an event can be asked for.
const LENT: bool = true;
const OWNED: bool = false;

/// One or more listening addresses, their connections and one stream of events.
///
/// Any call may be made from any thread at any time, inside an event closure too. To share an endpoint, borrow
/// it or put it in an `Arc`.
///
/// # Waiting for events
///
/// | | Lends the event | Gives it |
/// |---|---|---|
/// | One attempt | [`try_poll`](Self::try_poll) | [`get_event`](Self::get_event) |
/// | Spinning | [`poll`](Self::poll) | |
/// | Sleeping | [`with_event`](Self::with_event) | [`wait_event`](Self::wait_event) |
/// | Sleeping, bounded | [`with_event_timeout`](Self::with_event_timeout) | [`wait_event_timeout`](Self::wait_event_timeout) |
///
/// The descriptor from [`AsFd`] suits `poll(2)`, `select` and `epoll`. It is readable whenever an event waits, and
/// may stay so until an attempt finds nothing. Never read it. Once it has been asked for, each attempt that finds
/// nothing costs a few system calls.
///
/// # Dropping
///
/// Dropping the endpoint [closes](Self::close) it, and so does a normal exit of the process. If sends are then left
/// undelivered, one line on standard error says so. Handles that outlive it return errors.
pub struct Endpoint {
    shared: Arc<Shared>,
    uri: String,
    uris: Vec<String>,
}

impl Endpoint {
    /// Opens an endpoint on the default device. See [`Builder::open`].
    pub fn new() -> Result<Self> {
        Self::builder().open()
    }

    /// Opens an endpoint at `uri`, such as `tcp://127.0.0.1:5555` or `sm://name`. See [`Builder::bind`].
    pub fn bind(uri: &str) -> Result<Self> {
        Self::builder().bind(uri)
    }

    /// Opens an endpoint that can connect to `peer`, whatever its transport. See [`Builder::facing`].
    pub fn facing(peer: &str) -> Result<Self> {
        Self::builder().facing(peer)
    }

    /// Starts on the settings of an endpoint.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(super) fn from_parts(shared: Arc<Shared>, uri: String, uris: Vec<String>) -> Self {
        Self { shared, uri, uris }
    }

    #[inline(always)]
    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }

    /// The URI at which peers reach this endpoint: the [advertised](Builder::advertise) one, or else the first of
    /// [`uris`](Self::uris). It is empty if the endpoint [only dials](Builder::dial_only).
    pub fn uri(&self) -> &str {
        &self.uri
    }

    /// Where it listens: at the address that it was opened on, then at those of [`also_listen`](Builder::also_listen).
    pub fn uris(&self) -> &[String] {
        &self.uris
    }

    /// Asks the endpoint at `uri` for a connection. A [`Connect`](Event::Connect) event with `context` follows.
    ///
    /// The peer sees `payload` in its request. A `timeout` of `None` means the endpoint's
    /// [default](Builder::connect_timeout), and `Duration::MAX` means no limit. The call never waits for the peer,
    /// but it does look a host name up, except on `ofi`, where that happens in the background. Each address of a name
    /// is tried within the timeout.
    ///
    /// # Errors
    /// The URI is malformed, names an unknown host or another transport; the payload is over
    /// [`MAX_PAYLOAD`](crate::MAX_PAYLOAD); or descriptors ran out. No event follows an error.
    pub fn connect(
        &self,
        uri: &str,
        payload: &[u8],
        attribute: Attribute,
        context: u64,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let address = Address::resolve(uri)?;
        let report = Report::event(context);
        self.shared.enter()?.protocol.connect(&address, payload, attribute, context, timeout, report).map(drop)
    }

    /// Like [`connect`](Self::connect), but waits for the outcome and returns it, with no `Connect` event. Other
    /// events stay queued.
    ///
    /// ```
    /// use fabricci::{Attribute, Endpoint, Error};
    ///
    /// let uri = "sm://nobody-listens-here";
    /// let outcome = Endpoint::facing(uri)?.connect_blocking(uri, b"", Attribute::ReliableOrdered, 0, None);
    /// assert!(matches!(outcome, Err(Error::Unreachable { .. })));
    /// # Ok::<_, Error>(())
    /// ```
    pub fn connect_blocking(
        &self,
        uri: &str,
        payload: &[u8],
        attribute: Attribute,
        context: u64,
        timeout: Option<Duration>,
    ) -> Result<Connection> {
        let connecting = self.start_connect(uri, payload, attribute, context, timeout)?;
        connecting.take(connecting.ticket.wait())
    }

    /// Opens a reliable, ordered connection, and gives its [`Inbox`], whose [`connection`](Inbox::connection) sends. There
    /// is no payload, the context is 0, and the timeout is the endpoint's [default](Builder::connect_timeout).
    pub fn dial_blocking(&self, uri: &str) -> Result<Inbox> {
        let connecting = self.start_dial(&Address::resolve(uri)?, b"")?;
        connecting.take(connecting.ticket.wait()).map(Inbox::new)
    }

    /// Frees the endpoint's addresses, so that a successor can bind them. Its connections carry on, and it can still connect.
    ///
    /// Requests that have arrived can still be taken and answered. After those, a call that waits for a request gives
    /// [`NotListening`](crate::Error::NotListening). On `ofi` the connections need the address, so it stays taken, and new
    /// peers are refused.
    pub fn stop_listening(&self) {
        self.shared.if_open(Protocol::stop_listening);
    }

    /// Spins until an event comes, and lends it to `f`. After a long empty run it yields the CPU between attempts.
    #[inline]
    pub fn poll<R>(&self, f: impl FnOnce(Event<'_>) -> R) -> R {
        loop {
            if let Some(delivery) = self.shared.attempt::<LENT>(Caller::Polling) {
                return Event::lend(delivery, &self.shared, f);
            }
        }
    }

    /// Makes one attempt, and lends the event to `f` if there is one. A loop that does nothing else yields the CPU as
    /// [`poll`](Self::poll) does, and one that works between its attempts does not.
    #[inline]
    pub fn try_poll<R>(&self, f: impl FnOnce(Event<'_>) -> R) -> Option<R> {
        Some(Event::lend(self.shared.attempt::<LENT>(Caller::Attempting)?, &self.shared, f))
    }

    /// Waits for an event, asleep after a short [spin](Builder::spin), and lends it to `f`.
    #[inline]
    pub fn with_event<R>(&self, f: impl FnOnce(Event<'_>) -> R) -> R {
        Event::lend(self.shared.wait_for_event::<LENT>(), &self.shared, f)
    }

    /// Like [`with_event`](Self::with_event), but gives up after `timeout`.
    #[inline]
    pub fn with_event_timeout<R>(&self, timeout: Duration, f: impl FnOnce(Event<'_>) -> R) -> Option<R> {
        Some(Event::lend(self.shared.wait_for_event_timeout::<LENT>(timeout)?, &self.shared, f))
    }

    /// Makes one attempt, and gives the event if there is one.
    #[inline]
    pub fn get_event(&self) -> Option<OwnedEvent> {
        Some(OwnedEvent::new(self.shared.attempt::<OWNED>(Caller::Attempting)?, &self.shared))
    }

    /// Waits like [`with_event`](Self::with_event), and gives the event.
    #[inline]
    pub fn wait_event(&self) -> OwnedEvent {
        OwnedEvent::new(self.shared.wait_for_event::<OWNED>(), &self.shared)
    }

    /// Like [`wait_event`](Self::wait_event), but gives up after `timeout`.
    #[inline]
    pub fn wait_event_timeout(&self, timeout: Duration) -> Option<OwnedEvent> {
        Some(OwnedEvent::new(self.shared.wait_for_event_timeout::<OWNED>(timeout)?, &self.shared))
    }

    /// Starts a thread that moves events into a `crossbeam-channel`, for worker threads and `select!`.
    ///
    /// Up to `capacity` events, and at least one, wait in the channel. They count as taken, so they can still come after
    /// a `disconnect`, and are dropped with the last receiver. Later events then stay with the endpoint, and the thread
    /// ends. The channel closes when the endpoint is dropped.
    pub fn event_channel(&self, capacity: usize) -> Result<crossbeam_channel::Receiver<OwnedEvent>> {
        event_channel::start(&self.shared, capacity)
    }

    /// Queues a [`Wake`](Event::Wake) event: the way to stop a waiting loop from another thread.
    pub fn wake(&self, context: u64) -> Result<()> {
        self.shared.enter()?.protocol.wake(context)
    }

    /// Has a [`Wake`](Event::Wake) event queued at `time`. An endpoint has one such timer: each call replaces the last, and
    /// `None` turns it off.
    pub fn wake_at(&self, time: Option<Instant>, context: u64) -> Result<()> {
        self.shared.enter()?.protocol.wake_at(time, context);
        Ok(())
    }

    /// The send timeout of new connections.
    pub fn send_timeout(&self) -> Result<Option<Duration>> {
        Ok(self.shared.enter()?.protocol.settings().timeouts.send_timeout())
    }

    /// Sets the send timeout of new connections. `None` or zero turns it off.
    pub fn set_send_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        self.shared.enter()?.protocol.configure(|settings| settings.timeouts.set_send_timeout(timeout))
    }

    /// The keepalive time of new connections.
    pub fn keepalive(&self) -> Result<Option<Duration>> {
        Ok(self.shared.enter()?.protocol.settings().timeouts.keepalive())
    }

    /// Sets the keepalive time of all connections, open and new. `None` or zero turns it off.
    pub fn set_keepalive(&self, keepalive: Option<Duration>) -> Result<()> {
        self.shared.enter()?.protocol.set_every_keepalive(keepalive)
    }

    /// How many unfinished operations the endpoint holds.
    pub fn max_operations(&self) -> Result<usize> {
        Ok(self.shared.enter()?.protocol.settings().max_operations)
    }

    /// Changes [that limit](Builder::max_operations).
    pub fn set_max_operations(&self, count: usize) -> Result<()> {
        self.shared.enter()?.protocol.configure(|settings| settings.max_operations = count)
    }

    /// The traffic of all its connections, past and present.
    pub fn counters(&self) -> Result<Counters> {
        Ok(self.shared.enter()?.protocol.counters())
    }

    /// Disconnects everything, and blocks until earlier sends have reached their peers. It gives up on a peer that has
    /// taken nothing for 30 s or has been silent for 2 s, or else when the [linger](Builder::linger) ends if that is set.
    ///
    /// # Errors
    /// [`Undelivered`](crate::Error::Undelivered) if it gave up on any sends, or an earlier `disconnect` did. The endpoint is
    /// closed all the same.
    pub fn close(self) -> Result<()> {
        self.shared.close()
    }
}

impl AsFd for Endpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.descriptor(true)
    }
}

impl AsRawFd for Endpoint {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        report_loss(self.shared.close());
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("uri", &self.uri).finish_non_exhaustive()
    }
}
