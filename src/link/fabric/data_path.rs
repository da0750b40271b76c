//! What both kinds of link do alike: poll the completion queue, retry what was refused, and prepare to sleep.

use std::time::Duration;

use super::packets::buffers::Done;
use super::packets::channels::Channels;
use super::quirks::provider::NativeMode;
use super::raw::Code;
use super::rma::regions::NativeRma;
use crate::link::{Sink, Sleep};

/// How soon what the provider refused is offered again. Sooner costs CPU beside a stalled peer, and later adds latency.
pub(super) const RETRY: Duration = Duration::from_millis(1);

/// A link's packets and native RMA, which share one completion queue.
pub(super) struct DataPath {
    // The endpoints close before the memory of the RMAs goes.
    pub(super) channels: Channels,
    pub(super) rma: NativeRma,
    /// The count since the latest [`drain`](Self::drain) began.
    packets_read: usize,
    has_failed: bool,
}

impl DataPath {
    pub(super) fn new(channels: Channels, native: Option<NativeMode>) -> Self {
        Self { channels, rma: NativeRma::new(native), packets_read: 0, has_failed: false }
    }

    /// See [`Link::poll`](crate::link::Link::poll).
    #[inline]
    pub(super) fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        if self.channels.has_refused {
            self.channels.flush_all();
        }
        let has_unblocked = !self.channels.unblocked.is_empty() && self.channels.report_unblocked(sink);
        self.read(sink) || has_unblocked
    }

    /// Reports one batch of completions. Returns whether there were any.
    #[inline]
    pub(super) fn read(&mut self, sink: &mut dyn Sink) -> bool {
        let count = match self.channels.buffers.completions.read() {
            Ok(count) => count,
            Err(code) => return self.fail_link(code, "read the completion queue", sink),
        };
        for position in 0..count {
            match self.channels.buffers.done(position) {
                Some(Done::Received(buffer, len)) => {
                    self.channels.unpack(&buffer, len, sink);
                    self.channels.buffers.repost(buffer, len);
                    self.packets_read += 1;
                }
                Some(Done::Sent(tag, outcome)) => self.channels.sent(tag, outcome, sink),
                Some(Done::Other(label, outcome)) => {
                    self.rma.transfers.finished(label, outcome, &mut self.channels, sink);
                    if !self.channels.to_retry.is_empty() {
                        self.retry(sink);
                    }
                }
                None => {}
            }
        }
        count > 0
    }

    /// Reports that a queue is beyond use, unless the link has failed before. Returns false, as a read that found nothing.
    #[cold]
    pub(super) fn fail_link(&mut self, code: Code, action: &str, sink: &mut dyn Sink) -> bool {
        if !std::mem::replace(&mut self.has_failed, true) {
            sink.failed(code.during(action));
        }
        false
    }

    /// Reports at least every packet that the provider has finished. Returns whether the queue was then empty.
    pub(super) fn drain(&mut self, sink: &mut dyn Sink) -> bool {
        self.channels.buffers.completions.save();
        self.packets_read = 0;
        while self.packets_read < 2 * self.channels.buffers.most_receives() {
            // One empty read may only have begun a packet.
            if !self.read(sink) && !self.read(sink) {
                return true;
            }
        }
        false
    }

    pub(super) fn needs_retry(&self) -> bool {
        !self.channels.to_retry.is_empty() || self.rma.transfers.has_postponed_checks()
    }

    /// Tries again the datagrams and RMAs that the provider refused. Returns whether anything happened.
    pub(super) fn retry(&mut self, sink: &mut dyn Sink) -> bool {
        let mut any = self.rma.transfers.retry_checks(&mut self.channels, sink);
        for id in self.channels.to_retry.drain(..) {
            let channel = self.channels.table.get_mut(id.index());
            any |= channel.is_some_and(|channel| channel.id == id && channel.unblock(sink));
        }
        any
    }

    /// The shared part of [`Link::on_tick`](crate::link::Link::on_tick).
    pub(super) fn on_tick(&mut self, sink: &mut dyn Sink) -> bool {
        let channels = &mut self.channels;
        channels.flush_all();
        channels.buffers.replenish();
        if !channels.budget.is_full() {
            channels.unblocked.extend(channels.starved.drain(..));
        }
        channels.report_unblocked(sink) | self.retry(sink)
    }

    /// The shared part of [`Link::arm`](crate::link::Link::arm). The caller must limit the sleep if the queue has no
    /// descriptor, or if the link [needs a retry](Self::needs_retry).
    pub(super) fn arm(&mut self) -> Sleep {
        let channels = &mut self.channels;
        channels.flush_all();
        channels.buffers.trim();
        let completions = &channels.buffers.completions;
        let has_completions = completions.descriptor.is_some() && completions.arm().is_err();
        // Arming makes progress, so it may have begun more packets.
        let has_posted = channels.buffers.replenish();
        let has_reports = has_completions || !channels.unblocked.is_empty() || !channels.broken.is_empty();
        match () {
            _ if self.has_failed => Sleep::UntilSignalled,
            _ if has_posted || has_reports => Sleep::Busy,
            _ if channels.held.is_empty() && channels.starved.is_empty() => Sleep::UntilSignalled,
            _ => Sleep::For(RETRY),
        }
    }
}

/// The methods of [`Link`](crate::link::Link) that are the same for both links, whose [`DataPath`] is in `self.data`.
macro_rules! shared_link_methods {
    () => {
        #[inline]
        fn send(&mut self, channel: Channel, header: Header, body: &[Span<'_>]) -> bool {
            self.data.channels.send(channel.index(), header, body)
        }

        fn push(&mut self, channel: Channel) {
            self.data.channels.push(channel.index());
        }

        fn flush(&mut self) -> bool {
            self.data.channels.flush_all();
            true
        }

        fn holding(&self) -> usize {
            self.data.channels.held.len()
        }

        fn needs_shared_pages(&self) -> bool {
            self.data.rma.needs_shared_pages()
        }

        fn grant(&mut self, channel: Channel, memory: &Memory) -> Option<Grant> {
            self.data.rma.grant(&self.data.channels, channel.index(), memory)
        }

        fn can_transfer(&self, memory: &Memory) -> bool {
            self.data.rma.can_transfer(memory)
        }
    };
}
pub(super) use shared_link_methods;
