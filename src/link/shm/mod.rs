//! The built-in same-host link: for each channel, a pair of rings in shared memory and a Unix socket.
//!
//! [`Shm`] joins the parts. `polling` holds the peers and moves their frames, `dialling` and `listener` open their
//! sockets, `control` watches those sockets, and `peer_memory` does direct RMA. Bulk data goes by `reference`, which
//! `referring` sends and `pulling` receives.

mod arena_views;
mod control;
mod dialling;
mod doorbell;
mod listener;
mod peer;
mod peer_memory;
mod polling;
mod pulling;
mod ready_bitmap;
mod ready_bits;
mod reference;
mod referring;
pub(crate) mod ring;
mod socket;
mod spill;
#[cfg(test)]
mod tests;
mod trials;
mod trimming;
mod weak_cache;

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use control::Control;
use dialling::LocalDialler;
pub(crate) use peer_memory::probe_process_copy;
use polling::PeerSet;
pub(super) use polling::REPLY_POLLS;
use ready_bitmap::ReadyBitmap;
use ring::RING_CHUNK;
use trimming::RingTrimmer;

use super::{
    Capabilities, Channel, FrameSink, Grant, Header, Link, NextData, PollHint, Sink, Sleep, Token, Transfer,
    TransferStatus, ZeroCopyBody,
};
use crate::error::{Error, Result};
use crate::memory::{Arena, Backing, Memory, Span};
use crate::uri::Address;

/// The most channels that have references out at once. A revocation may have to spill them all, so more makes that slower.
/// With fewer, bulk data to many peers more often goes through the rings.
const MAX_REFERRING: usize = 16;

pub(crate) struct Shm {
    peers: PeerSet,
    control: Control,
    dialler: LocalDialler,
    trimmer: RingTrimmer,
    arena: Arena,
    /// The channels that may have references out.
    referring: Vec<usize>,
}

impl Shm {
    /// A link that can dial, but does not listen yet.
    pub(super) fn new(max_send_size: usize, any_user: bool) -> Result<Self> {
        let failed = |error| Error::os("open an endpoint", error);
        let (bitmap, bitmap_file) = ReadyBitmap::create().map_err(failed)?;
        Ok(Self {
            peers: PeerSet::new(bitmap),
            control: Control::new(bitmap_file, any_user).map_err(failed)?,
            dialler: LocalDialler::new(max_send_size),
            trimmer: RingTrimmer::default(),
            arena: Arena::default(),
            referring: Vec::new(),
        })
    }

    /// See [`Control::listen`].
    pub(super) fn listen(&mut self, address: &Address) -> Result<Address> {
        self.control.listen(address)
    }

    /// See [`LocalDialler::dial_same_host`].
    pub(super) fn connect_same_host(
        &mut self,
        peer: &Address,
        token: Token,
    ) -> Result<(Channel, Capabilities), String> {
        self.dialler.dial_same_host(&mut self.peers, &mut self.control, peer, token)
    }

    pub(super) fn allocate(&mut self, len: usize) -> Result<Backing> {
        self.arena.allocate(len).map(Backing::Shared).map_err(|error| Error::os(format!("allocate {len} bytes"), error))
    }

    #[inline(always)]
    pub(super) fn has_hot_rings(&self) -> bool {
        self.peers.has_hot_rings()
    }

    pub(super) fn has_caught_up(&self) -> bool {
        self.peers.has_caught_up()
    }

    /// The fast path of `send`, which makes no function call. It writes a tiny record and calls `taken`, or declines
    /// and changes nothing.
    #[inline(always)]
    pub(super) fn write_tiny(
        &mut self,
        channel: Channel,
        header: Header,
        body: &[Span<'_>],
        taken: impl FnOnce(),
    ) -> bool {
        self.peers.table().get_mut(channel.index()).is_some_and(|peer| peer.write_tiny(header, body, taken))
    }

    /// See [`Links::poll`](super::Links::poll).
    #[inline(always)]
    pub(super) fn poll_rings(&mut self, sink: &mut (impl FrameSink + ?Sized), hint: PollHint) -> bool {
        let spent = self.peers.poll(sink, hint);
        self.finish_poll(sink, spent)
    }

    /// See [`Links::poll_briefly`](super::Links::poll_briefly).
    pub(super) fn poll_briefly(&mut self, sink: &mut impl FrameSink) -> bool {
        let spent = self.peers.poll_briefly(sink);
        self.finish_poll(sink, spent)
    }

    fn review_references(&mut self) {
        self.referring.retain(|&index| {
            let peer = self.peers.peer(index);
            peer.review_references();
            !peer.referrer.is_idle()
        });
    }

    /// Returns whether anything happened in a poll whose records cost `spent`.
    #[inline(always)]
    fn finish_poll(&mut self, sink: &mut (impl FrameSink + ?Sized), spent: usize) -> bool {
        if self.peers.has_ended_channels() {
            self.report_ends(sink);
            return true;
        }
        self.peers.count_poll(spent);
        spent != 0
    }

    /// Reports the channels that have ended, each after its last frames.
    #[cold]
    fn report_ends(&mut self, sink: &mut (impl FrameSink + ?Sized)) {
        while let Some((index, cause)) = self.peers.next_ended() {
            self.dialler.cancel(index);
            self.control.unwatch(&mut self.peers, index);
            self.peers.peer(index).report_end(cause, sink);
        }
    }
}

impl Link for Shm {
    fn connect(&mut self, peer: &Address, token: Token, _timeout: Duration) -> Result<(Channel, Capabilities)> {
        self.dialler.dial(&mut self.peers, &mut self.control, peer, token)
    }

    #[inline(always)]
    fn send(&mut self, channel: Channel, header: Header, body: &[Span<'_>]) -> bool {
        self.peers.write(channel.index(), header, body)
    }

    fn longer_chunk(&mut self, channel: Channel, next: NextData<'_>) -> Option<usize> {
        let has_place = self.referring.len() < MAX_REFERRING || self.referring.contains(&channel.index());
        has_place.then(|| self.peers.peer(channel.index()).reference_limit(next))?
    }

    fn send_zero_copy(&mut self, channel: Channel, header: Header, body: ZeroCopyBody<'_>) -> bool {
        if header.len() < RING_CHUNK {
            return self.send(channel, header, body.parts);
        }
        if header.len() == RING_CHUNK {
            return self.peers.write_bulk(channel.index(), |peer| peer.write_chunk(header, body.parts));
        }
        if !self.referring.contains(&channel.index()) {
            self.referring.push(channel.index());
        }
        self.peers.write_bulk(channel.index(), |peer| peer.write_reference(header, body))
    }

    fn stop_sending_from(&mut self, memory: &Memory) {
        self.referring.iter().for_each(|&index| self.peers.peer(index).spill(Some(memory)));
    }

    fn stop_listening(&mut self) {
        self.control.stop_listening();
    }

    fn close(&mut self, channel: Channel) {
        self.peers.peer(channel.index()).spill(None);
        self.referring.retain(|&index| index != channel.index());
        self.dialler.cancel(channel.index());
        self.control.remove(&mut self.peers, channel.index());
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        self.poll_rings(sink, PollHint::Anything)
    }

    fn drain(&mut self, sink: &mut dyn Sink) {
        // A writer that lacks our ready bitmap announces its records on its socket, which only a tick reads.
        self.on_tick(sink, Instant::now(), true);
    }

    fn on_tick(&mut self, sink: &mut dyn Sink, now: Instant, signalled: bool) -> bool {
        // A new peer takes two rounds: one for its socket and one for its rings.
        let happened = signalled && self.control.handle_signals(&mut self.peers, sink);
        if happened {
            self.report_ends(sink);
            self.control.handle_signals(&mut self.peers, sink);
        }
        self.dialler.retry(&mut self.peers, &mut self.control, sink);
        self.control.on_tick(&mut self.peers, sink, now);
        self.review_references();
        self.trimmer.count_received(self.peers.sweep_if_due(now));
        self.trimmer.run(self.peers.table(), now);
        self.arena.reclaim(now);
        let spent = self.peers.drain(sink);
        self.trimmer.count_received(spent);
        happened || spent != 0
    }

    fn arm(&mut self) -> Sleep {
        self.review_references();
        self.trimmer.count_received(self.peers.received_since_sweep());
        if !self.peers.arm() {
            return Sleep::Busy;
        }
        let now = Instant::now();
        let times = [self.dialler.due(now), self.control.due(), self.trimmer.due(now), self.arena.reclaim(now)];
        let first = times.into_iter().flatten().min();
        first.map_or(Sleep::UntilSignalled, |due| Sleep::For(due.saturating_duration_since(now)))
    }

    fn descriptors(&self) -> Vec<RawFd> {
        vec![self.control.fd()]
    }

    fn register(&mut self, memory: &Arc<Memory>) -> Result<()> {
        if let Backing::Shared(segment) = memory.backing() {
            self.arena.note_registered(segment);
        }
        Ok(())
    }

    fn deregister(&mut self, memory: &Memory) {
        if let Backing::Shared(segment) = memory.backing()
            && self.arena.note_deregistered(segment)
        {
            self.peers.table().iter_mut().for_each(|(_, peer)| peer.withdraw_file(segment));
        }
    }

    fn grant(&mut self, channel: Channel, memory: &Memory) -> Option<Grant> {
        self.can_transfer(memory).then(|| self.peers.peer(channel.index()).grant(memory))?
    }

    fn can_transfer(&self, memory: &Memory) -> bool {
        memory.gpu().is_none() && !memory.is_joined()
    }

    fn transfer(&mut self, channel: Channel, transfer: Transfer<'_>) -> TransferStatus {
        // The arena's file was sent before the grant, so it is in the socket by now.
        if self.peers.peer(channel.index()).memory.lacks_arena(transfer.words) {
            self.control.read_socket(&mut self.peers, channel.index());
        }
        let peer = self.peers.peer(channel.index());
        if peer.same_user { peer.memory.transfer(peer.pid, &transfer) } else { TransferStatus::Unsupported }
    }

    fn forget_grant(&mut self, channel: Channel, words: [u64; 4]) {
        self.peers.peer(channel.index()).memory.forget_grant(words);
    }
}
