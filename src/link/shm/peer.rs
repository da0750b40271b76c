//! One channel of the link: its rings, its socket, and what we know of the process at its other end.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::doorbell;
use super::peer_memory::PeerMemory;
use super::pulling::Puller;
use super::ready_bitmap::ReadyBitmap;
use super::referring::Referrer;
use super::ring::{Garbled, LARGEST, NotAFrame, RING_CHUNK, Rings};
use super::socket::{self, note};
use super::spill::SPILL_LEN;
use super::trials::{TrialStep, Trials};
use crate::link::{
    Capabilities, CloseCause, DirectRma, FrameSink, Grant, Header, NextData, RmaSizes, Sink, Token, ZeroCopyBody,
};
use crate::memory::{ArenaSegment, Memory, Span};
use crate::origin::Origin;
use crate::os::forks::PrivateSocket;
use crate::uri::Transport;

/// The work of reading is budgeted in bytes, and a record *costs* this much on top of its length. A larger figure ends
/// a poll after fewer small records, and a smaller one after fewer long ones.
pub(super) const RECORD_COST: usize = 1024;
/// What one poll takes from a ring, and about what it takes from all. With more, messages leave the cache before the
/// program takes them. With less, the fixed cost of a poll is shared by fewer.
pub(super) const BATCH: usize = 96 * RECORD_COST;

/// The ends of a piece go through the cache in any case, which costs a shorter piece than this more than the rest saves.
const SHORTEST_BYPASS: usize = 2 << 10;
/// A longer wait for room means that one end was not running, as when the two share a core. A shorter limit would mistake
/// a pull for that, and a longer one would miss the turns of two ends that poll.
const LONG_WAIT: Duration = Duration::from_micros(80);

/// The fields of the hot path come first.
#[repr(C)]
pub(super) struct Peer {
    /// `None` until a client has sent them, and again once the channel has ended.
    pub(super) rings: Option<Rings>,
    pub(super) token: Token,
    /// Its ring is polled directly.
    pub(super) hot: bool,
    /// Its ring is cold and it lacks our ready bitmap, so only the socket would tell us of its next record.
    pub(super) socket_only: bool,
    /// A write was refused, and needs room up to this position.
    pub(super) blocked: Option<u64>,
    pub(super) notifier: Notifier,
    /// The rings' [traffic](Rings::traffic) at the last sweep, and at the last [trimming](super::trimming) pass.
    pub(super) swept_traffic: u64,
    pub(super) trimmed_traffic: u64,
    /// How many trimming passes in a row have found it idle.
    pub(super) idle_passes: u8,
    /// Its socket is connected and in the poller. The next four fields are set from then on.
    pub(super) is_watched: bool,
    pub(super) origin: Origin,
    pub(super) same_user: bool,
    pub(super) pid: i32,
    /// Tells of its death even while a child of it holds the socket. The channels to one process share it.
    pub(super) pidfd: Option<Arc<OwnedFd>>,
    pub(super) has_our_bitmap: bool,
    pub(super) memory: PeerMemory,
    pub(super) referrer: Referrer,
    pub(super) puller: Puller,
    /// When our latest wait for room began, and whether the latest that has ended was [long](LONG_WAIT).
    blocked_at: Option<Instant>,
    has_waited_long: bool,
    trials: Trials,
    is_end_reported: bool,
}

/// Tells a peer of news in a ring that the peer is not polling.
pub(super) struct Notifier {
    socket: PrivateSocket,
    /// The peer's ready bitmap, and our bit in it.
    pub(super) ready_bit: Option<(Arc<ReadyBitmap>, usize)>,
    /// The number of the last of the peer's sleeps that we ended, so that each costs one system call.
    ended_sleep: u64,
}

impl Notifier {
    /// Call this after writing a record or freeing room. While the peer spins on the ring, it is one load.
    #[inline(always)]
    pub(super) fn notify(&mut self, rings: &Rings) {
        if doorbell::may_have_to_tell(rings.their_mode()) {
            self.mark_and_wake(rings);
        }
    }

    #[cold]
    #[inline(never)]
    fn mark_and_wake(&mut self, rings: &Rings) {
        if !doorbell::must_tell(rings.their_mode()) {
            return;
        }
        let asleep = match &self.ready_bit {
            Some((bitmap, bit)) => {
                let sleep = bitmap.mark(*bit);
                sleep != 0 && sleep != std::mem::replace(&mut self.ended_sleep, sleep)
            }
            None => doorbell::claim_wakeup(rings.their_mode()),
        };
        if asleep {
            // If the socket is full, the peer has plenty to wake it. If it is closed, we hear of that anyway.
            let _ = socket::send(&self.socket, note::WAKE, None);
        }
    }
}

impl Peer {
    pub(super) fn new(socket: PrivateSocket, token: Token, rings: Option<Rings>) -> Self {
        Self {
            rings,
            token,
            hot: false,
            socket_only: false,
            blocked: None,
            notifier: Notifier { socket, ready_bit: None, ended_sleep: 0 },
            swept_traffic: u64::MAX,
            trimmed_traffic: 0,
            idle_passes: 0,
            is_watched: false,
            origin: Origin::Unknown,
            same_user: false,
            pid: 0,
            pidfd: None,
            has_our_bitmap: false,
            memory: PeerMemory::default(),
            referrer: Referrer::default(),
            puller: Puller::default(),
            blocked_at: None,
            has_waited_long: false,
            trials: Trials::default(),
            is_end_reported: false,
        }
    }

    pub(super) fn socket(&self) -> &PrivateSocket {
        &self.notifier.socket
    }

    pub(super) fn capabilities(&self) -> Capabilities {
        Capabilities {
            transport: Transport::Sm,
            chunk: RING_CHUNK,
            datagram: None,
            direct: Some(DirectRma {
                allocated: RmaSizes::ALL,
                // A direct read needs no answer from the peer. Below this range its checks cost more than that answer, and
                // above it the wait for the answer no longer matters.
                registered_reads: RmaSizes::whole(64 << 10, 8 << 20),
                registered_writes: RmaSizes::NONE,
            }),
            outlasts_close: true,
            origin: self.origin,
        }
    }

    /// See [`Shm::write_tiny`](super::Shm::write_tiny).
    #[inline(always)]
    pub(super) fn write_tiny(&mut self, header: Header, body: &[Span<'_>], taken: impl FnOnce()) -> bool {
        let Self { rings: Some(rings), notifier, socket_only: false, .. } = self else { return false };
        let written = rings.write_tiny(header, body);
        if written {
            taken();
            notifier.notify(rings);
        }
        written
    }

    /// Reports records until `budget` is spent, and returns what they cost.
    ///
    /// A budget of 0 is for an awaited reply. Looking for a second record in another cache line would delay the first by
    /// a cache miss, so this then stops after one. If the next header is in the same line, it goes on to a [`BATCH`].
    #[inline(always)]
    pub(super) fn receive(&mut self, sink: &mut (impl FrameSink + ?Sized), budget: usize) -> Result<usize, Garbled> {
        self.receive_frames(sink, budget).or_else(|(spent, next)| self.receive_references(sink, budget, spent, next))
    }

    /// Reports at least what had been sent when it began, unless `budget` is spent first. It does not follow a stream far.
    pub(super) fn drain(&mut self, sink: &mut dyn Sink, budget: usize) -> Result<usize, Garbled> {
        let Some(end) = self.rings.as_ref().map(Rings::end_of_unread) else { return Ok(0) };
        let (pull_end, mut spent) = (self.puller.pulled() + SPILL_LEN as u64, 0);
        while spent < budget && self.rings.as_ref().is_some_and(|rings| rings.has_record_before(end)) {
            match self.receive(sink, BATCH)? {
                0 => break,
                cost => spent += cost,
            }
            if self.puller.pulled() > pull_end {
                break;
            }
        }
        Ok(spent)
    }

    /// Goes on from a record that is not a frame, once records of the cost `spent` have been reported.
    #[cold]
    #[inline(never)]
    fn receive_references(
        &mut self,
        sink: &mut (impl FrameSink + ?Sized),
        budget: usize,
        mut spent: usize,
        mut next: NotAFrame,
    ) -> Result<usize, Garbled> {
        loop {
            let (NotAFrame::Reference, Some(rings)) = (next, &mut self.rings) else { return Err(Garbled) };
            let Some(len) = self.puller.take_reference(rings, (&self.memory, self.pid), (sink, self.token))? else {
                // The peer looks for this only at a tick. If its socket is full, it has plenty to wake it.
                let _ = socket::send(&self.notifier.socket, note::WAKE, None);
                return Ok(spent + RECORD_COST);
            };
            self.notifier.notify(rings);
            spent += RECORD_COST + len;
            let more;
            (more, next) = match (spent < budget).then(|| self.receive_frames(sink, budget - spent)) {
                None => return Ok(spent),
                Some(Ok(more)) => return Ok(spent + more),
                Some(Err(stop)) => stop,
            };
            spent += more;
        }
    }

    /// Like `receive`, but stops at a record that is not a frame, and then gives the cost so far with that.
    #[inline(always)]
    fn receive_frames(
        &mut self,
        sink: &mut (impl FrameSink + ?Sized),
        mut budget: usize,
    ) -> Result<usize, (usize, NotAFrame)> {
        let (Some(rings), Some(mut receiver)) = (&mut self.rings, sink.receiver(self.token)) else { return Ok(0) };
        let mut spent = 0;
        while let Some((header, body)) = rings.read().map_err(|next| (spent, next))? {
            spent += RECORD_COST + header.len();
            receiver(header, body);
            if rings.free_read() {
                self.notifier.notify(rings);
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

    /// A write needs room up to this position.
    pub(super) fn block_until(&mut self, end: u64) {
        self.blocked = Some(self.blocked.map_or(end, |other| other.min(end)));
        self.blocked_at.get_or_insert_with(Instant::now);
    }

    fn has_room_again(&mut self) -> bool {
        self.blocked.is_some_and(|end| self.rings.as_mut().is_some_and(|rings| rings.has_room_up_to(end)))
    }

    pub(super) fn has_work(&mut self) -> bool {
        self.has_record() || self.has_room_again()
    }

    /// Tells the sink if a blocked ring has room again, and returns whether it has.
    #[cold]
    #[inline(never)]
    pub(super) fn report_room(&mut self, sink: &mut (impl FrameSink + ?Sized)) -> bool {
        let has_room = self.has_room_again();
        if has_room {
            self.blocked = None;
            self.has_waited_long = self.blocked_at.take().is_some_and(|at| at.elapsed() > LONG_WAIT);
            sink.writable(self.token);
        }
        has_room
    }

    /// Reports the last frames and then the end, once, and unmaps the shared memory.
    pub(super) fn report_end(&mut self, cause: CloseCause, sink: &mut (impl FrameSink + ?Sized)) {
        // The largest ring, full of the smallest records, costs about half of this.
        let whole_ring = 2 * RECORD_COST * LARGEST / 16;
        let garbled = cause == CloseCause::Garbled || self.receive(sink, whole_ring).is_err();
        self.spill(None);
        self.referrer = Referrer::default();
        self.rings = None;
        self.notifier.ready_bit = None;
        if !std::mem::replace(&mut self.is_end_reported, true) {
            sink.closed(self.token, if garbled { CloseCause::Garbled } else { cause });
        }
    }

    /// The arena's file opens all our allocated regions, so another user gets no grant, but frames that we check.
    pub(super) fn grant(&mut self, memory: &Memory) -> Option<Grant> {
        self.same_user.then(|| self.memory.grant(&self.notifier.socket, memory))?
    }

    /// See [`PeerMemory::withdraw_file`].
    pub(super) fn withdraw_file(&mut self, segment: &ArenaSegment) {
        self.memory.withdraw_file(&self.notifier.socket, segment);
    }
}

/// Sending bulk data.
impl Peer {
    /// Copies a frame of [`RING_CHUNK`] bytes into the ring. `None` if the channel has ended.
    pub(super) fn write_chunk(&mut self, header: Header, body: &[Span<'_>]) -> Option<Result<(), u64>> {
        let rings = self.rings.as_mut()?;
        let written = match self.trials.step() {
            _ if RING_CHUNK / body.len() < SHORTEST_BYPASS => rings.write(header, body),
            Some(TrialStep::Ring(caching)) => {
                let start = Instant::now();
                let written = rings.write_record(header, body, caching);
                written.inspect(|()| self.trials.record(start.elapsed(), rings.their_pull_time()))
            }
            _ => rings.write_record(header, body, self.trials.caching()).inspect(|()| self.trials.count(RING_CHUNK)),
        };
        Some(written.inspect(|()| self.notifier.notify(rings)))
    }

    /// See [`Referrer::limit`].
    pub(super) fn reference_limit(&mut self, next: NextData<'_>) -> Option<usize> {
        let rings = self.rings.as_mut().filter(|_| self.same_user)?;
        self.referrer.limit(
            (rings, self.notifier.socket.as_fd(), &mut self.memory),
            next,
            &self.trials,
            self.has_waited_long,
        )
    }

    /// See [`Referrer::write`]. `None` if the channel has ended.
    pub(super) fn write_reference(&mut self, frame: Header, body: ZeroCopyBody<'_>) -> Option<Result<(), u64>> {
        let rings = self.rings.as_mut()?;
        Some(self.referrer.write(rings, &self.memory, frame, body).inspect(|()| {
            self.trials.count(frame.len());
            self.notifier.notify(rings);
        }))
    }

    /// Stops reading `memory`, or with `None` any memory.
    pub(super) fn spill(&mut self, memory: Option<&Memory>) {
        if let Some(rings) = &mut self.rings
            && self.referrer.spill(rings, memory)
        {
            self.notifier.notify(rings);
        }
    }

    /// Forgets the references that the peer has pulled, and spills the rest if it has handed one back.
    pub(super) fn review_references(&mut self) {
        if self.rings.as_mut().is_some_and(|rings| self.referrer.note_refusal(rings)) {
            self.spill(None);
        }
    }
}
