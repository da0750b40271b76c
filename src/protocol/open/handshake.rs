//! Opening a connection: connect, accept and reject.

use std::time::Duration;

use zerocopy::IntoBytes;

use super::key_exchange::{UNPROVEN, new_nonce};
use super::lifecycle::{KeyExchange, Phase};
use super::peer::{PeerInfo, PeerRequest};
use super::refusal::{Refusal, STRANGER_TIMEOUT};
use crate::error::{DisconnectReason, Error, Result};
use crate::link::{Dialled, Header, Secured};
use crate::memory::Span;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::Protocol;
use crate::protocol::events::{ConnectionEvent, EndpointEvent};
use crate::protocol::ids::{ConnId, Ticket};
use crate::protocol::report::{Recipient, Report};
use crate::protocol::settings::{Attribute, MAX_PAYLOAD, Settings};
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{self, BadFrame, Hello, MIN_CREDIT, Terms, feature, flag, kind};
use crate::uri::Address;
use crate::versions::Versions;

/// How long a peer that has opened a channel may take to say `HELLO`, with no key and no certificates. It matches a
/// client's default connect timeout.
const HELLO_TIMEOUT: Duration = Duration::from_secs(30);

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
        if self.conns.state.unreported_connects >= self.settings().max_operations {
            let reason = "too many connects are unfinished: take their events, or raise max_operations".into();
            return Err(Error::Exhausted { action: format!("connect to {address}"), reason });
        }
        let _span = tracing::debug_span!("connect", peer = %address).entered();
        tracing::debug!(peer = %address, ?attribute, "connecting");
        let (id, state) = (self.conns.next_id(), &mut self.conns.state);
        let timeout = timeout.unwrap_or(state.settings.connect_timeout);
        let nonce = state.settings.key.is_some().then(new_nonce).transpose()?;
        let Dialled { route, capabilities, from } = self.links.connect(address, id.token(), timeout)?;
        let uri = from.filter(|_| !state.settings.advertises).map_or_else(|| state.uri.clone(), Address::to_string);
        let mut conn = Conn::new(id, route, capabilities, state);
        conn.peer.context = context;
        conn.peer.uri = address.to_string();
        conn.lifecycle.connect = Some(report);
        conn.set_attribute(attribute);
        let hello = Hello { attribute: wire::encode(&wire::ATTRIBUTES, attribute), uri_len: uri.len() as u8 };
        let body = [conn.terms(&state.settings).as_bytes(), hello.as_bytes(), uri.as_bytes(), payload].concat();
        match nonce {
            Some(nonce) => conn.start_key_exchange(nonce, body),
            None => conn.receiver.owe_handshake(kind::HELLO, 0, &body),
        }
        conn.enter(state, Phase::Connecting, Some(timeout));
        state.unreported_connects += 1;
        self.conns.table.insert(conn);
        self.transmit_dirty();
        Ok(id)
    }

    /// Accepts a request. An event tells the outcome.
    pub(crate) fn accept(&mut self, id: ConnId, context: u64) {
        match self.welcome(id, context) {
            Some((conn, state)) => conn.add_event(state, ConnectionEvent::Accepted, context),
            None => self.conns.state.events.add_endpoint_event(EndpointEvent::AcceptFailed(context)),
        }
        self.transmit_dirty();
    }

    /// Accepts a request with an inbox in place, and with no event.
    pub(crate) fn accept_with_inbox(&mut self, id: ConnId, context: u64) -> Result<PeerInfo> {
        if let Some((conn, state)) = self.conns.find(id).filter(|(conn, _)| conn.lifecycle.has_opened) {
            state.unanswered_requests -= 1;
            return Ok(conn.peer.clone());
        }
        let peer = self.welcome(id, context).ok_or(Error::Disconnected)?.0.peer.clone();
        self.add_inbox(id)?;
        self.transmit_dirty();
        Ok(peer)
    }

    pub(crate) fn reject(&mut self, id: ConnId, reason: &[u8]) {
        if let Some((conn, state)) = self.answer_request(id) {
            conn.reject(state, reason);
            self.transmit_dirty();
        }
    }

    /// Opens the byte stream of each request with this payload at once, with an inbox, as a listening socket would. The
    /// program still gets the request, and any answer but `accept_with_inbox` disconnects.
    #[cfg(feature = "tokio")]
    pub(crate) fn welcome_streams(&mut self, payload: &'static [u8]) {
        self.conns.state.stream_payload = Some(payload);
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn mark_as_byte_stream(&mut self, id: ConnId) {
        if let Some((conn, _)) = self.conns.find(id) {
            (conn.lifecycle.is_byte_stream, conn.lifecycle.owes_reset) = (true, false);
        }
    }

    fn welcome(&mut self, id: ConnId, context: u64) -> Option<(&mut Conn, &mut EndpointState)> {
        let (conn, state) = self.answer_request(id)?;
        conn.peer.context = context;
        conn.welcome(state);
        Some((conn, state))
    }

    /// Gives the connection of a request that the program is answering, unless its peer has given up.
    fn answer_request(&mut self, id: ConnId) -> Option<(&mut Conn, &mut EndpointState)> {
        self.conns.state.unanswered_requests -= 1;
        if self.conns.find(id).is_some_and(|(conn, _)| conn.lifecycle.has_opened) {
            self.disconnect(id);
        }
        self.conns.find(id).filter(|(conn, _)| conn.phase() == Phase::Requested)
    }
}

impl Conn {
    /// Starts a phase that may last for `limit`.
    pub(super) fn enter(&mut self, state: &mut EndpointState, phase: Phase, limit: Option<Duration>) {
        self.lifecycle.phase = phase;
        self.update_receive_gates();
        self.receiver.abandon_long_message();
        self.deadlines.start_phase(limit);
        self.schedule_deadline_update(state);
        self.mark_dirty(state);
    }

    pub(crate) fn await_hello(&mut self, state: &mut EndpointState) {
        let has_key = state.settings.key.is_some();
        self.lifecycle.key_exchange = has_key.then(|| Box::new(KeyExchange::ClientNonce));
        let checks_peers = has_key || state.settings.has_certificates;
        self.enter(state, Phase::Greeting, Some(if checks_peers { STRANGER_TIMEOUT } else { HELLO_TIMEOUT }));
    }

    pub(crate) fn on_secured(&mut self, Secured { binding, identity }: Secured) {
        (self.peer.is_encrypted, self.peer.identity) = (true, identity);
        self.lifecycle.binding = self.lifecycle.key_exchange.is_some().then(|| Box::new(binding));
    }

    fn terms(&self, settings: &Settings) -> Terms {
        Terms {
            features: if settings.sends_half_handles { feature::HALF_HANDLES } else { 0 }.into(),
            max_send_size: (self.peer.max_send_size as u32).into(),
            credit: (MIN_CREDIT as u32).into(),
        }
    }

    fn agree(&mut self, theirs: Terms) -> Result<(), BadFrame> {
        self.peer.max_send_size = self.peer.max_send_size.min(theirs.max_send_size.get() as usize);
        self.rma.responder.allow_half_handles(theirs.features.get() & feature::HALF_HANDLES != 0);
        self.sender.open(theirs.credit.get())
    }

    fn set_attribute(&mut self, attribute: Attribute) {
        self.peer.attribute = attribute;
        if let Some(limit) = self.capabilities.datagram.filter(|_| self.uses_datagrams()) {
            self.peer.max_send_size = self.peer.max_send_size.min(limit);
        }
    }

    fn welcome(&mut self, state: &mut EndpointState) {
        self.receiver.owe_handshake(kind::WELCOME, 0, self.terms(&state.settings).as_bytes());
        self.open(state);
    }

    fn open(&mut self, state: &mut EndpointState) {
        tracing::debug!(peer = self.peer.uri, transport = %self.peer.transport, "connected");
        self.lifecycle.has_opened = true;
        self.events.open();
        self.counters.connections_opened += 1;
        let keepalive = state.settings.timeouts.keepalive();
        self.change_timeouts(state, |timeouts| timeouts.set_keepalive(keepalive));
        state.add_connections(1);
        self.enter(state, Phase::Open, None);
    }

    /// Completes our connect, if this connection began with one and it is unfinished.
    pub(super) fn report_connect(&mut self, state: &mut EndpointState, outcome: Result<()>) {
        let Some(Report { to, value }) = self.lifecycle.connect.take() else { return };
        if let Err(error) = &outcome {
            tracing::debug!(peer = self.peer.uri, %error, "connect failed");
        }
        match (to, outcome) {
            (Recipient::Ticket, outcome) => {
                state.unreported_connects -= 1;
                let outcome = outcome.map(|()| Some(Box::new(self.peer.clone())));
                state.tickets.resolve(Ticket(value), outcome, &mut state.woken);
            }
            (_, Ok(())) => self.add_event(state, ConnectionEvent::Connected, value),
            (_, Err(error)) => state.events.add_endpoint_event(EndpointEvent::ConnectFailed(value, error.into())),
        }
    }

    /// Takes any frame before the connection is open.
    pub(crate) fn on_handshake(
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
            match self.phase() {
                Phase::Greeting => self.turn_away(state, kind::INCOMPATIBLE, 0, &error),
                _ => self.end(state, DisconnectReason::Closed, error),
            }
            return Ok(());
        }
        // Every way out of here that leaves no key exchange has either seen the proof, or ends the connection.
        if let Some(awaited) = self.lifecycle.key_exchange.take_if(|_| header.kind() != kind::REJECT) {
            return self.continue_key_exchange(state, *awaited, header, body);
        }
        match (self.phase(), header.kind()) {
            (Phase::Greeting, kind::HELLO) if header.flags() == flag::NONCE && state.settings.key.is_none() => {
                self.refuse(state, Refusal::KeylessServer);
                Ok(())
            }
            (Phase::Greeting, kind::HELLO) => self.on_hello(state, body),
            (Phase::Connecting, kind::WELCOME) => self.on_welcome(state, wire::parse(body)?.0),
            (Phase::Connecting, kind::REJECT) => self.on_reject(state, header.flags(), body),
            _ => Err(BadFrame("a frame that is not part of the handshake")),
        }
    }

    fn on_hello(&mut self, state: &mut EndpointState, body: Span<'_>) -> Result<(), BadFrame> {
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
        if state.unanswered_requests >= state.settings.max_requests {
            self.refuse(state, Refusal::Busy);
            return Ok(());
        }
        state.unanswered_requests += 1;
        let PeerInfo { attribute, uri, origin, identity, .. } = self.peer.clone();
        let payload = state.pool.fill(&[payload]);
        let is_stream = state.stream_payload == Some(payload.bytes());
        state.new_requests.push(PeerRequest { id: self.id, attribute, uri, origin, identity, payload });
        self.enter(state, Phase::Requested, None);
        if is_stream {
            (self.lifecycle.is_byte_stream, self.lifecycle.owes_reset) = (true, true);
            self.events.add_inbox_before_opening();
            self.welcome(state);
        }
        Ok(())
    }

    fn on_welcome(&mut self, state: &mut EndpointState, terms: Terms) -> Result<(), BadFrame> {
        self.agree(terms)?;
        self.lifecycle.confirm();
        self.open(state);
        // The server sends no datagram until a frame has shown it that we know the connection to be open.
        if self.uses_datagrams() {
            self.receiver.owe_ack_frame(0);
        }
        self.report_connect(state, Ok(()));
        Ok(())
    }

    fn on_reject(&mut self, state: &mut EndpointState, flags: u8, reason: Span<'_>) -> Result<(), BadFrame> {
        let error = match Refusal::from_flags(flags) {
            Some(busy @ Refusal::Busy) => self.peer.unreachable(busy.explanation().into()),
            Some(refusal) => self.peer.unauthenticated(refusal.explanation()),
            None if reason.len() > MAX_PAYLOAD => return Err(BadFrame("a reject reason over the limit")),
            // The reason could be anybody's words.
            None if self.lifecycle.key_exchange.is_some() => self.peer.unauthenticated(UNPROVEN),
            None => Error::Rejected { reason: reason.to_vec() },
        };
        self.end(state, DisconnectReason::Closed, error);
        Ok(())
    }
}
