//! The table of a link's channels, and their states from opening to end.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use slab::Slab;
use zerocopy::FromBytes;

use super::budget::QueueBudget;
use super::buffers::{Buffers, PacketBuffer};
use super::control::{ControlMessage, SenderName};
use super::format::{ChannelId, Prefix};
use super::receiving::PacketOrder;
use crate::error::{Error, Result};
use crate::link::fabric::quirks::Psm3Guard;
use crate::link::fabric::raw::{FiAddr, FiEndpoint, NO_PEER};
use crate::link::{CloseCause, Sink, Token};

/// How long a broken channel waits for an empty queue, to be sure that all it received has been reported. On a busy link,
/// longer delays the news of its end, and shorter risks its last frames.
const LAST_FRAMES: Duration = Duration::from_secs(1);

#[derive(Clone, Default, PartialEq)]
pub(crate) enum ChannelState {
    #[default]
    Opening,
    Up,
    /// It has sent nothing since that time, and will be reported closed.
    Broken(CloseCause, Instant),
    /// It has been reported closed.
    Ended,
}

/// One channel.
#[derive(Default)]
pub(crate) struct FabricChannel {
    pub(crate) id: ChannelId,
    pub(crate) peer_id: ChannelId,
    pub(crate) token: Token,
    pub(crate) state: ChannelState,
    /// What it sends on, once it has an address to send to: its own connection, or the link's one endpoint.
    pub(crate) endpoint: Option<FiEndpoint>,
    /// On a connection this is [`NO_PEER`].
    pub(crate) peer: FiAddr,
    /// How many packets it has sent.
    pub(crate) sent: u64,
    pub(crate) order: PacketOrder,
    /// It refused something, and owes a call of `writable`.
    pub(crate) blocked: bool,
    /// The provider has refused the open packet.
    pub(crate) refused: bool,
    /// The packet being filled, and its length.
    pub(super) open: Option<(PacketBuffer, usize)>,
    /// It is in [`Channels::held`].
    pub(super) is_held: bool,
    /// Its sends whose completions are still to come.
    pub(super) under_way: u32,
    /// The packets injected since the last send that will be reported, and since the last that has been.
    pub(super) injected: u32,
    pub(super) unconfirmed: u32,
}

impl FabricChannel {
    pub(crate) fn is_live(&self) -> bool {
        matches!(self.state, ChannelState::Opening | ChannelState::Up)
    }

    /// Calls `writable` if that is owed, and returns whether it was.
    pub(crate) fn unblock(&mut self, sink: &mut dyn Sink) -> bool {
        let owed = self.state == ChannelState::Up && std::mem::take(&mut self.blocked);
        if owed {
            sink.writable(self.token);
        }
        owed
    }
}

/// A link's channels and buffers. The lists hold indices into `table`.
pub(crate) struct Channels {
    // The channels' endpoints close before the buffers go.
    pub(crate) table: Slab<FabricChannel>,
    pub(crate) buffers: Buffers,
    pub(crate) budget: QueueBudget,
    pub(crate) psm3: Option<Psm3Guard>,
    /// The control messages that have arrived, if the link `takes_control`.
    pub(crate) control_inbox: Vec<(ControlMessage, SenderName)>,
    pub(crate) takes_control: bool,
    /// A channel has sent or received a packet since this was cleared.
    pub(crate) had_traffic: bool,
    /// Channels that may have an open packet.
    pub(super) held: Vec<usize>,
    /// The provider has refused one of the held packets.
    pub(super) has_refused: bool,
    /// Channels that wait for any other's packet to finish, to have its buffer or its entry in the queue.
    pub(super) starved: VecDeque<usize>,
    /// Channels that may owe a call of `writable`.
    pub(super) unblocked: Vec<usize>,
    pub(crate) broken: Vec<ChannelId>,
    /// Channels whose datagram or RMA the provider refused. Nothing tells when it has room, so they try again soon.
    pub(crate) to_retry: Vec<ChannelId>,
    /// The sum of the channels' `under_way`.
    pub(super) under_way: usize,
    pub(super) inject_size: usize,
}

impl Channels {
    /// `queue_entries` is the size of a completion queue that the provider would let overrun.
    pub(crate) fn new(buffers: Buffers, queue_entries: Option<usize>) -> Self {
        Self {
            table: Slab::new(),
            inject_size: buffers.domain.info.inject_size,
            buffers,
            budget: QueueBudget::new(queue_entries),
            psm3: None,
            control_inbox: Vec::new(),
            takes_control: false,
            had_traffic: false,
            held: Vec::new(),
            has_refused: false,
            starved: VecDeque::new(),
            unblocked: Vec::new(),
            broken: Vec::new(),
            to_retry: Vec::new(),
            under_way: 0,
        }
    }

    /// Adds a channel that is not up yet, and has no endpoint.
    pub(crate) fn add(&mut self, token: Token) -> Result<ChannelId> {
        if self.table.vacant_key() >= ChannelId::MAX_CHANNELS {
            let reason = format!("an endpoint has at most {} connections", ChannelId::MAX_CHANNELS);
            return Err(Error::Exhausted { action: "open a connection".into(), reason });
        }
        let id = ChannelId::new(self.table.vacant_key(), crate::os::random()?);
        self.table.insert(FabricChannel { id, token, peer: NO_PEER, ..Default::default() });
        self.budget.share_among(self.table.len());
        self.held.reserve(self.table.len());
        self.unblocked.reserve(self.table.len());
        Ok(id)
    }

    pub(crate) fn find(&mut self, id: ChannelId) -> Option<&mut FabricChannel> {
        self.table.get_mut(id.index()).filter(|channel| channel.id == id)
    }

    pub(crate) fn ids(&self) -> Vec<ChannelId> {
        self.table.iter().map(|(_, channel)| channel.id).collect()
    }

    /// Lets an opening channel send.
    pub(crate) fn bring_up(&mut self, id: ChannelId) {
        if let Some(channel) = self.find(id).filter(|channel| channel.state == ChannelState::Opening) {
            channel.state = ChannelState::Up;
            self.unblocked.push(id.index());
        }
    }

    /// Stops a channel's sends. [`take_broken`](Self::take_broken) gives it back to be ended.
    #[cold]
    pub(crate) fn fail(&mut self, id: ChannelId, cause: CloseCause) {
        if let Some(channel) = self.find(id).filter(|channel| channel.is_live()) {
            channel.state = ChannelState::Broken(cause, Instant::now());
            self.broken.push(id);
        }
    }

    /// The broken channels that can have no more to report, given whether the queue was just found empty, and that the
    /// caller does not `keep`.
    pub(crate) fn take_broken(
        &mut self,
        is_drained: bool,
        keep: impl Fn(ChannelId) -> bool,
        now: Instant,
    ) -> Vec<(ChannelId, CloseCause)> {
        let mut due = Vec::new();
        for id in std::mem::take(&mut self.broken) {
            let Some(ChannelState::Broken(cause, since)) = self.find(id).map(|it| it.state.clone()) else { continue };
            match !keep(id) && (is_drained || cause == CloseCause::Garbled || now > since + LAST_FRAMES) {
                true => due.push((id, cause)),
                false => self.broken.push(id),
            }
        }
        due
    }

    /// Reports a channel closed, unless it has been.
    pub(crate) fn end(&mut self, id: ChannelId, cause: CloseCause, sink: &mut dyn Sink) {
        let Some(channel) = self.find(id) else { return };
        channel.order.discard_early();
        match std::mem::replace(&mut channel.state, ChannelState::Ended) {
            ChannelState::Ended => {}
            ChannelState::Broken(first, _) => sink.closed(channel.token, first),
            ChannelState::Opening | ChannelState::Up => sink.closed(channel.token, cause),
        }
    }

    /// Blocks a channel whose datagram or RMA the provider has refused.
    pub(crate) fn retry_later(&mut self, id: ChannelId) {
        self.table[id.index()].blocked = true;
        if !self.to_retry.contains(&id) {
            self.to_retry.push(id);
        }
    }

    /// Whether a channel is to be reported writable or closed.
    pub(crate) fn has_reports(&self) -> bool {
        !self.unblocked.is_empty() || !self.broken.is_empty()
    }

    /// Makes the calls of `writable` that are due, and returns whether there were any.
    pub(super) fn report_unblocked(&mut self, sink: &mut dyn Sink) -> bool {
        let mut any = false;
        for index in self.unblocked.drain(..) {
            any |= self.table.get_mut(index).is_some_and(|channel| channel.unblock(sink));
        }
        any
    }

    /// Reports the frames of the first `len` bytes of a receive buffer, or keeps them if they are a control message.
    #[inline]
    pub(crate) fn unpack(&mut self, buffer: &PacketBuffer, len: usize, sink: &mut dyn Sink) {
        let packet = &self.buffers.bytes(buffer)[..len];
        let Ok((prefix, frames)) = Prefix::ref_from_prefix(packet) else { return };
        let id = ChannelId(prefix.id.get());
        let Some(channel) = self.table.get_mut(id.index()).filter(|channel| channel.id == id) else {
            return self.control_inbox.extend(ControlMessage::decode(packet).filter(|_| self.takes_control));
        };
        if matches!(channel.state, ChannelState::Ended | ChannelState::Broken(CloseCause::Garbled, _)) {
            return;
        }
        self.had_traffic = true;
        if !channel.order.take(prefix.sequence.get(), frames, channel.peer != NO_PEER, channel.token, sink) {
            channel.state = ChannelState::Broken(CloseCause::Garbled, Instant::now());
            self.broken.push(id);
        }
    }
}
