//! What a ring does for [references](crate::link::shm::reference), whose records stay open to both ends until they are pulled.
#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use super::{Garbled, PULL_SOURCES, PULL_TIME, RING_CHUNK, Rings, after};
use crate::link::Header;
use crate::memory::Span;

/// The writer's side.
impl Rings {
    /// The position after our last record.
    pub(in crate::link::shm) fn written(&self) -> u64 {
        self.head
    }

    /// The position [up to which there is room](Self::has_room_up_to) once the peer has read all before `position`.
    pub(in crate::link::shm) fn room_once_read(&self, position: u64) -> u64 {
        position + self.size() as u64
    }

    /// Whether the peer has nearly run out of records to read. It tells of its progress only every quarter of a ring.
    pub(in crate::link::shm) fn is_nearly_read(&mut self) -> bool {
        self.has_room_up_to(self.head + self.size() as u64 * 3 / 4)
    }

    /// Changes the header of a record that the peer has not freed. A peer that copies anything that we store from now on
    /// also sees the new header.
    pub(in crate::link::shm) fn replace_header(&mut self, position: u64, header: Header) {
        self.word(self.out, position).store(header.0.to_le(), Ordering::Release);
        // Pairs with the fence in `is_still_next`.
        fence(Ordering::SeqCst);
    }

    pub(in crate::link::shm) fn is_handed_back(&self, position: u64) -> bool {
        self.word(self.out, position).load(Ordering::Relaxed) == 0
    }

    /// See [`publish_pull_time`](Self::publish_pull_time). It is zero before the first.
    pub(in crate::link::shm) fn their_pull_time(&self) -> Duration {
        Duration::from_nanos(self.control(self.theirs, PULL_TIME).load(Ordering::Relaxed))
    }

    pub(in crate::link::shm) fn their_pull_sources(&self) -> u64 {
        self.control(self.theirs, PULL_SOURCES).load(Ordering::Relaxed)
    }
}

/// The reader's side.
impl Rings {
    pub(in crate::link::shm) fn publish_pull_sources(&self, word: u64) {
        self.control(self.ours, PULL_SOURCES).store(word, Ordering::Relaxed);
    }

    /// Tells the writer how long our latest pull through the kernel took for each [`RING_CHUNK`] of its `len` bytes.
    pub(in crate::link::shm) fn publish_pull_time(&self, time: Duration, len: usize) {
        let nanoseconds = time.as_nanos() as u64 * RING_CHUNK as u64 / len.max(1) as u64;
        self.control(self.ours, PULL_TIME).store(nanoseconds, Ordering::Relaxed);
    }

    /// The next record, which stays the next.
    pub(in crate::link::shm) fn peek(&self) -> Result<(Header, Span<'_>), Garbled> {
        let (header, start) = (self.next_header(), self.offset(self.tail) + 8);
        if start + header.len() > self.size() {
            return Err(Garbled);
        }
        // SAFETY: the body lies inside the ring.
        Ok((header, unsafe { Span::from_raw(self.inbound.add(start), header.len()) }))
    }

    /// Whether the next record still has this header, after all that we have copied.
    pub(in crate::link::shm) fn is_still_next(&self, header: Header) -> bool {
        fence(Ordering::SeqCst);
        self.next_header() == header
    }

    /// Makes the ring look empty until its writer has stored the next record's header again. Returns false if that is no
    /// longer `header`.
    pub(in crate::link::shm) fn hand_back(&self, header: Header) -> bool {
        self.next_word().compare_exchange(header.0.to_le(), 0, Ordering::Relaxed, Ordering::Relaxed).is_ok()
    }

    /// Passes over the record that `peek` gave, and tells the writer.
    pub(in crate::link::shm) fn skip(&mut self, header: Header) {
        self.tail = after(self.tail, header.len());
        self.free_all_read();
    }
}
