//! Bytes that another process may be changing, which can be copied but never borrowed as a slice.
#![allow(unsafe_code)]

use std::io::IoSlice;
use std::marker::PhantomData;
use std::ptr;

use smallvec::SmallVec;

/// The most parts of a region in one frame or one read. With a few more they still fit one system call.
pub(crate) const MAX_PARTS: usize = 1000;

pub(crate) type Spans<'a> = SmallVec<[Span<'a>; 4]>;
pub(crate) type Destinations<'a> = SmallVec<[Destination<'a>; 4]>;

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

    #[inline(always)]
    pub(crate) fn start(self) -> *const u8 {
        self.start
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

    /// The parts joined, unless there is no memory for that.
    pub(crate) fn concat(parts: &[Self]) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(Self::total(parts)).ok()?;
        Self::append(parts, &mut bytes);
        Some(bytes)
    }

    #[inline(always)]
    pub(crate) fn append(parts: &[Self], bytes: &mut Vec<u8>) {
        let len = Self::total(parts);
        bytes.reserve(len);
        // SAFETY: the vector has room for this much more, all of which is written first.
        unsafe {
            Self::join(parts, bytes.as_mut_ptr().add(bytes.len()));
            bytes.set_len(bytes.len() + len);
        }
    }

    pub(crate) fn to_vec(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.copy_to(&mut bytes);
        bytes
    }
}

/// A writable range of memory, for bytes that are arriving.
#[repr(C)]
pub(crate) struct Destination<'a> {
    start: *mut u8,
    len: usize,
    life: PhantomData<&'a mut [u8]>,
}

impl<'a> From<&'a mut [u8]> for Destination<'a> {
    #[inline(always)]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), life: PhantomData }
    }
}

impl Destination<'_> {
    /// # Safety
    /// The range must stay mapped and writable for the destination's lifetime, and be no link's own memory.
    pub(crate) unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self { start, len, life: PhantomData }
    }

    /// Copies as much of `bytes` as fits from `offset` on, and returns that length.
    #[cfg(feature = "tls")]
    pub(crate) fn write_at(&mut self, offset: usize, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.len.saturating_sub(offset));
        // SAFETY: that many bytes from `offset` are within our range, which no link's own bytes overlap.
        unsafe { Span::from(&bytes[..len]).copy_to_raw(self.start.wrapping_add(offset)) };
        len
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.start
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }
}
