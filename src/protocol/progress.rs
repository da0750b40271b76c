//! Rounds of progress: polling the links, sending acks, running the timers, and preparing for a sleep.

use std::time::Instant;

use crate::link::{Header, Links, PollHint, Sink, Sleep};
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::{Protocol, find};
use crate::protocol::events::event::EndpointEvent;
use crate::protocol::events::scheduler::{NOBODY, TURN};
use crate::protocol::ids::ConnId;
use crate::protocol::open::peer::Phase;
use crate::protocol::receive::receiver::ACK_BATCH;
use crate::protocol::state::EndpointState;
use crate::protocol::wire::kind;

impl Protocol {
    /// One round of the hot path. Returns whether anything happened.
    ///
    /// Small acks are held back, since a reply would carry them for free. [`send_acks`](Self::send_acks) sends them.
    #[inline(always)]
    pub(crate) fn progress(&mut self, expect: PollHint) -> bool {
        if !self.core.state.overdue.is_empty() {
            self.send_overdue_acks();
        }
        let arrived = self.links.poll(&mut self.core, expect);
        self.finish_round() | arrived
    }

    #[inline(always)]
    fn finish_round(&mut self) -> bool {
        let state = &self.core.state;
        state.crowded.len() | state.dirty.len() | state.copying.len() | state.new_requests.len() != 0
            && self.attend_to_lists()
    }

    #[inline(never)]
    fn attend_to_lists(&mut self) -> bool {
        if !self.core.state.new_requests.is_empty() {
            self.publish_requests();
        }
        if !self.core.state.copying.is_empty() {
            self.core.look_at_copies();
        }
        let made_event = !self.core.state.crowded.is_empty() && self.offer_room_in_turn();
        let dirty = !self.core.state.dirty.is_empty();
        if dirty {
            self.pump_dirty();
        }
        dirty | made_event
    }

    /// Makes events of the new requests to connect, behind the messages that wait in any link.
    #[cold]
    fn publish_requests(&mut self) {
        let requests = std::mem::take(&mut self.core.state.new_requests);
        self.links.drain(&mut self.core);
        requests
            .into_iter()
            .for_each(|request| self.core.state.turns.add_general(EndpointEvent::Request(Box::new(request))));
    }

    /// Whether so many events have been taken that a round must come before the next.
    #[inline(always)]
    pub(crate) fn turn_is_over(&self) -> bool {
        self.core.state.turns.left == 0
    }

    /// A round for a program that has events waiting. It leaves to later what is in no hurry.
    pub(crate) fn progress_between_events(&mut self) -> bool {
        self.core.between_events = true;
        if !self.core.state.overdue.is_empty() {
            self.send_overdue_acks();
        }
        let arrived = self.links.poll_briefly(&mut self.core);
        self.core.between_events = false;
        self.finish_round() | arrived
    }

    /// There are no events, so the first connection to get one starts a whole turn.
    #[inline(always)]
    pub(crate) fn renew_turn(&mut self) {
        // One that was full keeps the turn, so that the round looks at its room.
        if self.core.state.crowded.is_empty() {
            self.core.state.turns.current = NOBODY;
        }
        self.core.state.turns.left = TURN;
    }

    /// The messages that have come since we last sent one, or sent the acks that we owed.
    #[inline(always)]
    pub(crate) fn unanswered_messages(&self) -> u64 {
        self.core.state.turns.stamp - self.core.state.turns.answered_at
    }

    /// Sends the frames that the link holds back for one connection.
    pub(crate) fn push(&mut self, id: ConnId) {
        if let Some(conn) = find(&mut self.core.conns, id).filter(|conn| conn.phase == Phase::Open) {
            self.links.push(conn.route);
        }
    }

    /// Sends every owed ack.
    #[inline(always)]
    pub(crate) fn send_acks(&mut self) {
        if !self.core.state.owing.is_empty() {
            self.send_owed_acks();
        }
        // Unhurried messages are in this list alone.
        if !self.core.state.overdue.is_empty() {
            self.send_overdue_acks();
        }
    }

    #[inline(never)]
    fn send_owed_acks(&mut self) {
        let (conns, state) = (&mut self.core.conns, &mut self.core.state);
        state.turns.answered_at = state.turns.stamp;
        let mut owing = std::mem::take(&mut state.owing);
        for token in owing.drain(..) {
            if let Some(conn) = conns.get_mut(token as usize) {
                conn.receiver.owing = false;
                conn.send_ack(state, &mut self.links, 1);
            }
        }
        state.owing = owing;
    }

    #[inline(never)]
    fn send_overdue_acks(&mut self) {
        while let Some(token) = self.core.state.overdue.pop() {
            if let Some(conn) = self.core.conns.get_mut(token as usize) {
                (conn.receiver.overdue, conn.deadlines.has_sent) = (false, true);
                conn.touch(&mut self.core.state);
                conn.send_ack(&mut self.core.state, &mut self.links, ACK_BATCH);
            }
        }
    }

    /// One round of everything: the hot path, new and dead peers, and deadlines. Unless `signalled`, none of the
    /// links' descriptors was readable just now. Returns whether anything happened.
    pub(crate) fn tick(&mut self, now: Instant, signalled: bool) -> bool {
        self.core.state.now = now;
        self.send_acks();
        // What has arrived is read before any deadline is judged.
        let mut happened = self.links.on_tick(&mut self.core, now, signalled);
        happened |= self.links.poll(&mut self.core, PollHint::Anything) | self.finish_round();
        self.run_timers();
        if self.core.state.receive_budget.next_look(now).is_some_and(|due| due <= now) {
            self.core.serve_line();
        }
        self.core.state.pool.trim(now);
        self.offer_room_to_all();
        self.finish_round() | happened
    }

    /// Prepares for a sleep on the links' descriptors. `None` means that there is work to do first. Otherwise
    /// this gives the time by which to tick, if there is one.
    pub(crate) fn arm(&mut self, now: Instant) -> Option<Option<Instant>> {
        self.core.state.now = now;
        self.finish_round();
        self.offer_room_to_all();
        self.send_acks();
        self.links.end_burst(self.core.has_operations());
        self.arm_links(now)
    }

    /// Like [`arm`](Self::arm), for a caller that may have more to do. Acks and held frames are work to be done first.
    #[cfg(feature = "tokio")]
    pub(crate) fn arm_if_idle(&mut self, now: Instant) -> Option<Option<Instant>> {
        let state = &mut self.core.state;
        state.now = now;
        let has_work = state.owing.len() | state.overdue.len() | state.crowded.len() | state.copying.len() != 0
            || self.links.holds_frames();
        if has_work { None } else { self.arm_links(now) }
    }

    fn arm_links(&mut self, now: Instant) -> Option<Option<Instant>> {
        self.stamp_touched();
        if !self.core.state.dirty.is_empty() || !self.core.state.new_requests.is_empty() {
            return None;
        }
        let state = &mut self.core.state;
        let (timer, wake) = (state.timers.first().map(|&(due, _)| due), state.timed_wake.map(|(due, _)| due));
        let deadlines = [timer, wake, state.pool.trim(now), state.receive_budget.next_look(now)];
        let deadline = deadlines.into_iter().flatten().min();
        match self.links.arm() {
            Sleep::Busy => None,
            Sleep::For(time) => Some(deadline.into_iter().chain(now.checked_add(time)).min()),
            Sleep::UntilSignalled => Some(deadline),
        }
    }

    /// Stamps what happened since the last call, and acts on the deadlines that have passed.
    fn run_timers(&mut self) {
        self.stamp_touched();
        let (conns, state) = (&mut self.core.conns, &mut self.core.state);
        while let Some(&(_, token)) = state.timers.first().filter(|(due, _)| *due <= state.now) {
            let conn = &mut conns[token as usize];
            conn.deadlines.unschedule(&mut state.timers, token);
            conn.expire(state, &mut self.links);
        }
        if let Some((_, context)) = state.timed_wake.take_if(|(due, _)| *due <= state.now) {
            state.wakes += 1;
            state.turns.add_general(EndpointEvent::Wake(context));
        }
        self.stamp_touched();
    }

    fn stamp_touched(&mut self) {
        let state = &mut self.core.state;
        while let Some(token) = state.touched.pop() {
            if let Some(conn) = self.core.conns.get_mut(token as usize) {
                conn.deadlines.touched = false;
                conn.stamp(state);
            }
        }
    }
}

impl Conn {
    /// Sends an ack if it would cover `least` or more, or new credit is urgent. Credit carries the ack.
    fn send_ack(&mut self, state: &mut EndpointState, links: &mut Links, least: u32) {
        self.review_credit_if_due(state);
        let ack = self.receiver.ackable();
        let is_due = ack.wrapping_sub(self.receiver.ack_sent) >= least;
        if self.phase != Phase::Open || !is_due && !self.credit_is_urgent() {
            return;
        }
        if !is_due {
            self.credit.note_own_packet();
        }
        if self.owes_credit() {
            self.send_credit(links);
            links.push(self.route);
        } else if links.send_now(self.route, Header::new(kind::ACK, 0, 0, ack), &[]) {
            self.receiver.ack_sent = ack;
        } else {
            self.receiver.owe_signal(0);
        }
    }
}
