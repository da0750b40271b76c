//! What our own RMAs need when a GPU's memory is at either end, and they go as frames.

pub(crate) mod from_gpu;
pub(crate) mod pending_writes;
pub(crate) mod to_gpu;

use std::collections::VecDeque;

use crate::protocol::rma::staging::from_gpu::FromGpu;
use crate::protocol::rma::staging::to_gpu::ToGpu;
use crate::protocol::wire::reached;

/// The most bytes of a connection that we have on their way to a GPU, ours or the peer's. The receiver cannot stop
/// reading its link, so this is what holds a transfer back to the GPU's pace.
pub(crate) const IN_FLIGHT: u64 = 16 << 20;
/// The most of those in one request, so that acks keep coming while more is sent.
pub(crate) const REQUEST_LEN: u64 = 2 << 20;
/// What the shortest piece counts for.
const PIECE_COST: u64 = 128;

#[derive(Default)]
pub(crate) struct Staging {
    pub(crate) inflow: ToGpu,
    pub(crate) outflow: FromGpu,
    /// The unacked requests: the position after each and its cost, and the sum of those.
    requests: VecDeque<(u32, u64)>,
    requested: u64,
}

impl Staging {
    pub(crate) fn may_request(&mut self, acked: u32) -> bool {
        while let Some(&(_, cost)) = self.requests.front().filter(|(end, _)| reached(acked, *end)) {
            self.requested -= cost;
            self.requests.pop_front();
        }
        self.requested + self.inflow.footprint() < IN_FLIGHT
    }

    pub(crate) fn note_request(&mut self, end: u32, len: u64, pieces: usize) {
        let cost = len.max(pieces as u64 * PIECE_COST);
        self.requested += cost;
        self.requests.push_back((end, cost));
    }
}
