//! The memory behind a region, as the protocol and the links see it.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::{ArenaSegment, Caching, Destination, Destinations, Extent, Joined, MAX_PARTS, Span, Spans};
use crate::error::{Error, Result, RmaFault};
use crate::gpu::{Batch, Copier, Gpu};
use crate::os::mapping::{self, Mapping};

/// Finding out whether memory maps a file costs as much as this many checks of a range, so it is done only after those.
const CHECKS_BEFORE_LOOKUP: u32 = 256;

/// What peers may do with a region. Its owner may always use it as the local side of an RMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// Nothing.
    Local,
    /// Read it.
    Read,
    /// Write it.
    Write,
    /// Read and write it.
    ReadWrite,
}

/// Which way an RMA moves bytes, seen from the side that starts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

impl Access {
    pub(crate) fn allows(self, direction: Direction) -> bool {
        matches!(
            (self, direction),
            (Self::ReadWrite, _) | (Self::Read, Direction::Read) | (Self::Write, Direction::Write)
        )
    }
}

/// Who owns a region's pages.
pub(crate) enum Backing {
    /// The caller, until deregistration.
    Borrowed(NonNull<u8>),
    /// The same, and nothing may write them.
    ReadOnly(NonNull<u8>),
    /// Nobody else, and nothing may write them.
    Kept(Bytes),
    Private(Mapping),
    /// Pages that same-host peers can map.
    Shared(ArenaSegment),
    /// The caller, until deregistration and the copier's draining. The address is a GPU's.
    Gpu(NonNull<u8>, Arc<Copier>),
    /// Other memories, which are all the host's or all one GPU's, and none of which is joined.
    Joined(Joined<Arc<Memory>>),
}

impl Backing {
    /// New pages. With `aliasable`, they can be [mapped twice](Mapping::alias).
    pub(crate) fn anonymous(len: usize, aliasable: bool) -> Result<Self> {
        let mapping = if aliasable { Mapping::aliasable(len.max(1)) } else { Mapping::private(len.max(1)) };
        mapping.map(Self::Private).map_err(|error| Error::os(format!("allocate {len} bytes"), error))
    }

    /// Gives its length too. `None` if there are no buffers, or they are longer than any memory.
    pub(crate) fn joining(buffers: impl Iterator<Item = Arc<Memory>>) -> Option<(Self, usize)> {
        let joined = Joined::new(buffers.map(|buffer| (buffer.len(), buffer)), |buffer| buffer.start().addr())?;
        let len = joined.len();
        Some((Self::Joined(joined), len))
    }
}

/// A region's bytes. Borrowed ones are touched only under the endpoint's lock, or through their `Region`,
/// so that none is touched after [`retire`](Self::retire).
pub(crate) struct Memory {
    start: NonNull<u8>,
    len: usize,
    access: Access,
    key: u64,
    is_program_memory: bool,
    is_read_only: bool,
    /// Equal to `key` while operations may use the bytes. A same-host peer reads it after copying from us.
    usable: AtomicU64,
    /// Whether borrowed memory maps a file, once that is known, and how many ranges were checked until then.
    maps_a_file: OnceLock<bool>,
    checks: AtomicU32,
    /// For a GPU's memory, what the first link with a say made of it.
    gpu_direct: OnceLock<Result<(), Box<str>>>,
    backing: Backing,
}

// SAFETY: the pointer is to plain bytes that are only ever copied, which any thread may do.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// `key` is random and not zero.
    ///
    /// # Safety
    /// The backing must hold `len` bytes, and a borrowed one must stay valid until `retire`.
    pub(crate) unsafe fn new(backing: Backing, len: usize, access: Access, key: u64) -> Self {
        let start = match &backing {
            Backing::Borrowed(start) | Backing::ReadOnly(start) | Backing::Gpu(start, _) => *start,
            Backing::Kept(bytes) => NonNull::from(&bytes[..]).cast(),
            Backing::Private(mapping) => mapping.start(),
            Backing::Shared(segment) => segment.open(key),
            Backing::Joined(joined) => joined.first().start,
        };
        let any_part = |has: fn(&Self) -> bool| matches!(&backing, Backing::Joined(joined) if joined.parts().any(|part| has(part)));
        let is_program_memory = matches!(backing, Backing::Borrowed(_) | Backing::ReadOnly(_) | Backing::Gpu(..))
            || any_part(Self::is_program_memory);
        let is_read_only = matches!(backing, Backing::ReadOnly(_) | Backing::Kept(_)) || any_part(Self::is_read_only);
        let (usable, maps_a_file, checks) = (AtomicU64::new(key), OnceLock::new(), AtomicU32::new(0));
        let gpu_direct = OnceLock::new();
        Self {
            start,
            len,
            access,
            key,
            is_program_memory,
            is_read_only,
            usable,
            maps_a_file,
            checks,
            gpu_direct,
            backing,
        }
    }

    /// The bytes of a long message, which no peer can name.
    pub(crate) fn keeping(bytes: Bytes) -> Arc<Self> {
        let len = bytes.len();
        // SAFETY: the backing has this length, and is not borrowed.
        Arc::new(unsafe { Self::new(Backing::Kept(bytes), len, Access::Local, 1) })
    }

    /// The same for a message in parts. `None` if there are none, or they are longer than any memory.
    pub(crate) fn keeping_parts(parts: impl Iterator<Item = Bytes>) -> Option<Arc<Self>> {
        let (backing, len) = Backing::joining(parts.map(Self::keeping))?;
        // SAFETY: the backing has this length, and none of it is borrowed.
        Some(Arc::new(unsafe { Self::new(backing, len, Access::Local, 1) }))
    }

    /// The processor must not touch it if it is a [GPU's](Self::gpu). If the memory is [joined](Self::is_joined), only its
    /// first part follows this address.
    pub(crate) fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn access(&self) -> Access {
        self.access
    }

    /// Tells this region from every other.
    pub(crate) fn key(&self) -> u64 {
        self.key
    }

    pub(crate) fn backing(&self) -> &Backing {
        &self.backing
    }

    /// Where the bytes are, unless in the host's memory.
    pub(crate) fn gpu(&self) -> Option<Gpu> {
        self.copier().map(|copier| copier.gpu())
    }

    #[inline]
    pub(crate) fn copier(&self) -> Option<&Arc<Copier>> {
        let first = if let Backing::Joined(joined) = &self.backing { joined.first() } else { self };
        if let Backing::Gpu(_, copier) = &first.backing { Some(copier) } else { None }
    }

    /// Notes that an adapter has this GPU memory, or why it has not.
    pub(crate) fn set_gpu_direct(&self, verdict: Result<(), String>) {
        self.gpu_direct.get_or_init(|| verdict.map_err(Into::into));
    }

    pub(crate) fn gpu_direct(&self) -> Result<(), &str> {
        match self.gpu_direct.get() {
            Some(verdict) => verdict.as_ref().copied().map_err(|reason| &**reason),
            None if self.gpu().is_none() => Err("the region is in the host's memory"),
            None => Err("the endpoint has no RDMA adapter"),
        }
    }

    pub(crate) fn is_joined(&self) -> bool {
        matches!(self.backing, Backing::Joined(_))
    }

    /// The buffer in which a range starts, and as much of the range as lies there. That is this memory and the whole range,
    /// unless it is a usable, joined one that holds the range's start.
    #[inline(always)]
    pub(crate) fn first_buffer(&self, range: Extent) -> (&Self, Extent) {
        match &self.backing {
            Backing::Joined(joined) if self.is_usable() => joined.find(range).map(|(part, range)| (&**part, range)),
            _ => None,
        }
        .unwrap_or((self, range))
    }

    /// Cuts ranges where they pass from one buffer to the next, and gives each piece as a range of its buffer.
    #[inline]
    pub(crate) fn by_buffer(&self, ranges: impl Iterator<Item = Extent>) -> impl Iterator<Item = (&Self, Extent)> {
        ranges.flat_map(move |range| {
            let mut rest = Some(range);
            std::iter::from_fn(
                #[inline(always)]
                move || {
                    let Extent { offset, len } = rest?;
                    let (buffer, piece) = self.first_buffer(rest?);
                    rest = (piece.len < len).then(|| Extent { offset: offset + piece.len, len: len - piece.len });
                    Some((buffer, piece))
                },
            )
        })
    }

    /// Adds a range to a batch of our copier, unless it is out of bounds or the memory is no longer usable. The batch
    /// must be sent, or dropped, before the memory is retired.
    #[must_use]
    pub(crate) fn add_to(&self, batch: &mut Batch, range: Extent) -> bool {
        let is_valid = self.copier().is_some_and(|copier| batch.is_for(copier))
            && self.is_usable()
            && self.contains(range.offset, range.len);
        for (buffer, Extent { offset, len }) in self.by_buffer(is_valid.then_some(range).into_iter()) {
            // SAFETY: the range is ours, and whoever retires it drains the copier before its owner has it back.
            unsafe { batch.push(buffer.start().addr() as u64 + offset, len as usize, offset != 0) };
        }
        is_valid
    }

    /// Whether the program registered any of it, so that it is valid only until it is deregistered.
    pub(crate) fn is_program_memory(&self) -> bool {
        self.is_program_memory
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    pub(crate) fn is_usable(&self) -> bool {
        self.usable.load(Ordering::Relaxed) != 0
    }

    pub(crate) fn usable_word(&self) -> &AtomicU64 {
        &self.usable
    }

    /// Shuts same-host peers out. Borrowed bytes also become unusable to our own operations.
    pub(crate) fn retire(&self) {
        if self.is_program_memory {
            self.usable.store(0, Ordering::SeqCst);
        }
        if let Backing::Shared(segment) = &self.backing {
            segment.close();
        }
        // A peer that has copied what the owner writes next must also see the word change. Pairs with its fence.
        fence(Ordering::SeqCst);
    }

    /// Keeps a same-host peer that was stopped in mid-copy from writing memory that has been retired.
    pub(crate) fn evict_writers(&self) {
        if let Backing::Shared(segment) = &self.backing {
            segment.evict_writers();
        }
    }

    /// Why a range within bounds could not be reached.
    pub(crate) fn fault(&self) -> RmaFault {
        if self.is_usable() { RmaFault::Transfer } else { RmaFault::Deregistered }
    }

    pub(crate) fn contains(&self, offset: u64, len: u64) -> bool {
        offset.checked_add(len).is_some_and(|end| end <= self.len as u64)
    }

    /// The address of a range, unless it is out of bounds, or the memory is no longer usable, is a GPU's or is joined.
    pub(crate) fn at(&self, offset: usize, len: usize) -> Option<*mut u8> {
        let is_flat = !matches!(self.backing, Backing::Gpu(..) | Backing::Joined(_));
        (self.is_usable() && is_flat && self.contains(offset as u64, len as u64))
            .then(|| self.start().wrapping_add(offset))
    }

    /// Like `at`, for a range that the processor is about to read or write. It is also `None` if that would raise
    /// `SIGBUS`, as the mapping of a file does on a full disk.
    #[inline]
    pub(crate) fn to_touch(&self, offset: usize, len: usize, direction: Direction) -> Option<*mut u8> {
        let start = self.at(offset, len)?;
        (!self.may_map_a_file() || mapping::fault_in(start, len, direction == Direction::Write)).then_some(start)
    }

    #[inline]
    fn may_map_a_file(&self) -> bool {
        let look_up = || mapping::maps_a_file(self.start().addr()..self.start().addr() + self.len).unwrap_or(true);
        self.is_program_memory()
            && self.maps_a_file.get().copied().unwrap_or_else(|| {
                self.checks.fetch_add(1, Ordering::Relaxed) < CHECKS_BEFORE_LOOKUP
                    || *self.maps_a_file.get_or_init(look_up)
            })
    }

    /// Whether a span of ours that was readable still is, since a file can be cut short at any time. Retiring changes nothing.
    pub(super) fn can_still_read(&self, span: Span<'_>) -> bool {
        let is_anonymous = !self.is_program_memory || self.maps_a_file.get() == Some(&false);
        is_anonymous || mapping::fault_in(span.start().cast_mut(), span.len(), false)
    }

    /// Like `span`, for a range that may not have been read before.
    fn span_to_read(&self, Extent { offset, len }: Extent) -> Option<Span<'_>> {
        let (offset, len) = (offset.try_into().ok()?, len.try_into().ok()?);
        // SAFETY: `to_touch` checked that the range is ours and still valid.
        self.to_touch(offset, len, Direction::Read).map(|start| unsafe { Span::from_raw(start, len) })
    }

    pub(crate) fn span(&self, offset: usize, len: usize) -> Option<Span<'_>> {
        // SAFETY: `at` checked that the range is ours and still valid.
        self.at(offset, len).map(|start| unsafe { Span::from_raw(start, len) })
    }

    /// A copy of the bytes of a message, unless there is no memory for one.
    pub(crate) fn to_vec(&self) -> Option<Vec<u8>> {
        let pieces = self.by_buffer([Extent { offset: 0, len: self.len as u64 }].into_iter());
        Span::concat(&pieces.map(|(buffer, range)| buffer.span_to_read(range)).collect::<Option<Spans<'_>>>()?)
    }

    /// The buffer that holds a span, and the span's offset there.
    pub(crate) fn buffer_of(&self, span: Span<'_>) -> Option<(&Self, usize)> {
        let buffer = match &self.backing {
            Backing::Joined(joined) => joined.at_address(span.start().addr()).filter(|_| self.is_usable())?,
            _ => self,
        };
        let offset = span.start().addr().checked_sub(buffer.start().addr())?;
        buffer.at(offset, span.len()).map(|_| (buffer, offset))
    }

    pub(crate) fn piece(self: &Arc<Self>, span: Span<'_>) -> Option<Piece<'_>> {
        self.buffer_of(span).map(|_| Piece { memory: self, start: span.start().cast_mut(), len: span.len() })
    }

    /// Appends the first ranges, as many as a frame may have, and returns their length. `None` is as for `to_touch`.
    pub(crate) fn gather<'a>(&'a self, extents: impl Iterator<Item = Extent>, spans: &mut Spans<'a>) -> Option<usize> {
        let add = |total, (buffer, extent): (&'a Self, Extent)| {
            spans.push(buffer.span_to_read(extent)?);
            Some(total + extent.len as usize)
        };
        // Looking for seams would slow a list of tiny pieces by a tenth.
        match self.is_joined() {
            true => self.by_buffer(extents).take(MAX_PARTS).try_fold(0, add),
            false => extents.take(MAX_PARTS).map(|extent| (self, extent)).try_fold(0, add),
        }
    }

    /// The first ranges, as many as one read may have, to be written. `None` is as for `to_touch`.
    pub(crate) fn destinations(&self, extents: impl Iterator<Item = Extent>) -> Option<Destinations<'_>> {
        self.by_buffer(extents).take(MAX_PARTS).map(|(buffer, extent)| buffer.place(extent)).collect()
    }

    fn place(&self, extent: Extent) -> Option<Destination<'_>> {
        let (offset, len) = (extent.offset.try_into().ok()?, extent.len.try_into().ok()?);
        let start = self.to_touch(offset, len, Direction::Write).filter(|_| !self.is_read_only())?;
        // SAFETY: the range is ours, still valid, and not read-only.
        Some(unsafe { Destination::from_raw(start, len) })
    }

    /// Copies bytes that a link has reported into ranges of their total length. Returns whether it could.
    #[must_use]
    pub(crate) fn store(&self, extents: impl Iterator<Item = Extent>, bytes: Span<'_>, caching: Caching) -> bool {
        self.by_buffer(extents)
            .try_fold(bytes, |bytes, (buffer, extent)| Some(Destination::fill([buffer.place(extent)?], bytes, caching)))
            .is_some()
    }
}

/// A checked range of a region.
#[derive(Clone, Copy)]
pub(crate) struct Piece<'a> {
    memory: &'a Arc<Memory>,
    start: *mut u8,
    len: usize,
}

impl<'a> Piece<'a> {
    pub(crate) fn memory(self) -> &'a Arc<Memory> {
        self.memory
    }

    pub(crate) fn start(self) -> *mut u8 {
        self.start
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the word is ours. The write is volatile because only another process can see it.
        unsafe { self.usable.as_ptr().write_volatile(0) };
        // As in `retire`, since the backing is freed next.
        fence(Ordering::SeqCst);
    }
}
