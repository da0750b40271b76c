//! The `tcp` link: a plain socket for each channel, which carries a greeting and then frames, end to end.
//!
//! [`Tcp`] joins the parts. `dialling` opens sockets, `ready` decides which to serve, and `stream` serves one
//! with its `reader` and `writer`.

mod dialling;
mod greeting;
pub(crate) mod reader;
mod ready;
mod stream;
mod writer;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dialling::TcpDialler;
use ready::LISTENER;
use rustix::io::Errno;
use slab::Slab;
use stream::{FrameStream, Opening};
use writer::{SharedIo, Writer};

use super::network::{Interface, LinkOptions, Opened, address_error};
use super::{Capabilities, Channel, CloseCause, Header, Link, SOCKET_CHUNK, Sink, Sleep, Token, ZeroCopyBody};
use crate::error::{Error, Result};
use crate::host;
use crate::memory::{Memory, Span};
use crate::origin::Origin;
use crate::os::acceptor::Acceptor;
use crate::os::poller::{Poller, Trigger};
use crate::os::tcp::{self, TcpSocket};
use crate::uri::{Address, Transport};

/// The sockets that one flush writes to. With more, it would not return before the timer for held frames expires. With
/// fewer, the frames take more calls to leave.
const WRITES_PER_FLUSH: usize = 16;
/// The clients that one poll accepts. More keep the connected peers waiting, and fewer keep the clients waiting.
const ACCEPTS_PER_POLL: usize = 64;
/// What a poll reads. Messages that are read far ahead of the program have left the cache by the time that it takes them,
/// so less is read for a program that has events waiting. Less again would take more polls for the same bytes.
const POLL: ReadBudget = ReadBudget { sockets: 64, bytes: 32 << 10 };
const BUSY_POLL: ReadBudget = ReadBudget { bytes: 4 << 10, ..POLL };
/// What a drain reads. More holds the lock for longer under a flood, and less may leave frames behind.
const DRAIN: ReadBudget = ReadBudget { sockets: 512, bytes: 8 << 20 };

/// No further socket is served once either of these is used up.
struct ReadBudget {
    sockets: usize,
    bytes: usize,
}

struct TcpChannel {
    token: Token,
    /// `None` if it could not be opened.
    stream: Option<FrameStream>,
    /// It is in [`Tcp::holding`].
    is_listed: bool,
}

impl TcpChannel {
    #[inline]
    fn writer(&mut self) -> Option<&mut Writer> {
        self.stream.as_mut().map(|stream| &mut stream.writer)
    }
}

struct Tcp {
    channels: Slab<TcpChannel>,
    io: SharedIo,
    dialler: TcpDialler,
    listener: Option<Acceptor<TcpSocket>>,
    /// The channels that may hold frames, and how many of the first of them are being flushed.
    holding: VecDeque<u32>,
    flushing: usize,
    /// The channels that may have a region's bytes left to send.
    sending_regions: Vec<u32>,
    /// The channels that could not be opened, which is yet to be reported.
    ended: Vec<(u32, CloseCause)>,
}

/// The devices, the best default first.
pub(crate) fn interfaces() -> Result<Vec<Interface>> {
    let addresses = host::addresses().map_err(|error| Error::os("list the network devices", error))?;
    let describe = |(ip, name): (_, String)| Interface {
        address: Address::Socket(Transport::Tcp, SocketAddr::new(ip, 0)),
        provider: None,
        capabilities: vec!["msg", "rma"],
        up: true,
        rate: host::rate(&name),
        pci: host::pci(&name),
        max_datagram: None,
        gpu_direct: Err("sockets move bytes in software".into()),
        name,
    };
    Ok(addresses.into_iter().map(describe).collect())
}

/// Opens a link on `socket`. `address` is for errors.
pub(super) fn open(socket: SocketAddr, address: &Address, options: LinkOptions) -> Result<Opened> {
    let failed =
        |error| address_error(address, error).unwrap_or_else(|| Error::os(format!("listen on {address}"), error));
    let (poller, is_wildcard) = (Poller::new().map_err(failed)?, socket.ip().is_unspecified());
    let (mut listener, mut bound, mut lacks_ipv4) = (None, socket, false);
    if options.dial_only {
        // Only to find out whether the address is this host's.
        TcpSocket::leaving_from(socket).map_err(failed)?;
    } else {
        let mut listening = TcpSocket::listen(socket, false);
        // Another listener may have the port on IPv4 alone.
        lacks_ipv4 =
            matches!(listening, Err(Errno::ADDRINUSE)) && is_wildcard && socket.is_ipv6() && !options.needs_ipv4;
        if lacks_ipv4 {
            listening = TcpSocket::listen(socket, true);
        }
        let (listening, with_port) = listening.map_err(failed)?;
        listener = Some(Acceptor::new(listening, &poller, LISTENER.into(), Trigger::EachSignal).map_err(failed)?);
        bound = with_port;
    }
    let link = Tcp {
        channels: Slab::new(),
        io: SharedIo {
            poller,
            ready: Default::default(),
            spare: Default::default(),
            input: vec![0; reader::BUFFER_LEN],
        },
        dialler: TcpDialler::new(bound, options.any_source || is_wildcard),
        listener,
        holding: VecDeque::new(),
        flushing: 0,
        sending_regions: Vec::new(),
        ended: Vec::new(),
    };
    Ok(Opened { link: Box::new(link), bound: address.at(bound), lacks_ipv4 })
}

/// What a channel to any of `peers` can do.
fn capabilities(peers: &[SocketAddr]) -> Capabilities {
    let origin = if let [peer] = *peers { Origin::Address(host::canonical(peer)) } else { Origin::Unknown };
    Capabilities {
        transport: Transport::Tcp,
        chunk: SOCKET_CHUNK,
        datagram: None,
        direct: None,
        outlasts_close: false,
        origin,
    }
}

impl Tcp {
    #[inline]
    fn add_frame(&mut self, index: u32, header: Header, body: &[Span<'_>], region: Option<&Arc<Memory>>) -> bool {
        let Some(writer) = self.channels[index as usize].writer() else { return false };
        if !writer.add(&mut self.io, header, body, region) {
            return false;
        }
        if writer.is_sending_region() && !self.sending_regions.contains(&index) {
            self.sending_regions.push(index);
        }
        self.list_if_holding(index);
        true
    }

    #[inline]
    fn list_if_holding(&mut self, index: u32) {
        let channel = &mut self.channels[index as usize];
        if !channel.is_listed && channel.writer().is_some_and(|writer| writer.takes_frames && !writer.is_empty()) {
            channel.is_listed = true;
            self.holding.push_back(index);
        }
    }

    fn close_stream(&mut self, index: u32) {
        if let Some(stream) = self.channels[index as usize].stream.take() {
            // A child that has only just been started may have a copy of the socket, so closing would not end the watch.
            self.io.poller.remove(&stream.writer.socket);
            self.io.ready.forget(index);
        }
    }

    fn finish_dial(&mut self, index: u32, dialled: Result<FrameStream, CloseCause>) {
        match dialled {
            Ok(stream) => self.channels[index as usize].stream = Some(stream),
            Err(cause) => self.ended.push((index, cause)),
        }
    }

    /// See [`TcpDialler::dial_next`].
    fn dial_next(&mut self, index: u32, failed: Option<CloseCause>, now: Instant) {
        self.close_stream(index);
        let dialled = self.dialler.dial_next(&mut self.io, index, failed, now);
        self.finish_dial(index, dialled);
    }

    fn accept(&mut self, sink: &mut dyn Sink) {
        let Some(listener) = &mut self.listener else { return };
        for _ in 0..ACCEPTS_PER_POLL {
            let client = listener.accept(&self.io.poller, "take a tcp connection", TcpSocket::accept);
            let Some((socket, peer)) = client else { return };
            // Its first bytes are there already.
            self.io.ready.note_signal();
            let index = self.channels.vacant_key() as u32;
            match FrameStream::new(socket, peer, Opening::Accepted, &self.io, index) {
                Ok(stream) => {
                    let token = sink.incoming(Channel(index), capabilities(&[peer]));
                    self.channels.insert(TcpChannel { token, stream: Some(stream), is_listed: false });
                }
                Err(error) => tracing::warn!(%peer, %error, "cannot watch a tcp connection"),
            }
        }
        self.io.ready.enqueue(LISTENER);
    }

    /// Serves the sockets of the current round until `budget` is used up. Returns whether it served any.
    fn serve_round(&mut self, sink: &mut dyn Sink, budget: &mut ReadBudget) -> bool {
        let before = budget.sockets;
        while budget.sockets != 0
            && budget.bytes != 0
            && let Some(key) = self.io.ready.next_of_round()
        {
            budget.sockets -= 1;
            match key {
                LISTENER => self.accept(sink),
                index => budget.bytes = budget.bytes.saturating_sub(self.serve(index, sink).unwrap_or(0)),
            }
        }
        budget.sockets != before
    }

    /// Gives a channel's socket a turn. Returns the bytes read, if anything happened.
    #[inline]
    fn serve(&mut self, index: u32, sink: &mut dyn Sink) -> Option<usize> {
        let TcpChannel { token, stream, .. } = self.channels.get_mut(index as usize)?;
        let greeted = || self.dialler.stop(index);
        let (len, end) = stream.as_mut()?.serve(&mut self.io, sink, *token, greeted)?;
        match end {
            Some(cause) if self.dialler.is_trying(index) => self.dial_next(index, Some(cause), Instant::now()),
            Some(cause) => sink.closed(*token, cause),
            None => {}
        }
        Some(len)
    }
}

impl Link for Tcp {
    fn connect(&mut self, peer: &Address, token: Token, timeout: Duration) -> Result<(Channel, Capabilities)> {
        let index = self.channels.vacant_key() as u32;
        let dialled = self.dialler.dial(&mut self.io, index, peer, timeout)?;
        self.channels.insert(TcpChannel { token, stream: None, is_listed: false });
        self.finish_dial(index, dialled);
        self.list_if_holding(index);
        Ok((Channel(index), capabilities(peer.sockets())))
    }

    fn send(&mut self, channel: Channel, header: Header, body: &[Span<'_>]) -> bool {
        self.add_frame(channel.0, header, body, None)
    }

    fn send_zero_copy(&mut self, channel: Channel, header: Header, body: ZeroCopyBody<'_>) -> bool {
        self.add_frame(channel.0, header, body.parts, Some(body.memory))
    }

    fn push(&mut self, channel: Channel) {
        let TcpChannel { stream, is_listed, .. } = &mut self.channels[channel.index()];
        if let Some(stream) = stream {
            stream.writer.push(&mut self.io);
        }
        if self.holding.len() > self.flushing && self.holding.back() == Some(&channel.0) {
            self.holding.pop_back();
            *is_listed = false;
        }
    }

    fn push_all(&mut self) -> bool {
        let left = if self.flushing == 0 { self.holding.len() } else { self.flushing };
        self.flushing = left.saturating_sub(WRITES_PER_FLUSH);
        for index in self.holding.drain(..left - self.flushing) {
            if let Some(TcpChannel { stream: Some(stream), is_listed, .. }) = self.channels.get_mut(index as usize)
                && std::mem::take(is_listed)
            {
                stream.writer.push(&mut self.io);
            }
        }
        self.flushing == 0
    }

    fn holding(&self) -> usize {
        self.holding.len()
    }

    fn finish(&mut self, channel: Channel) {
        if let Some(stream) = &mut self.channels[channel.index()].stream {
            stream.writer.finish(&mut self.io);
        }
    }

    fn stop_sending_from(&mut self, memory: &Memory) {
        self.sending_regions.retain(|&index| {
            let Some(writer) = self.channels.get_mut(index as usize).and_then(TcpChannel::writer) else { return false };
            writer.stop_sending_from(memory);
            writer.is_sending_region()
        });
    }

    fn set_peer_timeout(&mut self, channel: Channel, timeout: Option<Duration>) {
        if let Some(stream) = &self.channels[channel.index()].stream {
            tcp::set_keepalive(stream.writer.socket.as_fd(), timeout);
        }
    }

    fn unanswered_for(&self, channel: Channel) -> Option<Duration> {
        tcp::unanswered_for(self.channels[channel.index()].stream.as_ref()?.writer.socket.as_fd())
    }

    fn stop_listening(&mut self) {
        if let Some(listener) = self.listener.take() {
            listener.close(&self.io.poller);
        }
    }

    fn close(&mut self, channel: Channel) {
        self.push(channel);
        self.close_stream(channel.0);
        self.dialler.stop(channel.0);
        self.ended.retain(|(other, _)| *other != channel.0);
        self.channels.remove(channel.index());
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let mut happened = false;
        if let Some(index) = self.io.ready.socket_to_read_directly(self.channels.len() == 1) {
            happened = self.serve(index, sink).is_some();
        } else if self.io.ready.has_work() || !self.channels.is_empty() {
            if self.io.ready.is_round_over() {
                self.io.ready.start_round(&self.io.poller);
            }
            let mut budget = if sink.is_busy() { BUSY_POLL } else { POLL };
            happened = self.serve_round(sink, &mut budget);
        }
        if self.ended.is_empty() {
            return happened;
        }
        self.ended.drain(..).for_each(|(index, cause)| sink.closed(self.channels[index as usize].token, cause));
        true
    }

    fn drain(&mut self, sink: &mut dyn Sink) {
        let mut budget = DRAIN;
        self.io.ready.start_round(&self.io.poller);
        while self.serve_round(sink, &mut budget) {
            self.io.ready.start_round(&self.io.poller);
        }
    }

    fn on_tick(&mut self, _sink: &mut dyn Sink, now: Instant, signalled: bool) -> bool {
        if signalled {
            self.io.ready.note_signal();
        }
        self.io.spare.trim_if_due(now);
        if let Some(listener) = &mut self.listener {
            listener.resume_if_due(&self.io.poller, now);
        }
        for index in self.dialler.overdue(now) {
            self.dial_next(index, None, now);
        }
        false
    }

    fn arm(&mut self) -> Sleep {
        self.push_all();
        self.io.ready.end_streak();
        if !self.ended.is_empty() || !self.holding.is_empty() || self.io.ready.has_work() {
            return Sleep::Busy;
        }
        let paused_until = self.listener.as_ref().and_then(Acceptor::paused_until);
        paused_until.map_or(Sleep::UntilSignalled, Sleep::until).and(self.dialler.sleep()).and(self.io.spare.sleep())
    }

    #[cfg(feature = "tokio")]
    fn signals_each_arrival(&self) -> bool {
        true
    }

    #[cfg(feature = "tokio")]
    fn note_signal(&mut self) {
        self.io.ready.note_signal();
    }

    fn descriptors(&self) -> Vec<RawFd> {
        vec![self.io.poller.as_fd().as_raw_fd()]
    }
}
