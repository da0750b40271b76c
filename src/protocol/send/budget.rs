//! The endpoint's limits on unfinished operations and queued bytes, and each connection's share of them.

/// A connection that may be the first of many to get busy starts with at least one of this many shares. With fewer shares
/// it would gain a lead that the others never make up, and with more it would refuse an ordinary burst.
const MAX_FIRST_SHARES: usize = 32;

/// How much of the send budget a connection, or a whole endpoint, uses.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    /// Sends and RMAs that are unfinished, or whose event is not yet taken.
    pub(crate) operations: usize,
    /// Bytes of messages that wait for the link.
    pub(crate) bytes: usize,
}

/// What a connection has shown about its need for a share.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Demand {
    #[default]
    Idle,
    /// It has been full, and has not been idle since.
    Contending,
    /// Its peer has then taken all that it had queued, and it has not lacked credit since. So it can use a whole share.
    Flowing,
}

/// The connections that have been full share the limits equally, with one more share left for a newcomer. A share is a
/// part of the whole and not of what is left, so connections that stall cannot shrink it for the others.
pub(crate) struct SendBudget {
    used: Usage,
    max: Usage,
    connections: usize,
    /// The connections that are not idle.
    contenders: usize,
    /// No connection has less than one of this many shares.
    max_shares: usize,
}

impl SendBudget {
    pub(crate) fn new(operations: usize, bytes: usize) -> Self {
        Self { used: Usage::default(), max: Usage { operations, bytes }, connections: 0, contenders: 0, max_shares: 1 }
    }

    pub(crate) fn used(&self) -> Usage {
        self.used
    }

    pub(crate) fn set_max(&mut self, operations: usize, bytes: usize) {
        self.max = Usage { operations, bytes };
    }

    pub(crate) fn connections(&self) -> usize {
        self.connections
    }

    pub(crate) fn set_connections(&mut self, count: usize) {
        self.connections = count;
        self.max_shares = count.max(self.contenders).max(1) + 1;
    }

    pub(super) fn set_demand(&mut self, ours: &mut Demand, demand: Demand) {
        let count = |demand| usize::from(demand != Demand::Idle);
        self.contenders = self.contenders + count(demand) - count(std::mem::replace(ours, demand));
        self.set_connections(self.connections);
    }

    /// A connection gets one of this many shares. Until it flows it gets a small one, since a stalled peer gives nothing
    /// back.
    #[inline(always)]
    fn shares(&self, demand: Demand, used: usize, max: usize) -> usize {
        let equal = self.contenders.max(1) + 1;
        match demand {
            Demand::Flowing => equal,
            _ if used > max / 2 => self.max_shares,
            _ => equal.max(self.connections.min(MAX_FIRST_SHARES)),
        }
    }

    /// A connection may always have one operation.
    #[inline(always)]
    pub(super) fn allows_operation(&self, ours: &Usage, demand: Demand) -> bool {
        let (wanted, max) = (ours.operations + 1, self.max.operations);
        wanted.wrapping_mul(self.max_shares) <= max
            || wanted.wrapping_mul(self.shares(demand, self.used.operations, max)) <= max
            || ours.operations == 0
    }

    /// A connection may always queue one message.
    pub(super) fn allows_bytes(&self, ours: &Usage, demand: Demand, len: usize) -> bool {
        let shares = self.shares(demand, self.used.bytes, self.max.bytes);
        (ours.bytes + len).saturating_mul(shares) <= self.max.bytes || ours.bytes == 0
    }

    #[inline]
    pub(super) fn add(&mut self, ours: &mut Usage, operations: usize, bytes: usize) {
        for usage in [ours, &mut self.used] {
            usage.operations += operations;
            usage.bytes += bytes;
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, ours: &mut Usage, operations: usize, bytes: usize) {
        for usage in [ours, &mut self.used] {
            usage.operations -= operations;
            usage.bytes -= bytes;
        }
    }
}
