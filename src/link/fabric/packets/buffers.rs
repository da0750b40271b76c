//! The memory of packets, and the record of which operation has each buffer.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::format::ChannelId;
use crate::link::fabric::raw::{
    Code, CompletionQueue, Domain, FiAddr, FiEndpoint, FiMr, FiResult, Local, OpContext, Rights,
};
use crate::memory::{Gpu, Memory, Piece};
use crate::os::mapping::Mapping;

/// Free buffers that keep their memory while the link sleeps. More hold idle memory, and fewer make a burst map it again.
const KEPT: usize = 32;
/// Receives that should be waiting for a packet to begin. More cost memory, and fewer let stalled peers delay the others.
const IDLE_RECEIVES: usize = 4;
/// The most receives that are posted beyond one for each connection, and that keep their pages. More cost memory, and
/// fewer cost page faults.
pub(crate) const MAX_RECEIVES: usize = 128;

/// A buffer that its holder may fill. It goes back by [`Buffers::release`] or [`Buffers::send`].
pub(crate) struct PacketBuffer(u32);

/// The channel that sent a packet, and how many packets it injected just before that one.
#[derive(Clone, Copy)]
pub(crate) struct SendTag(pub(crate) ChannelId, pub(crate) u32);

/// A finished operation.
pub(crate) enum Done {
    /// With the packet's length. A failed receive has none: it fails with its connection, which is reported by itself.
    /// The buffer goes back by [`Buffers::repost`].
    Received(PacketBuffer, usize),
    Sent(SendTag, FiResult),
    /// The operation with this label used no buffer, and so is part of an RMA.
    Other(u32, FiResult),
}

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
    is_surplus: bool,
}

/// Buffers of one size, with the queue that they are received on and the queue that reports them.
pub(crate) struct Buffers {
    // The receiver closes first, so that the provider is done with the entries.
    pub(crate) receiver: FiEndpoint,
    pub(crate) completions: CompletionQueue,
    entries: Vec<BufferEntry>,
    pub(crate) domain: Domain,
    size: usize,
    /// The last was used most recently, so it is the likeliest to be in the cache.
    free: Vec<u32>,
    /// Entries with no memory.
    unmapped: Vec<u32>,
    receives: Vec<u32>,
    /// The most that have had receives [reserved](Self::reserve_receives).
    connections: usize,
    /// Receive buffers that the provider had no room for.
    unposted: Vec<PacketBuffer>,
    posted: u64,
    /// The latest receive, in the order of posting, that has finished.
    latest_finished: u64,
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
            unmapped: Vec::new(),
            receives: Vec::new(),
            connections: 0,
            unposted: Vec::new(),
            posted: 0,
            latest_finished: 0,
        };
        for _ in 0..receives.min(buffers.domain.info.max_receives) {
            buffers.add_receive()?;
        }
        Ok(buffers)
    }

    /// Registers memory for use with this link's endpoints.
    ///
    /// # Safety
    /// The range must stay mapped until the registration is dropped.
    pub(crate) unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        rights: Rights,
        gpu: Option<Gpu>,
    ) -> FiResult<FiMr> {
        // SAFETY: the caller's promise.
        let mut registration = unsafe { self.domain.register(start, len, rights, gpu) }?;
        if self.domain.binds_registrations() {
            self.receiver.bind(&mut registration)?;
        }
        Ok(registration)
    }

    #[inline]
    pub(super) fn take(&mut self) -> FiResult<PacketBuffer> {
        self.free.pop().map_or_else(|| self.allocate(), |index| Ok(PacketBuffer(index)))
    }

    #[cold]
    fn allocate(&mut self) -> FiResult<PacketBuffer> {
        let mapping = Mapping::private(self.size).map_err(|error| Code(error.raw_os_error()))?;
        // A fork could otherwise leave the adapter with the child's copy. cxi pins even what we do not register.
        mapping.keep_from_children();
        let register = || {
            // SAFETY: `BufferPages` drops the registration before the mapping.
            unsafe { self.register(mapping.start().as_ptr(), self.size, Rights::Packets, None) }
        };
        let registration = self.domain.registers_buffers().then(register).transpose()?;
        let index = self.unmapped.pop().unwrap_or_else(|| {
            let index = self.entries.len() as u32;
            let (context, used) = (OpContext::new(index), BufferUse::Ours);
            self.entries.push(BufferEntry { context, used, pages: None, tail: None, is_surplus: false });
            self.free.reserve(self.entries.len());
            index
        });
        self.entries[index as usize].pages = Some(BufferPages { registration, mapping });
        Ok(PacketBuffer(index))
    }

    pub(super) fn release(&mut self, buffer: PacketBuffer) {
        self.free.push(buffer.0);
    }

    /// Gives back the memory that a burst took, and prepares the queue's descriptor. Returns whether there is work first.
    pub(crate) fn arm(&mut self) -> bool {
        for index in self.free.drain(..self.free.len().saturating_sub(KEPT)) {
            self.entries[index as usize].pages = None;
            self.unmapped.push(index);
        }
        let has_completions = self.completions.descriptor.is_some() && self.completions.arm().is_err();
        // Arming makes progress, so it may have begun more packets.
        self.replenish() || has_completions
    }

    fn local(&self, index: u32, len: usize) -> Local<'_> {
        let entry = &self.entries[index as usize];
        let BufferPages { registration, mapping } = entry.pages.as_ref().expect("a buffer in use has memory");
        assert!(len <= self.size);
        Local { start: mapping.start().as_ptr(), len, registration: registration.as_ref(), context: &entry.context }
    }

    pub(crate) fn bytes(&mut self, buffer: &PacketBuffer) -> &mut [u8] {
        // SAFETY: the pages are mapped, and while a `PacketBuffer` exists no operation has them.
        unsafe { std::slice::from_raw_parts_mut(self.local(buffer.0, self.size).start, self.size) }
    }

    /// Sends the first `len` bytes and then `tail`. A failure gives the buffer back.
    #[inline]
    pub(super) fn send(
        &mut self,
        buffer: PacketBuffer,
        len: usize,
        tail: Option<Piece<'_>>,
        (endpoint, peer): (&FiEndpoint, FiAddr),
        tag: SendTag,
    ) -> Result<(), (PacketBuffer, Code)> {
        assert!(tail.as_ref().is_none_or(|tail| !tail.memory().is_program_memory()));
        let (local, rest) = (self.local(buffer.0, len), tail.as_ref().map(|tail| (tail.start(), tail.len())));
        // SAFETY: the entry is left alone until its completion, and every endpoint closes before the entries go. It keeps
        // the tail's memory, which is not borrowed and so lasts until it is dropped.
        if let Err(code) = unsafe { endpoint.send(local, rest, peer) } {
            return Err((buffer, code));
        }
        let entry = &mut self.entries[buffer.0 as usize];
        entry.used = BufferUse::Sending(tag);
        entry.tail = tail.map(|tail| Arc::clone(tail.memory()));
        Ok(())
    }

    /// Posts a receive buffer again, once its packet of `len` bytes has been read.
    #[inline]
    pub(crate) fn repost(&mut self, buffer: PacketBuffer, len: usize) {
        let entry = &self.entries[buffer.0 as usize];
        if let (true, Some(BufferPages { registration: None, mapping })) = (entry.is_surplus && len > 0, &entry.pages) {
            mapping.free_private_pages(1..len);
        }
        self.post(buffer);
    }

    #[inline]
    fn post(&mut self, buffer: PacketBuffer) {
        self.bytes(&buffer)[..8].fill(0);
        // SAFETY: the entry is left alone until its completion, and the receiver closes before the entries go.
        if unsafe { self.receiver.receive(self.local(buffer.0, self.size)) }.is_err() {
            return self.unposted.push(buffer);
        }
        self.posted += 1;
        self.entries[buffer.0 as usize].used = BufferUse::Receiving(self.posted);
    }

    /// Posts a receive for each of `count` connections and one more, as far as memory allows. A peer that stalls in the
    /// middle of a packet holds one, and if that is before the first word then nothing shows it.
    pub(crate) fn reserve_receives(&mut self, count: usize) {
        self.connections = self.connections.max(count);
        self.grow_to(count + 1);
    }

    /// Posts more receives until there are `count`, as far as memory allows.
    pub(crate) fn grow_to(&mut self, count: usize) {
        let _ = (self.receives.len()..count).try_for_each(|_| self.add_receive());
    }

    pub(crate) fn most_receives(&self) -> usize {
        self.receives.len().max(self.connections + MAX_RECEIVES.min(self.domain.info.max_receives))
    }

    fn add_receive(&mut self) -> FiResult {
        let buffer = self.take()?;
        self.entries[buffer.0 as usize].is_surplus = self.receives.len() >= MAX_RECEIVES;
        self.receives.push(buffer.0);
        self.post(buffer);
        Ok(())
    }

    /// Makes up for receives that stalled peers have half filled. Returns whether it posted any.
    pub(super) fn replenish(&mut self) -> bool {
        let before = self.posted;
        for buffer in std::mem::take(&mut self.unposted) {
            self.post(buffer);
        }
        let idle = self.receives.iter().filter(|&&index| self.is_idle(index)).take(IDLE_RECEIVES).count();
        let room = self.most_receives().saturating_sub(self.receives.len());
        // Without memory for more, those that we have must do.
        let _ = (0..room.min(IDLE_RECEIVES - idle)).try_for_each(|_| self.add_receive());
        self.posted != before
    }

    /// Replaces the receives that a connection had begun to fill when it closed, and that will never be reported. An
    /// adapter takes its time to fail those, and the closing erases any failure that has not been read.
    pub(crate) fn replace_lost_receives(&mut self, closed: ChannelId) {
        self.completions.save();
        let count = self.receives.len();
        for index in std::mem::take(&mut self.receives) {
            let is_lost = matches!(self.entries[index as usize].used, BufferUse::Receiving(_))
                && self.addressee(index) == closed
                && self.completions.saved_labels().all(|label| label != index);
            if is_lost {
                // A peer can put that id in a packet on another connection, whose receive is still under way. So the
                // entry is never used again.
                let entry = &mut self.entries[index as usize];
                (entry.used, entry.pages) = (BufferUse::Ours, None);
            } else {
                self.receives.push(index);
            }
        }
        self.grow_to(count);
    }

    /// Whether a receive still waits for a packet to begin. It does not once a later one has finished.
    fn is_idle(&self, index: u32) -> bool {
        matches!(self.entries[index as usize].used, BufferUse::Receiving(order) if order > self.latest_finished)
            && self.addressee(index) == ChannelId::NONE
    }

    /// The channel that a posted receive's packet is for, or none if the packet has not begun.
    fn addressee(&self, index: u32) -> ChannelId {
        // SAFETY: the word is mapped and aligned. It is volatile because an adapter may be writing it.
        ChannelId(u64::from_le(unsafe { self.local(index, 8).start.cast::<u64>().read_volatile() }))
    }

    /// Takes the operation at this position of the completion queue's latest batch.
    #[inline]
    pub(crate) fn done(&mut self, position: usize) -> Option<Done> {
        let (label, outcome) = self.completions.get(position)?;
        let Some(entry) = self.entries.get_mut(label as usize) else {
            return Some(Done::Other(label, outcome.map(drop)));
        };
        match std::mem::replace(&mut entry.used, BufferUse::Ours) {
            BufferUse::Ours => None,
            BufferUse::Receiving(order) => {
                self.latest_finished = self.latest_finished.max(order);
                Some(Done::Received(PacketBuffer(label), outcome.map_or(0, |len| len.min(self.size))))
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
        // A bound registration would hold the receiver open while the memory of other buffers was unmapped.
        if self.domain.binds_registrations() {
            self.entries
                .iter_mut()
                .filter_map(|entry| entry.pages.as_mut())
                .for_each(|pages| pages.registration = None);
        }
    }
}
