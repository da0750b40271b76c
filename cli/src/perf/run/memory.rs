//! The memory of the RMA tests: a region cut into slots of one operation each.
#![allow(unsafe_code)]

use anyhow::{Context, Result};
use fabricci::{Access, Endpoint, GpuKind, Region};

use super::payload::Payload;
use crate::perf::plan::{MemoryKind, Plan};

/// How much is first written at a time. Each copy to a GPU is waited for.
const FILL_CHUNK: usize = 256 << 10;

pub struct Buffers {
    /// Comes before `_own`, so that it is deregistered before that is freed.
    region: Region,
    _own: Vec<u8>,
    size: usize,
    count: u64,
    payload: Payload,
}

impl Buffers {
    /// Makes the region, and writes all of it so that no page is first touched while the clock runs.
    pub fn new(endpoint: &Endpoint, plan: &Plan, count: u64, thread: usize) -> Result<Self> {
        let len = plan.bytes() * count as usize;
        let mut own = Vec::<u8>::new();
        let region = match plan.memory {
            MemoryKind::Allocated => endpoint.allocate(len, Access::ReadWrite)?,
            MemoryKind::Cuda => endpoint.allocate_gpu(fabricci::gpus(GpuKind::Cuda)?[0], len, Access::ReadWrite)?,
            MemoryKind::Registered => {
                let page = rustix::param::page_size();
                own.try_reserve_exact(len + page).with_context(|| format!("cannot allocate {len} bytes"))?;
                own.resize(len + page, 0);
                let start = own.as_mut_ptr();
                // SAFETY: `own` holds `len` writable bytes after its first page boundary. It is never used again,
                // and is freed only after the region is dropped.
                unsafe { endpoint.register(start.add(start.addr().wrapping_neg() % page), len, Access::ReadWrite)? }
            }
        };
        // Only a checked run needs buffers as large as an operation.
        let payload = Payload::new(if plan.verify { plan.bytes() } else { 0 }, plan.verify, thread);
        let buffers = Self { region, _own: own, size: plan.bytes(), count, payload };
        let filler = vec![0xa5; FILL_CHUNK.min(len)];
        (0..len)
            .step_by(FILL_CHUNK)
            .try_for_each(|offset| buffers.region.copy_in(offset, &filler[..FILL_CHUNK.min(len - offset)]))?;
        Ok(buffers)
    }

    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Where the slot of operation `number` starts.
    pub fn offset(&self, number: u64) -> usize {
        (number % self.count) as usize * self.size
    }

    /// Writes the bytes of operation `number` into its slot.
    pub fn fill(&mut self, number: u64) -> Result<()> {
        Ok(self.region.copy_in(self.offset(number), self.payload.bytes(number))?)
    }

    /// Checks that the slot of operation `number` holds the bytes of operation `source`.
    pub fn check(&mut self, number: u64, source: u64) -> Result<()> {
        let offset = self.offset(number);
        self.payload.check_fetched(source, |bytes| Ok(self.region.copy_out(offset, bytes)?))
    }
}
