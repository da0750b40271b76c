//! Our own RMAs: their order, their fences, the peer's answers, and their failures.

mod copies;

use std::collections::VecDeque;
use std::sync::Arc;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::active::{ActiveRma, Issued, Method, RmaRequest};
use super::grants::Grants;
use super::staging::Staging;
use super::unseen::UnseenFailures;
use crate::error::RmaFault;
use crate::memory::{Caching, Destinations, Direction, Memory, Span, up_to};
use crate::protocol::ids::{Fault, Recipient};
use crate::protocol::send::sender::{Awaits, Sender};
use crate::protocol::send::writer::{FrameWriter, Step};
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{self, BadFrame, RangeList, RmaCounts, cost, flag, kind, reached};

#[derive(Default)]
pub(crate) struct Initiator {
    active: VecDeque<ActiveRma>,
    pub(crate) grants: Grants,
    /// The read that the peer has last begun to answer.
    answering: Option<u64>,
    /// A write failed in the middle of a list, so no ack will show when its last bytes have landed. An empty list, which
    /// this starts, must come before the next RMA.
    broken_list: Option<RangeList>,
    /// The position after our latest RMA frame, until that is acked.
    unacked: Option<u32>,
    /// Transfers that the link has started and not finished.
    transfers: usize,
    staging: Option<Box<Staging>>,
    /// The kind of the latest RMA to begin: its direction, its method, and whether it is staged on arrival.
    latest: Option<(Direction, std::mem::Discriminant<Method>, bool)>,
    /// Whether the latest RMA to begin went as frames.
    pub(crate) used_frames: Option<bool>,
    failures: u64,
    pub(crate) unreported_failures: u64,
    pub(crate) unseen: UnseenFailures,
    /// A silent RMA has failed since the last fenced one. Whoever started it may never see its event.
    silent_failure: bool,
    pub(crate) bytes_written: u64,
    pub(crate) bytes_read: u64,
    /// What the peer has yet to hear: the RMAs served and refused without it.
    untold: (u32, u32),
}

impl Initiator {
    /// Whether all RMA that has started has also completed at the peer.
    pub(crate) fn is_idle(&self) -> bool {
        self.unacked.is_none() && self.transfers == 0 && !self.is_landing()
    }

    /// Whether an RMA may complete after the peer has acked what follows it. A reply to a message must not find an
    /// earlier `Send` event still to come, so messages wait meanwhile.
    #[inline]
    pub(crate) fn holds_messages_back(&self) -> bool {
        self.transfers != 0 || matches!(self.latest, Some((Direction::Read, _, true))) && !self.is_idle()
    }

    #[inline(always)]
    pub(crate) fn take_ack(&mut self, ack: u32) {
        if self.unacked.is_some_and(|end| reached(ack, end)) {
            self.unacked = None;
        }
    }

    /// The peer, whose ack stands at `acked`, will ack nothing past `last`.
    pub(crate) fn stop_awaiting(&mut self, last: u32, acked: u32) {
        self.unacked = self.unacked.map(|end| if reached(last, end) { end } else { last });
        self.take_ack(acked);
    }

    pub(crate) fn has_tally(&self) -> bool {
        self.untold != (0, 0)
    }

    pub(crate) fn take_tally(&mut self) -> RmaCounts {
        let (served, refused) = std::mem::take(&mut self.untold);
        RmaCounts { served: served.into(), refused: refused.into() }
    }

    fn position(&self, op: u64) -> Option<usize> {
        self.active.binary_search_by_key(&op, |rma| rma.op).ok()
    }

    /// Takes on the RMA that is operation number `op`.
    pub(crate) fn add(&mut self, op: u64, request: &RmaRequest<'_>) {
        let fence = request.fence.then_some(self.failures - self.unreported_failures - self.unseen.count());
        self.active.push_back(ActiveRma::new(op, request, fence));
    }

    /// Sends the message at the head of the backlog.
    pub(crate) fn send_message(&self, state: &mut EndpointState, out: &mut FrameWriter<'_>, flags: u8) -> Step {
        let waits = self.holds_messages_back() && out.sender.backlog[0].message.is_some();
        if waits { Step::Stalled } else { out.send_queued_message(state, flags) }
    }

    /// Does the next piece of the RMA at the head of the backlog.
    pub(crate) fn advance(&mut self, state: &mut EndpointState, out: &mut FrameWriter<'_>) -> Step {
        let op = out.sender.next_number();
        let at = self.position(op).expect("every RMA is active until it completes");
        let rma = &self.active[at];
        if out.sender.next_op().fault.is_some() {
            if rma.is_in_mid_list() {
                self.broken_list = Some(RangeList { handle: rma.remote, op: op.into(), least_len: U64::ZERO });
            }
            out.sender.pop_queued(state);
            return Step::Advanced;
        }
        let outcome = if rma.is_issued() {
            self.send_completion(state, out, at)
        } else if let Some(list) = self.broken_list.filter(|_| rma.local.is_usable()) {
            Ok(self.end_list(out, list))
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
            self.fail(out.sender, op, fault);
            Step::Advanced
        })
    }

    fn end_list(&mut self, out: &mut FrameWriter<'_>, list: RangeList) -> Step {
        if !out.emit(kind::WRITE, 0, &[list.as_bytes().into()], cost(0)) {
            return Step::Stalled;
        }
        (self.broken_list, self.unacked) = (None, Some(out.sender.sent));
        Step::Advanced
    }

    fn start(&mut self, out: &mut FrameWriter<'_>, at: usize) -> Result<Step, RmaFault> {
        let rma = &mut self.active[at];
        if rma.fence.is_some_and(|known| std::mem::take(&mut self.silent_failure) || self.failures != known) {
            return Err(RmaFault::Fenced);
        }
        if !rma.remote.contains(rma.theirs.first().offset, rma.theirs.first().len) {
            return Err(RmaFault::Range);
        }
        let Some(method) = rma.choose_method(&mut self.grants, out)? else { return Ok(Step::Stalled) };
        // RMAs of one kind take effect in order by themselves. One of another kind could overtake them.
        let is_staged = matches!(method, Method::Frames) && rma.ends_on_gpu();
        let kind = Some((rma.direction, std::mem::discriminant(&method), is_staged));
        if self.latest != kind && !self.is_idle() {
            return Ok(Step::Stalled);
        }
        (self.latest, self.used_frames) = (kind, Some(matches!(method, Method::Frames)));
        self.active[at].method = Some(method);
        self.move_bytes(out, at, method)
    }

    fn move_bytes(&mut self, out: &mut FrameWriter<'_>, at: usize, method: Method) -> Result<Step, RmaFault> {
        if out.sender.next_op().awaits == Awaits::Transfer {
            return Ok(Step::Stalled);
        }
        let rma = &mut self.active[at];
        let issued = match method {
            Method::Frames if rma.ends_on_gpu() || rma.local.gpu().is_some() => self.issue_staged(out, at, method),
            _ => rma.issue(method, &mut self.grants, None, out),
        };
        match issued? {
            Issued::Nothing => return Ok(Step::Stalled),
            Issued::Something => {}
            Issued::Sequenced => {
                self.unacked = Some(out.sender.sent);
                out.sender.await_ack();
                out.sender.progressed = true;
            }
            Issued::Transfer => {
                out.sender.next_op().awaits = Awaits::Transfer;
                self.transfers += 1;
            }
        }
        Ok(Step::Advanced)
    }

    /// All bytes are issued. Sends the completion message, once it is sure not to tell of a failed RMA.
    fn send_completion(
        &mut self,
        state: &mut EndpointState,
        out: &mut FrameWriter<'_>,
        at: usize,
    ) -> Result<Step, RmaFault> {
        let rma = &self.active[at];
        if out.sender.backlog[0].message.is_none() || rma.writes_frames() {
            return Ok(self.send_message(state, out, flag::IF_WRITTEN));
        }
        match self.is_idle() {
            false => Ok(Step::Stalled),
            true if rma.awaits_answer() => Err(RmaFault::Transfer),
            true => Ok(self.send_message(state, out, 0)),
        }
    }

    fn fail(&mut self, sender: &mut Sender, op: u64, fault: RmaFault) {
        // The link may read a write's own bytes until its frames have arrived, which their ack shows.
        let mut lent = false;
        if let Some(rma) = self.position(op).map(|at| &mut self.active[at]) {
            (lent, rma.has_failed) = (rma.writes_frames() && !rma.local.is_borrowed(), true);
            rma.fetch_source = None;
        }
        let Some(op) = sender.ops.get_mut(op).filter(|op| op.is_rma && op.fault.is_none()) else { return };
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
    pub(crate) fn release_first(&mut self, state: &mut EndpointState, sender: &mut Sender) {
        let Some(rma) = self.active.pop_front() else { return };
        if rma.awaits_answer() {
            self.fail(sender, rma.op, RmaFault::Transfer);
        }
        state.regions.release(&rma.local);
        let is_unseen = matches!(rma.method, None | Some(Method::DirectRma(_)));
        match sender.ops.front().and_then(|op| op.fault) {
            None => {
                let total =
                    if rma.direction == Direction::Read { &mut self.bytes_read } else { &mut self.bytes_written };
                *total = total.wrapping_add(rma.len);
                self.untold.0 = self.untold.0.saturating_add(is_unseen.into());
            }
            Some(Fault::Rma(RmaFault::Handle | RmaFault::Access | RmaFault::Range)) => {
                self.untold.1 = self.untold.1.saturating_add(is_unseen.into());
            }
            // Its failure now stands for the earlier ones.
            Some(Fault::Rma(RmaFault::Fenced)) => self.unseen = UnseenFailures::default(),
            Some(_) => {}
        }
    }

    /// Fails an RMA unless all its bytes have moved, so that it begins no more copies and sends no completion message.
    /// Gives its local memory.
    pub(crate) fn recall(&mut self, sender: &mut Sender, op: u64) -> Option<Arc<Memory>> {
        let rma = &self.active[self.position(op)?];
        let is_moving =
            matches!(rma.method, Some(Method::Fetch(_))) || sender.ops.get_mut(op)?.awaits == Awaits::Transfer;
        let local = Arc::clone(&rma.local);
        if is_moving || !rma.is_issued() || rma.awaits_answer() {
            self.fail(sender, op, RmaFault::Recalled);
        }
        Some(local)
    }

    /// Fails the reads that borrowed memory can no longer take, and returns how many operations use `memory`.
    /// A write that is all issued is left to finish: only the peer knows whether it took the bytes in time.
    pub(crate) fn note_deregistered(&mut self, sender: &mut Sender, memory: &Arc<Memory>) -> usize {
        let mut users = 0;
        for at in 0..self.active.len() {
            let rma = &mut self.active[at];
            if Arc::ptr_eq(&rma.local, memory) {
                users += 1;
                rma.fetch_source.take_if(|_| !memory.is_usable());
                if rma.awaits_answer() && !memory.is_usable() {
                    let op = rma.op;
                    self.fail(sender, op, RmaFault::Deregistered);
                }
            }
        }
        users
    }

    pub(crate) fn take_answer(&mut self, sender: &mut Sender, code: u8, body: Span<'_>) -> Result<(), BadFrame> {
        let op = wire::parse::<U64>(body)?.0;
        let fault = wire::decode(&wire::FAULTS, code)?;
        (sender.progressed, self.answering) = (true, Some(op.get()));
        // An operation that failed at our end may be long gone.
        let Some(rma) = self.answered() else { return Ok(()) };
        match fault {
            _ if !rma.has_begun => return Err(BadFrame("an answer to something never asked")),
            Some(_) if !rma.local.is_usable() => self.fail(sender, op.get(), RmaFault::Deregistered),
            Some(RmaFault::Transfer) if rma.remote.is_on_gpu() => self.fail(sender, op.get(), RmaFault::PeerGpuCopy),
            Some(fault) => self.fail(sender, op.get(), fault),
            None => {}
        }
        Ok(())
    }

    fn answered(&self) -> Option<&ActiveRma> {
        self.active.get(self.position(self.answering?)?)
    }

    /// Where up to `len` of the next bytes of an answer belong.
    pub(crate) fn destinations(&mut self, len: usize) -> Destinations<'_> {
        let rma = self.answering.and_then(|op| self.position(op)).map(|at| &self.active[at]);
        let Some(rma) = rma.filter(|rma| rma.awaits_answer() && !rma.has_failed) else { return Destinations::new() };
        let ranges = up_to(rma.ours.iter(), rma.outstanding().min(len as u64));
        match &mut self.staging {
            Some(staging) if rma.ends_on_gpu() => staging.inflow.place(&rma.local, ranges).into_iter().collect(),
            _ => rma.local.destinations(ranges).unwrap_or_default(),
        }
    }

    /// This many more bytes of an answer have come. They are in their places, unless they are given.
    pub(crate) fn take_answered(
        &mut self,
        sender: &mut Sender,
        len: usize,
        data: Option<Span<'_>>,
    ) -> Result<(), BadFrame> {
        sender.progressed = true;
        let Some(at) = self.answering.and_then(|op| self.position(op)).filter(|_| len != 0) else { return Ok(()) };
        let rma = &mut self.active[at];
        if rma.has_failed {
            return Ok(());
        } else if !rma.awaits_answer() || len as u64 > rma.outstanding() {
            return Err(BadFrame("an answer to something never asked"));
        }
        if let Some(Staging { inflow, .. }) = self.staging.as_deref_mut().filter(|_| rma.ends_on_gpu()) {
            let start = if rma.staged.is_empty() { inflow.arrived } else { rma.staged.start };
            let is_taken = inflow.take(&rma.local, up_to(rma.ours.iter(), len as u64), data);
            rma.staged = start..inflow.arrived;
            rma.ours.advance(len as u64);
            if let (false, op) = (is_taken, rma.op) {
                self.fail(sender, op, RmaFault::GpuCopy);
            }
        } else if data
            .is_none_or(|data| rma.local.store(up_to(rma.ours.iter(), len as u64), data, Caching::of_transfer(rma.len)))
        {
            rma.ours.advance(len as u64);
        } else {
            let (op, fault) = (rma.op, rma.local.fault(RmaFault::Deregistered));
            self.fail(sender, op, fault);
        }
        Ok(())
    }

    pub(crate) fn take_transfer(&mut self, sender: &mut Sender, tag: u32, outcome: Result<(), RmaFault>) {
        let number = sender.ops.numbers().start + u64::from(tag.wrapping_sub(sender.ops.numbers().start as u32));
        let Some(op) = sender.ops.get_mut(number).filter(|op| op.awaits == Awaits::Transfer) else { return };
        op.awaits = Awaits::Nothing;
        self.transfers -= 1;
        sender.progressed = true;
        if let Err(fault) = outcome {
            let usable = self.position(number).is_none_or(|at| self.active[at].local.is_usable());
            self.fail(sender, number, if usable { fault } else { RmaFault::Deregistered });
        }
    }
}
