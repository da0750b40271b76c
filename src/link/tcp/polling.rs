//! Finding the sockets that are ready, and serving each in its turn.

use std::collections::VecDeque;
use std::time::Instant;

use super::stream::Stream;
use super::{Entry, Tcp, listener, traits_towards};
use crate::host;
use crate::link::{Cause, Channel, Sink};
use crate::origin::Origin;

/// What one poll reads from all the sockets, and from one.
const POLL_BYTES: usize = 1 << 20;
const TURN_BYTES: usize = 512 << 10;
/// What a system call counts for in those, on top of its bytes.
const CALL_COST: usize = 16 << 10;
/// After this many arrivals in a row on one socket it is read without asking whether it is ready, and the others are
/// looked at only once in this many polls.
const STREAK: u32 = 8;
/// What is read of the open channels ahead of a newcomer, at most.
const DRAIN_BYTES: usize = 8 * POLL_BYTES;
/// The clients that one poll accepts.
const ACCEPTS: usize = 64;

#[derive(Default)]
pub(super) struct Polling {
    /// The keys that the poller has named, and that have yet to be served.
    ready: VecDeque<u32>,
    /// The channel of the latest arrival, and how many it has had in a row.
    latest: u32,
    streak: u32,
    polls: u32,
    /// The poller may know of something, so the next poll must ask it.
    pub(super) is_signalled: bool,
}

impl Polling {
    /// A channel's socket has closed, and a newcomer may take its place.
    pub(super) fn forget(&mut self, index: u32) {
        if self.latest == index {
            self.streak = 0;
        }
    }

    /// The sleep that follows may be ended by any socket.
    pub(super) fn end_streak(&mut self) {
        self.polls = STREAK - 1;
    }

    fn note_arrival(&mut self, index: u32) {
        self.streak = if self.latest == index { self.streak.saturating_add(1) } else { 1 };
        self.latest = index;
    }
}

impl Tcp {
    /// Reports a bounded batch of frames. Returns whether anything happened.
    #[inline]
    pub(super) fn poll_sockets(&mut self, sink: &mut dyn Sink) -> bool {
        let polling = &mut self.polling;
        polling.polls = polling.polls.wrapping_add(1);
        if !polling.is_signalled && polling.ready.is_empty() {
            // One read is quicker than a question and a read.
            let is_alone = self.channels.len() == 1 && polling.streak != 0;
            if is_alone || polling.streak >= STREAK && !polling.polls.is_multiple_of(STREAK) {
                return self.serve(self.polling.latest, sink) != 0;
            } else if self.channels.is_empty() {
                return false;
            }
        }
        self.serve_ready(sink)
    }

    fn serve_ready(&mut self, sink: &mut dyn Sink) -> bool {
        if self.polling.ready.is_empty() {
            self.polling.is_signalled = false;
            self.poller.take_ready(|key| self.polling.ready.push_back(key as u32));
        }
        let (happened, mut spent, mut has_drained) = (!self.polling.ready.is_empty(), 0, false);
        while spent < POLL_BYTES
            && let Some(key) = self.polling.ready.pop_front()
        {
            if key == listener::KEY {
                spent += self.accept(sink);
                continue;
            }
            // A request to connect comes after the messages that had arrived by then.
            if !has_drained && self.is_newcomer(key, sink) {
                has_drained = true;
                self.drain_open_channels(sink);
            }
            spent += self.serve(key, sink);
        }
        happened
    }

    fn is_newcomer(&self, index: u32, sink: &dyn Sink) -> bool {
        self.channels.get(index as usize).is_some_and(|entry| sink.awaits_request(entry.token))
    }

    #[cold]
    fn drain_open_channels(&mut self, sink: &mut dyn Sink) {
        let mut spent = 0;
        while spent < DRAIN_BYTES {
            let (before, mut keys) = (spent, Vec::new());
            self.poller.take_ready(|key| keys.push(key as u32));
            for key in keys {
                if spent < DRAIN_BYTES && !self.is_newcomer(key, sink) {
                    spent += self.serve(key, sink);
                }
            }
            if spent == before {
                break;
            }
        }
    }

    /// Returns what that cost.
    fn accept(&mut self, sink: &mut dyn Sink) -> usize {
        let mut count = 0;
        while count < ACCEPTS
            && let Some((socket, peer)) = self.listener.as_mut().and_then(|listener| listener.accept(&self.poller))
        {
            count += 1;
            let index = self.channels.vacant_key() as u32;
            match Stream::new(socket, peer, true, &self.poller, index) {
                Ok(stream) => {
                    let token = sink.incoming(Channel(index), traits_towards(&[peer]));
                    self.channels.insert(Entry::new(token, Some(stream), false));
                }
                Err(error) => tracing::warn!(%peer, %error, "cannot watch a tcp connection"),
            }
        }
        // Their first bytes are there already.
        self.polling.is_signalled |= count != 0;
        count * CALL_COST
    }

    /// Writes what a channel was refused, and reports what has arrived. Returns what that cost, or zero if it was in vain.
    #[inline]
    fn serve(&mut self, index: u32, sink: &mut dyn Sink) -> usize {
        let Some(Entry { token, stream: Some(stream), takes_frames, .. }) = self.channels.get_mut(index as usize)
        else {
            return 0;
        };
        let (token, was_greeted, was_stalled) = (*token, stream.reader.is_greeted(), stream.writer.is_stalled());
        if was_stalled {
            stream.writer.write(&stream.socket, &mut self.spare);
        }
        let (Stream { socket, reader, peer, .. }, mut spent) = (&mut *stream, 0);
        let outcome = loop {
            let greeted = |sink: &mut dyn Sink| {
                *takes_frames = true;
                if self.attempts.remove(&index).is_some() {
                    sink.located(token, Origin::Address(host::canonical(*peer)));
                }
            };
            match reader.receive(|places| socket.read(places), &mut self.input, (sink, token), greeted) {
                Ok(arrival) if arrival.len == 0 => break Ok(()),
                Ok(arrival) => {
                    spent += CALL_COST + arrival.len;
                    self.polling.note_arrival(index);
                    if !arrival.may_have_more || spent >= TURN_BYTES {
                        break Ok(());
                    }
                }
                Err(error) => break Err(error),
            }
        };
        let is_new = !was_greeted && (stream.reader.is_greeted() || outcome.is_err());
        if is_new && stream.is_accepted {
            // Even a client that we refuse gets our greeting, from which it can tell why.
            stream.writer.write(&stream.socket, &mut self.spare);
        }
        if let Err(error) = outcome {
            let cause = stream.cause_of_end(error);
            self.end(index, cause, sink);
            return spent + CALL_COST;
        }
        if was_stalled || is_new {
            stream.watch_room(&self.poller, index);
            if !stream.writer.is_stalled() {
                sink.writable(token);
                spent += CALL_COST;
            }
        }
        spent
    }

    /// Reports a channel closed, unless its peer has another address to try.
    fn end(&mut self, index: u32, cause: Cause, sink: &mut dyn Sink) {
        if self.attempts.contains_key(&index) {
            return self.dial_next(index, Some(cause), Instant::now());
        }
        self.close_stream(index);
        sink.closed(self.channels[index as usize].token, cause);
    }
}
