//! A region's bytes as the provider knows them: the region's own pages, or an alias of them.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::link::fabric::packets::Buffers;
use crate::link::fabric::raw::{Code, FiMr, FiResult, Rights};
use crate::memory::{Access, Backing, Memory};
use crate::os::mapping::Mapping;

/// The address space of all the aliases in a process. A peer that dies releases nothing, so more lets dead peers cost more.
/// With less, RMA falls back to frames sooner.
const MAX_SPACE: u64 = 32 << 40;
/// The least that an alias counts for, which keeps their number far below the kernel's limit on mappings.
const LEAST_SPACE: u64 = MAX_SPACE / 8192;

static SPACE: AtomicU64 = AtomicU64::new(0);

/// Memory that is registered for RMA.
pub(crate) struct RmaMemory {
    // The registration closes while the pages are still there.
    pub(super) registration: FiMr,
    pages: RmaPages,
}

enum RmaPages {
    Own(Arc<Memory>),
    Alias(Alias),
}

/// A second mapping of a region, and its share of [`MAX_SPACE`].
struct Alias(Mapping, u64);

impl Drop for Alias {
    fn drop(&mut self) {
        SPACE.fetch_sub(self.1, Ordering::Relaxed);
    }
}

pub(super) fn can_alias(memory: &Memory) -> bool {
    matches!(memory.backing(), Backing::Private(_) | Backing::Shared(_)) && memory.len() != 0
}

impl RmaMemory {
    /// Registers the region's own pages.
    pub(super) fn pin(memory: &Arc<Memory>, writable: bool, buffers: &Buffers) -> FiResult<Self> {
        let rights = Rights::Region { access: memory.access(), writable };
        // SAFETY: the result holds allocated memory alive, and borrowed memory is deregistered before its owner has it back.
        let registration = unsafe { buffers.register(memory.start(), memory.len(), rights, memory.gpu()) }?;
        Ok(Self { registration, pages: RmaPages::Own(memory.clone()) })
    }

    /// Maps the region a second time, and registers that mapping.
    pub(super) fn alias(memory: &Memory, access: Access, buffers: &Buffers) -> FiResult<Self> {
        if !can_alias(memory) {
            return Err(Code(libc::EINVAL));
        }
        // SAFETY: allocated memory starts on a page, and is mapped for as long as it lives.
        let mapping =
            unsafe { Mapping::alias(memory.start(), memory.len()) }.map_err(|error| Code(error.raw_os_error()))?;
        let (start, space) = (mapping.start().as_ptr(), LEAST_SPACE.max(mapping.len() as u64));
        let pages = RmaPages::Alias(Alias(mapping, space));
        if SPACE.fetch_add(space, Ordering::Relaxed) + space > MAX_SPACE {
            return Err(Code(libc::ENOMEM));
        }
        let rights = Rights::Region { access, writable: true };
        // SAFETY: the result keeps the alias mapped.
        Ok(Self { registration: unsafe { buffers.register(start, memory.len(), rights, None) }?, pages })
    }

    pub(super) fn is_alias(&self) -> bool {
        matches!(self.pages, RmaPages::Alias(_))
    }

    pub(super) fn is_own_pages_of(&self, memory: &Memory) -> bool {
        matches!(&self.pages, RmaPages::Own(own) if own.key() == memory.key())
    }

    pub(super) fn start(&self) -> *mut u8 {
        match &self.pages {
            RmaPages::Own(memory) => memory.start(),
            RmaPages::Alias(alias) => alias.0.start().as_ptr(),
        }
    }

    /// Maps scratch pages over an alias, so that the provider no longer reaches the region.
    pub(super) fn sever(&self) {
        if let RmaPages::Alias(alias) = &self.pages {
            alias.0.replace_with_scratch();
        }
    }
}
