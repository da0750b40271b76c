//! Packs frames into packets, and bounds what each channel has under way.

use zerocopy::IntoBytes;

use super::buffers::{PacketBuffer, SendTag};
use super::channels::{ChannelState, Channels, FabricChannel};
use super::format::{self, ChannelId, PREFIX, Prefix};
use crate::link::fabric::raw::{Code, FiAddr, FiResult};
use crate::link::{BATCH_LEN, Header, Sink, ZeroCopyBody};
use crate::memory::{Piece, Span};

/// Less of a region than this is copied, so that it can share a packet. Higher costs copies, and lower costs packets.
const MIN_ZERO_COPY: usize = 32 << 10;
/// The packets that one channel may have with the provider. More hold buffers, and fewer leave the network idle.
const SEND_LIMIT: u32 = 8;
/// Past this many packets in all, a channel may have only one, so that stalled peers cannot starve the rest. More hold
/// buffers, and fewer slow a link with many busy channels.
const LINK_SEND_LIMIT: usize = 64;

impl Channels {
    /// See [`Link::send`](crate::link::Link::send).
    #[inline]
    pub(crate) fn send(&mut self, index: usize, header: Header, body: &[Span<'_>]) -> bool {
        let size = format::frame_size(Span::total(body));
        let is_full = self.table[index].open.as_ref().is_some_and(|(_, len)| len + size > BATCH_LEN);
        if is_full && !self.flush(index) {
            self.table[index].blocked = true;
            return false;
        }
        let Some((buffer, at)) = self.packet_for(index) else { return false };
        let channel = &mut self.table[index];
        format::write_frame(&mut self.buffers.bytes(&buffer)[at..at + size], header, body);
        channel.open = Some((buffer, at + size));
        if !std::mem::replace(&mut channel.is_held, true) {
            self.held.push(index);
        }
        if at + size >= BATCH_LEN {
            self.push(index);
        } else if self.held.len() >= LINK_SEND_LIMIT && self.buffers.domain.registers_buffers() {
            // The held packets pin too much memory.
            self.flush_all();
        }
        true
    }

    /// See [`Link::push`](crate::link::Link::push).
    #[inline]
    pub(crate) fn push(&mut self, index: usize) {
        if self.flush(index) && self.held.pop_if(|last| *last == index).is_some() {
            self.table[index].is_held = false;
        }
    }

    /// Sends a frame as a packet of its own, whose body the provider reads from the region. Returns false if it must be
    /// copied instead. The provider must need no registered buffers.
    pub(crate) fn try_zero_copy(&mut self, index: usize, header: Header, body: ZeroCopyBody<'_>) -> bool {
        let [part] = *body.parts else { return false };
        // The provider cannot be made to stop reading bytes, and it adds no padding.
        let is_suitable = body.until_arrival && part.len() >= MIN_ZERO_COPY && part.len().is_multiple_of(8);
        let Some(piece) = is_suitable.then(|| body.memory.piece(part)).flatten() else { return false };
        let Some((buffer, at)) = self.flush(index).then(|| self.packet_for(index)).flatten() else { return false };
        let len = at + format::frame_size(0);
        format::write_frame(&mut self.buffers.bytes(&buffer)[at..len], header, &[]);
        self.submit(index, buffer, len, Some(piece)).map(|refused| self.buffers.release(refused)).is_none()
    }

    /// Takes a channel's open packet or starts one, and gives its length so far.
    #[inline]
    fn packet_for(&mut self, index: usize) -> Option<(PacketBuffer, usize)> {
        let channel = &mut self.table[index];
        let limit = if self.under_way < LINK_SEND_LIMIT { SEND_LIMIT } else { 1 };
        if channel.state != ChannelState::Up || (channel.open.is_none() && channel.under_way >= limit) {
            channel.blocked = true;
            return None;
        }
        match channel.open.take() {
            Some(packet) => Some(packet),
            None if self.budget.is_full() => self.starve(index, None),
            None => self.buffers.take().map_or_else(|code| self.starve(index, Some(code)), |new| Some((new, PREFIX))),
        }
    }

    /// Has a channel wait for what others hold. It fails if it lacks memory and they hold none.
    #[cold]
    fn starve<T>(&mut self, index: usize, lack: Option<Code>) -> Option<T> {
        match lack.filter(|_| !self.is_sending()) {
            Some(code) => self.fail(self.table[index].id, code.close_cause("send a packet")),
            None if std::mem::replace(&mut self.table[index].blocked, true) => {}
            None => self.starved.push_back(index),
        }
        None
    }

    pub(crate) fn holding(&self) -> usize {
        self.held.len()
    }

    pub(crate) fn has_starved(&self) -> bool {
        !self.starved.is_empty()
    }

    /// Whether any packet is held or unfinished.
    pub(crate) fn is_sending(&self) -> bool {
        !self.held.is_empty() || self.under_way > 0
    }

    /// Sends a packet that is in no channel's sequence. If it has an `owner`, its failure ends that channel.
    pub(crate) fn send_control(&mut self, parts: [&[u8]; 2], peer: FiAddr, owner: Option<ChannelId>) -> FiResult {
        let (endpoint, buffer) = (self.buffers.receiver.clone(), self.buffers.take()?);
        let len = parts[0].len() + parts[1].len();
        let bytes = &mut self.buffers.bytes(&buffer)[..len];
        bytes[..parts[0].len()].copy_from_slice(parts[0]);
        bytes[parts[0].len()..].copy_from_slice(parts[1]);
        // A channel with a packet under way will learn of a failure from that one.
        let owner = owner.and_then(|id| self.table.get_mut(id.index())).filter(|channel| channel.under_way == 0);
        if len <= self.inject_size && owner.is_none() {
            let outcome = endpoint.inject(bytes, peer);
            self.buffers.release(buffer);
            return outcome;
        }
        let tag = SendTag(owner.as_ref().map_or(ChannelId::NONE, |channel| channel.id), 0);
        if let Err((buffer, code)) = self.buffers.send(buffer, len, None, (&endpoint, peer), tag) {
            self.buffers.release(buffer);
            return Err(code);
        }
        if let Some(channel) = owner {
            channel.under_way += 1;
            self.under_way += 1;
            self.budget.reported += 1;
        }
        Ok(())
    }

    /// Hands a channel's open packet to the provider. Returns false if it must be offered again.
    #[inline]
    pub(crate) fn flush(&mut self, index: usize) -> bool {
        let Some((buffer, len)) = self.table[index].open.take() else { return true };
        let Some(buffer) = self.submit(index, buffer, len, None) else { return true };
        self.table[index].open = Some((buffer, len));
        self.table[index].refused = true;
        self.has_refused = true;
        false
    }

    /// Sends or injects a packet. Gives the buffer back if the provider has no room.
    #[inline]
    fn submit(&mut self, index: usize, buffer: PacketBuffer, len: usize, tail: Option<Piece>) -> Option<PacketBuffer> {
        let channel = &mut self.table[index];
        let (ChannelState::Up, Some(endpoint)) = (&channel.state, &channel.endpoint) else {
            self.buffers.release(buffer);
            return None;
        };
        let (id, peer) = (channel.id, channel.peer);
        if self.psm3.as_mut().is_some_and(|guard| !guard.admits(peer, len)) {
            return Some(buffer);
        }
        let bytes = &mut self.buffers.bytes(&buffer)[..len];
        let prefix = Prefix { id: channel.peer_id.0.into(), sequence: channel.sent.into() };
        bytes[..PREFIX].copy_from_slice(prefix.as_bytes());
        let outcome = if tail.is_none() && len <= self.inject_size && self.budget.allows_inject(channel.injected) {
            match endpoint.inject(bytes, peer) {
                Ok(()) => {
                    channel.injected += 1;
                    channel.unconfirmed += 1;
                    self.budget.injected += 1;
                    self.buffers.release(buffer);
                    Ok(())
                }
                Err(code) => Err((buffer, code)),
            }
        } else {
            self.buffers.send(buffer, len, tail, (endpoint, peer), SendTag(id, channel.injected)).map(|()| {
                channel.injected = 0;
                channel.under_way += 1;
                self.under_way += 1;
                self.budget.reported += 1;
            })
        };
        match outcome {
            Ok(()) => {
                channel.sent += 1;
                self.had_traffic = true;
                if std::mem::take(&mut channel.refused) {
                    self.unblocked.push(index);
                }
            }
            Err((buffer, Code::AGAIN)) => return Some(buffer),
            Err((buffer, code)) => {
                self.buffers.release(buffer);
                self.fail(id, code.close_cause("send a packet"));
            }
        }
        None
    }

    pub(crate) fn flush_all(&mut self) {
        let mut held = std::mem::take(&mut self.held);
        self.has_refused = false;
        held.retain(|&index| {
            self.table.get(index).is_some_and(|channel| channel.is_held) && {
                let is_refused = !self.flush(index);
                self.table[index].is_held = is_refused;
                is_refused
            }
        });
        self.held = held;
    }

    /// Offers refused packets again, and reports the channels that have room. Returns whether there were any.
    #[inline]
    pub(crate) fn before_poll(&mut self, sink: &mut dyn Sink) -> bool {
        if self.has_refused {
            self.flush_all();
        }
        !self.unblocked.is_empty() && self.report_unblocked(sink)
    }

    /// Like `before_poll`, but for all held packets and starved channels.
    pub(crate) fn on_tick(&mut self, sink: &mut dyn Sink) -> bool {
        self.flush_all();
        self.buffers.replenish();
        if !self.budget.is_full() {
            self.unblocked.extend(self.starved.drain(..));
        }
        self.report_unblocked(sink)
    }

    /// Takes the completion of a send.
    pub(crate) fn sent(&mut self, SendTag(id, injected): SendTag, outcome: FiResult, sink: &mut dyn Sink) {
        self.unblocked.extend(self.starved.pop_front());
        let Some(channel) = self.find(id) else { return };
        channel.under_way -= 1;
        channel.unconfirmed -= injected;
        match outcome {
            Ok(()) => _ = channel.unblock(sink),
            Err(code) => self.fail(id, code.close_cause("send a packet")),
        }
        self.refund(1, injected);
    }

    /// Sends what a channel holds, if it can, and frees it.
    pub(crate) fn remove(&mut self, index: usize) -> FabricChannel {
        self.flush(index);
        let mut channel = self.table.remove(index);
        self.refund(channel.under_way, channel.unconfirmed);
        self.budget.share_among(self.table.len());
        if let Some((buffer, _)) = channel.open.take() {
            self.buffers.release(buffer);
        }
        channel
    }

    fn refund(&mut self, reported: u32, injected: u32) {
        self.under_way -= reported as usize;
        self.budget.reported -= reported as usize;
        self.budget.injected -= injected as usize;
    }
}
