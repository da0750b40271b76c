//! The record that stands for a data frame whose body has not been copied: a *reference*.
//!
//! It says where in the sender's memory the body lies, and the receiver *pulls* it from there straight into its
//! destination. So bulk data is copied once, and only ever by the owner of the memory that it lands in.
//!
//! A sender that must have its memory back never waits for a pull. Instead it *spills* the body: it copies it to a place in the
//! spill area that the reference has reserved, and then changes the record's header to say so. The receiver looks at the
//! header again after each pull, and takes the spilled bytes if it has changed. A receiver that cannot pull hands the record
//! back by zeroing its header, and the sender spills that too.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::ring::LINK_KIND;
use crate::link::Header;

/// The flags of the record's header.
pub(super) const TO_PULL: u8 = 1;
pub(super) const SPILLED: u8 = 2;
/// The body could not be spilled, which ends the channel.
pub(super) const LOST: u8 = 3;

pub(super) fn header(flags: u8, len: usize) -> Header {
    Header::new(LINK_KIND, flags, len, 0)
}

/// The start of the record's body. A [`SourceRange`] for each piece of the frame's body follows.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Reference {
    /// The frame's header.
    pub(super) frame: u64,
    /// Where in the spill area its body would go.
    pub(super) spill_offset: u64,
    /// If not zero, the ranges are offsets in the arena file that the sender has passed as this number, counted from 1.
    pub(super) arena: u64,
    /// Otherwise they are addresses in its process. A word at this address then holds this random value, which tells that
    /// process from one that has taken its id.
    pub(super) witness: [u64; 2],
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct SourceRange {
    pub(super) start: u64,
    pub(super) len: u64,
    /// In an arena file: where the segment that holds the range starts.
    pub(super) segment: u64,
}

/// What a receiver can pull from, which it publishes in a control word.
#[derive(Clone, Copy, Default)]
pub(super) struct PullSources {
    pub(super) process: bool,
    /// The number of the arena file that it has, or zero.
    pub(super) arena: u64,
}

impl PullSources {
    pub(super) fn to_word(self) -> u64 {
        self.arena << 1 | u64::from(self.process)
    }

    pub(super) fn from_word(word: u64) -> Self {
        Self { process: word & 1 != 0, arena: word >> 1 }
    }
}
