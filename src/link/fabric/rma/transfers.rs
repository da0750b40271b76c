//! The reads and writes that a provider has under way. A transfer is one operation for each of its pieces.
//!
//! A transfer with an [alias](super::aliases) ends with a *check*, which reads the peer's liveness word. A read also begins
//! with one.
#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use slab::Slab;

use super::memory::RmaMemory;
use crate::error::RmaFault;
use crate::link::fabric::packets::{ChannelId, ChannelState, Channels};
use crate::link::fabric::raw::{Code, FiAddr, FiResult, Local, NO_PEER, OpContext, Remote};
use crate::link::{Sink, Transfer, TransferStatus};
use crate::memory::{Direction, Extents, Memory};

/// Marks a context's label as an RMA's, and not a packet buffer's.
const LABEL: u32 = 1 << 31;
/// The most bytes in a transfer. A channel starts no more while it has this many. More hide the progress of a slow link, and
/// fewer leave a fast one idle.
const MAX_BYTES: u64 = 16 << 20;
/// The longest piece for software, which moves nothing else while it copies one. Shorter ones cost operations.
const SOFTWARE_PIECE: u64 = 1 << 20;
/// The pieces that a channel may have with an adapter, and with software. More fill the queues, in software the peer's with
/// answers, and fewer slow scattered RMA.
const ADAPTER_PIECES: usize = 256;
const SOFTWARE_PIECES: usize = 64;
/// Past this many pieces in all, a channel may have only four. More let stalled peers starve the rest, and fewer slow a link
/// with many busy channels.
const LINK_PIECES: usize = 1024;
/// How long a closing link gives its adapter to finish or fail what it has begun, before the endpoint's closing cuts that
/// off. Longer holds up the close, and shorter leaves more to the provider's least tried path.
const ADAPTER_TIMEOUT: Duration = Duration::from_secs(60);

struct StartedTransfer {
    channel: ChannelId,
    peer: FiAddr,
    tag: u32,
    /// It is only the check that comes before a read.
    is_precheck: bool,
    /// None once the provider can no longer touch it.
    local: Option<Arc<RmaMemory>>,
    remote_key: u64,
    unfinished: usize,
    outcome: Result<(), RmaFault>,
    /// The peer's liveness word, if that is still to be read.
    liveness_word: Option<Remote>,
}

/// One read or write with the provider.
struct RmaOp {
    /// An index into [`Transfers::started`].
    transfer: usize,
    /// The key and addresses that it writes. A check has none.
    target: Option<(u64, Range<u64>)>,
}

/// What must stay in place while the provider has an operation.
struct OpStorage {
    context: Box<OpContext>,
    /// Where a check's word lands.
    word: Box<AtomicU64>,
}

/// What one channel has under way.
#[derive(Default)]
struct ChannelLoad {
    /// Indices into [`Transfers::ops`].
    pieces: Vec<usize>,
    bytes: u64,
    transfers: usize,
    /// The channel has ended. psm3 never finishes what it has for a dead peer.
    is_abandoned: bool,
}

/// It must outlive the link's endpoints.
#[derive(Default)]
pub(crate) struct Transfers {
    started: Slab<StartedTransfer>,
    ops: Slab<RmaOp>,
    /// One for each index that `ops` has ever had.
    storage: Vec<OpStorage>,
    loads: HashMap<ChannelId, ChannelLoad>,
    /// The pieces of the channels that are not abandoned.
    live_pieces: usize,
    /// The tag of each channel's latest read from an alias, and whether the check before it passed, once that is known.
    prechecks: HashMap<ChannelId, (u32, Option<bool>)>,
    /// The transfers for whose check the provider had no room.
    postponed: Vec<usize>,
}

impl Transfers {
    /// Posts as many of the transfer's pieces as there is room for.
    pub(super) fn start(
        &mut self,
        channels: &mut Channels,
        index: usize,
        local: Arc<RmaMemory>,
        transfer: &Transfer<'_>,
    ) -> TransferStatus {
        let is_flushed = channels.flush(index);
        let (channel, [_, key, word_address, word_key]) = (&channels.table[index], transfer.words);
        let (id, peer) = (channel.id, channel.peer);
        let mut new = StartedTransfer {
            channel: id,
            peer,
            tag: transfer.tag,
            is_precheck: false,
            local: None,
            remote_key: key,
            unfinished: 0,
            outcome: Ok(()),
            liveness_word: local.is_alias().then_some(Remote { address: word_address, key: word_key, peer }),
        };
        // From a region that is gone, a read would bring scratch bytes.
        let precheck = match local.is_alias() && transfer.direction == Direction::Read {
            true => self.prechecks.get(&id).filter(|(tag, _)| *tag == transfer.tag).map(|&(_, passed)| passed),
            false => Some(Some(true)),
        };
        match precheck {
            _ if !is_flushed || channel.state != ChannelState::Up || channel.endpoint.is_none() => {}
            None => self.start_precheck(new, channels),
            Some(None) => {}
            Some(Some(false)) => return TransferStatus::Stale,
            Some(Some(true)) => {
                let moved = self.post_pieces(channels, &mut new, &local, transfer);
                if new.unfinished > 0 {
                    self.add(StartedTransfer { local: Some(local), ..new });
                    return TransferStatus::Started(moved as usize);
                }
            }
        }
        channels.table[index].blocked = true;
        TransferStatus::Later
    }

    /// Counts the pieces in `new`, which must be the next to be [added](Self::add), and returns their bytes.
    fn post_pieces(
        &mut self,
        channels: &mut Channels,
        new: &mut StartedTransfer,
        local: &RmaMemory,
        transfer: &Transfer<'_>,
    ) -> u64 {
        let (id, peer, [base, key, ..]) = (new.channel, new.peer, transfer.words);
        if self.loads.get(&id).is_some_and(|load| load.bytes >= MAX_BYTES) {
            return 0;
        }
        let (longest, limit) =
            if local.is_alias() { (SOFTWARE_PIECE, SOFTWARE_PIECES) } else { (MAX_BYTES, ADAPTER_PIECES) };
        let longest = longest.min(channels.buffers.domain.info.max_size as u64);
        let whole = |offset| Extents::one(offset, transfer.len as u64);
        let (mut ours, mut theirs) = match transfer.scattered {
            Some((ours, theirs)) => (ours.clone(), theirs.clone()),
            None => (whole(transfer.local_offset as u64), whole(transfer.remote_offset)),
        };
        let mut moved = 0;
        while ours.left() != 0 && moved < MAX_BYTES {
            let (here, there) = (ours.first(), theirs.first());
            let len = here.len.min(there.len).min(longest).min(MAX_BYTES - moved);
            assert!(transfer.local.is_usable() && transfer.local.contains(here.offset, len));
            let target = match transfer.direction {
                Direction::Write => (key, there.offset..there.offset.saturating_add(len)),
                Direction::Read => (transfer.local.key(), here.offset..here.offset.saturating_add(len)),
            };
            if !self.admits(id, &target, limit, peer == NO_PEER) {
                break;
            }
            // To psm3 a piece is a request, and then its bytes or an offer of them.
            let is_admitted =
                channels.psm3.as_mut().is_none_or(|it| it.admits(peer, 0) && it.admits(peer, len as usize));
            let (op, start) = (self.next_op(), local.start().wrapping_add(here.offset as usize));
            let context = &self.storage[op].context;
            let piece = Local { start, len: len as usize, registration: Some(&local.registration), context };
            let remote = Remote { address: base.wrapping_add(there.offset), key, peer };
            // SAFETY: the range is within `local`, which the transfer holds until its completions or the endpoint's
            // closing. The storage is never freed before that.
            let outcome = is_admitted.then(|| unsafe { post(channels, id, transfer.direction, piece, remote) });
            if let Err(code) = outcome.unwrap_or(Err(Code::AGAIN)) {
                match code {
                    Code::AGAIN if new.unfinished > 0 => {}
                    Code::AGAIN => channels.retry_later(id),
                    code => channels.fail(id, code.close_cause("start an RMA")),
                }
                break;
            }
            self.ops.insert(RmaOp { transfer: self.started.vacant_key(), target: Some(target) });
            let load = self.loads.entry(id).or_default();
            load.pieces.push(op);
            load.bytes += len;
            self.live_pieces += 1;
            ours.advance(len);
            theirs.advance(len);
            new.unfinished += 1;
            moved += len;
        }
        moved
    }

    fn add(&mut self, transfer: StartedTransfer) -> usize {
        self.loads.entry(transfer.channel).or_default().transfers += 1;
        self.started.insert(transfer)
    }

    fn start_precheck(&mut self, transfer: StartedTransfer, channels: &mut Channels) {
        self.prechecks.insert(transfer.channel, (transfer.tag, None));
        let at = self.add(StartedTransfer { is_precheck: true, ..transfer });
        if !self.check(at, channels) {
            self.postponed.push(at);
        }
    }

    /// Whether a channel may post another piece. Unless the provider keeps their order, pieces with a byte of their
    /// targets in common go one after the other.
    fn admits(&self, id: ChannelId, (key, range): &(u64, Range<u64>), limit: usize, keeps_order: bool) -> bool {
        let Some(load) = self.loads.get(&id) else { return true };
        let mut targets = load.pieces.iter().filter_map(|&op| self.ops[op].target.as_ref());
        let overlaps =
            |(its, other): &(u64, Range<u64>)| its == key && other.start < range.end && range.start < other.end;
        let limit = if self.live_pieces < LINK_PIECES { limit } else { 4 };
        load.pieces.len() < limit && (keeps_order || !targets.any(overlaps))
    }

    /// The index that the next operation will have, for which there is now storage.
    fn next_op(&mut self) -> usize {
        let op = self.ops.vacant_key();
        if op == self.storage.len() {
            self.storage.push(OpStorage { context: OpContext::new(LABEL | op as u32), word: Box::default() });
        }
        op
    }

    /// Reads the peer's liveness word, now or later, if a transfer still needs that. Returns whether it will be read.
    fn check(&mut self, at: usize, channels: &mut Channels) -> bool {
        let op = self.next_op();
        let (transfer, OpStorage { context, word }) = (&mut self.started[at], &self.storage[op]);
        let Some(remote) = transfer.liveness_word.filter(|_| transfer.outcome.is_ok()) else { return false };
        word.store(0, Ordering::Relaxed);
        let local = Local { start: word.as_ptr().cast(), len: 8, registration: None, context };
        // SAFETY: the storage is never freed while the endpoint is open.
        match unsafe { post(channels, transfer.channel, Direction::Read, local, remote) } {
            Ok(()) => {
                transfer.liveness_word = None;
                transfer.unfinished = 1;
                self.ops.insert(RmaOp { transfer: at, target: None });
            }
            Err(Code::AGAIN) => self.postponed.push(at),
            Err(code) => {
                transfer.outcome = Err(RmaFault::Transfer);
                channels.fail(transfer.channel, code.close_cause("check an RMA"));
            }
        }
        transfer.outcome.is_ok()
    }

    /// Takes the completion of the operation with this label.
    pub(crate) fn finished(&mut self, label: u32, outcome: FiResult, channels: &mut Channels, sink: &mut dyn Sink) {
        let op = (label & !LABEL) as usize;
        let Some(RmaOp { transfer: at, target }) = self.ops.try_remove(op) else { return };
        let transfer = &mut self.started[at];
        let id = transfer.channel;
        if let Some(load) = self.loads.get_mut(&id) {
            if let Some(found) = load.pieces.iter().position(|&other| other == op) {
                load.pieces.swap_remove(found);
                self.live_pieces -= usize::from(!load.is_abandoned);
            }
            load.bytes -= target.as_ref().map_or(0, |(_, range)| range.end - range.start);
            channels.budget.reported -= 1;
        }
        // The range and the right were checked against the grant, so an adapter that refuses the key has lost it. On a
        // connection any failure stops all its work, and software fails only when its connection does.
        let has_connection = channels.find(id).is_some_and(|channel| channel.peer == NO_PEER);
        let (is_check, is_alias) = (target.is_none(), transfer.liveness_word.is_some());
        let lost = outcome.err().filter(|code| has_connection || is_check || is_alias || code.is_lost_peer());
        transfer.outcome = transfer.outcome.and(match outcome {
            Err(Code::STALE_KEY) => Err(RmaFault::Handle),
            Err(_) => Err(RmaFault::Transfer),
            Ok(()) if is_check && self.storage[op].word.load(Ordering::Acquire) == 0 => Err(RmaFault::Handle),
            Ok(()) => Ok(()),
        });
        transfer.unfinished -= 1;
        if transfer.unfinished == 0 {
            self.conclude(at, channels, sink);
        }
        match lost {
            Some(code) => channels.fail(id, code.close_cause("finish an RMA")),
            None => _ = channels.find(id).map(|channel| channel.unblock(sink)),
        }
    }

    /// Checks or reports a transfer that has no operation with the provider.
    fn conclude(&mut self, at: usize, channels: &mut Channels, sink: &mut dyn Sink) {
        self.started[at].local = None;
        if self.check(at, channels) {
            return;
        }
        let StartedTransfer { channel: id, tag, is_precheck, outcome, .. } = self.started.remove(at);
        if let Some(load) = self.loads.get_mut(&id) {
            load.transfers -= 1;
            if load.transfers == 0 {
                self.loads.remove(&id);
            }
        }
        if is_precheck {
            if let Some((_, passed)) = self.prechecks.get_mut(&id).filter(|(its, _)| *its == tag) {
                *passed = Some(outcome.is_ok());
            }
        } else if let Some(channel) = channels.find(id).filter(|channel| channel.state != ChannelState::Ended) {
            sink.transferred(channel.token, tag, outcome);
        }
    }

    pub(crate) fn has_postponed_checks(&self) -> bool {
        !self.postponed.is_empty()
    }

    /// Tries the postponed checks again. Returns whether any is no longer postponed.
    pub(crate) fn retry_checks(&mut self, channels: &mut Channels, sink: &mut dyn Sink) -> bool {
        let before = self.postponed.len();
        for at in std::mem::take(&mut self.postponed) {
            self.conclude(at, channels, sink);
        }
        self.postponed.len() < before
    }

    /// Whether a channel has anything under way, with this key of its peer's or with any.
    pub(crate) fn is_busy(&self, id: ChannelId, key: Option<u64>) -> bool {
        let uses = |key| self.started.iter().any(|(_, transfer)| transfer.channel == id && transfer.remote_key == key);
        self.loads.contains_key(&id) && key.is_none_or(uses)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.loads.values().all(|load| load.is_abandoned)
    }

    pub(crate) fn peers(&self) -> impl Iterator<Item = FiAddr> {
        self.started.iter().map(|(_, transfer)| transfer.peer)
    }

    /// The channels whose transfers use `memory`.
    pub(crate) fn users(&self, memory: &Arc<RmaMemory>) -> Vec<ChannelId> {
        let started = self.started.iter().take_while(|_| Arc::strong_count(memory) > 1);
        started.filter(|(_, transfer)| transfer.uses(memory)).map(|(_, transfer)| transfer.channel).collect()
    }

    /// Notes that a channel has ended. Returns whether it has anything under way.
    pub(super) fn abandon(&mut self, id: ChannelId) -> bool {
        self.prechecks.remove(&id);
        let Some(load) = self.loads.get_mut(&id) else { return false };
        self.live_pieces -= if std::mem::replace(&mut load.is_abandoned, true) { 0 } else { load.pieces.len() };
        true
    }

    /// Notes that a channel's own endpoint is closed, so that its transfers touch no memory. Their completions may never
    /// come.
    pub(crate) fn cancel(&mut self, id: ChannelId, channels: &mut Channels) {
        self.abandon(id);
        let Some(load) = self.loads.remove(&id) else { return };
        channels.budget.reported -= load.pieces.len();
        self.started.iter_mut().filter(|(_, it)| it.channel == id).for_each(|(_, transfer)| transfer.local = None);
    }

    /// Whether an adapter may still touch a region for one of our transfers.
    pub(crate) fn is_using(&self, memory: &Memory) -> bool {
        self.started.iter().any(|(_, it)| it.local.as_ref().is_some_and(|local| local.is_own_pages_of(memory)))
    }

    /// Waits for the adapter, and lets go of every region that it had. The endpoint must close next, before any region's
    /// owner hears of this.
    pub(super) fn wind_up(&mut self, channels: &mut Channels) {
        let is_pinned = |transfer: &StartedTransfer| transfer.local.as_ref().is_some_and(|local| !local.is_alias());
        let ops = self.ops.iter().filter(|(_, op)| is_pinned(&self.started[op.transfer]));
        let mut awaited: HashSet<_> = ops.map(|(op, _)| LABEL | op as u32).collect();
        let deadline = Instant::now() + ADAPTER_TIMEOUT;
        while !awaited.is_empty() {
            if !channels.buffers.completions.save() || Instant::now() > deadline {
                tracing::error!("the adapter neither finishes nor fails an RMA, so its endpoint is closed under it");
                break;
            }
            channels.buffers.completions.saved_labels().for_each(|label| _ = awaited.remove(&label));
            std::thread::yield_now();
        }
        self.started.iter_mut().filter(|(_, it)| is_pinned(it)).for_each(|(_, transfer)| transfer.local = None);
    }
}

impl StartedTransfer {
    fn uses(&self, memory: &Arc<RmaMemory>) -> bool {
        self.local.as_ref().is_some_and(|local| Arc::ptr_eq(local, memory))
    }
}

/// Starts a read or write on a channel, if it is up and the completion queue has room.
///
/// # Safety
/// See [`Local`].
unsafe fn post(channels: &mut Channels, id: ChannelId, direction: Direction, local: Local, remote: Remote) -> FiResult {
    let is_full = channels.budget.is_full();
    let channel = channels.find(id).filter(|channel| channel.state == ChannelState::Up);
    let endpoint = channel.and_then(|channel| channel.endpoint.as_ref()).ok_or(Code(libc::ENOTCONN))?;
    if is_full {
        return Err(Code::AGAIN);
    }
    // SAFETY: the caller's promise.
    unsafe { endpoint.transfer(direction, local, remote) }.map(|()| channels.budget.reported += 1)
}
