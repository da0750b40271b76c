//! The peer's writes as frames: lists of ranges, the bytes that follow each, and the completion message.

use zerocopy::little_endian::U64;

use super::state::{ArrivingList, Responder, needed_ranges, parse_list};
use crate::error::RmaFault;
use crate::memory::{Caching, Destinations, Direction, Slot, Span, up_to};
use crate::protocol::receive::{Receiver, Response};
use crate::protocol::rma::regions::{Regions, View};
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{BadFrame, FRAME_COST, RangeList, flag};

/// A list this long is acked at once, although more keeps coming. For shorter ones, a frame for each ack would cost more
/// than the initiator gains.
const PROMPT_ACK_LEN: u64 = 256 << 10;

impl Responder {
    /// Takes a `WRITE` frame.
    pub(super) fn on_write(
        &mut self,
        state: &mut EndpointState,
        receiver: &mut Receiver,
        flags: u8,
        body: Span<'_>,
    ) -> Result<(), BadFrame> {
        let (list, ranges) = parse_list(body)?;
        // A list costs credit only with its last byte, so nothing else would bound the refusals that we owe.
        if self.arriving.is_some() && ranges.left() != 0 {
            return Err(BadFrame("a list of ranges before the bytes of the last"));
        }
        self.write_is_refused &= flags & flag::FIRST == 0;
        let view = state.regions.check(&list.handle, self.peer, Direction::Write);
        if let Err(fault) = view.and_then(|view| view.check_ranges(needed_ranges(&ranges, list.least_len.get()))) {
            self.refuse_write(receiver, list.op, fault);
        }
        self.arriving = Some(ArrivingList { list, is_last: flags & flag::LAST != 0, len: ranges.left(), ranges });
        self.on_write_data(state, receiver, 0, None)
    }

    pub(crate) fn arriving_len(&self) -> Option<u64> {
        self.arriving.as_ref().map(|arriving| arriving.len)
    }

    /// What the arriving list may write. The handle may have gone stale since the last bytes, which refuses the write.
    fn view_of_list<'a>(&mut self, regions: &'a Regions, receiver: &mut Receiver) -> Option<View<'a>> {
        let RangeList { handle, op, .. } = self.arriving.as_ref().filter(|_| !self.write_is_refused)?.list;
        let view = regions.check(&handle, self.peer, Direction::Write);
        view.inspect_err(|&fault| self.refuse_write(receiver, op, fault)).ok()
    }

    /// Where up to `len` of the next bytes of the arriving list belong. A stale handle gives none, and the write is then
    /// refused when those bytes come.
    pub(crate) fn write_destinations<'a>(&'a mut self, regions: &'a Regions, len: usize) -> Destinations<'a> {
        let Some(arriving) = self.arriving.as_ref().filter(|_| !self.write_is_refused) else {
            return Destinations::new();
        };
        let Ok(view) = regions.check(&arriving.list.handle, self.peer, Direction::Write) else {
            return Destinations::new();
        };
        self.staging.destinations(view.memory, view.locate(up_to(arriving.ranges.iter(), len as u64)))
    }

    /// Takes `len` bytes of a `WRITE_DATA` frame. If `data` is `None`, the link has put them in place.
    pub(crate) fn on_write_data(
        &mut self,
        state: &mut EndpointState,
        receiver: &mut Receiver,
        len: usize,
        data: Option<Span<'_>>,
    ) -> Result<(), BadFrame> {
        if (data.is_some() || self.staging.is_used())
            && let (Some(view), Some(arriving)) = (self.view_of_list(&state.regions, receiver), &self.arriving)
        {
            let (ranges, op) = (view.locate(up_to(arriving.ranges.iter(), len as u64)), arriving.list.op);
            if let Err(fault) = self.staging.store(view.memory, ranges, data, Caching::of_transfer(arriving.len)) {
                self.refuse_write(receiver, op, fault);
            }
        }
        let arriving = self.arriving.as_mut().filter(|arriving| arriving.ranges.left() >= len as u64);
        arriving.ok_or(BadFrame("more RMA data than its ranges hold"))?.ranges.advance(len as u64);
        let Some(arrived) = self.arriving.take_if(|arriving| arriving.ranges.left() == 0) else { return Ok(()) };
        self.end_list(receiver, arrived.list.op, arrived.is_last && !self.write_is_refused);
        if arrived.len >= PROMPT_ACK_LEN {
            receiver.owe_ack_frame(0);
        }
        receiver.advance(state, self.peer.connection.token(), FRAME_COST)
    }

    /// If the list's bytes are on their way to a GPU, its ack waits for them.
    fn end_list(&mut self, receiver: &mut Receiver, op: U64, is_last: bool) {
        if self.staging.end_write_list(op) {
            receiver.owe(Response::GpuWrite { op, is_last });
        } else {
            self.count_served_if(is_last);
        }
    }

    /// Owes the peer an `ANSWER` with the fault, and discards the rest of the write.
    fn refuse_write(&mut self, receiver: &mut Receiver, op: U64, fault: RmaFault) {
        if !std::mem::replace(&mut self.write_is_refused, true) {
            self.end_list(receiver, op, false);
            receiver.owe(self.refuse(op, fault));
        }
    }

    /// The next message tells of the latest write. Returns false if it is to be dropped, because that write was refused.
    pub(crate) fn accept_completion_message(&mut self) -> bool {
        if !self.write_is_refused {
            self.staging.expect_completion_message();
        }
        !self.write_is_refused
    }

    pub(crate) fn holds_received_messages(&self) -> bool {
        self.staging.holds_messages()
    }

    /// Keeps a message if it, or one before it, tells of bytes that are not yet in place. Otherwise gives it back.
    pub(crate) fn hold_behind_gpu_writes(&mut self, message: Slot) -> Option<Slot> {
        self.staging.hold_message(message)
    }
}
