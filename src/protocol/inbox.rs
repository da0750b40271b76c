//! One connection's events, from their arrival until the program takes them.

use super::event::Notice;
use super::queue::Queue;
use crate::memory::SlotQueue;

#[derive(Clone, Copy, Default)]
pub(super) struct Stamped {
    pub(super) stamp: u64,
    pub(super) context: u64,
    pub(super) notice: Notice,
}

/// Two queues, whose stamps tell their order. Of two equal stamps, the notice is the earlier.
#[derive(Default)]
pub(super) struct Inbox {
    pub(super) messages: SlotQueue,
    pub(super) notices: Queue<Stamped>,
    /// It waits for its turn.
    pub(super) is_ready: bool,
}

impl Inbox {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.notices.is_empty() && self.messages.first_stamp().is_none()
    }

    /// The next event, if that is a notice.
    #[inline(always)]
    pub(super) fn next_notice(&self) -> Option<&Stamped> {
        let first = self.notices.front()?;
        match self.messages.first_stamp() {
            Some(stamp) if stamp < first.stamp => None,
            _ => Some(first),
        }
    }

    /// The stamp of the next event.
    pub(super) fn next_stamp(&self) -> Option<u64> {
        self.next_notice().map(|first| first.stamp).or(self.messages.first_stamp())
    }
}
