//! The receiving half of a connection: its position, what we owe the peer, and the memory that its messages take.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use zerocopy::IntoBytes;

use super::budget::Charge;
use super::landing::Landing;
use super::long_message::LongMessage;
use super::response::{OwedResponse, Response};
use crate::link::{Header, Token};
use crate::protocol::state::{EndpointState, enlist};
use crate::protocol::wire::{BadFrame, FRAME_COST, MIN_CREDIT, cost, flag};
use crate::versions::Versions;

/// While messages keep coming, an ack with no frame to ride on waits until it covers about 64 small ones. Fewer costs more
/// frames, and more keeps the sender's operations unfinished for longer.
pub(super) const ACK_BATCH: u32 = 64 * FRAME_COST;
/// The credit is reviewed each time that the program has taken this much. Less costs more reviews, and more lets the
/// sender run short of credit.
pub(super) const REVIEW_STEP: usize = 32 << 10;

#[derive(Default)]
#[repr(C)]
pub(crate) struct Receiver {
    /// Two gates of the fast path, which `Conn::update_receive_gates` sets. A message shorter than this needs no other
    /// check, and it becomes an event at once if `delivers_directly`.
    pub(super) fast_receive_below: usize,
    pub(super) delivers_directly: bool,
    /// The connection is in the endpoint's `ack_when_idle` and `ack_next_round` lists.
    pub(super) acks_when_idle: bool,
    pub(super) acks_next_round: bool,
    /// Bytes have come that no ack will show yet, and the peer has not been told.
    pub(super) has_unacked_bytes: bool,
    pub(super) received: u32,
    pub(super) ack_sent: u32,
    /// The position up to which the peer may send.
    pub(super) limit: u32,
    pub(super) credit: Credit,
    /// The position at the last tick.
    received_at_tick: u32,
    /// An `ACK` frame with these flags should go now.
    ack_frame: Option<u8>,
    responses: VecDeque<OwedResponse>,
    responses_sent: u64,
    /// The long message that is arriving.
    pub(super) long_message: Option<LongMessage>,
    pub(super) account: BudgetAccount,
    /// The buffer that the inbox's reader has posted.
    pub(super) landing: Option<Landing>,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Credit {
    /// The cost of all the messages that have arrived, in whole or in part, and of those that the program has taken.
    pub(super) arrived: u64,
    pub(super) taken: u64,
    /// The next review is due when `taken` reaches this.
    pub(super) review_at: u64,
    /// Credit that has been granted, and that the peer has yet to be told of.
    pub(super) unsent: usize,
    /// How much credit we try to keep the peer supplied with.
    pub(super) target: usize,
    /// The limit at which the target last grew. Only a peer that has used up later credit makes it grow again.
    pub(super) grown_at: u32,
    /// The peer has run out of credit, so the target is too small if the program now runs out of messages.
    pub(super) may_grow: bool,
    pub(super) peer_is_blocked: bool,
    /// The blocked peer has asked whether anything moves here, and the `Receiver::progress` that it last heard of.
    pub(super) peer_asks: bool,
    pub(super) progress_told: u64,
}

/// A connection's standing with the receive budget.
#[derive(Default)]
pub(super) struct BudgetAccount {
    pub(super) charge: Charge,
    /// It is in the admission queue.
    pub(super) is_queued: bool,
    /// It is queued for a message that a reader is waiting for, and the budget's `movement` when that was last seen.
    pub(super) is_awaited: bool,
    pub(super) movement_seen: u64,
    /// When its inbox's reader last found nothing, unless that reader has had a message since.
    pub(super) polled_at: Option<Instant>,
    /// If it has had the overdraft: the `Credit::taken` at which that ends, and the most that it lets past the budget.
    pub(super) overdraft_ends_at: u64,
    pub(super) overdraft_limit: usize,
}

/// Positions and acks.
impl Receiver {
    pub(crate) fn new() -> Self {
        let credit = Credit { target: MIN_CREDIT, review_at: REVIEW_STEP as u64, ..Credit::default() };
        Self { limit: MIN_CREDIT as u32, credit, ..Self::default() }
    }

    #[cfg(test)]
    pub(crate) fn start_at(&mut self, position: u32) {
        [self.received, self.ack_sent, self.limit] = [position, position, position.wrapping_add(MIN_CREDIT as u32)];
    }

    #[inline]
    pub(crate) fn received(&self) -> u32 {
        self.received
    }

    /// The position that we can ack: up to the oldest request that we have yet to serve.
    pub(crate) fn ackable(&self) -> u32 {
        self.responses.front().map_or(self.received, |owed| owed.position)
    }

    pub(crate) fn owes_ack(&self) -> bool {
        self.ackable() != self.ack_sent
    }

    #[inline]
    pub(crate) fn note_ack_sent(&mut self, ack: u32) {
        self.ack_sent = ack;
    }

    /// Counts a sequenced frame as received. It is acked as soon as we run out of work.
    pub(crate) fn advance(&mut self, state: &mut EndpointState, token: Token, cost: u32) -> Result<(), BadFrame> {
        self.spend_credit(cost).map(|()| self.plan_ack(state, token, 0))
    }

    #[inline(always)]
    pub(super) fn spend_credit(&mut self, cost: u32) -> Result<(), BadFrame> {
        if cost > self.limit.wrapping_sub(self.received) {
            return Err(BadFrame("more than its credit allows"));
        }
        self.received = self.received.wrapping_add(cost);
        Ok(())
    }

    /// A message with these flags has arrived. If its ack may be delayed, a timer sends that.
    #[inline(always)]
    pub(super) fn plan_ack(&mut self, state: &mut EndpointState, token: Token, flags: u8) {
        if self.received.wrapping_sub(self.ack_sent) >= ACK_BATCH {
            enlist(&mut state.ack_next_round, &mut self.acks_next_round, token);
        }
        if !self.acks_when_idle && (flags & flag::DELAY_ACK == 0 || !state.settings.has_background) {
            enlist(&mut state.ack_when_idle, &mut self.acks_when_idle, token);
        }
    }

    /// Has the next transmission send an `ACK` frame with at least these flags.
    pub(crate) fn owe_ack_frame(&mut self, flags: u8) {
        *self.ack_frame.get_or_insert(0) |= flags;
    }

    pub(crate) fn owed_ack_frame(&self) -> Option<u8> {
        self.ack_frame
    }

    pub(crate) fn note_ack_frame_sent(&mut self) {
        self.ack_frame = None;
    }

    /// Whether the peer is owed news that no frame is yet planned for.
    pub(crate) fn needs_ack_timer(&self) -> bool {
        self.ack_frame.is_none() && (self.has_unacked_bytes || self.owes_ack())
    }

    pub(crate) fn on_ack_timer(&mut self) {
        let flags = if std::mem::take(&mut self.has_unacked_bytes) { flag::PROGRESS } else { 0 };
        self.owe_ack_frame(flags);
    }

    /// Whether the peer's data has been arriving since the last call.
    pub(crate) fn take_activity(&mut self) -> bool {
        std::mem::replace(&mut self.received_at_tick, self.received) != self.received || self.has_unacked_bytes
    }
}

/// Responses. They are numbered, and go in order.
impl Receiver {
    pub(crate) fn owe(&mut self, response: Response) {
        self.responses.push_back(OwedResponse { position: self.received, response });
    }

    pub(crate) fn owe_handshake(&mut self, kind: u8, flags: u8, after_versions: &[u8]) {
        let body = [Versions::OURS.as_bytes(), after_versions].concat();
        self.owe(Response::Handshake(Header::new(kind, flags, body.len(), 0), body));
    }

    pub(crate) fn owes_responses(&self) -> bool {
        !self.responses.is_empty()
    }

    pub(crate) fn owes_handshake(&self) -> bool {
        matches!(self.responses.front(), Some(OwedResponse { response: Response::Handshake(..), .. }))
    }

    pub(crate) fn response_numbers(&self) -> Range<u64> {
        self.responses_sent..self.responses_sent + self.responses.len() as u64
    }

    pub(crate) fn response(&self, index: usize) -> Option<&Response> {
        self.responses.get(index).map(|owed| &owed.response)
    }

    /// Takes the oldest response off the queue. The caller must then put it back, or note that it has been sent.
    pub(crate) fn take_response(&mut self) -> Option<OwedResponse> {
        self.responses.pop_front()
    }

    pub(crate) fn put_response_back(&mut self, response: OwedResponse) {
        self.responses.push_front(response);
    }

    pub(crate) fn note_response_sent(&mut self) {
        self.responses_sent += 1;
    }

    pub(crate) fn drop_responses(&mut self) {
        self.responses.clear();
    }
}

/// The memory that the peer's frames take here.
impl Receiver {
    /// The cost of the messages, whole or in part, that the program has yet to take.
    pub(super) fn unread(&self) -> usize {
        (self.credit.arrived - self.credit.taken) as usize
    }

    /// The cost of the whole ones.
    pub(super) fn waiting(&self) -> usize {
        self.unread() - self.long_message.as_ref().map_or(0, |message| cost(message.filled()) as usize)
    }

    /// The cost of what has arrived since the oldest request that we have yet to serve.
    pub(super) fn unserved(&self) -> usize {
        self.received.wrapping_sub(self.ackable()) as usize
    }

    pub(super) fn occupied(&self) -> usize {
        self.unread() + self.unserved()
    }

    /// The bytes that have yet to come of the long message that is arriving.
    pub(super) fn missing(&self) -> usize {
        self.long_message.as_ref().map_or(0, LongMessage::missing)
    }

    pub(super) fn is_admitted(&self) -> bool {
        self.long_message.as_ref().is_some_and(LongMessage::is_admitted)
    }

    pub(crate) fn withdraw_admission(&mut self) {
        if let Some(message) = &mut self.long_message {
            message.withdraw_admission();
        }
    }

    /// Gives up the long message that is arriving, and its memory.
    pub(crate) fn abandon_long_message(&mut self) {
        if let Some(message) = self.long_message.take() {
            self.landing.take_if(|landing| !landing.has_arrived());
            self.credit.arrived -= u64::from(cost(message.filled()));
        }
    }

    /// Whether the program can take a message of this length before a review of the credit is due.
    #[inline]
    pub(crate) fn can_take_without_review(&self, len: usize) -> bool {
        self.credit.taken + u64::from(cost(len)) < self.credit.review_at
    }

    pub(crate) fn note_reader_served(&mut self) {
        self.account.polled_at = None;
    }

    /// Grows while the program takes the peer's messages, or the admission of the next one draws nearer.
    pub(super) fn progress(&self) -> u64 {
        self.credit.taken + self.account.movement_seen
    }

    pub(super) fn reset_credit_target(&mut self) {
        self.credit.target = MIN_CREDIT;
        self.credit.may_grow = false;
    }
}
