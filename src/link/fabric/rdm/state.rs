//! What an `ofi` link holds, how it opens, and how it names its peers.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::Instant;

use super::control_tx::ControlTx;
use super::directory::Directory;
use super::liveness::{CHECK_PERIOD, Liveness};
use super::lookups::Lookups;
use super::names::NameFormat;
use crate::error::{Error, Result};
use crate::link::attempts::Attempts;
use crate::link::fabric::data_path::DataPath;
use crate::link::fabric::devices;
use crate::link::fabric::packets::{Buffers, ChannelId, Channels, packet_capacity};
use crate::link::fabric::quirks::{Provider, Psm3Guard, ShmEndpoint, crashes_between_segments, sockets};
use crate::link::fabric::raw::{
    self, AddressVector, Code, CompletionQueue, Domain, FiAddr, FiEndpoint, FiResult, ProviderEvents,
};
use crate::link::network::LinkOptions;
use crate::link::{Capabilities, CloseCause, MAX_SHORT_MESSAGE, Sink, Token};
use crate::origin::Origin;
use crate::os::poller::{Poller, Trigger};
use crate::uri::{Address, MAX_URI, Transport};

/// The receives that are posted from the start. More cost memory, and fewer leave more of a burst to the provider to keep.
const RECEIVES: usize = 32;

/// An endpoint and its channels.
pub(crate) struct RdmLink {
    // This drops the endpoint first, so that the endpoint closes before the buffers go.
    pub(super) shm: Option<ShmEndpoint>,
    pub(super) data: DataPath,
    /// On an adapter, the endpoint watches the queue's descriptor through this, which [outlasts a failure](super::failed).
    pub(super) poller: Option<Poller>,
    pub(super) directory: Directory,
    /// Where efa reports errors that belong to no operation. With no such queue, it aborts.
    pub(super) errors: Option<ProviderEvents>,
    pub(super) control_tx: ControlTx,
    pub(super) provider: Provider,
    pub(super) capabilities: Capabilities,
    /// Where peers reach it, as a URI and as the provider's name.
    pub(crate) address: Address,
    name: Vec<u8>,
    pub(super) name_format: NameFormat,
    pub(super) dial_only: bool,
    /// The channels that peers opened, by the peers' ids, so that a repeated `Open` opens nothing.
    pub(super) accepted: HashMap<(FiAddr, ChannelId), ChannelId>,
    /// Those of them whose peers may have yet to prove the key.
    pub(super) unproven: Vec<ChannelId>,
    pub(super) lookups: Lookups,
    /// The opening channels whose peer was given by name.
    pub(super) attempts: HashMap<ChannelId, Attempts>,
    /// The peers with which a channel has opened since the provider's sockets were last claimed.
    pub(super) unclaimed: HashSet<SocketAddr>,
    next_claim: Instant,
    /// By the channel's index.
    pub(super) liveness: Vec<Liveness>,
    /// The channels whose `Open` or `Alive` the provider has refused.
    pub(super) owing: Vec<ChannelId>,
    /// How many liveness checks have run, and when the next is due.
    pub(super) checks: u32,
    pub(super) next_check: Instant,
    /// The queue may hold something that its descriptor does not show.
    pub(super) unread: bool,
    /// Since when there has been no traffic but heartbeats.
    pub(super) quiet_since: Instant,
}

impl RdmLink {
    /// `provider_name` and `place` are the two parts of `address`.
    pub(crate) fn open(provider_name: &str, place: &str, address: &Address, options: LinkOptions) -> Result<Self> {
        let info = devices::choose_rdm(provider_name, place, address)?;
        let (name_format, provider, chunk) = (NameFormat::of(&info), Provider::named(provider_name), MAX_SHORT_MESSAGE);
        let open = || {
            let domain = Domain::open(info)?;
            let completions = CompletionQueue::open(&domain, 4096, provider.has_reliable_descriptor())?;
            let vector = AddressVector::open(&domain)?;
            let errors = (provider == Provider::Efa).then(|| ProviderEvents::open(&domain, false)).transpose()?;
            let endpoint = FiEndpoint::connectionless(&domain, &completions, &vector, errors.as_ref())?;
            let (native, name) = (domain.native.filter(|_| !endpoint.emulates_rma()), endpoint.name()?);
            let buffers = Buffers::new(domain, completions, endpoint, packet_capacity(chunk), RECEIVES)?;
            Ok((DataPath::new(Channels::new(buffers, None), native), vector, errors, name))
        };
        let opened = match crashes_between_segments(provider_name, raw::version()?) {
            true => libfabric_sys::without_rxm_segments(|| sockets::claim_new(open)),
            false => libfabric_sys::with_own_settings(provider_name, || sockets::claim_new(open)),
        };
        let (mut data, vector, errors, mut name) = opened.map_err(|code| match (provider, code) {
            (Provider::Psm3, Code(libc::EINVAL)) => {
                let reason =
                    format!("{code}; note that psm3 opens at most 64 endpoints until all of a process's are closed");
                Error::System { action: format!("listen on {address}"), reason }
            }
            _ => code.listen_error(address),
        })?;
        let watch_queue = || -> rustix::io::Result<Poller> {
            let (poller, queue) = (Poller::new()?, data.channels.buffers.completions.descriptor);
            queue.map(|descriptor| poller.add(descriptor, 0, Trigger::WhileReadable)).transpose()?;
            Ok(poller)
        };
        let poller = data.rma.has_adapter().then(watch_queue).transpose();
        let poller = poller.map_err(|error| Error::os(format!("listen on {address}"), error))?;
        data.channels.takes_control = true;
        data.channels.psm3 = (provider == Provider::Psm3).then(|| Psm3Guard::open(&mut name));
        let address = Address::Ofi { provider: provider_name.into(), address: name_format.print(&name) };
        Error::check_size("endpoint's URI", address.to_string().len(), MAX_URI)?;
        let (transport, direct, origin) = (Transport::Ofi, data.rma.direct(provider), Origin::Unknown);
        Ok(Self {
            shm: (provider == Provider::Shm).then(|| ShmEndpoint::new(data.channels.buffers.receiver.clone(), &name)),
            data,
            poller,
            // A peer on shm goes on using the entry that it was given, even once that is another's.
            directory: Directory::new(vector, provider != Provider::Shm),
            errors,
            control_tx: ControlTx::new(name.clone()),
            provider,
            capabilities: Capabilities { transport, chunk, datagram: None, direct, outlasts_close: false, origin },
            address,
            name,
            name_format,
            dial_only: options.dial_only,
            accepted: HashMap::new(),
            unproven: Vec::new(),
            lookups: Lookups::default(),
            attempts: HashMap::new(),
            unclaimed: HashSet::new(),
            next_claim: Instant::now(),
            liveness: Vec::new(),
            owing: Vec::new(),
            checks: 0,
            next_check: Instant::now(),
            unread: true,
            quiet_since: Instant::now(),
        })
    }

    pub(super) fn has_descriptor(&self) -> bool {
        self.data.channels.buffers.completions.descriptor.is_some()
    }

    /// Whether a name is one that our endpoint could send to.
    pub(super) fn can_reach(&self, name: &[u8]) -> bool {
        let family = |name| raw::socket_from_name(name).map(|socket| socket.is_ipv4());
        self.name_format == NameFormat::Text
            || raw::trimmed_name(name).len() <= self.name.len()
                && (self.name_format != NameFormat::Socket || family(name) == family(&self.name))
                && self
                    .data
                    .channels
                    .psm3
                    .as_ref()
                    .is_none_or(|guard| guard.is_like_ours(name) && !guard.needs_sockets(name))
    }

    /// The IP address in a name, if this provider's names are such.
    pub(super) fn socket_in(&self, name: &[u8]) -> Option<SocketAddr> {
        let read = |name| raw::socket_from_name(name).filter(|_| self.name_format == NameFormat::Socket);
        let mut socket = read(name)?;
        // A peer's name has its own number for the zone of a link-local address, and not ours.
        if let (SocketAddr::V6(socket), Some(SocketAddr::V6(ours))) = (&mut socket, read(&self.name))
            && socket.scope_id() != 0
        {
            socket.set_scope_id(ours.scope_id());
        }
        Some(socket)
    }

    /// See [`Directory::enter`].
    pub(super) fn enter_peer(&mut self, name: &[u8], alias: Option<&[u8]>) -> FiResult<FiAddr> {
        let peer = self.directory.enter(name, alias)?;
        if let Some(guard) = &mut self.data.channels.psm3 {
            guard.add_peer(peer, name);
        }
        Ok(peer)
    }

    /// Adds a channel that leads nowhere yet.
    pub(super) fn add_channel(&mut self, token: Token) -> Result<ChannelId> {
        let id = self.data.channels.add(token)?;
        self.liveness.resize_with(self.liveness.len().max(id.index() + 1), Liveness::default);
        self.liveness[id.index()] = Liveness::default();
        Ok(id)
    }

    pub(super) fn set_peer(&mut self, id: ChannelId, peer: FiAddr) {
        let channel = &mut self.data.channels.table[id.index()];
        channel.endpoint = Some(self.data.channels.buffers.receiver.clone());
        channel.peer = peer;
        self.liveness[id.index()] = Liveness::default();
    }

    /// Reports a channel closed.
    pub(super) fn end(&mut self, id: ChannelId, cause: CloseCause, sink: &mut dyn Sink) {
        self.data.rma.cut_off(id);
        self.data.channels.end(id, cause, sink);
    }

    /// Keeps the sockets of new channels from the programs that this process starts. The search is long, so it is rare.
    pub(super) fn claim_sockets(&mut self, now: Instant) {
        if !self.unclaimed.is_empty()
            && now >= self.next_claim
            && let Some(ours) = self.socket_in(&self.name)
        {
            sockets::claim_joined(ours, &std::mem::take(&mut self.unclaimed));
            self.next_claim = now + CHECK_PERIOD;
        }
    }
}
