//! Ending connections by our own choice.

use super::conn::Conn;
use super::hub::Hub;
use super::names::Id;
use super::peer::Phase;
use super::settings::Limits;
use super::state::{Protocol, find};
use crate::error::{DisconnectReason, Error, Result};
use crate::link::Links;

impl Protocol {
    /// Returns whether the program still wanted the connection's events.
    pub(crate) fn disconnect(&mut self, id: Id) -> bool {
        let Some(conn) = find(&mut self.core.conns, id) else { return false };
        let was_wanted = conn.wants_events;
        conn.leave(&mut self.core.hub);
        self.pump_dirty();
        was_wanted
    }

    /// Disconnects everything. Returns whether all has ended, so call it between rounds of progress until it is.
    pub(crate) fn wind_down(&mut self) -> bool {
        self.leave_all();
        self.pump_dirty();
        self.core.conns.iter().all(|(_, conn)| conn.phase == Phase::Ended)
    }

    /// Fails if closing has given up on anything since the last call.
    pub(crate) fn take_undelivered(&mut self) -> Result<()> {
        match std::mem::take(&mut self.core.hub.undelivered) {
            0 => Ok(()),
            operations => Err(Error::Undelivered { operations }),
        }
    }

    fn leave_all(&mut self) {
        // Each would otherwise look for itself in this list.
        self.core.hub.turns.ready.clear();
        self.core.conns.iter_mut().for_each(|(_, conn)| conn.leave(&mut self.core.hub));
    }

    /// Ends whatever is left at once, shuts peers out of every region, and closes the links. Returns the events
    /// and messages that are left, whose drop may call the endpoint.
    pub(crate) fn shut_down(&mut self) -> impl Sized + use<> {
        self.leave_all();
        for (_, conn) in self.core.conns.iter_mut() {
            conn.end(&mut self.core.hub, DisconnectReason::Closed, Error::Closed);
        }
        self.pump_dirty();
        let hub = &mut self.core.hub;
        hub.regions.conceal_all(&mut self.links);
        self.links = Links::default();
        hub.turns.requests = None;
        hub.pool.clear();
        self.core.conns = Default::default();
        (std::mem::take(&mut hub.turns.general), self.take_spent().collect::<Vec<_>>())
    }
}

impl Conn {
    fn leave(&mut self, hub: &mut Hub) {
        if self.wants_events {
            self.drop_events(hub);
        }
        match self.phase {
            Phase::Open => {
                tracing::debug!(peer = self.peer.uri, "disconnecting");
                self.report_rma(hub);
                (self.life.owes_leaving, self.life.owes_close) = (true, true);
                self.limits = if hub.settings.linger.is_some() { Limits::NONE } else { Limits::CLOSING };
                // The new limits run from now.
                self.tx.progressed = true;
                self.enter(hub, Phase::Leaving, hub.settings.linger);
            }
            Phase::Requested => self.reject(hub, &[]),
            Phase::Connecting | Phase::Greeting => self.end(hub, DisconnectReason::Closed, Error::Closed),
            Phase::Leaving | Phase::Parting | Phase::Ended => {}
        }
    }
}
