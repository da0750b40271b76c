//! The 32-byte name of a region.

use std::fmt;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::error::{Error, Result};
use crate::memory::Memory;

const VERSION: u8 = 1;

/// A peer's name for one of its regions. Whoever holds it and is connected to that peer can reach the region.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RemoteHandle(pub(crate) RawHandle);

/// Version 1 of the handle. The owner compares all 32 bytes with its own copy, so any change makes it stale.
/// Only a peer that has asked for it in the handshake may send [the first half alone](Self::is_half).
#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct RawHandle {
    version: u8,
    allocated: u8,
    /// Only a hint, which saves asking for a grant: it is a window, or a joined region.
    needs_frames: u8,
    /// Also a hint, which has a writer keep to the pace of the owner's copies.
    on_gpu: u8,
    index: U32,
    /// Random, and in the first half, so that it also guards a half handle.
    secret: U64,
    len: U64,
    /// Random and odd. A direct copy checks it to see that the region is open. It is not the endpoint's shared key.
    key: U64,
}

impl RawHandle {
    pub(crate) fn new(index: u32, memory: &Memory, secret: u64) -> Self {
        Self {
            version: VERSION,
            allocated: u8::from(!memory.is_program_memory()),
            needs_frames: memory.is_joined().into(),
            on_gpu: memory.gpu().is_some().into(),
            index: index.into(),
            secret: secret.into(),
            len: (memory.len() as u64).into(),
            key: memory.key().into(),
        }
    }

    pub(crate) fn of_window(index: u32, memory: &Memory, len: u64, [secret, key]: [u64; 2]) -> Self {
        let (index, secret, len, key) = (index.into(), secret.into(), len.into(), (key | 1).into());
        Self {
            version: VERSION,
            allocated: 0,
            needs_frames: 1,
            on_gpu: memory.gpu().is_some().into(),
            index,
            secret,
            len,
            key,
        }
    }

    pub(crate) fn index(&self) -> usize {
        self.index.get() as usize
    }

    pub(crate) fn is_allocated(&self) -> bool {
        self.allocated != 0
    }

    pub(crate) fn needs_frames(&self) -> bool {
        self.needs_frames != 0
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        self.on_gpu != 0
    }

    /// Whether the last 16 bytes are zero. CCI programs `memcpy` a handle into a `const` global, and gcc drops the
    /// second of the two stores. Such a handle states no length, so it goes as frames, which the owner checks.
    pub(crate) fn is_half(&self) -> bool {
        self.len == 0 && self.key == 0
    }

    pub(crate) fn first_half(&self) -> Self {
        Self { len: U64::ZERO, key: U64::ZERO, ..*self }
    }

    pub(crate) fn contains(&self, offset: u64, len: u64) -> bool {
        offset.checked_add(len).is_some_and(|end| end <= self.len.get() || self.is_half())
    }
}

impl RemoteHandle {
    /// The length of a handle in bytes.
    pub const LEN: usize = 32;

    /// The form to send to a peer, the same on every architecture.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        zerocopy::transmute!(self.0)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote. Whether the region exists shows only when it is used.
    ///
    /// # Errors
    /// The length is not 32, or the bytes are not a handle of a version that this library knows.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let raw = RawHandle::read_from_bytes(bytes)
            .map_err(|_| Error::invalid(format!("an RMA handle is {} bytes, not {}", Self::LEN, bytes.len())))?;
        match raw.version {
            VERSION => Ok(Self(raw)),
            other => Err(Error::invalid(format!("not an RMA handle of version {VERSION}: it says version {other}"))),
        }
    }

    /// The length of the region in bytes, as the handle states it.
    pub fn region_len(self) -> u64 {
        self.0.len.get()
    }
}

impl fmt::Debug for RemoteHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteHandle").field("region_len", &self.region_len()).finish_non_exhaustive()
    }
}
