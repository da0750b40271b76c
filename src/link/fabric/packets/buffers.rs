//! The memory of packets, and the record of which operation has each buffer.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::format::ChannelId;
use crate::link::fabric::raw::{
    Code, Completion, CompletionQueue, Domain, FiAddr, FiEndpoint, FiMr, FiResult, Local, OpContext, Rights,
};
use crate::memory::{Memory, Piece};
use crate::os::mapping::Mapping;

/// Free buffers that keep their memory while the link rests.
const KEPT: usize = 32;
/// Receives that should be waiting for a packet to begin.
const SPARE_RECEIVES: usize = 4;
/// The most receives that are posted, beyond one for each connection.
pub(crate) const MAX_RECEIVES: usize = 128;

/// A buffer that its holder may fill. It goes back by [`Buffers::release`] or [`Buffers::send`].
#[derive(Debug)]
pub(crate) struct PacketBuffer(u32);

/// Whose a packet is, and how many that channel injected just before it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct SendTag(pub(crate) ChannelId, pub(crate) u32);

/// A finished operation.
pub(crate) enum Done {
    /// The buffer goes back by [`Buffers::post`].
    Received(PacketBuffer, FiResult<usize>),
    Sent(SendTag, FiResult),
    /// The operation with this label was not one of ours.
    Other(u32, FiResult),
}

#[derive(Clone, Copy, PartialEq)]
enum BufferUse {
    Ours,
    /// With the count of receives posted before it.
    Receiving(u64),
    Sending(SendTag),
}

struct BufferPages {
    registration: Option<FiMr>,
    mapping: Mapping,
}

struct BufferEntry {
    context: Box<OpContext>,
    pages: Option<BufferPages>,
    used: BufferUse,
    /// The region that the rest of the packet being sent is in.
    tail: Option<Arc<Memory>>,
    /// It is a receive beyond [`MAX_RECEIVES`]. Packets use all receives in turn, so these keep only their first page.
    is_spare: bool,
}

/// Buffers of one size, with the queue that they are received on and the queue that reports them.
pub(crate) struct Buffers {
    // The receiver closes first, so that the provider is done with the slots.
    receiver: FiEndpoint,
    completions: CompletionQueue,
    entries: Vec<BufferEntry>,
    domain: Domain,
    size: usize,
    /// The last was used most recently, so it is the likeliest to be in the cache.
    free: Vec<u32>,
    /// Slots with no memory.
    bare: Vec<u32>,
    receives: Vec<u32>,
    /// The most that have been [provided for](Self::provide_for).
    connections: usize,
    /// Receive buffers that the provider had no room for.
    unposted: Vec<PacketBuffer>,
    posted: u64,
    /// The latest receive, in the order of posting, that has finished.
    overtaker: u64,
}

impl Buffers {
    pub(crate) fn new(
        domain: Domain,
        completions: CompletionQueue,
        receiver: FiEndpoint,
        size: usize,
        receives: usize,
    ) -> FiResult<Self> {
        let mut buffers = Self {
            receiver,
            completions,
            entries: Vec::new(),
            domain,
            size,
            free: Vec::new(),
            bare: Vec::new(),
            receives: Vec::new(),
            connections: 0,
            unposted: Vec::new(),
            posted: 0,
            overtaker: 0,
        };
        for _ in 0..receives.min(buffers.domain.info().max_receives()) {
            buffers.add_receive()?;
        }
        Ok(buffers)
    }

    pub(crate) fn domain(&self) -> &Domain {
        &self.domain
    }

    pub(crate) fn receiver(&self) -> &FiEndpoint {
        &self.receiver
    }

    pub(crate) fn completions(&self) -> &CompletionQueue {
        &self.completions
    }

    #[inline(always)]
    pub(crate) fn take(&mut self) -> FiResult<PacketBuffer> {
        self.free.pop().map_or_else(|| self.allocate(), |index| Ok(PacketBuffer(index)))
    }

    #[cold]
    fn allocate(&mut self) -> FiResult<PacketBuffer> {
        let mapping = Mapping::private(self.size).map_err(|error| Code(error.raw_os_error()))?;
        let register = || {
            // A fork could otherwise leave the adapter with the child's copy.
            mapping.keep_from_children();
            // SAFETY: `BufferPages` drops the registration before the mapping.
            unsafe {
                self.domain.register((mapping.start().as_ptr(), self.size), Rights::Packets, None, &self.receiver)
            }
        };
        let registration = self.domain.registers_buffers().then(register).transpose()?;
        let index = self.bare.pop().unwrap_or_else(|| {
            let index = self.entries.len() as u32;
            self.entries.push(BufferEntry {
                context: OpContext::new(index),
                pages: None,
                used: BufferUse::Ours,
                tail: None,
                is_spare: false,
            });
            self.free.reserve(self.entries.len());
            index
        });
        self.entries[index as usize].pages = Some(BufferPages { registration, mapping });
        Ok(PacketBuffer(index))
    }

    #[inline(always)]
    pub(crate) fn release(&mut self, buffer: PacketBuffer) {
        self.free.push(buffer.0);
    }

    /// Gives back the memory that a burst took.
    pub(crate) fn trim(&mut self) {
        for index in self.free.drain(..self.free.len().saturating_sub(KEPT)) {
            self.entries[index as usize].pages = None;
            self.bare.push(index);
        }
    }

    #[inline(always)]
    fn local(&self, index: u32, len: usize) -> Local<'_> {
        let entry = &self.entries[index as usize];
        let pages = entry.pages.as_ref().expect("a buffer in use has memory");
        assert!(len <= self.size);
        Local {
            start: pages.mapping.start().as_ptr(),
            len,
            registration: pages.registration.as_ref(),
            context: &entry.context,
        }
    }

    #[inline(always)]
    pub(crate) fn bytes(&mut self, buffer: &PacketBuffer) -> &mut [u8] {
        // SAFETY: the pages are mapped, and while a `PacketBuffer` exists no operation has them.
        unsafe { std::slice::from_raw_parts_mut(self.local(buffer.0, self.size).start, self.size) }
    }

    /// Sends the first `len` bytes and then `tail`. A failure gives the buffer back.
    #[inline]
    pub(crate) fn send(
        &mut self,
        buffer: PacketBuffer,
        len: usize,
        tail: Option<Piece<'_>>,
        (endpoint, peer): (&FiEndpoint, FiAddr),
        tag: SendTag,
    ) -> Result<(), (PacketBuffer, Code)> {
        let local = self.local(buffer.0, len);
        // SAFETY: the slot is left alone until its completion, and every endpoint closes before the slots go. It keeps
        // the tail's memory, which is not borrowed and so lasts until it is dropped.
        let outcome = unsafe {
            match tail {
                None => endpoint.send(local, peer),
                Some(tail) => {
                    assert!(!tail.memory().is_borrowed());
                    endpoint.send_joined(local, (tail.start(), tail.len()), peer)
                }
            }
        };
        if let Err(code) = outcome {
            return Err((buffer, code));
        }
        let entry = &mut self.entries[buffer.0 as usize];
        (entry.used, entry.tail) = (BufferUse::Sending(tag), tail.map(|tail| Arc::clone(tail.memory())));
        Ok(())
    }

    /// A packet of `len` bytes has been read from a receive buffer.
    #[inline]
    pub(crate) fn forget_packet(&mut self, buffer: &PacketBuffer, len: usize) {
        if let BufferEntry { is_spare: true, pages: Some(BufferPages { registration: None, mapping }), .. } =
            &self.entries[buffer.0 as usize]
        {
            mapping.free_private_pages(1..len);
        }
    }

    /// Posts a receive buffer again.
    #[inline]
    pub(crate) fn post(&mut self, buffer: PacketBuffer) {
        self.bytes(&buffer)[..8].fill(0);
        // SAFETY: the slot is left alone until its completion, and the receiver closes before the slots go.
        if unsafe { self.receiver.receive(self.local(buffer.0, self.size)) }.is_err() {
            return self.unposted.push(buffer);
        }
        self.posted += 1;
        self.entries[buffer.0 as usize].used = BufferUse::Receiving(self.posted);
    }

    /// Posts a receive for each of `count` connections and one more, as far as memory allows. A peer that stalls in the
    /// middle of a packet holds one, and if that is before the first word then nothing shows it.
    pub(crate) fn provide_for(&mut self, count: usize) {
        self.connections = self.connections.max(count);
        self.grow_to(count + 1);
    }

    /// Posts more receives until there are `count`, as far as memory allows.
    pub(crate) fn grow_to(&mut self, count: usize) {
        let _ = (self.receives.len()..count).try_for_each(|_| self.add_receive());
    }

    pub(crate) fn most_receives(&self) -> usize {
        self.receives.len().max(self.connections + MAX_RECEIVES.min(self.domain.info().max_receives()))
    }

    /// See [`CompletionQueue::make_room`].
    pub(crate) fn make_room(&mut self) -> FiResult {
        self.completions.make_room(&self.domain)
    }

    /// Takes the completions that have come. They are then read before any other, whatever is closed meanwhile.
    pub(crate) fn save_completions(&mut self) {
        self.completions.save();
    }

    fn add_receive(&mut self) -> FiResult {
        let buffer = self.take()?;
        self.entries[buffer.0 as usize].is_spare = self.receives.len() >= MAX_RECEIVES;
        self.receives.push(buffer.0);
        self.post(buffer);
        Ok(())
    }

    /// Makes up for receives that stalled peers have half filled. Returns whether it posted any.
    pub(crate) fn replenish(&mut self) -> bool {
        let before = self.posted;
        for buffer in std::mem::take(&mut self.unposted) {
            self.post(buffer);
        }
        let spare = self.receives.iter().filter(|&&index| self.is_spare(index)).take(SPARE_RECEIVES).count();
        let room = self.most_receives().saturating_sub(self.receives.len());
        // Without memory for more, those that we have must do.
        let _ = (0..room.min(SPARE_RECEIVES - spare)).try_for_each(|_| self.add_receive());
        self.posted != before
    }

    /// A receive is taken once a later one has finished, or once a packet's first word, never zero, is in it.
    fn is_spare(&self, index: u32) -> bool {
        matches!(self.entries[index as usize].used, BufferUse::Receiving(order) if order > self.overtaker)
            // SAFETY: the word is mapped and aligned. It is volatile because an adapter may be writing it.
            && unsafe { self.local(index, 8).start.cast::<u64>().read_volatile() } == 0
    }

    /// Makes progress, and returns how many operations [`done`](Self::done) must now be asked about.
    #[inline(always)]
    pub(crate) fn read(&mut self) -> FiResult<usize> {
        self.completions.read()
    }

    #[inline(always)]
    pub(crate) fn done(&mut self, position: usize) -> Option<Done> {
        let Completion(label, outcome) = self.completions.get(position)?;
        let Some(entry) = self.entries.get_mut(label as usize) else {
            return Some(Done::Other(label, outcome.map(drop)));
        };
        match std::mem::replace(&mut entry.used, BufferUse::Ours) {
            BufferUse::Ours => None,
            BufferUse::Receiving(order) => {
                self.overtaker = self.overtaker.max(order);
                Some(Done::Received(PacketBuffer(label), outcome.map(|len| len.min(self.size))))
            }
            BufferUse::Sending(tag) => {
                entry.tail = None;
                self.free.push(label);
                Some(Done::Sent(tag, outcome.map(drop)))
            }
        }
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        // These would hold the receiver open while their neighbours' memory was unmapped.
        if self.domain.binds_registrations() {
            self.entries
                .iter_mut()
                .filter_map(|entry| entry.pages.as_mut())
                .for_each(|pages| pages.registration = None);
        }
    }
}
