//! The limits on unfinished operations and queued bytes, and each connection's share of them.

/// A connection that may be the first of many to get busy starts with this fraction of the limits at least. More would be a
/// lead that the others never make up, and less would refuse an ordinary burst.
const FIRST_PARTS: usize = 32;

/// What a connection, or a whole endpoint, holds.
#[derive(Clone, Copy, Default)]
pub(crate) struct Holding {
    /// Sends and RMAs that are unfinished, or whose event is not yet taken.
    pub(crate) operations: usize,
    /// Bytes of messages that wait for the link.
    pub(crate) bytes: usize,
}

/// What a connection has shown about its need for a share.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Demand {
    #[default]
    Resting,
    /// It has been full, and has not rested since.
    Full,
    /// Its peer has then taken all that it had queued, and it has not lacked credit since. So it can use a whole share.
    Flowing,
}

/// The connections that have been full share the limits equally, with one more part left for a newcomer. A share is a part of
/// the whole, so those that stall cannot shrink it for the others.
pub(crate) struct SendBudget {
    pub(crate) held: Holding,
    pub(crate) max: Holding,
    connections: usize,
    /// The connections that are not resting.
    contenders: usize,
    /// No connection has less than one of this many parts.
    most_parts: usize,
}

impl SendBudget {
    pub(crate) fn new(max: Holding) -> Self {
        Self { held: Holding::default(), max, connections: 0, contenders: 0, most_parts: 1 }
    }

    /// Of how many parts a connection gets one. Until it flows, it is kept to less, since a stalled peer gives nothing back.
    #[inline(always)]
    fn parts(&self, demand: Demand, held: usize, max: usize) -> usize {
        let equal = self.contenders.max(1) + 1;
        match demand {
            Demand::Flowing => equal,
            _ if held > max / 2 => self.most_parts,
            _ => equal.max(self.connections.min(FIRST_PARTS)),
        }
    }

    /// A connection may always hold one.
    #[inline(always)]
    pub(crate) fn allows_operation(&self, ours: &Holding, demand: Demand) -> bool {
        let (wanted, max) = (ours.operations + 1, self.max.operations);
        wanted.wrapping_mul(self.most_parts) <= max
            || wanted.wrapping_mul(self.parts(demand, self.held.operations, max)) <= max
            || ours.operations == 0
    }

    /// Likewise it may always queue one message.
    pub(crate) fn allows_bytes(&self, ours: &Holding, demand: Demand, len: usize) -> bool {
        let parts = self.parts(demand, self.held.bytes, self.max.bytes);
        (ours.bytes + len).saturating_mul(parts) <= self.max.bytes || ours.bytes == 0
    }

    #[inline(always)]
    pub(crate) fn add_operation(&mut self, ours: &mut Holding) {
        ours.operations += 1;
        self.held.operations += 1;
    }

    #[inline(always)]
    pub(crate) fn remove_operations(&mut self, ours: &mut Holding, count: usize) {
        ours.operations -= count;
        self.held.operations -= count;
    }

    pub(crate) fn add_bytes(&mut self, ours: &mut Holding, len: usize) {
        ours.bytes += len;
        self.held.bytes += len;
    }

    pub(crate) fn remove_bytes(&mut self, ours: &mut Holding, len: usize) {
        ours.bytes -= len;
        self.held.bytes -= len;
    }

    pub(crate) fn set_connections(&mut self, count: usize) {
        self.connections = count;
        self.most_parts = count.max(self.contenders).max(1) + 1;
    }

    pub(crate) fn set_demand(&mut self, ours: &mut Demand, demand: Demand) {
        let count = |demand| usize::from(demand != Demand::Resting);
        self.contenders = self.contenders + count(demand) - count(std::mem::replace(ours, demand));
        self.set_connections(self.connections);
    }
}
