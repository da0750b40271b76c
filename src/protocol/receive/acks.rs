//! Sending the acks that have found no reply to ride on.

use super::receiver::ACK_BATCH;
use crate::link::{Header, Links};
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::Protocol;
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{MIN_CREDIT, kind};

impl Protocol {
    /// The caller has run out of work, so this sends every ack that may not be delayed.
    #[inline(always)]
    pub(crate) fn send_acks(&mut self) {
        if !self.conns.state.ack_when_idle.is_empty() {
            self.send_idle_acks();
        }
        self.send_due_acks();
    }

    /// Sends the acks that cover a whole batch, and urgent credit.
    #[inline(always)]
    pub(in crate::protocol) fn send_due_acks(&mut self) {
        if !self.conns.state.ack_next_round.is_empty() {
            self.send_batch_acks();
        }
    }

    #[inline(never)]
    fn send_idle_acks(&mut self) {
        self.conns.state.events.note_outgoing();
        let mut tokens = std::mem::take(&mut self.conns.state.ack_when_idle);
        for token in tokens.drain(..) {
            if let Some((conn, state)) = self.conns.at(token) {
                conn.receiver.acks_when_idle = false;
                conn.send_ack(state, &mut self.links, 1);
            }
        }
        self.conns.state.ack_when_idle = tokens;
    }

    #[inline(never)]
    fn send_batch_acks(&mut self) {
        while let Some(token) = self.conns.state.ack_next_round.pop() {
            if let Some((conn, state)) = self.conns.at(token) {
                conn.receiver.acks_next_round = false;
                conn.note_frames_sent(state);
                conn.send_ack(state, &mut self.links, ACK_BATCH);
            }
        }
    }
}

impl Conn {
    /// Sends an ack if it would advance the acked position by `least` or more, or if new credit is urgent. A `CREDIT`
    /// frame carries the ack.
    fn send_ack(&mut self, state: &mut EndpointState, links: &mut Links, least: u32) {
        self.review_credit_if_due(state);
        let ack = self.receiver.ackable();
        let is_due = ack.wrapping_sub(self.receiver.ack_sent) >= least;
        if !self.is_open() || !is_due && !self.credit_is_urgent() {
            return;
        }
        // Credit that needs a packet of its own is a reason for a larger target, which lets it wait for an ack.
        self.receiver.credit.may_grow |= !is_due && self.receiver.credit.target == MIN_CREDIT;
        if self.owes_credit() {
            self.send_credit(links);
            links.push(self.route);
        } else if links.send_now(self.route, Header::new(kind::ACK, 0, 0, ack), &[]) {
            self.receiver.ack_sent = ack;
        } else {
            self.receiver.owe_ack_frame(0);
        }
    }
}
