//! The limits on unfinished operations and queued bytes, and each connection's share of them.

/// The most that one message counts for in the endpoint's total, so that a long one which stalls leaves others room.
const HEAVIEST: usize = 4 << 20;

/// What a connection, or a whole endpoint, holds.
#[derive(Clone, Copy, Default)]
pub(super) struct Holding {
    /// Sends and RMAs that are unfinished, or whose event is not yet taken.
    pub(super) operations: usize,
    /// Bytes of messages that wait for the link.
    pub(super) bytes: usize,
}

/// A connection may hold no more than remains free, so alone it gets half. Where several have been full, it may hold
/// no more than its equal part of that, so their shares even out, and those that stall leave the others some.
pub(super) struct Budget {
    pub(super) held: Holding,
    pub(super) max: Holding,
    /// The connections that have been full, and have not rested since.
    contenders: usize,
    /// That number, or one.
    parts: usize,
}

impl Budget {
    pub(super) fn new(max: Holding) -> Self {
        Self { held: Holding::default(), max, contenders: 0, parts: 1 }
    }

    #[inline(always)]
    pub(super) fn allows_operation(&self, ours: &Holding) -> bool {
        // Many stalled peers together can leave nothing free, so a connection may always hold one operation.
        (ours.operations + 1).wrapping_mul(self.parts) + self.held.operations < self.max.operations
            || ours.operations == 0
    }

    pub(super) fn allows_bytes(&self, ours: &Holding, len: usize) -> bool {
        // Likewise it may always queue one message.
        (ours.bytes + len).saturating_mul(self.parts) + len + self.held.bytes <= self.max.bytes || ours.bytes == 0
    }

    #[inline(always)]
    pub(super) fn add_operation(&mut self, ours: &mut Holding) {
        ours.operations += 1;
        self.held.operations += 1;
    }

    #[inline(always)]
    pub(super) fn remove_operations(&mut self, ours: &mut Holding, count: usize) {
        ours.operations -= count;
        self.held.operations -= count;
    }

    pub(super) fn add_bytes(&mut self, ours: &mut Holding, len: usize) {
        ours.bytes += len;
        self.held.bytes += len.min(HEAVIEST);
    }

    pub(super) fn remove_bytes(&mut self, ours: &mut Holding, len: usize) {
        ours.bytes -= len;
        self.held.bytes -= len.min(HEAVIEST);
    }

    /// Sets a connection's flag, which says whether it is a contender.
    pub(super) fn set_contending(&mut self, flag: &mut bool, contending: bool) {
        self.contenders = self.contenders + usize::from(contending) - usize::from(std::mem::replace(flag, contending));
        self.parts = self.contenders.max(1);
    }
}
