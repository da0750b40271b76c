//! The way out: a message goes straight to the link if it can, and otherwise queues, as every RMA does.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::link::{Header, Links, PollHint};
use crate::memory::{Memory, Slot, Span};
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::{Protocol, find};
use crate::protocol::ids::{ConnId, PlaceInLine, Report};
use crate::protocol::rma::active::RmaRequest;
use crate::protocol::send::budget::Holding;
use crate::protocol::send::sender::{Awaits, QueuedSend};
use crate::protocol::send::transmit::ALLOWANCE;
use crate::protocol::settings::{Attribute, MAX_MESSAGE};
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{cost, flag, kind};

/// A round of progress comes each time this many more operations are queued on a connection.
const LOOK_FOR_ACKS: usize = 128;

/// What a call that finds its connection full wants to follow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WhenFull {
    WritableEvent,
    /// The caller waits for room by itself, at this place in the connection's line if it has one yet.
    Wait(Option<PlaceInLine>),
}

impl Protocol {
    /// Sends the parts joined as one message.
    pub(crate) fn send(&mut self, id: ConnId, parts: &[Span<'_>], report: Report, when_full: WhenFull) -> Result<()> {
        if self.send_at_once::<false>(id, parts, report) {
            return Ok(());
        }
        let len = Span::total(parts);
        let (conn, state, links) = self.admit(id, len, len, when_full)?;
        assert!(len <= MAX_MESSAGE, "a longer one goes by send_long");
        conn.count_sent(state, len);
        let queued = QueuedSend { message: Some(state.pool.fill(parts)), ..conn.queued(len) };
        conn.enqueue(state, links, report, queued, false);
        Ok(())
    }

    /// Sends a message that is too long for a frame. The caller must take it back from [`Self::take_spent`].
    pub(crate) fn send_long(
        &mut self,
        id: ConnId,
        message: &Arc<Memory>,
        report: Report,
        when_full: WhenFull,
    ) -> Result<()> {
        let (conn, state, links) = self.admit(id, message.len(), message.len(), when_full)?;
        conn.count_sent(state, message.len());
        state.long_sends += 1;
        let queued = QueuedSend { long: Some(Arc::clone(message)), ..conn.queued(message.len()) };
        conn.enqueue(state, links, report, queued, false);
        Ok(())
    }

    /// Refuses a message of this length as a send would.
    pub(crate) fn check_send(&mut self, id: ConnId, len: usize) -> Result<()> {
        self.admit(id, len, len, WhenFull::WritableEvent).map(drop)
    }

    /// Hands a message straight to the link. Returns false, having done nothing, if it cannot.
    ///
    /// With `SHORT` it also declines whatever would take a call before the message is on its way. That copy of the code
    /// keeps everything in registers.
    #[inline(always)]
    pub(crate) fn send_at_once<const SHORT: bool>(&mut self, id: ConnId, parts: &[Span<'_>], report: Report) -> bool {
        let (state, len) = (&mut self.core.state, Span::total(parts));
        let Some(conn) = find(&mut self.core.conns, id) else { return false };
        if len >= conn.sender.direct_below
            || !conn.sender.fits(cost(len))
            || !state.send_budget.allows_operation(&conn.sender.held, conn.sender.demand)
        {
            return false;
        }
        if !SHORT {
            conn.sender.ops.make_room();
            conn.touch(state);
            // New credit shares the packet of a reply.
            conn.review_credit_if_due(state);
            if conn.owes_credit() {
                conn.send_credit(&mut self.links);
            }
        } else if !conn.sender.ops.has_room() || !conn.deadlines.touched {
            return false;
        }
        let (route, header) =
            (conn.route, Header::new(kind::MESSAGE, report.to.message_flags(), len, conn.receiver.received));
        let is_sent = self.links.send_and_then::<SHORT>(
            route,
            header,
            parts,
            #[inline(always)]
            move || {
                (conn.receiver.ack_sent, conn.sender.sent) = (header.ack(), conn.sender.sent.wrapping_add(cost(len)));
                conn.sender.push_op(state, report, Awaits::MessageAck, false);
                conn.count_sent(state, len);
            },
        );
        if !SHORT && is_sent && !self.core.state.settings.has_background {
            self.core.conns[id.token() as usize].push_first_of_burst(&mut self.links);
        }
        is_sent
    }

    pub(crate) fn rma(
        &mut self,
        id: ConnId,
        request: &RmaRequest<'_>,
        report: Report,
        when_full: WhenFull,
    ) -> Result<()> {
        if find(&mut self.core.conns, id).is_some_and(|conn| conn.peer.attribute == Attribute::Unreliable) {
            return Err(Error::invalid("RMA needs a reliable connection"));
        }
        let len = request.message.map_or(0, <[u8]>::len);
        let (conn, state, links) = self.admit(id, len, request.footprint(), when_full)?;
        Error::check_size("completion message", len, MAX_MESSAGE)?;
        // The link may do it with no frame, and it completes only after the messages before it.
        conn.hurry_acks();
        state.regions.acquire(request.local);
        conn.rma.ours.add(conn.sender.ops.numbers().end, request);
        let message = request.message.map(|message| state.pool.fill(&[message.into()]));
        conn.enqueue(state, links, report, QueuedSend { message, ..conn.queued(request.footprint()) }, true);
        Ok(())
    }

    /// Starts an operation that sends nothing, and so ends once all before it have.
    #[cfg(feature = "tokio")]
    pub(crate) fn mark(&mut self, id: ConnId, report: Report, when_full: WhenFull) -> Result<()> {
        let (state, ticket) = (&mut self.core.state, crate::protocol::Ticket(report.value));
        state.tickets.note_empty(ticket);
        match find(&mut self.core.conns, id).filter(|conn| conn.wants_events && !conn.sender.lost_any) {
            // A peer that has closed may have taken everything first.
            Some(conn) if conn.sender.ops.is_empty() && conn.is_next(when_full) => _ = state.resolve(ticket, Ok(None)),
            _ => {
                let (conn, state, links) = self.admit(id, 0, 0, when_full)?;
                conn.hurry_acks();
                conn.enqueue(state, links, report, conn.queued(0), false);
            }
        }
        Ok(())
    }

    /// Sends a message of which nobody will hear again.
    pub(crate) fn feed(&mut self, id: ConnId, parts: &[Span<'_>], when_full: WhenFull) -> Result<()> {
        let is_taken = when_full == WhenFull::Wait(None) && self.feed_behind_line(id, parts);
        if is_taken { Ok(()) } else { self.send(id, parts, Report::NONE, when_full) }
    }

    /// Takes a fed message if the connection has room, and only callers that have yet to run are
    /// ahead of it. Were each feed to wait for them, a line that has once formed would cost a wake-up for every message.
    fn feed_behind_line(&mut self, id: ConnId, parts: &[Span<'_>]) -> bool {
        let (state, len) = (&mut self.core.state, Span::total(parts));
        let Some(conn) = find(&mut self.core.conns, id).filter(|conn| conn.takes_operations()) else { return false };
        let Holding { operations, bytes } = conn.crowd.following;
        let with_followers = Holding { operations: conn.sender.held.operations + operations, ..conn.sender.held };
        let has_room = len <= conn.peer.max_message
            && state.send_budget.allows_operation(&with_followers, conn.sender.demand)
            && conn.has_room(state, bytes + len)
            && conn.crowd.queue_limit.is_none_or(|limit| bytes + len <= limit)
            && state.send_budget.allows_bytes(&Holding { bytes, ..with_followers }, conn.sender.demand, len);
        let Some(last) = conn.crowd.waiters.back_mut().filter(|_| has_room) else { return false };
        last.followers.push(state.pool.fill(parts));
        conn.crowd.following = Holding { operations: operations + 1, bytes: bytes + len };
        conn.count_sent(state, len);
        true
    }

    /// Checks that a connection can take one more operation with a message of `len` bytes, which queues `bytes` in all.
    fn admit(
        &mut self,
        id: ConnId,
        len: usize,
        bytes: usize,
        when_full: WhenFull,
    ) -> Result<(&mut Conn, &mut EndpointState, &mut Links)> {
        let conn = find(&mut self.core.conns, id).filter(|conn| conn.takes_operations()).ok_or(Error::Disconnected)?;
        Error::check_size("message", len, conn.peer.max_message)?;
        // A program that only sends would otherwise queue behind acks that have long since arrived.
        let may_have_credit = conn.sender.backlog.len() % LOOK_FOR_ACKS == LOOK_FOR_ACKS - 1;
        if may_have_credit || !conn.has_room(&self.core.state, bytes) {
            self.progress(PollHint::Anything);
        }
        let state = &mut self.core.state;
        let conn = find(&mut self.core.conns, id).filter(|conn| conn.takes_operations()).ok_or(Error::Disconnected)?;
        if conn.is_next(when_full) && conn.has_room(state, bytes) {
            return Ok((conn, state, &mut self.links));
        }
        conn.note_full(state, (when_full == WhenFull::WritableEvent).then_some(bytes));
        Err(Error::Full)
    }
}

impl Conn {
    /// Whether no operation that was started earlier still waits for room.
    fn is_next(&self, when_full: WhenFull) -> bool {
        self.crowd.waiters.front().is_none_or(|first| when_full == WhenFull::Wait(Some(first.place)))
    }

    #[inline(always)]
    fn count_sent(&mut self, state: &mut EndpointState, len: usize) {
        self.counters.messages_sent += 1;
        state.turns.answered_at = state.turns.stamp;
        self.counters.bytes_sent += len as u64;
    }

    /// With no thread to send it later, a connection's first frame of a burst is never held. So a fan-out leaves whole.
    #[inline(never)]
    fn push_first_of_burst(&mut self, links: &mut Links) {
        if std::mem::replace(&mut self.sender.burst, links.burst_number()) != links.burst_number() {
            links.push(self.route);
        }
    }

    /// Asks for the acks of unhurried messages, since something now waits for them. Returns whether there was need.
    pub(crate) fn hurry_acks(&mut self) -> bool {
        let needs_ping = self.sender.needs_ping();
        if needs_ping {
            self.receiver.owe_signal(flag::PING);
        }
        needs_ping
    }

    /// The next entry of the backlog, with no message yet.
    fn queued(&self, bytes: usize) -> QueuedSend {
        QueuedSend {
            after_replies: self.receiver.replies_sent + self.receiver.replies.len() as u64,
            message: None,
            long: None,
            bytes,
        }
    }

    /// Moves messages that were fed behind the line to the backlog.
    pub(crate) fn queue_followers(&mut self, state: &mut EndpointState, followers: Vec<Slot>) {
        for message in followers {
            self.crowd.following.operations -= 1;
            self.crowd.following.bytes -= message.len();
            let queued = self.queued(message.len());
            self.sender.ops.make_room();
            self.sender.push_op(state, Report::NONE, Awaits::Nothing, false);
            self.sender.push_queued(state, QueuedSend { message: Some(message), ..queued });
            self.mark_dirty(state);
        }
    }

    /// The connection takes no more operations, so nothing that is ahead of them in line will go.
    pub(crate) fn queue_all_followers(&mut self, state: &mut EndpointState) {
        let followers = self.crowd.waiters.iter_mut().flat_map(|place| std::mem::take(&mut place.followers)).collect();
        self.queue_followers(state, followers);
    }

    fn enqueue(
        &mut self,
        state: &mut EndpointState,
        links: &mut Links,
        report: Report,
        queued: QueuedSend,
        is_rma: bool,
    ) {
        self.sender.ops.make_room();
        self.sender.push_op(state, report, Awaits::Nothing, is_rma);
        self.sender.push_queued(state, queued);
        self.touch(state);
        if self.sender.backlog.len() == 1 {
            self.pump(state, links, &mut { ALLOWANCE });
            links.end_call(self.route);
            if !state.settings.has_background {
                self.push_first_of_burst(links);
            }
        }
    }
}
