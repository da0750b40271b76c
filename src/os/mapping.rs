//! Owned memory mappings.
//!
//! Whatever takes pages from an address goes through libc, and not by rustix's own system calls. libfabric and MPI cache
//! the pages that they have pinned, and learn of a change only by hooking libc's functions.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Readable and writable pages, unmapped on drop.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping hands out only raw pointers and atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed pages that cost nothing until touched.
    pub(crate) fn private(len: usize) -> Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        Self::own(unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE) }?, len)
    }

    /// The same, for pages that can have an [alias](Self::alias). A forked child shares them.
    pub(crate) fn aliasable(len: usize) -> Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        Self::own(unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED) }?, len)
    }

    /// Maps the same pages again. This fails for private ones.
    ///
    /// # Safety
    /// The range must start on a page, and be mapped.
    pub(crate) unsafe fn alias(start: *mut u8, len: usize) -> Result<Self> {
        // SAFETY: with an old length of zero, the kernel leaves the original as it is.
        Self::own(unsafe { mm::mremap(start.cast(), 0, len, MremapFlags::MAYMOVE) }?, len)
    }

    /// Puts private, zeroed pages in the place of these, in one step. If the system will not promise that many, any
    /// access faults instead.
    pub(crate) fn replace_with_scratch(&self) {
        let (start, flags) = (self.start.as_ptr(), MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the range is ours, and is only ever reached through raw pointers and atomics.
        unsafe {
            let _ = map_over(start, self.len, READ_WRITE, flags, None)
                .or_else(|_| map_over(start, self.len, ProtFlags::empty(), flags, None))
                .or_else(|_| mm::mprotect(start.cast(), self.len, MprotectFlags::empty()));
        }
    }

    /// Makes the pages from `skipped` on a private copy, which no write to the file changes any more. The mapping must
    /// be of `file` at `offset`. No write by another thread of ours is lost meanwhile.
    pub(crate) fn unshare(&self, file: BorrowedFd<'_>, offset: u64, skipped: usize) -> Result<()> {
        let (start, len) = (self.start.as_ptr().wrapping_add(skipped), self.len - skipped);
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the range is ours, and keeps its content.
        let map = |flags| unsafe { map_over(start, len, READ_WRITE, flags, Some((file, offset + skipped as u64))) };
        // A failed attempt may have removed the old mapping.
        map(flags).inspect_err(|_| _ = map(MapFlags::SHARED))?;
        // A page is copied at its first write.
        for page in (skipped..self.len).step_by(page_size()) {
            let _ = self.word(page).fetch_update(Ordering::Relaxed, Ordering::Relaxed, Some);
        }
        Ok(())
    }

    /// Leaves the pages out of a forked child.
    pub(crate) fn keep_from_children(&self) {
        // SAFETY: a child never uses or unmaps what its parent's endpoints own.
        let _ = unsafe { mm::madvise(self.start.as_ptr().cast(), self.len, Advice::LinuxDontFork) };
    }

    /// Maps part of a file, having checked that no access can ever fault past its end.
    pub(crate) fn shared(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        let size = sealed_len(file)?;
        if offset.checked_add(len as u64).is_none_or(|end| end > size) {
            return Err(Errno::INVAL);
        }
        Self::view(file, offset, len)
    }

    /// Maps part of a file that may reach past its end. The caller must touch only what lies within [`sealed_len`].
    pub(crate) fn view(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        Self::own(unsafe { mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, offset) }?, len)
    }

    fn own(start: *mut std::ffi::c_void, len: usize) -> Result<Self> {
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len })
    }

    pub(crate) fn into_raw(self) -> *mut u8 {
        std::mem::ManuallyDrop::new(self).start.as_ptr()
    }

    /// # Safety
    /// The start must be from `into_raw` of a mapping of this length, and be used once.
    pub(crate) unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        // SAFETY: a mapping's start is not null.
        Self { start: unsafe { NonNull::new_unchecked(start) }, len }
    }

    #[inline(always)]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Gives the system back the whole pages in a range of a shared mapping. They read as zeros afterwards, in every
    /// process.
    pub(crate) fn free_pages(&self, range: std::ops::Range<usize>) {
        self.advise(range, libc::MADV_REMOVE);
    }

    /// The same for a private mapping, and for a last page that the range only begins.
    pub(crate) fn free_private_pages(&self, range: std::ops::Range<usize>) {
        self.advise(range.start..range.end.next_multiple_of(page_size()), libc::MADV_DONTNEED);
    }

    fn advise(&self, range: std::ops::Range<usize>, advice: libc::c_int) {
        let (start, end) =
            (range.start.next_multiple_of(page_size()), range.end.min(self.len) / page_size() * page_size());
        if start < end {
            // SAFETY: the pages are ours, and are only ever reached through raw pointers and atomics.
            unsafe { libc::madvise(self.start.as_ptr().add(start).cast(), end - start, advice) };
        }
    }

    /// The aligned word at a byte offset.
    #[inline(always)]
    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset + 8 <= self.len);
        // SAFETY: the word is aligned and mapped for as long as `self` lives.
        unsafe { AtomicU64::from_ptr(self.start.as_ptr().add(offset).cast()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whatever points into it holds the mapping alive.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// Replaces the pages of a range with those of a file at an offset, or else with new ones.
///
/// # Safety
/// The range must be the caller's own, with no reference into it that the change would break.
unsafe fn map_over(
    start: *mut u8,
    len: usize,
    rights: ProtFlags,
    flags: MapFlags,
    file: Option<(BorrowedFd<'_>, u64)>,
) -> Result<()> {
    let flags = flags.bits() as libc::c_int | libc::MAP_FIXED | if file.is_none() { libc::MAP_ANONYMOUS } else { 0 };
    let (file, offset) = file.map_or((-1, 0), |(file, offset)| (file.as_raw_fd(), offset as libc::off_t));
    // SAFETY: passed on to our caller.
    match unsafe { libc::mmap(start.cast(), len, rights.bits() as libc::c_int, flags, file, offset) } {
        libc::MAP_FAILED => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::NOMEM)),
        _ => Ok(()),
    }
}

/// Whether the processor can read the byte at `start`. Before Linux 5.14 the answer is always no.
pub(crate) fn is_known_readable(start: *mut u8) -> bool {
    let page = start.map_addr(|address| address / page_size() * page_size());
    // SAFETY: the advice changes no content and no mapping's rights, whatever the range.
    unsafe { mm::madvise(page.cast(), 1, Advice::LinuxPopulateRead) }.is_ok()
}

/// Faults a range in, and returns false if touching it would raise `SIGBUS`. Before Linux 5.14 the answer is always yes.
pub(crate) fn fault_in(start: *mut u8, len: usize, to_write: bool) -> bool {
    let before = start.addr() % page_size();
    let advice = if to_write { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: the advice changes no content and no mapping's rights, whatever the range.
    let outcome = unsafe { mm::madvise(start.wrapping_sub(before).cast(), before + len, advice) };
    len == 0 || !matches!(outcome, Err(Errno::FAULT | Errno::HWPOISON))
}

/// Whether any of a range of addresses maps a file.
pub(crate) fn maps_a_file(range: std::ops::Range<usize>) -> std::io::Result<bool> {
    use std::io::{BufRead, BufReader, ErrorKind};
    // Each line is `start-end rights offset device inode name`, and they are in order.
    for line in BufReader::new(std::fs::File::open("/proc/self/maps")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        let [start, end, ..] = line.split(['-', ' ']).collect::<Vec<_>>()[..] else { continue };
        let address = |text| usize::from_str_radix(text, 16).map_err(|_| ErrorKind::InvalidData);
        if address(start)? >= range.end {
            break;
        } else if address(end)? > range.start && line.split(' ').nth(4) != Some("0") {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Gives the system back the whole pages in a range of private memory. They read as zeros afterwards.
///
/// # Safety
/// The range must be the caller's own, with no reference into it.
pub(crate) unsafe fn free_private_pages(start: *mut u8, len: usize) {
    let skipped = start.align_offset(page_size());
    let len = len.saturating_sub(skipped) / page_size() * page_size();
    if len != 0 {
        // SAFETY: passed on to our caller.
        unsafe { libc::madvise(start.wrapping_add(skipped).cast(), len, libc::MADV_DONTNEED) };
    }
}

/// Has the allocator give the system back its free pages. glibc would keep all that lie below one that is in use.
pub(crate) fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Asks that the private memory in a range be given huge pages, which are several times quicker to fault in.
pub(crate) fn prefer_huge_pages(start: *mut u8, len: usize) {
    const WORTHWHILE: usize = 4 << 20;
    let skipped = start.align_offset(page_size());
    if len >= WORTHWHILE {
        let len = (len - skipped) / page_size() * page_size();
        // SAFETY: the advice changes no content and no mapping's rights, whatever the range.
        let _ = unsafe { mm::madvise(start.wrapping_add(skipped).cast(), len, Advice::LinuxHugepage) };
    }
}

/// Whether a fork gives the child its own copy of the private pages that an adapter has pinned, as Linux does from 5.12.
pub(crate) fn fork_copies_pinned_pages() -> bool {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next(), numbers.next()) >= (Some(5), Some(12))
}

/// A nameless file in memory that can grow but never shrink.
pub(crate) fn memory_file(label: &str) -> Result<OwnedFd> {
    let file = fs::memfd_create(label, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// The length of a file that can never shrink.
pub(crate) fn sealed_len(file: BorrowedFd<'_>) -> Result<u64> {
    let is_sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
    if is_sealed { Ok(fs::fstat(file)?.st_size as u64) } else { Err(Errno::INVAL) }
}

pub(crate) fn grow(file: BorrowedFd<'_>, size: u64) -> Result<()> {
    // Past this limit the kernel would not return an error but kill us with SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| size > limit) {
        return Err(Errno::FBIG);
    }
    fs::ftruncate(file, size)
}

/// Gives the system back a range of a file. It reads as zeros afterwards, in every process.
pub(crate) fn punch_hole(file: BorrowedFd<'_>, offset: u64, len: u64) {
    let _ = fs::fallocate(file, fs::FallocateFlags::PUNCH_HOLE | fs::FallocateFlags::KEEP_SIZE, offset, len);
}

/// What tells a file from every other that exists now.
pub(crate) fn identity(file: BorrowedFd<'_>) -> Result<(u64, u64)> {
    fs::fstat(file).map(|status| (status.st_dev, status.st_ino))
}
