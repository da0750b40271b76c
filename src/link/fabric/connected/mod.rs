//! The links on connected endpoints, one for each channel: `verbs` and `sock`.

pub(super) mod datagrams;

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::error::Result;
use crate::host;
use crate::link::attempts::{self, Attempts};
use crate::link::fabric::devices;
use crate::link::fabric::listen_error;
use crate::link::fabric::packets::budget::QueueBudget;
use crate::link::fabric::packets::buffers::{Buffers, MAX_RECEIVES};
use crate::link::fabric::packets::channels::{ChannelState, Channels, cause_of};
use crate::link::fabric::packets::format::{self, ChannelId};
use crate::link::fabric::quirks::sockets::{self, TcpSockets};
use crate::link::fabric::raw::{
    self, CmEvent, Code, CompletionQueue, Domain, EndpointKind, EventQueue, FiEndpoint, FiResult, Info, NO_PEER,
    PassiveEndpoint,
};
use crate::link::fabric::rma::regions::NativeRma;
use crate::link::network::Usage;
use crate::link::network::keeps_source;
use crate::link::network::wrong_family;
use crate::link::network::wrong_peer;
use crate::link::{
    Capabilities, Channel, CloseCause, Grant, Header, Link, MAX_FRAME_MESSAGE, SOCKET_CHUNK, Sink, Sleep, Token,
    Transfer, TransferStatus, ZeroCopyBody,
};
use crate::memory::{Memory, Span};
use crate::origin::Origin;
use crate::os::forks::PrivateLoan;
use crate::os::tcp;
use crate::uri::{Address, Transport};
use datagrams::Datagrams;

/// The events that one call of `on_tick` handles.
const EVENT_BATCH: usize = 256;
/// The entries of an adapter's completion queue.
const ADAPTER_QUEUE: usize = 8192;
/// An adapter that finds no receive posted makes the sender wait 0.64 ms. So it has this many, and another for each
/// connection, up to a limit.
const ADAPTER_RECEIVES: (usize, usize) = (64, 384);
/// The names in a [`ConnectData`]. The last byte is the version of the packet format.
const MAGIC: [(Transport, [u8; 8]); 2] = [(Transport::Verbs, *b"fcci:ve\x01"), (Transport::Sock, *b"fcci:so\x01")];

/// What each end sends with its half of the provider's handshake.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct ConnectData {
    magic: [u8; 8],
    /// What packets for the sender must start with.
    id: U64,
    datagram_port: U16,
}

/// What is known of an open endpoint.
struct Connection {
    id: ChannelId,
    peer: SocketAddr,
    /// The provider's socket, once it has been found.
    socket: Option<PrivateLoan>,
}

/// A listener and its connections.
pub(crate) struct ConnectedLink {
    // The order is that of closing: connections, then the memory that they use, and the listener after its socket.
    channels: Channels,
    regions: NativeRma,
    datagrams: Option<Datagrams>,
    sockets: Option<TcpSockets>,
    listener: Option<PassiveEndpoint>,
    events: EventQueue,
    /// By [`FiEndpoint::id`].
    connections: HashMap<usize, Connection>,
    /// The opening channels whose peer has several addresses.
    attempts: HashMap<ChannelId, Attempts>,
    bound: SocketAddr,
    /// The kernel picks the address that a connection leaves from.
    any_source: bool,
    magic: [u8; 8],
    capabilities: Capabilities,
    /// Connections may be spread over several completion queues.
    spreads: bool,
    /// The queues may hold something that their descriptors do not show.
    unread: bool,
}

impl ConnectedLink {
    /// Returns the link, and the address that it is bound to.
    pub(crate) fn open(transport: Transport, socket: SocketAddr, usage: Usage) -> Result<(Self, SocketAddr)> {
        let hardware = transport == Transport::Verbs;
        // An adapter pins every buffer, and must find one posted whenever a packet comes. tcp can wait for one.
        let (provider, kind, chunk, receives) = match hardware {
            true => ("verbs", EndpointKind::ConnectedRma, MAX_FRAME_MESSAGE, ADAPTER_RECEIVES.0),
            false => ("tcp", EndpointKind::Connected, SOCKET_CHUNK, 8),
        };
        let address = Address::Socket(transport, socket);
        let failed = |code| listen_error(&address, code);
        let info = devices::choose(provider, kind, socket, &address)?;
        let open_queues = || {
            let domain = Domain::open(info)?;
            let events = EventQueue::open(&domain)?;
            Ok((CompletionQueue::open(&domain, if hardware { ADAPTER_QUEUE } else { 1024 }, true)?, events, domain))
        };
        let (mut completions, events, domain) = sockets::claim_new(open_queues).map_err(failed)?;
        // From 1.18 on, tcp is another provider.
        if !hardware && raw::version()? == (1, 17) && completions.descriptor().is_some_and(sockets::remove_signal) {
            completions.leave_signal_raised();
        }
        let near = sockets::next_descriptor();
        let listener =
            (!usage.dial_only).then(|| PassiveEndpoint::open(&domain, &events)).transpose().map_err(failed)?;
        let (bound, sockets) = match &listener {
            Some(listener) => {
                let bound = socket_of(listener.name()).map_err(failed)?;
                (bound, if hardware { None } else { TcpSockets::of_listener(near, bound) })
            }
            None => (domain.info().source().unwrap_or(socket), (!hardware).then(TcpSockets::default)),
        };
        // An adapter's connections can leave from no other.
        let any_source = !hardware && (usage.any_source || bound.ip().is_unspecified());
        let most_receives = if hardware { ADAPTER_RECEIVES.1 } else { MAX_RECEIVES };
        let receiver = FiEndpoint::shared_receiver(&domain, most_receives).map_err(failed)?;
        let regions = NativeRma::new(domain.native().filter(|_| hardware));
        let buffers = Buffers::new(domain, completions, receiver, format::capacity(chunk), receives).map_err(failed)?;
        let datagrams =
            (transport == Transport::Sock).then(|| Datagrams::open(bound, any_source, usage.mtu)).transpose()?;
        let capabilities = Capabilities {
            transport,
            chunk,
            datagram: datagrams.as_ref().map(|datagrams| datagrams.limit(bound)),
            direct: regions.direct(buffers.domain().provider()),
            outlasts_close: false,
            origin: Origin::Unknown,
        };
        let channels = Channels::new(buffers, QueueBudget::new(hardware.then_some(ADAPTER_QUEUE)));
        let link = Self {
            channels,
            regions,
            datagrams,
            sockets,
            listener,
            events,
            connections: HashMap::new(),
            attempts: HashMap::new(),
            bound,
            any_source,
            magic: MAGIC.iter().find(|(known, _)| *known == transport).map_or([0; 8], |(_, magic)| *magic),
            capabilities,
            spreads: !hardware && raw::version()?.0 >= 2,
            unread: true,
        };
        Ok((link, bound))
    }

    fn endpoint(&mut self, info: &Info) -> FiResult<FiEndpoint> {
        if self.spreads {
            // Without another queue, connecting is only slower.
            let _ = self.channels.buffers.make_room();
        }
        let buffers = &self.channels.buffers;
        FiEndpoint::connected(buffers.domain(), info, buffers.completions(), &self.events, buffers.receiver())
    }

    /// The traits of a channel to any of `peers`, whose family decides how much a datagram holds.
    fn traits_towards(&self, peers: &[SocketAddr]) -> Capabilities {
        let limits = self.datagrams.iter().flat_map(|datagrams| peers.iter().map(|&peer| datagrams.limit(peer)));
        let origin = if let [peer] = *peers { Origin::Address(host::canonical(peer)) } else { Origin::Unknown };
        Capabilities { datagram: limits.chain(self.capabilities.datagram).min(), origin, ..self.capabilities }
    }

    fn reaches(&self, peer: SocketAddr) -> bool {
        peer.is_ipv4() == self.bound.is_ipv4()
            || self.any_source && self.datagrams.as_ref().is_none_or(|datagrams| datagrams.reaches(peer))
    }

    fn reject(&self, request: Info) {
        if let Some(listener) = &self.listener {
            listener.reject(request);
        }
    }

    fn greeting(&self, id: ChannelId) -> ConnectData {
        let port = self.datagrams.as_ref().map_or(0, Datagrams::port);
        ConnectData { magic: self.magic, id: id.0.into(), datagram_port: port.into() }
    }

    fn read_greeting(&self, data: &[u8]) -> Option<ConnectData> {
        Some(ConnectData::read_from_prefix(data).ok()?.0).filter(|greeting| greeting.magic == self.magic)
    }

    /// Notes what the peer's greeting says.
    fn greeted(&mut self, id: ChannelId, peer: SocketAddr, greeting: &ConnectData) {
        let Some(channel) = self.channels.find(id) else { return };
        channel.peer_id = ChannelId(greeting.id.get());
        let target = host::with_port(peer, greeting.datagram_port.get());
        if let Some(Err(code)) = self.datagrams.as_mut().map(|datagrams| datagrams.join(id, target)) {
            self.channels.fail(id, cause_of(code, "note a peer's address"));
        }
    }

    fn dial(&mut self, id: ChannelId, peer: SocketAddr) -> FiResult {
        let mut info = self.channels.buffers.domain().info().copy()?;
        let anywhere = self.any_source || !keeps_source(self.bound, peer);
        info.set_source(if anywhere { (host::wildcard(peer.ip()), 0).into() } else { host::with_port(self.bound, 0) })?;
        info.set_destination(&raw::socket_to_name(peer))?;
        let (near, endpoint) = (sockets::next_descriptor(), self.endpoint(&info)?);
        endpoint.connect(&info, self.greeting(id).as_bytes())?;
        if let (Some(sockets), Ok(name)) = (&mut self.sockets, socket_of(endpoint.name())) {
            sockets.claim_connecting(near, name);
        }
        self.adopt(endpoint, Connection { id, peer, socket: None });
        Ok(())
    }

    /// Gives up the address that a channel is dialling, which has `failed` or is only slow, and dials the next.
    fn dial_next(&mut self, id: ChannelId, failed: Option<CloseCause>, now: Instant) {
        let route = self.channels.find(id).and_then(|channel| channel.route.take());
        self.hang_up(route, false);
        let Some(attempts) = self.attempts.remove(&id) else { return };
        let dial = |peer| match self.reaches(peer) {
            true => self.dial(id, peer).map_err(|code| cause_of(code, "connect")),
            false => Err(CloseCause::Gone(wrong_family(self.bound.is_ipv4()))),
        };
        match attempts.dial_next(failed, now, dial) {
            Ok(rest) => _ = self.attempts.insert(id, rest),
            Err(cause) => self.channels.fail(id, cause),
        }
    }

    fn socket(&self, channel: Channel) -> Option<BorrowedFd<'_>> {
        let (endpoint, _) = self.channels.table[channel.index()].route.as_ref()?;
        Some(self.connections.get(&endpoint.id())?.socket.as_ref()?.as_fd())
    }

    fn adopt(&mut self, endpoint: FiEndpoint, connection: Connection) {
        let index = connection.id.index() as usize;
        self.connections.insert(endpoint.id(), connection);
        self.channels.table[index].route = Some((endpoint, NO_PEER));
    }

    /// Lets a connected channel send through the provider.
    fn bring_up(&mut self, id: ChannelId) {
        self.channels.bring_up(id);
        if self.capabilities.transport != Transport::Verbs {
            return self.channels.buffers.provide_for(self.connections.len());
        }
        // Most of what may be pinned is left for regions.
        let pinnable = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX) / 4 / format::capacity(0) as u64;
        let wanted = ADAPTER_RECEIVES.1.min(ADAPTER_RECEIVES.0 + self.connections.len());
        self.channels.buffers.grow_to(pinnable.min(wanted as u64) as usize);
    }

    fn answer(&mut self, request: Info, data: &[u8], sink: &mut dyn Sink) {
        let (Some(greeting), Some(peer)) = (self.read_greeting(data), request.destination()) else {
            return self.reject(request);
        };
        let Ok(id) = self.channels.add(0, None) else { return self.reject(request) };
        // Once an endpoint has been tried, the provider may have closed the request's socket, so it is not rejected.
        let accepted = self.endpoint(&request).and_then(|endpoint| {
            // First, because a client that has given up resets the socket when our answer reaches it.
            let socket = claim(&mut self.sockets, &endpoint);
            endpoint.accept(self.greeting(id).as_bytes())?;
            Ok((endpoint, Connection { id, peer, socket }))
        });
        match accepted {
            Ok((endpoint, connection)) => {
                self.adopt(endpoint, connection);
                self.greeted(id, peer, &greeting);
                self.channels.table[id.index() as usize].token =
                    sink.incoming(Channel(id.index()), self.traits_towards(&[peer]));
            }
            Err(code) => {
                tracing::debug!(%peer, %code, "cannot accept a connection");
                self.channels.remove(id.index() as usize);
            }
        }
    }

    /// Returns false if the peer's greeting is not ours.
    fn established(&mut self, endpoint: usize, data: &[u8], sink: &mut dyn Sink) -> bool {
        let Some(&Connection { id, peer, .. }) = self.connections.get(&endpoint) else { return true };
        if self.channels.find(id).is_some_and(|channel| channel.peer_id == ChannelId::default()) {
            let Some(greeting) = self.read_greeting(data) else { return false };
            let route = self.channels.table[id.index() as usize].route.as_ref();
            if let (Some(connection), Some((endpoint, _))) = (self.connections.get_mut(&endpoint), route) {
                connection.socket = claim(&mut self.sockets, endpoint);
            }
            if self.attempts.remove(&id).is_some() {
                sink.located(self.channels.table[id.index() as usize].token, Origin::Address(host::canonical(peer)));
            }
            self.greeted(id, peer, &greeting);
        }
        self.bring_up(id);
        true
    }

    /// Closes a channel's endpoint, which takes back whatever the provider had of it.
    fn hang_up(&mut self, route: Option<(FiEndpoint, raw::FiAddr)>, established: bool) {
        let Some((endpoint, _)) = route else { return };
        if established {
            endpoint.shut_down();
        }
        // Some adapters erase a closed connection's completions, and the shared receives in them would never return.
        if self.capabilities.transport == Transport::Verbs {
            self.channels.buffers.save_completions();
        }
        let Some(connection) = self.connections.remove(&endpoint.id()) else { return };
        if let (Some(sockets), Some(socket)) = (&mut self.sockets, connection.socket) {
            sockets.closing(socket);
        }
        drop(endpoint);
        if let Some(datagrams) = &mut self.datagrams {
            datagrams.leave(connection.id);
        }
        self.regions.transfers.cancel(connection.id, &mut self.channels);
        self.unread = true;
    }

    fn end(&mut self, id: ChannelId, cause: CloseCause, sink: &mut dyn Sink) {
        let Some(channel) = self.channels.find(id) else { return };
        let (route, established) = (channel.route.take(), channel.state != ChannelState::Opening);
        self.hang_up(route, established);
        self.channels.end(id, cause, sink);
    }

    /// Takes a batch of events. Only the last read can have found the queue empty.
    fn read_events(&mut self) -> Vec<CmEvent> {
        let (mut events, mut misses) = (Vec::new(), 0);
        // One read accepts a socket, and only the next reads its request.
        while misses < 2 && events.len() < EVENT_BATCH {
            match self.events.read() {
                Ok(Some(event)) => {
                    events.push(event);
                    misses = 0;
                }
                Ok(None) => {
                    let starved =
                        matches!(io::Error::last_os_error().raw_os_error(), Some(libc::EMFILE | libc::ENFILE));
                    if let (true, Some(sockets)) = (starved, &mut self.sockets) {
                        sockets.turn_away();
                    }
                    misses += 1;
                }
                Err(code) => {
                    tracing::debug!(%code, "cannot read the event queue");
                    misses += 1;
                }
            }
        }
        self.unread = events.len() == EVENT_BATCH;
        events
    }

    fn drain(&mut self, sink: &mut dyn Sink) -> bool {
        if let Some(datagrams) = &mut self.datagrams {
            datagrams.drain(&mut self.channels, sink);
        }
        self.channels.drain(sink, &mut self.regions.transfers)
    }

    fn handle(&mut self, events: Vec<CmEvent>, sink: &mut dyn Sink, now: Instant) {
        // An endpoint's id may be reused once it closes, so none closes until all the events are understood.
        let (mut ended, mut seen) = (Vec::new(), HashSet::new());
        for event in events {
            let (endpoint, code) = match event {
                CmEvent::Request(request, data) => {
                    self.answer(request, &data, sink);
                    continue;
                }
                CmEvent::Connected(endpoint, data) if self.established(endpoint, &data, sink) => continue,
                CmEvent::Connected(endpoint, _) => (endpoint, Some(Code(libc::ENOPROTOOPT))),
                CmEvent::Ended(endpoint, code) => (endpoint, code),
            };
            let connection = self.connections.get(&endpoint).filter(|_| seen.insert(endpoint));
            ended.extend(connection.map(|connection| (connection.id, code)));
        }
        for (id, code) in ended {
            let cause = match code {
                _ if self.socket(Channel(id.index())).map(tcp::keepalive_ran_out) == Some(Ok(true)) => {
                    CloseCause::TimedOut
                }
                None | Some(Code(libc::EIO)) => CloseCause::Gone("the peer closed the connection".into()),
                Some(Code(libc::ENOPROTOOPT)) => {
                    CloseCause::Gone("what listens there is not a fabricci endpoint".into())
                }
                Some(Code(libc::ETIMEDOUT)) => CloseCause::TimedOut,
                Some(code) => cause_of(code, "connect"),
            };
            match self.attempts.contains_key(&id) {
                true => self.dial_next(id, Some(cause), now),
                false => self.end(id, cause, sink),
            }
        }
    }

    /// Arms all but the streams, which have been armed with this result.
    fn arm_beside(&mut self, channels: Sleep) -> Sleep {
        // The event queue comes last, because arming the others may find that a connection has ended.
        let rests = [
            channels,
            self.regions.transfers.arm(),
            self.datagrams.as_mut().map_or(Sleep::UntilSignalled, Datagrams::arm),
            if self.events.arm().is_err() || self.unread { Sleep::Busy } else { Sleep::UntilSignalled },
            attempts::rest(&self.attempts),
        ];
        let rest = rests.into_iter().fold(Sleep::UntilSignalled, Sleep::and);
        self.unread |= rest == Sleep::Busy;
        rest
    }
}

impl Link for ConnectedLink {
    fn connect(&mut self, peer: &Address, token: Token, timeout: Duration) -> Result<(Channel, Capabilities)> {
        let sockets = peer.sockets();
        if peer.transport() != self.capabilities.transport || !sockets.iter().any(|&socket| self.reaches(socket)) {
            return Err(wrong_peer(&Address::Socket(self.capabilities.transport, self.bound), peer));
        }
        let id = self.channels.add(token, None)?;
        let action = || format!("connect to {peer}");
        let dialled = if let [socket] = *sockets {
            self.dial(id, socket).map_err(|code| cause_of(code, &action()))
        } else {
            let now = Instant::now();
            self.attempts.insert(id, Attempts::new(sockets, now, attempts::end_of(timeout)));
            self.dial_next(id, None, now);
            Ok(())
        };
        match dialled {
            Ok(()) => {}
            Err(CloseCause::Local(error)) => {
                self.channels.remove(id.index() as usize);
                // verbs reports a lack of descriptors as a lack of memory.
                sockets::check_room(1, &action())?;
                return Err(error);
            }
            Err(cause) => self.channels.fail(id, cause),
        }
        self.unread = true;
        Ok((Channel(id.index()), self.traits_towards(sockets)))
    }

    #[inline]
    fn send(&mut self, channel: Channel, header: Header, body: &[Span<'_>]) -> bool {
        self.channels.send(channel.index(), header, body)
    }

    fn send_zero_copy(&mut self, channel: Channel, header: Header, lent: ZeroCopyBody<'_>) -> bool {
        match self.capabilities.transport {
            Transport::Verbs => self.send(channel, header, lent.parts),
            _ => self.channels.send_zero_copy(channel.index(), header, lent),
        }
    }

    fn push(&mut self, channel: Channel) {
        self.channels.push(channel.index());
    }

    fn flush(&mut self) -> bool {
        self.channels.flush_all();
        true
    }

    fn holding(&self) -> usize {
        self.channels.holding()
    }

    fn set_peer_timeout(&mut self, channel: Channel, timeout: Option<Duration>) {
        self.socket(channel).into_iter().for_each(|socket| tcp::set_keepalive(socket, timeout));
    }

    fn unanswered_for(&self, channel: Channel) -> Option<Duration> {
        tcp::unanswered_for(self.socket(channel)?)
    }

    fn send_datagram(&mut self, channel: Channel, body: Span<'_>) -> bool {
        let channel = &mut self.channels.table[channel.index()];
        self.datagrams.as_mut().is_some_and(|datagrams| datagrams.send(channel, body))
    }

    fn close(&mut self, channel: Channel) {
        let channel = self.channels.remove(channel.index());
        self.attempts.remove(&channel.id);
        self.hang_up(channel.route, channel.state != ChannelState::Opening);
    }

    #[inline]
    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        match &mut self.datagrams {
            _ if self.channels.table.is_empty() => false,
            None => self.channels.poll(sink, &mut self.regions.transfers),
            Some(datagrams) => datagrams.poll_with(&mut self.channels, &mut self.regions.transfers, sink),
        }
    }

    fn on_tick(&mut self, sink: &mut dyn Sink, now: Instant, signalled: bool) -> bool {
        let look = signalled || self.unread || !self.attempts.is_empty();
        if !look && self.channels.table.is_empty() {
            return false;
        }
        let events = if look { self.read_events() } else { Vec::new() };
        let eventful =
            !events.is_empty() || self.channels.has_broken() || !attempts::overdue(&self.attempts, now).is_empty();
        if eventful || look && self.channels.table.is_empty() {
            let quiet = self.drain(sink);
            self.handle(events, sink, now);
            for id in attempts::overdue(&self.attempts, now) {
                self.dial_next(id, None, now);
            }
            for (id, cause) in self.channels.take_broken(quiet, |_| false, now) {
                self.end(id, cause, sink);
            }
        }
        let mut happened =
            eventful | self.channels.on_tick(sink) | self.regions.transfers.on_tick(&mut self.channels, sink);
        if let Some(datagrams) = &mut self.datagrams {
            happened |= datagrams.on_tick(&mut self.channels, sink, look);
        }
        // With no channels nothing polls the provider, so its descriptors must stay ready to tell of the next one.
        if look && self.channels.table.is_empty() {
            let channels = self.channels.arm();
            self.arm_beside(channels);
        }
        happened
    }

    fn arm(&mut self) -> Sleep {
        let channels = self.channels.arm();
        self.arm_beside(channels)
    }

    fn descriptors(&self) -> Vec<RawFd> {
        let datagrams = self.datagrams.as_ref().and_then(Datagrams::descriptor);
        [Some(self.events.descriptor()), self.channels.buffers.completions().descriptor(), datagrams]
            .into_iter()
            .flatten()
            .collect()
    }

    fn needs_shared_pages(&self) -> bool {
        self.regions.needs_shared_pages()
    }

    fn register(&mut self, memory: &Arc<Memory>) -> Result<()> {
        self.regions.register(memory, &self.channels.buffers)
    }

    fn deregister(&mut self, memory: &Memory) {
        // An adapter can be made to let go of a started transfer only by closing its connection.
        let Some(exposure) = self.regions.deregister(memory) else { return };
        for id in self.regions.transfers.users(&exposure) {
            self.channels.fail(id, CloseCause::Gone("a region was deregistered during a transfer".into()));
            let route = self.channels.find(id).and_then(|channel| channel.route.take());
            self.hang_up(route, true);
        }
    }

    fn grant(&mut self, channel: Channel, memory: &Memory) -> Option<Grant> {
        self.regions.grant(self.channels.table[channel.index()].id, memory, &self.channels.buffers)
    }

    fn can_transfer(&self, memory: &Memory) -> bool {
        self.regions.can_transfer(memory)
    }

    fn transfer(&mut self, channel: Channel, transfer: Transfer<'_>) -> TransferStatus {
        self.regions.transfer(&mut self.channels, channel.index(), transfer)
    }
}

impl Drop for ConnectedLink {
    fn drop(&mut self) {
        let open: Vec<_> = self.channels.table.iter().map(|(index, _)| index as u32).collect();
        for index in open {
            self.close(Channel(index));
        }
        // A request that is never answered would keep its socket.
        for _ in 0..EVENT_BATCH {
            match self.events.read() {
                Ok(Some(CmEvent::Request(request, _))) => self.reject(request),
                Ok(Some(_)) => {}
                Ok(None) | Err(_) => break,
            }
        }
    }
}

/// Finds the socket of an endpoint that is connected. One that has been reset cannot be recognised, and is not looked for,
/// since a search that fails takes milliseconds.
fn claim(sockets: &mut Option<TcpSockets>, endpoint: &FiEndpoint) -> Option<PrivateLoan> {
    let (sockets, peer) = (sockets.as_mut()?, socket_of(endpoint.peer_name()).ok()?);
    sockets.claim(sockets::next_descriptor(), socket_of(endpoint.name()).ok()?, peer)
}

fn socket_of(name: FiResult<Vec<u8>>) -> FiResult<SocketAddr> {
    raw::socket_from_name(&name?).ok_or(Code(libc::EAFNOSUPPORT))
}
