//! Starting an operation: a short message goes straight to the link if it can, and everything else joins the backlog.

use std::io::IoSlice;
use std::sync::Arc;

use super::sender::QueuedSend;
use super::transmit::CALL_QUOTA;
use crate::error::{Error, Result};
use crate::link::{Header, Links, PollHint};
use crate::memory::{Memory, Span};
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::Protocol;
use crate::protocol::ids::{ConnId, PlaceInLine, Ticket};
use crate::protocol::report::{Recipient, Report};
use crate::protocol::rma::RmaRequest;
use crate::protocol::settings::{Attribute, MAX_SHORT_MESSAGE};
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{cost, flag, kind};

/// A round of progress comes each time that a connection's backlog has grown by this many operations. Otherwise a program
/// that only sends would queue behind acks that arrived long ago. Fewer costs more polls that find nothing.
const POLL_EVERY: usize = 128;

/// What a call asks a connection to do.
pub(crate) enum NewOperation<'a> {
    /// The parts, joined as one message of up to [`MAX_SHORT_MESSAGE`] bytes. They are copied.
    Message(&'a [IoSlice<'a>]),
    /// A longer message. The runtime gets it back from [`Protocol::take_finished_messages`].
    LongMessage(Arc<Memory>),
    Rma(RmaRequest<'a>),
    /// Sends nothing, and so ends once all earlier operations have. Its outcome must go to a ticket.
    Flush,
}

impl NewOperation<'_> {
    fn message_len(&self) -> usize {
        match self {
            Self::Message(parts) => Span::total(Span::from_io_slices(parts)),
            Self::LongMessage(message) => message.len(),
            Self::Rma(request) => request.message.map_or(0, <[u8]>::len),
            Self::Flush => 0,
        }
    }

    /// The memory that it takes while it is queued.
    pub(crate) fn queued_bytes(&self) -> usize {
        let lists = if let Self::Rma(rma) = self { rma.ours.footprint() + rma.theirs.footprint() } else { 0 };
        self.message_len() + lists
    }
}

/// What is to follow if a call finds its connection full.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WhenFull {
    WritableEvent,
    /// The caller waits for room by itself, at this place in the connection's line if it has one yet.
    Wait(Option<PlaceInLine>),
}

impl Protocol {
    /// The fast path: hands a message straight to the link. Returns false if the message was not sent.
    ///
    /// With `TINY` it also declines whatever would take a function call before the message is in a ring. That copy of
    /// the code keeps everything in registers, which makes a stream of 8-byte messages about 6% faster.
    #[inline(always)]
    pub(crate) fn send_fast<const TINY: bool>(&mut self, id: ConnId, parts: &[Span<'_>], report: Report) -> bool {
        let len = Span::total(parts);
        let Some((conn, state)) = self.conns.find(id) else { return false };
        if len >= conn.sender.fast_send_below
            || cost(len) > conn.sender.credit()
            || !state.send_budget.allows_operation(&conn.sender.usage, conn.sender.demand)
        {
            return false;
        }
        debug_assert_eq!(conn.sender.fast_send_below, conn.fast_send_limit());
        if !TINY {
            conn.sender.ops.reserve();
            conn.schedule_deadline_update(state);
            // New credit shares the packet of a reply.
            conn.review_credit_if_due(state);
            if conn.owes_credit() {
                conn.send_credit(&mut self.links);
            }
        } else if !conn.sender.ops.has_capacity() || !conn.deadlines.is_update_scheduled() {
            return false;
        }
        let header = Header::new(kind::MESSAGE, report.to.message_flags(), len, conn.receiver.received());
        let route = conn.route;
        let is_sent = self.links.send_and_then::<TINY>(
            route,
            header,
            parts,
            #[inline(always)]
            move || {
                conn.receiver.note_ack_sent(header.ack());
                conn.sender.sent = conn.sender.sent.wrapping_add(cost(len));
                conn.sender.push_sent(state, report);
                conn.count_sent(state, len);
            },
        );
        if !TINY && is_sent && !self.conns.state.settings.has_background {
            self.conns.table[id.token() as usize].push_first_of_burst(&mut self.links);
        }
        is_sent
    }

    /// Starts any operation.
    pub(crate) fn start(
        &mut self,
        id: ConnId,
        operation: &NewOperation<'_>,
        report: Report,
        when_full: WhenFull,
    ) -> Result<()> {
        if self.start_without_backlog(id, operation, report, when_full)? {
            return Ok(());
        }
        let (len, bytes) = (operation.message_len(), operation.queued_bytes());
        let (conn, state, links) = self.check_room(id, len, bytes, when_full)?;
        let mut queued = conn.backlog_entry(bytes);
        match operation {
            NewOperation::Message(parts) => {
                assert!(len <= MAX_SHORT_MESSAGE, "the caller makes a long message of a longer one");
                conn.count_sent(state, len);
                queued.message = Some(state.pool.fill(Span::from_io_slices(parts)));
            }
            NewOperation::LongMessage(message) => {
                conn.count_sent(state, len);
                state.long_messages_held += 1;
                queued.long_message = Some(Arc::clone(message));
            }
            NewOperation::Rma(request) => {
                Error::check_size("completion message", len, MAX_SHORT_MESSAGE)?;
                // An RMA completes only after earlier messages, and one by `Method::Direct` sends no frame to prompt their acks.
                conn.hurry_acks();
                conn.rma.initiator.start(&mut state.regions, conn.sender.ops.numbers().end, request);
                queued.message = request.message.map(|message| state.pool.fill(&[message.into()]));
            }
            NewOperation::Flush => _ = conn.hurry_acks(),
        }
        conn.sender.push_backlog(state, report, queued, matches!(operation, NewOperation::Rma(_)));
        conn.schedule_deadline_update(state);
        if conn.sender.backlog.len() == 1 {
            conn.transmit(state, links, &mut { CALL_QUOTA });
            links.end_call(conn.route);
            if !state.settings.has_background {
                conn.push_first_of_burst(links);
            }
        }
        Ok(())
    }

    /// Returns whether the operation could be dealt with in a way that needs no entry in the backlog.
    fn start_without_backlog(
        &mut self,
        id: ConnId,
        operation: &NewOperation<'_>,
        report: Report,
        when_full: WhenFull,
    ) -> Result<bool> {
        let (conn, state) = self.conns.find(id).ok_or(Error::Disconnected)?;
        Ok(match operation {
            NewOperation::Message(parts) => {
                let parts = Span::from_io_slices(parts);
                // This is the first try of a `Connection::feed`.
                let is_new_feed = report.to == Recipient::Nobody && when_full == WhenFull::Wait(None);
                is_new_feed && conn.follow_line(state, parts) || self.send_fast::<false>(id, parts, report)
            }
            NewOperation::Rma(_) if conn.peer.attribute == Attribute::Unreliable => {
                return Err(Error::invalid("RMA needs a reliable connection"));
            }
            NewOperation::Flush => {
                state.tickets.note_flush(Ticket(report.value));
                // This holds even if the peer has closed, provided that it took everything first.
                let is_flushed = conn.events.is_wanted()
                    && !conn.sender.has_losses
                    && !conn.sender.has_unfinished()
                    && conn.is_next_in_line(when_full);
                if is_flushed {
                    state.tickets.resolve(Ticket(report.value), Ok(None), &mut state.woken);
                }
                is_flushed
            }
            _ => false,
        })
    }

    /// Refuses a message of this length as a send would.
    pub(crate) fn check_send(&mut self, id: ConnId, len: usize) -> Result<()> {
        self.check_room(id, len, len, WhenFull::WritableEvent).map(drop)
    }

    /// Refuses an operation that queues `bytes` as its start would.
    pub(crate) fn check_room_for(&mut self, id: ConnId, bytes: usize, when_full: WhenFull) -> Result<()> {
        self.check_room(id, 0, bytes, when_full).map(drop)
    }

    /// Checks that a connection can take one more operation with a message of `len` bytes, which queues `bytes` in all.
    fn check_room(
        &mut self,
        id: ConnId,
        len: usize,
        bytes: usize,
        when_full: WhenFull,
    ) -> Result<(&mut Conn, &mut EndpointState, &mut Links)> {
        let takes_operations = |(conn, _): &(&mut Conn, &mut EndpointState)| conn.lifecycle.takes_operations();
        let (conn, state) = self.conns.find(id).filter(takes_operations).ok_or(Error::Disconnected)?;
        Error::check_size("message", len, conn.peer.max_send_size)?;
        if conn.sender.backlog.len() % POLL_EVERY == POLL_EVERY - 1 || !conn.sender.has_room(state, bytes) {
            self.progress(PollHint::Anything);
        }
        let (conn, state) = self.conns.find(id).filter(takes_operations).ok_or(Error::Disconnected)?;
        if conn.is_next_in_line(when_full) && conn.sender.has_room(state, bytes)
            || matches!(when_full, WhenFull::Wait(Some(place)) if conn.sender.has_kept_turn(place))
        {
            return Ok((conn, state, &mut self.links));
        }
        conn.note_full(state, (when_full == WhenFull::WritableEvent).then_some(bytes));
        Err(Error::Full)
    }
}

impl Conn {
    /// A message shorter than this may go straight to the link. It is zero while anything must go first.
    pub(super) fn fast_send_limit(&self) -> usize {
        let is_clear = self.lifecycle.takes_operations()
            && !self.sender.is_dirty
            && self.sender.backlog.is_empty()
            && self.sender.read_in_place.is_empty()
            && self.sender.blocked.line.is_empty()
            && !self.receiver.owes_responses()
            && !self.rma.initiator.blocks_sends()
            && !self.uses_datagrams();
        if is_clear { self.max_short_message() + 1 } else { 0 }
    }

    /// Whether no operation that was started earlier still waits for room.
    fn is_next_in_line(&self, when_full: WhenFull) -> bool {
        self.sender.blocked.line.front().is_none_or(|first| when_full == WhenFull::Wait(Some(first.place)))
    }

    #[inline(always)]
    pub(super) fn count_sent(&mut self, state: &mut EndpointState, len: usize) {
        self.counters.messages_sent += 1;
        state.events.note_outgoing();
        self.counters.bytes_sent += len as u64;
    }

    /// With no thread to send it later, a connection's first frame of a burst is never held. So a message to each of many
    /// peers reaches them all.
    #[inline(never)]
    fn push_first_of_burst(&mut self, links: &mut Links) {
        if std::mem::replace(&mut self.sender.burst, links.burst_number()) != links.burst_number() {
            links.push(self.route);
        }
    }

    /// Asks for the acks that the peer may be delaying, since something now waits for them. Returns whether it had to.
    pub(super) fn hurry_acks(&mut self) -> bool {
        let needs_ping = self.sender.needs_ping();
        if needs_ping {
            self.receiver.owe_ack_frame(flag::PING);
        }
        needs_ping
    }

    /// The next entry of the backlog, with no message yet.
    pub(super) fn backlog_entry(&self, bytes: usize) -> QueuedSend {
        QueuedSend { after_responses: self.receiver.response_numbers().end, message: None, long_message: None, bytes }
    }
}
