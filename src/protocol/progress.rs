//! Rounds of progress: polling the links, sending acks, running the timers, and preparing for a sleep.

use std::time::Instant;

use super::endpoint::Protocol;
use super::events::EndpointEvent;
use super::ids::ConnId;
use crate::link::{PollHint, Sink, Sleep};

impl Protocol {
    /// One round of the hot path. Returns whether anything happened.
    ///
    /// It holds small acks back, since a reply would carry them for free. [`send_acks`](Self::send_acks) sends them.
    #[inline(always)]
    pub(crate) fn progress(&mut self, hint: PollHint) -> bool {
        self.send_due_acks();
        let has_arrivals = self.links.poll(&mut self.conns, hint);
        self.finish_round() | has_arrivals
    }

    /// A round for a program that has events waiting. It polls only what is quick to poll.
    pub(crate) fn progress_between_events(&mut self) -> bool {
        self.conns.is_between_events = true;
        self.send_due_acks();
        let has_arrivals = self.links.poll_briefly(&mut self.conns);
        self.conns.is_between_events = false;
        self.finish_round() | has_arrivals
    }

    #[inline(always)]
    fn finish_round(&mut self) -> bool {
        let state = &self.conns.state;
        let listed = state.backpressured.len() | state.dirty.len() | state.copying.len() | state.new_requests.len();
        listed != 0 && self.serve_lists()
    }

    #[inline(never)]
    fn serve_lists(&mut self) -> bool {
        if !self.conns.state.new_requests.is_empty() {
            self.publish_requests();
        }
        if !self.conns.state.copying.is_empty() {
            self.conns.poll_gpu_copies();
        }
        let made_event = !self.conns.state.backpressured.is_empty() && self.conns.offer_room_to_current();
        let has_dirty = !self.conns.state.dirty.is_empty();
        if has_dirty {
            self.transmit_dirty();
        }
        has_dirty | made_event
    }

    /// Makes events of the new requests to connect, behind the messages that wait in any link.
    #[cold]
    fn publish_requests(&mut self) {
        let requests = std::mem::take(&mut self.conns.state.new_requests);
        self.links.drain(&mut self.conns);
        for request in requests {
            self.conns.state.events.add_endpoint_event(EndpointEvent::Request(Box::new(request)));
        }
    }

    /// Sends the frames that the link holds back for one connection.
    pub(crate) fn push(&mut self, id: ConnId) {
        if let Some((conn, _)) = self.conns.find(id).filter(|(conn, _)| conn.is_open()) {
            self.links.push(conn.route);
        }
    }

    /// One round of everything: the hot path, new and dead peers, and deadlines. Unless `signalled`, none of the
    /// links' descriptors was readable just now. Returns whether anything happened.
    pub(crate) fn tick(&mut self, now: Instant, signalled: bool) -> bool {
        self.conns.state.now = now;
        self.send_acks();
        // What has arrived is read before any deadline is judged.
        let mut happened = self.links.on_tick(&mut self.conns, now, signalled);
        happened |= self.links.poll(&mut self.conns, PollHint::Anything) | self.finish_round();
        self.run_timers();
        if self.conns.state.receive_budget.next_review(now).is_some_and(|due| due <= now) {
            self.conns.review_admission_queue();
        }
        self.conns.state.pool.trim(now);
        self.conns.offer_room_to_all();
        self.finish_round() | happened
    }

    /// Prepares for a sleep on the links' descriptors. `None` means that there is work to do first. Otherwise
    /// this gives the time by which to tick, if there is one.
    pub(crate) fn arm(&mut self, now: Instant) -> Option<Option<Instant>> {
        self.conns.state.now = now;
        self.finish_round();
        self.conns.offer_room_to_all();
        self.send_acks();
        self.links.end_burst(self.conns.has_operations());
        self.arm_links(now)
    }

    /// Like [`arm`](Self::arm), for a caller that may have more to send. Acks and held frames count as work to do first.
    #[cfg(feature = "tokio")]
    pub(crate) fn arm_if_idle(&mut self, now: Instant) -> Option<Option<Instant>> {
        let state = &mut self.conns.state;
        state.now = now;
        let lists = [&state.ack_when_idle, &state.ack_next_round, &state.backpressured, &state.copying];
        let has_work = lists.iter().any(|list| !list.is_empty()) || self.links.holds_frames();
        if has_work { None } else { self.arm_links(now) }
    }

    fn arm_links(&mut self, now: Instant) -> Option<Option<Instant>> {
        self.conns.update_deadlines();
        let state = &mut self.conns.state;
        if !state.dirty.is_empty() || !state.new_requests.is_empty() {
            return None;
        }
        let (timer, wake) = (state.timers.first().map(|&(due, _)| due), state.timed_wake.map(|(due, _)| due));
        let deadlines = [timer, wake, state.pool.trim(now), state.receive_budget.next_review(now)];
        let deadline = deadlines.into_iter().flatten().min();
        match self.links.arm() {
            Sleep::Busy => None,
            Sleep::For(time) => Some(deadline.into_iter().chain(now.checked_add(time)).min()),
            Sleep::UntilSignalled => Some(deadline),
        }
    }
}
