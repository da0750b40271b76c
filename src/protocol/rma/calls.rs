//! The calls that add and remove regions and windows, and the bookkeeping that RMA needs from its connection.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::handle::RemoteHandle;
use super::request::RmaMethod;
use crate::error::{Error, Result};
use crate::memory::{Access, Memory, RangeMap};
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::Protocol;
use crate::protocol::ids::ConnId;
use crate::protocol::receive::Response;
use crate::protocol::state::EndpointState;
use crate::protocol::wire::kind;

impl Protocol {
    pub(crate) fn register(&mut self, memory: &Arc<Memory>, secret: u64) -> Result<RemoteHandle> {
        self.links.register(memory)?;
        Ok(RemoteHandle(self.conns.state.regions.insert(memory, secret)))
    }

    pub(crate) fn has_region(&self, handle: RemoteHandle) -> bool {
        self.conns.state.regions.contains(&handle.0)
    }

    pub(crate) fn deregister(&mut self, handle: RemoteHandle) {
        let Some(memory) = self.remove_handle(handle) else { return };
        self.conns.flush_gpu_arrivals(&memory);
        memory.retire();
        // We, the region and perhaps the link hold it. Only operations are worth a walk over all connections.
        let mut users = 0;
        for (_, conn) in self.conns.table.iter_mut().take_while(|_| Arc::strong_count(&memory) > 2) {
            let ours = conn.rma.initiator.note_deregistered(&mut conn.sender, &memory);
            if ours != 0 {
                conn.mark_dirty(&mut self.conns.state);
            }
            users += ours;
        }
        if users == 0 || memory.is_program_memory() {
            self.links.deregister(&memory);
        } else {
            self.links.revoke_remote_access(&memory);
            self.conns.state.regions.keep_until_released(memory, users);
        }
        self.transmit_dirty();
    }

    /// Whether an adapter may still touch a region that has been deregistered. If so, this makes some progress.
    pub(crate) fn is_releasing(&mut self, memory: &Memory) -> bool {
        self.links.is_releasing(memory) && {
            self.tick(std::time::Instant::now(), true);
            self.links.is_releasing(memory)
        }
    }

    /// Opens some ranges of a region, which must hold them, to one connection.
    pub(crate) fn open_window(
        &mut self,
        (region, memory): (RemoteHandle, &Arc<Memory>),
        window: (ConnId, Access, RangeMap),
        secrets: [u64; 2],
    ) -> Result<RemoteHandle> {
        if !self.has_region(region) {
            return Err(Error::invalid("cannot open a window on a region that has been revoked"));
        }
        let (_, state) = self.conns.find(window.0).filter(|(conn, _)| conn.is_open()).ok_or(Error::Disconnected)?;
        Ok(RemoteHandle(state.regions.insert_window(memory, window, secrets)))
    }

    pub(crate) fn revoke_window(&mut self, handle: RemoteHandle) {
        if let Some(memory) = self.remove_handle(handle) {
            self.links.stop_sending_from(&memory);
            self.conns.flush_gpu_arrivals(&memory);
            self.transmit_dirty();
        }
    }

    /// Makes a handle stale, and tells that to the peers that hold a grant for it.
    fn remove_handle(&mut self, handle: RemoteHandle) -> Option<Arc<Memory>> {
        let (memory, grants) = self.conns.state.regions.remove(&handle.0)?;
        for (id, handle) in grants {
            if let Some((conn, state)) = self.conns.find(id).filter(|(conn, _)| conn.is_open()) {
                conn.receiver.owe(Response::Frame(kind::REVOKE, handle.as_bytes().into()));
                conn.mark_dirty(state);
            }
        }
        Some(memory)
    }

    pub(crate) fn rma_method(&mut self, id: ConnId) -> Option<RmaMethod> {
        let (conn, _) = self.conns.find_wanted(id).ok()?;
        conn.rma.initiator.latest_method(conn.peer.transport)
    }
}

impl Conn {
    /// The oldest operation is an RMA, and is about to complete.
    pub(crate) fn finish_first_rma(&mut self, state: &mut EndpointState) {
        self.rma.initiator.finish_first(&mut state.regions, &mut self.sender);
        self.schedule_deadline_update(state);
        if state.regions.has_released() {
            self.mark_dirty(state);
        }
    }

    /// Tells the peer of the RMAs on its regions that it took no part in.
    pub(crate) fn report_rma_counts(&mut self, state: &mut EndpointState) {
        // While other responses wait the counts go on adding up, so that a stalled peer makes no queue grow.
        if self.is_open() && self.rma.initiator.has_unreported_counts() && !self.receiver.owes_responses() {
            self.receiver.owe(Response::Frame(kind::TALLY, self.rma.initiator.take_counts().as_bytes().into()));
            self.mark_dirty(state);
        }
    }
}
