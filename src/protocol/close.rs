//! Ending a connection: by our choice, by the peer's, or by failure.

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::conn::{Awaits, Conn, Outlet, Phase};
use super::hub::{Fault, Hub, Id, Rare};
use super::wire::{kind, reached};
use super::{Protocol, find};
use crate::error::{DisconnectReason, Error};
use crate::link::Link;

impl<L: Link> Protocol<L> {
    pub(crate) fn disconnect(&mut self, id: Id) {
        if let Some(conn) = find(&mut self.core.conns, id) {
            conn.leave(&mut self.core.hub);
            self.pump_dirty();
        }
    }

    /// Disconnects everything. Returns whether all is gone, so call it between rounds of progress until it is.
    pub(crate) fn wind_down(&mut self) -> bool {
        for (_, conn) in self.core.conns.iter_mut() {
            conn.leave(&mut self.core.hub);
        }
        self.pump_dirty();
        self.core.conns.is_empty()
    }

    /// Ends whatever is left at once, shuts peers out of every region, and gives up the link.
    pub(crate) fn shut_down(mut self) -> L {
        for (_, conn) in self.core.conns.iter_mut() {
            conn.visible = false;
            conn.end(&mut self.core.hub, DisconnectReason::Closed, Error::Closed);
        }
        self.pump_dirty();
        self.offer_room();
        self.core.hub.regions.conceal_all(&mut self.link);
        self.link
    }
}

impl Conn {
    fn leave(&mut self, hub: &mut Hub) {
        self.visible = false;
        match self.phase {
            Phase::Open => {
                tracing::debug!(peer = self.peer.uri, "disconnecting");
                (self.owes_leaving, self.owes_close) = (true, true);
                // Nobody will take the messages that have arrived, so their acks must not wait for that.
                self.ack_limit = None;
                self.enter(hub, Phase::Leaving, Some(hub.settings.linger));
            }
            Phase::Requested => self.reject(hub, 0, &[]),
            Phase::Connecting | Phase::Greeting => self.end(hub, DisconnectReason::Closed, Error::Closed),
            Phase::Ended => self.mark_dirty(hub),
            Phase::Leaving | Phase::Parting => {}
        }
    }

    pub(super) fn advance_close(&mut self, hub: &mut Hub, link: &mut impl Link) {
        if self.phase != Phase::Leaving {
            return;
        }
        // A thread that waits for one of our operations should get its true outcome.
        let awaited = self.ops.iter().any(|op| op.outlet == Outlet::Ticket);
        if !(self.backlog.is_empty() && self.duties.is_empty() && self.rma.is_idle()) || awaited {
            // Said at once, so that the peer does not wait for acks that will never come. It must follow `WELCOME`.
            if self.owes_leaving
                && !self.duties.front().is_some_and(|duty| duty.is_handshake())
                && self.emit_plain(link, kind::LEAVING, 0, U32::new(self.received).as_bytes())
            {
                self.owes_leaving = false;
            }
            return;
        }
        if self.owes_close && !self.emit_plain(link, kind::CLOSE, 0, &[]) {
            return;
        }
        if self.traits.outlasts_close {
            self.end(hub, DisconnectReason::Closed, Error::Closed);
        } else {
            // Closing a socket with unread input resets it, which could destroy our last frames on their way.
            self.phase = Phase::Parting;
        }
    }

    /// The peer is closing, and will ack nothing past `last`.
    pub(super) fn take_leaving(&mut self, hub: &mut Hub, last: u32) {
        self.peer_leaving = true;
        self.fail_from(hub, last, Fault::Disconnected);
        self.rma.stop_awaiting(last, self.acked);
        self.mark_dirty(hub);
    }

    /// Fails every operation that is still queued, or has a frame past `last`.
    fn fail_from(&mut self, hub: &mut Hub, last: u32, fault: Fault) {
        let issued = self.ops.len() - self.backlog.len();
        let ended = self.phase == Phase::Ended;
        for (at, op) in self.ops.iter_mut().enumerate() {
            let lost = match op.awaits {
                Awaits::Transfer => ended,
                Awaits::Ack => !reached(last, op.end),
                Awaits::Nothing => false,
            };
            if lost || at >= issued {
                op.fault.get_or_insert(fault);
            }
            if lost {
                op.awaits = Awaits::Nothing;
            }
        }
        while !self.backlog.is_empty() {
            self.pop_work(hub);
        }
        self.retire(hub);
    }

    /// Fails what is unfinished and says why. `error` is the outcome of a connect that was still waiting.
    pub(super) fn end(&mut self, hub: &mut Hub, reason: DisconnectReason, error: Error) {
        if self.phase == Phase::Ended {
            return;
        }
        let reason =
            if self.peer_leaving && reason == DisconnectReason::Lost { DisconnectReason::Closed } else { reason };
        self.enter(hub, Phase::Ended, None);
        self.duties.clear();
        self.report_connect(hub, Err(error));
        let fault = if reason == DisconnectReason::TimedOut { Fault::TimedOut } else { Fault::Disconnected };
        self.fail_from(hub, self.acked, fault);
        if self.visible {
            tracing::info!(peer = self.peer.uri, %reason, "connection ended");
            hub.announce(self.id, Rare::Disconnected(reason, self.peer.clone()));
        }
    }
}
