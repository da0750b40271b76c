//! Completing operations in order, as the peer acks them or they fail.

use std::ops::ControlFlow::{Break, Continue};

use super::sender::{Awaits, Op};
use crate::protocol::conn::Conn;
use crate::protocol::events::ConnectionEvent;
use crate::protocol::ids::Ticket;
use crate::protocol::report::{Fault, Recipient};
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{BadFrame, reached};

impl Conn {
    /// Handles the ack in a frame's header, and completes the operations that it covers.
    #[inline(always)]
    pub(crate) fn on_ack(&mut self, state: &mut EndpointState, ack: u32) -> Result<(), BadFrame> {
        let sender = &mut self.sender;
        if ack == sender.acked {
            return Ok(());
        }
        if ack.wrapping_sub(sender.acked) > sender.sent.wrapping_sub(sender.acked) {
            return Err(BadFrame("an ack of something never sent"));
        }
        sender.acked = ack;
        sender.note_progress();
        self.rma.initiator.on_ack(ack);
        self.complete_finished(state);
        if !self.sender.is_fast() || self.sender.is_backpressured() {
            self.mark_dirty(state);
        }
        Ok(())
    }

    /// Completes the operations at the front that have nothing left to wait for.
    #[inline(always)]
    pub(crate) fn complete_finished(&mut self, state: &mut EndpointState) {
        // Nearly all are acked messages that get an event or none, so those are dealt with in a batch.
        let (acked, is_wanted, mut silent, mut is_unusual) = (self.sender.acked, self.events.is_wanted(), 0, false);
        self.events.add_successes(
            &mut state.events,
            self.id.token(),
            &mut self.sender.ops,
            #[inline(always)]
            |op| match (op.awaits, op.to) {
                (Awaits::MessageAck, _) if !reached(acked, op.end) => Break(()),
                (Awaits::MessageAck, Recipient::Event) if is_wanted => Continue(Some(op.value)),
                (Awaits::MessageAck, Recipient::Silent | Recipient::Nobody) => {
                    silent += 1;
                    Continue(None)
                }
                _ => {
                    is_unusual = true;
                    Break(())
                }
            },
        );
        if silent != 0 {
            state.send_budget.remove(&mut self.sender.usage, silent, 0);
        }
        if is_unusual {
            self.complete_any_finished(state);
        }
    }

    #[cold]
    #[inline(never)]
    fn complete_any_finished(&mut self, state: &mut EndpointState) {
        while self.first_is_finished() {
            self.complete_first(state);
            self.sender.ops.remove_first();
        }
    }

    fn first_is_finished(&self) -> bool {
        let sender = &self.sender;
        let first = sender.ops.front().filter(|_| sender.first_number() < sender.head_number());
        let has_arrived = first.is_some_and(|op| match op.awaits {
            Awaits::MessageAck | Awaits::RmaAck => reached(sender.acked, op.end),
            Awaits::Transfer => false,
            Awaits::Nothing => true,
        });
        has_arrived && !self.rma.initiator.is_still_copying(sender.first_number())
    }

    fn complete_first(&mut self, state: &mut EndpointState) {
        if self.sender.ops.front().is_some_and(|op| op.is_rma) {
            self.finish_first_rma(state);
        }
        let Some(&Op { to, value, fault, .. }) = self.sender.ops.front() else { return };
        let (event, may_go_unreported) = match to {
            Recipient::Event => (Some(value), true),
            Recipient::Silent => (fault.map(|_| value), true),
            Recipient::Nobody => (None, true),
            Recipient::Ticket => {
                let outcome = fault.map_or(Ok(None), |fault| Err(fault.into()));
                let follow_up = state.tickets.resolve(Ticket(value), outcome, &mut state.woken);
                if let (Some(Fault::Rma(fault)), None) = (fault, follow_up.event) {
                    self.rma.initiator.failures().note_unseen(Ticket(value));
                    if follow_up.is_abandoned {
                        self.rma.initiator.failures().note_abandoned(Ticket(value), fault);
                    }
                }
                (follow_up.event, follow_up.may_go_unreported)
            }
        };
        if let Some(Fault::Disconnected | Fault::TimedOut) = fault {
            self.sender.has_losses = true;
            self.sender.unreported_losses += u64::from(may_go_unreported);
        }
        match event.filter(|_| self.events.is_wanted()) {
            Some(context) => {
                self.add_event(state, fault.map_or(ConnectionEvent::Sent, ConnectionEvent::SendFailed), context);
            }
            None => self.release_operation(state, fault),
        }
    }

    /// An operation stops counting against the budget: the program has taken its event, or there is none.
    #[inline(always)]
    pub(crate) fn release_operation(&mut self, state: &mut EndpointState, fault: Option<Fault>) {
        state.send_budget.remove(&mut self.sender.usage, 1, 0);
        if let Some(Fault::Rma(_)) = fault {
            self.rma.initiator.failures().note_reported();
        }
    }

    /// Fails every operation that is still in the backlog, or has a frame past the position `last`. A link's own
    /// transfers fail only if `link_has_ended`.
    pub(crate) fn fail_operations(&mut self, state: &mut EndpointState, last: u32, fault: Fault, link_has_ended: bool) {
        let head = self.sender.head_number();
        for number in self.sender.ops.numbers() {
            let Some(op) = self.sender.op(number) else { break };
            let is_lost = match op.awaits {
                Awaits::Transfer => link_has_ended,
                Awaits::MessageAck | Awaits::RmaAck => !reached(last, op.end),
                Awaits::Nothing => false,
            };
            if is_lost || number >= head {
                op.fault.get_or_insert(fault);
            }
            if is_lost {
                op.awaits = Awaits::Nothing;
            }
        }
        while !self.sender.backlog.is_empty() {
            self.sender.pop_backlog(state);
        }
        self.sender.release_messages_before(state, u64::MAX);
        self.complete_finished(state);
    }

    /// Whether something is left to send, or the holder of a ticket still waits for an operation's true outcome.
    pub(crate) fn has_work_before_close(&self, state: &mut EndpointState) -> bool {
        let is_awaited = self.sender.ops.iter().filter_map(Op::ticket).any(|ticket| !state.tickets.has_ended(ticket));
        !self.sender.backlog.is_empty() || self.receiver.owes_responses() || !self.rma.initiator.is_idle() || is_awaited
    }
}
