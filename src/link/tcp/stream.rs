//! One socket: its greeting, its turns at reading and writing, and the cause of its end.

use std::net::SocketAddr;

use rustix::io::Errno;

use super::control::Control;
use super::greeting::Mismatch;
use super::reader::{ReadError, Reader};
use super::writer::{SharedIo, Writer};
use crate::error::Error;
use crate::host;
use crate::link::{CloseCause, Sink, Token};
use crate::origin::Origin;
use crate::os::tcp::TcpSocket;
use crate::uri::HostPort;

/// What is read of one socket in a turn. More keeps the other sockets waiting, and less slows a bulk transfer.
const TURN_BYTES: usize = 512 << 10;
const NO_GREETING: &str = "it closed the connection without a greeting, so it is not a fabricci tcp endpoint, \
    or is of release 0.1 and speaks an older protocol: upgrade both ends together";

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
    /// The bytes that were read.
    pub(super) len: usize,
    pub(super) end: TurnEnd,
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
        socket: TcpSocket,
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
        let (was_greeted, was_stalled) = (self.reader.is_greeted(), self.writer.is_stalled());
        if was_stalled {
            self.writer.write(io);
        }
        let (len, end) = self.read(io, sink, token);
        let is_newly_greeted = !was_greeted && self.reader.is_greeted();
        if is_newly_greeted {
            greeted();
            self.writer.takes_frames = true;
        }
        // Even a client that we refuse gets our greeting, from which it can tell why.
        if self.opening == Opening::Accepted && (is_newly_greeted || !was_greeted && end.is_err()) {
            self.writer.write(io);
        }
        let end = match end {
            Ok(end) => end,
            Err(error) => return Some(Turn { len, end: TurnEnd::Closed(self.cause_of_end(error)) }),
        };
        let is_writable = (was_stalled || is_newly_greeted) && !self.writer.is_stalled();
        if is_writable {
            sink.writable(token);
        }
        (is_writable || len != 0 || !matches!(end, TurnEnd::Empty)).then_some(Turn { len, end })
    }

    /// Reads until the socket is empty or its turn is over. Returns the bytes read.
    #[inline]
    fn read(&mut self, io: &mut SharedIo, sink: &mut dyn Sink, token: Token) -> (usize, Result<TurnEnd, ReadError>) {
        let (&Writer { ref socket, key, .. }, mut len) = (&self.writer, 0);
        while len < TURN_BYTES {
            let locate = |sink: &mut dyn Sink| {
                if self.opening == Opening::OneOfSeveral {
                    sink.located(token, Origin::Address(host::canonical(self.peer)));
                }
            };
            let arrival = match self.reader.receive(|to| socket.read(to), &mut io.input, (sink, token), locate) {
                Ok(arrival) => arrival,
                Err(error) => return (len, Err(error)),
            };
            len += arrival.len;
            if let Some(control) = arrival.control {
                return (len, Ok(TurnEnd::Control(control)));
            }
            if arrival.len == 0 {
                return (len, Ok(TurnEnd::Empty));
            }
            io.ready.note_arrival(key);
            if !arrival.may_have_more && !io.ready.is_ending(key) {
                return (len, Ok(TurnEnd::Empty));
            }
        }
        io.ready.enqueue(key);
        (len, Ok(TurnEnd::Unfinished))
    }

    /// What to report, now that reading has failed. A server that refuses a peer also logs why.
    fn cause_of_end(&self, error: ReadError) -> CloseCause {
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
            ReadError::Greeting(mismatch) => {
                if mismatch == Mismatch::Libfabric {
                    refused(&"it dials sock://, or is of release 0.1 and speaks an older protocol: upgrade it");
                }
                CloseCause::Gone("what listens there is not a fabricci endpoint".into())
            }
            ReadError::Garbled => CloseCause::Garbled,
            ReadError::EndOfStream | ReadError::Socket(Errno::CONNRESET | Errno::PIPE) => CloseCause::Gone(
                if self.reader.is_greeted() { "the peer closed the connection" } else { NO_GREETING }.into(),
            ),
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
