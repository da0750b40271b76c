//! What we do for the peer: its RMA on our regions, and the other frames that we owe it.

mod copies;

use smallvec::SmallVec;
use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::handle::RawHandle;
use super::regions::{Regions, View};
use crate::error::RmaFault;
use crate::link::{Header, Token, Transfer, TransferStatus, ZeroCopyBody};
use crate::memory::{Caching, Destinations, Direction, Extent, Extents, Memory, Span, Spans, up_to};
use crate::protocol::ids::ConnId;
use crate::protocol::receive::receiver::{OwedReply, Reading, Receiver, Reply};
use crate::protocol::rma::staging::from_gpu::FromGpu;
use crate::protocol::rma::staging::pending_writes::PendingGpuWrites;
use crate::protocol::send::writer::{FrameWriter, Step};
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{self, BadFrame, Fetch, Granted, RangeList, RmaCounts, WireRange, cost, flag, kind};

/// A write this long is acked at once, although more keeps coming.
const PROMPT_ACK: u64 = 256 << 10;

/// A list whose bytes are arriving.
struct Writing {
    list: RangeList,
    is_last: bool,
    ranges: Extents,
    len: u64,
}

pub(crate) struct Target {
    connection: ConnId,
    /// The peer's latest write was refused.
    pub(crate) write_refused: bool,
    writing: Option<Writing>,
    offered_fetch: bool,
    /// Made when the peer first writes, or reads, a GPU's memory by frames.
    landings: Option<Box<PendingGpuWrites>>,
    outflow: Option<Box<FromGpu>>,
    pub(crate) served: u64,
    pub(crate) refused: u64,
    /// The peer's number for the last RMA that was counted as refused. Several of its frames may be.
    last_refused: Option<U64>,
    /// Since the last tick the link has taken more of the answer to a read, which it goes on doing only for a live peer.
    pub(crate) peer_took_data: bool,
}

fn parse_list(body: Span<'_>) -> Result<(RangeList, Extents), BadFrame> {
    let (list, mut rest) = wire::parse::<RangeList>(body)?;
    let (mut ranges, mut total) = (SmallVec::<[Extent; 1]>::with_capacity(rest.len() / size_of::<WireRange>()), 0u64);
    while rest.len() != 0 {
        let piece: WireRange;
        (piece, rest) = wire::parse(rest)?;
        total = total.checked_add(piece.len.get()).ok_or(BadFrame("ranges that are longer than any memory"))?;
        ranges.push(Extent { offset: piece.offset.get(), len: piece.len.get() });
    }
    // The usual single range needs no allocation.
    Ok(match ranges[..] {
        [Extent { offset, len }] => (list, Extents::one(offset, len)),
        _ => (list, Extents::merged(ranges.into_iter())),
    })
}

/// What a list needs of a region: its ranges, and the length that it names.
fn needed(ranges: &Extents, least_len: u64) -> impl Iterator<Item = Extent> {
    ranges.iter().chain([Extent { offset: 0, len: least_len }])
}

/// Puts a write's bytes into a region, or on their way there. They are in their places, unless they are given.
fn store(
    landings: &mut Option<Box<PendingGpuWrites>>,
    memory: &Memory,
    ranges: impl Iterator<Item = Extent>,
    data: Option<Span<'_>>,
    caching: Caching,
) -> Result<(), RmaFault> {
    match memory.gpu() {
        Some(_) => {
            landings.get_or_insert_default().inflow.take(memory, ranges, data).then_some(()).ok_or(RmaFault::Transfer)
        }
        None if data.is_none_or(|data| memory.store(ranges, data, caching)) => Ok(()),
        None => Err(memory.fault(RmaFault::Handle)),
    }
}

impl Target {
    pub(crate) fn new(connection: ConnId) -> Self {
        Self {
            connection,
            write_refused: false,
            writing: None,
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
    pub(crate) fn take_request(
        &mut self,
        state: &mut EndpointState,
        receiver: &mut Receiver,
        header: Header,
        body: Span<'_>,
    ) -> Result<(), BadFrame> {
        let (reply, cost) = match header.kind() {
            kind::WRITE => return self.take_write(state, receiver, header.flags(), body),
            kind::READ => {
                let (RangeList { handle, op, least_len }, ranges) = parse_list(body)?;
                let (least_len, is_last) = (least_len.get(), header.flags() & flag::LAST != 0);
                (Reply::Read(Reading { handle, op, ranges, least_len, is_last, has_begun: false }), cost(body.len()))
            }
            kind::FETCH => (Reply::Fetch(wire::parse(body)?.0), cost(0)),
            _ => (Reply::Grant(wire::parse(body)?.0), cost(0)),
        };
        receiver.owe(reply);
        receiver.advance(state, self.token(), cost)
    }

    fn take_write(
        &mut self,
        state: &mut EndpointState,
        receiver: &mut Receiver,
        flags: u8,
        body: Span<'_>,
    ) -> Result<(), BadFrame> {
        let (list, ranges) = parse_list(body)?;
        // Only a list that ends is counted against the window, so nothing else would bound the refusals that we owe.
        if self.writing.is_some() && ranges.left() != 0 {
            return Err(BadFrame("a list of ranges before the bytes of the last"));
        }
        self.write_refused &= flags & flag::FIRST == 0;
        let view = state.regions.check(&list.handle, self.connection, Direction::Write);
        if let Err(fault) = view.and_then(|view| view.check_ranges(needed(&ranges, list.least_len.get()))) {
            self.refuse_write(receiver, list.op, fault);
        }
        self.writing = Some(Writing { list, is_last: flags & flag::LAST != 0, len: ranges.left(), ranges });
        self.take_written(state, receiver, 0, None)
    }

    /// Where up to `len` of the next bytes of the peer's list belong. The handle may have gone stale since the last.
    pub(crate) fn destinations<'a>(
        &'a mut self,
        regions: &'a Regions,
        receiver: &mut Receiver,
        len: usize,
    ) -> Destinations<'a> {
        let (Some(view), Some(writing)) = (self.view_of_list(regions, receiver), &self.writing) else {
            return Destinations::new();
        };
        let ranges = view.locate(up_to(writing.ranges.iter(), len as u64));
        match view.memory.gpu() {
            Some(_) => self.landings.get_or_insert_default().inflow.place(view.memory, ranges).into_iter().collect(),
            None => view.memory.destinations(ranges).unwrap_or_default(),
        }
    }

    /// What the arriving list may write. Refuses it if that is nothing.
    fn view_of_list<'a>(&mut self, regions: &'a Regions, receiver: &mut Receiver) -> Option<View<'a>> {
        let RangeList { handle, op, .. } = self.writing.as_ref().filter(|_| !self.write_refused)?.list;
        let view = regions.check(&handle, self.connection, Direction::Write);
        view.inspect_err(|&fault| self.refuse_write(receiver, op, fault)).ok()
    }

    /// This many more bytes of the peer's list have come. They are in their places, unless they are given.
    pub(crate) fn take_written(
        &mut self,
        state: &mut EndpointState,
        receiver: &mut Receiver,
        len: usize,
        data: Option<Span<'_>>,
    ) -> Result<(), BadFrame> {
        if (data.is_some() || self.landings.is_some())
            && let (Some(view), Some(writing)) = (self.view_of_list(&state.regions, receiver), &self.writing)
        {
            let (ranges, op) = (view.locate(up_to(writing.ranges.iter(), len as u64)), writing.list.op);
            if let Err(fault) = store(&mut self.landings, view.memory, ranges, data, Caching::of_transfer(writing.len))
            {
                self.refuse_write(receiver, op, fault);
            }
        }
        let writing = self.writing.as_mut().filter(|writing| writing.ranges.left() >= len as u64);
        writing.ok_or(BadFrame("more RMA data than its ranges hold"))?.ranges.advance(len as u64);
        let Some(written) = self.writing.take_if(|writing| writing.ranges.left() == 0) else { return Ok(()) };
        self.end_part_of_write(receiver, written.list.op, written.is_last && !self.write_refused);
        if written.len >= PROMPT_ACK {
            receiver.owe_signal(0);
        }
        receiver.advance(state, self.token(), cost(0))
    }

    pub(crate) fn add(&mut self, tally: RmaCounts) {
        self.served = self.served.wrapping_add(tally.served.get().into());
        self.refused = self.refused.wrapping_add(tally.refused.get().into());
    }

    fn refuse(&mut self, op: U64, fault: RmaFault) -> Reply {
        let is_new = self.last_refused.replace(op) != Some(op);
        self.refused = self.refused.wrapping_add(u64::from(is_new && fault != RmaFault::Transfer));
        Reply::Refuse { op, fault }
    }

    /// Passes over the rest of a write.
    fn refuse_write(&mut self, receiver: &mut Receiver, op: U64, fault: RmaFault) {
        if !std::mem::replace(&mut self.write_refused, true) {
            self.end_part_of_write(receiver, op, false);
            receiver.owe(self.refuse(op, fault));
        }
    }

    fn count_served(&mut self, is_finished: bool) {
        self.served = self.served.wrapping_add(is_finished.into());
    }

    /// Does the next piece of the oldest reply.
    pub(crate) fn advance_reply(&mut self, state: &mut EndpointState, out: &mut FrameWriter<'_>) -> Step {
        // It is off the queue while its last frame goes, so that the frame acks it.
        let Some(OwedReply { position, mut reply }) = out.receiver.replies.pop_front() else { return Step::Stalled };
        let finished = |sent: bool| Ok((if sent { Step::Advanced } else { Step::Stalled }, sent));
        let outcome = match &mut reply {
            Reply::Handshake(header, body) => finished(out.link.send(out.channel, *header, &[body[..].into()])),
            Reply::Frame { kind, flags, body } => finished(out.emit_unsequenced(*kind, *flags, body)),
            Reply::Refuse { op, fault } => {
                finished(out.emit_unsequenced(kind::ANSWER, wire::encode(&wire::FAULTS, Some(*fault)), op.as_bytes()))
            }
            Reply::Grant(handle) => finished(self.send_grant(state, out, handle)),
            Reply::Landing { op, is_last } => self.await_landing(out.receiver, *is_last).map_err(|fault| (*op, fault)),
            Reply::Read(_) | Reply::Fetch(_) if *out.allowance == 0 => finished(false),
            Reply::Read(reading) => self.serve_read(state, out, position, reading).map_err(|fault| (reading.op, fault)),
            Reply::Fetch(fetch) => self.serve_fetch(state, out, fetch).map_err(|fault| (fetch.op, fault)),
        };
        let (step, done) = outcome.unwrap_or_else(|(op, fault)| {
            reply = self.refuse(op, fault);
            (Step::Advanced, false)
        });
        if done {
            out.receiver.replies_sent += 1;
        } else {
            out.receiver.replies.push_front(OwedReply { position, reply });
        }
        step
    }

    fn serve_fetch(
        &mut self,
        state: &EndpointState,
        out: &mut FrameWriter<'_>,
        fetch: &mut Fetch,
    ) -> Result<(Step, bool), RmaFault> {
        let view = state.regions.check(&fetch.handle, self.connection, Direction::Write)?;
        view.check_ranges([Extent { offset: fetch.offset.get(), len: fetch.left.get() }].into_iter())?;
        let len = fetch.len.get().min(fetch.left.get()) as usize;
        // Only a link that finishes a transfer within the call offers to fetch.
        let local = view.whole().filter(|_| len != 0 && self.offered_fetch).ok_or(RmaFault::Transfer)?;
        let transfer = Transfer {
            direction: Direction::Read,
            local,
            local_offset: fetch.offset.get() as usize,
            words: fetch.source.map(U64::get),
            remote_offset: fetch.source_offset.get(),
            len,
            scattered: None,
            caching: Caching::Usual,
            tag: 0,
        };
        let TransferStatus::Done(moved) = out.link.transfer(out.channel, transfer) else {
            return Err(RmaFault::Transfer);
        };
        fetch.offset += moved as u64;
        fetch.left -= moved as u64;
        fetch.len -= moved as u64;
        fetch.source_offset.set(fetch.source_offset.get().wrapping_add(moved as u64));
        self.count_served(fetch.left == 0);
        if fetch.len == 0 {
            out.receiver.owe_signal(0);
        }
        out.spend(moved, 1);
        Ok((Step::Advanced, fetch.len == 0))
    }

    fn send_grant(&mut self, state: &mut EndpointState, out: &mut FrameWriter<'_>, handle: &RawHandle) -> bool {
        let mut granted = Granted { handle: *handle, words: [U64::ZERO; 4], access: 0 };
        let mut flags = 0;
        if let Some(view) = state.regions.view(handle, self.connection) {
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
            state.regions.add_grantee(handle, self.connection);
        }
        out.emit_unsequenced(kind::GRANT, flags, granted.as_bytes())
    }

    /// Sends the next frame of a read that came at `position`. Returns also whether that was the last.
    fn serve_read(
        &mut self,
        state: &EndpointState,
        out: &mut FrameWriter<'_>,
        position: u32,
        reading: &mut Reading,
    ) -> Result<(Step, bool), RmaFault> {
        let view = state.regions.check(&reading.handle, self.connection, Direction::Read)?;
        let (head, limit) = (out.receiver.replies_sent, reading.ranges.left().min(out.capabilities.chunk as u64));
        if !reading.has_begun {
            view.check_ranges(needed(&reading.ranges, reading.least_len))?;
        }
        let outflow = view.memory.gpu().map(|_| self.fetch(&state.regions, out.receiver, reading));
        // A frame's ack is taken before its bytes are, so these frames stop short of the request, and one more acks it.
        out.receiver.replies.push_front(OwedReply { position, reply: Reply::Grant(reading.handle) });
        let mut emit = |lent: ZeroCopyBody<'_>, _| out.emit_data(kind::READ_DATA, lent, 0);
        let sent = if !reading.has_begun {
            Ok(out.emit_unsequenced(kind::ANSWER, 0, reading.op.as_bytes()).then_some(0))
        } else if let Some(outflow) = outflow {
            outflow.send(head, limit, emit).map_err(|_| RmaFault::Transfer)
        } else {
            let (ranges, mut parts) = (view.locate(up_to(reading.ranges.iter(), limit)), Spans::new());
            let len = view.memory.gather(ranges, &mut parts).ok_or_else(|| view.memory.fault(RmaFault::Handle));
            let len = len.map(|len| len as u64);
            // A frozen reader, on whom no timeout of ours runs, must not keep the region alive.
            len.map(|len| {
                emit(ZeroCopyBody { memory: view.memory, parts: &parts, until_arrival: false }, len).then_some(len)
            })
        };
        out.receiver.replies.pop_front();
        let Some(len) = sent? else { return Ok((Step::Stalled, false)) };
        let is_done = len == reading.ranges.left();
        if is_done {
            out.receiver.owe_signal(0);
        }
        reading.ranges.advance(len);
        (reading.has_begun, self.peer_took_data) = (true, true);
        self.count_served(is_done && reading.is_last);
        Ok((Step::Advanced, is_done))
    }
}
