//! The calls that set the protocol up, change its settings and regions, and read its state.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::link::Links;
use crate::memory::{Access, Memory, Pool, RangeMap, Table};
use crate::protocol::counters::Counters;
use crate::protocol::endpoint::{Connections, Protocol, find, find_wanted};
use crate::protocol::events::event::EndpointEvent;
use crate::protocol::ids::{ConnId, WaiterId};
use crate::protocol::open::peer::PeerInfo;
use crate::protocol::open::peer::Phase;
use crate::protocol::rma::RmaMethod;
use crate::protocol::rma::handle::RemoteHandle;
use crate::protocol::settings::{Settings, Timeouts};
use crate::protocol::state::EndpointState;
use crate::protocol::wire::kind;
use crate::uri::Transport;

impl Protocol {
    pub(crate) fn new(links: Links, uri: String, settings: Settings, now: Instant) -> Self {
        let state = EndpointState::new(uri, settings, now);
        Self {
            links,
            core: Connections { conns: Table::default(), state, generation: 0, link: 0, between_events: false },
        }
    }

    #[inline(always)]
    pub(crate) fn links(&mut self) -> &mut Links {
        &mut self.links
    }

    #[inline(always)]
    pub(crate) fn pool(&mut self) -> &mut Pool {
        &mut self.core.state.pool
    }

    /// The waiters whose wait has ended, for the caller to drain.
    #[inline(always)]
    pub(crate) fn woken(&mut self) -> &mut Vec<WaiterId> {
        &mut self.core.state.woken
    }

    pub(crate) fn wake(&mut self, context: u64) -> Result<()> {
        let state = &mut self.core.state;
        if state.wakes >= state.settings.max_operations {
            let reason = "too many Wake events wait: take them, or raise max_operations".into();
            return Err(Error::Exhausted { action: "queue a Wake event".into(), reason });
        }
        state.wakes += 1;
        state.turns.add_general(EndpointEvent::Wake(context));
        Ok(())
    }

    pub(crate) fn wake_at(&mut self, time: Option<Instant>, context: u64) {
        self.core.state.timed_wake = time.map(|time| (time, context));
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.core.state.settings
    }

    pub(crate) fn configure(&mut self, change: impl FnOnce(&mut Settings)) -> Result<()> {
        let mut settings = self.settings().clone();
        change(&mut settings);
        settings.check()?;
        self.core.state.send_budget.max = settings.max_held();
        self.core.state.settings = settings;
        Ok(())
    }

    pub(crate) fn set_every_keepalive(&mut self, keepalive: Option<Duration>) -> Result<()> {
        self.configure(|settings| settings.limits.set_keepalive(keepalive))?;
        let state = &mut self.core.state;
        for (_, conn) in self.core.conns.iter_mut().filter(|(_, conn)| conn.phase == Phase::Open) {
            conn.limits.set_keepalive(keepalive);
            conn.deadlines.restart();
            conn.touch(state);
        }
        Ok(())
    }

    /// The name of a connection that has just had an event, and what is fixed about it.
    pub(crate) fn describe(&self, token: u32) -> (ConnId, &PeerInfo) {
        let conn = &self.core.conns[token as usize];
        (conn.id, &conn.peer)
    }

    pub(crate) fn limits(&mut self, id: ConnId) -> Result<Timeouts> {
        Ok(find_wanted(&mut self.core.conns, id)?.limits)
    }

    pub(crate) fn set_limits(&mut self, id: ConnId, change: impl FnOnce(&mut Timeouts)) -> Result<()> {
        let conn = find_wanted(&mut self.core.conns, id)?;
        change(&mut conn.limits);
        conn.deadlines.restart();
        conn.touch(&mut self.core.state);
        conn.mark_dirty(&mut self.core.state);
        self.pump_dirty();
        Ok(())
    }

    pub(crate) fn connection_counters(&mut self, id: ConnId) -> Result<Counters> {
        find_wanted(&mut self.core.conns, id).map(|conn| conn.totals().with_queues(conn.sender.held))
    }

    pub(crate) fn rma_method(&mut self, id: ConnId) -> Option<RmaMethod> {
        let conn = find_wanted(&mut self.core.conns, id).ok()?;
        Some(match (conn.rma.ours.used_frames?, conn.peer.transport) {
            (true, _) => RmaMethod::Frames,
            (false, Transport::Sm) => RmaMethod::Copy,
            (false, _) => RmaMethod::Native,
        })
    }

    /// The counters of a connection whose end has just been taken.
    pub(crate) fn last_counters(&self, token: u32) -> Counters {
        self.core.conns[token as usize].totals()
    }

    pub(crate) fn queue_limit(&mut self, id: ConnId) -> Result<Option<usize>> {
        Ok(find_wanted(&mut self.core.conns, id)?.crowd.queue_limit)
    }

    pub(crate) fn set_queue_limit(&mut self, id: ConnId, bytes: Option<usize>) -> Result<()> {
        let conn = find_wanted(&mut self.core.conns, id)?;
        conn.crowd.queue_limit = bytes;
        conn.offer_room(&mut self.core.state);
        Ok(())
    }

    pub(crate) fn counters(&self) -> Counters {
        let mut total = self.core.state.past;
        self.core.conns.iter().for_each(|(_, conn)| total.add(&conn.totals()));
        total.with_queues(self.core.state.send_budget.held)
    }

    pub(crate) fn register(&mut self, memory: &Arc<Memory>, secret: u64) -> Result<RemoteHandle> {
        self.links.register(memory)?;
        Ok(RemoteHandle(self.core.state.regions.insert(memory, secret)))
    }

    /// Lends a connection some ranges of a region, which must hold them.
    pub(crate) fn open_window(
        &mut self,
        (region, memory): (RemoteHandle, &Arc<Memory>),
        loan: (ConnId, Access, RangeMap),
        secrets: [u64; 2],
    ) -> Result<RemoteHandle> {
        if !self.core.state.regions.contains(&region.0) {
            return Err(Error::invalid("cannot open a window on a region that has been revoked"));
        }
        find(&mut self.core.conns, loan.0).filter(|conn| conn.phase == Phase::Open).ok_or(Error::Disconnected)?;
        Ok(RemoteHandle(self.core.state.regions.insert_window(memory, loan, secrets)))
    }

    pub(crate) fn revoke_window(&mut self, handle: RemoteHandle) {
        if let Some(memory) = self.remove_handle(handle) {
            self.links.stop_sending_from(&memory);
            self.core.send_arrivals_for(&memory);
            self.pump_dirty();
        }
    }

    /// Makes a handle stale, and has that told to the peers that hold a grant for it.
    fn remove_handle(&mut self, handle: RemoteHandle) -> Option<Arc<Memory>> {
        let (memory, grants) = self.core.state.regions.remove(&handle.0)?;
        for (id, handle) in grants {
            if let Some(conn) = find(&mut self.core.conns, id).filter(|conn| conn.phase == Phase::Open) {
                conn.receiver.owe_frame(kind::REVOKE, 0, RemoteHandle(handle).to_bytes().into());
                conn.mark_dirty(&mut self.core.state);
            }
        }
        Some(memory)
    }

    pub(crate) fn deregister(&mut self, handle: RemoteHandle) {
        let Some(memory) = self.remove_handle(handle) else { return };
        self.core.send_arrivals_for(&memory);
        let (conns, state) = (&mut self.core.conns, &mut self.core.state);
        memory.retire();
        // We, the region and perhaps the link hold it. Only operations are worth a walk over all connections.
        let mut users = 0;
        for (_, conn) in conns.iter_mut().take_while(|_| Arc::strong_count(&memory) > 2) {
            let ours = conn.rma.ours.note_deregistered(&mut conn.sender, &memory);
            if ours != 0 {
                conn.mark_dirty(state);
            }
            users += ours;
        }
        if users == 0 || memory.is_borrowed() {
            self.links.deregister(&memory);
        } else {
            self.links.revoke_remote_access(&memory);
            state.regions.linger(memory, users);
        }
        self.pump_dirty();
    }
}
