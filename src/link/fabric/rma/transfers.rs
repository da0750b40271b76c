//! The reads and writes that a provider has under way. Each transfer is a batch of them, one for each piece.
#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use slab::Slab;

use super::regions::{RmaMemory, RmaPages};
use crate::error::RmaFault;
use crate::link::fabric::packets::channels::{ChannelState, Channels, Extras, RETRY, cause_of};
use crate::link::fabric::packets::format::ChannelId;
use crate::link::fabric::raw::{Code, FiAddr, FiResult, Local, NO_PEER, OpContext, Remote};
use crate::link::{Sink, Sleep, Transfer, TransferStatus};
use crate::memory::{Direction, Extents};

/// Marks a context's label as a piece's, and not a packet buffer's.
const LABEL: u32 = 1 << 31;
/// The most bytes in a batch, so that a slow link still shows progress. A channel starts no more while it has this many.
const MAX_BATCH: usize = 16 << 20;
/// The longest piece for software, which moves nothing else while it copies one.
const SOFTWARE_PIECE: usize = 1 << 20;
/// The pieces that a channel may have with an adapter, and with software, whose peer must queue an answer to each.
const WINDOW: usize = 256;
const SOFTWARE_WINDOW: usize = 64;
/// Past this many pieces in all, a channel may have only a few, so that stalled peers cannot starve the rest.
const CROWD: usize = 1024;
/// How long an adapter is given to finish or fail what it has begun. It needs nothing of the peer's program for either.
const LONGEST_SETTLING: Duration = Duration::from_secs(60);

struct StartedTransfer {
    id: ChannelId,
    peer: FiAddr,
    tag: u32,
    /// It is only the read of a pulse that comes before a read.
    is_precheck: bool,
    /// None once the provider can no longer touch it.
    local: Option<Arc<RmaMemory>>,
    remote_key: u64,
    unfinished: usize,
    outcome: Result<(), RmaFault>,
    /// The peer's [pulse](super::aliases), if that is still to be read.
    liveness_word: Option<Remote>,
}

struct RmaOp {
    batch: usize,
    /// The key and addresses that it writes. A read of a pulse has none.
    target: Option<(u64, Range<u64>)>,
}

/// What stays in place for the provider while it has a piece.
struct OpStorage {
    context: Box<OpContext>,
    liveness_word: Box<AtomicU64>,
}

/// What one channel has under way.
#[derive(Default)]
struct ChannelLoad {
    pieces: Vec<usize>,
    bytes: u64,
    batches: usize,
    /// Its channel has ended. psm3 never finishes what it has for a dead peer.
    is_abandoned: bool,
}

/// It must outlive the link's endpoints.
#[derive(Default)]
pub(crate) struct Transfers {
    batches: Slab<StartedTransfer>,
    pieces: Slab<RmaOp>,
    /// One for each place that `pieces` has ever had.
    fixtures: Vec<OpStorage>,
    lanes: HashMap<ChannelId, ChannelLoad>,
    /// The pieces in the lanes that are not abandoned.
    live_pieces: usize,
    /// The tag of each channel's latest read from an alias, and whether the pulse was there before it, once that is known.
    prechecks: HashMap<ChannelId, (u32, Option<bool>)>,
    /// Channels, and batches that await their pulse, for which the provider had no room.
    refused: Vec<ChannelId>,
    unchecked: Vec<usize>,
}

impl Transfers {
    /// Posts as many of the transfer's pieces as there is room for.
    pub(crate) fn start(
        &mut self,
        channels: &mut Channels,
        index: usize,
        local: Arc<RmaMemory>,
        transfer: &Transfer<'_>,
    ) -> TransferStatus {
        let flushed = channels.flush(index);
        let channel = &mut channels.table[index];
        let (ChannelState::Up, Some((endpoint, peer)), true) = (&channel.state, channel.route.clone(), flushed) else {
            channel.blocked = true;
            return TransferStatus::Later;
        };
        let (id, [base, key, pulse_base, pulse_key]) = (channel.id, transfer.words);
        let is_aliased = matches!(local.pages, RmaPages::Alias(_));
        let liveness_word = is_aliased.then_some(Remote { address: pulse_base, key: pulse_key, peer });
        let tag = transfer.tag;
        let new = StartedTransfer {
            id,
            peer,
            tag,
            is_precheck: false,
            local: None,
            remote_key: key,
            unfinished: 0,
            outcome: Ok(()),
            liveness_word,
        };
        // From a region that is gone, a read would bring scratch bytes.
        if is_aliased && transfer.direction == Direction::Read {
            let known = self.prechecks.get(&id).filter(|(its, _)| *its == tag).map(|&(_, is_alive)| is_alive);
            match known {
                Some(Some(true)) => {}
                Some(Some(false)) => return TransferStatus::Stale,
                _ => {
                    known.is_none().then(|| self.precheck(new, channels));
                    channels.table[index].blocked = true;
                    return TransferStatus::Later;
                }
            }
        }
        let (longest, window) = if is_aliased { (SOFTWARE_PIECE, SOFTWARE_WINDOW) } else { (MAX_BATCH, WINDOW) };
        let longest = longest.min(channels.buffers.domain().info().max_size());
        let (mut ours, mut theirs) = transfer.scattered.map_or_else(
            || {
                let len = transfer.len as u64;
                (Extents::one(transfer.local_offset as u64, len), Extents::one(transfer.remote_offset, len))
            },
            |(ours, theirs)| (ours.clone(), theirs.clone()),
        );
        let (batch, mut count, mut moved) = (self.batches.vacant_key(), 0, 0);
        let mut outcome = Ok(());
        let is_backed_up = self.lanes.get(&id).is_some_and(|lane| lane.bytes >= MAX_BATCH as u64);
        while ours.left() != 0 && moved < MAX_BATCH && !is_backed_up {
            let (from, to) = (ours.first(), theirs.first());
            let len = from.len.min(to.len).min(longest.min(MAX_BATCH - moved) as u64);
            assert!(transfer.local.is_usable() && transfer.local.contains(from.offset, len));
            let (target_key, at) = match transfer.direction {
                Direction::Write => (key, to.offset),
                Direction::Read => (transfer.local.key(), from.offset),
            };
            let target = (target_key, at..at.saturating_add(len));
            if !self.admits(id, &target, window, peer == NO_PEER) {
                break;
            }
            // A piece is a request, and then its bytes or an offer of them.
            if channels.psm3.as_mut().is_some_and(|psm3| !psm3.admits(peer, 0) || !psm3.admits(peer, len as usize)) {
                outcome = Err(Code::AGAIN);
                break;
            }
            let place = self.vacancy();
            let piece = Local {
                start: local.start().wrapping_add(from.offset as usize),
                len: len as usize,
                registration: Some(&local.registration),
                context: &self.fixtures[place].context,
            };
            let remote = Remote { address: base.wrapping_add(to.offset), key, peer };
            // SAFETY: the range is within the exposure, which the batch holds until its completions or the endpoint's
            // closing. Fixtures are never freed before that.
            outcome = channels.budget.charge(|| unsafe { endpoint.transfer(transfer.direction, piece, remote) });
            if outcome.is_err() {
                break;
            }
            self.pieces.insert(RmaOp { batch, target: Some(target) });
            let lane = self.lanes.entry(id).or_default();
            lane.pieces.push(place);
            lane.bytes += len;
            self.live_pieces += 1;
            ours.advance(len);
            theirs.advance(len);
            (count, moved) = (count + 1, moved + len as usize);
        }
        match outcome {
            Err(Code::AGAIN) if count == 0 && !self.refused.contains(&id) => self.refused.push(id),
            Ok(()) | Err(Code::AGAIN) => {}
            Err(code) => channels.fail(id, cause_of(code, "start an RMA")),
        }
        if count == 0 {
            channels.table[index].blocked = true;
            return TransferStatus::Later;
        }
        self.add(StartedTransfer { local: Some(local), unfinished: count, ..new });
        TransferStatus::Started(moved)
    }

    fn add(&mut self, batch: StartedTransfer) -> usize {
        self.lanes.entry(batch.id).or_default().batches += 1;
        self.batches.insert(batch)
    }

    fn precheck(&mut self, batch: StartedTransfer, channels: &mut Channels) {
        self.prechecks.insert(batch.id, (batch.tag, None));
        let at = self.add(StartedTransfer { is_precheck: true, ..batch });
        if !self.read_pulse(at, channels) {
            self.unchecked.push(at);
        }
    }

    /// Whether a channel may post another piece. Unless the provider keeps their order, pieces with a byte of their
    /// targets in common go one after the other.
    fn admits(&self, id: ChannelId, (key, range): &(u64, Range<u64>), window: usize, keeps_order: bool) -> bool {
        let Some(lane) = self.lanes.get(&id) else { return true };
        let overlaps = |&place: &usize| {
            let target = self.pieces[place].target.as_ref();
            target.is_some_and(|(its, other)| its == key && other.start < range.end && range.start < other.end)
        };
        let window = if self.live_pieces < CROWD { window } else { 4 };
        lane.pieces.len() < window && (keeps_order || !lane.pieces.iter().any(overlaps))
    }

    /// The place of the next piece.
    fn vacancy(&mut self) -> usize {
        let place = self.pieces.vacant_key();
        if place == self.fixtures.len() {
            self.fixtures
                .push(OpStorage { context: OpContext::new(LABEL | place as u32), liveness_word: Box::default() });
        }
        place
    }

    /// Reads a batch's pulse, now or later, if that is still to be done. Returns whether it is.
    fn read_pulse(&mut self, at: usize, channels: &mut Channels) -> bool {
        let place = self.vacancy();
        let (batch, fixture) = (&mut self.batches[at], &self.fixtures[place]);
        let Some(liveness_word) = batch.liveness_word.filter(|_| batch.outcome.is_ok()) else { return false };
        let is_up = channels.find(batch.id).is_some_and(|channel| channel.state == ChannelState::Up);
        let word = Local {
            start: fixture.liveness_word.as_ptr().cast(),
            len: 8,
            registration: None,
            context: &fixture.context,
        };
        fixture.liveness_word.store(0, Ordering::Relaxed);
        let endpoint = channels.buffers.receiver();
        // SAFETY: fixtures are never freed while the endpoint is open.
        let read = || unsafe { endpoint.transfer(Direction::Read, word, liveness_word) };
        match if is_up { channels.budget.charge(read) } else { Err(Code(libc::ENOTCONN)) } {
            Ok(()) => {
                (batch.liveness_word, batch.unfinished) = (None, 1);
                self.pieces.insert(RmaOp { batch: at, target: None });
            }
            Err(Code::AGAIN) => self.unchecked.push(at),
            Err(code) => {
                batch.outcome = Err(RmaFault::Transfer);
                channels.fail(batch.id, cause_of(code, "check an RMA"));
            }
        }
        batch.outcome.is_ok()
    }

    /// Goes on with a batch that has no piece with the provider.
    fn conclude(&mut self, at: usize, channels: &mut Channels, sink: &mut dyn Sink) {
        self.batches[at].local = None;
        if self.read_pulse(at, channels) {
            return;
        }
        let StartedTransfer { id, tag, is_precheck, outcome, .. } = self.batches.remove(at);
        if let Some(lane) = self.lanes.get_mut(&id) {
            lane.batches -= 1;
            if lane.batches == 0 {
                self.lanes.remove(&id);
            }
        }
        if is_precheck {
            let precheck = self.prechecks.get_mut(&id).filter(|(its, _)| *its == tag);
            precheck.into_iter().for_each(|(_, is_alive)| *is_alive = Some(outcome.is_ok()));
        } else if let Some(channel) = channels.find(id).filter(|channel| channel.state != ChannelState::Ended) {
            sink.transferred(channel.token, tag, outcome);
        }
    }

    /// Whether a channel has anything under way, with this key of its peer's or with any.
    pub(crate) fn is_busy(&self, id: ChannelId, key: Option<u64>) -> bool {
        let uses = |key| self.batches.iter().any(|(_, batch)| batch.id == id && batch.remote_key == key);
        self.lanes.contains_key(&id) && key.is_none_or(uses)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.lanes.values().all(|lane| lane.is_abandoned)
    }

    pub(crate) fn peers(&self) -> impl Iterator<Item = FiAddr> {
        self.batches.iter().map(|(_, batch)| batch.peer)
    }

    /// The channels whose transfers use an exposure.
    pub(crate) fn users(&self, exposure: &Arc<RmaMemory>) -> Vec<ChannelId> {
        let batches = self.batches.iter().take_while(|_| Arc::strong_count(exposure) > 1);
        batches.filter(|(_, batch)| batch.uses(exposure)).map(|(_, batch)| batch.id).collect()
    }

    /// Notes that a channel has ended. Returns whether it has anything under way.
    pub(crate) fn abandon(&mut self, id: ChannelId) -> bool {
        self.prechecks.remove(&id);
        let Some(lane) = self.lanes.get_mut(&id) else { return false };
        self.live_pieces -= if std::mem::replace(&mut lane.is_abandoned, true) { 0 } else { lane.pieces.len() };
        true
    }

    /// Notes that a channel's own endpoint is closed, so that its transfers touch no memory. Their completions may never
    /// come.
    pub(crate) fn cancel(&mut self, id: ChannelId, channels: &mut Channels) {
        self.abandon(id);
        let Some(lane) = self.lanes.remove(&id) else { return };
        channels.budget.refund(lane.pieces.len());
        self.batches.iter_mut().filter(|(_, batch)| batch.id == id).for_each(|(_, batch)| batch.local = None);
    }

    /// Waits until the adapter has finished with an exposure. On an endpoint that all peers share, nothing can cut that
    /// short. The completions are kept for the next poll.
    pub(crate) fn settle(&mut self, exposure: &Arc<RmaMemory>, channels: &mut Channels) {
        if Arc::strong_count(exposure) == 1 {
            return;
        }
        let pieces = self.pieces.iter().filter(|(_, piece)| self.batches[piece.batch].uses(exposure));
        let mut awaited: HashSet<_> = pieces.map(|(place, _)| LABEL | place as u32).collect();
        let deadline = Instant::now() + LONGEST_SETTLING;
        while !awaited.is_empty() {
            if Instant::now() > deadline {
                tracing::error!("the adapter neither finishes nor fails an RMA, and may still be using its region");
                break;
            }
            channels.buffers.save_completions();
            channels.buffers.completions().saved_labels().for_each(|label| _ = awaited.remove(&label));
        }
        self.batches.iter_mut().filter(|(_, batch)| batch.uses(exposure)).for_each(|(_, batch)| batch.local = None);
    }

    /// Tries again what the provider refused.
    pub(crate) fn on_tick(&mut self, channels: &mut Channels, sink: &mut dyn Sink) -> bool {
        let unchecked = std::mem::take(&mut self.unchecked);
        let before = unchecked.len();
        unchecked.into_iter().for_each(|batch| self.conclude(batch, channels, sink));
        let mut any = self.unchecked.len() < before;
        for id in self.refused.drain(..) {
            any |= channels.find(id).is_some_and(|channel| channel.unblock(sink));
        }
        any
    }

    pub(crate) fn arm(&self) -> Sleep {
        if self.refused.is_empty() && self.unchecked.is_empty() { Sleep::UntilSignalled } else { Sleep::For(RETRY) }
    }
}

impl StartedTransfer {
    fn uses(&self, exposure: &Arc<RmaMemory>) -> bool {
        self.local.as_ref().is_some_and(|local| Arc::ptr_eq(local, exposure))
    }
}

impl Extras for Transfers {
    fn finished(&mut self, label: u32, outcome: FiResult, channels: &mut Channels, sink: &mut dyn Sink) {
        let place = (label & !LABEL) as usize;
        let Some(RmaOp { batch: at, target }) = self.pieces.try_remove(place) else { return };
        let batch = &mut self.batches[at];
        let id = batch.id;
        if let Some(lane) = self.lanes.get_mut(&id) {
            if let Some(found) = lane.pieces.iter().position(|&other| other == place) {
                lane.pieces.swap_remove(found);
                self.live_pieces -= usize::from(!lane.is_abandoned);
            }
            lane.bytes -= target.as_ref().map_or(0, |(_, range)| range.end - range.start);
            channels.budget.refund(1);
        }
        // The range and the right were checked against the grant, so an adapter that refuses has lost the key. On a
        // connection it then takes no more work, and software fails only when its connection does.
        let has_connection = channels.find(id).is_some_and(|it| matches!(it.route, Some((_, NO_PEER)) | None));
        let is_aliased = batch.liveness_word.is_some() || target.is_none();
        let lost = outcome.err().filter(|code| has_connection || is_aliased || code.is_lost_peer());
        batch.outcome = batch.outcome.and(match outcome {
            Err(_) if lost.is_some() => Err(RmaFault::Transfer),
            Err(_) => Err(RmaFault::Handle),
            Ok(()) if target.is_none() && self.fixtures[place].liveness_word.load(Ordering::Acquire) == 0 => {
                Err(RmaFault::Handle)
            }
            Ok(()) => Ok(()),
        });
        batch.unfinished -= 1;
        if batch.unfinished == 0 {
            self.conclude(at, channels, sink);
        }
        match lost {
            Some(code) => channels.fail(id, cause_of(code, "finish an RMA")),
            None => _ = channels.find(id).map(|channel| channel.unblock(sink)),
        }
        if !self.refused.is_empty() {
            self.on_tick(channels, sink);
        }
    }
}
