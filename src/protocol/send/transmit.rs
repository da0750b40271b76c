//! Feeding the links with what is queued, as credit and room allow: our own operations, and the responses that we owe.
//!
//! A connection that has anything to send or to tidy up is marked *dirty*, and transmits at the end of the round.

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::budget::Demand;
use super::sender::CreditState;
use super::writer::{FrameWriter, Step};
use crate::link::Links;
use crate::memory::Slot;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::Protocol;
use crate::protocol::open::Phase;
use crate::protocol::rma::RmaState;
use crate::protocol::state::EndpointState;
use crate::protocol::wire::kind;

/// About the most bulk data that the call which starts an RMA or a long message copies. More finishes more of them within their
/// calls, and keeps other threads out for longer.
pub(super) const CALL_QUOTA: usize = 1 << 20;
/// The same for a round of progress, shared by all connections. A small message may wait for two rounds, and one attempt at an event may make five.
const ROUND_QUOTA: usize = 256 << 10;

impl Protocol {
    /// Lets every dirty connection transmit, and frees those that have ended. Those with more to do stay dirty.
    #[inline(never)]
    pub(in crate::protocol) fn transmit_dirty(&mut self) {
        let (mut quota, mut unserved) = (ROUND_QUOTA, 0);
        for _ in 0..self.conns.state.dirty.len() {
            let Some(token) = self.conns.state.dirty.pop_front() else { break };
            let Some((conn, state)) = self.conns.at(token) else { continue };
            let had_quota = quota != 0;
            conn.sender.is_dirty = false;
            conn.transmit(state, &mut self.links, &mut quota);
            if conn.lifecycle.has_channel() {
                self.links.push(conn.route);
            }
            unserved += usize::from(conn.sender.is_dirty && !had_quota);
            if conn.phase() == Phase::Ended && !conn.events.is_wanted() && !conn.rma.is_copying_to_gpu() {
                state.send_budget.set_demand(&mut conn.sender.demand, Demand::Idle);
                self.conns.free(token);
            }
        }
        if self.conns.state.closer.is_some() && self.conns.have_all_ended() {
            self.conns.state.woken.extend(self.conns.state.closer.take());
        }
        let state = &mut self.conns.state;
        state.wake_acceptor();
        // The connections that found the quota spent have the first use of the next.
        state.dirty.rotate_right(unserved);
        state.regions.deregister_released(&mut self.links);
        if state.receive_budget.needs_review() {
            self.conns.review_admission_queue();
        }
    }
}

impl Conn {
    /// Has the connection transmit at the end of this round of progress.
    #[cold]
    #[inline(never)]
    pub(crate) fn mark_dirty(&mut self, state: &mut EndpointState) {
        self.sender.fast_send_below = 0;
        if !std::mem::replace(&mut self.sender.is_dirty, true) {
            state.dirty.push_back(self.id.token());
        }
    }

    /// Hands the link what can be sent. The caller decides when the link sends it on.
    pub(super) fn transmit(&mut self, state: &mut EndpointState, links: &mut Links, quota: &mut usize) {
        self.finish_gpu_copies(state);
        self.review_credit(state);
        if !matches!(self.phase(), Phase::Parting | Phase::Ended) {
            self.transmit_frames(state, links, quota);
        }
        self.sender.release_messages_before(state, self.sender.first_number());
        self.advance_lifecycle(state, links);
        self.watch_gpu_copies(state);
        if self.sender.is_backpressured() {
            self.offer_room(state);
        }
        self.sender.fast_send_below = self.fast_send_limit();
    }

    fn transmit_frames(&mut self, state: &mut EndpointState, links: &mut Links, quota: &mut usize) {
        // These must not wait behind bulk data, which may keep the link full.
        if !self.receiver.owes_handshake() {
            self.send_flow_control(links);
        }
        let had_responses = self.receiver.owes_responses();
        let datagrams_may_go = self.uses_datagrams().then_some(self.lifecycle.is_confirmed());
        let (mut out, rma) = self.writer(links, quota);
        rma.initiator.forget_revoked_grants(&mut out);
        while advance(state, &mut out, rma, datagrams_may_go) == Step::Advanced {}
        if *quota == 0 && (!self.sender.backlog.is_empty() || self.receiver.owes_responses()) {
            self.mark_dirty(state);
        }
        self.note_frames_sent(state);
        self.complete_finished(state);
        if self.sender.demand == Demand::Flowing && self.sender.credit_state != CreditState::Enough {
            state.send_budget.set_demand(&mut self.sender.demand, Demand::Contending);
        }
        if had_responses {
            self.review_credit(state);
        }
        self.send_flow_control(links);
    }

    /// Sends the frames that keep the two directions flowing: credit, the lack of it, and acks.
    fn send_flow_control(&mut self, links: &mut Links) {
        if !self.lifecycle.has_opened() {
            return;
        }
        self.send_credit(links);
        if self.sender.credit_state == CreditState::Blocked
            && self.send_unsequenced(links, kind::BLOCKED, 0, U32::new(self.sender.limit).as_bytes())
        {
            self.sender.credit_state = CreditState::BlockedAndTold;
        }
        if let Some(flags) = self.receiver.owed_ack_frame()
            && self.send_unsequenced(links, kind::ACK, flags, &[])
        {
            self.receiver.note_ack_frame_sent();
        }
    }

    /// Gives the peer back the credit beyond the minimum, if we have had little use for it since we began to watch it.
    pub(crate) fn return_surplus_credit(&mut self, links: &mut Links) {
        let (surplus, used) =
            (self.sender.surplus_credit(), self.sender.sent.wrapping_sub(self.sender.sent_at_surplus));
        if used < surplus / 8 && self.sender.backlog.is_empty() && self.lifecycle.takes_operations() {
            self.writer(links, &mut 0).0.write(kind::RETURN, 0, &[U32::new(surplus).as_bytes().into()], surplus);
            self.sender.sent_at_return = self.sender.sent;
        }
    }

    pub(crate) fn send_unsequenced(&mut self, links: &mut Links, kind: u8, flags: u8, bytes: &[u8]) -> bool {
        self.writer(links, &mut 0).0.write_unsequenced(kind, flags, bytes)
    }

    fn writer<'a>(&'a mut self, links: &'a mut Links, quota: &'a mut usize) -> (FrameWriter<'a>, &'a mut RmaState) {
        let Self { route, capabilities, sender, receiver, rma, .. } = self;
        (FrameWriter { link: links.of(*route), channel: route.channel, capabilities, sender, receiver, quota }, rma)
    }
}

/// Sends a frame or a transfer. Our operations and our responses alternate, so that a long RMA in one direction never holds up the
/// other. `datagrams_may_go` is `None` unless the connection uses datagrams.
fn advance(
    state: &mut EndpointState,
    out: &mut FrameWriter<'_>,
    rma: &mut RmaState,
    datagrams_may_go: Option<bool>,
) -> Step {
    for is_response in [!out.sender.has_responded_last, out.sender.has_responded_last] {
        let step = if is_response {
            rma.responder.advance_response(state, out)
        } else {
            advance_backlog(state, out, rma, datagrams_may_go)
        };
        if step == Step::Advanced {
            out.sender.has_responded_last = is_response;
            return step;
        }
    }
    Step::Stalled
}

fn advance_backlog(
    state: &mut EndpointState,
    out: &mut FrameWriter<'_>,
    rma: &mut RmaState,
    datagrams_may_go: Option<bool>,
) -> Step {
    let responses_sent = out.receiver.response_numbers().start;
    let Some(queued) = out.sender.backlog.front().filter(|queued| queued.after_responses <= responses_sent) else {
        return Step::Stalled;
    };
    if let Some(message) = queued.long_message.clone() {
        return if rma.initiator.blocks_sends() { Step::Stalled } else { out.advance_long_message(state, &message) };
    }
    if let Some(may_go) = datagrams_may_go {
        let is_sent = |message: &Slot| may_go && out.link.send_datagram(out.channel, message.bytes().into());
        if !queued.message.as_ref().is_none_or(is_sent) {
            return Step::Stalled;
        }
        out.sender.note_progress();
        out.sender.pop_backlog(state);
        return Step::Advanced;
    }
    if out.sender.head().is_rma {
        return rma.initiator.advance(state, out);
    }
    if rma.initiator.blocks_sends() && out.sender.head_has_message() {
        Step::Stalled
    } else {
        out.finish_head(state, 0)
    }
}
