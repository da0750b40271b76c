//! The order in which an operation with `--pages` takes its pages, and the window of `--through window`.

use anyhow::Result;
use fabricci::{Access, Connection, Region, RemoteHandle, Rma, Window};

use crate::perf::plan::{Plan, Through};

/// The page numbers on each side. They are shuffled alike, so that every byte lands at the offset that it came from.
pub struct Pages {
    ours: Vec<u32>,
    theirs: Vec<u32>,
}

/// The same in every run and on both sides. Without `--pages` there is one page.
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

/// Lends the pages of each of the server's slots, if the plan says so.
pub fn window(plan: &Plan, region: &Region, connection: &Connection) -> Result<Option<Window>> {
    let pages = shuffled(plan);
    let buffers = (0..region.len()).step_by(plan.bytes());
    let starts = buffers.flat_map(|buffer| pages.iter().map(move |&page| buffer + page as usize * plan.size));
    let lend = || region.window(connection, Access::ReadWrite, starts.map(|start| start..start + plan.size));
    Ok((plan.through == Through::Window).then(lend).transpose()?)
}
