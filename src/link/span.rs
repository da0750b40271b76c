//! Bytes that another process may be changing, which can be copied but never borrowed as a slice.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;

/// A readable range of memory. Its content can differ between two reads, so copy it before parsing it.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    start: *const u8,
    len: usize,
    life: PhantomData<&'a [u8]>,
}

impl<'a> From<&'a [u8]> for Span<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), life: PhantomData }
    }
}

impl Span<'_> {
    /// # Safety
    /// The range must stay mapped and readable for the span's lifetime.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self { start, len, life: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// The first `at` bytes and the rest, or `None` if there are fewer.
    #[inline]
    pub(crate) fn split(self, at: usize) -> Option<(Self, Self)> {
        let rest = self.len.checked_sub(at)?;
        Some((Self { len: at, ..self }, Self { start: self.start.wrapping_add(at), len: rest, ..self }))
    }

    /// Copies the span to the front of `target`, which must be long enough.
    #[inline(always)]
    pub(crate) fn copy_to(self, target: &mut [u8]) {
        // SAFETY: the slice is writable for our length, and being exclusive it does not overlap us.
        unsafe { self.copy_to_raw(target[..self.len].as_mut_ptr()) }
    }

    /// # Safety
    /// `target` must be writable for the span's length, and not overlap it.
    #[inline(always)]
    pub(crate) unsafe fn copy_to_raw(self, target: *mut u8) {
        let (source, len) = (self.start, self.len);
        // SAFETY: every copy lies within `len` bytes of both ranges. Short ones are done as two overlapping
        // moves, which saves the call to memcpy.
        unsafe {
            match len {
                8..=16 => {
                    ptr::copy_nonoverlapping(source, target, 8);
                    ptr::copy_nonoverlapping(source.add(len - 8), target.add(len - 8), 8);
                }
                17..=32 => {
                    ptr::copy_nonoverlapping(source, target, 16);
                    ptr::copy_nonoverlapping(source.add(len - 16), target.add(len - 16), 16);
                }
                33..=64 => {
                    ptr::copy_nonoverlapping(source, target, 32);
                    ptr::copy_nonoverlapping(source.add(len - 32), target.add(len - 32), 32);
                }
                _ => ptr::copy_nonoverlapping(source, target, len),
            }
        }
    }

    /// The span's word at `index`, in memory order and padded with zeros.
    #[inline(always)]
    pub(crate) fn word(self, index: usize) -> u64 {
        let (at, mut bytes) = (8 * index, [0; 8]);
        if at + 8 <= self.len {
            // SAFETY: the word lies within the span.
            return unsafe { self.start.add(at).cast::<u64>().read_unaligned() };
        } else if at >= self.len {
            return 0;
        }
        Self { start: self.start.wrapping_add(at), len: self.len - at, ..self }.copy_to(&mut bytes);
        u64::from_ne_bytes(bytes)
    }

    pub(crate) fn to_vec(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.copy_to(&mut bytes);
        bytes
    }
}
