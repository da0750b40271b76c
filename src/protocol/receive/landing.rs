//! A long message that lands straight in a buffer of its inbox's reader.
//!
//! The message still has its slot, with a hole where its bytes went to the buffer. The reader that posted the buffer takes
//! the slot as it is, and copies the rest. Before anybody else can see the message, the hole is filled from the buffer.

use std::ops::Range;

use crate::memory::PostedBuffer;

pub(super) struct Landing {
    pub(super) buffer: PostedBuffer,
    pub(super) stage: LandingStage,
    /// The bytes of the message that are only in the buffer.
    pub(super) hole: Range<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LandingStage {
    /// No message has a hole.
    Waiting,
    /// The arriving message has, and its next bytes go to the buffer.
    Filling,
    /// The arriving message has, but its next bytes go to its slot.
    Stopped,
    /// The first of the inbox's messages has.
    Arrived,
}

impl Landing {
    pub(super) fn has_arrived(&self) -> bool {
        self.stage == LandingStage::Arrived
    }
}
