//! The table of an endpoint's regions and windows.

use std::collections::{HashMap, HashSet, hash_map};
use std::sync::Arc;

use slab::Slab;

use super::handle::RawHandle;
use crate::error::RmaFault;
use crate::link::Links;
use crate::memory::{Access, Direction, Extent, Memory, RangeMap};
use crate::protocol::ids::ConnId;

/// Connections, each with a handle that its peer holds a grant for.
type Grantees = Vec<(ConnId, RawHandle)>;

struct RegionEntry {
    handle: RawHandle,
    memory: Arc<Memory>,
    /// The connections whose peers hold a grant.
    grantees: Vec<ConnId>,
    window: Option<Box<WindowRanges>>,
}

/// Some ranges of a region that one connection may reach.
struct WindowRanges {
    connection: ConnId,
    access: Access,
    ranges: RangeMap,
}

/// Who presents a handle.
#[derive(Clone, Copy)]
pub(super) struct Accessor {
    pub(super) connection: ConnId,
    /// The peer has said in its handshake that it may send only the first half of a handle.
    pub(super) may_use_half_handles: bool,
}

/// What a handle lets a peer reach.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub(crate) memory: &'a Arc<Memory>,
    window: Option<&'a WindowRanges>,
}

impl<'a> View<'a> {
    pub(crate) fn of(memory: &'a Arc<Memory>) -> Self {
        Self { memory, window: None }
    }

    pub(crate) fn access(self) -> Access {
        self.window.map_or(self.memory.access(), |window| window.access)
    }

    /// The region, unless this is only a window on it.
    pub(crate) fn whole(self) -> Option<&'a Arc<Memory>> {
        self.window.is_none().then_some(self.memory)
    }

    pub(crate) fn check_ranges(self, mut ranges: impl Iterator<Item = Extent>) -> Result<Self, RmaFault> {
        let size = self.window.map_or(self.memory.len() as u64, |window| window.ranges.len());
        let is_within = |Extent { offset, len }| offset.checked_add(len).is_some_and(|end| end <= size);
        ranges.all(is_within).then_some(self).ok_or(RmaFault::Range)
    }

    /// Where checked ranges lie in the memory.
    pub(crate) fn locate(self, ranges: impl Iterator<Item = Extent>) -> impl Iterator<Item = Extent> {
        ranges.flat_map(move |range| {
            let parts = self.window.map(|window| window.ranges.find(range));
            parts.is_none().then_some(range).into_iter().chain(parts.into_iter().flatten())
        })
    }
}

#[derive(Default)]
pub(crate) struct Regions {
    entries: Slab<RegionEntry>,
    /// The indexes of each region's windows, by its key.
    windows: HashMap<u64, HashSet<usize>>,
    /// Allocated regions that were dropped while operations used them, with the number of those.
    in_use: Vec<(Arc<Memory>, usize)>,
    released: bool,
}

impl Regions {
    pub(crate) fn insert(&mut self, memory: &Arc<Memory>, secret: u64) -> RawHandle {
        let handle = RawHandle::new(self.entries.vacant_key() as u32, memory, secret);
        self.entries.insert(RegionEntry { handle, memory: Arc::clone(memory), grantees: Vec::new(), window: None });
        handle
    }

    /// Adds a window on a region that is in the table. The ranges must lie in it.
    pub(crate) fn insert_window(
        &mut self,
        memory: &Arc<Memory>,
        (connection, access, ranges): (ConnId, Access, RangeMap),
        secrets: [u64; 2],
    ) -> RawHandle {
        let handle = RawHandle::of_window(self.entries.vacant_key() as u32, memory, ranges.len(), secrets);
        let window = Some(Box::new(WindowRanges { connection, access, ranges }));
        self.entries.insert(RegionEntry { handle, memory: Arc::clone(memory), grantees: Vec::new(), window });
        self.windows.entry(memory.key()).or_default().insert(handle.index());
        handle
    }

    /// Removes a window, or a region and its windows. Gives the memory, and each grant that must be revoked.
    pub(crate) fn remove(&mut self, handle: &RawHandle) -> Option<(Arc<Memory>, Grantees)> {
        // A window's index may have been reused since its region went.
        let entry = self.entries.get(handle.index()).filter(|entry| entry.handle == *handle)?;
        let (memory, mut indexes) = (Arc::clone(&entry.memory), HashSet::new());
        if let hash_map::Entry::Occupied(mut windows) = self.windows.entry(memory.key()) {
            windows.get_mut().remove(&handle.index());
            if entry.window.is_none() || windows.get().is_empty() {
                indexes = windows.remove();
            }
        }
        let removed = indexes.into_iter().chain([handle.index()]).map(|index| self.entries.remove(index));
        let grants = removed.flat_map(|entry| entry.grantees.into_iter().map(move |id| (id, entry.handle)));
        Some((memory, grants.collect()))
    }

    /// Leaves removed memory to the links until this many operations have [released](Self::release) it.
    pub(crate) fn keep_until_released(&mut self, memory: Arc<Memory>, users: usize) {
        self.in_use.push((memory, users));
    }

    /// What a peer reaches with a handle.
    pub(super) fn view(&self, handle: &RawHandle, peer: Accessor) -> Option<View<'_>> {
        let entry = self.entries.get(handle.index())?;
        let is_match = entry.handle == *handle || peer.may_use_half_handles && entry.handle.first_half() == *handle;
        let window = entry.window.as_deref();
        (is_match && window.is_none_or(|window| window.connection == peer.connection))
            .then_some(View { memory: &entry.memory, window })
    }

    /// The same, if the peer has the right.
    pub(super) fn check(&self, handle: &RawHandle, peer: Accessor, direction: Direction) -> Result<View<'_>, RmaFault> {
        let view = self.view(handle, peer).ok_or(RmaFault::Handle)?;
        view.access().allows(direction).then_some(view).ok_or(RmaFault::Access)
    }

    pub(crate) fn add_grantee(&mut self, handle: &RawHandle, id: ConnId) {
        let grantees = &mut self.entries[handle.index()].grantees;
        // A token names one connection at a time, so this keeps the list as short as the table of those.
        grantees.retain(|other| other.token() != id.token());
        grantees.push(id);
    }

    pub(crate) fn contains(&self, handle: &RawHandle) -> bool {
        self.entries.get(handle.index()).is_some_and(|entry| entry.handle == *handle)
    }

    /// One more of our operations uses `memory`.
    pub(crate) fn acquire(&mut self, memory: &Arc<Memory>) {
        if let Some((_, users)) = self.in_use.iter_mut().find(|(other, _)| Arc::ptr_eq(other, memory)) {
            *users += 1;
        }
    }

    /// One of our operations has stopped using `memory`.
    pub(crate) fn release(&mut self, memory: &Arc<Memory>) {
        if let Some((_, users)) = self.in_use.iter_mut().find(|(other, _)| Arc::ptr_eq(other, memory)) {
            *users -= 1;
            self.released |= *users == 0;
        }
    }

    pub(crate) fn has_released(&self) -> bool {
        self.released
    }

    pub(crate) fn deregister_released(&mut self, links: &mut Links) {
        if std::mem::take(&mut self.released) {
            self.in_use.extract_if(.., |(_, users)| *users == 0).for_each(|(memory, _)| links.deregister(&memory));
        }
    }

    pub(crate) fn deregister_all(&mut self, links: &mut Links) {
        for entry in self.entries.drain().filter(|entry| entry.window.is_none()) {
            entry.memory.retire();
            links.deregister(&entry.memory);
        }
    }
}
