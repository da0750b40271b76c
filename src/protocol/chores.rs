//! What a connection does when a deadline passes, and the small jobs that can wait for one.

use std::time::Duration;

use zerocopy::IntoBytes;

use super::conn::Conn;
use super::event::Notice;
use super::hub::Hub;
use super::peer::Phase;
use super::settings::Limits;
use super::timers::Expiry;
use super::wire::{CreditState, flag, kind};
use crate::error::{DisconnectReason, Error};
use crate::link::Links;
use crate::uri::Transport;

/// How soon the peer hears of our RMA that it cannot see by itself.
const REPORT_DELAY: Duration = Duration::from_millis(50);
/// How long queues that have grown for a burst keep their memory.
const SHRINK_DELAY: Duration = Duration::from_secs(2);
/// However short the peer timeout, a network has this long to deliver a frame that no operation waits for.
const SHORTEST_HOST_SILENCE: Duration = Duration::from_secs(2);
const SMALL_BACKLOG: usize = 32;

impl Conn {
    fn running_limits(&self) -> Limits {
        if self.phase == Phase::Open { self.limits } else { Limits::NONE }
    }

    /// How long the peer's host may be silent.
    fn host_timeout(&self) -> Option<Duration> {
        let timeout = self.running_limits().peer_timeout().filter(|_| self.peer.transport != Transport::Sm)?;
        Some(timeout.max(SHORTEST_HOST_SILENCE))
    }

    /// Turns what happened since the last tick into deadlines.
    pub(super) fn stamp(&mut self, hub: &mut Hub) {
        let is_paused_by_live_peer = self.tx.credit == CreditState::Paused && self.clock.heard;
        self.clock.heard |= std::mem::take(&mut self.rma.theirs.peer_took_data);
        let progressed = std::mem::take(&mut self.tx.progressed) || is_paused_by_live_peer;
        if std::mem::take(&mut self.clock.has_sent) || self.clock.heard {
            self.clock.plan_delivery_check(hub.now, self.host_timeout());
        }
        self.clock.stamp(hub.now, !self.tx.ops.is_empty(), progressed);
        self.clock.stamp_ack(hub.now, self.phase == Phase::Open && self.rx.owes_late_ack());
        if self.phase != Phase::Open {
        } else if self.rma.ours.has_news() {
            self.clock.plan_chores(hub.now + REPORT_DELAY);
        } else if self.tx.ops.has_grown()
            || self.inbox.notices.has_grown()
            || self.tx.backlog.capacity() > SMALL_BACKLOG
        {
            self.clock.plan_chores(hub.now + SHRINK_DELAY);
        }
        let limits = self.running_limits();
        self.clock.schedule(&mut hub.timers, self.id.token(), limits);
    }

    /// Acts on a deadline that may have passed.
    pub(super) fn expire(&mut self, hub: &mut Hub, links: &mut Links) {
        match self.clock.expire(hub.now, self.running_limits()) {
            Some(Expiry::TimedOut) => self.time_out(hub),
            // A peer that has paused us, has us wait in line or is in no hurry to ack says so when asked.
            Some(Expiry::PingDue | Expiry::Stalled) => {
                self.rx.owe_signal(flag::PING);
                self.mark_dirty(hub);
            }
            Some(Expiry::AckDue) => {
                self.rx.owe_signal(0);
                self.mark_dirty(hub);
            }
            Some(Expiry::DeliveryCheck) => self.check_delivery(hub, links),
            Some(Expiry::KeepaliveTimedOut) => {
                tracing::warn!(peer = self.peer.uri, "keepalive timed out");
                self.counters.timeouts += 1;
                self.limits.keepalive = None;
                self.notify(hub, Notice::KeepaliveTimedOut, 0);
            }
            Some(Expiry::Chores) => {
                self.report_rma(hub);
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
            Some(silence) if silence >= timeout => self.time_out(hub),
            silence => self.clock.plan_delivery_check(hub.now, silence.map(|silence| timeout - silence)),
        }
    }

    pub(super) fn time_out(&mut self, hub: &mut Hub) {
        self.counters.timeouts += u64::from(matches!(self.phase, Phase::Connecting | Phase::Open));
        self.end(hub, DisconnectReason::TimedOut, Error::TimedOut);
    }

    /// Tells the peer of the RMA that we did without it, and that we are still taking the answer to a read.
    pub(super) fn report_rma(&mut self, hub: &mut Hub) {
        // While other replies wait the counts go on adding up, so that a stalled peer makes no queue grow.
        if self.phase != Phase::Open || !self.rma.ours.has_news() || !self.rx.replies.is_empty() {
            return;
        }
        let (tally, is_reading) = self.rma.ours.take_news();
        if let Some(tally) = tally {
            self.rx.owe_frame(kind::TALLY, 0, tally.as_bytes().into());
        } else if is_reading {
            self.rx.owe_signal(flag::READING);
        }
        self.mark_dirty(hub);
    }
}
