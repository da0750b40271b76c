//! Reports the frames of one channel's packets in the order in which they were sent.

use std::collections::BTreeMap;

use super::format::{self, PREFIX};
use crate::link::{Sink, Token};

/// The bytes that a channel keeps of packets that overtook another. More let a peer take memory, and fewer could end a
/// sound channel.
const MAX_EARLY: usize = 16 << 20;

#[derive(Default)]
pub(crate) struct PacketOrder {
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
            return may_overtake && self.keep_early(sequence, frames);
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
    fn keep_early(&mut self, sequence: u64, frames: &[u8]) -> bool {
        self.early_bytes += frames.len() + PREFIX;
        sequence > self.received
            && self.early_bytes <= MAX_EARLY
            && self.early.insert(sequence, frames.into()).is_none()
    }

    pub(super) fn discard_early(&mut self) {
        self.early.clear();
    }
}
