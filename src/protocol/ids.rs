//! The numbers that name connections, waiters and awaited operations.

use crate::link::Token;

/// Names a connection, and no later one that takes its token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConnId(u64);

impl ConnId {
    pub(super) const fn new(token: Token, generation: u32) -> Self {
        Self((generation as u64) << 32 | token as u64)
    }

    #[inline]
    pub(crate) fn token(self) -> Token {
        self.0 as Token
    }
}

/// The runtime's name for a thread or a task that waits.
pub(crate) type WaiterId = usize;
/// The threads and tasks that wait for one thing, and are all woken by it.
pub(super) type Waiters = smallvec::SmallVec<[WaiterId; 1]>;

/// An operation's number in a connection's line of operations that wait for room.
pub(crate) type PlaceInLine = u64;

/// Names the outcome of an operation that the program waits for by itself, and not as an event. The low half is an
/// index, and the high half a serial number that tells it from later tickets with that index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ticket(pub(super) u64);
