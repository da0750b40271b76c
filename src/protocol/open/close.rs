//! Ending connections by our own choice.

use crate::error::{DisconnectReason, Error, Result};
use crate::link::Links;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::{Protocol, find};
use crate::protocol::ids::Id;
use crate::protocol::open::peer::Phase;
use crate::protocol::settings::Limits;
use crate::protocol::state::Hub;

impl Protocol {
    /// Returns whether the program still wanted the connection's events.
    pub(crate) fn disconnect(&mut self, id: Id) -> bool {
        let Some(conn) = find(&mut self.core.conns, id) else { return false };
        let was_wanted = conn.wants_events;
        // The program gives up the news of what has failed so far.
        if was_wanted {
            conn.tx.untold_losses = 0;
        }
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
        let hub = &mut self.core.hub;
        for (_, conn) in self.core.conns.iter_mut() {
            // To wait for the rejection of each newcomer could take for ever.
            if hub.is_closing && conn.phase == Phase::Requested {
                conn.end(hub, DisconnectReason::Closed, Error::Closed);
            }
            conn.leave(hub);
        }
        hub.is_closing = true;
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
        hub.regions.deregister_all(&mut self.links);
        self.links = Links::default();
        hub.turns.requests = None;
        hub.pool.clear();
        std::mem::take(&mut self.core.conns).iter_mut().for_each(|(_, conn)| conn.count_undelivered(hub));
        (std::mem::take(&mut hub.turns.general), self.take_spent().collect::<Vec<_>>())
    }
}

impl Conn {
    /// The connection is about to be freed. Adds the losses that the program has had no way to hear of to the endpoint's.
    pub(crate) fn count_undelivered(&mut self, hub: &mut Hub) {
        let (peer, operations) = (&self.peer.uri, self.tx.untold_losses);
        if self.life.was_left && operations != 0 {
            tracing::warn!(peer, operations, "the connection closed before the peer had taken what was sent to it");
            self.counters.connections_cut_short += 1;
            hub.undelivered += operations;
        }
    }

    fn leave(&mut self, hub: &mut Hub) {
        if self.wants_events {
            self.life.was_left = true;
            self.drop_events(hub);
        }
        match self.phase {
            Phase::Open => {
                tracing::debug!(peer = self.peer.uri, "disconnecting");
                self.queue_all_followers(hub);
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
