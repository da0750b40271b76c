//! One socket: its greeting, its turns at reading and writing, and the cause of its end.

use std::net::SocketAddr;

use rustix::io::Errno;
use zerocopy::little_endian::U128;

use super::control::Control;
use super::greeting::{self, Mismatch};
use super::reader::{ReadError, Reader};
use super::socket::Socket;
use super::writer::{SharedIo, Writer};
use crate::error::Error;
use crate::link::{CloseCause, Sink, Token};
use crate::memory::Destination;
use crate::origin::Origin;
use crate::uri::HostPort;
use crate::{host, key};

/// What is read of one socket in a turn, as it is on the wire. More keeps the other sockets waiting, and less slows a bulk transfer.
const TURN_BYTES: usize = 512 << 10;
const NO_GREETING: &str = "it closed the connection without a greeting, so it has just stopped listening, is not a \
    fabricci tcp endpoint, or is of release 0.1 and speaks an older protocol: upgrade both ends together";
const DROPPED_IN_HANDSHAKE: &str = "it closed the connection during the TLS handshake: it is closing, the handshake \
    took too long, or too many clients are waiting there";

/// How a socket was opened, which decides what waits for the peer's greeting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Opening {
    /// The peer dialled us. Our greeting waits, and so do frames.
    Accepted,
    /// Frames wait, since we may yet turn to another of the peer's addresses.
    OneOfSeveral,
    /// Nothing waits.
    OnlyAddress,
    /// It is to join a channel, and its ticket waits.
    FurtherFlow,
}

/// What one turn at a socket has come to.
pub(super) struct Turn {
    /// The bytes of plain text that were read.
    pub(super) len: usize,
    /// The bytes that a TLS session took from the kernel.
    pub(super) wire_len: usize,
    pub(super) end: TurnEnd,
}

impl Turn {
    /// What it counts for in a budget of bytes. Either length can be far the greater.
    #[inline]
    pub(super) fn cost(&self) -> usize {
        self.len.max(self.wire_len)
    }
}

pub(super) enum TurnEnd {
    /// The socket has no more bytes.
    Empty,
    /// It may have more, and is queued for another turn.
    Unfinished,
    /// It may have more, behind this frame of the link's own.
    Control(Control),
    Closed(CloseCause),
}

pub(super) struct FrameStream {
    pub(super) writer: Writer,
    reader: Reader,
    peer: SocketAddr,
    opening: Opening,
}

impl FrameStream {
    /// Has the poller watch a socket under `key`.
    pub(super) fn new(
        socket: Socket,
        peer: SocketAddr,
        opening: Opening,
        io: &SharedIo,
        key: u32,
    ) -> Result<Self, Errno> {
        let writer = Writer::new(socket, &io.poller, key, opening == Opening::OnlyAddress)?;
        Ok(Self { writer, reader: Reader::new(opening == Opening::FurtherFlow), peer, opening })
    }

    pub(super) fn peer(&self) -> SocketAddr {
        self.peer
    }

    pub(super) fn opening(&self) -> Opening {
        self.opening
    }

    #[inline]
    pub(super) fn is_within_long_frame(&self) -> bool {
        self.reader.is_within_long_frame()
    }

    /// What stands for one of a channel's secrets on this socket. With TLS it is of no use on another, so whoever has
    /// intercepted the socket cannot pass it on.
    pub(super) fn shown_secret(&self, secret: U128) -> U128 {
        let Some(session) = &self.writer.socket.session else { return secret };
        U128::from_bytes(key::bound_to_channel(&secret.to_bytes(), session.binding()))
    }

    /// Takes a step of the TLS handshake, and returns whether that has ended.
    #[cold]
    fn handshake(&mut self, io: &mut SharedIo, sink: &mut dyn Sink, token: Token) -> Result<bool, Errno> {
        let (outcome, wire) = (self.writer.socket.handshake(&mut io.tls_buffer), self.writer.socket.take_wire_read());
        match outcome {
            // The token is then that of the channel that it is to join.
            Ok(_) if self.opening == Opening::FurtherFlow => {}
            Ok(secured) => sink.secured(token, secured),
            Err(Errno::AGAIN) => {
                // This stalls the writer, so that the poller tells of room for the handshake's own bytes too.
                self.writer.write(io);
                if wire.may_have_more || wire.len != 0 && io.ready.is_ending(self.writer.key) {
                    io.ready.enqueue(self.writer.key);
                }
                return Ok(false);
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// Writes what the kernel had refused, and reports what has arrived. Calls `greeted` when the peer's greeting comes.
    /// `None` means that nothing happened.
    #[inline]
    pub(super) fn serve(
        &mut self,
        io: &mut SharedIo,
        sink: &mut dyn Sink,
        token: Token,
        greeted: impl FnOnce(),
    ) -> Option<Turn> {
        if self.writer.socket.is_handshaking() {
            match self.handshake(io, sink, token) {
                Ok(true) => {}
                Ok(false) => return None,
                Err(error) => {
                    let end = TurnEnd::Closed(self.cause_of_end(ReadError::Socket(error)));
                    return Some(Turn { len: 0, wire_len: 0, end });
                }
            }
        }
        let (was_greeted, was_stalled) = (self.reader.is_greeted(), self.writer.is_stalled());
        if was_stalled {
            self.writer.write(io);
        }
        let mut turn = Turn { len: 0, wire_len: 0, end: TurnEnd::Empty };
        let end = self.read(io, sink, token, &mut turn);
        // On a slow line, a record may take longer to come than the peer may be silent.
        if turn.wire_len != 0 && turn.len == 0 && !self.reader.is_joining() {
            sink.arriving(token);
        }
        let is_newly_greeted = !was_greeted && self.reader.is_greeted();
        if is_newly_greeted {
            greeted();
            self.writer.takes_frames = true;
        }
        // Even a client that we refuse gets our greeting, from which it can tell why.
        if self.opening == Opening::Accepted && (is_newly_greeted || !was_greeted && end.is_err()) {
            self.writer.write(io);
        }
        turn.end = match end {
            Ok(end) => end,
            Err(error) => return Some(Turn { end: TurnEnd::Closed(self.cause_of_end(error)), ..turn }),
        };
        let is_writable = (was_stalled || is_newly_greeted) && !self.writer.is_stalled();
        if is_writable {
            sink.writable(token);
        }
        (is_writable || turn.cost() != 0 || !matches!(turn.end, TurnEnd::Empty)).then_some(turn)
    }

    /// Reads until the socket is empty or its turn is over. Adds the bytes read to `turn`.
    #[inline]
    fn read(
        &mut self,
        io: &mut SharedIo,
        sink: &mut dyn Sink,
        token: Token,
        turn: &mut Turn,
    ) -> Result<TurnEnd, ReadError> {
        let Writer { ref mut socket, key, .. } = self.writer;
        while turn.cost() < TURN_BYTES {
            let locate = |sink: &mut dyn Sink| {
                if self.opening == Opening::OneOfSeveral {
                    sink.located(token, Origin::Address(host::canonical(self.peer)));
                }
            };
            let read = |to: &mut [Destination<'_>]| socket.read(to, &mut io.tls_buffer);
            let arrival = self.reader.receive(read, &mut io.input, (sink, token), locate)?;
            let wire = socket.take_wire_read();
            turn.len += arrival.len;
            turn.wire_len += wire.len;
            if let Some(control) = arrival.control {
                return Ok(TurnEnd::Control(control));
            }
            if arrival.len == 0 && wire.len == 0 {
                return Ok(TurnEnd::Empty);
            }
            io.ready.note_arrival(key);
            if !arrival.may_have_more && !wire.may_have_more && !io.ready.is_ending(key) {
                return Ok(TurnEnd::Empty);
            }
        }
        io.ready.enqueue(key);
        Ok(TurnEnd::Unfinished)
    }

    /// What to report, now that reading has failed. A server that refuses a peer also logs why.
    fn cause_of_end(&mut self, error: ReadError) -> CloseCause {
        let error = self.writer.socket.session.as_mut().and_then(|session| session.take_failure()).unwrap_or(error);
        let refused = |why: &dyn std::fmt::Display| {
            if self.opening == Opening::Accepted {
                tracing::warn!(origin = %HostPort(self.peer), "refused a peer: {why}");
            }
        };
        // The kernel gives a socket's error only once, and a write may have had it.
        let error = match (error, self.writer.error()) {
            (ReadError::EndOfStream | ReadError::Socket(_), Some(first)) => ReadError::Socket(first),
            (error, _) => error,
        };
        match error {
            ReadError::Greeting(Mismatch::Version(error)) => {
                refused(&error);
                CloseCause::Local(error)
            }
            ReadError::Greeting(Mismatch::Protection { ours, theirs }) => {
                let (client, server) = if self.opening == Opening::Accepted { (theirs, ours) } else { (ours, theirs) };
                CloseCause::Unauthenticated(greeting::explain_protections(client, server).into())
            }
            ReadError::Tls(reason) => CloseCause::Unauthenticated(reason),
            ReadError::Greeting(mismatch) => {
                if mismatch == Mismatch::Libfabric {
                    refused(&"it dials sock://, or is of release 0.1 and speaks an older protocol: upgrade it");
                }
                CloseCause::Gone("what listens there is not a fabricci endpoint".into())
            }
            ReadError::Garbled => CloseCause::Garbled,
            ReadError::EndOfStream | ReadError::Socket(Errno::CONNRESET | Errno::PIPE) => {
                let cause = match &self.writer.socket.session {
                    _ if self.reader.is_greeted() => "the peer closed the connection",
                    Some(session) if session.is_greeted() => DROPPED_IN_HANDSHAKE,
                    _ => NO_GREETING,
                };
                CloseCause::Gone(cause.into())
            }
            ReadError::Socket(Errno::TIMEDOUT) => CloseCause::TimedOut,
            // When its time is up, the kernel names the last trouble that a router or our own host reported.
            ReadError::Socket(Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::HOSTDOWN) if self.reader.is_greeted() => {
                CloseCause::TimedOut
            }
            ReadError::Socket(error) => cause_of(error, self.peer),
        }
    }
}

/// Tells our own shortage from the absence of the peer.
pub(super) fn cause_of(error: Errno, peer: SocketAddr) -> CloseCause {
    match error {
        Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC => {
            CloseCause::Local(Error::os(format!("connect to tcp://{}", HostPort(peer)), error))
        }
        Errno::ADDRNOTAVAIL => CloseCause::Gone(
            "this host has no address that leads there, or no port is free in ip_local_port_range".into(),
        ),
        _ => CloseCause::Gone(error.to_string().split(" (os error").next().unwrap_or_default().to_lowercase()),
    }
}
