//! A socket and its output: gathers frames, and keeps what the kernel has no room for.

use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::control::Control;
use super::greeting;
use super::output::Output;
use super::reader::LONG_DATA;
use super::ready::ReadySockets;
use super::socket::Socket;
use crate::link::{BATCH_LEN, FRAME_OVERHEAD, Header, SOCKET_CHUNK, Sleep, ZeroCopyBody};
use crate::memory::{MAX_PARTS, Memory, Span};
use crate::os::poller::{Poller, Trigger};
use crate::os::sync;

/// A data frame of the greatest length is seldom the last, so such frames gather up to this length for one write. More
/// keeps the peer waiting for the first of them, and less takes more system calls.
const LONGEST_WRITE: usize = 1 << 20;
/// A peer must read the end of one set of flows before it begins another, so only one that cheats makes this many wait.
const MAX_UNSENT_ENDS: u8 = 4;
/// Emptied buffers keep this much memory for good, and any more until it has been unused for a period. Larger figures
/// cost an idle endpoint memory, and smaller ones cost a busy endpoint allocations.
const ALWAYS_SPARE: usize = 512 << 10;
const TRIM_PERIOD: Duration = Duration::from_secs(1);

/// Emptied buffers, so that an idle channel has none and a busy one allocates nothing.
#[derive(Default)]
pub(super) struct SpareBuffers {
    buffers: Vec<Vec<u8>>,
    capacity: usize,
    /// How many of the first buffers have not been used in this period, and when that ends.
    unused: usize,
    next_trim: Option<Instant>,
}

impl SpareBuffers {
    fn take(&mut self) -> Vec<u8> {
        let buffer = self.buffers.pop().unwrap_or_default();
        self.capacity -= buffer.capacity();
        self.unused = self.unused.min(self.buffers.len());
        buffer
    }

    fn put(&mut self, buffer: Vec<u8>) {
        if buffer.capacity() != 0 {
            self.capacity += buffer.capacity();
            self.buffers.push(buffer);
        }
    }

    pub(super) fn trim_if_due(&mut self, now: Instant) {
        if self.capacity > ALWAYS_SPARE && self.next_trim.is_none_or(|due| due <= now) {
            self.capacity -= self.buffers.drain(..self.unused).map(|buffer| buffer.capacity()).sum::<usize>();
            self.unused = self.buffers.len();
            self.next_trim = Some(now + TRIM_PERIOD);
        }
    }

    /// How long the link may sleep before a trim.
    pub(super) fn sleep(&self) -> Sleep {
        match self.capacity > ALWAYS_SPARE {
            true => self.next_trim.map_or(Sleep::For(TRIM_PERIOD), Sleep::until),
            false => Sleep::UntilSignalled,
        }
    }
}

/// What all the sockets of a link use.
pub(super) struct SharedIo {
    pub(super) poller: Poller,
    pub(super) ready: ReadySockets,
    pub(super) spare: SpareBuffers,
    /// What the sockets are read into.
    pub(super) input: Vec<u8>,
    /// It is empty unless the link encrypts.
    pub(super) tls_buffer: Vec<u8>,
}

/// The body of a frame.
#[derive(Clone, Copy)]
pub(super) enum Body<'a> {
    /// What the kernel does not take of it within the call is copied.
    Borrowed(&'a [Span<'a>]),
    InRegion(ZeroCopyBody<'a>),
}

pub(super) struct Writer {
    pub(super) socket: Socket,
    /// The socket's key in the poller.
    pub(super) key: u32,
    /// Frames may follow our greeting.
    pub(super) takes_frames: bool,
    output: Output,
    /// The kernel has refused some of that, so the poller tells of room on the socket too.
    is_stalled: bool,
    /// The sets of flows whose end has been added since the output was last empty.
    unsent_ends: u8,
    /// The end of the stream is to follow.
    is_ending: bool,
    /// Why a write failed. Later ones are dropped, and the reader finds the end once it has had what arrived before.
    error: Option<Errno>,
}

impl Writer {
    /// Has the poller watch a socket under `key`. Our greeting is the first thing to go.
    pub(super) fn new(socket: Socket, poller: &Poller, key: u32, takes_frames: bool) -> Result<Self, Errno> {
        poller.add(socket.as_fd().as_raw_fd(), key.into(), Trigger::EachSignal)?;
        let mut output = Output::default();
        output.bytes.extend_from_slice(greeting::OURS.as_bytes());
        Ok(Self { socket, key, takes_frames, output, is_stalled: false, unsent_ends: 0, is_ending: false, error: None })
    }

    /// Has the poller watch the socket, which it no longer does, under a new key.
    pub(super) fn watch_as(&mut self, poller: &Poller, key: u32) -> Result<(), Errno> {
        self.key = key;
        poller.add(self.socket.as_fd().as_raw_fd(), key.into(), self.trigger())
    }

    fn trigger(&self) -> Trigger {
        if self.is_stalled { Trigger::EachSignalOrRoom } else { Trigger::EachSignal }
    }

    #[inline]
    pub(super) fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.output.is_empty()
    }

    pub(super) fn is_sending_region(&self) -> bool {
        self.output.holds_bodies()
    }

    pub(super) fn error(&self) -> Option<Errno> {
        self.error
    }

    /// Like `error`, and asks the kernel too.
    pub(super) fn find_error(&mut self) -> Option<Errno> {
        self.error = self.error.or_else(|| self.socket.take_error());
        self.error
    }

    /// Ends both directions. The reader finds the end, with the first error, once it has had what arrived before.
    pub(super) fn fail(&mut self, error: Errno) {
        self.socket.abandon();
        self.error.get_or_insert(error);
    }

    /// Adds a frame, and writes if a batch has gathered. Returns false if the writer takes no frame now.
    #[inline(always)]
    pub(super) fn add(&mut self, io: &mut SharedIo, header: Header, body: Body<'_>) -> bool {
        if !self.takes_frames || self.is_stalled {
            return false;
        }
        if self.output.bytes.capacity() == 0 {
            self.output.bytes = io.spare.take();
        }
        if header.len() >= LONG_DATA {
            self.pad();
        }
        self.output.bytes.extend_from_slice(&header.0.to_le_bytes());
        let (Body::Borrowed(parts) | Body::InRegion(ZeroCopyBody { parts, .. })) = body;
        let len = self.output.len() + Span::total(parts);
        match body {
            _ if len < BATCH_LEN => self.hold(parts),
            Body::InRegion(body) => {
                self.output.add_body(body);
                if header.len() < SOCKET_CHUNK || len >= LONGEST_WRITE {
                    self.write(io);
                }
            }
            Body::Borrowed(_) if parts.len() <= MAX_PARTS && !self.output.holds_bodies() => self.write_with(io, parts),
            Body::Borrowed(_) => {
                self.hold(parts);
                self.write(io);
            }
        }
        true
    }

    #[inline(always)]
    fn hold(&mut self, body: &[Span<'_>]) {
        let (bytes, len) = (&mut self.output.bytes, Span::total(body));
        // The room for control frames keeps a steady sender from allocating when one first shares its packet.
        if bytes.capacity() - bytes.len() < len {
            bytes.reserve(len + FRAME_OVERHEAD);
        }
        Span::append(body, bytes);
        // With many channels in use, the bytes that this channel's next frame will fill are not in the cache.
        sync::prefetch_to_write(bytes.as_ptr_range().end.wrapping_add(64));
    }

    /// Adds one of the link's own frames, even while the writer is stalled.
    pub(super) fn add_control(&mut self, control: Control) {
        self.unsent_ends = self.unsent_ends.saturating_add(matches!(control, Control::Retired).into());
        if self.unsent_ends <= MAX_UNSENT_ENDS {
            self.output.bytes.extend_from_slice(&control.to_bytes());
        } else {
            self.fail(Errno::CONNABORTED);
        }
    }

    /// Has a long body start a cache line or more into its write, by empty data frames that the reader passes over.
    /// Bodies and the kernel's buffers both tend to start on a page, and AMD's `rep movsb` is 15 times slower where the
    /// destination is 1 to 31 bytes further into its page than the source.
    fn pad(&mut self) {
        while self.output.len() + size_of::<Header>() < 64 {
            self.output.bytes.extend_from_slice(&Header::new(Header::FIRST_DATA_KIND, 0, 0, 0).0.to_le_bytes());
        }
    }

    /// Writes the frames that it holds, unless it waits for room.
    #[inline]
    pub(super) fn push(&mut self, io: &mut SharedIo) {
        if self.takes_frames && !self.is_stalled {
            self.write(io);
        }
    }

    /// Like `push`, with the end of the stream in the same packet. So the peer never closes first, and it is this end that
    /// keeps the connection in TIME_WAIT, as the end that closes a plain socket does.
    pub(super) fn finish(&mut self, io: &mut SharedIo) {
        self.is_ending = true;
        if !self.is_stalled {
            self.write(io);
        }
    }

    /// Writes all that has yet to go, or stalls.
    #[inline]
    pub(super) fn write(&mut self, io: &mut SharedIo) {
        if !self.is_empty() {
            self.write_with(io, &[]);
        }
        if self.is_ending && self.is_empty() {
            self.is_ending = false;
            self.socket.end_output();
        }
    }

    /// Writes what has yet to go, and then `tail` from where it lies. Keeps what the kernel does not take. With a tail, all
    /// the parts must fit one write.
    fn write_with(&mut self, io: &mut SharedIo, tail: &[Span<'_>]) {
        if self.is_stalled && self.socket.is_encrypted() {
            self.check_readable(None);
        }
        loop {
            let parts = self.output.first_parts(tail);
            let (len, outcome) = (Span::total(&parts), self.socket.write(&parts, self.is_ending, &mut io.tls_buffer));
            drop(parts);
            let written = match outcome {
                Ok(written) => written,
                Err(Errno::AGAIN) => 0,
                Err(error) => {
                    // The bytes are dropped, so nothing more may follow.
                    self.fail(error);
                    len
                }
            };
            if written < len {
                Span::append(tail, &mut self.output.bytes);
                self.output.advance(written);
                break;
            }
            self.output.advance(len - Span::total(tail));
            if self.output.is_empty() {
                io.spare.put(std::mem::take(&mut self.output.bytes));
                self.unsent_ends = 0;
                break;
            }
        }
        if self.is_stalled == self.is_empty() {
            self.is_stalled = !self.is_stalled;
            if io.poller.change(self.socket.as_fd().as_raw_fd(), self.key.into(), self.trigger()).is_err() {
                self.socket.abandon();
            }
        }
    }

    /// See [`Output::stop_sending_from`].
    pub(super) fn stop_sending_from(&mut self, memory: &Memory) {
        self.check_readable(Some(memory));
        self.output.stop_sending_from(memory);
    }

    /// Comes before we read held bodies ourselves. If a file was cut short under them, the socket fails, as it does when the
    /// kernel reads them.
    fn check_readable(&mut self, memory: Option<&Memory>) {
        if !self.output.is_readable(memory) {
            self.fail(Errno::FAULT);
            self.output = Output::default();
        }
    }
}
