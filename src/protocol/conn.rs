//! One connection's state, and the completion of its operations.

use std::collections::VecDeque;

use super::hub::{Fault, Hub, Id, Item, Notice, Peer, Report};
use super::initiator::Initiator;
use super::lane::Lane;
use super::payload::Payload;
use super::queue::Queue;
use super::settings::Limits;
use super::target::Duty;
use super::timers::Clock;
use super::wire::{self, BadFrame, reached};
use super::{Attribute, Counters};
use crate::link::{Channel, Header, Link, Span, Traits};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// We asked, and wait for the answer.
    Connecting,
    /// A peer opened a channel, and we wait for its `HELLO`.
    Greeting,
    /// We wait for our program to accept or reject.
    Requested,
    Open,
    /// We disconnected or rejected, and have frames left to send.
    Leaving,
    /// Our last frame is out, and we wait for the peer to close the channel.
    Parting,
    Ended,
}

/// A send or an RMA, from its call to its completion. They complete in order. Its [`Report`] is taken apart, so that
/// the hot path writes it with three stores.
#[repr(C)]
pub(super) struct Op {
    /// The context, or the ticket.
    pub(super) value: u64,
    /// The position after its last frame.
    pub(super) end: u32,
    pub(super) outlet: Outlet,
    pub(super) awaits: Awaits,
    pub(super) fault: Option<Fault>,
    pub(super) is_rma: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outlet {
    Event,
    Silent,
    Ticket,
}

impl Op {
    #[inline(always)]
    pub(super) fn new(report: Report, end: u32, awaits: Awaits, is_rma: bool) -> Self {
        let (outlet, value) = match report {
            Report::Event(context) => (Outlet::Event, context),
            Report::Silent(context) => (Outlet::Silent, context),
            Report::Ticket(key) => (Outlet::Ticket, key as u64),
        };
        Self { value, end, outlet, awaits, fault: None, is_rma }
    }

    /// Whether it is a message that needs only an ack, and then has this outlet.
    #[inline(always)]
    pub(super) fn is_plain(&self, outlet: Outlet) -> bool {
        (self.outlet == outlet) & (self.awaits == Awaits::Ack) & self.fault.is_none() & !self.is_rma
    }

    #[inline(always)]
    pub(super) fn is_done(&self, acked: u32) -> bool {
        if self.awaits == Awaits::Ack { reached(acked, self.end) } else { self.awaits == Awaits::Nothing }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Awaits {
    Nothing,
    Ack,
    Transfer,
}

/// The part of an operation that the link has yet to take.
pub(super) struct Work {
    /// It goes after this many duties, so that a reply carries the ack of what it answers.
    pub(super) after_duties: u64,
    pub(super) message: Option<Payload>,
}

pub(super) struct Conn {
    pub(super) id: Id,
    pub(super) phase: Phase,
    /// Open with nothing queued, so a message may go straight to the link.
    pub(super) clear: bool,
    pub(super) lane: Lane,
    pub(super) channel: Channel,
    pub(super) channel_open: bool,
    pub(super) traits: Traits,
    pub(super) peer: Peer,
    /// The protocol version that the handshake chose.
    pub(super) version: u16,
    /// The program has, or is about to get, this connection, and wants its events.
    pub(super) visible: bool,
    /// Where the outcome of our connect goes.
    pub(super) connect: Option<Report>,
    /// The peer takes nothing more.
    pub(super) peer_leaving: bool,
    /// The peer knows that the connection is open, so a datagram cannot overtake that news.
    pub(super) confirmed: bool,

    pub(super) sent: u32,
    pub(super) acked: u32,
    pub(super) window: u32,
    pub(super) ops: Queue<Op>,
    /// The number of the first of `ops`.
    pub(super) first_op: u64,
    /// One for each of the last `ops`.
    pub(super) backlog: VecDeque<Work>,
    pub(super) rma: Initiator,

    pub(super) received: u32,
    pub(super) ack_sent: u32,
    /// While the endpoint is over its receive budget: the position up to which we may ack.
    pub(super) ack_limit: Option<u32>,
    pub(super) last_message: u32,
    pub(super) duties: VecDeque<Duty>,
    pub(super) duties_done: u64,
    pub(super) duty_first: bool,
    /// The peer's latest `WRITE` was refused.
    pub(super) write_refused: bool,
    /// The positions before and after the latest run of `WRITE` frames that each had more to follow.
    pub(super) mid_write: (u32, u32),
    pub(super) offered_fetch: bool,
    /// An `ACK` frame should go out now, with these flags.
    pub(super) signal: Option<u8>,
    pub(super) owes_leaving: bool,
    pub(super) owes_close: bool,

    pub(super) dirty: bool,
    pub(super) owing: bool,
    pub(super) touched: bool,
    /// The bytes that the call which found us full wanted to queue.
    pub(super) wants: Option<usize>,
    pub(super) limits: Limits,
    pub(super) clock: Clock,
    pub(super) counters: Counters,
}

impl Conn {
    pub(super) fn new(id: Id, phase: Phase, channel: Channel, traits: Traits, hub: &Hub) -> Self {
        let peer = Peer {
            context: 0,
            max_message: hub.settings.max_message,
            attribute: Attribute::ReliableOrdered,
            transport: traits.transport,
            uri: String::new(),
        };
        Self {
            id,
            phase,
            clear: false,
            lane: Lane::default(),
            channel,
            channel_open: true,
            traits,
            peer,
            version: 0,
            visible: false,
            connect: None,
            peer_leaving: false,
            confirmed: false,
            sent: 0,
            acked: 0,
            window: 0,
            ops: Queue::default(),
            first_op: 0,
            backlog: VecDeque::new(),
            rma: Initiator::default(),
            received: 0,
            ack_sent: 0,
            ack_limit: None,
            last_message: 0,
            duties: VecDeque::new(),
            duties_done: 0,
            duty_first: true,
            write_refused: false,
            mid_write: (0, 0),
            offered_fetch: false,
            signal: None,
            owes_leaving: false,
            owes_close: false,
            dirty: false,
            owing: false,
            touched: false,
            wants: None,
            limits: hub.settings.limits,
            clock: Clock::default(),
            counters: Counters::default(),
        }
    }

    pub(super) fn mark_dirty(&mut self, hub: &mut Hub) {
        self.clear = false;
        if !self.dirty {
            self.dirty = true;
            hub.dirty.push(self.id.token());
        }
    }

    #[inline(always)]
    pub(super) fn touch(&mut self, hub: &mut Hub) {
        if !self.touched {
            self.touched = true;
            hub.touched.push(self.id.token());
        }
    }

    pub(super) fn uses_datagrams(&self) -> bool {
        self.peer.attribute == Attribute::Unreliable && self.traits.datagram.is_some()
    }

    /// The position that we can ack.
    #[inline(always)]
    pub(super) fn ackable(&self) -> u32 {
        let taken = self.ack_limit.unwrap_or(self.received);
        match self.duties.front() {
            Some(duty) if reached(taken, duty.position) => duty.position,
            _ => taken,
        }
    }

    #[inline(always)]
    pub(super) fn window_room(&self) -> u32 {
        self.window.saturating_sub(self.sent.wrapping_sub(self.acked))
    }

    #[inline(always)]
    pub(super) fn fits(&self, cost: u32) -> bool {
        cost <= self.window_room()
    }

    /// Hands the link a frame that carries our latest ack. `cost` is zero unless it is sequenced.
    #[inline(always)]
    pub(super) fn emit(&mut self, link: &mut impl Link, kind: u8, flags: u8, body: [Span<'_>; 2], cost: u32) -> bool {
        let ack = self.ackable();
        let taken = link.send(self.channel, Header::new(kind, flags, body[0].len() + body[1].len(), ack), body);
        if taken {
            self.emitted(ack, cost);
        }
        taken
    }

    #[inline(always)]
    pub(super) fn emitted(&mut self, ack: u32, cost: u32) {
        self.ack_sent = ack;
        self.sent = self.sent.wrapping_add(cost);
    }

    pub(super) fn emit_plain(&mut self, link: &mut impl Link, kind: u8, flags: u8, bytes: &[u8]) -> bool {
        self.emit(link, kind, flags, wire::body(bytes), 0)
    }

    pub(super) fn op_mut(&mut self, number: u64) -> Option<&mut Op> {
        self.ops.get_mut(usize::try_from(number.checked_sub(self.first_op)?).ok()?)
    }

    /// The number of the operation at the head of the backlog.
    pub(super) fn next_op(&self) -> u64 {
        self.first_op + (self.ops.len() - self.backlog.len()) as u64
    }

    #[inline(always)]
    pub(super) fn take_ack(&mut self, hub: &mut Hub, ack: u32) -> Result<(), BadFrame> {
        if ack == self.acked {
            return Ok(());
        }
        if !self.was_sent(ack) {
            return Err(BadFrame("an ack of something never sent"));
        }
        self.record_ack(ack);
        if !self.clear {
            self.mark_dirty(hub);
        }
        self.retire(hub);
        Ok(())
    }

    /// Whether a position lies between the last ack and the end of what we sent.
    #[inline(always)]
    pub(super) fn was_sent(&self, position: u32) -> bool {
        position.wrapping_sub(self.acked) <= self.sent.wrapping_sub(self.acked)
    }

    #[inline(always)]
    pub(super) fn record_ack(&mut self, ack: u32) {
        self.acked = ack;
        self.clock.advanced = true;
        self.rma.take_ack(ack);
    }

    /// Completes the operations at the front that have nothing left to wait for.
    #[inline(always)]
    pub(super) fn retire(&mut self, hub: &mut Hub) {
        while self.ops.len() > self.backlog.len() {
            let Some(op) = self.ops.front_mut().filter(|op| op.is_done(self.acked)) else { break };
            if op.is_plain(Outlet::Event) && self.visible {
                hub.events.push_with(|| Item { id: self.id, notice: Notice::Send { context: op.value, fault: None } });
            } else {
                self.complete_first(hub);
            }
            self.pass_op();
        }
    }

    #[inline(always)]
    pub(super) fn pass_op(&mut self) {
        self.ops.advance();
        self.first_op += 1;
    }

    #[inline(never)]
    fn complete_first(&mut self, hub: &mut Hub) {
        if self.ops[0].is_rma {
            self.release_first_rma(hub);
        }
        let Op { outlet, value, fault, .. } = self.ops[0];
        match outlet {
            Outlet::Silent if fault.is_none() => {}
            Outlet::Event | Outlet::Silent if self.visible => {
                return hub.events.push_back(Item { id: self.id, notice: Notice::Send { context: value, fault } });
            }
            Outlet::Event | Outlet::Silent => {}
            Outlet::Ticket => hub.resolve(value as usize, fault.map_or(Ok(None), |fault| Err(fault.into()))),
        }
        hub.operations -= 1;
        self.reported(fault);
    }

    /// The program has learnt an operation's outcome.
    #[inline(always)]
    pub(super) fn reported(&mut self, fault: Option<Fault>) {
        self.counters.queued_operations -= 1;
        if let Some(Fault::Rma(_)) = fault {
            self.rma.unreported_failures -= 1;
        }
    }
}
