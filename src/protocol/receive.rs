//! The way in: what a link reports, turned into events and acks.

use super::conn::{Conn, Phase};
use super::hub::{Hub, Id, Item, Notice, Rare};
use super::payload::Payload;
use super::wire::{self, BadFrame, WINDOW, cost, flag, kind, reached};
use super::{Core, Protocol, find};
use crate::error::{DisconnectReason, Error};
use crate::link::{Cause, Channel, Header, Link, SHORT, Sink, Span, Token, Traits};

/// While messages keep coming, an ack with no frame to ride on waits until it covers this much.
pub(super) const ACK_BATCH: u32 = 64 * cost(0);

impl Sink for Core {
    fn incoming(&mut self, channel: Channel, traits: Traits) -> Token {
        let id = self.next_id();
        let mut conn = Conn::new(id, Phase::Greeting, channel, traits, &self.hub);
        conn.await_hello(&mut self.hub);
        self.conns.insert(conn);
        id.token()
    }

    #[inline(always)]
    fn frame(&mut self, token: Token, header: Header, body: Span<'_>) {
        let Some(conn) = self.conns.get_mut(token as usize) else { return };
        let hub = &mut self.hub;
        conn.clock.heard = true;
        conn.touch(hub);
        let outcome = if !conn.clear || header.flags() != 0 || header.kind() > kind::ACK {
            conn.take_frame(hub, header, body)
        } else {
            match conn.take_ack(hub, header.ack()) {
                Ok(()) if header.kind() == kind::MESSAGE => conn.take_message(hub, body),
                outcome => outcome,
            }
        };
        if let Err(bad) = outcome {
            conn.refuse_frame(hub, bad);
        }
    }

    fn datagram(&mut self, token: Token, body: Span<'_>) {
        let Some(conn) = self.conns.get_mut(token as usize) else { return };
        let hub = &mut self.hub;
        let wanted = conn.phase == Phase::Open && conn.uses_datagrams() && body.len() <= conn.peer.max_message;
        if wanted && hub.received_cost < hub.settings.receive_budget {
            conn.clock.heard = true;
            conn.touch(hub);
            conn.deliver(hub, body, None);
        }
    }

    fn writable(&mut self, token: Token) {
        if let Some(conn) = self.conns.get_mut(token as usize) {
            conn.mark_dirty(&mut self.hub);
        }
    }

    fn transferred(&mut self, token: Token, tag: u32, success: bool) {
        if let Some(conn) = self.conns.get_mut(token as usize).filter(|conn| conn.phase != Phase::Ended) {
            conn.take_transfer(&mut self.hub, tag, success);
        }
    }

    fn closed(&mut self, token: Token, cause: Cause) {
        let Some(conn) = self.conns.get_mut(token as usize) else { return };
        let hub = &mut self.hub;
        match cause {
            Cause::Garbled => conn.refuse_frame(hub, BadFrame("bytes that are not this link's")),
            Cause::Gone(reason) => {
                let error = Error::Unreachable { uri: conn.peer.uri.clone(), reason };
                conn.end(hub, DisconnectReason::Lost, error);
            }
            Cause::Local(error) => conn.end(hub, DisconnectReason::Lost, error),
        }
    }

    fn failed(&mut self, error: Error) {
        tracing::error!(%error, "the device failed");
        self.hub.events.push_back(Item::failure(error));
    }
}

impl Conn {
    #[inline(never)]
    fn take_frame(&mut self, hub: &mut Hub, header: Header, body: Span<'_>) -> Result<(), BadFrame> {
        match self.phase {
            Phase::Greeting | Phase::Connecting | Phase::Requested => return self.take_handshake(hub, header, body),
            Phase::Ended => return Ok(()),
            Phase::Open | Phase::Leaving | Phase::Parting => {}
        }
        if !std::mem::replace(&mut self.confirmed, true) {
            self.mark_dirty(hub);
        }
        // An answer's ack may cover the very operation that it answers.
        if header.kind() == kind::ANSWER {
            self.take_answer(hub, header.flags(), body)?;
        }
        self.take_ack(hub, header.ack())?;
        match header.kind() {
            kind::ANSWER => {}
            kind::ACK if header.flags() & flag::PING != 0 => self.signal(hub, 0),
            kind::ACK => {}
            kind::CLOSE => self.end(hub, DisconnectReason::Closed, Error::Disconnected),
            kind::LEAVING => self.take_leaving(hub, wire::parse::<zerocopy::little_endian::U32>(body)?.0.get()),
            kind::GRANT => self.take_grant(hub, header.flags(), wire::parse(body)?.0)?,
            kind::REVOKE => self.take_revoke(hub, wire::parse(body)?.0),
            // Once we have disconnected, nothing sequenced arrives, and so none of it is acked.
            kind::MESSAGE | kind::WRITE | kind::READ | kind::FETCH | kind::RESOLVE if self.phase != Phase::Open => {}
            kind::MESSAGE if header.flags() & flag::IF_WRITTEN != 0 && self.write_refused => {
                self.advance(hub, cost(body.len()))?;
            }
            kind::MESSAGE => self.take_message(hub, body)?,
            kind::WRITE | kind::READ | kind::FETCH | kind::RESOLVE => self.take_request(hub, header, body)?,
            _ => return Err(BadFrame("a kind of frame that has no place here")),
        }
        Ok(())
    }

    /// Counts a sequenced frame as received, and returns the position before it.
    #[inline(always)]
    pub(super) fn advance(&mut self, hub: &mut Hub, cost: u32) -> Result<u32, BadFrame> {
        let before = self.received;
        if before.wrapping_sub(self.ack_sent) + cost > WINDOW {
            return Err(BadFrame("more than the window allows"));
        }
        self.received = before.wrapping_add(cost);
        self.owe(hub);
        Ok(before)
    }

    #[inline(always)]
    pub(super) fn owe(&mut self, hub: &mut Hub) {
        if !self.owing {
            self.owing = true;
            hub.owing.push(self.id.token());
        }
    }

    /// Sends an `ACK` frame at the end of this round of progress.
    pub(super) fn signal(&mut self, hub: &mut Hub, flags: u8) {
        self.signal = self.signal.max(Some(flags));
        self.mark_dirty(hub);
    }

    #[inline(always)]
    fn take_message(&mut self, hub: &mut Hub, body: Span<'_>) -> Result<(), BadFrame> {
        if body.len() > self.peer.max_message {
            return Err(BadFrame("a message over the agreed limit"));
        }
        let before = self.advance(hub, cost(body.len()))?;
        if hub.received_cost < hub.settings.receive_budget {
            self.ack_limit = None;
        } else {
            self.hold_acks(before);
        }
        self.last_message = self.received;
        self.deliver(hub, body, Some(self.received));
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn hold_acks(&mut self, position: u32) {
        self.ack_limit.get_or_insert(position);
    }

    #[inline(always)]
    fn deliver(&mut self, hub: &mut Hub, body: Span<'_>, end: Option<u32>) {
        self.counters.messages_received += 1;
        hub.received_cost += cost(body.len()) as usize;
        let (id, len, sequenced, end) = (self.id, body.len() as u32, end.is_some(), end.unwrap_or(0));
        let item = |payload: Payload| Item { id, notice: Notice::Recv { sequenced, end, payload } };
        if body.len() <= SHORT {
            hub.events.push_with(
                #[inline(always)]
                || item(Payload::inline(body)),
            );
        } else {
            let words = hub.pool.fill(body);
            hub.events.push_with(|| item(Payload::Pooled { len, words }));
        }
        self.counters.bytes_received += u64::from(len);
    }

    #[inline(always)]
    fn taken(&mut self, hub: &mut Hub, sequenced: bool, end: u32, len: usize) {
        if let Some(limit) = self.ack_limit
            && sequenced
        {
            self.release_ack(hub, limit, end, cost(len));
        }
    }

    /// The program took the message that ends at `end`, while acks are held at `limit`. Even if that message was
    /// acked long ago, as much is released as it cost, so that the peer sees a slow reader's progress.
    #[cold]
    fn release_ack(&mut self, hub: &mut Hub, limit: u32, end: u32, cost: u32) {
        let limit = limit.wrapping_add(cost);
        let limit = if reached(end, limit) { end } else { limit };
        self.ack_limit = (!reached(limit, self.last_message)).then_some(limit);
        self.owe(hub);
    }

    #[cold]
    fn refuse_frame(&mut self, hub: &mut Hub, BadFrame(what): BadFrame) {
        tracing::warn!(peer = self.peer.uri, "the peer sent {what}");
        let reason = format!("it is not a fabricci endpoint: it sent {what}");
        self.end(hub, DisconnectReason::Protocol, Error::Unreachable { uri: self.peer.uri.clone(), reason });
    }
}

/// The two events of the hot path.
pub(crate) enum Plain {
    Recv,
    /// A success, with its context.
    Sent(u64),
}

impl<L: Link> Protocol<L> {
    /// The connection of the next event.
    #[inline(always)]
    pub(crate) fn next_event_of(&mut self) -> Option<Id> {
        Some(self.core.hub.events.front_mut()?.id)
    }

    /// Takes the next event if it is a plain one. A message goes to `data`, which must own
    /// nothing. This is [`take`](Self::take) without the cost of moving an `Item`.
    #[inline(always)]
    pub(crate) fn take_plain(&mut self, data: &mut Payload) -> Option<Plain> {
        let hub = &mut self.core.hub;
        let Item { id, notice } = hub.events.front_mut()?;
        let conn = find(&mut self.core.conns, *id).filter(|conn| conn.visible)?;
        let plain = match *notice {
            Notice::Recv { sequenced, end, ref mut payload } => {
                let len = payload.len();
                payload.move_to(data);
                hub.received_cost -= cost(len) as usize;
                conn.taken(hub, sequenced, end, len);
                Plain::Recv
            }
            Notice::Send { context, fault: None } => {
                hub.operations -= 1;
                conn.reported(None);
                Plain::Sent(context)
            }
            _ => return None,
        };
        hub.events.advance();
        Some(plain)
    }

    /// Takes the next event that the program still wants.
    pub(crate) fn take(&mut self) -> Option<Item> {
        let hub = &mut self.core.hub;
        loop {
            let item = hub.events.pop_front()?;
            let conn = find(&mut self.core.conns, item.id).filter(|conn| conn.visible);
            match &item.notice {
                Notice::Recv { sequenced, end, payload } => {
                    hub.received_cost -= cost(payload.len()) as usize;
                    let Some(conn) = conn else { continue };
                    conn.taken(hub, *sequenced, *end, payload.len());
                }
                Notice::Send { fault, .. } => {
                    hub.operations -= 1;
                    let Some(conn) = conn else { continue };
                    conn.reported(*fault);
                }
                Notice::Writable if conn.is_none() => continue,
                Notice::Writable => {}
                Notice::Wake(_) => hub.wakes -= 1,
                Notice::Other(rare) => match (&**rare, conn) {
                    (Rare::Disconnected(..) | Rare::KeepaliveTimedOut, None) => continue,
                    (Rare::Disconnected(..), Some(conn)) => {
                        conn.visible = false;
                        conn.mark_dirty(hub);
                    }
                    (Rare::Connect(..), _) => hub.connects -= 1,
                    _ => {}
                },
            }
            return Some(item);
        }
    }

    /// Sends the owed acks that cover a batch, or are `urgent`.
    #[inline(never)]
    pub(super) fn send_acks(&mut self, urgent: impl Fn(&Conn) -> bool) {
        let (conns, link) = (&mut self.core.conns, &mut self.link);
        self.core.hub.owing.retain(
            #[inline(always)]
            |&token| {
                let Some(conn) = conns.get_mut(token as usize) else { return false };
                let owed = if conn.phase == Phase::Open { conn.ackable().wrapping_sub(conn.ack_sent) } else { 0 };
                let due = owed >= ACK_BATCH || owed != 0 && urgent(conn);
                conn.owing = owed != 0 && !due;
                if due && !conn.emit_plain(link, kind::ACK, 0, &[]) {
                    conn.signal = conn.signal.max(Some(0));
                }
                conn.owing
            },
        );
    }
}
