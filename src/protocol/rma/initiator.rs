//! Our own RMA: choosing how its bytes move, fences, and its failures.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::handle::{RawHandle, RemoteHandle};
use crate::error::RmaFault;
use crate::link::{Grant, Header, Moved, Transfer};
use crate::memory::{Access, Direction, Memory, Span};
use crate::protocol::hub::Hub;
use crate::protocol::names::{Fault, Recipient};
use crate::protocol::outlet::{Outlet, Step};
use crate::protocol::tx::{Awaits, Tx};
use crate::protocol::wire::{self, BadFrame, Fetch, Granted, Range, Tally, cost, flag, kind, reached};

/// The most in one `FETCH`, so that acks show the peer's progress through a long write.
const FETCH_LEN: usize = 16 << 20;

/// An RMA as the caller gave it. The local range is checked.
pub(crate) struct RmaRequest<'a> {
    pub(crate) direction: Direction,
    pub(crate) local: &'a Arc<Memory>,
    pub(crate) local_offset: usize,
    pub(crate) remote: RemoteHandle,
    pub(crate) remote_offset: u64,
    pub(crate) len: usize,
    pub(crate) message: Option<&'a [u8]>,
    pub(crate) fence: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    Frames,
    /// The peer copies from the memory that these words name.
    Fetch([u64; 4]),
    /// Our link reaches the memory that these words name.
    Direct([u64; 4]),
}

/// An unfinished RMA.
struct ActiveRma {
    op: u64,
    direction: Direction,
    local: Arc<Memory>,
    local_offset: usize,
    remote: RawHandle,
    remote_offset: u64,
    len: usize,
    /// If fenced: the failures that the program had learnt of by the call. Any other fails this one.
    fence: Option<u64>,
    method: Option<Method>,
    /// Bytes handed to the link, or asked of the peer.
    issued: usize,
    /// Bytes that a `READ` frame asked for and that have yet to come.
    expected: usize,
}

#[derive(Default)]
pub(in crate::protocol) struct Initiator {
    active: VecDeque<ActiveRma>,
    /// What the peer said of its regions. It revokes each when the region goes.
    grants: HashMap<RawHandle, (Access, Option<Grant>)>,
    resolving: Option<RawHandle>,
    /// A handle that the peer has just said it does not know.
    unknown: Option<RawHandle>,
    revoked: Vec<[u64; 4]>,
    /// The position after our latest RMA frame, until that is acked.
    unacked: Option<u32>,
    /// Transfers that the link has started and not finished.
    pub(in crate::protocol) transfers: usize,
    latest: Option<(Direction, std::mem::Discriminant<Method>)>,
    failures: u64,
    pub(in crate::protocol) unreported_failures: u64,
    /// A silent RMA has failed since the last fenced one. Whoever started it may never see its event.
    silent_failure: bool,
    pub(in crate::protocol) bytes_written: u64,
    pub(in crate::protocol) bytes_read: u64,
    /// What the peer has yet to hear: the RMAs served and refused without it, and that a long answer keeps coming.
    untold: (u32, u32),
    is_reading: bool,
}

impl Initiator {
    /// Whether all RMA that has started has also completed at the peer.
    pub(in crate::protocol) fn is_idle(&self) -> bool {
        self.unacked.is_none() && self.transfers == 0
    }

    #[inline(always)]
    pub(in crate::protocol) fn take_ack(&mut self, ack: u32) {
        if self.unacked.is_some_and(|end| reached(ack, end)) {
            self.unacked = None;
        }
    }

    /// The peer, whose ack stands at `acked`, will ack nothing past `last`.
    pub(in crate::protocol) fn stop_awaiting(&mut self, last: u32, acked: u32) {
        self.unacked = self.unacked.map(|end| if reached(last, end) { end } else { last });
        self.take_ack(acked);
    }

    pub(in crate::protocol) fn has_news(&self) -> bool {
        self.untold != (0, 0) || self.is_reading
    }

    /// The tally, unless it is empty, and whether a long answer has kept coming.
    pub(in crate::protocol) fn take_news(&mut self) -> (Option<Tally>, bool) {
        let (served, refused) = std::mem::take(&mut self.untold);
        let tally = (served | refused != 0).then(|| Tally { served: served.into(), refused: refused.into() });
        (tally, std::mem::take(&mut self.is_reading))
    }

    fn position(&self, op: u64) -> Option<usize> {
        self.active.binary_search_by_key(&op, |rma| rma.op).ok()
    }

    /// Takes on the RMA that is operation number `op`.
    pub(in crate::protocol) fn add(&mut self, op: u64, request: &RmaRequest<'_>) {
        self.active.push_back(ActiveRma {
            op,
            direction: request.direction,
            local: Arc::clone(request.local),
            local_offset: request.local_offset,
            remote: request.remote.0,
            remote_offset: request.remote_offset,
            len: request.len,
            fence: request.fence.then_some(self.failures - self.unreported_failures),
            method: None,
            issued: 0,
            expected: 0,
        });
    }

    /// Sends the message at the head of the backlog. A reply to it must not find an earlier transfer's `Send` event
    /// still to come, so it waits for those.
    pub(in crate::protocol) fn send_message(&self, hub: &mut Hub, out: &mut Outlet<'_>, flags: u8) -> Step {
        let waits = self.transfers != 0 && out.tx.backlog[0].message.is_some();
        if waits { Step::Stalled } else { out.send_queued_message(hub, flags) }
    }

    /// Does the next piece of the RMA at the head of the backlog.
    pub(in crate::protocol) fn advance(&mut self, hub: &mut Hub, out: &mut Outlet<'_>) -> Step {
        let op = out.tx.next_number();
        let at = self.position(op).expect("every RMA is active until it completes");
        let rma = &self.active[at];
        if out.tx.next_op().fault.is_some() {
            out.tx.pop_queued(hub);
            return Step::Advanced;
        }
        let outcome = if rma.issued == rma.len {
            self.send_completion(hub, out, at)
        } else if rma.fence.is_some() && rma.method.is_none() && !self.is_idle() {
            // Even one that is bound to fail waits, because its fence also holds back the RMA after it.
            Ok(Step::Stalled)
        } else if !rma.local.is_usable() {
            Err(RmaFault::Deregistered)
        } else if let Some(method) = rma.method {
            self.move_bytes(out, at, method)
        } else {
            self.start(out, at)
        };
        outcome.unwrap_or_else(|fault| {
            self.fail(out.tx, op, fault);
            Step::Advanced
        })
    }

    fn start(&mut self, out: &mut Outlet<'_>, at: usize) -> Result<Step, RmaFault> {
        let rma = &self.active[at];
        if rma.fence.is_some_and(|known| std::mem::take(&mut self.silent_failure) || self.failures != known) {
            return Err(RmaFault::Fenced);
        }
        if !rma.remote.contains(rma.remote_offset, rma.len as u64) {
            return Err(RmaFault::Range);
        }
        let Some(method) = self.choose_method(out, at)? else { return Ok(Step::Stalled) };
        // RMAs of one kind take effect in order by themselves. One of another kind could overtake them.
        let kind = Some((self.active[at].direction, std::mem::discriminant(&method)));
        if self.latest != kind && !self.is_idle() {
            return Ok(Step::Stalled);
        }
        self.latest = kind;
        self.active[at].method = Some(method);
        self.move_bytes(out, at, method)
    }

    /// `None` while the peer has yet to say how its region can be reached.
    fn choose_method(&mut self, out: &mut Outlet<'_>, at: usize) -> Result<Option<Method>, RmaFault> {
        let rma = &self.active[at];
        let least = if rma.remote.is_allocated() { out.traits.direct_allocated } else { out.traits.direct_registered };
        if least.is_none_or(|least| rma.len < least) || rma.remote.is_half() {
            return Ok(Some(Method::Frames));
        }
        let Some(&(access, grant)) = self.grants.get(&rma.remote) else {
            let handle = rma.remote;
            if self.unknown.take() == Some(handle) {
                return Err(RmaFault::Handle);
            }
            if self.resolving.is_none() && out.emit(kind::RESOLVE, 0, &[handle.as_bytes().into()], cost(0)) {
                self.resolving = Some(handle);
            }
            return Ok(None);
        };
        if !access.allows(rma.direction) {
            return Err(RmaFault::Access);
        }
        Ok(Some(match grant {
            Some(grant) if rma.direction == Direction::Read || !grant.read_only => Method::Direct(grant.words),
            Some(grant) if grant.fetches => {
                out.link.lend(out.channel, &rma.local).map_or(Method::Frames, Method::Fetch)
            }
            _ => Method::Frames,
        }))
    }

    fn move_bytes(&mut self, out: &mut Outlet<'_>, at: usize, method: Method) -> Result<Step, RmaFault> {
        let rma = &self.active[at];
        let (offset, left) = (rma.local_offset + rma.issued, rma.len - rma.issued);
        let range = Range {
            handle: rma.remote,
            offset: (rma.remote_offset + rma.issued as u64).into(),
            left: (left as u64).into(),
            op: rma.op.into(),
        };
        let (issued, copied) = match (method, rma.direction) {
            _ if *out.allowance == 0 => return Ok(Step::Stalled),
            (Method::Direct(words), _) => return self.transfer(out, at, words),
            _ if !out.tx.fits(cost(0)) => return Ok(Step::Stalled),
            (Method::Fetch(words), _) => {
                let len = left.min(FETCH_LEN);
                let (source, source_offset) = (words.map(U64::new), (offset as u64).into());
                let fetch = Fetch { range, len: (len as u64).into(), source, source_offset };
                (out.emit(kind::FETCH, 0, &[fetch.as_bytes().into()], cost(0)).then_some(len), 0)
            }
            (Method::Frames, Direction::Read) => {
                let sent = out.emit(kind::READ, 0, &[range.as_bytes().into()], cost(0));
                self.active[at].expected = if sent { left } else { 0 };
                (sent.then_some(left), 0)
            }
            (Method::Frames, Direction::Write) => {
                let (local, len) = (Arc::clone(&rma.local), left.min(out.traits.chunk));
                let data = local.piece(offset, len).ok_or(RmaFault::Deregistered)?;
                let flags = if rma.issued == 0 { flag::FIRST } else { 0 };
                let header = Header::new(kind::WRITE, flags, size_of::<Range>() + len, out.rx.ackable());
                let sent = out.link.send_piece(out.channel, header, range.as_bytes(), data);
                (sent.then(|| out.emitted(header, cost(0))).map(|()| len), len)
            }
        };
        let Some(issued) = issued else { return Ok(Step::Stalled) };
        self.active[at].issued += issued;
        self.unacked = Some(out.tx.sent);
        out.tx.await_ack();
        out.spend(copied);
        Ok(Step::Advanced)
    }

    fn transfer(&mut self, out: &mut Outlet<'_>, at: usize, words: [u64; 4]) -> Result<Step, RmaFault> {
        let rma = &mut self.active[at];
        if out.tx.next_op().awaits == Awaits::Transfer {
            return Ok(Step::Stalled);
        }
        // A transfer in several pieces may outlive its grant.
        if rma.issued != 0 && !self.grants.contains_key(&rma.remote) {
            return Err(RmaFault::Handle);
        }
        let left = rma.len - rma.issued;
        let transfer = Transfer {
            direction: rma.direction,
            local: &rma.local,
            local_offset: rma.local_offset + rma.issued,
            words,
            remote_offset: rma.remote_offset + rma.issued as u64,
            len: left,
            tag: rma.op as u32,
        };
        match out.link.transfer(out.channel, transfer) {
            Moved::Done(len) => {
                rma.issued += len;
                out.spend(len);
            }
            Moved::Started(len) => {
                rma.issued += len;
                out.tx.next_op().awaits = Awaits::Transfer;
                self.transfers += 1;
            }
            Moved::Later => return Ok(Step::Stalled),
            Moved::Stale => return Err(RmaFault::Handle),
            Moved::Unsupported => {
                tracing::debug!("the link cannot reach a region, so its RMA goes as frames");
                self.grants.entry(rma.remote).and_modify(|(_, grant)| *grant = None);
                (rma.method, rma.issued, rma.fence) = (None, 0, None);
            }
        }
        Ok(Step::Advanced)
    }

    /// All bytes are issued. Sends the completion message, once it is sure not to tell of a failed RMA.
    fn send_completion(&mut self, hub: &mut Hub, out: &mut Outlet<'_>, at: usize) -> Result<Step, RmaFault> {
        let rma = &self.active[at];
        if out.tx.backlog[0].message.is_none()
            || (rma.method, rma.direction) == (Some(Method::Frames), Direction::Write)
        {
            return Ok(self.send_message(hub, out, flag::IF_WRITTEN));
        }
        match self.is_idle() {
            false => Ok(Step::Stalled),
            true if rma.expected != 0 => Err(RmaFault::Transfer),
            true => Ok(self.send_message(hub, out, 0)),
        }
    }

    fn fail(&mut self, tx: &mut Tx, op: u64, fault: RmaFault) {
        // The link may read a write's own bytes until its frames have arrived, which their ack shows.
        let lent = self.position(op).map(|at| &self.active[at]).is_some_and(|rma| {
            (rma.method, rma.direction) == (Some(Method::Frames), Direction::Write) && !rma.local.is_borrowed()
        });
        let Some(op) = tx.ops.get_mut(op).filter(|op| op.is_rma && op.fault.is_none()) else { return };
        op.fault = Some(Fault::Rma(fault));
        if op.awaits == Awaits::Ack && !lent {
            op.awaits = Awaits::Nothing;
        }
        // Were a failed fence to count, no silent fenced RMA could ever succeed again.
        self.silent_failure |= op.to == Recipient::Silent && fault != RmaFault::Fenced;
        self.failures += 1;
        self.unreported_failures += 1;
        tracing::debug!(%fault, "RMA failed");
    }

    /// The first operation is an RMA, and is about to complete.
    pub(in crate::protocol) fn release_first(&mut self, hub: &mut Hub, tx: &mut Tx) {
        let Some(rma) = self.active.pop_front() else { return };
        if rma.expected != 0 {
            self.fail(tx, rma.op, RmaFault::Transfer);
        }
        hub.regions.release(&rma.local);
        let is_unseen = matches!(rma.method, None | Some(Method::Direct(_)));
        match tx.ops.front().and_then(|op| op.fault) {
            None => {
                let total =
                    if rma.direction == Direction::Read { &mut self.bytes_read } else { &mut self.bytes_written };
                *total = total.wrapping_add(rma.len as u64);
                self.untold.0 = self.untold.0.saturating_add(is_unseen.into());
            }
            Some(Fault::Rma(RmaFault::Handle | RmaFault::Access | RmaFault::Range)) => {
                self.untold.1 = self.untold.1.saturating_add(is_unseen.into());
            }
            Some(_) => {}
        }
    }

    /// Fails the reads that borrowed memory can no longer take, and returns how many operations use `memory`.
    /// A write that is all issued is left to finish: only the peer knows whether it took the bytes in time.
    pub(in crate::protocol) fn note_deregistered(&mut self, tx: &mut Tx, memory: &Arc<Memory>) -> usize {
        let mut users = 0;
        for at in 0..self.active.len() {
            let rma = &self.active[at];
            if Arc::ptr_eq(&rma.local, memory) {
                users += 1;
                if rma.expected != 0 && !memory.is_usable() {
                    self.fail(tx, rma.op, RmaFault::Deregistered);
                }
            }
        }
        users
    }

    pub(in crate::protocol) fn take_answer(&mut self, tx: &mut Tx, code: u8, body: Span<'_>) -> Result<(), BadFrame> {
        let (op, data) = wire::parse::<U64>(body)?;
        let fault = wire::decode(&wire::FAULTS, code)?;
        tx.progressed = true;
        // An operation that failed at our end may be long gone.
        let Some(at) = self.position(op.get()) else { return Ok(()) };
        let rma = &mut self.active[at];
        if rma.issued == 0 || data.len() > rma.expected {
            return Err(BadFrame("an answer to something never asked"));
        }
        if let Some(fault) = fault {
            let fault = if rma.local.is_usable() { fault } else { RmaFault::Deregistered };
            self.fail(tx, op.get(), fault);
        } else if rma.local.store(rma.local_offset + rma.len - rma.expected, data) {
            rma.expected -= data.len();
            self.is_reading = true;
        }
        Ok(())
    }

    pub(in crate::protocol) fn take_transfer(&mut self, tx: &mut Tx, tag: u32, success: bool) {
        let number = tx.ops.numbers().start + u64::from(tag.wrapping_sub(tx.ops.numbers().start as u32));
        let Some(op) = tx.ops.get_mut(number).filter(|op| op.awaits == Awaits::Transfer) else { return };
        op.awaits = Awaits::Nothing;
        self.transfers -= 1;
        tx.progressed = true;
        if !success {
            let usable = self.position(number).is_none_or(|at| self.active[at].local.is_usable());
            self.fail(tx, number, if usable { RmaFault::Transfer } else { RmaFault::Deregistered });
        }
    }

    pub(in crate::protocol) fn take_grant(&mut self, flags: u8, granted: Granted) -> Result<(), BadFrame> {
        if self.resolving.take() != Some(granted.handle) {
            return Err(BadFrame("a grant never asked for"));
        }
        let has = |bit: u8| flags & bit != 0;
        if has(flag::KNOWN) {
            let words = granted.words.map(U64::get);
            let grant = Grant { words, read_only: has(flag::READ_ONLY), fetches: has(flag::FETCHES) };
            let access = wire::decode(&wire::ACCESSES, granted.access)?;
            self.grants.insert(granted.handle, (access, has(flag::DIRECT).then_some(grant)));
        } else {
            self.unknown = Some(granted.handle);
        }
        Ok(())
    }

    pub(in crate::protocol) fn take_revoke(&mut self, handle: RawHandle) {
        if let Some((_, Some(grant))) = self.grants.remove(&handle) {
            self.revoked.push(grant.words);
        }
    }

    pub(in crate::protocol) fn forget_revoked(&mut self, out: &mut Outlet<'_>) {
        while let Some(words) = self.revoked.pop() {
            out.link.forget(out.channel, words);
        }
    }
}
