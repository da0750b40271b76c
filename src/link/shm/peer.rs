//! One channel of the link: its rings, its socket, and what we know of its peer.

use std::sync::Arc;

use super::doorbell;
use super::peer_memory::PeerMemory;
use super::ready_bitmap::ReadyBitmap;
use super::ring::{Garbled, Rings};
use super::socket::{UnixSocket, note};
use crate::link::{FrameSink, Token};
use crate::memory::ArenaSegment;

/// What a record counts for in a budget of bytes, on top of its length.
pub(super) const RECORD_COST: usize = 1024;
/// What one poll takes from a ring, and about what it takes from all.
pub(super) const BATCH: usize = 96 * RECORD_COST;

/// The fields of the hot path come first.
#[repr(C)]
pub(super) struct Peer {
    /// `None` until a newcomer has sent them, and again once the channel has ended.
    pub(super) rings: Option<Rings>,
    pub(super) token: Token,
    /// Its ring is polled directly.
    pub(super) hot: bool,
    /// Its ring is not polled, and its writer can tell us of a record only through the socket.
    pub(super) out_of_sight: bool,
    /// A refused write needs the ring to reach this far.
    pub(super) blocked: Option<u64>,
    pub(super) notifier: Notifier,
    /// The rings' traffic at the last sweep.
    pub(super) swept_traffic: u64,
    /// The same at the last [trimming](super::trimming) pass, and for how many passes that has not changed.
    pub(super) idle_passes: (u64, u8),
    pub(super) joined: bool,
    pub(super) end_reported: bool,
    pub(super) same_user: bool,
    pub(super) pid: i32,
    pub(super) watches_process: bool,
    /// How many files of our arena it has been sent, and the number of the last.
    pub(super) arena_files_sent: (u64, u64),
    pub(super) has_our_board: bool,
    pub(super) peer_memory: PeerMemory,
}

/// How we tell a peer of news in a ring that it is not looking at.
pub(super) struct Notifier {
    pub(super) socket: UnixSocket,
    /// Its board, and our place there.
    pub(super) board: Option<(Arc<ReadyBitmap>, usize)>,
    /// The last of its sleeps that we ended.
    ended_sleep: u64,
}

impl Notifier {
    /// Follows a write, or the freeing of room.
    #[inline(always)]
    pub(super) fn tell(&mut self, rings: &Rings) {
        if doorbell::may_have_to_tell(rings.their_mode()) {
            self.ring(rings);
        }
    }

    #[cold]
    #[inline(never)]
    fn ring(&mut self, rings: &Rings) {
        if !doorbell::must_tell(rings.their_mode()) {
            return;
        }
        let asleep = match &self.board {
            Some((board, place)) => {
                let sleep = board.mark(*place);
                sleep != 0 && sleep != std::mem::replace(&mut self.ended_sleep, sleep)
            }
            None => doorbell::claim_wakeup(rings.their_mode()),
        };
        if asleep {
            self.socket.wake_peer();
        }
    }
}

impl Peer {
    pub(super) fn new(socket: UnixSocket, token: Token, rings: Option<Rings>) -> Self {
        Self {
            rings,
            token,
            hot: false,
            out_of_sight: false,
            blocked: None,
            notifier: Notifier { socket, board: None, ended_sleep: 0 },
            swept_traffic: u64::MAX,
            idle_passes: (0, 0),
            joined: false,
            end_reported: false,
            same_user: false,
            pid: 0,
            watches_process: false,
            arena_files_sent: (0, 0),
            has_our_board: false,
            peer_memory: PeerMemory::default(),
        }
    }

    /// Reports records until `budget` is spent, and returns what they cost. With no budget it reports one, and goes on
    /// to a [`BATCH`] only if a second is in the same cache line: a look elsewhere would cost a miss before the first is
    /// delivered.
    #[inline(always)]
    pub(super) fn receive(
        &mut self,
        sink: &mut (impl FrameSink + ?Sized),
        mut budget: usize,
    ) -> Result<usize, Garbled> {
        let (Some(rings), Some(mut receiver)) = (&mut self.rings, sink.receiver(self.token)) else { return Ok(0) };
        let mut spent = 0;
        while let Some((header, body)) = rings.read()? {
            spent += RECORD_COST + header.len();
            receiver(header, body);
            if rings.free_read() {
                self.notifier.tell(rings);
            }
            if spent >= budget {
                if budget != 0 || rings.is_at_line_start() {
                    break;
                }
                budget = BATCH;
            }
        }
        Ok(spent)
    }

    #[inline(always)]
    pub(super) fn has_record(&self) -> bool {
        self.rings.as_ref().is_some_and(Rings::has_record)
    }

    #[inline(always)]
    pub(super) fn has_room_again(&mut self) -> bool {
        self.blocked.is_some_and(|end| self.rings.as_mut().is_some_and(|rings| rings.reaches(end)))
    }

    #[inline(always)]
    pub(super) fn has_work(&mut self) -> bool {
        self.has_record() || self.has_room_again()
    }

    /// Sends the file of one of our plots, unless that was the last sent. Returns how many were sent before it.
    pub(super) fn share_file_of(&mut self, segment: &ArenaSegment) -> Option<u64> {
        let ((number, file), (count, last)) = (segment.file(), self.arena_files_sent);
        if number != last {
            self.notifier.socket.send(note::ARENA, Some(file)).ok()?;
            self.arena_files_sent = (count + 1, number);
        }
        Some(self.arena_files_sent.0 - 1)
    }

    pub(super) fn is_idle_since_sweep(&self) -> bool {
        self.rings.as_ref().is_none_or(|rings| rings.traffic() == self.swept_traffic)
    }
}
