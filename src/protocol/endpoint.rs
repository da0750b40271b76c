//! One endpoint's side of the protocol: its links, its table of connections, and the state that those share.

use std::time::Instant;

use super::conn::Conn;
use super::ids::{ConnId, WaiterId};
use super::open::PeerInfo;
use super::settings::Settings;
use super::state::EndpointState;
use crate::error::{Error, Result};
use crate::link::{Links, Token};
use crate::memory::{Pool, Table};

pub(crate) struct Protocol {
    pub(super) links: Links,
    pub(super) conns: Connections,
}

/// Everything but the links, so that a link can report into it while it is being polled.
pub(crate) struct Connections {
    /// A connection is freed only by `transmit_dirty`, never while a link is reporting.
    pub(super) table: Table<Conn>,
    pub(super) state: EndpointState,
    generation: u32,
    /// The number of the link that is reporting.
    pub(super) reporting_link: u32,
    /// This round of progress falls between two events that are both waiting already.
    pub(super) is_between_events: bool,
}

impl Connections {
    pub(super) fn next_id(&mut self) -> ConnId {
        self.generation = self.generation.wrapping_add(1);
        ConnId::new(self.table.vacant_key() as u32, self.generation)
    }

    #[inline(always)]
    pub(super) fn at(&mut self, token: Token) -> Option<(&mut Conn, &mut EndpointState)> {
        Some((self.table.get_mut(token as usize)?, &mut self.state))
    }

    #[inline(always)]
    pub(super) fn find(&mut self, id: ConnId) -> Option<(&mut Conn, &mut EndpointState)> {
        self.at(id.token()).filter(|(conn, _)| conn.id == id)
    }

    /// Finds a connection that the program still knows of: it has neither disconnected nor taken its end.
    #[inline]
    pub(super) fn find_wanted(&mut self, id: ConnId) -> Result<(&mut Conn, &mut EndpointState)> {
        self.find(id).filter(|(conn, _)| conn.events.is_wanted()).ok_or(Error::Disconnected)
    }
}

impl Protocol {
    pub(crate) fn new(links: Links, uri: String, settings: Settings, now: Instant) -> Self {
        let (table, state) = (Table::default(), EndpointState::new(uri, settings, now));
        Self { links, conns: Connections { table, state, generation: 0, reporting_link: 0, is_between_events: false } }
    }

    #[inline]
    pub(crate) fn links(&mut self) -> &mut Links {
        &mut self.links
    }

    #[inline]
    pub(crate) fn pool(&mut self) -> &mut Pool {
        &mut self.conns.state.pool
    }

    /// The waiters whose wait has ended, for the caller to drain.
    #[inline]
    pub(crate) fn woken(&mut self) -> &mut Vec<WaiterId> {
        &mut self.conns.state.woken
    }

    /// The name of a connection that has just had an event, and what is fixed about it.
    pub(crate) fn describe(&self, token: Token) -> (ConnId, &PeerInfo) {
        let conn = &self.conns.table[token as usize];
        (conn.id, &conn.peer)
    }

    /// Checks that nothing is left, once every connection has ended and every event is taken.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn assert_empty(&self) {
        let state = &self.conns.state;
        assert!(self.conns.table.is_empty(), "connections");
        assert!(state.send_budget.used() == Default::default(), "operations and queued bytes");
        assert!(state.receive_budget.charged() == Default::default(), "received messages");
        assert_eq!(state.long_messages_held, state.long_messages_done.len(), "long sends");
        assert_eq!((state.unanswered_requests, state.unreported_connects), (0, 0), "requests and connects");
        assert_eq!(state.tickets.len(), 0, "tickets");
        assert_eq!(state.timers.len(), 0, "timers");
        assert_eq!(state.backpressured.len(), 0, "connections that want room");
        assert!(!self.has_events(), "connections that have events");
    }
}
