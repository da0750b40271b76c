//! The provider's connection management: the listener, its queue of events, and on `sock` the sockets behind them.

use std::io;
use std::net::SocketAddr;

use crate::link::fabric::quirks::{sockets, sockets::TcpSockets};
use crate::link::fabric::raw::{
    self, CmEvent, Code, Domain, FiEndpoint, FiResult, Info, PassiveEndpoint, ProviderEvents,
};
use crate::os::forks::PrivateSocket;

/// The events that one tick handles. More let a storm of connects hold up the traffic, and fewer slow the connects.
pub(super) const EVENT_BATCH: usize = 256;

pub(super) struct ConnectionManager {
    // The listener closes after we have stopped tracking its socket.
    pub(super) sockets: Option<TcpSockets>,
    listener: Option<PassiveEndpoint>,
    pub(super) events: ProviderEvents,
    /// Events that were taken from the queue to get at the requests behind them.
    set_aside: Vec<CmEvent>,
}

impl ConnectionManager {
    /// Listens unless the link is `dial_only`, and then also returns the address that it is bound to.
    pub(super) fn open(
        domain: &Domain,
        events: ProviderEvents,
        on_sockets: bool,
        dial_only: bool,
    ) -> FiResult<(Self, Option<SocketAddr>)> {
        if dial_only {
            let sockets = on_sockets.then(TcpSockets::default);
            return Ok((Self { sockets, listener: None, events, set_aside: Vec::new() }, None));
        }
        let (near, listener) = (sockets::next_descriptor(), PassiveEndpoint::open(domain, &events)?);
        let bound = raw::socket_from_name(&listener.name()?).ok_or(Code(libc::EAFNOSUPPORT))?;
        let sockets = on_sockets.then(|| TcpSockets::of_listener(near, bound)).flatten();
        Ok((Self { sockets, listener: Some(listener), events, set_aside: Vec::new() }, Some(bound)))
    }

    /// Frees the listener's address.
    pub(super) fn stop_listening(&mut self) {
        if self.sockets.as_mut().is_some_and(TcpSockets::stop_listening) {
            return;
        }
        // A request must not outlive its listener.
        while let Ok(Some(event)) = self.events.read() {
            match event {
                CmEvent::Request(request, _) => self.reject(request),
                other => self.set_aside.push(other),
            }
        }
        self.listener = None;
    }

    /// Takes events until the queue is empty or there are [`EVENT_BATCH`].
    pub(super) fn read_events(&mut self) -> Vec<CmEvent> {
        let (mut events, mut misses) = (std::mem::take(&mut self.set_aside), 0);
        // One read accepts a socket, and only the next reads its request.
        while misses < 2 && events.len() < EVENT_BATCH {
            misses += 1;
            match self.events.read() {
                Ok(Some(event)) => {
                    events.push(event);
                    misses = 0;
                }
                Ok(None) => {
                    let errno = io::Error::last_os_error().raw_os_error();
                    if let (Some(libc::EMFILE | libc::ENFILE), Some(sockets)) = (errno, &mut self.sockets) {
                        sockets.refuse_client();
                    }
                }
                Err(code) => tracing::debug!(%code, "cannot read the event queue"),
            }
        }
        events
    }

    pub(super) fn reject(&self, request: Info) {
        if let Some(listener) = &self.listener {
            listener.reject(request);
        }
    }

    /// Rejects the requests that wait, each of which would otherwise keep its socket.
    pub(super) fn reject_waiting(&self) {
        for event in std::iter::from_fn(|| self.events.read().ok()?).take(EVENT_BATCH) {
            if let CmEvent::Request(request, _) = event {
                self.reject(request);
            }
        }
    }

    /// Finds the socket of an endpoint that is connected. One that has been reset cannot be recognised, and is not looked for,
    /// since a search that fails takes milliseconds.
    pub(super) fn claim_socket(&mut self, endpoint: &FiEndpoint) -> Option<PrivateSocket> {
        let (sockets, peer) = (self.sockets.as_mut()?, raw::socket_from_name(&endpoint.peer_name().ok()?)?);
        sockets.claim(sockets::next_descriptor(), raw::socket_from_name(&endpoint.name().ok()?)?, peer)
    }
}
