//! The page that an endpoint shares with its peers of the same user, on which they mark the rings that it is not
//! polling. So any number of rings cost it a look at a few words, and no system call while it is awake.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Result;

use super::ready_bits::ReadyBits;
use crate::os::mapping::{self, Mapping};

pub(super) type Words = ReadyBits<64>;

pub(super) struct ReadyBitmap(Mapping);

impl ReadyBitmap {
    /// Makes one, and returns it with the file that peers need.
    pub(super) fn create() -> Result<(Self, OwnedFd)> {
        let file = mapping::memory_file("fabricci-board")?;
        mapping::grow(file.as_fd(), size_of::<Words>() as u64)?;
        Ok((Self::map(file.as_fd())?, file))
    }

    pub(super) fn map(file: BorrowedFd<'_>) -> Result<Self> {
        Mapping::shared(file, 0, size_of::<Words>()).map(Self)
    }
}

impl Deref for ReadyBitmap {
    type Target = Words;

    #[inline(always)]
    fn deref(&self) -> &Words {
        // SAFETY: the mapping has this size and lives as long as we do. Any bits are valid, and only atomics are used.
        unsafe { self.0.start().cast().as_ref() }
    }
}
