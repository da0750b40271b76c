//! The table of an endpoint's regions.

use std::sync::Arc;

use slab::Slab;

use super::handle::RawHandle;
use crate::error::RmaFault;
use crate::link::Links;
use crate::memory::{Direction, Memory};
use crate::protocol::names::Id;

struct Entry {
    handle: RawHandle,
    memory: Arc<Memory>,
    /// The connections whose peers hold a grant.
    grantees: Vec<Id>,
}

#[derive(Default)]
pub(in crate::protocol) struct Regions {
    entries: Slab<Entry>,
    /// Allocated regions that were dropped while operations used them, with the number of those.
    lingering: Vec<(Arc<Memory>, usize)>,
    released: bool,
}

impl Regions {
    pub(in crate::protocol) fn insert(&mut self, memory: &Arc<Memory>, secret: u64) -> RawHandle {
        let handle = RawHandle::new(self.entries.vacant_key() as u32, memory, secret);
        self.entries.insert(Entry { handle, memory: Arc::clone(memory), grantees: Vec::new() });
        handle
    }

    /// Gives the region's memory, and the connections whose peers hold a grant.
    pub(in crate::protocol) fn remove(&mut self, handle: &RawHandle) -> Option<(Arc<Memory>, Vec<Id>)> {
        self.entries.try_remove(handle.slot()).map(|entry| (entry.memory, entry.grantees))
    }

    /// Leaves removed memory to the links until this many operations have [released](Self::release) it.
    pub(in crate::protocol) fn linger(&mut self, memory: Arc<Memory>, users: usize) {
        self.lingering.push((memory, users));
    }

    pub(in crate::protocol) fn get(&self, handle: &RawHandle) -> Option<&Arc<Memory>> {
        self.entries.get(handle.slot()).filter(|entry| entry.handle.admits(handle)).map(|entry| &entry.memory)
    }

    /// Checks a peer's access to a whole range.
    pub(in crate::protocol) fn check(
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

    pub(in crate::protocol) fn add_grantee(&mut self, handle: &RawHandle, id: Id) {
        let grantees = &mut self.entries[handle.slot()].grantees;
        // A slot holds one connection at a time, so this keeps the list as short as the table of those.
        grantees.retain(|other| other.token() != id.token());
        grantees.push(id);
    }

    /// One of our operations has stopped using `memory`.
    pub(in crate::protocol) fn release(&mut self, memory: &Arc<Memory>) {
        if let Some((_, users)) = self.lingering.iter_mut().find(|(other, _)| Arc::ptr_eq(other, memory)) {
            *users -= 1;
            self.released |= *users == 0;
        }
    }

    pub(in crate::protocol) fn has_released(&self) -> bool {
        self.released
    }

    pub(in crate::protocol) fn conceal_released(&mut self, links: &mut Links) {
        if std::mem::take(&mut self.released) {
            self.lingering.extract_if(.., |(_, users)| *users == 0).for_each(|(memory, _)| links.conceal(&memory));
        }
    }

    pub(in crate::protocol) fn conceal_all(&mut self, links: &mut Links) {
        for entry in self.entries.drain() {
            entry.memory.retire();
            links.conceal(&entry.memory);
        }
    }
}
