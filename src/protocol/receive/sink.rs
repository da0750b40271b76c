//! What a link reports, passed to the connection that it is about. The fast path of a short message starts here.

use crate::error::{DisconnectReason, Error, RmaFault};
use crate::link::{Capabilities, Channel, CloseCause, FrameSink, Header, Route, Secured, Sink, Token};
use crate::memory::{Caching, Destinations, Span};
use crate::origin::Origin;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::Connections;
use crate::protocol::events::EndpointEvent;
use crate::protocol::open::Phase;
use crate::protocol::wire::{BadFrame, flag, kind};

impl FrameSink for Connections {
    #[inline(always)]
    fn receiver(&mut self, token: Token) -> Option<impl FnMut(Header, Span<'_>)> {
        let (conn, state) = self.at(token)?;
        conn.note_heard(state);
        Some(
            #[inline(always)]
            move |header: Header, body: Span<'_>| {
                if !header.is(kind::MESSAGE, flag::DELAY_ACK) || body.len() >= conn.receiver.fast_receive_below {
                    return conn.on_other_frame(state, header, body);
                }
                debug_assert_eq!(conn.receiver.fast_receive_below, conn.receive_gates().0);
                match conn.on_ack(state, header.ack()) {
                    Ok(()) => conn.on_short_message(state, header.flags(), body),
                    Err(bad) => conn.refuse_frame(state, bad),
                }
            },
        )
    }
}

impl Sink for Connections {
    fn reporting(&mut self, link: u32) {
        self.reporting_link = link;
    }

    fn is_busy(&self) -> bool {
        self.is_between_events
    }

    fn has_untaken_events(&self, token: Token) -> bool {
        self.table.get(token as usize).is_some_and(|conn| !conn.events.is_empty())
    }

    fn has_operations(&self) -> bool {
        self.state.send_budget.used().operations != 0
    }

    fn incoming(&mut self, channel: Channel, capabilities: Capabilities) -> Token {
        let id = self.next_id();
        let mut conn = Conn::new(id, Route { link: self.reporting_link, channel }, capabilities, &self.state);
        conn.await_hello(&mut self.state);
        self.table.insert(conn);
        id.token()
    }

    fn trusts(&self, token: Token) -> bool {
        let has_proved_key = |conn: &Conn| matches!(conn.phase(), Phase::Requested | Phase::Open);
        self.state.settings.key.is_none() || self.table.get(token as usize).is_some_and(has_proved_key)
    }

    fn is_stranger(&self, token: Token) -> bool {
        self.table
            .get(token as usize)
            .is_some_and(|conn| conn.phase() != Phase::Requested && !conn.lifecycle.has_opened())
    }

    fn located(&mut self, token: Token, origin: Origin) {
        if let Some((conn, _)) = self.at(token) {
            conn.peer.locate(origin);
        }
    }

    fn secured(&mut self, token: Token, secured: Secured) {
        if let Some((conn, _)) = self.at(token) {
            conn.on_secured(secured);
        }
    }

    fn frame(&mut self, token: Token, header: Header, body: Span<'_>) {
        if let Some(mut receiver) = self.receiver(token) {
            receiver(header, body);
        }
    }

    fn destinations(&mut self, token: Token, header: Header, len: usize) -> Destinations<'_> {
        let Some((conn, state)) = self.at(token) else { return Destinations::new() };
        match (conn.phase(), header.kind()) {
            (Phase::Open | Phase::Leaving, kind::READ_DATA) => conn.rma.initiator.read_destinations(len),
            (Phase::Open, kind::WRITE_DATA) => conn.rma.responder.write_destinations(&state.regions, len),
            (Phase::Open, kind::MESSAGE_DATA) => conn.long_message_destination(len).into_iter().collect(),
            _ => Destinations::new(),
        }
    }

    fn caching(&self, token: Token, header: Header) -> Caching {
        let len = self.table.get(token as usize).and_then(|conn| match header.kind() {
            kind::READ_DATA => conn.rma.initiator.answered_len(),
            kind::WRITE_DATA => conn.rma.responder.arriving_len(),
            _ => conn.receiver.long_message.as_ref().map(|message| message.len() as u64),
        });
        Caching::of_transfer(len.unwrap_or(0))
    }

    fn received_in_place(&mut self, token: Token, header: Header, len: usize) {
        let Some((conn, state)) = self.at(token) else { return };
        conn.note_heard(state);
        conn.mark_dirty(state);
        if let Err(bad) = conn.on_data(state, header, len, None) {
            conn.refuse_frame(state, bad);
        }
    }

    fn arriving(&mut self, token: Token) {
        if let Some((conn, state)) = self.at(token).filter(|(conn, _)| conn.is_open()) {
            conn.receiver.has_unacked_bytes = true;
            conn.note_heard(state);
        }
    }

    fn datagram(&mut self, token: Token, body: Span<'_>) {
        if let Some((conn, state)) = self.at(token) {
            conn.on_datagram(state, body);
        }
    }

    fn writable(&mut self, token: Token) {
        if let Some((conn, state)) = self.at(token) {
            conn.mark_dirty(state);
        }
    }

    fn transferred(&mut self, token: Token, tag: u32, outcome: Result<(), RmaFault>) {
        if let Some((conn, state)) = self.at(token).filter(|(conn, _)| conn.phase() != Phase::Ended) {
            conn.rma.initiator.end_transfer(&mut conn.sender, tag, outcome);
            conn.complete_finished(state);
            conn.mark_dirty(state);
        }
    }

    fn closed(&mut self, token: Token, cause: CloseCause) {
        let Some((conn, state)) = self.at(token) else { return };
        match cause {
            CloseCause::Garbled => conn.refuse_frame(state, BadFrame("bytes that are not this link's")),
            CloseCause::Gone(reason) => conn.end(state, DisconnectReason::Lost, conn.peer.unreachable(reason)),
            CloseCause::Unauthenticated(reason) => conn.on_unauthenticated(state, &reason),
            CloseCause::TimedOut => conn.time_out(state),
            CloseCause::Local(error) => conn.end(state, DisconnectReason::Lost, error),
        }
    }

    fn failed(&mut self, error: Error) {
        tracing::error!(%error, "the device failed");
        self.state.failure = Some(error.clone());
        self.state.woken.extend(self.state.acceptors.drain(..));
        self.state.events.add_endpoint_event(EndpointEvent::DeviceFailed(error.into()));
    }
}
