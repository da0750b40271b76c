//! Two single-producer rings in one shared mapping, one for each direction.
//!
//! A record is a frame's header and then its body. The header is stored last, and is never zero. The word where the
//! next header will go is zeroed before that, so old payload never looks like a header. Nothing that is read from
//! the mapping is trusted.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::io::{Errno, Result};

use super::doorbell;
use crate::link::{FRAME_OVERHEAD, Header, SHORT, Span};
use crate::os::mapping::{self, Mapping};
use crate::os::sync;

const LINE: usize = 64;
/// The control words come first. Each has a pair of cache lines to itself, as CPUs fetch lines in pairs.
const CONTROL: usize = 4096;
const MODE: usize = 0;
const TAIL: usize = 128;
const HAS_HEAVY: usize = 256;
const SIDE: usize = 512;
const SMALLEST: usize = 128 << 10;
const LARGEST: usize = 1 << 20;
/// A record of this kind says that the next one is at the start of the ring.
const WRAP: u8 = 15;
/// How far ahead the writer zeroes after a short record, so that the next few need no store to a second line. It is
/// also the most that is prefetched at once.
const AHEAD: usize = 1024;

/// The peer wrote something that is no record.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Garbled;

/// A checked record of the inbound ring.
#[derive(Clone, Copy)]
pub(super) struct Record {
    pub(super) header: Header,
    start: usize,
}

/// One end of the pair. Positions count bytes and never wrap.
pub(super) struct Rings {
    size: usize,
    out: *mut u8,
    head: u64,
    /// `head` may go up to here by the last tail that we read.
    limit: u64,
    /// From `head` to here the ring is zero. It never passes `limit` or the end of the lap that `head` is in.
    zeroed: u64,
    /// Where `head` was when the last awaited record came.
    replied_from: u64,
    inbound: *mut u8,
    tail: u64,
    published: u64,
    ours: usize,
    theirs: usize,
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
unsafe fn copy_body([first, second]: [Span<'_>; 2], target: *mut u8) {
    let (near, far) = first.split(first.len().min(target.addr().wrapping_neg() % LINE)).expect("within the span");
    // SAFETY: the three pieces make up the body.
    unsafe {
        if second.len() != 0 {
            second.copy_to_raw(target.add(first.len()));
        }
        far.copy_to_raw(target.add(near.len()));
        near.copy_to_raw(target);
    }
}

impl Rings {
    /// Makes the pair, and returns the first end with the file that the other end needs.
    pub(super) fn create(max_message: usize) -> Result<(Self, OwnedFd)> {
        let size = (3 * (max_message + FRAME_OVERHEAD)).next_power_of_two().max(SMALLEST);
        let file = mapping::memory_file("fabricci-rings")?;
        mapping::grow(file.as_fd(), (CONTROL + 2 * size) as u64)?;
        Ok((Self::map(file.as_fd(), size, 0)?, file))
    }

    pub(super) fn attach(file: BorrowedFd<'_>) -> Result<Self> {
        let size = (rustix::fs::fstat(file)?.st_size as usize).saturating_sub(CONTROL) / 2;
        if !size.is_power_of_two() || !(SMALLEST..=LARGEST).contains(&size) {
            return Err(Errno::INVAL);
        }
        Self::map(file, size, 1)
    }

    fn map(file: BorrowedFd<'_>, size: usize, side: usize) -> Result<Self> {
        let mapping = Mapping::shared(file, 0, CONTROL + 2 * size)?;
        let ring = |side: usize| mapping.start().as_ptr().wrapping_add(CONTROL + side * size);
        let (out, inbound, ours, theirs) = (ring(side), ring(1 - side), side * SIDE, (1 - side) * SIDE);
        mapping.word(ours + HAS_HEAVY).store(sync::has_heavy().into(), Ordering::Relaxed);
        let (head, tail, published, replied_from, limit, zeroed) = (0, 0, 0, 0, size as u64, size as u64);
        Ok(Self { size, out, head, limit, zeroed, replied_from, inbound, tail, published, ours, theirs, mapping })
    }

    #[inline(always)]
    fn offset(&self, position: u64) -> usize {
        position as usize & (self.size - 1)
    }

    #[inline(always)]
    fn word(&self, ring: *mut u8, position: u64) -> &AtomicU64 {
        // SAFETY: `ring` is one of our two, positions are multiples of 8, and `offset` keeps it inside.
        unsafe { AtomicU64::from_ptr(ring.add(self.offset(position)).cast()) }
    }

    #[inline(always)]
    fn control(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: every offset that we pass is an aligned word of the control page.
        unsafe { AtomicU64::from_ptr(self.mapping.start().as_ptr().add(offset).cast()) }
    }

    /// Whether the writer may use everything before `end`.
    #[inline(always)]
    pub(super) fn reaches(&mut self, end: u64) -> bool {
        if end > self.limit {
            // Acquire: pairs with the release in `free_read`, so that we overwrite only what has been copied out.
            let tail = self.control(self.theirs + TAIL).load(Ordering::Acquire);
            self.limit = tail.min(self.head) + self.size as u64;
        }
        end <= self.limit
    }

    /// Writes a short record if it fits in what is zeroed already, which needs no other check.
    #[inline(always)]
    pub(super) fn write_short(&mut self, header: Header, body: Span<'_>) -> bool {
        let (head, next) = (self.head, after(self.head, body.len()));
        if body.len() > SHORT || next >= self.zeroed {
            return false;
        }
        self.head = next;
        let slot = self.word(self.out, head);
        // SAFETY: what is zeroed is free, and does not pass the end of the ring.
        unsafe { body.copy_to_raw(self.out.add(self.offset(head) + 8)) };
        // Release: pairs with the acquire in `read`.
        slot.store(header.0.to_le(), Ordering::Release);
        true
    }

    /// Writes a record, or returns how far the writer must [reach](Self::reaches) first.
    pub(super) fn write(&mut self, header: Header, body: [Span<'_>; 2]) -> std::result::Result<(), u64> {
        let len = body[0].len() + body[1].len();
        let wraps = self.offset(self.head) + 8 + len > self.size;
        let start = if wraps { self.head.next_multiple_of(self.size as u64) } else { self.head };
        let next = after(start, len);
        if !self.reaches(next + 8) {
            return Err(next + 8);
        }
        if next >= self.zeroed {
            self.word(self.out, next).store(0, Ordering::Relaxed);
            self.zeroed = next + 8;
        }
        // SAFETY: the record ends within a ring's length of `head`, and starts at offset 0 if it would otherwise
        // pass the end. So it lies inside the ring, which no span points into.
        unsafe { copy_body(body, self.out.add(self.offset(start) + 8)) };
        // Release: both pair with the acquire in `read`. The reader looks at `start` only after the wrap mark.
        self.word(self.out, start).store(header.0.to_le(), Ordering::Release);
        if wraps {
            self.word(self.out, self.head).store(u64::from(WRAP).to_le(), Ordering::Release);
        }
        self.head = next;
        if len <= AHEAD / 8 && self.zeroed < next + AHEAD as u64 / 2 {
            self.zero_ahead();
        }
        Ok(())
    }

    fn zero_ahead(&mut self) {
        let lap_end = (self.head + 1).next_multiple_of(self.size as u64);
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
    pub(super) fn has_record(&self) -> bool {
        self.word(self.inbound, self.tail).load(Ordering::Relaxed) != 0
    }

    /// Waits for `gap` pauses, then looks for a record up to `looks` times. Returns whether one came. The pauses keep the
    /// CPU from having many loads of the line in flight, which it would have to throw away when the line changes.
    #[inline(always)]
    pub(super) fn watch(&self, gap: u32, looks: u32) -> bool {
        let word = self.word(self.inbound, self.tail);
        sync::pause(gap);
        (0..looks).any(|_| {
            sync::pause(1);
            word.load(Ordering::Relaxed) != 0
        })
    }

    /// An awaited record has come. Starts fetching its body, and as much of our ring as the reply to the last one took,
    /// so that those cache misses overlap each other and the program's work.
    #[inline(always)]
    pub(super) fn prepare_for(&mut self, record: Record) {
        let reply = (self.head - std::mem::replace(&mut self.replied_from, self.head)) as usize;
        let (ours, theirs) = (self.out.wrapping_add(self.offset(self.head)), self.inbound.wrapping_add(record.start));
        // The peer would take the first line of a longer reply back before it was written.
        if (1..=2 * LINE).contains(&reply) {
            sync::prefetch_to_write(ours);
        }
        if reply.max(record.header.len()) > LINE / 2 {
            let lines = |len: usize| (1..len.min(AHEAD).div_ceil(LINE)).map(|line| line * LINE);
            lines(8 + record.header.len()).for_each(|at| sync::prefetch(theirs.wrapping_add(at)));
            lines(reply).for_each(|at| sync::prefetch_to_write(ours.wrapping_add(at)));
        }
    }

    #[inline(always)]
    fn next_header(&self) -> Header {
        // Acquire: pairs with the release in `write`.
        Header(u64::from_le(self.word(self.inbound, self.tail).load(Ordering::Acquire)))
    }

    /// The next record, unless there is none, or it takes [`read`](Self::read) to make sense of it.
    #[inline(always)]
    pub(super) fn peek(&self) -> Option<Record> {
        let (header, start) = (self.next_header(), self.offset(self.tail) + 8);
        ((1..WRAP).contains(&header.kind()) && start + header.len() <= self.size).then_some(Record { header, start })
    }

    /// A record's body, which stays as it is until [`free_read`](Self::free_read).
    #[inline(always)]
    pub(super) fn body(&self, record: Record) -> Span<'_> {
        // SAFETY: only `peek` makes a record, and it checked that the body lies inside the ring.
        unsafe { Span::from_raw(self.inbound.add(record.start), record.header.len()) }
    }

    #[inline(always)]
    pub(super) fn pass(&mut self, record: Record) {
        self.tail = after(self.tail, record.header.len());
    }

    /// Takes the next record.
    #[inline(always)]
    pub(super) fn read(&mut self) -> std::result::Result<Option<(Header, Span<'_>)>, Garbled> {
        if !self.has_record() {
            return Ok(None);
        }
        let record = self.peek().or_else(|| self.wrap()).ok_or(Garbled)?;
        self.pass(record);
        Ok(Some((record.header, self.body(record))))
    }

    /// The record after a wrap mark.
    #[cold]
    fn wrap(&mut self) -> Option<Record> {
        if self.next_header().kind() != WRAP {
            return None;
        }
        self.tail = self.tail.next_multiple_of(self.size as u64);
        self.peek()
    }

    /// Gives the writer back what has been read, if that is enough to be worth it, and returns whether it was.
    /// What is kept back never blocks the writer: a record and the gap before it fill at most two thirds of the ring.
    #[inline(always)]
    pub(super) fn free_read(&mut self) -> bool {
        let worth_it = self.tail - self.published >= self.size as u64 / 4;
        if worth_it {
            self.published = self.tail;
            self.control(self.ours + TAIL).store(self.tail, Ordering::Release);
        }
        worth_it
    }

    /// Follows a write or a `free_read`.
    #[inline(always)]
    pub(super) fn must_ring(&self) -> bool {
        doorbell::must_ring(self.control(self.theirs + MODE))
    }

    pub(super) fn doze(&self) -> bool {
        doorbell::doze(self.control(self.ours + MODE))
    }

    pub(super) fn rouse(&self, spin: bool) {
        let spin = spin && sync::has_heavy() && self.control(self.theirs + HAS_HEAVY).load(Ordering::Relaxed) != 0;
        doorbell::rouse(self.control(self.ours + MODE), spin);
    }
}
