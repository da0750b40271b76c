//! The `ofi` link: channels on one reliable datagram endpoint, which has no connections and reports no deaths.

mod control;
mod control_rx;
mod control_tx;
mod dialling;
mod liveness;
mod lookups;
pub(super) mod names;

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::link::attempts::{self, Attempts};
use crate::link::fabric::devices;
use crate::link::fabric::listen_error;
use crate::link::fabric::packets::budget::QueueBudget;
use crate::link::fabric::packets::buffers::Buffers;
use crate::link::fabric::packets::channels::{ChannelState, Channels, Extras, FabricChannel, RETRY, cause_of};
use crate::link::fabric::packets::format::{self, ChannelId};
use crate::link::fabric::quirks::provider::{DeathSign, Provider};
use crate::link::fabric::quirks::psm3_guard::Psm3Guard;
use crate::link::fabric::quirks::shm_endpoints::ShmEndpoint;
use crate::link::fabric::quirks::sockets;
use crate::link::fabric::raw::{
    self, AddressVector, Code, CompletionQueue, Domain, ErrorQueue, FiAddr, FiEndpoint, FiResult,
};
use crate::link::fabric::rma::regions::NativeRma;
use crate::link::network::Usage;
use crate::link::network::wrong_peer;
use crate::link::{
    Capabilities, Channel, CloseCause, Grant, Header, Link, MAX_FRAME_MESSAGE, Sink, Sleep, Token, Transfer,
    TransferStatus,
};
use crate::memory::{Access, Memory, Span};
use crate::origin::Origin;
use crate::uri::{self, Address, MAX_URI, Parsed, Transport};
use control::{ControlKind, ControlMessage, Directory, Inbox};
use liveness::{BEAT, Liveness, TICK};
use lookups::Lookups;
use names::NameFormat;

const RECEIVES: usize = 32;
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);

const TRAITS: Capabilities = Capabilities {
    transport: Transport::Ofi,
    chunk: MAX_FRAME_MESSAGE,
    datagram: None,
    direct: None,
    outlasts_close: false,
    origin: Origin::Unknown,
};

/// Where the completions go that are not of channels' packets.
struct Aside {
    inbox: Inbox,
    regions: NativeRma,
}

impl Extras for Aside {
    fn stray(&mut self, packet: &[u8]) {
        self.inbox.take(packet);
    }

    fn finished(&mut self, label: u32, outcome: FiResult, channels: &mut Channels, sink: &mut dyn Sink) {
        self.regions.transfers.finished(label, outcome, channels, sink);
    }
}

/// An endpoint and its channels.
pub(crate) struct RdmLink {
    neighbour: Option<ShmEndpoint>,
    channels: Channels,
    directory: Directory,
    // The endpoint closes before this goes.
    aside: Aside,
    complaints: Option<ErrorQueue>,
    provider: Provider,
    capabilities: Capabilities,
    /// What to say once the transfers that use those keys have finished.
    releases: Vec<(FiAddr, ControlMessage)>,
    /// By the channel's index.
    watches: Vec<Liveness>,
    /// Our channels by their peers' ids, so that a repeated `Open` opens nothing.
    opened: HashMap<(FiAddr, ChannelId), ChannelId>,
    lookups: Lookups,
    /// The opening channels whose peer was given by name.
    attempts: HashMap<ChannelId, Attempts>,
    dial_only: bool,
    /// The peers with which a channel has opened since the provider's sockets were last claimed.
    unclaimed: HashSet<SocketAddr>,
    next_claim: Instant,
    /// The channels whose notice is owed.
    owing: Vec<ChannelId>,
    /// With the tick at which each is given up.
    farewells: Vec<(FiAddr, ControlMessage, u32)>,
    ticks: u32,
    next_tick: Instant,
    address: Address,
    name: Vec<u8>,
    form: NameFormat,
    /// The queue may hold something that its descriptor does not show.
    unread: bool,
    /// Since when there has been no traffic but heartbeats.
    quiet_since: Instant,
}

impl RdmLink {
    /// Returns the link, and the address at which peers reach it.
    pub(crate) fn open(provider: &str, place: &str, address: &Address, usage: Usage) -> Result<(Self, Address)> {
        let info = devices::choose_connectionless(provider, place, address)?;
        let (form, known) = (NameFormat::of(&info), Provider::named(provider));
        let open = || {
            let domain = Domain::open(info)?;
            let (mut completions, vector) =
                (CompletionQueue::open(&domain, 4096, known.signals())?, AddressVector::open(&domain)?);
            if known == Provider::Psm3 {
                completions.hurry_first();
            }
            let complaints = (known == Provider::Efa).then(|| ErrorQueue::open(&domain)).transpose()?;
            let endpoint = FiEndpoint::connectionless(&domain, &completions, &vector, complaints.as_ref())?;
            let regions = NativeRma::new(domain.native().filter(|_| !endpoint.emulates_rma(&domain)));
            let name = endpoint.name()?;
            let buffers = Buffers::new(domain, completions, endpoint, format::capacity(TRAITS.chunk), RECEIVES)?;
            Ok((buffers, vector, complaints, regions, name))
        };
        let opened = raw::with_own_settings(provider, || sockets::claim_new(open));
        let (buffers, vector, complaints, regions, mut name) = opened.map_err(|code| match (known, code) {
            (Provider::Psm3, Code(libc::EINVAL)) => Error::System {
                action: format!("listen on {address}"),
                reason: format!(
                    "{code}; note that psm3 opens at most 64 endpoints until all of a process's are closed"
                ),
            },
            _ => listen_error(address, code),
        })?;
        let mut channels = Channels::new(buffers, QueueBudget::new(None));
        channels.psm3 = (known == Provider::Psm3).then(|| Psm3Guard::open(&mut name));
        let address = Address::Ofi { provider: provider.into(), address: form.print(&name) };
        Error::check_size("endpoint's URI", address.to_string().len(), MAX_URI)?;
        let neighbour = (known == Provider::Shm).then(|| ShmEndpoint::new(channels.buffers.receiver().clone(), &name));
        let link = Self {
            channels,
            // A peer on shm goes on using the place that it was given, even once that is another's.
            directory: Directory::new(vector, neighbour.is_none()),
            neighbour,
            capabilities: Capabilities { direct: regions.direct(known), ..TRAITS },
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
            && (self.form != NameFormat::Socket || family(name) == family(&self.name))
            && self.channels.psm3.as_ref().is_none_or(|psm3| psm3.is_like_ours(name))
            || self.form == NameFormat::Text
    }

    fn enter(&mut self, name: &[u8]) -> FiResult<FiAddr> {
        let peer = self.directory.enter(name)?;
        self.channels.psm3.iter_mut().for_each(|psm3| psm3.enter(peer, name));
        Ok(peer)
    }

    fn is_blind(&self) -> bool {
        self.channels.buffers.completions().descriptor().is_none()
    }

    /// How long a link with no descriptor sleeps between looks. More is likely to follow soon on any traffic.
    fn blind_sleep(&mut self) -> Duration {
        let now = Instant::now();
        if std::mem::take(&mut self.channels.had_traffic) || !self.aside.regions.transfers.is_idle() {
            self.quiet_since = now;
        }
        ((now - self.quiet_since) / 64).clamp(SHORTEST_SLEEP, RETRY)
    }

    fn add(&mut self, token: Token, peer: FiAddr) -> Result<ChannelId> {
        let id = self.channels.add(token, Some((self.channels.buffers.receiver().clone(), peer)))?;
        self.watch(id, peer);
        Ok(id)
    }

    fn watch(&mut self, id: ChannelId, peer: FiAddr) {
        let index = id.index() as usize;
        self.watches.resize_with(self.watches.len().max(index + 1), Liveness::default);
        self.watches[index] = Liveness::new(peer);
    }

    /// Reports a channel closed, and cuts its transfers off from our regions if that can be done.
    fn end(&mut self, id: ChannelId, cause: CloseCause, sink: &mut dyn Sink) {
        self.cut_off(id);
        self.channels.end(id, cause, sink);
    }

    fn cut_off(&mut self, id: ChannelId) {
        if self.aside.regions.transfers.abandon(id) {
            self.aside.regions.aliases.cut_off(id);
        }
    }

    /// Whether an adapter has transfers of a channel's, which only it can end.
    fn awaits_adapter(regions: &NativeRma, id: ChannelId) -> bool {
        !regions.is_aliased() && regions.transfers.is_busy(id, None)
    }

    fn tick(&mut self) {
        self.ticks = self.ticks.wrapping_add(1);
        for index in 0..self.watches.len() {
            let is_live = |channel: &&FabricChannel| {
                matches!(channel.state, ChannelState::Opening | ChannelState::Up) && channel.route.is_some()
            };
            let Some(channel) = self.channels.table.get(index).filter(is_live) else { continue };
            let (id, watch) = (channel.id, &mut self.watches[index]);
            let refused = channel.refused || watch.is_suspect() && self.provider.death_sign() == DeathSign::Silence;
            if let Some(reason) = watch.tick(channel.received, refused) {
                self.fail(id, CloseCause::Gone(reason.into()));
            } else if !watch.closing && self.ticks.wrapping_add(index as u32).is_multiple_of(BEAT) {
                self.announce(id);
            }
        }
    }
}

impl Link for RdmLink {
    fn connect(&mut self, peer: &Address, token: Token, timeout: Duration) -> Result<(Channel, Capabilities)> {
        let name = match (peer, &self.address) {
            (Address::Ofi { provider, address }, Address::Ofi { provider: ours, .. }) if provider == ours => {
                if let (NameFormat::Socket, Some(Parsed::Named(_, host, port))) =
                    (self.form, uri::host_and_port(address))
                {
                    let id = self.add_unrouted(token)?;
                    self.lookups.start(id, attempts::end_of(timeout), host, port);
                    return Ok((Channel(id.index()), self.capabilities));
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
            self.channels.fail(id, CloseCause::Gone("that endpoint is closed".into()));
            return Ok((Channel(id.index()), self.capabilities));
        }
        let entered = match self.neighbour.as_ref().and_then(|neighbour| neighbour.alias(&name)) {
            Some(alias) => self.directory.enter_as(&name, &alias),
            None => self.enter(&name),
        };
        let entered = entered.map_err(|code| match cause_of(code, &format!("connect to {peer}")) {
            CloseCause::Local(error) => error,
            _ => Error::Unreachable { uri: peer.to_string(), reason: format!("the provider refuses it: {code}") },
        })?;
        let id = self.add(token, entered)?;
        self.announce(id);
        Ok((Channel(id.index()), self.capabilities))
    }

    #[inline]
    fn send(&mut self, channel: Channel, header: Header, body: &[Span<'_>]) -> bool {
        self.channels.send(channel.index(), header, body)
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

    fn close(&mut self, channel: Channel) {
        self.cut_off(self.channels.table[channel.index()].id);
        if self.aside.regions.is_aliased() && self.channels.table[channel.index()].peer_id != ChannelId::default() {
            self.release(channel.index(), None);
        }
        let (channel, watch) = (self.channels.remove(channel.index()), &self.watches[channel.index()]);
        self.opened.remove(&(watch.peer, channel.peer_id));
        self.attempts.remove(&channel.id);
        self.lookups.cancel(channel.id);
        if channel.peer_id != ChannelId::default() && !watch.closing {
            self.say_closed(watch.peer, channel.id, channel.peer_id, channel.sent);
        }
        self.unread = true;
    }

    #[inline]
    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        if self.channels.table.is_empty() {
            return false;
        }
        let happened = self.channels.poll(sink, &mut self.aside);
        if !self.aside.inbox.0.is_empty() {
            self.read_notices(sink);
        }
        self.send_pings();
        happened
    }

    fn on_tick(&mut self, sink: &mut dyn Sink, now: Instant, signalled: bool) -> bool {
        let look = std::mem::take(&mut self.unread) || signalled || self.is_blind();
        if !look && self.channels.table.is_empty() && self.farewells.is_empty() {
            return false;
        }
        let mut happened = look && self.channels.read(sink, &mut self.aside);
        if self.channels.psm3.as_mut().is_some_and(Psm3Guard::listen) {
            (happened, self.channels.had_traffic) = (true, true);
        }
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            self.tick();
            let in_use = self.channels.table.iter().map(|(index, _)| self.watches[index].peer);
            // A provider may never finish the operations of a peer that is forgotten, or may read its freed entry.
            let in_use = in_use.chain(self.aside.regions.transfers.peers());
            for peer in self.directory.sweep(in_use, now) {
                self.channels.psm3.iter_mut().for_each(|psm3| psm3.forget(peer));
            }
            self.aside.regions.aliases.trim();
            self.complaints.iter().for_each(ErrorQueue::log);
        }
        self.tend_dials(now);
        self.claim_sockets(now);
        self.retry();
        if self.channels.has_broken() {
            let quiet = self.channels.drain(sink, &mut self.aside);
            let is_held = |id| Self::awaits_adapter(&self.aside.regions, id);
            for (id, cause) in self.channels.take_broken(quiet, is_held, now) {
                self.end(id, cause, sink);
            }
            happened = true;
        }
        if !self.aside.inbox.0.is_empty() {
            self.read_notices(sink);
        }
        happened |= self.channels.on_tick(sink) | self.aside.regions.transfers.on_tick(&mut self.channels, sink);
        self.send_pings();
        // With no channels nothing polls, so the descriptor must stay ready to tell of the next one.
        if self.channels.table.is_empty() {
            self.arm();
        }
        happened
    }

    fn arm(&mut self) -> Sleep {
        let rest = self.channels.arm();
        self.unread = rest == Sleep::Busy;
        self.send_pings();
        let dialling = self.lookups.any() || !self.attempts.is_empty();
        let owes = !self.owing.is_empty() || !self.farewells.is_empty();
        let retries = self.aside.regions.transfers.arm() != Sleep::UntilSignalled;
        match rest {
            Sleep::UntilSignalled if self.is_blind() => Sleep::For(self.blind_sleep()),
            Sleep::UntilSignalled if dialling || owes || retries => Sleep::For(RETRY),
            Sleep::UntilSignalled if !self.channels.table.is_empty() => {
                Sleep::For(self.next_tick.saturating_duration_since(Instant::now()))
            }
            rest => rest,
        }
    }

    fn descriptors(&self) -> Vec<RawFd> {
        self.channels.buffers.completions().descriptor().into_iter().collect()
    }

    fn needs_shared_pages(&self) -> bool {
        self.aside.regions.needs_shared_pages()
    }

    fn register(&mut self, memory: &Arc<Memory>) -> Result<()> {
        if let Err(error) = self.aside.regions.register(memory, &self.channels.buffers) {
            tracing::warn!(%error, "this region's RMA goes as frames");
        }
        Ok(())
    }

    fn revoke_remote_access(&mut self, memory: &Memory) {
        match self.aside.regions.is_aliased() {
            true => self.aside.regions.aliases.take_back(memory),
            // An adapter has one registration for peers and for us, so the rest of our own RMA goes as frames.
            false if memory.access() != Access::Local => self.deregister(memory),
            false => {}
        }
    }

    fn deregister(&mut self, memory: &Memory) {
        if let Some(exposure) = self.aside.regions.deregister(memory) {
            self.aside.regions.transfers.settle(&exposure, &mut self.channels);
        }
    }

    fn grant(&mut self, channel: Channel, memory: &Memory) -> Option<Grant> {
        self.aside.regions.grant(self.channels.table[channel.index()].id, memory, &self.channels.buffers)
    }

    fn can_transfer(&self, memory: &Memory) -> bool {
        self.aside.regions.can_transfer(memory)
    }

    fn transfer(&mut self, channel: Channel, transfer: Transfer<'_>) -> TransferStatus {
        let moved = self.aside.regions.transfer(&mut self.channels, channel.index(), transfer);
        // The peer's provider works only while it is polled, and shows it nothing of this.
        if self.aside.regions.is_aliased() && self.is_blind() && matches!(moved, TransferStatus::Started(_)) {
            let notice = ControlMessage {
                say: ControlKind::Rouse,
                from: ChannelId::default(),
                to: ChannelId::default(),
                sent: 0,
            };
            // If it is refused, the peer is only slower.
            let _ = notice.send(&self.name, self.watches[channel.index()].peer, false, &mut self.channels);
        }
        moved
    }

    fn forget_grant(&mut self, channel: Channel, [_, key, ..]: [u64; 4]) {
        if self.aside.regions.is_aliased() {
            self.release(channel.index(), Some(key));
        }
    }
}

impl Drop for RdmLink {
    fn drop(&mut self) {
        let open: Vec<_> = self.channels.table.iter().map(|(index, _)| index as u32).collect();
        for index in open {
            self.close(Channel(index));
        }
        self.aside.regions.close(&mut self.channels);
    }
}
