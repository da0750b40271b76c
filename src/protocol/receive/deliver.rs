//! Taking a message in, short or long, and passing it on to the connection's event queue.

use super::long_message::LongMessage;
use crate::memory::{Slot, Span};
use crate::protocol::conn::Conn;
use crate::protocol::settings::MAX_SHORT_MESSAGE;
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{BadFrame, FRAME_COST, MIN_CREDIT, cost};

impl Conn {
    /// What the two gates of the fast path should be: see [`Receiver`](super::Receiver). The stored gates may be stricter.
    pub(super) fn receive_gates(&self) -> (usize, bool) {
        let is_fast = self.is_open() && self.lifecycle.is_confirmed();
        let delivers_directly = !self.events.holds_messages() && !self.rma.responder.holds_received_messages();
        (if is_fast { self.max_short_message() + 1 } else { 0 }, delivers_directly)
    }

    pub(crate) fn update_receive_gates(&mut self) {
        (self.receiver.fast_receive_below, self.receiver.delivers_directly) = self.receive_gates();
    }

    /// Takes a `MESSAGE` frame whose length and ack have been dealt with.
    #[inline(always)]
    pub(super) fn on_short_message(&mut self, state: &mut EndpointState, flags: u8, body: Span<'_>) {
        if let Err(bad) = self.receiver.spend_credit(cost(body.len())) {
            return self.refuse_frame(state, bad);
        }
        self.receiver.plan_ack(state, self.id.token(), flags);
        if !self.receiver.delivers_directly {
            return self.store_and_deliver(state, body);
        }
        debug_assert!(self.receive_gates().1);
        let message = self.store(state, body);
        self.events.add_message(&mut state.events, self.id.token(), message);
    }

    #[inline(always)]
    fn store(&mut self, state: &mut EndpointState, body: Span<'_>) -> Slot {
        self.counters.messages_received += 1;
        self.receiver.credit.arrived += u64::from(cost(body.len()));
        let message = state.pool.fill(&[body]);
        self.counters.bytes_received += body.len() as u64;
        message
    }

    #[inline(never)]
    fn store_and_deliver(&mut self, state: &mut EndpointState, body: Span<'_>) {
        let message = self.store(state, body);
        self.deliver(state, message);
    }

    fn deliver(&mut self, state: &mut EndpointState, message: Slot) {
        if let Some(message) = self.rma.responder.hold_behind_gpu_writes(message) {
            self.queue_message(state, message);
        }
    }

    pub(super) fn on_datagram(&mut self, state: &mut EndpointState, body: Span<'_>) {
        let is_valid = self.is_open() && self.uses_datagrams() && body.len() <= self.peer.max_send_size;
        if is_valid && self.has_room_for_datagram(state) {
            self.note_heard(state);
            self.store_and_deliver(state, body);
            if self.receiver.unread() > MIN_CREDIT {
                self.review_credit(state);
            }
        }
    }

    /// Takes an `ANNOUNCE` frame.
    pub(super) fn begin_long_message(
        &mut self,
        state: &mut EndpointState,
        flags: u8,
        len: usize,
    ) -> Result<(), BadFrame> {
        if len <= MAX_SHORT_MESSAGE || len > self.peer.max_send_size || self.receiver.long_message.is_some() {
            return Err(BadFrame("a long message that is short, over the agreed limit or out of turn"));
        }
        self.receiver.spend_credit(FRAME_COST)?;
        self.receiver.credit.arrived += u64::from(FRAME_COST);
        self.receiver.long_message = Some(LongMessage::new(len, flags));
        self.review_credit(state);
        let is_wholly_charged = len <= MIN_CREDIT.max(self.unspent());
        let has_slot = self.receiver.long_message.as_mut().is_none_or(|it| it.prepare_slot(state, is_wholly_charged));
        if has_slot { Ok(()) } else { Err(BadFrame("a message for which this process can get no memory")) }
    }

    /// Takes `len` bytes of a `MESSAGE_DATA` frame. If `data` is `None`, the link has put them in place.
    pub(super) fn continue_long_message(
        &mut self,
        state: &mut EndpointState,
        len: usize,
        data: Option<Span<'_>>,
    ) -> Result<(), BadFrame> {
        let receiver = &mut self.receiver;
        if receiver.long_message.as_ref().is_none_or(|message| len > message.missing()) {
            return Err(BadFrame("more than it had announced"));
        }
        receiver.spend_credit(len as u32)?;
        receiver.credit.arrived += len as u64;
        state.receive_budget.movement += u64::from(receiver.long_message.as_ref().is_some_and(|it| it.has_overdrawn));
        self.fill_long_message(len, data);
        let receiver = &mut self.receiver;
        let Some(message) = receiver.long_message.take_if(|message| message.missing() == 0) else { return Ok(()) };
        // The next one starts with the minimum credit, and leaves the memory to the connections that wait for it.
        if message.has_waited && state.receive_budget.queue_has_reader {
            receiver.reset_credit_target();
        }
        receiver.plan_ack(state, self.id.token(), message.flags);
        self.counters.messages_received += 1;
        self.counters.bytes_received += message.filled() as u64;
        if self.events.has_sleeping_reader() {
            self.note_demand(state);
        }
        if let Some(slot) = message.into_slot() {
            self.deliver(state, slot);
        }
        Ok(())
    }
}
