//! The `ofi` link: channels on one reliable datagram endpoint, which has no connections and reports no deaths.
//!
//! Deadlines count our own ticks and not time, so that a pause of this process is never blamed on a peer.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use super::attempts::{self, Attempts};
use super::buffers::Buffers;
use super::lookups::Lookups;
use super::names::{self, Form};
use super::neighbours::Neighbour;
use super::notices::{Directory, Inbox, Notice, Say};
use super::packet::{self, Id};
use super::raw::{self, AddressVector, Code, Completions, Domain, Endpoint, Peer};
use super::streams::{RETRY, State, Stream, Streams, cause_of};
use super::{Usage, devices, listen_error, sockets, wrong_family, wrong_peer};
use crate::error::{Error, Result};
use crate::link::{Cause, Channel, Header, Link, Rest, Sink, Token, Traits};
use crate::memory::Span;
use crate::origin::Origin;
use crate::uri::{self, Address, MAX_URI, Parsed, Transport};

const TICK: Duration = Duration::from_millis(250);
/// Ticks between a channel's heartbeats.
const BEAT: u32 = 4;
/// A silent peer is gone if the provider refuses packets for it for this many ticks.
const REFUSED: u32 = 12;
/// A peer is gone after this many silent ticks, whatever the provider says.
const SILENT: u32 = 240;
/// A packet is lost if it is awaited for this many ticks in which its sender was heard.
const MISSING: u32 = 10;
/// The notices for closed channels that may wait for the provider.
const MAX_FAREWELLS: usize = 1024;
const RECEIVES: usize = 32;

const TRAITS: Traits = Traits {
    transport: Transport::Ofi,
    chunk: packet::MAX_MESSAGE,
    data_chunk: packet::MAX_MESSAGE,
    datagram: None,
    direct: None,
    outlasts_close: false,
    origin: Origin::Unknown,
};

/// What tells whether a channel's peer lives.
#[derive(Default)]
struct Watch {
    peer: Peer,
    /// The provider has yet to take the channel's latest notice.
    owed: bool,
    heard: bool,
    /// The peer has closed, after sending `announced` packets.
    closing: bool,
    announced: u64,
    /// The packets that had been received by the last tick.
    received: u64,
    /// Ticks for which each has been so.
    silent: u32,
    refused: u32,
    missing: u32,
}

/// An endpoint and its channels.
pub(super) struct Connectionless {
    neighbour: Option<Neighbour>,
    streams: Streams,
    directory: Directory,
    inbox: Inbox,
    /// By the channel's index.
    watches: Vec<Watch>,
    /// Our channels by their peers' ids, so that a repeated `Open` opens nothing.
    opened: HashMap<(Peer, Id), Id>,
    lookups: Lookups,
    /// The opening channels whose peer was given by name.
    attempts: HashMap<Id, Attempts>,
    dial_only: bool,
    /// The peers with which a channel has opened since the provider's sockets were last claimed.
    unclaimed: HashSet<SocketAddr>,
    next_claim: Instant,
    /// The channels whose notice is owed.
    owing: Vec<Id>,
    /// With the tick at which each is given up.
    farewells: Vec<(Peer, Notice, u32)>,
    ticks: u32,
    next_tick: Instant,
    address: Address,
    name: Vec<u8>,
    form: Form,
    /// The queue may hold something that its descriptor does not show.
    unread: bool,
}

impl Connectionless {
    /// Returns the link, and the address at which peers reach it.
    pub(super) fn open(provider: &str, place: &str, address: &Address, usage: Usage) -> Result<(Self, Address)> {
        let info = devices::choose_connectionless(provider, place, address)?;
        let form = Form::of(&info);
        let open = || {
            let domain = Domain::open(info)?;
            let (completions, vector) = (Completions::open(&domain, 4096, true)?, AddressVector::open(&domain)?);
            let endpoint = Endpoint::connectionless(&domain, &completions, &vector)?;
            let name = endpoint.name()?;
            Ok((Buffers::new(domain, completions, endpoint, packet::capacity(TRAITS.chunk), RECEIVES)?, vector, name))
        };
        let (buffers, vector, name) = sockets::claim_new(open).map_err(|code| listen_error(address, code))?;
        let address = Address::Ofi { provider: provider.into(), address: form.print(&name) };
        Error::check_size("endpoint's URI", address.to_string().len(), MAX_URI)?;
        let neighbour = (provider == "shm").then(|| Neighbour::new(buffers.receiver().clone(), &name));
        let link = Self {
            streams: Streams::new(buffers),
            // A peer on shm goes on using the place that it was given, even once that is another's.
            directory: Directory::new(vector, neighbour.is_none()),
            neighbour,
            inbox: Inbox::default(),
            watches: Vec::new(),
            opened: HashMap::new(),
            lookups: Lookups::default(),
            attempts: HashMap::new(),
            dial_only: usage.dial_only,
            unclaimed: HashSet::new(),
            next_claim: Instant::now(),
            owing: Vec::new(),
            farewells: Vec::new(),
            ticks: 0,
            next_tick: Instant::now(),
            address: address.clone(),
            name,
            form,
            unread: true,
        };
        Ok((link, address))
    }

    /// Whether a name is one that our endpoint could send to.
    fn is_like_ours(&self, name: &[u8]) -> bool {
        let family = |name| raw::socket_from_name(name).map(|socket| socket.is_ipv4());
        names::trimmed(name).len() <= self.name.len()
            && (self.form != Form::Socket || family(name) == family(&self.name))
            || self.form == Form::Text
    }

    fn add(&mut self, token: Token, peer: Peer) -> Result<Id> {
        let id = self.streams.add(token, Some((self.streams.buffers.receiver().clone(), peer)))?;
        self.watch(id, peer);
        Ok(id)
    }

    fn watch(&mut self, id: Id, peer: Peer) {
        let index = id.index() as usize;
        self.watches.resize_with(self.watches.len().max(index + 1), Watch::default);
        self.watches[index] = Watch { peer, ..Watch::default() };
    }

    /// Adds a channel that leads nowhere yet.
    fn add_unrouted(&mut self, token: Token) -> Result<Id> {
        let id = self.streams.add(token, None)?;
        self.watch(id, raw::NO_PEER);
        Ok(id)
    }

    fn route(&mut self, id: Id, socket: SocketAddr) -> Result<(), Cause> {
        let name = raw::socket_to_name(socket);
        if !self.is_like_ours(&name) {
            return Err(Cause::Gone(wrong_family(!socket.is_ipv4())));
        }
        let peer = self.directory.enter(&name).map_err(|code| cause_of(code, "connect"))?;
        self.streams.table[id.index() as usize].route = Some((self.streams.buffers.receiver().clone(), peer));
        self.watch(id, peer);
        Ok(())
    }

    /// Gives up the address that a channel is dialling, which has `failed` or is only slow, and dials the next.
    fn dial_next(&mut self, id: Id, mut failed: Option<Cause>, now: Instant) {
        while let Some(attempts) = self.attempts.get_mut(&id) {
            match attempts.advance(failed, now).map(|socket| self.route(id, socket)) {
                Ok(Ok(())) => return self.announce(id),
                Ok(Err(cause)) => failed = Some(cause),
                Err(cause) => {
                    self.attempts.remove(&id);
                    return self.streams.fail(id, cause);
                }
            }
        }
    }

    /// Fails a channel, unless it has another address to try.
    fn fail(&mut self, id: Id, cause: Cause) {
        match self.attempts.contains_key(&id) {
            true => self.dial_next(id, Some(cause), Instant::now()),
            false => self.streams.fail(id, cause),
        }
    }

    fn tend_dials(&mut self, now: Instant) {
        for (id, ends, found) in self.lookups.take_finished() {
            match found {
                Ok(sockets) => {
                    self.attempts.insert(id, Attempts::new(&sockets, now, ends));
                    self.dial_next(id, None, now);
                }
                Err(cause) => self.streams.fail(id, cause),
            }
        }
        for id in attempts::overdue(&self.attempts, now) {
            self.dial_next(id, None, now);
        }
    }

    /// Keeps the sockets of new channels from the programs that this process starts. The search is long, so it is rare.
    fn claim_sockets(&mut self, now: Instant) {
        if !self.unclaimed.is_empty()
            && now >= self.next_claim
            && let Some(ours) = self.socket_in(&self.name)
        {
            sockets::claim_joined(ours, &std::mem::take(&mut self.unclaimed));
            self.next_claim = now + TICK;
        }
    }

    /// The IP address in a name, if this provider's names are such.
    fn socket_in(&self, name: &[u8]) -> Option<SocketAddr> {
        let read = |name| raw::socket_from_name(name).filter(|_| self.form == Form::Socket);
        let mut socket = read(name)?;
        // A peer's name has its own number for the zone of a link-local address, and not ours.
        if let (SocketAddr::V6(socket), Some(SocketAddr::V6(ours))) = (&mut socket, read(&self.name))
            && socket.scope_id() != 0
        {
            socket.set_scope_id(ours.scope_id());
        }
        Some(socket)
    }

    /// Sends a channel's notice, now or when the provider will take it.
    fn announce(&mut self, id: Id) {
        let watch = &self.watches[id.index() as usize];
        if !watch.owed && !self.try_announce(id) {
            self.owing.push(id);
        }
    }

    /// Returns false if it must be tried again.
    fn try_announce(&mut self, id: Id) -> bool {
        let Some(stream) = self.streams.find(id) else { return true };
        let say = match stream.state {
            State::Opening => Say::Open,
            State::Up => Say::Alive,
            State::Broken(..) | State::Ended => return true,
        };
        let notice = Notice { say, from: id, to: stream.peer_id, sent: stream.sent };
        let watch = &mut self.watches[id.index() as usize];
        let outcome = notice.send(&self.name, watch.peer, &mut self.streams.buffers);
        watch.owed = outcome == Err(Code::AGAIN);
        match outcome {
            Ok(()) | Err(Code::AGAIN) => {}
            Err(code) => self.fail(id, cause_of(code, "send a packet")),
        }
        outcome != Err(Code::AGAIN)
    }

    fn say_closed(&mut self, peer: Peer, from: Id, to: Id, sent: u64) {
        let notice = Notice { say: Say::Closed, from, to, sent };
        let refused = notice.send(&self.name, peer, &mut self.streams.buffers) == Err(Code::AGAIN);
        // If it is dropped, the peer's next heartbeat asks for another.
        if refused && self.farewells.len() < MAX_FAREWELLS {
            self.farewells.push((peer, notice, self.ticks.wrapping_add(BEAT)));
        }
    }

    fn retry(&mut self) {
        let mut owing = std::mem::take(&mut self.owing);
        owing.retain(|&id| !self.try_announce(id));
        self.owing.append(&mut owing);
        self.farewells.retain(|&(peer, notice, until)| {
            until != self.ticks && notice.send(&self.name, peer, &mut self.streams.buffers) == Err(Code::AGAIN)
        });
    }

    #[cold]
    fn read_notices(&mut self, sink: &mut dyn Sink) {
        if self.inbox.0.iter().any(|(notice, _)| notice.say == Say::Open) {
            self.streams.drain(sink, &mut self.inbox);
        }
        let mut notices = std::mem::take(&mut self.inbox.0);
        for (notice, sender) in notices.drain(..) {
            let known = |stream: &&mut Stream| [notice.from, Id::default()].contains(&stream.peer_id);
            let socket = self.socket_in(sender.bytes());
            if let Some(stream) = self.streams.find(notice.to).filter(known) {
                if let (State::Opening, Some(socket)) = (&stream.state, socket) {
                    self.settle_on(notice.to, socket);
                }
                self.note(notice, sink);
            } else if notice.say != Say::Closed
                && self.is_like_ours(sender.bytes())
                && let Ok(peer) =
                    self.directory.enter(socket.map(raw::socket_to_name).as_deref().unwrap_or(sender.bytes()))
            {
                match notice.say {
                    Say::Open if !self.dial_only => {
                        self.unclaimed.extend(socket);
                        self.answer(peer, notice.from, sink);
                    }
                    _ => self.say_closed(peer, notice.to, notice.from, 0),
                }
            }
        }
        self.inbox.0 = notices;
        self.claim_sockets(Instant::now());
    }

    fn answer(&mut self, peer: Peer, from: Id, sink: &mut dyn Sink) {
        if let Some(&id) = self.opened.get(&(peer, from)) {
            return self.announce(id);
        }
        let Ok(id) = self.add(0, peer) else { return self.say_closed(peer, Id::default(), from, 0) };
        self.opened.insert((peer, from), id);
        let stream = &mut self.streams.table[id.index() as usize];
        stream.peer_id = from;
        stream.token = sink.incoming(Channel(id.index()), TRAITS);
        self.streams.bring_up(id);
        self.announce(id);
    }

    /// Ends a channel's attempts. The answer may have come from an address whose turn is over.
    fn settle_on(&mut self, id: Id, socket: SocketAddr) {
        self.unclaimed.insert(socket);
        if self.attempts.remove(&id).is_some_and(|attempts| attempts.includes(socket))
            && let Err(cause) = self.route(id, socket)
        {
            self.streams.fail(id, cause);
        }
    }

    /// Takes a notice for one of our channels.
    fn note(&mut self, notice: Notice, sink: &mut dyn Sink) {
        let index = notice.to.index() as usize;
        let (stream, watch) = (&mut self.streams.table[index], &mut self.watches[index]);
        stream.peer_id = notice.from;
        watch.heard = true;
        watch.announced = watch.announced.max(notice.sent);
        watch.closing |= notice.say == Say::Closed;
        if watch.closing && stream.received >= watch.announced {
            return self.streams.end(notice.to, Cause::Gone("the peer closed the connection".into()), sink);
        }
        self.streams.bring_up(notice.to);
    }

    fn tick(&mut self) {
        self.ticks = self.ticks.wrapping_add(1);
        for index in 0..self.watches.len() {
            let is_live =
                |stream: &&Stream| matches!(stream.state, State::Opening | State::Up) && stream.route.is_some();
            let Some(stream) = self.streams.table.get(index).filter(is_live) else { continue };
            let (id, watch) = (stream.id, &mut self.watches[index]);
            if let Some(reason) = watch.tick(stream.received, stream.refused) {
                self.fail(id, Cause::Gone(reason.into()));
            } else if !watch.closing && self.ticks.wrapping_add(index as u32).is_multiple_of(BEAT) {
                self.announce(id);
            }
        }
    }
}

impl Watch {
    /// Returns why the channel is over, if it is.
    fn tick(&mut self, received: u64, refused: bool) -> Option<&'static str> {
        let advanced = std::mem::replace(&mut self.received, received) != received;
        let heard = std::mem::take(&mut self.heard) || advanced;
        let awaited = received < self.announced;
        self.silent = if heard { 0 } else { self.silent + 1 };
        self.refused = if heard || !(refused || self.owed) { 0 } else { self.refused + 1 };
        self.missing = if advanced || !awaited { 0 } else { self.missing + u32::from(heard || self.closing) };
        match () {
            _ if self.closing && (!awaited || self.missing > MISSING) => Some("the peer closed the connection"),
            _ if self.refused > REFUSED => Some("the provider finds nobody there"),
            _ if self.silent > SILENT => Some("the peer does not answer"),
            _ if self.missing > MISSING => Some("the provider lost a packet"),
            _ => None,
        }
    }
}

impl Link for Connectionless {
    fn connect(&mut self, peer: &Address, token: Token, timeout: Duration) -> Result<(Channel, Traits)> {
        let name = match (peer, &self.address) {
            (Address::Ofi { provider, address }, Address::Ofi { provider: ours, .. }) if provider == ours => {
                if let (Form::Socket, Some(Parsed::Named(_, host, port))) = (self.form, uri::host_and_port(address)) {
                    let id = self.add_unrouted(token)?;
                    self.lookups.start(id, attempts::end_of(timeout), host, port);
                    return Ok((Channel(id.index()), TRAITS));
                }
                self.form.parse(address, peer)?
            }
            _ => return Err(wrong_peer(&self.address, peer)),
        };
        if !self.is_like_ours(&name) {
            let reason = format!("its address is not of the same kind as this endpoint's, {}", self.address);
            return Err(Error::InvalidUri { uri: peer.to_string(), reason });
        }
        if self.neighbour.as_ref().is_some_and(|neighbour| neighbour.has_departed(&name)) {
            let id = self.add_unrouted(token)?;
            self.streams.fail(id, Cause::Gone("that endpoint is closed".into()));
            return Ok((Channel(id.index()), TRAITS));
        }
        let entered =
            self.directory.enter(&name).map_err(|code| match cause_of(code, &format!("connect to {peer}")) {
                Cause::Local(error) => error,
                _ => Error::Unreachable { uri: peer.to_string(), reason: format!("the provider refuses it: {code}") },
            })?;
        let id = self.add(token, entered)?;
        self.announce(id);
        Ok((Channel(id.index()), TRAITS))
    }

    #[inline]
    fn send(&mut self, channel: Channel, header: Header, body: &[Span<'_>]) -> bool {
        self.streams.send(channel.index(), header, body)
    }

    fn close(&mut self, channel: Channel) {
        let (stream, watch) = (self.streams.remove(channel.index()), &self.watches[channel.index()]);
        self.opened.remove(&(watch.peer, stream.peer_id));
        self.attempts.remove(&stream.id);
        self.lookups.cancel(stream.id);
        if stream.peer_id != Id::default() && !watch.closing {
            self.say_closed(watch.peer, stream.id, stream.peer_id, stream.sent);
        }
        self.unread = true;
    }

    #[inline]
    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        if self.streams.table.is_empty() {
            return false;
        }
        let happened = self.streams.poll(sink, &mut self.inbox);
        if !self.inbox.0.is_empty() {
            self.read_notices(sink);
        }
        happened
    }

    fn tend(&mut self, sink: &mut dyn Sink, now: Instant, signalled: bool) -> bool {
        let blind = self.streams.buffers.completions().descriptor().is_none();
        let look = std::mem::take(&mut self.unread) || signalled || blind;
        if !look && self.streams.table.is_empty() && self.farewells.is_empty() {
            return false;
        }
        let mut happened = look && self.streams.read(sink, &mut self.inbox);
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            self.tick();
            self.directory.sweep(self.streams.table.iter().map(|(index, _)| self.watches[index].peer), now);
        }
        self.tend_dials(now);
        self.claim_sockets(now);
        self.retry();
        if self.streams.has_broken() {
            let quiet = self.streams.drain(sink, &mut self.inbox);
            for (id, cause) in self.streams.take_broken(quiet, now) {
                self.streams.end(id, cause, sink);
            }
            happened = true;
        }
        if !self.inbox.0.is_empty() {
            self.read_notices(sink);
        }
        happened |= self.streams.tend(sink);
        // With no channels nothing polls, so the descriptor must stay ready to tell of the next one.
        if self.streams.table.is_empty() {
            self.arm();
        }
        happened
    }

    fn arm(&mut self) -> Rest {
        let rest = self.streams.arm();
        self.unread = rest == Rest::Busy;
        let blind = self.streams.buffers.completions().descriptor().is_none();
        let dialling = self.lookups.any() || !self.attempts.is_empty();
        match rest {
            Rest::UntilSignalled if blind || dialling || !self.owing.is_empty() || !self.farewells.is_empty() => {
                Rest::For(RETRY)
            }
            Rest::UntilSignalled if !self.streams.table.is_empty() => {
                Rest::For(self.next_tick.saturating_duration_since(Instant::now()))
            }
            rest => rest,
        }
    }

    fn descriptors(&self) -> Vec<RawFd> {
        self.streams.buffers.completions().descriptor().into_iter().collect()
    }
}

impl Drop for Connectionless {
    fn drop(&mut self) {
        let open: Vec<_> = self.streams.table.iter().map(|(index, _)| index as u32).collect();
        for index in open {
            self.close(Channel(index));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ticks until a channel is given up, if it is within a thousand.
    fn lifetime(mut watch: Watch, heard: bool, refused: bool) -> Option<u32> {
        (0..1000).find(|_| {
            watch.heard = heard;
            watch.tick(0, refused).is_some()
        })
    }

    #[test]
    fn a_channel_is_given_up_only_for_silence_or_a_lost_packet() {
        assert_eq!(lifetime(Watch::default(), true, true), None);
        assert_eq!(lifetime(Watch::default(), false, true), Some(REFUSED));
        assert_eq!(lifetime(Watch::default(), false, false), Some(SILENT));
        assert_eq!(lifetime(Watch { announced: 1, ..Watch::default() }, true, false), Some(MISSING));
        assert_eq!(lifetime(Watch { announced: 1, ..Watch::default() }, false, false), Some(SILENT));
    }
}
