//! Second mappings of allocated regions, for providers that do RMA in software and cannot be made to stop.
//!
//! Such a provider is given only an alias. To take the region back, scratch pages are mapped over the alias, and whatever
//! is under way ends there. So an initiator, before a read and after each batch, reads the owner's *pulse*: a word that is cleared first.
//!
//! The registration stays open until every holder of its key has released it, since a bad key makes psm3 give the
//! next transfer the wrong bytes.
#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::regions::{RmaMemory, RmaPages};
use crate::link::fabric::packets::buffers::Buffers;
use crate::link::fabric::packets::format::ChannelId;
use crate::link::fabric::raw::{Code, FiMr, FiResult, Rights};
use crate::memory::{Access, Backing, Memory};
use crate::os::mapping::Mapping;

/// The address space of all the aliases in a process. A peer that dies releases nothing, so this bounds what it can cost.
const MAX_SPACE: u64 = 32 << 40;
/// The least that an alias counts for, which keeps their number far below the kernel's limit on mappings.
const LEAST_SPACE: u64 = MAX_SPACE / 8192;
/// The idle aliases that a region keeps for our own transfers.
const IDLE: usize = 8;

static SPACE: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Alias(Mapping);

impl Alias {
    fn of(memory: &Memory) -> FiResult<Self> {
        if !Aliases::suits(memory) {
            return Err(Code(libc::EINVAL));
        }
        // SAFETY: allocated memory starts on a page, and is mapped for as long as it lives.
        let mapping = unsafe { Mapping::alias(memory.start(), memory.len()) };
        let alias = Self(mapping.map_err(|error| Code(error.raw_os_error()))?);
        let is_within = SPACE.fetch_add(alias.space(), Ordering::Relaxed) + alias.space() <= MAX_SPACE;
        is_within.then_some(alias).ok_or(Code(libc::ENOMEM))
    }

    fn space(&self) -> u64 {
        LEAST_SPACE.max(self.0.len() as u64)
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.0.start().as_ptr()
    }
}

impl Drop for Alias {
    fn drop(&mut self) {
        SPACE.fetch_sub(self.space(), Ordering::Relaxed);
    }
}

fn register(memory: &Memory, access: Access, buffers: &Buffers) -> FiResult<RmaMemory> {
    let (alias, rights) = (Alias::of(memory)?, Rights::Region { access, writable: true });
    // SAFETY: the exposure keeps the alias mapped.
    let registration =
        unsafe { buffers.domain().register((alias.start(), memory.len()), rights, None, buffers.receiver()) }?;
    Ok(RmaMemory { registration, pages: RmaPages::Alias(alias) })
}

fn sever(exposure: &RmaMemory) {
    if let RmaPages::Alias(alias) = &exposure.pages {
        alias.0.replace_with_scratch();
    }
}

/// The alias through which peers reach a region.
struct PeerAlias {
    exposure: RmaMemory,
    pulse_registration: FiMr,
    liveness_word: Box<AtomicU64>,
    holders: HashSet<ChannelId>,
}

impl PeerAlias {
    fn new(memory: &Memory, buffers: &Buffers) -> FiResult<Self> {
        let (exposure, liveness_word) = (register(memory, memory.access(), buffers)?, Box::new(AtomicU64::new(1)));
        let rights = Rights::Region { access: Access::Read, writable: false };
        // SAFETY: the loan drops the registration before the word.
        let pulse_registration =
            unsafe { buffers.domain().register((liveness_word.as_ptr().cast(), 8), rights, None, buffers.receiver()) }?;
        Ok(Self { exposure, pulse_registration, liveness_word, holders: HashSet::new() })
    }
}

#[derive(Default)]
pub(crate) struct Aliases {
    /// By [`Memory::key`].
    lent: HashMap<u64, PeerAlias>,
    /// The loans that have been taken back and not yet released, by their registrations' keys.
    severed: HashMap<u64, PeerAlias>,
    /// Those for our own transfers, by `Memory::key`. Each serves one channel at a time, so that when the channel ends
    /// its transfers can be cut off alone.
    ours: HashMap<u64, Vec<(ChannelId, Arc<RmaMemory>)>>,
}

fn is_idle(exposure: &Arc<RmaMemory>) -> bool {
    Arc::strong_count(exposure) == 1
}

impl Aliases {
    pub(crate) fn suits(memory: &Memory) -> bool {
        matches!(memory.backing(), Backing::Private(_) | Backing::Shared(_)) && memory.len() != 0
    }

    /// The words with which a channel's peer reaches a region.
    pub(crate) fn describe_source(&mut self, id: ChannelId, memory: &Memory, buffers: &Buffers) -> FiResult<[u64; 4]> {
        let loan = self.lent.remove(&memory.key()).map_or_else(|| PeerAlias::new(memory, buffers), Ok)?;
        let loan = self.lent.entry(memory.key()).or_insert(loan);
        loan.holders.insert(id);
        let (region, liveness_word) = (&loan.exposure.registration, &loan.pulse_registration);
        Ok([region.base(), region.key(), liveness_word.base(), liveness_word.key()])
    }

    /// An alias for a channel's own transfers.
    pub(crate) fn borrow(&mut self, id: ChannelId, memory: &Memory, buffers: &Buffers) -> FiResult<Arc<RmaMemory>> {
        let ours = self.ours.entry(memory.key()).or_default();
        let at = ours.iter().position(|(user, _)| *user == id);
        let Some(at) = at.or_else(|| ours.iter().position(|(_, exposure)| is_idle(exposure))) else {
            let exposure = Arc::new(register(memory, Access::Local, buffers)?);
            ours.push((id, Arc::clone(&exposure)));
            return Ok(exposure);
        };
        ours[at].0 = id;
        Ok(Arc::clone(&ours[at].1))
    }

    /// Shuts peers out of a region.
    pub(crate) fn take_back(&mut self, memory: &Memory) {
        if let Some(loan) = self.lent.remove(&memory.key()).filter(|loan| !loan.holders.is_empty()) {
            loan.liveness_word.store(0, Ordering::SeqCst);
            sever(&loan.exposure);
            self.severed.insert(loan.exposure.registration.key(), loan);
        }
    }

    /// Shuts our own transfers out too.
    pub(crate) fn remove(&mut self, memory: &Memory) {
        self.take_back(memory);
        let ours = self.ours.remove(&memory.key()).into_iter().flatten();
        ours.filter(|(_, exposure)| !is_idle(exposure)).for_each(|(_, exposure)| sever(&exposure));
    }

    /// Cuts a channel's unfinished transfers off from our regions.
    pub(crate) fn cut_off(&mut self, id: ChannelId) {
        for ours in self.ours.values_mut() {
            let in_use = ours.extract_if(.., |(user, exposure)| *user == id && !is_idle(exposure));
            in_use.for_each(|(_, exposure)| sever(&exposure));
        }
    }

    /// A channel's peer has finished with one key, or with all that it was given.
    pub(crate) fn release(&mut self, id: ChannelId, key: Option<u64>) {
        let is_done = |loan: &mut PeerAlias| loan.holders.remove(&id) && loan.holders.is_empty();
        match key {
            Some(key) if self.severed.get_mut(&key).is_some_and(is_done) => _ = self.severed.remove(&key),
            Some(_) => {}
            None => {
                self.severed.retain(|_, loan| !is_done(loan));
                self.lent.values_mut().for_each(|loan| _ = is_done(loan));
            }
        }
    }

    /// Gives back what a burst over many channels took.
    pub(crate) fn trim(&mut self) {
        for ours in self.ours.values_mut().filter(|ours| ours.len() > IDLE) {
            let mut kept = 0..IDLE;
            ours.retain(|(_, exposure)| !is_idle(exposure) || kept.next().is_some());
        }
    }
}
