//! Holding a sender back while its messages wait for the program, and telling it how far it may go.

use zerocopy::IntoBytes;

use super::conn::Conn;
use super::hub::Hub;
use super::settings::MAX_MESSAGE;
use super::wire::{self, BadFrame, Credit, CreditState, WINDOW, cost, kind};
use crate::link::{Header, Links};
use crate::memory::{Slot, Span};

/// About this much may wait on a connection without its sender being held back, however much waits on the others.
const EVERYONES_DUE: usize = 32 << 10;

impl Conn {
    /// Takes a message while the endpoint may be over its receive budget, or the connection's messages go aside.
    #[inline(never)]
    pub(super) fn receive_with_care(&mut self, hub: &mut Hub, body: Span<'_>) -> Result<(), BadFrame> {
        let (budget, token) = (hub.settings.receive_budget, self.id.token());
        self.rx.trusted_below = 0;
        if hub.received_cost < budget && !self.aside.is_used() {
            self.rx.trusted_below = budget;
            self.rx.set_withheld(hub, token, 0);
        } else if self.aside.paused || self.waiting_cost(body.len()) >= EVERYONES_DUE.min(budget) {
            let withheld = self.rx.withheld + cost(body.len());
            if withheld > WINDOW {
                return Err(BadFrame("more than its credit allows"));
            }
            self.rx.set_withheld(hub, token, withheld);
        }
        self.deliver_anywhere(hub, body);
        Ok(())
    }

    /// A datagram's sender cannot be held back, so what is over the limits is dropped.
    pub(super) fn has_room_for_datagram(&self, hub: &Hub, len: usize) -> bool {
        let budget = hub.settings.receive_budget;
        match (hub.received_cost < budget, self.aside.is_used()) {
            (true, false) => true,
            (true, true) => self.waiting_cost(len) < WINDOW as usize,
            (false, _) => self.waiting_cost(len) < EVERYONES_DUE.min(budget),
        }
    }

    /// What the waiting messages would cost, were they all of this length.
    fn waiting_cost(&self, len: usize) -> usize {
        (self.inbox.messages.len() + self.aside.messages.len()) * cost(len) as usize
    }

    /// The program has taken a message. Even if that one was never withheld, as much is released as it cost, so that
    /// the peer sees a slow reader's progress.
    #[inline(always)]
    pub(super) fn note_taken(&mut self, hub: &mut Hub, message: &Slot) {
        if self.rx.holds_back() {
            self.release(hub, message.len());
        } else {
            hub.received_cost -= cost(message.len()) as usize;
        }
    }

    #[inline(never)]
    fn release(&mut self, hub: &mut Hub, len: usize) {
        if len > MAX_MESSAGE {
            return self.note_long_message_taken(hub, len);
        }
        hub.received_cost -= cost(len) as usize;
        self.rx.set_withheld(hub, self.id.token(), self.rx.withheld.saturating_sub(cost(len)));
    }

    /// Whether the peer is, or should be, held back by `CREDIT` frames.
    #[inline(always)]
    pub(super) fn uses_credit(&self) -> bool {
        self.rx.withheld != 0 || self.rx.told.0 != CreditState::Open
    }

    /// Sends a `CREDIT` frame if the state has changed, or it would ack or release `least` or more. If the link is
    /// full, its news of room brings us here again.
    #[inline(never)]
    pub(super) fn send_credit(&mut self, links: &mut Links, least: u32) {
        let rx = &mut self.rx;
        let state = match (rx.withheld, self.aside.paused) {
            (0, _) => CreditState::Open,
            (_, false) => CreditState::Held,
            (_, true) => CreditState::Paused,
        };
        let (ack, released) = (rx.short_of(0), rx.short_of(rx.withheld));
        if state == rx.told.0 && released.wrapping_sub(rx.told.1).max(ack.wrapping_sub(rx.ack_sent)) < least {
            return;
        }
        let limit = released.wrapping_add(WINDOW).into();
        let credit = Credit { limit, state: wire::encode(&wire::CREDIT_STATES, state) };
        let header = Header::new(kind::CREDIT, 0, size_of::<Credit>(), ack);
        if links.send_now(self.route, header, &[credit.as_bytes().into()]) {
            (rx.told, rx.ack_sent, rx.ack_lag) = ((state, released), ack, 0);
        }
    }
}
