//! The memory of the RMA tests: a region cut into buffers of one operation each, their pages, and the window on them.
#![allow(unsafe_code)]

use anyhow::{Context, Result};
use fabricci::{Access, Connection, Endpoint, GpuKind, Region, RemoteHandle, Rma, Window};

use super::payload::Payload;
use crate::perf::plan::{MemoryKind, Plan, Through};

/// The size of each copy that first fills a region. Larger takes more memory, and smaller waits for a GPU more often.
const FILL_CHUNK: usize = 256 << 10;

pub struct Buffers {
    /// Comes before `_own`, so that it is deregistered before that memory is freed.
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
        // Only `--verify` needs a payload as large as an operation.
        let payload = Payload::new(if plan.verify { plan.bytes() } else { 0 }, plan.verify, thread);
        let buffers = Self { region, _own: own, size: plan.bytes(), count, payload };
        let filler = vec![0xa5; FILL_CHUNK.min(len)];
        for offset in (0..len).step_by(FILL_CHUNK) {
            buffers.region.copy_in(offset, &filler[..FILL_CHUNK.min(len - offset)])?;
        }
        Ok(buffers)
    }

    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Where the buffer of operation `number` starts.
    pub fn offset(&self, number: u64) -> usize {
        (number % self.count) as usize * self.size
    }

    /// Writes the bytes of operation `number` into its buffer.
    pub fn fill(&mut self, number: u64) -> Result<()> {
        Ok(self.region.copy_in(self.offset(number), self.payload.bytes(number))?)
    }

    /// Checks that the buffer of operation `number` holds the bytes of operation `source`.
    pub fn check(&mut self, number: u64, source: u64) -> Result<()> {
        let offset = self.offset(number);
        self.payload.check_fetched(source, |bytes| Ok(self.region.copy_out(offset, bytes)?))
    }
}

/// The page numbers on each side. They are shuffled alike, so that every byte lands at the offset that it came from.
pub struct Pages {
    ours: Vec<u32>,
    theirs: Vec<u32>,
}

/// An order of the pages that is the same in every run and on both sides. Without `--pages` there is one page.
fn shuffled(plan: &Plan) -> Vec<u32> {
    let (mut pages, mut state): (Vec<u32>, u64) = ((0..plan.pages.max(1)).collect(), 1);
    for at in 1..pages.len() {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        pages.swap(at, (state >> 33) as usize % (at + 1));
    }
    pages
}

impl Pages {
    pub fn new(plan: &Plan) -> Self {
        // A window does the shuffling for its side.
        let theirs = if plan.through == Through::Window { (0..plan.pages).collect() } else { shuffled(plan) };
        Self { ours: shuffled(plan), theirs }
    }

    #[inline(always)]
    pub fn rma<'a>(&'a self, plan: &Plan, local: &'a Region, remote: RemoteHandle) -> Rma<'a> {
        match plan.pages {
            0 => Rma::new(local, remote, plan.size),
            _ => Rma::pages(local, remote, plan.size, &self.ours, &self.theirs),
        }
    }
}

/// With `--through window`, opens a window on the pages of each of the server's buffers.
pub fn window(plan: &Plan, region: &Region, connection: &Connection) -> Result<Option<Window>> {
    let pages = shuffled(plan);
    let buffers = (0..region.len()).step_by(plan.bytes());
    let starts = buffers.flat_map(|buffer| pages.iter().map(move |&page| buffer + page as usize * plan.size));
    let open = || region.window(connection, Access::ReadWrite, starts.map(|start| start..start + plan.size));
    Ok((plan.through == Through::Window).then(open).transpose()?)
}
