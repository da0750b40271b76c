//! The copies of our own RMAs to and from a GPU.

use super::Initiator;
use crate::error::RmaFault;
use crate::memory::Direction;
use crate::protocol::rma::active::{Issued, Method};
use crate::protocol::rma::regions::View;
use crate::protocol::rma::staging::to_gpu::overlap;
use crate::protocol::send::sender::Sender;
use crate::protocol::send::writer::FrameWriter;
use crate::protocol::wire::cost;

impl Initiator {
    /// Sends the next frame of an RMA whose bytes come from a GPU or go to one.
    pub(crate) fn issue_staged(
        &mut self,
        out: &mut FrameWriter<'_>,
        at: usize,
        method: Method,
    ) -> Result<Issued, RmaFault> {
        let (staging, active) = (self.staging.get_or_insert_default(), &mut self.active);
        let head = active[at].op;
        let is_from_gpu = active[at].direction == Direction::Write && active[at].local.gpu().is_some();
        if is_from_gpu {
            staging.outflow.fetch(head, |op| {
                let rma = active.get(at + (op - head) as usize).filter(|rma| rma.op == op)?;
                let is_next_write = rma.direction == Direction::Write && rma.fence.is_none();
                // One that the link might move by itself could stop anywhere, and go on as frames from there.
                let is_for_frames = out.capabilities.direct.is_none() || !out.link.can_transfer(&rma.local);
                let is_sure = op == head || is_next_write && is_for_frames;
                is_sure.then_some((View::of(&rma.local), &rma.ours))
            });
        }
        let rma = &mut active[at];
        let is_paced = rma.ends_on_gpu() && !rma.is_in_mid_list();
        if is_paced && !staging.may_request(out.sender.acked) {
            return Ok(Issued::Nothing);
        }
        let (left, pieces) = (rma.theirs.left(), rma.theirs.count());
        let issued = rma.issue(method, &mut self.grants, is_from_gpu.then_some(&mut staging.outflow), out)?;
        if is_paced && !matches!(issued, Issued::Nothing) {
            let end = out.sender.sent.wrapping_add(if rma.is_in_mid_list() { cost(0) } else { 0 });
            staging.note_request(end, left - rma.theirs.left(), pieces - rma.theirs.count());
        }
        Ok(issued)
    }

    #[inline]
    pub(crate) fn uses_gpu(&self) -> bool {
        self.staging.is_some()
    }

    #[inline]
    pub(crate) fn is_landing(&self) -> bool {
        self.staging.as_ref().is_some_and(|staging| staging.inflow.is_busy())
    }

    pub(crate) fn awaits_fetch(&self) -> bool {
        self.staging.as_ref().is_some_and(|staging| staging.outflow.is_busy())
    }

    /// Whether the oldest operation, which has this number, is a read whose bytes are still being copied. It completes
    /// only afterwards, even if it has failed.
    pub(crate) fn is_copying_for(&self, op: u64) -> bool {
        let first = self.staging.as_ref().zip(self.active.front());
        first.is_some_and(|(staging, rma)| rma.op == op && rma.staged.end > staging.inflow.settled)
    }

    pub(crate) fn take_copy_news(&mut self) -> bool {
        self.staging.as_mut().is_some_and(|staging| staging.outflow.take_news() | staging.inflow.has_news())
    }

    pub(crate) fn send_arrivals(&mut self) {
        self.staging.iter_mut().for_each(|staging| staging.inflow.send());
    }

    pub(crate) fn drop_fetched_before(&mut self, op: u64) {
        self.staging.iter_mut().for_each(|staging| staging.outflow.skip_to(op));
    }

    /// Fails the reads whose copies have failed.
    pub(crate) fn settle_copies(&mut self, sender: &mut Sender) {
        let Some(staging) = &mut self.staging else { return };
        let (before, mut failed) = (staging.inflow.settled, Vec::new());
        staging.inflow.settle(&mut failed);
        sender.progressed |= staging.inflow.settled != before;
        for bytes in failed {
            let lost = self.active.iter().filter(|rma| overlap(&rma.staged, &bytes));
            lost.map(|rma| rma.op)
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|op| self.fail(sender, op, RmaFault::GpuCopy));
        }
    }
}
