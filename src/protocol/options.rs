//! The calls that set the protocol up, change its settings and regions, and read its state.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::link::Links;
use crate::memory::{Access, Memory, Pool, RangeMap, Table};
use crate::protocol::counters::Counters;
use crate::protocol::endpoint::{Core, Protocol, find, find_wanted};
use crate::protocol::events::event::General;
use crate::protocol::ids::{Id, Waiter};
use crate::protocol::open::peer::Peer;
use crate::protocol::open::peer::Phase;
use crate::protocol::rma::RmaMethod;
use crate::protocol::rma::handle::RemoteHandle;
use crate::protocol::settings::{Limits, Settings};
use crate::protocol::state::Hub;
use crate::protocol::wire::kind;
use crate::uri::Transport;

impl Protocol {
    pub(crate) fn new(links: Links, uri: String, settings: Settings, now: Instant) -> Self {
        let hub = Hub::new(uri, settings, now);
        Self { links, core: Core { conns: Table::default(), hub, generation: 0, link: 0, between_events: false } }
    }

    #[inline(always)]
    pub(crate) fn links(&mut self) -> &mut Links {
        &mut self.links
    }

    #[inline(always)]
    pub(crate) fn pool(&mut self) -> &mut Pool {
        &mut self.core.hub.pool
    }

    /// The waiters whose wait has ended, for the caller to drain.
    #[inline(always)]
    pub(crate) fn woken(&mut self) -> &mut Vec<Waiter> {
        &mut self.core.hub.woken
    }

    pub(crate) fn wake(&mut self, context: u64) -> Result<()> {
        let hub = &mut self.core.hub;
        if hub.wakes >= hub.settings.max_operations {
            let reason = "too many Wake events wait: take them, or raise max_operations".into();
            return Err(Error::Exhausted { action: "queue a Wake event".into(), reason });
        }
        hub.wakes += 1;
        hub.turns.add_general(General::Wake(context));
        Ok(())
    }

    pub(crate) fn wake_at(&mut self, time: Option<Instant>, context: u64) {
        self.core.hub.timed_wake = time.map(|time| (time, context));
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.core.hub.settings
    }

    pub(crate) fn configure(&mut self, change: impl FnOnce(&mut Settings)) -> Result<()> {
        let mut settings = self.settings().clone();
        change(&mut settings);
        settings.check()?;
        self.core.hub.send_budget.max = settings.max_held();
        self.core.hub.settings = settings;
        Ok(())
    }

    pub(crate) fn set_every_keepalive(&mut self, keepalive: Option<Duration>) -> Result<()> {
        self.configure(|settings| settings.limits.set_keepalive(keepalive))?;
        let hub = &mut self.core.hub;
        for (_, conn) in self.core.conns.iter_mut().filter(|(_, conn)| conn.phase == Phase::Open) {
            conn.limits.set_keepalive(keepalive);
            conn.clock.restart();
            conn.touch(hub);
        }
        Ok(())
    }

    /// The name of a connection that has just had an event, and what is fixed about it.
    pub(crate) fn describe(&self, token: u32) -> (Id, &Peer) {
        let conn = &self.core.conns[token as usize];
        (conn.id, &conn.peer)
    }

    pub(crate) fn limits(&mut self, id: Id) -> Result<Limits> {
        Ok(find_wanted(&mut self.core.conns, id)?.limits)
    }

    pub(crate) fn set_limits(&mut self, id: Id, change: impl FnOnce(&mut Limits)) -> Result<()> {
        let conn = find_wanted(&mut self.core.conns, id)?;
        change(&mut conn.limits);
        conn.clock.restart();
        conn.touch(&mut self.core.hub);
        conn.mark_dirty(&mut self.core.hub);
        self.pump_dirty();
        Ok(())
    }

    pub(crate) fn connection_counters(&mut self, id: Id) -> Result<Counters> {
        find_wanted(&mut self.core.conns, id).map(|conn| conn.totals().with_queues(conn.tx.held))
    }

    pub(crate) fn rma_method(&mut self, id: Id) -> Option<RmaMethod> {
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

    pub(crate) fn queue_limit(&mut self, id: Id) -> Result<Option<usize>> {
        Ok(find_wanted(&mut self.core.conns, id)?.crowd.queue_limit)
    }

    pub(crate) fn set_queue_limit(&mut self, id: Id, bytes: Option<usize>) -> Result<()> {
        let conn = find_wanted(&mut self.core.conns, id)?;
        conn.crowd.queue_limit = bytes;
        conn.offer_room(&mut self.core.hub);
        Ok(())
    }

    pub(crate) fn counters(&self) -> Counters {
        let mut total = self.core.hub.past;
        self.core.conns.iter().for_each(|(_, conn)| total.add(&conn.totals()));
        total.with_queues(self.core.hub.send_budget.held)
    }

    pub(crate) fn register(&mut self, memory: &Arc<Memory>, secret: u64) -> Result<RemoteHandle> {
        self.links.register(memory)?;
        Ok(RemoteHandle(self.core.hub.regions.insert(memory, secret)))
    }

    /// Lends a connection some ranges of a region, which must hold them.
    pub(crate) fn open_window(
        &mut self,
        (region, memory): (RemoteHandle, &Arc<Memory>),
        loan: (Id, Access, RangeMap),
        secrets: [u64; 2],
    ) -> Result<RemoteHandle> {
        if !self.core.hub.regions.contains(&region.0) {
            return Err(Error::invalid("cannot open a window on a region that has been revoked"));
        }
        find(&mut self.core.conns, loan.0).filter(|conn| conn.phase == Phase::Open).ok_or(Error::Disconnected)?;
        Ok(RemoteHandle(self.core.hub.regions.insert_window(memory, loan, secrets)))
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
        let (memory, grants) = self.core.hub.regions.remove(&handle.0)?;
        for (id, handle) in grants {
            if let Some(conn) = find(&mut self.core.conns, id).filter(|conn| conn.phase == Phase::Open) {
                conn.rx.owe_frame(kind::REVOKE, 0, RemoteHandle(handle).to_bytes().into());
                conn.mark_dirty(&mut self.core.hub);
            }
        }
        Some(memory)
    }

    pub(crate) fn deregister(&mut self, handle: RemoteHandle) {
        let Some(memory) = self.remove_handle(handle) else { return };
        self.core.send_arrivals_for(&memory);
        let (conns, hub) = (&mut self.core.conns, &mut self.core.hub);
        memory.retire();
        // We, the region and perhaps the link hold it. Only operations are worth a walk over all connections.
        let mut users = 0;
        for (_, conn) in conns.iter_mut().take_while(|_| Arc::strong_count(&memory) > 2) {
            let ours = conn.rma.ours.note_deregistered(&mut conn.tx, &memory);
            if ours != 0 {
                conn.mark_dirty(hub);
            }
            users += ours;
        }
        if users == 0 || memory.is_borrowed() {
            self.links.deregister(&memory);
        } else {
            self.links.revoke_remote_access(&memory);
            hub.regions.linger(memory, users);
        }
        self.pump_dirty();
    }
}
