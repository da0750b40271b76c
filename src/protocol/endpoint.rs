//! The table of connections, with their hub and their links.

use crate::error::{Error, Result};
use crate::link::Links;
use crate::memory::Table;
use crate::protocol::conn::Conn;
use crate::protocol::ids::Id;
use crate::protocol::state::Hub;

/// One endpoint's side of the protocol.
pub(crate) struct Protocol {
    pub(crate) links: Links,
    pub(crate) core: Core,
}

/// All but the links, so that they can report into it.
pub(crate) struct Core {
    /// A connection is freed only when it is pumped, never while a link is reporting.
    pub(crate) conns: Table<Conn>,
    pub(crate) hub: Hub,
    pub(crate) generation: u32,
    /// The link that is reporting.
    pub(crate) link: u32,
    /// This round of progress falls between two events that are both waiting already.
    pub(crate) between_events: bool,
}

impl Core {
    pub(crate) fn next_id(&mut self) -> Id {
        self.generation = self.generation.wrapping_add(1);
        Id::new(self.conns.vacant_key() as u32, self.generation)
    }
}

#[inline(always)]
pub(crate) fn find(conns: &mut Table<Conn>, id: Id) -> Option<&mut Conn> {
    let conn = conns.get_mut(id.token() as usize)?;
    if conn.id == id { Some(conn) } else { None }
}

/// A connection whose events the program still wants.
pub(crate) fn find_wanted(conns: &mut Table<Conn>, id: Id) -> Result<&mut Conn> {
    find(conns, id).filter(|conn| conn.wants_events).ok_or(Error::Disconnected)
}

#[cfg(any(test, fuzzing))]
impl Protocol {
    /// Checks that nothing is left, once every connection has ended and every event is taken.
    pub(crate) fn assert_empty(&self) {
        let hub = &self.core.hub;
        assert!(self.core.conns.is_empty(), "connections");
        assert_eq!(
            (hub.send_budget.held.operations, hub.send_budget.held.bytes),
            (0, 0),
            "operations and queued bytes"
        );
        assert!(hub.receive_budget.charged == Default::default(), "received messages");
        assert_eq!(hub.long_sends, hub.spent.len(), "long sends");
        assert_eq!((hub.requests, hub.connects), (0, 0), "requests and connects");
        assert_eq!(hub.tickets.len(), 0, "tickets");
        assert_eq!(hub.timers.len(), 0, "timers");
        assert_eq!(hub.crowded.len(), 0, "connections that want room");
        assert_eq!(hub.turns.ready.len(), 0, "connections that have events");
    }
}
