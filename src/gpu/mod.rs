//! GPUs: their drivers, and the thread that copies between their memory and the host's.
//!
//! Only `cuda` knows a vendor. Another would offer the same few types, and the functions here would choose by kind.

mod buffers;
mod copier;
mod cuda;

use std::fmt;

pub(crate) use buffers::BUFFER_LEN;
pub(crate) use copier::{Batch, Copier, CopyTo, PendingCopy, Wakeup};
pub(crate) use cuda::{Allocation, Context};

use crate::error::Result;

/// A family of GPUs that share a driver. It displays as its name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GpuKind {
    /// NVIDIA's, through `libcuda.so.1`.
    Cuda,
}

impl fmt::Display for GpuKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cuda => "cuda",
        })
    }
}

/// One GPU of this process, from [`gpus`]. It displays as `cuda:0` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Gpu {
    /// Its driver.
    pub kind: GpuKind,
    /// Its number among the GPUs that the driver shows this process.
    pub ordinal: u32,
}

impl Gpu {
    /// The name of its model.
    pub fn name(self) -> Result<String> {
        cuda::name(self.ordinal)
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.kind, self.ordinal)
    }
}

/// Loads a driver, and lists its GPUs by their ordinals. The list is never empty.
///
/// # Errors
/// [`Error::Unavailable`](crate::Error::Unavailable) says why there is none.
pub fn gpus(kind: GpuKind) -> Result<Vec<Gpu>> {
    Ok((0..cuda::count()?).map(|ordinal| Gpu { kind, ordinal }).collect())
}

/// The GPU on which a range lies, provided that it is all in one allocation.
pub(crate) fn locate(kind: GpuKind, address: u64, len: usize) -> Result<Gpu> {
    cuda::locate(address, len).map(|ordinal| Gpu { kind, ordinal })
}

/// The GPU that has an address, if the processor cannot touch it. No driver is loaded or started for this.
pub(crate) fn owner_of(address: u64) -> Option<Gpu> {
    cuda::owner_of(address).map(|ordinal| Gpu { kind: GpuKind::Cuda, ordinal })
}
