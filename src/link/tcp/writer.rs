//! Gathers frames for a socket, and keeps what the kernel has no room for.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::reader::LONG_DATA;
use crate::link::{BATCH_LEN, Header, Sleep};
use crate::memory::{Extent, Extents, MAX_PARTS, Memory, Span, Spans};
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

#[derive(Default)]
pub(super) struct Writer {
    /// What has yet to go: these bytes, and then those of a region.
    bytes: Vec<u8>,
    region: Option<(Arc<Memory>, Extents)>,
    /// The kernel has refused some of that.
    is_stalled: bool,
    /// The end of the stream is to follow.
    is_ending: bool,
    /// Why a write failed. Later ones are dropped, and the reader finds the end once it has had what arrived before.
    error: Option<Errno>,
}

impl Writer {
    pub(super) fn starting_with(bytes: &[u8]) -> Self {
        Self { bytes: bytes.into(), ..Self::default() }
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
    /// copied. The writer must not be stalled.
    #[inline]
    pub(super) fn add(
        &mut self,
        socket: &TcpSocket,
        spare: &mut SpareBuffers,
        header: Header,
        body: &[Span<'_>],
        region: Option<&Arc<Memory>>,
    ) {
        if self.bytes.capacity() == 0 {
            self.bytes = spare.take();
        }
        if header.len() >= LONG_DATA {
            self.pad();
        }
        self.bytes.extend_from_slice(&header.0.to_le_bytes());
        let fills_batch = self.bytes.len() + Span::total(body) >= BATCH_LEN;
        if fills_batch && body.len() <= MAX_PARTS {
            return self.write_with(socket, spare, body, region);
        }
        Span::append(body, &mut self.bytes);
        if fills_batch {
            return self.write(socket, spare);
        }
        // With many channels in use, the bytes that this channel's next frame will fill are not in the cache.
        sync::prefetch_to_write(self.bytes.as_ptr_range().end.wrapping_add(64));
    }

    /// Has a long body start a cache line or more into its write, by empty data frames that the reader passes over.
    /// Bodies and the kernel's buffers both tend to start on a page, and AMD's `rep movsb` is 15 times slower where the
    /// destination is 1 to 31 bytes further into its page than the source.
    fn pad(&mut self) {
        while self.bytes.len() + size_of::<Header>() < 64 {
            self.bytes.extend_from_slice(&Header::new(Header::FIRST_DATA_KIND, 0, 0, 0).0.to_le_bytes());
        }
    }

    /// Writes all that has yet to go, or stalls.
    #[inline]
    pub(super) fn write(&mut self, socket: &TcpSocket, spare: &mut SpareBuffers) {
        if !self.is_empty() {
            self.write_with(socket, spare, &[], None);
        }
        if self.is_ending && self.is_empty() {
            self.is_ending = false;
            socket.end_output();
        }
    }

    /// Writes what has yet to go, and then `body` from where it lies. Keeps what the kernel does not take.
    #[inline]
    fn write_with(
        &mut self,
        socket: &TcpSocket,
        spare: &mut SpareBuffers,
        body: &[Span<'_>],
        region: Option<&Arc<Memory>>,
    ) {
        let mut parts = Spans::from_iter([self.bytes[..].into()]);
        if let Some((memory, extents)) = &self.region {
            let span = |extent| memory.span_of(extent).expect("the link stops sending before memory is retired");
            parts.extend(extents.iter().map(span));
        }
        parts.extend_from_slice(body);
        let len = Span::total(&parts);
        let written = match socket.write(&parts, self.is_ending) {
            Ok(written) => written,
            Err(Errno::AGAIN) => 0,
            Err(error) => {
                // The bytes are dropped, so nothing more may follow.
                socket.abandon();
                self.error.get_or_insert(error);
                len
            }
        };
        drop(parts);
        match region {
            _ if written == len => {}
            Some(memory) => {
                let extent = |&part: &Span<'_>| memory.extent_of(part).expect("the body is in its region");
                self.region = Some((Arc::clone(memory), Extents::merged(body.iter().map(extent))));
            }
            None => Span::append(body, &mut self.bytes),
        }
        self.advance(written, spare);
    }

    pub(super) fn end_after_last_byte(&mut self) {
        self.is_ending = true;
    }

    /// Drops the bytes that have been written.
    #[inline]
    fn advance(&mut self, written: usize, spare: &mut SpareBuffers) {
        let of_bytes = written.min(self.bytes.len());
        self.bytes.drain(..of_bytes);
        if let Some((_, extents)) = &mut self.region {
            extents.advance((written - of_bytes) as u64);
        }
        self.region.take_if(|(_, extents)| extents.left() == 0);
        if self.bytes.is_empty() {
            spare.put(std::mem::take(&mut self.bytes));
        }
        self.is_stalled = !self.is_empty();
    }

    /// Copies what has yet to go of `memory`, which is valid during this call, and does not touch it again.
    pub(super) fn stop_sending_from(&mut self, memory: &Memory) {
        let Some((_, extents)) = self.region.take_if(|(held, _)| std::ptr::eq(&**held, memory)) else { return };
        for Extent { offset, len } in extents.iter() {
            // SAFETY: the range was checked when its frame was added, and our caller keeps the memory valid.
            let part = unsafe { Span::from_raw(memory.start().add(offset as usize), len as usize) };
            Span::append(&[part], &mut self.bytes);
        }
    }
}
