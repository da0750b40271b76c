//! Checking each kind of frame, and passing it to the part of the connection that deals with it.

use zerocopy::little_endian::U32;

use crate::error::DisconnectReason;
use crate::link::Header;
use crate::memory::Span;
use crate::protocol::conn::Conn;
use crate::protocol::open::Phase;
use crate::protocol::settings::Attribute;
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{self, BadFrame, cost, flag, kind};

const MISPLACED: BadFrame = BadFrame("a kind of frame that has no place here");

fn number(body: Span<'_>) -> Result<u32, BadFrame> {
    Ok(wire::parse::<U32>(body)?.0.get())
}

impl Conn {
    /// Takes any frame that is not on the fast path.
    #[inline(never)]
    pub(super) fn on_other_frame(&mut self, state: &mut EndpointState, header: Header, body: Span<'_>) {
        // These two are part of every stream. They need no transmission, which would cut short the batch that is gathering.
        let is_steady = self.receiver.fast_receive_below != 0;
        let outcome = match header.kind() {
            kind::ACK if is_steady && header.flags() == 0 => self.on_ack(state, header.ack()),
            kind::CREDIT if is_steady && self.sender.is_fast() => {
                self.on_ack(state, header.ack()).and_then(|()| self.sender.on_credit(number(body)?))
            }
            _ => self.on_frame(state, header, body),
        };
        if let Err(bad) = outcome {
            self.refuse_frame(state, bad);
        }
    }

    #[inline(never)]
    fn on_frame(&mut self, state: &mut EndpointState, header: Header, body: Span<'_>) -> Result<(), BadFrame> {
        match self.phase() {
            Phase::Greeting | Phase::Connecting | Phase::Requested => return self.on_handshake(state, header, body),
            Phase::Ended => return Ok(()),
            Phase::Open | Phase::Leaving | Phase::Parting => {}
        }
        self.lifecycle.confirm();
        self.update_receive_gates();
        self.mark_dirty(state);
        if header.is_data() {
            return self.on_data(state, header, body.len(), Some(body));
        }
        // An answer's ack may cover the very operation that it answers.
        if header.kind() == kind::ANSWER {
            self.rma.initiator.on_answer(&mut self.sender, header.flags(), body)?;
        }
        self.on_ack(state, header.ack())?;
        match header.kind() {
            kind::ANSWER => {}
            kind::ACK => self.on_ack_flags(header.flags()),
            kind::CREDIT => self.sender.on_credit(number(body)?)?,
            kind::BLOCKED => self.on_blocked(number(body)?),
            kind::CLOSE => self.on_close(state, header.flags()),
            kind::LEAVING => self.on_leaving(state, header.flags(), number(body)?),
            kind::TALLY | kind::GRANT | kind::REVOKE => self.rma.take_notice(header, body)?,
            kind::MESSAGE | kind::ANNOUNCE | kind::RETURN | kind::WRITE | kind::READ | kind::RESOLVE => {
                // Once we have disconnected, sequenced frames are dropped, and so none of them is acked.
                if self.is_open() {
                    self.on_sequenced(state, header, body)?;
                }
            }
            _ => return Err(MISPLACED),
        }
        Ok(())
    }

    fn on_sequenced(&mut self, state: &mut EndpointState, header: Header, body: Span<'_>) -> Result<(), BadFrame> {
        let (token, is_completion) = (self.id.token(), header.flags() & flag::IF_WRITTEN != 0);
        match header.kind() {
            kind::ANNOUNCE => self.begin_long_message(state, header.flags(), number(body)? as usize),
            kind::RETURN => {
                self.receiver.reset_credit_target();
                self.receiver.advance(state, token, number(body)?)
            }
            kind::MESSAGE if body.len() > self.max_short_message() => Err(BadFrame("a message over the agreed limit")),
            kind::MESSAGE if is_completion && !self.rma.responder.accept_completion_message() => {
                self.receiver.advance(state, token, cost(body.len()))
            }
            kind::MESSAGE => {
                self.update_receive_gates();
                self.on_short_message(state, header.flags(), body);
                Ok(())
            }
            _ if self.peer.attribute == Attribute::Unreliable => Err(BadFrame("RMA on an unreliable connection")),
            _ => self.rma.responder.on_request(state, &mut self.receiver, header, body),
        }
    }

    fn on_ack_flags(&mut self, flags: u8) {
        // A pause may last for ever, and closing must not.
        if flags & flag::PROGRESS != 0 || flags & flag::PAUSED != 0 && self.is_open() {
            self.sender.note_progress();
        }
        if flags & flag::PING != 0 {
            self.receiver.credit.peer_asks = self.receiver.credit.peer_is_blocked;
            self.receiver.owe_ack_frame(if self.events.is_paused() { flag::PAUSED } else { 0 });
        }
    }

    /// Takes `len` bytes of a data frame. If `data` is `None`, the link has put them in place.
    pub(super) fn on_data(
        &mut self,
        state: &mut EndpointState,
        header: Header,
        len: usize,
        data: Option<Span<'_>>,
    ) -> Result<(), BadFrame> {
        match header.kind() {
            kind::READ_DATA => self.rma.initiator.on_read_data(&mut self.sender, len, data)?,
            kind::WRITE_DATA | kind::MESSAGE_DATA => {}
            _ => return Err(MISPLACED),
        }
        self.receiver.has_unacked_bytes |= header.kind() != kind::MESSAGE_DATA || self.receiver.owes_responses();
        // The completions that the ack brings come before the message that the data may finish.
        self.on_ack(state, header.ack())?;
        match (self.phase(), header.kind()) {
            (Phase::Open, kind::WRITE_DATA) => self.rma.responder.on_write_data(state, &mut self.receiver, len, data),
            (Phase::Open, kind::MESSAGE_DATA) => self.continue_long_message(state, len, data),
            _ => Ok(()),
        }
    }

    #[cold]
    pub(super) fn refuse_frame(&mut self, state: &mut EndpointState, BadFrame(what): BadFrame) {
        tracing::warn!(peer = self.peer.name(), "the peer sent {what}");
        let error = self.peer.unreachable(format!("it is not a fabricci endpoint: it sent {what}"));
        self.end(state, DisconnectReason::Protocol, error);
    }
}
