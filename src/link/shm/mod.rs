//! The built-in same-host link: for each connection, a pair of rings and a Unix socket.

mod control;
mod doorbell;
mod listeners;
mod peer;
mod peer_memory;
mod polling;
mod ready_bitmap;
mod ready_bits;
pub(crate) mod ring;
mod socket;
mod socket_file;
#[cfg(test)]
mod tests;
mod trimming;
mod weak_cache;

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use control::{Dial, Process, RETRY};
use listeners::Listener;
use peer::Peer;
use peer_memory::PeerArena;
pub(crate) use peer_memory::probe_process_copy;
pub(super) use polling::LOOKS;
use polling::{Polling, SWEEP};
use ready_bitmap::ReadyBitmap;
use trimming::RingTrimmer;
use weak_cache::SharedFiles;

use super::{
    Capabilities, Channel, CloseCause, DirectRma, Grant, Header, Link, PollHint, RmaSizes, Sink, Sleep, Token,
    Transfer, TransferStatus,
};
use crate::error::{Error, Result};
use crate::memory::{Arena, Backing, Memory, Span, Table};
use crate::origin::Origin;
use crate::os::poller::Poller;
use crate::uri::{Address, Transport};

const TRAITS: Capabilities = Capabilities {
    transport: Transport::Sm,
    chunk: 16 << 10,
    datagram: None,
    // Below this range, two copies through the ring cost less than the system calls. Above it the bytes are out of the
    // cache, and two cores that each copy beat the kernel's one.
    direct: Some(DirectRma { allocated: RmaSizes::ALL, registered: RmaSizes::whole(64 << 10, 8 << 20) }),
    outlasts_close: true,
    origin: Origin::Unknown,
};

pub(crate) struct Shm {
    peers: Table<Peer>,
    polling: Polling,
    board: ReadyBitmap,
    board_file: OwnedFd,
    /// The peers that are to get our board once they are trusted.
    awaiting_board: Vec<usize>,
    peer_boards: SharedFiles<ReadyBitmap>,
    peer_arenas: SharedFiles<PeerArena>,
    trimming: RingTrimmer,
    /// Channels that have ended, and whose end is not yet reported.
    doomed: Vec<(usize, CloseCause)>,
    swept_at: Option<Instant>,
    poller: Poller,
    listeners: Vec<Listener>,
    deaf_until: Option<Instant>,
    dials: VecDeque<Dial>,
    processes: HashMap<i32, Process>,
    arena: Arena,
    max_message: usize,
    any_user: bool,
}

impl Shm {
    /// A link that can dial, but does not listen yet.
    pub(super) fn new(max_message: usize, any_user: bool) -> Result<Self> {
        let failed = |error| Error::os("open an endpoint", error);
        let (board, board_file) = ReadyBitmap::create().map_err(failed)?;
        Ok(Self {
            peers: Table::default(),
            polling: Polling::default(),
            board,
            board_file,
            awaiting_board: Vec::new(),
            peer_boards: SharedFiles::default(),
            peer_arenas: SharedFiles::default(),
            trimming: RingTrimmer::default(),
            doomed: Vec::new(),
            swept_at: None,
            poller: Poller::new().map_err(failed)?,
            listeners: Vec::new(),
            deaf_until: None,
            dials: VecDeque::new(),
            processes: HashMap::new(),
            arena: Arena::default(),
            max_message,
            any_user,
        })
    }

    pub(super) fn allocate(&mut self, len: usize) -> Result<Backing> {
        self.arena.allocate(len).map(Backing::Shared).map_err(|error| Error::os(format!("allocate {len} bytes"), error))
    }

    /// A write was refused, or is likely to get an answer that would come only by the socket.
    #[cold]
    fn watch_after_write(&mut self, index: usize, written: Result<(), u64>) -> bool {
        if written == Err(ring::NEVER) {
            self.doomed.push((index, CloseCause::Garbled));
        } else if let Err(end) = written {
            let blocked = &mut self.peers[index].blocked;
            *blocked = Some(blocked.map_or(end, |other| other.min(end)));
        }
        self.heat(index);
        written.is_ok()
    }
}

impl Link for Shm {
    fn connect(&mut self, peer: &Address, token: Token, _timeout: Duration) -> Result<(Channel, Capabilities)> {
        self.dial(socket::name_of(peer), token).map(|index| self.channel(index))
    }

    #[inline(always)]
    fn send(&mut self, channel: Channel, header: Header, body: &[Span<'_>]) -> bool {
        let Some(Peer { rings: Some(rings), notifier, out_of_sight, .. }) = self.peers.get_mut(channel.index()) else {
            return false;
        };
        let written = rings.write(header, body);
        if written.is_ok() {
            notifier.tell(rings);
        }
        written.is_ok() && !*out_of_sight || self.watch_after_write(channel.index(), written)
    }

    fn close(&mut self, channel: Channel) {
        self.remove(channel.index());
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        self.poll_rings(sink, PollHint::Anything)
    }

    fn drain(&mut self, sink: &mut dyn Sink) {
        // A writer that lacks our board tells of its records by its socket.
        self.on_tick(sink, Instant::now(), true);
    }

    fn on_tick(&mut self, sink: &mut dyn Sink, now: Instant, signalled: bool) -> bool {
        let mut happened = false;
        // A newcomer takes two rounds: one for its socket and one for its rings.
        if signalled && self.take_signals(sink, now) {
            self.report_ends(sink);
            self.take_signals(sink, now);
            happened = true;
        }
        self.retry_dials(sink);
        self.share_board(sink);
        if self.deaf_until.is_some_and(|until| until <= now) {
            self.deaf_until = self.watch_listeners().err().map(|_| now + RETRY);
        }
        if self.swept_at.is_none_or(|at| now >= at + SWEEP) {
            self.swept_at = Some(now);
            self.sweep();
        }
        self.trimming.run(&mut self.peers, now);
        self.arena.reclaim(now);
        self.drain_rings(sink) | happened
    }

    fn arm(&mut self) -> Sleep {
        if !self.arm_rings() || !self.doomed.is_empty() {
            Sleep::Busy
        } else if !self.dials.is_empty() {
            Sleep::For(RETRY)
        } else if self.deaf_until.is_some() {
            Sleep::For(25 * RETRY)
        } else {
            let now = Instant::now();
            let due = self.trimming.due(now).into_iter().chain(self.arena.reclaim(now)).min();
            due.map_or(Sleep::UntilSignalled, |due| Sleep::For(due.saturating_duration_since(now)))
        }
    }

    fn descriptors(&self) -> Vec<RawFd> {
        vec![self.poller.as_fd().as_raw_fd()]
    }

    fn grant(&mut self, channel: Channel, memory: &Memory) -> Option<Grant> {
        // The arena's file opens all our allocated regions, so another user gets frames, which we check.
        let peer = Some(&mut self.peers[channel.index()]).filter(|peer| peer.same_user && memory.gpu().is_none())?;
        let Backing::Shared(segment) = memory.backing() else {
            return Some(Grant {
                words: peer_memory::process_words(memory),
                read_only: true,
                fetches: peer_memory::can_read(peer.pid),
            });
        };
        Some(Grant {
            words: peer_memory::mapped_words(peer.share_file_of(segment)?, segment, memory),
            read_only: false,
            fetches: false,
        })
    }

    fn describe_source(&mut self, _channel: Channel, memory: &Memory) -> Option<[u64; 4]> {
        self.can_transfer(memory).then(|| peer_memory::process_words(memory))
    }

    fn can_transfer(&self, memory: &Memory) -> bool {
        memory.gpu().is_none()
    }

    fn transfer(&mut self, channel: Channel, transfer: Transfer<'_>) -> TransferStatus {
        // The file was sent before the grant, so it is in the socket by now.
        if self.peers[channel.index()].peer_memory.lacks_arena(transfer.words) {
            self.read_socket(channel.index());
        }
        let peer = &mut self.peers[channel.index()];
        if peer.same_user { peer.peer_memory.transfer(peer.pid, &transfer) } else { TransferStatus::Unsupported }
    }

    fn forget_grant(&mut self, channel: Channel, words: [u64; 4]) {
        self.peers[channel.index()].peer_memory.forget_grant(words);
    }
}
