//! The sending half of [references](super::reference): choosing them, writing them, and spilling their bodies.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;

use rustix::param::page_size;
use zerocopy::IntoBytes;

use super::peer_memory::PeerMemory;
use super::reference::{self, LOST, PullSources, Reference, SPILLED, SourceRange, TO_PULL};
use super::ring::Rings;
use super::socket::{self, note};
use super::spill::{SPILL_LEN, SpillArea};
use super::trials::{TrialStep, Trials};
use crate::link::{Header, NextData, ZeroCopyBody};
use crate::memory::{ArenaSegment, Backing, HeldSpans, Memory, Span};
use crate::os::mapping::Mapping;

/// The most bytes in one reference. More keeps other connections waiting for its pull, and less takes more system calls.
const LONGEST_REFERENCE: usize = SPILL_LEN / 4;
/// The kernel pins each piece's pages by themselves, so shorter pieces than this go faster through the ring.
const SHORTEST_PROCESS_PIECE: usize = 8 << 10;

/// A reference that the peer may not have finished with.
struct SentReference {
    /// Where its record starts and ends in the ring.
    start: u64,
    end: u64,
    len: usize,
    /// Where its place in the spill area starts. Like a ring's positions, this never wraps.
    spill_position: u64,
    /// See [`Reference::arena`].
    arena: u64,
    /// Its frame's body, until that is spilled.
    body: Option<HeldSpans>,
}

#[derive(Default)]
pub(super) struct Referrer {
    sent: VecDeque<SentReference>,
    spill_area: Option<SpillArea>,
    spill_head: u64,
    /// The spill area has pages that could be given back.
    has_spilled: bool,
    /// We have tried to give the peer a spill area. If that failed, we try again once the channel has been idle.
    has_offered: bool,
    /// The peer has handed back a reference of that sort, and so gets no more of them.
    refused_process: bool,
    refused_arena: bool,
    ranges: Vec<SourceRange>,
    witness: Option<Mapping>,
}

/// A page that starts with a random [witness](Reference::witness), and that no forked child has.
fn new_witness() -> Option<Mapping> {
    let page = Mapping::private(page_size()).ok()?;
    page.keep_from_children();
    page.word(0).store(crate::os::random().ok()?, Ordering::Relaxed);
    Some(page)
}

/// The segment of a buffer, if its bytes are sure to stay in the arena's file.
fn open_segment(buffer: &Memory) -> Option<&ArenaSegment> {
    let Backing::Shared(segment) = buffer.backing() else { return None };
    segment.is_open().then_some(segment)
}

impl Referrer {
    pub(super) fn is_idle(&self) -> bool {
        self.sent.is_empty()
    }

    fn sources(&self, rings: &Rings) -> PullSources {
        let PullSources { process, arena } = PullSources::from_word(rings.their_pull_sources());
        PullSources { process: process && !self.refused_process, arena: if self.refused_arena { 0 } else { arena } }
    }

    /// The most bytes in the next frame, if that should go as a reference. If the peer lacks something for that, this sends it, so that a later
    /// frame can.
    ///
    /// A pull from the arena is the fastest copy that there is. One through the kernel is slower than a copy out of the ring,
    /// so in a stream the two cores share the work: we fill the ring, and the peer pulls whenever it has caught up with us.
    /// The end of our work is all pulled, so that it needs nothing more of us. So is everything after a long wait for room,
    /// since the two ends then work in turns, and references make each turn longer.
    pub(super) fn limit(
        &mut self,
        (rings, socket, memory): (&mut Rings, BorrowedFd<'_>, &mut PeerMemory),
        NextData { buffer, piece_len, last_bytes }: NextData<'_>,
        trials: &Trials,
        has_waited_long: bool,
    ) -> Option<usize> {
        if !std::mem::replace(&mut self.has_offered, true)
            && let Ok((area, file)) = SpillArea::create()
            && socket::send(socket, note::SPILL_AREA, Some(file.as_fd())).is_ok()
        {
            self.spill_area = Some(area);
        }
        self.spill_area.as_ref()?;
        let sources = self.sources(rings);
        if let Some(segment) = open_segment(buffer).filter(|segment| !memory.has_passed_later_file(segment))
            && memory.pass_file(socket, segment) == Some(sources.arena)
        {
            return Some(LONGEST_REFERENCE);
        }
        if piece_len < SHORTEST_PROCESS_PIECE || !sources.process {
            return None;
        }
        // The peer takes about as long to pull this much as we take to fill the ring.
        let pull_len_in_stream = LONGEST_REFERENCE.min(rings.size() / 2);
        self.forget_pulled(rings);
        match trials.step() {
            _ if has_waited_long => Some(LONGEST_REFERENCE),
            Some(step) => (step == TrialStep::Pull).then_some(pull_len_in_stream),
            None if trials.ring_beats_pull() => None,
            None if last_bytes.is_some_and(|len| len <= SPILL_LEN as u64) => Some(LONGEST_REFERENCE),
            None => (self.is_idle() && rings.is_nearly_read()).then_some(pull_len_in_stream),
        }
    }

    /// Writes a reference to a frame's body, or returns the position [up to which it needs room](Rings::has_room_up_to).
    pub(super) fn write(
        &mut self,
        rings: &mut Rings,
        memory: &PeerMemory,
        frame: Header,
        body: ZeroCopyBody<'_>,
    ) -> Result<(), u64> {
        self.forget_pulled(rings);
        let wraps = self.spill_head as usize % SPILL_LEN + frame.len() > SPILL_LEN;
        let spill_position = if wraps { self.spill_head.next_multiple_of(SPILL_LEN as u64) } else { self.spill_head };
        let spill_end = spill_position + frame.len() as u64;
        if let Some(oldest) = self.sent.front().filter(|oldest| spill_end - oldest.spill_position > SPILL_LEN as u64) {
            return Err(rings.room_once_read(oldest.end));
        }
        let sources = self.sources(rings);
        let is_in_arena = self.locate_in_arena(memory, sources.arena, body).is_some();
        if !is_in_arena {
            let range = |part: &Span<'_>| SourceRange {
                start: part.start().expose_provenance() as u64,
                len: part.len() as u64,
                segment: 0,
            };
            self.ranges.clear();
            self.ranges.extend(body.parts.iter().map(range));
        }
        let witness = (!is_in_arena && sources.process).then(|| self.witness()).flatten();
        let reference = Reference {
            frame: frame.0,
            spill_offset: spill_position % SPILL_LEN as u64,
            arena: if is_in_arena { sources.arena } else { 0 },
            witness: witness.unwrap_or_default(),
        };
        let record = [reference.as_bytes().into(), self.ranges.as_bytes().into()];
        let (len, can_be_pulled) = (Span::total(&record), is_in_arena || witness.is_some());
        if !can_be_pulled {
            let area = self.spill_area.as_mut().expect("`limit` allows no reference without one");
            area.write(reference.spill_offset as usize, body.parts);
            self.has_spilled = true;
        }
        let start = rings.start_of_next(len);
        rings.write(reference::header(if can_be_pulled { TO_PULL } else { SPILLED }, len), &record)?;
        let body = can_be_pulled.then(|| HeldSpans::new(body.memory, body.parts));
        self.sent.push_back(SentReference {
            start,
            end: rings.written(),
            len,
            spill_position,
            arena: reference.arena,
            body,
        });
        self.spill_head = spill_end;
        Ok(())
    }

    fn witness(&mut self) -> Option<[u64; 2]> {
        self.witness = self.witness.take().or_else(new_witness);
        let word = self.witness.as_ref()?.word(0);
        Some([word.as_ptr().expose_provenance() as u64, word.load(Ordering::Relaxed)])
    }

    /// Sets `ranges` to where a body lies in the arena file with this number, if all of it does.
    fn locate_in_arena(&mut self, memory: &PeerMemory, arena: u64, body: ZeroCopyBody<'_>) -> Option<()> {
        self.ranges.clear();
        for &part in body.parts {
            let (buffer, offset) = body.memory.buffer_of(part)?;
            let segment = open_segment(buffer).filter(|segment| memory.number_of_file(segment) == Some(arena))?;
            let (segment, len) = (segment.offset(), part.len() as u64);
            self.ranges.push(SourceRange { start: segment + (page_size() + offset) as u64, len, segment });
        }
        Some(())
    }

    /// Forgets the references that the peer has finished with. Every write of a record in the ring may overwrite those.
    fn forget_pulled(&mut self, rings: &mut Rings) {
        while self.sent.front().is_some_and(|oldest| rings.has_room_up_to(rings.room_once_read(oldest.end))) {
            self.sent.pop_front();
        }
    }

    /// Spills the bodies that are in `memory`, or with `None` all of them. Returns whether there were any.
    pub(super) fn spill(&mut self, rings: &mut Rings, memory: Option<&Memory>) -> bool {
        self.forget_pulled(rings);
        let Some(area) = &mut self.spill_area else { return false };
        let mut has_spilled = false;
        for sent in &mut self.sent {
            if let Some(body) = sent.body.take_if(|body| memory.is_none_or(|memory| body.is_in(memory))) {
                let flags = if body.are_readable() { SPILLED } else { LOST };
                match flags {
                    SPILLED => area.write(sent.spill_position as usize % SPILL_LEN, body.spans()),
                    _ => tracing::error!("a mapped file was cut short while its bytes were on their way to a peer"),
                }
                rings.replace_header(sent.start, reference::header(flags, sent.len));
                has_spilled = true;
            }
        }
        self.has_spilled |= has_spilled;
        has_spilled
    }

    /// Whether the peer has handed a reference back. The caller must then [spill](Self::spill) them all.
    pub(super) fn note_refusal(&mut self, rings: &mut Rings) -> bool {
        self.forget_pulled(rings);
        let Some(refused) = self.sent.iter().find(|sent| rings.is_handed_back(sent.start)) else { return false };
        tracing::debug!("a same-host peer cannot copy from our memory, so bulk data goes through the ring");
        self.refused_process |= refused.arena == 0;
        // A peer that has been given a later file since then no longer has that one, which says nothing about the next.
        self.refused_arena |=
            refused.arena != 0 && refused.arena == PullSources::from_word(rings.their_pull_sources()).arena;
        true
    }

    /// Gives the system back the memory of an idle channel.
    pub(super) fn trim(&mut self) {
        if self.is_idle() {
            self.has_offered = self.spill_area.is_some();
            (self.sent, self.ranges, self.witness) = Default::default();
            if let Some(area) = self.spill_area.as_ref().filter(|_| std::mem::take(&mut self.has_spilled)) {
                area.drop_pages();
            }
        }
    }
}
