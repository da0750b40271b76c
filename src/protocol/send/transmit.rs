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
use crate::protocol::rma::Rma;
use crate::protocol::send::budget::Demand;
use crate::protocol::send::writer::{Outlet, Step};
use crate::protocol::settings::MAX_MESSAGE;
use crate::protocol::state::Hub;
use crate::protocol::wire::kind;

/// About the most bulk data that the call which starts a transfer copies.
pub(crate) const ALLOWANCE: usize = 1 << 20;
/// The same for a round of progress. A message may wait for two rounds, and one attempt at an event may make five.
const ROUND_ALLOWANCE: usize = 256 << 10;

impl Protocol {
    /// Gives every dirty connection a turn. Those with more to do stay dirty.
    #[inline(never)]
    pub(crate) fn pump_dirty(&mut self) {
        let (conns, hub) = (&mut self.core.conns, &mut self.core.hub);
        let (mut allowance, mut unserved) = (ROUND_ALLOWANCE, 0);
        for _ in 0..hub.dirty.len() {
            let Some(token) = hub.dirty.pop_front() else { break };
            let Some(conn) = conns.get_mut(token as usize) else { continue };
            let had_allowance = allowance != 0;
            conn.dirty = false;
            conn.pump(hub, &mut self.links, &mut allowance);
            if !conn.life.channel_closed {
                self.links.push(conn.route);
            }
            unserved += usize::from(conn.dirty && !had_allowance);
            if conn.phase == Phase::Ended && !conn.wants_events && !conn.rma.is_landing() {
                conn.clock.unschedule(&mut hub.timers, token);
                hub.send_budget.set_demand(&mut conn.tx.demand, Demand::Resting);
                hub.add_connections(-(conn.counters.connections_opened as isize));
                conn.count_undelivered(hub);
                hub.past.add(&conn.totals());
                conns.remove(token as usize);
            }
        }
        let is_quiet = |_: &mut _| conns.iter().all(|(_, conn)| conn.phase == Phase::Ended);
        hub.woken.extend(hub.awaits_quiet.take_if(is_quiet));
        hub.offer_request();
        // Those that found the allowance spent have the first use of the next.
        hub.dirty.rotate_right(unserved);
        hub.regions.deregister_released(&mut self.links);
        if hub.receive_budget.needs_look {
            self.core.serve_line();
        }
    }
}

impl Conn {
    /// Hands the link what can be sent. The caller decides when that leaves.
    pub(crate) fn pump(&mut self, hub: &mut Hub, links: &mut Links, allowance: &mut usize) {
        if self.rma.uses_gpu() {
            self.settle_copies(hub);
        }
        self.review_credit(hub);
        if !matches!(self.phase, Phase::Parting | Phase::Ended) {
            // These must not wait behind bulk data, which may keep the link full.
            if !self.rx.owes_handshake() {
                self.send_signals(links);
            }
            let had_replies = !self.rx.replies.is_empty();
            let datagrams = self.uses_datagrams().then_some(self.life.confirmed);
            let (mut out, rma) = self.outlet(links, allowance);
            rma.ours.grants.forget_revoked(&mut out);
            while advance_either(hub, &mut out, rma, datagrams) == Step::Advanced {}
            if *allowance == 0 && !(self.tx.backlog.is_empty() && self.rx.replies.is_empty()) {
                self.mark_dirty(hub);
            }
            self.clock.has_sent = true;
            self.touch(hub);
            self.retire(hub);
            if self.phase == Phase::Open && self.life.link_timeout != self.limits.peer_timeout() {
                self.life.link_timeout = self.limits.peer_timeout();
                links.of(self.route).set_peer_timeout(self.route.channel, self.life.link_timeout);
            }
            if self.tx.demand == Demand::Flowing && self.tx.is_blocked() {
                hub.send_budget.set_demand(&mut self.tx.demand, Demand::Full);
            }
            if had_replies {
                self.review_credit(hub);
            }
            self.send_signals(links);
            if self.phase == Phase::Leaving {
                self.advance_close(hub, links);
            }
        }
        if self.phase == Phase::Ended && !std::mem::replace(&mut self.life.channel_closed, true) {
            // It tells a peer that is closing that nothing was lost.
            if self.life.peer_closed && self.rx.ackable() != self.rx.ack_sent {
                self.emit_unsequenced(links, kind::ACK, 0, &[]);
                links.push(self.route);
            }
            links.of(self.route).close(self.route.channel);
        }
        if self.rma.uses_gpu() {
            self.watch_copies(hub);
        }
        if self.crowd.listed {
            self.offer_room(hub);
        }
        let direct = self.takes_operations()
            && !self.dirty
            && self.tx.backlog.is_empty()
            && self.crowd.waiters.is_empty()
            && self.rx.replies.is_empty()
            && !self.rma.ours.holds_messages_back()
            && !self.uses_datagrams();
        self.tx.direct_below = if direct { self.peer.max_message.min(MAX_MESSAGE) + 1 } else { 0 };
    }

    /// Sends the frames that keep the two directions flowing: credit, the lack of it, and acks.
    fn send_signals(&mut self, links: &mut Links) {
        // After a rejection, or before the handshake is through, there is nobody to signal to.
        if self.phase != Phase::Open && !self.life.owes_close {
            return;
        }
        self.send_credit(links);
        if let Some(limit) = self.tx.untold_block()
            && self.emit_unsequenced(links, kind::BLOCKED, 0, U32::new(limit).as_bytes())
        {
            self.tx.note_block_told();
        }
        if let Some(flags) = self.rx.signal
            && self.emit_unsequenced(links, kind::ACK, flags, &[])
        {
            self.rx.signal = None;
        }
    }

    /// Gives the peer back the credit beyond the floor, if we have had little use for it since it was last seen.
    pub(crate) fn return_surplus(&mut self, links: &mut Links) {
        let (surplus, used) = (self.tx.surplus(), self.tx.sent.wrapping_sub(self.tx.sent_at_surplus));
        if used < surplus / 8 && self.tx.backlog.is_empty() && self.takes_operations() {
            self.outlet(links, &mut 0).0.emit(kind::RETURN, 0, &[U32::new(surplus).as_bytes().into()], surplus);
        }
    }

    fn outlet<'a>(&'a mut self, links: &'a mut Links, allowance: &'a mut usize) -> (Outlet<'a>, &'a mut Rma) {
        let Self { route, capabilities, tx, rx, rma, .. } = self;
        (Outlet { link: links.of(*route), channel: route.channel, capabilities, tx, rx, allowance }, rma)
    }

    fn emit_unsequenced(&mut self, links: &mut Links, kind: u8, flags: u8, bytes: &[u8]) -> bool {
        self.outlet(links, &mut 0).0.emit_unsequenced(kind, flags, bytes)
    }

    fn advance_close(&mut self, hub: &mut Hub, links: &mut Links) {
        // Whoever holds the ticket of one of our operations should get its true outcome.
        let awaited =
            self.tx.ops.iter().any(|op| op.to == Recipient::Ticket && !hub.tickets.has_ended(Ticket(op.value)));
        if !(self.tx.backlog.is_empty() && self.rx.replies.is_empty() && self.rma.ours.is_idle()) || awaited {
            // Said at once, so that the peer does not wait for acks that will never come. It must follow `WELCOME`.
            if self.life.owes_leaving && !self.rx.owes_handshake() {
                let last = U32::new(self.rx.received);
                self.life.owes_leaving = !self.emit_unsequenced(links, kind::LEAVING, 0, last.as_bytes());
            }
        } else if self.life.owes_close && !self.emit_unsequenced(links, kind::CLOSE, 0, &[]) {
        } else if self.capabilities.outlasts_close {
            self.tx.acked = self.tx.sent;
            self.end(hub, DisconnectReason::Closed, Error::Closed);
        } else {
            // Closing a socket with unread input resets it, which could destroy our last frames on their way.
            self.phase = Phase::Parting;
            links.of(self.route).finish(self.route.channel);
        }
    }
}

/// Our operations and our replies take turns, so that a long RMA in one direction never holds up the other. If the
/// connection uses `datagrams`, that says whether they may go yet.
fn advance_either(hub: &mut Hub, out: &mut Outlet<'_>, rma: &mut Rma, datagrams: Option<bool>) -> Step {
    for reply in [!rma.replied_last, rma.replied_last] {
        let step = if reply { rma.theirs.advance_reply(hub, out) } else { advance_backlog(hub, out, rma, datagrams) };
        if step == Step::Advanced {
            rma.replied_last = reply;
            return step;
        }
    }
    Step::Stalled
}

fn advance_backlog(hub: &mut Hub, out: &mut Outlet<'_>, rma: &mut Rma, datagrams: Option<bool>) -> Step {
    let Some(queued) = out.tx.backlog.front().filter(|queued| queued.after_replies <= out.rx.replies_sent) else {
        return Step::Stalled;
    };
    if let Some(message) = queued.long.clone() {
        return if rma.ours.holds_messages_back() { Step::Stalled } else { out.advance_long_message(hub, &message) };
    }
    let Some(may_go) = datagrams else {
        let is_rma = out.tx.next_op().is_rma;
        return if is_rma { rma.ours.advance(hub, out) } else { rma.ours.send_message(hub, out, 0) };
    };
    let is_sent = |message: &Slot| may_go && out.link.send_datagram(out.channel, message.bytes().into());
    if !queued.message.as_ref().is_none_or(is_sent) {
        return Step::Stalled;
    }
    out.tx.progressed = true;
    out.tx.pop_queued(hub);
    Step::Advanced
}
