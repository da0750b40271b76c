//! Opening a connection: connect, accept and reject.

use std::time::Duration;

use zerocopy::IntoBytes;

use crate::error::{DisconnectReason, Error, Result};
use crate::link::{Dialled, Header};
use crate::memory::Span;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::{Protocol, find};
use crate::protocol::events::event::{ConnectionEvent, EndpointEvent};
use crate::protocol::ids::{ConnId, Report};
use crate::protocol::open::key_exchange as keys;
use crate::protocol::open::peer::{Exchange, PeerRequest, Phase};
use crate::protocol::settings::{Attribute, MAX_PAYLOAD, SILENT_LINGER, Timeouts};
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{self, BadFrame, Hello, MIN_CREDIT, Terms, kind};
use crate::uri::Address;
use crate::versions::Versions;

/// How long a peer that opened a channel has to say `HELLO`.
const HELLO_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a server turns a client away without asking its program. Each is the flags of a `REJECT`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Refusal {
    Busy = 1,
    KeylessClient = 2,
    KeylessServer = 3,
    WrongKey = 4,
}

impl Refusal {
    const ALL: [Self; 4] = [Self::Busy, Self::KeylessClient, Self::KeylessServer, Self::WrongKey];

    fn explanation(self) -> &'static str {
        match self {
            Self::Busy => "the server has too many unanswered connect requests: try later, or raise its max_requests",
            Self::KeylessClient => "the server asks for a key, and the client has none",
            Self::KeylessServer => "the client has a key, and the server has none",
            Self::WrongKey => "the two ends' keys differ",
        }
    }
}

impl Protocol {
    pub(crate) fn connect(
        &mut self,
        address: &Address,
        payload: &[u8],
        attribute: Attribute,
        context: u64,
        timeout: Option<Duration>,
        report: Report,
    ) -> Result<ConnId> {
        Error::check_size("connect payload", payload.len(), MAX_PAYLOAD)?;
        if self.core.state.connects >= self.core.state.settings.max_operations {
            let reason = "too many connects are unfinished: take their events, or raise max_operations".into();
            return Err(Error::Exhausted { action: format!("connect to {address}"), reason });
        }
        let _span = tracing::debug_span!("connect", peer = %address).entered();
        tracing::debug!(peer = %address, ?attribute, "connecting");
        let id = self.core.next_id();
        let state = &mut self.core.state;
        let timeout = timeout.unwrap_or(state.settings.connect_timeout);
        let nonce = state.settings.key.is_some().then(keys::nonce).transpose()?;
        let Dialled { route, capabilities, from } = self.links.connect(address, id.token(), timeout)?;
        let uri = from.filter(|_| !state.settings.advertises).map_or_else(|| state.uri.clone(), Address::to_string);
        let mut conn = Conn::new(id, Phase::Connecting, route, capabilities, state);
        (conn.peer.context, conn.peer.uri, conn.lifecycle.connect) = (context, address.to_string(), Some(report));
        conn.set_attribute(attribute);
        let hello = Hello { attribute: wire::encode(&wire::ATTRIBUTES, attribute), uri_len: uri.len() as u8 };
        let body = [conn.terms().as_bytes(), hello.as_bytes(), uri.as_bytes(), payload].concat();
        match nonce {
            Some(nonce) => conn.offer_key(nonce, body),
            None => conn.receiver.owe_handshake(kind::HELLO, 0, &body),
        }
        conn.enter(state, Phase::Connecting, Some(timeout));
        state.connects += 1;
        self.core.conns.insert(conn);
        self.pump_dirty();
        Ok(id)
    }

    /// Accepts a request. An event tells the outcome.
    pub(crate) fn accept(&mut self, id: ConnId, context: u64) {
        match self.welcome(id, context) {
            Some((conn, state)) => conn.notify(state, ConnectionEvent::Accepted, context),
            None => self.core.state.turns.add_general(EndpointEvent::AcceptFailed(context)),
        }
        self.pump_dirty();
    }

    /// Opens a requested connection, unless its peer has given up.
    pub(crate) fn welcome(&mut self, id: ConnId, context: u64) -> Option<(&mut Conn, &mut EndpointState)> {
        let state = &mut self.core.state;
        state.requests -= 1;
        let conn = find(&mut self.core.conns, id).filter(|conn| conn.phase == Phase::Requested)?;
        conn.peer.context = context;
        conn.receiver.owe_handshake(kind::WELCOME, 0, conn.terms().as_bytes());
        conn.open(state);
        Some((conn, state))
    }

    pub(crate) fn reject(&mut self, id: ConnId, reason: &[u8]) {
        self.core.state.requests -= 1;
        if let Some(conn) = find(&mut self.core.conns, id).filter(|conn| conn.phase == Phase::Requested) {
            conn.reject(&mut self.core.state, reason);
            self.pump_dirty();
        }
    }
}

impl Conn {
    pub(crate) fn await_hello(&mut self, state: &mut EndpointState) {
        let keyed = state.settings.key.is_some();
        self.lifecycle.exchange = keyed.then(|| Box::new(Exchange::ClientNonce));
        self.enter(state, Phase::Greeting, Some(if keyed { keys::STEP_TIMEOUT } else { HELLO_TIMEOUT }));
    }

    fn terms(&self) -> Terms {
        Terms {
            features: 0.into(),
            max_message: (self.peer.max_message as u32).into(),
            credit: (MIN_CREDIT as u32).into(),
        }
    }

    fn set_attribute(&mut self, attribute: Attribute) {
        self.peer.attribute = attribute;
        if let Some(limit) = self.capabilities.datagram.filter(|_| self.uses_datagrams()) {
            self.peer.max_message = self.peer.max_message.min(limit);
        }
    }

    fn agree(&mut self, theirs: Terms) -> Result<(), BadFrame> {
        self.sender.open(theirs.credit.get())?;
        self.peer.max_message = self.peer.max_message.min(theirs.max_message.get() as usize);
        Ok(())
    }

    fn open(&mut self, state: &mut EndpointState) {
        tracing::debug!(peer = self.peer.uri, transport = %self.peer.transport, "connected");
        self.wants_events = true;
        self.counters.connections_opened += 1;
        self.limits.set_keepalive(state.settings.limits.keepalive());
        state.add_connections(1);
        self.enter(state, Phase::Open, None);
    }

    /// Rejects for the program.
    pub(crate) fn reject(&mut self, state: &mut EndpointState, reason: &[u8]) {
        self.receiver.owe_handshake(kind::REJECT, 0, reason);
        self.leave_unopened(state, state.settings.linger.unwrap_or(SILENT_LINGER));
    }

    pub(crate) fn refuse(&mut self, state: &mut EndpointState, refusal: Refusal) {
        self.turn_away(state, kind::REJECT, refusal as u8, &refusal.explanation());
    }

    /// Rejects a peer that may be a stranger, who must not get a long linger to stay in.
    fn turn_away(&mut self, state: &mut EndpointState, kind: u8, flags: u8, why: &dyn std::fmt::Display) {
        tracing::warn!(origin = %self.peer.origin, "refused a peer: {why}");
        self.receiver.owe_handshake(kind, flags, &[]);
        self.leave_unopened(state, state.settings.linger.unwrap_or(SILENT_LINGER).min(keys::STEP_TIMEOUT));
    }

    fn leave_unopened(&mut self, state: &mut EndpointState, linger: Duration) {
        self.counters.requests_rejected += 1;
        self.limits = Timeouts::NONE;
        self.enter(state, Phase::Leaving, Some(linger));
    }

    pub(crate) fn take_handshake(
        &mut self,
        state: &mut EndpointState,
        header: Header,
        body: Span<'_>,
    ) -> Result<(), BadFrame> {
        let (versions, body) = wire::parse::<Versions>(body)?;
        if !versions.is_fabricci() {
            return Err(BadFrame("a handshake of some other protocol"));
        }
        // This comes before any look at the kind, which another version may number differently.
        if let Err(error) = versions.check() {
            match self.phase {
                Phase::Greeting => self.turn_away(state, kind::INCOMPATIBLE, 0, &error),
                _ => self.end(state, DisconnectReason::Closed, error),
            }
            return Ok(());
        }
        // Every way out of here that leaves no exchange has either seen the proof, or ends the connection.
        if let Some(exchange) = self.lifecycle.exchange.take_if(|_| header.kind() != kind::REJECT) {
            return self.take_exchange(state, *exchange, header, body);
        }
        match (self.phase, header.kind()) {
            (Phase::Greeting, kind::HELLO) => self.take_hello(state, header, body),
            (Phase::Connecting, kind::WELCOME) => self.take_welcome(state, wire::parse(body)?.0),
            (Phase::Connecting, kind::REJECT) => self.take_reject(state, header.flags(), body),
            _ => Err(BadFrame("a frame that is not part of the handshake")),
        }
    }

    fn take_hello(&mut self, state: &mut EndpointState, header: Header, body: Span<'_>) -> Result<(), BadFrame> {
        if header.flags() == keys::NONCE && state.settings.key.is_none() {
            self.refuse(state, Refusal::KeylessServer);
            return Ok(());
        }
        let (terms, rest) = wire::parse::<Terms>(body)?;
        let (hello, rest) = wire::parse::<Hello>(rest)?;
        let (uri, payload) = rest.split(hello.uri_len.into()).ok_or(BadFrame("a URI that is cut short"))?;
        let uri = String::from_utf8(uri.to_vec()).ok().filter(|uri| uri.bytes().all(|byte| byte.is_ascii_graphic()));
        self.peer.uri = uri.ok_or(BadFrame("a URI that is not text"))?;
        if payload.len() > MAX_PAYLOAD {
            return Err(BadFrame("a connect payload over the limit"));
        }
        self.set_attribute(wire::decode(&wire::ATTRIBUTES, hello.attribute)?);
        self.agree(terms)?;
        if state.requests >= state.settings.max_requests {
            self.refuse(state, Refusal::Busy);
            return Ok(());
        }
        state.requests += 1;
        let (attribute, uri, origin) = (self.peer.attribute, self.peer.uri.clone(), self.peer.origin);
        let request = PeerRequest { id: self.id, attribute, uri, origin, payload: state.pool.fill(&[payload]) };
        state.new_requests.push(request);
        self.enter(state, Phase::Requested, None);
        Ok(())
    }

    fn take_welcome(&mut self, state: &mut EndpointState, terms: Terms) -> Result<(), BadFrame> {
        self.agree(terms)?;
        self.open(state);
        self.lifecycle.confirmed = true;
        if self.uses_datagrams() {
            self.receiver.owe_signal(0);
        }
        self.report_connect(state, Ok(()));
        Ok(())
    }

    fn take_reject(&mut self, state: &mut EndpointState, flags: u8, reason: Span<'_>) -> Result<(), BadFrame> {
        let error = match Refusal::ALL.into_iter().find(|&refusal| refusal as u8 == flags) {
            Some(busy @ Refusal::Busy) => {
                Error::Unreachable { uri: self.peer.uri.clone(), reason: busy.explanation().into() }
            }
            Some(refusal) => self.unauthenticated(refusal.explanation()),
            None if reason.len() > MAX_PAYLOAD => return Err(BadFrame("a reject reason over the limit")),
            // Its reason could be anybody's words.
            None if self.lifecycle.exchange.is_some() => self.unauthenticated(keys::UNPROVEN),
            None => Error::Rejected { reason: reason.to_vec() },
        };
        self.end(state, DisconnectReason::Closed, error);
        Ok(())
    }
}
