//! The sparse file that holds an endpoint's allocated regions, so that any number cost one descriptor.
//!
//! Offsets are never reused. A peer that was frozen in mid-copy can therefore only touch pages that nobody owns. A file
//! that has reached the limit on a file's size is followed by a new one, and lasts as long as its regions do.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Once, PoisonError};
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, Result};
use rustix::param::page_size;

use crate::os::children::Moment;
use crate::os::mapping::{self, Mapping};
use crate::os::process::OwnerProcess;

/// A segment's first word is its region's key, which is odd, while the region is open. It is this once the region is
/// closed, and zero once its pages are freed.
const CLOSED: u64 = 2;
/// The offset of the word that counts the peers who are copying into a segment.
const WRITERS: usize = 64;
/// A peer that takes longer than this over one step of a copy is taken to be stopped. A longer wait delays a
/// revocation, and a shorter one more often costs a copy of the whole region.
const LONGEST_COPY: Duration = Duration::from_millis(2);
/// How often we check whether the forked children that keep pages have ended. More often wakes an idle endpoint more,
/// and less often keeps the pages for longer.
const RECLAIM_PERIOD: Duration = Duration::from_secs(1);
/// Where the kernel cannot free part of a file, as under gVisor, pages go back only with their whole file. No region is then
/// added that would take a file past this. More keeps more dropped pages beside a live region, and less takes
/// more descriptors.
const FILE_LEN_WITHOUT_HOLES: u64 = 64 << 20;

#[derive(Default)]
pub(crate) struct Arena {
    file: Option<Arc<OwnedFd>>,
    /// How many files there have been, and how far the latest is used.
    files: u64,
    end: u64,
    can_punch_holes: bool,
    /// If it cannot: the file and the offset of each segment that is registered.
    registered: BTreeSet<(u64, u64)>,
    inherited: Arc<Mutex<Vec<Pages>>>,
    next_reclaim: Option<Instant>,
}

/// A range of an arena's file.
#[derive(Clone)]
struct Pages {
    file: Arc<OwnedFd>,
    offset: u64,
    len: u64,
    allocated_at: Moment,
}

impl Pages {
    /// Frees them, unless a forked child may still be looking at them.
    fn try_free(&self) -> bool {
        let is_free = !self.allocated_at.has_later_child();
        if is_free {
            mapping::punch_hole(self.file.as_fd(), self.offset, self.len);
        }
        is_free
    }
}

/// A page that says whether the region is open, and then the region's pages.
pub(crate) struct ArenaSegment {
    pages: Pages,
    file_number: u64,
    mapping: Mapping,
    origin: OwnerProcess,
    /// Where the pages go if they cannot be freed yet.
    inherited: Arc<Mutex<Vec<Pages>>>,
    eviction: Once,
    /// Unlike the first word, which freeing the pages resets, this stays set.
    is_closed: AtomicBool,
}

/// A peer's copy into a segment that it has mapped. It must look at the key after this begins.
pub(crate) struct Writing<'a>(&'a AtomicU64);

impl<'a> Writing<'a> {
    pub(crate) fn begin(segment: &'a Mapping) -> Self {
        // Pairs with the load in `evict_writers`: either that sees this, or the caller sees the segment closed.
        segment.word(WRITERS).fetch_add(1, Ordering::SeqCst);
        Self(segment.word(WRITERS))
    }
}

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Release);
    }
}

/// The size of the segment for a region of `len` bytes.
pub(crate) fn segment_size(len: usize) -> Option<usize> {
    len.checked_next_multiple_of(page_size())?.checked_add(page_size())
}

impl Arena {
    pub(crate) fn allocate(&mut self, len: usize) -> Result<ArenaSegment> {
        let size = segment_size(len).ok_or(Errno::NOMEM)?;
        // The kernel refuses private memory that it could never supply, but not shared memory.
        drop(Mapping::private(size)?);
        let end = self.end + size as u64;
        let latest = self.file.clone().filter(|_| self.may_reach(end));
        let grown = latest.map(|file| mapping::grow(file.as_fd(), end).map(|()| file));
        let file = match grown {
            None | Some(Err(Errno::FBIG)) => {
                let file = mapping::memory_file("fabricci-regions")?;
                self.can_punch_holes =
                    fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 1).is_ok();
                mapping::grow(file.as_fd(), size as u64)?;
                (self.files, self.end) = (self.files + 1, 0);
                Arc::clone(self.file.insert(Arc::new(file)))
            }
            Some(grown) => grown?,
        };
        let pages = Pages { file, offset: self.end, len: size as u64, allocated_at: Moment::now() };
        self.end += pages.len;
        if !self.may_reach(self.end) {
            self.file = None;
        }
        let mapping = Mapping::shared(pages.file.as_fd(), pages.offset, size)?;
        let (origin, inherited) = (OwnerProcess::current(), Arc::clone(&self.inherited));
        Ok(ArenaSegment {
            pages,
            file_number: self.files,
            mapping,
            origin,
            inherited,
            eviction: Once::new(),
            is_closed: AtomicBool::new(false),
        })
    }

    pub(crate) fn note_registered(&mut self, segment: &ArenaSegment) {
        if !self.can_punch_holes {
            self.registered.insert((segment.file_number, segment.offset()));
        }
    }

    /// Returns whether peers should now close the segment's file, since nothing else can free its pages.
    pub(crate) fn note_deregistered(&mut self, segment: &ArenaSegment) -> bool {
        let file = segment.file_number;
        self.registered.remove(&(file, segment.offset()))
            && self.registered.range((file, 0)..(file + 1, 0)).next().is_none()
    }

    fn may_reach(&self, file_len: u64) -> bool {
        self.can_punch_holes || file_len <= FILE_LEN_WITHOUT_HOLES
    }

    /// Frees the pages that were kept for forked children who have since ended. Returns when to call again, if ever.
    pub(crate) fn reclaim(&mut self, now: Instant) -> Option<Instant> {
        if self.next_reclaim.is_none_or(|due| due <= now) {
            // A signal handler that exits may have interrupted this very thread in a segment's drop.
            let mut inherited = self.inherited.try_lock().ok()?;
            inherited.retain(|pages| !pages.try_free());
            self.next_reclaim = (!inherited.is_empty()).then(|| now + RECLAIM_PERIOD);
        }
        self.next_reclaim
    }
}

impl ArenaSegment {
    /// Lets in the peers that hold `key`, and returns the region's first byte.
    pub(super) fn open(&self, key: u64) -> NonNull<u8> {
        self.mapping.word(0).store(key, Ordering::SeqCst);
        self.mapping.start().map_addr(|start| start.saturating_add(page_size()))
    }

    pub(super) fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        self.mapping.word(0).store(CLOSED, Ordering::SeqCst);
    }

    /// After [`close`](Self::close): waits for the peers that are copying into it, or else leaves them the old pages.
    pub(super) fn evict_writers(&self) {
        if !self.origin.is_current() {
            return;
        }
        self.eviction.call_once(|| {
            let start = Instant::now();
            while self.mapping.word(WRITERS).load(Ordering::SeqCst) != 0 {
                if start.elapsed() > LONGEST_COPY {
                    match self.mapping.unshare(self.pages.file.as_fd(), self.pages.offset, page_size()) {
                        Ok(()) => _ = self.pages.try_free(),
                        Err(error) => tracing::error!(%error, "cannot revoke a stopped peer's access"),
                    }
                    return;
                }
                std::thread::yield_now();
            }
        });
    }

    /// Its file, with that file's number among the arena's.
    pub(crate) fn file(&self) -> (u64, BorrowedFd<'_>) {
        (self.file_number, self.pages.file.as_fd())
    }

    pub(crate) fn offset(&self) -> u64 {
        self.pages.offset
    }

    /// Once it is closed, its region's bytes may [leave the file](Self::evict_writers).
    pub(crate) fn is_open(&self) -> bool {
        !self.is_closed.load(Ordering::Relaxed)
    }
}

impl Drop for ArenaSegment {
    fn drop(&mut self) {
        if self.origin.is_current() && !self.pages.try_free() {
            self.inherited.lock().unwrap_or_else(PoisonError::into_inner).push(self.pages.clone());
        }
    }
}
