//! Ending connections by our own choice.

use crate::error::{DisconnectReason, Error, Result};
use crate::link::Links;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::{Protocol, find};
use crate::protocol::ids::ConnId;
use crate::protocol::open::peer::Phase;
use crate::protocol::settings::Timeouts;
use crate::protocol::state::EndpointState;

impl Protocol {
    /// Returns whether the program still wanted the connection's events.
    pub(crate) fn disconnect(&mut self, id: ConnId) -> bool {
        let Some(conn) = find(&mut self.core.conns, id) else { return false };
        let was_wanted = conn.wants_events;
        // The program gives up the news of what has failed so far.
        if was_wanted {
            conn.sender.untold_losses = 0;
        }
        conn.leave(&mut self.core.state);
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
        match std::mem::take(&mut self.core.state.undelivered) {
            0 => Ok(()),
            operations => Err(Error::Undelivered { operations }),
        }
    }

    fn leave_all(&mut self) {
        // Each would otherwise look for itself in this list.
        self.core.state.turns.ready.clear();
        let state = &mut self.core.state;
        for (_, conn) in self.core.conns.iter_mut() {
            // To wait for the rejection of each newcomer could take for ever.
            if state.is_closing && conn.phase == Phase::Requested {
                conn.end(state, DisconnectReason::Closed, Error::Closed);
            }
            conn.leave(state);
        }
        state.is_closing = true;
    }

    /// Ends whatever is left at once, shuts peers out of every region, and closes the links. Returns the events
    /// and messages that are left, whose drop may call the endpoint.
    pub(crate) fn shut_down(&mut self) -> impl Sized + use<> {
        self.leave_all();
        for (_, conn) in self.core.conns.iter_mut() {
            conn.end(&mut self.core.state, DisconnectReason::Closed, Error::Closed);
        }
        self.pump_dirty();
        let state = &mut self.core.state;
        state.regions.deregister_all(&mut self.links);
        self.links = Links::default();
        state.turns.requests = None;
        state.pool.clear();
        std::mem::take(&mut self.core.conns).iter_mut().for_each(|(_, conn)| conn.count_undelivered(state));
        (std::mem::take(&mut state.turns.general), self.take_spent().collect::<Vec<_>>())
    }
}

impl Conn {
    /// The connection is about to be freed. Adds the losses that the program has had no way to hear of to the endpoint's.
    pub(crate) fn count_undelivered(&mut self, state: &mut EndpointState) {
        let (peer, operations) = (&self.peer.uri, self.sender.untold_losses);
        if self.lifecycle.was_left && operations != 0 {
            tracing::warn!(peer, operations, "the connection closed before the peer had taken what was sent to it");
            self.counters.connections_cut_short += 1;
            state.undelivered += operations;
        }
    }

    fn leave(&mut self, state: &mut EndpointState) {
        if self.wants_events {
            self.lifecycle.was_left = true;
            self.drop_events(state);
        }
        match self.phase {
            Phase::Open => {
                tracing::debug!(peer = self.peer.uri, "disconnecting");
                self.queue_all_followers(state);
                self.report_rma(state);
                (self.lifecycle.owes_leaving, self.lifecycle.owes_close) = (true, true);
                self.limits = if state.settings.linger.is_some() { Timeouts::NONE } else { Timeouts::CLOSING };
                // The new limits run from now.
                self.sender.progressed = true;
                self.enter(state, Phase::Leaving, state.settings.linger);
            }
            Phase::Requested => self.reject(state, &[]),
            Phase::Connecting | Phase::Greeting => self.end(state, DisconnectReason::Closed, Error::Closed),
            Phase::Leaving | Phase::Parting | Phase::Ended => {}
        }
    }
}
