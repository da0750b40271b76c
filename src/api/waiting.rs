//! Waiting with no particular runtime: what a binding to another language, or another event loop, is built on.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::{ConnectRequest, Connection, Endpoint, Inbox};
use crate::error::{DisconnectReason, Result};
use crate::protocol::Want;
use crate::runtime::{PendingWait, Shared};

/// A wait until an attempt is worth making. It takes nothing, so it can be dropped at any time.
///
/// | Wait for | Then try |
/// |---|---|
/// | [`Inbox::readiness`] | [`Inbox::try_recv_shared`] |
/// | [`Endpoint::request_readiness`] | [`Endpoint::try_request`] |
/// | [`Endpoint::event_readiness`] | [`Endpoint::get_event`] |
/// | [`Place::readiness`](crate::Place::readiness) | [`Connection::start`], [`Connection::try_feed`], [`Connection::check_room`] |
/// | [`Operation::readiness`](crate::Operation::readiness) | [`Operation::outcome`](crate::Operation::outcome) |
/// | [`Connecting::readiness`](crate::Connecting::readiness) | [`Connecting::outcome`](crate::Connecting::outcome) |
/// | [`Connection::end_readiness`] | [`Connection::end_reason`] |
///
/// Another thread may be quicker, so be prepared to wait again. Everything is ready once the endpoint is closed, and in a
/// forked child.
///
/// A thread calls [`wait`](Self::wait). A task of any executor awaits it: its `Waker` is called with the endpoint
/// unlocked, on whichever thread makes the progress. That is the background thread within a few milliseconds, or at once an
/// event loop that has a [`Driver`]. Drop a wait that you will not poll again, since it may be first in line.
#[must_use = "this only describes a wait"]
pub struct Readiness(PendingWait);

impl Readiness {
    pub(super) fn new(shared: &Arc<Shared>, want: Want) -> Self {
        Self(PendingWait::new(shared, want))
    }

    /// Whether it is ready, with no progress made.
    pub fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    /// Makes progress until it is ready, asleep after a short [spin](crate::Builder::spin). Returns false if the timeout
    /// passes first.
    pub fn wait(&self, timeout: Option<Duration>) -> bool {
        self.0.wait(timeout, false)
    }

    /// Like [`wait`](Self::wait), for an event loop's thread: it also returns false as soon as it wakes another wait.
    pub fn spin(&self, limit: Duration) -> bool {
        self.0.wait(Some(limit), true)
    }
}

impl Future for Readiness {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.poll(cx.waker())
    }
}

impl fmt::Debug for Readiness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Readiness").finish_non_exhaustive()
    }
}

/// Lets an event loop make an endpoint's progress: call [`run`](Self::run) whenever its descriptor is readable.
///
/// Events that nobody takes do not keep the descriptor readable, unless the endpoint's own has been asked for, since the
/// two are one. It stays open for as long as this lives, but stop watching it when you close the endpoint.
pub struct Driver(Arc<Shared>);

impl Driver {
    /// Makes a round of progress, which wakes the tasks whose [`Readiness`] has come.
    pub fn run(&self) {
        self.0.drive();
    }
}

impl AsFd for Driver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.descriptor(false)
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").finish_non_exhaustive()
    }
}

/// For bindings and other event loops: see [`Readiness`].
impl Endpoint {
    /// What an event loop needs to make this endpoint's progress.
    pub fn driver(&self) -> Driver {
        Driver(Arc::clone(self.shared()))
    }

    /// A wait for an event.
    pub fn event_readiness(&self) -> Readiness {
        Readiness::new(self.shared(), Want::Event)
    }

    /// A wait for a request to connect. From its first use on, requests are no longer events.
    pub fn request_readiness(&self) -> Readiness {
        Readiness::new(self.shared(), Want::Request)
    }

    /// Takes a request to connect that has arrived. From the first call on, requests are no longer events.
    ///
    /// # Errors
    /// The endpoint has [stopped listening](Self::stop_listening), or its device has failed.
    pub fn try_request(&self) -> Result<Option<ConnectRequest>> {
        Ok(self.shared().try_request()?.map(|request| ConnectRequest::new(Arc::clone(self.shared()), request)))
    }
}

/// For bindings and other event loops: see [`Readiness`].
impl Inbox {
    /// A wait for a message or the end. Several may wait at once.
    pub fn readiness(&self) -> Readiness {
        Readiness::new(self.connection().shared(), Want::Message(self.connection().id()))
    }
}

/// For bindings and other event loops: see [`Readiness`].
impl Connection {
    /// A wait until the connection has ended, whether or not messages are left to take.
    pub fn end_readiness(&self) -> Readiness {
        Readiness::new(self.shared(), Want::End(self.id()))
    }

    /// Why the connection has ended, if it has other than by our own `disconnect`. Once its end has been taken, only the
    /// handle in its `Disconnected` event, or of its inbox, still knows.
    pub fn end_reason(&self) -> Option<DisconnectReason> {
        let untaken = self.shared().enter().ok().and_then(|mut engine| engine.protocol.end_reason(self.id()));
        untaken.or_else(|| self.0.kept_end_reason())
    }
}
