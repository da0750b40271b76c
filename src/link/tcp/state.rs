//! The link's table of sockets, and the ways of putting frames on one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::control::Control;
use super::dialling::TcpDialler;
use super::flow_set::FlowSet;
use super::gauge::Gauge;
use super::handshake_time::HandshakeTime;
use super::ready::LISTENER;
use super::socket::Socket;
use super::strangers::Strangers;
use super::stream::FrameStream;
use super::tls::Tls;
use super::writer::{Body, SharedIo, Writer};
use crate::link::{CloseCause, Header, Token};
use crate::os::acceptor::Acceptor;
use crate::os::tcp::TcpSocket;

/// One socket: a channel's first, which also has the channel's state, or a further flow.
pub(super) struct SocketEntry {
    /// `None` if it could not be opened.
    pub(super) stream: Option<FrameStream>,
    /// It is in [`Tcp::holding`].
    pub(super) is_listed: bool,
    /// The key of its channel's first socket, which is the channel's number.
    pub(super) channel: u32,
    pub(super) state: ChannelState,
}

/// Unused in the entry of a further flow.
#[derive(Default)]
pub(super) struct ChannelState {
    pub(super) token: Token,
    /// The end has been reported. The sockets stay until the channel is closed, so that a last ack can go.
    pub(super) has_ended: bool,
    /// No frame may follow those that were sent.
    pub(super) is_finished: bool,
    pub(super) peer_timeout: Option<Duration>,
    /// When it joined the [`Strangers`], if it did.
    pub(super) accepted_at: Option<Instant>,
    /// There is one once the network has kept a long frame waiting.
    pub(super) gauge: Option<Box<Gauge>>,
    pub(super) flows: Option<Box<FlowSet>>,
    /// When it last began to open further flows.
    pub(super) flows_opened_at: Option<Instant>,
}

impl SocketEntry {
    pub(super) fn first(key: u32, token: Token, stream: Option<FrameStream>) -> Self {
        Self { stream, is_listed: false, channel: key, state: ChannelState { token, ..ChannelState::default() } }
    }

    pub(super) fn further(channel: u32, stream: FrameStream) -> Self {
        Self { stream: Some(stream), is_listed: false, channel, state: ChannelState::default() }
    }

    #[inline]
    pub(super) fn writer(&mut self) -> Option<&mut Writer> {
        self.stream.as_mut().map(|stream| &mut stream.writer)
    }
}

pub(super) struct Tcp {
    /// By their keys in the poller.
    pub(super) sockets: Slab<SocketEntry>,
    pub(super) io: SharedIo,
    pub(super) dialler: TcpDialler,
    pub(super) listener: Option<Acceptor<TcpSocket>>,
    /// With this, every socket is encrypted.
    pub(super) tls: Option<Arc<Tls>>,
    pub(super) strangers: Strangers,
    pub(super) handshake_time: HandshakeTime,
    /// The sockets that may hold frames, and how many of the first of them are being flushed.
    pub(super) holding: VecDeque<u32>,
    pub(super) flushing: usize,
    /// The sockets that may have a region's bytes left to send.
    pub(super) sending_regions: Vec<u32>,
    /// The channels that could not be opened, which is yet to be reported.
    pub(super) ended: Vec<(u32, CloseCause)>,
    /// The most sockets for one channel, and the channels that have a [`FlowSet`].
    pub(super) max_flows: usize,
    pub(super) with_flows: Vec<u32>,
}

impl Tcp {
    #[inline]
    pub(super) fn state(&mut self, channel: u32) -> &mut ChannelState {
        &mut self.sockets[channel as usize].state
    }

    /// The key of the socket that takes a channel's next frame.
    #[inline]
    pub(super) fn sending_key(&self, channel: u32) -> u32 {
        self.sockets[channel as usize].state.flows.as_ref().map_or(channel, |set| set.sending_key())
    }

    /// The keys of all of a channel's sockets.
    pub(super) fn keys_of(&self, channel: u32) -> impl Iterator<Item = u32> {
        let further = self.sockets[channel as usize].state.flows.iter().flat_map(|set| set.further_keys());
        [channel].into_iter().chain(further)
    }

    /// Whether serving `key` is a step of a TLS handshake, or starts new ones.
    #[inline]
    pub(super) fn takes_handshake_turn(&self, key: u32) -> bool {
        let stream = || self.sockets.get(key as usize)?.stream.as_ref();
        self.tls.is_some() && (key == LISTENER || stream().is_some_and(|stream| stream.writer.socket.is_handshaking()))
    }

    pub(super) fn sockets_of(&self, channel: u32) -> impl Iterator<Item = &Socket> {
        self.keys_of(channel).filter_map(|key| Some(&self.sockets[key as usize].stream.as_ref()?.writer.socket))
    }

    #[inline(always)]
    pub(super) fn add_frame(&mut self, key: u32, header: Header, body: Body<'_>) -> bool {
        let Some(writer) = self.sockets[key as usize].writer() else { return false };
        if !writer.add(&mut self.io, header, body) {
            return false;
        }
        if writer.is_sending_region() && !self.sending_regions.contains(&key) {
            self.sending_regions.push(key);
        }
        self.list_if_holding(key);
        true
    }

    #[inline]
    pub(super) fn list_if_holding(&mut self, key: u32) {
        let entry = &mut self.sockets[key as usize];
        if !entry.is_listed && entry.writer().is_some_and(|writer| writer.takes_frames && !writer.is_empty()) {
            entry.is_listed = true;
            self.holding.push_back(key);
        }
    }

    /// Sends the frames that a socket holds.
    #[inline]
    pub(super) fn push_socket(&mut self, key: u32) {
        let SocketEntry { stream, is_listed, .. } = &mut self.sockets[key as usize];
        if let Some(stream) = stream {
            stream.writer.push(&mut self.io);
        }
        if self.holding.len() > self.flushing && self.holding.back() == Some(&key) {
            self.holding.pop_back();
            *is_listed = false;
        }
    }

    /// Sends one of the link's own frames on a socket, behind the frames that it holds.
    pub(super) fn send_control(&mut self, key: u32, control: Control) {
        if let Some(writer) = self.sockets[key as usize].writer() {
            writer.add_control(control);
        }
        self.push_socket(key);
    }

    /// Takes a socket out of the table and the poller.
    pub(super) fn take_stream(&mut self, key: u32) -> Option<FrameStream> {
        let stream = self.sockets[key as usize].stream.take()?;
        // A child that has only just been started may have a copy of the socket, so closing would not end the watch.
        self.io.poller.remove(&stream.writer.socket);
        self.io.ready.forget(key);
        Some(stream)
    }

    pub(super) fn remove_socket(&mut self, key: u32) {
        self.take_stream(key);
        self.sockets.remove(key as usize);
    }
}
