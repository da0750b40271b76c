//! What both kinds of link do alike: poll the completion queue, retry what was refused, and prepare to sleep.

use std::time::Duration;

use super::packets::{Channels, Done};
use super::quirks::NativeMode;
use super::raw::Code;
use super::rma::NativeRma;
use crate::error::Error;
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
    /// Why a queue is beyond use, if one is.
    pub(super) failure: Option<Error>,
}

impl DataPath {
    pub(super) fn new(channels: Channels, native: Option<NativeMode>) -> Self {
        let rma = NativeRma::new(native, &channels.buffers.domain.info);
        Self { channels, rma, packets_read: 0, failure: None }
    }

    /// See [`Link::poll`](crate::link::Link::poll).
    #[inline]
    pub(super) fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let has_unblocked = self.channels.before_poll(sink);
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
        if self.failure.is_none() {
            sink.failed(self.failure.insert(code.during(action)).clone());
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
        self.channels.on_tick(sink) | self.retry(sink)
    }

    /// The shared part of [`Link::arm`](crate::link::Link::arm). The caller must limit the sleep if the queue has no
    /// descriptor, or if the link [needs a retry](Self::needs_retry).
    pub(super) fn arm(&mut self) -> Sleep {
        self.channels.flush_all();
        let has_work = self.channels.buffers.arm() || self.channels.has_reports();
        match () {
            _ if self.failure.is_some() => Sleep::UntilSignalled,
            _ if has_work => Sleep::Busy,
            _ if self.channels.holding() == 0 && !self.channels.has_starved() => Sleep::UntilSignalled,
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

        fn push_all(&mut self) -> bool {
            self.data.channels.flush_all();
            true
        }

        fn holding(&self) -> usize {
            self.data.channels.holding()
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
