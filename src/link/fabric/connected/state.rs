//! What a connected link holds, how it opens, and how it closes a connection.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use super::datagrams::Datagrams;
use super::manager::ConnectionManager;
use crate::error::Result;
use crate::host;
use crate::link::attempts::Attempts;
use crate::link::fabric::data_path::DataPath;
use crate::link::fabric::devices;
use crate::link::fabric::packets::{Buffers, ChannelId, ChannelState, Channels, MAX_RECEIVES, packet_capacity};
use crate::link::fabric::quirks::sockets;
use crate::link::fabric::raw::{self, Code, CompletionQueue, Domain, EndpointKind, FiEndpoint, ProviderEvents};
use crate::link::network::LinkOptions;
use crate::link::{Capabilities, CloseCause, MAX_SHORT_MESSAGE, SOCKET_CHUNK, Sink};
use crate::origin::Origin;
use crate::os::forks::PrivateSocket;
use crate::uri::{Address, Transport};

/// The entries of an adapter's completion queue. More cost memory, and fewer make senders wait for each other.
const ADAPTER_QUEUE: usize = 8192;
/// An adapter has the first number of receives, and another for each connection up to the second. More pin memory. With
/// fewer it more often finds none posted, which makes the sender wait 0.64 ms.
const ADAPTER_RECEIVES: (usize, usize) = (64, 384);

/// What is known of a channel's own endpoint while that is open.
pub(super) struct OpenEndpoint {
    pub(super) id: ChannelId,
    pub(super) peer: SocketAddr,
    /// The provider's socket, once it has been found.
    pub(super) socket: Option<PrivateSocket>,
}

/// A listener and its connections.
pub(crate) struct ConnectedLink {
    // The order is that of closing: the connections, then the listener.
    pub(super) data: DataPath,
    pub(super) datagrams: Option<Datagrams>,
    pub(super) manager: ConnectionManager,
    /// By [`FiEndpoint::id`].
    pub(super) endpoints: HashMap<usize, OpenEndpoint>,
    /// The opening channels whose peer has several addresses.
    pub(super) attempts: HashMap<ChannelId, Attempts>,
    pub(crate) bound: SocketAddr,
    /// The kernel picks the address that a connection leaves from.
    pub(super) any_source: bool,
    pub(super) capabilities: Capabilities,
    /// Connections may be spread over several completion queues.
    pub(super) has_many_queues: bool,
    /// The queues may hold something that their descriptors do not show.
    pub(super) unread: bool,
}

impl ConnectedLink {
    pub(crate) fn open(transport: Transport, socket: SocketAddr, options: LinkOptions) -> Result<Self> {
        let is_verbs = transport == Transport::Verbs;
        // An adapter pins every buffer, and must find one posted whenever a packet comes. tcp can wait for one.
        let (provider, kind, chunk, queue_size, (receives, most_receives)) = match is_verbs {
            true => ("verbs", EndpointKind::ConnectedRma, MAX_SHORT_MESSAGE, ADAPTER_QUEUE, ADAPTER_RECEIVES),
            false => ("tcp", EndpointKind::Connected, SOCKET_CHUNK, 1024, (8, MAX_RECEIVES)),
        };
        let address = Address::Socket(transport, socket);
        let failed = |code: Code| code.listen_error(&address);
        let info = devices::choose(provider, kind, socket, &address)?;
        let open_queues = || {
            let domain = Domain::open(info)?;
            let events = ProviderEvents::open(&domain, true)?;
            Ok((CompletionQueue::open(&domain, queue_size, true)?, events, domain))
        };
        let (mut completions, events, domain) = sockets::claim_new(open_queues).map_err(failed)?;
        // From 1.18 on, tcp is another provider.
        let is_old_tcp = !is_verbs && raw::version()? == (1, 17);
        completions.signal_raised = is_old_tcp && completions.descriptor.is_some_and(sockets::remove_signal);
        let (manager, bound) =
            ConnectionManager::open(&domain, events, !is_verbs, options.dial_only).map_err(failed)?;
        let bound = bound.or(domain.info.source()).unwrap_or(socket);
        // An adapter's connections can leave from no other address.
        let any_source = !is_verbs && (options.any_source || bound.ip().is_unspecified());
        let receiver = FiEndpoint::shared_receiver(&domain, most_receives).map_err(failed)?;
        let (native, provider) = (domain.native.filter(|_| is_verbs), domain.provider);
        let buffers = Buffers::new(domain, completions, receiver, packet_capacity(chunk), receives).map_err(failed)?;
        let datagrams = (!is_verbs).then(|| Datagrams::open(bound, any_source, options.mtu)).transpose()?;
        let data = DataPath::new(Channels::new(buffers, is_verbs.then_some(queue_size)), native);
        let (datagram, direct) = (datagrams.as_ref().map(|it| it.limit(bound)), data.rma.direct(provider));
        Ok(Self {
            data,
            datagrams,
            manager,
            endpoints: HashMap::new(),
            attempts: HashMap::new(),
            bound,
            any_source,
            capabilities: Capabilities {
                transport,
                chunk,
                datagram,
                direct,
                outlasts_close: false,
                origin: Origin::Unknown,
            },
            has_many_queues: !is_verbs && raw::version()?.0 >= 2,
            unread: true,
        })
    }

    pub(super) fn is_verbs(&self) -> bool {
        self.capabilities.transport == Transport::Verbs
    }

    /// The capabilities of a channel to any of `peers`, whose family decides how much a datagram holds.
    pub(super) fn capabilities_towards(&self, peers: &[SocketAddr]) -> Capabilities {
        let limits = self.datagrams.iter().flat_map(|datagrams| peers.iter().map(|&peer| datagrams.limit(peer)));
        let origin = if let [peer] = *peers { Origin::Address(host::canonical(peer)) } else { Origin::Unknown };
        Capabilities { datagram: limits.chain(self.capabilities.datagram).min(), origin, ..self.capabilities }
    }

    pub(super) fn reaches(&self, peer: SocketAddr) -> bool {
        peer.is_ipv4() == self.bound.is_ipv4()
            || self.any_source && self.datagrams.as_ref().is_none_or(|datagrams| datagrams.reaches(peer))
    }

    pub(super) fn socket(&self, index: usize) -> Option<BorrowedFd<'_>> {
        let endpoint = self.data.channels.table[index].endpoint.as_ref()?;
        Some(self.endpoints.get(&endpoint.id())?.socket.as_ref()?.as_fd())
    }

    /// Posts the receives that the present number of connections needs.
    pub(super) fn add_receives(&mut self) {
        if !self.is_verbs() {
            return self.data.channels.buffers.reserve_receives(self.endpoints.len());
        }
        // Most of what may be pinned is left for regions.
        let lockable = rustix::process::getrlimit(rustix::process::Resource::Memlock).current.unwrap_or(u64::MAX);
        let wanted = ADAPTER_RECEIVES.1.min(ADAPTER_RECEIVES.0 + self.endpoints.len());
        self.data.channels.buffers.grow_to(wanted.min((lockable / 4) as usize / packet_capacity(0)));
    }

    /// Closes a channel's endpoint, which takes back whatever the provider had of it.
    pub(super) fn close_endpoint(&mut self, endpoint: Option<FiEndpoint>, is_established: bool) {
        let Some(endpoint) = endpoint else { return };
        if is_established {
            endpoint.shut_down();
        }
        // Some adapters erase a closed connection's completions, and the packets in them would be lost.
        if self.is_verbs() {
            self.data.channels.buffers.completions.save();
        }
        let Some(OpenEndpoint { id, socket, .. }) = self.endpoints.remove(&endpoint.id()) else { return };
        if let (Some(sockets), Some(socket)) = (&mut self.manager.sockets, socket) {
            sockets.closing(socket);
        }
        drop(endpoint);
        if self.is_verbs() {
            self.data.channels.buffers.replace_lost_receives(id);
        }
        if let Some(datagrams) = &mut self.datagrams {
            datagrams.remove_channel(id);
        }
        self.data.rma.transfers.cancel(id, &mut self.data.channels);
        self.unread = true;
    }

    /// Closes a channel's endpoint, and reports the channel closed.
    pub(super) fn end(&mut self, id: ChannelId, cause: CloseCause, sink: &mut dyn Sink) {
        let Some(channel) = self.data.channels.find(id) else { return };
        let (endpoint, is_established) = (channel.endpoint.take(), channel.state != ChannelState::Opening);
        self.close_endpoint(endpoint, is_established);
        self.data.channels.end(id, cause, sink);
    }
}
