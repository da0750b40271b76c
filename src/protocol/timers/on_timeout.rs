//! What a connection does when a deadline passes, and the small jobs that can wait for one.

use std::time::Duration;

use zerocopy::IntoBytes;

use crate::error::{DisconnectReason, Error};
use crate::link::Links;
use crate::protocol::conn::Conn;
use crate::protocol::events::event::ConnectionEvent;
use crate::protocol::open::peer::Phase;
use crate::protocol::settings::Timeouts;
use crate::protocol::state::EndpointState;
use crate::protocol::timers::deadlines::Expiry;
use crate::protocol::wire::{flag, kind};
use crate::uri::Transport;

/// How soon the peer hears of our RMA that it cannot see by itself.
const REPORT_DELAY: Duration = Duration::from_millis(50);
/// How long the queues and the credit that have grown for a burst are kept.
const SHRINK_DELAY: Duration = Duration::from_secs(2);
/// However short the peer timeout, a network has this long to deliver a frame that no operation waits for.
const SHORTEST_HOST_SILENCE: Duration = Duration::from_secs(2);
const SMALL_BACKLOG: usize = 32;

impl Conn {
    fn running_limits(&self) -> Timeouts {
        if self.phase == Phase::Open || self.is_closing() { self.limits } else { Timeouts::NONE }
    }

    /// How long the peer's host may be silent.
    fn host_timeout(&self) -> Option<Duration> {
        let timeout =
            self.limits.peer_timeout().filter(|_| self.phase == Phase::Open && self.peer.transport != Transport::Sm)?;
        Some(timeout.max(SHORTEST_HOST_SILENCE))
    }

    /// Turns what happened since the last tick into deadlines.
    pub(crate) fn stamp(&mut self, state: &mut EndpointState) {
        self.deadlines.heard |= std::mem::take(&mut self.rma.theirs.peer_took_data);
        // On a slow line, the acks that we wait for queue behind the peer's own data.
        let has_received =
            std::mem::replace(&mut self.receiver.received_at_tick, self.receiver.received) != self.receiver.received;
        let acks_are_queued = (has_received || self.receiver.is_receiving)
            && self.deadlines.heard
            && self.sender.sent != self.sender.acked;
        let progressed = std::mem::take(&mut self.sender.progressed) || acks_are_queued;
        if std::mem::take(&mut self.deadlines.has_sent) || self.deadlines.heard {
            self.deadlines.plan_delivery_check(state.now, self.host_timeout());
        }
        // Memory past the budget is not left to a dead peer.
        let awaits_bytes = self.long.as_ref().is_some_and(|message| message.has_overdrawn) && self.unspent() != 0;
        self.deadlines.stamp(state.now, !self.sender.ops.is_empty() || self.is_closing(), awaits_bytes, progressed);
        let owes_news = self.receiver.is_receiving || self.receiver.ackable() != self.receiver.ack_sent;
        self.deadlines.stamp_ack(state.now, self.phase == Phase::Open && self.receiver.signal.is_none() && owes_news);
        if self.phase == Phase::Open {
            self.plan_chores(state);
        }
        let limits = self.running_limits();
        self.deadlines.schedule(&mut state.timers, self.id.token(), limits);
    }

    fn plan_chores(&mut self, state: &mut EndpointState) {
        let was_admitted = self.is_admitted();
        match self.long.as_mut().and_then(|message| message.check_pace(state)) {
            Some(next_check) => self.deadlines.plan_chores(next_check),
            None if was_admitted => self.mark_dirty(state),
            None => {}
        }
        if self.rma.ours.has_tally() {
            self.deadlines.plan_chores(state.now + REPORT_DELAY);
        }
        let has_grown = self.sender.surplus() != 0
            || self.owes_credit()
            || self.sender.ops.has_grown()
            || self.inbox.notices.has_grown()
            || self.sender.backlog.capacity() > SMALL_BACKLOG;
        if has_grown && self.deadlines.plan_shrink(state.now + SHRINK_DELAY) {
            self.sender.sent_at_surplus = self.sender.sent;
        }
    }

    /// Acts on a deadline that may have passed.
    pub(crate) fn expire(&mut self, state: &mut EndpointState, links: &mut Links) {
        match self.deadlines.expire(state.now, self.running_limits()) {
            Some(Expiry::TimedOut) => self.time_out(state),
            // A peer that has paused us, has us wait in line or is in no hurry to ack says so when asked.
            Some(Expiry::PingDue | Expiry::Stalled) => {
                self.receiver.owe_signal(flag::PING);
                self.mark_dirty(state);
            }
            Some(Expiry::AckDue) => {
                let flags = if std::mem::take(&mut self.receiver.is_receiving) { flag::PROGRESS } else { 0 };
                self.receiver.owe_signal(flags);
                self.mark_dirty(state);
            }
            Some(Expiry::DeliveryCheck) => self.check_delivery(state, links),
            // The reader of an inbox would never see the event.
            Some(Expiry::KeepaliveTimedOut) if self.aside.has_reader => self.time_out(state),
            Some(Expiry::KeepaliveTimedOut) => {
                tracing::warn!(peer = self.peer.uri, "keepalive timed out");
                self.counters.timeouts += 1;
                self.lifecycle.lapsed_keepalive = self.limits.keepalive();
                self.limits.set_keepalive(None);
                self.notify(state, ConnectionEvent::KeepaliveTimedOut, 0);
            }
            Some(Expiry::Chores) => self.report_rma(state),
            Some(Expiry::Shrink) => {
                self.return_surplus(links);
                // The peer can return only the credit that it has heard of.
                self.mark_dirty(state);
                if self.sender.held.operations == 0 {
                    self.sender.ops.shrink();
                    self.sender.backlog.shrink_to(0);
                    self.inbox.notices.shrink();
                }
            }
            None => {}
        }
        self.touch(state);
    }

    /// A connection that has fallen quiet is watched by the link, but only once its last bytes have arrived.
    fn check_delivery(&mut self, state: &mut EndpointState, links: &mut Links) {
        let Some(timeout) = self.host_timeout() else { return };
        match links.of(self.route).unanswered_for(self.route.channel) {
            Some(clear) if clear >= timeout => self.time_out(state),
            clear => self.deadlines.plan_delivery_check(state.now, clear.map(|clear| timeout - clear)),
        }
    }

    pub(crate) fn time_out(&mut self, state: &mut EndpointState) {
        self.counters.timeouts += u64::from(matches!(self.phase, Phase::Connecting | Phase::Open));
        self.end(state, DisconnectReason::TimedOut, Error::TimedOut);
    }

    /// Tells the peer of the RMA that we did without it.
    pub(crate) fn report_rma(&mut self, state: &mut EndpointState) {
        // While other replies wait the counts go on adding up, so that a stalled peer makes no queue grow.
        if self.phase != Phase::Open || !self.rma.ours.has_tally() || !self.receiver.replies.is_empty() {
            return;
        }
        self.receiver.owe_frame(kind::TALLY, 0, self.rma.ours.take_tally().as_bytes().into());
        self.mark_dirty(state);
    }
}
