//! What a connection does when a deadline passes, and the small jobs that can wait for one.

use std::time::Duration;

use zerocopy::IntoBytes;

use crate::error::{DisconnectReason, Error};
use crate::link::Links;
use crate::protocol::conn::Conn;
use crate::protocol::events::event::Notice;
use crate::protocol::open::peer::Phase;
use crate::protocol::settings::Limits;
use crate::protocol::state::Hub;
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
    fn running_limits(&self) -> Limits {
        if self.phase == Phase::Open || self.is_closing() { self.limits } else { Limits::NONE }
    }

    /// How long the peer's host may be silent.
    fn host_timeout(&self) -> Option<Duration> {
        let timeout =
            self.limits.peer_timeout().filter(|_| self.phase == Phase::Open && self.peer.transport != Transport::Sm)?;
        Some(timeout.max(SHORTEST_HOST_SILENCE))
    }

    /// Turns what happened since the last tick into deadlines.
    pub(crate) fn stamp(&mut self, hub: &mut Hub) {
        self.clock.heard |= std::mem::take(&mut self.rma.theirs.peer_took_data);
        // On a slow line, the acks that we wait for queue behind the peer's own data.
        let has_received = std::mem::replace(&mut self.rx.received_at_tick, self.rx.received) != self.rx.received;
        let acks_are_queued =
            (has_received || self.rx.is_receiving) && self.clock.heard && self.tx.sent != self.tx.acked;
        let progressed = std::mem::take(&mut self.tx.progressed) || acks_are_queued;
        if std::mem::take(&mut self.clock.has_sent) || self.clock.heard {
            self.clock.plan_delivery_check(hub.now, self.host_timeout());
        }
        // Memory past the budget is not left to a dead peer.
        let awaits_bytes = self.long.as_ref().is_some_and(|message| message.has_overdrawn) && self.unspent() != 0;
        self.clock.stamp(hub.now, !self.tx.ops.is_empty() || self.is_closing(), awaits_bytes, progressed);
        let owes_news = self.rx.is_receiving || self.rx.ackable() != self.rx.ack_sent;
        self.clock.stamp_ack(hub.now, self.phase == Phase::Open && self.rx.signal.is_none() && owes_news);
        if self.phase == Phase::Open {
            self.plan_chores(hub);
        }
        let limits = self.running_limits();
        self.clock.schedule(&mut hub.timers, self.id.token(), limits);
    }

    fn plan_chores(&mut self, hub: &mut Hub) {
        let was_admitted = self.is_admitted();
        match self.long.as_mut().and_then(|message| message.check_pace(hub)) {
            Some(next_check) => self.clock.plan_chores(next_check),
            None if was_admitted => self.mark_dirty(hub),
            None => {}
        }
        if self.rma.ours.has_tally() {
            self.clock.plan_chores(hub.now + REPORT_DELAY);
        }
        let has_grown = self.tx.surplus() != 0
            || self.owes_credit()
            || self.tx.ops.has_grown()
            || self.inbox.notices.has_grown()
            || self.tx.backlog.capacity() > SMALL_BACKLOG;
        if has_grown && self.clock.plan_shrink(hub.now + SHRINK_DELAY) {
            self.tx.sent_at_surplus = self.tx.sent;
        }
    }

    /// Acts on a deadline that may have passed.
    pub(crate) fn expire(&mut self, hub: &mut Hub, links: &mut Links) {
        match self.clock.expire(hub.now, self.running_limits()) {
            Some(Expiry::TimedOut) => self.time_out(hub),
            // A peer that has paused us, has us wait in line or is in no hurry to ack says so when asked.
            Some(Expiry::PingDue | Expiry::Stalled) => {
                self.rx.owe_signal(flag::PING);
                self.mark_dirty(hub);
            }
            Some(Expiry::AckDue) => {
                let flags = if std::mem::take(&mut self.rx.is_receiving) { flag::PROGRESS } else { 0 };
                self.rx.owe_signal(flags);
                self.mark_dirty(hub);
            }
            Some(Expiry::DeliveryCheck) => self.check_delivery(hub, links),
            // The reader of an inbox would never see the event.
            Some(Expiry::KeepaliveTimedOut) if self.aside.has_reader => self.time_out(hub),
            Some(Expiry::KeepaliveTimedOut) => {
                tracing::warn!(peer = self.peer.uri, "keepalive timed out");
                self.counters.timeouts += 1;
                self.life.lapsed_keepalive = self.limits.keepalive();
                self.limits.set_keepalive(None);
                self.notify(hub, Notice::KeepaliveTimedOut, 0);
            }
            Some(Expiry::Chores) => self.report_rma(hub),
            Some(Expiry::Shrink) => {
                self.return_surplus(links);
                // The peer can return only the credit that it has heard of.
                self.mark_dirty(hub);
                if self.tx.held.operations == 0 {
                    self.tx.ops.shrink();
                    self.tx.backlog.shrink_to(0);
                    self.inbox.notices.shrink();
                }
            }
            None => {}
        }
        self.touch(hub);
    }

    /// A connection that has fallen quiet is watched by the link, but only once its last bytes have arrived.
    fn check_delivery(&mut self, hub: &mut Hub, links: &mut Links) {
        let Some(timeout) = self.host_timeout() else { return };
        match links.of(self.route).unanswered_for(self.route.channel) {
            Some(clear) if clear >= timeout => self.time_out(hub),
            clear => self.clock.plan_delivery_check(hub.now, clear.map(|clear| timeout - clear)),
        }
    }

    pub(crate) fn time_out(&mut self, hub: &mut Hub) {
        self.counters.timeouts += u64::from(matches!(self.phase, Phase::Connecting | Phase::Open));
        self.end(hub, DisconnectReason::TimedOut, Error::TimedOut);
    }

    /// Tells the peer of the RMA that we did without it.
    pub(crate) fn report_rma(&mut self, hub: &mut Hub) {
        // While other replies wait the counts go on adding up, so that a stalled peer makes no queue grow.
        if self.phase != Phase::Open || !self.rma.ours.has_tally() || !self.rx.replies.is_empty() {
            return;
        }
        self.rx.owe_frame(kind::TALLY, 0, self.rma.ours.take_tally().as_bytes().into());
        self.mark_dirty(hub);
    }
}
