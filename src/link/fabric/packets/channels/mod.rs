//! The channels of a link, from their opening to their end.

mod receiving;
mod sending;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use slab::Slab;

use crate::error::{Error, Result};
use crate::link::fabric::packets::budget::QueueBudget;
use crate::link::fabric::packets::buffers::{Buffers, PacketBuffer};
use crate::link::fabric::packets::format::ChannelId;
use crate::link::fabric::quirks::psm3_guard::Psm3Guard;
use crate::link::fabric::raw::{Code, FiAddr, FiEndpoint, FiResult};
use crate::link::{CloseCause, Sink, Sleep, Token};

/// How long a broken channel waits for a quiet moment, to be sure that all it received has been reported.
const LAST_FRAMES: Duration = Duration::from_secs(1);
/// How soon a packet that the provider refused is offered again.
pub(crate) const RETRY: Duration = Duration::from_millis(1);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ChannelState {
    Opening,
    Up,
    /// It sends no more, and will be reported closed.
    Broken(CloseCause, Instant),
    /// It has been reported closed.
    Ended,
}

/// One channel.
pub(crate) struct FabricChannel {
    pub(crate) id: ChannelId,
    pub(crate) peer_id: ChannelId,
    pub(crate) token: Token,
    pub(crate) state: ChannelState,
    pub(crate) route: Option<(FiEndpoint, FiAddr)>,
    /// Packets sent, and packets reported.
    pub(crate) sent: u64,
    pub(crate) received: u64,
    /// It refused something, and owes a call of `writable`.
    pub(crate) blocked: bool,
    /// The provider has refused the open packet.
    pub(crate) refused: bool,
    /// The packet being filled, and its length.
    open: Option<(PacketBuffer, usize)>,
    listed: bool,
    under_way: u32,
    /// The packets injected since the last that will be reported, and since the last that has been.
    injected: u32,
    unconfirmed: u32,
    early: BTreeMap<u64, Vec<u8>>,
    early_bytes: usize,
}

/// What only one kind of link understands.
pub(crate) trait Extras {
    /// A packet that names no channel of ours.
    fn stray(&mut self, _packet: &[u8]) {}
    /// An operation that used no packet buffer has finished.
    fn finished(&mut self, _label: u32, _outcome: FiResult, _streams: &mut Channels, _sink: &mut dyn Sink) {}
}

/// A link's channels and buffers.
pub(crate) struct Channels {
    // The channels' endpoints close before the buffers go.
    pub(crate) table: Slab<FabricChannel>,
    pub(crate) buffers: Buffers,
    pub(crate) budget: QueueBudget,
    /// What a packet must pass, on psm3.
    pub(crate) psm3: Option<Psm3Guard>,
    inject: usize,
    /// Channels that wait for any other's packet to finish, to have its buffer or its entry in the queue.
    starved: VecDeque<u32>,
    /// Channels that may have an open packet.
    held: Vec<u32>,
    /// Channels that may owe a call of `writable`.
    unblocked: Vec<u32>,
    broken: Vec<ChannelId>,
    /// The sum of the channels' `under_way`.
    under_way: usize,
    /// The provider has refused one of the held packets.
    has_refused: bool,
    /// A channel has sent or received a packet since this was cleared.
    pub(crate) had_traffic: bool,
    packets_read: usize,
    failed: bool,
}

impl Channels {
    pub(crate) fn new(buffers: Buffers, budget: QueueBudget) -> Self {
        Self {
            table: Slab::new(),
            inject: buffers.domain().info().inject_size(),
            buffers,
            budget,
            psm3: None,
            starved: VecDeque::new(),
            held: Vec::new(),
            unblocked: Vec::new(),
            broken: Vec::new(),
            under_way: 0,
            has_refused: false,
            had_traffic: false,
            packets_read: 0,
            failed: false,
        }
    }

    /// Adds a channel that is not up yet.
    pub(crate) fn add(&mut self, token: Token, route: Option<(FiEndpoint, FiAddr)>) -> Result<ChannelId> {
        let (index, mut random) = (self.table.vacant_key(), [0; 8]);
        if index >= ChannelId::MAX_CHANNELS {
            let reason = format!("an endpoint has at most {} connections", ChannelId::MAX_CHANNELS);
            return Err(Error::Exhausted { action: "open a connection".into(), reason });
        }
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())
            .map_err(|error| Error::os("name a connection", error))?;
        let id = ChannelId::new(index, u64::from_ne_bytes(random));
        self.table.insert(FabricChannel {
            id,
            peer_id: ChannelId::default(),
            token,
            state: ChannelState::Opening,
            route,
            sent: 0,
            received: 0,
            blocked: false,
            refused: false,
            open: None,
            listed: false,
            under_way: 0,
            injected: 0,
            unconfirmed: 0,
            early: BTreeMap::new(),
            early_bytes: 0,
        });
        self.budget.share_among(self.table.len());
        self.held.reserve(self.table.len());
        self.unblocked.reserve(self.table.len());
        Ok(id)
    }

    #[inline(always)]
    pub(crate) fn find(&mut self, id: ChannelId) -> Option<&mut FabricChannel> {
        self.table.get_mut(id.index() as usize).filter(|channel| channel.id == id)
    }

    /// Lets an opening channel send.
    pub(crate) fn bring_up(&mut self, id: ChannelId) {
        if let Some(channel) = self.find(id).filter(|channel| channel.state == ChannelState::Opening) {
            channel.state = ChannelState::Up;
            self.unblocked.push(id.index());
        }
    }

    /// Sends what a channel holds, if it can, and frees it.
    pub(crate) fn remove(&mut self, index: usize) -> FabricChannel {
        self.flush(index);
        let mut channel = self.table.remove(index);
        self.under_way -= channel.under_way as usize;
        self.budget.refund(channel.under_way as usize);
        self.budget.confirm_injected(channel.unconfirmed);
        self.budget.share_among(self.table.len());
        if let Some((buffer, _)) = channel.open.take() {
            self.buffers.release(buffer);
        }
        channel
    }

    /// Stops a channel's sends. [`take_broken`](Self::take_broken) gives it back to be ended.
    #[cold]
    pub(crate) fn fail(&mut self, id: ChannelId, cause: CloseCause) {
        if let Some(channel) =
            self.find(id).filter(|channel| matches!(channel.state, ChannelState::Opening | ChannelState::Up))
        {
            channel.state = ChannelState::Broken(cause, Instant::now());
            self.broken.push(id);
        }
    }

    #[cold]
    fn fail_with(&mut self, id: ChannelId, code: Code) {
        self.fail(id, cause_of(code, "send a packet"));
    }

    /// Whether any packet is held or unfinished.
    pub(crate) fn is_sending(&self) -> bool {
        !self.held.is_empty() || self.under_way > 0
    }

    pub(crate) fn holding(&self) -> usize {
        self.held.len()
    }

    pub(crate) fn has_broken(&self) -> bool {
        !self.broken.is_empty()
    }

    /// The broken channels that can have no more to report, given whether the queue was just found `quiet`, and that the
    /// caller does not hold back.
    pub(crate) fn take_broken(
        &mut self,
        quiet: bool,
        is_held: impl Fn(ChannelId) -> bool,
        now: Instant,
    ) -> Vec<(ChannelId, CloseCause)> {
        let mut due = Vec::new();
        for id in std::mem::take(&mut self.broken) {
            match self.find(id).map(|channel| channel.state.clone()) {
                Some(ChannelState::Broken(cause, since))
                    if !is_held(id) && (quiet || cause == CloseCause::Garbled || now > since + LAST_FRAMES) =>
                {
                    due.push((id, cause));
                }
                Some(ChannelState::Broken(..)) => self.broken.push(id),
                _ => {}
            }
        }
        due
    }

    /// Reports a channel closed, unless it has been.
    pub(crate) fn end(&mut self, id: ChannelId, cause: CloseCause, sink: &mut dyn Sink) {
        let Some(channel) = self.table.get_mut(id.index() as usize).filter(|channel| channel.id == id) else { return };
        channel.early.clear();
        match std::mem::replace(&mut channel.state, ChannelState::Ended) {
            ChannelState::Ended => {}
            ChannelState::Broken(first, _) => sink.closed(channel.token, first),
            ChannelState::Opening | ChannelState::Up => sink.closed(channel.token, cause),
        }
    }

    #[cold]
    pub(crate) fn give_up(&mut self, error: Error, sink: &mut dyn Sink) {
        if !std::mem::replace(&mut self.failed, true) {
            sink.failed(error);
        }
    }

    /// The channels' part of [`Link::on_tick`](crate::link::Link::on_tick).
    pub(crate) fn on_tick(&mut self, sink: &mut dyn Sink) -> bool {
        self.flush_all();
        self.buffers.replenish();
        if !self.budget.is_full() {
            self.unblocked.extend(self.starved.drain(..));
        }
        self.report_room(sink)
    }

    /// The channels' part of [`Link::arm`](crate::link::Link::arm). Without a descriptor, it is the caller who must
    /// come back.
    pub(crate) fn arm(&mut self) -> Sleep {
        self.flush_all();
        self.buffers.trim();
        let completions = self.buffers.completions();
        let waiting = completions.descriptor().is_some() && completions.arm().is_err();
        // Arming makes progress, so it may have begun more packets.
        let busy = self.buffers.replenish() || waiting || !self.unblocked.is_empty() || !self.broken.is_empty();
        match () {
            _ if self.failed => Sleep::UntilSignalled,
            _ if busy => Sleep::Busy,
            _ if self.held.is_empty() && self.starved.is_empty() => Sleep::UntilSignalled,
            _ => Sleep::For(RETRY),
        }
    }
}

impl FabricChannel {
    pub(crate) fn unblock(&mut self, sink: &mut dyn Sink) -> bool {
        let owed = self.state == ChannelState::Up && std::mem::take(&mut self.blocked);
        if owed {
            sink.writable(self.token);
        }
        owed
    }
}

/// Tells our own shortage from the loss of the peer.
pub(crate) fn cause_of(code: Code, action: &str) -> CloseCause {
    if code.is_shortage() { CloseCause::Local(code.during(action)) } else { CloseCause::Gone(code.to_string()) }
}
