//! Sending messages that are too long for a frame, and sending them again if the peer had no memory for them.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::hub::Hub;
use super::intake::LONGEST_UNASKED;
use super::outlet::{Outlet, Step};
use super::state::Protocol;
use super::tx::{Awaits, QueuedSend, Streaming, Tx};
use super::wire::{Announcement, BadFrame, cost, flag, kind, reached};
use crate::link::Lent;
use crate::memory::Memory;

impl Protocol {
    /// Whether [`take_spent`](Self::take_spent) has, or will have, anything to give.
    pub(crate) fn has_long_sends(&self) -> bool {
        self.core.hub.long_sends != 0
    }

    /// The long messages that have arrived or failed.
    pub(crate) fn take_spent(&mut self) -> impl Iterator<Item = Arc<Memory>> {
        let hub = &mut self.core.hub;
        hub.long_sends -= hub.spent.len();
        hub.spent.iter().for_each(|message| self.links.let_go(message));
        hub.spent.drain(..)
    }
}

impl Outlet<'_> {
    /// Sends the next frame of the long message at the head of the backlog. Like any message, it does not start while
    /// the link [has transfers](super::rma::Rma) of ours.
    pub(super) fn advance_long_message(&mut self, hub: &mut Hub, has_transfers: bool) -> Step {
        let Some(message) = self.tx.backlog[0].long.clone().filter(|_| !has_transfers) else { return Step::Stalled };
        let (flags, next) = match self.tx.streaming {
            Streaming::Going { sent, then_asks } => return self.stream(hub, &message, sent, then_asks),
            Streaming::AwaitsInvitation => return Step::Stalled,
            Streaming::Invited { then_asks } => (flag::INVITED, Streaming::Going { sent: 0, then_asks }),
            // It would stall with the peer's memory taken.
            Streaming::Ready { .. } if !self.tx.fits(cost(0)) => return Step::Stalled,
            Streaming::Ready { asks } if asks || message.len() > LONGEST_UNASKED => {
                (flag::ASKS, Streaming::AwaitsInvitation)
            }
            Streaming::Ready { .. } => (0, Streaming::Going { sent: 0, then_asks: false }),
        };
        let announcement = Announcement { len: (message.len() as u32).into(), flags };
        if !self.emit_unsequenced(kind::ANNOUNCE, 0, announcement.as_bytes()) {
            return Step::Stalled;
        }
        self.tx.streaming = next;
        Step::Advanced
    }

    fn stream(&mut self, hub: &mut Hub, message: &Arc<Memory>, sent: usize, then_asks: bool) -> Step {
        let len = (message.len() - sent).min(self.traits.chunk);
        let (parts, is_last) = ([message.span(sent, len).expect("it is kept")], sent + len == message.len());
        let lent = Lent { memory: message, parts: &parts, until_arrival: false };
        if !self.emit_data(kind::MESSAGE_DATA, lent, if is_last { cost(0) } else { 0 }) {
            return Step::Stalled;
        }
        self.tx.streaming = Streaming::Going { sent: sent + len, then_asks };
        if is_last {
            self.tx.streaming = Streaming::Ready { asks: then_asks };
            self.tx.await_ack();
            self.tx.unconfirmed.extend(self.tx.backlog[0].long.take().map(|message| (message, self.tx.sent)));
            self.tx.pop_queued(hub);
        }
        Step::Advanced
    }
}

impl Tx {
    #[inline]
    pub(super) fn release_confirmed(&mut self, hub: &mut Hub) {
        while self.unconfirmed.front().is_some_and(|&(_, end)| reached(self.acked, end)) {
            hub.spent.extend(self.unconfirmed.pop_front().map(|(message, _)| message));
        }
    }

    /// Puts the long messages past `position` back at the head of the backlog.
    pub(super) fn take_deferral(&mut self, hub: &mut Hub, position: u32) -> Result<(), BadFrame> {
        self.release_confirmed(hub);
        while self.sent != position
            && let Some((message, _)) = self.unconfirmed.pop_back()
        {
            let bytes = message.len();
            hub.budget.add_bytes(&mut self.held, bytes);
            self.backlog.push_front(QueuedSend { after_replies: 0, message: None, long: Some(message), bytes });
            self.next_op().awaits = Awaits::Nothing;
            self.sent = self.sent.wrapping_sub(cost(0));
        }
        if self.sent != position || self.backlog.front().is_none_or(|queued| queued.long.is_none()) {
            return Err(BadFrame("a deferral of no long message"));
        }
        self.streaming = Streaming::AwaitsInvitation;
        Ok(())
    }

    pub(super) fn take_invitation(&mut self, has_plenty: bool) -> Result<(), BadFrame> {
        if self.streaming != Streaming::AwaitsInvitation {
            return Err(BadFrame("an invitation that nothing waits for"));
        }
        (self.streaming, self.progressed) = (Streaming::Invited { then_asks: !has_plenty }, true);
        Ok(())
    }
}
