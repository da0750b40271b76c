//! Finding the sockets that are ready, and serving each in its turn.
//!
//! The poller tells of each arrival once. So a socket that a turn leaves bytes in goes to the back of the queue.

use std::collections::VecDeque;
use std::time::Instant;

use super::stream::FrameStream;
use super::{Tcp, TcpChannel, listener, traits_towards};
use crate::host;
use crate::link::{Channel, CloseCause, Sink};
use crate::origin::Origin;
use crate::os::poller::Ready;

/// A poll ends at this many sockets, or once it has read this much. Messages that are read far ahead of the program have
/// left the cache by the time that it takes them, so less is read for a program that has events waiting.
const POLL_SOCKETS: usize = 64;
const POLL_BYTES: usize = 32 << 10;
const BUSY_POLL_BYTES: usize = 4 << 10;
/// What is read of one socket in a turn, at most.
const TURN_BYTES: usize = 512 << 10;
/// After this many arrivals in a row on one socket it is read without asking whether it is ready, and the others are
/// looked at only once in this many polls.
const STREAK: u32 = 8;
/// What a drain reads, at most.
const DRAIN_BYTES: usize = 8 << 20;
const DRAIN_SOCKETS: usize = 8 * POLL_SOCKETS;
/// The clients that one poll accepts.
const ACCEPTS: usize = 64;

#[derive(Default)]
pub(super) struct Polling {
    /// The keys of the sockets that have work, and how many of those to serve before the poller is asked again.
    ready: VecDeque<u32>,
    left_of_round: usize,
    /// The channel of the latest arrival, and how many it has had in a row.
    latest: u32,
    streak: u32,
    polls: u32,
    /// The poller may know of something, so the next poll must ask it.
    pub(super) is_signalled: bool,
}

/// The turns that sockets have had, and what those read.
#[derive(Default)]
struct Work {
    sockets: usize,
    bytes: usize,
}

impl Work {
    fn add(&mut self, bytes: usize) {
        (self.sockets, self.bytes) = (self.sockets + 1, self.bytes + bytes);
    }

    fn is_below(&self, sockets: usize, bytes: usize) -> bool {
        self.sockets < sockets && self.bytes < bytes
    }
}

/// What is known of one socket.
#[derive(Default)]
pub(super) struct Readiness {
    /// It is in the queue.
    is_queued: bool,
    /// The end of its stream has come, of which the poller will not tell again.
    is_ending: bool,
}

impl Polling {
    /// Whether a poll has work that the poller will not tell of again.
    pub(super) fn has_work(&self) -> bool {
        self.is_signalled || !self.ready.is_empty()
    }

    fn enqueue(&mut self, key: u32, readiness: &mut Readiness) {
        if !std::mem::replace(&mut readiness.is_queued, true) {
            self.ready.push_back(key);
        }
    }

    /// A channel's socket has closed, and a newcomer may take its place.
    pub(super) fn forget(&mut self, index: u32, readiness: &mut Readiness) {
        readiness.is_ending = false;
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
        if !polling.has_work() {
            // One read is quicker than a question and a read.
            let is_alone = self.channels.len() == 1 && polling.streak != 0;
            if is_alone || polling.streak >= STREAK && !polling.polls.is_multiple_of(STREAK) {
                return self.serve(self.polling.latest, sink).is_some();
            } else if self.channels.is_empty() {
                return false;
            }
        }
        self.serve_ready(sink)
    }

    /// Starts a round of all the sockets that are ready.
    fn ask_poller(&mut self) {
        let Self { polling, channels, listener_readiness, .. } = self;
        polling.is_signalled = self.poller.take_ready(|Ready { key, is_ending }| {
            let readiness =
                channels.get_mut(key as usize).map_or(&mut *listener_readiness, |entry| &mut entry.readiness);
            readiness.is_ending |= is_ending;
            polling.enqueue(key as u32, readiness);
        });
        polling.left_of_round = polling.ready.len();
    }

    fn next_of_round(&mut self) -> Option<u32> {
        self.polling.left_of_round = self.polling.left_of_round.checked_sub(1)?;
        self.polling.ready.pop_front()
    }

    fn serve_ready(&mut self, sink: &mut dyn Sink) -> bool {
        if self.polling.left_of_round == 0 {
            self.ask_poller();
        }
        let most_bytes = if sink.is_busy() { BUSY_POLL_BYTES } else { POLL_BYTES };
        let mut work = Work::default();
        while work.is_below(POLL_SOCKETS, most_bytes)
            && let Some(key) = self.next_of_round()
        {
            work.add(self.take_turn(key, sink));
        }
        work.sockets != 0
    }

    /// Serves a socket that has come off the queue. Returns the bytes read.
    fn take_turn(&mut self, key: u32, sink: &mut dyn Sink) -> usize {
        if key == listener::KEY {
            self.accept(sink);
            return 0;
        }
        let Some(entry) = self.channels.get_mut(key as usize) else { return 0 };
        entry.readiness.is_queued = false;
        self.serve(key, sink).unwrap_or(0)
    }

    /// See [`Link::drain`](crate::link::Link::drain).
    pub(super) fn drain_sockets(&mut self, sink: &mut dyn Sink) {
        let mut work = Work::default();
        while work.is_below(DRAIN_SOCKETS, DRAIN_BYTES) {
            let before = work.sockets;
            self.ask_poller();
            while work.is_below(DRAIN_SOCKETS, DRAIN_BYTES)
                && let Some(key) = self.next_of_round()
            {
                work.add(self.take_turn(key, sink));
            }
            if work.sockets == before {
                break;
            }
        }
    }

    fn accept(&mut self, sink: &mut dyn Sink) {
        let mut count = 0;
        self.listener_readiness.is_queued = false;
        while count < ACCEPTS
            && let Some((socket, peer)) = self.listener.as_mut().and_then(|listener| listener.accept(&self.poller))
        {
            count += 1;
            let index = self.channels.vacant_key() as u32;
            match FrameStream::new(socket, peer, true, &self.poller, index) {
                Ok(stream) => {
                    let token = sink.incoming(Channel(index), traits_towards(&[peer]));
                    self.channels.insert(TcpChannel::new(token, Some(stream), false));
                }
                Err(error) => tracing::warn!(%peer, %error, "cannot watch a tcp connection"),
            }
        }
        if count == ACCEPTS {
            self.polling.enqueue(listener::KEY, &mut self.listener_readiness);
        }
        // Their first bytes are there already.
        self.polling.is_signalled |= count != 0;
    }

    /// Writes what a channel was refused, and reports what has arrived. Returns the bytes read, if anything happened.
    #[inline]
    fn serve(&mut self, index: u32, sink: &mut dyn Sink) -> Option<usize> {
        let Some(TcpChannel { token, stream: Some(stream), has_ended: false, takes_frames, readiness, .. }) =
            self.channels.get_mut(index as usize)
        else {
            return None;
        };
        let (token, was_greeted, was_stalled) = (*token, stream.reader.is_greeted(), stream.writer.is_stalled());
        if was_stalled {
            stream.writer.write(&stream.socket, &mut self.spare);
        }
        let (FrameStream { socket, reader, peer, .. }, mut len) = (&mut *stream, 0);
        let outcome = loop {
            let greeted = |sink: &mut dyn Sink| {
                *takes_frames = true;
                if self.attempts.remove(&index).is_some() {
                    sink.located(token, Origin::Address(host::canonical(*peer)));
                }
            };
            match reader.receive(|destinations| socket.read(destinations), &mut self.input, (sink, token), greeted) {
                Ok(arrival) if arrival.len == 0 => break Ok(()),
                Ok(arrival) => {
                    len += arrival.len;
                    self.polling.note_arrival(index);
                    if !arrival.may_have_more && !readiness.is_ending {
                        break Ok(());
                    } else if len >= TURN_BYTES {
                        self.polling.enqueue(index, readiness);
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
            return Some(len);
        }
        if was_stalled || is_new {
            stream.watch_room(&self.poller, index);
            if !stream.writer.is_stalled() {
                sink.writable(token);
                return Some(len);
            }
        }
        (len != 0).then_some(len)
    }

    /// Reports a channel closed, unless its peer has another address to try.
    fn end(&mut self, index: u32, cause: CloseCause, sink: &mut dyn Sink) {
        if self.attempts.contains_key(&index) {
            return self.dial_next(index, Some(cause), Instant::now());
        }
        self.channels[index as usize].has_ended = true;
        sink.closed(self.channels[index as usize].token, cause);
    }
}
