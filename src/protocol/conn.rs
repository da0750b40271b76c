//! One connection's state, and the completion of its operations.

use std::collections::VecDeque;

use super::hub::{Fault, Hub, Id, Item, Notice, Peer, Report};
use super::initiator::Initiator;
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

/// A send or an RMA, from its call to its completion. They complete in order.
pub(super) struct Op {
    pub(super) report: Report,
    /// The position after its last frame.
    pub(super) end: u32,
    pub(super) awaits: Awaits,
    pub(super) fault: Option<Fault>,
    pub(super) is_rma: bool,
}

impl Default for Op {
    fn default() -> Self {
        Self { report: Report::Silent(0), end: 0, awaits: Awaits::Nothing, fault: None, is_rma: false }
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
            hub.dirty.push(self.id.token);
        }
    }

    #[inline(always)]
    pub(super) fn touch(&mut self, hub: &mut Hub) {
        if !self.touched {
            self.touched = true;
            hub.touched.push(self.id.token);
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
    pub(super) fn fits(&self, cost: u32) -> bool {
        self.sent.wrapping_sub(self.acked) + cost <= self.window
    }

    /// Hands the link a frame that carries our latest ack. `cost` is zero unless it is sequenced.
    #[inline(always)]
    pub(super) fn emit(&mut self, link: &mut impl Link, kind: u8, flags: u8, body: [Span<'_>; 2], cost: u32) -> bool {
        let ack = self.ackable();
        let taken = link.send(self.channel, Header::new(kind, flags, body[0].len() + body[1].len(), ack), body);
        if taken {
            self.ack_sent = ack;
            self.sent = self.sent.wrapping_add(cost);
        }
        taken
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
        if ack.wrapping_sub(self.acked) > self.sent.wrapping_sub(self.acked) {
            return Err(BadFrame("an ack of something never sent"));
        }
        self.acked = ack;
        self.clock.advanced = true;
        if !self.clear {
            self.mark_dirty(hub);
        }
        self.rma.take_ack(ack);
        self.retire(hub);
        Ok(())
    }

    /// Completes the operations at the front that have nothing left to wait for.
    #[inline(always)]
    pub(super) fn retire(&mut self, hub: &mut Hub) {
        while self.ops.len() > self.backlog.len() {
            let Some(op) = self.ops.front_mut() else { break };
            match op.awaits {
                Awaits::Nothing => {}
                Awaits::Ack if reached(self.acked, op.end) => {}
                _ => break,
            }
            if let (Report::Event(context), None, false, true) = (op.report, op.fault, op.is_rma, self.visible) {
                hub.events.push_with(|| Item { id: self.id, notice: Notice::Send { context, fault: None } });
            } else {
                self.complete_first(hub);
            }
            self.ops.advance();
            self.first_op += 1;
        }
    }

    #[inline(never)]
    fn complete_first(&mut self, hub: &mut Hub) {
        if self.ops[0].is_rma {
            self.release_first_rma(hub);
        }
        let Op { report, fault, .. } = self.ops[0];
        match report {
            Report::Silent(_) if fault.is_none() => {}
            Report::Event(context) | Report::Silent(context) if self.visible => {
                return hub.events.push_back(Item { id: self.id, notice: Notice::Send { context, fault } });
            }
            Report::Event(_) | Report::Silent(_) => {}
            Report::Ticket(key) => hub.resolve(key, fault.map_or(Ok(None), |fault| Err(fault.into()))),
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
