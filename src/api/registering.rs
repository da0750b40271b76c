//! The ways to make a region of host memory, or of other regions.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use bytes::Bytes;

use super::region::{Owner, check_len};
use super::{Endpoint, Region};
use crate::error::{Error, Result};
use crate::gpu;
use crate::memory::{Access, Backing};
use crate::os::mapping::is_known_readable;

impl Endpoint {
    /// Allocates a zeroed, page-aligned region. This is the fastest kind: a peer on the same host copies to
    /// and from it directly.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Region> {
        check_len(len)?;
        let backing = self.shared().enter()?.protocol.links().allocate(len)?;
        // SAFETY: the backing was made for this length, and is not borrowed.
        unsafe { Region::new(self.shared(), backing, len, access) }
    }

    /// Makes a vector's bytes a region, with no copy. [`Region::into_vec`] gives it back.
    ///
    /// ```
    /// let endpoint = fabricci::Endpoint::bind("sm://")?;
    /// let region = endpoint.adopt(vec![0; 4096], fabricci::Access::Write)?;
    /// // A peer that has `region.handle()` writes it.
    /// assert_eq!(region.into_vec()?.len(), 4096);
    /// # Ok::<_, fabricci::Error>(())
    /// ```
    pub fn adopt(&self, mut bytes: Vec<u8>, access: Access) -> Result<Region> {
        let backing = Backing::Borrowed(NonNull::new(bytes.as_mut_ptr()).expect("a vector's pointer is never null"));
        // SAFETY: the region keeps the vector, and makes no reference to its bytes, until it is deregistered.
        Ok(unsafe { Region::new(self.shared(), backing, bytes.len(), access) }?.owning(Owner::Vec(bytes)))
    }

    /// Makes a region of bytes that nothing may change, with no copy. Peers can read it, and we can write from it.
    pub fn share(&self, bytes: impl Into<Bytes>) -> Result<Region> {
        let bytes = bytes.into();
        let backing = Backing::ReadOnly(NonNull::from(&bytes[..]).cast());
        // SAFETY: the region keeps the bytes until it is deregistered.
        Ok(unsafe { Region::new(self.shared(), backing, bytes.len(), Access::Read) }?.owning(Owner::Bytes(bytes)))
    }

    /// Makes any of the caller's own memory a region, unless it is a [GPU's](Self::register_gpu).
    ///
    /// # Safety
    /// The range must stay valid until the region is deregistered or dropped, or the endpoint is dropped. It must
    /// be writable if `access` or a window lets peers write, or if it is the target of a read or of [`Region::copy_in`].
    /// No Rust reference to it may be in use while something writes it.
    pub unsafe fn register(&self, start: *mut u8, len: usize, access: Access) -> Result<Region> {
        self.shared().check_process()?;
        check_len(len)?;
        check_is_host_memory(start, len)?;
        let start = NonNull::new(start).ok_or_else(|| Error::invalid("cannot register a null pointer"))?;
        // SAFETY: the caller keeps the range valid until the region, or its endpoint, retires it.
        unsafe { Region::new(self.shared(), Backing::Borrowed(start), len, access) }
    }

    /// Lays regions end to end as one, with one handle. Ranges, pages and windows may cross from one part into the next, so
    /// a transfer over many buffers is one call and one completion.
    ///
    /// The result owns the parts, and has their access. Their own handles and windows last as long as it does.
    ///
    /// ```
    /// use fabricci::{Access, Endpoint};
    ///
    /// let endpoint = Endpoint::bind("sm://")?;
    /// let layers = (0..32).map(|_| endpoint.adopt(vec![0; 4096], Access::Write)).collect::<Result<Vec<_>, _>>()?;
    /// let cache = endpoint.join(layers)?;
    /// assert_eq!(cache.handle().region_len(), 32 * 4096);
    /// # Ok::<_, fabricci::Error>(())
    /// ```
    ///
    /// # Errors
    /// There is no part, or [`Error::Piece`] names one that is revoked or another endpoint's, or that differs from the first
    /// in its access or in being on a GPU. The parts are then dropped.
    pub fn join(&self, parts: impl IntoIterator<Item = Region>) -> Result<Region> {
        let parts: Vec<Region> = parts.into_iter().collect();
        let first = parts.first().ok_or_else(|| Error::invalid("cannot join an empty list of regions"))?;
        for (index, part) in parts.iter().enumerate() {
            if let Some(reason) = self.obstacle_to_joining(first, part)? {
                return Err(Error::Piece { index, reason });
            }
        }
        let buffers = parts.iter().flat_map(|part| match part.memory().backing() {
            Backing::Joined(joined) => joined.parts().collect(),
            _ => vec![part.memory()],
        });
        let joined = Backing::joining(buffers.cloned());
        let (backing, len) = joined.ok_or_else(|| Error::invalid("the regions are longer than any memory"))?;
        check_len(len)?;
        // SAFETY: the region keeps the parts, and so their memory, until it is deregistered.
        Ok(unsafe { Region::new(self.shared(), backing, len, first.access()) }?.owning(Owner::Parts(parts)))
    }

    fn obstacle_to_joining(&self, first: &Region, part: &Region) -> Result<Option<String>> {
        let place = |region: &Region| region.gpu().map_or("the host's memory".into(), |gpu| format!("the GPU {gpu}"));
        Ok(if !part.belongs_to(self.shared()) {
            Some("belongs to another endpoint".into())
        } else if !part.is_open()? {
            Some("has been revoked".into())
        } else if part.access() != first.access() {
            Some(format!("has the access {:?}, and the first has {:?}", part.access(), first.access()))
        } else {
            (part.gpu() != first.gpu()).then(|| format!("is in {}, and the first in {}", place(part), place(first)))
        })
    }
}

/// Refuses an address that the processor would fault on, if a driver that is in use says so.
fn check_is_host_memory(start: *mut u8, len: usize) -> Result<()> {
    // Looking for a driver that is not loaded searches the file system.
    if len == 0 || is_known_readable(start) {
        return Ok(());
    }
    gpu::owner_of(start.addr() as u64).map_or(Ok(()), |gpu| {
        Err(Error::invalid(format!("the address {start:p} is in the memory of the GPU {gpu}: use register_gpu")))
    })
}
