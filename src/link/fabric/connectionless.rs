//! The `ofi` link: channels on one reliable datagram endpoint, which has no connections and reports no deaths.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attempts::{self, Attempts};
use super::buffers::Buffers;
use super::gate::Gate;
use super::ledger::Ledger;
use super::lookups::Lookups;
use super::names::{self, Form};
use super::neighbours::Neighbour;
use super::notices::{Directory, Inbox, Notice, Say};
use super::packet::{self, Id};
use super::provider::{Death, Provider};
use super::raw::{self, AddressVector, Code, Complaints, Completions, Domain, Endpoint, Outcome, Peer};
use super::regions::Regions;
use super::streams::{Extras, RETRY, State, Stream, Streams, cause_of};
use super::watch::{BEAT, TICK, Watch};
use super::{Usage, devices, listen_error, sockets, wrong_family, wrong_peer};
use crate::error::{Error, Result};
use crate::link::{Cause, Channel, Grant, Header, Link, Moved, Rest, Sink, Token, Traits, Transfer};
use crate::memory::{Access, Memory, Span};
use crate::origin::Origin;
use crate::uri::{self, Address, MAX_URI, Parsed, Transport};

/// The notices that are not heartbeats and may wait for the provider.
const MAX_FAREWELLS: usize = 1024;
const RECEIVES: usize = 32;
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);

const TRAITS: Traits = Traits {
    transport: Transport::Ofi,
    chunk: packet::MAX_MESSAGE,
    data_chunk: packet::MAX_MESSAGE,
    datagram: None,
    direct: None,
    outlasts_close: false,
    origin: Origin::Unknown,
};

/// Where the completions go that are not of channels' packets.
struct Aside {
    inbox: Inbox,
    regions: Regions,
}

impl Extras for Aside {
    fn stray(&mut self, packet: &[u8]) {
        self.inbox.take(packet);
    }

    fn finished(&mut self, label: u32, outcome: Outcome, streams: &mut Streams, sink: &mut dyn Sink) {
        self.regions.transfers.finished(label, outcome, streams, sink);
    }
}

/// An endpoint and its channels.
pub(super) struct Connectionless {
    neighbour: Option<Neighbour>,
    streams: Streams,
    directory: Directory,
    // The endpoint closes before this goes.
    aside: Aside,
    complaints: Option<Complaints>,
    provider: Provider,
    traits: Traits,
    /// What to say once the transfers that use those keys have finished.
    releases: Vec<(Peer, Notice)>,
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
    /// Since when there has been no traffic but heartbeats.
    quiet_since: Instant,
}

impl Connectionless {
    /// Returns the link, and the address at which peers reach it.
    pub(super) fn open(provider: &str, place: &str, address: &Address, usage: Usage) -> Result<(Self, Address)> {
        let info = devices::choose_connectionless(provider, place, address)?;
        let (form, known) = (Form::of(&info), Provider::named(provider));
        let open = || {
            let domain = Domain::open(info)?;
            let (completions, vector) =
                (Completions::open(&domain, 4096, known.signals())?, AddressVector::open(&domain)?);
            let complaints = (known == Provider::Efa).then(|| Complaints::open(&domain)).transpose()?;
            let endpoint = Endpoint::connectionless(&domain, &completions, &vector, complaints.as_ref())?;
            let regions = Regions::new(domain.native().filter(|_| !endpoint.emulates_rma(&domain)));
            let name = endpoint.name()?;
            let buffers = Buffers::new(domain, completions, endpoint, packet::capacity(TRAITS.chunk), RECEIVES)?;
            Ok((buffers, vector, complaints, regions, name))
        };
        let opened = raw::with_own_settings(provider, || sockets::claim_new(open));
        let (buffers, vector, complaints, regions, mut name) = opened.map_err(|code| listen_error(address, code))?;
        let mut streams = Streams::new(buffers, Ledger::new(None));
        streams.gate = (known == Provider::Psm3).then(|| Gate::open(&mut name));
        let address = Address::Ofi { provider: provider.into(), address: form.print(&name) };
        Error::check_size("endpoint's URI", address.to_string().len(), MAX_URI)?;
        let neighbour = (known == Provider::Shm).then(|| Neighbour::new(streams.buffers.receiver().clone(), &name));
        let link = Self {
            streams,
            // A peer on shm goes on using the place that it was given, even once that is another's.
            directory: Directory::new(vector, neighbour.is_none()),
            neighbour,
            traits: Traits { direct: regions.direct(known), ..TRAITS },
            aside: Aside { inbox: Inbox::default(), regions },
            complaints,
            provider: known,
            releases: Vec::new(),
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
            quiet_since: Instant::now(),
        };
        Ok((link, address))
    }

    /// Whether a name is one that our endpoint could send to.
    fn is_like_ours(&self, name: &[u8]) -> bool {
        let family = |name| raw::socket_from_name(name).map(|socket| socket.is_ipv4());
        names::trimmed(name).len() <= self.name.len()
            && (self.form != Form::Socket || family(name) == family(&self.name))
            && self.streams.gate.as_ref().is_none_or(|gate| gate.is_like_ours(name))
            || self.form == Form::Text
    }

    fn enter(&mut self, name: &[u8]) -> Outcome<Peer> {
        let peer = self.directory.enter(name)?;
        self.streams.gate.iter_mut().for_each(|gate| gate.enter(peer, name));
        Ok(peer)
    }

    fn is_blind(&self) -> bool {
        self.streams.buffers.completions().descriptor().is_none()
    }

    /// How long a link with no descriptor sleeps between looks. More is likely to follow soon on any traffic.
    fn blind_sleep(&mut self) -> Duration {
        let now = Instant::now();
        if std::mem::take(&mut self.streams.had_traffic) || !self.aside.regions.transfers.is_idle() {
            self.quiet_since = now;
        }
        ((now - self.quiet_since) / 64).clamp(SHORTEST_SLEEP, RETRY)
    }

    fn add(&mut self, token: Token, peer: Peer) -> Result<Id> {
        let id = self.streams.add(token, Some((self.streams.buffers.receiver().clone(), peer)))?;
        self.watch(id, peer);
        Ok(id)
    }

    fn watch(&mut self, id: Id, peer: Peer) {
        let index = id.index() as usize;
        self.watches.resize_with(self.watches.len().max(index + 1), Watch::default);
        self.watches[index] = Watch::new(peer);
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
        let peer = self.enter(&name).map_err(|code| cause_of(code, "connect"))?;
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
        let watched = watch.is_suspect() && self.provider.death() == Death::FailedSend;
        let outcome = notice.send(&self.name, watch.peer, watched, &mut self.streams);
        watch.owed = outcome == Err(Code::AGAIN);
        match outcome {
            Ok(()) | Err(Code::AGAIN) => {}
            Err(code) => self.fail(id, cause_of(code, "send a packet")),
        }
        outcome != Err(Code::AGAIN)
    }

    fn say_closed(&mut self, peer: Peer, from: Id, to: Id, sent: u64) {
        self.say(peer, Notice { say: Say::Closed, from, to, sent });
    }

    /// Sends a notice now, or within a heartbeat if the provider will take it by then.
    fn say(&mut self, peer: Peer, notice: Notice) {
        let refused = notice.send(&self.name, peer, false, &mut self.streams) == Err(Code::AGAIN);
        // If it is dropped, the peer asks for another, or keeps some scratch pages.
        if refused && self.farewells.len() < MAX_FAREWELLS {
            self.farewells.push((peer, notice, self.ticks.wrapping_add(BEAT)));
        }
    }

    /// Releases one key of a channel's peer, or all, once no transfer uses it.
    fn release(&mut self, index: usize, key: Option<u64>) {
        let stream = &self.streams.table[index];
        let notice = Notice { say: Say::Released, from: stream.id, to: stream.peer_id, sent: key.unwrap_or(0) };
        self.releases.push((self.watches[index].peer, notice));
        self.send_releases();
    }

    fn send_releases(&mut self) {
        let transfers = &self.aside.regions.transfers;
        let is_due = |(_, notice): &mut (Peer, Notice)| !transfers.is_busy(notice.from, notice.key());
        for (peer, notice) in self.releases.extract_if(.., is_due).collect::<Vec<_>>() {
            self.say(peer, notice);
        }
    }

    #[inline]
    fn send_pings(&mut self) {
        while let Some((peer, sent)) = self.streams.gate.as_mut().and_then(|gate| gate.pings.pop()) {
            self.say(peer, Notice { say: Say::Ping, from: Id::default(), to: Id::default(), sent });
        }
    }

    fn take_ping_or_echo(&mut self, notice: Notice, sender: &[u8], sink: &mut dyn Sink) {
        if self.streams.gate.is_some()
            && self.is_like_ours(sender)
            && let (Ok(peer), Some(gate)) = (self.enter(sender), &mut self.streams.gate)
        {
            if notice.say == Say::Ping {
                return self.say(peer, Notice { say: Say::Echo, ..notice });
            }
            gate.take_echo(peer, notice.sent);
            self.streams.flush_all();
            self.aside.regions.transfers.tend(&mut self.streams, sink);
        }
    }

    /// Reports a channel closed, and cuts its transfers off from our regions if that can be done.
    fn end(&mut self, id: Id, cause: Cause, sink: &mut dyn Sink) {
        self.cut_off(id);
        self.streams.end(id, cause, sink);
    }

    fn cut_off(&mut self, id: Id) {
        if self.aside.regions.transfers.abandon(id) {
            self.aside.regions.aliases.cut_off(id);
        }
    }

    /// Whether an adapter has transfers of a channel's, which only it can end.
    fn awaits_adapter(regions: &Regions, id: Id) -> bool {
        !regions.is_aliased() && regions.transfers.is_busy(id, None)
    }

    fn retry(&mut self) {
        self.send_releases();
        let mut owing = std::mem::take(&mut self.owing);
        owing.retain(|&id| !self.try_announce(id));
        self.owing.append(&mut owing);
        self.farewells.retain(|&(peer, notice, until)| {
            until != self.ticks && notice.send(&self.name, peer, false, &mut self.streams) == Err(Code::AGAIN)
        });
    }

    #[cold]
    fn read_notices(&mut self, sink: &mut dyn Sink) {
        if self.aside.inbox.0.iter().any(|(notice, _)| notice.say == Say::Open) {
            self.streams.drain(sink, &mut self.aside);
        }
        let mut notices = std::mem::take(&mut self.aside.inbox.0);
        for (notice, sender) in notices.drain(..) {
            self.streams.had_traffic |= matches!(notice.say, Say::Open | Say::Rouse);
            match notice.say {
                Say::Rouse => {}
                Say::Released => self.aside.regions.aliases.release(notice.to, notice.key()),
                Say::Ping | Say::Echo => self.take_ping_or_echo(notice, sender.bytes(), sink),
                Say::Open | Say::Alive | Say::Closed => self.take_news_of_channel(notice, sender.bytes(), sink),
            }
        }
        self.aside.inbox.0 = notices;
        self.claim_sockets(Instant::now());
    }

    fn take_news_of_channel(&mut self, notice: Notice, sender: &[u8], sink: &mut dyn Sink) {
        let known = |stream: &&mut Stream| [notice.from, Id::default()].contains(&stream.peer_id);
        let socket = self.socket_in(sender);
        if let Some(stream) = self.streams.find(notice.to).filter(known) {
            if let (State::Opening, Some(socket)) = (&stream.state, socket) {
                self.settle_on(notice.to, socket);
            }
            self.note(notice, sink);
        } else if notice.say != Say::Closed
            && self.is_like_ours(sender)
            && let Ok(peer) = self.enter(socket.map(raw::socket_to_name).as_deref().unwrap_or(sender))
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

    fn answer(&mut self, peer: Peer, from: Id, sink: &mut dyn Sink) {
        if let Some(&id) = self.opened.get(&(peer, from)) {
            return self.announce(id);
        }
        let Ok(id) = self.add(0, peer) else { return self.say_closed(peer, Id::default(), from, 0) };
        self.opened.insert((peer, from), id);
        let stream = &mut self.streams.table[id.index() as usize];
        stream.peer_id = from;
        stream.token = sink.incoming(Channel(id.index()), self.traits);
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
        if watch.closing && stream.received >= watch.announced && !Self::awaits_adapter(&self.aside.regions, notice.to)
        {
            return self.end(notice.to, Cause::Gone("the peer closed the connection".into()), sink);
        }
        if stream.refused || watch.owed {
            self.streams.gate.iter_mut().for_each(|gate| gate.heard_from(watch.peer));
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
            let refused = stream.refused || watch.is_suspect() && self.provider.death() == Death::Silence;
            if let Some(reason) = watch.tick(stream.received, refused) {
                self.fail(id, Cause::Gone(reason.into()));
            } else if !watch.closing && self.ticks.wrapping_add(index as u32).is_multiple_of(BEAT) {
                self.announce(id);
            }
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
                    return Ok((Channel(id.index()), self.traits));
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
            return Ok((Channel(id.index()), self.traits));
        }
        let entered = match self.neighbour.as_ref().and_then(|neighbour| neighbour.alias(&name)) {
            Some(alias) => self.directory.enter_as(&name, &alias),
            None => self.enter(&name),
        };
        let entered = entered.map_err(|code| match cause_of(code, &format!("connect to {peer}")) {
            Cause::Local(error) => error,
            _ => Error::Unreachable { uri: peer.to_string(), reason: format!("the provider refuses it: {code}") },
        })?;
        let id = self.add(token, entered)?;
        self.announce(id);
        Ok((Channel(id.index()), self.traits))
    }

    #[inline]
    fn send(&mut self, channel: Channel, header: Header, body: &[Span<'_>]) -> bool {
        self.streams.send(channel.index(), header, body)
    }

    fn close(&mut self, channel: Channel) {
        self.cut_off(self.streams.table[channel.index()].id);
        if self.aside.regions.is_aliased() && self.streams.table[channel.index()].peer_id != Id::default() {
            self.release(channel.index(), None);
        }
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
        let happened = self.streams.poll(sink, &mut self.aside);
        if !self.aside.inbox.0.is_empty() {
            self.read_notices(sink);
        }
        self.send_pings();
        happened
    }

    fn tend(&mut self, sink: &mut dyn Sink, now: Instant, signalled: bool) -> bool {
        let look = std::mem::take(&mut self.unread) || signalled || self.is_blind();
        if !look && self.streams.table.is_empty() && self.farewells.is_empty() {
            return false;
        }
        let mut happened = look && self.streams.read(sink, &mut self.aside);
        if self.streams.gate.as_mut().is_some_and(Gate::listen) {
            (happened, self.streams.had_traffic) = (true, true);
        }
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            self.tick();
            let in_use = self.streams.table.iter().map(|(index, _)| self.watches[index].peer);
            // A provider may never finish the operations of a peer that is forgotten, or may read its freed entry.
            let in_use = in_use.chain(self.aside.regions.transfers.peers());
            for peer in self.directory.sweep(in_use, now) {
                self.streams.gate.iter_mut().for_each(|gate| gate.forget(peer));
            }
            self.aside.regions.aliases.trim();
            self.complaints.iter().for_each(Complaints::log);
        }
        self.tend_dials(now);
        self.claim_sockets(now);
        self.retry();
        if self.streams.has_broken() {
            let quiet = self.streams.drain(sink, &mut self.aside);
            let is_held = |id| Self::awaits_adapter(&self.aside.regions, id);
            for (id, cause) in self.streams.take_broken(quiet, is_held, now) {
                self.end(id, cause, sink);
            }
            happened = true;
        }
        if !self.aside.inbox.0.is_empty() {
            self.read_notices(sink);
        }
        happened |= self.streams.tend(sink) | self.aside.regions.transfers.tend(&mut self.streams, sink);
        self.send_pings();
        // With no channels nothing polls, so the descriptor must stay ready to tell of the next one.
        if self.streams.table.is_empty() {
            self.arm();
        }
        happened
    }

    fn arm(&mut self) -> Rest {
        let rest = self.streams.arm();
        self.unread = rest == Rest::Busy;
        self.send_pings();
        let dialling = self.lookups.any() || !self.attempts.is_empty();
        let owes = !self.owing.is_empty() || !self.farewells.is_empty();
        let retries = self.aside.regions.transfers.arm() != Rest::UntilSignalled;
        match rest {
            Rest::UntilSignalled if self.is_blind() => Rest::For(self.blind_sleep()),
            Rest::UntilSignalled if dialling || owes || retries => Rest::For(RETRY),
            Rest::UntilSignalled if !self.streams.table.is_empty() => {
                Rest::For(self.next_tick.saturating_duration_since(Instant::now()))
            }
            rest => rest,
        }
    }

    fn descriptors(&self) -> Vec<RawFd> {
        self.streams.buffers.completions().descriptor().into_iter().collect()
    }

    fn needs_shared_pages(&self) -> bool {
        self.aside.regions.needs_shared_pages()
    }

    fn expose(&mut self, memory: &Arc<Memory>) -> Result<()> {
        if let Err(error) = self.aside.regions.expose(memory, &self.streams.buffers) {
            tracing::warn!(%error, "this region's RMA goes as frames");
        }
        Ok(())
    }

    fn shut_out(&mut self, memory: &Memory) {
        match self.aside.regions.is_aliased() {
            true => self.aside.regions.aliases.take_back(memory),
            // An adapter has one registration for peers and for us, so the rest of our own RMA goes as frames.
            false if memory.access() != Access::Local => self.conceal(memory),
            false => {}
        }
    }

    fn conceal(&mut self, memory: &Memory) {
        if let Some(exposure) = self.aside.regions.conceal(memory) {
            self.aside.regions.transfers.settle(&exposure, &mut self.streams);
        }
    }

    fn grant(&mut self, channel: Channel, memory: &Memory) -> Option<Grant> {
        self.aside.regions.grant(self.streams.table[channel.index()].id, memory, &self.streams.buffers)
    }

    fn can_transfer(&self, memory: &Memory) -> bool {
        self.aside.regions.can_transfer(memory)
    }

    fn transfer(&mut self, channel: Channel, transfer: Transfer<'_>) -> Moved {
        let moved = self.aside.regions.transfer(&mut self.streams, channel.index(), transfer);
        // The peer's provider works only while it is polled, and shows it nothing of this.
        if self.aside.regions.is_aliased() && self.is_blind() && matches!(moved, Moved::Started(_)) {
            let notice = Notice { say: Say::Rouse, from: Id::default(), to: Id::default(), sent: 0 };
            // If it is refused, the peer is only slower.
            let _ = notice.send(&self.name, self.watches[channel.index()].peer, false, &mut self.streams);
        }
        moved
    }

    fn forget(&mut self, channel: Channel, [_, key, ..]: [u64; 4]) {
        if self.aside.regions.is_aliased() {
            self.release(channel.index(), Some(key));
        }
    }
}

impl Drop for Connectionless {
    fn drop(&mut self) {
        let open: Vec<_> = self.streams.table.iter().map(|(index, _)| index as u32).collect();
        for index in open {
            self.close(Channel(index));
        }
        self.aside.regions.close(&mut self.streams);
    }
}
