//! One socket, with its reader and its writer, and the causes of its end.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::greeting::{self, Mismatch};
use super::reader::{ReadError, Reader};
use super::writer::Writer;
use crate::error::Error;
use crate::link::CloseCause;
use crate::os::poller::{Poller, Trigger};
use crate::os::tcp::TcpSocket;
use crate::uri::HostPort;

const NO_GREETING: &str = "it closed the connection without a greeting, so it is not a fabricci tcp endpoint, \
    or is of release 0.1 and speaks an older protocol: upgrade both ends together";

pub(super) struct FrameStream {
    pub(super) socket: TcpSocket,
    pub(super) peer: SocketAddr,
    /// The peer dialled us.
    pub(super) is_accepted: bool,
    pub(super) reader: Reader,
    pub(super) writer: Writer,
    /// The poller tells of room on the socket too.
    awaits_room: bool,
}

impl FrameStream {
    /// Has the poller watch a socket under `key`. Our greeting is the first thing in the writer.
    pub(super) fn new(
        socket: TcpSocket,
        peer: SocketAddr,
        is_accepted: bool,
        poller: &Poller,
        key: u32,
    ) -> Result<Self, Errno> {
        poller.add(socket.as_fd().as_raw_fd(), key.into(), Trigger::EachSignal)?;
        let writer = Writer::starting_with(greeting::OURS.as_bytes());
        Ok(Self { socket, peer, is_accepted, reader: Reader::default(), writer, awaits_room: false })
    }

    /// A child that has only just been started may have a copy of the socket, so closing would not end the watch.
    pub(super) fn close(self, poller: &Poller) {
        poller.remove(&self.socket);
    }

    /// Has the poller tell of room for as long as the writer is stalled. Call it after every write.
    #[inline]
    pub(super) fn watch_room(&mut self, poller: &Poller, key: u32) {
        let is_stalled = self.writer.is_stalled();
        if std::mem::replace(&mut self.awaits_room, is_stalled) != is_stalled {
            let trigger = if is_stalled { Trigger::EachSignalOrRoom } else { Trigger::EachSignal };
            if poller.change(self.socket.as_fd().as_raw_fd(), key.into(), trigger).is_err() {
                self.socket.abandon();
            }
        }
    }

    /// What to report, now that reading has failed. A server that refuses a peer also logs why.
    pub(super) fn cause_of_end(&self, error: ReadError) -> CloseCause {
        let refused = |why: &dyn std::fmt::Display| {
            if self.is_accepted {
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
