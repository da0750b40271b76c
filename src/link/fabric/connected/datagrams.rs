//! The unreliable half of `sock`: each message is one UDP datagram, led by the receiver's id for the channel.

use std::collections::HashMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;

use crate::error::{Error, Result};
use crate::host;
use crate::link::fabric::devices;
use crate::link::fabric::listen_error;
use crate::link::fabric::packets::buffers::{Buffers, Done};
use crate::link::fabric::packets::channels::{ChannelState, Channels, Extras, FabricChannel, RETRY};
use crate::link::fabric::packets::format::ChannelId;
use crate::link::fabric::quirks::sockets;
use crate::link::fabric::raw::{
    self, AddressVector, Code, CompletionQueue, Domain, EndpointKind, FiAddr, FiEndpoint, FiResult,
};
use crate::link::{Sink, Sleep};
use crate::memory::Span;
use crate::uri::{Address, Transport};

const ID: usize = size_of::<ChannelId>();
/// The provider's limit on a datagram is that of IPv4 on Ethernet.
const MAX_MTU: usize = 1500;
/// The least that every IPv4 host must take.
const MIN_MTU: usize = 576;
/// Each poll reads the side that last had traffic, and one in this many reads the other too.
const OTHER_SIDE: u32 = 16;
/// What the kernel is asked to keep of datagrams that we have not read. It may allow less.
const SOCKET_BUFFER: usize = 4 << 20;

/// The largest body of a datagram from `socket` on a path with this MTU.
pub(crate) fn limit(socket: SocketAddr, mtu: Option<usize>) -> usize {
    let headers = if socket.is_ipv4() { 20 + 8 } else { 40 + 8 };
    mtu.unwrap_or(MAX_MTU).clamp(MIN_MTU, MAX_MTU) - headers - ID
}

/// A UDP endpoint and its peers.
pub(crate) struct Datagrams {
    buffers: Buffers,
    peers: AddressVector,
    /// Each channel's peer, by the channel's index.
    targets: Vec<Option<(SocketAddr, FiAddr)>>,
    /// The peers in the vector, and how many channels each has.
    known: HashMap<SocketAddr, (FiAddr, usize)>,
    refused: Vec<ChannelId>,
    /// Where the socket is bound.
    name: SocketAddr,
    mtu: Option<usize>,
    /// The latest traffic was a datagram.
    active: bool,
    /// The next poll reads both sides.
    woken: bool,
    polls: u32,
}

impl Datagrams {
    /// Opens a free port on the host of `bound`, or on every address if connections may leave from `anywhere`.
    pub(crate) fn open(bound: SocketAddr, anywhere: bool, mtu: Option<usize>) -> Result<Self> {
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
        let (buffers, peers, name) = sockets::claim_new(open).map_err(|code| listen_error(&address, code))?;
        let (targets, known, refused) = Default::default();
        Ok(Self { buffers, peers, targets, known, refused, name, mtu, active: false, woken: false, polls: 0 })
    }

    pub(crate) fn port(&self) -> u16 {
        self.name.port()
    }

    /// The largest body of a datagram to or from `socket`.
    pub(crate) fn limit(&self, socket: SocketAddr) -> usize {
        limit(socket, self.mtu)
    }

    /// Whether datagrams can go to this family of address.
    pub(crate) fn reaches(&self, peer: SocketAddr) -> bool {
        self.name.is_ipv4() == peer.is_ipv4() || self.name.is_ipv6() && host::is_dual_stack()
    }

    pub(crate) fn descriptor(&self) -> Option<RawFd> {
        self.buffers.completions().descriptor()
    }

    /// Notes where a channel's datagrams go.
    pub(crate) fn join(&mut self, id: ChannelId, target: SocketAddr) -> FiResult {
        let target = match target {
            SocketAddr::V4(target) if self.name.is_ipv6() => (target.ip().to_ipv6_mapped(), target.port()).into(),
            target => target,
        };
        let (peer, channels) = match self.known.get(&target) {
            Some(&known) => known,
            None => (self.peers.insert(&raw::socket_to_name(target))?, 0),
        };
        self.known.insert(target, (peer, channels + 1));
        let index = id.index() as usize;
        self.targets.resize(self.targets.len().max(index + 1), None);
        self.targets[index] = Some((target, peer));
        Ok(())
    }

    pub(crate) fn leave(&mut self, id: ChannelId) {
        let Some((target, peer)) = self.targets.get_mut(id.index() as usize).and_then(Option::take) else { return };
        match self.known.remove(&target) {
            Some((_, channels @ 2..)) => _ = self.known.insert(target, (peer, channels - 1)),
            _ => self.peers.remove(peer),
        }
    }

    /// See [`Link::send_datagram`](crate::link::Link::send_datagram).
    pub(crate) fn send(&mut self, channel: &mut FabricChannel, body: Span<'_>) -> bool {
        let (ChannelState::Up, Some(&Some((_, peer)))) =
            (&channel.state, self.targets.get(channel.id.index() as usize))
        else {
            channel.blocked = true;
            return false;
        };
        let mut datagram = [0; MAX_MTU];
        datagram[..ID].copy_from_slice(&channel.peer_id.0.to_le_bytes());
        body.copy_to(&mut datagram[ID..]);
        self.active = true;
        // Any other failure is a loss, which datagrams may suffer.
        let refused = self.buffers.receiver().inject(&datagram[..ID + body.len()], peer) == Err(Code::AGAIN);
        if refused {
            channel.blocked = true;
            if !self.refused.contains(&channel.id) {
                self.refused.push(channel.id);
            }
        }
        !refused
    }

    fn read(&mut self, channels: &mut Channels, sink: &mut dyn Sink) -> bool {
        let count = self.buffers.read().unwrap_or_else(|code| {
            channels.give_up(code.during("read the datagram queue"), sink);
            0
        });
        for position in 0..count {
            let Some(Done::Received(buffer, len)) = self.buffers.done(position) else { continue };
            if let Some((id, body)) = self.buffers.bytes(&buffer)[..len.unwrap_or(0)].split_first_chunk()
                && let Some(channel) = channels.find(ChannelId(u64::from_le_bytes(*id)))
                && channel.state != ChannelState::Ended
            {
                sink.datagram(channel.token, body.into());
            }
            self.buffers.post(buffer);
        }
        count > 0
    }

    /// Polls both halves of the link. Each read is a system call, so the quiet half is read less often.
    pub(crate) fn poll_with(&mut self, channels: &mut Channels, extras: &mut impl Extras, sink: &mut dyn Sink) -> bool {
        self.polls = self.polls.wrapping_add(1);
        let both = self.polls.is_multiple_of(OTHER_SIDE) || std::mem::take(&mut self.woken);
        let frames = (both || !self.active || channels.is_sending()) && channels.poll(sink, extras);
        let datagrams = (both || self.active) && self.read(channels, sink);
        if frames != datagrams {
            self.active = datagrams;
        }
        frames || datagrams
    }

    /// Reports the datagrams that have arrived, or as many as the socket could hold.
    pub(crate) fn drain(&mut self, channels: &mut Channels, sink: &mut dyn Sink) {
        for _ in 0..SOCKET_BUFFER / 512 {
            if !self.read(channels, sink) {
                break;
            }
        }
    }

    /// `signalled` says that either half may have something.
    pub(crate) fn on_tick(&mut self, channels: &mut Channels, sink: &mut dyn Sink, signalled: bool) -> bool {
        self.woken |= signalled;
        let mut any = false;
        for id in self.refused.drain(..) {
            any |= channels.find(id).is_some_and(|channel| channel.unblock(sink));
        }
        any
    }

    pub(crate) fn arm(&mut self) -> Sleep {
        match self.buffers.completions().arm() {
            Err(_) => Sleep::Busy,
            Ok(()) if self.refused.is_empty() => Sleep::UntilSignalled,
            Ok(()) => Sleep::For(RETRY),
        }
    }
}
