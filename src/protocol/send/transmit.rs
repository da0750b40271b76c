//! Feeding the links with what is queued, as credit and room allow: our own operations, and what we owe our peers.

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use crate::error::{DisconnectReason, Error};
use crate::link::Links;
use crate::memory::Slot;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::Protocol;
use crate::protocol::events::tickets::Ticket;
use crate::protocol::ids::Recipient;
use crate::protocol::open::peer::Phase;
use crate::protocol::rma::RmaState;
use crate::protocol::send::budget::Demand;
use crate::protocol::send::writer::{FrameWriter, Step};
use crate::protocol::settings::MAX_MESSAGE;
use crate::protocol::state::EndpointState;
use crate::protocol::wire::kind;

/// About the most bulk data that the call which starts a transfer copies.
pub(crate) const ALLOWANCE: usize = 1 << 20;
/// The same for a round of progress. A message may wait for two rounds, and one attempt at an event may make five.
const ROUND_ALLOWANCE: usize = 256 << 10;

impl Protocol {
    /// Gives every dirty connection a turn. Those with more to do stay dirty.
    #[inline(never)]
    pub(crate) fn pump_dirty(&mut self) {
        let (conns, state) = (&mut self.core.conns, &mut self.core.state);
        let (mut allowance, mut unserved) = (ROUND_ALLOWANCE, 0);
        for _ in 0..state.dirty.len() {
            let Some(token) = state.dirty.pop_front() else { break };
            let Some(conn) = conns.get_mut(token as usize) else { continue };
            let had_allowance = allowance != 0;
            conn.dirty = false;
            conn.pump(state, &mut self.links, &mut allowance);
            if !conn.lifecycle.channel_closed {
                self.links.push(conn.route);
            }
            unserved += usize::from(conn.dirty && !had_allowance);
            if conn.phase == Phase::Ended && !conn.wants_events && !conn.rma.is_landing() {
                conn.deadlines.unschedule(&mut state.timers, token);
                state.send_budget.set_demand(&mut conn.sender.demand, Demand::Resting);
                state.add_connections(-(conn.counters.connections_opened as isize));
                conn.count_undelivered(state);
                state.past.add(&conn.totals());
                conns.remove(token as usize);
            }
        }
        let is_quiet = |_: &mut _| conns.iter().all(|(_, conn)| conn.phase == Phase::Ended);
        state.woken.extend(state.awaits_quiet.take_if(is_quiet));
        state.offer_request();
        // Those that found the allowance spent have the first use of the next.
        state.dirty.rotate_right(unserved);
        state.regions.deregister_released(&mut self.links);
        if state.receive_budget.needs_look {
            self.core.serve_line();
        }
    }
}

impl Conn {
    /// Hands the link what can be sent. The caller decides when that leaves.
    pub(crate) fn pump(&mut self, state: &mut EndpointState, links: &mut Links, allowance: &mut usize) {
        if self.rma.uses_gpu() {
            self.settle_copies(state);
        }
        self.review_credit(state);
        if !matches!(self.phase, Phase::Parting | Phase::Ended) {
            // These must not wait behind bulk data, which may keep the link full.
            if !self.receiver.owes_handshake() {
                self.send_signals(links);
            }
            let had_replies = !self.receiver.replies.is_empty();
            let datagrams = self.uses_datagrams().then_some(self.lifecycle.confirmed);
            let (mut out, rma) = self.outlet(links, allowance);
            rma.ours.grants.forget_revoked(&mut out);
            while advance_either(state, &mut out, rma, datagrams) == Step::Advanced {}
            if *allowance == 0 && !(self.sender.backlog.is_empty() && self.receiver.replies.is_empty()) {
                self.mark_dirty(state);
            }
            self.deadlines.has_sent = true;
            self.touch(state);
            self.retire(state);
            if self.phase == Phase::Open && self.lifecycle.link_timeout != self.limits.peer_timeout() {
                self.lifecycle.link_timeout = self.limits.peer_timeout();
                links.of(self.route).set_peer_timeout(self.route.channel, self.lifecycle.link_timeout);
            }
            if self.sender.demand == Demand::Flowing && self.sender.is_blocked() {
                state.send_budget.set_demand(&mut self.sender.demand, Demand::Full);
            }
            if had_replies {
                self.review_credit(state);
            }
            self.send_signals(links);
            if self.phase == Phase::Leaving {
                self.advance_close(state, links);
            }
        }
        if self.phase == Phase::Ended && !std::mem::replace(&mut self.lifecycle.channel_closed, true) {
            // It tells a peer that is closing that nothing was lost.
            if self.lifecycle.peer_closed && self.receiver.ackable() != self.receiver.ack_sent {
                self.emit_unsequenced(links, kind::ACK, 0, &[]);
                links.push(self.route);
            }
            links.of(self.route).close(self.route.channel);
        }
        if self.rma.uses_gpu() {
            self.watch_copies(state);
        }
        if self.crowd.listed {
            self.offer_room(state);
        }
        let direct = self.takes_operations()
            && !self.dirty
            && self.sender.backlog.is_empty()
            && self.crowd.waiters.is_empty()
            && self.receiver.replies.is_empty()
            && !self.rma.ours.holds_messages_back()
            && !self.uses_datagrams();
        self.sender.direct_below = if direct { self.peer.max_message.min(MAX_MESSAGE) + 1 } else { 0 };
    }

    /// Sends the frames that keep the two directions flowing: credit, the lack of it, and acks.
    fn send_signals(&mut self, links: &mut Links) {
        // After a rejection, or before the handshake is through, there is nobody to signal to.
        if self.phase != Phase::Open && !self.lifecycle.owes_close {
            return;
        }
        self.send_credit(links);
        if let Some(limit) = self.sender.untold_block()
            && self.emit_unsequenced(links, kind::BLOCKED, 0, U32::new(limit).as_bytes())
        {
            self.sender.note_block_told();
        }
        if let Some(flags) = self.receiver.signal
            && self.emit_unsequenced(links, kind::ACK, flags, &[])
        {
            self.receiver.signal = None;
        }
    }

    /// Gives the peer back the credit beyond the floor, if we have had little use for it since it was last seen.
    pub(crate) fn return_surplus(&mut self, links: &mut Links) {
        let (surplus, used) = (self.sender.surplus(), self.sender.sent.wrapping_sub(self.sender.sent_at_surplus));
        if used < surplus / 8 && self.sender.backlog.is_empty() && self.takes_operations() {
            self.outlet(links, &mut 0).0.emit(kind::RETURN, 0, &[U32::new(surplus).as_bytes().into()], surplus);
        }
    }

    fn outlet<'a>(&'a mut self, links: &'a mut Links, allowance: &'a mut usize) -> (FrameWriter<'a>, &'a mut RmaState) {
        let Self { route, capabilities, sender, receiver, rma, .. } = self;
        (FrameWriter { link: links.of(*route), channel: route.channel, capabilities, sender, receiver, allowance }, rma)
    }

    fn emit_unsequenced(&mut self, links: &mut Links, kind: u8, flags: u8, bytes: &[u8]) -> bool {
        self.outlet(links, &mut 0).0.emit_unsequenced(kind, flags, bytes)
    }

    fn advance_close(&mut self, state: &mut EndpointState, links: &mut Links) {
        // Whoever holds the ticket of one of our operations should get its true outcome.
        let awaited =
            self.sender.ops.iter().any(|op| op.to == Recipient::Ticket && !state.tickets.has_ended(Ticket(op.value)));
        if !(self.sender.backlog.is_empty() && self.receiver.replies.is_empty() && self.rma.ours.is_idle()) || awaited {
            // Said at once, so that the peer does not wait for acks that will never come. It must follow `WELCOME`.
            if self.lifecycle.owes_leaving && !self.receiver.owes_handshake() {
                let last = U32::new(self.receiver.received);
                self.lifecycle.owes_leaving = !self.emit_unsequenced(links, kind::LEAVING, 0, last.as_bytes());
            }
        } else if self.lifecycle.owes_close && !self.emit_unsequenced(links, kind::CLOSE, 0, &[]) {
        } else if self.capabilities.outlasts_close {
            self.sender.acked = self.sender.sent;
            self.end(state, DisconnectReason::Closed, Error::Closed);
        } else {
            // Closing a socket with unread input resets it, which could destroy our last frames on their way.
            self.phase = Phase::Parting;
            links.of(self.route).finish(self.route.channel);
        }
    }
}

/// Our operations and our replies take turns, so that a long RMA in one direction never holds up the other. If the
/// connection uses `datagrams`, that says whether they may go yet.
fn advance_either(
    state: &mut EndpointState,
    out: &mut FrameWriter<'_>,
    rma: &mut RmaState,
    datagrams: Option<bool>,
) -> Step {
    for reply in [!rma.replied_last, rma.replied_last] {
        let step =
            if reply { rma.theirs.advance_reply(state, out) } else { advance_backlog(state, out, rma, datagrams) };
        if step == Step::Advanced {
            rma.replied_last = reply;
            return step;
        }
    }
    Step::Stalled
}

fn advance_backlog(
    state: &mut EndpointState,
    out: &mut FrameWriter<'_>,
    rma: &mut RmaState,
    datagrams: Option<bool>,
) -> Step {
    let Some(queued) = out.sender.backlog.front().filter(|queued| queued.after_replies <= out.receiver.replies_sent)
    else {
        return Step::Stalled;
    };
    if let Some(message) = queued.long.clone() {
        return if rma.ours.holds_messages_back() { Step::Stalled } else { out.advance_long_message(state, &message) };
    }
    let Some(may_go) = datagrams else {
        let is_rma = out.sender.next_op().is_rma;
        return if is_rma { rma.ours.advance(state, out) } else { rma.ours.send_message(state, out, 0) };
    };
    let is_sent = |message: &Slot| may_go && out.link.send_datagram(out.channel, message.bytes().into());
    if !queued.message.as_ref().is_none_or(is_sent) {
        return Step::Stalled;
    }
    out.sender.progressed = true;
    out.sender.pop_queued(state);
    Step::Advanced
}
