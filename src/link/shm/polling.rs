//! The link's peers, and finding those whose rings have records.
//!
//! A few *hot* rings are polled directly. The writer of a *cold* ring marks our [ready bitmap](super::ready_bitmap), or
//! writes to the socket if it lacks the bitmap. A mark costs its writer a cache miss, so a ring turns hot when it is used
//! and few others are hot, or when its records come in a stream. A periodic *sweep* cools the rings that have gone quiet.

use std::mem::take;
use std::time::{Duration, Instant};

use super::doorbell;
use super::peer::{BATCH, Peer, RECORD_COST};
use super::ready_bitmap::{ReadyBitmap, SharedBits};
use super::ready_bits::set_bits;
use super::ring::{NEVER, Rings};
use crate::link::{CloseCause, FrameSink, Header, PollHint, Sink};
use crate::memory::{Span, Table};
use crate::os::sync::{self, Ordering};

/// With a longer period idle rings stay hot, and writers go on fencing after a sleep, for longer. A shorter one cools
/// rings in the gaps of a conversation, and each cooling may cost a heavy fence.
const SWEEP_PERIOD: Duration = Duration::from_millis(2);
/// This many rings may be hot without a stream. More slow every poll, and fewer make more writers pay for marks.
const HOT_RINGS: usize = 8;
/// Records that cost this much in one poll are a stream, for which any number of rings may be hot. A higher bar leaves
/// busy writers marking, and a lower one has us poll many rings that are mostly empty.
const STREAM: usize = 4 * RECORD_COST;
/// What a drain takes at most. More holds the lock for longer under a flood, and less may leave records behind.
const DRAIN: usize = 8192 * RECORD_COST;
/// How many hot rings a brief poll looks at. More delay the events that wait, and fewer find a quiet peer's record later.
const BRIEF_RINGS: usize = 16;
/// A brief poll also ends after this many rings whose messages wait for the program. Each of those gets a turn, and so
/// causes another brief poll, before any record that this poll could find. It trades the same as `BRIEF_RINGS`.
const BRIEF_WAITING_RINGS: usize = 4;
/// How many times one call polls the rings for an awaited reply. More keep other work waiting, and with fewer a reply more often
/// comes while the caller is between two polls.
pub(in crate::link) const REPLY_POLLS: u32 = 16;

pub(super) struct PeerSet {
    peers: Table<Peer>,
    hot: Vec<u32>,
    bitmap: ReadyBitmap,
    /// The channels that have ended, and whose end is not yet reported.
    ended: Vec<(usize, CloseCause)>,
    /// Where in `hot` the last brief poll or drain stopped, and the leaf of the bitmap that is looked at first.
    cursor: usize,
    next_leaf: usize,
    reply_delay: ReplyDelay,
    /// The cost of the records of the last poll that found any.
    last_found: usize,
    since_sweep: SinceSweep,
    swept_at: Option<Instant>,
    /// The writers have been asked to wake us.
    armed: bool,
    sleeps: u64,
}

/// What has happened since the last sweep.
#[derive(Default)]
struct SinceSweep {
    /// The polls that found records, and the cost of those records.
    fruitful_polls: u32,
    found: usize,
    /// A bit for each leaf of the bitmap that had marks.
    marked_leaves: u64,
    has_slept: bool,
}

/// How long to wait after a send before the first look for the reply. An earlier look would only take away the cache line
/// that the peer is about to write. The wait shrinks when the first look finds the reply, and grows when a later one does.
struct ReplyDelay(u32);

impl ReplyDelay {
    /// The delay is kept in sixteenths of a CPU pause. A finer unit adapts more slowly, and a coarser one jitters.
    const UNIT: u32 = 16;

    /// Spins for a moment, and returns whether `found` came true. The pauses between looks keep the CPU from having
    /// many loads of a cache line in flight, which it must throw away when the line changes.
    #[inline(always)]
    fn spin(&mut self, found: impl Fn() -> bool) -> bool {
        sync::pause(self.0 / Self::UNIT);
        for look in 0..REPLY_POLLS {
            if found() {
                self.0 = if look == 0 { self.0.saturating_sub(1) } else { (self.0 + 1).min(REPLY_POLLS * Self::UNIT) };
                return true;
            }
            sync::pause(1);
        }
        self.0 = 0;
        false
    }
}

impl PeerSet {
    pub(super) fn new(bitmap: ReadyBitmap) -> Self {
        Self {
            peers: Table::default(),
            hot: Vec::new(),
            bitmap,
            ended: Vec::new(),
            cursor: 0,
            next_leaf: 0,
            reply_delay: ReplyDelay(0),
            last_found: 0,
            since_sweep: SinceSweep::default(),
            swept_at: None,
            armed: false,
            sleeps: 0,
        }
    }

    /// A peer's key is its channel, and its bit in our ready bitmap.
    #[inline(always)]
    pub(super) fn table(&mut self) -> &mut Table<Peer> {
        &mut self.peers
    }

    pub(super) fn peer(&mut self, index: usize) -> &mut Peer {
        &mut self.peers[index]
    }

    /// The peer's ring must be [cold](Self::stop_polling).
    pub(super) fn remove(&mut self, index: usize) {
        self.ended.retain(|(other, _)| *other != index);
        self.peers.remove(index);
    }

    /// Notes that a channel has ended, for the next poll to report.
    #[cold]
    pub(super) fn end(&mut self, index: usize, cause: CloseCause) {
        self.ended.push((index, cause));
    }

    #[inline(always)]
    pub(super) fn has_ended_channels(&self) -> bool {
        !self.ended.is_empty()
    }

    pub(super) fn next_ended(&mut self) -> Option<(usize, CloseCause)> {
        self.ended.pop()
    }

    #[inline(always)]
    pub(super) fn has_hot_rings(&self) -> bool {
        !self.hot.is_empty()
    }

    /// Whether the last poll that found records took all of them.
    pub(super) fn has_caught_up(&self) -> bool {
        self.last_found < BATCH
    }

    pub(super) fn received_since_sweep(&self) -> usize {
        self.since_sweep.found
    }

    /// See [`Link::send`](crate::link::Link::send).
    #[inline(always)]
    pub(super) fn write(&mut self, index: usize, header: Header, body: &[Span<'_>]) -> bool {
        let Some(Peer { rings: Some(rings), notifier, socket_only, .. }) = self.peers.get_mut(index) else {
            return false;
        };
        let written = rings.write(header, body);
        if written.is_ok() {
            notifier.notify(rings);
        }
        written.is_ok() && !*socket_only || self.heat_after_write(index, written)
    }

    /// Like `write`, for a data frame that the peer writes in its own way. That gives `None` if its channel has ended.
    pub(super) fn write_bulk(
        &mut self,
        index: usize,
        write: impl FnOnce(&mut Peer) -> Option<Result<(), u64>>,
    ) -> bool {
        let written = self.peers.get_mut(index).and_then(write);
        written.is_some_and(|written| self.heat_after_write(index, written))
    }

    /// Polls a ring whose write was refused, or whose answer would otherwise come by the slow way of the socket.
    #[cold]
    fn heat_after_write(&mut self, index: usize, written: Result<(), u64>) -> bool {
        if written == Err(NEVER) {
            self.end(index, CloseCause::Garbled);
        } else if let Err(end) = written {
            self.peers[index].block_until(end);
        }
        self.heat(index);
        written.is_ok()
    }

    /// Reports about a [`BATCH`] of records, and returns their cost. The usual case, of one hot ring and no cold one in
    /// use, needs no loop.
    #[inline(always)]
    pub(super) fn poll(&mut self, sink: &mut (impl FrameSink + ?Sized), hint: PollHint) -> usize {
        if self.armed {
            self.disarm();
        }
        match self.hot[..] {
            [only] if self.bitmap.leaves_in_use() == 0 => self.poll_ring(only as usize, sink, hint),
            _ => self.poll_all(sink, hint),
        }
    }

    /// Counts a poll whose records cost `spent`, so that the sweep can tell a stream.
    #[inline(always)]
    pub(super) fn count_poll(&mut self, spent: usize) {
        if spent != 0 {
            self.since_sweep.fruitful_polls = self.since_sweep.fruitful_polls.wrapping_add(1);
            self.last_found = spent;
            self.since_sweep.found += spent;
        }
    }

    #[inline(never)]
    fn poll_all(&mut self, sink: &mut (impl FrameSink + ?Sized), mut hint: PollHint) -> usize {
        if hint == PollHint::ReplyShortly {
            self.spin_on_all();
            hint = PollHint::Reply;
        }
        let (mut spent, mut at) = (0, 0);
        while let Some(&index) = self.hot.get(at) {
            at += 1;
            if self.peers.get(index as usize).is_some_and(|peer| peer.has_record() || peer.blocked.is_some()) {
                spent += self.poll_ring(index as usize, sink, hint);
                if spent >= BATCH {
                    // The next poll starts with the rings that this one has not reached.
                    self.hot.rotate_left(at);
                    break;
                }
            }
        }
        spent + self.poll_bitmap(sink, BATCH, hint)
    }

    /// Spins for a moment, until any ring has a record.
    #[inline(never)]
    fn spin_on_all(&mut self) {
        let has_record = |&index: &u32| self.peers[index as usize].has_record();
        // With more rings, the one pass that `poll_all` makes over them lasts as long as a spin.
        if self.hot.len() <= HOT_RINGS {
            self.reply_delay.spin(|| self.hot.iter().any(has_record) || self.bitmap.has_marks());
        }
    }

    /// Like `poll`, between two events that are both waiting already. It looks at only the next few hot rings.
    pub(super) fn poll_briefly(&mut self, sink: &mut impl FrameSink) -> usize {
        self.disarm();
        let (mut spent, mut waiting_rings) = (0, 0);
        for _ in 0..self.hot.len().min(BRIEF_RINGS) {
            let index = self.next_hot_ring();
            let peer = &self.peers[index];
            // A ring whose earlier messages are untaken is left alone, since a look would take a cache line from its writer.
            let has_untaken_events = sink.has_untaken_events(peer.token);
            if peer.blocked.is_some() || !has_untaken_events && peer.has_record() {
                spent += self.poll_ring(index, sink, PollHint::Anything);
            }
            waiting_rings += usize::from(has_untaken_events);
            if spent >= BATCH || waiting_rings == BRIEF_WAITING_RINGS {
                break;
            }
        }
        spent + self.poll_bitmap(sink, BATCH, PollHint::Anything)
    }

    /// There must be a hot ring.
    fn next_hot_ring(&mut self) -> usize {
        self.cursor = if self.cursor + 1 < self.hot.len() { self.cursor + 1 } else { 0 };
        self.hot[self.cursor] as usize
    }

    /// Reports a batch of a ring's records, and its room if it was blocked. Returns their cost, and 1 for the room.
    #[inline(never)]
    fn poll_ring(&mut self, index: usize, sink: &mut (impl FrameSink + ?Sized), hint: PollHint) -> usize {
        let Some(peer) = self.peers.get_mut(index) else { return 0 };
        if peer.blocked.is_some() && peer.report_room(sink) {
            return self.poll_ring(index, sink, PollHint::Anything) + 1;
        }
        let Some(rings) = &mut peer.rings else { return 0 };
        let word = rings.next_word();
        let has_record = || word.load(Ordering::Relaxed) != 0;
        let found = if hint == PollHint::ReplyShortly { self.reply_delay.spin(has_record) } else { has_record() };
        if !found {
            return 0;
        }
        if hint != PollHint::Anything {
            rings.prepare_reply();
        }
        match peer.receive(sink, if hint == PollHint::Anything { BATCH } else { 0 }) {
            Ok(spent) => spent,
            Err(_) => self.end_garbled(index),
        }
    }

    /// Returns the cost of the records that were read, which counts as nothing.
    #[cold]
    fn end_garbled(&mut self, index: usize) -> usize {
        self.end(index, CloseCause::Garbled);
        0
    }

    /// Reads the marked rings, a leaf of the bitmap at a time, until `budget` is spent.
    #[inline(always)]
    fn poll_bitmap(&mut self, sink: &mut (impl FrameSink + ?Sized), budget: usize, hint: PollHint) -> usize {
        let (mut spent, first) = (0, self.next_leaf);
        for leaf in set_bits(self.bitmap.leaves_in_use().rotate_right(first as u32)).map(|bit| (first + bit) % 64) {
            if self.bitmap.is_marked(leaf) {
                spent += self.poll_leaf(leaf, sink, budget, hint);
                if spent >= budget {
                    self.next_leaf = leaf + 1;
                    break;
                }
            }
        }
        spent
    }

    /// Reads the rings that are marked in a leaf. A ring that is left with records turns hot, since its mark is gone.
    #[inline(never)]
    fn poll_leaf(&mut self, leaf: usize, sink: &mut (impl FrameSink + ?Sized), budget: usize, hint: PollHint) -> usize {
        self.since_sweep.marked_leaves |= 1 << leaf;
        // These cache misses overlap each other, and the miss of clearing the leaf.
        for rings in self.bitmap.peek(leaf).filter_map(|bit| self.peers.get(bit)?.rings.as_ref()) {
            rings.prefetch(hint != PollHint::Anything);
        }
        let (mut spent, mut rings_with_data) = (0, 0);
        for bit in self.bitmap.take(leaf) {
            for index in (bit..self.peers.key_limit()).step_by(SharedBits::BITS) {
                let Some(Peer { hot: false, rings: Some(rings), .. }) = self.peers.get(index) else { continue };
                // A peer sends all the acks that it owes in one go, which is no sign of a stream.
                rings_with_data += usize::from(rings.next_record_has_body());
                let cost = if spent < budget { self.poll_ring(index, sink, PollHint::Anything) } else { STREAM };
                spent += cost;
                if cost.max(rings_with_data * RECORD_COST) >= STREAM || self.hot.len() < HOT_RINGS {
                    self.heat(index);
                }
            }
        }
        spent
    }

    /// Reports what every ring holds, up to a cost of about [`DRAIN`]. Returns the cost.
    pub(super) fn drain(&mut self, sink: &mut dyn Sink) -> usize {
        let mut spent = self.poll_bitmap(sink, DRAIN, PollHint::Anything);
        for _ in 0..self.hot.len() {
            if spent >= DRAIN {
                break;
            }
            let index = self.next_hot_ring();
            spent += self.peers[index].drain(sink, DRAIN).unwrap_or_else(|_| self.end_garbled(index));
        }
        spent
    }

    /// Polls a ring directly from now on.
    #[inline(never)]
    pub(super) fn heat(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        if let Peer { hot: false, is_watched: true, rings: Some(rings), .. } = peer {
            doorbell::resume_looking(rings.our_mode(), false);
            peer.hot = true;
            peer.socket_only = false;
            peer.swept_traffic = u64::MAX;
            self.hot.push(index as u32);
        }
    }

    /// Call this after reading a peer's socket. A writer without our bitmap wakes us once, and then expects to be polled.
    pub(super) fn heat_if_woken(&mut self, index: usize) {
        if self.peers[index].rings.as_ref().is_some_and(|rings| !doorbell::is_requested(rings.our_mode())) {
            self.heat(index);
        }
    }

    pub(super) fn stop_polling(&mut self, index: usize) {
        if take(&mut self.peers[index].hot) {
            self.hot.retain(|&other| other as usize != index);
        }
    }

    fn rings_of(&self, indices: &[u32]) -> impl Iterator<Item = &Rings> {
        indices.iter().filter_map(|&index| self.peers[index as usize].rings.as_ref())
    }

    /// Asks the writers of these rings to tell us of their records from now on.
    fn request_wakeups(&self, indices: &[u32]) {
        let request = |heavy, rings: &Rings| doorbell::request_wakeup(rings.our_mode()) | heavy;
        doorbell::fence_writers(self.rings_of(indices).fold(false, request));
    }

    /// Prepares for a sleep. Returns false if a poll has work to do first.
    pub(super) fn arm(&mut self) -> bool {
        self.armed = true;
        self.since_sweep.has_slept = true;
        self.sleeps += 1;
        self.bitmap.announce_sleep(self.sleeps);
        self.request_wakeups(&self.hot);
        let has_work = self.hot.iter().any(|&index| self.peers[index as usize].has_work());
        !has_work && !self.bitmap.has_marks() && self.ended.is_empty()
    }

    #[inline(never)]
    fn disarm(&mut self) {
        if take(&mut self.armed) {
            self.bitmap.announce_sleep(0);
            self.rings_of(&self.hot).for_each(|rings| doorbell::resume_looking(rings.our_mode(), false));
        }
    }

    /// Cools the rings that have gone quiet. If we have not slept since the last sweep, the writers of the other hot rings
    /// may stop fencing. Returns the cost of the records that were polled since the last sweep, or 0 if no sweep is due.
    pub(super) fn sweep_if_due(&mut self, now: Instant) -> usize {
        if self.swept_at.is_some_and(|at| now < at + SWEEP_PERIOD) {
            return 0;
        }
        self.swept_at = Some(now);
        let SinceSweep { fruitful_polls, found, marked_leaves, has_slept } = take(&mut self.since_sweep);
        let unused_leaves = self.bitmap.leaves_in_use() & !marked_leaves;
        if unused_leaves != 0 {
            self.bitmap.retire(unused_leaves);
        }

        // The rings that stay hot go to the front. To cool one whose writer lacks our bitmap costs a system call later.
        let is_streaming = found >= STREAM * fruitful_polls as usize;
        let (is_crowded, mut kept) = (self.hot.len() > HOT_RINGS, 0);
        for at in 0..self.hot.len() {
            let peer = &mut self.peers[self.hot[at] as usize];
            let Some(rings) = &peer.rings else { continue };
            let is_idle = std::mem::replace(&mut peer.swept_traffic, rings.traffic()) == rings.traffic();
            let stays_hot = match peer.has_our_bitmap {
                true => !is_idle && (kept < HOT_RINGS || is_streaming),
                false => !is_idle || !is_crowded,
            };
            if stays_hot {
                doorbell::resume_looking(rings.our_mode(), !has_slept && rings.both_have_heavy_fences());
                self.hot.swap(kept, at);
                kept += 1;
            }
        }
        if kept < self.hot.len() {
            self.request_wakeups(&self.hot[kept..]);
        }
        for at in (kept..self.hot.len()).rev() {
            let index = self.hot.swap_remove(at) as usize;
            let peer = &mut self.peers[index];
            peer.hot = false;
            peer.socket_only = !peer.has_our_bitmap;
            // A record that came before the request will never be announced.
            if peer.has_work() {
                self.heat(index);
            }
        }
        found
    }
}
