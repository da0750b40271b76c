//! The way in: what a link reports, turned into events and acks.

use zerocopy::little_endian::U32;

use crate::error::{DisconnectReason, Error, RmaFault};
use crate::link::{Capabilities, Channel, CloseCause, FrameSink, Header, Route, Sink, Token};
use crate::memory::{Destinations, Slot, Span};
use crate::origin::Origin;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::Connections;
use crate::protocol::events::event::EndpointEvent;
use crate::protocol::ids::Fault;
use crate::protocol::open::peer::Phase;
use crate::protocol::settings::{Attribute, MAX_MESSAGE};
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{self, BadFrame, MIN_CREDIT, cost, flag, kind};

const MISPLACED: BadFrame = BadFrame("a kind of frame that has no place here");

impl Sink for Connections {
    fn reporting(&mut self, link: u32) {
        self.link = link;
    }

    fn is_busy(&self) -> bool {
        self.between_events
    }

    fn has_backlog(&self, token: Token) -> bool {
        self.conns.get(token as usize).is_some_and(|conn| !conn.inbox.is_empty())
    }

    fn has_operations(&self) -> bool {
        self.state.send_budget.held.operations != 0
    }

    fn incoming(&mut self, channel: Channel, capabilities: Capabilities) -> Token {
        let id = self.next_id();
        let mut conn = Conn::new(id, Phase::Greeting, Route { link: self.link, channel }, capabilities, &self.state);
        conn.await_hello(&mut self.state);
        self.conns.insert(conn);
        id.token()
    }

    fn trusts(&self, token: Token) -> bool {
        let is_admitted = |conn: &Conn| matches!(conn.phase, Phase::Requested | Phase::Open);
        self.state.settings.key.is_none() || self.conns.get(token as usize).is_some_and(is_admitted)
    }

    fn located(&mut self, token: Token, origin: Origin) {
        if let Some(conn) = self.conns.get_mut(token as usize) {
            conn.peer.locate(origin);
        }
    }

    fn frame(&mut self, token: Token, header: Header, body: Span<'_>) {
        if let Some(mut receiver) = self.receiver(token) {
            receiver(header, body);
        }
    }

    fn destinations(&mut self, token: Token, header: Header, len: usize) -> Destinations<'_> {
        let Some(conn) = self.conns.get_mut(token as usize) else { return Destinations::new() };
        match (conn.phase, header.kind()) {
            (Phase::Open | Phase::Leaving, kind::READ_DATA) => conn.rma.ours.destinations(len),
            (Phase::Open, kind::WRITE_DATA) => {
                conn.rma.theirs.destinations(&self.state.regions, &mut conn.receiver, len)
            }
            (Phase::Open, kind::MESSAGE_DATA) => conn.long.iter_mut().filter_map(|long| long.place(len)).collect(),
            _ => Destinations::new(),
        }
    }

    fn received_in_place(&mut self, token: Token, header: Header, len: usize) {
        let (Some(conn), state) = (self.conns.get_mut(token as usize), &mut self.state) else { return };
        conn.deadlines.heard = true;
        conn.touch(state);
        conn.mark_dirty(state);
        if let Err(bad) = conn.take_data(state, header, len, None) {
            conn.refuse_frame(state, bad);
        }
    }

    fn arriving(&mut self, token: Token) {
        if let Some(conn) = self.conns.get_mut(token as usize).filter(|conn| conn.phase == Phase::Open) {
            (conn.deadlines.heard, conn.receiver.is_receiving) = (true, true);
            conn.touch(&mut self.state);
        }
    }

    fn datagram(&mut self, token: Token, body: Span<'_>) {
        let Some(conn) = self.conns.get_mut(token as usize) else { return };
        let state = &mut self.state;
        let wanted = conn.phase == Phase::Open && conn.uses_datagrams() && body.len() <= conn.peer.max_message;
        if wanted && conn.has_room_for_datagram(state) {
            conn.deadlines.heard = true;
            conn.touch(state);
            conn.deliver_anywhere(state, body);
            if conn.credit.unread() > MIN_CREDIT {
                conn.review_credit(state);
            }
        }
    }

    fn writable(&mut self, token: Token) {
        if let Some(conn) = self.conns.get_mut(token as usize) {
            conn.mark_dirty(&mut self.state);
        }
    }

    fn transferred(&mut self, token: Token, tag: u32, outcome: Result<(), RmaFault>) {
        if let Some(conn) = self.conns.get_mut(token as usize).filter(|conn| conn.phase != Phase::Ended) {
            conn.rma.ours.take_transfer(&mut conn.sender, tag, outcome);
            conn.retire(&mut self.state);
            conn.mark_dirty(&mut self.state);
        }
    }

    fn closed(&mut self, token: Token, cause: CloseCause) {
        let Some(conn) = self.conns.get_mut(token as usize) else { return };
        let state = &mut self.state;
        match cause {
            CloseCause::Garbled => conn.refuse_frame(state, BadFrame("bytes that are not this link's")),
            CloseCause::Gone(reason) => {
                let error = Error::Unreachable { uri: conn.peer.uri.clone(), reason };
                conn.end(state, DisconnectReason::Lost, error);
            }
            CloseCause::TimedOut => conn.time_out(state),
            CloseCause::Local(error) => conn.end(state, DisconnectReason::Lost, error),
        }
    }

    fn failed(&mut self, error: Error) {
        tracing::error!(%error, "the device failed");
        self.state.failure = Some(error.clone());
        self.state.woken.extend(self.state.await_requests.drain(..));
        self.state.turns.add_general(EndpointEvent::DeviceFailed(error.into()));
    }
}

impl FrameSink for Connections {
    #[inline(always)]
    fn receiver(&mut self, token: Token) -> Option<impl FnMut(Header, Span<'_>)> {
        let (conn, state) = (self.conns.get_mut(token as usize)?, &mut self.state);
        conn.deadlines.heard = true;
        conn.touch(state);
        Some(
            #[inline(always)]
            move |header: Header, body: Span<'_>| {
                if !header.is(kind::MESSAGE, flag::UNHURRIED) || body.len() >= conn.receiver.accept_below {
                    conn.take_other_frame(state, header, body);
                } else if let Err(bad) = conn.take_ack(state, header.ack()) {
                    conn.refuse_frame(state, bad);
                } else {
                    conn.receive_message(state, header.flags(), body);
                }
            },
        )
    }
}

impl Conn {
    #[inline(never)]
    fn take_other_frame(&mut self, state: &mut EndpointState, header: Header, body: Span<'_>) {
        let outcome = match header.kind() {
            kind::ACK if header.flags() == 0 && self.receiver.accept_below != 0 => self.take_ack(state, header.ack()),
            // Nothing is queued, so there is no need for a pump, which would cut the batch that is gathering short.
            kind::CREDIT if self.sender.direct_below != 0 && self.receiver.accept_below != 0 => {
                self.take_ack(state, header.ack()).and_then(|()| self.sender.take_credit(body))
            }
            _ => self.take_frame(state, header, body),
        };
        if let Err(bad) = outcome {
            self.refuse_frame(state, bad);
        }
    }

    /// Takes any frame.
    #[inline(never)]
    fn take_frame(&mut self, state: &mut EndpointState, header: Header, body: Span<'_>) -> Result<(), BadFrame> {
        match self.phase {
            Phase::Greeting | Phase::Connecting | Phase::Requested => return self.take_handshake(state, header, body),
            Phase::Ended => return Ok(()),
            Phase::Open => self.receiver.accept_below = self.peer.max_message.min(MAX_MESSAGE) + 1,
            Phase::Leaving | Phase::Parting => {}
        }
        self.lifecycle.confirmed = true;
        self.mark_dirty(state);
        if header.is_data() {
            return self.take_data(state, header, body.len(), Some(body));
        }
        // An answer's ack may cover the very operation that it answers.
        if header.kind() == kind::ANSWER {
            self.rma.ours.take_answer(&mut self.sender, header.flags(), body)?;
        }
        self.take_ack(state, header.ack())?;
        let token = self.id.token();
        match header.kind() {
            kind::ANSWER => {}
            kind::ACK => self.take_signal(header.flags()),
            kind::CREDIT => self.sender.take_credit(body)?,
            kind::BLOCKED => self.take_blocked(wire::parse::<U32>(body)?.0.get()),
            kind::TALLY => self.rma.theirs.add(wire::parse(body)?.0),
            kind::CLOSE => {
                self.lifecycle.peer_closed = self.phase == Phase::Open && self.receiver.replies.is_empty();
                self.end(state, DisconnectReason::Closed, Error::Disconnected);
            }
            kind::LEAVING => self.take_leaving(state, wire::parse::<U32>(body)?.0.get()),
            kind::GRANT => self.rma.ours.grants.take_grant(header.flags(), wire::parse(body)?.0)?,
            kind::REVOKE => self.rma.ours.grants.take_revoke(wire::parse(body)?.0),
            // Once we have disconnected, nothing sequenced arrives, and so none of it is acked.
            kind::MESSAGE | kind::ANNOUNCE | kind::RETURN | kind::WRITE | kind::READ | kind::FETCH | kind::RESOLVE
                if self.phase != Phase::Open => {}
            kind::ANNOUNCE => {
                self.take_announcement(state, header.flags(), wire::parse::<U32>(body)?.0.get() as usize)?
            }
            kind::RETURN => {
                self.receiver.advance(state, token, wire::parse::<U32>(body)?.0.get())?;
                self.credit.shrink();
            }
            kind::MESSAGE if body.len() >= self.receiver.accept_below => {
                return Err(BadFrame("a message over the agreed limit"));
            }
            kind::MESSAGE if header.flags() & flag::IF_WRITTEN != 0 && self.rma.theirs.write_refused => {
                self.receiver.advance(state, token, cost(body.len()))?;
            }
            kind::MESSAGE => {
                if header.flags() & flag::IF_WRITTEN != 0 && self.rma.theirs.expect_completion() {
                    self.receiver.is_plain = false;
                }
                self.receive_message(state, header.flags(), body);
            }
            kind::WRITE | kind::READ | kind::FETCH | kind::RESOLVE => {
                self.check_reliable()?;
                self.rma.theirs.take_request(state, &mut self.receiver, header, body)?;
            }
            _ => return Err(MISPLACED),
        }
        Ok(())
    }

    fn take_signal(&mut self, flags: u8) {
        // A pause may last for ever, and closing must not.
        self.sender.progressed |= flags & flag::PROGRESS != 0 || flags & flag::PAUSED != 0 && self.phase == Phase::Open;
        if flags & flag::PING != 0 {
            self.credit.note_ping();
            self.receiver.owe_signal(if self.aside.paused { flag::PAUSED } else { 0 });
        }
    }

    fn check_reliable(&self) -> Result<(), BadFrame> {
        if self.peer.attribute == Attribute::Unreliable {
            Err(BadFrame("RMA on an unreliable connection"))
        } else {
            Ok(())
        }
    }

    /// Takes `len` bytes of a data frame. They are in their places, unless they are given.
    fn take_data(
        &mut self,
        state: &mut EndpointState,
        header: Header,
        len: usize,
        data: Option<Span<'_>>,
    ) -> Result<(), BadFrame> {
        match header.kind() {
            kind::READ_DATA => self.rma.ours.take_answered(&mut self.sender, len, data)?,
            kind::WRITE_DATA | kind::MESSAGE_DATA => {}
            _ => return Err(MISPLACED),
        }
        self.receiver.is_receiving |= header.kind() != kind::MESSAGE_DATA || !self.receiver.replies.is_empty();
        // The completions that this brings come before the message that the data may finish.
        self.take_ack(state, header.ack())?;
        match (self.phase, header.kind()) {
            (Phase::Open, kind::WRITE_DATA) => self.rma.theirs.take_written(state, &mut self.receiver, len, data),
            (Phase::Open, kind::MESSAGE_DATA) => self.take_long_data(state, len, data),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn receive_message(&mut self, state: &mut EndpointState, flags: u8, body: Span<'_>) {
        if let Err(bad) = self.receiver.spend_credit(cost(body.len())) {
            return self.refuse_frame(state, bad);
        }
        self.receiver.owe_ack(state, self.id.token(), flags);
        if self.receiver.is_plain {
            let message = self.store(state, body);
            state.turns.add_message(self.id.token(), &mut self.inbox, message);
        } else {
            self.deliver_anywhere(state, body);
        }
    }

    /// Makes an event of a message, or puts it aside.
    #[inline(never)]
    fn deliver_anywhere(&mut self, state: &mut EndpointState, body: Span<'_>) {
        self.receiver.is_plain = !self.aside.is_used();
        let message = self.store(state, body);
        self.deliver_stored(state, message);
    }

    pub(crate) fn deliver_stored(&mut self, state: &mut EndpointState, message: Slot) {
        match self.rma.theirs.hold_behind_copies(message) {
            Some(message) => self.deliver_now(state, message),
            None => self.receiver.is_plain = false,
        }
    }

    pub(crate) fn deliver_now(&mut self, state: &mut EndpointState, message: Slot) {
        if !self.aside.is_used() {
            return state.turns.add_message(self.id.token(), &mut self.inbox, message);
        }
        self.aside.messages.push(message, state.turns.stamp);
        state.turns.stamp += 1;
        if !self.aside.paused {
            state.woken.extend(self.aside.waiters.drain(..));
        }
    }

    #[inline(always)]
    fn store(&mut self, state: &mut EndpointState, body: Span<'_>) -> Slot {
        self.counters.messages_received += 1;
        self.credit.arrived += u64::from(cost(body.len()));
        let message = state.pool.fill(&[body]);
        self.counters.bytes_received += body.len() as u64;
        message
    }

    /// The peer is closing, and will ack nothing past `last`.
    fn take_leaving(&mut self, state: &mut EndpointState, last: u32) {
        self.lifecycle.peer_leaving = true;
        self.queue_all_followers(state);
        self.sender.fail_from(state, last, Fault::Disconnected, false);
        self.rma.ours.stop_awaiting(last, self.sender.acked);
        self.retire(state);
    }

    #[cold]
    fn refuse_frame(&mut self, state: &mut EndpointState, BadFrame(what): BadFrame) {
        tracing::warn!(peer = self.peer.uri, "the peer sent {what}");
        let reason = format!("it is not a fabricci endpoint: it sent {what}");
        self.end(state, DisconnectReason::Protocol, Error::Unreachable { uri: self.peer.uri.clone(), reason });
    }
}
