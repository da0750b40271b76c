//! The copies of the peer's RMAs to and from a GPU.

use zerocopy::little_endian::U64;

use super::Target;
use crate::error::RmaFault;
use crate::memory::{Direction, Slot};
use crate::protocol::receive::receiver::{OwedReply, Reading, Receiver, Reply};
use crate::protocol::rma::regions::Regions;
use crate::protocol::rma::staging::from_gpu::FromGpu;
use crate::protocol::rma::staging::pending_writes::Released;
use crate::protocol::send::writer::Step;

impl Target {
    #[inline]
    pub(crate) fn uses_gpu(&self) -> bool {
        self.landings.is_some() || self.outflow.is_some()
    }

    pub(crate) fn is_landing(&self) -> bool {
        self.landings.as_ref().is_some_and(|landings| landings.is_busy())
    }

    pub(crate) fn awaits_fetch(&self) -> bool {
        self.outflow.as_ref().is_some_and(|outflow| outflow.is_busy())
    }

    pub(crate) fn take_copy_news(&mut self) -> bool {
        self.outflow.as_mut().is_some_and(|outflow| outflow.take_news())
            | self.landings.as_ref().is_some_and(|landings| landings.inflow.has_news())
    }

    pub(crate) fn send_arrivals(&mut self) {
        self.landings.iter_mut().for_each(|landings| landings.inflow.send());
    }

    pub(crate) fn drop_fetched_before(&mut self, reply: u64) {
        self.outflow.iter_mut().for_each(|outflow| outflow.skip_to(reply));
    }

    /// See [`PendingGpuWrites::expect_completion`].
    pub(crate) fn expect_completion(&mut self) -> bool {
        self.landings.as_mut().is_some_and(|landings| landings.expect_completion())
    }

    /// Keeps a message if it, or one before it, tells of bytes that are not yet in place. Otherwise gives it back.
    pub(crate) fn hold_behind_copies(&mut self, message: Slot) -> Option<Slot> {
        let Some(landings) = self.landings.as_mut().filter(|landings| landings.holds_messages()) else {
            return Some(message);
        };
        landings.hold(message);
        None
    }

    pub(crate) fn release_message(&mut self) -> Option<Released> {
        self.landings.as_mut()?.release()
    }

    /// A list of a write has ended. If its bytes are on their way to a GPU, its ack waits for them.
    pub(crate) fn end_part_of_write(&mut self, receiver: &mut Receiver, op: U64, is_last: bool) {
        if self.landings.as_mut().is_some_and(|landings| landings.add_write(op)) {
            receiver.owe(Reply::Landing { op, is_last });
        } else {
            self.count_served(is_last);
        }
    }

    /// Returns also whether the copies have finished.
    pub(crate) fn await_landing(&mut self, receiver: &mut Receiver, is_last: bool) -> Result<(Step, bool), RmaFault> {
        let Some(has_landed) = self.landings.as_mut().and_then(|landings| landings.outcomes.pop_front()) else {
            return Ok((Step::Stalled, false));
        };
        has_landed.then_some(()).ok_or(RmaFault::Transfer)?;
        self.count_served(is_last);
        receiver.owe_signal(0);
        Ok((Step::Advanced, true))
    }

    /// Starts the copies for `reading`, which is off the queue of replies, and for the reads right behind it.
    pub(crate) fn fetch(&mut self, regions: &Regions, receiver: &Receiver, reading: &Reading) -> &mut FromGpu {
        let (outflow, head) = (self.outflow.get_or_insert_default(), receiver.replies_sent);
        outflow.fetch(head, |number| {
            let reading = match (number - head).checked_sub(1).map(|later| receiver.replies.get(later as usize)) {
                None => reading,
                Some(Some(OwedReply { reply: Reply::Read(later), .. })) => later,
                Some(_) => return None,
            };
            let view = regions.check(&reading.handle, self.connection, Direction::Read).ok()?;
            Some((view.check_ranges(reading.ranges.iter()).ok()?, &reading.ranges))
        });
        outflow
    }
}
