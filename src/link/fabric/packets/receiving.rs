//! Reports the frames of one channel's packets in the order in which they were sent.

use std::collections::BTreeMap;

use super::format::{self, PREFIX};
use crate::link::{Sink, Token};

/// The bytes that a channel keeps of packets that overtook another. More let a peer take memory, and fewer could end a
/// sound channel.
const MAX_EARLY: usize = 16 << 20;
/// The same until a peer has proved the key. Less could end an honest handshake, and more lets strangers take memory.
const MAX_EARLY_UNPROVEN: usize = 4 << 10;

/// Whether the peer that opened a channel has yet to prove the key, or has failed to.
pub(crate) fn is_unproven(token: Token, sink: &dyn Sink) -> bool {
    sink.is_stranger(token) && !sink.trusts(token)
}

#[derive(Default)]
pub(crate) struct PacketOrder {
    /// The peer opened the channel. On one of ours, data may overtake the packet that ends the handshake.
    pub(crate) is_accepted: bool,
    /// How many packets have been reported.
    pub(crate) received: u64,
    early: BTreeMap<u64, Vec<u8>>,
    early_bytes: usize,
}

impl PacketOrder {
    /// Takes a packet, and returns false if it makes no sense. Without connections, a short packet `may_overtake` a long one.
    #[inline]
    pub(super) fn take(
        &mut self,
        sequence: u64,
        frames: &[u8],
        may_overtake: bool,
        token: Token,
        sink: &mut dyn Sink,
    ) -> bool {
        if sequence != self.received {
            return may_overtake && self.keep_early(sequence, frames, token, sink);
        }
        let mut is_sound = self.report(frames, token, sink);
        while is_sound && !self.early.is_empty() {
            let Some(frames) = self.early.remove(&self.received) else { break };
            self.early_bytes -= frames.len() + PREFIX;
            is_sound = self.report(&frames, token, sink);
        }
        is_sound
    }

    #[inline]
    fn report(&mut self, frames: &[u8], token: Token, sink: &mut dyn Sink) -> bool {
        self.received += 1;
        format::read_frames(frames, |header, body| sink.frame(token, header, body.into())).is_empty()
    }

    #[cold]
    fn keep_early(&mut self, sequence: u64, frames: &[u8], token: Token, sink: &dyn Sink) -> bool {
        let limit = if self.is_accepted && is_unproven(token, sink) { MAX_EARLY_UNPROVEN } else { MAX_EARLY };
        self.early_bytes += frames.len() + PREFIX;
        sequence > self.received && self.early_bytes <= limit && self.early.insert(sequence, frames.into()).is_none()
    }

    pub(super) fn discard_early(&mut self) {
        self.early.clear();
    }
}
