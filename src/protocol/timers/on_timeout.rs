//! Setting each connection's deadlines from what has happened to it, and acting on those that have passed.

use std::time::Duration;

use super::deadlines::{ACK_DELAY, Expiry};
use crate::link::Links;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::{Connections, Protocol};
use crate::protocol::events::{ConnectionEvent, EndpointEvent};
use crate::protocol::settings::Timeouts;
use crate::protocol::state::{EndpointState, enlist};
use crate::protocol::wire::flag;
use crate::uri::Transport;

/// How soon the peer hears of our RMA that it cannot see by itself. Sooner costs more frames, and later leaves its counters
/// further behind.
const RMA_COUNTS_DELAY: Duration = Duration::from_millis(50);
/// How long the queues and the credit that have grown for a burst are kept. With less, each burst would have to grow them
/// again. With more, idle connections hold memory for longer.
const SHRINK_DELAY: Duration = Duration::from_secs(2);
/// However short the peer timeout, a network has this long to deliver a frame that no operation waits for. With less, one
/// lost packet could end an idle connection.
const MIN_HOST_TIMEOUT: Duration = Duration::from_secs(2);

impl Protocol {
    pub(in crate::protocol) fn run_timers(&mut self) {
        self.conns.update_deadlines();
        let Connections { table, state, .. } = &mut self.conns;
        while let Some(&(_, token)) = state.timers.first().filter(|(due, _)| *due <= state.now) {
            let conn = &mut table[token as usize];
            conn.deadlines.unschedule(&mut state.timers, token);
            conn.on_timeout(state, &mut self.links);
        }
        if let Some((_, context)) = state.timed_wake.take_if(|(due, _)| *due <= state.now) {
            state.untaken_wakes += 1;
            state.events.add_endpoint_event(EndpointEvent::Wake(context));
        }
        self.conns.update_deadlines();
    }
}

impl Connections {
    pub(crate) fn update_deadlines(&mut self) {
        while let Some(token) = self.state.deadline_updates.pop() {
            if let Some((conn, state)) = self.at(token) {
                conn.deadlines.is_update_scheduled = false;
                conn.update_deadlines(state);
            }
        }
    }
}

impl Conn {
    /// Has the next tick update the connection's deadlines.
    #[inline(always)]
    pub(crate) fn schedule_deadline_update(&mut self, state: &mut EndpointState) {
        enlist(&mut state.deadline_updates, &mut self.deadlines.is_update_scheduled, self.id.token());
    }

    #[inline(always)]
    pub(crate) fn note_heard(&mut self, state: &mut EndpointState) {
        self.deadlines.has_heard = true;
        self.schedule_deadline_update(state);
    }

    /// Frames that the peer will not ack may have gone.
    pub(crate) fn note_frames_sent(&mut self, state: &mut EndpointState) {
        self.deadlines.has_sent = true;
        self.schedule_deadline_update(state);
    }

    pub(crate) fn change_timeouts(&mut self, state: &mut EndpointState, change: impl FnOnce(&mut Timeouts)) {
        change(&mut self.deadlines.timeouts);
        self.deadlines.restart();
        self.schedule_deadline_update(state);
    }

    fn running_timeouts(&self) -> Timeouts {
        if self.is_open() || self.lifecycle.is_closing() { self.deadlines.timeouts } else { Timeouts::NONE }
    }

    /// How long the peer's host may be silent.
    fn host_timeout(&self) -> Option<Duration> {
        let applies = self.is_open() && self.peer.transport != Transport::Sm;
        Some(self.deadlines.timeouts.peer_timeout().filter(|_| applies)?.max(MIN_HOST_TIMEOUT))
    }

    /// Turns what happened since the last tick into deadlines.
    fn update_deadlines(&mut self, state: &mut EndpointState) {
        let now = state.now;
        self.deadlines.has_heard |= self.rma.responder.take_sign_of_life();
        // On a slow network, the acks that we wait for queue behind the peer's own data.
        let acks_are_queued =
            self.receiver.take_activity() && self.deadlines.has_heard && self.sender.sent() != self.sender.acked();
        let has_progressed = self.sender.take_progress() || acks_are_queued;
        if std::mem::take(&mut self.deadlines.has_sent) || self.deadlines.has_heard {
            self.deadlines.delivery_check = self.host_timeout().and_then(|timeout| now.checked_add(timeout));
        }
        let awaits_taking = self.sender.has_unfinished() || self.lifecycle.is_closing();
        self.deadlines.update(now, awaits_taking, self.awaits_overdrawn_bytes(), has_progressed);
        let needs_ack = self.is_open() && self.receiver.needs_ack_timer();
        self.deadlines.ack = needs_ack.then(|| self.deadlines.ack.unwrap_or(now + ACK_DELAY));
        if self.is_open() {
            self.plan_housekeeping(state);
        }
        self.deadlines.schedule(&mut state.timers, self.id.token(), self.running_timeouts());
    }

    fn plan_housekeeping(&mut self, state: &mut EndpointState) {
        let counts_due = self.rma.initiator.has_unreported_counts().then(|| state.now + RMA_COUNTS_DELAY);
        let times = [self.check_pace(state), counts_due, self.deadlines.housekeeping];
        self.deadlines.housekeeping = times.into_iter().flatten().min();
        let has_grown = self.sender.has_grown() || self.events.has_grown() || self.owes_credit();
        if has_grown && self.deadlines.shrink.is_none() {
            self.deadlines.shrink = Some(state.now + SHRINK_DELAY);
            self.sender.watch_surplus();
        }
    }

    /// Acts on a deadline that may have passed.
    fn on_timeout(&mut self, state: &mut EndpointState, links: &mut Links) {
        match self.deadlines.expire(state.now, self.running_timeouts()) {
            Some(Expiry::TimedOut) => self.time_out(state),
            // A peer that has paused us, has no memory for us yet or is delaying its ack says so when asked.
            Some(Expiry::Ping) => {
                self.receiver.owe_ack_frame(flag::PING);
                self.mark_dirty(state);
            }
            Some(Expiry::Ack) => {
                self.receiver.on_ack_timer();
                self.mark_dirty(state);
            }
            Some(Expiry::DeliveryCheck) => self.check_delivery(state, links),
            // The reader of an inbox would never see the event.
            Some(Expiry::KeepaliveTimedOut) if self.events.has_inbox() => self.time_out(state),
            Some(Expiry::KeepaliveTimedOut) => {
                tracing::warn!(peer = self.peer.name(), "keepalive timed out");
                self.counters.timeouts += 1;
                self.deadlines.lapsed_keepalive = self.deadlines.timeouts.keepalive();
                self.deadlines.timeouts.set_keepalive(None);
                self.add_event(state, ConnectionEvent::KeepaliveTimedOut, 0);
            }
            Some(Expiry::Housekeeping) => self.report_rma_counts(state),
            Some(Expiry::Shrink) => {
                self.return_surplus_credit(links);
                // This sends any credit that we owe, since the peer can return only what it has heard of.
                self.mark_dirty(state);
                if self.sender.usage().operations == 0 {
                    self.sender.shrink();
                    self.events.shrink();
                }
            }
            None => {}
        }
        self.schedule_deadline_update(state);
    }

    /// The link watches a connection that has fallen quiet, but only once its last bytes have arrived.
    fn check_delivery(&mut self, state: &mut EndpointState, links: &mut Links) {
        let Some(timeout) = self.host_timeout() else { return };
        match links.of(self.route).unanswered_for(self.route.channel) {
            Some(silence) if silence >= timeout => self.time_out(state),
            silence => self.deadlines.delivery_check = silence.and_then(|it| state.now.checked_add(timeout - it)),
        }
    }
}
