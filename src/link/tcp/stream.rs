//! One channel's socket: its greeting, its turns at reading and writing, and the cause of its end.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::greeting::{self, Mismatch};
use super::reader::{BUFFER_LEN, ReadError, Reader};
use super::ready::ReadySockets;
use super::writer::{SpareBuffers, Writer};
use crate::error::Error;
use crate::host;
use crate::link::{CloseCause, Header, Sink, Token};
use crate::memory::{Memory, Span};
use crate::origin::Origin;
use crate::os::poller::{Poller, Trigger};
use crate::os::tcp::TcpSocket;
use crate::uri::HostPort;

/// What is read of one socket in a turn. More keeps the other sockets waiting, and less slows a bulk transfer.
const TURN_BYTES: usize = 512 << 10;
const NO_GREETING: &str = "it closed the connection without a greeting, so it is not a fabricci tcp endpoint, \
    or is of release 0.1 and speaks an older protocol: upgrade both ends together";

/// What all the streams of a link use.
pub(super) struct SharedIo {
    pub(super) poller: Poller,
    pub(super) ready: ReadySockets,
    pub(super) spare: SpareBuffers,
    /// What the sockets are read into.
    input: Vec<u8>,
}

impl SharedIo {
    pub(super) fn new() -> Result<Self, Errno> {
        let (ready, spare) = Default::default();
        Ok(Self { poller: Poller::new()?, ready, spare, input: vec![0; BUFFER_LEN] })
    }
}

/// How a socket was opened, which decides what waits for the peer's greeting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Opening {
    /// The peer dialled us. Our greeting waits, and so do frames.
    Accepted,
    /// Frames wait, since we may yet turn to another of the peer's addresses.
    OneOfSeveral,
    /// Nothing waits.
    OnlyAddress,
}

pub(super) struct FrameStream {
    socket: TcpSocket,
    /// Its key in the poller.
    key: u32,
    peer: SocketAddr,
    opening: Opening,
    reader: Reader,
    writer: Writer,
    /// The poller tells of room on the socket too.
    awaits_room: bool,
    /// Reading has failed. The socket stays until the channel is closed, so that a last ack can go.
    has_ended: bool,
}

impl FrameStream {
    /// Has the poller watch a socket under `key`. Our greeting is the first thing in the writer.
    pub(super) fn new(
        socket: TcpSocket,
        peer: SocketAddr,
        opening: Opening,
        io: &SharedIo,
        key: u32,
    ) -> Result<Self, Errno> {
        io.poller.add(socket.as_fd().as_raw_fd(), key.into(), Trigger::EachSignal)?;
        let (reader, writer) = (Reader::default(), Writer::starting_with(greeting::OURS.as_bytes()));
        Ok(Self { socket, key, peer, opening, reader, writer, awaits_room: false, has_ended: false })
    }

    /// A child that has only just been started may have a copy of the socket, so closing would not end the watch.
    pub(super) fn close(self, io: &mut SharedIo) {
        io.poller.remove(&self.socket);
        io.ready.forget(self.key);
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    #[inline]
    fn takes_frames(&self) -> bool {
        self.reader.is_greeted() || self.opening == Opening::OnlyAddress
    }

    #[inline]
    pub(super) fn holds_frames(&self) -> bool {
        self.takes_frames() && !self.writer.is_empty()
    }

    pub(super) fn is_sending_region(&self) -> bool {
        self.writer.is_sending_region()
    }

    pub(super) fn stop_sending_from(&mut self, memory: &Memory) {
        self.writer.stop_sending_from(memory);
    }

    /// Returns whether the frame was taken. See [`Writer::add`].
    #[inline]
    pub(super) fn add_frame(
        &mut self,
        io: &mut SharedIo,
        header: Header,
        body: &[Span<'_>],
        region: Option<&Arc<Memory>>,
    ) -> bool {
        if !self.takes_frames() || self.writer.is_stalled() {
            return false;
        }
        self.writer.add(&self.socket, &mut io.spare, header, body, region);
        self.watch_room(&io.poller);
        true
    }

    /// Writes the frames that it holds, unless it waits for room.
    #[inline]
    pub(super) fn push(&mut self, io: &mut SharedIo) {
        if self.takes_frames() && !self.writer.is_stalled() {
            self.write(io);
        }
    }

    /// Like `push`, with the end of the stream in the same packet. So the peer never closes first, and it is this end that
    /// keeps the connection in TIME_WAIT, as the end that closes a plain socket does.
    pub(super) fn finish(&mut self, io: &mut SharedIo) {
        self.writer.end_after_last_byte();
        if !self.writer.is_stalled() {
            self.write(io);
        }
    }

    #[inline]
    pub(super) fn write(&mut self, io: &mut SharedIo) {
        self.writer.write(&self.socket, &mut io.spare);
        self.watch_room(&io.poller);
    }

    /// Has the poller tell of room for as long as the writer is stalled.
    #[inline]
    fn watch_room(&mut self, poller: &Poller) {
        let is_stalled = self.writer.is_stalled();
        if std::mem::replace(&mut self.awaits_room, is_stalled) != is_stalled {
            let trigger = if is_stalled { Trigger::EachSignalOrRoom } else { Trigger::EachSignal };
            if poller.change(self.fd().as_raw_fd(), self.key.into(), trigger).is_err() {
                self.socket.abandon();
            }
        }
    }

    /// Writes what the kernel had refused, and reports what has arrived. Calls `greeted` when the peer's greeting comes.
    /// If anything happened, returns the bytes read, and the cause if the stream has ended.
    #[inline]
    pub(super) fn serve(
        &mut self,
        io: &mut SharedIo,
        sink: &mut dyn Sink,
        token: Token,
        greeted: impl FnOnce(),
    ) -> Option<(usize, Option<CloseCause>)> {
        if self.has_ended {
            return None;
        }
        let (was_greeted, was_stalled) = (self.reader.is_greeted(), self.writer.is_stalled());
        if was_stalled {
            self.write(io);
        }
        let (len, error) = self.read(io, sink, token);
        let is_newly_greeted = !was_greeted && self.reader.is_greeted();
        if is_newly_greeted {
            greeted();
        }
        // Even a client that we refuse gets our greeting, from which it can tell why.
        if self.opening == Opening::Accepted && (is_newly_greeted || !was_greeted && error.is_some()) {
            self.write(io);
        }
        if let Some(error) = error {
            self.has_ended = true;
            return Some((len, Some(self.cause_of_end(error))));
        }
        let is_writable = (was_stalled || is_newly_greeted) && !self.writer.is_stalled();
        if is_writable {
            sink.writable(token);
        }
        (is_writable || len != 0).then_some((len, None))
    }

    /// Reads until the socket is empty or its turn is over. Returns the bytes read.
    #[inline]
    fn read(&mut self, io: &mut SharedIo, sink: &mut dyn Sink, token: Token) -> (usize, Option<ReadError>) {
        let mut len = 0;
        while len < TURN_BYTES {
            let locate = |sink: &mut dyn Sink| {
                if self.opening == Opening::OneOfSeveral {
                    sink.located(token, Origin::Address(host::canonical(self.peer)));
                }
            };
            let arrival = match self.reader.receive(|to| self.socket.read(to), &mut io.input, (sink, token), locate) {
                Ok(arrival) if arrival.len == 0 => return (len, None),
                Ok(arrival) => arrival,
                Err(error) => return (len, Some(error)),
            };
            len += arrival.len;
            io.ready.note_arrival(self.key);
            if !arrival.may_have_more && !io.ready.is_ending(self.key) {
                return (len, None);
            }
        }
        io.ready.enqueue(self.key);
        (len, None)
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
            ReadError::FrameTooLong => CloseCause::Garbled,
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
