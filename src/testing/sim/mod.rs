//! Two protocols on an in-memory link, whose room, delays and failures follow from a seed.
#![allow(unsafe_code)]

mod link;

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

#[cfg(test)]
pub(crate) use link::Line;
pub(crate) use link::{DirectAccess, Nature};
use link::{SimLink, Wires};
use parking_lot::Mutex;

use crate::error::Result;
use crate::link::{Header, Links};
use crate::memory::{Access, Backing, Extent, Extents, Memory, Span};
use crate::protocol::{
    Attribute, ConnId, ConnectionEvent, EndpointEvent, FastEvent, NewOperation, NextEvent, Protocol, RemoteHandle,
    Report, RmaRequest, Settings, WhenFull,
};
use crate::uri::{Address, Transport};

/// A range that is cut into pieces, from the last to the first.
pub(crate) fn backwards(start: u64, len: u64, piece_len: usize) -> Extents {
    let piece = |at: usize| Extent { offset: start + at as u64, len: (piece_len as u64).min(len - at as u64) };
    Extents::merged((0..len as usize).step_by(piece_len).rev().map(piece).collect())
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

/// Shorthands for [`Protocol::start`].
impl Protocol {
    pub(crate) fn send(&mut self, id: ConnId, parts: &[&[u8]], report: Report, when_full: WhenFull) -> Result<()> {
        let parts: Vec<_> = parts.iter().map(|part| std::io::IoSlice::new(part)).collect();
        self.start(id, &NewOperation::Message(&parts), report, when_full)
    }

    pub(crate) fn send_long(
        &mut self,
        id: ConnId,
        message: &Arc<Memory>,
        report: Report,
        when_full: WhenFull,
    ) -> Result<()> {
        self.start(id, &NewOperation::LongMessage(Arc::clone(message)), report, when_full)
    }

    pub(crate) fn rma(
        &mut self,
        id: ConnId,
        request: &RmaRequest<'_>,
        report: Report,
        when_full: WhenFull,
    ) -> Result<()> {
        let request = RmaRequest { ours: request.ours.clone(), theirs: request.theirs.clone(), ..*request };
        self.start(id, &NewOperation::Rma(request), report, when_full)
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
        let (now, (ends, registered, packets)) = (Instant::now(), Default::default());
        let wires = Arc::new(Mutex::new(Wires { nature, ends, registered, now, packets }));
        let sides = [0, 1].map(|side| {
            let link = SimLink { side, wires: Arc::clone(&wires) };
            Protocol::new(Links::only(link), format!("sm://{side}"), settings[side].clone(), now)
        });
        Self { sides, now, wires, keys: 0 }
    }

    pub(crate) fn connect(
        &mut self,
        side: usize,
        payload: &[u8],
        attribute: Attribute,
        context: u64,
    ) -> Result<ConnId> {
        let address = Address::Socket(Transport::Tcp, ([127, 0, 0, 1], 1).into());
        self.sides[side].connect(&address, payload, attribute, context, None, Report::event(context))
    }

    /// Connects side 0 to side 1 and takes the events of that. Returns each side's name for the connection.
    pub(crate) fn open(&mut self, attribute: Attribute) -> [ConnId; 2] {
        let ours = self.connect(0, b"", attribute, 0).expect("the link takes every connect");
        self.settle();
        let theirs = self.request(1);
        self.sides[1].accept(theirs, 0);
        self.settle();
        for side in &mut self.sides {
            assert!(matches!(
                side.take(),
                Some(NextEvent::Connection(_, ConnectionEvent::Connected | ConnectionEvent::Accepted, _))
            ));
        }
        [ours, theirs]
    }

    /// Takes the next event of a side.
    pub(crate) fn take(&mut self, side: usize) -> Option<NextEvent> {
        let protocol = &mut self.sides[side];
        let token = protocol.current_connection();
        let event = match protocol.take_fast() {
            FastEvent::Recv(message) => NextEvent::Recv(token, message),
            FastEvent::Sent(context) => NextEvent::Connection(token, ConnectionEvent::Sent, context),
            FastEvent::Nothing => {
                assert!(!protocol.has_events());
                return None;
            }
            FastEvent::Other => {
                let had_events = protocol.has_events();
                let event = protocol.take();
                assert!(event.is_some() || !had_events);
                event?
            }
        };
        Some(match event {
            NextEvent::Recv(token, message) => NextEvent::Recv(protocol.describe(token).0, message),
            NextEvent::Connection(token, notice, context) => {
                NextEvent::Connection(protocol.describe(token).0, notice, context)
            }
            NextEvent::Endpoint(event) => NextEvent::Endpoint(event),
        })
    }

    /// Takes the next event of a side, which must be a request.
    pub(crate) fn request(&mut self, side: usize) -> ConnId {
        let Some(NextEvent::Endpoint(EndpointEvent::Request(request))) = self.take(side) else { panic!("no request") };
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

    pub(crate) fn send(&mut self, side: usize, id: ConnId, message: &[u8], report: Report) -> Result<()> {
        self.side(side).send(id, &[message], report, WhenFull::WritableEvent)
    }

    pub(crate) fn rma(&mut self, side: usize, id: ConnId, request: &RmaRequest<'_>, report: Report) -> Result<()> {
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

    /// Gives both directions of a channel a delay and a rate from now on.
    #[cfg(test)]
    pub(crate) fn set_line(&mut self, channel: usize, line: Line) {
        self.wires.lock().ends[2 * channel..][..2].iter_mut().for_each(|end| end.line = Some(line));
    }

    /// The bytes of messages that the end which opened a channel has sent, and those that have reached the other end.
    #[cfg(test)]
    pub(crate) fn carried(&self, channel: usize) -> (usize, usize) {
        let wires = self.wires.lock();
        (wires.ends[2 * channel].message_bytes_sent, wires.ends[2 * channel + 1].message_bytes_reported)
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
    pub(crate) fn registered(&self) -> usize {
        self.wires.lock().registered.len()
    }
}
