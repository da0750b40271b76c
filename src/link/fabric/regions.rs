//! One-sided RMA: the regions that the adapter knows, and the reads and writes that it has under way.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;

use slab::Slab;

use super::buffers::Buffers;
use super::packet::Id;
use super::raw::{Code, Context, Local, Outcome, Registration, Remote};
use super::streams::{Extras, RETRY, State, Stream, Streams, cause_of};
use crate::error::{Error, Result, RmaFault};
use crate::link::{Grant, Moved, Rest, Sink, Transfer};
use crate::memory::Memory;

/// Marks a context's label as a transfer's, and not a packet buffer's.
const LABEL: u32 = 1 << 31;
/// The longest single transfer. Longer ones go in parts, so that a slow link still shows progress.
const MAX_TRANSFER: usize = 16 << 20;

struct Region {
    // The registration closes while the memory is still there.
    registration: Registration,
    memory: Arc<Memory>,
}

struct Started {
    channel: Id,
    tag: u32,
    /// None once its connection is closed, and only the completion is still to come.
    region: Option<Arc<Region>>,
}

/// A link's regions and transfers. It must outlive the link's endpoints.
#[derive(Default)]
pub(super) struct Regions {
    /// By [`Memory::key`].
    exposed: HashMap<u64, Arc<Region>>,
    started: Slab<Started>,
    /// One for each place that `started` has ever had. The boxes keep them still as the list grows.
    #[allow(clippy::vec_box)]
    contexts: Vec<Box<Context>>,
    /// Channels whose transfer the provider had no room for.
    refused: Vec<Id>,
}

impl Regions {
    pub(super) fn expose(&mut self, memory: &Arc<Memory>, buffers: &Buffers) -> Result<()> {
        if memory.len() == 0 {
            return Ok(());
        }
        // SAFETY: the region holds allocated memory alive, and borrowed memory is concealed before its owner has it back.
        let registered =
            unsafe { buffers.domain().register(memory.start(), memory.len(), memory.access(), buffers.receiver()) };
        let action = || format!("register {} bytes with the adapter", memory.len());
        let registration = registered.map_err(|code| match code {
            Code(libc::ENOMEM) => Error::Exhausted {
                action: action(),
                reason: "too much is pinned: raise RLIMIT_MEMLOCK (ulimit -l)".into(),
            },
            code => code.during(action()),
        })?;
        self.exposed.insert(memory.key(), Arc::new(Region { registration, memory: memory.clone() }));
        Ok(())
    }

    /// Closes a region. If transfers are using it, it closes once their channels, which this returns, are cancelled.
    pub(super) fn conceal_or_name_users(&mut self, memory: &Memory) -> Vec<Id> {
        if self.exposed.remove(&memory.key()).is_none_or(|region| Arc::strong_count(&region) == 1) {
            return Vec::new();
        }
        let uses =
            |started: &&Started| started.region.as_ref().is_some_and(|region| region.memory.key() == memory.key());
        self.started.iter().map(|(_, started)| started).filter(uses).map(|started| started.channel).collect()
    }

    /// Notes that a channel's endpoint is closed, so that its transfers touch no memory.
    pub(super) fn cancel(&mut self, channel: Id) {
        for (_, started) in self.started.iter_mut().filter(|(_, started)| started.channel == channel) {
            started.region = None;
        }
    }

    pub(super) fn grant(&self, memory: &Memory) -> Option<Grant> {
        let registration = &self.exposed.get(&memory.key())?.registration;
        Some(Grant { words: [registration.base(), registration.key(), 0, 0], read_only: false, fetches: false })
    }

    pub(super) fn transfer(&mut self, streams: &mut Streams, index: usize, transfer: Transfer<'_>) -> Moved {
        let len = transfer.len.min(MAX_TRANSFER).min(streams.buffers.domain().info().max_size());
        let (Some(region), Some(start), 1..) =
            (self.exposed.get(&transfer.local.key()), transfer.local.at(transfer.local_offset, len), len)
        else {
            return Moved::Unsupported;
        };
        let flushed = streams.flush(index);
        let stream = &mut streams.table[index];
        let (State::Up, Some((endpoint, _)), true) = (&stream.state, &stream.route, flushed) else {
            stream.blocked = true;
            return Moved::Later;
        };
        let place = self.started.vacant_key();
        if place == self.contexts.len() {
            self.contexts.push(Context::new(LABEL | place as u32));
        }
        let local = Local { start, len, registration: Some(&region.registration), context: &self.contexts[place] };
        let remote = Remote { address: transfer.words[0].wrapping_add(transfer.remote_offset), key: transfer.words[1] };
        let channel = stream.id;
        // SAFETY: `started` holds the region until the completion or the endpoint's closing, and contexts are never freed.
        match unsafe { endpoint.transfer(transfer.direction, local, remote) } {
            Ok(()) => {
                self.started.insert(Started { channel, tag: transfer.tag, region: Some(region.clone()) });
                return Moved::Started(len);
            }
            Err(Code::AGAIN) => {
                stream.blocked = true;
                if !self.refused.contains(&channel) {
                    self.refused.push(channel);
                }
            }
            Err(code) => streams.fail(channel, cause_of(code, "start an RMA")),
        }
        Moved::Later
    }

    /// Lets the channels that were refused try again.
    pub(super) fn tend(&mut self, table: &mut Slab<Stream>, sink: &mut dyn Sink) -> bool {
        let mut any = false;
        for id in self.refused.drain(..) {
            any |= table.get_mut(id.index() as usize).is_some_and(|stream| stream.unblock(sink));
        }
        any
    }

    pub(super) fn arm(&self) -> Rest {
        if self.refused.is_empty() { Rest::UntilSignalled } else { Rest::For(RETRY) }
    }
}

impl Extras for Regions {
    fn finished(&mut self, label: u32, outcome: Outcome, streams: &mut Streams, sink: &mut dyn Sink) {
        let Some(Started { channel, tag, .. }) = self.started.try_remove((label & !LABEL) as usize) else { return };
        if let Some(stream) = streams.find(channel).filter(|stream| stream.state != State::Ended) {
            sink.transferred(stream.token, tag, outcome.map_err(|_| RmaFault::Transfer));
        }
        // An adapter takes no more work on a connection where any has failed.
        if let Err(code) = outcome {
            streams.fail(channel, cause_of(code, "finish an RMA"));
        }
        self.tend(&mut streams.table, sink);
    }
}
