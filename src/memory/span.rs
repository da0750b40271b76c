//! Bytes that another process may be changing, which can be copied but never borrowed as a slice.
#![allow(unsafe_code)]

use std::io::IoSlice;
use std::marker::PhantomData;
use std::ptr;

/// A readable range of memory. Its content can differ between two reads, so copy it before parsing it.
#[derive(Clone, Copy)]
#[repr(C)]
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

impl<'a> Span<'a> {
    pub(crate) fn from_io_slices(parts: &'a [IoSlice<'a>]) -> &'a [Self] {
        // SAFETY: an `IoSlice` is laid out as an `iovec`, which is a pointer and then a length, as a span is.
        unsafe { std::slice::from_raw_parts(parts.as_ptr().cast(), parts.len()) }
    }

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
        // SAFETY: every copy lies within `len` bytes of both ranges. Short ones are done as overlapping moves,
        // which saves the call to memcpy.
        unsafe {
            let ends = |size: usize| {
                ptr::copy_nonoverlapping(source, target, size);
                ptr::copy_nonoverlapping(source.add(len - size), target.add(len - size), size);
            };
            match len {
                8..=16 => ends(8),
                17..=32 => ends(16),
                33..=64 => ends(32),
                65.. => ptr::copy_nonoverlapping(source, target, len),
                4..=7 => ends(4),
                2..=3 => ends(2),
                1 => ends(1),
                0 => {}
            }
        }
    }

    /// The length of the parts joined.
    #[inline(always)]
    pub(crate) fn total(parts: &[Self]) -> usize {
        if let [part] = parts { part.len } else { parts.iter().fold(0, |sum, part| sum.saturating_add(part.len)) }
    }

    /// Copies the parts end to end.
    ///
    /// # Safety
    /// `target` must be writable for their total length, and overlap none of them.
    #[inline(always)]
    pub(crate) unsafe fn join(parts: &[Self], mut target: *mut u8) {
        for part in parts {
            // SAFETY: passed on to our caller.
            unsafe { part.copy_to_raw(target) };
            target = target.wrapping_add(part.len);
        }
    }

    pub(crate) fn to_vec(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.copy_to(&mut bytes);
        bytes
    }
}
