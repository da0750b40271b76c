//! The protocol's version, and the eight bytes with which any two versions can refuse each other by name.

use std::ops::RangeInclusive;

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::{Error, Result};

const MAGIC: [u8; 4] = *b"FBCI";
const VERSION: u16 = 3;

/// The versions that an end speaks. Every version begins its handshake frames and its `tcp` greeting with these bytes.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Versions {
    magic: [u8; 4],
    oldest: U16,
    newest: U16,
}

impl Versions {
    pub(crate) const OURS: Self = Self { magic: MAGIC, oldest: U16::new(VERSION), newest: U16::new(VERSION) };

    /// Whether more bytes could make these into any version's.
    pub(crate) fn could_begin_with(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(&byte, ours)| byte == ours)
    }

    /// Whether these bytes came from any version of this library.
    pub(crate) fn is_fabricci(&self) -> bool {
        Self::could_begin_with(&self.magic)
    }

    /// Fails unless they include ours.
    pub(crate) fn check(&self) -> Result<()> {
        if self.range().contains(&VERSION) {
            return Ok(());
        }
        Err(Error::Incompatible { ours: Self::OURS.range(), theirs: self.range() })
    }

    fn range(&self) -> RangeInclusive<u16> {
        self.oldest.get()..=self.newest.get()
    }
}
