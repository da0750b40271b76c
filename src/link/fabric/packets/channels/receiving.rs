//! Polls the provider, and reports each packet's frames in their turn.

use super::{ChannelState, Channels, Extras, FabricChannel};
use crate::link::fabric::packets::buffers::{Done, PacketBuffer};
use crate::link::fabric::packets::format::{self, ChannelId, PREFIX, Prefix};
use crate::link::fabric::raw::NO_PEER;
use crate::link::{CloseCause, Sink};
use std::time::Instant;
use zerocopy::FromBytes;

/// The bytes that a channel keeps of packets that overtook another.
const MAX_EARLY: usize = 16 << 20;

impl Channels {
    pub(super) fn report_room(&mut self, sink: &mut dyn Sink) -> bool {
        let mut any = false;
        for index in self.unblocked.drain(..) {
            any |= self.table.get_mut(index as usize).is_some_and(|channel| channel.unblock(sink));
        }
        any
    }

    /// See [`Link::poll`](crate::link::Link::poll).
    #[inline]
    pub(crate) fn poll(&mut self, sink: &mut dyn Sink, extras: &mut impl Extras) -> bool {
        if self.has_refused {
            self.flush_all();
        }
        let room = !self.unblocked.is_empty() && self.report_room(sink);
        self.read(sink, extras) || room
    }

    /// Reports one batch of completions. Returns whether there were any.
    #[inline]
    pub(crate) fn read(&mut self, sink: &mut dyn Sink, extras: &mut impl Extras) -> bool {
        let count = self.buffers.read().unwrap_or_else(|code| {
            self.give_up(code.during("read the completion queue"), sink);
            0
        });
        for position in 0..count {
            match self.buffers.done(position) {
                Some(Done::Received(buffer, outcome)) => {
                    // A receive fails when its connection does, which is reported by itself.
                    if let Ok(len) = outcome {
                        self.unpack(&buffer, len, sink, extras);
                        self.buffers.forget_packet(&buffer, len);
                    }
                    self.packets_read += 1;
                    self.buffers.post(buffer);
                }
                Some(Done::Sent(tag, outcome)) => self.sent(tag, outcome, sink),
                Some(Done::Other(label, outcome)) => extras.finished(label, outcome, self, sink),
                None => {}
            }
        }
        count > 0
    }

    /// Reports at least every packet that the provider has finished. Returns whether it then fell quiet.
    pub(crate) fn drain(&mut self, sink: &mut dyn Sink, extras: &mut impl Extras) -> bool {
        self.buffers.save_completions();
        self.packets_read = 0;
        while self.packets_read < 2 * self.buffers.most_receives() {
            // One empty read may only have begun a packet.
            if !self.read(sink, extras) && !self.read(sink, extras) {
                return true;
            }
        }
        false
    }

    #[inline]
    fn unpack(&mut self, buffer: &PacketBuffer, len: usize, sink: &mut dyn Sink, extras: &mut impl Extras) {
        let bytes = &self.buffers.bytes(buffer)[..len];
        let Ok((prefix, frames)) = Prefix::ref_from_prefix(bytes) else { return };
        let id = ChannelId(prefix.id.get());
        let Some(channel) = self.table.get_mut(id.index() as usize).filter(|channel| channel.id == id) else {
            return extras.stray(bytes);
        };
        if matches!(channel.state, ChannelState::Ended | ChannelState::Broken(CloseCause::Garbled, _)) {
            return;
        }
        self.had_traffic = true;
        if !channel.take(prefix.sequence.get(), frames, sink) {
            channel.state = ChannelState::Broken(CloseCause::Garbled, Instant::now());
            self.broken.push(id);
        }
    }
}

impl FabricChannel {
    /// Reports a packet's frames in their turn. Returns false if it makes no sense.
    #[inline]
    pub(super) fn take(&mut self, sequence: u64, frames: &[u8], sink: &mut dyn Sink) -> bool {
        if sequence != self.received {
            return self.keep_early(sequence, frames);
        }
        let mut sound = self.report(frames, sink);
        while sound && !self.early.is_empty() {
            let Some(frames) = self.early.remove(&self.received) else { break };
            self.early_bytes -= frames.len() + PREFIX;
            sound = self.report(&frames, sink);
        }
        sound
    }

    #[inline(always)]
    fn report(&mut self, frames: &[u8], sink: &mut dyn Sink) -> bool {
        self.received += 1;
        format::read_frames(frames, |header, body| sink.frame(self.token, header, body.into())).is_empty()
    }

    /// Without connections, a short packet may finish before a long one that was sent earlier.
    #[cold]
    fn keep_early(&mut self, sequence: u64, frames: &[u8]) -> bool {
        self.early_bytes += frames.len() + PREFIX;
        let unordered = self.route.as_ref().is_some_and(|(_, peer)| *peer != NO_PEER);
        unordered
            && sequence > self.received
            && self.early_bytes <= MAX_EARLY
            && self.early.insert(sequence, frames.to_vec()).is_none()
    }
}
