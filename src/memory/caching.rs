//! Copying bulk data so that it suits the processor's caches.
#![allow(unsafe_code)]

use super::span::{Destination, Span};

/// A transfer this long would only push itself, and all else, out of the cache. A lower limit slows transfers that fit the
/// cache, and a higher one slows those that do not.
const UNCACHEABLE: u64 = 12 << 20;

/// How the bytes of a transfer are stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caching {
    Usual,
    /// Past the cache, which saves reading each line before it is written.
    Bypass,
}

impl Caching {
    pub(crate) fn of_transfer(len: u64) -> Self {
        if len < UNCACHEABLE { Self::Usual } else { Self::Bypass }
    }

    /// # Safety
    /// As for [`Span::copy_to_raw`].
    #[inline]
    pub(crate) unsafe fn copy(self, bytes: Span<'_>, target: *mut u8) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Bypass && bytes.len() >= 4096 {
            // SAFETY: passed on to our caller.
            return unsafe { stream(bytes, target) };
        }
        // SAFETY: likewise.
        unsafe { bytes.copy_to_raw(target) }
    }
}

impl Destination<'_> {
    /// Copies bytes that a link has reported into the destinations, as far as they go. Returns the rest.
    pub(crate) fn fill<'a>(
        destinations: impl IntoIterator<Item = Self>,
        mut bytes: Span<'a>,
        caching: Caching,
    ) -> Span<'a> {
        for destination in destinations {
            let part;
            (part, bytes) = bytes.split(destination.len().min(bytes.len())).expect("within the span");
            // SAFETY: the destination is writable for this length, and a link's memory does not overlap it.
            unsafe { caching.copy(part, destination.start()) };
        }
        bytes
    }
}

/// # Safety
/// As for [`Span::copy_to_raw`].
#[cfg(target_arch = "x86_64")]
unsafe fn stream(bytes: Span<'_>, target: *mut u8) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    const LINE: usize = 64;
    let (head, rest) = bytes.split(bytes.len().min(target.addr().wrapping_neg() % LINE)).expect("within the span");
    let (lines, tail) = rest.split(rest.len() / LINE * LINE).expect("within the span");
    // SAFETY: the three parts make up the span, and the second goes to an aligned address. The fence orders its stores
    // before all later ones, as any others are.
    unsafe {
        head.copy_to_raw(target);
        let (from, to) = (lines.start().cast::<__m128i>(), target.add(head.len()).cast::<__m128i>());
        (0..lines.len() / size_of::<__m128i>())
            .for_each(|at| _mm_stream_si128(to.add(at), _mm_loadu_si128(from.add(at))));
        _mm_sfence();
        tail.copy_to_raw(target.add(head.len() + lines.len()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_past_the_cache_writes_just_its_range_at_any_alignment() {
        let source: Vec<u8> = (0..4300).map(|at| (at % 251 + 1) as u8).collect();
        for (offset, len) in (0..70).flat_map(|offset| [4096, 4097, 4159, 4200].map(|len| (offset, len))) {
            let mut target = vec![0; 4300];
            // SAFETY: the target holds this range.
            unsafe { Caching::Bypass.copy(source[3..][..len].into(), target.as_mut_ptr().add(offset)) };
            assert_eq!(target, [&vec![0; offset], &source[3..][..len], &vec![0; 4300 - offset - len]].concat());
        }
    }
}
