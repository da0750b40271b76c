//! Finding the rings that have records.
//!
//! A few *hot* rings are polled directly. The writers of the others mark our board, or ring the socket if they do not
//! have it. A ring turns hot when it is used and there is a place for it, or when records come in numbers, since a
//! mark costs its writer a cache miss. A sweep cools the rings that no longer earn their place.

use std::time::Duration;

use super::board::Words;
use super::marks::bits;
use super::peer::{Peer, RECORD_COST};
use super::{Shm, doorbell};
use crate::link::{Cause, Sink};

/// How often idle rings are cooled, and how long after a sleep writers may stop fencing.
pub(super) const SWEEP: Duration = Duration::from_millis(2);
/// This many rings may be hot however few records come at once.
const PLACES: usize = 8;
/// More are hot while a poll that finds anything finds this much.
const STREAM: usize = 4 * RECORD_COST;
/// What one poll takes from a ring, and about what it takes from all.
const BATCH: usize = 96 * RECORD_COST;
/// The same for a round that is to leave nothing behind, if it can.
pub(super) const DRAIN: usize = 8192 * RECORD_COST;
/// How many hot rings are looked at between two events that are both waiting already.
const GLANCE: usize = 16;

#[derive(Default)]
pub(super) struct Polling {
    hot: Vec<u32>,
    /// Where in `hot` the next poll starts.
    cursor: usize,
    /// Since the last sweep: the polls that found records, what those cost, and the leaves that had marks.
    fruitful_polls: usize,
    found: usize,
    last_found: usize,
    marked_leaves: u64,
    /// We have asked to be woken, and how often we have.
    armed: bool,
    sleeps: u64,
    slept_since_sweep: bool,
}

impl Shm {
    #[inline(always)]
    pub(in crate::link) fn has_hot_rings(&self) -> bool {
        !self.polling.hot.is_empty()
    }

    pub(in crate::link) fn has_caught_up(&self) -> bool {
        self.polling.last_found < BATCH
    }

    /// Whether a poll would find something. It is quicker than a poll, so a waiter spins on it.
    #[inline(always)]
    pub(in crate::link) fn has_news(&mut self) -> bool {
        self.polling.hot.iter().any(|&index| self.peers.get_mut(index as usize).is_some_and(Peer::has_work))
            || self.board.has_marks()
    }

    /// See [`Link::poll`](crate::link::Link::poll).
    #[inline(always)]
    pub(in crate::link) fn poll_rings(&mut self, sink: &mut (impl Sink + ?Sized)) -> bool {
        if self.polling.armed {
            self.disarm();
        }
        let (busy, count) = (sink.is_busy(), self.polling.hot.len());
        let mut spent = 0;
        for _ in 0..if busy { count.min(GLANCE) } else { count } {
            let at = if self.polling.cursor < count { self.polling.cursor } else { 0 };
            self.polling.cursor = at + 1;
            let index = self.polling.hot[at] as usize;
            let peer = &mut self.peers[index];
            if peer.blocked.is_some() {
                spent += offer_room(peer, sink);
            }
            let Some(rings) = peer.rings.as_mut().filter(|rings| rings.has_record()) else {
                peer.flowing = false;
                continue;
            };
            if busy && sink.has_backlog(peer.token) {
                continue;
            }
            // After a lone record, looking for another would cost a cache miss before the first is delivered.
            let flowing = std::mem::replace(&mut peer.flowing, true);
            if !flowing {
                rings.prepare_reply();
            }
            spent += self.receive(index, sink, if flowing { BATCH } else { 0 });
            if spent >= BATCH {
                break;
            }
        }
        if self.board.leaves_in_use() != 0 {
            spent += self.poll_board(sink, BATCH);
        }
        if !self.doomed.is_empty() {
            return self.report_ends(&mut *sink);
        }
        self.polling.fruitful_polls += usize::from(spent != 0);
        self.polling.found += spent;
        self.polling.last_found = spent;
        spent != 0
    }

    #[inline(always)]
    fn receive(&mut self, index: usize, sink: &mut (impl Sink + ?Sized), budget: usize) -> usize {
        self.peers[index].receive(sink, budget).unwrap_or_else(|_| self.doom(index, Cause::Garbled))
    }

    /// Notes that a channel has ended. Returns a cost of nothing.
    #[cold]
    fn doom(&mut self, index: usize, cause: Cause) -> usize {
        self.doomed.push((index, cause));
        0
    }

    /// Reads the marked rings. Those that it leaves records in turn hot, as their marks are gone.
    #[inline(never)]
    fn poll_board(&mut self, sink: &mut (impl Sink + ?Sized), budget: usize) -> usize {
        let mut spent = 0;
        for leaf in bits(self.board.leaves_in_use()) {
            if !self.board.is_marked(leaf) {
                continue;
            }
            self.polling.marked_leaves |= 1 << leaf;
            for place in self.board.take(leaf) {
                for index in (place..self.peers.capacity()).step_by(Words::PLACES) {
                    let Some(peer) = self.peers.get_mut(index).filter(|peer| !peer.hot) else { continue };
                    spent += if peer.blocked.is_some() { offer_room(peer, sink) } else { 0 };
                    if spent < budget {
                        spent += self.receive(index, sink, BATCH);
                    }
                    if spent >= STREAM || self.polling.hot.len() < PLACES {
                        self.heat(index);
                    }
                }
            }
        }
        spent
    }

    /// Reports what every ring holds, unless that is over [`DRAIN`]. Returns whether there was anything.
    pub(super) fn drain_rings(&mut self, sink: &mut dyn Sink) -> bool {
        let mut spent = self.poll_board(sink, DRAIN);
        for _ in 0..self.polling.hot.len() {
            if spent >= DRAIN {
                break;
            }
            let at = self.polling.cursor % self.polling.hot.len();
            self.polling.cursor = at + 1;
            spent += self.receive(self.polling.hot[at] as usize, sink, DRAIN);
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

    #[cold]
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
        let streaming = std::mem::take(&mut polling.found) >= STREAM * std::mem::take(&mut polling.fruitful_polls);
        let unused_leaves = board.leaves_in_use() & !std::mem::take(&mut polling.marked_leaves);
        if unused_leaves != 0 {
            board.retire(unused_leaves);
        }

        // Those that stay go to the front.
        let (crowded, mut kept) = (polling.hot.len() > PLACES, 0);
        for at in 0..polling.hot.len() {
            let peer = &peers[polling.hot[at] as usize];
            let stays = match (peer.is_idle_since_sweep(), peer.has_our_board) {
                (true, _) => !crowded && !peer.has_our_board,
                (false, true) => kept < PLACES || streaming,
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

/// Tells the sink if a blocked ring has room again, which then counts as a little work.
#[inline(never)]
fn offer_room(peer: &mut Peer, sink: &mut (impl Sink + ?Sized)) -> usize {
    let room = peer.has_room_again();
    if room {
        peer.blocked = None;
        sink.writable(peer.token);
    }
    room.into()
}
