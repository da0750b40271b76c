//! One connection's messages and other events, from their arrival until the program takes them.

use std::ops::ControlFlow;

use super::event::ConnectionEvent;
use super::scheduler::EventScheduler;
use crate::error::DisconnectReason;
use crate::link::Token;
use crate::memory::{Slot, SlotQueue};
use crate::protocol::ids::Waiters;
use crate::protocol::queue::Queue;

#[derive(Clone, Copy, Default)]
pub(super) struct StampedEvent {
    pub(super) stamp: u64,
    pub(super) context: u64,
    pub(super) event: ConnectionEvent,
}

/// Messages and other events wait in two queues, and their stamps tell the order. If two stamps are equal, the message
/// is the later.
#[derive(Default)]
#[repr(C)]
pub(crate) struct EventQueue {
    pub(super) messages: SlotQueue,
    pub(super) others: Queue<StampedEvent>,
    /// The connection is in the scheduler's queue, waiting for its turn.
    pub(super) is_scheduled: bool,
    /// The program has, or is about to get, this connection. It has neither disconnected nor taken the end.
    pub(super) is_wanted: bool,
    pub(super) held: HeldMessages,
    /// Why the connection ended, once the program may know, and who waits to learn that.
    pub(super) end_reason: Option<DisconnectReason>,
    pub(super) end_waiters: Waiters,
}

/// The messages that are not events for now, because the connection is paused or has an inbox.
#[derive(Default)]
pub(super) struct HeldMessages {
    pub(super) is_paused: bool,
    pub(super) has_inbox: bool,
    pub(super) had_inbox: bool,
    pub(super) messages: SlotQueue,
    /// The connection has ended, which the program learns after these messages.
    pub(super) end: Option<DisconnectReason>,
    /// The inbox's readers that are asleep.
    pub(super) readers: Waiters,
}

impl EventQueue {
    pub(crate) fn open(&mut self) {
        self.is_wanted = true;
    }

    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.is_wanted
    }

    /// Whether no event waits. Held messages do not count.
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.others.is_empty() && self.messages.first_stamp().is_none()
    }

    /// How many messages wait, held or not.
    pub(crate) fn message_count(&self) -> usize {
        self.messages.len() + self.held.messages.len()
    }

    pub(crate) fn first_held_message(&mut self) -> Option<&mut [u8]> {
        self.held.messages.first_bytes()
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.held.is_paused
    }

    pub(crate) fn add_inbox_before_opening(&mut self) {
        (self.held.has_inbox, self.held.had_inbox) = (true, true);
    }

    pub(crate) fn has_inbox(&self) -> bool {
        self.held.has_inbox
    }

    pub(crate) fn holds_messages(&self) -> bool {
        self.held.is_paused || self.held.has_inbox
    }

    /// Whether the connection has ended, and the program will learn that only after the held messages.
    pub(crate) fn holds_end(&self) -> bool {
        self.held.end.is_some()
    }

    pub(crate) fn has_sleeping_reader(&self) -> bool {
        !self.held.readers.is_empty()
    }

    /// Makes an event of a message. The connection must not be [holding](Self::holds_messages) them.
    #[inline(always)]
    pub(crate) fn add_message(&mut self, scheduler: &mut EventScheduler, token: Token, message: Slot) {
        self.messages.push(message, scheduler.stamp_message());
        scheduler.schedule(token, &mut self.is_scheduled);
    }

    #[inline(always)]
    pub(crate) fn add(&mut self, scheduler: &mut EventScheduler, token: Token, event: ConnectionEvent, context: u64) {
        self.others.reserve();
        self.others.push(StampedEvent { stamp: scheduler.stamp(), context, event });
        scheduler.schedule(token, &mut self.is_scheduled);
    }

    /// Takes operations off the front of `ops` until `judge` breaks, and adds a `Sent` event for each context that it gives.
    #[inline(always)]
    pub(crate) fn add_successes<T: Copy + Default>(
        &mut self,
        scheduler: &mut EventScheduler,
        token: Token,
        ops: &mut Queue<T>,
        mut judge: impl FnMut(&T) -> ControlFlow<(), Option<u64>>,
    ) {
        let sent = |context| StampedEvent { stamp: scheduler.stamp(), context, event: ConnectionEvent::Sent };
        self.others.move_from(
            ops,
            #[inline(always)]
            |op| judge(op).map_continue(|context| context.map(sent)),
        );
        if !self.others.is_empty() {
            scheduler.schedule(token, &mut self.is_scheduled);
        }
    }

    /// The next event, unless that is a message.
    #[inline(always)]
    pub(super) fn next_other(&self) -> Option<&StampedEvent> {
        let first = self.others.front()?;
        match self.messages.first_stamp() {
            Some(stamp) if stamp < first.stamp => None,
            _ => Some(first),
        }
    }

    pub(super) fn next_stamp(&self) -> Option<u64> {
        self.next_other().map(|first| first.stamp).or(self.messages.first_stamp())
    }

    /// Whether it keeps memory from a burst.
    pub(crate) fn has_grown(&self) -> bool {
        self.others.has_grown()
    }

    pub(crate) fn shrink(&mut self) {
        self.others.shrink();
    }
}
