//! Dials and accepts connections, and acts on the provider's events about them.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::Instant;

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::datagrams::Datagrams;
use super::state::{ConnectedLink, OpenEndpoint};
use crate::host;
use crate::link::fabric::packets::{Buffers, ChannelId};
use crate::link::fabric::quirks::sockets;
use crate::link::fabric::raw::{self, CmEvent, Code, FiEndpoint, FiResult, Info};
use crate::link::network::{keeps_source, wrong_family};
use crate::link::{CloseCause, Sink};
use crate::origin::Origin;
use crate::os::tcp;

/// What each end sends with its half of the provider's handshake.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct ConnectData {
    magic: [u8; 8],
    /// What packets for the sender must start with.
    id: U64,
    datagram_port: U16,
}

impl ConnectedLink {
    /// Names the transport. The last byte is the version of the packet format.
    fn magic(&self) -> [u8; 8] {
        if self.is_verbs() { *b"fcci:ve\x01" } else { *b"fcci:so\x01" }
    }

    fn connect_data(&self, id: ChannelId) -> ConnectData {
        let port = self.datagrams.as_ref().map_or(0, Datagrams::port);
        ConnectData { magic: self.magic(), id: id.0.into(), datagram_port: port.into() }
    }

    fn read_connect_data(&self, bytes: &[u8]) -> Option<ConnectData> {
        Some(ConnectData::read_from_prefix(bytes).ok()?.0).filter(|data| data.magic == self.magic())
    }

    /// Notes where a channel's packets and datagrams go.
    fn note_peer(&mut self, id: ChannelId, peer: SocketAddr, data: &ConnectData) {
        self.data.channels.table[id.index()].peer_id = ChannelId(data.id.get());
        let target = host::with_port(peer, data.datagram_port.get());
        if let Some(Err(code)) = self.datagrams.as_mut().map(|datagrams| datagrams.add_channel(id, target)) {
            self.data.channels.fail(id, code.close_cause("note a peer's address"));
        }
    }

    fn new_endpoint(&mut self, info: &Info) -> FiResult<FiEndpoint> {
        let Buffers { domain, completions, receiver, .. } = &mut self.data.channels.buffers;
        if self.has_many_queues {
            // Without another queue, connecting is only slower.
            let _ = completions.add_queue_if_crowded(domain);
        }
        FiEndpoint::connected(domain, info, completions, &self.manager.events, receiver)
    }

    /// Makes `endpoint` that of its channel.
    fn attach(&mut self, endpoint: FiEndpoint, open: OpenEndpoint) {
        let index = open.id.index();
        self.endpoints.insert(endpoint.id(), open);
        self.data.channels.table[index].endpoint = Some(endpoint);
    }

    pub(super) fn dial(&mut self, id: ChannelId, peer: SocketAddr) -> FiResult {
        let mut info = self.data.channels.buffers.domain.info.copy()?;
        let anywhere = self.any_source || !keeps_source(self.bound, peer);
        info.set_source(if anywhere { (host::wildcard(peer.ip()), 0).into() } else { host::with_port(self.bound, 0) })?;
        info.set_destination(&raw::socket_to_name(peer))?;
        let (near, endpoint) = (sockets::next_descriptor(), self.new_endpoint(&info)?);
        endpoint.connect(&info, self.connect_data(id).as_bytes())?;
        let name = endpoint.name().ok().and_then(|name| raw::socket_from_name(&name));
        if let (Some(sockets), Some(name)) = (&mut self.manager.sockets, name) {
            sockets.claim_connecting(near, name);
        }
        self.attach(endpoint, OpenEndpoint { id, peer, socket: None });
        Ok(())
    }

    /// Gives up the address that a channel is dialling, which has `failed` or is only slow, and dials the next.
    pub(super) fn dial_next(&mut self, id: ChannelId, failed: Option<CloseCause>, now: Instant) {
        let endpoint = self.data.channels.find(id).and_then(|channel| channel.endpoint.take());
        self.close_endpoint(endpoint, false);
        let Some(attempts) = self.attempts.remove(&id) else { return };
        let dial = |peer| match self.reaches(peer) {
            true => self.dial(id, peer).map_err(|code| code.close_cause("connect")),
            false => Err(CloseCause::Gone(wrong_family(self.bound.is_ipv4()))),
        };
        match attempts.dial_next(failed, now, dial) {
            Ok(rest) => _ = self.attempts.insert(id, rest),
            Err(cause) => self.data.channels.fail(id, cause),
        }
    }

    fn accept(&mut self, request: Info, bytes: &[u8], sink: &mut dyn Sink) {
        let (Some(data), Some(peer)) = (self.read_connect_data(bytes), request.destination()) else {
            return self.manager.reject(request);
        };
        let Ok(id) = self.data.channels.add(0) else { return self.manager.reject(request) };
        // Once an endpoint has been tried, the provider may have closed the request's socket, so it is not rejected.
        let accepted = self.new_endpoint(&request).and_then(|endpoint| {
            // First, because a client that has given up resets the socket when our answer reaches it.
            let socket = self.manager.claim_socket(&endpoint);
            endpoint.accept(self.connect_data(id).as_bytes())?;
            self.attach(endpoint, OpenEndpoint { id, peer, socket });
            Ok(())
        });
        if let Err(code) = accepted {
            tracing::debug!(%peer, %code, "cannot accept a connection");
            self.data.channels.remove(id.index());
            return;
        }
        self.note_peer(id, peer, &data);
        self.data.channels.table[id.index()].token = sink.incoming(id.channel(), self.capabilities_towards(&[peer]));
    }

    /// Brings up the channel of an endpoint that has connected. Returns false if the peer is no fabricci endpoint.
    fn bring_up(&mut self, endpoint_id: usize, bytes: &[u8], sink: &mut dyn Sink) -> bool {
        let Some(&OpenEndpoint { id, peer, .. }) = self.endpoints.get(&endpoint_id) else { return true };
        // If we accepted, the peer's data came with its request.
        if self.data.channels.find(id).is_some_and(|channel| channel.peer_id == ChannelId::NONE) {
            let Some(data) = self.read_connect_data(bytes) else { return false };
            let channel = &self.data.channels.table[id.index()];
            if let (Some(open), Some(endpoint)) = (self.endpoints.get_mut(&endpoint_id), &channel.endpoint) {
                open.socket = self.manager.claim_socket(endpoint);
            }
            if self.attempts.remove(&id).is_some() {
                sink.located(channel.token, Origin::Address(host::canonical(peer)));
            }
            self.note_peer(id, peer, &data);
        }
        self.data.channels.bring_up(id);
        self.add_receives();
        true
    }

    pub(super) fn handle_events(&mut self, events: Vec<CmEvent>, sink: &mut dyn Sink, now: Instant) {
        // An endpoint's id may be reused once it closes, so none closes until all the events are understood.
        let (mut ended, mut seen) = (Vec::new(), HashSet::new());
        for event in events {
            let (endpoint, code) = match event {
                CmEvent::Request(request, bytes) => {
                    self.accept(request, &bytes, sink);
                    continue;
                }
                CmEvent::Connected(endpoint, bytes) if self.bring_up(endpoint, &bytes, sink) => continue,
                CmEvent::Connected(endpoint, _) => (endpoint, Some(Code(libc::ENOPROTOOPT))),
                CmEvent::Ended(endpoint, code) => (endpoint, code),
            };
            ended.extend(self.endpoints.get(&endpoint).filter(|_| seen.insert(endpoint)).map(|open| (open.id, code)));
        }
        for (id, code) in ended {
            let cause = match code {
                _ if self.socket(id.index()).map(tcp::keepalive_ran_out) == Some(Ok(true)) => CloseCause::TimedOut,
                None | Some(Code(libc::EIO)) => CloseCause::Gone("the peer closed the connection".into()),
                Some(Code(libc::ENOPROTOOPT)) => {
                    CloseCause::Gone("what listens there is not a fabricci endpoint".into())
                }
                Some(Code(libc::ETIMEDOUT)) => CloseCause::TimedOut,
                Some(code) => code.close_cause("connect"),
            };
            match self.attempts.contains_key(&id) {
                true => self.dial_next(id, Some(cause), now),
                false => self.end(id, cause, sink),
            }
        }
    }
}
