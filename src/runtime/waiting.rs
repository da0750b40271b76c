//! Waiting for an event or for one operation: by one attempt, by spinning, or asleep.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::delivery::Delivery;
use super::shared::{Engine, Entered};
use super::watch::{Follower, Leader};
use super::{Progress, Shared};
use crate::os::sync::{self, thread_id};
use crate::protocol::{Id, Payload, Plain};

/// An empty run reads the clock after this many polls of a ring, or their equal in time.
const CLOCK_EVERY: u32 = 256;
/// An empty run this long is not the gap in a round trip, so it looks for new peers and yields the CPU.
const LONG_RUN: Duration = Duration::from_micros(30);
/// Acks wait for this many empty polls of a ring, so that a sender who is only a little slower gets them in batches.
const ACK_PATIENCE: u32 = 4;
/// The frames that one connection may give with no round of progress, which all else waits for.
const DIRECT_RUN: u32 = 128;
/// This many messages in a row with no reply are a stream. A reader on the heels of its writer makes each cache line
/// cross several times, so one that has caught up waits for `HEAD_START` pauses, about a microsecond.
const STREAM: u32 = 4;
const HEAD_START: u32 = 64;
/// With no background thread, this is how often calls tick.
const MANUAL_TICK: Duration = Duration::from_micros(200);

/// The current run of attempts that found nothing.
pub(super) struct Idle {
    polls: u32,
    next_clock: u32,
    since: Option<Instant>,
    /// What is left of the [`DIRECT_RUN`].
    direct: u32,
    /// The messages taken directly since the last look.
    received: u32,
    /// With no background thread: when we last ticked, and the rounds of progress since the clock was read.
    manual: Option<(Instant, u32)>,
}

impl Idle {
    pub(super) fn new(progress: Progress) -> Self {
        let manual = (progress == Progress::Manual).then(|| (Instant::now(), 0));
        Self { polls: 0, next_clock: CLOCK_EVERY, since: None, direct: 0, received: 0, manual }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Want {
    Event,
    Ticket(usize),
    /// Whatever the caller checks for. It is woken for that only as the leader.
    Change,
}

/// What a round of progress came to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Round {
    Busy,
    Empty,
    /// Empty for so long that others should get the CPU.
    Stale,
}

impl Engine {
    /// One round of progress for the hot path, which leaves a descriptor to the full attempt. If it is empty, a
    /// `patient` caller then waits a moment, and so does any that has just replied to a message.
    #[inline(always)]
    pub(super) fn look(&mut self, patient: bool) -> Round {
        if self.watch.has_descriptor() || self.protocol.has_events() {
            return Round::Busy;
        }
        let received = std::mem::take(&mut self.idle.received);
        let round = self.round();
        if self.protocol.has_events() {
            return Round::Busy;
        } else if round != Round::Empty {
            return round;
        }
        if self.protocol.may_owe_acks() {
            if patient && received >= STREAM {
                sync::pause(HEAD_START);
            }
        } else if patient || received != 0 {
            let Some(polls) = self.protocol.link().watch(if patient { 1 } else { 2 }) else { return Round::Busy };
            self.idle.polls = self.idle.polls.wrapping_add(polls);
        }
        round
    }

    /// Takes an event with no round of progress. The queue must be empty.
    #[inline(always)]
    pub(super) fn take_direct(&mut self, id: Id, data: &mut Payload) -> Option<Plain> {
        while self.idle.direct != 0 {
            let (plain, used_up) = self.protocol.take_direct(id, data);
            if used_up {
                self.idle.direct -= 1;
                self.idle.received = self.idle.received.wrapping_add(plain.is_some().into());
                (self.idle.polls, self.idle.next_clock) = (0, CLOCK_EVERY);
            }
            if plain.is_some() || !used_up {
                return plain;
            }
        }
        None
    }

    /// One round of progress.
    #[inline(never)]
    pub(super) fn round(&mut self) -> Round {
        let direct = DIRECT_RUN - std::mem::replace(&mut self.idle.direct, DIRECT_RUN);
        if let Some((_, rounds)) = &mut self.idle.manual {
            *rounds += direct;
        }
        let happened = self.protocol.progress();
        if self.idle.manual.is_some() && self.tick_by_hand(happened) || happened {
            (self.idle.polls, self.idle.next_clock) = (0, CLOCK_EVERY);
            return Round::Busy;
        }
        self.idle.polls = self.idle.polls.wrapping_add(self.protocol.link().weight());
        if self.idle.polls >= ACK_PATIENCE {
            self.protocol.flush_awaited();
        }
        if self.idle.polls < self.idle.next_clock { Round::Empty } else { self.time_empty_run() }
    }

    /// With no background thread, ticks if one is due. Returns whether that found anything.
    pub(super) fn tick_by_hand(&mut self, happened: bool) -> bool {
        let Some((ticked_at, rounds)) = &mut self.idle.manual else { return false };
        *rounds += 1;
        if happened && *rounds < 64 {
            return false;
        }
        let now = Instant::now();
        *rounds = 0;
        if now < *ticked_at + MANUAL_TICK {
            // Nobody else will send them if this is the program's last call for a while.
            self.protocol.flush();
            return false;
        }
        *ticked_at = now;
        self.protocol.tick(now, true)
    }

    #[cold]
    fn time_empty_run(&mut self) -> Round {
        let (idle, now) = (&mut self.idle, Instant::now());
        if idle.next_clock == CLOCK_EVERY {
            idle.since = Some(now);
        }
        (idle.polls, idle.next_clock) = (CLOCK_EVERY, 2 * CLOCK_EVERY);
        if idle.since.is_some_and(|since| now < since + LONG_RUN) {
            Round::Empty
        } else if self.protocol.tick(now, true) {
            Round::Busy
        } else {
            Round::Stale
        }
    }
}

impl Shared {
    /// One attempt at an event.
    #[inline(never)]
    pub(super) fn attempt(self: &Arc<Self>) -> Option<Delivery> {
        let Some(mut entered) = self.try_enter() else { return self.shut_event() };
        let engine = &mut *entered;
        let mut round = Round::Busy;
        // The first round may find only an ack, with a message right behind it.
        for _ in 0..3 {
            if !engine.protocol.has_events() {
                round = engine.round();
            }
            if engine.protocol.has_events() {
                if let delivery @ Some(_) = engine.take(self) {
                    return delivery;
                }
            } else if round != Round::Busy {
                break;
            }
        }
        if engine.watch.has_descriptor() {
            return self.attempt_for_descriptor(engine);
        }
        drop(entered);
        self.pause(round);
        None
    }

    /// The descriptor may be readable for any reason, and only a tick deals with them all.
    #[cold]
    fn attempt_for_descriptor(self: &Arc<Self>, engine: &mut Engine) -> Option<Delivery> {
        engine.protocol.tick(Instant::now(), true);
        engine.take(self).or_else(|| {
            engine.quieten(&self.signals);
            None
        })
    }

    #[inline(always)]
    pub(super) fn pause(&self, round: Round) {
        if round == Round::Stale || self.engine.is_contended() {
            thread::yield_now();
        }
    }

    /// In a forked child the endpoint has failed. During exit there are simply no more events.
    #[cold]
    fn shut_event(&self) -> Option<Delivery> {
        self.check_process().err().map(Delivery::failure)
    }

    pub(super) fn wait_for_event(self: &Arc<Self>) -> Delivery {
        loop {
            if let Some(delivery) = self.next_event(None) {
                return delivery;
            }
            // The process is exiting.
            thread::park();
        }
    }

    /// `None` after the timeout, and at once if the endpoint is closing.
    pub(super) fn next_event(self: &Arc<Self>, timeout: Option<Duration>) -> Option<Delivery> {
        let check = |engine: &mut Engine| if engine.closing { Some(None) } else { engine.take(self).map(Some) };
        self.wait(Want::Event, timeout, check).flatten().or_else(|| self.shut_event())
    }

    /// Makes progress until `check` gives something, the timeout passes or the endpoint is closed.
    #[inline]
    pub(super) fn wait<T>(
        &self,
        want: Want,
        timeout: Option<Duration>,
        mut check: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Option<T> {
        // The clock is first read once the wait has proved to be a long one.
        let (mut started, mut spin_ends, mut polls) = (None, None, 0);
        let mut spinning = !self.spin.is_zero();
        let eager = timeout.is_some_and(|timeout| timeout < LONG_RUN);
        let mut engine = self.try_enter()?;
        loop {
            if let found @ Some(_) = check(&mut engine) {
                return found;
            }
            let round = engine.round();
            if let found @ Some(_) = check(&mut engine) {
                return found;
            }
            if round == Round::Busy {
                (spinning, spin_ends) = (!self.spin.is_zero(), None);
            }
            polls += engine.protocol.link().weight();
            spinning &= engine.watch.leader.is_none();
            if !spinning || eager || polls >= CLOCK_EVERY || round == Round::Busy && timeout.is_some() && polls > 4 {
                polls = 0;
                let now = Instant::now();
                let left = timeout.map(|timeout| timeout.saturating_sub(now - *started.get_or_insert(now)));
                spinning &= spin_ends.get_or_insert(now.checked_add(self.spin)).is_none_or(|end| now < end);
                if !spinning || left == Some(Duration::ZERO) {
                    let happened = engine.protocol.tick(now, true);
                    let found = check(&mut engine);
                    if found.is_some() || left == Some(Duration::ZERO) {
                        if found.is_none() && want == Want::Event {
                            engine.quieten(&self.signals);
                        }
                        return found;
                    }
                    if !happened {
                        engine = self.sleep(engine, want, left)?;
                        continue;
                    }
                }
            }
            drop(engine);
            self.pause(round);
            engine = self.try_enter()?;
        }
    }

    /// Sleeps until something may have changed, as the leader or behind it.
    #[inline(never)]
    fn sleep<'a>(&'a self, mut engine: Entered<'a>, want: Want, timeout: Option<Duration>) -> Option<Entered<'a>> {
        let (leads, wants_events, key) = (engine.watch.leader.is_none(), want == Want::Event, thread_id());
        engine.watch.begin();
        if leads && !engine.arm(&self.signals) {
            drop(engine);
            return self.try_enter();
        }
        let waker = if leads { Waker::from(Arc::clone(&self.signals.leader)) } else { thread_waker() };
        if let Want::Ticket(ticket) = want {
            engine.protocol.wake_on_outcome(ticket, Some(waker.clone()));
        }
        if leads {
            engine.watch.leader = Some(Leader { wants_events, woken: false });
            drop(engine);
            self.signals.leader.sleep(&self.signals.sources, timeout);
        } else {
            engine.watch.followers.push(Follower { key, waker, wants_events, can_lead: true });
            drop(engine);
            timeout.map_or_else(thread::park, thread::park_timeout);
        }
        let mut engine = self.try_enter()?;
        if leads {
            engine.watch.leader = None;
        } else {
            engine.watch.followers.retain(|follower| follower.key != key);
        }
        if let Want::Ticket(ticket) = want {
            engine.protocol.wake_on_outcome(ticket, None);
        }
        Some(engine)
    }
}

fn thread_waker() -> Waker {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let new = || Waker::from(Arc::new(Unpark(thread::current())));
    thread_local!(static WAKER: std::cell::OnceCell<Waker> = const { std::cell::OnceCell::new() });
    WAKER.try_with(|waker| waker.get_or_init(new).clone()).unwrap_or_else(|_| new())
}
