//! Flow control on lines with a delay and a rate, among peers that pause, stall, trickle and die.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::error::{DisconnectReason, Error};
use crate::memory::Memory;
use crate::protocol::wire::MIN_CREDIT;
use crate::protocol::{
    Attribute, ConnId, ConnectionEvent, InboxItem, MAX_SHORT_MESSAGE, NextEvent, Report, Settings, WhenFull,
};
use crate::testing::sim::{Line, Nature, Pair};

const MIB: usize = 1 << 20;
const STEP: Duration = Duration::from_millis(5);
const LONGEST: usize = 2 * MIB;
const STREAMS: usize = 6;
/// Each of the other streams may have a turn first, and may take a while to prove slow.
const LONGEST_STANDSTILL: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mood {
    Healthy,
    /// The program leaves its inbox alone.
    Unread,
    Paused,
    Stalled,
    Trickling,
    Dead,
}

/// A connection on which side 0 sends all that it can to side 1.
struct Stream {
    ids: [ConnId; 2],
    line: Line,
    has_inbox: bool,
    mood: Mood,
    /// The lengths of the messages that have been sent and not yet taken, and the sums of those sent and taken.
    pending: VecDeque<usize>,
    bytes_sent: usize,
    bytes_taken: usize,
    /// What had arrived at the last step, and when anything last arrived or was taken.
    bytes_arrived: usize,
    moved_at: Instant,
    /// The program has yet to take this much of what was sent before the stream was last healthy again.
    troubled_until: usize,
}

struct Run {
    pair: Pair,
    streams: Vec<Stream>,
    budget: usize,
    seed: u64,
    noise: Bytes,
}

impl Run {
    fn new(seed: u64, budget: usize, longest: usize, lines: &[Line]) -> Self {
        let settings = Settings { max_send_size: longest, max_receive_bytes: Some(budget), ..Settings::default() };
        let nature = Nature { seed, room: 1 << 20, ..Nature::default() };
        let mut pair = Pair::new(nature, [settings.clone(), settings]);
        let all_ids = Vec::from_iter(lines.iter().map(|_| pair.open(Attribute::ReliableOrdered)));
        let open = |(channel, (&line, ids)): (usize, (&Line, [ConnId; 2]))| {
            pair.set_line(channel, line);
            let has_inbox = channel % 3 != 0 && pair.sides[1].add_inbox(ids[1]).is_ok();
            let (pending, bytes_sent, bytes_taken, bytes_arrived, troubled_until) = Default::default();
            let (mood, moved_at) = (Mood::Healthy, pair.now);
            Stream {
                ids,
                line,
                has_inbox,
                mood,
                pending,
                bytes_sent,
                bytes_taken,
                bytes_arrived,
                moved_at,
                troubled_until,
            }
        };
        let streams = lines.iter().zip(all_ids).enumerate().map(open).collect();
        let period = Vec::from_iter(0..251);
        Self { pair, streams, budget, seed, noise: period.repeat(longest / 251 + 2).into() }
    }

    fn below(&mut self, bound: usize) -> usize {
        self.seed = self.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.seed >> 33) as usize % bound
    }

    /// A message depends on where it starts in its stream.
    fn message(&self, start: usize, len: usize) -> Bytes {
        self.noise.slice(start % 251..start % 251 + len)
    }

    fn set_mood(&mut self, at: usize, mood: Mood) {
        let stream = &mut self.streams[at];
        if stream.mood == Mood::Dead || mood == Mood::Unread && !stream.has_inbox {
            return;
        }
        let bytes_per_second = match mood {
            Mood::Stalled => 0,
            Mood::Trickling => 57_000,
            _ => stream.line.bytes_per_second,
        };
        self.pair.set_line(at, Line { bytes_per_second, ..stream.line });
        self.pair.sides[1].set_paused(stream.ids[1], mood == Mood::Paused);
        if mood == Mood::Dead {
            self.pair.cut(at);
        }
        if stream.mood != Mood::Healthy {
            (stream.moved_at, stream.troubled_until) = (self.pair.now, stream.bytes_arrived);
        }
        stream.mood = mood;
    }

    fn send_one(&mut self, at: usize, len: usize) {
        let message = Memory::keeping(self.message(self.streams[at].bytes_sent, len));
        self.pair.sides[0].send_long(self.streams[at].ids[0], &message, Report::NONE, WhenFull::Wait(None)).unwrap();
        self.streams[at].bytes_sent += len;
        self.streams[at].pending.push_back(len);
    }

    /// Lets time pass, in which the receiving program takes nothing.
    fn idle(&mut self, step: Duration, steps: usize) {
        for _ in 0..steps {
            self.pair.now += step;
            self.pair.settle();
        }
    }

    /// Sends one message, and checks that it is soon taken.
    fn assert_is_served(&mut self, at: usize, len: usize, within: Duration) {
        let deadline = self.pair.now + within;
        self.send_one(at, len);
        while !self.streams[at].pending.is_empty() {
            self.idle(STEP, 1);
            self.take();
            assert!(self.pair.now < deadline, "{len} bytes are held up");
        }
    }

    /// Sends until the stream's connection is full.
    fn fill(&mut self, at: usize, mut len: impl FnMut(&mut Self) -> usize) {
        loop {
            let len = len(self);
            let (id, message) = (self.streams[at].ids[0], self.message(self.streams[at].bytes_sent, len));
            let (side, when_full) = (&mut self.pair.sides[0], WhenFull::Wait(None));
            let outcome = match len {
                ..=MAX_SHORT_MESSAGE => side.send(id, &[&message[..]], Report::NONE, when_full),
                _ => side.send_long(id, &Memory::keeping(message), Report::NONE, when_full),
            };
            let stream = &mut self.streams[at];
            match outcome {
                Ok(()) => stream.bytes_sent += len,
                Err(error) => return assert!(error == Error::Full || stream.mood == Mood::Dead, "{error}"),
            }
            stream.pending.push_back(len);
        }
    }

    fn check_message(&mut self, at: usize, message: &[u8]) {
        assert_eq!(self.streams[at].pending.pop_front(), Some(message.len()), "a message is lost or out of order");
        assert!(self.message(self.streams[at].bytes_taken, message.len()) == message, "a message is damaged");
        self.streams[at].bytes_taken += message.len();
        self.streams[at].moved_at = self.pair.now;
    }

    /// The receiving program takes all that it wants.
    fn take(&mut self) {
        while let Some(event) = self.pair.take(1) {
            let (NextEvent::Recv(id, _) | NextEvent::Connection(id, ..)) = event else {
                panic!("an event of no connection")
            };
            let at = self.streams.iter().position(|stream| stream.ids[1] == id).unwrap();
            match event {
                NextEvent::Recv(_, message) => self.check_message(at, message.bytes()),
                NextEvent::Connection(_, ConnectionEvent::Disconnected(reason), _) => self.check_end(at, reason),
                _ => panic!("an event that nothing asked for"),
            }
        }
        for at in 0..self.streams.len() {
            while self.streams[at].has_inbox && self.streams[at].mood != Mood::Unread {
                match self.pair.sides[1].read_inbox(self.streams[at].ids[1]) {
                    Some(InboxItem::Message(message)) => self.check_message(at, message.bytes()),
                    Some(InboxItem::End(reason)) => self.check_end(at, reason.unwrap()),
                    None => break,
                }
            }
        }
    }

    fn check_end(&mut self, at: usize, reason: DisconnectReason) {
        assert_eq!((self.streams[at].mood, reason), (Mood::Dead, DisconnectReason::Lost), "a live peer was given up");
        self.streams[at].has_inbox = false;
    }

    fn step(&mut self) {
        self.pair.now += STEP;
        self.pair.settle();
        self.check_bytes_and_memory();
        self.take();
        self.pair.settle();
        self.pair.sides[0].take_finished_messages().for_each(drop);
        self.check_movement();
    }

    fn check_bytes_and_memory(&mut self) {
        let (mut held, mut excused) = (0, 0);
        for (at, stream) in self.streams.iter_mut().enumerate().filter(|(_, stream)| stream.mood != Mood::Dead) {
            let (sent, arrived) = self.pair.carried(at);
            assert!(
                sent <= stream.bytes_sent && (sent == stream.bytes_sent || !stream.pending.is_empty()),
                "a byte went twice"
            );
            if std::mem::replace(&mut stream.bytes_arrived, arrived) != arrived {
                stream.moved_at = self.pair.now;
            }
            held += arrived - stream.bytes_taken;
            // One in trouble may have had the turn to go past the budget.
            if stream.mood != Mood::Healthy || stream.bytes_taken < stream.troubled_until {
                excused += LONGEST.min(arrived - stream.bytes_taken);
            }
        }
        let floors_past_budget = (self.streams.len() * MIN_CREDIT).saturating_sub(self.budget / 2);
        assert!(
            held <= self.budget + floors_past_budget + LONGEST + excused,
            "{held} bytes are held, {excused} excused"
        );
    }

    fn check_movement(&mut self) {
        let is_far_overdrawn = self.pair.sides[1].conns.state.receive_budget.is_far_overdrawn();
        for (at, stream) in self.streams.iter_mut().enumerate() {
            if stream.mood != Mood::Healthy || stream.pending.is_empty() || is_far_overdrawn {
                stream.moved_at = self.pair.now;
            }
            assert!(self.pair.now < stream.moved_at + LONGEST_STANDSTILL, "stream {at} is read, and stands still");
        }
    }

    /// Lets all that was sent arrive and the connections idle, and checks that no memory is held or promised.
    fn finish(mut self) {
        (0..self.streams.len()).for_each(|at| self.set_mood(at, Mood::Healthy));
        while self.streams.iter().any(|stream| stream.mood != Mood::Dead && !stream.pending.is_empty()) {
            self.step();
        }
        for _ in 0..160 {
            self.pair.now += Duration::from_millis(50);
            self.step();
        }
        assert_eq!(self.pair.sides[1].conns.state.receive_budget.charged().total, 0);
    }
}

fn line(round_trip_ms: u64, megabits: u64) -> Line {
    Line { delay: Duration::from_millis(round_trip_ms) / 2, bytes_per_second: megabits * 125_000 }
}

#[test]
fn memory_holds_no_byte_goes_twice_and_what_is_read_moves_whatever_the_other_peers_do() {
    use Mood::*;
    let seeds = std::env::var("FABRICCI_LONG").map_or(12, |_| 600);
    for seed in 0..seeds {
        let lines: [_; STREAMS] = std::array::from_fn(|at| line([0, 10, 80][(seed as usize + at) % 3], 40));
        let mut run = Run::new(seed, [1, 2, 4, 16][seed as usize % 4] * LONGEST, LONGEST, &lines);
        let mut longest_of = [LONGEST; STREAMS];
        for _ in 0..2000 {
            if run.below(100) == 0 {
                let (at, mood) = (run.below(STREAMS), run.below(31));
                run.set_mood(
                    at,
                    if mood == 0 { Dead } else { [Healthy, Healthy, Unread, Paused, Stalled, Trickling][mood % 6] },
                );
                longest_of[at] = [20_000, 200_000, LONGEST, LONGEST][run.below(4)];
            }
            let at = run.below(STREAMS);
            run.fill(at, |run| run.below(longest_of[at] + 1));
            run.step();
        }
        run.finish();
    }
}

#[test]
fn messages_of_any_length_fill_a_long_line() {
    for lens in [&[16 << 10][..], &[16, 100 << 10], &[MIB], &[8 * MIB], &[40 * MIB]] {
        let line = line(40, 800);
        let mut run = Run::new(0, 256 * MIB, 40 * MIB, &[line]);
        let mut cycle = lens.iter().cycle();
        let mut arrived_after = |steps| {
            for _ in 0..steps {
                run.fill(0, |_| *cycle.next().unwrap());
                run.step();
            }
            run.streams[0].bytes_arrived as u64
        };
        // The window has half a second to grow, and then a second is measured.
        let (start, end) = (arrived_after(100), arrived_after(200));
        assert!(end - start > line.bytes_per_second / 100 * 95, "{} bytes of {lens:?} in a second", end - start);
        run.finish();
    }
}

#[test]
fn a_sender_waits_for_a_busy_reader_however_long_that_takes() {
    let mut run = Run::new(0, 2 * LONGEST, LONGEST, &[line(10, 100); 2]);
    run.set_mood(1, Mood::Unread);
    for _ in 0..600 {
        run.fill(1, |_| MIB);
        run.pair.now += Duration::from_secs(1);
        run.step();
    }
    run.finish();
}

#[test]
fn a_sender_that_falls_silent_past_the_budget_is_timed_out() {
    let mut run = Run::new(0, LONGEST, LONGEST, &[line(10, 100)]);
    run.fill(0, |_| LONGEST);
    (0..10).for_each(|_| run.step());
    run.set_mood(0, Mood::Stalled);
    run.pair.wait(1, Duration::from_secs(31));
    assert!(matches!(
        run.pair.take(1),
        Some(NextEvent::Connection(_, ConnectionEvent::Disconnected(DisconnectReason::TimedOut), _))
    ));
    assert_eq!(run.pair.sides[1].conns.state.receive_budget.charged().total, 0);
}

#[test]
fn readers_that_take_one_message_and_stay_away_are_given_no_more_past_the_budget() {
    let mut run = Run::new(0, 2 * LONGEST, LONGEST, &[line(0, 8000); 24]);
    run.pair.sides[0].configure(|settings| settings.max_queued_bytes = 1 << 30).unwrap();
    for at in (0..24).filter(|at| at % 3 != 0) {
        (0..2).for_each(|_| run.send_one(at, LONGEST));
        while run.pair.sides[1].read_inbox(run.streams[at].ids[1]).is_none() {
            run.idle(STEP, 1);
        }
        run.idle(STEP, 80);
    }
    assert!(run.pair.sides[1].conns.state.receive_budget.charged().total <= run.budget);
}

#[test]
fn senders_of_long_messages_on_slow_lines_let_a_third_past() {
    let mut run = Run::new(0, 64 * MIB, 32 * MIB, &[line(10, 10), line(10, 10), line(0, 8000)]);
    (0..2).for_each(|at| run.send_one(at, 32 * MIB));
    run.idle(STEP, 200);
    run.assert_is_served(2, 300 << 10, 10 * STEP);
    run.assert_is_served(2, 32 * MIB, LONGEST_STANDSTILL);
}

#[test]
fn a_modest_message_passes_senders_that_have_brought_more_than_the_budget_and_then_trickle() {
    let mut run = Run::new(0, 32 * MIB, 16 * MIB, &[line(10, 400); 4]);
    for at in 0..3 {
        run.send_one(at, 16 * MIB);
        while run.pair.carried(at).0 < 12 * MIB {
            run.idle(STEP, 1);
            run.take();
        }
        run.set_mood(at, Mood::Trickling);
        run.idle(STEP, 200);
    }
    assert!(run.pair.sides[1].conns.state.receive_budget.is_far_overdrawn());
    run.assert_is_served(3, 2 * MIB, 50 * STEP);
}

#[test]
fn closing_ends_behind_another_peers_message_that_the_program_never_takes() {
    let mut run = Run::new(0, LONGEST, LONGEST, &[line(0, 8000); 4]);
    run.pair.sides[1].renew_turn();
    for at in [0, 3] {
        run.send_one(at, LONGEST);
        run.idle(STEP, 100);
    }
    run.pair.sides[0].disconnect_all();
    run.idle(Duration::from_millis(100), 320);
    assert!(run.pair.sides[0].disconnect_all());
    assert_eq!(run.pair.sides[0].take_undelivered(), Err(Error::Undelivered { operations: 1 }));
}

#[test]
fn closing_counts_what_was_lost_just_before_it_or_during_it() {
    for is_lost_first in [true, false] {
        let mut run = Run::new(0, 2 * LONGEST, LONGEST, &[line(100, 8000)]);
        (0..10).for_each(|_| run.send_one(0, MIB));
        if !is_lost_first {
            run.pair.sides[0].disconnect_all();
        }
        run.pair.cut(0);
        run.idle(STEP, 1);
        assert!(run.pair.sides[0].disconnect_all());
        assert_eq!(run.pair.sides[0].take_undelivered(), Err(Error::Undelivered { operations: 10 }));
    }
}
