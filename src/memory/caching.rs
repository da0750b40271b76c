//! Copying bulk data so that it suits the processor's caches.
#![allow(unsafe_code)]

use super::span::{Destination, Span};

/// A transfer this long would only push itself, and all else, out of the cache. A lower limit slows transfers that fit the
/// cache, and a higher one slows those that do not.
const UNCACHEABLE: u64 = 12 << 20;

/// A copy past the cache ends with a fence, which costs a shorter copy than this more than it saves.
const FENCED_COPY: usize = 4096;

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
        // SAFETY: passed on to our caller.
        unsafe { if bytes.len() < FENCED_COPY { bytes.copy_to_raw(target) } else { self.join(&[bytes], target) } }
    }

    /// # Safety
    /// As for [`Span::join`].
    #[inline]
    pub(crate) unsafe fn join(self, parts: &[Span<'_>], target: *mut u8) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Bypass {
            // SAFETY: passed on to our caller.
            return unsafe { stream(parts, target) };
        }
        // SAFETY: likewise.
        unsafe { Span::join(parts, target) }
    }
}

impl Destination<'_> {
    /// Copies as many of the bytes as fit, and becomes what follows them. Returns their number.
    #[inline]
    pub(crate) fn write(&mut self, bytes: Span<'_>, caching: Caching) -> usize {
        let (part, _) = bytes.split(self.len().min(bytes.len())).expect("within the span");
        // SAFETY: we are writable for this length and beyond it to our end, and a link's memory does not overlap us.
        unsafe {
            caching.copy(part, self.start());
            *self = Self::from_raw(self.start().add(part.len()), self.len() - part.len());
        }
        part.len()
    }

    /// Copies bytes that a link has reported into the destinations, as far as they go. Returns the rest.
    pub(crate) fn fill<'a>(
        destinations: impl IntoIterator<Item = Self>,
        mut bytes: Span<'a>,
        caching: Caching,
    ) -> Span<'a> {
        for mut destination in destinations {
            (_, bytes) = bytes.split(destination.write(bytes, caching)).expect("within the span");
        }
        bytes
    }
}

/// # Safety
/// As for [`Span::join`].
#[cfg(target_arch = "x86_64")]
unsafe fn stream(parts: &[Span<'_>], mut target: *mut u8) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    const LINE: usize = 64;
    for part in parts {
        let (head, rest) = part.split(part.len().min(target.addr().wrapping_neg() % LINE)).expect("within the span");
        let (lines, tail) = rest.split(rest.len() / LINE * LINE).expect("within the span");
        // SAFETY: the three pieces make up the part, and the second goes to an aligned address.
        unsafe {
            head.copy_to_raw(target);
            let (from, to) = (lines.start().cast::<__m128i>(), target.add(head.len()).cast::<__m128i>());
            (0..lines.len() / size_of::<__m128i>())
                .for_each(|at| _mm_stream_si128(to.add(at), _mm_loadu_si128(from.add(at))));
            tail.copy_to_raw(target.add(head.len() + lines.len()));
            target = target.add(part.len());
        }
    }
    // SAFETY: it has no conditions. It orders those stores before all later ones, as any others are.
    unsafe { _mm_sfence() };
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
