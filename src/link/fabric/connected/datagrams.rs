//! The unreliable half of `sock`: each message is one UDP datagram, led by the receiver's id for the channel.

use std::collections::HashMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;

use crate::error::{Error, Result};
use crate::host;
use crate::link::fabric::data_path::DataPath;
use crate::link::fabric::devices;
use crate::link::fabric::packets::{
    Buffers, ChannelId, ChannelState, Channels, Done, MAX_MTU, MIN_MTU, datagram_limit,
};
use crate::link::fabric::quirks::sockets;
use crate::link::fabric::raw::{
    self, AddressVector, Code, CompletionQueue, Domain, EndpointKind, FiAddr, FiEndpoint, FiResult,
};
use crate::link::{Sink, Sleep};
use crate::memory::Span;
use crate::uri::{Address, Transport};

const ID: usize = size_of::<ChannelId>();
/// Each poll reads the half of the link that last had traffic, and one in this many reads both. More delay the quiet half,
/// and fewer cost system calls.
const BOTH_EVERY: u32 = 16;
/// What the kernel is asked to keep of datagrams that we have not read. More costs memory, and less loses more of a burst.
const SOCKET_BUFFER: usize = 4 << 20;

/// A UDP endpoint and its peers.
pub(super) struct Datagrams {
    buffers: Buffers,
    peers: AddressVector,
    /// Each channel's peer, by the channel's index.
    targets: Vec<Option<(SocketAddr, FiAddr)>>,
    /// The peers in the vector, and how many channels each has.
    known: HashMap<SocketAddr, (FiAddr, usize)>,
    /// Where the socket is bound.
    name: SocketAddr,
    mtu: Option<usize>,
    /// The latest traffic was a datagram.
    is_active: bool,
    /// Either half of the link may have something.
    pub(super) read_both_next: bool,
    polls: u32,
}

impl Datagrams {
    /// Opens a free port on the host of `bound`, or on every address if connections may remove_channel from `anywhere`.
    pub(super) fn open(bound: SocketAddr, anywhere: bool, mtu: Option<usize>) -> Result<Self> {
        if let Some(mtu @ ..MIN_MTU) = mtu {
            return Err(Error::invalid(format!("an MTU of {mtu} is under the minimum of {MIN_MTU}")));
        }
        let address = Address::Socket(Transport::Sock, bound);
        let source = match anywhere {
            true if host::is_dual_stack() => (Ipv6Addr::UNSPECIFIED, 0).into(),
            true => (host::wildcard(bound.ip()), 0).into(),
            false => host::with_port(bound, 0),
        };
        let info = devices::choose("udp", EndpointKind::Datagram, source, &address)?;
        let mtu = mtu.or_else(|| host::mtu(&host::addresses().ok()?.into_iter().find(|(ip, _)| *ip == bound.ip())?.1));
        let open = || {
            let domain = Domain::open(info)?;
            let (completions, peers) = (CompletionQueue::open(&domain, 1024, true)?, AddressVector::open(&domain)?);
            let near = sockets::next_descriptor();
            let endpoint = FiEndpoint::connectionless(&domain, &completions, &peers, None)?;
            let name = raw::socket_from_name(&endpoint.name()?).ok_or(Code(libc::EAFNOSUPPORT))?;
            if let Some(socket) = sockets::claim_datagram(near, name) {
                // A smaller buffer only loses more of a burst.
                let _ = rustix::net::sockopt::set_socket_recv_buffer_size(socket, SOCKET_BUFFER);
            }
            Ok((Buffers::new(domain, completions, endpoint, MAX_MTU, 16)?, peers, name))
        };
        let (buffers, peers, name) = sockets::claim_new(open).map_err(|code: Code| code.listen_error(&address))?;
        let (targets, known) = Default::default();
        Ok(Self { buffers, peers, targets, known, name, mtu, is_active: false, read_both_next: false, polls: 0 })
    }

    pub(super) fn port(&self) -> u16 {
        self.name.port()
    }

    /// The largest body of a datagram to or from `socket`.
    pub(super) fn limit(&self, socket: SocketAddr) -> usize {
        datagram_limit(socket, self.mtu)
    }

    /// Whether datagrams can go to this family of address.
    pub(super) fn reaches(&self, peer: SocketAddr) -> bool {
        self.name.is_ipv4() == peer.is_ipv4() || self.name.is_ipv6() && host::is_dual_stack()
    }

    pub(super) fn descriptor(&self) -> Option<RawFd> {
        self.buffers.completions.descriptor
    }

    /// Notes where a channel's datagrams go.
    pub(super) fn add_channel(&mut self, id: ChannelId, target: SocketAddr) -> FiResult {
        let target = match target {
            SocketAddr::V4(target) if self.name.is_ipv6() => (target.ip().to_ipv6_mapped(), target.port()).into(),
            target => target,
        };
        let (peer, channels) = match self.known.get(&target) {
            Some(&known) => known,
            None => (self.peers.insert(&raw::socket_to_name(target))?, 0),
        };
        self.known.insert(target, (peer, channels + 1));
        let index = id.index();
        self.targets.resize(self.targets.len().max(index + 1), None);
        self.targets[index] = Some((target, peer));
        Ok(())
    }

    pub(super) fn remove_channel(&mut self, id: ChannelId) {
        let Some((target, peer)) = self.targets.get_mut(id.index()).and_then(Option::take) else { return };
        match self.known.remove(&target) {
            Some((_, channels @ 2..)) => _ = self.known.insert(target, (peer, channels - 1)),
            _ => self.peers.remove(peer),
        }
    }

    /// See [`Link::send_datagram`](crate::link::Link::send_datagram).
    pub(super) fn send(&mut self, channels: &mut Channels, index: usize, body: Span<'_>) -> bool {
        let channel = &mut channels.table[index];
        let (ChannelState::Up, Some(&Some((_, peer)))) = (&channel.state, self.targets.get(index)) else {
            channel.blocked = true;
            return false;
        };
        let (id, mut datagram) = (channel.id, [0; MAX_MTU]);
        datagram[..ID].copy_from_slice(&channel.peer_id.0.to_le_bytes());
        body.copy_to(&mut datagram[ID..]);
        self.is_active = true;
        // Any other failure is a loss, which datagrams may suffer.
        let is_refused = self.buffers.receiver.inject(&datagram[..ID + body.len()], peer) == Err(Code::AGAIN);
        if is_refused {
            channels.retry_later(id);
        }
        !is_refused
    }

    fn read(&mut self, data: &mut DataPath, sink: &mut dyn Sink) -> bool {
        let count = match self.buffers.completions.read() {
            Ok(count) => count,
            Err(code) => return data.fail_link(code, "read the datagram queue", sink),
        };
        for position in 0..count {
            let Some(Done::Received(buffer, len)) = self.buffers.done(position) else { continue };
            if let Some((id, body)) = self.buffers.bytes(&buffer)[..len].split_first_chunk()
                && let Some(channel) = data.channels.find(ChannelId(u64::from_le_bytes(*id)))
                && channel.state != ChannelState::Ended
            {
                sink.datagram(channel.token, body.into());
            }
            self.buffers.repost(buffer, len);
        }
        count > 0
    }

    /// Polls both halves of the link. Each read is a system call, so the quiet half is read less often.
    pub(super) fn poll_with(&mut self, data: &mut DataPath, sink: &mut dyn Sink) -> bool {
        self.polls = self.polls.wrapping_add(1);
        let both = self.polls.is_multiple_of(BOTH_EVERY) || std::mem::take(&mut self.read_both_next);
        let frames = (both || !self.is_active || data.channels.is_sending()) && data.poll(sink);
        let datagrams = (both || self.is_active) && self.read(data, sink);
        if frames != datagrams {
            self.is_active = datagrams;
        }
        frames || datagrams
    }

    /// Reports the datagrams that have arrived, or as many as the socket could hold.
    pub(super) fn drain(&mut self, data: &mut DataPath, sink: &mut dyn Sink) {
        _ = (0..SOCKET_BUFFER / 512).all(|_| self.read(data, sink));
    }

    pub(super) fn arm(&self) -> Sleep {
        if self.buffers.completions.arm().is_ok() { Sleep::UntilSignalled } else { Sleep::Busy }
    }
}
