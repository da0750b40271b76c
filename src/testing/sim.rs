//! Two protocols on an in-memory link, whose room, delays and failures follow from a seed.
#![allow(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::Result;
use crate::link::{
    Cause, Channel, Direct, Grant, Header, Link, Links, Moved, Rest, Shapes, Sink, Token, Traits, Transfer,
};
use crate::memory::{Access, Backing, Caching, Direction, Extent, Extents, Memory, Place, Span};
use crate::origin::Origin;
use crate::protocol::{
    Attribute, Event, General, Id, Notice, Plain, Protocol, RemoteHandle, Report, RmaRequest, Settings, WhenFull,
};
use crate::uri::{Address, Transport};

/// How the link moves RMA data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// It does not.
    Frames,
    /// Within the call, as on one host. The owner of registered memory fetches what is written to it.
    Direct,
    /// Later and in any order, as hardware may.
    Started,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Nature {
    pub(crate) seed: u64,
    /// The most frames, or started transfers, on their way in one direction.
    pub(crate) room: usize,
    pub(crate) reach: Reach,
    /// Without this, closing destroys some of the frames on their way.
    pub(crate) outlasts_close: bool,
}

impl Default for Nature {
    fn default() -> Self {
        Self { seed: 0, room: 8, reach: Reach::Frames, outlasts_close: true }
    }
}

/// Half of a channel. The ends `2n` and `2n + 1` belong together.
#[derive(Default)]
struct End {
    side: usize,
    token: Option<Token>,
    inbox: VecDeque<(Header, Vec<u8>)>,
    /// The frames that it has taken, and not yet sent.
    held: Vec<(Header, Vec<u8>)>,
    started: Vec<Piece>,
    refused: bool,
    /// Nothing more arrives than is in the inbox.
    broken: bool,
    /// Nothing more is reported.
    silent: bool,
    closed: bool,
    /// It gets no room for more frames.
    frozen: bool,
}

/// A copy between two regions, each named by its key and an offset.
struct Piece {
    from: (u64, usize),
    to: (u64, usize),
    len: usize,
    tag: u32,
}

struct Wires {
    nature: Nature,
    ends: Vec<End>,
    exposed: HashMap<u64, Arc<Memory>>,
    now: Instant,
    /// How many frames were in each packet that has been sent.
    packets: Vec<usize>,
}

impl Wires {
    fn below(&mut self, bound: usize) -> usize {
        self.nature.seed = self.nature.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.nature.seed >> 33) as usize % bound
    }

    fn traits(&self) -> Traits {
        let direct = (self.nature.reach != Reach::Frames)
            .then_some(Direct { allocated: Shapes::ALL, registered: Shapes::whole(32, u64::MAX) });
        Traits {
            transport: Transport::Sm,
            chunk: 5000,
            datagram: Some(100),
            direct,
            outlasts_close: self.nature.outlasts_close,
            origin: Origin::Unknown,
        }
    }

    fn copy(&self, piece: &Piece) -> bool {
        let source = self.exposed.get(&piece.from.0).and_then(|memory| memory.span(piece.from.1, piece.len));
        let (Some(bytes), Some(target)) = (source.map(Span::to_vec), self.exposed.get(&piece.to.0)) else {
            return false;
        };
        target.store(
            [Extent { offset: piece.to.1 as u64, len: piece.len as u64 }].into_iter(),
            bytes[..].into(),
            Caching::Usual,
        )
    }

    fn has_room(&self, at: usize) -> bool {
        self.ends[at].held.len() + self.ends[at ^ 1].inbox.len() < self.nature.room
    }

    fn push(&mut self, at: usize) {
        let packet = std::mem::take(&mut self.ends[at].held);
        if !packet.is_empty() && !self.ends[at].broken {
            self.packets.push(packet.len());
            self.ends[at ^ 1].inbox.extend(packet);
        }
    }

    fn break_end(&mut self, at: usize, lossy: bool) {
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
        let places = if len != 0 && self.below(2) == 0 { sink.places(token, header, len) } else { Default::default() };
        match places.iter().map(Place::len).sum() {
            0 => {
                drop(places);
                sink.frame(token, header.with_len(len), body[..len].into());
            }
            room => {
                len = room;
                Place::fill(places, body[..len].into(), Caching::Usual);
                sink.landed(token, header, len);
            }
        }
        if len < body.len() {
            self.ends[at].inbox.push_front((header.with_len(body.len() - len), body[len..].into()));
        }
    }

    /// Reports a random part of an end's news.
    fn report(&mut self, at: usize, sink: &mut dyn Sink) {
        let (channel, traits) = (Channel(at as u32), self.traits());
        let token = *self.ends[at].token.get_or_insert_with(|| sink.incoming(channel, traits));
        for _ in 0..self.below(self.nature.room + 2) {
            match self.ends[at].inbox.pop_front() {
                Some((header, body)) if header.kind() == 0 => sink.datagram(token, body[..].into()),
                Some((header, body)) if header.is_data() => self.report_data(at, sink, token, header, &body),
                Some((header, body)) => sink.frame(token, header, body[..].into()),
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
            sink.closed(token, Cause::Gone("the simulated link broke".into()));
        } else if self.ends[at].frozen {
        } else if self.has_room(at) && std::mem::take(&mut self.ends[at].refused) {
            sink.writable(token);
        }
    }
}

/// One side's link. Every connect reaches the other side.
struct SimLink {
    side: usize,
    wires: Arc<Mutex<Wires>>,
}

impl Link for SimLink {
    fn connect(&mut self, _peer: &Address, token: Token, _timeout: Duration) -> Result<(Channel, Traits)> {
        let mut wires = self.wires.lock();
        let channel = Channel(wires.ends.len() as u32);
        wires.ends.push(End { side: self.side, token: Some(token), ..End::default() });
        wires.ends.push(End { side: 1 - self.side, ..End::default() });
        Ok((channel, wires.traits()))
    }

    fn send(&mut self, channel: Channel, header: Header, body: &[Span<'_>]) -> bool {
        let (wires, at) = (&mut *self.wires.lock(), channel.index());
        assert!(!wires.ends[at].closed, "a send on a closed channel");
        assert_eq!(header.len(), Span::total(body));
        let is_stuck = wires.ends[at].frozen && wires.ends[at].refused;
        let taken = !wires.ends[at].broken && !is_stuck && wires.has_room(at);
        if taken {
            wires.ends[at].held.push((header, body.iter().flat_map(|part| part.to_vec()).collect()));
        }
        wires.ends[at].refused |= !taken;
        taken
    }

    fn push(&mut self, channel: Channel) {
        self.wires.lock().push(channel.index());
    }

    fn flush(&mut self) -> bool {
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
            if wires.ends[at].side == self.side && wires.has_news(at) {
                wires.report(at, sink);
                happened = true;
            }
        }
        happened
    }

    fn tend(&mut self, _sink: &mut dyn Sink, _now: Instant, _signalled: bool) -> bool {
        false
    }

    fn arm(&mut self) -> Rest {
        Rest::UntilSignalled
    }

    fn descriptors(&self) -> Vec<RawFd> {
        Vec::new()
    }

    fn expose(&mut self, memory: &Arc<Memory>) -> Result<()> {
        let mut wires = self.wires.lock();
        if wires.nature.reach != Reach::Frames {
            wires.exposed.insert(memory.key(), Arc::clone(memory));
        }
        Ok(())
    }

    fn conceal(&mut self, memory: &Memory) {
        self.wires.lock().exposed.remove(&memory.key());
    }

    fn grant(&mut self, _channel: Channel, memory: &Memory) -> Option<Grant> {
        let reach = self.wires.lock().nature.reach;
        let fetches = reach == Reach::Direct && memory.is_borrowed();
        (reach != Reach::Frames).then_some(Grant { words: [memory.key(), 0, 0, 0], read_only: fetches, fetches })
    }

    fn lend(&mut self, _channel: Channel, memory: &Memory) -> Option<[u64; 4]> {
        (self.wires.lock().below(8) != 0).then_some([memory.key(), 1, 0, 0])
    }

    fn transfer(&mut self, channel: Channel, transfer: Transfer<'_>) -> Moved {
        let (wires, at) = (&mut *self.wires.lock(), channel.index());
        assert!(!wires.ends[at].closed, "a transfer on a closed channel");
        assert!(transfer.local.contains(transfer.local_offset as u64, transfer.len as u64));
        let local = (transfer.local.key(), transfer.local_offset);
        let remote = (transfer.words[0], transfer.remote_offset as usize);
        let (from, to) = if transfer.direction == Direction::Write { (local, remote) } else { (remote, local) };
        let piece = Piece { from, to, len: transfer.len.min(1 + wires.below(800)), tag: transfer.tag };
        // What was lent can always be fetched.
        let (len, unsupported) = (piece.len, transfer.words[1] == 0 && wires.below(32) == 0);
        match wires.nature.reach {
            Reach::Direct if unsupported => Moved::Unsupported,
            Reach::Direct if wires.copy(&piece) => Moved::Done(len),
            Reach::Direct => Moved::Stale,
            Reach::Started if wires.ends[at].started.len() < wires.nature.room => {
                wires.ends[at].started.push(piece);
                Moved::Started(len)
            }
            Reach::Started => {
                wires.ends[at].refused = true;
                Moved::Later
            }
            Reach::Frames => Moved::Unsupported,
        }
    }
}

/// A range that is cut into pieces, from the last to the first.
pub(crate) fn backwards(start: u64, len: u64, piece_len: usize) -> Extents {
    let piece = |at: usize| Extent { offset: start + at as u64, len: (piece_len as u64).min(len - at as u64) };
    Extents::merged((0..len as usize).step_by(piece_len).rev().map(piece))
}

/// A zeroed region, whose bytes stay readable here after deregistration.
pub(crate) struct Buffer {
    pub(crate) memory: Arc<Memory>,
    pub(crate) handle: RemoteHandle,
    _borrowed: Vec<u8>,
}

impl Buffer {
    pub(crate) fn get(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(self.memory.contains(offset as u64, len as u64));
        // SAFETY: the range was just checked, and we own whichever backing the memory has.
        unsafe { Span::from_raw(self.memory.start().add(offset), len) }.to_vec()
    }

    pub(crate) fn set(&self, offset: usize, bytes: &[u8]) {
        assert!(self.memory.contains(offset as u64, bytes.len() as u64));
        // SAFETY: as in `get`. No slice of the memory exists, so `bytes` is not one.
        unsafe { Span::from(bytes).copy_to_raw(self.memory.start().add(offset)) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.memory.retire();
    }
}

/// The sides 0 and 1, and the time. Channels are numbered in the order of their connects.
pub(crate) struct Pair {
    pub(crate) sides: [Protocol; 2],
    pub(crate) now: Instant,
    wires: Arc<Mutex<Wires>>,
    keys: u64,
}

impl Pair {
    pub(crate) fn new(nature: Nature, settings: [Settings; 2]) -> Self {
        let (now, (ends, exposed, packets)) = (Instant::now(), Default::default());
        let wires = Arc::new(Mutex::new(Wires { nature, ends, exposed, now, packets }));
        let sides = [0, 1].map(|side| {
            let link = SimLink { side, wires: Arc::clone(&wires) };
            Protocol::new(Links::only(link), format!("sm://{side}"), settings[side].clone(), now)
        });
        Self { sides, now, wires, keys: 0 }
    }

    pub(crate) fn connect(&mut self, side: usize, payload: &[u8], attribute: Attribute, context: u64) -> Result<Id> {
        let address = Address::Socket(Transport::Tcp, ([127, 0, 0, 1], 1).into());
        self.sides[side].connect(&address, payload, attribute, context, None, Report::event(context))
    }

    /// Connects side 0 to side 1 and takes the events of that. Returns each side's name for the connection.
    pub(crate) fn open(&mut self, attribute: Attribute) -> [Id; 2] {
        let ours = self.connect(0, b"", attribute, 0).expect("the link takes every connect");
        self.settle();
        let theirs = self.request(1);
        self.sides[1].accept(theirs, 0);
        self.settle();
        for side in &mut self.sides {
            assert!(matches!(side.take(), Some(Event::Notice(_, Notice::Connected | Notice::Accepted, _))));
        }
        [ours, theirs]
    }

    /// Takes the next event of a side.
    pub(crate) fn take(&mut self, side: usize) -> Option<Event> {
        let protocol = &mut self.sides[side];
        let token = protocol.whose_turn();
        let event = match protocol.take_plain() {
            Plain::Recv(message) => Event::Recv(token, message),
            Plain::Sent(context) => Event::Notice(token, Notice::Sent, context),
            Plain::Nothing => {
                assert!(!protocol.has_events());
                return None;
            }
            Plain::Other => {
                let had_events = protocol.has_events();
                let event = protocol.take();
                assert!(event.is_some() || !had_events);
                event?
            }
        };
        Some(match event {
            Event::Recv(token, message) => Event::Recv(protocol.describe(token).0, message),
            Event::Notice(token, notice, context) => Event::Notice(protocol.describe(token).0, notice, context),
            Event::General(event) => Event::General(event),
        })
    }

    /// Takes the next event of a side, which must be a request.
    pub(crate) fn request(&mut self, side: usize) -> Id {
        let Some(Event::General(General::Request(request))) = self.take(side) else { panic!("no request") };
        request.id
    }

    /// A side, with the link's clock set to ours.
    fn side(&mut self, side: usize) -> &mut Protocol {
        self.wires.lock().now = self.now;
        &mut self.sides[side]
    }

    /// How many frames were in each packet since the last call.
    #[cfg(test)]
    pub(crate) fn take_packets(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.wires.lock().packets)
    }

    pub(crate) fn send(&mut self, side: usize, id: Id, message: &[u8], report: Report) -> Result<()> {
        self.side(side).send(id, &[message.into()], report, WhenFull::WritableEvent)
    }

    pub(crate) fn rma(&mut self, side: usize, id: Id, request: &RmaRequest<'_>, report: Report) -> Result<()> {
        self.side(side).rma(id, request, report, WhenFull::WritableEvent)
    }

    /// The regions' keys count from 1, and each one's secret is its key inverted.
    pub(crate) fn buffer(&mut self, side: usize, len: usize, access: Access, borrowed: bool) -> Buffer {
        let mut bytes = vec![0; if borrowed { len } else { 0 }];
        let backing = match NonNull::new(bytes.as_mut_ptr()).filter(|_| borrowed) {
            Some(start) => Backing::Borrowed(start),
            None => Backing::anonymous(len, false).expect("memory for a region"),
        };
        self.keys += 1;
        // SAFETY: the buffer keeps borrowed bytes until its drop has retired the memory.
        let memory = Arc::new(unsafe { Memory::new(backing, len, access, self.keys) });
        let handle = self.sides[side].register(&memory, !self.keys).expect("the link exposes every region");
        Buffer { memory, handle, _borrowed: bytes }
    }

    pub(crate) fn tick(&mut self, side: usize) -> bool {
        let now = self.now;
        self.side(side).tick(now, true) || self.sides[side].links().holds_frames()
    }

    /// Runs both sides, with the clock stopped, until nothing more happens. No event is taken.
    pub(crate) fn settle(&mut self) {
        let quiet = (0..100_000).any(|_| !(self.tick(0) | self.tick(1) | self.tick(0) | self.tick(1)));
        assert!(quiet, "the two sides keep each other busy for ever");
    }

    /// Lets time pass for one side, in which it stays responsive, while the other stands still.
    pub(crate) fn wait(&mut self, side: usize, time: Duration) {
        let end = self.now + time;
        while self.tick(side) {}
        while self.now < end {
            self.now = self.sides[side].arm(self.now).flatten().map_or(end, |due| due.clamp(self.now, end));
            while self.tick(side) {}
        }
    }

    /// Stops the end that opened a channel once it has next filled the link, or lets it go on.
    #[cfg(test)]
    pub(crate) fn freeze(&mut self, channel: usize, frozen: bool) {
        self.wires.lock().ends[2 * channel].frozen = frozen;
    }

    /// Breaks a channel, and loses some of what is on its way.
    pub(crate) fn cut(&mut self, channel: usize) {
        let mut wires = self.wires.lock();
        wires.break_end(2 * channel, true);
        wires.break_end(2 * channel + 1, true);
    }

    /// The frames that are on their way to `side` on a channel, to be read or changed.
    pub(crate) fn inbox<R>(
        &self,
        channel: usize,
        side: usize,
        f: impl FnOnce(&mut VecDeque<(Header, Vec<u8>)>) -> R,
    ) -> R {
        let mut wires = self.wires.lock();
        let at = 2 * channel + usize::from(wires.ends[2 * channel].side != side);
        f(&mut wires.ends[at].inbox)
    }

    /// Checks that nothing is left, once every connection has ended and every event is taken.
    pub(crate) fn assert_empty(&self) {
        self.sides.iter().for_each(Protocol::assert_empty);
        assert!(self.wires.lock().ends.iter().all(|end| end.closed), "a channel is still open");
    }

    /// How many regions the link can still reach.
    pub(crate) fn exposed(&self) -> usize {
        self.wires.lock().exposed.len()
    }
}
