//! A socket and its output: gathers frames, and keeps what the kernel has no room for.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::greeting;
use super::reader::LONG_DATA;
use super::ready::ReadySockets;
use crate::link::{BATCH_LEN, FRAME_OVERHEAD, Header, Sleep};
use crate::memory::{HeldSpans, MAX_PARTS, Memory, Span, Spans};
use crate::os::poller::{Poller, Trigger};
use crate::os::sync;
use crate::os::tcp::TcpSocket;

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
}

pub(super) struct Writer {
    pub(super) socket: TcpSocket,
    /// The socket's key in the poller.
    pub(super) key: u32,
    /// Frames may follow our greeting.
    pub(super) takes_frames: bool,
    /// What has yet to go: these bytes, and then those of a region.
    bytes: Vec<u8>,
    region: Option<HeldSpans>,
    /// The kernel has refused some of that, so the poller tells of room on the socket too.
    is_stalled: bool,
    /// The end of the stream is to follow.
    is_ending: bool,
    /// Why a write failed. Later ones are dropped, and the reader finds the end once it has had what arrived before.
    error: Option<Errno>,
}

impl Writer {
    /// Has the poller watch a socket under `key`. Our greeting is the first thing to go.
    pub(super) fn new(socket: TcpSocket, poller: &Poller, key: u32, takes_frames: bool) -> Result<Self, Errno> {
        poller.add(socket.as_fd().as_raw_fd(), key.into(), Trigger::EachSignal)?;
        let bytes = greeting::OURS.as_bytes().into();
        Ok(Self { socket, key, takes_frames, bytes, region: None, is_stalled: false, is_ending: false, error: None })
    }

    #[inline]
    pub(super) fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.region.is_none()
    }

    pub(super) fn is_sending_region(&self) -> bool {
        self.region.is_some()
    }

    pub(super) fn error(&self) -> Option<Errno> {
        self.error
    }

    /// Adds a frame, and writes if a batch has gathered. If the body is in a `region`, what the kernel leaves of it is not
    /// copied. Returns false if the writer takes no frame now.
    #[inline]
    pub(super) fn add(
        &mut self,
        io: &mut SharedIo,
        header: Header,
        body: &[Span<'_>],
        region: Option<&Arc<Memory>>,
    ) -> bool {
        if !self.takes_frames || self.is_stalled {
            return false;
        }
        if self.bytes.capacity() == 0 {
            self.bytes = io.spare.take();
        }
        if header.len() >= LONG_DATA {
            self.pad();
        }
        self.bytes.extend_from_slice(&header.0.to_le_bytes());
        let fills_batch = self.bytes.len() + Span::total(body) >= BATCH_LEN;
        if fills_batch && body.len() <= MAX_PARTS {
            self.write_with(io, body, region);
            return true;
        }
        // The room for control frames keeps a steady sender from allocating when one first shares its packet.
        if self.bytes.capacity() - self.bytes.len() < header.len() {
            self.bytes.reserve(header.len() + FRAME_OVERHEAD);
        }
        Span::append(body, &mut self.bytes);
        if fills_batch {
            self.write(io);
        } else {
            // With many channels in use, the bytes that this channel's next frame will fill are not in the cache.
            sync::prefetch_to_write(self.bytes.as_ptr_range().end.wrapping_add(64));
        }
        true
    }

    /// Has a long body start a cache line or more into its write, by empty data frames that the reader passes over.
    /// Bodies and the kernel's buffers both tend to start on a page, and AMD's `rep movsb` is 15 times slower where the
    /// destination is 1 to 31 bytes further into its page than the source.
    fn pad(&mut self) {
        while self.bytes.len() + size_of::<Header>() < 64 {
            self.bytes.extend_from_slice(&Header::new(Header::FIRST_DATA_KIND, 0, 0, 0).0.to_le_bytes());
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
            self.write_with(io, &[], None);
        }
        if self.is_ending && self.is_empty() {
            self.is_ending = false;
            self.socket.end_output();
        }
    }

    /// Writes what has yet to go, and then `body` from where it lies. Keeps what the kernel does not take.
    #[inline]
    fn write_with(&mut self, io: &mut SharedIo, body: &[Span<'_>], region: Option<&Arc<Memory>>) {
        let mut parts = Spans::from_iter([self.bytes[..].into()]);
        parts.extend_from_slice(self.region.as_ref().map_or(&[], HeldSpans::spans));
        parts.extend_from_slice(body);
        let len = Span::total(&parts);
        let written = match self.socket.write(&parts, self.is_ending) {
            Ok(written) => written,
            Err(Errno::AGAIN) => 0,
            Err(error) => {
                // The bytes are dropped, so nothing more may follow.
                self.socket.abandon();
                self.error.get_or_insert(error);
                len
            }
        };
        drop(parts);
        match region {
            _ if written == len => {}
            Some(memory) => self.region = Some(HeldSpans::new(memory, body)),
            None => Span::append(body, &mut self.bytes),
        }
        self.advance(written, io);
    }

    /// Drops the bytes that have been written, and stalls if any are left.
    #[inline]
    fn advance(&mut self, written: usize, io: &mut SharedIo) {
        let of_bytes = written.min(self.bytes.len());
        self.bytes.drain(..of_bytes);
        if let Some(region) = &mut self.region {
            region.advance(written - of_bytes);
        }
        self.region.take_if(|region| region.is_empty());
        if self.bytes.is_empty() {
            io.spare.put(std::mem::take(&mut self.bytes));
        }
        let is_stalled = !self.is_empty();
        if std::mem::replace(&mut self.is_stalled, is_stalled) != is_stalled {
            let trigger = if is_stalled { Trigger::EachSignalOrRoom } else { Trigger::EachSignal };
            if io.poller.change(self.socket.as_fd().as_raw_fd(), self.key.into(), trigger).is_err() {
                self.socket.abandon();
            }
        }
    }

    /// Copies what has yet to go of `memory`, which is valid during this call, and does not touch it again.
    pub(super) fn stop_sending_from(&mut self, memory: &Memory) {
        if let Some(region) = self.region.take_if(|region| region.is_in(memory)) {
            Span::append(region.spans(), &mut self.bytes);
        }
    }
}
