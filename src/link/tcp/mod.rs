//! The `tcp` link: a plain socket for each channel, which carries a greeting and then frames, end to end.

mod dialling;
mod greeting;
mod listener;
mod polling;
pub(crate) mod reader;
mod stream;
mod writer;

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use listener::Listener;
use polling::{Polling, Readiness};
use rustix::io::Errno;
use slab::Slab;
use stream::FrameStream;
use writer::SpareBuffers;

use super::attempts::{self, Attempts};
use super::network::{Interface, Opened, Usage, address_error};
use super::{Capabilities, Channel, CloseCause, Header, Link, SOCKET_CHUNK, Sink, Sleep, Token, ZeroCopyBody};
use crate::error::{Error, Result};
use crate::host;
use crate::memory::{Memory, Span};
use crate::origin::Origin;
use crate::os::poller::Poller;
use crate::os::tcp::{self, TcpSocket};
use crate::uri::{Address, Transport};

/// The sockets that one call writes to, so that it returns before the alarm for held frames rings.
const WRITES_PER_CALL: usize = 16;

/// One channel.
struct TcpChannel {
    token: Token,
    /// `None` if it could not be opened.
    stream: Option<FrameStream>,
    /// Its end has been reported. The socket stays until the channel is closed, so that a last ack can go.
    has_ended: bool,
    /// Frames may follow our greeting.
    takes_frames: bool,
    /// It is in the link's list of those that hold frames.
    is_listed: bool,
    readiness: Readiness,
}

impl TcpChannel {
    fn new(token: Token, stream: Option<FrameStream>, takes_frames: bool) -> Self {
        Self { token, stream, has_ended: false, takes_frames, is_listed: false, readiness: Readiness::default() }
    }
}

/// A listener and its channels.
struct Tcp {
    channels: Slab<TcpChannel>,
    poller: Poller,
    polling: Polling,
    /// What the sockets are read into.
    input: Vec<u8>,
    spare: SpareBuffers,
    /// The channels that may hold frames, and how many of the first of them are being flushed.
    holding: VecDeque<u32>,
    flushing: usize,
    /// The channels that may have a region's bytes left to send.
    borrowing: Vec<u32>,
    /// The channels that could not be opened, which is yet to be reported.
    ended: Vec<(u32, CloseCause)>,
    /// The opening channels whose peer has several addresses.
    attempts: HashMap<u32, Attempts>,
    listener: Option<Listener>,
    listener_readiness: Readiness,
    bound: SocketAddr,
    /// The kernel picks the address that a connection leaves from.
    any_source: bool,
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
pub(super) fn open(socket: SocketAddr, address: &Address, usage: Usage) -> Result<Opened> {
    let failed =
        |error| address_error(address, error).unwrap_or_else(|| Error::os(format!("listen on {address}"), error));
    let (poller, is_wildcard) = (Poller::new().map_err(failed)?, socket.ip().is_unspecified());
    let (mut listener, mut bound, mut lacks_ipv4) = (None, socket, false);
    if usage.dial_only {
        TcpSocket::new(socket).and_then(|trial| trial.bind_source(host::with_port(socket, 0))).map_err(failed)?;
    } else {
        let mut opened = Listener::open(socket, false, &poller);
        // Another listener may have the port on IPv4 alone.
        lacks_ipv4 = matches!(opened, Err(Errno::ADDRINUSE)) && is_wildcard && socket.is_ipv6() && !usage.needs_ipv4;
        if lacks_ipv4 {
            opened = Listener::open(socket, true, &poller);
        }
        (listener, bound) = opened.map(|(listener, bound)| (Some(listener), bound)).map_err(failed)?;
    }
    let link = Tcp {
        channels: Slab::new(),
        poller,
        polling: Polling::default(),
        input: vec![0; reader::BUFFER_LEN],
        spare: SpareBuffers::default(),
        holding: VecDeque::new(),
        flushing: 0,
        borrowing: Vec::new(),
        ended: Vec::new(),
        attempts: HashMap::new(),
        listener,
        listener_readiness: Readiness::default(),
        bound,
        any_source: usage.any_source || is_wildcard,
    };
    Ok(Opened { link: Box::new(link), bound: address.at(bound), lacks_ipv4 })
}

/// The traits of a channel to any of `peers`.
fn traits_towards(peers: &[SocketAddr]) -> Capabilities {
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
    fn add_frame(&mut self, index: u32, header: Header, body: &[Span<'_>], region: Option<ZeroCopyBody<'_>>) -> bool {
        let TcpChannel { stream: Some(stream), takes_frames: true, .. } = &mut self.channels[index as usize] else {
            return false;
        };
        if stream.writer.is_stalled() {
            return false;
        }
        stream.writer.add(&stream.socket, &mut self.spare, header, body, region);
        if stream.writer.has_lent() && !self.borrowing.contains(&index) {
            self.borrowing.push(index);
        }
        self.note_written(index);
        true
    }

    /// Sees to it that what a channel's writer has left will go.
    #[inline]
    fn note_written(&mut self, index: u32) {
        let TcpChannel { stream: Some(stream), is_listed, .. } = &mut self.channels[index as usize] else { return };
        stream.watch_room(&self.poller, index);
        if !*is_listed && !stream.writer.is_empty() {
            *is_listed = true;
            self.holding.push_back(index);
        }
    }

    /// Writes what a channel holds, unless it waits for room.
    #[inline]
    fn write(&mut self, index: u32) {
        let stream = self.channels[index as usize].stream.as_mut();
        if let Some(stream) = stream.filter(|stream| !stream.writer.is_stalled()) {
            stream.writer.write(&stream.socket, &mut self.spare);
            stream.watch_room(&self.poller, index);
        }
    }

    fn close_stream(&mut self, index: u32) {
        if let Some(stream) = self.channels[index as usize].stream.take() {
            stream.close(&self.poller);
            self.polling.forget(index, &mut self.channels[index as usize].readiness);
        }
    }

    #[cold]
    fn report_ends(&mut self, sink: &mut dyn Sink) -> bool {
        for (index, cause) in self.ended.drain(..) {
            sink.closed(self.channels[index as usize].token, cause);
        }
        true
    }
}

impl Link for Tcp {
    fn connect(&mut self, peer: &Address, token: Token, timeout: Duration) -> Result<(Channel, Capabilities)> {
        self.dial(peer, token, timeout).map(|index| (Channel(index), traits_towards(peer.sockets())))
    }

    fn send(&mut self, channel: Channel, header: Header, body: &[Span<'_>]) -> bool {
        self.add_frame(channel.0, header, body, None)
    }

    fn send_zero_copy(&mut self, channel: Channel, header: Header, lent: ZeroCopyBody<'_>) -> bool {
        self.add_frame(channel.0, header, lent.parts, Some(lent))
    }

    fn push(&mut self, channel: Channel) {
        // An accepted socket's greeting waits for the client's.
        if self.channels[channel.index()].takes_frames {
            self.write(channel.0);
        }
        if self.holding.len() > self.flushing && self.holding.back() == Some(&channel.0) {
            self.holding.pop_back();
            self.channels[channel.index()].is_listed = false;
        }
    }

    fn flush(&mut self) -> bool {
        let left = if self.flushing == 0 { self.holding.len() } else { self.flushing };
        self.flushing = left.saturating_sub(WRITES_PER_CALL);
        for _ in self.flushing..left {
            let index = self.holding.pop_front().expect("those being flushed are in the list");
            if self.channels.get_mut(index as usize).is_some_and(|entry| std::mem::take(&mut entry.is_listed)) {
                self.write(index);
            }
        }
        self.flushing == 0
    }

    fn holding(&self) -> usize {
        self.holding.len()
    }

    fn finish(&mut self, channel: Channel) {
        self.channels[channel.index()].stream.iter_mut().for_each(|stream| stream.writer.end());
        self.write(channel.0);
    }

    fn stop_sending_from(&mut self, memory: &Memory) {
        self.borrowing.retain(|&index| {
            let Some(TcpChannel { stream: Some(stream), .. }) = self.channels.get_mut(index as usize) else {
                return false;
            };
            stream.writer.stop_sending_from(memory);
            stream.writer.has_lent()
        });
    }

    fn set_peer_timeout(&mut self, channel: Channel, timeout: Option<Duration>) {
        if let Some(stream) = &self.channels[channel.index()].stream {
            tcp::set_keepalive(stream.socket.as_fd(), timeout);
        }
    }

    fn unanswered_for(&self, channel: Channel) -> Option<Duration> {
        tcp::unanswered_for(self.channels[channel.index()].stream.as_ref()?.socket.as_fd())
    }

    fn close(&mut self, channel: Channel) {
        self.push(channel);
        self.close_stream(channel.0);
        self.attempts.remove(&channel.0);
        self.ended.retain(|(other, _)| *other != channel.0);
        self.channels.remove(channel.index());
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        self.poll_sockets(sink) | (!self.ended.is_empty() && self.report_ends(sink))
    }

    fn drain(&mut self, sink: &mut dyn Sink) {
        self.drain_sockets(sink);
    }

    fn on_tick(&mut self, _sink: &mut dyn Sink, now: Instant, signalled: bool) -> bool {
        self.polling.is_signalled |= signalled;
        self.spare.trim_if_due(now);
        if let Some(listener) = &mut self.listener {
            listener.end_rest_if_due(&self.poller, now);
        }
        for index in attempts::overdue(&self.attempts, now) {
            self.dial_next(index, None, now);
        }
        false
    }

    fn arm(&mut self) -> Sleep {
        self.flush();
        self.polling.end_streak();
        let resting_until = self.listener.as_ref().and_then(Listener::resting_until);
        let listener = resting_until.map_or(Sleep::UntilSignalled, Sleep::until);
        if self.ended.is_empty() && self.holding.is_empty() && !self.polling.has_work() {
            listener.and(attempts::rest(&self.attempts)).and(self.spare.rest())
        } else {
            Sleep::Busy
        }
    }

    #[cfg(feature = "tokio")]
    fn signals_each_arrival(&self) -> bool {
        true
    }

    #[cfg(feature = "tokio")]
    fn note_signal(&mut self) {
        self.polling.is_signalled = true;
    }

    fn descriptors(&self) -> Vec<RawFd> {
        vec![self.poller.as_fd().as_raw_fd()]
    }
}
