//! What comes back about our RMAs: the peer's answers, the data of reads, and the ends of transfers and of GPU copies.

use zerocopy::little_endian::U64;

use super::order::Initiator;
use crate::error::RmaFault;
use crate::memory::{Caching, Destinations, Span, up_to};
use crate::protocol::rma::staging::overlap;
use crate::protocol::send::{Awaits, Sender};
use crate::protocol::wire::{self, BadFrame};

const UNASKED: BadFrame = BadFrame("an answer to something never asked");

impl Initiator {
    /// Takes an `ANSWER` frame, whose flags are `code`.
    pub(crate) fn on_answer(&mut self, sender: &mut Sender, code: u8, body: Span<'_>) -> Result<(), BadFrame> {
        let (op, fault) = (wire::parse::<U64>(body)?.0.get(), wire::decode(&wire::FAULTS, code)?);
        sender.note_progress();
        self.answering = Some(op);
        // An operation that failed at our end may be long gone.
        let Some(rma) = self.index_of(op).map(|at| &self.active[at]) else { return Ok(()) };
        match fault {
            _ if !rma.has_begun => return Err(UNASKED),
            Some(_) if !rma.local.is_usable() => self.fail(sender, op, RmaFault::Deregistered),
            Some(RmaFault::Transfer) if rma.remote.is_on_gpu() => self.fail(sender, op, RmaFault::PeerGpuCopy),
            Some(fault) => self.fail(sender, op, fault),
            None => {}
        }
        Ok(())
    }

    /// The index of the read that is being answered, unless it has failed.
    fn answered_read(&self) -> Option<usize> {
        self.index_of(self.answering?).filter(|&at| !self.active[at].has_failed)
    }

    pub(crate) fn answered_len(&self) -> Option<u64> {
        self.answered_read().map(|at| self.active[at].len)
    }

    /// Where up to `len` of the next bytes of a read belong.
    pub(crate) fn read_destinations(&mut self, len: usize) -> Destinations<'_> {
        match self.answered_read().map(|at| &self.active[at]).filter(|rma| rma.awaits_answer()) {
            Some(rma) => {
                self.staging.destinations(&rma.local, up_to(rma.ours.iter(), rma.announced_not_moved().min(len as u64)))
            }
            None => Destinations::new(),
        }
    }

    /// Takes `len` bytes of a `READ_DATA` frame. If `data` is `None`, the link has put them in place.
    pub(crate) fn on_read_data(
        &mut self,
        sender: &mut Sender,
        len: usize,
        data: Option<Span<'_>>,
    ) -> Result<(), BadFrame> {
        sender.note_progress();
        let Some(at) = self.answered_read().filter(|_| len != 0) else { return Ok(()) };
        let (rma, len) = (&mut self.active[at], len as u64);
        if !rma.awaits_answer() || len > rma.announced_not_moved() {
            return Err(UNASKED);
        }
        let first_staged = if rma.staged.is_empty() { self.staging.unsettled().end } else { rma.staged.start };
        let stored = self.staging.store(&rma.local, up_to(rma.ours.iter(), len), data, Caching::of_transfer(rma.len));
        if rma.ends_on_gpu() {
            rma.staged = first_staged..self.staging.unsettled().end;
        }
        rma.ours.advance(len);
        self.has_used_reference |= data.is_none();
        if let (Err(fault), op) = (stored, rma.op) {
            self.fail(sender, op, fault);
        }
        Ok(())
    }

    /// A transfer that the link had started has ended. Its tag is the low half of its operation's number.
    pub(crate) fn end_transfer(&mut self, sender: &mut Sender, tag: u32, outcome: Result<(), RmaFault>) {
        let number = sender.first_number() + u64::from(tag.wrapping_sub(sender.first_number() as u32));
        let Some(op) = sender.op(number).filter(|op| op.awaits == Awaits::Transfer) else { return };
        op.awaits = Awaits::Nothing;
        self.transfers -= 1;
        sender.note_progress();
        if let Err(fault) = outcome {
            let is_usable = self.index_of(number).is_none_or(|at| self.active[at].local.is_usable());
            self.fail(sender, number, if is_usable { fault } else { RmaFault::Deregistered });
        }
    }

    /// Whether the oldest operation, which has this number, is a read whose bytes are still being copied to a GPU. It
    /// completes only afterwards, even if it has failed.
    pub(crate) fn is_still_copying(&self, op: u64) -> bool {
        self.active.front().is_some_and(|rma| rma.op == op && rma.staged.end > self.staging.unsettled().start)
    }

    /// Counts the copies to a GPU that have finished, and fails the reads whose bytes did not get there.
    pub(crate) fn fail_lost_reads(&mut self, sender: &mut Sender) {
        let (before, failed) = (self.staging.unsettled().start, self.staging.settle());
        if self.staging.unsettled().start != before {
            sender.note_progress();
        }
        for bytes in failed {
            let lost: Vec<_> =
                self.active.iter().filter(|rma| overlap(&rma.staged, &bytes)).map(|rma| rma.op).collect();
            lost.into_iter().for_each(|op| self.fail(sender, op, RmaFault::GpuCopy));
        }
    }
}
