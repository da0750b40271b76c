//! The page that an endpoint shares with its peers of the same user, on which they mark the cold rings that they have
//! written to. So any number of rings cost the endpoint a look at a few words, and no system call while it is awake.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Result;

use super::ready_bits::ReadyBits;
use crate::os::mapping::{self, Mapping};

pub(super) type SharedBits = ReadyBits<64>;

pub(super) struct ReadyBitmap(Mapping);

impl ReadyBitmap {
    /// Makes a bitmap, and returns it with the file that peers need.
    pub(super) fn create() -> Result<(Self, OwnedFd)> {
        let file = mapping::memory_file("fabricci-ready-bitmap")?;
        mapping::grow(file.as_fd(), size_of::<SharedBits>() as u64)?;
        Ok((Self::map(&file)?, file))
    }

    pub(super) fn map(file: &OwnedFd) -> Result<Self> {
        Mapping::shared(file.as_fd(), 0, size_of::<SharedBits>()).map(Self)
    }
}

impl Deref for ReadyBitmap {
    type Target = SharedBits;

    #[inline(always)]
    fn deref(&self) -> &SharedBits {
        // SAFETY: the mapping has this size and lives as long as we do. Any bits are valid, and only atomics are used.
        unsafe { self.0.start().cast().as_ref() }
    }
}
