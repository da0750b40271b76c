//! Two single-producer rings in one shared mapping, one for each direction.
//!
//! A record is a frame's header and then its body. The header is stored last, and is never zero. The word where the
//! next header will go is zeroed before that, so old payload never looks like a header. Nothing that is read from
//! the mapping is trusted.
#![allow(unsafe_code)]

mod references;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::io::Errno;

use crate::link::{FRAME_OVERHEAD, Header};
use crate::memory::{Caching, Span};
use crate::os::mapping::{self, Mapping};
use crate::os::sync;

const LINE: usize = 64;
/// The rings follow this many bytes of control words. Each word has a pair of cache lines to itself, as CPUs fetch lines
/// in pairs.
const CONTROL: usize = 4096;
/// The offsets of one end's control words, and the distance to the other end's.
const MODE: usize = 0;
const TAIL: usize = 128;
const PULL_TIME: usize = 136;
const HAS_HEAVY: usize = 256; // Whether that end can use `membarrier`.
const PULL_SOURCES: usize = 264;
const READY_BIT: usize = 384;
const SIDE: usize = 512;
/// The sizes of ring that we make. Larger ones cost each connection memory. The second holds any frame, and long messages
/// stream through it a third faster than through a smaller one.
const SMALLEST: usize = 128 << 10;
const STREAMING: usize = 512 << 10;
/// The largest ring that we take from a peer.
pub(super) const LARGEST: usize = 1 << 20;
/// The most data in a frame that is copied into the ring. Longer frames leave the reader idle while each is written, and
/// shorter ones take more records.
pub(super) const RING_CHUNK: usize = 16 << 10;
/// A record of this kind is no frame. With flags it is a [reference](super::reference).
pub(super) const LINK_KIND: u8 = 255;
/// With none, it says that the next record is at the start of the ring.
const WRAP: Header = Header(LINK_KIND as u64);
/// How far ahead the writer zeroes after a short record, so that the next few need no store to a second cache line, and
/// the most that is prefetched at once. More makes one write slow, and less sends more writes down the slow path.
const AHEAD: usize = 1024;

/// The room that `write` asks for if a record can never fit. Only rings that the peer made can be that small.
pub(super) const NEVER: u64 = u64::MAX;

/// The peer wrote something that is no record.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Garbled;

/// Why the next record is not given as a frame.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum NotAFrame {
    Garbled,
    /// [`Rings::peek`] gives it.
    Reference,
}

/// One end of the pair. Positions count bytes and never wrap.
#[repr(C)]
pub(crate) struct Rings {
    /// The size of each ring, less one.
    mask: usize,
    out: *mut u8,
    /// Where our next record goes in `out`.
    head: u64,
    /// `head` may go up to here by the last tail that we read.
    limit: u64,
    /// From `head` to here the ring is zero. It never passes `limit` or the end of the lap that `head` is in.
    zeroed: u64,
    /// Where `head` was when the last awaited record came.
    replied_from: u64,
    inbound: *mut u8,
    /// Where the peer's next record is in `inbound`.
    tail: u64,
    /// When `tail` gets here, the writer is told of the room.
    publish_at: u64,
    /// Each end's control words.
    ours: *mut u8,
    theirs: *mut u8,
    /// The outbound ring's pages have been dropped for all before this position.
    trimmed: u64,
    mapping: Mapping,
}

// SAFETY: the pointers are into the mapping, which moves with them.
unsafe impl Send for Rings {}

/// The position after a record. It is rounded so that a run of equal records never straddles a line needlessly.
#[inline(always)]
fn after(position: u64, len: usize) -> u64 {
    let rounded = |unit: usize| (position + (8 + len + unit - 1) as u64) & !(unit as u64 - 1);
    // Every position is a multiple of 16, so the short cases need not count the bytes.
    match len {
        0..=8 => position + 16,
        9..=24 => (position + 48) & !31,
        25..=56 => rounded(LINE),
        _ => rounded(2 * LINE),
    }
}

/// Copies a body, the part in the header's cache line last. The reader keeps taking that line away, so writing it
/// first would mean fetching it twice.
///
/// # Safety
/// `target` must be writable for the whole body.
unsafe fn copy_body(body: &[Span<'_>], target: *mut u8) {
    let Some((first, rest)) = body.split_first() else { return };
    let (near, far) = first.split(first.len().min(target.addr().wrapping_neg() % LINE)).expect("within the span");
    // SAFETY: the three pieces make up the body.
    unsafe {
        Span::join(rest, target.add(first.len()));
        far.copy_to_raw(target.add(near.len()));
        near.copy_to_raw(target);
    }
}

#[inline(never)]
fn prefetch_further_lines(record: *const u8, record_len: usize, reply: *const u8, reply_len: usize) {
    let lines = |len: usize| (1..len.min(AHEAD).div_ceil(LINE)).map(|line| line * LINE);
    lines(record_len).for_each(|at| sync::prefetch(record.wrapping_add(at)));
    lines(reply_len).for_each(|at| sync::prefetch_to_write(reply.wrapping_add(at)));
}

impl Rings {
    /// Makes the pair, and returns the first end with the file that the other end needs.
    pub(crate) fn create(max_send_size: usize) -> Result<(Self, OwnedFd), Errno> {
        let size = (3 * (max_send_size + FRAME_OVERHEAD)).next_power_of_two().clamp(SMALLEST, STREAMING);
        let file = mapping::memory_file("fabricci-rings")?;
        mapping::grow(file.as_fd(), (CONTROL + 2 * size) as u64)?;
        Ok((Self::map(file.as_fd(), size, 0)?, file))
    }

    pub(crate) fn attach(file: BorrowedFd<'_>) -> Result<Self, Errno> {
        let size = (rustix::fs::fstat(file)?.st_size as usize).saturating_sub(CONTROL) / 2;
        if !size.is_power_of_two() || !(SMALLEST..=LARGEST).contains(&size) {
            return Err(Errno::INVAL);
        }
        Self::map(file, size, 1)
    }

    fn map(file: BorrowedFd<'_>, size: usize, side: usize) -> Result<Self, Errno> {
        let mapping = Mapping::shared(file, 0, CONTROL + 2 * size)?;
        let at = |offset: usize| mapping.start().as_ptr().wrapping_add(offset);
        mapping.word(side * SIDE + HAS_HEAVY).store(sync::has_heavy().into(), Ordering::Relaxed);
        Ok(Self {
            mask: size - 1,
            out: at(CONTROL + side * size),
            head: 0,
            limit: size as u64,
            zeroed: size as u64,
            replied_from: 0,
            inbound: at(CONTROL + (1 - side) * size),
            tail: 0,
            publish_at: size as u64 / 4,
            ours: at(side * SIDE),
            theirs: at((1 - side) * SIDE),
            trimmed: 0,
            mapping,
        })
    }

    #[inline(always)]
    pub(super) fn size(&self) -> usize {
        self.mask + 1
    }

    #[inline(always)]
    fn offset(&self, position: u64) -> usize {
        position as usize & self.mask
    }

    #[inline(always)]
    fn word(&self, ring: *mut u8, position: u64) -> &AtomicU64 {
        // SAFETY: `ring` is one of our two, positions are multiples of 8, and `offset` keeps it inside.
        unsafe { AtomicU64::from_ptr(ring.add(self.offset(position)).cast()) }
    }

    #[inline(always)]
    fn control(&self, side: *mut u8, offset: usize) -> &AtomicU64 {
        // SAFETY: `side` is one of our two, and every offset that we pass is an aligned word of its part of the page.
        unsafe { AtomicU64::from_ptr(side.add(offset).cast()) }
    }

    /// Whether the writer may use everything before `end`.
    #[inline(always)]
    pub(super) fn has_room_up_to(&mut self, end: u64) -> bool {
        if end > self.limit {
            // Acquire: pairs with the release in `free_read`, so that we overwrite only what has been copied out.
            let tail = self.control(self.theirs, TAIL).load(Ordering::Acquire);
            self.limit = tail.min(self.head) + self.size() as u64;
        }
        end <= self.limit
    }

    /// Writes a record if it is tiny and ends before `zeroed`. The zeroed stretch is free, does not pass the end of the
    /// ring, and has the zero that must follow the record, so no other check or store is needed.
    #[inline(always)]
    pub(super) fn write_tiny(&mut self, header: Header, body: &[Span<'_>]) -> bool {
        let (head, len) = (self.head, Span::total(body));
        if len > LINE || after(head, len) >= self.zeroed {
            return false;
        }
        self.head = after(head, len);
        let header_word = self.word(self.out, head);
        // SAFETY: the record lies in the zeroed stretch, which no span points into.
        unsafe { Span::join(body, self.out.add(self.offset(head) + 8)) };
        // Release: pairs with the acquire in `read`.
        header_word.store(header.0.to_le(), Ordering::Release);
        true
    }

    /// Writes a record, or returns the position [up to which it needs room](Self::has_room_up_to).
    pub(crate) fn write(&mut self, header: Header, body: &[Span<'_>]) -> Result<(), u64> {
        if self.write_tiny(header, body) { Ok(()) } else { self.write_record(header, body, Caching::Usual) }
    }

    #[inline(always)]
    pub(super) fn write_record(&mut self, header: Header, body: &[Span<'_>], caching: Caching) -> Result<(), u64> {
        let len = Span::total(body);
        if len >= self.size() / 2 {
            return Err(NEVER);
        }
        let start = self.start_of_next(len);
        let next = after(start, len);
        if !self.has_room_up_to(next + 8) {
            return Err(next + 8);
        }
        if next >= self.zeroed {
            self.word(self.out, next).store(0, Ordering::Relaxed);
            self.zeroed = next + 8;
        }
        // SAFETY: the record ends within a ring's length of `head`, and starts at offset 0 if it would otherwise
        // pass the end. So it lies inside the ring, which no span points into.
        unsafe {
            let target = self.out.add(self.offset(start) + 8);
            if caching == Caching::Usual { copy_body(body, target) } else { caching.join(body, target) }
        };
        // Release: both pair with the acquire in `read`. The reader looks at `start` only after the wrap mark.
        self.word(self.out, start).store(header.0.to_le(), Ordering::Release);
        if start != self.head {
            self.word(self.out, self.head).store(WRAP.0.to_le(), Ordering::Release);
        }
        self.head = next;
        if len <= AHEAD / 8 && self.zeroed < next + AHEAD as u64 / 2 {
            self.zero_ahead();
        }
        Ok(())
    }

    /// Where the next record will start, if its body has this length.
    #[inline(always)]
    pub(super) fn start_of_next(&self, len: usize) -> u64 {
        let wraps = self.offset(self.head) + 8 + len > self.size();
        if wraps { self.head.next_multiple_of(self.size() as u64) } else { self.head }
    }

    fn zero_ahead(&mut self) {
        let lap_end = (self.head + 1).next_multiple_of(self.size() as u64);
        let end = ((self.head + AHEAD as u64) & !(LINE as u64 - 1)).min(lap_end).min(self.limit);
        if end > self.zeroed {
            // SAFETY: the range is free, and does not pass the end of the ring.
            unsafe { self.out.add(self.offset(self.zeroed)).write_bytes(0, (end - self.zeroed) as usize) };
            self.zeroed = end;
            // The reader's cache still has the next stretch from the last lap.
            for at in (end..self.limit.min(end + AHEAD as u64)).step_by(LINE) {
                sync::prefetch_to_write(self.out.wrapping_add(self.offset(at)));
            }
        }
    }

    #[inline(always)]
    pub(crate) fn has_record(&self) -> bool {
        self.next_word().load(Ordering::Relaxed) != 0
    }

    /// Every record that has been written so far starts before this position.
    pub(super) fn end_of_unread(&self) -> u64 {
        self.tail + self.size() as u64
    }

    pub(super) fn has_record_before(&self, position: u64) -> bool {
        self.tail < position && self.has_record()
    }

    /// Changes with every record that is written or read.
    pub(super) fn traffic(&self) -> u64 {
        self.head + self.tail
    }

    /// Call this when an awaited record has come. It prefetches the record's body, and the part of our ring that the reply
    /// will fill if that is as long as the last reply. So those cache misses overlap each other and the program's work.
    #[inline(always)]
    pub(super) fn prepare_reply(&mut self) {
        let reply = (self.head - std::mem::replace(&mut self.replied_from, self.head)) as usize;
        let (ours, theirs) = (self.word(self.out, self.head), self.next_word());
        let (ours, theirs, len) = (ours.as_ptr().cast::<u8>(), theirs.as_ptr().cast::<u8>(), self.next_header().len());
        // The peer polls the first line, and would take it back before a longer reply was written.
        if (1..=2 * LINE).contains(&reply) {
            sync::prefetch_to_write(ours);
        }
        if reply.max(len) > LINE / 2 {
            prefetch_further_lines(theirs, 8 + len, ours, reply);
        }
    }

    /// Starts fetching the next record of a ring that is not being polled, and perhaps what a reply will touch.
    #[inline(always)]
    pub(super) fn prefetch(&self, for_reply: bool) {
        sync::prefetch(self.next_word().as_ptr().cast());
        if for_reply {
            sync::prefetch_to_write(self.word(self.out, self.head).as_ptr().cast());
            sync::prefetch(self.their_mode().as_ptr().cast());
        }
    }

    pub(super) fn next_record_has_body(&self) -> bool {
        self.next_header().len() != 0
    }

    #[inline(always)]
    fn next_header(&self) -> Header {
        // Acquire: pairs with the release in `write`.
        Header(u64::from_le(self.next_word().load(Ordering::Acquire)))
    }

    /// Takes the next record. Its body stays as it is until [`free_read`](Self::free_read).
    #[inline(always)]
    pub(crate) fn read(&mut self) -> Result<Option<(Header, Span<'_>)>, NotAFrame> {
        let (mut header, mut start) = (self.next_header(), self.offset(self.tail) + 8);
        if !(1..LINK_KIND).contains(&header.kind()) || start + header.len() > self.size() {
            if header.0 == 0 {
                return Ok(None);
            }
            (header, start) = (self.wrap(header)?, 8);
        }
        self.tail = after(self.tail, header.len());
        // SAFETY: the body lies inside the ring.
        Ok(Some((header, unsafe { Span::from_raw(self.inbound.add(start), header.len()) })))
    }

    /// The checked header of the frame after a wrap mark, if `header` is that mark and a frame follows.
    #[cold]
    fn wrap(&mut self, mut header: Header) -> Result<Header, NotAFrame> {
        if header == WRAP {
            self.tail = self.tail.next_multiple_of(self.size() as u64);
            header = self.next_header();
            if (1..LINK_KIND).contains(&header.kind()) && 8 + header.len() <= self.size() {
                return Ok(header);
            }
        }
        Err(if header.kind() == LINK_KIND && header.flags() != 0 { NotAFrame::Reference } else { NotAFrame::Garbled })
    }

    /// Whether a look for the next record would touch a new cache line.
    #[inline(always)]
    pub(super) fn is_at_line_start(&self) -> bool {
        self.tail.is_multiple_of(LINE as u64)
    }

    /// The word that changes when the next record comes.
    #[inline(always)]
    pub(super) fn next_word(&self) -> &AtomicU64 {
        self.word(self.inbound, self.tail)
    }

    /// Gives the writer back what has been read, if that is enough to be worth it, and returns whether it was.
    /// What is kept back never blocks the writer: a record and the gap before it fill at most two thirds of the ring.
    #[inline(always)]
    pub(crate) fn free_read(&mut self) -> bool {
        let worth_it = self.tail >= self.publish_at;
        if worth_it {
            self.free_all_read();
        }
        worth_it
    }

    #[inline]
    pub(super) fn free_all_read(&mut self) {
        self.publish_at = self.tail + self.size() as u64 / 4;
        self.control(self.ours, TAIL).store(self.tail, Ordering::Release);
    }

    /// Gives the system the pages of the outbound ring that hold nothing unread. Returns whether that was worth a try.
    pub(super) fn drop_free_pages(&mut self) -> bool {
        self.has_room_up_to(u64::MAX);
        let read = self.limit - self.size() as u64;
        if read < self.trimmed + CONTROL as u64 {
            return false;
        }
        self.trimmed = read;
        // The free part runs from the head, and may wrap.
        let (ring, start) = (self.out.addr() - self.mapping.start().addr().get(), self.offset(self.head));
        let end = start + self.limit.saturating_sub(self.head) as usize;
        self.mapping.free_pages(ring + start..ring + end.min(self.size()));
        self.mapping.free_pages(ring..ring + end.saturating_sub(self.size()));
        true
    }

    /// The words in which each end's reader keeps its [mode](super::doorbell).
    #[inline(always)]
    pub(super) fn our_mode(&self) -> &AtomicU64 {
        self.control(self.ours, MODE)
    }

    #[inline(always)]
    pub(super) fn their_mode(&self) -> &AtomicU64 {
        self.control(self.theirs, MODE)
    }

    pub(super) fn both_have_heavy_fences(&self) -> bool {
        sync::has_heavy() && self.control(self.theirs, HAS_HEAVY).load(Ordering::Relaxed) != 0
    }

    /// Tells the peer which bit of our [ready bitmap](super::ready_bitmap) stands for this ring.
    pub(super) fn offer_ready_bit(&self, bit: usize) {
        self.control(self.ours, READY_BIT).store(bit as u64, Ordering::Relaxed);
    }

    /// Our bit in the peer's ready bitmap.
    pub(super) fn offered_ready_bit(&self) -> usize {
        self.control(self.theirs, READY_BIT).load(Ordering::Relaxed) as usize
    }
}
