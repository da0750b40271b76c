//! Second mappings of allocated regions, for providers that do RMA in software and cannot be made to stop.
//!
//! Such a provider is given only an alias. To take the region back, scratch pages are mapped over the alias, and whatever
//! is under way ends there. The owner first clears a *liveness word*, which an initiator reads before a read and after each
//! transfer, to learn whether its bytes were the region's.
//!
//! The registration stays open until every holder of its key has released it, since a bad key makes psm3 give the
//! next transfer the wrong bytes.
#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::memory::RmaMemory;
use crate::link::fabric::packets::{Buffers, ChannelId};
use crate::link::fabric::raw::{FiMr, FiResult, Rights};
use crate::memory::{Access, Memory};

/// The idle aliases that a region keeps for our own transfers. More hold address space, and fewer are mapped again more often.
const IDLE: usize = 8;

/// The alias through which peers reach a region.
struct PeerAlias {
    mapping: RmaMemory,
    word_registration: FiMr,
    liveness_word: Box<AtomicU64>,
    /// The channels whose peers have its key.
    holders: HashSet<ChannelId>,
}

impl PeerAlias {
    fn new(memory: &Memory, buffers: &Buffers) -> FiResult<Self> {
        let mapping = RmaMemory::alias(memory, memory.access(), buffers)?;
        let liveness_word = Box::new(AtomicU64::new(1));
        let rights = Rights::Region { access: Access::Read, writable: false };
        // SAFETY: the alias drops the registration before the word.
        let word_registration = unsafe { buffers.register(liveness_word.as_ptr().cast(), 8, rights, None) }?;
        Ok(Self { mapping, word_registration, liveness_word, holders: HashSet::new() })
    }
}

#[derive(Default)]
pub(crate) struct Aliases {
    /// Those that peers use, by [`Memory::key`].
    granted: HashMap<u64, PeerAlias>,
    /// The aliases that have been revoked and not yet released, by their registrations' keys.
    severed: HashMap<u64, PeerAlias>,
    /// Those for our own transfers, by `Memory::key`. Each serves one channel at a time, so that when the channel ends
    /// its transfers can be cut off alone.
    ours: HashMap<u64, Vec<(ChannelId, Arc<RmaMemory>)>>,
}

fn is_idle(mapping: &Arc<RmaMemory>) -> bool {
    Arc::strong_count(mapping) == 1
}

impl Aliases {
    /// The words with which a channel's peer reaches a region.
    pub(super) fn grant(&mut self, id: ChannelId, memory: &Memory, buffers: &Buffers) -> FiResult<[u64; 4]> {
        let alias = self.granted.remove(&memory.key()).map_or_else(|| PeerAlias::new(memory, buffers), Ok)?;
        let alias = self.granted.entry(memory.key()).or_insert(alias);
        alias.holders.insert(id);
        let (region, word) = (&alias.mapping.registration, &alias.word_registration);
        Ok([region.base, region.key(), word.base, word.key()])
    }

    /// An alias for a channel's own transfers.
    pub(super) fn for_channel(
        &mut self,
        id: ChannelId,
        memory: &Memory,
        buffers: &Buffers,
    ) -> FiResult<Arc<RmaMemory>> {
        let ours = self.ours.entry(memory.key()).or_default();
        let at = ours.iter().position(|(user, _)| *user == id);
        let Some(at) = at.or_else(|| ours.iter().position(|(_, mapping)| is_idle(mapping))) else {
            let mapping = Arc::new(RmaMemory::alias(memory, Access::Local, buffers)?);
            ours.push((id, Arc::clone(&mapping)));
            return Ok(mapping);
        };
        ours[at].0 = id;
        Ok(Arc::clone(&ours[at].1))
    }

    /// Shuts peers out of a region.
    pub(crate) fn revoke(&mut self, memory: &Memory) {
        if let Some(alias) = self.granted.remove(&memory.key()).filter(|alias| !alias.holders.is_empty()) {
            alias.liveness_word.store(0, Ordering::SeqCst);
            alias.mapping.sever();
            self.severed.insert(alias.mapping.registration.key(), alias);
        }
    }

    /// Shuts our own transfers out too.
    pub(super) fn remove(&mut self, memory: &Memory) {
        self.revoke(memory);
        let ours = self.ours.remove(&memory.key()).into_iter().flatten();
        ours.filter(|(_, mapping)| !is_idle(mapping)).for_each(|(_, mapping)| mapping.sever());
    }

    /// Cuts a channel's unfinished transfers off from our regions.
    pub(super) fn cut_off(&mut self, id: ChannelId) {
        for ours in self.ours.values_mut() {
            let in_use = ours.extract_if(.., |(user, mapping)| *user == id && !is_idle(mapping));
            in_use.for_each(|(_, mapping)| mapping.sever());
        }
    }

    /// A channel's peer has finished with one key, or with all that it was given.
    pub(crate) fn release(&mut self, id: ChannelId, key: Option<u64>) {
        let is_done = |alias: &mut PeerAlias| alias.holders.remove(&id) && alias.holders.is_empty();
        match key {
            Some(key) if self.severed.get_mut(&key).is_some_and(is_done) => _ = self.severed.remove(&key),
            Some(_) => {}
            None => {
                self.severed.retain(|_, alias| !is_done(alias));
                self.granted.values_mut().for_each(|alias| _ = is_done(alias));
            }
        }
    }

    /// Gives back what a burst over many channels took.
    pub(crate) fn trim(&mut self) {
        for ours in self.ours.values_mut().filter(|ours| ours.len() > IDLE) {
            let mut kept = 0..IDLE;
            ours.retain(|(_, mapping)| !is_idle(mapping) || kept.next().is_some());
        }
    }
}
