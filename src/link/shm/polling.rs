//! Finding the rings that have records.
//!
//! A few *hot* rings are polled directly. The writers of the others mark our board, or ring the socket if they do not
//! have it. A ring turns hot when it is used and there is a place for it, or when records come in numbers, since a
//! mark costs its writer a cache miss. A sweep cools the rings that no longer earn their place.

use std::time::Duration;

use super::peer::{BATCH, Peer, RECORD_COST};
use super::ready_bitmap::Words;
use super::ready_bits::bits;
use super::{Shm, doorbell};
use crate::link::{Channel, CloseCause, FrameSink, Header, PollHint, Sink};
use crate::memory::Span;
use crate::os::sync::{self, Ordering};

/// How often idle rings are cooled, and how long after a sleep writers may stop fencing.
pub(super) const SWEEP: Duration = Duration::from_millis(2);
/// This many rings may be hot however few records come at once.
const BITS: usize = 8;
/// More are hot while a poll that finds anything finds this much.
const STREAM: usize = 4 * RECORD_COST;
/// What is taken by a round that is to leave nothing behind, if it can.
pub(super) const DRAIN: usize = 8192 * RECORD_COST;
/// How many hot rings are looked at between two events that are both waiting already.
const GLANCE: usize = 16;
/// A glance ends at this many rings whose messages wait. Each has a turn to come, and so another glance, before any that
/// this one could find.
const GLANCE_BACKLOGS: usize = 4;
/// How many times the rings are looked at while a reply is awaited, before anything else gets a turn.
pub(in crate::link) const LOOKS: u32 = 16;

#[derive(Default)]
pub(super) struct Polling {
    hot: Vec<u32>,
    /// Where in `hot` the next glance or drain starts.
    cursor: usize,
    /// The leaf of the board that is looked at first.
    next_leaf: usize,
    hold_off: ReplyDelay,
    /// Since the last sweep: the polls that found records, what those cost, and the leaves that had marks.
    fruitful_polls: u32,
    found: usize,
    last_found: usize,
    marked_leaves: u64,
    /// We have asked to be woken, and how often we have.
    armed: bool,
    sleeps: u64,
    slept_since_sweep: bool,
}

impl Polling {
    /// There must be a hot ring.
    fn next_in_turn(&mut self) -> usize {
        self.cursor = if self.cursor + 1 < self.hot.len() { self.cursor + 1 } else { 0 };
        self.hot[self.cursor] as usize
    }
}

/// How many pauses to leave the rings alone for after a send. A look before the reply can have come only takes the cache
/// line that the peer is about to write.
#[derive(Default)]
struct ReplyDelay(u32);

impl ReplyDelay {
    /// It is kept in sixteenths of a pause, so that it drifts.
    const UNIT: u32 = 16;

    /// Spins for a moment, and returns whether `found` came true. The pauses between looks keep the CPU from having
    /// many loads of a line in flight, which it must throw away when that changes.
    #[inline(always)]
    fn spin(&mut self, found: impl Fn() -> bool) -> bool {
        sync::pause(self.0 / Self::UNIT);
        for look in 0..LOOKS {
            if found() {
                self.0 = if look == 0 { self.0.saturating_sub(1) } else { (self.0 + 1).min(LOOKS * Self::UNIT) };
                return true;
            }
            sync::pause(1);
        }
        self.0 = 0;
        false
    }
}

impl Shm {
    #[inline(always)]
    pub(in crate::link) fn has_hot_rings(&self) -> bool {
        !self.polling.hot.is_empty()
    }

    pub(in crate::link) fn has_caught_up(&self) -> bool {
        self.polling.last_found < BATCH
    }

    /// Whether a poll would find something.
    fn has_news(&mut self) -> bool {
        self.polling.hot.iter().any(|&index| self.peers[index as usize].has_work()) || self.board.has_marks()
    }

    #[inline(never)]
    fn watch_many_rings(&mut self) {
        let has_record = |&index: &u32| self.peers[index as usize].has_record();
        // A look at more is a long enough wait, and a poll might as well be it.
        if self.polling.hot.len() <= BITS {
            self.polling.hold_off.spin(|| self.polling.hot.iter().any(has_record) || self.board.has_marks());
        }
    }

    /// Writes a short record for a hot ring and calls `taken`, unless that would take a call.
    #[inline(always)]
    pub(in crate::link) fn write_short(
        &mut self,
        channel: Channel,
        header: Header,
        body: &[Span<'_>],
        taken: impl FnOnce(),
    ) -> bool {
        let Some(peer) = self.peers.get_mut(channel.index()) else { return false };
        let Peer { rings: Some(rings), notifier, out_of_sight: false, .. } = peer else { return false };
        let written = rings.write_short(header, body);
        if written {
            taken();
            notifier.tell(rings);
        }
        written
    }

    /// See [`Links::poll`](crate::link::Links::poll).
    #[inline(always)]
    pub(in crate::link) fn poll_rings(&mut self, sink: &mut (impl FrameSink + ?Sized), expect: PollHint) -> bool {
        if self.polling.armed {
            self.disarm();
        }
        let spent = match self.polling.hot[..] {
            [only] if self.board.leaves_in_use() == 0 => self.visit(only as usize, sink, expect),
            _ => self.visit_all(sink, expect),
        };
        self.finish_poll(sink, spent)
    }

    #[inline(never)]
    fn visit_all(&mut self, sink: &mut (impl FrameSink + ?Sized), mut expect: PollHint) -> usize {
        if expect == PollHint::ReplyShortly {
            self.watch_many_rings();
            expect = PollHint::Reply;
        }
        let (mut spent, mut at) = (0, 0);
        while let Some(&index) = self.polling.hot.get(at) {
            at += 1;
            if self.peers.get(index as usize).is_some_and(|peer| peer.has_record() || peer.blocked.is_some()) {
                spent += self.visit(index as usize, sink, expect);
                if spent >= BATCH {
                    // The next poll starts with the rings that this one has not reached.
                    self.polling.hot.rotate_left(at);
                    break;
                }
            }
        }
        spent + self.poll_board(sink, BATCH, expect)
    }

    /// See [`Links::poll_briefly`](crate::link::Links::poll_briefly).
    pub(in crate::link) fn poll_briefly(&mut self, sink: &mut impl FrameSink) -> bool {
        self.disarm();
        let (mut spent, mut backlogs) = (0, 0);
        for _ in 0..self.polling.hot.len().min(GLANCE) {
            let index = self.polling.next_in_turn();
            let peer = &self.peers[index];
            // Its ring is left alone, since a look would take a cache line from the writer.
            let has_backlog = sink.has_backlog(peer.token);
            if peer.blocked.is_some() || !has_backlog && peer.has_record() {
                spent += self.visit(index, sink, PollHint::Anything);
            }
            backlogs += usize::from(has_backlog);
            if spent >= BATCH || backlogs == GLANCE_BACKLOGS {
                break;
            }
        }
        spent += self.poll_board(sink, BATCH, PollHint::Anything);
        self.finish_poll(sink, spent)
    }

    #[inline(always)]
    fn finish_poll(&mut self, sink: &mut (impl FrameSink + ?Sized), spent: usize) -> bool {
        if !self.doomed.is_empty() {
            return self.report_ends(&mut *sink);
        }
        if spent != 0 {
            self.polling.fruitful_polls = self.polling.fruitful_polls.wrapping_add(1);
            self.polling.last_found = spent;
            self.polling.found += spent;
        }
        spent != 0
    }

    /// Reports a batch of a ring's records, and its room if it was blocked. Returns what they cost.
    #[inline(never)]
    fn visit(&mut self, index: usize, sink: &mut (impl FrameSink + ?Sized), expect: PollHint) -> usize {
        let Some(peer) = self.peers.get_mut(index) else { return 0 };
        if peer.blocked.is_some() && offer_room(peer, sink) {
            return self.visit(index, sink, PollHint::Anything) + 1;
        }
        let Some(rings) = &mut peer.rings else { return 0 };
        let word = rings.next_word();
        let has_record = || word.load(Ordering::Relaxed) != 0;
        if !if expect == PollHint::ReplyShortly { self.polling.hold_off.spin(has_record) } else { has_record() } {
            return 0;
        } else if expect != PollHint::Anything {
            rings.prepare_reply();
        }
        match peer.receive(sink, if expect == PollHint::Anything { BATCH } else { 0 }) {
            Ok(spent) => spent,
            Err(_) => self.doom(index, CloseCause::Garbled),
        }
    }

    /// Notes that a channel has ended. Returns a cost of nothing.
    #[cold]
    fn doom(&mut self, index: usize, cause: CloseCause) -> usize {
        self.doomed.push((index, cause));
        0
    }

    /// Reads the marked rings, a leaf at a time, until `budget` is spent.
    #[inline(always)]
    fn poll_board(&mut self, sink: &mut (impl FrameSink + ?Sized), budget: usize, expect: PollHint) -> usize {
        let (mut spent, first) = (0, self.polling.next_leaf);
        for leaf in bits(self.board.leaves_in_use().rotate_right(first as u32)).map(|bit| (first + bit) % 64) {
            if self.board.is_marked(leaf) {
                spent += self.visit_leaf(leaf, sink, budget, expect);
                if spent >= budget {
                    self.polling.next_leaf = leaf + 1;
                    break;
                }
            }
        }
        spent
    }

    /// Reads the rings that are marked in a leaf. Those that it leaves records in turn hot, as their marks are gone.
    #[inline(never)]
    fn visit_leaf(
        &mut self,
        leaf: usize,
        sink: &mut (impl FrameSink + ?Sized),
        budget: usize,
        expect: PollHint,
    ) -> usize {
        self.polling.marked_leaves |= 1 << leaf;
        // These cache misses overlap each other, and that of clearing the leaf.
        for rings in self.board.peek(leaf).filter_map(|place| self.peers.get(place)?.rings.as_ref()) {
            rings.prefetch(expect != PollHint::Anything);
        }
        let (mut spent, mut rings_with_data) = (0, 0);
        for place in self.board.take(leaf) {
            for index in (place..self.peers.key_limit()).step_by(Words::BITS) {
                let Some(Peer { hot: false, rings: Some(rings), .. }) = self.peers.get(index) else { continue };
                // A peer sends all the acks that it owes in one go, which is no sign of a stream.
                rings_with_data += usize::from(rings.next_record_has_body());
                let cost = if spent < budget { self.visit(index, sink, PollHint::Anything) } else { STREAM };
                spent += cost;
                if cost.max(rings_with_data * RECORD_COST) >= STREAM || self.polling.hot.len() < BITS {
                    self.heat(index);
                }
            }
        }
        spent
    }

    /// Reports what every ring holds, unless that is over [`DRAIN`]. Returns whether there was anything.
    pub(super) fn drain_rings(&mut self, sink: &mut dyn Sink) -> bool {
        let mut spent = self.poll_board(sink, DRAIN, PollHint::Anything);
        for _ in 0..self.polling.hot.len() {
            if spent >= DRAIN {
                break;
            }
            let index = self.polling.next_in_turn();
            spent += self.peers[index].receive(sink, DRAIN).unwrap_or_else(|_| self.doom(index, CloseCause::Garbled));
        }
        self.trimming.received = self.trimming.received.saturating_add(spent);
        spent != 0
    }

    /// Polls a ring directly from now on.
    #[inline(never)]
    pub(super) fn heat(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        if let (false, true, Some(rings)) = (peer.hot, peer.joined, &peer.rings) {
            doorbell::resume_looking(rings.our_mode(), false);
            (peer.hot, peer.out_of_sight, peer.swept_traffic) = (true, false, u64::MAX);
            self.polling.hot.push(index as u32);
        }
    }

    /// The socket has woken us. A writer that has no board has then left its ring for us to poll.
    pub(super) fn note_wakeup(&mut self, index: usize) {
        if self.peers[index].rings.as_ref().is_some_and(|rings| !doorbell::is_requested(rings.our_mode())) {
            self.heat(index);
        }
    }

    pub(super) fn stop_polling(&mut self, index: usize) {
        if std::mem::take(&mut self.peers[index].hot) {
            self.polling.hot.retain(|&other| other as usize != index);
        }
    }

    /// Asks the writers of these rings to tell us of their records from now on.
    fn request_wakeups(&self, indices: &[u32]) {
        let rings = indices.iter().filter_map(|&index| self.peers[index as usize].rings.as_ref());
        doorbell::fence_writers(rings.fold(false, |heavy, rings| doorbell::request_wakeup(rings.our_mode()) | heavy));
    }

    /// Prepares for a sleep. Returns false if there is work to do first.
    pub(super) fn arm_rings(&mut self) -> bool {
        let polling = &mut self.polling;
        (polling.armed, polling.slept_since_sweep) = (true, true);
        polling.sleeps += 1;
        self.trimming.received = self.trimming.received.saturating_add(polling.found);
        self.board.announce_sleep(polling.sleeps);
        self.request_wakeups(&self.polling.hot);
        !self.has_news()
    }

    #[inline(never)]
    fn disarm(&mut self) {
        if std::mem::take(&mut self.polling.armed) {
            self.board.announce_sleep(0);
            let rings = self.polling.hot.iter().filter_map(|&index| self.peers[index as usize].rings.as_ref());
            rings.for_each(|rings| doorbell::resume_looking(rings.our_mode(), false));
        }
    }

    /// Cools the rings that have not earned their place. If we have not slept since the last sweep, the writers of
    /// the rest stop fencing.
    pub(super) fn sweep(&mut self) {
        let Self { polling, peers, board, trimming, .. } = self;
        trimming.received = trimming.received.saturating_add(polling.found);
        let streaming =
            std::mem::take(&mut polling.found) >= STREAM * std::mem::take(&mut polling.fruitful_polls) as usize;
        let unused_leaves = board.leaves_in_use() & !std::mem::take(&mut polling.marked_leaves);
        if unused_leaves != 0 {
            board.retire(unused_leaves);
        }

        // Those that stay go to the front.
        let (crowded, mut kept) = (polling.hot.len() > BITS, 0);
        for at in 0..polling.hot.len() {
            let peer = &peers[polling.hot[at] as usize];
            let stays = match (peer.is_idle_since_sweep(), peer.has_our_board) {
                (true, _) => !crowded && !peer.has_our_board,
                (false, true) => kept < BITS || streaming,
                (false, false) => true,
            };
            if stays {
                polling.hot.swap(kept, at);
                kept += 1;
            }
        }
        let spin = !std::mem::take(&mut polling.slept_since_sweep);
        for &index in &polling.hot[..kept] {
            let peer = &mut peers[index as usize];
            let Some(rings) = &peer.rings else { continue };
            doorbell::resume_looking(rings.our_mode(), spin && rings.both_have_heavy_fences());
            peer.swept_traffic = rings.traffic();
        }
        if kept < polling.hot.len() {
            self.request_wakeups(&self.polling.hot[kept..]);
        }
        for at in (kept..self.polling.hot.len()).rev() {
            let index = self.polling.hot.swap_remove(at) as usize;
            let peer = &mut self.peers[index];
            (peer.hot, peer.out_of_sight) = (false, !peer.has_our_board);
            if peer.has_work() {
                self.heat(index);
            }
        }
    }
}

/// Tells the sink if a blocked ring has room again, and returns whether it has.
#[cold]
#[inline(never)]
fn offer_room(peer: &mut Peer, sink: &mut (impl FrameSink + ?Sized)) -> bool {
    let room = peer.has_room_again();
    if room {
        peer.blocked = None;
        sink.writable(peer.token);
    }
    room
}
