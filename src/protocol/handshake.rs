//! Opening a connection: connect, accept, reject, and the choice of a version.

use std::time::Duration;

use zerocopy::IntoBytes;

use super::conn::Conn;
use super::event::{General, Notice};
use super::hub::Hub;
use super::keys;
use super::names::{Id, Report};
use super::peer::{Exchange, Phase, Request};
use super::settings::{Attribute, MAX_MESSAGE, MAX_PAYLOAD};
use super::state::{Protocol, find};
use super::wire::{self, BadFrame, Hello, MAGIC, Versions, WINDOW, Welcome, feature, flag, kind};
use crate::error::{DisconnectReason, Error, Result};
use crate::link::{Dialled, Header};
use crate::memory::Span;
use crate::uri::Address;

/// How long a peer that opened a channel has to say `HELLO`.
const HELLO_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a server and a client cannot authenticate. Each is the flags of a `REJECT`, after those in [`flag`].
#[derive(Clone, Copy)]
pub(super) enum Refusal {
    KeylessClient = 3,
    KeylessServer = 4,
    WrongKey = 5,
}

impl Refusal {
    const ALL: [Self; 3] = [Self::KeylessClient, Self::KeylessServer, Self::WrongKey];

    fn explanation(self) -> &'static str {
        match self {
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
    ) -> Result<Id> {
        Error::check_size("connect payload", payload.len(), MAX_PAYLOAD)?;
        if self.core.hub.connects >= self.core.hub.settings.max_operations {
            let reason = "too many connects are unfinished: take their events, or raise max_operations".into();
            return Err(Error::Exhausted { action: format!("connect to {address}"), reason });
        }
        let _span = tracing::debug_span!("connect", peer = %address).entered();
        tracing::debug!(peer = %address, ?attribute, "connecting");
        let id = self.core.next_id();
        let hub = &mut self.core.hub;
        let timeout = timeout.unwrap_or(hub.settings.connect_timeout);
        let nonce = hub.settings.key.is_some().then(keys::nonce).transpose()?;
        let Dialled { route, traits, from } = self.links.connect(address, id.token(), timeout)?;
        let uri = from.filter(|_| !hub.settings.advertises).map_or_else(|| hub.uri.clone(), Address::to_string);
        let mut conn = Conn::new(id, Phase::Connecting, route, traits, hub);
        (conn.peer.context, conn.peer.uri, conn.life.connect) = (context, address.to_string(), Some(report));
        conn.set_attribute(attribute);
        let hello = Hello {
            max_message: (conn.peer.max_message as u32).into(),
            window: WINDOW.into(),
            attribute: wire::encode(&wire::ATTRIBUTES, attribute),
            uri_len: uri.len() as u8,
        };
        let body = [versions(hub).as_bytes(), hello.as_bytes(), uri.as_bytes(), payload].concat();
        match nonce {
            Some(nonce) => conn.offer_key(hub, nonce, body),
            None => conn.say_hello(hub, body),
        }
        conn.enter(hub, Phase::Connecting, Some(timeout));
        hub.connects += 1;
        self.core.conns.insert(conn);
        self.pump_dirty();
        Ok(id)
    }

    /// Accepts a request. An event tells the outcome.
    pub(crate) fn accept(&mut self, id: Id, context: u64) {
        match self.welcome(id, context) {
            Some((conn, hub)) => conn.notify(hub, Notice::Accepted, context),
            None => self.core.hub.turns.add_general(General::AcceptFailed(context)),
        }
        self.pump_dirty();
    }

    /// Opens a requested connection, unless its peer has given up.
    pub(super) fn welcome(&mut self, id: Id, context: u64) -> Option<(&mut Conn, &mut Hub)> {
        let hub = &mut self.core.hub;
        hub.requests -= 1;
        let conn = find(&mut self.core.conns, id).filter(|conn| conn.phase == Phase::Requested)?;
        conn.peer.context = context;
        let max_message = (conn.peer.max_message as u32).into();
        let welcome = Welcome { version: conn.life.version.into(), max_message, window: WINDOW.into() };
        conn.rx.owe_handshake(kind::WELCOME, 0, features(conn.life.version), welcome.as_bytes().into());
        conn.open(hub);
        Some((conn, hub))
    }

    pub(crate) fn reject(&mut self, id: Id, reason: &[u8]) {
        self.core.hub.requests -= 1;
        if let Some(conn) = find(&mut self.core.conns, id).filter(|conn| conn.phase == Phase::Requested) {
            conn.reject(&mut self.core.hub, 0, reason);
            self.pump_dirty();
        }
    }
}

fn versions(hub: &Hub) -> Versions {
    let (oldest, newest) = hub.settings.versions;
    Versions { magic: MAGIC, oldest: oldest.into(), newest: newest.into() }
}

/// What we can do in a version.
fn features(version: u16) -> u32 {
    if version >= 2 { feature::OURS } else { 0 }
}

pub(super) fn parse_versions(body: Span<'_>) -> Result<((u16, u16), Span<'_>), BadFrame> {
    let (versions, rest) = wire::parse::<Versions>(body)?;
    if versions.magic != MAGIC {
        return Err(BadFrame("a handshake of some other protocol"));
    }
    Ok(((versions.oldest.get(), versions.newest.get()), rest))
}

fn incompatible(ours: (u16, u16), theirs: (u16, u16)) -> Error {
    Error::Incompatible { ours: ours.0..=ours.1, theirs: theirs.0..=theirs.1 }
}

impl Conn {
    pub(super) fn await_hello(&mut self, hub: &mut Hub) {
        let keyed = hub.settings.key.is_some();
        self.life.exchange = keyed.then(|| Box::new(Exchange::ClientNonce));
        self.enter(hub, Phase::Greeting, Some(if keyed { keys::STEP_TIMEOUT } else { HELLO_TIMEOUT }));
    }

    pub(super) fn say_hello(&mut self, hub: &Hub, body: Vec<u8>) {
        self.rx.owe_handshake(kind::HELLO, 0, features(hub.settings.versions.1), body);
    }

    fn set_attribute(&mut self, attribute: Attribute) {
        self.peer.attribute = attribute;
        if let Some(limit) = self.traits.datagram.filter(|_| self.uses_datagrams()) {
            self.peer.max_message = self.peer.max_message.min(limit);
        }
    }

    fn agree(&mut self, header: Header, max_message: u32, window: u32) -> Result<(), BadFrame> {
        if !(wire::cost(MAX_MESSAGE)..=1 << 30).contains(&window) {
            return Err(BadFrame("a window that no connection can work with"));
        }
        self.tx.open(window);
        self.life.features = features(self.life.version) & header.ack();
        self.peer.max_message = self.peer.max_message.min(max_message as usize);
        if self.life.features & feature::LONG_MESSAGES == 0 {
            self.peer.max_message = self.peer.max_message.min(MAX_MESSAGE);
        }
        Ok(())
    }

    fn open(&mut self, hub: &mut Hub) {
        tracing::debug!(peer = self.peer.uri, transport = %self.peer.transport, "connected");
        self.wants_events = true;
        self.counters.connections_opened += 1;
        self.limits.keepalive = hub.settings.limits.keepalive;
        self.enter(hub, Phase::Open, None);
    }

    pub(super) fn reject(&mut self, hub: &mut Hub, flags: u8, reason: &[u8]) {
        self.counters.requests_rejected += 1;
        let body = [versions(hub).as_bytes(), reason].concat();
        self.rx.owe_handshake(kind::REJECT, flags, 0, body);
        self.enter(hub, Phase::Leaving, Some(hub.settings.linger));
    }

    /// Rejects a peer that may be a stranger, who must not get a long linger to stay in.
    fn turn_away(&mut self, hub: &mut Hub, flags: u8, reason: &[u8]) {
        self.reject(hub, flags, reason);
        if hub.settings.key.is_some() {
            self.clock.start_phase(Some(hub.settings.linger.min(keys::STEP_TIMEOUT)));
        }
    }

    /// Rejects over the key. The words go along for a client of version 1, which takes them for a program's reason.
    pub(super) fn refuse(&mut self, hub: &mut Hub, refusal: Refusal) {
        tracing::warn!(origin = %self.peer.origin, "refused a peer: {}", refusal.explanation());
        self.turn_away(hub, refusal as u8, refusal.explanation().as_bytes());
    }

    /// Takes the newest version that the client speaks too, or rejects it and returns false.
    pub(super) fn choose_version(&mut self, hub: &mut Hub, theirs: (u16, u16)) -> bool {
        let ours = hub.settings.versions;
        self.life.version = ours.1.min(theirs.1);
        let agreed = self.life.version >= ours.0.max(theirs.0);
        if !agreed {
            tracing::warn!("refused a peer: {}", incompatible(ours, theirs));
            self.turn_away(hub, flag::VERSION, &[]);
        }
        agreed
    }

    pub(super) fn take_handshake(&mut self, hub: &mut Hub, header: Header, body: Span<'_>) -> Result<(), BadFrame> {
        // Every way out of here that leaves no exchange has either seen the proof, or ends the connection.
        if let Some(exchange) = self.life.exchange.take_if(|_| header.kind() != kind::REJECT) {
            return self.take_exchange(hub, *exchange, header, body);
        }
        match (self.phase, header.kind()) {
            (Phase::Greeting, kind::HELLO) => self.take_hello(hub, header, body),
            (Phase::Connecting, kind::WELCOME) => self.take_welcome(hub, header, wire::parse(body)?.0),
            (Phase::Connecting, kind::REJECT) => self.take_reject(hub, header.flags(), body),
            _ => Err(BadFrame("a frame that is not part of the handshake")),
        }
    }

    fn take_hello(&mut self, hub: &mut Hub, header: Header, body: Span<'_>) -> Result<(), BadFrame> {
        let (theirs, rest) = parse_versions(body)?;
        if !self.choose_version(hub, theirs) {
            return Ok(());
        }
        if header.flags() == keys::NONCE && hub.settings.key.is_none() {
            self.refuse(hub, Refusal::KeylessServer);
            return Ok(());
        }
        let (hello, rest) = wire::parse::<Hello>(rest)?;
        let (uri, payload) = rest.split(hello.uri_len.into()).ok_or(BadFrame("a URI that is cut short"))?;
        let uri = String::from_utf8(uri.to_vec()).ok().filter(|uri| uri.bytes().all(|byte| byte.is_ascii_graphic()));
        self.peer.uri = uri.ok_or(BadFrame("a URI that is not text"))?;
        if payload.len() > MAX_PAYLOAD {
            return Err(BadFrame("a connect payload over the limit"));
        }
        self.set_attribute(wire::decode(&wire::ATTRIBUTES, hello.attribute)?);
        self.agree(header, hello.max_message.get(), hello.window.get())?;
        if hub.requests >= hub.settings.max_requests {
            tracing::warn!(peer = self.peer.uri, "refused a peer: too many connect requests are unanswered");
            self.reject(hub, flag::BUSY, &[]);
            return Ok(());
        }
        hub.requests += 1;
        let (attribute, uri, origin) = (self.peer.attribute, self.peer.uri.clone(), self.peer.origin);
        let request = Request { id: self.id, attribute, uri, origin, payload: hub.pool.fill(&[payload]) };
        hub.turns.add_general(General::Request(Box::new(request)));
        self.enter(hub, Phase::Requested, None);
        Ok(())
    }

    fn take_welcome(&mut self, hub: &mut Hub, header: Header, welcome: Welcome) -> Result<(), BadFrame> {
        let (oldest, newest) = hub.settings.versions;
        self.life.version = welcome.version.get();
        if !(oldest..=newest).contains(&self.life.version) {
            return Err(BadFrame("a version that we never offered"));
        }
        self.agree(header, welcome.max_message.get(), welcome.window.get())?;
        self.open(hub);
        self.life.confirmed = true;
        if self.uses_datagrams() {
            self.rx.owe_signal(0);
        }
        self.report_connect(hub, Ok(()));
        Ok(())
    }

    fn take_reject(&mut self, hub: &mut Hub, flags: u8, body: Span<'_>) -> Result<(), BadFrame> {
        let (theirs, reason) = parse_versions(body)?;
        let error = match flags {
            flag::VERSION if self.life.exchange.is_some() && theirs.1 < keys::FIRST_VERSION => {
                self.unauthenticated("the server is of an older release, which has no keys: upgrade it")
            }
            flag::VERSION => incompatible(hub.settings.versions, theirs),
            flag::BUSY => {
                let reason = "it has too many unanswered connect requests: try later, or raise its max_requests";
                Error::Unreachable { uri: self.peer.uri.clone(), reason: reason.into() }
            }
            _ if reason.len() > MAX_PAYLOAD => return Err(BadFrame("a reject reason over the limit")),
            _ => match Refusal::ALL.into_iter().find(|&refusal| refusal as u8 == flags) {
                Some(refusal) => self.unauthenticated(refusal.explanation()),
                // Its reason could be anybody's words.
                None if self.life.exchange.is_some() => self.unauthenticated(keys::UNPROVEN),
                None => Error::Rejected { reason: reason.to_vec() },
            },
        };
        self.end(hub, DisconnectReason::Closed, error);
        Ok(())
    }
}
