//! What a connection is for. Its context says so on both sides, and is the first 8 bytes of its connect payload.
//!
//! A context has the thread in bits 0 to 31, the purpose in bits 32 to 39, and the connection's index above those.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Carries a test's traffic. The one with index 0 also carries the messages that synchronize the sides.
    Measured,
    Idle,
    /// Opened and at once closed by `connect-rate`.
    ShortLived,
}

const INDEX_SHIFT: u32 = 40;

impl Purpose {
    pub fn context(self, thread: usize, index: u64) -> u64 {
        index << INDEX_SHIFT | (self as u64) << 32 | thread as u64
    }

    pub fn is_in(self, context: u64) -> bool {
        (context >> 32) as u8 == self as u8
    }
}

pub fn thread_in(context: u64) -> usize {
    context as u32 as usize
}

#[inline(always)]
pub fn index_in(context: u64) -> usize {
    (context >> INDEX_SHIFT) as usize
}

pub fn context_in(payload: &[u8]) -> Option<u64> {
    payload.first_chunk().copied().map(u64::from_le_bytes)
}
