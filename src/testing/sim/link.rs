//! The in-memory link.

use std::collections::{HashMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::Result;
use crate::link::{
    Capabilities, Channel, CloseCause, DirectRma, Grant, Header, Link, NextData, RmaSizes, Sink, Sleep, Token,
    Transfer, TransferStatus,
};
use crate::memory::{Caching, Destination, Direction, Extent, Memory, Span};
use crate::origin::Origin;
use crate::uri::{Address, Transport};

/// How the link moves RMA data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DirectAccess {
    /// It does not.
    Frames,
    /// Within the call, as on one host. Registered memory is written by frames, of which some are longer.
    InCall,
    /// Later and in any order, as hardware may.
    Started,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Nature {
    pub(crate) seed: u64,
    /// The most frames, or started transfers, on their way in one direction.
    pub(crate) room: usize,
    pub(crate) reach: DirectAccess,
    /// Without this, closing destroys some of the frames on their way.
    pub(crate) outlasts_close: bool,
}

impl Default for Nature {
    fn default() -> Self {
        Self { seed: 0, room: 8, reach: DirectAccess::Frames, outlasts_close: true }
    }
}

/// One direction of a channel that takes time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Line {
    pub(crate) delay: Duration,
    /// With none, the sender stands still.
    pub(crate) bytes_per_second: u64,
}

/// How much a line takes ahead of its rate.
const LINE_QUEUE: Duration = Duration::from_millis(10);

/// The bytes of a frame that are a message's, which is so for the kinds `MESSAGE` and `MESSAGE_DATA`.
fn message_bytes(header: Header) -> usize {
    if matches!(header.kind(), 1 | 130) { header.len() } else { 0 }
}

/// Half of a channel. The ends `2n` and `2n + 1` belong together.
#[derive(Default)]
pub(super) struct End {
    pub(super) side: usize,
    token: Option<Token>,
    pub(super) inbox: VecDeque<(Header, Vec<u8>)>,
    /// The frames that it has taken, and not yet sent.
    held: Vec<(Header, Vec<u8>)>,
    started: Vec<Piece>,
    refused: bool,
    /// Nothing more arrives than is in the inbox.
    broken: bool,
    /// Nothing more is reported.
    silent: bool,
    pub(super) closed: bool,
    /// It gets no room for more frames.
    pub(super) frozen: bool,
    /// If what it sends takes time: when the line is next free, and the frames on it with the times of their arrival.
    pub(super) line: Option<Line>,
    line_free_at: Option<Instant>,
    on_line: VecDeque<(Instant, Header, Vec<u8>)>,
    pub(super) message_bytes_sent: usize,
    pub(super) message_bytes_reported: usize,
}

/// A copy between two regions, each named by its key and an offset.
struct Piece {
    from: (u64, usize),
    to: (u64, usize),
    len: usize,
    tag: u32,
}

pub(super) struct Wires {
    pub(super) nature: Nature,
    pub(super) ends: Vec<End>,
    pub(super) registered: HashMap<u64, Arc<Memory>>,
    pub(super) now: Instant,
    /// How many frames were in each packet that has been sent.
    pub(super) packets: Vec<usize>,
}

impl Wires {
    fn below(&mut self, bound: usize) -> usize {
        self.nature.seed = self.nature.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.nature.seed >> 33) as usize % bound
    }

    fn capabilities(&self) -> Capabilities {
        let registered_reads = RmaSizes::whole(32, u64::MAX);
        let registered_writes =
            if self.nature.reach == DirectAccess::InCall { RmaSizes::NONE } else { registered_reads };
        let direct = (self.nature.reach != DirectAccess::Frames).then_some(DirectRma {
            allocated: RmaSizes::ALL,
            registered_reads,
            registered_writes,
        });
        Capabilities {
            transport: Transport::Sm,
            chunk: 5000,
            datagram: Some(100),
            direct,
            outlasts_close: self.nature.outlasts_close,
            origin: Origin::Unknown,
        }
    }

    fn copy(&self, piece: &Piece) -> bool {
        let source = self.registered.get(&piece.from.0).and_then(|memory| memory.span(piece.from.1, piece.len));
        let (Some(bytes), Some(target)) = (source.map(Span::to_vec), self.registered.get(&piece.to.0)) else {
            return false;
        };
        target.store(
            [Extent { offset: piece.to.1 as u64, len: piece.len as u64 }].into_iter(),
            bytes[..].into(),
            Caching::Usual,
        )
    }

    fn has_room(&self, at: usize) -> bool {
        let End { held, line, line_free_at, .. } = &self.ends[at];
        let is_moving = line.is_none_or(|line| line.bytes_per_second != 0);
        let is_free = line_free_at.is_none_or(|free_at| free_at < self.now + LINE_QUEUE);
        is_moving && is_free && held.len() + self.ends[at ^ 1].inbox.len() < self.nature.room
    }

    /// Takes a frame, for which there must be room.
    fn take(&mut self, at: usize, header: Header, body: Vec<u8>) {
        let end = &mut self.ends[at];
        end.message_bytes_sent += message_bytes(header);
        let Some(Line { delay, bytes_per_second }) = end.line else { return end.held.push((header, body)) };
        let time = Duration::from_secs_f64((size_of::<Header>() + body.len()) as f64 / bytes_per_second as f64);
        let sent_at = end.line_free_at.map_or(self.now, |free_at| free_at.max(self.now)) + time;
        end.line_free_at = Some(sent_at);
        end.on_line.push_back((sent_at + delay, header, body));
    }

    /// Moves the frames that have crossed an end's line to its peer.
    fn finish_crossings(&mut self, at: usize) {
        while self.ends[at].on_line.front().is_some_and(|&(due, ..)| due <= self.now) && !self.ends[at].broken {
            let frame = self.ends[at].on_line.pop_front().map(|(_, header, body)| (header, body));
            self.ends[at ^ 1].inbox.extend(frame);
        }
    }

    fn push(&mut self, at: usize) {
        let packet = std::mem::take(&mut self.ends[at].held);
        if !packet.is_empty() && !self.ends[at].broken {
            self.packets.push(packet.len());
            self.ends[at ^ 1].inbox.extend(packet);
        }
    }

    pub(super) fn break_end(&mut self, at: usize, lossy: bool) {
        self.ends[at].broken = true;
        if lossy {
            let kept = self.below(self.ends[at].inbox.len() + 1);
            self.ends[at].inbox.truncate(kept);
        }
    }

    fn has_news(&self, at: usize) -> bool {
        let end = &self.ends[at];
        let writable = end.refused && !end.frozen && self.has_room(at);
        !end.silent && (end.token.is_none() || end.broken || writable || end.inbox.len() + end.started.len() != 0)
    }

    /// Reports a random start of a data frame in one of the two ways, and leaves the rest for later.
    fn report_data(&mut self, at: usize, sink: &mut dyn Sink, token: Token, header: Header, body: &[u8]) {
        let mut len = body.len().min(1 + self.below(2 * body.len() + 1));
        let destinations =
            if len != 0 && self.below(2) == 0 { sink.destinations(token, header, len) } else { Default::default() };
        match destinations.iter().map(Destination::len).sum() {
            0 => {
                drop(destinations);
                sink.frame(token, header.with_len(len), body[..len].into());
            }
            room => {
                len = room;
                Destination::fill(destinations, body[..len].into(), Caching::Usual);
                sink.received_in_place(token, header, len);
            }
        }
        self.ends[at].message_bytes_reported += message_bytes(header.with_len(len));
        if len < body.len() {
            self.ends[at].inbox.push_front((header.with_len(body.len() - len), body[len..].into()));
        }
    }

    /// Reports a random part of an end's news.
    fn report(&mut self, at: usize, sink: &mut dyn Sink) {
        let (channel, capabilities) = (Channel(at as u32), self.capabilities());
        let token = *self.ends[at].token.get_or_insert_with(|| sink.incoming(channel, capabilities));
        for _ in 0..self.below(self.nature.room + 2) {
            match self.ends[at].inbox.pop_front() {
                Some((header, body)) if header.kind() == 0 => sink.datagram(token, body[..].into()),
                Some((header, body)) if header.is_data() => self.report_data(at, sink, token, header, &body),
                Some((header, body)) => {
                    self.ends[at].message_bytes_reported += message_bytes(header);
                    sink.frame(token, header, body[..].into());
                }
                None => break,
            }
        }
        let pick = self.below(2 * self.ends[at].started.len() + 1);
        if pick < self.ends[at].started.len() {
            let piece = self.ends[at].started.swap_remove(pick);
            sink.transferred(token, piece.tag, self.copy(&piece).then_some(()).ok_or(crate::RmaFault::Transfer));
        }
        if self.ends[at].broken && self.ends[at].inbox.is_empty() {
            self.ends[at].silent = true;
            sink.closed(token, CloseCause::Gone("the simulated link broke".into()));
        } else if self.ends[at].frozen {
        } else if self.has_room(at) && std::mem::take(&mut self.ends[at].refused) {
            sink.writable(token);
        }
    }
}

/// One side's link. Every connect reaches the other side.
pub(super) struct SimLink {
    pub(super) side: usize,
    pub(super) wires: Arc<Mutex<Wires>>,
}

impl Link for SimLink {
    fn connect(&mut self, _peer: &Address, token: Token, _timeout: Duration) -> Result<(Channel, Capabilities)> {
        let mut wires = self.wires.lock();
        let channel = Channel(wires.ends.len() as u32);
        wires.ends.push(End { side: self.side, token: Some(token), ..End::default() });
        wires.ends.push(End { side: 1 - self.side, ..End::default() });
        Ok((channel, wires.capabilities()))
    }

    fn send(&mut self, channel: Channel, header: Header, body: &[Span<'_>]) -> bool {
        let (wires, at) = (&mut *self.wires.lock(), channel.index());
        assert!(!wires.ends[at].closed, "a send on a closed channel");
        assert_eq!(header.len(), Span::total(body));
        let is_stuck = wires.ends[at].frozen && wires.ends[at].refused;
        let taken = !wires.ends[at].broken && !is_stuck && wires.has_room(at);
        if taken {
            wires.take(at, header, Span::concat(body).expect("memory for a frame"));
        }
        wires.ends[at].refused |= !taken;
        taken
    }

    fn push(&mut self, channel: Channel) {
        self.wires.lock().push(channel.index());
    }

    fn push_all(&mut self) -> bool {
        let mut wires = self.wires.lock();
        for at in 0..wires.ends.len() {
            if wires.ends[at].side == self.side {
                wires.push(at);
            }
        }
        true
    }

    fn holding(&self) -> usize {
        self.wires.lock().ends.iter().filter(|end| end.side == self.side && !end.held.is_empty()).count()
    }

    fn now(&self) -> Instant {
        self.wires.lock().now
    }

    fn send_datagram(&mut self, channel: Channel, body: Span<'_>) -> bool {
        self.send(channel, Header::new(0, 0, body.len(), 0), &[body])
    }

    fn close(&mut self, channel: Channel) {
        let (wires, at) = (&mut *self.wires.lock(), channel.index());
        assert!(!wires.ends[at].closed, "a channel closed twice");
        wires.push(at);
        wires.ends[at] = End { silent: true, closed: true, ..End::default() };
        wires.break_end(at ^ 1, !wires.nature.outlasts_close);
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let (mut wires, mut happened) = (self.wires.lock(), false);
        for at in 0..wires.ends.len() {
            wires.finish_crossings(at ^ 1);
            if wires.ends[at].side == self.side && wires.has_news(at) {
                wires.report(at, sink);
                happened = true;
            }
        }
        happened
    }

    fn on_tick(&mut self, _sink: &mut dyn Sink, _now: Instant, _signalled: bool) -> bool {
        false
    }

    fn arm(&mut self) -> Sleep {
        Sleep::UntilSignalled
    }

    fn descriptors(&self) -> Vec<RawFd> {
        Vec::new()
    }

    fn register(&mut self, memory: &Arc<Memory>) -> Result<()> {
        let mut wires = self.wires.lock();
        if wires.nature.reach != DirectAccess::Frames {
            wires.registered.insert(memory.key(), Arc::clone(memory));
        }
        Ok(())
    }

    fn deregister(&mut self, memory: &Memory) {
        self.wires.lock().registered.remove(&memory.key());
    }

    fn grant(&mut self, _channel: Channel, memory: &Memory) -> Option<Grant> {
        let reach = self.wires.lock().nature.reach;
        (reach != DirectAccess::Frames).then_some(Grant { words: [memory.key(), 0, 0, 0] })
    }

    fn longer_chunk(&mut self, _channel: Channel, _next: NextData<'_>) -> Option<usize> {
        let mut wires = self.wires.lock();
        (wires.nature.reach == DirectAccess::InCall && wires.below(2) == 0).then_some(20_000)
    }

    fn transfer(&mut self, channel: Channel, transfer: Transfer<'_>) -> TransferStatus {
        let (wires, at) = (&mut *self.wires.lock(), channel.index());
        assert!(!wires.ends[at].closed, "a transfer on a closed channel");
        assert!(transfer.local.contains(transfer.local_offset as u64, transfer.len as u64));
        let local = (transfer.local.key(), transfer.local_offset);
        let remote = (transfer.words[0], transfer.remote_offset as usize);
        let (from, to) = if transfer.direction == Direction::Write { (local, remote) } else { (remote, local) };
        let piece = Piece { from, to, len: transfer.len.min(1 + wires.below(800)), tag: transfer.tag };
        let (len, unsupported) = (piece.len, wires.below(32) == 0);
        match wires.nature.reach {
            DirectAccess::InCall if unsupported => TransferStatus::Unsupported,
            DirectAccess::InCall if wires.copy(&piece) => TransferStatus::Done(len),
            DirectAccess::InCall => TransferStatus::Stale,
            DirectAccess::Started if wires.ends[at].started.len() < wires.nature.room => {
                wires.ends[at].started.push(piece);
                TransferStatus::Started(len)
            }
            DirectAccess::Started => {
                wires.ends[at].refused = true;
                TransferStatus::Later
            }
            DirectAccess::Frames => TransferStatus::Unsupported,
        }
    }
}
