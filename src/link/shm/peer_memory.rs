//! Copying straight to and from a same-host peer's regions.
//!
//! An allocated region is mapped and copied either way. Registered memory is only ever read, by the owner of the
//! destination: a peer that pushed could be frozen in mid-call and write after deregistration.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering, fence};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::param::page_size;

use super::arena_views::ArenaViews;
use super::reference::SourceRange;
use super::socket::{self, note};
use super::weak_cache::WeakCache;
use crate::error::{Error, Result};
use crate::link::{Grant, Transfer, TransferStatus};
use crate::memory::{
    ArenaSegment, Backing, Caching, Destinations, Direction, Extent, Extents, Memory, Span, Writing, segment_size,
};
use crate::os::mapping::{self, Mapping};
use crate::os::process;

/// The low byte of a grant's first word, for an allocated region. The higher bytes count the arena files that were sent
/// before the region's. The other words are its arena segment's offset, its length and its key.
const MAPPED: u64 = 1;
/// The same for a registered region. The other words are its address, the address of a word that holds its key while it
/// is usable, and its key.
const IN_PROCESS: u64 = 2;
/// The most that one call copies. More holds the endpoint's lock for longer, and less repeats the checks more often.
const STEP: usize = 256 << 10;
/// What the shortest piece counts for in a step, so that many tiny pieces take no longer than one long one.
const PIECE_COST: u64 = 256;
/// The most regions of peers that this process keeps mapped: a quarter of what Linux allows by default. More leave the
/// program fewer mappings, and with fewer we map regions again more often.
const MAX_MAPPED: usize = 16 << 10;

static MAPPED_NOW: AtomicUsize = AtomicUsize::new(0);

fn process_words(memory: &Memory) -> [u64; 4] {
    let address = |pointer: *mut u8| pointer.expose_provenance() as u64;
    [IN_PROCESS, address(memory.start()), address(memory.usable_word().as_ptr().cast()), memory.key()]
}

pub(crate) fn probe_process_copy() -> Result<()> {
    let refused = |reason: String| Err(Error::Unavailable { what: "cross-process copy".into(), reason });
    let word = 0u64;
    if let Err(error) = process::word_of(std::process::id() as i32, (&raw const word).expose_provenance() as u64) {
        return refused(format!("the kernel refuses process_vm_readv: {error}"));
    }
    let may_trace = rustix::process::geteuid().is_root();
    match std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").as_deref().map(str::trim) {
        Ok(scope) if scope == "3" || scope != "0" && !may_trace => {
            refused(format!("kernel.yama.ptrace_scope is {scope}"))
        }
        _ => Ok(()),
    }
}

/// A file of a peer's allocated regions. The channels to that peer share it.
pub(super) struct PeerArena {
    file: OwnedFd,
    /// Both by the regions' keys. A region that is in use may be unmapped for the time being.
    segments: Mutex<HashMap<u64, MappedSegment>>,
    in_use: Mutex<WeakCache<u64, RegionInUse>>,
    /// For the bytes that the peer sends by [reference](super::reference).
    views: Mutex<ArenaViews>,
}

impl PeerArena {
    pub(super) fn new(file: OwnedFd) -> Self {
        Self { file, segments: Mutex::default(), in_use: Mutex::new(WeakCache::new()), views: Mutex::default() }
    }
}

/// Held by each channel that has used a region. The mapping goes with the last, since no channel would then hear of the
/// region's end.
struct RegionInUse {
    arena: Arc<PeerArena>,
    key: u64,
}

impl Drop for RegionInUse {
    fn drop(&mut self) {
        self.arena.segments.lock().remove(&self.key);
    }
}

/// A mapping that counts towards [`MAX_MAPPED`].
struct MappedSegment(Mapping);

impl Drop for MappedSegment {
    fn drop(&mut self) {
        MAPPED_NOW.fetch_sub(1, Ordering::Relaxed);
    }
}

/// What the two ends of one channel have of each other's memory.
#[derive(Default)]
pub(super) struct PeerMemory {
    /// How many files of our arena we have sent, and our arena's number for the last of them.
    files_sent: u64,
    last_file_sent: u64,
    /// How many files the peer has sent, and the last of them unless it was lost or withdrawn.
    files_received: u64,
    latest: Option<Arc<PeerArena>>,
    /// The peer's regions that we have used, by their keys.
    granted: HashMap<u64, Arc<RegionInUse>>,
}

impl PeerMemory {
    /// Lets the peer reach a region of ours.
    pub(super) fn grant(&mut self, socket: impl AsFd, memory: &Memory) -> Option<Grant> {
        let Backing::Shared(segment) = memory.backing() else {
            return Some(Grant { words: process_words(memory) });
        };
        let earlier_files = self.pass_file(socket, segment)? - 1;
        let words = [earlier_files << 8 | MAPPED, segment.offset(), memory.len() as u64, memory.key()];
        Some(Grant { words })
    }

    /// Sends a segment's file, unless that is the last one sent. Gives its [number](Self::number_of_file).
    pub(super) fn pass_file(&mut self, socket: impl AsFd, segment: &ArenaSegment) -> Option<u64> {
        let (number, file) = segment.file();
        if number != self.last_file_sent {
            socket::send(socket, note::ARENA, Some(file)).ok()?;
            self.files_sent += 1;
            self.last_file_sent = number;
        }
        Some(self.files_sent)
    }

    /// Has the peer close a segment's file, if that is the last one sent. This counts as sending a file.
    pub(super) fn withdraw_file(&mut self, socket: impl AsFd, segment: &ArenaSegment) {
        if self.number_of_file(segment).is_some() && socket::send(socket, note::ARENA, None).is_ok() {
            self.files_sent += 1;
            self.last_file_sent = 0;
        }
    }

    /// If a segment's file is the last that we sent: how many we have sent.
    pub(super) fn number_of_file(&self, segment: &ArenaSegment) -> Option<u64> {
        (segment.file().0 == self.last_file_sent).then_some(self.files_sent)
    }

    pub(super) fn has_passed_later_file(&self, segment: &ArenaSegment) -> bool {
        self.last_file_sent > segment.file().0
    }

    /// The peer's number for the file of its that we have, or zero.
    pub(super) fn latest_file(&self) -> u64 {
        if self.latest.is_some() { self.files_received } else { 0 }
    }

    /// Fills the destinations from ranges of the peer's file with this number.
    pub(super) fn copy_from_file(
        &self,
        number: u64,
        ranges: impl Iterator<Item = Extent>,
        mut destinations: Destinations<'_>,
        caching: Caching,
    ) -> Option<()> {
        let arena = self.latest.as_ref().filter(|_| number == self.files_received)?;
        let (mut views, mut unfilled) = (arena.views.lock(), destinations.iter_mut().peekable());
        for mut range in ranges {
            while range.len != 0 {
                let destination = unfilled.peek_mut()?;
                let len = destination.write(views.start_of(arena.file.as_fd(), range)?, caching) as u64;
                range = Extent { offset: range.offset + len, len: range.len - len };
                unfilled.next_if(|destination| destination.len() == 0);
            }
        }
        Some(())
    }

    /// Follows a pull from that file whose source was taken back meanwhile. If the peer has freed the source's pages, our
    /// touch has brought some back.
    pub(super) fn free_abandoned_pages(&self, number: u64, ranges: &[SourceRange]) {
        let Some(arena) = self.latest.as_ref().filter(|_| number == self.files_received) else { return };
        for &SourceRange { start, len, segment } in ranges {
            let mut first_word = [1; 8];
            let end = start.checked_add(len).and_then(|end| end.checked_next_multiple_of(page_size() as u64));
            if rustix::io::pread(&arena.file, &mut first_word, segment).is_ok() && first_word == [0; 8] {
                mapping::punch_hole(arena.file.as_fd(), segment, end.unwrap_or(0).saturating_sub(segment));
            }
        }
    }

    pub(super) fn add_arena(&mut self, arena: Option<Arc<PeerArena>>) {
        self.files_received += 1;
        self.latest = arena;
    }

    /// Whether a grant is for a file that is still in the socket.
    pub(super) fn lacks_arena(&self, words: [u64; 4]) -> bool {
        words[0] & 0xff == MAPPED && words[0] >> 8 >= self.files_received
    }

    pub(super) fn forget_grant(&mut self, words: [u64; 4]) {
        if let Some(region) = self.granted.remove(&words[3]) {
            region.arena.segments.lock().remove(&words[3]);
        }
    }

    pub(super) fn transfer(&mut self, pid: i32, transfer: &Transfer<'_>) -> TransferStatus {
        match (transfer.words[0] & 0xff, transfer.direction) {
            (MAPPED, _) => self.copy_mapped(transfer).unwrap_or(TransferStatus::Unsupported),
            (IN_PROCESS, Direction::Read) => pull(pid, transfer),
            _ => TransferStatus::Unsupported,
        }
    }

    fn copy_mapped(&mut self, transfer: &Transfer<'_>) -> Option<TransferStatus> {
        let [kind, offset, region_len, key] = transfer.words;
        let region = match self.granted.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let arena = self.latest.as_ref().filter(|_| (kind >> 8) + 1 == self.files_received)?;
                let make = || Ok(RegionInUse { arena: Arc::clone(arena), key });
                entry.insert(arena.in_use.lock().get_or_make(key, make).ok()?)
            }
        };
        let arena = &region.arena;
        let mut segments = arena.segments.lock();
        if MAPPED_NOW.load(Ordering::Relaxed) >= MAX_MAPPED && !segments.contains_key(&key) {
            // Unmap any other region of this arena. If other peers have all the mappings, this region goes as frames.
            segments.extract_if(|_, _| true).next()?;
        }
        let MappedSegment(segment) = match segments.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let mapping =
                    Mapping::shared(arena.file.as_fd(), offset, segment_size(region_len.try_into().ok()?)?).ok()?;
                MAPPED_NOW.fetch_add(1, Ordering::Relaxed);
                entry.insert(MappedSegment(mapping))
            }
        };
        // The segment's first word holds the key for as long as the region is open.
        let mut len = 0;
        let writing = (transfer.direction == Direction::Write).then(|| Writing::begin(segment));
        if segment.word(0).load(Ordering::SeqCst) == key {
            let Transfer { local_offset, remote_offset, .. } = *transfer;
            len = match transfer.scattered {
                Some((ours, theirs)) => copy_pieces(transfer, segment, ours.clone(), theirs.clone())?,
                None => copy_piece(transfer, segment, local_offset, remote_offset, transfer.len.min(STEP))?,
            };
            fence(Ordering::SeqCst);
        }
        drop(writing);
        match segment.word(0).load(Ordering::Relaxed) {
            word if word == key && len != 0 => return Some(TransferStatus::Done(len)),
            // The owner has freed the pages, and our touch has brought some back.
            0 => segment.free_pages(0..segment.len()),
            _ => {}
        }
        Some(TransferStatus::Stale)
    }
}

/// Copies pieces until a step is done, and returns their length.
fn copy_pieces(transfer: &Transfer<'_>, segment: &Mapping, mut ours: Extents, mut theirs: Extents) -> Option<usize> {
    let (mut copied, mut cost) = (0, 0);
    while cost < STEP && ours.left() != 0 {
        let (local, remote) = (ours.first(), theirs.first());
        let len = local.len.min(remote.len).min(STEP as u64);
        ours.advance(len);
        theirs.advance(len);
        copied += copy_piece(transfer, segment, local.offset as usize, remote.offset, len as usize)?;
        cost += len.max(PIECE_COST) as usize;
    }
    Some(copied)
}

/// Returns `len`, unless a range is out of bounds.
fn copy_piece(transfer: &Transfer<'_>, segment: &Mapping, local: usize, remote: u64, len: usize) -> Option<usize> {
    let start = usize::try_from(remote).ok()?.checked_add(page_size())?;
    let use_of_ours = if transfer.direction == Direction::Write { Direction::Read } else { Direction::Write };
    let local = transfer.local.to_touch(local, len, use_of_ours)?;
    start.checked_add(len).filter(|&end| end <= segment.len())?;
    let remote = segment.start().as_ptr().wrapping_add(start);
    let (source, target) = if transfer.direction == Direction::Write { (local, remote) } else { (remote, local) };
    // SAFETY: both ranges were just checked, and they are in different mappings. Nothing reads into read-only memory.
    unsafe { transfer.caching.copy(Span::from_raw(source, len), target) };
    Some(len)
}

/// Reads from a registered region of the process `pid`.
fn pull(pid: i32, transfer: &Transfer<'_>) -> TransferStatus {
    let len = transfer.len.min(STEP);
    let Some(local) = transfer.local.at(transfer.local_offset, len) else { return TransferStatus::Stale };
    let [_, start, usable, key] = transfer.words;
    // Checked before, so that a stale handle changes nothing, and after, so that no read succeeds once the
    // owner's deregistration has returned.
    match process::word_of(pid, usable) {
        Ok(word) if word == key => {}
        Err(error) if error != Errno::FAULT => return TransferStatus::Unsupported,
        _ => return TransferStatus::Stale,
    }
    // SAFETY: `at` gave a valid range of this length. Nothing reads into read-only memory.
    let copied =
        unsafe { process::copy_from(pid, [(start.wrapping_add(transfer.remote_offset), len)], [(local, len)]) };
    fence(Ordering::SeqCst);
    match (process::word_of(pid, usable), copied) {
        (Ok(word), Ok(())) if word == key => TransferStatus::Done(len),
        // Some mappings, such as a device's, can be read only by their own process.
        (Ok(word), Err(_)) if word == key => TransferStatus::Unsupported,
        _ => TransferStatus::Stale,
    }
}
