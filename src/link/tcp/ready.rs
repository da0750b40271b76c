//! Decides which socket to serve next.
//!
//! The poller tells of each arrival only once, so the sockets that it has named wait in a queue here. A *round* serves
//! those that were in the queue when the poller was last asked. A socket that is left with bytes joins the next round.
//!
//! A round passes the steps of TLS handshakes on to a queue of their own, where they wait in order of arrival.

use std::collections::VecDeque;

use crate::os::poller::{Poller, Ready};

/// The listener's key in the poller. A socket's key is its place in the link's table.
pub(super) const LISTENER: u32 = u32::MAX;
/// After this many arrivals in a row on one socket, the poller is asked only once in this many polls. A larger number
/// keeps the other sockets waiting for longer, and a smaller one costs the busy socket more system calls.
const STREAK: u32 = 8;

#[derive(Default)]
pub(super) struct ReadySockets {
    queue: VecDeque<u32>,
    left_of_round: usize,
    handshakes: VecDeque<u32>,
    /// The listener's, and then each socket's.
    flags: Vec<ReadyFlags>,
    /// The socket of the latest arrival, and how many it has had in a row.
    latest: u32,
    streak: u32,
    polls: u32,
    /// The poller may know of something, so the next poll must ask it.
    is_signalled: bool,
}

#[derive(Clone, Default)]
struct ReadyFlags {
    is_queued: bool,
    awaits_handshake_turn: bool,
    /// The end of its stream has come, of which the poller will not tell again.
    is_ending: bool,
}

impl ReadySockets {
    fn flags(&mut self, key: u32) -> &mut ReadyFlags {
        let at = key.wrapping_add(1) as usize;
        if at >= self.flags.len() {
            self.flags.resize(at + 1, ReadyFlags::default());
        }
        &mut self.flags[at]
    }

    /// Whether a poll has work that the poller will not tell of again.
    pub(super) fn has_work(&self) -> bool {
        self.is_signalled || !self.queue.is_empty() || self.has_handshakes()
    }

    pub(super) fn note_signal(&mut self) {
        self.is_signalled = true;
    }

    pub(super) fn enqueue(&mut self, key: u32) {
        if !std::mem::replace(&mut self.flags(key).is_queued, true) {
            self.queue.push_back(key);
        }
    }

    pub(super) fn enqueue_handshake(&mut self, key: u32) {
        if !std::mem::replace(&mut self.flags(key).awaits_handshake_turn, true) {
            self.handshakes.push_back(key);
        }
    }

    #[inline]
    pub(super) fn has_handshakes(&self) -> bool {
        !self.handshakes.is_empty()
    }

    pub(super) fn next_handshake(&mut self) -> Option<u32> {
        self.handshakes.pop_front().inspect(|&key| self.flags(key).awaits_handshake_turn = false)
    }

    pub(super) fn is_ending(&mut self, key: u32) -> bool {
        self.flags(key).is_ending
    }

    /// A socket has closed, and another may get its key.
    pub(super) fn forget(&mut self, key: u32) {
        self.flags(key).is_ending = false;
        if self.latest == key {
            self.streak = 0;
        }
    }

    pub(super) fn note_arrival(&mut self, key: u32) {
        self.streak = if self.latest == key { self.streak.saturating_add(1) } else { 1 };
        self.latest = key;
    }

    /// Has the next poll ask the poller, since any socket may end the sleep that follows.
    pub(super) fn end_streak(&mut self) {
        self.polls = STREAK - 1;
    }

    /// Counts a poll, and names the socket to read without asking the poller, if one is busy alone. That is one system
    /// call in place of two.
    #[inline]
    pub(super) fn socket_to_read_directly(&mut self, has_one_socket: bool) -> Option<u32> {
        self.polls = self.polls.wrapping_add(1);
        let is_alone = has_one_socket && self.streak != 0;
        let is_on_streak = self.streak >= STREAK && !self.polls.is_multiple_of(STREAK);
        (!self.has_work() && (is_alone || is_on_streak)).then_some(self.latest)
    }

    pub(super) fn is_round_over(&self) -> bool {
        self.left_of_round == 0
    }

    pub(super) fn start_round(&mut self, poller: &Poller) {
        self.is_signalled = poller.take_ready(|Ready { key, is_ending }| {
            self.flags(key as u32).is_ending |= is_ending;
            self.enqueue(key as u32);
        });
        self.left_of_round = self.queue.len();
    }

    pub(super) fn next_of_round(&mut self) -> Option<u32> {
        self.left_of_round = self.left_of_round.checked_sub(1)?;
        self.queue.pop_front().inspect(|&key| self.flags(key).is_queued = false)
    }
}
