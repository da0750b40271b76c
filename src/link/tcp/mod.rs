//! The `tcp` link: a plain socket for each channel, which carries a greeting and then frames, end to end.
//!
//! `state` has the table of sockets, `dialling` opens them, `ready` decides which to serve, and `stream` serves one with
//! its `reader` and `writer`. When a channel's `gauge` advises it, `flows` spreads the channel over further sockets.
//! If the endpoint encrypts, each `socket` has a session of `tls` below all that.

mod control;
mod dialling;
mod flow_set;
mod flows;
mod gauge;
mod greeting;
mod handshake_time;
mod output;
pub(crate) mod reader;
mod ready;
mod socket;
mod state;
mod strangers;
mod stream;
#[cfg_attr(not(feature = "tls"), path = "tls/absent.rs")]
mod tls;
mod writer;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dialling::TcpDialler;
use gauge::Gauge;
use ready::LISTENER;
use rustix::io::Errno;
use slab::Slab;
use socket::Socket;
use state::{ChannelState, SocketEntry, Tcp};
use strangers::Stranger;
use stream::{FrameStream, Opening, Turn, TurnEnd};
use tls::Session;
pub(crate) use tls::Tls;
use writer::{Body, SharedIo};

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
pub(super) fn open(
    socket: SocketAddr,
    address: &Address,
    options: LinkOptions,
    tls: Option<Arc<Tls>>,
) -> Result<Opened> {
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
        sockets: Slab::new(),
        io: SharedIo {
            poller,
            ready: Default::default(),
            spare: Default::default(),
            input: vec![0; reader::BUFFER_LEN],
            tls_buffer: vec![0; if tls.is_some() { socket::TLS_BUFFER_LEN } else { 0 }],
        },
        dialler: TcpDialler::new(bound, options.any_source || is_wildcard, tls.clone()),
        listener,
        tls,
        strangers: Default::default(),
        handshake_time: Default::default(),
        holding: VecDeque::new(),
        flushing: 0,
        sending_regions: Vec::new(),
        ended: Vec::new(),
        max_flows: options.flows,
        with_flows: Vec::new(),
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
    #[inline(always)]
    fn send_frame(&mut self, channel: u32, header: Header, body: Body<'_>) -> bool {
        match self.state(channel).flows {
            None => self.add_frame(channel, header, body),
            Some(_) => self.add_frame_to_flows(channel, header, body),
        }
    }

    fn finish_dial(&mut self, index: u32, dialled: Result<FrameStream, CloseCause>) {
        match dialled {
            Ok(stream) => self.sockets[index as usize].stream = Some(stream),
            Err(cause) => self.ended.push((index, cause)),
        }
    }

    /// See [`TcpDialler::dial_next`].
    fn dial_next(&mut self, index: u32, failed: Option<CloseCause>, now: Instant) {
        self.take_stream(index);
        let dialled = self.dialler.dial_next(&mut self.io, index, failed, now);
        self.finish_dial(index, dialled);
    }

    /// Takes a client from the kernel's queue. Returns whether others may be taken.
    fn accept(&mut self, sink: &mut dyn Sink) -> bool {
        if !self.has_room_for_stranger(sink) {
            return false;
        }
        let Some(listener) = &mut self.listener else { return false };
        let client = listener.accept(&self.io.poller, "take a tcp connection", TcpSocket::accept);
        let Some((socket, peer)) = client else { return false };
        // Its first bytes are there already.
        self.io.ready.note_signal();
        let index = self.sockets.vacant_key() as u32;
        let socket = Socket::new(socket, self.tls.as_deref().map(Session::server));
        match FrameStream::new(socket, peer, Opening::Accepted, &self.io, index) {
            Ok(stream) => {
                let token = sink.incoming(Channel(index), capabilities(&[peer]));
                self.sockets.insert(SocketEntry::first(index, token, Some(stream)));
                if self.tls.is_some() {
                    self.add_stranger(index, sink);
                    // Its time runs from now, so it does not wait for our answer.
                    self.serve(index, sink);
                }
            }
            Err(error) => tracing::warn!(%peer, %error, "cannot watch a tcp connection"),
        }
        true
    }

    fn has_room_for_stranger(&mut self, sink: &dyn Sink) -> bool {
        let remains = |&Stranger { channel, accepted_at }: &Stranger| {
            self.sockets.get(channel as usize).is_some_and(|SocketEntry { state, .. }| {
                state.accepted_at == Some(accepted_at) && !state.has_ended && sink.is_stranger(state.token)
            })
        };
        self.tls.is_none() || self.strangers.has_room(Instant::now(), remains)
    }

    fn add_stranger(&mut self, channel: u32, sink: &mut dyn Sink) {
        let accepted_at = *self.state(channel).accepted_at.insert(Instant::now());
        if let Some(oldest) = self.strangers.add(Stranger { channel, accepted_at }) {
            let state = self.state(oldest);
            state.has_ended = true;
            sink.closed(state.token, CloseCause::Gone("it was slow to prove itself, and others were waiting".into()));
        }
    }

    /// Serves the sockets of the current round until `budget` is used up. Returns whether it served any.
    fn serve_round(&mut self, sink: &mut dyn Sink, budget: &mut ReadBudget) -> bool {
        let before = budget.sockets;
        while budget.sockets != 0
            && budget.bytes != 0
            && let Some(key) = self.io.ready.next_of_round()
        {
            if self.takes_handshake_turn(key) {
                self.io.ready.enqueue_handshake(key);
                continue;
            }
            budget.sockets -= 1;
            match key {
                LISTENER if (0..ACCEPTS_PER_POLL).all(|_| self.accept(sink)) => self.io.ready.enqueue(LISTENER),
                LISTENER => {}
                index => budget.bytes = budget.bytes.saturating_sub(self.serve(index, sink).unwrap_or(0)),
            }
        }
        budget.sockets != before
    }

    /// Takes at least one step of a handshake. The listener takes one client in its turn, and then goes behind the others.
    /// So a burst waits in the kernel's queue, where no deadline of ours runs.
    #[cold]
    fn serve_handshakes(&mut self, sink: &mut dyn Sink) {
        let end = self.handshake_time.end_of_steps(Instant::now());
        while let Some(key) = self.io.ready.next_handshake() {
            match key {
                LISTENER if self.accept(sink) => self.io.ready.enqueue_handshake(LISTENER),
                LISTENER => {}
                index => _ = self.serve(index, sink),
            }
            if Instant::now() >= end {
                break;
            }
        }
        self.handshake_time.note_steps(Instant::now());
    }

    /// Gives a socket a turn. Returns its [cost](Turn::cost), if anything happened.
    #[inline]
    fn serve(&mut self, key: u32, sink: &mut dyn Sink) -> Option<usize> {
        let channel = self.sockets.get(key as usize)?.channel;
        let state = Some(self.state(channel)).filter(|state| !state.has_ended)?;
        let (len, outcome) = if state.flows.as_ref().is_none_or(|set| set.receiving_key() == Some(key)) {
            let turn = self.receive(channel, key, sink)?;
            let len = turn.cost();
            match turn.end {
                TurnEnd::Empty | TurnEnd::Unfinished => return Some(len),
                TurnEnd::Control(control) => (len, self.on_control(channel, key, control, sink)),
                TurnEnd::Closed(cause) => (len, Err(cause)),
            }
        } else {
            // Polls may go straight to a socket that has just lost its turn, and must not seem to find work there.
            (0, Err(self.serve_waiting(channel, key, sink).err()?))
        };
        match outcome {
            Ok(()) => {}
            Err(cause) if self.dialler.is_trying(channel) => self.dial_next(channel, Some(cause), Instant::now()),
            Err(cause) => {
                self.state(channel).has_ended = true;
                sink.closed(self.state(channel).token, cause);
            }
        }
        Some(len)
    }

    /// Serves the socket that brings a channel's next frames, and tells the channel's gauge.
    #[inline]
    fn receive(&mut self, channel: u32, key: u32, sink: &mut dyn Sink) -> Option<Turn> {
        let ChannelState { token, ref gauge, .. } = *self.state(channel);
        let wait_ends = gauge.as_ref().is_some_and(|gauge| gauge.is_waiting()).then(Instant::now);
        let stream = self.sockets[key as usize].stream.as_mut()?;
        let turn = stream.serve(&mut self.io, sink, token, || self.dialler.stop(channel))?;
        let must_wait = stream.is_within_long_frame() && matches!(turn.end, TurnEnd::Empty);
        let ChannelState { gauge, flows, .. } = self.state(channel);
        if let Some(set) = flows {
            set.count_received(turn.len);
        }
        if turn.len != 0 && (must_wait || gauge.is_some()) {
            let gauge = gauge.get_or_insert_with(|| Box::new(Gauge::new(Instant::now())));
            wait_ends.inspect(|&now| gauge.end_wait(now));
            let advice = gauge.count(turn.len, flows.is_some(), Instant::now);
            if must_wait {
                gauge.begin_wait(Instant::now());
            }
            advice.inspect(|&advice| self.take_advice(channel, advice, sink));
        }
        Some(turn)
    }
}

impl Link for Tcp {
    fn connect(&mut self, peer: &Address, token: Token, timeout: Duration) -> Result<(Channel, Capabilities)> {
        let index = self.sockets.vacant_key() as u32;
        let dialled = self.dialler.dial(&mut self.io, index, peer, timeout)?;
        self.sockets.insert(SocketEntry::first(index, token, None));
        self.finish_dial(index, dialled);
        self.list_if_holding(index);
        Ok((Channel(index), capabilities(peer.sockets())))
    }

    fn send(&mut self, channel: Channel, header: Header, body: &[Span<'_>]) -> bool {
        self.send_frame(channel.0, header, Body::Borrowed(body))
    }

    fn send_zero_copy(&mut self, channel: Channel, header: Header, body: ZeroCopyBody<'_>) -> bool {
        self.send_frame(channel.0, header, Body::InRegion(body))
    }

    fn push(&mut self, channel: Channel) {
        self.push_socket(self.sending_key(channel.0));
    }

    fn push_all(&mut self) -> bool {
        let left = if self.flushing == 0 { self.holding.len() } else { self.flushing };
        self.flushing = left.saturating_sub(WRITES_PER_FLUSH);
        for index in self.holding.drain(..left - self.flushing) {
            if let Some(SocketEntry { stream: Some(stream), is_listed, .. }) = self.sockets.get_mut(index as usize)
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
        self.state(channel.0).is_finished = true;
        let key = self.sending_key(channel.0);
        if let Some(writer) = self.sockets[key as usize].writer() {
            writer.finish(&mut self.io);
        }
    }

    fn stop_sending_from(&mut self, memory: &Memory) {
        self.sending_regions.retain(|&index| {
            let Some(writer) = self.sockets.get_mut(index as usize).and_then(SocketEntry::writer) else { return false };
            writer.stop_sending_from(memory);
            writer.is_sending_region()
        });
    }

    fn set_peer_timeout(&mut self, channel: Channel, timeout: Option<Duration>) {
        self.state(channel.0).peer_timeout = timeout;
        self.sockets_of(channel.0).for_each(|socket| tcp::set_keepalive(socket.as_fd(), timeout));
    }

    fn unanswered_for(&self, channel: Channel) -> Option<Duration> {
        self.sockets_of(channel.0).filter_map(|socket| tcp::unanswered_for(socket.as_fd())).max()
    }

    fn stop_listening(&mut self) {
        if let Some(listener) = self.listener.take() {
            listener.close(&self.io.poller);
        }
    }

    fn close(&mut self, channel: Channel) {
        self.push(channel);
        self.close_flows(channel.0);
        self.dialler.forget(channel.0);
        self.ended.retain(|(other, _)| *other != channel.0);
        self.remove_socket(channel.0);
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let mut happened = false;
        if let Some(index) = self.io.ready.socket_to_read_directly(self.sockets.len() == 1) {
            happened = self.serve(index, sink).is_some();
        } else if self.io.ready.has_work() || !self.sockets.is_empty() {
            if self.io.ready.is_round_over() {
                self.io.ready.start_round(&self.io.poller);
            }
            let mut budget = if sink.is_busy() { BUSY_POLL } else { POLL };
            happened = self.serve_round(sink, &mut budget);
            if self.io.ready.has_handshakes() {
                self.serve_handshakes(sink);
                happened = true;
            }
        }
        if self.ended.is_empty() {
            return happened;
        }
        self.ended.drain(..).for_each(|(index, cause)| sink.closed(self.sockets[index as usize].state.token, cause));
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
        self.handshake_time.note_tick(now);
        if let Some(listener) = &mut self.listener {
            listener.resume_if_due(&self.io.poller, now);
        }
        if self.strangers.take_retry() {
            self.io.ready.enqueue(LISTENER);
        }
        self.check_flows(now);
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
        self.handshake_time.note_sleep();
        let paused_until = self.listener.as_ref().and_then(Acceptor::paused_until);
        let timers = [self.dialler.sleep(), self.io.spare.sleep(), self.strangers.sleep(), self.flows_sleep()];
        timers.into_iter().fold(paused_until.map_or(Sleep::UntilSignalled, Sleep::until), Sleep::and)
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
