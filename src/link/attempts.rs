//! Trying each address of a host's name until one answers.
//!
//! An address that fails is dropped. One that is silent goes to the back, and has twice as long in its next turn.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::link::{CloseCause, Sleep};
use crate::uri::HostPort;

/// How long an address has to answer in its first turn, unless the timeout is too short for each to have that. With a
/// longer turn a dead address delays the next, and with a shorter one a distant host needs a second turn.
const FIRST_TURN: Duration = Duration::from_millis(250);

/// The attempts end this long before the connect's timeout, whose error would name no address.
const MARGIN: Duration = Duration::from_millis(2);

/// When a connect that starts now has had its time. `None` is never.
pub(super) fn end_of(timeout: Duration) -> Option<Instant> {
    Instant::now().checked_add(timeout.saturating_sub(MARGIN))
}

/// One channel's progress through its peer's addresses.
pub(super) struct Attempts {
    /// The one being tried is first. Each has the length of its next turn.
    left: VecDeque<(SocketAddr, Duration)>,
    failures: Vec<String>,
    /// When the current turn ends. There is none before the first.
    turn_ends: Option<Instant>,
    ends: Option<Instant>,
}

impl Attempts {
    pub(super) fn new(sockets: &[SocketAddr], now: Instant, ends: Option<Instant>) -> Self {
        let share = ends.map(|at| at.saturating_duration_since(now) / sockets.len() as u32);
        let turn = share.map_or(FIRST_TURN, |share| share.min(FIRST_TURN));
        let left = sockets.iter().map(|&socket| (socket, turn)).collect();
        // With one address there is nothing to add to the usual timeout.
        Self { left, failures: Vec::new(), turn_ends: None, ends: ends.filter(|_| sockets.len() > 1) }
    }

    /// Gives up the current address, which has `failed` or is only slow, and calls `dial` with the next ones until that
    /// succeeds. Returns what is left to try after that.
    pub(super) fn dial_next(
        mut self,
        mut failed: Option<CloseCause>,
        now: Instant,
        mut dial: impl FnMut(SocketAddr) -> Result<(), CloseCause>,
    ) -> Result<Self, CloseCause> {
        while let Err(cause) = dial(self.advance(failed, now)?) {
            failed = Some(cause);
        }
        Ok(self)
    }

    /// Ends the current turn, and gives the next address or the reason that there is none.
    fn advance(&mut self, failed: Option<CloseCause>, now: Instant) -> Result<SocketAddr, CloseCause> {
        if let Some((socket, turn)) = self.turn_ends.and_then(|_| self.left.pop_front()) {
            match failed {
                None => self.left.push_back((socket, 2 * turn)),
                Some(CloseCause::Gone(reason)) => self.failures.push(format!("{}: {reason}", HostPort(socket))),
                Some(CloseCause::TimedOut) => self.failures.push(format!("{}: no answer", HostPort(socket))),
                Some(ours) => return Err(ours),
            }
        }
        let next = self.left.front().filter(|_| self.turn_ends.is_none() || self.ends.is_none_or(|at| now < at));
        let &(socket, turn) = next.ok_or_else(|| CloseCause::Gone(self.describe()))?;
        self.turn_ends = Some(now + turn);
        Ok(socket)
    }

    /// When to advance. The last address has no rival, and keeps its turn to the end.
    fn due(&self) -> Option<Instant> {
        self.turn_ends.filter(|_| self.left.len() > 1).into_iter().chain(self.ends).min()
    }

    pub(super) fn includes(&self, socket: SocketAddr) -> bool {
        self.left.iter().any(|&(left, _)| left == socket)
    }

    /// Every address, and what came of it.
    fn describe(&self) -> String {
        let silent = self.left.iter().map(|&(socket, _)| format!("{}: no answer", HostPort(socket)));
        self.failures.iter().cloned().chain(silent).collect::<Vec<_>>().join("; ")
    }
}

/// The channels whose address has had its turn.
pub(super) fn overdue<Id: Copy>(all: &HashMap<Id, Attempts>, now: Instant) -> Vec<Id> {
    all.iter().filter(|(_, attempts)| attempts.due().is_some_and(|at| at <= now)).map(|(&id, _)| id).collect()
}

/// How long a link may sleep before a turn ends.
pub(super) fn rest<Id>(all: &HashMap<Id, Attempts>) -> Sleep {
    let first = all.values().filter_map(Attempts::due).min();
    first.map_or(Sleep::UntilSignalled, Sleep::until)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ports that get a turn while all stay silent, each with the millisecond at which its turn starts.
    fn turns(count: u16, timeout: u64) -> Vec<(u16, u128)> {
        let sockets: Vec<_> = (1..=count).map(|port| SocketAddr::from(([10, 0, 0, 1], port))).collect();
        let (start, mut turns) = (Instant::now(), Vec::new());
        let mut attempts = Attempts::new(&sockets, start, Some(start + Duration::from_millis(timeout)));
        let mut now = start;
        while let Ok(socket) = attempts.advance(None, now) {
            turns.push((socket.port(), (now - start).as_millis()));
            now = attempts.due().unwrap();
        }
        turns
    }

    #[test]
    fn turns_double_and_a_short_timeout_is_shared_out() {
        assert_eq!(turns(2, 2000), [(1, 0), (2, 250), (1, 500), (2, 1000), (1, 1500)]);
        assert_eq!(turns(4, 400), [(1, 0), (2, 100), (3, 200), (4, 300)]);
    }
}
