//! The way out: admitting operations, and feeding the link as window and room allow.

use std::io::IoSlice;
use std::task::Waker;

use super::conn::{Awaits, Conn, Op, Phase, Work};
use super::hub::{Hub, Id, Item, Notice, Report};
use super::payload::Payload;
use super::wire::{self, cost, kind};
use super::{Protocol, find};
use crate::error::{Error, Result};
use crate::link::{Link, SHORT};

/// The most RMA data that one connection moves before the rest of the endpoint gets a turn.
pub(super) const SLICE: usize = 2 << 20;

/// What one attempt at the head of a queue came to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    /// This many bytes of RMA data moved, and there may be more to do.
    Moved(usize),
    /// It waits for the peer or the link, whose news marks the connection dirty again.
    Stalled,
}

impl<L: Link> Protocol<L> {
    pub(crate) fn send(&mut self, id: Id, data: &[u8], report: Report) -> Result<()> {
        if self.send_at_once(id, data, report) { Ok(()) } else { self.send_vectored(id, &[IoSlice::new(data)], report) }
    }

    /// Hands a message straight to the link. Returns false, having done nothing, if it cannot.
    #[inline(always)]
    pub(crate) fn send_at_once(&mut self, id: Id, data: &[u8], report: Report) -> bool {
        if data.len() <= SHORT && self.focus(id) && self.send_short(id, data, report) {
            return true;
        }
        let hub = &mut self.core.hub;
        let Some(conn) = find(&mut self.core.conns, id) else { return false };
        let sent = conn.clear
            && data.len() <= conn.peer.max_message
            && conn.operation_room(hub) != 0
            && conn.fits(cost(data.len()))
            && conn.emit(&mut self.link, kind::MESSAGE, 0, wire::body(data), cost(data.len()));
        if sent {
            conn.note_sent(hub, data.len(), report);
            conn.touch(hub);
        }
        sent
    }

    #[inline(never)]
    pub(crate) fn send_vectored(&mut self, id: Id, parts: &[IoSlice<'_>], report: Report) -> Result<()> {
        let len = parts.iter().fold(0usize, |sum, part| sum.saturating_add(part.len()));
        let (conn, hub, link) = self.admit(id, len, report)?;
        let mut message = hub.pool.take(len);
        let mut at = 0;
        for part in parts {
            message.bytes_mut()[at..at + part.len()].copy_from_slice(part);
            at += part.len();
        }
        conn.counters.messages_sent += 1;
        conn.counters.bytes_sent += len as u64;
        conn.enqueue(hub, link, report, Some(message), false);
        Ok(())
    }

    /// Checks that a connection can take one more operation with a message of `len` bytes.
    pub(super) fn admit(&mut self, id: Id, len: usize, report: Report) -> Result<(&mut Conn, &mut Hub, &mut L)> {
        let conn = find(&mut self.core.conns, id).filter(|conn| conn.takes_operations()).ok_or(Error::Disconnected)?;
        Error::check_size("message", len, conn.peer.max_message)?;
        if !conn.has_room(&self.core.hub, len) {
            self.progress();
        }
        let hub = &mut self.core.hub;
        let conn = find(&mut self.core.conns, id).filter(|conn| conn.takes_operations()).ok_or(Error::Disconnected)?;
        if conn.has_room(hub, len) {
            return Ok((conn, hub, &mut self.link));
        }
        conn.counters.times_full += 1;
        if !matches!(report, Report::Ticket(key) if hub.tickets[key].patient) {
            if conn.wants.is_none() {
                hub.wanting.push(id);
            }
            conn.wants = conn.wants.max(Some(len));
        }
        Err(Error::Full)
    }

    /// Wakes `waker` once the connection has room for any message, or has ended.
    #[cfg(feature = "tokio")]
    pub(crate) fn wake_on_room(&mut self, id: Id, waker: &Waker) {
        let wakers = &mut self.core.hub.room_wakers;
        if !wakers.iter().any(|(other, known)| *other == id && known.will_wake(waker)) {
            wakers.push((id, waker.clone()));
        }
    }

    /// Tells those who found a connection full that it no longer is.
    #[cold]
    pub(super) fn offer_room(&mut self) {
        let (conns, hub) = (&mut self.core.conns, &mut self.core.hub);
        let mut wanting = std::mem::take(&mut hub.wanting);
        wanting.retain(|&id| {
            let Some(conn) = find(conns, id).filter(|conn| conn.takes_operations()) else { return false };
            if conn.wants.is_some_and(|len| conn.has_room(hub, len)) {
                conn.wants = None;
                hub.events.push_back(Item { id, notice: Notice::Writable });
            }
            conn.wants.is_some()
        });
        hub.wanting = wanting;

        let mut wakers = std::mem::take(&mut hub.room_wakers);
        let ready = |(id, _): &mut (Id, Waker)| {
            find(conns, *id).is_none_or(|conn| !conn.takes_operations() || conn.has_room(hub, conn.peer.max_message))
        };
        wakers.extract_if(.., ready).for_each(|(_, waker)| waker.wake());
        hub.room_wakers = wakers;
    }

    /// Gives every dirty connection a turn. Those with more to do stay dirty.
    #[inline(never)]
    pub(super) fn pump_dirty(&mut self) {
        let (conns, hub) = (&mut self.core.conns, &mut self.core.hub);
        let count = hub.dirty.len();
        for at in 0..count {
            let token = hub.dirty[at];
            let Some(conn) = conns.get_mut(token as usize) else { continue };
            conn.dirty = false;
            conn.pump(hub, &mut self.link);
            if conn.phase == Phase::Ended && !conn.visible {
                conn.unschedule(hub);
                hub.past.add(&conn.counters);
                conns.remove(token as usize);
            }
        }
        hub.dirty.drain(..count);
        hub.regions.conceal_released(&mut self.link);
    }
}

impl Conn {
    fn takes_operations(&self) -> bool {
        self.phase == Phase::Open && !self.peer_leaving
    }

    /// Accounts for a message that went straight to the link.
    #[inline(always)]
    pub(super) fn note_sent(&mut self, hub: &mut Hub, len: usize, report: Report) {
        self.counters.messages_sent += 1;
        self.push_op(hub, Op::new(report, self.sent, Awaits::Ack, false));
        self.counters.bytes_sent += len as u64;
    }

    /// How many more operations it may take. A connection may hold no more than remains free, so one stalled peer
    /// never starves the others.
    #[inline(always)]
    pub(super) fn operation_room(&self, hub: &Hub) -> usize {
        hub.settings.max_operations.saturating_sub(self.counters.queued_operations as usize + hub.operations) / 2
    }

    fn has_room(&self, hub: &Hub, len: usize) -> bool {
        let bytes = self.counters.queued_bytes as usize + hub.queued_bytes + 2 * len;
        // With nothing queued the message will most likely go straight out, however much the others hold.
        let unqueued = self.backlog.is_empty() && self.ops.is_empty();
        // Many stalled peers together can leave nothing free, so a connection may always hold one operation.
        let operation_room = self.operation_room(hub) != 0 || self.counters.queued_operations == 0;
        operation_room && (bytes <= hub.settings.max_queued_bytes || unqueued)
    }

    #[inline(always)]
    fn push_op(&mut self, hub: &mut Hub, op: Op) {
        if self.ops.is_empty() {
            self.clock.advanced = true;
        }
        self.ops.push_with(|| op);
        self.counters.queued_operations += 1;
        hub.operations += 1;
    }

    pub(super) fn enqueue(
        &mut self,
        hub: &mut Hub,
        link: &mut impl Link,
        report: Report,
        message: Option<Payload>,
        is_rma: bool,
    ) {
        let len = message.as_ref().map_or(0, Payload::len);
        self.counters.queued_bytes += len as u64;
        hub.queued_bytes += len;
        self.push_op(hub, Op::new(report, self.sent, Awaits::Nothing, is_rma));
        self.touch(hub);
        self.backlog.push_back(Work { after_duties: self.duties_done + self.duties.len() as u64, message });
        if self.backlog.len() == 1 {
            self.pump(hub, link);
        }
    }

    /// The head of the backlog needs the link no more.
    pub(super) fn pop_work(&mut self, hub: &mut Hub) {
        if let Some(Work { message: Some(message), .. }) = self.backlog.pop_front() {
            self.counters.queued_bytes -= message.len() as u64;
            hub.queued_bytes -= message.len();
            hub.pool.put(message);
        }
    }

    /// Sends what can be sent, both our own operations and our duties to the peer.
    pub(super) fn pump(&mut self, hub: &mut Hub, link: &mut impl Link) {
        if !matches!(self.phase, Phase::Parting | Phase::Ended) {
            self.forget_revoked(link);
            let mut moved = 0;
            while let Step::Moved(bytes) = self.advance_either(hub, link) {
                moved += bytes;
                if moved >= SLICE {
                    self.mark_dirty(hub);
                    break;
                }
            }
            // The peer is taking data, whoever asked for it, so its send timeout starts again.
            self.clock.advanced |= moved != 0;
            if self.clock.advanced {
                self.touch(hub);
            }
            self.retire(hub);
            // After a rejection, or before the handshake is through, there is nobody to signal to.
            if let Some(flags) = self.signal.filter(|_| self.phase == Phase::Open || self.owes_close)
                && self.emit_plain(link, kind::ACK, flags, &[])
            {
                self.signal = None;
            }
            self.advance_close(hub, link);
        }
        if self.phase == Phase::Ended && std::mem::take(&mut self.channel_open) {
            link.close(self.channel);
        }
        self.clear = self.takes_operations()
            && !self.dirty
            && self.backlog.is_empty()
            && self.duties.is_empty()
            && self.rma.transfers == 0
            && !self.uses_datagrams();
    }

    /// Work and duties take turns, so that a long RMA in one direction never holds up the other.
    fn advance_either(&mut self, hub: &mut Hub, link: &mut impl Link) -> Step {
        for duty in [self.duty_first, !self.duty_first] {
            let step = if duty { self.advance_duty(hub, link) } else { self.advance_work(hub, link) };
            if step != Step::Stalled {
                self.duty_first = !duty;
                return step;
            }
        }
        Step::Stalled
    }

    fn advance_work(&mut self, hub: &mut Hub, link: &mut impl Link) -> Step {
        if self.backlog.front().is_none_or(|work| work.after_duties > self.duties_done) {
            return Step::Stalled;
        }
        if self.ops[self.ops.len() - self.backlog.len()].is_rma {
            return self.advance_rma(hub, link);
        }
        if !self.uses_datagrams() {
            return self.send_work_message(hub, link, 0);
        }
        let message = self.backlog[0].message.as_ref().map_or(&[][..], Payload::bytes);
        if !(self.confirmed && link.send_datagram(self.channel, message.into())) {
            return Step::Stalled;
        }
        self.clock.advanced = true;
        self.pop_work(hub);
        Step::Moved(0)
    }

    /// Sends the message at the head of the backlog, which is the last frame of its operation.
    pub(super) fn send_work_message(&mut self, hub: &mut Hub, link: &mut impl Link, flags: u8) -> Step {
        if let Some(message) = self.backlog[0].message.take() {
            let cost = cost(message.len());
            // A reply to it must not find an earlier transfer's `Send` event still to come.
            let sent = self.rma.transfers == 0
                && self.fits(cost)
                && self.emit(link, kind::MESSAGE, flags, wire::body(message.bytes()), cost);
            self.backlog[0].message = Some(message);
            if !sent {
                return Step::Stalled;
            }
            self.await_ack();
        }
        self.pop_work(hub);
        Step::Moved(0)
    }

    /// Makes the operation at the head of the backlog wait for the ack of all that is sent.
    pub(super) fn await_ack(&mut self) {
        let at = self.ops.len() - self.backlog.len();
        (self.ops[at].awaits, self.ops[at].end) = (Awaits::Ack, self.sent);
    }
}
