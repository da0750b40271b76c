//! One connection: its parts, its phases, and the completion of its operations.

use std::collections::VecDeque;
use std::time::Duration;

use crate::error::{DisconnectReason, Error, Result};
use crate::link::{Capabilities, Route};
use crate::memory::Slot;
use crate::protocol::counters::Counters;
use crate::protocol::events::event::{General, Notice};
use crate::protocol::events::held::Aside;
use crate::protocol::events::queue::{Inbox, Stamped};
use crate::protocol::events::tickets::Ticket;
use crate::protocol::ids::{Fault, Id, PlaceInLine, Recipient, Report, Waiters};
use crate::protocol::open::peer::{Life, Peer, Phase};
use crate::protocol::queue::Move;
use crate::protocol::receive::admission::Account;
use crate::protocol::receive::credit::Credit;
use crate::protocol::receive::long_message::LongMessage;
use crate::protocol::receive::receiver::Rx;
use crate::protocol::rma::Rma;
use crate::protocol::send::budget::Holding;
use crate::protocol::send::sender::{Awaits, Op, Tx};
use crate::protocol::settings::{Attribute, Limits};
use crate::protocol::state::{Hub, enlist};
use crate::protocol::timers::deadlines::Clock;
use crate::protocol::wire::{BadFrame, FLOOR, reached};
use crate::uri::Transport;

/// Those who found the connection full.
#[derive(Default)]
pub(crate) struct Crowd {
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
    pub(crate) id: Id,
    pub(crate) route: Route,
    pub(crate) phase: Phase,
    /// The program has, or is about to get, this connection, and wants its events.
    pub(crate) wants_events: bool,
    /// It is in the hub's list of that name.
    pub(crate) dirty: bool,
    pub(crate) tx: Tx,
    pub(crate) inbox: Inbox,
    pub(crate) rx: Rx,
    pub(crate) credit: Credit,
    pub(crate) counters: Counters,
    pub(crate) crowd: Crowd,
    pub(crate) clock: Clock,
    pub(crate) aside: Aside,
    pub(crate) rma: Rma,
    pub(crate) long: Option<LongMessage>,
    pub(crate) account: Account,
    pub(crate) limits: Limits,
    pub(crate) life: Life,
    pub(crate) capabilities: Capabilities,
    pub(crate) peer: Peer,
}

impl Conn {
    pub(crate) fn new(id: Id, phase: Phase, route: Route, capabilities: Capabilities, hub: &Hub) -> Self {
        Self {
            id,
            route,
            phase,
            wants_events: false,
            dirty: false,
            tx: Tx::default(),
            inbox: Inbox::default(),
            rx: Rx { limit: FLOOR as u32, ..Rx::default() },
            credit: Credit::new(),
            account: Account::default(),
            counters: Counters::default(),
            crowd: Crowd::default(),
            clock: Clock::default(),
            aside: Aside::default(),
            rma: Rma::new(id),
            long: None,
            limits: hub.settings.limits,
            life: Life::default(),
            peer: Peer::new(&capabilities, &hub.settings),
            capabilities,
        }
    }

    /// Has the connection pumped at the end of this round of progress.
    #[cold]
    #[inline(never)]
    pub(crate) fn mark_dirty(&mut self, hub: &mut Hub) {
        self.tx.direct_below = 0;
        if !std::mem::replace(&mut self.dirty, true) {
            hub.dirty.push_back(self.id.token());
        }
    }

    /// Has its timers looked at in the next tick.
    #[inline(always)]
    pub(crate) fn touch(&mut self, hub: &mut Hub) {
        enlist(&mut hub.touched, &mut self.clock.touched, self.id.token());
    }

    pub(crate) fn uses_datagrams(&self) -> bool {
        self.peer.attribute == Attribute::Unreliable && self.capabilities.datagram.is_some()
    }

    pub(crate) fn is_closing(&self) -> bool {
        matches!(self.phase, Phase::Leaving | Phase::Parting)
    }

    pub(crate) fn takes_operations(&self) -> bool {
        self.phase == Phase::Open && !self.life.peer_leaving
    }

    #[inline(always)]
    pub(crate) fn notify(&mut self, hub: &mut Hub, notice: Notice, context: u64) {
        hub.turns.add_notice(self.id.token(), &mut self.inbox, notice, context);
    }

    /// Starts a phase that may last for `limit`.
    pub(crate) fn enter(&mut self, hub: &mut Hub, phase: Phase, limit: Option<Duration>) {
        (self.phase, self.rx.accept_below) = (phase, 0);
        self.abandon_long_message();
        self.clock.start_phase(limit);
        self.touch(hub);
        self.mark_dirty(hub);
    }

    #[inline(always)]
    pub(crate) fn take_ack(&mut self, hub: &mut Hub, ack: u32) -> Result<(), BadFrame> {
        if ack != self.tx.acked {
            self.tx.record_ack(ack)?;
            self.rma.ours.take_ack(ack);
            self.retire(hub);
            if self.tx.direct_below == 0 || self.crowd.listed {
                self.mark_dirty(hub);
            }
        }
        Ok(())
    }

    /// Completes the operations at the front that have nothing left to wait for.
    #[inline(always)]
    pub(crate) fn retire(&mut self, hub: &mut Hub) {
        // In a conversation there is just one, which is not worth a loop.
        if self.tx.ops.len() == 1
            && let Some(&Op { value, end, awaits: Awaits::MessageAck, to: Recipient::Event, .. }) = self.tx.ops.front()
            && end == self.tx.acked
            && self.wants_events
            && self.inbox.notices.has_room()
        {
            self.inbox.notices.push_within_room(Stamped {
                stamp: hub.turns.stamp,
                context: value,
                notice: Notice::Sent,
            });
            self.tx.ops.advance();
            return hub.turns.list(self.id.token(), &mut self.inbox);
        }
        self.retire_messages(hub);
    }

    #[inline(never)]
    fn retire_messages(&mut self, hub: &mut Hub) {
        let (acked, stamp, wanted) = (self.tx.acked, hub.turns.stamp, self.wants_events);
        let (mut silent, mut unusual) = (0, false);
        let all_fitted = self.tx.ops.move_to(
            &mut self.inbox.notices,
            #[inline(always)]
            |op| match (op.awaits, op.to) {
                (Awaits::MessageAck, _) if !reached(acked, op.end) => Move::Stop,
                (Awaits::MessageAck, Recipient::Event) if wanted => {
                    Move::As(Stamped { stamp, context: op.value, notice: Notice::Sent })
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
            hub.send_budget.remove_operations(&mut self.tx.held, silent);
        }
        if !self.inbox.notices.is_empty() {
            hub.turns.list(self.id.token(), &mut self.inbox);
        }
        if unusual || !all_fitted {
            self.retire_any(hub);
        }
    }

    #[cold]
    #[inline(never)]
    fn retire_any(&mut self, hub: &mut Hub) {
        self.inbox.notices.reserve(self.tx.ops.len());
        while self.tx.first_is_finished() && !self.rma.ours.is_copying_for(self.tx.ops.numbers().start) {
            self.complete_first(hub);
            self.tx.ops.advance();
        }
    }

    fn complete_first(&mut self, hub: &mut Hub) {
        if self.tx.ops.front().is_some_and(|op| op.is_rma) {
            self.rma.ours.release_first(hub, &mut self.tx);
            self.touch(hub);
            if hub.regions.has_released() {
                self.mark_dirty(hub);
            }
        }
        let Some(&Op { to, value, fault, .. }) = self.tx.ops.front() else { return };
        let (mut event, mut may_go_untold) = (None, true);
        match to {
            Recipient::Event => event = Some(value),
            Recipient::Silent => event = fault.map(|_| value),
            Recipient::Nobody => {}
            Recipient::Ticket => {
                let follow_up = hub.resolve(Ticket(value), fault.map_or(Ok(None), |fault| Err(fault.into())));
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
            self.tx.lost_any = true;
            self.tx.untold_losses += u64::from(may_go_untold);
        }
        if let Some(context) = event.filter(|_| self.wants_events) {
            return self.notify(hub, fault.map_or(Notice::Sent, Notice::SendFailed), context);
        }
        self.reported(hub, fault);
    }

    /// The program has learnt an operation's outcome, or never will.
    #[inline(always)]
    pub(crate) fn reported(&mut self, hub: &mut Hub, fault: Option<Fault>) {
        hub.send_budget.remove_operations(&mut self.tx.held, 1);
        if let Some(Fault::Rma(_)) = fault {
            self.rma.ours.unreported_failures -= 1;
        }
    }

    /// Completes our connect, if this connection began with one and it is unfinished.
    pub(crate) fn report_connect(&mut self, hub: &mut Hub, outcome: Result<()>) {
        let Some(Report { to, value }) = self.life.connect.take() else { return };
        if let Err(error) = &outcome {
            tracing::debug!(peer = self.peer.uri, %error, "connect failed");
        }
        match (to, outcome) {
            (Recipient::Ticket, outcome) => {
                hub.connects -= 1;
                hub.resolve(Ticket(value), outcome.map(|()| Some(Box::new(self.peer.clone()))));
            }
            (_, Ok(())) => self.notify(hub, Notice::Connected, value),
            (_, Err(error)) => hub.turns.add_general(General::ConnectFailed(value, error.into())),
        }
    }

    /// Fails what is unfinished and says why. `error` is the outcome of a connect that was still waiting.
    pub(crate) fn end(&mut self, hub: &mut Hub, reason: DisconnectReason, error: Error) {
        if self.phase == Phase::Ended {
            return;
        }
        // A peer that has said `LEAVING` says `CLOSE` once all that it had to send is out.
        let is_cut_short = self.life.peer_leaving && reason == DisconnectReason::Lost;
        let reason = if is_cut_short { DisconnectReason::CutShort } else { reason };
        // Only on `tcp` is the peer's last ack sure to come before the end of the channel.
        if self.phase == Phase::Parting && reason == DisconnectReason::Lost && self.peer.transport != Transport::Tcp {
            self.tx.acked = self.tx.sent;
        }
        self.queue_all_followers(hub);
        self.enter(hub, Phase::Ended, None);
        self.rx.replies.clear();
        self.report_connect(hub, Err(error));
        let fault = if reason == DisconnectReason::TimedOut { Fault::TimedOut } else { Fault::Disconnected };
        self.tx.fail_from(hub, self.tx.acked, fault, true);
        self.retire(hub);
        if self.rma.is_landing() {
            self.rma.untold_end = Some(reason);
        } else {
            self.announce_end(hub, reason);
        }
    }

    pub(crate) fn announce_end(&mut self, hub: &mut Hub, reason: DisconnectReason) {
        if self.wants_events {
            tracing::info!(peer = self.peer.uri, %reason, "connection ended");
            (self.aside.end, self.life.end_reason) = (Some(reason), Some(reason));
            hub.woken.extend(self.life.await_end.drain(..));
            self.tell_end(hub);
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
