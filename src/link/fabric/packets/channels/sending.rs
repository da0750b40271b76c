//! Packs frames into packets, and bounds what each channel has under way.

use super::{ChannelState, Channels};
use crate::error::Result;
use crate::link::fabric::packets::buffers::{PacketBuffer, SendTag};
use crate::link::fabric::packets::format::{self, ChannelId, PREFIX, Prefix};
use crate::link::fabric::raw::{Code, FiAddr, FiResult};
use crate::link::{BATCH_LEN, Header, Sink, ZeroCopyBody};
use crate::memory::{Piece, Span};
use zerocopy::IntoBytes;

/// Less of a region than this is copied, so that it can share a packet.
const LEAST_LENT: usize = 32 << 10;
/// The packets that one channel may have with the provider.
const WINDOW: u32 = 8;
/// Past this many buffers in all, a channel may have only one, so that stalled peers cannot starve the rest.
const CROWD: usize = 64;

impl Channels {
    /// See [`Link::send`](crate::link::Link::send).
    #[inline]
    pub(crate) fn send(&mut self, index: usize, header: Header, body: &[Span<'_>]) -> bool {
        let size = format::frame_size(Span::total(body));
        let full = self.table[index].open.as_ref().is_some_and(|(_, len)| len + size > BATCH_LEN);
        if full && !self.flush(index) {
            self.table[index].blocked = true;
            return false;
        }
        let Some((buffer, at)) = self.packet_for(index) else { return false };
        let channel = &mut self.table[index];
        format::write_frame(&mut self.buffers.bytes(&buffer)[at..at + size], header, body);
        channel.open = Some((buffer, at + size));
        if !std::mem::replace(&mut channel.listed, true) {
            self.held.push(index as u32);
        }
        if at + size >= BATCH_LEN {
            self.push(index);
        } else if self.held.len() >= CROWD && self.buffers.domain().registers_buffers() {
            // They pin too much memory.
            self.flush_all();
        }
        true
    }

    /// See [`Link::push`](crate::link::Link::push).
    #[inline]
    pub(crate) fn push(&mut self, index: usize) {
        if self.flush(index) && self.held.pop_if(|last| *last as usize == index).is_some() {
            self.table[index].listed = false;
        }
    }

    /// See [`Link::send_zero_copy`](crate::link::Link::send_zero_copy). The provider must need no registered buffers.
    pub(crate) fn send_zero_copy(&mut self, index: usize, header: Header, lent: ZeroCopyBody<'_>) -> bool {
        // The provider cannot be made to let go of bytes, and it adds no padding.
        let piece = match *lent.parts {
            [part] if lent.until_arrival && part.len() >= LEAST_LENT && part.len().is_multiple_of(8) => {
                lent.memory.piece(part)
            }
            _ => None,
        };
        piece.is_some_and(|piece| self.lend_to_provider(index, header, piece)) || self.send(index, header, lent.parts)
    }

    /// Sends a frame as a packet of its own, whose body the provider reads from the region.
    fn lend_to_provider(&mut self, index: usize, header: Header, piece: Piece<'_>) -> bool {
        let Some((buffer, at)) = self.flush(index).then(|| self.packet_for(index)).flatten() else { return false };
        let len = at + format::frame_size(0);
        format::write_frame(&mut self.buffers.bytes(&buffer)[at..len], header, &[]);
        self.submit(index, buffer, len, Some(piece)).map_err(|buffer| self.buffers.release(buffer)).is_ok()
    }

    /// Takes a channel's open packet or starts one, and gives its length so far.
    #[inline(always)]
    fn packet_for(&mut self, index: usize) -> Option<(PacketBuffer, usize)> {
        let channel = &mut self.table[index];
        let window = if self.under_way < CROWD { WINDOW } else { 1 };
        if channel.state != ChannelState::Up || (channel.open.is_none() && channel.under_way >= window) {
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
            Some(code) => self.fail_with(self.table[index].id, code),
            None if std::mem::replace(&mut self.table[index].blocked, true) => {}
            None => self.starved.push_back(index as u32),
        }
        None
    }

    /// Sends a packet that is in no channel's sequence. If it is `watched` by a channel, its failure ends that.
    pub(crate) fn send_aside(&mut self, parts: [&[u8]; 2], peer: FiAddr, watched: Option<ChannelId>) -> FiResult {
        let (endpoint, buffer) = (self.buffers.receiver().clone(), self.buffers.take()?);
        let bytes = &mut self.buffers.bytes(&buffer)[..parts[0].len() + parts[1].len()];
        let (len, (front, rest)) = (bytes.len(), bytes.split_at_mut(parts[0].len()));
        front.copy_from_slice(parts[0]);
        rest.copy_from_slice(parts[1]);
        // A channel with a packet under way will hear from that one.
        let watcher = watched.and_then(|id| self.table.get_mut(id.index() as usize)).filter(|it| it.under_way == 0);
        if len <= self.inject && watcher.is_none() {
            let outcome = endpoint.inject(bytes, peer);
            self.buffers.release(buffer);
            return outcome;
        }
        let tag = SendTag(watcher.as_ref().map_or(ChannelId::default(), |channel| channel.id), 0);
        if let Err((buffer, code)) = self.buffers.send(buffer, len, None, (&endpoint, peer), tag) {
            self.buffers.release(buffer);
            return Err(code);
        }
        if let Some(channel) = watcher {
            channel.under_way += 1;
            self.under_way += 1;
            self.budget.add_reported();
        }
        Ok(())
    }

    /// Hands a channel's open packet to the provider. Returns false if it must be offered again.
    #[inline]
    pub(crate) fn flush(&mut self, index: usize) -> bool {
        let Some((buffer, len)) = self.table[index].open.take() else { return true };
        let Err(buffer) = self.submit(index, buffer, len, None) else { return true };
        let channel = &mut self.table[index];
        (channel.open, channel.refused, self.has_refused) = (Some((buffer, len)), true, true);
        false
    }

    /// Gives the buffer back if the provider has no room.
    #[inline(always)]
    fn submit(
        &mut self,
        index: usize,
        buffer: PacketBuffer,
        len: usize,
        tail: Option<Piece<'_>>,
    ) -> Result<(), PacketBuffer> {
        let channel = &mut self.table[index];
        let (ChannelState::Up, Some((endpoint, peer))) = (&channel.state, &channel.route) else {
            self.buffers.release(buffer);
            return Ok(());
        };
        if self.psm3.as_mut().is_some_and(|psm3| !psm3.admits(*peer, len)) {
            return Err(buffer);
        }
        let bytes = &mut self.buffers.bytes(&buffer)[..len];
        bytes[..PREFIX]
            .copy_from_slice(Prefix { id: channel.peer_id.0.into(), sequence: channel.sent.into() }.as_bytes());
        let outcome = if tail.is_none() && len <= self.inject && self.budget.allows_inject(channel.injected) {
            match endpoint.inject(bytes, *peer) {
                Ok(()) => {
                    (channel.injected, channel.unconfirmed) = (channel.injected + 1, channel.unconfirmed + 1);
                    self.budget.add_injected();
                    self.buffers.release(buffer);
                    Ok(())
                }
                Err(code) => Err((buffer, code)),
            }
        } else {
            self.buffers.send(buffer, len, tail, (endpoint, *peer), SendTag(channel.id, channel.injected)).map(|()| {
                self.budget.add_reported();
                channel.injected = 0;
                channel.under_way += 1;
                self.under_way += 1;
            })
        };
        match outcome {
            Ok(()) => {
                (channel.sent, self.had_traffic) = (channel.sent + 1, true);
                if std::mem::take(&mut channel.refused) {
                    self.unblocked.push(index as u32);
                }
            }
            Err((buffer, Code::AGAIN)) => return Err(buffer),
            Err((buffer, code)) => {
                let id = channel.id;
                self.buffers.release(buffer);
                self.fail_with(id, code);
            }
        }
        Ok(())
    }

    pub(crate) fn flush_all(&mut self) {
        let mut held = std::mem::take(&mut self.held);
        self.has_refused = false;
        held.retain(|&index| {
            let index = index as usize;
            self.table.get(index).is_some_and(|channel| channel.listed) && {
                let refused = !self.flush(index);
                self.table[index].listed = refused;
                refused
            }
        });
        self.held = held;
    }

    pub(super) fn sent(&mut self, SendTag(id, injected): SendTag, outcome: FiResult, sink: &mut dyn Sink) {
        self.unblocked.extend(self.starved.pop_front());
        let Some(channel) = self.find(id) else { return };
        channel.under_way -= 1;
        channel.unconfirmed -= injected;
        match outcome {
            Ok(()) => _ = channel.unblock(sink),
            Err(code) => self.fail_with(id, code),
        }
        self.under_way -= 1;
        self.budget.refund(1);
        self.budget.confirm_injected(injected);
    }
}
