//! What we do for the peer: its RMA on our regions, and the other frames that we owe it.

mod copies;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::handle::RawHandle;
use super::landings::Landings;
use super::outflow::Outflow;
use super::regions::{Regions, View};
use crate::error::RmaFault;
use crate::link::{Header, Lent, Moved, Token, Transfer};
use crate::memory::{Caching, Direction, Extent, Extents, Memory, Places, Span, Spans, up_to};
use crate::protocol::hub::Hub;
use crate::protocol::names::Id;
use crate::protocol::outlet::{Outlet, Step};
use crate::protocol::rx::{OwedReply, Reading, Reply, Rx};
use crate::protocol::wire::{self, BadFrame, Fetch, Granted, List, Piece, Range, Tally, cost, extra, flag, kind};

/// A write this long is acked at once, although more keeps coming.
const PROMPT_ACK: u64 = 256 << 10;

/// A list whose bytes are arriving.
struct Writing {
    list: List,
    ranges: Extents,
    len: u64,
}

pub(in crate::protocol) struct Target {
    connection: Id,
    /// The peer's latest write was refused.
    pub(in crate::protocol) write_refused: bool,
    writing: Option<Box<Writing>>,
    /// The positions before and after the latest run of `WRITE` frames that each had more to follow.
    mid_write: (u32, u32),
    offered_fetch: bool,
    /// Made when the peer first writes, or reads, a GPU's memory by frames.
    landings: Option<Box<Landings>>,
    outflow: Option<Box<Outflow>>,
    pub(in crate::protocol) served: u64,
    pub(in crate::protocol) refused: u64,
    /// The peer's number for the last RMA that was counted as refused. Several of its frames may be.
    last_refused: Option<U64>,
    /// Since the last tick the link has taken more of the answer to a read, which it goes on doing only for a live peer.
    pub(in crate::protocol) peer_took_data: bool,
}

fn parse_list(body: Span<'_>) -> Result<(List, Extents), BadFrame> {
    let (list, mut rest) = wire::parse::<List>(body)?;
    let (mut ranges, mut total) = (Vec::with_capacity(rest.len() / size_of::<Piece>()), 0u64);
    while rest.len() != 0 {
        let piece: Piece;
        (piece, rest) = wire::parse(rest)?;
        total = total.checked_add(piece.len.get()).ok_or(BadFrame("ranges that are longer than any memory"))?;
        ranges.push(Extent { offset: piece.offset.get(), len: piece.len.get() });
    }
    Ok((list, Extents::merged(ranges.into_iter())))
}

/// Puts a write's bytes into a region, or on their way there. They are in their places, unless they are given.
fn store(
    landings: &mut Option<Box<Landings>>,
    memory: &Memory,
    ranges: impl Iterator<Item = Extent>,
    data: Option<Span<'_>>,
    caching: Caching,
) -> Result<(), RmaFault> {
    match memory.gpu() {
        Some(_) => {
            landings.get_or_insert_default().inflow.take(memory, ranges, data).then_some(()).ok_or(RmaFault::Transfer)
        }
        None => data.is_none_or(|data| memory.store(ranges, data, caching)).then_some(()).ok_or(RmaFault::Handle),
    }
}

impl Target {
    pub(in crate::protocol) fn new(connection: Id) -> Self {
        Self {
            connection,
            write_refused: false,
            writing: None,
            mid_write: (0, 0),
            offered_fetch: false,
            landings: None,
            outflow: None,
            served: 0,
            refused: 0,
            last_refused: None,
            peer_took_data: false,
        }
    }

    fn token(&self) -> Token {
        self.connection.token()
    }

    /// Takes a `WRITE`, `READ`, `FETCH` or `RESOLVE` frame.
    pub(in crate::protocol) fn take_request(
        &mut self,
        hub: &mut Hub,
        rx: &mut Rx,
        header: Header,
        body: Span<'_>,
    ) -> Result<(), BadFrame> {
        match header.kind() {
            kind::WRITE => self.take_write(&hub.regions, rx, header.flags(), body)?,
            kind::READ => {
                let Range { handle, offset, left, op } = wire::parse(body)?.0;
                let ranges = Extents::one(offset.get(), left.get());
                rx.owe(Reply::Read(Reading { handle, op, ranges, is_list: false, is_last: true, has_begun: false }));
            }
            kind::FETCH => rx.owe(Reply::Fetch(wire::parse(body)?.0)),
            _ => rx.owe(Reply::Grant(wire::parse(body)?.0)),
        }
        rx.advance(hub, self.token(), cost(0))
    }

    pub(in crate::protocol) fn take_read_list(
        &mut self,
        hub: &mut Hub,
        rx: &mut Rx,
        body: Span<'_>,
    ) -> Result<(), BadFrame> {
        let (List { handle, op, flags }, ranges) = parse_list(body)?;
        let is_last = flags & flag::LAST != 0;
        rx.owe(Reply::Read(Reading { handle, op, ranges, is_list: true, is_last, has_begun: false }));
        rx.advance(hub, self.token(), cost(body.len()))
    }

    pub(in crate::protocol) fn take_write_list(
        &mut self,
        hub: &mut Hub,
        rx: &mut Rx,
        body: Span<'_>,
    ) -> Result<(), BadFrame> {
        let (list, ranges) = parse_list(body)?;
        // Only a list that ends is counted against the window, so nothing else would bound the refusals that we owe.
        if self.writing.is_some() && ranges.left() != 0 {
            return Err(BadFrame("a list of ranges before the bytes of the last"));
        }
        self.write_refused &= list.flags & flag::FIRST == 0;
        let view = hub.regions.check(&list.handle, self.connection, Direction::Write);
        if let Err(fault) = view.and_then(|view| view.check_ranges(ranges.iter())) {
            self.refuse_write(rx, list.op, fault);
        }
        self.writing = Some(Box::new(Writing { list, len: ranges.left(), ranges }));
        self.take_written(hub, rx, 0, None)
    }

    /// Where up to `len` of the next bytes of the peer's list belong. The handle may have gone stale since the last.
    pub(in crate::protocol) fn places<'a>(&'a mut self, regions: &'a Regions, rx: &mut Rx, len: usize) -> Places<'a> {
        let (Some(view), Some(writing)) = (self.view_of_list(regions, rx), &self.writing) else { return Places::new() };
        let ranges = view.locate(up_to(writing.ranges.iter(), len as u64));
        match view.memory.gpu() {
            Some(_) => self.landings.get_or_insert_default().inflow.place(view.memory, ranges).into_iter().collect(),
            None => view.memory.places(ranges).unwrap_or_default(),
        }
    }

    /// What the arriving list may write. Refuses it if that is nothing.
    fn view_of_list<'a>(&mut self, regions: &'a Regions, rx: &mut Rx) -> Option<View<'a>> {
        let List { handle, op, .. } = self.writing.as_ref().filter(|_| !self.write_refused)?.list;
        let view = regions.check(&handle, self.connection, Direction::Write);
        view.inspect_err(|&fault| self.refuse_write(rx, op, fault)).ok()
    }

    /// This many more bytes of the peer's list have come. They are in their places, unless they are given.
    pub(in crate::protocol) fn take_written(
        &mut self,
        hub: &mut Hub,
        rx: &mut Rx,
        len: usize,
        data: Option<Span<'_>>,
    ) -> Result<(), BadFrame> {
        if (data.is_some() || self.landings.is_some())
            && let (Some(view), Some(writing)) = (self.view_of_list(&hub.regions, rx), &self.writing)
        {
            let (ranges, op) = (view.locate(up_to(writing.ranges.iter(), len as u64)), writing.list.op);
            if let Err(fault) = store(&mut self.landings, view.memory, ranges, data, Caching::of_transfer(writing.len))
            {
                self.refuse_write(rx, op, fault);
            }
        }
        let writing = self.writing.as_mut().filter(|writing| writing.ranges.left() >= len as u64);
        writing.ok_or(BadFrame("more RMA data than its ranges hold"))?.ranges.advance(len as u64);
        let Some(written) = self.writing.take_if(|writing| writing.ranges.left() == 0) else { return Ok(()) };
        self.end_part_of_write(rx, written.list.op, written.list.flags & flag::LAST != 0 && !self.write_refused);
        if written.len >= PROMPT_ACK {
            rx.owe_signal(0);
        }
        rx.advance(hub, self.token(), cost(0))
    }

    pub(in crate::protocol) fn add(&mut self, tally: Tally) {
        self.served = self.served.wrapping_add(tally.served.get().into());
        self.refused = self.refused.wrapping_add(tally.refused.get().into());
    }

    fn refuse(&mut self, op: U64, fault: RmaFault) -> Reply {
        let is_new = self.last_refused.replace(op) != Some(op);
        self.refused = self.refused.wrapping_add(u64::from(is_new && fault != RmaFault::Transfer));
        Reply::Refuse { op, fault }
    }

    /// Passes over the rest of a write.
    fn refuse_write(&mut self, rx: &mut Rx, op: U64, fault: RmaFault) {
        if !std::mem::replace(&mut self.write_refused, true) {
            self.end_part_of_write(rx, op, false);
            rx.owe(self.refuse(op, fault));
        }
    }

    fn count_served(&mut self, is_finished: bool) {
        self.served = self.served.wrapping_add(is_finished.into());
    }

    /// An ack of those would complete nothing. If the write has been cut short, the next tick sends one.
    pub(in crate::protocol) fn only_unfinished_writes_are_unacked(&self, rx: &Rx) -> bool {
        let (start, end) = self.mid_write;
        end == rx.received && (1..=end.wrapping_sub(start)).contains(&end.wrapping_sub(rx.ack_sent))
    }

    fn take_write(&mut self, regions: &Regions, rx: &mut Rx, flags: u8, body: Span<'_>) -> Result<(), BadFrame> {
        let (Range { handle, offset, left, op }, data) = wire::parse(body)?;
        let (offset, left, len) = (offset.get(), left.get(), data.len() as u64);
        if len > left {
            return Err(BadFrame("more RMA data than its range holds"));
        }
        if len < left {
            let start = if self.mid_write.1 == rx.received { self.mid_write.0 } else { rx.received };
            self.mid_write = (start, rx.received.wrapping_add(cost(0)));
        }
        self.write_refused &= flags & flag::FIRST == 0;
        if self.write_refused {
            return Ok(());
        }
        // Each frame is checked for all that remains, so a bad range changes nothing.
        let stored = regions.check(&handle, self.connection, Direction::Write).and_then(|view| {
            view.check_ranges([Extent { offset, len: left }].into_iter())?;
            let ranges = view.locate([Extent { offset, len }].into_iter());
            store(&mut self.landings, view.memory, ranges, Some(data), Caching::Usual)
        });
        match stored {
            Ok(()) => self.end_part_of_write(rx, op, len == left),
            Err(fault) => self.refuse_write(rx, op, fault),
        }
        Ok(())
    }

    /// Does the next piece of the oldest reply.
    pub(in crate::protocol) fn advance_reply(&mut self, hub: &mut Hub, out: &mut Outlet<'_>) -> Step {
        // It is off the queue while its last frame goes, so that the frame acks it.
        let Some(OwedReply { position, mut reply }) = out.rx.replies.pop_front() else { return Step::Stalled };
        let finished = |sent: bool| Ok((if sent { Step::Advanced } else { Step::Stalled }, sent));
        let outcome = match &mut reply {
            Reply::Handshake(header, body) => finished(out.link.send(out.channel, *header, &[body[..].into()])),
            Reply::Frame { kind, flags, body } => finished(out.emit_unsequenced(*kind, *flags, body)),
            Reply::Refuse { op, fault } => {
                finished(out.emit_unsequenced(kind::ANSWER, wire::encode(&wire::FAULTS, Some(*fault)), op.as_bytes()))
            }
            Reply::Grant(handle) => finished(self.send_grant(hub, out, handle)),
            Reply::Landing { op, is_last } => self.await_landing(out.rx, *is_last).map_err(|fault| (*op, fault)),
            Reply::Read(_) | Reply::Fetch(_) if *out.allowance == 0 => finished(false),
            Reply::Read(reading) => self.serve_read(hub, out, position, reading).map_err(|fault| (reading.op, fault)),
            Reply::Fetch(fetch) => self.serve_fetch(hub, out, fetch).map_err(|fault| (fetch.range.op, fault)),
        };
        let (step, done) = outcome.unwrap_or_else(|(op, fault)| {
            reply = self.refuse(op, fault);
            (Step::Advanced, false)
        });
        if done {
            out.rx.replies_sent += 1;
        } else {
            out.rx.replies.push_front(OwedReply { position, reply });
        }
        step
    }

    fn serve_fetch(&mut self, hub: &Hub, out: &mut Outlet<'_>, fetch: &mut Fetch) -> Result<(Step, bool), RmaFault> {
        let range = &mut fetch.range;
        let view = hub.regions.check(&range.handle, self.connection, Direction::Write)?;
        view.check_ranges([Extent { offset: range.offset.get(), len: range.left.get() }].into_iter())?;
        let len = fetch.len.get().min(range.left.get()) as usize;
        // Only a link that finishes a transfer within the call offers to fetch.
        let local = view.whole().filter(|_| len != 0 && self.offered_fetch).ok_or(RmaFault::Transfer)?;
        let transfer = Transfer {
            direction: Direction::Read,
            local,
            local_offset: range.offset.get() as usize,
            words: fetch.source.map(U64::get),
            remote_offset: fetch.source_offset.get(),
            len,
            scattered: None,
            caching: Caching::Usual,
            tag: 0,
        };
        let Moved::Done(moved) = out.link.transfer(out.channel, transfer) else { return Err(RmaFault::Transfer) };
        range.offset += moved as u64;
        range.left -= moved as u64;
        fetch.len -= moved as u64;
        fetch.source_offset.set(fetch.source_offset.get().wrapping_add(moved as u64));
        self.count_served(range.left == 0);
        if fetch.len == 0 {
            out.rx.owe_signal(0);
        }
        out.spend(moved, 1);
        Ok((Step::Advanced, fetch.len == 0))
    }

    fn send_grant(&mut self, hub: &mut Hub, out: &mut Outlet<'_>, handle: &RawHandle) -> bool {
        let mut granted = Granted { handle: *handle, words: [U64::ZERO; 4], access: 0 };
        let mut flags = 0;
        if let Some(view) = hub.regions.view(handle, self.connection) {
            flags = flag::KNOWN;
            granted.access = wire::encode(&wire::ACCESSES, view.access());
            // A peer that copies by itself could be frozen in mid-copy, and finish after a window was revoked.
            if let Some(grant) = view.whole().and_then(|memory| out.link.grant(out.channel, memory)) {
                granted.words = grant.words.map(U64::new);
                flags |= flag::DIRECT;
                flags |= if grant.read_only { flag::READ_ONLY } else { 0 };
                flags |= if grant.fetches { flag::FETCHES } else { 0 };
                self.offered_fetch |= grant.fetches;
            }
            hub.regions.add_grantee(handle, self.connection);
        }
        out.emit_unsequenced(kind::GRANT, flags, granted.as_bytes())
    }

    /// Sends the next frame of a read that came at `position`. Returns also whether that was the last.
    fn serve_read(
        &mut self,
        hub: &Hub,
        out: &mut Outlet<'_>,
        position: u32,
        reading: &mut Reading,
    ) -> Result<(Step, bool), RmaFault> {
        let view = hub.regions.check(&reading.handle, self.connection, Direction::Read)?;
        if !reading.has_begun {
            view.check_ranges(reading.ranges.iter())?;
        }
        let (kind, front, limit) = match (reading.is_list, reading.has_begun) {
            (true, true) => ((kind::EXTRA, extra::ANSWERED), &[][..], out.traits.data_chunk),
            (true, false) => ((kind::ANSWER, 0), reading.op.as_bytes(), 0),
            (false, _) => ((kind::ANSWER, 0), reading.op.as_bytes(), out.traits.chunk),
        };
        let (head, limit) = (out.rx.replies_sent, reading.ranges.left().min(limit as u64));
        let outflow = view.memory.gpu().map(|_| self.fetch(&hub.regions, out.rx, reading));
        let mut emit = |lent: Lent<'_>, len: u64| {
            // A data frame's ack is taken before its bytes are, so one more frame must ack a list.
            let holds_ack = len != reading.ranges.left() || reading.is_list;
            if holds_ack {
                out.rx.replies.push_front(OwedReply { position, reply: Reply::Grant(reading.handle) });
            }
            let sent = out.emit_lent(kind, front, lent, 0);
            if holds_ack {
                out.rx.replies.pop_front();
            }
            sent
        };
        let sent = if let Some(outflow) = outflow.filter(|_| limit != 0) {
            outflow.send(head, limit, emit).map_err(|_| RmaFault::Transfer)?
        } else {
            let (ranges, mut parts) = (view.locate(up_to(reading.ranges.iter(), limit)), Spans::new());
            let len = view.memory.gather(ranges, &mut parts).ok_or(RmaFault::Handle)? as u64;
            // A frozen reader, on whom no timeout of ours runs, must not keep the region alive.
            emit(Lent { memory: view.memory, parts: &parts, until_arrival: false }, len).then_some(len)
        };
        let Some(len) = sent else { return Ok((Step::Stalled, false)) };
        let is_done = len == reading.ranges.left();
        if is_done && reading.is_list {
            out.rx.owe_signal(0);
        }
        reading.ranges.advance(len);
        (reading.has_begun, self.peer_took_data) = (true, true);
        self.count_served(is_done && reading.is_last);
        Ok((Step::Advanced, is_done))
    }
}
