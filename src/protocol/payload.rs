//! Message bytes that we hold, and the pool that keeps them from costing an allocation.

use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use crate::link::{SHORT, Span};

const INLINE_WORDS: usize = SHORT / 8;
/// The most that the pool keeps for good.
const POOL_BYTES: usize = 8 << 20;
/// The most that it keeps during a flood. The allocator has a heap for each thread, so buffers that the background
/// thread made would stay resident if freed, while the program's thread made as many again.
const FLOOD_BYTES: usize = 40 << 20;
/// A flood is over once the pool has had more than `POOL_BYTES` for this long.
const FLOOD_PAUSE: Duration = Duration::from_secs(5);

/// Owned, 8-byte aligned bytes. Short ones are inline.
pub(crate) enum Payload {
    Inline { len: u32, words: [u64; INLINE_WORDS] },
    Pooled { len: u32, words: Box<[u64]> },
}

impl Default for Payload {
    #[inline(always)]
    fn default() -> Self {
        Self::Inline { len: 0, words: [0; INLINE_WORDS] }
    }
}

impl Payload {
    /// A copy of `bytes`, which are at most [`SHORT`].
    #[inline(always)]
    pub(super) fn inline(bytes: Span<'_>) -> Self {
        Self::Inline { len: bytes.len() as u32, words: bytes.words() }
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Inline { len, words } => &words.as_bytes()[..*len as usize],
            Self::Pooled { len, words } => &words.as_bytes()[..*len as usize],
        }
    }

    #[inline(always)]
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Inline { len, words } => &mut words.as_mut_bytes()[..*len as usize],
            Self::Pooled { len, words } => &mut words.as_mut_bytes()[..*len as usize],
        }
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        let (Self::Inline { len, .. } | Self::Pooled { len, .. }) = self;
        *len as usize
    }

    /// Leaves `self` owning nothing. `target` must own nothing.
    #[inline(always)]
    pub(super) fn move_to(&mut self, target: &mut Self) {
        let moved = match self {
            Self::Inline { len, words } => Self::Inline { len: *len, words: *words },
            Self::Pooled { len, words } => Self::Pooled { len: *len, words: std::mem::take(words) },
        };
        std::mem::forget(std::mem::replace(target, moved));
    }

    #[inline(always)]
    pub(crate) fn is_pooled(&self) -> bool {
        matches!(self, Self::Pooled { .. })
    }
}

/// Free buffers by size. There are four sizes to each doubling, so at most a fifth of a buffer is wasted.
#[derive(Default)]
pub(super) struct Pool {
    free: Vec<Vec<Box<[u64]>>>,
    bytes: usize,
    surplus_until: Option<Instant>,
}

/// The index and the size in bytes of the smallest class that holds `len`.
#[inline]
fn class(len: usize) -> (usize, usize) {
    let last = (len - 1) | 63;
    let shift = last.ilog2() as usize - 2;
    (shift * 4 + (last >> shift & 3), ((last >> shift) + 1) << shift)
}

impl Pool {
    /// A payload of `len` bytes whose content is left over from its last use.
    #[inline(always)]
    pub(super) fn take(&mut self, len: usize) -> Payload {
        if len <= SHORT {
            return Payload::Inline { len: len as u32, words: [0; INLINE_WORDS] };
        }
        Payload::Pooled { len: len as u32, words: self.buffer(len) }
    }

    fn buffer(&mut self, len: usize) -> Box<[u64]> {
        let (index, size) = class(len);
        match self.free.get_mut(index).and_then(Vec::pop) {
            Some(words) => {
                self.bytes -= size;
                if self.bytes <= POOL_BYTES {
                    self.surplus_until = None;
                }
                words
            }
            None => {
                // A surplus of other sizes would only add to the peak.
                self.free_surplus();
                vec![0; size / 8].into()
            }
        }
    }

    fn free_surplus(&mut self) {
        self.surplus_until = None;
        for buffers in self.free.iter_mut().rev() {
            while self.bytes > POOL_BYTES
                && let Some(words) = buffers.pop()
            {
                self.bytes -= words.len() * 8;
            }
        }
    }

    /// Frees what a past flood left. Returns when to call again, if it is too early for that.
    pub(super) fn trim(&mut self, now: Instant) -> Option<Instant> {
        if self.bytes > POOL_BYTES && *self.surplus_until.get_or_insert(now + FLOOD_PAUSE) <= now {
            self.free_surplus();
        }
        self.surplus_until
    }

    /// A buffer that starts with `bytes`, which are too many to be inline.
    pub(super) fn fill(&mut self, bytes: Span<'_>) -> Box<[u64]> {
        let mut words = self.buffer(bytes.len());
        bytes.copy_to(words.as_mut_bytes());
        words
    }

    /// Makes `payload` a copy of `bytes`, in the buffer that it has if that will do.
    #[inline(always)]
    pub(super) fn refill(&mut self, payload: &mut Payload, bytes: Span<'_>) {
        match payload {
            Payload::Inline { len, words } if bytes.len() <= SHORT => {
                (*len, *words) = (bytes.len() as u32, bytes.words())
            }
            Payload::Pooled { len, words } if bytes.len() <= 8 * words.len() => {
                *len = bytes.len() as u32;
                bytes.copy_to(words.as_mut_bytes());
            }
            _ => self.replace(payload, bytes),
        }
    }

    #[cold]
    fn replace(&mut self, payload: &mut Payload, bytes: Span<'_>) {
        let old = std::mem::replace(payload, self.copy(bytes));
        self.put(old);
    }

    pub(super) fn copy(&mut self, bytes: Span<'_>) -> Payload {
        let mut payload = self.take(bytes.len());
        bytes.copy_to(payload.bytes_mut());
        payload
    }

    #[inline(always)]
    pub(super) fn put(&mut self, payload: Payload) {
        if let Payload::Pooled { words, .. } = payload {
            self.keep(words);
        }
    }

    #[inline(never)]
    fn keep(&mut self, words: Box<[u64]>) {
        let (index, size) = class(words.len() * 8);
        if self.bytes + size <= FLOOD_BYTES {
            if self.free.len() <= index {
                self.free.resize_with(index + 1, Vec::new);
            }
            self.free[index].push(words);
            self.bytes += size;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_buffers_of_a_flood_are_kept_until_it_is_over() {
        let (mut pool, now) = (Pool::default(), Instant::now());
        let flood: Vec<_> = (0..2000).map(|_| pool.take(16 << 10)).collect();
        flood.into_iter().for_each(|payload| pool.put(payload));
        assert_eq!((pool.trim(now), pool.bytes), (Some(now + FLOOD_PAUSE), 2000 * (16 << 10)));
        assert_eq!((pool.trim(now + FLOOD_PAUSE), pool.bytes), (None, POOL_BYTES));
    }
}
