//! Our own RMA: choosing how its bytes move, fences, and its failures.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::conn::{Awaits, Conn};
use super::handle::{RawHandle, RemoteHandle};
use super::hub::{Fault, Hub, Id, Report};
use super::send::{SLICE, Step};
use super::wire::{self, BadFrame, Fetch, Granted, Range, cost, flag, kind, reached};
use super::{Attribute, Protocol, find};
use crate::error::{Error, Result, RmaFault};
use crate::link::{Access, Direction, Grant, Header, Link, Memory, Moved, Span, Transfer};

/// The most in one `FETCH`, so that acks show the peer's progress through a long write.
const FETCH_LEN: usize = 16 << 20;

/// An RMA as the caller gave it. The local range is checked.
pub(crate) struct Order<'a> {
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
struct Job {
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
pub(super) struct Initiator {
    jobs: VecDeque<Job>,
    /// What the peer said of its regions. It revokes each when the region goes.
    grants: HashMap<RawHandle, (Access, Option<Grant>)>,
    resolving: Option<RawHandle>,
    /// A handle that the peer has just said it does not know.
    unknown: Option<RawHandle>,
    revoked: Vec<[u64; 4]>,
    /// The position after our latest RMA frame, until that is acked.
    unacked: Option<u32>,
    /// Transfers that the link has started and not finished.
    pub(super) transfers: usize,
    latest: Option<(Direction, std::mem::Discriminant<Method>)>,
    failures: u64,
    pub(super) unreported_failures: u64,
}

impl Initiator {
    /// Whether all RMA that has started has also completed at the peer.
    pub(super) fn is_idle(&self) -> bool {
        self.unacked.is_none() && self.transfers == 0
    }

    #[inline(always)]
    pub(super) fn take_ack(&mut self, ack: u32) {
        if self.unacked.is_some_and(|end| reached(ack, end)) {
            self.unacked = None;
        }
    }

    /// The peer, whose ack stands at `acked`, will ack nothing past `last`.
    pub(super) fn stop_awaiting(&mut self, last: u32, acked: u32) {
        self.unacked = self.unacked.map(|end| if reached(last, end) { end } else { last });
        self.take_ack(acked);
    }

    fn position(&self, op: u64) -> Option<usize> {
        self.jobs.binary_search_by_key(&op, |job| job.op).ok()
    }
}

impl<L: Link> Protocol<L> {
    pub(crate) fn rma(&mut self, id: Id, order: &Order<'_>, report: Report) -> Result<()> {
        if find(&mut self.core.conns, id).is_some_and(|conn| conn.peer.attribute == Attribute::Unreliable) {
            return Err(Error::invalid("RMA needs a reliable connection"));
        }
        let (conn, hub, link) = self.admit(id, order.message.map_or(0, <[u8]>::len), report)?;
        conn.rma.jobs.push_back(Job {
            op: conn.first_op + conn.ops.len() as u64,
            direction: order.direction,
            local: Arc::clone(order.local),
            local_offset: order.local_offset,
            remote: order.remote.0,
            remote_offset: order.remote_offset,
            len: order.len,
            fence: order.fence.then_some(conn.rma.failures - conn.rma.unreported_failures),
            method: None,
            issued: 0,
            expected: 0,
        });
        let total = match order.direction {
            Direction::Read => &mut conn.counters.bytes_read,
            Direction::Write => &mut conn.counters.bytes_written,
        };
        *total = total.wrapping_add(order.len as u64);
        let message = order.message.map(|message| hub.pool.copy(message.into()));
        conn.enqueue(hub, link, report, message, true);
        Ok(())
    }
}

impl Conn {
    /// Does the next piece of the RMA at the head of the backlog.
    pub(super) fn advance_rma(&mut self, hub: &mut Hub, link: &mut impl Link) -> Step {
        let op = self.next_op();
        let at = self.rma.position(op).expect("every RMA has a job until it completes");
        let job = &self.rma.jobs[at];
        if self.ops[(op - self.first_op) as usize].fault.is_some() {
            self.pop_work(hub);
            return Step::Moved(0);
        }
        let outcome = if job.issued == job.len {
            self.send_completion(hub, link, at)
        } else if job.fence.is_some() && job.method.is_none() && !self.rma.is_idle() {
            // Even one that is bound to fail waits, because its fence also holds back the RMA after it.
            Ok(Step::Stalled)
        } else if !job.local.is_usable() {
            Err(RmaFault::Deregistered)
        } else if let Some(method) = job.method {
            self.move_bytes(link, at, method)
        } else {
            self.start(link, at)
        };
        outcome.unwrap_or_else(|fault| {
            self.fail_rma(op, fault);
            Step::Moved(0)
        })
    }

    fn start(&mut self, link: &mut impl Link, at: usize) -> Result<Step, RmaFault> {
        let job = &self.rma.jobs[at];
        if job.fence.is_some_and(|known_failures| self.rma.failures != known_failures) {
            return Err(RmaFault::Fenced);
        }
        if !job.remote.contains(job.remote_offset, job.len as u64) {
            return Err(RmaFault::Range);
        }
        let Some(method) = self.choose_method(link, at)? else { return Ok(Step::Stalled) };
        // RMAs of one kind take effect in order by themselves. One of another kind could overtake them.
        let kind = Some((self.rma.jobs[at].direction, std::mem::discriminant(&method)));
        if self.rma.latest != kind && !self.rma.is_idle() {
            return Ok(Step::Stalled);
        }
        self.rma.latest = kind;
        self.rma.jobs[at].method = Some(method);
        self.move_bytes(link, at, method)
    }

    /// `None` while the peer has yet to say how its region can be reached.
    fn choose_method(&mut self, link: &mut impl Link, at: usize) -> Result<Option<Method>, RmaFault> {
        let job = &self.rma.jobs[at];
        let least =
            if job.remote.is_allocated() { self.traits.direct_allocated } else { self.traits.direct_registered };
        if least.is_none_or(|least| job.len < least) || job.remote.is_half() {
            return Ok(Some(Method::Frames));
        }
        let Some(&(access, grant)) = self.rma.grants.get(&job.remote) else {
            let handle = job.remote;
            if self.rma.unknown.take() == Some(handle) {
                return Err(RmaFault::Handle);
            }
            if self.rma.resolving.is_none()
                && self.fits(cost(0))
                && self.emit(link, kind::RESOLVE, 0, wire::body(handle.as_bytes()), cost(0))
            {
                self.rma.resolving = Some(handle);
            }
            return Ok(None);
        };
        if !access.allows(job.direction) {
            return Err(RmaFault::Access);
        }
        Ok(Some(match grant {
            Some(grant) if job.direction == Direction::Read || !grant.read_only => Method::Direct(grant.words),
            Some(grant) if grant.fetches => link.lend(self.channel, &job.local).map_or(Method::Frames, Method::Fetch),
            _ => Method::Frames,
        }))
    }

    fn move_bytes(&mut self, link: &mut impl Link, at: usize, method: Method) -> Result<Step, RmaFault> {
        let job = &self.rma.jobs[at];
        let (offset, left) = (job.local_offset + job.issued, job.len - job.issued);
        let range = Range {
            handle: job.remote,
            offset: (job.remote_offset + job.issued as u64).into(),
            left: (left as u64).into(),
            op: job.op.into(),
        };
        let (issued, copied) = match (method, job.direction) {
            (Method::Direct(words), _) => return self.transfer(link, at, words),
            _ if !self.fits(cost(0)) => return Ok(Step::Stalled),
            (Method::Fetch(words), _) => {
                let len = left.min(FETCH_LEN);
                let (source, source_offset) = (words.map(U64::new), (offset as u64).into());
                let fetch = Fetch { range, len: (len as u64).into(), source, source_offset };
                (self.emit(link, kind::FETCH, 0, wire::body(fetch.as_bytes()), cost(0)).then_some(len), 0)
            }
            (Method::Frames, Direction::Read) => {
                let sent = self.emit(link, kind::READ, 0, wire::body(range.as_bytes()), cost(0));
                self.rma.jobs[at].expected = if sent { left } else { 0 };
                (sent.then_some(left), 0)
            }
            (Method::Frames, Direction::Write) => {
                let (local, len) = (Arc::clone(&job.local), left.min(self.traits.chunk));
                let data = local.piece(offset, len).ok_or(RmaFault::Deregistered)?;
                let flags = if job.issued == 0 { flag::FIRST } else { 0 };
                let header = Header::new(kind::WRITE, flags, size_of::<Range>() + len, self.ackable());
                let sent = link.send_piece(self.channel, header, range.as_bytes(), data);
                (sent.then(|| self.emitted(header.ack(), cost(0))).map(|()| len), len)
            }
        };
        let Some(issued) = issued else { return Ok(Step::Stalled) };
        self.rma.jobs[at].issued += issued;
        self.rma.unacked = Some(self.sent);
        self.await_ack();
        Ok(Step::Moved(copied))
    }

    fn transfer(&mut self, link: &mut impl Link, at: usize, words: [u64; 4]) -> Result<Step, RmaFault> {
        let job = &mut self.rma.jobs[at];
        let op = &mut self.ops[(job.op - self.first_op) as usize];
        if op.awaits == Awaits::Transfer {
            return Ok(Step::Stalled);
        }
        // A transfer in several pieces may outlive its grant.
        if job.issued != 0 && !self.rma.grants.contains_key(&job.remote) {
            return Err(RmaFault::Handle);
        }
        let left = job.len - job.issued;
        let transfer = Transfer {
            direction: job.direction,
            local: &job.local,
            local_offset: job.local_offset + job.issued,
            words,
            remote_offset: job.remote_offset + job.issued as u64,
            len: left,
            tag: job.op as u32,
        };
        match link.transfer(self.channel, transfer) {
            Moved::Done(len) => {
                job.issued += len;
                self.clock.advanced = true;
                // A finished transfer must not wait for another turn just to be marked so.
                return Ok(Step::Moved(if len == left { len.min(SLICE - 1) } else { len }));
            }
            Moved::Started(len) => {
                job.issued += len;
                op.awaits = Awaits::Transfer;
                self.rma.transfers += 1;
            }
            Moved::Later => return Ok(Step::Stalled),
            Moved::Stale => return Err(RmaFault::Handle),
            Moved::Unsupported => {
                tracing::debug!(peer = self.peer.uri, "the link cannot reach a region, so its RMA goes as frames");
                self.rma.grants.entry(job.remote).and_modify(|(_, grant)| *grant = None);
                (job.method, job.issued, job.fence) = (None, 0, None);
            }
        }
        Ok(Step::Moved(0))
    }

    /// All bytes are issued. Sends the completion message, once it is sure not to tell of a failed RMA.
    fn send_completion(&mut self, hub: &mut Hub, link: &mut impl Link, at: usize) -> Result<Step, RmaFault> {
        let job = &self.rma.jobs[at];
        if self.backlog[0].message.is_none() || (job.method, job.direction) == (Some(Method::Frames), Direction::Write)
        {
            return Ok(self.send_work_message(hub, link, flag::IF_WRITTEN));
        }
        match self.rma.is_idle() {
            false => Ok(Step::Stalled),
            true if job.expected != 0 => Err(RmaFault::Transfer),
            true => Ok(self.send_work_message(hub, link, 0)),
        }
    }

    fn fail_rma(&mut self, op: u64, fault: RmaFault) {
        // The link may read a write's own bytes until its frames have arrived, which their ack shows.
        let lent = self.rma.position(op).map(|at| &self.rma.jobs[at]).is_some_and(|job| {
            (job.method, job.direction) == (Some(Method::Frames), Direction::Write) && !job.local.is_borrowed()
        });
        let Some(op) = self.op_mut(op).filter(|op| op.is_rma && op.fault.is_none()) else { return };
        op.fault = Some(Fault::Rma(fault));
        if op.awaits == Awaits::Ack && !lent {
            op.awaits = Awaits::Nothing;
        }
        self.rma.failures += 1;
        self.rma.unreported_failures += 1;
        tracing::debug!(peer = self.peer.uri, %fault, "RMA failed");
    }

    /// The first operation is an RMA, and is about to complete.
    pub(super) fn release_first_rma(&mut self, hub: &mut Hub) {
        let Some(job) = self.rma.jobs.pop_front() else { return };
        if job.expected != 0 {
            self.fail_rma(job.op, RmaFault::Transfer);
        }
        hub.regions.release(&job.local);
    }

    /// Fails the reads that borrowed memory can no longer take, and returns how many operations use `memory`.
    /// A write that is all issued is left to finish: only the peer knows whether it took the bytes in time.
    pub(super) fn note_deregistered(&mut self, hub: &mut Hub, memory: &Arc<Memory>) -> usize {
        let mut users = 0;
        for at in 0..self.rma.jobs.len() {
            let job = &self.rma.jobs[at];
            if Arc::ptr_eq(&job.local, memory) {
                users += 1;
                if job.expected != 0 && !memory.is_usable() {
                    self.fail_rma(job.op, RmaFault::Deregistered);
                }
                self.mark_dirty(hub);
            }
        }
        users
    }

    pub(super) fn take_answer(&mut self, hub: &mut Hub, code: u8, body: Span<'_>) -> Result<(), BadFrame> {
        let (op, data) = wire::parse::<U64>(body)?;
        let fault = wire::decode(&wire::FAULTS, code)?;
        self.clock.advanced = true;
        // An operation that failed at our end may be long gone.
        let Some(at) = self.rma.position(op.get()) else { return Ok(()) };
        let job = &mut self.rma.jobs[at];
        if job.issued == 0 || data.len() > job.expected {
            return Err(BadFrame("an answer to something never asked"));
        }
        if let Some(fault) = fault {
            let fault = if job.local.is_usable() { fault } else { RmaFault::Deregistered };
            self.fail_rma(op.get(), fault);
            self.mark_dirty(hub);
        } else if job.local.store(job.local_offset + job.len - job.expected, data) {
            job.expected -= data.len();
        }
        Ok(())
    }

    pub(super) fn take_transfer(&mut self, hub: &mut Hub, tag: u32, success: bool) {
        let number = self.first_op + u64::from(tag.wrapping_sub(self.first_op as u32));
        let Some(op) = self.op_mut(number).filter(|op| op.awaits == Awaits::Transfer) else { return };
        op.awaits = Awaits::Nothing;
        self.rma.transfers -= 1;
        self.clock.advanced = true;
        self.touch(hub);
        if !success {
            let usable = self.rma.position(number).is_none_or(|at| self.rma.jobs[at].local.is_usable());
            self.fail_rma(number, if usable { RmaFault::Transfer } else { RmaFault::Deregistered });
        }
        self.retire(hub);
        self.mark_dirty(hub);
    }

    pub(super) fn take_grant(&mut self, hub: &mut Hub, flags: u8, granted: Granted) -> Result<(), BadFrame> {
        if self.rma.resolving.take() != Some(granted.handle) {
            return Err(BadFrame("a grant never asked for"));
        }
        let has = |bit: u8| flags & bit != 0;
        if has(flag::KNOWN) {
            let words = granted.words.map(U64::get);
            let grant = Grant { words, read_only: has(flag::READ_ONLY), fetches: has(flag::FETCHES) };
            let access = wire::decode(&wire::ACCESSES, granted.access)?;
            self.rma.grants.insert(granted.handle, (access, has(flag::DIRECT).then_some(grant)));
        } else {
            self.rma.unknown = Some(granted.handle);
        }
        self.mark_dirty(hub);
        Ok(())
    }

    pub(super) fn take_revoke(&mut self, hub: &mut Hub, handle: RawHandle) {
        if let Some((_, Some(grant))) = self.rma.grants.remove(&handle) {
            self.rma.revoked.push(grant.words);
            self.mark_dirty(hub);
        }
    }

    pub(super) fn forget_revoked(&mut self, link: &mut impl Link) {
        while let Some(words) = self.rma.revoked.pop() {
            link.forget(self.channel, words);
        }
    }
}
