//! One connection: its parts, its phases, and the completion of its operations.

use std::collections::VecDeque;
use std::time::Duration;

use crate::error::{DisconnectReason, Error, Result};
use crate::link::{Capabilities, Route};
use crate::memory::Slot;
use crate::protocol::counters::Counters;
use crate::protocol::events::event::{ConnectionEvent, EndpointEvent};
use crate::protocol::events::held::HeldMessages;
use crate::protocol::events::queue::{EventQueue, Stamped};
use crate::protocol::events::tickets::Ticket;
use crate::protocol::ids::{ConnId, Fault, PlaceInLine, Recipient, Report, Waiters};
use crate::protocol::open::peer::{Lifecycle, PeerInfo, Phase};
use crate::protocol::queue::Move;
use crate::protocol::receive::admission::Account;
use crate::protocol::receive::credit::Credit;
use crate::protocol::receive::long_message::LongMessage;
use crate::protocol::receive::receiver::Receiver;
use crate::protocol::rma::RmaState;
use crate::protocol::send::budget::Holding;
use crate::protocol::send::sender::{Awaits, Op, Sender};
use crate::protocol::settings::{Attribute, Timeouts};
use crate::protocol::state::{EndpointState, enlist};
use crate::protocol::timers::deadlines::Deadlines;
use crate::protocol::wire::{BadFrame, MIN_CREDIT, reached};
use crate::uri::Transport;

/// Those who found the connection full.
#[derive(Default)]
pub(crate) struct BlockedSenders {
    /// It is in the hub's list of crowded connections.
    pub(crate) listed: bool,
    /// A `Writable` event waits to be taken.
    pub(crate) told: bool,
    /// The longest message of the calls that are owed a `Writable` event.
    pub(crate) refused_len: Option<usize>,
    /// Those who wait by themselves, in the order in which they came.
    pub(crate) waiters: VecDeque<InLine>,
    pub(crate) next_place: PlaceInLine,
    /// What their followers hold.
    pub(crate) following: Holding,
    /// The program's limit on the bytes that this connection queues.
    pub(crate) queue_limit: Option<usize>,
}

/// One who waits for room.
pub(crate) struct InLine {
    pub(crate) place: PlaceInLine,
    /// The length of its message.
    pub(crate) len: usize,
    /// Whom to wake, while it sleeps.
    pub(crate) waiter: Waiters,
    /// The messages that were fed behind it, and go as soon as it has.
    pub(crate) followers: Vec<Slot>,
}

/// The fields of the hot path come first.
#[repr(C)]
pub(crate) struct Conn {
    pub(crate) id: ConnId,
    pub(crate) route: Route,
    pub(crate) phase: Phase,
    /// The program has, or is about to get, this connection, and wants its events.
    pub(crate) wants_events: bool,
    /// It is in the hub's list of that name.
    pub(crate) dirty: bool,
    pub(crate) sender: Sender,
    pub(crate) inbox: EventQueue,
    pub(crate) receiver: Receiver,
    pub(crate) credit: Credit,
    pub(crate) counters: Counters,
    pub(crate) crowd: BlockedSenders,
    pub(crate) deadlines: Deadlines,
    pub(crate) aside: HeldMessages,
    pub(crate) rma: RmaState,
    pub(crate) long: Option<LongMessage>,
    pub(crate) account: Account,
    pub(crate) limits: Timeouts,
    pub(crate) lifecycle: Lifecycle,
    pub(crate) capabilities: Capabilities,
    pub(crate) peer: PeerInfo,
}

impl Conn {
    pub(crate) fn new(
        id: ConnId,
        phase: Phase,
        route: Route,
        capabilities: Capabilities,
        state: &EndpointState,
    ) -> Self {
        Self {
            id,
            route,
            phase,
            wants_events: false,
            dirty: false,
            sender: Sender::default(),
            inbox: EventQueue::default(),
            receiver: Receiver { limit: MIN_CREDIT as u32, ..Receiver::default() },
            credit: Credit::new(),
            account: Account::default(),
            counters: Counters::default(),
            crowd: BlockedSenders::default(),
            deadlines: Deadlines::default(),
            aside: HeldMessages::default(),
            rma: RmaState::new(id),
            long: None,
            limits: state.settings.limits,
            lifecycle: Lifecycle::default(),
            peer: PeerInfo::new(&capabilities, &state.settings),
            capabilities,
        }
    }

    /// Has the connection pumped at the end of this round of progress.
    #[cold]
    #[inline(never)]
    pub(crate) fn mark_dirty(&mut self, state: &mut EndpointState) {
        self.sender.direct_below = 0;
        if !std::mem::replace(&mut self.dirty, true) {
            state.dirty.push_back(self.id.token());
        }
    }

    /// Has its timers looked at in the next tick.
    #[inline(always)]
    pub(crate) fn touch(&mut self, state: &mut EndpointState) {
        enlist(&mut state.touched, &mut self.deadlines.touched, self.id.token());
    }

    pub(crate) fn uses_datagrams(&self) -> bool {
        self.peer.attribute == Attribute::Unreliable && self.capabilities.datagram.is_some()
    }

    pub(crate) fn is_closing(&self) -> bool {
        matches!(self.phase, Phase::Leaving | Phase::Parting)
    }

    pub(crate) fn takes_operations(&self) -> bool {
        self.phase == Phase::Open && !self.lifecycle.peer_leaving
    }

    #[inline(always)]
    pub(crate) fn notify(&mut self, state: &mut EndpointState, notice: ConnectionEvent, context: u64) {
        state.turns.add_notice(self.id.token(), &mut self.inbox, notice, context);
    }

    /// Starts a phase that may last for `limit`.
    pub(crate) fn enter(&mut self, state: &mut EndpointState, phase: Phase, limit: Option<Duration>) {
        (self.phase, self.receiver.accept_below) = (phase, 0);
        self.abandon_long_message();
        self.deadlines.start_phase(limit);
        self.touch(state);
        self.mark_dirty(state);
    }

    #[inline(always)]
    pub(crate) fn take_ack(&mut self, state: &mut EndpointState, ack: u32) -> Result<(), BadFrame> {
        if ack != self.sender.acked {
            self.sender.record_ack(ack)?;
            self.rma.ours.take_ack(ack);
            self.retire(state);
            if self.sender.direct_below == 0 || self.crowd.listed {
                self.mark_dirty(state);
            }
        }
        Ok(())
    }

    /// Completes the operations at the front that have nothing left to wait for.
    #[inline(always)]
    pub(crate) fn retire(&mut self, state: &mut EndpointState) {
        // In a conversation there is just one, which is not worth a loop.
        if self.sender.ops.len() == 1
            && let Some(&Op { value, end, awaits: Awaits::MessageAck, to: Recipient::Event, .. }) =
                self.sender.ops.front()
            && end == self.sender.acked
            && self.wants_events
            && self.inbox.notices.has_room()
        {
            self.inbox.notices.push_within_room(Stamped {
                stamp: state.turns.stamp,
                context: value,
                notice: ConnectionEvent::Sent,
            });
            self.sender.ops.advance();
            return state.turns.list(self.id.token(), &mut self.inbox);
        }
        self.retire_messages(state);
    }

    #[inline(never)]
    fn retire_messages(&mut self, state: &mut EndpointState) {
        let (acked, stamp, wanted) = (self.sender.acked, state.turns.stamp, self.wants_events);
        let (mut silent, mut unusual) = (0, false);
        let all_fitted = self.sender.ops.move_to(
            &mut self.inbox.notices,
            #[inline(always)]
            |op| match (op.awaits, op.to) {
                (Awaits::MessageAck, _) if !reached(acked, op.end) => Move::Stop,
                (Awaits::MessageAck, Recipient::Event) if wanted => {
                    Move::As(Stamped { stamp, context: op.value, notice: ConnectionEvent::Sent })
                }
                (Awaits::MessageAck, Recipient::Silent | Recipient::Nobody) => {
                    silent += 1;
                    Move::Drop
                }
                _ => {
                    unusual = true;
                    Move::Stop
                }
            },
        );
        if silent != 0 {
            state.send_budget.remove_operations(&mut self.sender.held, silent);
        }
        if !self.inbox.notices.is_empty() {
            state.turns.list(self.id.token(), &mut self.inbox);
        }
        if unusual || !all_fitted {
            self.retire_any(state);
        }
    }

    #[cold]
    #[inline(never)]
    fn retire_any(&mut self, state: &mut EndpointState) {
        self.inbox.notices.reserve(self.sender.ops.len());
        while self.sender.first_is_finished() && !self.rma.ours.is_copying_for(self.sender.ops.numbers().start) {
            self.complete_first(state);
            self.sender.ops.advance();
        }
    }

    fn complete_first(&mut self, state: &mut EndpointState) {
        if self.sender.ops.front().is_some_and(|op| op.is_rma) {
            self.rma.ours.release_first(state, &mut self.sender);
            self.touch(state);
            if state.regions.has_released() {
                self.mark_dirty(state);
            }
        }
        let Some(&Op { to, value, fault, .. }) = self.sender.ops.front() else { return };
        let (mut event, mut may_go_untold) = (None, true);
        match to {
            Recipient::Event => event = Some(value),
            Recipient::Silent => event = fault.map(|_| value),
            Recipient::Nobody => {}
            Recipient::Ticket => {
                let follow_up = state.resolve(Ticket(value), fault.map_or(Ok(None), |fault| Err(fault.into())));
                (event, may_go_untold) = (follow_up.event, follow_up.may_go_untold);
                if let (Some(Fault::Rma(fault)), None) = (fault, event) {
                    self.rma.ours.unseen.add(Ticket(value));
                    if follow_up.is_abandoned {
                        self.rma.ours.unseen.note_abandoned(Ticket(value), fault);
                    }
                }
            }
        }
        if let Some(Fault::Disconnected | Fault::TimedOut) = fault {
            self.sender.lost_any = true;
            self.sender.untold_losses += u64::from(may_go_untold);
        }
        if let Some(context) = event.filter(|_| self.wants_events) {
            return self.notify(state, fault.map_or(ConnectionEvent::Sent, ConnectionEvent::SendFailed), context);
        }
        self.reported(state, fault);
    }

    /// The program has learnt an operation's outcome, or never will.
    #[inline(always)]
    pub(crate) fn reported(&mut self, state: &mut EndpointState, fault: Option<Fault>) {
        state.send_budget.remove_operations(&mut self.sender.held, 1);
        if let Some(Fault::Rma(_)) = fault {
            self.rma.ours.unreported_failures -= 1;
        }
    }

    /// Completes our connect, if this connection began with one and it is unfinished.
    pub(crate) fn report_connect(&mut self, state: &mut EndpointState, outcome: Result<()>) {
        let Some(Report { to, value }) = self.lifecycle.connect.take() else { return };
        if let Err(error) = &outcome {
            tracing::debug!(peer = self.peer.uri, %error, "connect failed");
        }
        match (to, outcome) {
            (Recipient::Ticket, outcome) => {
                state.connects -= 1;
                state.resolve(Ticket(value), outcome.map(|()| Some(Box::new(self.peer.clone()))));
            }
            (_, Ok(())) => self.notify(state, ConnectionEvent::Connected, value),
            (_, Err(error)) => state.turns.add_general(EndpointEvent::ConnectFailed(value, error.into())),
        }
    }

    /// Fails what is unfinished and says why. `error` is the outcome of a connect that was still waiting.
    pub(crate) fn end(&mut self, state: &mut EndpointState, reason: DisconnectReason, error: Error) {
        if self.phase == Phase::Ended {
            return;
        }
        // A peer that has said `LEAVING` says `CLOSE` once all that it had to send is out.
        let is_cut_short = self.lifecycle.peer_leaving && reason == DisconnectReason::Lost;
        let reason = if is_cut_short { DisconnectReason::CutShort } else { reason };
        // Only on `tcp` is the peer's last ack sure to come before the end of the channel.
        if self.phase == Phase::Parting && reason == DisconnectReason::Lost && self.peer.transport != Transport::Tcp {
            self.sender.acked = self.sender.sent;
        }
        self.queue_all_followers(state);
        self.enter(state, Phase::Ended, None);
        self.receiver.replies.clear();
        self.report_connect(state, Err(error));
        let fault = if reason == DisconnectReason::TimedOut { Fault::TimedOut } else { Fault::Disconnected };
        self.sender.fail_from(state, self.sender.acked, fault, true);
        self.retire(state);
        if self.rma.is_landing() {
            self.rma.untold_end = Some(reason);
        } else {
            self.announce_end(state, reason);
        }
    }

    pub(crate) fn announce_end(&mut self, state: &mut EndpointState, reason: DisconnectReason) {
        if self.wants_events {
            tracing::info!(peer = self.peer.uri, %reason, "connection ended");
            (self.aside.end, self.lifecycle.end_reason) = (Some(reason), Some(reason));
            state.woken.extend(self.lifecycle.await_end.drain(..));
            self.tell_end(state);
        }
    }

    /// The totals of this connection.
    pub(crate) fn totals(&self) -> Counters {
        let (ours, theirs) = (&self.rma.ours, &self.rma.theirs);
        Counters {
            bytes_written: ours.bytes_written,
            bytes_read: ours.bytes_read,
            rma_served: theirs.served,
            rma_refused: theirs.refused,
            connections_closed: if self.phase == Phase::Open { 0 } else { self.counters.connections_opened },
            ..self.counters
        }
    }
}
