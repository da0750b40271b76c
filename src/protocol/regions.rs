//! The table of an endpoint's regions.

use std::sync::Arc;

use slab::Slab;

use super::conn::{Conn, Phase};
use super::handle::{RawHandle, RemoteHandle};
use super::hub::Id;
use super::target::Task;
use super::wire::kind;
use super::{Protocol, find};
use crate::error::{Result, RmaFault};
use crate::link::{Direction, Link, Memory};

struct Entry {
    handle: RawHandle,
    memory: Arc<Memory>,
    /// The connections whose peers hold a grant.
    grantees: Vec<Id>,
}

#[derive(Default)]
pub(super) struct Regions {
    entries: Slab<Entry>,
    /// Allocated regions that were dropped while operations used them, with the number of those.
    lingering: Vec<(Arc<Memory>, usize)>,
    released: bool,
}

impl Regions {
    pub(super) fn get(&self, handle: &RawHandle) -> Option<&Arc<Memory>> {
        self.entries.get(handle.slot()).filter(|entry| entry.handle.admits(handle)).map(|entry| &entry.memory)
    }

    /// Checks a peer's access to a whole range.
    pub(super) fn check(
        &self,
        handle: &RawHandle,
        direction: Direction,
        offset: u64,
        len: u64,
    ) -> Result<&Arc<Memory>, RmaFault> {
        let memory = self.get(handle).ok_or(RmaFault::Handle)?;
        if !memory.access().allows(direction) {
            return Err(RmaFault::Access);
        }
        memory.contains(offset, len).then_some(memory).ok_or(RmaFault::Range)
    }

    pub(super) fn add_grantee(&mut self, handle: &RawHandle, id: Id) {
        let grantees = &mut self.entries[handle.slot()].grantees;
        // A slot holds one connection at a time, so this keeps the list as short as the table of those.
        grantees.retain(|other| other.token() != id.token());
        grantees.push(id);
    }

    /// One of our operations has stopped using `memory`.
    pub(super) fn release(&mut self, memory: &Arc<Memory>) {
        if let Some((_, users)) = self.lingering.iter_mut().find(|(other, _)| Arc::ptr_eq(other, memory)) {
            *users -= 1;
            self.released |= *users == 0;
        }
    }

    pub(super) fn conceal_released(&mut self, link: &mut impl Link) {
        if std::mem::take(&mut self.released) {
            self.lingering.extract_if(.., |(_, users)| *users == 0).for_each(|(memory, _)| link.conceal(&memory));
        }
    }

    pub(super) fn conceal_all(&mut self, link: &mut impl Link) {
        for entry in self.entries.drain() {
            entry.memory.retire();
            link.conceal(&entry.memory);
        }
    }
}

impl<L: Link> Protocol<L> {
    pub(crate) fn register(&mut self, memory: &Arc<Memory>, secret: u64) -> Result<RemoteHandle> {
        self.link.expose(memory)?;
        let slot = self.core.hub.regions.entries.vacant_entry();
        let handle = RawHandle::new(slot.key() as u32, memory, secret);
        slot.insert(Entry { handle, memory: Arc::clone(memory), grantees: Vec::new() });
        Ok(RemoteHandle(handle))
    }

    pub(crate) fn deregister(&mut self, RemoteHandle(handle): RemoteHandle) {
        let (conns, hub) = (&mut self.core.conns, &mut self.core.hub);
        let Some(Entry { memory, grantees, .. }) = hub.regions.entries.try_remove(handle.slot()) else { return };
        memory.retire();
        for id in grantees {
            if let Some(conn) = find(conns, id).filter(|conn| conn.phase == Phase::Open) {
                let body = RemoteHandle(handle).to_bytes().into();
                conn.add_duty(hub, Task::Frame { kind: kind::REVOKE, flags: 0, body });
            }
        }
        // The entry, the region and perhaps the link hold it. Only operations are worth a walk over all connections.
        let in_use = Arc::strong_count(&memory) > 2;
        let count = |(_, conn): (usize, &mut Conn)| conn.note_deregistered(hub, &memory);
        let users: usize = if in_use { conns.iter_mut().map(count).sum() } else { 0 };
        if users == 0 || memory.is_borrowed() {
            self.link.conceal(&memory);
        } else {
            hub.regions.lingering.push((memory, users));
        }
        self.pump_dirty();
    }
}
