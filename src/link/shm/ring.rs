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
use crate::link::{FRAME_OVERHEAD, Header, Span};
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
/// How far ahead the writer zeroes after a short record, so that the next few need no store to a second line.
const AHEAD: usize = 1024;

/// The peer wrote something that is no record.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Garbled;

/// One end of the pair. Positions count bytes and never wrap.
pub(super) struct Rings {
    size: usize,
    out: *mut u8,
    head: u64,
    /// `head` may go up to here by the last tail that we read.
    limit: u64,
    /// From `head` to here the ring is zero. It never passes `limit` or the end of the lap that `head` is in.
    zeroed: u64,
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
    let unit: u64 = match len {
        0..=8 => 16,
        9..=24 => 32,
        25..=56 => LINE as u64,
        _ => 2 * LINE as u64,
    };
    (position + 8 + len as u64 + unit - 1) & !(unit - 1)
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
        let end = size as u64;
        Ok(Self { size, out, head: 0, limit: end, zeroed: end, inbound, tail: 0, published: 0, ours, theirs, mapping })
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
        if body.len() > 24 || next >= self.zeroed {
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
        }
    }

    #[inline(always)]
    pub(super) fn has_record(&self) -> bool {
        self.word(self.inbound, self.tail).load(Ordering::Relaxed) != 0
    }

    /// Takes the next record. Its body stays as it is until [`free_read`](Self::free_read).
    #[inline(always)]
    pub(super) fn read(&mut self) -> std::result::Result<Option<(Header, Span<'_>)>, Garbled> {
        let load = |rings: &Self| Header(u64::from_le(rings.word(rings.inbound, rings.tail).load(Ordering::Acquire)));
        let mut header = load(self);
        if header.0 == 0 {
            return Ok(None);
        }
        if header.kind() == WRAP {
            self.tail = self.tail.next_multiple_of(self.size as u64);
            header = load(self);
        }
        let start = self.offset(self.tail) + 8;
        if header.kind() == 0 || header.kind() == WRAP || start + header.len() > self.size {
            return Err(Garbled);
        }
        self.tail = after(self.tail, header.len());
        // SAFETY: the body was just checked to lie inside the ring.
        Ok(Some((header, unsafe { Span::from_raw(self.inbound.add(start), header.len()) })))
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
