//! The ways to make a region of host memory.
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
        let backing = self.shared().enter()?.protocol.links().allocate(len, access)?;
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
