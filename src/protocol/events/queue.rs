//! One connection's events, from their arrival until the program takes them.

use crate::memory::SlotQueue;
use crate::protocol::events::event::ConnectionEvent;
use crate::protocol::queue::Queue;

#[derive(Clone, Copy, Default)]
pub(crate) struct Stamped {
    pub(crate) stamp: u64,
    pub(crate) context: u64,
    pub(crate) notice: ConnectionEvent,
}

/// Two queues, whose stamps tell their order. Of two equal stamps, the notice is the earlier.
#[derive(Default)]
pub(crate) struct EventQueue {
    pub(crate) messages: SlotQueue,
    pub(crate) notices: Queue<Stamped>,
    /// It waits for its turn.
    pub(crate) is_ready: bool,
}

impl EventQueue {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.notices.is_empty() && self.messages.first_stamp().is_none()
    }

    /// The next event, if that is a notice.
    #[inline(always)]
    pub(crate) fn next_notice(&self) -> Option<&Stamped> {
        let first = self.notices.front()?;
        match self.messages.first_stamp() {
            Some(stamp) if stamp < first.stamp => None,
            _ => Some(first),
        }
    }

    /// The stamp of the next event.
    pub(crate) fn next_stamp(&self) -> Option<u64> {
        self.next_notice().map(|first| first.stamp).or(self.messages.first_stamp())
    }
}
