//! The memory that long messages arrive in: an endpoint's budget of it, and what each connection holds or waits for.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::names::Id;
use crate::memory::{Place, Pool, Slot};

/// A connection whose unread messages hold more than this, and more than its next would, waits for the program.
const SHARE: usize = 8 << 20;
/// A longer message is not sent until the receiver has room, since sending it twice would cost more than asking does.
pub(super) const LONGEST_UNASKED: usize = SHARE / 2;
/// How long memory is kept for a peer that has been invited. It doubles for one that answers too late, up to `STALL`.
pub(super) const PROMISE: Duration = Duration::from_millis(10);
/// While others wait, a message that brings less than `HEADWAY` in this time loses its memory.
pub(super) const STALL: Duration = Duration::from_millis(500);
pub(super) const HEADWAY: usize = 16 << 10;

pub(super) struct Intake {
    pub(super) budget: usize,
    /// What is promised, arriving or unread.
    pub(super) held: usize,
    /// The connections that wait for the budget, and those whose memory can be taken back. Entries may be out of date.
    pub(super) line: VecDeque<Id>,
    pub(super) holders: Vec<Id>,
    /// Memory has been freed, or somebody has joined the line.
    pub(super) has_news: bool,
    /// Since when what is freed has been saved up for the first in line, with nothing more coming.
    saving_since: Option<Instant>,
    /// Memory has been freed since the line was last looked at.
    has_freed: bool,
    /// When the line last moved.
    pub(super) moved_at: Option<Instant>,
}

impl Intake {
    pub(super) fn new(budget: usize) -> Self {
        let (line, holders) = Default::default();
        Self { budget, held: 0, line, holders, has_news: false, saving_since: None, has_freed: false, moved_at: None }
    }

    pub(super) fn fits(&self, len: usize) -> bool {
        len <= self.budget - self.held
    }

    pub(super) fn free(&mut self, len: usize) {
        self.held -= len;
        (self.has_news, self.has_freed) = (!self.line.is_empty(), true);
    }

    /// The first in line does not fit. Returns whether shorter ones must wait behind it. They do while memory keeps
    /// coming free. If the program leaves it unread, they pass for nine tenths of the time.
    pub(super) fn saves_up(&mut self, now: Instant) -> bool {
        let since = self.saving_since.get_or_insert(now);
        if std::mem::take(&mut self.has_freed) && now < *since + STALL || now >= *since + 10 * STALL {
            *since = now;
        }
        now < *since + STALL
    }

    pub(super) fn stop_saving(&mut self) {
        self.saving_since = None;
    }

    /// When the line needs a look although nothing has happened.
    pub(super) fn next_look(&self, now: Instant) -> Option<Instant> {
        (!self.line.is_empty()).then(|| now + if self.holders.is_empty() && !self.has_news { STALL } else { PROMISE })
    }
}

/// Where a connection's next long message stands. Most have its length.
#[derive(Default)]
pub(super) enum Stage {
    #[default]
    Unannounced,
    /// It waits for our own program to take this connection's messages, or to resume it.
    Held(usize),
    InLine(usize),
    /// Memory is kept for it, and has been since this time if that is known yet.
    Promised(usize, Option<Instant>),
    /// The peer has been invited, and the promise has run out.
    Late,
    Arriving {
        slot: Slot,
        filled: usize,
        /// When it last had made headway, and how much was filled then.
        mark: Option<(Instant, usize)>,
    },
}

/// One connection's long messages.
#[derive(Default)]
pub(super) struct Arrivals {
    pub(super) stage: Stage,
    /// The bytes of those that wait for the program.
    pub(super) unread: usize,
    /// How many times its promise has been doubled.
    pub(super) lateness: u32,
    /// When the peer last pinged us.
    pub(super) asked_at: Option<Instant>,
    /// It is in the intake's list of holders.
    pub(super) is_listed: bool,
}

impl Arrivals {
    pub(super) fn waits(&self) -> bool {
        matches!(self.stage, Stage::Held(_) | Stage::InLine(_))
    }

    /// Whether the connection's unread messages leave it room for one more. With several it leaves as much again free.
    pub(super) fn is_within_share(&self, intake: &Intake, len: usize) -> bool {
        self.unread == 0 || self.unread <= SHARE.max(len) && intake.fits(self.unread.saturating_add(len))
    }

    pub(super) fn has_plenty(&self, intake: &Intake, len: usize) -> bool {
        intake.line.is_empty() && self.unread + len <= LONGEST_UNASKED && intake.fits(2 * SHARE)
    }

    /// Where up to `len` of the next bytes belong.
    pub(super) fn place(&mut self, len: usize) -> Option<Place<'_>> {
        let Stage::Arriving { slot, filled, .. } = &mut self.stage else { return None };
        let rest = &mut slot.bytes_mut()[*filled..];
        let len = len.min(rest.len());
        Some(Place::from(&mut rest[..len]))
    }

    /// Gives up the message that has yet to arrive, and its memory.
    pub(super) fn abandon(&mut self, intake: &mut Intake, pool: &mut Pool) {
        match std::mem::take(&mut self.stage) {
            Stage::Promised(len, _) => intake.free(len),
            Stage::Arriving { slot, .. } => {
                intake.free(slot.len());
                pool.put(slot);
            }
            _ => {}
        }
    }
}
