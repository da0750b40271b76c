//! The table of connections, with their hub and their links.

use crate::error::{Error, Result};
use crate::link::Links;
use crate::memory::Table;
use crate::protocol::conn::Conn;
use crate::protocol::ids::ConnId;
use crate::protocol::state::EndpointState;

/// One endpoint's side of the protocol.
pub(crate) struct Protocol {
    pub(crate) links: Links,
    pub(crate) core: Connections,
}

/// All but the links, so that they can report into it.
pub(crate) struct Connections {
    /// A connection is freed only when it is pumped, never while a link is reporting.
    pub(crate) conns: Table<Conn>,
    pub(crate) state: EndpointState,
    pub(crate) generation: u32,
    /// The link that is reporting.
    pub(crate) link: u32,
    /// This round of progress falls between two events that are both waiting already.
    pub(crate) between_events: bool,
}

impl Connections {
    pub(crate) fn next_id(&mut self) -> ConnId {
        self.generation = self.generation.wrapping_add(1);
        ConnId::new(self.conns.vacant_key() as u32, self.generation)
    }
}

#[inline(always)]
pub(crate) fn find(conns: &mut Table<Conn>, id: ConnId) -> Option<&mut Conn> {
    let conn = conns.get_mut(id.token() as usize)?;
    if conn.id == id { Some(conn) } else { None }
}

/// A connection whose events the program still wants.
pub(crate) fn find_wanted(conns: &mut Table<Conn>, id: ConnId) -> Result<&mut Conn> {
    find(conns, id).filter(|conn| conn.wants_events).ok_or(Error::Disconnected)
}

#[cfg(any(test, fuzzing))]
impl Protocol {
    /// Checks that nothing is left, once every connection has ended and every event is taken.
    pub(crate) fn assert_empty(&self) {
        let state = &self.core.state;
        assert!(self.core.conns.is_empty(), "connections");
        assert_eq!(
            (state.send_budget.held.operations, state.send_budget.held.bytes),
            (0, 0),
            "operations and queued bytes"
        );
        assert!(state.receive_budget.charged == Default::default(), "received messages");
        assert_eq!(state.long_sends, state.spent.len(), "long sends");
        assert_eq!((state.requests, state.connects), (0, 0), "requests and connects");
        assert_eq!(state.tickets.len(), 0, "tickets");
        assert_eq!(state.timers.len(), 0, "timers");
        assert_eq!(state.crowded.len(), 0, "connections that want room");
        assert_eq!(state.turns.ready.len(), 0, "connections that have events");
    }
}
