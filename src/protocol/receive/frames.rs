//! The way in: what a link reports, turned into events and acks.

use zerocopy::little_endian::U32;

use crate::error::{DisconnectReason, Error, RmaFault};
use crate::link::{Capabilities, Channel, CloseCause, FrameSink, Header, Route, Sink, Token};
use crate::memory::{Destinations, Slot, Span};
use crate::origin::Origin;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::Core;
use crate::protocol::events::event::General;
use crate::protocol::ids::Fault;
use crate::protocol::open::peer::Phase;
use crate::protocol::settings::{Attribute, MAX_MESSAGE};
use crate::protocol::state::Hub;
use crate::protocol::wire::{self, BadFrame, FLOOR, cost, flag, kind};

const MISPLACED: BadFrame = BadFrame("a kind of frame that has no place here");

impl Sink for Core {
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
        self.hub.send_budget.held.operations != 0
    }

    fn incoming(&mut self, channel: Channel, capabilities: Capabilities) -> Token {
        let id = self.next_id();
        let mut conn = Conn::new(id, Phase::Greeting, Route { link: self.link, channel }, capabilities, &self.hub);
        conn.await_hello(&mut self.hub);
        self.conns.insert(conn);
        id.token()
    }

    fn trusts(&self, token: Token) -> bool {
        let is_admitted = |conn: &Conn| matches!(conn.phase, Phase::Requested | Phase::Open);
        self.hub.settings.key.is_none() || self.conns.get(token as usize).is_some_and(is_admitted)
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
            (Phase::Open, kind::WRITE_DATA) => conn.rma.theirs.destinations(&self.hub.regions, &mut conn.rx, len),
            (Phase::Open, kind::MESSAGE_DATA) => conn.long.iter_mut().filter_map(|long| long.place(len)).collect(),
            _ => Destinations::new(),
        }
    }

    fn received_in_place(&mut self, token: Token, header: Header, len: usize) {
        let (Some(conn), hub) = (self.conns.get_mut(token as usize), &mut self.hub) else { return };
        conn.clock.heard = true;
        conn.touch(hub);
        conn.mark_dirty(hub);
        if let Err(bad) = conn.take_data(hub, header, len, None) {
            conn.refuse_frame(hub, bad);
        }
    }

    fn arriving(&mut self, token: Token) {
        if let Some(conn) = self.conns.get_mut(token as usize).filter(|conn| conn.phase == Phase::Open) {
            (conn.clock.heard, conn.rx.is_receiving) = (true, true);
            conn.touch(&mut self.hub);
        }
    }

    fn datagram(&mut self, token: Token, body: Span<'_>) {
        let Some(conn) = self.conns.get_mut(token as usize) else { return };
        let hub = &mut self.hub;
        let wanted = conn.phase == Phase::Open && conn.uses_datagrams() && body.len() <= conn.peer.max_message;
        if wanted && conn.has_room_for_datagram(hub) {
            conn.clock.heard = true;
            conn.touch(hub);
            conn.deliver_anywhere(hub, body);
            if conn.credit.unread() > FLOOR {
                conn.review_credit(hub);
            }
        }
    }

    fn writable(&mut self, token: Token) {
        if let Some(conn) = self.conns.get_mut(token as usize) {
            conn.mark_dirty(&mut self.hub);
        }
    }

    fn transferred(&mut self, token: Token, tag: u32, outcome: Result<(), RmaFault>) {
        if let Some(conn) = self.conns.get_mut(token as usize).filter(|conn| conn.phase != Phase::Ended) {
            conn.rma.ours.take_transfer(&mut conn.tx, tag, outcome);
            conn.retire(&mut self.hub);
            conn.mark_dirty(&mut self.hub);
        }
    }

    fn closed(&mut self, token: Token, cause: CloseCause) {
        let Some(conn) = self.conns.get_mut(token as usize) else { return };
        let hub = &mut self.hub;
        match cause {
            CloseCause::Garbled => conn.refuse_frame(hub, BadFrame("bytes that are not this link's")),
            CloseCause::Gone(reason) => {
                let error = Error::Unreachable { uri: conn.peer.uri.clone(), reason };
                conn.end(hub, DisconnectReason::Lost, error);
            }
            CloseCause::TimedOut => conn.time_out(hub),
            CloseCause::Local(error) => conn.end(hub, DisconnectReason::Lost, error),
        }
    }

    fn failed(&mut self, error: Error) {
        tracing::error!(%error, "the device failed");
        self.hub.failure = Some(error.clone());
        self.hub.woken.extend(self.hub.await_requests.drain(..));
        self.hub.turns.add_general(General::DeviceFailed(error.into()));
    }
}

impl FrameSink for Core {
    #[inline(always)]
    fn receiver(&mut self, token: Token) -> Option<impl FnMut(Header, Span<'_>)> {
        let (conn, hub) = (self.conns.get_mut(token as usize)?, &mut self.hub);
        conn.clock.heard = true;
        conn.touch(hub);
        Some(
            #[inline(always)]
            move |header: Header, body: Span<'_>| {
                if !header.is(kind::MESSAGE, flag::UNHURRIED) || body.len() >= conn.rx.accept_below {
                    conn.take_other_frame(hub, header, body);
                } else if let Err(bad) = conn.take_ack(hub, header.ack()) {
                    conn.refuse_frame(hub, bad);
                } else {
                    conn.receive_message(hub, header.flags(), body);
                }
            },
        )
    }
}

impl Conn {
    #[inline(never)]
    fn take_other_frame(&mut self, hub: &mut Hub, header: Header, body: Span<'_>) {
        let outcome = match header.kind() {
            kind::ACK if header.flags() == 0 && self.rx.accept_below != 0 => self.take_ack(hub, header.ack()),
            // Nothing is queued, so there is no need for a pump, which would cut the batch that is gathering short.
            kind::CREDIT if self.tx.direct_below != 0 && self.rx.accept_below != 0 => {
                self.take_ack(hub, header.ack()).and_then(|()| self.tx.take_credit(body))
            }
            _ => self.take_frame(hub, header, body),
        };
        if let Err(bad) = outcome {
            self.refuse_frame(hub, bad);
        }
    }

    /// Takes any frame.
    #[inline(never)]
    fn take_frame(&mut self, hub: &mut Hub, header: Header, body: Span<'_>) -> Result<(), BadFrame> {
        match self.phase {
            Phase::Greeting | Phase::Connecting | Phase::Requested => return self.take_handshake(hub, header, body),
            Phase::Ended => return Ok(()),
            Phase::Open => self.rx.accept_below = self.peer.max_message.min(MAX_MESSAGE) + 1,
            Phase::Leaving | Phase::Parting => {}
        }
        self.life.confirmed = true;
        self.mark_dirty(hub);
        if header.is_data() {
            return self.take_data(hub, header, body.len(), Some(body));
        }
        // An answer's ack may cover the very operation that it answers.
        if header.kind() == kind::ANSWER {
            self.rma.ours.take_answer(&mut self.tx, header.flags(), body)?;
        }
        self.take_ack(hub, header.ack())?;
        let token = self.id.token();
        match header.kind() {
            kind::ANSWER => {}
            kind::ACK => self.take_signal(header.flags()),
            kind::CREDIT => self.tx.take_credit(body)?,
            kind::BLOCKED => self.take_blocked(wire::parse::<U32>(body)?.0.get()),
            kind::TALLY => self.rma.theirs.add(wire::parse(body)?.0),
            kind::CLOSE => {
                self.life.peer_closed = self.phase == Phase::Open && self.rx.replies.is_empty();
                self.end(hub, DisconnectReason::Closed, Error::Disconnected);
            }
            kind::LEAVING => self.take_leaving(hub, wire::parse::<U32>(body)?.0.get()),
            kind::GRANT => self.rma.ours.grants.take_grant(header.flags(), wire::parse(body)?.0)?,
            kind::REVOKE => self.rma.ours.grants.take_revoke(wire::parse(body)?.0),
            // Once we have disconnected, nothing sequenced arrives, and so none of it is acked.
            kind::MESSAGE | kind::ANNOUNCE | kind::RETURN | kind::WRITE | kind::READ | kind::FETCH | kind::RESOLVE
                if self.phase != Phase::Open => {}
            kind::ANNOUNCE => {
                self.take_announcement(hub, header.flags(), wire::parse::<U32>(body)?.0.get() as usize)?
            }
            kind::RETURN => {
                self.rx.advance(hub, token, wire::parse::<U32>(body)?.0.get())?;
                self.credit.shrink();
            }
            kind::MESSAGE if body.len() >= self.rx.accept_below => {
                return Err(BadFrame("a message over the agreed limit"));
            }
            kind::MESSAGE if header.flags() & flag::IF_WRITTEN != 0 && self.rma.theirs.write_refused => {
                self.rx.advance(hub, token, cost(body.len()))?;
            }
            kind::MESSAGE => {
                if header.flags() & flag::IF_WRITTEN != 0 && self.rma.theirs.expect_completion() {
                    self.rx.is_plain = false;
                }
                self.receive_message(hub, header.flags(), body);
            }
            kind::WRITE | kind::READ | kind::FETCH | kind::RESOLVE => {
                self.check_reliable()?;
                self.rma.theirs.take_request(hub, &mut self.rx, header, body)?;
            }
            _ => return Err(MISPLACED),
        }
        Ok(())
    }

    fn take_signal(&mut self, flags: u8) {
        // A pause may last for ever, and closing must not.
        self.tx.progressed |= flags & flag::PROGRESS != 0 || flags & flag::PAUSED != 0 && self.phase == Phase::Open;
        if flags & flag::PING != 0 {
            self.credit.note_ping();
            self.rx.owe_signal(if self.aside.paused { flag::PAUSED } else { 0 });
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
    fn take_data(&mut self, hub: &mut Hub, header: Header, len: usize, data: Option<Span<'_>>) -> Result<(), BadFrame> {
        match header.kind() {
            kind::READ_DATA => self.rma.ours.take_answered(&mut self.tx, len, data)?,
            kind::WRITE_DATA | kind::MESSAGE_DATA => {}
            _ => return Err(MISPLACED),
        }
        self.rx.is_receiving |= header.kind() != kind::MESSAGE_DATA || !self.rx.replies.is_empty();
        // The completions that this brings come before the message that the data may finish.
        self.take_ack(hub, header.ack())?;
        match (self.phase, header.kind()) {
            (Phase::Open, kind::WRITE_DATA) => self.rma.theirs.take_written(hub, &mut self.rx, len, data),
            (Phase::Open, kind::MESSAGE_DATA) => self.take_long_data(hub, len, data),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn receive_message(&mut self, hub: &mut Hub, flags: u8, body: Span<'_>) {
        if let Err(bad) = self.rx.spend_credit(cost(body.len())) {
            return self.refuse_frame(hub, bad);
        }
        self.rx.owe_ack(hub, self.id.token(), flags);
        if self.rx.is_plain {
            let message = self.store(hub, body);
            hub.turns.add_message(self.id.token(), &mut self.inbox, message);
        } else {
            self.deliver_anywhere(hub, body);
        }
    }

    /// Makes an event of a message, or puts it aside.
    #[inline(never)]
    fn deliver_anywhere(&mut self, hub: &mut Hub, body: Span<'_>) {
        self.rx.is_plain = !self.aside.is_used();
        let message = self.store(hub, body);
        self.deliver_stored(hub, message);
    }

    pub(crate) fn deliver_stored(&mut self, hub: &mut Hub, message: Slot) {
        match self.rma.theirs.hold_behind_copies(message) {
            Some(message) => self.deliver_now(hub, message),
            None => self.rx.is_plain = false,
        }
    }

    pub(crate) fn deliver_now(&mut self, hub: &mut Hub, message: Slot) {
        if !self.aside.is_used() {
            return hub.turns.add_message(self.id.token(), &mut self.inbox, message);
        }
        self.aside.messages.push(message, hub.turns.stamp);
        hub.turns.stamp += 1;
        if !self.aside.paused {
            hub.woken.extend(self.aside.waiters.drain(..));
        }
    }

    #[inline(always)]
    fn store(&mut self, hub: &mut Hub, body: Span<'_>) -> Slot {
        self.counters.messages_received += 1;
        self.credit.arrived += u64::from(cost(body.len()));
        let message = hub.pool.fill(&[body]);
        self.counters.bytes_received += body.len() as u64;
        message
    }

    /// The peer is closing, and will ack nothing past `last`.
    fn take_leaving(&mut self, hub: &mut Hub, last: u32) {
        self.life.peer_leaving = true;
        self.queue_all_followers(hub);
        self.tx.fail_from(hub, last, Fault::Disconnected, false);
        self.rma.ours.stop_awaiting(last, self.tx.acked);
        self.retire(hub);
    }

    #[cold]
    fn refuse_frame(&mut self, hub: &mut Hub, BadFrame(what): BadFrame) {
        tracing::warn!(peer = self.peer.uri, "the peer sent {what}");
        let reason = format!("it is not a fabricci endpoint: it sent {what}");
        self.end(hub, DisconnectReason::Protocol, Error::Unreachable { uri: self.peer.uri.clone(), reason });
    }
}
