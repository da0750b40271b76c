//! The receiving half of [references](super::reference): pulling a frame's body into its destinations.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::time::Instant;

use zerocopy::{FromZeros, IntoBytes};

use super::peer_memory::PeerMemory;
use super::reference::{self, PullSources, Reference, SPILLED, SourceRange, TO_PULL};
use super::ring::{Garbled, Rings};
use super::spill::SpillArea;
use crate::link::{Header, Sink, Token};
use crate::memory::{Caching, Destination, Destinations, Extent, MAX_PARTS, Span, up_to};
use crate::os::process;

/// What is pulled at once of bytes that have no destination. More takes more memory, and less takes more system calls.
const BOUNCE_LEN: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Puller {
    /// The peer's. Without it we pull nothing.
    spill_area: Option<SpillArea>,
    /// The kernel lets us read the peer's process, which is our own user's.
    may_read_process: bool,
    /// How much has been reported of the frame of a reference that we have handed back.
    reported: usize,
    /// The bytes of all the references so far.
    pulled: u64,
}

/// Where a reference's bytes are.
struct Source<'a> {
    reference: Reference,
    ranges: Vec<SourceRange>,
    memory: &'a PeerMemory,
    /// The peer's process, if we may read it.
    pid: Option<i32>,
}

impl Puller {
    pub(super) fn pulled(&self) -> u64 {
        self.pulled
    }

    pub(super) fn prepare(&mut self, spill_file: BorrowedFd<'_>, pid: i32) {
        self.spill_area = SpillArea::attach(spill_file).ok();
        self.may_read_process = process::can_read(pid);
    }

    pub(super) fn publish_sources(&self, rings: &Rings, memory: &PeerMemory) {
        if self.spill_area.is_some() {
            rings.publish_pull_sources(
                PullSources { process: self.may_read_process, arena: memory.latest_file() }.to_word(),
            );
        }
    }

    /// Reports the frame of the reference that is next in the ring, and returns its length. `None` means that the
    /// reference has been handed back, so the sender must be woken.
    pub(super) fn take_reference(
        &mut self,
        rings: &mut Rings,
        (memory, pid): (&PeerMemory, i32),
        (sink, token): (&mut (impl Sink + ?Sized), Token),
    ) -> Result<Option<usize>, Garbled> {
        let (first_seen, body) = rings.peek()?;
        let (reference, ranges) = parse(body)?;
        let (frame, to_pull) = (Header(reference.frame), reference::header(TO_PULL, first_seen.len()));
        let source = Source { reference, ranges, memory, pid: self.may_read_process.then_some(pid) };
        let (mut is_to_pull, mut bounce) = (first_seen == to_pull, Vec::new());
        while is_to_pull && self.reported < frame.len() {
            let (left, caching) = (frame.len() - self.reported, sink.caching(token, frame));
            let mut destinations = sink.destinations(token, frame, left);
            let is_in_place = !destinations.is_empty();
            if !is_in_place {
                bounce.resize(left.min(BOUNCE_LEN), 0);
                destinations.push(Destination::from(&mut bounce[..]));
            }
            let start = Instant::now();
            let pulled = source.pull(self.reported, destinations, caching);
            if let Some(len) = pulled.filter(|_| reference.arena == 0) {
                rings.publish_pull_time(start.elapsed(), len);
            }
            match pulled {
                None if rings.hand_back(to_pull) => return Ok(None),
                Some(len) if rings.is_still_next(to_pull) => {
                    match is_in_place {
                        true => sink.received_in_place(token, frame, len),
                        false => sink.frame(token, frame.with_len(len), bounce[..].into()),
                    }
                    self.reported += len;
                }
                _ => {
                    memory.free_abandoned_pages(reference.arena, &source.ranges);
                    is_to_pull = false;
                }
            }
        }
        if !is_to_pull {
            let spilled = self.spill_area.as_ref().and_then(|area| area.read(reference.spill_offset, frame.len()));
            let (_, rest) = spilled.and_then(|body| body.split(self.reported)).ok_or(Garbled)?;
            if !rings.is_still_next(reference::header(SPILLED, first_seen.len())) {
                return Err(Garbled);
            }
            sink.frame(token, frame.with_len(rest.len()), rest);
        }
        self.reported = 0;
        self.pulled += frame.len() as u64;
        rings.skip(first_seen);
        Ok(Some(frame.len()))
    }
}

fn parse(body: Span<'_>) -> Result<(Reference, Vec<SourceRange>), Garbled> {
    let (front, rest) = body.split(size_of::<Reference>()).ok_or(Garbled)?;
    let (mut reference, count) = (Reference::new_zeroed(), rest.len() / size_of::<SourceRange>());
    let mut ranges = vec![SourceRange::default(); count.min(MAX_PARTS)];
    if rest.len() != size_of_val(&ranges[..]) {
        return Err(Garbled);
    }
    front.copy_to(reference.as_mut_bytes());
    rest.copy_to(ranges.as_mut_bytes());
    let (frame, total) = (Header(reference.frame), ranges.iter().map(|range| range.len).fold(0, u64::saturating_add));
    if frame.is_data() && total == frame.len() as u64 { Ok((reference, ranges)) } else { Err(Garbled) }
}

impl Source<'_> {
    /// Fills the destinations with the bytes that follow the first `skipped`, and returns their number if it could.
    fn pull(&self, mut skipped: usize, destinations: Destinations<'_>, caching: Caching) -> Option<usize> {
        let len = destinations.iter().map(Destination::len).sum();
        let ranges = self.ranges.iter().map(|range| {
            let passed = range.len.min(skipped as u64);
            skipped -= passed as usize;
            Extent { offset: range.start.wrapping_add(passed), len: range.len - passed }
        });
        let ranges = up_to(ranges, len as u64);
        if self.reference.arena != 0 {
            return self.memory.copy_from_file(self.reference.arena, ranges, destinations, caching).map(|()| len);
        }
        // One call reads one address space, so the witness vouches for all its bytes.
        let ([address, value], mut witness) = (self.reference.witness, 0u64);
        let ranges = ranges.chain([Extent { offset: address, len: 8 }]).map(|range| (range.offset, range.len as usize));
        let targets = destinations.iter().map(|target| (target.start(), target.len()));
        // SAFETY: destinations are writable, and so is the word.
        let outcome = unsafe { process::copy_from(self.pid?, ranges, targets.chain([((&raw mut witness).cast(), 8)])) };
        (outcome.is_ok() && witness == value).then_some(len)
    }
}
