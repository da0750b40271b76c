//! The memory that an endpoint's messages arrive in, and the line of connections that wait for more of it.
//!
//! Each connection may always hold [`FLOOR`]. What it holds or has promised beyond that is *charged* to the budget.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::names::Id;
use super::wire::FLOOR;

/// How often the line is looked at although nothing has been freed. Time alone can end a turn or a reader's wait.
const LOOK_PERIOD: Duration = Duration::from_millis(50);

/// One connection's part in the budget.
#[derive(Default)]
pub(super) struct Account {
    charged: usize,
    /// How much of that has arrived, and waits for the program.
    read_ahead: usize,
    /// How much of it is the start of a message from a slow sender.
    stalled: usize,
    is_in_line: bool,
    /// It is in line for a message that a reader is waiting for.
    is_awaited: bool,
}

impl Account {
    /// Whether it is in line, and has not been seen to have a waiting reader.
    pub(super) fn waits_unasked(&self) -> bool {
        self.is_in_line && !self.is_awaited
    }
}

pub(super) struct ReceiveBudget {
    pub(super) total: usize,
    /// What is set aside for the floors.
    floors: usize,
    /// The sums of the accounts.
    pub(super) charged: usize,
    pub(super) read_ahead: usize,
    stalled: usize,
    /// In the order in which they were refused. An entry may be out of date.
    line: VecDeque<Id>,
    line_has_reader: bool,
    pub(super) needs_look: bool,
    next_look: Option<Instant>,
    /// The connection that last had the turn to go past the budget.
    pub(super) overdrawn: Option<Id>,
    /// That turn is over. This is true only during a look at the line, so the oldest entry gets the next.
    turn_is_free: bool,
    /// How many long messages have been admitted from the line.
    pub(super) admissions: u64,
}

impl ReceiveBudget {
    pub(super) fn new(total: usize) -> Self {
        Self {
            total,
            floors: 0,
            charged: 0,
            read_ahead: 0,
            stalled: 0,
            line: VecDeque::new(),
            line_has_reader: false,
            needs_look: false,
            next_look: None,
            overdrawn: None,
            turn_is_free: false,
            admissions: 0,
        }
    }

    /// Most of a great many connections are idle, so the floors get half of the budget at most.
    pub(super) fn set_connections(&mut self, count: usize) {
        self.floors = count.saturating_mul(FLOOR).min(self.total / 2);
    }

    pub(super) fn free(&self) -> usize {
        self.free_for(&Account::default())
    }

    /// What would be free if this account had no charge.
    pub(super) fn free_for(&self, account: &Account) -> usize {
        (self.total - self.floors).saturating_sub(self.charged - account.charged)
    }

    /// The same, less a reserve that is only for the windows of connections whose programs keep up.
    pub(super) fn spare_for(&self, account: &Account) -> usize {
        self.free_for(account).saturating_sub(self.total / 8)
    }

    /// Whether slow senders have brought so much that the turn must stay where it is, until that message is whole.
    pub(super) fn is_far_overdrawn(&self) -> bool {
        self.stalled > self.total
    }

    /// Records what a connection holds or has promised, how much of that waits for the program, and how much for a slow
    /// sender.
    pub(super) fn charge(&mut self, account: &mut Account, held: usize, waiting: usize, stalled: usize) {
        let update = |sum: &mut usize, ours: &mut usize, bytes: usize| {
            let bytes = bytes.saturating_sub(FLOOR);
            *sum = *sum + bytes - std::mem::replace(ours, bytes);
        };
        let before = self.charged;
        update(&mut self.charged, &mut account.charged, held);
        update(&mut self.read_ahead, &mut account.read_ahead, waiting);
        update(&mut self.stalled, &mut account.stalled, stalled);
        self.needs_look |= self.line_has_reader && self.charged < before;
    }

    /// Gives a connection the turn to go past the budget, if that is free.
    pub(super) fn take_turn(&mut self, id: Id) -> bool {
        let is_free = std::mem::take(&mut self.turn_is_free);
        if is_free {
            self.overdrawn = Some(id);
        }
        is_free
    }

    /// Puts a connection in line, unless it is there.
    pub(super) fn wait(&mut self, id: Id, account: &mut Account, is_awaited: bool) {
        if !std::mem::replace(&mut account.is_in_line, true) {
            self.line.push_back(id);
        }
        self.needs_look |= is_awaited && !account.is_awaited;
        self.line_has_reader |= is_awaited;
        account.is_awaited = is_awaited;
    }

    pub(super) fn note_admission(&mut self, account: &mut Account, was_refused: bool) {
        self.admissions += u64::from(was_refused);
        account.is_awaited = false;
    }

    /// Empties the line. Each connection must [`leave`](Self::leave), and those that are refused again rejoin in order.
    pub(super) fn begin_look(&mut self, turn_is_free: bool) -> VecDeque<Id> {
        (self.turn_is_free, self.line_has_reader) = (turn_is_free, false);
        std::mem::take(&mut self.line)
    }

    pub(super) fn leave(account: &mut Account) {
        account.is_in_line = false;
    }

    pub(super) fn end_look(&mut self) {
        (self.turn_is_free, self.needs_look, self.next_look) = (false, false, None);
    }

    /// When the line is next to be looked at, if anybody is in it.
    pub(super) fn next_look(&mut self, now: Instant) -> Option<Instant> {
        (!self.line.is_empty()).then(|| *self.next_look.get_or_insert(now + LOOK_PERIOD))
    }
}
