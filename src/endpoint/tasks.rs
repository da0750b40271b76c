//! Awaiting events and operations under tokio.
//!
//! The first await starts one task, the *driver*, that sleeps on the links' descriptors and makes progress. So an
//! awaited operation finishes whether or not anyone reads events.

use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rustix::event::epoll;
use tokio::io::unix::AsyncFd;

use super::delivery::Delivery;
use super::watch::Follower;
use super::{Endpoint, Shared};
use crate::connection::Connection;
use crate::error::{Error, Result};
use crate::event::OwnedEvent;
use crate::link::{Direction, Links};
use crate::os::signal::{gather, is_readable, register};
use crate::protocol::{Attribute, Id, Peer, Protocol, Report};
use crate::rma::Rma;
use crate::uri::{self, Address, Parsed};

/// With the `tokio` feature. These must be awaited inside a tokio runtime whose I/O driver is enabled.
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
    pub async fn next_event(&self) -> OwnedEvent {
        static KEYS: AtomicUsize = AtomicUsize::new(0);
        tokio::task::coop::consume_budget().await;
        // Odd, so that it is no thread's id.
        let mut waiter = Waiter { shared: &self.shared, key: KEYS.fetch_add(2, Ordering::Relaxed) | 1, listed: false };
        poll_fn(|cx| waiter.poll(cx)).await.into_owned(&self.shared)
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
        let shared = &self.shared;
        start_driver(shared)?;
        let (key, id) = shared.enter()?.protocol.with_ticket(true, |protocol, report| {
            protocol.connect(&address, payload, attribute, context, timeout, report)
        })?;
        self.connected(id, Claim { shared, key: Some(key), connecting: Some(id) }.outcome().await)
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
        self.complete(|protocol, report| protocol.send(self.id(), data, report)).await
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
        let order = rma.order(direction, self.shared())?;
        self.complete(|protocol, report| protocol.rma(self.id(), &order, report)).await
    }

    async fn complete(&self, start: impl Fn(&mut Protocol<Links>, Report) -> Result<()>) -> Result<()> {
        let shared = self.shared();
        tokio::task::coop::consume_budget().await;
        start_driver(shared)?;
        let (key, ()) = poll_fn(|cx| {
            let mut engine = shared.enter()?;
            match engine.protocol.with_ticket(true, &start) {
                Err(Error::Full) => {
                    engine.protocol.wake_on_room(self.id(), cx.waker());
                    Poll::Pending
                }
                started => Poll::Ready(started),
            }
        })
        .await?;
        Claim { shared, key: Some(key), connecting: None }.outcome().await.map(drop)
    }
}

/// A task's place among those who wait for an event.
struct Waiter<'a> {
    shared: &'a Arc<Shared>,
    key: usize,
    listed: bool,
}

impl Waiter<'_> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Delivery> {
        let mut engine = match start_driver(self.shared).and_then(|()| self.shared.enter()) {
            Ok(engine) if !engine.closing => engine,
            // The process is exiting.
            Ok(_) | Err(Error::Closed) => return Poll::Pending,
            Err(error) => return Poll::Ready(Delivery::failure(error)),
        };
        if std::mem::take(&mut self.listed) {
            engine.watch.followers.retain(|follower| follower.key != self.key);
        }
        if !engine.protocol.has_events() {
            engine.protocol.progress();
        }
        if let Some(delivery) = engine.take(self.shared) {
            return Poll::Ready(delivery);
        }
        let (key, waker) = (self.key, cx.waker().clone());
        engine.watch.followers.push(Follower { key, waker, wants_events: true, can_lead: false });
        engine.watch.begin();
        self.listed = true;
        Poll::Pending
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        // If we were woken for an event that we will not take, this unlock wakes another.
        if let Some(mut engine) = self.listed.then(|| self.shared.try_enter()).flatten() {
            engine.watch.followers.retain(|follower| follower.key != self.key);
        }
    }
}

/// The ticket of a started operation, given up on drop.
struct Claim<'a> {
    shared: &'a Shared,
    key: Option<usize>,
    connecting: Option<Id>,
}

impl Claim<'_> {
    async fn outcome(mut self) -> Result<Option<Box<Peer>>> {
        poll_fn(|cx| {
            let (mut engine, key) = (self.shared.enter()?, self.key.expect("not polled after its end"));
            let Some(outcome) = engine.protocol.redeem(key) else {
                engine.protocol.wake_on_outcome(key, Some(cx.waker().clone()));
                return Poll::Pending;
            };
            self.key = None;
            Poll::Ready(outcome)
        })
        .await
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let Some(key) = self.key else { return };
        self.shared.if_open(|protocol| protocol.abandon(key));
        if let Some(id) = self.connecting {
            self.shared.disconnect(id);
        }
    }
}

/// Says that the endpoint has a driver, until the runtime drops it.
struct Driver(Arc<Shared>);

fn start_driver(shared: &Arc<Shared>) -> Result<()> {
    shared.check_process()?;
    if shared.driven.load(Ordering::Relaxed) || shared.driven.swap(true, Ordering::Relaxed) {
        return Ok(());
    }
    let driver = Driver(Arc::clone(shared));
    let failed = |error: std::io::Error| Error::os("watch the endpoint from tokio", error);
    let sources = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(|error| failed(error.into()))?;
    // The lock keeps the links' descriptors open.
    shared.enter().and_then(|_open| gather(&sources, shared.signals.sources.iter().copied()).map_err(failed))?;
    let sources = register(sources).map_err(failed)?;
    tokio::spawn(poll_fn(move |cx| driver.poll(&sources, cx)));
    Ok(())
}

impl Driver {
    fn poll(&self, sources: &AsyncFd<OwnedFd>, cx: &mut Context<'_>) -> Poll<()> {
        while let Poll::Ready(ready) = sources.poll_read_ready(cx) {
            let Ok(mut ready) = ready else { return Poll::Ready(()) };
            ready.clear_ready();
        }
        let Some(mut engine) = self.0.try_enter() else { return Poll::Ready(()) };
        engine.watch.driver = None;
        engine.watch.begin();
        // tokio hears only of changes, so it would not wake us for a descriptor that is still readable.
        if engine.protocol.tick(Instant::now(), true) || !engine.arm(&self.0.signals) || is_readable(sources) {
            cx.waker().wake_by_ref();
        } else {
            engine.watch.driver = Some(cx.waker().clone());
        }
        Poll::Pending
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if let Some(mut engine) = self.0.try_enter() {
            engine.watch.driver = None;
        }
        self.0.driven.store(false, Ordering::Relaxed);
    }
}
