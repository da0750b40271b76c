//! When each of our RMAs may start, go on and send its completion message, and what its end leaves to do.

use std::collections::VecDeque;
use std::mem::{Discriminant, discriminant};
use std::sync::Arc;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::active::{ActiveRma, Issued, Method};
use super::failures::Failures;
use super::grants::Grants;
use crate::error::RmaFault;
use crate::memory::{Direction, Memory};
use crate::protocol::counters::Counters;
use crate::protocol::report::Fault;
use crate::protocol::rma::regions::{Regions, View};
use crate::protocol::rma::request::{RmaMethod, RmaRequest};
use crate::protocol::rma::staging::Staging;
use crate::protocol::send::{Awaits, FrameWriter, Sender, Step};
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{FRAME_COST, RangeList, RmaCounts, flag, kind, reached};
use crate::uri::Transport;

/// RMAs of one lane take effect in order by themselves. One of another lane could overtake them, and so waits.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Lane {
    direction: Direction,
    method: Discriminant<Method>,
    is_staged_on_arrival: bool,
}

#[derive(Default)]
pub(crate) struct Initiator {
    pub(super) active: VecDeque<ActiveRma>,
    pub(in crate::protocol::rma) grants: Grants,
    pub(in crate::protocol::rma) staging: Staging,
    failures: Failures,
    /// The grants of the operations before this one have been asked for.
    first_unasked: u64,
    /// The read that the peer has last begun to answer.
    pub(super) answering: Option<u64>,
    /// A write failed in the middle of a list, so no ack will show when its last bytes have arrived. This empty list ends
    /// it, and must go before the next RMA.
    list_to_end: Option<RangeList>,
    /// The position after our latest RMA frame, until that is acked.
    unacked: Option<u32>,
    /// How many transfers the link has started and not finished.
    pub(super) transfers: usize,
    /// The lane of the latest RMA to begin.
    lane: Option<Lane>,
    /// A frame of the latest RMA went as a reference, and so was copied only once.
    pub(super) has_used_reference: bool,
    bytes_written: u64,
    bytes_read: u64,
    /// The RMAs that succeeded and that were refused without the peer taking part, since our last `TALLY` frame.
    unreported_counts: (u32, u32),
}

impl Initiator {
    pub(crate) fn failures(&mut self) -> &mut Failures {
        &mut self.failures
    }

    pub(crate) fn counters(&self) -> Counters {
        Counters { bytes_written: self.bytes_written, bytes_read: self.bytes_read, ..Counters::default() }
    }

    pub(crate) fn latest_method(&self, transport: Transport) -> Option<RmaMethod> {
        let used_frames = self.lane?.method == discriminant(&Method::Frames);
        Some(match transport {
            Transport::Sm if !used_frames || self.has_used_reference => RmaMethod::Copy,
            _ if used_frames => RmaMethod::Frames,
            _ => RmaMethod::Native,
        })
    }

    pub(crate) fn has_unreported_counts(&self) -> bool {
        self.unreported_counts != (0, 0)
    }

    pub(crate) fn take_counts(&mut self) -> RmaCounts {
        let (served, refused) = std::mem::take(&mut self.unreported_counts);
        RmaCounts { served: served.into(), refused: refused.into() }
    }

    /// Whether all RMA that has started has also completed at the peer.
    pub(crate) fn is_idle(&self) -> bool {
        self.unacked.is_none() && self.transfers == 0 && !self.staging.is_copying_to_gpu()
    }

    /// Whether an RMA may complete after the peer has acked what follows it. A reply to a message must not overtake an
    /// earlier `Send` event, so messages wait meanwhile.
    #[inline]
    pub(crate) fn blocks_sends(&self) -> bool {
        let reads_to_gpu = self.lane.is_some_and(|lane| lane.direction == Direction::Read && lane.is_staged_on_arrival);
        self.transfers != 0 || reads_to_gpu && !self.is_idle()
    }

    #[inline(always)]
    pub(crate) fn on_ack(&mut self, ack: u32) {
        if self.unacked.is_some_and(|end| reached(ack, end)) {
            self.unacked = None;
        }
    }

    /// The peer, whose ack stands at `acked`, will ack nothing past `last`.
    pub(crate) fn stop_awaiting_acks(&mut self, last: u32, acked: u32) {
        self.unacked = self.unacked.map(|end| if reached(last, end) { end } else { last });
        self.on_ack(acked);
    }

    pub(super) fn index_of(&self, op: u64) -> Option<usize> {
        self.active.binary_search_by_key(&op, |rma| rma.op).ok()
    }

    /// Takes on the RMA that is operation number `op`.
    pub(crate) fn start(&mut self, regions: &mut Regions, op: u64, request: &RmaRequest<'_>) {
        regions.acquire(request.local);
        self.active.push_back(ActiveRma::new(op, request, request.fence.then(|| self.failures.known())));
    }

    pub(crate) fn forget_revoked_grants(&mut self, out: &mut FrameWriter<'_>) {
        self.grants.forget_revoked(out);
    }

    /// Does the next piece of the RMA at the head of the backlog.
    pub(crate) fn advance(&mut self, state: &mut EndpointState, out: &mut FrameWriter<'_>) -> Step {
        let op = out.sender.head_number();
        let at = self.index_of(op).expect("every RMA is active until it completes");
        let rma = &self.active[at];
        if out.sender.head().fault.is_some() {
            // It may complete before the peer has the frames that did go.
            if rma.writes_frames() && rma.has_begun {
                out.link.stop_sending_from(&rma.local);
            }
            if rma.has_unsent_write_data() {
                self.list_to_end = Some(RangeList { handle: rma.remote, op: op.into(), least_len: U64::ZERO });
            }
            out.sender.pop_backlog(state);
            return Step::Advanced;
        }
        let outcome = if rma.is_issued() {
            self.send_completion_message(state, out, at)
        } else if let Some(list) = self.list_to_end.filter(|_| rma.local.is_usable()) {
            Ok(self.end_list(out, list))
        } else if rma.fence.is_some() && rma.method.is_none() && !self.is_idle() {
            // Even one that is bound to fail waits, because its fence also holds back the RMA after it.
            Ok(Step::Stalled)
        } else if !rma.local.is_usable() {
            Err(RmaFault::Deregistered)
        } else if let Some(method) = rma.method {
            self.move_bytes(out, at, method)
        } else {
            self.begin(out, at)
        };
        outcome.unwrap_or_else(|fault| {
            self.fail(out.sender, op, fault);
            Step::Advanced
        })
    }

    fn end_list(&mut self, out: &mut FrameWriter<'_>, list: RangeList) -> Step {
        if !out.write(kind::WRITE, 0, &[list.as_bytes().into()], FRAME_COST) {
            return Step::Stalled;
        }
        self.list_to_end = None;
        self.unacked = Some(out.sender.sent());
        Step::Advanced
    }

    fn begin(&mut self, out: &mut FrameWriter<'_>, at: usize) -> Result<Step, RmaFault> {
        let rma = &mut self.active[at];
        if rma.fence.is_some_and(|known| self.failures.breaks_fence(known)) {
            return Err(RmaFault::Fenced);
        }
        if !rma.remote.contains(rma.theirs.first().offset, rma.theirs.first().len) {
            return Err(RmaFault::Range);
        }
        let Some(method) = rma.choose_method(&mut self.grants, out)? else {
            self.ask_for_later_grants(out, at);
            return Ok(Step::Stalled);
        };
        let is_staged_on_arrival = method == Method::Frames && rma.ends_on_gpu();
        let lane = Some(Lane { direction: rma.direction, method: discriminant(&method), is_staged_on_arrival });
        if self.lane != lane && !self.is_idle() {
            return Ok(Step::Stalled);
        }
        self.lane = lane;
        self.has_used_reference = false;
        self.active[at].method = Some(method);
        self.move_bytes(out, at, method)
    }

    /// While one RMA waits for its grant, those behind it share that round trip. An allocated region's is not asked for
    /// early: on `sm` it may come with a new arena file, which ends the unused grants for the last.
    fn ask_for_later_grants(&mut self, out: &mut FrameWriter<'_>, head: usize) {
        let first = self.active.partition_point(|rma| rma.op < self.first_unasked).max(head + 1);
        for rma in self.active.range(first..) {
            if !rma.remote.is_allocated() && rma.wants_grant(out) && !self.grants.ask(out, rma.remote) {
                return;
            }
            self.first_unasked = rma.op + 1;
        }
    }

    fn move_bytes(&mut self, out: &mut FrameWriter<'_>, at: usize, method: Method) -> Result<Step, RmaFault> {
        if out.sender.head().awaits == Awaits::Transfer {
            return Ok(Step::Stalled);
        }
        if self.active[at].writes_frames() && self.active[at].local.gpu().is_some() {
            self.prefetch_writes(out, at);
        }
        let issued = self.active[at].issue(method, &mut self.grants, &mut self.staging, out)?;
        self.has_used_reference |= self.active[at].has_sent_reference;
        match issued {
            Issued::Nothing => return Ok(Step::Stalled),
            Issued::NoAckYet => {}
            Issued::AwaitsAck => {
                self.unacked = Some(out.sender.sent());
                out.sender.head_awaits_ack();
                out.sender.note_progress();
            }
            Issued::Transfer => {
                out.sender.head().awaits = Awaits::Transfer;
                self.transfers += 1;
            }
        }
        Ok(Step::Advanced)
    }

    /// Starts to copy a write's bytes out of a GPU, and those of the writes right behind it.
    fn prefetch_writes(&mut self, out: &FrameWriter<'_>, at: usize) {
        let head = self.active[at].op;
        self.staging.prefetch(head, |op| {
            let rma = self.active.get(at + (op - head) as usize).filter(|rma| rma.op == op)?;
            let is_next_write = rma.direction == Direction::Write && rma.fence.is_none();
            // One that the link might move by itself could stop anywhere, and go on as frames from there.
            let is_for_frames = out.capabilities.direct.is_none() || !out.link.can_transfer(&rma.local);
            (op == head || is_next_write && is_for_frames).then_some((View::of(&rma.local), &rma.ours))
        });
    }

    /// All bytes are issued. Sends the completion message, once it is sure not to tell of a failed RMA. The responder
    /// itself drops the message of a write by frames that it has refused.
    fn send_completion_message(
        &mut self,
        state: &mut EndpointState,
        out: &mut FrameWriter<'_>,
        at: usize,
    ) -> Result<Step, RmaFault> {
        let rma = &self.active[at];
        if !out.sender.head_has_message() || rma.writes_frames() && !self.blocks_sends() {
            return Ok(out.finish_head(state, flag::IF_WRITTEN));
        }
        match self.is_idle() {
            false => Ok(Step::Stalled),
            true if rma.awaits_answer() => Err(RmaFault::Transfer),
            true => Ok(out.finish_head(state, 0)),
        }
    }

    pub(super) fn fail(&mut self, sender: &mut Sender, op: u64, fault: RmaFault) {
        // The link may read a write's own bytes until its frames have arrived, which their ack shows.
        let mut link_may_read = false;
        if let Some(rma) = self.index_of(op).map(|at| &mut self.active[at]) {
            link_may_read = rma.writes_frames() && !rma.local.is_program_memory();
            rma.has_failed = true;
        }
        let Some(op) = sender.op(op).filter(|op| op.is_rma && op.fault.is_none()) else { return };
        op.fault = Some(Fault::Rma(fault));
        if op.awaits == Awaits::RmaAck && !link_may_read {
            op.awaits = Awaits::Nothing;
        }
        self.failures.add(fault, op.to);
        tracing::debug!(%fault, "RMA failed");
    }

    /// The oldest operation is an RMA, and is about to complete.
    pub(crate) fn finish_first(&mut self, regions: &mut Regions, sender: &mut Sender) {
        let Some(rma) = self.active.pop_front() else { return };
        if rma.awaits_answer() {
            self.fail(sender, rma.op, RmaFault::Transfer);
        }
        regions.release(&rma.local);
        let peer_took_no_part = u32::from(matches!(rma.method, None | Some(Method::Direct(_))));
        let (served, refused) = &mut self.unreported_counts;
        match sender.op(rma.op).and_then(|op| op.fault) {
            None => {
                let total =
                    if rma.direction == Direction::Read { &mut self.bytes_read } else { &mut self.bytes_written };
                *total = total.wrapping_add(rma.len);
                *served = served.saturating_add(peer_took_no_part);
            }
            Some(Fault::Rma(RmaFault::Handle | RmaFault::Access | RmaFault::Range)) => {
                *refused = refused.saturating_add(peer_took_no_part);
            }
            Some(Fault::Rma(RmaFault::Fenced)) => self.failures.forget_unseen(),
            Some(_) => {}
        }
    }

    /// Fails an RMA unless all its bytes have moved, so that it begins no more copies and sends no completion message.
    /// Gives its local memory.
    pub(crate) fn recall(&mut self, sender: &mut Sender, op: u64) -> Option<Arc<Memory>> {
        let rma = &self.active[self.index_of(op)?];
        let is_moving = sender.op(op)?.awaits == Awaits::Transfer;
        let local = Arc::clone(&rma.local);
        if is_moving || !rma.is_issued() || rma.awaits_answer() {
            self.fail(sender, op, RmaFault::Recalled);
        }
        Some(local)
    }

    /// Fails the reads that deregistered memory can no longer take, and returns how many operations use `memory`.
    /// A write that is all issued is left to finish: only the peer knows whether it took the bytes in time.
    pub(crate) fn note_deregistered(&mut self, sender: &mut Sender, memory: &Arc<Memory>) -> usize {
        let (mut users, mut lost) = (0, Vec::new());
        for rma in self.active.iter().filter(|rma| Arc::ptr_eq(&rma.local, memory)) {
            users += 1;
            lost.extend((!memory.is_usable() && rma.awaits_answer()).then_some(rma.op));
        }
        lost.into_iter().for_each(|op| self.fail(sender, op, RmaFault::Deregistered));
        users
    }
}
