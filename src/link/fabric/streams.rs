//! The channels of a link: packs their frames into packets, bounds what each has under way, and unpacks what arrives.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use slab::Slab;
use zerocopy::{FromBytes, IntoBytes};

use super::buffers::{Buffer, Buffers, Done, Receipt};
use super::gate::Gate;
use super::ledger::Ledger;
use super::packet::{self, Id, PREFIX, Prefix};
use super::pipes::{News, Pipes};
use super::raw::{Code, Endpoint, Outcome, Peer};
use crate::error::{Error, Result};
use crate::link::{Cause, Header, Lent, Rest, Sink, Token};
use crate::memory::{Piece, Span};

/// A gap this long between sends ends a burst. It is also how long held packets may wait, for each of them.
const BURST: Duration = Duration::from_micros(20);
/// No packet is held for longer than this while the program goes on calling.
const LONGEST_HOLD: Duration = Duration::from_millis(2);
/// A burst on this many channels is wide. Reading its acks takes many polls, so it lasts until one finds nothing.
const WIDE: u32 = 8;
/// A packet with this many frames belongs to a stream, whose sends read the clock only once in as many.
const STREAM: u32 = 8;
/// Frames share a packet up to this size.
const SHARED_PACKET: usize = 64 << 10;
/// Less of a region than this is copied, so that it can share a packet.
const LEAST_LENT: usize = 32 << 10;
/// The packets that one channel may have with the provider.
const WINDOW: u32 = 8;
/// Past this many buffers in all, a channel may have only one, so that stalled peers cannot starve the rest.
const CROWD: usize = 64;
/// The bytes that a channel keeps of packets that overtook another.
const MAX_EARLY: usize = 16 << 20;
/// How long a broken channel waits for a quiet moment, to be sure that all it received has been reported.
const LAST_FRAMES: Duration = Duration::from_secs(1);
/// How soon a packet that the provider refused is offered again.
pub(super) const RETRY: Duration = Duration::from_millis(1);

#[derive(Clone, Debug, PartialEq)]
pub(super) enum State {
    Opening,
    Up,
    /// It sends no more, and will be reported closed.
    Broken(Cause, Instant),
    /// It has been reported closed.
    Ended,
}

/// One channel.
pub(super) struct Stream {
    pub(super) id: Id,
    pub(super) peer_id: Id,
    pub(super) token: Token,
    pub(super) state: State,
    pub(super) route: Option<(Endpoint, Peer)>,
    /// Packets sent, and packets reported.
    pub(super) sent: u64,
    pub(super) received: u64,
    /// It refused something, and owes a call of `writable`.
    pub(super) blocked: bool,
    /// The provider has refused the open packet.
    pub(super) refused: bool,
    /// The packet being filled, and its length.
    open: Option<(Buffer, usize)>,
    /// The burst in which it last sent a frame at once.
    burst: u64,
    /// The spell in which its last packet was one of several that were held, if that had more than one frame.
    rotating_in: u64,
    /// The frames in the packet being filled.
    frames: u32,
    listed: bool,
    under_way: u32,
    /// The packets injected since the last that will be reported, and since the last that has been.
    injected: u32,
    unconfirmed: u32,
    early: BTreeMap<u64, Vec<u8>>,
    early_bytes: usize,
}

/// What only one kind of link understands.
pub(super) trait Extras {
    /// A packet that names no channel of ours.
    fn stray(&mut self, _packet: &[u8]) {}
    /// An operation that used no packet buffer has finished.
    fn finished(&mut self, _label: u32, _outcome: Outcome, _streams: &mut Streams, _sink: &mut dyn Sink) {}
}

/// A link's channels and buffers.
pub(super) struct Streams {
    // The channels' endpoints close before the buffers go.
    pub(super) table: Slab<Stream>,
    pub(super) buffers: Buffers,
    /// The sockets of the channels that have left the provider, if any may.
    pub(super) pipes: Option<Pipes>,
    pub(super) ledger: Ledger,
    /// What a packet must pass, on psm3.
    pub(super) gate: Option<Gate>,
    inject: usize,
    /// Channels that wait for any other's packet to finish, to have its buffer or its entry in the queue.
    starved: VecDeque<u32>,
    /// Channels that may have an open packet.
    held: Vec<u32>,
    /// Channels that may owe a call of `writable`.
    unblocked: Vec<u32>,
    broken: Vec<Id>,
    /// The sum of the channels' `under_way`.
    under_way: usize,
    /// Counts the bursts of sends. In each, a channel's first frame leaves at once, and its others are held to share
    /// packets. So a lone send and a fan-out never wait, and sends that rotate over channels still go together.
    burst: u64,
    /// The channels that have sent in this burst.
    width: u32,
    /// Counts the spells, which are runs of bursts less than [`LONGEST_HOLD`] apart. While streams rotate over channels,
    /// even their first frames are held: each would get an ack of its own, and so cut the sender's window into ever
    /// smaller pieces.
    spell: u64,
    /// The sends since the clock was read.
    untimed: u32,
    /// When the latest send returned, and when `held` was last empty.
    last_send: Instant,
    held_since: Instant,
    sent_since_poll: bool,
    /// A channel has sent or received a packet since this was cleared.
    pub(super) had_traffic: bool,
    packets_read: usize,
    failed: bool,
}

impl Streams {
    pub(super) fn new(buffers: Buffers, ledger: Ledger) -> Self {
        Self {
            table: Slab::new(),
            inject: buffers.domain().info().inject_size(),
            buffers,
            pipes: None,
            ledger,
            gate: None,
            starved: VecDeque::new(),
            held: Vec::new(),
            unblocked: Vec::new(),
            broken: Vec::new(),
            under_way: 0,
            burst: 1,
            width: 0,
            spell: 1,
            untimed: 0,
            last_send: Instant::now(),
            held_since: Instant::now(),
            sent_since_poll: false,
            had_traffic: false,
            packets_read: 0,
            failed: false,
        }
    }

    /// Adds a channel that is not up yet.
    pub(super) fn add(&mut self, token: Token, route: Option<(Endpoint, Peer)>) -> Result<Id> {
        let (index, mut random) = (self.table.vacant_key(), [0; 8]);
        if index >= Id::MAX_CHANNELS {
            let reason = format!("an endpoint has at most {} connections", Id::MAX_CHANNELS);
            return Err(Error::Exhausted { action: "open a connection".into(), reason });
        }
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())
            .map_err(|error| Error::os("name a connection", error))?;
        let id = Id::new(index, u64::from_ne_bytes(random));
        self.table.insert(Stream {
            id,
            peer_id: Id::default(),
            token,
            state: State::Opening,
            route,
            sent: 0,
            received: 0,
            blocked: false,
            refused: false,
            open: None,
            burst: 0,
            rotating_in: 0,
            frames: 0,
            listed: false,
            under_way: 0,
            injected: 0,
            unconfirmed: 0,
            early: BTreeMap::new(),
            early_bytes: 0,
        });
        self.ledger.share_among(self.table.len());
        self.held.reserve(self.table.len());
        self.unblocked.reserve(self.table.len());
        Ok(id)
    }

    #[inline(always)]
    pub(super) fn find(&mut self, id: Id) -> Option<&mut Stream> {
        self.table.get_mut(id.index() as usize).filter(|stream| stream.id == id)
    }

    /// Lets an opening channel send.
    pub(super) fn bring_up(&mut self, id: Id) {
        if let Some(stream) = self.find(id).filter(|stream| stream.state == State::Opening) {
            stream.state = State::Up;
            self.unblocked.push(id.index());
        }
    }

    /// Sends what a channel holds, if it can, and frees it.
    pub(super) fn remove(&mut self, index: usize) -> Stream {
        self.flush(index);
        self.pipes.iter_mut().for_each(|pipes| pipes.remove(index));
        let mut stream = self.table.remove(index);
        self.under_way -= stream.under_way as usize;
        self.ledger.refund(stream.under_way as usize);
        self.ledger.confirm_injected(stream.unconfirmed);
        self.ledger.share_among(self.table.len());
        if let Some((buffer, _)) = stream.open.take() {
            self.buffers.release(buffer);
        }
        stream
    }

    /// Stops a channel's sends. [`take_broken`](Self::take_broken) gives it back to be ended.
    #[cold]
    pub(super) fn fail(&mut self, id: Id, cause: Cause) {
        if let Some(stream) = self.find(id).filter(|stream| matches!(stream.state, State::Opening | State::Up)) {
            stream.state = State::Broken(cause, Instant::now());
            self.broken.push(id);
        }
    }

    #[cold]
    fn fail_with(&mut self, id: Id, code: Code) {
        self.fail(id, cause_of(code, "send a packet"));
    }

    /// Whether any packet is held or unfinished.
    pub(super) fn is_sending(&self) -> bool {
        !self.held.is_empty() || self.under_way > 0
    }

    /// Whether the provider has any channel.
    pub(super) fn needs_provider(&self) -> bool {
        self.table.len() > self.pipes.as_ref().map_or(0, Pipes::len)
    }

    pub(super) fn has_broken(&self) -> bool {
        !self.broken.is_empty()
    }

    /// The broken channels that can have no more to report, given whether the queue was just found `quiet`, and that the
    /// caller does not hold back.
    pub(super) fn take_broken(&mut self, quiet: bool, is_held: impl Fn(Id) -> bool, now: Instant) -> Vec<(Id, Cause)> {
        let mut due = Vec::new();
        for id in std::mem::take(&mut self.broken) {
            match self.find(id).map(|stream| stream.state.clone()) {
                Some(State::Broken(cause, since))
                    if !is_held(id) && (quiet || cause == Cause::Garbled || now > since + LAST_FRAMES) =>
                {
                    due.push((id, cause));
                }
                Some(State::Broken(..)) => self.broken.push(id),
                _ => {}
            }
        }
        due
    }

    /// Reports a channel closed, unless it has been.
    pub(super) fn end(&mut self, id: Id, cause: Cause, sink: &mut dyn Sink) {
        let Some(stream) = self.table.get_mut(id.index() as usize).filter(|stream| stream.id == id) else { return };
        self.pipes.iter_mut().for_each(|pipes| pipes.remove(id.index() as usize));
        stream.early.clear();
        match std::mem::replace(&mut stream.state, State::Ended) {
            State::Ended => {}
            State::Broken(first, _) => sink.closed(stream.token, first),
            State::Opening | State::Up => sink.closed(stream.token, cause),
        }
    }

    /// See [`Link::send`](crate::link::Link::send).
    #[inline]
    pub(super) fn send(&mut self, index: usize, header: Header, body: &[Span<'_>]) -> bool {
        let size = packet::frame_size(Span::total(body));
        let full = self.table[index].open.as_ref().is_some_and(|(_, len)| len + size > SHARED_PACKET);
        if full && !self.flush(index) {
            self.table[index].blocked = true;
            return false;
        }
        let Some((buffer, at)) = self.packet_for(index) else { return false };
        let stream = &mut self.table[index];
        packet::write_frame(&mut self.buffers.bytes(&buffer)[at..at + size], header, body);
        stream.open = Some((buffer, at + size));
        self.sent_since_poll = true;
        stream.frames = if at == PREFIX { 1 } else { stream.frames + 1 };
        self.untimed += 1;
        let is_full = at + size >= SHARED_PACKET;
        if stream.frames <= STREAM || self.untimed >= STREAM || is_full {
            self.flush_or_hold(index, is_full);
        }
        true
    }

    /// Follows the addition of a frame to a channel's packet.
    fn flush_or_hold(&mut self, index: usize, is_full: bool) {
        let mut now = Instant::now();
        if !self.burst_goes_on(now) {
            self.end_burst();
            self.spell += u64::from(now >= self.last_send + LONGEST_HOLD);
        }
        let stream = &mut self.table[index];
        let is_first = std::mem::replace(&mut stream.burst, self.burst) != self.burst;
        self.width += u32::from(is_first);
        if (is_first && stream.rotating_in != self.spell || is_full) && self.flush(index) {
            now = Instant::now();
        } else if !std::mem::replace(&mut self.table[index].listed, true) {
            if self.held.is_empty() {
                self.held_since = now;
            }
            self.held.push(index as u32);
        }
        (self.last_send, self.untimed) = (now, 0);
        self.flush_overdue(now);
    }

    /// The wider a burst, the longer its program takes over the events between two runs of sends.
    fn burst_goes_on(&self, now: Instant) -> bool {
        now < self.last_send + BURST * (1 + self.width / (2 * WIDE)).min(16)
    }

    fn end_burst(&mut self) {
        (self.burst, self.width) = (self.burst + 1, 0);
    }

    /// Sends the held packets if they have waited long enough, or if they pin too much memory.
    #[inline(always)]
    fn flush_overdue(&mut self, now: Instant) {
        let count = self.held.len();
        let overdue = count != 0 && now >= self.held_since + LONGEST_HOLD.min(BURST * count as u32);
        if overdue || count >= CROWD && self.buffers.domain().registers_buffers() {
            self.flush_all();
        }
    }

    /// See [`Link::send_lent`](crate::link::Link::send_lent). The provider must need no registered buffers.
    pub(super) fn send_lent(&mut self, index: usize, header: Header, front: &[u8], lent: Lent<'_>) -> bool {
        let len = Span::total(lent.parts);
        // The provider cannot be made to let go of bytes, and it adds no padding.
        let piece = lent.parts.first().filter(|_| lent.until_arrival && lent.parts.len() == 1 && len.is_multiple_of(8));
        match piece.and_then(|&part| lent.memory.piece(part)) {
            _ if len < LEAST_LENT => self.send(index, header, &lent.after(front)),
            _ if self.has_pipe(index) => self.lend_to_pipe(index, header, front, lent),
            Some(piece) if self.lend_to_provider(index, header, front, piece) => true,
            _ => self.send(index, header, &lent.after(front)),
        }
    }

    #[inline(always)]
    pub(super) fn has_pipe(&self, index: usize) -> bool {
        self.pipes.as_ref().is_some_and(|pipes| pipes.get(index).is_some())
    }

    /// Sends a frame together with those that the channel holds.
    fn lend_to_pipe(&mut self, index: usize, header: Header, front: &[u8], lent: Lent<'_>) -> bool {
        let Some((buffer, at)) = self.packet_for(index) else { return false };
        let bytes = &mut self.buffers.bytes(&buffer)[..at + packet::frame_size(front.len())];
        packet::write_frame(&mut bytes[at..], header, &[front.into()]);
        self.pipes.iter_mut().for_each(|pipes| pipes.send(index, &bytes[PREFIX..], Some((lent.memory, lent.parts))));
        self.buffers.release(buffer);
        (self.sent_since_poll, self.last_send) = (true, Instant::now());
        true
    }

    /// Sends a frame as a packet of its own, whose last part the provider reads from the region.
    fn lend_to_provider(&mut self, index: usize, header: Header, front: &[u8], piece: Piece<'_>) -> bool {
        let Some((buffer, at)) = self.flush(index).then(|| self.packet_for(index)).flatten() else { return false };
        let len = at + packet::frame_size(front.len());
        packet::write_frame(&mut self.buffers.bytes(&buffer)[at..len], header, &[front.into()]);
        self.sent_since_poll = true;
        self.submit(index, buffer, len, Some(piece)).map_err(|buffer| self.buffers.release(buffer)).is_ok()
    }

    /// Takes a channel's open packet or starts one, and gives its length so far.
    #[inline(always)]
    fn packet_for(&mut self, index: usize) -> Option<(Buffer, usize)> {
        let stream = &mut self.table[index];
        let window = if self.under_way < CROWD { WINDOW } else { 1 };
        let is_full = match self.pipes.as_ref().and_then(|pipes| pipes.get(index)) {
            Some(pipe) => pipe.is_full(),
            None => stream.under_way >= window,
        };
        if stream.state != State::Up || (stream.open.is_none() && is_full) {
            stream.blocked = true;
            return None;
        }
        match stream.open.take() {
            Some(packet) => Some(packet),
            None if self.ledger.is_full() => self.starve(index, None),
            None => self.buffers.take().map_or_else(|code| self.starve(index, Some(code)), |new| Some((new, PREFIX))),
        }
    }

    /// Has a channel wait for what others hold. It fails if it lacks memory and they hold none.
    #[cold]
    fn starve<T>(&mut self, index: usize, lack: Option<Code>) -> Option<T> {
        match lack.filter(|_| !self.is_sending()) {
            Some(code) => self.fail_with(self.table[index].id, code),
            None if std::mem::replace(&mut self.table[index].blocked, true) => {}
            None => self.starved.push_back(index as u32),
        }
        None
    }

    /// Sends a packet that is in no channel's sequence. If it is `watched` by a channel, its failure ends that.
    pub(super) fn send_aside(&mut self, parts: [&[u8]; 2], peer: Peer, watched: Option<Id>) -> Outcome {
        let (endpoint, buffer) = (self.buffers.receiver().clone(), self.buffers.take()?);
        let bytes = &mut self.buffers.bytes(&buffer)[..parts[0].len() + parts[1].len()];
        let (len, (front, rest)) = (bytes.len(), bytes.split_at_mut(parts[0].len()));
        front.copy_from_slice(parts[0]);
        rest.copy_from_slice(parts[1]);
        // A channel with a packet under way will hear from that one.
        let watcher = watched.and_then(|id| self.table.get_mut(id.index() as usize)).filter(|it| it.under_way == 0);
        if len <= self.inject && watcher.is_none() {
            let outcome = endpoint.inject(bytes, peer);
            self.buffers.release(buffer);
            return outcome;
        }
        let receipt = Receipt(watcher.as_ref().map_or(Id::default(), |stream| stream.id), 0);
        if let Err((buffer, code)) = self.buffers.send(buffer, len, None, (&endpoint, peer), receipt) {
            self.buffers.release(buffer);
            return Err(code);
        }
        if let Some(stream) = watcher {
            stream.under_way += 1;
            self.under_way += 1;
            self.ledger.add_reported();
        }
        Ok(())
    }

    /// Hands a channel's open packet to the provider. Returns false if it must be offered again.
    #[inline]
    pub(super) fn flush(&mut self, index: usize) -> bool {
        let Some((buffer, len)) = self.table[index].open.take() else { return true };
        let Err(buffer) = self.submit(index, buffer, len, None) else { return true };
        let stream = &mut self.table[index];
        (stream.open, stream.refused) = (Some((buffer, len)), true);
        false
    }

    /// Gives the buffer back if the provider has no room.
    #[inline(always)]
    fn submit(&mut self, index: usize, buffer: Buffer, len: usize, tail: Option<Piece<'_>>) -> Result<(), Buffer> {
        let stream = &mut self.table[index];
        let (State::Up, Some((endpoint, peer))) = (&stream.state, &stream.route) else {
            if let Some(pipes) = self.pipes.as_mut().filter(|pipes| pipes.get(index).is_some()) {
                pipes.send(index, &self.buffers.bytes(&buffer)[PREFIX..len], None);
            }
            self.buffers.release(buffer);
            return Ok(());
        };
        if self.gate.as_mut().is_some_and(|gate| !gate.admits(*peer, len)) {
            return Err(buffer);
        }
        let bytes = &mut self.buffers.bytes(&buffer)[..len];
        bytes[..PREFIX]
            .copy_from_slice(Prefix { id: stream.peer_id.0.into(), sequence: stream.sent.into() }.as_bytes());
        let outcome = if tail.is_none() && len <= self.inject && self.ledger.allows_inject(stream.injected) {
            match endpoint.inject(bytes, *peer) {
                Ok(()) => {
                    (stream.injected, stream.unconfirmed) = (stream.injected + 1, stream.unconfirmed + 1);
                    self.ledger.add_injected();
                    self.buffers.release(buffer);
                    Ok(())
                }
                Err(code) => Err((buffer, code)),
            }
        } else {
            self.buffers.send(buffer, len, tail, (endpoint, *peer), Receipt(stream.id, stream.injected)).map(|()| {
                self.ledger.add_reported();
                stream.injected = 0;
                stream.under_way += 1;
                self.under_way += 1;
            })
        };
        match outcome {
            Ok(()) => {
                (stream.sent, self.had_traffic) = (stream.sent + 1, true);
                if std::mem::take(&mut stream.refused) {
                    self.unblocked.push(index as u32);
                }
            }
            Err((buffer, Code::AGAIN)) => return Err(buffer),
            Err((buffer, code)) => {
                let id = stream.id;
                self.buffers.release(buffer);
                self.fail_with(id, code);
            }
        }
        Ok(())
    }

    pub(super) fn flush_all(&mut self) {
        if self.held.is_empty() {
            return;
        }
        let mut held = std::mem::take(&mut self.held);
        let rotates = held.len() > 1;
        held.retain(|&index| {
            let index = index as usize;
            self.table.get(index).is_some_and(|stream| stream.listed) && {
                let refused = !self.flush(index);
                let stream = &mut self.table[index];
                stream.listed = refused;
                stream.rotating_in = if rotates && stream.frames > 1 { self.spell } else { 0 };
                refused
            }
        });
        self.held = held;
        // The time that this took is no gap in the burst.
        self.last_send = Instant::now();
        self.held_since = self.last_send;
    }

    fn report_room(&mut self, sink: &mut dyn Sink) -> bool {
        let mut any = false;
        for index in self.unblocked.drain(..) {
            any |= self.table.get_mut(index as usize).is_some_and(|stream| stream.unblock(sink));
        }
        any
    }

    /// See [`Link::poll`](crate::link::Link::poll).
    #[inline]
    pub(super) fn poll(&mut self, sink: &mut dyn Sink, extras: &mut impl Extras) -> bool {
        if self.width >= WIDE && self.burst_goes_on(Instant::now()) {
            return self.poll_in_wide_burst(sink, extras);
        } else if !sink.is_busy() && !std::mem::take(&mut self.sent_since_poll) {
            self.flush_all();
            self.end_burst();
        } else if !self.held.is_empty() {
            self.flush_overdue(Instant::now());
        }
        self.report_news(sink, extras)
    }

    #[inline]
    fn report_news(&mut self, sink: &mut dyn Sink, extras: &mut impl Extras) -> bool {
        let room = !self.unblocked.is_empty() && self.report_room(sink);
        let piped = self.pipes.as_mut().is_some_and(|pipes| pipes.len() != 0 && pipes.poll(sink));
        let news = self.pipes.as_ref().is_some_and(|pipes| !pipes.news.is_empty()) && self.report_pipes(sink);
        self.needs_provider() && self.read(sink, extras) || room || piped || news
    }

    #[inline(never)]
    fn report_pipes(&mut self, sink: &mut dyn Sink) -> bool {
        while let Some((index, news)) = self.pipes.as_mut().and_then(|pipes| pipes.news.pop()) {
            let stream = &mut self.table[index as usize];
            match (stream.id, news) {
                (_, News::Room) => _ = stream.unblock(sink),
                (id, News::Ended(cause)) => self.end(id, cause, sink),
            }
        }
        true
    }

    fn poll_in_wide_burst(&mut self, sink: &mut dyn Sink, extras: &mut impl Extras) -> bool {
        let happened = self.report_news(sink, extras);
        // The time that this took is no gap in the burst.
        self.last_send = Instant::now();
        if !happened && !sink.is_busy() && !std::mem::take(&mut self.sent_since_poll) {
            self.flush_all();
            self.end_burst();
        } else {
            self.flush_overdue(self.last_send);
        }
        happened
    }

    /// Reports one batch of completions. Returns whether there were any.
    #[inline]
    pub(super) fn read(&mut self, sink: &mut dyn Sink, extras: &mut impl Extras) -> bool {
        let count = self.buffers.read().unwrap_or_else(|code| {
            self.give_up(code.during("read the completion queue"), sink);
            0
        });
        for position in 0..count {
            match self.buffers.done(position) {
                Some(Done::Received(buffer, outcome)) => {
                    // A receive fails when its connection does, which is reported by itself.
                    if let Ok(len) = outcome {
                        self.unpack(&buffer, len, sink, extras);
                        self.buffers.forget_packet(&buffer, len);
                    }
                    self.packets_read += 1;
                    self.buffers.post(buffer);
                }
                Some(Done::Sent(receipt, outcome)) => self.sent(receipt, outcome, sink),
                Some(Done::Other(label, outcome)) => extras.finished(label, outcome, self, sink),
                None => {}
            }
        }
        count > 0
    }

    #[cold]
    pub(super) fn give_up(&mut self, error: Error, sink: &mut dyn Sink) {
        if !std::mem::replace(&mut self.failed, true) {
            sink.failed(error);
        }
    }

    /// Reports at least every packet that the provider has finished. Returns whether it then fell quiet.
    pub(super) fn drain(&mut self, sink: &mut dyn Sink, extras: &mut impl Extras) -> bool {
        self.buffers.save_completions();
        self.packets_read = 0;
        while self.packets_read < 2 * self.buffers.most_receives() {
            // One empty read may only have begun a packet.
            if !self.read(sink, extras) && !self.read(sink, extras) {
                return true;
            }
        }
        false
    }

    fn sent(&mut self, Receipt(id, injected): Receipt, outcome: Outcome, sink: &mut dyn Sink) {
        self.unblocked.extend(self.starved.pop_front());
        let Some(stream) = self.find(id) else { return };
        stream.under_way -= 1;
        stream.unconfirmed -= injected;
        match outcome {
            Ok(()) => _ = stream.unblock(sink),
            Err(code) => self.fail_with(id, code),
        }
        self.under_way -= 1;
        self.ledger.refund(1);
        self.ledger.confirm_injected(injected);
    }

    #[inline]
    fn unpack(&mut self, buffer: &Buffer, len: usize, sink: &mut dyn Sink, extras: &mut impl Extras) {
        let bytes = &self.buffers.bytes(buffer)[..len];
        let Ok((prefix, frames)) = Prefix::ref_from_prefix(bytes) else { return };
        let id = Id(prefix.id.get());
        let Some(stream) = self.table.get_mut(id.index() as usize).filter(|stream| stream.id == id) else {
            return extras.stray(bytes);
        };
        if matches!(stream.state, State::Ended | State::Broken(Cause::Garbled, _)) {
            return;
        }
        self.had_traffic = true;
        if !stream.take(prefix.sequence.get(), frames, sink) {
            stream.state = State::Broken(Cause::Garbled, Instant::now());
            self.broken.push(id);
        }
    }

    /// The channels' part of [`Link::tend`](crate::link::Link::tend).
    pub(super) fn tend(&mut self, sink: &mut dyn Sink) -> bool {
        let now = Instant::now();
        if self.width >= WIDE && self.burst_goes_on(now) {
            self.flush_overdue(now);
        } else {
            self.flush_all();
        }
        self.buffers.replenish();
        if !self.ledger.is_full() {
            self.unblocked.extend(self.starved.drain(..));
        }
        self.pipes.iter_mut().for_each(Pipes::look_at_all_next);
        self.report_room(sink)
    }

    /// The channels' part of [`Link::arm`](crate::link::Link::arm). Without a descriptor, it is the caller who must
    /// come back.
    pub(super) fn arm(&mut self) -> Rest {
        self.flush_all();
        self.end_burst();
        self.arm_queue()
    }

    /// Readies the queue's descriptor, and leaves a burst of sends undisturbed.
    pub(super) fn arm_queue(&mut self) -> Rest {
        self.buffers.trim();
        let completions = self.buffers.completions();
        let waiting = completions.descriptor().is_some() && completions.arm().is_err()
            || self.pipes.as_ref().is_some_and(|pipes| !pipes.news.is_empty());
        // Arming makes progress, so it may have begun more packets.
        let busy = self.buffers.replenish() || waiting || !self.unblocked.is_empty() || !self.broken.is_empty();
        match () {
            _ if self.failed => Rest::UntilSignalled,
            _ if busy => Rest::Busy,
            _ if self.held.is_empty() && self.starved.is_empty() => Rest::UntilSignalled,
            _ => Rest::For(RETRY),
        }
    }
}

impl Stream {
    pub(super) fn unblock(&mut self, sink: &mut dyn Sink) -> bool {
        let owed = self.state == State::Up && std::mem::take(&mut self.blocked);
        if owed {
            sink.writable(self.token);
        }
        owed
    }

    /// Reports a packet's frames in their turn. Returns false if it makes no sense.
    #[inline]
    fn take(&mut self, sequence: u64, frames: &[u8], sink: &mut dyn Sink) -> bool {
        if sequence != self.received {
            return self.keep_early(sequence, frames);
        }
        let mut sound = self.report(frames, sink);
        while sound && !self.early.is_empty() {
            let Some(frames) = self.early.remove(&self.received) else { break };
            self.early_bytes -= frames.len() + PREFIX;
            sound = self.report(&frames, sink);
        }
        sound
    }

    #[inline(always)]
    fn report(&mut self, frames: &[u8], sink: &mut dyn Sink) -> bool {
        self.received += 1;
        packet::read_frames(frames, |header, body| sink.frame(self.token, header, body.into())).is_empty()
    }

    /// Without connections, a short packet may finish before a long one that was sent earlier.
    #[cold]
    fn keep_early(&mut self, sequence: u64, frames: &[u8]) -> bool {
        self.early_bytes += frames.len() + PREFIX;
        let unordered = self.route.as_ref().is_some_and(|(_, peer)| *peer != super::raw::NO_PEER);
        unordered
            && sequence > self.received
            && self.early_bytes <= MAX_EARLY
            && self.early.insert(sequence, frames.to_vec()).is_none()
    }
}

/// Tells our own shortage from the loss of the peer.
pub(super) fn cause_of(code: Code, action: &str) -> Cause {
    if code.is_shortage() { Cause::Local(code.during(action)) } else { Cause::Gone(code.to_string()) }
}
